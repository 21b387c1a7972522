//! Runs generated kernels on the CPU, built by the C++ compiler that `CXX` names.
//!
//! `simulator.cpp` runs a kernel's threads and checks their accesses. It and each kernel are compiled once for
//! each process. Any thread may load and launch kernels at any time, and launches take turns.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::error::Error;
use std::ffi::{CStr, c_char, c_void};
use std::fmt::Write;
use std::fs;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use libloading::Library;

use crate::error::{ErrorKind, Result, Site, ensure};
use crate::fusion::{ATTENTION_PRELUDE, Boxes, Family, Launch, MOST_PARAMETERS, PRELUDE};

/// A kernel's pointer, and the address and the bytes of the buffer that it points into.
#[repr(C)]
pub struct Range {
    pub pointer: *const c_void,
    pub start: usize,
    pub size: usize,
}

type Entry = unsafe extern "C" fn(*mut *mut c_void);
type Launcher = unsafe extern "C" fn(
    Entry,
    *const Range,
    usize,
    *const u64,
    usize,
    usize,
    usize,
    usize,
) -> *const c_char;

/// A shared library that is loaded, and the contents of its file. The error says why there is none.
type Built = std::result::Result<(Library, Vec<u8>), String>;

/// Kernels are linked against this name, under which the loader then finds `RUNTIME` already loaded.
const RUNTIME_NAME: &str = "libflodl_simulator.so";
static RUNTIME: LazyLock<Built> = LazyLock::new(|| {
    build(include_str!("simulator.cpp"), &["-O2", &format!("-Wl,-soname,{RUNTIME_NAME}")], &[])
});

/// Kernels that one call of the compiler builds. The first thread that needs one of them makes that call.
struct Batch {
    source: String,
    built: OnceLock<Built>,
}

/// A batch, and the number of an entry point in it.
type Place = (Arc<Batch>, usize);

/// By the kernels' sources.
static KERNELS: LazyLock<Mutex<HashMap<String, Place>>> = LazyLock::new(Mutex::default);
/// The runtime's state is global.
static RUNNING: Mutex<()> = Mutex::new(());

/// Compiles those of the kernels that are new, all in one call of the compiler.
pub fn load(launches: &[&Launch]) -> Result<()> {
    let site = Site::here("simulator::load");
    let mut places = register(launches);
    // A batch that no other thread holds comes first, so that threads compile side by side.
    places.sort_by_key(|(_, is_new)| !is_new);
    places.iter().try_for_each(|((batch, _), _)| batch.library(site).map(drop))
}

/// Runs a kernel to its end, and first compiles it if it is new. A race, or an access that is misaligned or
/// outside `ranges`, is an error.
///
/// # Safety
///
/// Each range must be memory that the kernel may read and write, and that nothing else writes meanwhile.
/// `starts` must be the addresses of the tensors that the launch has maps of.
pub unsafe fn launch(
    launch: &Launch,
    ranges: &[Range],
    starts: &[usize],
    site: Site,
) -> Result<()> {
    let &Launch { family, blocks, threads, shared_bytes, ref source, ref maps, .. } = launch;
    let maps = Vec::from_iter(starts.iter().zip(maps).map(|(&start, own)| tensor_map(start, own)));
    let places = maps.iter().map(|map| map.as_ptr().expose_provenance() as u64);
    let sizes = Vec::from_iter(launch.sizes.iter().copied().chain(places));
    // Of a product's threads, only those of its loop are simulated.
    let threads = if family == Family::Product { 256 } else { threads };
    let most_shared = if family == Family::Loops { 48 << 10 } else { 227 << 10 };
    let fits = threads <= 1024
        && threads.is_multiple_of(32)
        && shared_bytes <= most_shared
        && ranges.len() == launch.pointers.len()
        && ranges.len() + sizes.len() <= MOST_PARAMETERS;
    ensure!(fits, site, Other, "a GPU would refuse this launch:\n{source}");
    let ((batch, number), _) = register(&[launch]).remove(0);
    let (kernels, runtime) = (batch.library(site)?, library(&RUNTIME, site)?);
    let missing = |error: libloading::Error| site.error(ErrorKind::Other, error.to_string());
    let _turn = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: those are the symbols' types, each access is checked against the ranges before it is made,
    // and a fault is a constant string.
    let fault = unsafe {
        let run = *runtime.get::<Launcher>(b"launch").map_err(missing)?;
        let entry = *kernels.get::<Entry>(format!("entry{number}").as_bytes()).map_err(missing)?;
        let fault = run(
            entry,
            ranges.as_ptr(),
            ranges.len(),
            sizes.as_ptr(),
            sizes.len(),
            blocks,
            threads,
            shared_bytes,
        );
        fault.as_ref().map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    fault.map_or(Ok(()), |fault| {
        Err(site.error(ErrorKind::DeviceFault, format!("{fault}:\n{source}")))
    })
}

/// The `TensorMap` of `simulator.hpp`.
fn tensor_map(start: usize, Boxes { layout, rows, .. }: &Boxes) -> Vec<usize> {
    let padding = &[0; 4][layout.sizes.len()..];
    [&[start, *rows], padding, &layout.sizes, padding, &layout.strides].concat()
}

/// The place of each kernel, and whether it is in the batch that this call has added.
fn register(launches: &[&Launch]) -> Vec<(Place, bool)> {
    let mut known = KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut numbers, mut unit) =
        (HashMap::new(), format!("#include \"simulator.hpp\"\n{PRELUDE}"));
    for Launch { family, name, source, pointers, sizes, maps, .. } in launches {
        let number = numbers.len();
        if !known.contains_key(source) && *numbers.entry(source).or_insert(number) == number {
            let cast = |at| if at < pointers.len() { "" } else { "(u64)" };
            let words = pointers.len() + sizes.len();
            let maps = (words..words + maps.len()).map(|at| format!("*(TensorMap*)p[{at}]"));
            let arguments = (0..words).map(|at| format!("{}p[{at}]", cast(at))).chain(maps);
            let arguments = Vec::from_iter(arguments).join(", ");
            let entry =
                format!("extern \"C\" void entry{number}(void** p) {{ {name}({arguments}); }}");
            let prelude = match family {
                Family::Loops => String::new(),
                Family::Product => include_str!("product.hpp").to_owned(),
                Family::Attention => [include_str!("hopper.hpp"), ATTENTION_PRELUDE].concat(),
            };
            let _ = writeln!(unit, "namespace kernel{number} {{\n{prelude}{source}{entry}\n}}");
        }
    }
    let batch = Arc::new(Batch { source: unit, built: OnceLock::new() });
    known.extend(numbers.iter().map(|(&source, &at)| (source.clone(), (batch.clone(), at))));
    let place =
        |Launch { source, .. }: &&Launch| (known[source].clone(), numbers.contains_key(source));
    launches.iter().map(place).collect()
}

impl Batch {
    fn library(&self, site: Site) -> Result<&Library> {
        let compile = || {
            let (_, runtime) = RUNTIME.as_ref()?;
            build(
                &self.source,
                &["-ffp-contract=off", "-ftrapv", RUNTIME_NAME],
                &[(RUNTIME_NAME, runtime)],
            )
        };
        library(self.built.get_or_init(compile), site)
    }
}

fn library(built: &Built, site: Site) -> Result<&Library> {
    built
        .as_ref()
        .map(|(library, _)| library)
        .map_err(|why| site.error(ErrorKind::Other, why.clone()))
}

/// Compiles `source` in a temporary folder that also has `files`.
fn build(source: &str, options: &[&str], files: &[(&str, &[u8])]) -> Built {
    let compiler = std::env::var("CXX").unwrap_or_else(|_| "c++".to_owned());
    let attempt = || -> std::result::Result<_, Box<dyn Error>> {
        let folder = tempfile::tempdir()?;
        let sources =
            [("unit.cpp", source.as_bytes()), ("simulator.hpp", include_bytes!("simulator.hpp"))];
        for (name, contents) in sources.iter().chain(files) {
            fs::write(folder.path().join(name), contents)?;
        }
        let common = "-std=c++20 -fPIC -w -shared -o unit.so unit.cpp".split(' ');
        let output =
            Command::new(&compiler).args(common).args(options).current_dir(&folder).output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        let path = folder.path().join("unit.so");
        // SAFETY: it runs nothing as it loads.
        Ok((unsafe { Library::new(&path) }?, fs::read(&path)?))
    };
    attempt().map_err(|error| format!("`{compiler}` could not build a kernel for the CPU (set CXX to a C++20 compiler): {error}"))
}
