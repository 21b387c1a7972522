//! What a step tells the profiler while a model is being traced.

use foldhash::HashMap;

use super::recording::Recording;
use crate::fusion::program::BufferId;
use crate::fusion::{Code, blocks};
use crate::profile::attribution::{self, Bound, Node};
use crate::raw::Handle;

impl Recording {
    /// Whether the closure must be recorded again, for this trace to learn which modules its calls come from.
    pub(super) fn needs_sources(&self) -> bool {
        attribution::with(|attributor| attributor.id)
            .is_some_and(|trace| self.sources.as_ref().is_none_or(|(own, _)| *own != trace))
    }

    /// Describes a run that is about to begin, with `bound` tensors and an arena of this size. If a model is being traced,
    /// it gives the number of the first node's label.
    pub(super) fn describe_run<'a>(
        &self,
        code: &Code,
        bound: impl Iterator<Item = (BufferId, &'a Handle)>,
        arena: usize,
    ) -> Option<usize> {
        attribution::with(|attributor| {
            let (program, users) = (&code.program, code.program.users());
            let sources = self
                .sources
                .as_ref()
                .filter(|(trace, _)| *trace == attributor.id)
                .map_or(&[][..], |(_, sources)| sources);
            let storages: HashMap<_, _> = self
                .interface
                .outside
                .iter()
                .map(|(&storage, own)| (own.buffer, storage))
                .collect();
            let nodes = program.nodes.iter().map(|node| Node {
                source: sources.get(node.origin).copied().flatten(),
                is_recomputed: node.is_replica,
                operators: node.operators.join(", "),
                cost: node.cost(program),
                written: node
                    .uses()
                    .into_iter()
                    .filter_map(|(buffer, writes)| {
                        storages.get(&buffer).filter(|_| writes).copied()
                    })
                    .collect(),
            });
            let bound = Vec::from_iter(bound.filter_map(|(buffer, tensor)| {
                Some(Bound {
                    tensor,
                    first_node: *users[buffer].first()?,
                    is_given: program.buffers[buffer].is_given(),
                })
            }));
            attributor.replay(nodes.collect(), (arena, &blocks(program)), &bound)
        })
    }
}
