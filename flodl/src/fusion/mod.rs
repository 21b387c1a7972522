//! Compiles a step's program to move less memory, hold less of it, and take fewer kernels.
//!
//! A `program`'s hand-written `attention` is first replaced, and its tensors get a better `layout`. `lower` turns most operators into `loops`, and the
//! `passes` join and prune those. Matrix products, convolutions, attention and all that has no rule stay
//! calls of libtorch. The `schedule` puts both kinds on streams, `memory` decides what is recomputed and
//! where each buffer lies, and each loop becomes a `kernel`. None of this needs a GPU or holds a tensor.

mod attention;
mod buffers;
mod code;
mod cost;
mod dependencies;
mod kernel;
mod layout;
mod loops;
mod lower;
mod memory;
mod passes;
pub(crate) mod program;
mod report;
mod schedule;
mod target;
#[cfg(test)]
mod tests;
mod trials;

pub(crate) use code::Code;
#[cfg(any(test, feature = "host-machine"))]
pub(crate) use kernel::{ATTENTION_PRELUDE, Family, MOST_PARAMETERS, PRELUDE};
pub(crate) use kernel::{BOX, Boxes, KernelSet, Launch, Pointer};
pub(crate) use layout::{traced_layout, with_channels_last};
pub(crate) use memory::{BLOCK, MemoryPlan, blocks};
pub(crate) use report::Mebibytes;
pub(crate) use schedule::{COLLECTIVES, MAIN, Step, segments};
pub(crate) use target::{Fusion, Target};
pub(crate) use trials::{Fragment, NoTrials, Trials};
