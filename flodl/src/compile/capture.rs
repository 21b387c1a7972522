//! The kernels of a step in a CUDA graph: those that its closure ran, or fused ones in their place.

use crate::cuda::{self, CudaStream};
use crate::error::{Error, Result, Site};
use crate::fusion::{Fused, Loaded, Target, Traced};
use crate::profile::CapturedSpans;
use crate::raw::GeneratorHandle;
use crate::raw::cuda::GraphHandle;

pub(super) struct Capture {
    pub handle: GraphHandle,
    pub spans: CapturedSpans,
    /// The graph has the addresses of these streams' cuBLAS workspaces, so nobody else may use them. The
    /// first is the one that it was captured on.
    pub streams: Vec<CudaStream>,
    /// What was fused, or why nothing was.
    pub explanation: String,
}

/// Why there is no graph.
pub(super) enum Failure {
    Step(Error),
    /// One with the closure's own kernels can still be had.
    Fusion(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Step(error)
    }
}

impl Capture {
    /// Captures the work that `queue` queues on `stream`.
    pub fn graph_of<R>(
        stream: &CudaStream,
        generators: &[GeneratorHandle],
        site: Site,
        queue: impl FnOnce() -> Result<R>,
    ) -> Result<(GraphHandle, R)> {
        let current = CudaStream::current(stream.device())?;
        // The race check takes the captured operators to run, and must find them in order.
        stream.id.wait_stream(current.id, site)?;
        let captured = GraphHandle::capture(stream.id, generators, site, queue);
        // The stream may have earlier work, which used the workspace that replays will.
        current.id.wait_stream(stream.id, site)?;
        captured
    }

    /// A graph of the fused step in place of this one, if the step can be fused. The results and the
    /// gradients that this capture left are then those of the new graph.
    pub fn fused(self, traced: Traced, generators: &[GeneratorHandle], site: Site) -> Result<Self> {
        let main = self.streams[0].clone();
        let fused = match Fused::new(traced, &Target::of(main.device())?) {
            Ok(fused) => fused,
            Err(reason) => {
                let explanation = format!("nothing is fused, because {reason}\n");
                return Ok(Self { explanation, ..self });
            }
        };
        let loaded = Loaded::new(&fused, &main, site)?;
        let Self { handle, mut spans, .. } = self;
        drop(handle);
        cuda::empty_cache()?;
        let handle = Self::graph_of(&main, generators, site, || loaded.queue(site))
            .and_then(|(handle, hand_over)| hand_over().map(|()| handle))
            .inspect_err(|_| loaded.abandon(site))?;
        cuda::empty_cache()?;
        let (streams, marks) = loaded.finish();
        spans.renumber(&marks);
        // Their earlier work too may have used their workspaces.
        let current = CudaStream::current(main.device())?;
        streams.iter().try_for_each(|stream| current.id.wait_stream(stream.id, site))?;
        Ok(Self { handle, spans, streams, explanation: fused.to_string() })
    }
}
