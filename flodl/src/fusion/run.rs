//! Queues a scheduled program's work.

use std::collections::HashMap;

use super::Fused;
use super::kernel::{Launch, Pointer};
use super::program::{Arg, BufferId, Call, Operand, Program, Role, Winding};
use super::schedule::{MAIN, Step};
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::switch::Switch;
use crate::raw::{
    Form, Handle, Layout, List, ToValue, Unset, Value, WeakStorage, aten, call_again, observe,
};

/// What runs generated kernels, and has the lanes.
pub(super) trait Machine {
    type Event;

    /// Memory for the lane whose work is being queued.
    fn allocate(&self, bytes: usize, site: Site) -> Result<Handle>;
    /// Each of `pointers` is the element that the kernel's parameter points to.
    fn launch(&self, launch: &Launch, pointers: Vec<Handle>, site: Site) -> Result<()>;
    /// Has all that `work` queues go to this lane.
    fn on(&self, lane: usize, site: Site, work: impl FnOnce() -> Result<()>) -> Result<()>;
    fn signal(&self, lane: usize, site: Site) -> Result<Self::Event>;
    fn wait(&self, lane: usize, event: &Self::Event, site: Site) -> Result<()>;
    /// The next of the spans' marks, on the main lane.
    fn mark(&self, site: Site) -> Result<()>;
}

/// A program's buffers, as far as they are allocated.
pub(super) struct Memory<'a> {
    program: &'a Program,
    made: Vec<Option<(Handle, WeakStorage)>>,
    draws: usize,
    /// For each winding so far, the generator's state after it.
    states: Vec<Handle>,
}

impl Fused {
    /// When the main lane is done, so is all the work. Tensors from outside the step are changed in
    /// place, and those that it made get their values from [`Memory::hand_over`].
    pub(super) fn run(&self, machine: &impl Machine, site: Site) -> Result<Memory<'_>> {
        let mut memory = Memory::new(&self.program);

        let start = machine.signal(MAIN, site)?;
        let sides: Vec<_> = self.lanes().filter(|&lane| lane != MAIN).collect();
        sides.iter().try_for_each(|&lane| machine.wait(lane, &start, site))?;
        let queued = as_traced(site, || self.queue(machine, &mut memory));
        for lane in sides {
            machine.wait(MAIN, &machine.signal(lane, site)?, site)?;
        }
        queued?;
        let placed: usize = self.steps.iter().map(|step| step.marks).sum();
        (placed..self.program.marks.len()).try_for_each(|_| machine.mark(site))?;
        Ok(memory)
    }

    /// The storages to which [`Memory::hand_over`] gives new memory.
    pub(super) fn results(&self) -> impl Iterator<Item = &WeakStorage> {
        let buffers = self.program.buffers.iter().zip(self.program.users());
        buffers.filter_map(|(buffer, users)| match &buffer.role {
            Role::Kept(storage) if !users.is_empty() => Some(storage),
            _ => None,
        })
    }

    fn queue(&self, machine: &impl Machine, memory: &mut Memory<'_>) -> Result<()> {
        let mut events = HashMap::new();
        for (at, Step { lane, marks, waits, releases, signals }) in self.steps.iter().enumerate() {
            let site = self.program.nodes[at].site;
            (0..*marks).try_for_each(|_| machine.mark(site))?;
            waits.iter().try_for_each(|earlier| machine.wait(*lane, &events[earlier], site))?;
            releases.iter().for_each(|&buffer| memory.made[buffer] = None);
            machine.on(*lane, site, || self.queue_node(at, machine, memory))?;
            if *signals {
                events.insert(at, machine.signal(*lane, site)?);
            }
        }
        Ok(())
    }

    pub(super) fn queue_node(
        &self,
        at: usize,
        machine: &impl Machine,
        memory: &mut Memory<'_>,
    ) -> Result<()> {
        let node = &self.program.nodes[at];
        for buffer in node.buffers() {
            let is_result = node.as_call().is_some_and(|call| call.makes.contains(&buffer));
            if !is_result && memory.storage(buffer).is_none() {
                memory.adopt(
                    buffer,
                    machine.allocate(self.program.buffers[buffer].bytes, node.site)?,
                );
            }
        }
        match (node.as_call(), self.launches.get(&at)) {
            (Some(call), _) if call.op.is_random() => memory.draw(call, node.site),
            (Some(call), _) => memory.call(call, node.site),
            (None, Some(launch)) => {
                let pointers =
                    launch.pointers.iter().map(|pointer| memory.element(pointer, node.site));
                machine.launch(launch, pointers.collect::<Result<_>>()?, node.site)
            }
            (None, None) => unreachable!("all loops have a launch"),
        }
    }
}

/// Runs a call on zeros, in buffers that are its own. It fails unless the results are laid out as it says.
pub(super) fn rehearse(call: &Call, program: &Program, site: Site) -> Result<()> {
    let mut memory = Memory::new(program);
    as_traced(site, || {
        for (&Operand { buffer, device, .. }, _) in call.operands() {
            let bytes = program.buffers[buffer].bytes;
            memory.adopt(buffer, aten!(site => "zeros", [bytes], DType::U8, Unset, device)?);
        }
        memory.call(call, site)
    })
}

/// The operators were seen below autograd and autocast.
fn as_traced(site: Site, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let _modes = [Switch::Autocast, Switch::Grad].map(|switch| switch.hold(switch.is_on()));
    let _inference = Switch::Inference.hold(false);
    Switch::Autocast.set(false, site)?;
    observe::unhooked(work)
}

/// An argument with its tensors.
enum Bound<'a> {
    Plain(&'a dyn ToValue),
    Text(&'a str),
    Tensor(Handle),
    List(Vec<Bound<'a>>),
}

impl ToValue for Bound<'_> {
    /// For any but a list.
    fn to_value(&self) -> Value<'_> {
        match self {
            Self::Plain(value) => value.to_value(),
            Self::Text(text) => text.to_value(),
            Self::Tensor(tensor) => tensor.to_value(),
            Self::List(_) => None::<bool>.to_value(),
        }
    }
}

impl<'p> Memory<'p> {
    pub fn new(program: &'p Program) -> Self {
        let made = program.buffers.iter().map(|_| None).collect();
        Self { program, made, draws: 0, states: Vec::new() }
    }

    /// Gives the tensors that the traced step left behind the memory that this run wrote to.
    pub fn hand_over(self, site: Site) -> Result<()> {
        for (buffer, made) in self.program.buffers.iter().zip(&self.made) {
            if let (Role::Kept(kept), Some((_, storage))) = (&buffer.role, made) {
                kept.swap(storage, site)?;
            }
        }
        Ok(())
    }

    fn storage(&self, buffer: BufferId) -> Option<&WeakStorage> {
        match &self.program.buffers[buffer].role {
            Role::Given(storage) => Some(storage),
            _ => self.made[buffer].as_ref().map(|(_, storage)| storage),
        }
    }

    fn adopt(&mut self, buffer: BufferId, tensor: Handle) {
        self.made[buffer] = WeakStorage::of(&tensor).map(|storage| (tensor, storage));
    }

    fn view(&self, buffer: BufferId, form: &Form, site: Site) -> Result<Handle> {
        let storage = self.storage(buffer);
        storage
            .ok_or_else(|| site.error(ErrorKind::Other, "a buffer has no memory"))?
            .view(form, site)
    }

    fn element(&self, pointer: &Pointer, site: Site) -> Result<Handle> {
        let form = Form::new(pointer.dtype, Layout { offset: pointer.offset, ..Layout::default() });
        self.view(pointer.buffer, &form, site)
    }

    fn bind<'a>(&self, args: &'a [Arg], site: Site) -> Result<Vec<Bound<'a>>> {
        let bind = |arg: &'a Arg| {
            Ok(match arg {
                Arg::None => Bound::Plain(&None::<bool>),
                Arg::Number(number) => Bound::Plain(number),
                Arg::Device(device) => Bound::Plain(device),
                Arg::Generator(generator) => Bound::Plain(generator),
                Arg::Constant(tensor, _) => Bound::Plain(&**tensor),
                Arg::Text(text) => Bound::Text(text),
                Arg::Tensor(operand, _) => {
                    Bound::Tensor(self.view(operand.buffer, &operand.form, site)?)
                }
                Arg::List(items) => Bound::List(self.bind(items, site)?),
            })
        };
        args.iter().map(bind).collect()
    }

    fn draw(&mut self, call: &Call, site: Site) -> Result<()> {
        self.wind(site)?;
        self.call(call, site)?;
        self.draws += 1;
        self.wind(site)
    }

    /// Does the windings that are due.
    fn wind(&mut self, site: Site) -> Result<()> {
        let rest = &self.program.windings[self.states.len()..];
        for Winding { generator, back_to, .. } in
            rest.iter().take_while(|next| next.draws <= self.draws)
        {
            back_to.map_or(Ok(()), |saved| generator.set_state(&self.states[saved], site))?;
            self.states.push(generator.state(site)?);
        }
        Ok(())
    }

    fn call(&mut self, call: &Call, site: Site) -> Result<()> {
        let args = self.bind(&call.args, site)?;
        let lists: Vec<_> = args
            .iter()
            .map(|arg| if let Bound::List(items) = arg { Some(List::of(items)) } else { None })
            .collect();
        let values = args
            .iter()
            .zip(&lists)
            .map(|(arg, list)| list.as_ref().map_or(arg.to_value(), List::to_value));
        Switch::Grad.set(call.grad_enabled, site)?;
        let mut results = call_again(call.op, site, &Vec::from_iter(values))?.into_iter();
        for expected in &call.results {
            let (found, Some(Operand { buffer, form, .. })) = (results.next().flatten(), expected)
            else {
                continue;
            };
            let found = found.filter(|found| Form::of(found).reads_as(form));
            let storage = found.as_ref().map(|found| found.facts().storage);
            if let Some(found) = found.filter(|_| self.storage(*buffer).is_none()) {
                self.adopt(*buffer, found);
            }
            let is_as_traced =
                storage.is_some() && storage == self.storage(*buffer).map(WeakStorage::id);
            ensure!(
                is_as_traced,
                site,
                Other,
                "a result of {} is not laid out as it was",
                call.op.name()
            );
        }
        Ok(())
    }
}
