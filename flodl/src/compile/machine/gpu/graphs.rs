//! A job as CUDA graphs: one, or several with its collectives between them.
//!
//! NCCL needs a collective to be captured on all ranks or on none, and each rank captures when its own shapes and its
//! memory say so. So none is ever captured, and the ranks have nothing to agree on. NCCL's watchdog also sees them all.

use crate::raw::hook;
use std::collections::HashMap;
use std::ops::Range;

use super::{GpuMachine, Way};
use crate::compile::executable::{Job, Run};
use crate::compile::machine::{Graph, Machine};
use crate::compile::probe::canonical_call;
use crate::cuda::PlanHold;
use crate::error::{Result, Site};
use crate::fusion::program::{Call, Node};
use crate::fusion::{COLLECTIVES, Step, segments};
use crate::raw::cuda::{EventHandle, GraphHandle, StreamId};

pub(super) struct CudaGraphs {
    segments: Vec<Segment>,
    /// What launches the collectives, and their stream, if there are any.
    collectives: Option<(Job, StreamId)>,
    _plans: Option<PlanHold>,
}

struct Segment {
    first_node: usize,
    marks: Range<usize>,
    /// `None` if the segment is a collective.
    graph: Option<GraphHandle>,
    is_random: bool,
}

impl CudaGraphs {
    pub fn capture(machine: &GpuMachine, job: &Job, site: Site) -> Result<Self> {
        let code = &job.executable.code;
        let (nodes, steps) = (&code.program.nodes, &code.plan.steps);
        let mut transforms =
            code.program.calls().filter(|call| call.stem().starts_with("_fft_")).peekable();
        let plans = transforms.peek().map(|_| PlanHold::new(machine.device(), site)).transpose()?;
        // cuFFT cannot plan during a capture, and its plans may have been dropped since the probes.
        transforms
            .try_for_each(|call| machine.probe(&canonical_call(call), &[], site).map(drop))?;

        let mut streams = machine.streams_for(code, &Way::Captured, site)?;
        let collectives = streams.remove(&COLLECTIVES).map(|stream| (job.clone(), stream));
        let (mut run, mut marks) = (Run::new(job), 0..0);
        let each = segments(steps).into_iter().map(|own| {
            let is_graph = !steps[own.clone()].iter().any(Step::is_collective);
            let end = match is_graph && own.end == nodes.len() {
                true => code.program.marks.len(),
                false => {
                    marks.end + steps[own.clone()].iter().map(|step| step.marks).sum::<usize>()
                }
            };
            marks = marks.end..end;
            let queue = || machine.queue(&mut run, own.clone(), &streams, Way::Captured, site);
            let capture =
                || GraphHandle::capture(machine.sandbox.stream, &job.generators, site, queue);
            Ok(Segment {
                first_node: own.start,
                marks: marks.clone(),
                graph: is_graph.then(capture).transpose()?,
                is_random: nodes[own].iter().filter_map(Node::as_call).any(Call::draws),
            })
        });
        Ok(Self { segments: each.collect::<Result<_>>()?, collectives, _plans: plans })
    }

    fn replay_with_collectives(
        &self,
        (job, side): &(Job, StreamId),
        marks: &[&EventHandle],
        site: Site,
    ) -> Result<()> {
        let (origin, steps) =
            (StreamId::current(side.gpu(), site)?, &job.executable.code.plan.steps);
        let stamp =
            |marks: &[&EventHandle]| marks.iter().try_for_each(|own| own.stamp(origin, site));
        let (mut run, mut ends) = (Run::new(job), HashMap::new());
        let queued = self.segments.iter().try_for_each(|segment| {
            let (at, marks) = (segment.first_node, segment.own(marks));
            if let Some(graph) = &segment.graph {
                let mut awaited = steps[at].waits.iter().filter_map(|earlier| ends.get(earlier));
                awaited.try_for_each(|end| origin.wait_event(end, site))?;
                return graph.replay(segment.is_random, marks, site);
            }
            stamp(marks)?;
            side.wait_stream(origin, site)?;
            hook::unhooked(|| side.scope(site, || run.queue(at)))??;
            ends.insert(at, side.new_event(site)?);
            Ok(())
        });
        queued.and(origin.wait_stream(*side, site))?;
        stamp(self.segments.last().and_then(|last| marks.get(last.marks.end..)).unwrap_or_default())
    }
}

impl Segment {
    /// This segment's slice of the program's timing events. Empty if spans are not being timed.
    fn own<'a>(&self, marks: &'a [&'a EventHandle]) -> &'a [&'a EventHandle] {
        marks.get(self.marks.clone()).unwrap_or_default()
    }
}

impl Graph for CudaGraphs {
    fn replay(&self, marks: &[&EventHandle], site: Site) -> Result<()> {
        match (&self.collectives, &self.segments[..]) {
            (Some(collectives), _) => self.replay_with_collectives(collectives, marks, site),
            (None, [Segment { graph: Some(graph), is_random, .. }]) => {
                graph.replay(*is_random, marks, site)
            }
            _ => unreachable!("only collectives divide a program"),
        }
    }
}
