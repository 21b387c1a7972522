//! Runs a program on the CPU, so that a step's whole life can be tested without a GPU.
//!
//! It is built to expose bugs. A graph keeps the addresses that it was captured with, nodes run in a random order among
//! those that the plan allows, and arena memory is poisoned whenever its contents are dead.

#![allow(unsafe_code)]

use crate::raw::hook;
use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::ptr;

use super::simulator::{self, Range};
use super::{BeforeCollective, Graph, Kernels, Loader, Machine, Room};
use crate::compile::executable::{Job, Run};
use crate::compile::probe::{Probe, Trial};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::fusion::program::Call;
use crate::fusion::{BLOCK, Target};
use crate::raw::cuda::{EventHandle, StreamId};
use crate::raw::switch::Switch;
use crate::raw::{GeneratorHandle, Handle, observe};

/// It takes memory only as far as it is used.
const CAPACITY: usize = 1 << 30;

pub(in crate::compile) struct HostMachine {
    memory: Handle,
    arena_bytes: Cell<usize>,
}

impl HostMachine {
    pub fn new(site: Site) -> Result<Self> {
        let memory = observe::unseen(|| Handle::lazy_zeros(&[CAPACITY + BLOCK], DType::U8, site))?;
        Ok(Self { memory, arena_bytes: Cell::new(0) })
    }
}

impl Machine for HostMachine {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn target(&self) -> Target {
        Target { is_exact: Switch::Deterministic.is_on(), ..Target::H100 }
    }

    fn loader(&self) -> Loader {
        |code, _| simulator::load(&code.kernels()).map(|()| Box::new(Simulated) as _)
    }

    /// Reading it is a segmentation fault.
    fn nowhere(&self) -> usize {
        BLOCK
    }

    fn probe(&self, call: &Call, generators: &[GeneratorHandle], site: Site) -> Result<Probe> {
        let default = GeneratorHandle::default_of(Device::Cpu, site)?;
        let drawn_from = generators.iter().chain([&default]).filter(|_| call.draws());
        let states =
            drawn_from.map(|own| Ok((own, own.state(site)?))).collect::<Result<Vec<_>>>()?;
        let trial =
            Trial::new(call, generators, site, |bytes| Handle::zeroed(Device::Cpu, bytes, site))?;
        let results = trial.run(site);
        states.iter().try_for_each(|(generator, state)| generator.set_state(state, site))?;
        Ok(trial.probe(results?, &[]))
    }

    fn arena(&self) -> std::ops::Range<usize> {
        let start = self.memory.metadata().address.next_multiple_of(BLOCK);
        start..start + self.arena_bytes.get()
    }

    fn resize_arena(&self, bytes: usize, site: Site) -> Result<()> {
        ensure!(
            bytes <= CAPACITY,
            site,
            OutOfMemory,
            "{bytes} bytes are more than the arena can have"
        );
        self.arena_bytes.set(bytes);
        Ok(())
    }

    fn room(&self, others: usize, budget: Option<usize>, _: Site) -> Result<Room> {
        let budget = budget.filter(|&budget| budget < CAPACITY);
        Ok(Room { total: budget.unwrap_or(CAPACITY), taken: others, is_budget: budget.is_some() })
    }

    fn take_turn(&self, _: Site) -> Result<Option<StreamId>> {
        poison(self.arena());
        Ok(None)
    }

    fn launch(
        &self,
        job: &Job,
        _: &[&EventHandle],
        _: BeforeCollective<'_>,
        _: Site,
    ) -> Result<()> {
        run_in_any_order(job)
    }

    fn capture(&self, job: &Job, _: Site) -> Result<Box<dyn Graph>> {
        Ok(Box::new(job.clone()))
    }

    fn name(&self) -> Option<&str> {
        None
    }

    /// Runs each graph and returns made-up times, by which the last graph is the fastest.
    fn time(&self, graphs: &[Box<dyn Graph>], site: Site) -> Result<Vec<f32>> {
        let each = graphs.iter().enumerate();
        each.map(|(at, graph)| graph.replay(&[], site).map(|()| -(at as f32))).collect()
    }
}

impl Graph for Job {
    fn replay(&self, _: &[&EventHandle], _: Site) -> Result<()> {
        run_in_any_order(self)
    }
}

/// Poisons memory with `0xff` bytes, which read as NaN in a float dtype and as -1 in a signed integer.
fn poison(addresses: std::ops::Range<usize>) {
    // SAFETY: the addresses are within the arena, to which nothing has a reference.
    unsafe {
        ptr::write_bytes(
            ptr::with_exposed_provenance_mut::<u8>(addresses.start),
            255,
            addresses.len(),
        )
    };
}

fn run_in_any_order(job: &Job) -> Result<()> {
    let (code, dice) = (&job.executable.code, RandomState::new());
    let steps = &code.plan.steps;
    let on = |stream| (0..steps.len()).filter(move |&at| steps[at].stream == stream).peekable();
    let mut queues: Vec<_> = code.plan.streams().into_iter().map(on).collect();
    let mut users_left: Vec<_> = code.program.users().iter().map(Vec::len).collect();
    let (mut run, mut is_done) = (Run::new(job), vec![false; steps.len()]);
    // A stream stays ahead for a while, so that a missing wait shows.
    for turn in (0..steps.len()).map(|turn| turn / 16) {
        let is_ready = |at: &usize| steps[*at].waits.iter().all(|&earlier| is_done[earlier]);
        let ready = queues.iter_mut().enumerate().filter_map(|(number, queue)| {
            queue.peek().is_some_and(is_ready).then(|| (dice.hash_one((turn, number)), queue))
        });
        let at = ready.min_by_key(|(rank, _)| *rank).and_then(|(_, queue)| queue.next());
        let at = at.expect("a plan has no cycle");
        hook::unhooked(|| run.queue(at))?;
        is_done[at] = true;
        for buffer in code.program.nodes[at].buffers() {
            users_left[buffer] -= 1;
            if users_left[buffer] == 0 && code.program.buffers[buffer].is_temporary() {
                poison(
                    job.addresses[buffer]
                        ..job.addresses[buffer] + code.program.buffers[buffer].bytes,
                );
            }
        }
    }
    Ok(())
}

struct Simulated;

impl Kernels for Simulated {
    fn launch(&self, node: usize, job: &Job, site: Site) -> Result<()> {
        let code = &job.executable.code;
        let ranges = code.launches[&node].pointers.iter().map(|pointer| {
            let (start, size) =
                (job.addresses[pointer.buffer], code.program.buffers[pointer.buffer].bytes);
            Range {
                pointer: ptr::with_exposed_provenance(start + pointer.byte_offset()),
                start,
                size,
            }
        });
        let starts = code.launches[&node].maps.iter().map(|map| map.start);
        let starts = starts.map(|start| job.addresses[start.buffer] + start.byte_offset());
        // SAFETY: each buffer has its size at its address, and only this thread has the job.
        unsafe {
            simulator::launch(
                &code.launches[&node],
                &Vec::from_iter(ranges),
                &Vec::from_iter(starts),
                site,
            )
        }
    }
}
