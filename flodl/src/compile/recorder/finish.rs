//! Ends a recording: finds what the step leaves behind, and takes its placeholders back.

use std::collections::{HashMap, HashSet};

use super::calls::{ON_OTHER_GPUS, ON_THE_CPU};
use super::writer::{Origin, Tracked};
use super::{Mode, Recorder};
use crate::compile::StepCall;
use crate::compile::host_state::Place;
use crate::compile::key::LARGE_BYTES;
use crate::compile::log::handed_over;
use crate::compile::recording::{Input, Interface, NewGradient, OldGradient, Outside, Recording};
use crate::error::{Result, Site};
use crate::fusion::program::{BufferId, Operand, Role};
use crate::profile::{RecordedSpans, attribution};
use crate::raw::{Form, Handle, WeakHandle, WeakStorage};
use crate::tensor::{Tensor, TensorGroup};

/// The results and the gradients of a step, with none of the tensors that its closure had.
struct Outputs<O> {
    arrangement: O,
    results: Vec<Operand>,
    gradients: Vec<(WeakHandle, Option<Operand>)>,
    /// One tensor in each of their buffers.
    pins: HashMap<BufferId, Handle>,
}

/// No placeholder may outlive a recording that fails, and the user's `map_tensors` can make it fail.
struct FlushUnlessDone<'a>(&'a mut Recorder, Option<Site>);

impl Drop for FlushUnlessDone<'_> {
    fn drop(&mut self) {
        drop(self.1.map(|site| self.0.flush(site)));
    }
}

impl Recorder {
    pub(super) fn finish<O: TensorGroup>(
        mut self,
        results: O,
        spans: RecordedSpans,
        call: &StepCall<'_, O>,
    ) -> Result<(Recording, Option<O>)> {
        let mut guard = FlushUnlessDone(&mut self, Some(call.site));
        let (interface, results) = guard.0.take_back(results, call)?;
        guard.1 = None;
        drop(guard);
        if results.is_some() {
            spans.count_untimed(call.site)?;
        }
        Ok((self.into_recording(Interface { spans, ..interface }), results))
    }

    /// Takes the placeholders back. It returns results only if the step has already run.
    fn take_back<O: TensorGroup>(
        &mut self,
        results: O,
        call: &StepCall<'_, O>,
    ) -> Result<(Interface, Option<O>)> {
        let (site, is_deferred) = (call.site, self.is_deferring());
        let Some(outputs) = self.outputs(&results, site)? else {
            self.flush(site)?;
            let results = handed_over(results)?;
            self.state.place_gradients(|_, _| Place::Anywhere);
            self.state.finish();
            return Ok((Interface::default(), Some(results)));
        };
        drop(results);
        for owner in outputs.gradients.iter().filter_map(|(owner, _)| owner.upgrade()) {
            owner.set_grad(self.gradients.by_owner.get(&owner.id()), site)?;
        }
        self.place_gradients();
        self.state.finish();
        self.obstacle = self.escape(&outputs);
        let mut interface = self.interface(&outputs);
        let is_pending =
            is_deferred && self.obstacle.is_none() && !interface.has_aliases(call.inputs);
        let results = (!is_pending)
            .then(|| self.flush(site).and_then(|()| outputs.restore(site)))
            .transpose()?;
        self.assign_roles(&outputs, call.first_in_place);
        interface.arrangement = Some(Box::new(outputs.arrangement));
        Ok((interface, results))
    }

    /// The step's results and gradients as operands. `None` if the step is eager, or uses no device.
    fn outputs<O: TensorGroup>(&mut self, results: &O, site: Site) -> Result<Option<Outputs<O>>> {
        let (owners, tensors) = (self.state.with_new_gradients(), results.tensors());
        let (mut pins, mut operands) = (HashMap::new(), Vec::new());
        for tensor in tensors
            .iter()
            .map(|tensor| tensor.0.clone())
            .chain(owners.iter().filter_map(Handle::grad))
        {
            let device = tensor.device();
            let is_its_device = if device.is_cuda() {
                self.settle_on(device, site)?
            } else {
                self.device == Some(device)
            };
            if self.mode == Mode::Eager {
                return Ok(None);
            }
            self.touch(&tensor);
            match is_its_device.then(|| self.writer.operand(&tensor, site)).transpose()?.flatten() {
                Some(operand) => {
                    pins.insert(operand.buffer, tensor.alias(site)?);
                    operands.push(operand);
                }
                None => {
                    self.stop(if device.is_cuda() { ON_OTHER_GPUS } else { ON_THE_CPU }, site)?
                }
            }
        }
        let Some(device) = self.device.filter(|_| self.mode != Mode::Eager) else {
            return Ok(None);
        };
        let mut rest = operands.split_off(tensors.len()).into_iter();
        let gradients = owners.into_iter().map(|owner| {
            let operand = owner.grad().and_then(|_| rest.next());
            (WeakHandle::new(&owner), operand)
        });
        // The user's `TensorGroup` may check shapes, so each stand-in has the real shape, broadcast from one element.
        let element = Handle::allocated(device, size_of::<[f64; 2]>(), site)?;
        let arrangement = results.map_tensors(&mut |result| {
            let mut form = Form::of(&result.0).at_start();
            form.layout.strides.fill(0);
            element.viewed_as(&form, site).map(Tensor)
        })?;
        Ok(Some(Outputs { arrangement, results: operands, gradients: gradients.collect(), pins }))
    }

    /// Why the step cannot be replayed, if it keeps a tensor that a replay would overwrite, or drops a tensor or an
    /// event that a replay would need.
    fn escape<O>(&self, outputs: &Outputs<O>) -> Option<String> {
        let living: HashSet<_> =
            self.state.tensors().map(|tensor| tensor.metadata().storage).collect();
        let owners: HashSet<_> = self.state.tensors().map(|tensor| tensor.id()).collect();
        let keeps = |site: &dyn std::fmt::Display| {
            format!(
                "it keeps a tensor, from {site}, that a replay would overwrite; return it instead, or copy it \
                 into a tensor made before the step"
            )
        };
        // Latest first: a kept result also keeps, through autograd, what it was made from.
        let mut tracked = self.writer.tracked.iter().enumerate().rev();
        let found = tracked.find_map(|(buffer, Tracked { storage, origin, alias, site, .. })| {
            let ours =
                usize::from(outputs.pins.contains_key(&buffer)) + usize::from(alias.is_some());
            match origin {
                Origin::Made if storage.holders() > ours => Some(keeps(site)),
                Origin::Input(_) if storage.holders() > ours + 1 => Some(keeps(site)),
                Origin::Gradient(owner) if !owners.contains(owner) => {
                    Some(format!("it drops the owner of a gradient that it gave to {site}"))
                }
                Origin::Outside if !living.contains(&storage.id()) => {
                    Some(format!("it drops a tensor that it gave to {site}"))
                }
                _ => None,
            }
        });
        let is_unused =
            |position| self.writer.tracked.iter().all(|own| own.origin != Origin::Input(position));
        let keeps_input = (0..self.inputs.len())
            .any(|at| self.inputs[at].tensor.storage_holders() > 1 && is_unused(at));
        let others = [
            (keeps_input, keeps(&"its inputs")),
            (
                self.writer.rng_states.iter().any(|(_, state)| state.storage_holders() > 1),
                keeps(&"a generator"),
            ),
            (
                self.order.drops_an_awaited_event(),
                "it waits for an event from before it, and drops that".to_owned(),
            ),
        ];
        found.or(others.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle)))
    }

    fn interface<O>(&self, outputs: &Outputs<O>) -> Interface {
        let gradients = outputs.gradients.iter().filter_map(|(owner, operand)| {
            Some(NewGradient {
                owner: WeakHandle::new(&owner.upgrade()?),
                operand: operand.clone(),
            })
        });
        let mut interface = Interface {
            results: outputs.results.clone(),
            new_gradients: gradients.collect(),
            ..Interface::default()
        };
        let watched: HashMap<_, _> =
            self.state.tensors().map(|tensor| (tensor.id(), tensor)).collect();
        let owner = |id: &usize| watched.get(id).map(WeakHandle::new);
        for (buffer, &Tracked { origin, ref alias, is_written, .. }) in
            self.writer.tracked.iter().enumerate()
        {
            let Some((storage, now)) =
                alias.as_ref().and_then(|alias| Some((WeakStorage::of(alias)?, alias.metadata())))
            else {
                continue;
            };
            match origin {
                Origin::Input(position) => {
                    let operand = Operand {
                        buffer,
                        form: Form::of(&self.inputs[position].tensor),
                        device: now.device,
                    };
                    interface.inputs.push(Input { position, operand, is_written });
                }
                Origin::Gradient(id) => {
                    interface.old_gradients.extend(owner(&id).map(|owner| OldGradient {
                        buffer,
                        owner,
                        is_written,
                    }));
                }
                Origin::Outside | Origin::Made => {
                    let owners = self
                        .gradients
                        .owners
                        .get(&now.storage)
                        .into_iter()
                        .flat_map(|(_, owners)| owners);
                    interface.shared_gradients.extend(owners.filter_map(owner));
                    interface.outside.insert(
                        now.storage,
                        Outside { buffer, storage, address: now.address, is_written },
                    );
                }
            }
        }
        interface
    }

    /// Inputs and results are copied into and out of the arena, so that one graph serves all their addresses.
    /// One that takes longer to copy than the nodes take to launch is used where it is.
    fn assign_roles<O>(&mut self, outputs: &Outputs<O>, first_in_place: usize) {
        let (buffers, large) = (
            &mut self.writer.program.buffers,
            LARGE_BYTES * self.writer.program.nodes.len().max(1),
        );
        for (buffer, tracked) in buffers.iter_mut().zip(&self.writer.tracked) {
            if let Origin::Input(position) = tracked.origin {
                buffer.is_staged = self.inputs[position].is_copy
                    || (position < first_in_place && buffer.bytes <= large);
                buffer.is_aligned |= buffer.is_staged;
            }
        }
        let gradients = outputs.gradients.iter().filter(|(owner, _)| owner.upgrade().is_some());
        for Operand { buffer, .. } in gradients.filter_map(|(_, operand)| operand.as_ref()) {
            if buffers[*buffer].is_temporary() {
                buffers[*buffer].role = Role::Output;
            }
        }
        for result in &outputs.results {
            let is_alone =
                outputs.results.iter().filter(|other| other.buffer == result.buffer).count() == 1;
            let buffer = &mut buffers[result.buffer];
            if buffer.is_temporary() {
                (buffer.role, buffer.is_staged) =
                    (Role::Output, !is_alone || result.form.bytes() <= large);
            }
        }
    }

    fn into_recording(self, interface: Interface) -> Recording {
        let (mut program, streams) = (self.writer.program, self.order.finish());
        // An event that is gone by now, as a fork's is, only ordered work within the step.
        let is_gone = |event: usize| streams.recorded[event].strong_count() == 0;
        program.nodes.retain(|node| {
            !node.as_call().and_then(|call| call.kind().event()).is_some_and(is_gone)
        });
        let interface = Interface {
            generators: self.writer.generators,
            streams,
            hooks: self.hooks,
            ..interface
        };
        Recording {
            program: program.into(),
            interface,
            state: self.state,
            device: self.device,
            obstacle: self.obstacle,
            sources: attribution::with(|attributor| (attributor.id, self.writer.sources)),
        }
    }
}

impl<O: TensorGroup> Outputs<O> {
    /// Once their buffers have values: sets the gradients, and gives the results.
    fn restore(&self, site: Site) -> Result<O> {
        let view = |operand: &Operand| self.pins[&operand.buffer].viewed_as(&operand.form, site);
        for (owner, operand) in &self.gradients {
            let Some(owner) = owner.upgrade() else { continue };
            owner.set_grad(operand.as_ref().map(view).transpose()?.as_ref(), site)?;
        }
        let mut results = self.results.iter();
        self.arrangement.map_tensors(&mut |_| {
            Tensor(view(results.next().expect("a group has as many tensors each time"))?).copy()
        })
    }
}
