//! Spectrograms, and the separation of harmonic from percussive sound.
//!
#![doc = include_str!("../../docs/signal.md")]

mod hpss;
mod mask;
mod median;
mod mel;
mod stft;
mod window;

pub use hpss::{Hpss, Parts, Separator};
pub use mask::soft_mask;
pub use median::median_filter;
pub use mel::Mel;
pub use stft::Stft;
pub use window::Window;

use flodl::{DType, Result, Tensor};

use crate::require::require;

/// CUDA's name for the dtype, which must be one of the two that all of this module takes.
#[track_caller]
fn real_type(tensor: &Tensor, op: &'static str) -> Result<&'static str> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    require!(
        matches!(dtype, DType::F32 | DType::F64),
        op,
        DType,
        "expected f32 or f64; got {dtype}{shape:?}"
    );
    require!(!shape.is_empty(), op, Shape, "expected at least one axis; got a single number");
    Ok(if dtype == DType::F32 { "float" } else { "double" })
}

#[cfg(all(test, feature = "cuda"))]
#[test]
fn every_kernel_compiles() -> Result<()> {
    for real in ["float", "double"] {
        for kernel in [
            mask::kernel(real),
            median::kernel(real, 1),
            median::kernel(real, 31),
            median::kernel(real, 101),
        ] {
            kernel.check((9, 0))?;
        }
    }
    Ok(())
}
