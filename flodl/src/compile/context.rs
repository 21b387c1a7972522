//! What the variants of a step share, and how a recording gets the executable that suits its stage of life.

use std::rc::Rc;

use super::builder::{Build, Built};
use super::gradients::GradientSlots;
use super::graphs::Graphs;
use super::history::History;
use super::log::Log;
use super::machine::Room;
use super::recording::Recording;
use super::replay::Replayer;
use super::runtime::{Runtime, Runtimes};
use crate::environment;
use crate::error::{ErrorKind, Result, Site, notice};
use crate::fusion::program::Role;
use crate::fusion::{Fusion, Mebibytes};

/// A warm-up may always have an arena this large, to put off compiling a step that may never be replayed.
const WARM_UP_BYTES: usize = 64 << 20;
/// An eager step beside the arena may need this many times its size.
const EAGER_FACTOR: usize = 4;

pub(super) struct Settings {
    pub is_enabled: bool,
    pub fuses: bool,
    pub memory_budget: Option<usize>,
    pub max_graphs: usize,
    pub checks_every_call: bool,
    /// The CPU takes the place of a GPU, for the library's tests.
    pub is_on_host_machine: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            is_enabled: true,
            fuses: true,
            memory_budget: None,
            max_graphs: 512,
            checks_every_call: environment::is_set("FLODL_CHECK_STEPS"),
            is_on_host_machine: false,
        }
    }
}

#[derive(Default)]
pub(super) struct Context {
    pub settings: Settings,
    pub log: Log,
    pub history: History,
    pub graphs: Graphs,
    pub slots: GradientSlots,
    pub runtimes: Rc<Runtimes>,
    /// An executable has been dropped since graphs, slots and arenas were last fitted to those in use.
    pub has_garbage: bool,
    pub(super) replayers: u64,
}

impl Context {
    /// The replayer for warm-up calls, before the recordings are known to agree. Fusion is put off if the unfused
    /// program costs no extra memory and cuDNN would not tune for a second layout. If the step has many input shapes,
    /// another thread fuses the program meanwhile.
    pub fn for_warm_up(
        &mut self,
        recording: &Recording,
        site: Site,
    ) -> Result<(Replayer, Option<Build>)> {
        let runtime = self.runtimes.on(recording.program.device, site)?;
        let mut calls = recording.program.calls();
        if self.settings.fuses && calls.all(|call| runtime.tuned_instead(call).is_none()) {
            let code = runtime.plan(&recording.program, Fusion::DropoutOnly, usize::MAX, site)?;
            let (bytes, has_many_shapes) = (code.plan.bytes, self.history.has_many_shapes);
            let is_free = bytes <= WARM_UP_BYTES.max(runtime.machine.arena().len());
            if (is_free || has_many_shapes)
                && self.has_room(bytes, recording, &runtime, site)?
                && let Ok(built) = runtime.builder.build(code, true, site)
            {
                let build = has_many_shapes.then(|| {
                    runtime.builder.start(&recording.program, runtime.machine.target(), site)
                });
                return Ok((self.link(built, recording, runtime, site)?, build.flatten()));
            }
        }
        Ok((self.for_replays(recording, None, site)?, None))
    }

    pub fn for_replays(
        &mut self,
        recording: &Recording,
        build: Option<Build>,
        site: Site,
    ) -> Result<Replayer> {
        if !self.settings.fuses {
            return self.unfused(recording, "fusion is off".to_owned(), site);
        }
        let runtime = self.runtimes.on(recording.program.device, site)?;
        let built = match build.and_then(Build::finish) {
            Some(built) if self.has_room(built.0.plan.bytes, recording, &runtime, site)? => {
                Ok(built)
            }
            _ => self.build(recording, Fusion::On, &runtime, site),
        };
        match built.and_then(|built| self.link(built, recording, runtime, site)) {
            Err(failure) if failure.kind() != ErrorKind::OutOfMemory => {
                notice(format_args!("a CompiledStep is not fused, because that failed: {failure}"));
                self.unfused(recording, format!("that failed: {failure}"), site)
            }
            outcome => outcome,
        }
    }

    /// `why` is in words that follow "because".
    pub fn unfused(&mut self, recording: &Recording, why: String, site: Site) -> Result<Replayer> {
        let runtime = self.runtimes.on(recording.program.device, site)?;
        let built = self.build(recording, Fusion::Off, &runtime, site)?;
        let mut replayer = self.link(built, recording, runtime, site)?;
        replayer.unfused = Some(why);
        Ok(replayer)
    }

    /// Whether an arena of `bytes` fits. Asking the driver is slow, so without a budget the answer is yes if the
    /// existing arena is that large.
    fn has_room(
        &mut self,
        bytes: usize,
        recording: &Recording,
        runtime: &Runtime,
        site: Site,
    ) -> Result<bool> {
        if self.settings.memory_budget.is_none() && bytes <= runtime.machine.arena().len() {
            return Ok(true);
        }
        let room = self.room_for(recording, runtime, site)?;
        self.note_need(bytes, room);
        Ok(bytes <= room.for_arena())
    }

    fn note_need(&mut self, arena: usize, room: Room) {
        self.history.is_short_of_memory |=
            room.is_budget || arena > room.for_arena() / EAGER_FACTOR;
    }

    fn room_for(&self, recording: &Recording, runtime: &Runtime, site: Site) -> Result<Room> {
        let Recording { program, interface, .. } = recording;
        let mut is_new: Vec<_> = program
            .buffers
            .iter()
            .map(|buffer| buffer.role == Role::Output && !buffer.is_staged)
            .collect();
        let slotted = interface.new_gradients.iter().filter(|new| self.slots.has_slot(&new.owner));
        slotted
            .filter_map(|new| new.operand.as_ref())
            .for_each(|operand| is_new[operand.buffer] = false);
        let others = program
            .buffers
            .iter()
            .zip(is_new)
            .filter(|(_, is_new)| *is_new)
            .map(|(buffer, _)| buffer.bytes);
        runtime.machine.room(others.sum(), self.settings.memory_budget, site)
    }

    fn build(
        &mut self,
        recording: &Recording,
        fusion: Fusion,
        runtime: &Rc<Runtime>,
        site: Site,
    ) -> Result<Built> {
        let room = self.room_for(recording, runtime, site)?;
        let code = runtime.plan(&recording.program, fusion, room.for_arena(), site)?;
        self.note_need(code.plan.bytes, room);
        let (arena, Room { total, taken, is_budget }) = (code.plan.bytes, room);
        // The device's free memory is a low estimate, so without a budget try to grow the arena before failing.
        if taken + arena > total
            && (is_budget || runtime.machine.resize_arena(arena, site).is_err())
        {
            let limit = if is_budget { "its budget is" } else { "the device has room for" };
            let message = format!(
                "the step needs at least {}, even if it recomputes all that it can, and {limit} {}. Its arena takes {} of \
                 that, and all else that the process holds there {}",
                Mebibytes(taken + arena),
                Mebibytes(total),
                Mebibytes(arena),
                Mebibytes(taken),
            );
            return Err(site.error(ErrorKind::OutOfMemory, message));
        }
        runtime.builder.build(code, self.history.has_many_shapes, site)
    }

    fn link(
        &mut self,
        built: Built,
        recording: &Recording,
        runtime: Rc<Runtime>,
        site: Site,
    ) -> Result<Replayer> {
        let executable = runtime.link(built, &recording.interface.generators)?;
        self.replayers += 1;
        Replayer::new(self.replayers, executable, runtime, &recording.interface, site)
    }
}
