//! A captured step, with all the memory that its graph touches.

use std::any::Any;
use std::rc::Rc;

use super::Body;
use super::capture::{Capture, Failure};
use super::host_state::Snapshot;
use super::recorder::{Recording, record};
use super::trace::Origin;
use crate::autograd::mode::no_grad;
use crate::cuda::{self, CudaStream, PlanHold};
use crate::device::Device;
use crate::error::{Error, Result, Site};
use crate::fusion;
use crate::on_drop::OnDrop;
use crate::profile::CapturedSpans;
use crate::raw::cuda::{StreamId, exclude_captures, race};
use crate::raw::observe::Errand;
use crate::raw::{Use, WeakHandle};
use crate::tensor::{Tensor, TensorGroup};

pub(super) struct Graph {
    pub capture: Capture,
    inputs: Vec<Tensor>,
    /// Where the graph expects the gradients from before the step, and whose they are.
    gradients: Vec<(WeakHandle, Tensor)>,
    /// The `TensorGroup` that each replay overwrites.
    results: Box<dyn Any>,
    /// The host state as the step leaves it.
    after: Snapshot,
    /// The size of the graph's private memory, in bytes.
    pub footprint: usize,
    /// About what an eager call needs, which is that before fusion.
    pub eager_footprint: usize,
    pub replays: u64,
    /// The stream of the latest replay.
    latest: CudaStream,
    /// The graph has the addresses of these, and does not keep them alive.
    outside: Vec<Tensor>,
    /// Those of them whose writes autograd counts.
    changed: Vec<Tensor>,
    _plans: Option<PlanHold>,
    /// They also keep alive what they concern, until after the graph.
    errands: Vec<Rc<dyn Errand>>,
}

impl Graph {
    /// Captures `body`, which must do what `reference` did. Nothing runs on the GPU, and if it
    /// fails the host state is as it was. `fusion` is an error if it is not to be tried, with the reason.
    pub fn capture<O: TensorGroup>(
        reference: &Recording,
        device: Device,
        inputs: &[Tensor],
        fusion: std::result::Result<(), &str>,
        site: Site,
        body: Body<'_, O>,
    ) -> std::result::Result<(Self, Recording), Failure> {
        let before = reference.state.snapshot();
        let _rollback = OnDrop(|| drop(before.restore(site)));
        let inputs = private_copies(inputs)?;
        let mut outside = Vec::new();
        for tensor in reference.state.tensors() {
            tensor.0.forget_grad_stream(site)?;
            outside.push(tensor.detach()?);
        }
        let mut gradients = Vec::new();
        for tensor in reference.state.gradient_readers() {
            if let Some(grad) = tensor.grad() {
                let slot = no_grad(|| grad.copy())?;
                tensor.0.set_grad(Some(&slot.0), site)?;
                gradients.push((WeakHandle::new(&tensor.0), slot));
            }
        }

        let version = |tensor: &Tensor| tensor.0.facts().version;
        let versions: Vec<_> = outside.iter().map(version).collect();

        let plans = reference.uses_fft.then(|| PlanHold::new(device, site)).transpose()?;
        let _alone = exclude_captures();
        // The graph cannot use what the warm-up left in the cache, nor free it while capturing.
        cuda::empty_cache()?;
        let reserved = cuda::memory_stats(device)?.reserved;
        let stream = CudaStream::new(device)?;
        let (handle, (spans, ((results, recording), traced))) =
            Capture::graph_of(&stream, &reference.generators, site, || {
                let mut call = || record(&inputs, Some(reference.trace.clone()), site, body);
                CapturedSpans::collect(|| match fusion {
                    Ok(()) => fusion::trace(device, site, call),
                    Err(reason) => Ok((call()?, Err(reason.to_owned()))),
                })
            })?;
        if let Some(how) = recording.trace.difference(&reference.trace) {
            return Err(site.error(crate::ErrorKind::StepChanged, how).into());
        }
        let grown =
            || Ok::<_, Error>(cuda::memory_stats(device)?.reserved.saturating_sub(reserved));
        let eager_footprint = grown()?;
        let capture = Capture { handle, spans, streams: vec![stream], explanation: String::new() };
        let traced = recording.obstacle.clone().map_or(traced, Err);
        let capture =
            capture.fused(traced, &reference.generators, site).map_err(Failure::Fusion)?;
        let changed =
            outside.iter().zip(versions).filter(|(tensor, then)| version(tensor) != *then);
        let graph = Self {
            changed: changed.map(|(tensor, _)| tensor.clone()).collect(),
            capture,
            inputs,
            gradients,
            results: Box::new(results),
            after: recording.state.snapshot(),
            footprint: grown()?,
            eager_footprint,
            replays: 0,
            latest: CudaStream::current(device)?,
            outside,
            _plans: plans,
            errands: recording.errands.clone(),
        };
        Ok((graph, recording))
    }

    pub fn device(&self) -> Device {
        self.latest.device()
    }

    /// Runs the step on the current stream, and returns copies of its results.
    pub fn replay<O: TensorGroup>(
        &mut self,
        recording: &Recording,
        inputs: &[Tensor],
        site: Site,
    ) -> Result<O> {
        if StreamId::current(self.latest.id.gpu(), site)? != self.latest.id {
            let current = CudaStream::current(self.device())?;
            current.id.wait_stream(self.latest.id, site)?;
            self.latest = current;
        }
        if race::is_on() {
            self.check_for_races(recording, site)?;
        }
        self.errands.iter().try_for_each(|errand| errand.before())?;
        no_grad(|| {
            // Gradients first, since the last replay may have made an input's slot one.
            for (owner, slot) in &self.gradients {
                let grad = owner.upgrade().and_then(|owner| owner.grad());
                if let Some(grad) = grad.filter(|grad| grad.id() != slot.0.id()) {
                    slot.copy_(&Tensor(grad))?;
                }
            }
            for (slot, input) in self.inputs.iter().zip(inputs) {
                slot.copy_(input)?;
            }
            let Capture { handle, spans, .. } = &mut self.capture;
            let launch = |events: &[&_]| handle.replay(recording.is_random, events, site);
            spans.replay(handle.marks(), self.latest.id, site, launch)?;
            self.replays += 1;
            self.changed.iter().try_for_each(|tensor| tensor.0.note_write(site))?;
            self.after.restore(site)?;
            copy_back(recording, &self.inputs, inputs)?;
            self.errands.iter().try_for_each(|errand| errand.after())?;
            let results: &O = self.results.downcast_ref().expect("a closure has one result type");
            results.map_tensors(&mut Tensor::copy)
        })
    }

    /// A replay's kernels pass no hook, so this tells the race check what they touch.
    fn check_for_races(&self, recording: &Recording, site: Site) -> Result<()> {
        let outside = self.outside.iter().map(|Tensor(tensor)| {
            let written = recording.written.contains(&Origin::Outside(tensor.facts().storage));
            (tensor, if written { Use::Write } else { Use::Read })
        });
        let grads = self.after.grads().map(|grad| (grad, Use::Write));
        race::touch("replay", &outside.chain(grads).collect::<Vec<_>>(), site)
    }
}

impl Drop for Graph {
    /// The tensors that go with it were not all made on the stream that may still be using them.
    fn drop(&mut self) {
        let _ = self.latest.id.synchronize(Site::here("CompiledStep::drop"));
    }
}

/// The closure gets these in every recorded call, so that it always sees the same layout.
pub(super) fn private_copies(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    no_grad(|| inputs.iter().map(Tensor::copy).collect())
}

/// Passes on what the step wrote to its private copies.
pub(super) fn copy_back(recording: &Recording, copies: &[Tensor], inputs: &[Tensor]) -> Result<()> {
    let mut written =
        (0..inputs.len()).filter(|&at| recording.written.contains(&Origin::Input(at)));
    no_grad(|| written.try_for_each(|at| inputs[at].copy_(&copies[at])))
}
