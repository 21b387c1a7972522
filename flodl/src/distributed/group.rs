//! The process group, and the exchange of counts, texts and errors among its ranks.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;

use super::links::Links;
use super::round::SUM;
use super::{Backend, GroupBuilder};
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::module::Ranks;
use crate::{DType, Device, Reduce, Tensor, TensorOptions};

/// The processes that train together, as one of them sees it. It is cheap to clone.
///
/// Every rank must call the same collectives in the same order. If the calls differ, each rank gets an error, and the
/// group stays usable unless that happened in a compiled step's replay. If a rank fails, every other rank gets an error
/// that names it, from that call and all later ones.
#[derive(Clone)]
pub struct Group {
    pub(super) local_rank: usize,
    pub(super) device: Device,
    /// None for a process on its own.
    pub(super) links: Option<Rc<Links>>,
}

impl Group {
    /// [`GroupBuilder::join`], with the usual settings.
    #[track_caller]
    pub fn join() -> Result<Self> {
        Self::builder().join()
    }

    /// A builder with the default settings.
    pub fn builder() -> GroupBuilder {
        GroupBuilder::default()
    }

    /// This process's number, from zero.
    pub fn rank(&self) -> usize {
        self.links.as_ref().map_or(0, |links| links.rank)
    }

    /// How many ranks there are.
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.links.as_ref().map_or(1, |links| links.size)
    }

    /// This process's number among the ranks on this machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// Where this rank should work.
    pub fn device(&self) -> Device {
        self.device
    }

    /// None for a process that was not started as a rank.
    pub fn backend(&self) -> Option<Backend> {
        self.links
            .as_ref()
            .map(|links| if links.nccl.is_some() { Backend::Nccl } else { Backend::Gloo })
    }

    pub(super) fn as_ranks(&self) -> Rc<dyn Ranks> {
        Rc::new(AssertUnwindSafe(self.clone()))
    }

    /// Whether NCCL carries the tensors on its device.
    pub(super) fn uses_nccl(&self) -> bool {
        self.backend() == Some(Backend::Nccl)
    }

    /// Checks that all ranks are about to do `what`, on the group's device.
    pub(super) fn agree_on(&self, what: &str, site: Site) -> Result<()> {
        let agree = |links: &Rc<Links>| links.agree(what.to_owned(), 0, self.uses_nccl(), site);
        self.links.as_ref().map(agree).transpose().map(drop)
    }

    /// This rank's part of all ranks' samples, as one `f64`. `what` is the call that they belong to.
    pub(super) fn share_of(
        &self,
        what: String,
        samples: usize,
        on_nccl: bool,
        site: Site,
    ) -> Result<Tensor> {
        let on_host = |share: f64| Tensor::full(&[], share, DType::F64.into());
        let Some(links) = &self.links else {
            return Tensor::ones(&[], TensorOptions::from(self.device).dtype(DType::F64));
        };
        let counts = links.agree(what, samples as u64, on_nccl, site)?;
        let total: f64 = counts.iter().map(|&count| count as f64).sum();
        ensure!(counts.is_empty() || total > 0.0, site, InvalidArgument, "no rank has any samples");
        if !(on_nccl && self.uses_nccl()) {
            return on_host(samples as f64 / total);
        }
        // A replay does not know the others' counts, so the GPU adds them up.
        let add_up = || {
            let own =
                Tensor::full(&[1], samples, TensorOptions::from(self.device).dtype(DType::F64))?;
            (samples as f64 / links.run(SUM, &own, &own, site)?)?.select(0, 0)
        };
        add_up().inspect_err(|error| links.give_up(error.message()))
    }

    /// Every rank's text. `what` is the call that they belong to.
    pub(super) fn gather_texts(&self, what: &str, own: &str, site: Site) -> Result<Vec<String>> {
        let Some(links) = &self.links else { return Ok(vec![own.to_owned()]) };
        ensure!(links.monitor.is_some(), site, Unsupported, "it does not work with Python's ranks");
        let lengths = links.agree(what.to_owned(), own.len() as u64, false, site)?;
        let (longest, mut own) =
            (lengths.iter().max().map_or(0, |&most| most as usize), own.as_bytes().to_vec());
        own.resize(longest, 0);
        let all = links.gather_bytes(&own, site)?;
        let text = |(rank, &length): (usize, &u64)| {
            String::from_utf8_lossy(&all[rank * longest..][..length as usize]).into_owned()
        };
        Ok(lengths.iter().enumerate().map(text).collect())
    }

    /// Fails on every rank if `outcome` is an error on any rank.
    pub(super) fn share<T>(&self, outcome: Result<T>, site: Site) -> Result<T> {
        let own = outcome.as_ref().err().map(|error| format!(": {}", error.message()));
        let failures = self.gather_texts(site.op, &own.unwrap_or_default(), site);
        let value = outcome?;
        match failures?.iter().enumerate().find(|(_, failure)| !failure.is_empty()) {
            Some((rank, failure)) => {
                Err(site.error(ErrorKind::Distributed, format!("rank {rank} failed{failure}")))
            }
            None => Ok(value),
        }
    }
}

impl Ranks for AssertUnwindSafe<Group> {
    fn id(&self) -> usize {
        self.links.as_ref().map_or(0, |links| Rc::as_ptr(links).addr())
    }

    fn all_reduce(&self, tensor: &Tensor, how: Reduce) -> Result<Tensor> {
        self.0.all_reduce(tensor, how)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &self.device)
            .field("backend", &self.backend())
            .finish()
    }
}
