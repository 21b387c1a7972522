//! Measuring, clipping and accumulating gradients. None of it makes the host wait for a GPU.

use std::collections::HashSet;

use crate::error::{Site, ensure};
use crate::raw::{List, aten};
use crate::{DType, Parameter, Result, Tensor, TensorOptions, no_grad};

/// The gradients that are set, each once, in lists of one dtype and device.
pub(super) fn gradient_lists(parameters: &[Parameter]) -> Vec<(TensorOptions, Vec<Tensor>)> {
    let (mut lists, mut seen) = (Vec::<(TensorOptions, Vec<Tensor>)>::new(), HashSet::new());
    let grads = parameters.iter().filter_map(|parameter| parameter.grad());
    for grad in grads.filter(|grad| seen.insert(grad.0.id())) {
        match lists.iter_mut().find(|(options, _)| *options == grad.options()) {
            Some((_, list)) => list.push(grad),
            None => lists.push((grad.options(), vec![grad])),
        }
    }
    lists
}

/// The `p`-norm of all gradients taken as one vector, as one value on the first one's device.
#[track_caller]
pub fn grad_norm(parameters: &[Parameter], p: f64) -> Result<Tensor> {
    let site = Site::here("grad_norm");
    ensure!(p > 0.0, site, InvalidArgument, "the order of the norm is {p}, and must be positive");
    let lists = gradient_lists(parameters);
    let Some(device) = lists.first().map(|(options, _)| options.device) else {
        return Tensor::zeros(&[], TensorOptions::default());
    };
    no_grad(|| {
        let mut norms = Vec::new();
        for (options, grads) in &lists {
            // A sum of squares soon overflows half precision.
            let dtype = matches!(options.dtype, DType::F16 | DType::BF16).then_some(DType::F32);
            let each: Vec<Tensor> =
                aten!(site => "_foreach_norm.Scalar", List::of(grads), p, dtype)?;
            norms.push(Tensor::stack(&each, 0)?.to(device)?);
        }
        Tensor::cat(&norms, 0)?.norm(p, ..)
    })
}

/// Scales the gradients down together, so that their 2-norm is at most `max_norm`. Returns the norm
/// that they had.
///
/// ```
/// # use flodl::{Parameter, Tensor, optim::clip_grad_norm};
/// let x = Parameter::new(Tensor::from_slice(&[3.0_f32, 4.0], &[2])?)?;
/// x.square()?.sum(..)?.backward()?;
/// assert_eq!(clip_grad_norm(&[x.clone()], 1.0)?.item::<f32>()?, 10.0);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn clip_grad_norm(parameters: &[Parameter], max_norm: f64) -> Result<Tensor> {
    let site = Site::here("clip_grad_norm");
    ensure!(max_norm >= 0.0, site, InvalidArgument, "the largest norm is {max_norm}");
    let norm = grad_norm(parameters, 2.0)?;
    let factor = (max_norm / (&norm + 1e-6)?)?.clamp_max(1)?;
    for (options, grads) in gradient_lists(parameters) {
        let factor = factor.to(options.device)?;
        let () = no_grad(|| aten!(site => "_foreach_mul_.Tensor", List::of(&grads), factor))?;
    }
    Ok(norm)
}

/// Brings each element of the gradients into ±`limit`.
#[track_caller]
pub fn clip_grad_value(parameters: &[Parameter], limit: f64) -> Result<()> {
    let site = Site::here("clip_grad_value");
    ensure!(limit >= 0.0, site, InvalidArgument, "the limit is {limit}");
    no_grad(|| {
        gradient_lists(parameters).iter().try_for_each(|(_, grads)| {
            let () = aten!(site => "_foreach_clamp_min_.Scalar", List::of(grads), -limit)?;
            aten!(site => "_foreach_clamp_max_.Scalar", List::of(grads), limit)
        })
    })
}

/// Adds up the gradients of a batch that is too large for one pass, and returns its loss.
///
/// It cuts `batch` into about `parts` along the first axis, and runs a forward and a backward pass
/// for each in turn. `mean_loss` gives a part's mean loss, which is weighted by that part's length.
///
/// ```
/// # use flodl::{Tensor, nn::{Linear, mse_loss}, optim::accumulate};
/// let net = Linear::new(4, 1)?;
/// let (x, y) = (Tensor::ones(&[64, 4], Default::default())?, Tensor::ones(&[64, 1], Default::default())?);
/// let loss = accumulate([&x, &y], 8, |[x, y]| mse_loss(&net.forward(x)?, y))?;
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn accumulate<const N: usize>(
    batch: [&Tensor; N],
    parts: usize,
    mut mean_loss: impl FnMut([&Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let site = Site::here("accumulate");
    let shapes = batch.map(Tensor::shape);
    let samples = shapes.first().and_then(|shape| shape.first()).copied().unwrap_or(0);
    let alike = samples > 0 && shapes.iter().all(|shape| shape.first() == Some(&samples));
    ensure!(alike, site, Shape, "expected first axes of one length, not zero; got {shapes:?}");
    ensure!(parts > 0, site, InvalidArgument, "the number of parts is zero");
    let (longest, mut losses) = (samples.div_ceil(parts), Vec::new());
    for start in (0..samples).step_by(longest) {
        let (length, mut part) = (longest.min(samples - start), batch.map(Tensor::clone));
        for tensor in &mut part {
            *tensor = tensor.narrow(0, start as isize, length)?;
        }
        let loss = (mean_loss(part.each_ref())? * (length as f64 / samples as f64))?;
        loss.backward()?;
        losses.push(loss.detach()?);
    }
    Tensor::stack(&losses, 0)?.sum(0)
}
