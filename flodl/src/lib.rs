#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

// Lets `#[derive(Module)]` name this crate from inside it.
extern crate self as flodl;

pub mod autograd;
pub mod backend;
pub mod checkpoint;
mod compile;
pub mod cuda;
pub mod data;
pub mod debug;
mod device;
pub mod distributed;
pub mod distributions;
mod dtype;
mod environment;
mod error;
#[cfg(feature = "event-camera")]
pub mod event_camera;
pub mod export;
mod fusion;
pub mod hooks;
#[cfg(test)]
mod host_work_tests;
pub mod interop;
pub mod io;
pub mod metrics;
mod module;
pub mod nn;
mod on_drop;
pub mod optim;
mod ordering;
pub mod profile;
mod raw;
mod replace;
#[cfg(any(feature = "event-camera", feature = "signal"))]
mod require;
mod resume;
mod scalar;
mod setters;
#[cfg(feature = "signal")]
pub mod signal;
mod tensor;
mod tensor_options;
pub mod testing;
mod text;
#[cfg(any(feature = "event-camera", feature = "signal"))]
mod vectors;

pub use flodl_derive::Module;
/// Arithmetic on tensors as Python writes it, with no `&` and no `?` inside.
///
/// Rust lets no library define `+` for two `Result`s, so `&a * &b + &c * &d` needs a `?` on one side. This macro
/// rewrites `+`, `-`, `*` and `/`, and gives the first error.
///
/// ```
/// # use flodl::{Tensor, formula};
/// # let x = Tensor::full(&[2], 3.0, Default::default())?;
/// # let (rotated, angle) = (x.ones_like()?, x.zeros_like()?);
/// let y = formula!(x * angle.cos() + rotated * angle.sin())?;
/// let keep = 0.75;
/// let mixed = formula!(keep * y + (1 - keep) * -x)?;
/// assert_eq!(mixed.to_vec::<f32>()?, [1.5; 2]);
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// An operand is any Rust expression that gives a tensor, a parameter, a number or a `Result<Tensor>`, and it is only
/// borrowed. Within an operand, as in a call's arguments, the operators are Rust's own. Numbers divide as in Python:
/// `1 / 2` is 0.5.
///
pub use flodl_derive::formula;
pub use half::{bf16, f16};
pub use num_complex::Complex;

pub use autograd::mode::{
    autocast, autocast_dtype, enable_grad, fp8, inference_mode, is_grad_enabled, no_grad,
};
pub use compile::{CompiledStep, StepStats};
pub use cuda::{CudaEvent, CudaEventFlags, CudaStream, SharedTensor, Worker};
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use module::{
    Buffer, LoadOptions, LoadReport, Misshapen, Mode, Module, Parameter, Summary, Visitor,
};
pub use scalar::Scalar;
pub use tensor::{
    AttentionOptions, Axes, BatchNormOptions, ConvOptions, Extent, FftNorm, Generator, GridPadding,
    INFER, Index, Indices, Interpolation, MemoryFormat, OpValue, Operand, Packing, Pad,
    PoolOptions, Reduce, Tensor, TensorGroup, TensorOptions, call_op, manual_seed,
};

/// What `formula!` expands to.
#[doc(hidden)]
pub mod __private {
    pub use crate::tensor::formula::{Term, ToTerm};
}

/// The names that nearly every training program uses: `use flodl::prelude::*`.
pub mod prelude {
    pub use crate::optim::Optimizer;
    pub use crate::{
        CompiledStep, DType, Device, Module, Result, Tensor, TensorOptions, autocast, no_grad,
    };
}
