//! Where the time goes: in one kernel, in the parts of a training loop, and in all that a GPU does.
//!
#![doc = include_str!("../../docs/profiling.md")]

mod bench;
mod span;
mod trace;

pub use bench::{
    Bench, Change, Changes, Compared, Comparison, Measurement, Rate, Ratio, Results, Sweep, Timing,
    Variants, time,
};
pub(crate) use span::{RecordedSpans, Stamps};
pub use span::{SpanRow, SpanTable, SpanTimer, span};
pub(crate) use trace::attribution;
pub use trace::{
    Activity, ActivityKind, Difference, Holder, HostWait, KernelCost, KernelRow, MemoryProfile,
    OpRow, Origin, Phase, Trace, TraceComparison,
};

use crate::{Device, Result, cuda};

fn device_name(device: Device) -> Result<String> {
    Ok(if device.is_cuda() { cuda::properties(device)?.name } else { "CPU".to_owned() })
}
