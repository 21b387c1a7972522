//! Running a training step as one CUDA graph.
//!
//! ```text
//! record -> compile -> plan memory -> bind -> capture once -> replay
//! ```
//!
//! `step` sorts calls by their `key` into variants, and each `variant` has a `life` of its own. The `recorder`
//! calls the closure on placeholders, whose forms come from a `probe` of each operator. That gives a
//! `recording`: a program, and the `host_state` that it depends on. The `runtime` and its `builder` compile that to an
//! `executable`, and `replay` binds that to a call's tensors and has a `machine` run it, directly or as one
//! of the step's `graphs`. The `tuner` times the compiler's alternatives. `checks` says when the closure is recorded again, to be compared.

mod builder;
mod checks;
mod constants;
mod context;
mod difference;
mod executable;
mod first_fit;
mod gradients;
mod graphs;
mod history;
mod host_state;
mod invoke;
mod key;
mod life;
mod log;
mod machine;
mod probe;
mod profiled;
mod recorder;
mod recording;
mod replay;
mod runtime;
mod step;
mod streams;
#[cfg(test)]
pub(crate) mod testing;
mod tuner;
mod variant;
mod variants;

pub use log::StepStats;
pub use step::CompiledStep;

use crate::error::{Result, Site};
use crate::tensor::Tensor;

/// One call of a step.
struct StepCall<'a, O> {
    inputs: &'a [Tensor],
    /// Inputs from this index on are used in place, never copied into the arena.
    first_in_place: usize,
    /// The user's closure, adapted to take the inputs as one flat slice.
    body: &'a mut dyn FnMut(&[Tensor]) -> Result<O>,
    /// A hash of the closure's own bytes, which are its captures or their addresses.
    captures: u64,
    site: Site,
}
