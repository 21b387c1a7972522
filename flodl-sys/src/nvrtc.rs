//! NVIDIA's run-time compiler, which needs no GPU. It is loaded on first use.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, ptr};

use crate::Library;
use crate::load::{KERNEL_HEADERS, NVIDIA_WHEELS};
use crate::platform::SharedObject;

const FILE: &str = "libnvrtc.so.13";

type Program = *mut c_void;
type Text = *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// The compiler, loaded. Each of its functions returns zero for success.
#[allow(missing_debug_implementations)]
pub struct Nvrtc {
    /// Major and minor.
    pub version: (i32, i32),
    /// Where headers such as `cuda_fp16.h` are, if anywhere.
    pub headers: Option<PathBuf>,
    /// A zip archive of those that PyTorch's wheels lack: `crt/`, `cuda/`, `cub/` and what they include.
    pub packed_headers: &'static [u8],
    create:
        unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    add_name: unsafe extern "C" fn(Program, Text) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> c_int,
    lowered_name: unsafe extern "C" fn(Program, Text, *mut Text) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> Text,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
}

/// What to compile.
#[derive(Debug)]
pub struct Unit<'a> {
    /// CUDA C++.
    pub source: &'a CStr,
    /// The name and the text of a header that it may include.
    pub header: (&'a CStr, &'a CStr),
    /// Kernels as C++ names them, templates with their arguments.
    pub names: &'a [&'a CStr],
    /// As on a command line.
    pub options: &'a [&'a CStr],
}

/// What the compiler made.
#[derive(Debug)]
pub struct Compilation {
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The symbol of each of the unit's names.
    pub symbols: Vec<String>,
    /// Its warnings and reports.
    pub log: String,
}

impl Library {
    /// The compiler of libtorch's wheels, or else the system's, or why there is none.
    pub fn nvrtc(&self) -> Result<&'static Nvrtc, &'static str> {
        static NVRTC: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
        let load = || {
            self.cuda.as_ref().map_err(String::clone)?;
            Nvrtc::load(&self.root.join(NVIDIA_WHEELS))
        };
        NVRTC.get_or_init(load).as_ref().map_err(String::as_str)
    }
}

impl Nvrtc {
    fn load(wheels: &Path) -> Result<Self, String> {
        let toolkit = env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from);
        let headers = [wheels.join("include"), toolkit.join("include")];
        // SAFETY: it is NVIDIA's library, and these are the types in its header `nvrtc.h`.
        unsafe {
            let nvrtc = SharedObject::open(&wheels.join("lib").join(FILE))
                .or_else(|_| SharedObject::open(Path::new(FILE)))?;
            let (mut major, mut minor) = (0, 0);
            let version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                nvrtc.function("nvrtcVersion")?;
            version(&mut major, &mut minor);
            Ok(Self {
                version: (major, minor),
                headers: headers.into_iter().find(|folder| folder.join("cuda_fp16.h").is_file()),
                packed_headers: KERNEL_HEADERS,
                create: nvrtc.function("nvrtcCreateProgram")?,
                destroy: nvrtc.function("nvrtcDestroyProgram")?,
                add_name: nvrtc.function("nvrtcAddNameExpression")?,
                compile: nvrtc.function("nvrtcCompileProgram")?,
                lowered_name: nvrtc.function("nvrtcGetLoweredName")?,
                describe: nvrtc.function("nvrtcGetErrorString")?,
                log: (
                    nvrtc.function("nvrtcGetProgramLogSize")?,
                    nvrtc.function("nvrtcGetProgramLog")?,
                ),
                cubin: (nvrtc.function("nvrtcGetCUBINSize")?, nvrtc.function("nvrtcGetCUBIN")?),
            })
        }
    }

    /// An error is the compiler's log.
    pub fn compile(&self, unit: &Unit<'_>) -> Result<Compilation, String> {
        let (mut program, (name, header)) = (ptr::null_mut(), unit.header);
        // SAFETY: all are C strings, and the program lives from its creation to the last line.
        unsafe {
            let (source, file) = (unit.source.as_ptr(), c"kernel.cu".as_ptr());
            self.check((self.create)(
                &mut program,
                source,
                file,
                1,
                &header.as_ptr(),
                &name.as_ptr(),
            ))?;
            let built = self.build(program, unit);
            let log = self.fetch(program, self.log).unwrap_or_default();
            (self.destroy)(&mut program);
            let log = String::from_utf8_lossy(&log).trim_matches(['\0', '\n']).to_owned();
            match built {
                Ok((cubin, symbols)) => Ok(Compilation { cubin, symbols, log }),
                Err(cause) => Err(if log.is_empty() { cause } else { log }),
            }
        }
    }

    unsafe fn build(
        &self,
        program: Program,
        unit: &Unit<'_>,
    ) -> Result<(Vec<u8>, Vec<String>), String> {
        let options = Vec::from_iter(unit.options.iter().map(|option| option.as_ptr()));
        // SAFETY: the caller's program is alive, and owns the symbols until they are copied.
        unsafe {
            unit.names
                .iter()
                .try_for_each(|name| self.check((self.add_name)(program, name.as_ptr())))?;
            self.check((self.compile)(program, options.len() as c_int, options.as_ptr()))?;
            let mut symbols = Vec::new();
            for name in unit.names {
                let mut symbol = ptr::null();
                self.check((self.lowered_name)(program, name.as_ptr(), &mut symbol))?;
                symbols.push(CStr::from_ptr(symbol).to_string_lossy().into_owned());
            }
            Ok((self.fetch(program, self.cubin)?, symbols))
        }
    }

    unsafe fn fetch(
        &self,
        program: Program,
        (size, get): (GetSize, GetBytes),
    ) -> Result<Vec<u8>, String> {
        let mut length = 0;
        // SAFETY: the caller's program is alive, and the buffer has the size that it gave.
        unsafe {
            self.check(size(program, &mut length))?;
            let mut bytes = vec![0; length];
            if length > 0 {
                self.check(get(program, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        // SAFETY: it gives a constant C string for any number.
        let name = || unsafe { CStr::from_ptr((self.describe)(status)) };
        if status == 0 { Ok(()) } else { Err(name().to_string_lossy().into_owned()) }
    }
}
