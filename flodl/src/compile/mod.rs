//! Running a training step as one CUDA graph.
//!
//! `step` sorts calls into variants. Each `variant` has the `recorder` watch eager calls, which
//! gives a `trace` of the operators and the `host_state` that they depend on. Once traces agree it
//! captures a `graph`, and replays that while the host state stays as it was. A graph's kernels
//! are in its `capture`.

mod capture;
mod graph;
mod host_state;
mod log;
mod recorder;
mod step;
mod trace;
mod variant;

pub use log::StepStats;
pub use step::CompiledStep;

use crate::error::Result;
use crate::tensor::Tensor;

/// The user's closure, with the number of its inputs erased.
type Body<'a, O> = &'a mut dyn FnMut(&[Tensor]) -> Result<O>;
