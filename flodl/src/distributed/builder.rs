//! Joining a group.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::Group;
use super::links::{Links, Origin};
use super::monitor::Monitor;
use super::place::Place;
use super::rendezvous::Rendezvous;
use crate::error::{Error, ErrorKind, Result, Site, ensure};
use crate::raw::c10d::Member;
use crate::raw::cuda::Gpu;
use crate::raw::observe::{self, Event};
use crate::setters::setters;
use crate::{Device, cuda};

/// Where PyTorch's default group keeps Gloo's keys.
const PYTHON_PREFIX: &str = "default_pg/0//cpu/";
const LONGEST_TIMEOUT: Duration = Duration::from_secs(20 * 24 * 3600);

/// What carries tensors that are on the group's GPU. All others go over Gloo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Through the host's memory. The host waits for each collective.
    Gloo,
    /// From GPU to GPU, in order on the current stream. Each rank needs a GPU of its own, or an
    /// `NCCL_HOSTID` of its own.
    Nccl,
}

/// The settings of a [`Group`].
#[derive(Clone, Copy, Debug)]
pub struct GroupBuilder {
    timeout: Duration,
    device: Option<Device>,
    backend: Option<Backend>,
    python_ranks: bool,
}

impl Default for GroupBuilder {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(600), device: None, backend: None, python_ranks: false }
    }
}

impl GroupBuilder {
    setters! {
        /// How long a rank waits for the others, to join and in each collective; ten minutes unless set,
        /// and at most 20 days.
        timeout: Duration => timeout = timeout.min(LONGEST_TIMEOUT);
        /// This rank's device. Unless set, it is the GPU of its local rank, or the CPU if there is none.
        device: Device => device = Some(device);
        /// The backend for GPU tensors. Unless set, it is NCCL if every rank has a GPU of its own.
        backend: Backend => backend = Some(backend);
        /// Whether some ranks are Python's, in `init_process_group("gloo")`; false unless set.
        ///
        /// Only the collectives and `barrier` work then, and **nothing compares the ranks' calls**: as in PyTorch, a
        /// collective whose size differs among ranks aborts the process.
        python_ranks: bool;
    }

    /// Joins the group that the environment describes, and waits for its other ranks. If it describes
    /// none, the group is this process alone. A GPU becomes the current device.
    #[track_caller]
    pub fn join(self) -> Result<Group> {
        let site = Site::here("Group::join");
        observe::report(site, Event::HostWork("joins a group of ranks"))?;
        ensure!(!self.timeout.is_zero(), site, InvalidArgument, "the time-out is zero");
        let place = Place::of_process(site)?;
        let local_rank = place.as_ref().map_or(0, |place| place.local_rank);
        let device = self.device.unwrap_or_else(|| match Device::best() {
            Device::Cuda(_) if place.is_some() => Device::Cuda(local_rank % cuda::device_count()),
            best => best,
        });
        if device.is_cuda() {
            cuda::set_device(device)?;
        }
        ensure!(
            self.backend != Some(Backend::Nccl) || device.is_cuda() && !self.python_ranks,
            site,
            InvalidArgument,
            "NCCL needs a GPU, and no Python ranks; this rank is on {device}"
        );
        let links = place.map(|place| self.connect(place, device, site)).transpose()?;
        Group { local_rank, device, links: links.map(Rc::new) }.connected()
    }

    fn connect(self, place: Place, device: Device, site: Site) -> Result<Links> {
        let (rank, size, timeout) = (place.rank, place.size, self.timeout);
        let gpu = (device.is_cuda() && self.backend != Some(Backend::Gloo))
            .then(|| Gpu::new(device, site))
            .transpose()?;
        let properties = gpu.map(|gpu| gpu.properties(site)).transpose()?;
        let identity =
            properties.map_or(0, |(_, found)| as_nccl_sees(found.uuid_start ^ found.uuid_end));
        let mut rendezvous = Rendezvous::open(place, timeout, site)?;
        if !self.python_ranks {
            rendezvous.wait_for_ranks()?;
        }
        let unconnected = |error: Error| {
            site.error(
                ErrorKind::Distributed,
                format!("the ranks cannot connect: {}", error.message()),
            )
        };
        let prefixes = ["gloo", "nccl"].map(|backend| format!("{}/{backend}", rendezvous.prefix));
        let prefix = if self.python_ranks { PYTHON_PREFIX } else { &prefixes[0] };
        let member = Member { store: &rendezvous.store, prefix, rank, size, timeout };
        let gloo = Arc::new(member.gloo(rendezvous.own_address, site).map_err(unconnected)?);
        let origin = Origin {
            store: rendezvous.store.clone(),
            prefix: rendezvous.prefix.clone(),
            own_address: rendezvous.own_address,
            timeout,
            splits: 0.into(),
            nccl: Default::default(),
            gloo: Default::default(),
            unread: Default::default(),
        };
        let mut links = Links { rank, size, gloo, nccl: None, monitor: None, origin, parent: None };
        if self.python_ranks {
            return Ok(links);
        }

        let identities = links.gather_bytes(&identity.to_le_bytes(), site)?;
        let mut seen = HashSet::from([[0; 8]]);
        let without_own =
            identities.as_chunks().0.iter().position(|identity| !seen.insert(*identity));
        if let Some(other) = without_own {
            ensure!(
                self.backend != Some(Backend::Nccl),
                site,
                Distributed,
                "rank {other} has no GPU of its own for NCCL"
            );
        } else if let Some(gpu) = gpu {
            let nccl = Member { prefix: &prefixes[1], ..member }.nccl(gpu, site)?;
            links.nccl = Some((links.origin.nccl.add(nccl), device));
        }
        let communicators = links.origin.nccl.clone();
        links.monitor =
            Some(Rc::new(Monitor::start(rendezvous, move || communicators.abort(site))?));
        Ok(links)
    }
}

/// NCCL takes ranks with different host names to be on different GPUs.
fn as_nccl_sees(gpu: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (gpu, std::env::var_os("NCCL_HOSTID")).hash(&mut hasher);
    hasher.finish()
}
