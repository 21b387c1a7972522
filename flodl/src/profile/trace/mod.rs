//! Everything that happened in a stretch of a program.
//!
//! `record` runs the profiler and puts what it saw on one clock. `analysis` draws the tables and
//! shares from that, and `chrome` and `report` write the two kinds of file. For a model, `attribution` says which
//! module does what, and so `costs` and `memory` can name it.

mod analysis;
pub(crate) mod attribution;
mod chrome;
mod comparison;
mod costs;
mod intervals;
mod memory;
mod origin;
mod plots;
mod record;
mod report;
mod threads;

pub use analysis::{HostWait, KernelRow, OpRow};
pub use comparison::{Difference, TraceComparison};
pub use costs::KernelCost;
pub use memory::{Holder, MemoryProfile};
pub use origin::{Origin, Phase};

use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::time::Duration;

use super::SpanTable;
use crate::error::{ErrorKind, Result, Site};
use crate::raw::observe::{self, Event};
use crate::text::Table;
use crate::{Device, Module};
use analysis::Figure;

/// A record of operations, kernels, copies and spans, from libtorch's Kineto profiler. It prints as
/// a summary and the heads of its tables.
///
/// ```
/// # use flodl::{Device, Tensor, profile::Trace};
/// let x = Tensor::randn(&[64, 64], Device::best().into())?;
/// let trace = Trace::record(x.device(), || x.matmul(&x))?;
/// assert!(trace.ops().iter().any(|op| op.name == "aten::mm" && op.calls == 1));
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Trace {
    /// The device that was traced.
    pub device: Device,
    /// From the start until the device had finished.
    pub duration: Duration,
    /// On a GPU, the most bytes that tensors held meanwhile. A replay's intermediate results are not
    /// among them. On the CPU, the most that the process has ever had resident.
    pub peak_memory: usize,
    /// On a GPU, the most bytes that the allocator held during the trace, including compiled steps' memory.
    pub peak_reserved: Option<usize>,
    /// The totals of the spans.
    pub spans: SpanTable,
    device_name: String,
    /// In the order of their starts, and the longer first.
    activities: Vec<Activity>,
    costs: Vec<KernelCost>,
    limits: costs::Limits,
    memory: Option<MemoryProfile>,
}

/// What kind of thing an [`Activity`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ActivityKind {
    /// A span, on the host.
    HostSpan,
    /// An operator or a node of the backward pass, on the host.
    Op,
    /// A call into CUDA, on the host.
    CudaCall,
    /// A call of the user's in which the host waited for the GPU.
    Wait,
    /// A span, on a stream.
    GpuSpan,
    /// A kernel.
    Kernel,
    /// A copy between the host and the GPU.
    Transfer,
    /// A copy within the GPU's memory, or a fill of it.
    Memory,
}

/// One thing that happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Activity {
    /// Its kind.
    pub kind: ActivityKind,
    /// The name of the operator, kernel or span.
    pub name: String,
    /// When it began, after the trace did.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
    /// The profiler's number for its stream, if it is a kernel or a copy. Spans on the GPU number
    /// their streams from one.
    pub stream: Option<u32>,
    /// The line that called flodl, for what the host did.
    pub location: Option<&'static Location<'static>>,
    /// The thread's name, such as `worker 1` or `loader 2`, if a worker or a loader did this.
    pub thread: Option<String>,
    /// For a compiled step's kernel in the trace [of a model](Trace::of_model), where it comes from.
    pub origin: Option<Origin>,
    /// The same for an operator and the work that it queued.
    op_id: Option<u64>,
    /// The same for a call into CUDA and the work that it queued.
    launch_id: Option<u64>,
}

impl Activity {
    fn end(&self) -> Duration {
        self.start + self.duration
    }

    fn is_gpu_work(&self) -> bool {
        matches!(self.kind, ActivityKind::Kernel | ActivityKind::Transfer | ActivityKind::Memory)
    }

    /// Where it is drawn, and the title there.
    fn track(&self) -> (Track<'_>, String) {
        let kind = if self.is_gpu_work() { ActivityKind::Kernel } else { self.kind };
        let title = match (kind, self.stream.unwrap_or(1)) {
            (ActivityKind::HostSpan, _) => "spans".to_owned(),
            (ActivityKind::Op, _) => "operators".to_owned(),
            (ActivityKind::CudaCall, _) => "CUDA calls".to_owned(),
            (ActivityKind::Wait, _) => "waits for the GPU".to_owned(),
            (ActivityKind::GpuSpan, 1) => "spans on the GPU".to_owned(),
            (ActivityKind::GpuSpan, stream) => format!("spans on the GPU ({stream})"),
            (_, stream) => format!("stream {stream}"),
        };
        let (is_on_gpu, thread) = (kind >= ActivityKind::GpuSpan, self.thread.as_deref());
        let title = thread.map_or(title.clone(), |thread| format!("{thread}: {title}"));
        (Track { is_on_gpu, thread, kind, stream: self.stream }, title)
    }
}

/// A row of a timeline. They are drawn in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Track<'a> {
    is_on_gpu: bool,
    thread: Option<&'a str>,
    kind: ActivityKind,
    stream: Option<u32>,
}

impl Trace {
    /// Runs `body` under the profiler, and waits for the device before and after.
    ///
    /// It sees the operators and spans of this thread, of workers and of loaders, and every thread's kernels and
    /// copies on `device`.
    /// A process records one trace at a time. It starts the GPU's peaks of memory afresh.
    #[track_caller]
    pub fn record<T>(device: Device, body: impl FnOnce() -> Result<T>) -> Result<Self> {
        let site = Site::here("Trace::record");
        observe::report(site, Event::HostWork("records a trace"))?;
        record::record(device, site, || body().map(drop))
    }

    /// Like [`record`](Self::record), and it also finds the [`costs`](Self::costs) of compiled steps' kernels and
    /// who holds [`memory`](Self::memory), by the modules of `model`.
    ///
    /// Compiled steps then launch their kernels one after another, so that each is timed alone, and the first call
    /// checks its closure. So the timeline and the idle share are not those of a plain run.
    #[track_caller]
    pub fn of_model<M: Module + ?Sized, T>(
        model: &M,
        device: Device,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<Self> {
        let (site, mut found) = (Site::here("Trace::of_model"), None);
        observe::report(site, Event::HostWork("records a trace"))?;
        let mut trace = record::record(device, site, || {
            found = Some(attribution::follow(model, device, site, || body().map(drop))?);
            Ok(())
        })?;
        let (labels, memory) = found.expect("the body has run");
        (trace.costs, trace.limits) = costs::measure(&mut trace.activities, &labels, device, site)?;
        Ok(Self { memory: Some(memory), ..trace })
    }

    /// The kernels of compiled steps, with the most time to gain first. Only the trace [of a model](Self::of_model)
    /// has any.
    pub fn costs(&self) -> &[KernelCost] {
        &self.costs
    }

    /// The memory over the steps, for the trace [of a model](Self::of_model).
    pub fn memory(&self) -> Option<&MemoryProfile> {
        self.memory.as_ref()
    }

    /// All that happened, in order.
    pub fn activities(&self) -> &[Activity] {
        &self.activities
    }

    /// Writes a trace in Chrome's format, which [Perfetto](https://ui.perfetto.dev) opens.
    #[track_caller]
    pub fn save_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), &chrome::json(self), Site::here("save_chrome_trace"))
    }

    /// Writes a page with the timeline and the tables. It needs no other file and no network.
    #[track_caller]
    pub fn save_report(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), &report::of_trace(self), Site::here("save_report"))
    }
}

fn save(path: &Path, text: &str, site: Site) -> Result<()> {
    observe::report(site, Event::HostWork("writes a file"))?;
    (path.parent().map_or(Ok(()), std::fs::create_dir_all))
        .and_then(|()| std::fs::write(path, text))
        .map_err(|error| site.error(ErrorKind::Io, format!("{}: {error}", path.display())))
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_summary(f, &self.device_name, self.figures(), self.tables())
    }
}

fn write_summary(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    figures: Vec<Figure>,
    tables: Vec<(&str, Table)>,
) -> fmt::Result {
    const HEAD: usize = 10;
    f.write_str(title)?;
    for Figure { name, value, remark } in figures {
        write!(f, "\n{name:18} {value:>9}  {remark}")?;
    }
    for (_, mut table) in tables {
        let more = table.rows.len().saturating_sub(HEAD);
        table.rows.truncate(HEAD);
        write!(f, "\n\n{table}")?;
        if more > 0 {
            write!(f, "\nand {more} more")?;
        }
    }
    Ok(())
}
