//! Binds an executable to one call's tensors, runs it, and leaves the host as the closure would.

use std::collections::HashMap;
use std::rc::Rc;

use super::context::Context;
use super::executable::{Executable, Job};
use super::machine::Graph;
use super::recording::{Interface, Recording};
use super::runtime::Runtime;
use crate::autograd::mode::no_grad;
use crate::error::{Error, Result, Site};
use crate::fusion::program::{BufferId, Operand, Role};
use crate::profile::{Stamps, attribution};
use crate::raw::cuda::{EventHandle, race};
use crate::raw::hook::tracks_streams;
use crate::raw::{Handle, Use};
use crate::tensor::{Tensor, TensorGroup};

/// An executable in the arena of a runtime.
pub(super) struct Replayer {
    /// Identifies this replayer's graphs in the step's cache.
    pub id: u64,
    pub executable: Rc<Executable>,
    pub runtime: Rc<Runtime>,
    /// Why nothing is fused, if that is so for good.
    pub unfused: Option<String>,
    /// Why it cannot be captured, once that has been tried.
    pub capture_failure: Option<String>,
    has_tried_capture: bool,
    /// For each of the interface's inputs and results, its place in the arena if it has one.
    staged_inputs: Vec<Option<Tensor>>,
    staged_results: Vec<Option<Tensor>>,
    stamps: Stamps,
}

/// A buffer whose address may differ from call to call, and a tensor in it.
struct Bound {
    buffer: BufferId,
    tensor: Handle,
    address: usize,
    usage: Use,
}

impl Bound {
    fn whole(buffer: BufferId, tensor: Handle, is_written: bool) -> Self {
        let usage = if is_written { Use::Write } else { Use::Read };
        Self { buffer, address: tensor.metadata().address, tensor, usage }
    }
}

impl Replayer {
    pub fn new(
        id: u64,
        executable: Executable,
        runtime: Rc<Runtime>,
        interface: &Interface,
        site: Site,
    ) -> Result<Self> {
        let (code, arena) = (&executable.code, runtime.machine.arena().start);
        let staged = |Operand { buffer, form, device }: &Operand| {
            let view = code.plan.offsets[*buffer].map(|offset| {
                let bytes = code.program.buffers[*buffer].bytes;
                Handle::wrapping(*device, arena + offset, bytes, None, site)?
                    .viewed_as(form, site)
                    .map(Tensor)
            });
            view.transpose()
        };
        Ok(Self {
            id,
            staged_inputs: interface
                .inputs
                .iter()
                .map(|input| staged(&input.operand))
                .collect::<Result<_>>()?,
            staged_results: interface.results.iter().map(staged).collect::<Result<_>>()?,
            executable: Rc::new(executable),
            runtime,
            unfused: None,
            capture_failure: None,
            has_tried_capture: false,
            stamps: Stamps::default(),
        })
    }

    pub fn arena_bytes(&self) -> usize {
        self.executable.code.plan.bytes
    }

    /// Takes the step on the current stream. `recording` must be like the one that it was compiled from.
    pub fn run<O: TensorGroup>(
        &mut self,
        recording: &Recording,
        inputs: &[Tensor],
        may_capture: bool,
        context: &mut Context,
        site: Site,
    ) -> Result<O> {
        let (interface, machine) = (&recording.interface, &self.runtime.clone().machine);
        interface.hooks.iter().try_for_each(|(_, hook)| hook.check())?;
        if machine.arena().len() < self.arena_bytes() {
            machine.resize_arena(self.arena_bytes(), site)?;
        }
        attribution::with(|attributor| {
            let staged = self.staged_inputs.iter().chain(&self.staged_results).flatten();
            staged.for_each(|view| attributor.ignore(&view.0));
        });
        let stream = machine.take_turn(site)?;
        stream.map_or(Ok(()), |stream| interface.streams.before(stream, site))?;
        no_grad(|| {
            let owners: Vec<_> =
                interface.new_gradients.iter().map(|new| new.owner.upgrade()).collect();
            let _alive: Vec<_> = interface
                .shared_gradients
                .iter()
                .filter_map(|owner| owner.upgrade()?.grad())
                .collect();
            let bound = self.bind(interface, inputs, &owners, context, site)?;
            if race::is_on() || tracks_streams() {
                announce(recording, &bound, site)?;
            }
            let staged = || {
                interface
                    .inputs
                    .iter()
                    .zip(&self.staged_inputs)
                    .filter_map(|(input, view)| Some((input, view.as_ref()?)))
            };
            staged().try_for_each(|(input, view)| view.copy_(&inputs[input.position]))?;

            let (marks, mut stamps) =
                (recording.program.marks.len(), std::mem::take(&mut self.stamps));
            let launch = |marks: &[&EventHandle]| {
                self.launch(recording, &bound, marks, may_capture, context, site)
            };
            let hooks_done = interface.spans.around(marks, stream, &mut stamps, site, launch);
            self.stamps = stamps;
            let hooks_done = hooks_done?;

            stream.map_or(Ok(()), |stream| interface.streams.after(stream, site))?;
            let results = self.deliver(recording, inputs, &owners, &bound, site)?;
            interface.hooks[hooks_done..].iter().try_for_each(|(_, hook)| hook.run())?;
            Ok(results)
        })
    }

    /// Finds or allocates the memory of the buffers that are neither fixed nor in the arena.
    fn bind(
        &self,
        interface: &Interface,
        inputs: &[Tensor],
        owners: &[Option<Handle>],
        context: &mut Context,
        site: Site,
    ) -> Result<Vec<Bound>> {
        let buffers = &self.executable.code.program.buffers;
        let mut bound = Vec::new();
        for input in
            interface.inputs.iter().filter(|input| !buffers[input.operand.buffer].is_staged)
        {
            let tensor = &inputs[input.position];
            let whole = Bound::whole(input.operand.buffer, tensor.0.clone(), input.is_written);
            bound.push(Bound { address: tensor.address().addr(), ..whole });
        }
        for old in &interface.old_gradients {
            let grad = old.owner.upgrade().and_then(|owner| owner.grad());
            bound.push(Bound::whole(
                old.buffer,
                grad.expect("the host state has been checked"),
                old.is_written,
            ));
        }
        // Clearing the old gradients frees their slots, unless the step reads them or the user holds them.
        owners.iter().flatten().try_for_each(|owner| owner.set_grad(None, site))?;
        let mut is_bound = vec![false; buffers.len()];
        let mut needs_memory = |Operand { buffer, .. }: &Operand| {
            let is_apart = buffers[*buffer].role == Role::Output && !buffers[*buffer].is_staged;
            is_apart && !std::mem::replace(&mut is_bound[*buffer], true)
        };
        let gradients = interface
            .new_gradients
            .iter()
            .zip(owners)
            .filter_map(|(new, owner)| Some((new.operand.as_ref()?, owner.as_ref())));
        for (operand, owner) in
            gradients.chain(interface.results.iter().map(|result| (result, None)))
        {
            if needs_memory(operand) {
                let bytes = buffers[operand.buffer].bytes;
                let tensor = match owner {
                    Some(owner) => context.slots.free_slot(owner, operand, bytes, site)?,
                    None => Handle::allocated(operand.device, bytes, site)?
                        .viewed_as(&operand.form, site)?,
                };
                bound.push(Bound::whole(operand.buffer, tensor, true));
            }
        }
        Ok(bound)
    }

    /// Returns how many of the hooks it has run.
    fn launch(
        &mut self,
        recording: &Recording,
        bound: &[Bound],
        marks: &[&EventHandle],
        may_capture: bool,
        context: &mut Context,
        site: Site,
    ) -> Result<usize> {
        let key = (self.id, bound.iter().map(|bound| bound.address).collect());
        let (interface, machine) = (&recording.interface, &self.runtime.machine);
        let tensors = bound.iter().map(|own| (own.buffer, &own.tensor));
        // A trace bypasses graphs, whose kernels would run concurrently and could not be attributed to nodes.
        let first_label =
            recording.describe_run(&self.executable.code, tensors, machine.arena().len());
        let abandon =
            |error: &Error| interface.hooks.iter().for_each(|(_, hook)| hook.abandon(error));
        let replay = |graph: &dyn Graph| {
            interface.hooks.iter().try_for_each(|(_, hook)| hook.start())?;
            graph.replay(marks, site).inspect_err(abandon).map(|()| interface.hooks.len())
        };
        if let Some(graph) = context.graphs.find(&key).filter(|_| first_label.is_none()) {
            return replay(graph);
        }
        let may_capture =
            may_capture && first_label.is_none() && self.executable.code.program.fits_in_graphs();
        let fixed = interface.outside.values().map(|outside| (outside.buffer, outside.address));
        let addresses = fixed.chain(bound.iter().map(|bound| (bound.buffer, bound.address)));
        let job = Job {
            generators: interface.generators.clone(),
            events: interface.streams.recorded.clone(),
            first_label,
            ..Job::new(self.executable.clone(), machine.arena().start, addresses)
        };
        let is_first = may_capture && !std::mem::replace(&mut self.has_tried_capture, true);
        if may_capture && context.graphs.admits(&key, is_first, context.settings.max_graphs) {
            match machine.capture(&job, site) {
                Ok(graph) => {
                    context.log.stats.captures += 1;
                    return replay(context.graphs.insert(key, graph));
                }
                Err(failure) => {
                    self.capture_failure = Some(format!("its capture failed: {failure}"))
                }
            }
        }
        let mut done = 0;
        let hooks = &mut |collectives| {
            let due =
                interface.hooks[done..].iter().take_while(|(before, _)| *before <= collectives);
            due.into_iter().try_for_each(|(_, hook)| hook.run().map(|()| done += 1))
        };
        machine.launch(&job, marks, hooks, site).inspect_err(abandon).map(|()| done)
    }

    /// Passes on what the run wrote to its inputs, and hands out its gradients and its results.
    fn deliver<O: TensorGroup>(
        &self,
        recording: &Recording,
        inputs: &[Tensor],
        owners: &[Option<Handle>],
        bound: &[Bound],
        site: Site,
    ) -> Result<O> {
        let (interface, buffers) = (&recording.interface, &recording.program.buffers);
        recording.state.apply(site)?;
        for (input, view) in
            interface.inputs.iter().zip(&self.staged_inputs).filter(|(input, _)| input.is_written)
        {
            view.as_ref().map_or(Ok(()), |view| inputs[input.position].copy_(view))?;
        }
        let mut written =
            bound.iter().filter(|own| own.usage == Use::Write && buffers[own.buffer].is_given());
        written.try_for_each(|own| own.tensor.note_write(site))?;

        // The first gradient or result in an output buffer gets the tensor allocated for it. Later ones view or copy
        // it.
        let made = bound.iter().filter(|own| !buffers[own.buffer].is_given());
        let mut unclaimed: HashMap<_, _> =
            made.map(|own| (own.buffer, own.tensor.clone())).collect();
        let view = |Operand { buffer, form, device }: &Operand| match bound
            .iter()
            .find(|own| own.buffer == *buffer)
        {
            Some(own) if own.address == own.tensor.metadata().address => {
                own.tensor.viewed_as(form, site)
            }
            Some(own) => {
                Handle::wrapping(*device, own.address, buffers[*buffer].bytes, None, site)?
                    .viewed_as(form, site)
            }
            None => {
                let outside = interface.outside.values().find(|outside| outside.buffer == *buffer);
                outside.expect("a buffer is staged, bound or fixed").storage.view(form, site)
            }
        };
        for (new, owner) in interface.new_gradients.iter().zip(owners) {
            if let (Some(operand), Some(owner)) = (&new.operand, owner) {
                owner.set_grad(
                    Some(&unclaimed.remove(&operand.buffer).map_or_else(|| view(operand), Ok)?),
                    site,
                )?;
            }
        }
        let mut results = interface.results.iter().zip(&self.staged_results);
        let arrangement = interface.arrangement.as_ref().and_then(|own| own.downcast_ref::<O>());
        arrangement.expect("a closure has one result type").map_tensors(&mut |_| {
            let (operand, staged) = results.next().expect("a group has as many tensors each time");
            match (staged, unclaimed.remove(&operand.buffer)) {
                (Some(staged), _) => staged.copy(),
                (None, Some(own)) => Ok(Tensor(own)),
                (None, None) => Tensor(view(operand)?).copy(),
            }
        })
    }
}

/// A run's kernels bypass the dispatcher hook, so this tells the race check and the allocator what they touch.
fn announce(recording: &Recording, bound: &[Bound], site: Site) -> Result<()> {
    let outside = recording.state.tensors().filter_map(|tensor| {
        let is_written = recording.interface.outside.get(&tensor.metadata().storage)?.is_written;
        Some((tensor, if is_written { Use::Write } else { Use::Read }))
    });
    let outside: Vec<_> = outside.collect();
    let touched = outside.iter().map(|(tensor, usage)| (tensor, *usage));
    let touched: Vec<_> = touched.chain(bound.iter().map(|own| (&own.tensor, own.usage))).collect();
    if race::is_on() {
        race::touch("replay", &touched, site)?;
    }
    touched.iter().try_for_each(|(tensor, _)| tensor.keep_for_current_stream(site))
}
