//! A compiled program, and running its nodes at given addresses.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Weak;

use foldhash::HashMap;

use super::first_fit::FirstFit;
use super::invoke::{Invoker, bind, copy_into, copy_of};
use super::machine::Kernels;
use super::probe::{Allocation, Probe};
use crate::error::{Result, Site, ensure};
use crate::fusion::program::{BufferId, Call, Operand, Role};
use crate::fusion::{BLOCK, Code};
use crate::profile::attribution::NODE_RANGE;
use crate::raw::cuda::{Allocator, EventHandle, Gpu};
use crate::raw::profiler::in_range;
use crate::raw::{Form, GeneratorHandle, Handle, Owned, call_kernel};

pub(crate) struct Executable {
    pub code: Code,
    pub(super) kernels: Box<dyn Kernels>,
    /// The probe of each libtorch call, by node index.
    pub(super) probes: HashMap<usize, Rc<Probe>>,
}

/// An executable with all that one run of it uses. A graph repeats one job.
#[derive(Clone)]
pub(crate) struct Job {
    pub executable: Rc<Executable>,
    pub arena: usize,
    /// One for each buffer.
    pub addresses: Vec<usize>,
    pub generators: Vec<GeneratorHandle>,
    pub events: Vec<Weak<EventHandle>>,
    /// If a model is being traced, the number by which the profiler knows the first node.
    pub first_label: Option<usize>,
}

impl Job {
    /// `outside` has the addresses of the buffers that are not in the arena.
    pub fn new(
        executable: Rc<Executable>,
        arena: usize,
        outside: impl IntoIterator<Item = (BufferId, usize)>,
    ) -> Self {
        let offsets = executable.code.plan.offsets.iter();
        let mut addresses: Vec<_> =
            offsets.map(|offset| offset.map_or(0, |offset| arena + offset)).collect();
        outside.into_iter().for_each(|(buffer, address)| addresses[buffer] = address);
        Self {
            executable,
            arena,
            addresses,
            generators: Vec::new(),
            events: Vec::new(),
            first_label: None,
        }
    }

    fn view(&self, Operand { buffer, form, device }: &Operand, site: Site) -> Result<Handle> {
        let bytes = self.executable.code.program.buffers[*buffer].bytes;
        Handle::wrapping(*device, self.addresses[*buffer], bytes, None, site)?.viewed_as(form, site)
    }
}

/// A job in progress. Its nodes may be queued in any order that the plan allows.
pub(super) struct Run<'a> {
    pub job: &'a Job,
    invoker: Invoker<'a>,
    /// The tensors that calls have made for buffers of the role [`Role::Unplaced`].
    unplaced: HashMap<BufferId, Handle>,
}

impl<'a> Run<'a> {
    pub fn new(job: &'a Job) -> Self {
        let invoker = Invoker::new(&job.generators, &job.executable.code.program.rng_restores);
        Self { job, invoker, unplaced: HashMap::default() }
    }

    /// Queues a node on the current stream.
    pub fn queue(&mut self, at: usize) -> Result<()> {
        let Executable { code, kernels, .. } = &*self.job.executable;
        let node = &code.program.nodes[at];
        let label = self.job.first_label.map(|first| format!("{NODE_RANGE}{}", first + at));
        let mut queue = || match node.as_call() {
            Some(call) => self.call(at, call, node.site),
            None => kernels.launch(at, self.job, node.site),
        };
        match label {
            Some(label) => in_range(&label, node.site, queue)?,
            None => queue(),
        }
    }

    fn call(&mut self, at: usize, call: &Call, site: Site) -> Result<()> {
        let (job, program) = (self.job, &self.job.executable.code.program);
        let args = bind(&call.args, &job.generators, site, &mut |operand| {
            self.unplaced
                .get(&operand.buffer)
                .map_or_else(|| job.view(operand, site), |own| Ok(own.clone()))
        })?;
        let allocator = PlannedAllocator::new(job, at, call);
        let invoke = || call_kernel(call.op, &args, call.grad_enabled, site);
        let results = self.invoker.around(call, site, || match program.device.is_cuda() {
            true => Gpu::new(program.device, site)?.redirecting(&allocator, invoke),
            false => invoke(),
        })?;

        let mut strays = Vec::new();
        for (found, expected) in Owned::into_places(results).into_iter().zip(&call.results) {
            let Some(expected) = expected.as_ref().filter(|own| call.makes.contains(&own.buffer))
            else {
                continue;
            };
            let found = found.filter(|found| Form::of(found).has_elements_of(&expected.form));
            ensure!(
                found.is_some(),
                site,
                Other,
                "a result of {} has changed its shape",
                call.op.name()
            );
            let found = found.expect("that was just checked");
            let is_in_place = || {
                found.metadata().address == job.addresses[expected.buffer]
                    && Form::of(&found).reads_as(&expected.form)
            };
            if program.buffers[expected.buffer].role == Role::Unplaced {
                self.unplaced.insert(expected.buffer, found);
            } else if expected.numel() > 0 && !is_in_place() {
                // The result may occupy another result's planned address, so copy it out before that is overwritten.
                let is_steered = allocator.gave(found.metadata().address);
                strays.push((if is_steered { copy_of(&found, site)? } else { found }, expected));
            }
        }
        strays
            .into_iter()
            .try_for_each(|(found, expected)| copy_into(&job.view(expected, site)?, &found, site))
    }
}

/// Gives a call the planned addresses for the allocations that its probe saw. Any other is left to
/// libtorch, which may be setting up something to keep.
struct PlannedAllocator<'a> {
    job: &'a Job,
    call: &'a Call,
    workspace: usize,
    state: RefCell<Allocations>,
}

struct Allocations {
    expected: Vec<Allocation>,
    taken: FirstFit,
    given: Vec<usize>,
}

impl<'a> PlannedAllocator<'a> {
    fn new(job: &'a Job, at: usize, call: &'a Call) -> Self {
        let Executable { code, probes, .. } = &*job.executable;
        let expected = probes.get(&at).map(|probe| probe.allocations.clone()).unwrap_or_default();
        let state = Allocations { expected, taken: FirstFit::default(), given: Vec::new() };
        Self {
            job,
            call,
            workspace: job.arena + code.plan.workspaces[at],
            state: RefCell::new(state),
        }
    }

    fn gave(&self, address: usize) -> bool {
        self.state.borrow().given.contains(&address)
    }
}

impl Allocator for PlannedAllocator<'_> {
    fn allocate(&self, bytes: usize) -> Option<usize> {
        let mut state = self.state.borrow_mut();
        let next = state.expected.iter().position(|allocation| allocation.bytes == bytes)?;
        let address = match state.expected.remove(next).result {
            None => {
                self.workspace
                    + state.taken.take(bytes, self.call.workspace.next_multiple_of(BLOCK))?
            }
            Some(place) => {
                let buffer = self.call.results.get(place)?.as_ref()?.buffer;
                let planned = &self.job.executable.code.program.buffers[buffer];
                let fits = self.call.makes.contains(&buffer) && bytes <= planned.bytes;
                (fits && planned.role != Role::Unplaced).then(|| self.job.addresses[buffer])?
            }
        };
        state.given.push(address);
        Some(address)
    }

    fn release(&self, address: usize) -> bool {
        self.state.borrow_mut().taken.give_back(address.wrapping_sub(self.workspace))
            || self.gave(address)
    }
}
