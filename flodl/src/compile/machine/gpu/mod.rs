//! Runs a program on a GPU: NVRTC compiles its kernels, and its graphs are CUDA's.

#![allow(unsafe_code)]

mod graphs;

use crate::raw::hook;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;

use flodl_sys::flodl_memory;

use super::trial::{Sandbox, set_up_cublas};
use super::{BeforeCollective, Graph, Kernels, Loader, Machine, Room};
use crate::compile::executable::{Job, Run};
use crate::compile::probe::Probe;
use crate::cuda::{self, CudaStream, Kernel, KernelBuilder};
use crate::device::Device;
use crate::error::{Result, Site};
use crate::fusion::program::{Call, Kind};
use crate::fusion::{BOX, Boxes, Code, Launch, MAIN, Pointer, Step, Target};
use crate::raw::cuda::kernel::Binding;
use crate::raw::cuda::{AddressRange, EventHandle, Gpu, StreamId, exclude_captures, mark_capture};
use crate::raw::switch::Switch;
use crate::raw::{GeneratorHandle, observe};
use graphs::CudaGraphs;

/// Before the arena grows by this much, the allocator gives back its cache if that is as large.
const WORTH_FREEING: usize = 32 << 20;
/// A cache of this size is freed before a step plans its memory.
const LARGE_CACHE: usize = 1 << 30;
/// Room for cuBLAS's workspaces on three streams, and for the allocator's smallest segments.
const RESERVE: usize = 128 << 20;
/// This share of a GPU is left to the driver, for graphs and kernels, and to the user's other tensors.
const HEADROOM_SHARE: usize = 64;
const TIMED_ROUNDS: usize = 3;
const TIMED_REPLAYS: usize = 4;

pub(in crate::compile) struct GpuMachine {
    gpu: Gpu,
    properties: cuda::DeviceProperties,
    sandbox: &'static Sandbox,
    arena: RefCell<AddressRange>,
    /// By the memory plan's stream numbers. Graphs hold the addresses of these streams' cuBLAS workspaces, so no other
    /// code may use the streams.
    streams: RefCell<BTreeMap<usize, CudaStream>>,
    /// Those streams and the user's on which cuBLAS has been set up.
    with_cublas: RefCell<Vec<StreamId>>,
    /// The stream that the last run was called on.
    latest: Cell<StreamId>,
}

/// What differs between a direct launch and a capture.
enum Way<'a> {
    Direct { marks: &'a [&'a EventHandle], hooks: BeforeCollective<'a> },
    Captured,
}

impl GpuMachine {
    pub fn new(device: Device, site: Site) -> Result<Self> {
        let gpu = Gpu::new(device, site)?;
        // Otherwise each cuBLAS workspace might be cut from a large cached segment, and keep all of it from being
        // freed.
        free_cache(gpu, LARGE_CACHE, site)?;
        Ok(Self {
            gpu,
            properties: cuda::properties(device)?,
            sandbox: Sandbox::of(gpu, site)?,
            arena: RefCell::new(AddressRange::new(gpu, gpu.memory(site)?.total, site)?),
            streams: RefCell::default(),
            with_cublas: RefCell::default(),
            latest: Cell::new(StreamId::current(gpu, site)?),
        })
    }

    /// The streams of a job's plan, ready for its calls.
    fn streams_for(
        &self,
        code: &Code,
        way: &Way<'_>,
        site: Site,
    ) -> Result<BTreeMap<usize, StreamId>> {
        let may_multiply = |call: &Call| matches!(call.kind(), Kind::Product(_) | Kind::Other);
        let mut needs = BTreeMap::from([(MAIN, false)]);
        for (node, step) in code.program.nodes.iter().zip(&code.plan.steps) {
            let multiplies = needs.entry(way.stream_of(step)).or_default();
            *multiplies = *multiplies || node.as_call().is_some_and(may_multiply);
        }
        let each = needs.into_iter().map(|(number, multiplies)| {
            // Once kernels have been launched on two streams, each node of any graph takes 0.3 µs longer.
            let stream = match (way, self.streams.borrow_mut().entry(number)) {
                (Way::Direct { .. }, _) if number == MAIN => StreamId::current(self.gpu, site)?,
                (_, Entry::Occupied(known)) => known.get().id,
                (_, Entry::Vacant(place)) => place.insert(CudaStream::new(self.device())?).id,
            };
            if multiplies && !self.with_cublas.borrow().contains(&stream) {
                set_up_cublas(stream, site)?;
                self.with_cublas.borrow_mut().push(stream);
            }
            Ok((number, stream))
        });
        each.collect()
    }

    /// Forks `streams` from the current one, queues these nodes, and joins them again.
    fn queue(
        &self,
        run: &mut Run<'_>,
        range: Range<usize>,
        streams: &BTreeMap<usize, StreamId>,
        mut way: Way<'_>,
        site: Site,
    ) -> Result<()> {
        let job = run.job;
        let (code, origin) = (&job.executable.code, StreamId::current(self.gpu, site)?);
        streams.values().try_for_each(|stream| stream.wait_stream(origin, site))?;
        let (mut signals, mut collectives) = (HashMap::new(), 0);
        let mut marks: usize = code.plan.steps[..range.start].iter().map(|step| step.marks).sum();
        let mut nodes =
            range.clone().map(|at| (at, (&code.program.nodes[at], &code.plan.steps[at])));
        let queued = hook::unhooked(|| {
            nodes.try_for_each(|(at, (node, step))| {
                let (stream, site) = (streams[&way.stream_of(step)], node.site);
                (marks..marks + step.marks)
                    .try_for_each(|mark| way.mark(mark, streams[&MAIN], site))?;
                marks += step.marks;
                let mut waits =
                    step.waits.iter().filter(|own| streams.len() > 1 && range.contains(own));
                waits.try_for_each(|earlier| stream.wait_event(&signals[earlier], site))?;
                match (node.as_call().map(Call::kind), &mut way) {
                    (Some(Kind::EventRecord { event, .. }), way) => {
                        job.events[event]
                            .upgrade()
                            .map_or(Ok(()), |event| way.record(&event, stream, site))?;
                    }
                    (Some(Kind::Collective), Way::Direct { hooks, .. }) => {
                        hooks(collectives)?;
                        collectives += 1;
                        stream.scope(site, || run.queue(at))??;
                    }
                    _ if stream == origin => run.queue(at)?,
                    _ => stream.scope(site, || run.queue(at))??,
                }
                if step.signals && streams.len() > 1 {
                    signals.insert(at, stream.new_event(site)?);
                }
                Ok::<_, crate::Error>(())
            })
        });
        let joined = streams.values().try_for_each(|&stream| origin.wait_stream(stream, site));
        queued.and(joined)?;
        let is_last = range.end == code.program.nodes.len();
        (marks..code.program.marks.len())
            .filter(|_| is_last)
            .try_for_each(|mark| way.mark(mark, origin, site))
    }
}

/// Has libtorch's allocator give back its cache if that has at least `bytes`, and says how things then stand.
fn free_cache(gpu: Gpu, bytes: usize, site: Site) -> Result<flodl_memory> {
    let memory = gpu.memory(site)?;
    if memory.reserved.saturating_sub(memory.allocated) < bytes {
        return Ok(memory);
    }
    cuda::empty_cache().and_then(|()| gpu.memory(site))
}

impl Way<'_> {
    /// A direct launch is limited by the host, which side streams would only burden with events.
    fn stream_of(&self, step: &Step) -> usize {
        if let Self::Direct { .. } = self { step.essential_stream() } else { step.stream }
    }

    fn mark(&self, mark: usize, stream: StreamId, site: Site) -> Result<()> {
        match self {
            Self::Direct { marks, .. } => {
                marks.get(mark).map_or(Ok(()), |event| event.stamp(stream, site))
            }
            Self::Captured => stream.scope(site, || mark_capture(site))?,
        }
    }

    fn record(&self, event: &EventHandle, stream: StreamId, site: Site) -> Result<()> {
        match self {
            Self::Direct { .. } => event.stamp(stream, site),
            Self::Captured => event.record_in_graph(stream, site),
        }
    }
}

impl Machine for GpuMachine {
    fn device(&self) -> Device {
        self.gpu.device()
    }

    fn target(&self) -> Target {
        let has_tf32 = Switch::CudnnTf32.is_on() && self.properties.compute_capability >= (8, 0);
        Target {
            multiprocessors: self.properties.multiprocessors,
            launch_bytes: Target::LAUNCH_BYTES,
            tf32_channels: if has_tf32 { 64 } else { usize::MAX },
            has_wgmma: self.properties.compute_capability == (9, 0),
            is_exact: Switch::Deterministic.is_on(),
        }
    }

    fn loader(&self) -> Loader {
        |code, site| {
            let launches = code.kernels();
            let builders: Vec<_> = launches.iter().map(|launch| launch.builder()).collect();
            let kernels = KernelBuilder::build_all(&builders, code.program.device, site)?;
            let by_source: HashMap<_, _> =
                launches.iter().map(|launch| &launch.source).zip(kernels).collect();
            let each = code
                .launches
                .iter()
                .map(|(&node, launch)| (node, by_source[&launch.source].clone()));
            Ok(Box::new(Loaded(each.collect())))
        }
    }

    fn nowhere(&self) -> usize {
        self.sandbox.start
    }

    fn probe(&self, call: &Call, generators: &[GeneratorHandle], site: Site) -> Result<Probe> {
        self.sandbox.probe(call, generators, site)
    }

    fn arena(&self) -> Range<usize> {
        let arena = self.arena.borrow();
        arena.start()..arena.start() + arena.len()
    }

    fn resize_arena(&self, bytes: usize, site: Site) -> Result<()> {
        let mut arena = self.arena.borrow_mut();
        if arena.can_shrink(bytes) {
            self.latest.get().synchronize(site)?;
            let _no_capture = exclude_captures();
            return arena.shrink(bytes, site);
        }
        if bytes >= arena.len() + WORTH_FREEING {
            free_cache(self.gpu, WORTH_FREEING, site)?;
        }
        arena
            .grow(bytes, site)
            .or_else(|_| cuda::empty_cache().and_then(|()| arena.grow(bytes, site)))
    }

    fn room(&self, others: usize, budget: Option<usize>, site: Site) -> Result<Room> {
        // A segment that one small tensor holds is of no use to the arena, so what is reserved is what counts.
        let memory = free_cache(self.gpu, if budget.is_some() { 1 } else { LARGE_CACHE }, site)?;
        let of_device =
            (memory.free + memory.reserved).saturating_sub(memory.total / HEADROOM_SHARE);
        // The allocator rounds tensors up.
        let taken = memory.reserved - self.arena().len() + others + others / 8 + RESERVE;
        let budget = budget.filter(|&budget| budget < of_device);
        Ok(Room { total: budget.unwrap_or(of_device), taken, is_budget: budget.is_some() })
    }

    fn take_turn(&self, site: Site) -> Result<Option<StreamId>> {
        let current = StreamId::current(self.gpu, site)?;
        current.wait_stream(self.latest.replace(current), site)?;
        Ok(Some(current))
    }

    fn launch(
        &self,
        job: &Job,
        marks: &[&EventHandle],
        hooks: BeforeCollective<'_>,
        site: Site,
    ) -> Result<()> {
        let (code, way) = (&job.executable.code, Way::Direct { marks, hooks });
        let streams = self.streams_for(code, &way, site)?;
        self.queue(&mut Run::new(job), 0..code.program.nodes.len(), &streams, way, site)
    }

    fn capture(&self, job: &Job, site: Site) -> Result<Box<dyn Graph>> {
        Ok(Box::new(CudaGraphs::capture(self, job, site)?))
    }

    fn name(&self) -> Option<&str> {
        Some(&self.properties.name)
    }

    /// Times the graphs in turn for a few rounds and keeps each graph's minimum, so that other work and changes in
    /// clock speed favour none of them.
    fn time(&self, graphs: &[Box<dyn Graph>], site: Site) -> Result<Vec<f32>> {
        let (stream, mut least) =
            (StreamId::current(self.gpu, site)?, vec![f32::MAX; graphs.len()]);
        let [start, end] = [(); 2].map(|()| EventHandle::new(self.gpu, true, false, site));
        let (start, end) = (start?, end?);
        for at in (0..TIMED_ROUNDS).flat_map(|_| 0..graphs.len()) {
            // An untimed replay lets the host queue the timed ones ahead of the GPU.
            graphs[at].replay(&[], site)?;
            start.record(stream, site)?;
            (0..TIMED_REPLAYS).try_for_each(|_| graphs[at].replay(&[], site))?;
            end.record(stream, site)?;
            end.synchronize(site)?;
            least[at] = least[at].min(start.milliseconds_until(&end, site)?);
        }
        Ok(least)
    }
}

impl Drop for GpuMachine {
    /// Waits for the last run, because dropping the arena unmaps it even if kernels are still queued.
    fn drop(&mut self) {
        let _ = observe::unseen(|| self.latest.get().synchronize(Site::here("CompiledStep::drop")));
    }
}

/// The loaded kernels, by node index.
struct Loaded(HashMap<usize, Kernel>);

impl Kernels for Loaded {
    fn launch(&self, node: usize, job: &Job, site: Site) -> Result<()> {
        let Launch { pointers, sizes, maps, blocks, threads, shared_bytes, starts_early, .. } =
            &job.executable.code.launches[&node];
        let address = |pointer: &Pointer| job.addresses[pointer.buffer] + pointer.byte_offset();
        let gpu = Gpu::new(job.executable.code.program.device, site)?;
        let maps = maps.iter().map(|Boxes { start, layout, rows }| {
            gpu.tensor_map(address(start), layout, [*rows, BOX], site)
        });
        let maps = maps.collect::<Result<Vec<_>>>()?;
        let words =
            pointers.iter().map(|pointer| address(pointer) as u64).chain(sizes.iter().copied());
        let bindings = Vec::from_iter(
            words
                .map(Binding::Bits)
                .chain(maps.iter().map(|map| Binding::Struct(map.map(Binding::Bits).into()))),
        );
        // A trace of a model times each kernel alone.
        let is_early = usize::from(*starts_early && job.first_label.is_none());
        let shape = [*blocks, 1, 1, *threads, 1, 1, *shared_bytes, 1, 1, 1, 0, is_early];
        // SAFETY: from these pointers, the kernel reaches only elements of the operands that were recorded,
        // and each buffer has its size at its address.
        unsafe { self.0[&node].launch_bound(&shape, &bindings, site) }
    }
}
