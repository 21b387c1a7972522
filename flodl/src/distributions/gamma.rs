//! The gamma distribution.

use super::density::{on_support, times_log};
use super::parameters::{check_positive, for_draws, pair, tiny, widened};
use super::{Distribution, KlDivergence, Reparameterized, sample_by_rsample};
use crate::error::Site;
use crate::raw::{GeneratorHandle, aten};
use crate::{Operand, Result, Tensor};

/// The density `rateᵃ xᵃ⁻¹ exp(-rate · x) / Γ(a)` for a concentration `a`, from zero on.
#[derive(Clone, Debug)]
pub struct Gamma {
    concentration: Tensor,
    rate: Tensor,
}

impl Gamma {
    /// With these shapes and inverse scales.
    #[track_caller]
    pub fn new(concentration: impl Operand, rate: impl Operand) -> Result<Self> {
        let site = Site::here("Gamma::new");
        let [concentration, rate] = pair([concentration.resolve()?, rate.resolve()?], site)?;
        check_positive(&concentration, "concentration", site)?;
        check_positive(&rate, "rate", site)?;
        Ok(Self { concentration, rate })
    }

    /// The shapes.
    pub fn concentration(&self) -> &Tensor {
        &self.concentration
    }

    /// The inverses of the scales.
    pub fn rate(&self) -> &Tensor {
        &self.rate
    }
}

impl Distribution for Gamma {
    fn batch_shape(&self) -> Vec<usize> {
        self.concentration.shape()
    }

    sample_by_rsample!();

    fn log_prob(&self, value: &Tensor) -> Result<Tensor> {
        let Self { concentration: a, rate } = self;
        on_support(value, &value.lt(0)?, 1.0, |x| {
            let normalizer = ((a * rate.log()?)? - a.lgamma()?)?;
            (normalizer + times_log(&(a - 1)?, x)?)? - rate * x
        })
    }

    fn entropy(&self) -> Result<Tensor> {
        let Self { concentration: a, rate } = self;
        ((a - rate.log()?)? + a.lgamma()?)? + (1.0 - a)? * a.digamma()?
    }

    fn mean(&self) -> Result<Tensor> {
        &self.concentration / &self.rate
    }

    fn variance(&self) -> Result<Tensor> {
        &self.concentration / self.rate.square()?
    }
}

impl Reparameterized for Gamma {
    fn rsample(&self, shape: &[usize]) -> Result<Tensor> {
        let shapes = for_draws(&widened(&self.concentration)?, shape)?;
        let standard: Tensor = aten!(Site::here("Gamma::rsample") => "_standard_gamma", shapes, GeneratorHandle::scoped(shapes.device()))?;
        // A draw that underflowed to zero would have no finite density.
        let dtype = self.rate.dtype();
        (standard / &self.rate)?.to_dtype(dtype)?.clamp_min(tiny(dtype))
    }
}

impl KlDivergence for Gamma {
    fn kl_divergence(&self, other: &Self) -> Result<Tensor> {
        let (a, b) = (&self.concentration, &other.concentration);
        let ratio = (&other.rate / &self.rate)?;
        let of_shapes = ((b.lgamma()? - a.lgamma()?)? + (a - b)? * a.digamma()?)?;
        (of_shapes - b * ratio.log()?)? + (ratio - 1)? * a
    }
}
