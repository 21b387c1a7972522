//! A tensor's elements on their way to the host.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::Completion;
use super::block_on::block_on;
use crate::dtype::Element;
use crate::error::{ErrorKind, Result, Site};
use crate::raw::cuda::Pinned;
use crate::raw::observe::{self, Event};
use crate::raw::profiler;
use crate::tensor::{Tensor, reserve};

/// # Downloading
impl Tensor {
    /// Starts to copy the elements to the host, on the current stream, and returns at once.
    ///
    /// It is [`to_vec`](Self::to_vec) without the wait. On the CPU the result is ready already.
    ///
    /// ```
    /// # use flodl::{Device, Tensor};
    /// let download = Tensor::ones(&[3], Device::best().into())?.download::<f32>()?;
    /// let values = std::thread::spawn(|| download.wait()).join().unwrap()?;
    /// assert_eq!(values, [1.0; 3]);
    /// # Ok::<(), flodl::Error>(())
    /// ```
    #[track_caller]
    pub fn download<T: Element>(&self) -> Result<Download<T>> {
        let site = Site::here("download");
        observe::report(site, Event::HostWork("reads a value on the host"))?;
        self.0.check_slice::<T>(self.numel(), site)?;
        let (data, fence) = if self.device().is_cuda() {
            let pinned = Pinned::downloading(&self.0, site)?;
            let fence = pinned.fence().cloned();
            (Data::Pinned(pinned), fence)
        } else {
            (Data::Host(self.to_vec()?), None)
        };
        Ok(Download { data: Some(Box::new(data)), arrival: Completion::new(Ok(fence), site), site })
    }
}

/// A copy from a tensor to the host that may still be in flight. Poll, wait or await to get the elements.
///
/// It is `Send`. Dropping it early is safe, and does not wait.
#[must_use = "the elements are lost unless they are waited for"]
pub struct Download<T> {
    data: Option<Box<Data<T>>>,
    arrival: Completion,
    site: Site,
}

enum Data<T> {
    Pinned(Pinned<T>),
    Host(Vec<T>),
}

impl<T: Element> Download<T> {
    /// Whether the elements have arrived. A device fault is an error.
    pub fn query(&self) -> Result<bool> {
        self.arrival.query()
    }

    /// Whether a wait would return at once, with the elements or with an error.
    pub fn is_complete(&self) -> bool {
        self.query().unwrap_or(true)
    }

    /// Sleeps until the elements have arrived.
    #[track_caller]
    pub fn wait(mut self) -> Result<Vec<T>> {
        self.site = Site::here("Download::wait");
        self.take()
    }

    /// Like [`wait`](Self::wait), but gives [`NotReady`](ErrorKind::NotReady) after `timeout`, and
    /// can then be tried again.
    #[track_caller]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Vec<T>> {
        let site = Site::here("Download::wait_timeout");
        profiler::waiting(site, || block_on(self, timeout, site))
    }

    fn take(&mut self) -> Result<Vec<T>> {
        observe::report(self.site, Event::HostWork("waits for a download"))?;
        match self.data.take().map(|data| *data) {
            Some(Data::Host(values)) => Ok(values),
            Some(Data::Pinned(pinned)) => {
                let mut values = reserve(pinned.len(), self.site)?;
                values.extend_from_slice(pinned.read(self.site)?);
                Ok(values)
            }
            None => {
                Err(self.site.error(ErrorKind::InvalidArgument, "the elements were already taken"))
            }
        }
    }
}

impl<T: Element> Future for Download<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.arrival).poll(context))?;
        Poll::Ready(self.take())
    }
}

impl<T: Element> fmt::Debug for Download<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Download").field("dtype", &T::DTYPE).finish_non_exhaustive()
    }
}
