//! Groups within a group.

use std::rc::Rc;
use std::sync::Arc;

use super::Group;
use super::links::{Links, Origin};
use crate::error::{Result, Site, ensure};
use crate::nn::synchronize_batch_norms;
use crate::raw::c10d::Member;
use crate::raw::cuda::Gpu;
use crate::{Module, Reduce, Tensor};

impl Group {
    /// The group of the ranks that give the same `color`, in their present order. All ranks call this.
    ///
    /// With eight ranks on each machine, `group.split(group.rank() / 8)` has the ranks of one machine, and
    /// `group.split(group.rank() % 8)` has one rank from each machine. A rank that fails ends all groups, and errors
    /// name it by its rank in the root group. A subgroup's connections stay open as long as the root group's.
    #[doc(alias = "new_group")]
    #[track_caller]
    pub fn split(&self, color: usize) -> Result<Self> {
        let site = Site::here("Group::split");
        let Some(parent) = &self.links else { return Ok(self.clone()) };
        ensure!(
            parent.monitor.is_some(),
            site,
            Unsupported,
            "it does not work with Python's ranks"
        );
        let colors = parent.agree("split".to_owned(), color as u64, false, site)?;
        let alike = |colors: &[u64]| colors.iter().filter(|&&own| own == color as u64).count();
        let (rank, size) = (alike(&colors[..parent.rank]), alike(&colors));

        let Origin { store, prefix, own_address, timeout, splits, .. } = &parent.origin;
        let prefix = format!("{prefix}/split{}/{color}", splits.replace(splits.get() + 1));
        let prefixes = ["gloo", "nccl"].map(|backend| format!("{prefix}/{backend}"));
        let member = Member { store, prefix: &prefixes[0], rank, size, timeout: *timeout };
        let gloo = Arc::new(member.gloo(*own_address, site)?);
        parent.origin.gloo.borrow_mut().push(gloo.clone());
        let connect = |&(_, device)| -> Result<_> {
            let nccl =
                Member { prefix: &prefixes[1], ..member }.nccl(Gpu::new(device, site)?, site)?;
            Ok((parent.origin.nccl.add(nccl), device))
        };
        let links = Links {
            rank,
            size,
            gloo,
            nccl: parent.nccl.as_ref().map(connect).transpose()?,
            monitor: parent.monitor.clone(),
            origin: Origin { prefix, splits: 0.into(), ..parent.origin.clone() },
            parent: Some(parent.clone()),
        };
        Self { links: Some(Rc::new(links)), ..*self }.connected()
    }

    /// Has the model's batch norms train on the statistics of all ranks' samples together, as PyTorch's
    /// `SyncBatchNorm` does. All ranks call this, before any sharding.
    ///
    /// The gradients equal those of single-process training if every rank passes its batch size, or the same multiple
    /// of it, to `backward` as `samples`. Each rank must have at least one sample.
    #[doc(alias = "SyncBatchNorm")]
    #[track_caller]
    pub fn synchronize_batch_norms(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        // A separate group, since the norms' collectives interleave with the gradients' differently on each rank.
        let count = synchronize_batch_norms(model, &self.split(0)?.as_ranks());
        let site = Site::here("synchronize_batch_norms");
        ensure!(
            count > 0,
            site,
            InvalidArgument,
            "the model has no `BatchNorm` layer, or is sharded already"
        );
        Ok(())
    }

    /// NCCL connects in its first collective, which must not be in the middle of a step.
    pub(super) fn connected(self) -> Result<Self> {
        if self.uses_nccl() {
            self.all_reduce(&Tensor::zeros(&[1], self.device.into())?, Reduce::Sum)?;
        }
        Ok(self)
    }
}
