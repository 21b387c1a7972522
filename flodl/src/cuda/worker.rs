//! A thread that owns a model, for any thread or task to use.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use async_channel::Sender;

use super::reply::{Reply, reply};
use super::worker_thread::{Job, WorkerThread};
use super::{CudaStream, StreamPriority};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, Site, ensure};
use crate::raw::observe::{self, Event};
use crate::setters::setters;

const LARGEST_QUEUE: usize = 1 << 20;

/// A handle to a thread that builds some state, such as a model, and runs jobs on it in order.
///
/// The handle is `Send + Sync + Clone` although the state need not be. On a GPU the thread has a
/// stream of its own, and starts the next job while the GPU is still at work on the last.
///
/// ```
/// # use flodl::{Device, Module, Tensor, Worker, nn::Linear, no_grad};
/// let device = Device::best();
/// let worker = Worker::new(device, move || {
///     let model = Linear::new(4, 2)?;
///     model.move_to(device)?;
///     Ok(model)
/// })?;
/// let request = vec![0.5_f32; 4];
/// let reply = worker.submit(move |model| {
///     let input = Tensor::from_slice(&request, &[1, 4])?.to(device)?;
///     no_grad(|| model.forward(&input))?.download::<f32>()
/// })?;
/// assert_eq!(reply.wait()?.wait()?.len(), 2);
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// A job's error or panic goes to its caller alone, and the worker carries on with the state as the
/// job left it. After a device fault, every job gets that error without running.
///
/// Dropping the last handle waits for the queued jobs, and then drops the state on its thread.
///
/// Tensors go in and out as [`SharedTensor`](super::SharedTensor)s. Plain ones do not compile:
///
/// ```compile_fail,E0277
/// # use flodl::{Device, Tensor, Worker};
/// let worker = Worker::new(Device::Cpu, || Tensor::zeros(&[1], Default::default())).unwrap();
/// worker.call(|state| Ok(state.clone()));
/// ```
///
/// ```compile_fail,E0277
/// # use flodl::{Device, Tensor, Worker};
/// let x = Tensor::zeros(&[1], Default::default()).unwrap();
/// Worker::new(Device::Cpu, || Ok(())).unwrap().call(move |()| x.fill_(1));
/// ```
pub struct Worker<S>(Arc<Thread<S>>);

struct Thread<S> {
    jobs: Sender<Job<S>>,
    handle: Option<JoinHandle<()>>,
    device: Device,
}

impl Worker<()> {
    /// A builder with the same defaults as [`new`](Self::new).
    pub fn builder(device: Device) -> WorkerBuilder {
        WorkerBuilder { device, queue: 64, priority: StreamPriority::Normal, cancel_on_drop: false }
    }
}

impl<S: 'static> Worker<S> {
    /// Starts the thread, and waits for it to build its state. `device` is where its stream is.
    #[track_caller]
    pub fn new(device: Device, build: impl FnOnce() -> Result<S> + Send + 'static) -> Result<Self> {
        Worker::builder(device).build(build)
    }

    /// The device that it was made for.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Queues a job, first sleeping while the queue is full. An async task should use
    /// [`call_async`](Self::call_async).
    #[track_caller]
    pub fn submit<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> Result<R> + Send + 'static,
    ) -> Result<Reply<R>> {
        let site = Site::here("Worker::submit");
        let (job, reply) = self.prepare(job, site)?;
        self.0.jobs.send_blocking(job).map_err(|_| stopped(site))?;
        Ok(reply)
    }

    /// Runs a job, and sleeps until its GPU work is complete.
    #[track_caller]
    pub fn call<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        self.submit(job)?.wait()
    }

    /// Like [`call`](Self::call), but neither a full queue nor the job blocks the executor.
    ///
    /// If the future is dropped, a job that was already queued still runs, unless the worker
    /// [cancels](WorkerBuilder::cancel_on_drop) such jobs.
    #[track_caller]
    pub fn call_async<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> Result<R> + Send + 'static,
    ) -> impl Future<Output = Result<R>> + Send {
        let site = Site::here("Worker::call_async");
        async move {
            let (job, reply) = self.prepare(job, site)?;
            self.0.jobs.send(job).await.map_err(|_| stopped(site))?;
            reply.await
        }
    }

    fn prepare<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> Result<R> + Send + 'static,
        site: Site,
    ) -> Result<(Job<S>, Reply<R>)> {
        observe::report(site, Event::HostWork("gives a job to a worker"))?;
        ensure!(
            !self.0.is_current(),
            site,
            InvalidArgument,
            "a job would wait for its own worker for ever"
        );
        let (responder, reply) = reply(site);
        Ok((Box::new(move |state, worker| worker.answer(responder, site, || job(state))), reply))
    }
}

fn stopped(site: Site) -> Error {
    site.error(ErrorKind::Other, "the worker has stopped")
}

impl<S> Thread<S> {
    fn is_current(&self) -> bool {
        self.handle.as_ref().is_some_and(|handle| handle.thread().id() == thread::current().id())
    }
}

impl<S> Drop for Thread<S> {
    fn drop(&mut self) {
        self.jobs.close();
        // A job may have held the last handle.
        if !self.is_current() {
            let _ = self.handle.take().map(JoinHandle::join);
        }
    }
}

impl<S> Clone for Worker<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Worker<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Thread { device, jobs, .. } = &*self.0;
        f.debug_struct("Worker").field("device", device).field("queued", &jobs.len()).finish()
    }
}

/// The settings of a new [`Worker`].
#[derive(Clone, Copy, Debug)]
pub struct WorkerBuilder {
    device: Device,
    queue: usize,
    priority: StreamPriority,
    cancel_on_drop: bool,
}

impl WorkerBuilder {
    setters! {
        /// How many jobs may wait to start before senders have to; 64 unless set.
        queue: usize;
        /// The priority of the worker's stream, on a GPU; normal unless set.
        priority: StreamPriority;
        /// Whether a job is left out if its [`Reply`] or its future is dropped before it starts, as when a request
        /// has timed out; false unless set. A job that has started always runs to its end.
        cancel_on_drop: bool;
    }

    /// Starts the thread, and waits for it to build its state.
    #[track_caller]
    pub fn build<S: 'static>(
        self,
        build: impl FnOnce() -> Result<S> + Send + 'static,
    ) -> Result<Worker<S>> {
        let (site, Self { device, queue, priority, cancel_on_drop }) =
            (Site::here("Worker::new"), self);
        observe::report(site, Event::HostWork("starts a worker"))?;
        ensure!(
            (1..=LARGEST_QUEUE).contains(&queue),
            site,
            InvalidArgument,
            "the queue is {queue}, not 1 to {LARGEST_QUEUE}"
        );
        let stream = if device.is_cuda() {
            Some(CudaStream::with_priority(device, priority)?)
        } else {
            None
        };
        let (jobs, inbox) = async_channel::bounded(queue);
        let (responder, started) = reply(site);
        let worker = WorkerThread::new(stream, cancel_on_drop);
        let handle = thread::Builder::new()
            .name("flodl-worker".to_owned())
            .stack_size(8 << 20)
            .spawn(move || worker.serve(build, responder, &inbox, site))
            .map_err(|error| {
                site.error(ErrorKind::Other, format!("cannot start a thread: {error}"))
            })?;
        let worker = Worker(Arc::new(Thread { jobs, handle: Some(handle), device }));
        started.wait().map(|()| worker)
    }
}
