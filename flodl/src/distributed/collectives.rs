//! What all ranks do together with a tensor each.

use super::Group;
use super::links::Links;
use crate::error::{Result, Site, ensure};
use crate::metrics::Mean;
use crate::raw::aten;
use crate::raw::c10d::{Collective, Combine};
use crate::{DType, Reduce, Tensor, cuda, is_grad_enabled};

/// # Collectives
///
/// Each collective returns a new tensor on its argument's device, and leaves the argument unchanged. None is
/// differentiable, so `detach` a tensor that requires a gradient.
///
/// With NCCL, a collective on the group's GPU is queued on the current stream, and works in a
/// [`CompiledStep`](crate::CompiledStep). The host then waits only for the other hosts to make the same call. Otherwise
/// the host waits for the result.
impl Group {
    /// All ranks' tensors, combined element by element. `bool` and `i16` are not supported.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, how: Reduce) -> Result<Tensor> {
        self.reduce(tensor, how, false, Site::here("all_reduce"))
    }

    /// This rank's part of what [`all_reduce`](Self::all_reduce) gives, cut evenly along the first axis.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, how: Reduce) -> Result<Tensor> {
        self.reduce(tensor, how, true, Site::here("reduce_scatter"))
    }

    /// The tensor of the rank `root`. On the other ranks, `tensor` only gives the shape, the dtype and the device.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        let (site, size) = (Site::here("broadcast"), self.size());
        let plan = |own: Tensor| {
            ensure!(root < size, site, InvalidArgument, "there is no rank {root} among {size}");
            let bytes = cast(&own, DType::U8)?;
            Ok((Collective::Broadcast { root }, bytes.clone(), bytes))
        };
        let bytes = self.collect(&format!("broadcast from rank {root}"), tensor, site, plan)?;
        cast(&bytes, tensor.dtype())?.reshape(&tensor.shape())
    }

    /// All ranks' tensors, stacked along a new first axis.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let plan = |own: Tensor| {
            let bytes = cast(&own, DType::U8)?;
            let all = Tensor::zeros(&[self.size() * bytes.numel()], bytes.options())?;
            Ok((Collective::AllGather, bytes, all))
        };
        let bytes = self.collect("all_gather", tensor, Site::here("all_gather"), plan)?;
        cast(&bytes, tensor.dtype())?.reshape(&[&[self.size()], &tensor.shape()[..]].concat())
    }

    /// Cuts the tensor evenly along its first axis, and sends each rank its part. The result has what all ranks
    /// sent to this one, in their order, and so has the same shape.
    #[track_caller]
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor> {
        let site = Site::here("all_to_all");
        let plan = |own: Tensor| {
            self.check_divides(&tensor.shape(), site)?;
            let bytes = cast(&own, DType::U8)?;
            Ok((Collective::AllToAll, bytes.clone(), bytes.zeros_like()?))
        };
        cast(&self.collect(site.op, tensor, site, plan)?, tensor.dtype())?.reshape(&tensor.shape())
    }

    /// Returns once all ranks are here, and their GPUs have done the work so far.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let site = Site::here("barrier");
        // Checks earlier replays first: if other ranks did not match their collectives, the GPU would never finish.
        self.links.iter().try_for_each(|links| links.catch_up(site))?;
        if self.device.is_cuda() {
            cuda::synchronize(self.device)?;
        }
        match &self.links {
            Some(links) if links.monitor.is_some() => {
                links.agree("barrier".to_owned(), 0, false, site).map(drop)
            }
            Some(links) => {
                let unused = Tensor::zeros(&[1], Default::default())?;
                links.run(Collective::Barrier, &unused, &unused, site).map(drop)
            }
            None => Ok(()),
        }
    }

    /// Like [`Mean::take`], over the values of all ranks.
    #[track_caller]
    pub fn take_mean(&self, mean: &Mean) -> Result<f64> {
        let sums: Vec<f64> = self.all_reduce(&mean.sums, Reduce::Sum)?.to_vec()?;
        mean.sums.zero_().map(|()| sums[0] / sums[1])
    }

    fn reduce(&self, tensor: &Tensor, how: Reduce, scatters: bool, site: Site) -> Result<Tensor> {
        let (dtype, size, mut shape) = (tensor.dtype(), self.size(), tensor.shape());
        // Gloo's reduce-scatter is also just an all-reduce and a slice, and cannot be waited for with short timeouts.
        let cuts_here = scatters && !self.uses_nccl_for(tensor);
        let plan = |own: Tensor| {
            let combine = combination(how, dtype, site)?;
            if scatters {
                self.check_divides(&shape, site)?;
            }
            let own = real(&own)?;
            Ok(match scatters && !cuts_here {
                true => (
                    Collective::ReduceScatter(combine),
                    own.clone(),
                    Tensor::zeros(&[own.numel() / size], own.options())?,
                ),
                false => (Collective::AllReduce(combine), own.clone(), own),
            })
        };
        let mut result = self.collect(&format!("{}({how:?})", site.op), tensor, site, plan)?;
        if cuts_here {
            result = result
                .reshape(&[size, result.numel() / size])?
                .select(0, self.rank() as isize)?
                .copy()?;
        }
        if scatters {
            shape[0] /= size;
        }
        if how == Reduce::Mean {
            result.div_(size)?;
        }
        cast(&result, dtype)?.reshape(&shape)
    }

    fn check_divides(&self, shape: &[usize], site: Site) -> Result<()> {
        let size = self.size();
        ensure!(
            shape.first().is_some_and(|length| length % size == 0),
            site,
            Shape,
            "the first axis of {shape:?} cannot be cut evenly among {size} ranks"
        );
        Ok(())
    }

    fn uses_nccl_for(&self, tensor: &Tensor) -> bool {
        self.links.as_deref().is_some_and(|links: &Links| links.has_nccl_for(tensor.device()))
    }

    /// `plan` gets a flat copy, and makes the collective with its input and output. If it fails, the other
    /// ranks hear of that and do not start.
    fn collect(
        &self,
        name: &str,
        tensor: &Tensor,
        site: Site,
        plan: impl FnOnce(Tensor) -> Result<(Collective, Tensor, Tensor)>,
    ) -> Result<Tensor> {
        let (dtype, shape, on_nccl) = (tensor.dtype(), tensor.shape(), self.uses_nccl_for(tensor));
        let prepare = || {
            let loses_gradient = tensor.requires_grad() && is_grad_enabled();
            ensure!(!loses_gradient, site, Autograd, "it has no gradient; `detach` the tensor");
            plan(tensor.detach()?.reshape(&[tensor.numel()])?.copy()?)
        };
        let planned = prepare();
        let Some(links) = &self.links else { return planned.map(|(_, input, _)| input) };
        let mut what =
            format!("{name} of {dtype}{shape:?}{}", if on_nccl { " over NCCL" } else { "" });
        what.extend(
            planned.as_ref().err().map(|error| format!(", which fails ({})", error.message())),
        );
        let agreed = links.agree(what, 0, on_nccl, site);
        let (collective, input, output) = planned?;
        agreed.and_then(|_| links.run(collective, &input, &output, site))
    }
}

fn combination(how: Reduce, dtype: DType, site: Site) -> Result<Combine> {
    let (combine, suits) = match how {
        Reduce::Sum => (Combine::Sum, true),
        Reduce::Mean => (Combine::Sum, dtype.is_floating_point() || dtype.is_complex()),
        Reduce::Prod => (Combine::Product, !dtype.is_complex()),
        Reduce::Amax => (Combine::Largest, !dtype.is_complex()),
        Reduce::Amin => (Combine::Smallest, !dtype.is_complex()),
    };
    let suits = suits && !matches!(dtype, DType::Bool | DType::I16);
    ensure!(
        suits,
        site,
        DType,
        "there is no {how:?} of {dtype} across ranks; convert it with `to_dtype`"
    );
    Ok(combine)
}

/// A vector's memory, as elements of another type.
pub(super) fn cast(vector: &Tensor, dtype: DType) -> Result<Tensor> {
    match vector.dtype() == dtype {
        true => Ok(vector.clone()),
        // libtorch asks for a stride of 1, which a vector with fewer than two elements need not have.
        false => aten!(
            "view.dtype",
            aten!("as_strided", vector, [vector.numel()], [1_usize]).map(Tensor)?,
            dtype
        ),
    }
}

/// A vector's memory, as real numbers.
pub(super) fn real(vector: &Tensor) -> Result<Tensor> {
    if vector.dtype().is_complex() {
        vector.view_as_real()?.flatten(0, 1)
    } else {
        Ok(vector.clone())
    }
}
