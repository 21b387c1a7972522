//! The Poisson distribution.

use super::density::{on_support, times_log};
use super::parameters::{check, for_draws, single, widened};
use super::{Distribution, KlDivergence};
use crate::error::{ErrorKind, Site};
use crate::raw::{GeneratorHandle, aten};
use crate::{DType, Operand, Result, Tensor};

/// The probability `rateᵏ exp(-rate) / k!` of each count `k`. Draws have the rate's dtype. The entropy has no
/// closed form, and asking for it is an error.
#[derive(Clone, Debug)]
pub struct Poisson {
    rate: Tensor,
}

impl Poisson {
    /// With these means.
    #[track_caller]
    pub fn new(rate: impl Operand) -> Result<Self> {
        let site = Site::here("Poisson::new");
        let rate = single(rate.resolve()?, site)?;
        check(&rate, "the rate must be finite and not negative", site, |x| {
            x.ge(0)?.logical_and(&x.isfinite()?)
        })?;
        Ok(Self { rate })
    }

    /// The means.
    pub fn rate(&self) -> &Tensor {
        &self.rate
    }
}

impl Distribution for Poisson {
    fn batch_shape(&self) -> Vec<usize> {
        self.rate.shape()
    }

    fn sample(&self, shape: &[usize]) -> Result<Tensor> {
        let rates = for_draws(&widened(&self.rate.detach()?)?, shape)?;
        aten!("poisson", rates, GeneratorHandle::scoped(rates.device()))
            .map(Tensor)?
            .to_dtype(self.rate.dtype())
    }

    fn log_prob(&self, value: &Tensor) -> Result<Tensor> {
        let counts = widened(value)?;
        let outside = counts.lt(0)?.logical_or(&counts.frac()?.gt(0)?)?;
        let log_mass = |k: &Tensor| {
            // The terms nearly cancel for large counts.
            let (k, rate) = (k.to_dtype(DType::F64)?, self.rate.to_dtype(DType::F64)?);
            (times_log(&k, &rate)? - rate)? - (k + 1)?.lgamma()?
        };
        on_support(&counts, &outside, 0.0, log_mass)?.to_dtype(self.rate.dtype())
    }

    fn entropy(&self) -> Result<Tensor> {
        Err(Site::here("Poisson::entropy").error(ErrorKind::Unsupported, "it has no closed form"))
    }

    fn mean(&self) -> Result<Tensor> {
        Ok(self.rate.clone())
    }

    fn variance(&self) -> Result<Tensor> {
        Ok(self.rate.clone())
    }
}

impl KlDivergence for Poisson {
    fn kl_divergence(&self, other: &Self) -> Result<Tensor> {
        let log_ratio = (times_log(&self.rate, &self.rate)? - times_log(&self.rate, &other.rate)?)?;
        (log_ratio - &self.rate)? + &other.rate
    }
}
