//! Collectives that go on while the rank computes.

use std::rc::Rc;

use super::Group;
use super::collectives::cast;
use super::links::{Links, Pending};
use crate::error::{Result, Site};
use crate::raw::aten;
use crate::raw::c10d::{Collective, Combine};
use crate::{DType, Tensor};

/// A collective in flight. Its input is a vector of real numbers on the group's device, which nothing else holds.
pub(super) enum Transfer {
    Done(Tensor),
    UnderWay {
        links: Rc<Links>,
        pending: Pending,
        dtype: DType,
        /// Whether the output has each rank's terms, and not yet their sum.
        needs_sum: bool,
    },
}

impl Transfer {
    /// All ranks' vectors, end to end.
    pub fn gather(group: &Group, what: &str, own: Tensor, site: Site) -> Result<Self> {
        let Some(links) = group.links.clone() else { return Ok(Self::Done(own)) };
        group.agree_on(&format!("gathering {what}, {}", describe(&own)), site)?;
        let (dtype, bytes) = (own.dtype(), cast(&own, DType::U8)?);
        let all = unwritten(links.size * bytes.numel(), &bytes)?;
        let pending = links.start(Collective::AllGather, &bytes, &all, site)?;
        Ok(Self::UnderWay { links, pending, dtype, needs_sum: false })
    }

    /// This rank's stretch of the sum of all ranks' vectors.
    pub fn scatter(group: &Group, what: &str, own: Tensor, site: Site) -> Result<Self> {
        let Some(links) = group.links.clone() else { return Ok(Self::Done(own)) };
        group.agree_on(&format!("summing {what}, {}", describe(&own)), site)?;
        let (dtype, needs_sum) = (own.dtype(), !group.uses_nccl());
        // Gloo's reduce-scatter is an all-reduce, which sends twice as much as this all-to-all.
        let pending = if needs_sum {
            let bytes = cast(&own, DType::U8)?;
            links.start(Collective::AllToAll, &bytes, &unwritten(bytes.numel(), &bytes)?, site)
        } else {
            let sums = unwritten(own.numel() / links.size, &own)?;
            links.start(Collective::ReduceScatter(Combine::Sum), &own, &sums, site)
        }?;
        Ok(Self::UnderWay { links, pending, dtype, needs_sum })
    }

    pub fn finish(self, site: Site) -> Result<Tensor> {
        match self {
            Self::Done(result) => Ok(result),
            Self::UnderWay { links, pending, dtype, needs_sum } => {
                let output = cast(&links.finish(pending, site)?, dtype)?;
                let each = output.numel() / links.size;
                if needs_sum { output.reshape(&[links.size, each])?.sum(0) } else { Ok(output) }
            }
        }
    }
}

/// An uninitialised vector, for a collective that writes every element.
fn unwritten(length: usize, like: &Tensor) -> Result<Tensor> {
    aten!("new_empty", *like, [length])
}

fn describe(vector: &Tensor) -> String {
    format!("{}[{}]", vector.dtype(), vector.numel())
}
