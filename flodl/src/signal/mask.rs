//! How much of each point of a spectrum belongs to one of two rivals.

use flodl::cuda::{Grid, Kernel, KernelBuilder};
use flodl::{Result, Tensor};

use super::real_type;
use crate::require::require;

/// `own^power / (own^power + (margin · rival)^power)`, for magnitudes, which are not negative.
///
/// It is 0.5 where both are zero, and their loudness does not matter. An infinite power gives all to
/// the larger.
#[track_caller]
pub fn soft_mask(own: &Tensor, rival: &Tensor, power: f64, margin: f64) -> Result<Tensor> {
    check(power, margin, "soft_mask")?;
    let rival = (rival * margin)?;
    let larger = own.maximum(&rival)?;
    let silent = larger.eq(0)?.to_dtype(larger.dtype())?;
    // Each is at most 1 and one is 1, so no power overflows and the sum does not vanish.
    let larger = (larger + &silent)?;
    let weight = |part: &Tensor| ((part + &silent)? / &larger)?.pow(power);
    let own = weight(own)?;
    &own / (weight(&rival)? + &own)
}

#[track_caller]
pub(super) fn check(power: f64, margin: f64, op: &'static str) -> Result<()> {
    require!(power > 0.0, op, InvalidArgument, "the power is {power}, and must be positive");
    require!(
        margin >= 1.0 && margin.is_finite(),
        op,
        InvalidArgument,
        "the margin is {margin}, and must be at least 1"
    );
    Ok(())
}

pub(super) fn kernel(real: &str) -> KernelBuilder {
    Kernel::builder(include_str!("mask.cu"), &format!("share_out<{real}>"))
}

/// The spectrum under each rival's mask, stacked. All three have one shape.
#[track_caller]
pub(super) fn share_out(
    spectrum: &Tensor,
    [first, second]: [&Tensor; 2],
    power: f64,
    margins: [f64; 2],
) -> Result<Tensor> {
    let spectrum = spectrum.contiguous()?;
    if !spectrum.device().is_cuda() {
        let masks = [
            soft_mask(first, second, power, margins[0])?,
            soft_mask(second, first, power, margins[1])?,
        ];
        return spectrum * Tensor::stack(&masks, 0);
    }
    let (count, shape) = (spectrum.numel(), [&[2], &spectrum.shape()[..]].concat());
    let kernel = kernel(real_type(first, "Hpss::separate")?).build(spectrum.device())?;
    let (first, second) = (first.contiguous()?, second.contiguous()?);
    #[allow(unsafe_code)]
    // SAFETY: each input has `count` elements, and the kernel writes all of twice that many.
    unsafe {
        let parts = Tensor::empty(&shape, spectrum.options())?;
        kernel.launch(
            Grid::over(count),
            &[&spectrum, &first, &second, &parts, &count, &power, &margins[0], &margins[1]],
        )?;
        Ok(parts)
    }
}
