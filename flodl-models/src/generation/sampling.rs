//! From logits to a token, on the device.

use flodl::{DType, Result, Tensor};

use super::GenerationOptions;
use crate::error::ensure;

/// What decides the operations that choose a token. The numbers that they use are tensors, so that another
/// temperature needs no other compiled step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Choice {
    Greedy,
    Drawn { top_k: Option<usize>, has_top_p: bool },
}

impl Choice {
    #[track_caller]
    pub fn new(options: &GenerationOptions) -> Result<Self> {
        let (GenerationOptions { temperature, top_k, top_p, .. }, op) =
            (options, "GenerationOptions");
        ensure!(
            (0.0..f64::INFINITY).contains(temperature),
            op,
            InvalidArgument,
            "the temperature is {temperature}"
        );
        ensure!(
            *top_p > 0.0 && *top_p <= 1.0,
            op,
            InvalidArgument,
            "top_p is {top_p}, not above 0 and at most 1"
        );
        ensure!(*top_k != Some(0), op, InvalidArgument, "a top_k of 0 leaves no token");
        Ok(if *temperature == 0.0 {
            Self::Greedy
        } else {
            Self::Drawn { top_k: *top_k, has_top_p: *top_p < 1.0 }
        })
    }

    /// The tensor that [`choose`](Self::choose) takes.
    pub fn numbers(options: &GenerationOptions) -> Result<Tensor> {
        let numbers =
            [options.temperature, options.top_p].map(|number| number.clamp(1e-30, 1e30) as f32);
        Tensor::from_slice(&numbers, &[2])
    }

    /// A token for each row of logits, or -1 where those are not finite. `draws` is uniform on [0, 1), `[rows, 1]`.
    pub fn choose(self, logits: &Tensor, numbers: &Tensor, draws: &Tensor) -> Result<Tensor> {
        let logits = logits.to_dtype(DType::F32)?;
        let largest = logits.amax_keepdim(1)?;
        let tokens = match self {
            Self::Greedy => first_where(&logits.eq(&largest)?)?,
            Self::Drawn { top_k, has_top_p } => {
                let (vocabulary, logits) =
                    (logits.size(1)?, ((logits - &largest)? / numbers.get(0))?);
                let (logits, order) = match top_k.filter(|&count| count < vocabulary) {
                    Some(count) => logits.topk(count, 1).map(|(top, order)| (top, Some(order)))?,
                    None if has_top_p => {
                        logits.sort(1, true).map(|(all, order)| (all, Some(order)))?
                    }
                    None => (logits, None),
                };
                let place =
                    draw(&logits.softmax(1)?, has_top_p.then_some(&numbers.get(1)?), draws)?;
                order.map_or(Ok(place.clone()), |order| order.gather(1, &place))?
            }
        };
        tokens.masked_fill(&largest.abs()?.lt(f64::INFINITY)?.logical_not()?, -1)?.squeeze(1)
    }
}

/// The place at which the running sum of the probabilities passes the draw. With `top_p` they must be in falling order.
fn draw(probabilities: &Tensor, top_p: Option<&Tensor>, draws: &Tensor) -> Result<Tensor> {
    let (sums, mut is_left_out) = (probabilities.cumsum(1)?, probabilities.eq(0)?);
    if let Some(top_p) = top_p {
        is_left_out = is_left_out.logical_or(&(&sums - probabilities)?.ge(top_p)?)?;
    }
    // However the sums are rounded, the last kept token reaches the threshold, and no excluded token does.
    let sums = sums.masked_fill(&is_left_out, -1)?;
    first_where(&sums.ge(sums.amax_keepdim(1)? * draws)?)
}

/// The first place in each row that is true, or else its last, `[rows, 1]`. A minimum of real numbers is fused,
/// and `argmax` is not.
fn first_where(flags: &Tensor) -> Result<Tensor> {
    let count = flags.size(1)?;
    let places = Tensor::arange(0, count, 1, flags.options().dtype(DType::F64))?;
    places.masked_fill(&flags.logical_not()?, count - 1)?.amin_keepdim(1)?.to_dtype(DType::I64)
}
