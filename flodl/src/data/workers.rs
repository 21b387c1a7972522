//! The threads that make one epoch's batches.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use async_channel::{Receiver, Sender};

use super::{Batch, Packer};
use crate::error::{ErrorKind, Site};
use crate::raw::cuda::{EventHandle, StreamId};
use crate::raw::{exit, threads};
use crate::{CudaStream, Device, Generator, Result};

const MOST_WORKERS_BY_DEFAULT: usize = 8;

pub(super) type Collator<S, B> = Arc<dyn Fn(Vec<S>) -> Result<B> + Send + Sync>;

/// Where a batch will arrive.
pub(super) type Pending<B> = Receiver<Result<<B as Batch>::Packed>>;
type Outlet<B> = Sender<Result<<B as Batch>::Packed>>;

/// What a threaded loader keeps for its workers between epochs.
#[derive(Debug)]
pub(super) struct Settings {
    pub workers: usize,
    pub prefetch: usize,
    pub device: Option<Device>,
    /// Kept between epochs, since the allocator keeps its free blocks by stream.
    stream: Option<CudaStream>,
}

impl Settings {
    pub fn new() -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers = (cores / 2).clamp(1, MOST_WORKERS_BY_DEFAULT);
        Self { workers, prefetch: 2, device: None, stream: None }
    }

    /// How many batches may be requested from the workers and not yet delivered.
    pub fn ahead(&self) -> usize {
        self.workers.saturating_add(self.prefetch)
    }

    #[track_caller]
    pub fn packer(&mut self, site: Site) -> Result<Packer> {
        let gpu = self.device.filter(|device| device.is_cuda());
        if gpu != self.stream.as_ref().map(CudaStream::device) {
            self.stream = gpu.map(CudaStream::new).transpose()?;
        }
        Ok(Packer { device: self.device, stream: self.stream.clone(), site })
    }
}

/// The methods that every threaded loader has for its field `settings`.
macro_rules! worker_setters {
    () => {
        $crate::setters::setters! {
            /// The number of threads; half the cores, up to 8, unless set. Zero is taken as one.
            workers: usize => settings.workers = workers.max(1);
            /// How many batches may wait, ready, besides one for each worker; 2 unless set.
            prefetch: usize => settings.prefetch = prefetch;
            /// Where the batches' tensors are delivered; where they were made unless set.
            device: $crate::Device => settings.device = Some(device);
        }
    };
}
pub(super) use worker_setters;

/// One sample to make.
pub(super) struct Request<I> {
    /// The sample's index, for error messages.
    pub index: usize,
    pub seed: u64,
    /// What it is made from.
    pub input: I,
}

/// One batch to make.
pub(super) struct Job<I> {
    pub requests: Vec<Request<I>>,
    /// The random seed for collating the batch.
    pub seed: u64,
}

/// How inputs become a batch.
pub(super) struct Recipe<F, S, B> {
    pub make_sample: F,
    pub collate: Collator<S, B>,
    pub packer: Packer,
}

impl<F, S, B: Batch> Recipe<F, S, B> {
    fn make<I>(&self, job: Job<I>, abandoned: &AtomicBool) -> Result<B::Packed>
    where
        F: Fn(I) -> Result<S>,
    {
        let (site, mut indices, mut samples) = (self.packer.site, Vec::new(), Vec::new());
        for Request { index, seed, input } in job.requests {
            if abandoned.load(Relaxed) {
                return Err(site.error(ErrorKind::Other, "the epoch was dropped"));
            }
            let sample = attempt(seed, WORKER, site, || (self.make_sample)(input));
            samples.push(sample.map_err(|error| error.within(format_args!("sample {index}")))?);
            indices.push(index);
        }
        attempt(job.seed, WORKER, site, || (self.collate)(samples)?.pack(&self.packer))
            .map_err(|error| error.within(format_args!("the batch of samples {indices:?}")))
    }
}

const WORKER: &str = "the loader's worker";

/// Runs the user's code, with random numbers of its own.
pub(super) fn attempt<T>(
    seed: u64,
    who: &str,
    site: Site,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let generator = Generator::new(Device::Cpu, seed)?;
    catch_unwind(AssertUnwindSafe(|| generator.scope(body)))
        .unwrap_or_else(|panic| Err(site.panicked(who, &*panic)))
}

/// Takes jobs to the workers, from any thread.
pub(super) struct Queue<I, B: Batch>(Sender<(Job<I>, Outlet<B>)>);

impl<I, B: Batch> Queue<I, B> {
    pub fn order(&self, job: Job<I>) -> Pending<B> {
        let (sender, receiver) = async_channel::bounded(1);
        // If no thread is left, the receiver finds its channel closed.
        let _ = self.0.try_send((job, sender));
        receiver
    }
}

impl<I, B: Batch> Clone for Queue<I, B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Dropping it waits for the samples that are being made, and for no others.
pub(super) struct Workers<I, B: Batch> {
    pub queue: Queue<I, B>,
    abandoned: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    /// The stream for uploads, if the batches go to a GPU.
    stream: Option<CudaStream>,
    /// Events recorded on the training loop's stream as it asked for each of the last few batches.
    delivered: VecDeque<EventHandle>,
    site: Site,
}

impl<I: Send + 'static, B: Batch> Workers<I, B> {
    pub fn spawn<F, S: 'static>(recipe: Recipe<F, S, B>, count: usize) -> Result<Self>
    where
        F: Fn(I) -> Result<S> + Send + Sync + 'static,
    {
        let ((jobs, inbox), site) = (async_channel::unbounded(), recipe.packer.site);
        let mut workers = Self {
            queue: Queue(jobs),
            abandoned: Arc::default(),
            threads: Vec::new(),
            stream: recipe.packer.stream.clone(),
            delivered: VecDeque::new(),
            site,
        };
        let recipe = Arc::new(recipe);
        exit::guard_present_state();
        for number in 0..count {
            let (recipe, inbox, abandoned) =
                (recipe.clone(), inbox.clone(), workers.abandoned.clone());
            let builder = thread::Builder::new().name(format!("flodl-loader-{number}"));
            workers.threads.push(builder.spawn(move || {
                // The workers are the parallelism; intra-op threads would only compete with them for the cores.
                let ready = threads::work_alone(site);
                while let Ok((job, sender)) = inbox.recv_blocking() {
                    let _running = exit::postpone();
                    let _ =
                        sender.try_send(ready.clone().and_then(|()| recipe.make(job, &abandoned)));
                }
            })?);
        }
        Ok(workers)
    }

    /// Waits for a batch, on the loop's thread.
    pub fn receive(&mut self, batch: &Pending<B>) -> Result<B> {
        // The host may run far ahead of the GPU, and every batch in between would hold memory there.
        const MOST_AHEAD: usize = 2;
        let site = self.site;
        if let Some(gpu) = self.stream.as_ref().map(|stream| stream.id.gpu()) {
            let event = EventHandle::new(gpu, false, true, site)?;
            event.record(StreamId::current(gpu, site)?, site)?;
            self.delivered.push_back(event);
            if self.delivered.len() > MOST_AHEAD {
                self.delivered
                    .pop_front()
                    .map_or(Ok(()), |oldest| oldest.await_if_pending(site))?;
            }
        }
        let lost = |_| site.error(ErrorKind::Panicked, "a worker of the loader has ended");
        B::unpack(batch.recv_blocking().map_err(lost)??)
    }
}

impl<I, B: Batch> Drop for Workers<I, B> {
    fn drop(&mut self) {
        self.abandoned.store(true, Relaxed);
        self.queue.0.close();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
