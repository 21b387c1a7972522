//! Compiles `csrc/` to `core.so` and, with CUDA, `csrc/cuda/` to `cuda.so`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io, thread};

use crate::Result;
use crate::cache_folder::cache_folder;
use crate::libtorch::Libtorch;
use crate::reuse::{Slot, essence};

pub struct Compiler(cc::Tool);

impl Compiler {
    /// The C++ compiler that `CXX` and `CXXFLAGS` describe, if it knows C++20.
    pub fn find() -> Result<Self> {
        let mut build = cc::Build::new();
        // The shim is on every operator's path, so it is optimised in debug builds too.
        build.cpp(true).std("c++20").opt_level(2).debug(false).pic(true).cargo_warnings(false);
        let works = |tool: &cc::Tool| {
            let output = tool.to_command().args(["-fsyntax-only", "-xc++", "/dev/null"]).output();
            output.is_ok_and(|output| output.status.success())
        };
        build.try_get_compiler().ok().filter(works).map(Self).ok_or_else(|| {
            "flodl needs a C++20 compiler, and found none that works.\n\
             Install one (on Debian or Ubuntu, `apt install g++`), or name it in CXX."
                .to_owned()
        })
    }

    pub fn build(&self, libtorch: &Libtorch, toolkit: Option<&Path>, out: &Path) -> Result<()> {
        let mut core = self.command(libtorch, &["torch_cpu", "c10"]);
        core.args(["-ldl", "-idirafter", "csrc"]);
        let cuda = toolkit.map(|toolkit| {
            let mut cuda = self.command(libtorch, &["torch_cuda", "c10_cuda", "torch_cpu", "c10"]);
            cuda.arg("-isystem").arg(toolkit.join("include"));
            for wheel in ["../nvidia/cu13/include", "../nvidia/nccl/include"] {
                cuda.arg("-isystem").arg(libtorch.root.join(wheel));
            }
            cuda.arg(toolkit.join("lib/libcudart.so.13"));
            cuda
        });
        let provide = |command: Command, sources: &str, name: &str| {
            let slot = self.slot(&command, libtorch);
            let output = out.join(name).with_extension("so");
            if !slot.as_ref().is_some_and(|slot| slot.fetch(&output)) {
                compile(command, sources, out, name)?;
                // A cache that cannot be written is done without.
                let _ = slot.map(|slot| slot.keep(&output));
            }
            Ok(())
        };
        thread::scope(|scope| {
            let cuda = cuda.map(|cuda| scope.spawn(|| provide(cuda, "csrc/cuda", "cuda")));
            provide(core, "csrc", "core")?;
            cuda.map_or(Ok(()), |job| job.join().expect("compiling does not panic"))
        })
    }

    fn slot(&self, command: &Command, libtorch: &Libtorch) -> Option<Slot> {
        let compiler = self.0.to_command().arg("--version").output().ok()?.stdout;
        let library = fs::metadata(libtorch.library("torch_cpu")).ok()?;
        let library = (library.len(), library.modified().ok()?);
        let recipe = (essence(command), compiler, library, include_str!("shim.rs"));
        Slot::new(&cache_folder()?.join("shims"), recipe, Path::new("csrc")).ok()
    }

    fn command(&self, libtorch: &Libtorch, libraries: &[&str]) -> Command {
        let mut command = self.0.to_command();
        command.args(["-shared", "-s", "-DNDEBUG", "-fvisibility=hidden"]);
        command.args(["-Wl,--no-undefined", "-Wl,--no-as-needed", "-Wl,--gc-sections"]);
        for headers in ["include", "include/torch/csrc/api/include"] {
            command.arg("-isystem").arg(libtorch.root.join(headers));
        }
        command.args(libraries.iter().map(|name| libtorch.library(name)));
        command
    }
}

fn compile(mut command: Command, sources: &str, out: &Path, name: &str) -> Result<()> {
    let unit = out.join(name).with_extension("cpp");
    let output = write_unit(Path::new(sources), &unit)
        .and_then(|()| {
            command.arg("-I.").arg(&unit).arg("-o").arg(unit.with_extension("so")).output()
        })
        .map_err(|error| format!("cannot compile flodl's {sources} folder: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    let log = unit.with_extension("log");
    let complaints = String::from_utf8_lossy(&output.stderr);
    let _ = fs::write(&log, &*complaints);
    let first = complaints.lines().find(|line| line.contains("error")).unwrap_or_default();
    Err(format!(
        "flodl's C++ shim did not compile ({}): {first}\n\
         The full output is in {}. The shim is tested with GCC 12; CXX names another compiler.",
        output.status,
        log.display()
    ))
}

/// One unit for all of a folder's sources, since parsing libtorch's headers is most of the work.
fn write_unit(sources: &Path, unit: &Path) -> io::Result<()> {
    let mut files: Vec<PathBuf> =
        fs::read_dir(sources)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "cpp"));
    files.sort();
    let includes = files.iter().map(|file| format!("#include \"{}\"\n", file.display()));
    fs::write(unit, includes.collect::<String>())
}
