//! The modes of a thread: whether it records operations, and in what precision it runs them.

use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::raw::switch::Switch;

/// Runs `body` without recording operations for the backward pass, on this thread.
///
/// ```
/// # use flodl::{Tensor, no_grad};
/// let weight = Tensor::ones(&[2], Default::default())?.with_grad()?;
/// no_grad(|| weight.mul_(0.5))?;
/// assert!(!no_grad(|| &weight * 2)?.requires_grad());
/// # Ok::<(), flodl::Error>(())
/// ```
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    let _held = Switch::Grad.hold(false);
    body()
}

/// Runs `body` with operations recorded, even inside [`no_grad`] or [`inference_mode`].
pub fn enable_grad<R>(body: impl FnOnce() -> R) -> R {
    with_inference(false, body)
}

/// Like [`no_grad`], and a little faster. The tensors made in it can never be saved for a backward
/// pass, nor changed in place outside it; a [`copy`](crate::Tensor::copy) of one can.
pub fn inference_mode<R>(body: impl FnOnce() -> R) -> R {
    with_inference(true, body)
}

fn with_inference<R>(on: bool, body: impl FnOnce() -> R) -> R {
    let _grad = Switch::Grad.hold(!on);
    let _inference = Switch::Inference.hold(on);
    body()
}

/// Whether this thread records operations for the backward pass.
pub fn is_grad_enabled() -> bool {
    Switch::Grad.is_on()
}

/// Runs `body` in mixed precision, on this thread and on every device.
///
/// Matrix products, convolutions and attention run in `dtype`, which is `BF16` or `F16`, while
/// losses and other delicate operations stay in `f32`, as in PyTorch. `F32` turns it off inside an
/// outer scope. A backward pass follows the dtypes of its forward pass, wherever it is started.
/// With `F16`, use a [`GradScaler`](crate::optim::GradScaler).
///
/// ```
/// # use flodl::{DType, Tensor, autocast};
/// let x = Tensor::ones(&[2, 2], Default::default())?;
/// assert_eq!(autocast(DType::BF16, || x.matmul(&x))?.dtype(), DType::BF16);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn autocast<T>(dtype: DType, body: impl FnOnce() -> Result<T>) -> Result<T> {
    ensure!(
        matches!(dtype, DType::BF16 | DType::F16 | DType::F32),
        Site::here("autocast"),
        DType,
        "expected bf16, f16, or f32 to turn it off; got {dtype}"
    );
    let _on = Switch::Autocast.hold(dtype != DType::F32);
    let _which = Switch::AutocastF16.hold(dtype == DType::F16);
    body()
}

/// What the innermost [`autocast`] of this thread was given, or `F32` outside any.
pub fn autocast_dtype() -> DType {
    crate::raw::switch::autocast_dtype()
}

/// Runs `body` with large linear layers in 8-bit floats, on this thread.
///
/// It applies to each [`Linear`](crate::nn::Linear), the projections of attention and an exported model's linear
/// layers, if they would otherwise run in 16 bits. The numbers of rows, inputs and outputs must be multiples
/// of 16 and at least 128, and their product at least 2²⁷. Other layers run as usual.
///
/// Inputs and weights are cast to [`DType::F8E4M3`] and gradients to [`DType::F8E5M2`], each scaled by its
/// largest magnitude at that moment. So there is no state, and a run resumes exactly. The casts pay only in a
/// [`CompiledStep`](crate::CompiledStep), which fuses them. A GPU needs compute capability 8.9; a CPU is slow,
/// but serves for tests. There are no second derivatives.
///
/// ```
/// # use flodl::{DType, Tensor, autocast, fp8, nn::Linear};
/// let (layer, x) = (Linear::new(512, 512)?, Tensor::randn(&[512, 512], Default::default())?);
/// let y = autocast(DType::BF16, || fp8(true, || layer.forward(&x)))?;
/// y.square()?.mean(..)?.backward()?;
/// # Ok::<(), flodl::Error>(())
/// ```
pub fn fp8<R>(is_on: bool, body: impl FnOnce() -> R) -> R {
    let _held = Switch::Fp8.hold(is_on);
    body()
}
