//! Making tensors of constants and ranges.

use super::Tensor;
use crate::error::{Result, Site, ensure};
use crate::raw::{Unset, aten};
use crate::scalar::Scalar;
use crate::tensor_options::TensorOptions;

/// # Creation
impl Tensor {
    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: &[usize], options: TensorOptions) -> Result<Self> {
        aten!("zeros", shape, options.dtype, Unset, options.device)
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: &[usize], options: TensorOptions) -> Result<Self> {
        aten!("ones", shape, options.dtype, Unset, options.device)
    }

    /// A tensor with `value` in every element.
    #[track_caller]
    pub fn full(shape: &[usize], value: impl Into<Scalar>, options: TensorOptions) -> Result<Self> {
        aten!("full", shape, value.into(), options.dtype, Unset, options.device)
    }

    /// `start`, `start + step` and so on, stopping before `end`.
    #[track_caller]
    pub fn arange<T: Into<Scalar>>(
        start: T,
        end: T,
        step: T,
        options: TensorOptions,
    ) -> Result<Self> {
        let [start, end, step]: [Scalar; 3] = [start, end, step].map(T::into);
        if !options.dtype.is_floating_point() {
            // libtorch divides by the step as an integer, which traps if it is zero or overflows.
            let whole =
                |number| matches!(number, Scalar::Int(number) if number.unsigned_abs() < 1 << 61);
            ensure!(
                [start, end, step].into_iter().all(whole),
                Site::here("arange"),
                InvalidArgument,
                "a range of {} needs integers below 2^61; got {start}, {end} and {step}",
                options.dtype
            );
        }
        aten!("arange.start_step", start, end, step, options.dtype, Unset, options.device)
    }

    /// `count` evenly spaced values from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, count: usize, options: TensorOptions) -> Result<Self> {
        aten!("linspace", start, end, count, options.dtype, Unset, options.device)
    }

    /// Ten to the power of each value of [`linspace`](Self::linspace).
    #[track_caller]
    pub fn logspace(start: f64, end: f64, count: usize, options: TensorOptions) -> Result<Self> {
        aten!("logspace", start, end, count, Unset, options.dtype, Unset, options.device)
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(size: usize, options: TensorOptions) -> Result<Self> {
        aten!("eye", size, options.dtype, Unset, options.device)
    }

    /// `value` with this tensor's shape, dtype, device and order in memory.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Self> {
        aten!("full_like", self, value.into())
    }

    /// Zeros with this tensor's shape, dtype, device and order in memory.
    #[track_caller]
    pub fn zeros_like(&self) -> Result<Self> {
        aten!("zeros_like", self)
    }

    /// Ones with this tensor's shape, dtype, device and order in memory.
    #[track_caller]
    pub fn ones_like(&self) -> Result<Self> {
        aten!("ones_like", self)
    }

    /// Sets every element to `value`.
    #[track_caller]
    pub fn fill_(&self, value: impl Into<Scalar>) -> Result<()> {
        aten!("fill_.Scalar", self, value.into())
    }
}
