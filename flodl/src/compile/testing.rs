//! Recording a function as it runs, and running its compiled code on the same tensors, for fusion's tests.

use std::rc::Rc;

use super::executable::{Executable, Job};
use super::runtime::Runtime;
use super::{constants, recorder};
use crate::error::{Result, Site};
use crate::fusion::program::{Call, Operand, Program, Role};
use crate::fusion::{Code, Fragment, Fusion, KernelSet, Target, Trials};
use crate::raw::{Form, GeneratorHandle, Layout, WeakStorage};
use crate::{DType, Device, Tensor};

const SITE: Site = Site::here("test");

pub(crate) struct Traced {
    /// Whatever the function made and had not dropped by its end is an output.
    pub program: Program,
    pub obstacle: Option<String>,
    /// One for each buffer.
    pub(super) storages: Vec<WeakStorage>,
    pub(super) generators: Vec<GeneratorHandle>,
}

pub(crate) fn trace<R>(device: Device, body: impl FnOnce() -> Result<R>) -> Result<(R, Traced)> {
    recorder::trace(device, SITE, body)
}

impl Traced {
    /// With no limit on memory, and kernels of its own.
    pub fn fuse(&self, target: Target) -> Code {
        self.compile(Fusion::On, target, usize::MAX).with_kernels(&KernelSet::default()).unwrap()
    }

    pub fn compile(&self, fusion: Fusion, target: Target, limit: usize) -> Code {
        self.compile_choosing(None, fusion, target, limit)
    }

    /// Each product that has alternatives takes the one at this place, or else its last.
    pub fn fuse_products(&self, target: Target, place: usize) -> Code {
        let code = self.compile_choosing(Some(place), Fusion::On, target, usize::MAX);
        code.with_kernels(&KernelSet::default()).unwrap()
    }

    fn compile_choosing(
        &self,
        place: Option<usize>,
        fusion: Fusion,
        target: Target,
        limit: usize,
    ) -> Code {
        assert_eq!(self.obstacle, None);
        let mut trials = Chooser { device: self.program.device, runtime: None, place };
        Code::new(self.program.clone(), fusion, target, limit, &mut trials)
    }

    /// All the bytes of each buffer with this role, by its number.
    pub fn memory(&self, role: Role) -> Result<Vec<(usize, Tensor)>> {
        let buffers =
            self.program.buffers.iter().enumerate().filter(|(_, buffer)| buffer.role == role);
        let each = buffers.map(|(at, buffer)| {
            let layout = Layout { sizes: vec![buffer.bytes], strides: vec![1], offset: 0 };
            Ok((at, Tensor(self.storages[at].view(&Form::new(DType::U8, layout), SITE)?)))
        });
        each.collect()
    }
}

/// It times nothing, so that a test gets the same code on every device.
struct Chooser {
    device: Device,
    runtime: Option<Rc<Runtime>>,
    place: Option<usize>,
}

impl Chooser {
    fn runtime(&mut self) -> &Rc<Runtime> {
        self.runtime.get_or_insert_with(|| Rc::new(Runtime::new(self.device, SITE).unwrap()))
    }
}

impl Trials for Chooser {
    fn rehearse(&mut self, call: &Call) -> Option<usize> {
        self.runtime().rehearse(call, SITE)
    }

    fn record(&mut self, body: &dyn Fn() -> Result<Vec<Tensor>>) -> Option<Fragment> {
        recorder::fragment(self.runtime(), body, SITE)
    }

    fn evaluate(&mut self, program: &Program, wanted: &Operand) -> Option<Tensor> {
        constants::evaluate(program, wanted, SITE).ok()
    }

    fn can_time(&self) -> bool {
        self.place.is_some()
    }

    fn fastest(&mut self, contests: Vec<Vec<Program>>, _: usize) -> Vec<usize> {
        contests.iter().map(|codes| self.place.unwrap().min(codes.len() - 1)).collect()
    }
}

pub(crate) struct Runner(Runtime);

impl Runner {
    /// It compiles the kernels of all these together, which is much faster than one by one.
    pub fn new(codes: &[&Code]) -> Result<Self> {
        let runtime = Runtime::new(codes[0].program.device, SITE)?;
        runtime.machine.loader()(&Code::with_kernels_of(codes), SITE)?;
        Ok(Self(runtime))
    }

    /// Whether a graph can hold each of its calls. A step that has any other runs eagerly.
    pub fn can_capture(&self, traced: &Traced) -> bool {
        traced.program.calls().all(|call| self.0.probe(call, &traced.generators, SITE).is_ok())
    }

    /// Runs the code twice: launched directly, and then as a graph. Its outputs are spoilt first.
    pub fn run_twice(&self, code: &Code, traced: &Traced) -> Result<()> {
        self.run_twice_after(code, traced, || Ok(()))
    }

    /// Likewise, with `before` called ahead of each run.
    pub fn run_twice_after(
        &self,
        code: &Code,
        traced: &Traced,
        before: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let machine = &self.0.machine;
        let (code_to_run, kernels) = (code.clone(), machine.loader()(code, SITE)?);
        // Only a GPU uses the probes. The host's run on zeros, which LAPACK must not get as pivots.
        let executable = match machine.device() {
            Device::Cpu => Executable { code: code_to_run, kernels, probes: Default::default() },
            _ => self.0.link((code_to_run, kernels), &traced.generators)?,
        };
        machine.resize_arena(code.plan.bytes.max(machine.arena().len()), SITE)?;
        let outputs = traced.memory(Role::Output)?;
        let outside = [traced.memory(Role::Given)?, outputs.clone()].concat();
        let addresses = outside.iter().map(|(buffer, bytes)| (*buffer, bytes.address().addr()));
        let job = Job::new(Rc::new(executable), machine.arena().start, addresses);
        let job = Job { generators: traced.generators.clone(), ..job };
        let prepare = || {
            before()?;
            outputs.iter().try_for_each(|(_, bytes)| bytes.fill_(255)).and(machine.take_turn(SITE))
        };
        prepare()?;
        machine.launch(&job, &[], &mut |_| Ok(()), SITE)?;
        prepare()?;
        machine.capture(&job, SITE)?.replay(&[], SITE)
    }
}
