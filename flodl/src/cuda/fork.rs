//! Running work on another stream, with a result that is only available by joining that stream.

use std::fmt;
use std::sync::Arc;

use super::CudaStream;
use super::order::{record, wait_for_event, wait_for_stream};
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;
use crate::raw::cuda::{EventHandle, StreamId};

impl CudaStream {
    /// Queues `work` on this stream, after all that the current stream has been given so far.
    ///
    /// The closure runs at once, on this thread. Its kernels overlap with whatever the current
    /// stream is given until the join. If it fails or panics, what it had queued is joined at once.
    ///
    /// ```no_run
    /// # use flodl::{CudaStream, Device, Tensor};
    /// let x = Tensor::randn(&[1024, 1024], Device::Cuda(0).into())?;
    /// let side = CudaStream::new(x.device())?;
    /// let product = side.fork(|| x.matmul(&x))?;
    /// let smooth = x.tanh()?;
    /// let sum = (product.join()? + smooth)?;
    /// # Ok::<(), flodl::Error>(())
    /// ```
    #[track_caller]
    pub fn fork<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Forked<T>> {
        let site = Site::here("CudaStream::fork");
        let parent = StreamId::current(self.id.gpu(), site)?;
        wait_for_stream(self.id, parent, site)?;
        let join_now = OnDrop(|| drop(wait_for_stream(parent, self.id, site)));
        let value = self.enter(site, work)??;
        let event = Arc::new(EventHandle::new(self.id.gpu(), false, false, site)?);
        record(self.id, &event, site)?;
        let end = End { event, joined: false };
        join_now.cancel();
        Ok(Forked { end, value })
    }
}

/// The result of [`CudaStream::fork`]. Dropping it joins too.
#[must_use = "dropping it joins at once, so nothing overlaps"]
pub struct Forked<T> {
    end: End,
    value: T,
}

impl<T> Forked<T> {
    /// Orders the current stream after the forked work, and gives its result. The host does not
    /// wait.
    #[track_caller]
    pub fn join(mut self) -> Result<T> {
        self.end.join(Site::here("Forked::join"))?;
        Ok(self.value)
    }

    /// Whether the forked work has finished, or the device has faulted.
    #[track_caller]
    pub fn is_complete(&self) -> bool {
        self.end.event.query(Site::here("Forked::is_complete")).unwrap_or(true)
    }
}

impl<T> fmt::Debug for Forked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forked").finish_non_exhaustive()
    }
}

struct End {
    event: Arc<EventHandle>,
    joined: bool,
}

impl End {
    fn join(&mut self, site: Site) -> Result<()> {
        self.joined = true;
        wait_for_event(StreamId::current(self.event.gpu(), site)?, &self.event, site)
    }
}

impl Drop for End {
    /// The work may read or write tensors that its result does not include.
    fn drop(&mut self) {
        if !self.joined {
            let _ = self.join(Site::here("Forked::drop"));
        }
    }
}
