//! From a source to machine code.

use std::collections::HashMap;
use std::ffi::CString;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::thread;

use parking_lot::Mutex;

use super::cache::Entry;
use super::signature::{PROBE, Signature, probe_of};
use super::{Kernel, Loaded, Resources, headers};
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::cuda::Gpu;
use crate::raw::cuda::kernel::{KernelHandle, compiler};
use crate::raw::{Compilation, Unit, cache_folder};
use crate::{Device, cuda};

const HEADER: &str = include_str!("flodl.cuh");

static LOADED: LazyLock<Mutex<HashMap<(KernelBuilder, Device), Kernel>>> =
    LazyLock::new(Mutex::default);

/// The source and the settings of a [`Kernel`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct KernelBuilder {
    pub(super) source: Arc<str>,
    pub(super) name: String,
    pub(super) options: Vec<String>,
}

pub(super) struct Compiled {
    cubin: Vec<u8>,
    symbol: CString,
    pub signature: Signature,
    log: String,
}

impl KernelBuilder {
    /// Adds one of [NVRTC's options](https://docs.nvidia.com/cuda/nvrtc/#supported-compile-options),
    /// such as `--use_fast_math` or `-DWIDTH=8`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Compiles the kernel for `device` and loads it, unless this process has done so before.
    #[track_caller]
    pub fn build(self, device: Device) -> Result<Kernel> {
        Ok(Self::build_all(&[self], device, Site::here("Kernel::new"))?.remove(0))
    }

    /// Compiles on all of the host's cores. Only the loading of each result waits for other
    /// threads' captures.
    pub(crate) fn build_all(builders: &[Self], device: Device, site: Site) -> Result<Vec<Kernel>> {
        let key = |builder: &Self| (builder.clone(), device);
        let missing = builders.iter().filter(|builder| !LOADED.lock().contains_key(&key(builder)));
        let missing: Vec<_> = missing.collect();
        if !missing.is_empty() {
            let gpu = Gpu::new(device, site)?;
            let capability = cuda::properties(device)?.compute_capability;
            for (builder, compiled) in Self::compile_all(&missing, capability, site) {
                let Compiled { cubin, symbol, signature, .. } = compiled?;
                let handle = KernelHandle::load(gpu, cubin.leak(), &symbol, site)?;
                let loaded = Loaded { builder: builder.clone(), handle, signature };
                LOADED.lock().entry(key(builder)).or_insert(Kernel(Box::leak(Box::new(loaded))));
            }
        }
        Ok(builders.iter().map(|builder| LOADED.lock()[&key(builder)].clone()).collect())
    }

    /// In no particular order.
    pub(super) fn compile_all<'a>(
        builders: &[&'a Self],
        capability: (u32, u32),
        site: Site,
    ) -> Vec<(&'a Self, Result<Compiled>)> {
        let (waiting, done) = (Mutex::new(builders.iter()), Mutex::new(Vec::new()));
        let work = || {
            for &builder in std::iter::from_fn(|| waiting.lock().next()) {
                let compiled = builder.compile(capability, site);
                done.lock().push((builder, compiled));
            }
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        thread::scope(|scope| {
            // If no thread can be spawned, the calling thread compiles everything.
            (1..cores.min(builders.len()))
                .for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        done.into_inner()
    }

    /// Compiles the kernel for a compute capability such as `(9, 0)`, and only says whether that
    /// worked. It needs the `cuda` feature but no GPU, so it suits CI.
    #[track_caller]
    pub fn check(&self, capability: (u32, u32)) -> Result<()> {
        self.compile(capability, Site::here("KernelBuilder::check")).map(drop)
    }

    /// The kernel's registers, spills and shared memory when compiled for a compute capability. It needs no GPU.
    #[track_caller]
    pub fn resources(&self, capability: (u32, u32)) -> Result<Resources> {
        let site = Site::here("KernelBuilder::resources");
        // What comes from NVRTC's own cache has no log.
        let verbose = self.clone().option("--ptxas-options=-v").option("--no-cache");
        let Compiled { symbol, log, .. } = verbose.compile(capability, site)?;
        let found = Resources::from_log(&log, &symbol.to_string_lossy());
        found.ok_or_else(|| {
            site.error(
                ErrorKind::Compile,
                format!("the compiler's log does not tell them:\n{log}\n"),
            )
        })
    }

    pub(super) fn compile(&self, (major, minor): (u32, u32), site: Site) -> Result<Compiled> {
        let nvrtc = compiler(site)?;
        // Without `--no-source-include`, a header can include files beside it, which CUDA's larger headers need.
        let needs_packed = headers::needs_packed(&self.source);
        let mut options = Vec::from_iter((!needs_packed).then(|| "--no-source-include".to_owned()));
        for (default, flags) in [
            (format!("-arch=sm_{major}{minor}"), ["-arch", "--gpu-arch"]),
            ("-std=c++20".to_owned(), ["-std", "--std"]),
        ] {
            let is_given =
                self.options.iter().any(|own| flags.iter().any(|flag| own.starts_with(flag)));
            options.extend((!is_given).then_some(default));
        }
        options.extend(self.options.iter().cloned());
        options.extend(nvrtc.headers.iter().map(|folder| format!("-I{}", folder.display())));
        if needs_packed || self.reads_files() {
            options.push(format!("-I{}", headers::unpacked(nvrtc.packed_headers, site)?.display()));
        }
        options.extend(
            headers::defines_long_long(&self.source).then(|| "-DFLODL_LONG_LONG".to_owned()),
        );
        let (source, probe) = (format!("{}\n{PROBE}", self.source), probe_of(&self.name));
        let recipe = format!("{:?}", (nvrtc.version, &options, &probe, HEADER, &source));
        let folder = cache_folder().filter(|_| !self.reads_files());
        let entry = folder.map(|folder| Entry::new(&folder.join("kernels"), &recipe));

        let text = |text: &str| {
            CString::new(text)
                .map_err(|_| site.error(ErrorKind::InvalidArgument, "a text has a zero byte"))
        };
        let failed = |log: &str| {
            site.error(ErrorKind::Compile, format!("{} does not compile:\n{log}\n", self.name))
        };
        // The two symbols, and then the log.
        let (cubin, lines) = match entry.as_ref().and_then(Entry::read) {
            Some(output) => output,
            None => {
                let options =
                    options.iter().map(|option| text(option)).collect::<Result<Vec<_>>>()?;
                let unit = Unit {
                    source: &text(&source)?,
                    header: (c"flodl.cuh", &text(HEADER)?),
                    names: &[&text(&self.name)?, &text(&probe)?],
                    options: &Vec::from_iter(options.iter().map(CString::as_c_str)),
                };
                let Compilation { cubin, symbols, log } =
                    nvrtc.compile(&unit).map_err(|log| failed(&log))?;
                let output = (cubin, [symbols, vec![log]].concat());
                let _ = entry.map(|entry| entry.write(&output));
                output
            }
        };
        ensure!(!cubin.is_empty(), site, Compile, "the options leave no machine code");
        let signature = lines.get(1).and_then(|probe| Signature::from_probe(probe));
        let signature = signature.ok_or_else(|| failed("its parameters cannot be told"))?;
        Ok(Compiled { cubin, symbol: text(&lines[0])?, signature, log: lines[2..].join("\n") })
    }

    /// Whether the source may include the user's own files, whose changes the cache would not notice.
    fn reads_files(&self) -> bool {
        let flags = ["-I", "-include", "--include", "--pre-include"];
        headers::includes(&self.source).any(|file| !file.starts_with('<') || file.starts_with("</"))
            || self.options.iter().any(|option| flags.iter().any(|flag| option.starts_with(flag)))
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    #[test]
    fn kernels_compile_side_by_side_while_this_thread_holds_captures_off() {
        let _alone = crate::raw::cuda::exclude_captures();
        let builder =
            |name: &str| Kernel::builder("__global__ void a() {} __global__ void b() {}", name);
        let builders = ["a", "b", "c"].map(builder);
        let all = KernelBuilder::compile_all(&builders.each_ref(), (9, 0), Site::here("test"));
        let mut outcomes: Vec<_> =
            all.iter().map(|(builder, result)| (&*builder.name, result.is_ok())).collect();
        outcomes.sort_unstable();
        assert_eq!(outcomes, [("a", true), ("b", true), ("c", false)]);
    }
}
