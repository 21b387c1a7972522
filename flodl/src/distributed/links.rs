//! A rank's connections, and the guards around c10d.
//!
//! c10d aborts or gives garbage if the ranks' calls differ, so the ranks compare each call first (`agreement`). c10d's
//! threads only ever get tensors that nothing else holds.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::mem;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::monitor::Monitor;
use crate::error::{Error, ErrorKind, Result, Site};
use crate::raw::c10d::{Backend, Collective, Store, Work};
use crate::raw::observe;
use crate::{Device, Tensor, cuda};

/// How often a wait for a collective checks whether the monitor has found a failure.
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Links {
    pub rank: usize,
    pub size: usize,
    pub gloo: Arc<Backend>,
    pub nccl: Option<(Arc<Backend>, Device)>,
    /// `None` in a group with Python ranks, which send no heartbeats and do not compare calls.
    pub monitor: Option<Rc<Monitor>>,
    pub origin: Origin,
    /// The group that it was split from.
    pub parent: Option<Rc<Links>>,
}

/// What is needed to connect a group or a subgroup of it.
#[derive(Clone)]
pub(super) struct Origin {
    pub store: Arc<Store>,
    /// The prefix of this group's keys in the store.
    pub prefix: String,
    pub own_address: Option<IpAddr>,
    pub timeout: Duration,
    /// How often this group has been split.
    pub splits: Cell<usize>,
    pub nccl: Communicators,
    /// The Gloo backends of all subgroups. They stay open until all ranks leave, since closing one may lose data that
    /// it has sent.
    pub gloo: Rc<RefCell<Vec<Arc<Backend>>>>,
    /// The call descriptions that replays have sent, in the group or any subgroup, and that are not yet compared.
    pub unread: Rc<RefCell<Vec<Pending>>>,
}

/// The NCCL communicators of a group and of all its subgroups.
#[derive(Clone, Default)]
pub(super) struct Communicators(Arc<Mutex<Vec<Weak<Backend>>>>);

impl Communicators {
    pub fn add(&self, nccl: Backend) -> Arc<Backend> {
        let nccl = Arc::new(nccl);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&nccl));
        nccl
    }

    /// Ends the kernels that wait for a rank which is gone.
    pub fn abort(&self, site: Site) {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        all.iter().filter_map(Weak::upgrade).for_each(|nccl| drop(nccl.stop(true, site)));
    }
}

/// A collective that is under way.
pub(super) struct Pending {
    work: Option<Work>,
    output: Tensor,
    /// Where the result belongs.
    device: Device,
}

impl Links {
    pub fn has_nccl_for(&self, device: Device) -> bool {
        self.nccl.as_ref().is_some_and(|(_, own)| *own == device)
    }

    fn ended(verdict: &str, site: Site) -> Error {
        site.error(ErrorKind::Distributed, verdict)
    }

    pub fn check_alive(&self, site: Site) -> Result<()> {
        let Some(monitor) = &self.monitor else { return Ok(()) };
        if self.nccl.as_ref().is_some_and(|(nccl, _)| nccl.has_failed()) {
            monitor.diagnose("NCCL has failed");
        }
        monitor.verdict().map_or(Ok(()), |verdict| Err(Self::ended(verdict, site)))
    }

    /// Replaces an error from c10d with the monitor's diagnosis of its cause.
    fn diagnose(&self, error: &Error, site: Site) -> Error {
        let monitor = self.monitor.as_ref();
        Self::ended(
            monitor.map_or(error.message(), |monitor| monitor.diagnose(error.message())),
            site,
        )
    }

    /// Ends the group, since this rank cannot do its part of what the others have begun.
    pub fn give_up(&self, reason: &str) {
        if let Some(parent) = &self.parent {
            parent.give_up(reason);
        } else if let Some(monitor) = self.monitor.as_ref().filter(|_| self.size > 1) {
            monitor.announce(format!("rank {} failed: {reason}", self.rank));
        }
    }

    /// Starts a collective. `input` and `output` are vectors that nothing else holds, and are the same tensor for a
    /// collective that works in place.
    pub fn start(
        &self,
        collective: Collective,
        input: &Tensor,
        output: &Tensor,
        site: Site,
    ) -> Result<Pending> {
        self.check_alive(site)?;
        let device = output.device();
        if output.numel() == 0 {
            return Ok(Pending { work: None, output: output.clone(), device });
        }
        let (work, output) = match self.nccl.as_ref().filter(|(_, own)| *own == device) {
            Some((nccl, _)) if observe::is_deferring() => {
                nccl.queue(collective, &input.0, &output.0, site)?;
                return Ok(Pending { work: None, output: output.clone(), device });
            }
            Some((nccl, _)) => (nccl.start(collective, &input.0, &output.0, site), output.clone()),
            None => {
                let on_host = output.to(Device::Cpu)?;
                let input = if input.0.id() == output.0.id() {
                    on_host.clone()
                } else {
                    input.to(Device::Cpu)?
                };
                // Ranks compare these counts to find who is behind, so a subgroup's collectives are not counted.
                self.monitor
                    .iter()
                    .filter(|_| self.parent.is_none())
                    .for_each(|own| own.count_collective());
                (self.gloo.start(collective, &input.0, &on_host.0, site), on_host)
            }
        };
        Ok(Pending {
            work: Some(work.map_err(|error| self.diagnose(&error, site))?),
            output,
            device,
        })
    }

    /// The output. With NCCL the current stream waits for it, and the host does not.
    pub fn finish(&self, Pending { work, output, device }: Pending, site: Site) -> Result<Tensor> {
        let limit = (!output.device().is_cuda()).then_some(POLL);
        while let Some(work) = &work
            && !work.wait(limit, site).map_err(|error| self.diagnose(&error, site))?
        {
            self.check_alive(site)?;
        }
        output.to(device)
    }

    pub fn run(
        &self,
        collective: Collective,
        input: &Tensor,
        output: &Tensor,
        site: Site,
    ) -> Result<Tensor> {
        self.finish(self.start(collective, input, output, site)?, site)
    }

    /// Starts to gather every rank's bytes, of which all must have as many.
    pub fn send_bytes(&self, own: &[u8], site: Site) -> Result<Pending> {
        let own = Tensor::from_slice(own, &[own.len()])?;
        let all = Tensor::zeros(&[self.size * own.numel()], own.options())?;
        self.start(Collective::AllGather, &own, &all, site)
    }

    pub fn gather_bytes(&self, own: &[u8], site: Site) -> Result<Vec<u8>> {
        self.finish(self.send_bytes(own, site)?, site)?.to_vec()
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        let site = Site::here("Group::drop");
        let was_replaying = !self.origin.unread.borrow().is_empty();
        let outcome = self.catch_up(site);
        if let Some(error) = outcome.as_ref().err().filter(|_| was_replaying) {
            // No later call is left to return the error, so it is printed.
            let _ = writeln!(io::stderr(), "flodl: the last step failed: {}", error.message());
        }
        let is_alive = outcome.is_ok();
        let nccl = self.nccl.as_ref().filter(|_| is_alive);
        let is_idle = nccl.is_some_and(|&(_, device)| cuda::synchronize(device).is_ok());
        let all_have_left =
            self.parent.is_some() || self.monitor.as_deref().is_some_and(Monitor::leave);
        // A graceful NCCL shutdown waits for the other ranks' shutdowns, so abort unless all have left.
        let _ = nccl.map(|(nccl, _)| nccl.stop(!(is_idle && all_have_left), site));
        if !is_alive {
            // Leaks the backends, whose destructors would wait for work that can never finish.
            mem::forget((self.gloo.clone(), self.nccl.clone(), self.origin.gloo.clone()));
        }
    }
}
