//! Runs a fused step on the CPU. Its kernels are the generated ones, built by the C++ compiler.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::fmt::Write;
use std::fs;
use std::process::Command;

use libloading::Library;

use crate::error::{ErrorKind, Result, Site};
use crate::fusion::Fused;
use crate::fusion::kernel::{Launch, PRELUDE};
use crate::fusion::run::Machine;
use crate::raw::{Handle, aten};
use crate::{DType, Tensor};

#[repr(C)]
struct Range {
    pointer: *const c_void,
    start: usize,
    size: usize,
}

type Entry = unsafe extern "C" fn(*mut *mut c_void);
type Launcher =
    unsafe extern "C" fn(Entry, *const Range, usize, usize, usize, usize) -> *const c_char;

pub struct Host {
    /// Each has its own fibers, so tests can run side by side.
    library: Library,
    /// By their sources.
    numbers: HashMap<String, usize>,
    pub marks: Cell<usize>,
}

impl Host {
    /// One call of the compiler serves many steps.
    pub fn new<'a>(steps: impl IntoIterator<Item = &'a Fused>) -> Self {
        let (mut numbers, mut unit) = (HashMap::new(), format!("#include \"host.hpp\"\n{PRELUDE}"));
        for launch in steps.into_iter().flat_map(|fused| fused.kernels()) {
            let number = numbers.len();
            if *numbers.entry(launch.source.clone()).or_insert(number) == number {
                let arguments: Vec<_> =
                    (0..launch.pointers.len()).map(|at| format!("p[{at}]")).collect();
                let (Launch { name, source, .. }, arguments) = (launch, arguments.join(", "));
                let entry =
                    format!("extern \"C\" void entry{number}(void** p) {{ {name}({arguments}); }}");
                writeln!(unit, "namespace kernel{number} {{\n{source}{entry}\n}}").unwrap();
            }
        }
        let folder = tempfile::tempdir().unwrap();
        let files =
            [("host.hpp", include_str!("host.hpp")), ("host.cpp", include_str!("host.cpp"))];
        for (name, text) in files.into_iter().chain([("kernels.cpp", unit.as_str())]) {
            fs::write(folder.path().join(name), text).unwrap();
        }
        for arguments in
            ["-O2 -c host.cpp", "-shared -ffp-contract=off kernels.cpp host.o -o kernels.so"]
        {
            let mut compiler = Command::new(std::env::var("CXX").unwrap_or("c++".to_owned()));
            compiler.args(["-std=c++20", "-fPIC", "-w"]).args(arguments.split(' '));
            let output = compiler.current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        // SAFETY: it runs nothing as it loads.
        let library = unsafe { Library::new(folder.path().join("kernels.so")) }.unwrap();
        Self { library, numbers, marks: Cell::new(0) }
    }
}

impl Machine for Host {
    type Event = ();

    /// Whatever its dtype, an element that is never written reads as NaN or -1.
    fn allocate(&self, bytes: usize, site: Site) -> Result<Handle> {
        aten!(site => "full", [bytes], 255_i64, DType::U8)
    }

    fn launch(&self, launch: &Launch, pointers: Vec<Handle>, site: Site) -> Result<()> {
        let range = |element: &Handle| {
            let (pointer, facts) = (Tensor(element.clone()).address(), element.facts());
            Range { pointer: pointer.cast(), start: facts.address, size: facts.storage_bytes }
        };
        let ranges: Vec<_> = pointers.iter().map(range).collect();
        let entry = format!("entry{}", self.numbers[&launch.source]);
        let &Launch { blocks, threads, shared_bytes, .. } = launch;
        assert!(
            threads <= 1024
                && threads.is_multiple_of(32)
                && shared_bytes <= 48 << 10
                && ranges.len() <= 512
        );
        // SAFETY: those are the symbols' types, each access is checked against the ranges before it is
        // made, and a fault is a constant string.
        let fault = unsafe {
            let run = *self.library.get::<Launcher>(b"launch").unwrap();
            let entry = *self.library.get::<Entry>(entry.as_bytes()).unwrap();
            let fault = run(entry, ranges.as_ptr(), ranges.len(), blocks, threads, shared_bytes);
            fault.as_ref().map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        fault.map_or(Ok(()), |fault| {
            Err(site.error(ErrorKind::DeviceFault, format!("{fault}:\n{}", launch.source)))
        })
    }

    fn on(&self, _: usize, _: Site, work: impl FnOnce() -> Result<()>) -> Result<()> {
        work()
    }

    fn signal(&self, _: usize, _: Site) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _: usize, (): &(), _: Site) -> Result<()> {
        Ok(())
    }

    fn mark(&self, _: Site) -> Result<()> {
        self.marks.set(self.marks.get() + 1);
        Ok(())
    }
}
