//! The Dirichlet distribution.

use super::density::{batch_of, check_same_length, times_log};
use super::parameters::{check_positive, check_vectors, epsilon, for_draws, tiny, widened};
use super::{Distribution, KlDivergence, Reparameterized, sample_by_rsample};
use crate::autograd::{Context, Function};
use crate::error::Site;
use crate::raw::{GeneratorHandle, aten};
use crate::{Result, Tensor};

/// The density `∏ xᵢ^(aᵢ - 1) / B(a)` of vectors that sum to one, for concentrations `a`.
#[derive(Clone, Debug)]
pub struct Dirichlet {
    concentration: Tensor,
}

impl Dirichlet {
    /// With these concentrations, `[batch..., n]`.
    #[track_caller]
    pub fn new(concentration: &Tensor) -> Result<Self> {
        let site = Site::here("Dirichlet::new");
        check_vectors(concentration, site)?;
        check_positive(concentration, "concentration", site)?;
        Ok(Self { concentration: concentration.clone() })
    }

    /// `[batch..., n]`
    pub fn concentration(&self) -> &Tensor {
        &self.concentration
    }

    #[track_caller]
    fn total(&self) -> Result<Tensor> {
        self.concentration.sum_keepdim(-1)
    }

    /// log B(a)
    #[track_caller]
    fn log_beta(&self) -> Result<Tensor> {
        self.concentration.lgamma()?.sum(-1)? - self.concentration.sum(-1)?.lgamma()?
    }

    /// The mean of each entry's logarithm.
    #[track_caller]
    fn mean_log(&self) -> Result<Tensor> {
        self.concentration.digamma()? - self.total()?.digamma()?
    }
}

impl Distribution for Dirichlet {
    fn batch_shape(&self) -> Vec<usize> {
        batch_of(&self.concentration)
    }

    fn event_shape(&self) -> Vec<usize> {
        Vec::from_iter(self.concentration.shape().pop())
    }

    sample_by_rsample!();

    fn log_prob(&self, value: &Tensor) -> Result<Tensor> {
        check_same_length(&self.concentration, value, Site::here("Dirichlet::log_prob"))?;
        let slack = epsilon(value.dtype()).max(epsilon(self.concentration.dtype())).sqrt();
        let misses_one = (value.sum_keepdim(-1)? - 1)?.abs()?.gt(slack)?;
        let outside = value.lt(0)?.any_keepdim(-1)?.logical_or(&misses_one)?;
        let terms = times_log(&(&self.concentration - 1)?, &value.masked_fill(&outside, 1)?)?;
        (terms.sum(-1)? - self.log_beta()?)?.masked_fill(&outside.squeeze(-1)?, f64::NEG_INFINITY)
    }

    fn entropy(&self) -> Result<Tensor> {
        self.log_beta()? - ((&self.concentration - 1)? * self.mean_log()?)?.sum(-1)?
    }

    fn mean(&self) -> Result<Tensor> {
        &self.concentration / self.total()?
    }

    fn variance(&self) -> Result<Tensor> {
        let mean = self.mean()?;
        (&mean * (1.0 - &mean)?)? / (self.total()? + 1)?
    }
}

impl Reparameterized for Dirichlet {
    fn rsample(&self, shape: &[usize]) -> Result<Tensor> {
        let [draws] = Draw.apply([&for_draws(&widened(&self.concentration)?, shape)?])?;
        // A draw that was rounded to zero or one would have no finite density.
        let dtype = self.concentration.dtype();
        draws.to_dtype(dtype)?.clamp(tiny(dtype), 1.0 - epsilon(dtype) / 2.0)
    }
}

impl KlDivergence for Dirichlet {
    fn kl_divergence(&self, other: &Self) -> Result<Tensor> {
        check_same_length(
            &self.concentration,
            &other.concentration,
            Site::here("Dirichlet::kl_divergence"),
        )?;
        let terms = ((&self.concentration - &other.concentration)? * self.mean_log()?)?;
        (other.log_beta()? - self.log_beta()?)? + terms.sum(-1)?
    }
}

/// A draw for each vector of concentrations, with its pathwise derivative (Jankowiak and Obermeyer, 2018).
struct Draw;

impl Function<1, 1> for Draw {
    fn forward(
        &mut self,
        [concentration]: [&Tensor; 1],
        context: &mut Context,
    ) -> Result<[Tensor; 1]> {
        let draws = aten!(
            "_sample_dirichlet",
            concentration,
            GeneratorHandle::scoped(concentration.device())
        )?;
        context.save(&draws);
        context.save(concentration);
        Ok([draws])
    }

    fn backward(&self, [grad]: [&Tensor; 1], context: &Context) -> Result<[Option<Tensor>; 1]> {
        let [draws, concentration] = context.saved()?;
        let total = concentration.sum_keepdim(-1)?.expand_as(concentration)?;
        let slopes: Tensor = aten!("_dirichlet_grad", draws, concentration, total)?;
        Ok([Some((slopes * (grad - (draws * grad)?.sum_keepdim(-1)?)?)?)])
    }
}
