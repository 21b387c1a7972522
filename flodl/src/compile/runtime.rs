//! What a step has on one device: a machine, the probes made on it, and the means to compile for it.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use super::builder::{Builder, Built};
use super::executable::Executable;
use super::machine::{GpuMachine, Machine};
use super::probe::{Outcome, Probe, canonical_call};
use super::tuner::Tuner;
use crate::device::Device;
use crate::error::{Result, Site};
use crate::fusion::program::{Call, Kind, Program};
use crate::fusion::{Code, Fusion, traced_layout, with_channels_last};
use crate::raw::GeneratorHandle;
use crate::raw::switch::{self, Switch};

/// Beyond this many, as when a number changes at each call, the probes are forgotten.
const MOST_PROBES: usize = 1 << 17;

pub(crate) struct Runtime {
    pub(super) machine: Box<dyn Machine>,
    /// By the backend's settings and the call's canonical form.
    probes: RefCell<HashMap<(u32, Call), Rc<Probe>>>,
    pub(super) builder: Builder,
    /// For each tuning contest, by its description, the index of the fastest alternative.
    pub(super) winners: RefCell<HashMap<String, usize>>,
}

impl Runtime {
    pub(crate) fn new(device: Device, site: Site) -> Result<Self> {
        let machine: Box<dyn Machine> = match device {
            #[cfg(any(test, feature = "host-machine"))]
            Device::Cpu => Box::new(super::machine::HostMachine::new(site)?),
            _ => Box::new(GpuMachine::new(device, site)?),
        };
        let (probes, winners) = Default::default();
        Ok(Self { builder: Builder::new(machine.loader()), machine, probes, winners })
    }

    pub(super) fn probe(
        &self,
        call: &Call,
        generators: &[GeneratorHandle],
        site: Site,
    ) -> Result<Rc<Probe>> {
        // flodl's own operators allocate nothing, and probing them would have side effects.
        let is_ours =
            matches!(call.kind(), Kind::Collective | Kind::EventRecord { .. } | Kind::Stall);
        if is_ours || call.op.name() == "launch" {
            return Ok(Rc::default());
        }
        let key = (switch::shared_positions(), canonical_call(call));
        if let Some(probe) = self.probes.borrow().get(&key) {
            return Ok(probe.clone());
        }
        let probe = Rc::new(self.machine.probe(&key.1, generators, site)?);
        let mut probes = self.probes.borrow_mut();
        if probes.len() == MOST_PROBES {
            probes.clear();
        }
        probes.insert(key, probe.clone());
        Ok(probe)
    }

    /// The convolution that the fused program will have in place of this call, if cuDNN is to tune itself.
    pub(super) fn tuned_instead(&self, call: &Call) -> Option<Call> {
        let is_tuned =
            matches!(call.kind(), Kind::Convolution(_)) && Switch::CudnnBenchmark.is_on();
        is_tuned.then(|| with_channels_last(call, self.machine.device(), &self.machine.target()))?
    }

    /// Like [`probe`](Self::probe), but it spares cuDNN from tuning for a layout that fusion will replace.
    /// Such a call's allocations stay unknown.
    pub(super) fn probe_for_fusion(
        &self,
        call: &Call,
        generators: &[GeneratorHandle],
        site: Site,
    ) -> Result<Rc<Probe>> {
        let Some(instead) = self.tuned_instead(call) else {
            return self.probe(call, generators, site);
        };
        let mut probe = Probe::clone(&*self.probe(&instead, generators, site)?);
        probe.allocations.clear();
        for result in &mut probe.results {
            if let Outcome::New(_, form) = result {
                form.layout = traced_layout(call, form.layout.sizes.clone());
            }
        }
        Ok(Rc::new(probe))
    }

    /// The workspace of a call, if its results have the layouts that it says.
    pub(crate) fn rehearse(&self, call: &Call, site: Site) -> Option<usize> {
        let probe = self.probe(call, &[], site).ok()?;
        let mut pairs = call.results.iter().zip(&probe.results);
        let agrees = pairs.all(|(planned, found)| match (planned, found) {
            (Some(planned), Outcome::New(_, form)) => planned.form.reads_as(form),
            (_, Outcome::Unplaced(_)) => true,
            (planned, _) => planned.is_none(),
        });
        agrees.then_some(probe.workspace)
    }

    /// Runs the passes, and plans an arena of at most `limit` bytes if it can.
    pub(super) fn plan(
        self: &Rc<Self>,
        program: &Program,
        fusion: Fusion,
        limit: usize,
        site: Site,
    ) -> Result<Code> {
        let mut tuner = Tuner::new(self, site);
        Ok(Code::new(program.clone(), fusion, self.machine.target(), limit, &mut tuner))
    }

    /// Learns what each call allocates.
    pub(super) fn link(
        &self,
        (code, kernels): Built,
        generators: &[GeneratorHandle],
    ) -> Result<Executable> {
        let nodes = code.program.nodes.iter().enumerate();
        let calls = nodes.filter_map(|(at, node)| Some((at, node.as_call()?, node.site)));
        let probes = calls.map(|(at, call, site)| Ok((at, self.probe(call, generators, site)?)));
        Ok(Executable { probes: probes.collect::<Result<_>>()?, code, kernels })
    }
}

/// A step's runtimes, each made at the first use of its device.
#[derive(Default)]
pub(super) struct Runtimes(RefCell<Vec<Rc<Runtime>>>);

impl Runtimes {
    pub fn of(runtime: &Rc<Runtime>) -> Self {
        Self(RefCell::new(vec![runtime.clone()]))
    }

    pub fn on(&self, device: Device, site: Site) -> Result<Rc<Runtime>> {
        let mut all = self.0.borrow_mut();
        if let Some(known) = all.iter().find(|runtime| runtime.machine.device() == device) {
            return Ok(known.clone());
        }
        all.push(Rc::new(Runtime::new(device, site)?));
        Ok(all[all.len() - 1].clone())
    }

    pub fn all(&self) -> Vec<Rc<Runtime>> {
        self.0.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use serial_test::serial;

    use super::*;
    use crate::compile::CompiledStep;
    use crate::nn::{Conv1d, Conv2d, Conv3d, Layer, Relu, Sequential};
    use crate::testing::assert_close_within;
    use crate::{DType, Tensor, autocast};

    #[test]
    #[serial]
    fn cudnn_is_tuned_only_for_the_layout_that_the_fused_step_has() -> Result<()> {
        let _tuning = Switch::CudnnBenchmark.hold(true);
        let images =
            Sequential::new().with(Conv2d::new(8, 16, 3)?).with(Relu).with(Conv2d::new(16, 8, 1)?);
        assert_tuned_once(&images, &[2, 8, 6, 6])?;
        assert_tuned_once(&Conv1d::new(8, 16, 3)?, &[2, 8, 6])?;
        assert_tuned_once(&Conv3d::new(8, 16, 3)?, &[2, 8, 4, 5, 6])
    }

    fn assert_tuned_once(layers: &dyn Layer, shape: &[usize]) -> Result<()> {
        let x = Tensor::randn(shape, Default::default())?;
        let learn = |[x]: [&Tensor; 1]| {
            layers.parameters().iter().for_each(|parameter| parameter.clear_grad());
            let y = autocast(DType::BF16, || layers.forward(x))?;
            y.square()?.sum(..)?.backward()?;
            Ok(y)
        };
        let (expected, mut step) = (learn([&x])?, CompiledStep::new().on_host_machine());
        for _ in 0..5 {
            let found = step.run([&x], learn)?;
            assert_eq!(found.strides(), expected.strides());
            assert_close_within(&found, &expected, 0.02, 0.02);
        }
        assert_eq!(step.stats().replays, 2);
        let runtime = &step.context.runtimes.all()[0];
        let probes = runtime.probes.borrow();
        let convolutions = probes.keys().filter(|(_, call)| call.stem().starts_with("convolution"));
        let inputs = convolutions.filter_map(|(_, call)| call.arg("input")?.as_tensor());
        let channel_strides = Vec::from_iter(inputs.map(|input| input.form.layout.strides[1]));
        assert!(
            channel_strides.len() >= layers.parameters().len()
                && channel_strides.iter().all(|&stride| stride == 1)
        );
        Ok(())
    }
}
