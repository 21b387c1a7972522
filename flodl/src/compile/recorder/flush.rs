//! Runs the calls that a recording has answered so far, one by one, and gives their placeholders memory.

use crate::raw::hook;
use std::ffi::CString;

use super::writer::{Origin, Tracked};
use super::{Mode, Recorder};
use crate::compile::invoke::{Invoker, bind, copy_into};
use crate::error::{Result, Site};
use crate::fusion::program::{Call, Kind, Operand};
use crate::raw::{Form, Handle, Owned, call_kernel, observe};

impl Recorder {
    /// From here on the step is eager. If this fails, each use of a placeholder is an error.
    pub(super) fn flush(&mut self, site: Site) -> Result<()> {
        let was_deferring = self.is_deferring();
        self.mode = Mode::Eager;
        observe::set_deferring(false);
        let mut done = 0;
        let outcome = match self.order.home().filter(|_| was_deferring) {
            _ if !was_deferring => Ok(()),
            None => self.run_pending(&mut done, site),
            Some(home) => {
                let streams = self.order.for_flush();
                let mut run = || home.scope(site, || self.run_pending(&mut done, site))?;
                streams.before(home, site).and_then(|()| run()).and(streams.after(home, site))
            }
        };
        if let Err(failure) = &outcome {
            let message = format!("the tensor has no values, since its step failed: {failure}");
            let message = CString::new(message).unwrap_or_default();
            let unmade = self.writer.program.calls().skip(done).flat_map(|call| &call.makes);
            unmade.for_each(|&buffer| {
                drop(self.writer.tracked[buffer].storage.poison(&message, site))
            });
            self.failure = Some(failure.clone());
        }
        self.gradients.by_owner.clear();
        self.writer.tracked.iter_mut().for_each(|tracked| tracked.alias = None);
        outcome
    }

    /// It counts the calls that it completes in `done`.
    fn run_pending(&self, done: &mut usize, site: Site) -> Result<()> {
        let (program, users) = (&self.writer.program, self.writer.program.users());
        let mut memory: Vec<_> =
            self.writer.tracked.iter().map(|tracked| tracked.alias.clone()).collect();
        if hook::tracks_streams() {
            memory.iter().flatten().try_for_each(|given| given.keep_for_current_stream(site))?;
        }
        let mut invoker = Invoker::new(&self.writer.generators, &program.rng_restores);
        let (mut hooks, mut collectives) = (self.hooks.iter().peekable(), 0);
        let mut run_hooks = |collectives| {
            let mut due =
                std::iter::from_fn(|| hooks.next_if(|(before, _)| *before <= collectives));
            due.try_for_each(|(_, hook)| hook.check().and_then(|()| hook.run()))
        };
        for (at, (node, call)) in program.nodes.iter().zip(program.calls()).enumerate() {
            if matches!(call.kind(), Kind::Collective) {
                run_hooks(collectives)?;
                collectives += 1;
            }
            match call.kind().event().zip(self.order.home()) {
                Some((event, home)) => self.order.recorded[event].0.record(home, node.site)?,
                None => invoker
                    .around(call, node.site, || self.run_call(call, &mut memory, node.site))?,
            }
            *done += 1;
            let spent =
                node.buffers().into_iter().filter(|&buffer| users[buffer].last() == Some(&at));
            spent.for_each(|buffer| memory[buffer] = None);
        }
        run_hooks(collectives)?;
        invoker.catch_up(site)?;
        self.writer
            .rng_states
            .iter()
            .try_for_each(|(place, state)| copy_into(state, &invoker.states[*place], site))
    }

    /// `memory` has a tensor in each buffer that is in use.
    fn run_call(&self, call: &Call, memory: &mut [Option<Handle>], site: Site) -> Result<()> {
        let input = |buffer: usize| match self.writer.tracked[buffer].origin {
            Origin::Input(position) => Some(&self.inputs[position]),
            _ => None,
        };
        call.operands()
            .filter_map(|(operand, _)| input(operand.buffer))
            .try_for_each(|input| input.refresh(site))?;
        let args = bind(&call.args, &self.writer.generators, site, &mut |operand| {
            memory[operand.buffer]
                .as_ref()
                .expect("a buffer is made before its uses")
                .viewed_as(&operand.form, site)
        })?;
        let results = Owned::into_places(call_kernel(call.op, &args, call.grad_enabled, site)?);
        let pairs = results
            .into_iter()
            .zip(&call.results)
            .filter_map(|(found, own)| found.zip(own.as_ref()));
        for (found, result) in pairs.filter(|(_, result)| call.makes.contains(&result.buffer)) {
            let home = match memory[result.buffer].take() {
                Some(home) => home,
                None => self.home_of(result, &found, site)?,
            };
            if home.metadata().storage != found.metadata().storage {
                copy_into(&home.viewed_as(&result.form, site)?, &found, site)?;
            }
            memory[result.buffer] = Some(home);
        }
        call.changed().filter_map(input).try_for_each(|input| input.copy_back(site))
    }

    /// The storage for a result: the placeholder's if that is still alive, else `found`'s if its layout and size fit,
    /// else a new one.
    fn home_of(&self, result: &Operand, found: &Handle, site: Site) -> Result<Handle> {
        let (Tracked { storage, .. }, bytes) =
            (&self.writer.tracked[result.buffer], self.writer.program.buffers[result.buffer].bytes);
        if storage.holders() > 0 {
            storage.allocate(site)?;
            storage.view(&result.form, site)
        } else if Form::of(found).reads_as(&result.form) && found.metadata().storage_bytes >= bytes
        {
            Ok(found.clone())
        } else {
            Handle::allocated(result.device, bytes, site)
        }
    }
}
