//! One sample of how long some work takes.
//!
//! On a GPU, a kernel that only spins holds the stream while the first event, the work and the
//! second event are queued. They then run back to back, and the time of launching is hidden. The
//! spin ends by itself, so work that waits for the GPU or fills its queue cannot deadlock.

use std::time::{Duration, Instant};

use super::statistics::Sorted;
use super::strays;
use crate::error::Site;
use crate::raw::cuda::{EventHandle, Gpu, StreamId};
use crate::{Device, Result, Tensor, cuda};

pub(super) type Work<'a> = &'a mut dyn FnMut() -> Result<()>;

/// How long the spin kernel holds the stream, or `None` if holding it would not help.
pub(super) type Hold = Option<Duration>;

const WARM_UP: Duration = Duration::from_millis(25);
const SHORTEST_HOLD: Duration = Duration::from_micros(100);
const LONGEST_HOLD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub seconds: f64,
    /// All was queued before the first event was reached.
    pub was_held: bool,
    /// How long the host took to queue the work.
    host: Duration,
}

pub(super) struct Clock {
    gpu: Option<Events>,
    site: Site,
}

struct Events {
    stream: StreamId,
    start: EventHandle,
    end: EventHandle,
    /// Reading this pushes all else out of the L2 cache, and leaves nothing to write back.
    flush: Option<Tensor>,
}

impl Clock {
    pub fn new(device: Device, flush_l2: bool, site: Site) -> Result<Self> {
        if !device.is_cuda() {
            return Ok(Self { gpu: None, site });
        }
        let gpu = Gpu::new(device, site)?;
        let twice_the_cache = [2 * cuda::properties(device)?.l2_cache / size_of::<f32>()];
        let events = Events {
            stream: StreamId::current(gpu, site)?,
            start: EventHandle::new(gpu, true, false, site)?,
            end: EventHandle::new(gpu, true, false, site)?,
            flush: flush_l2.then(|| Tensor::zeros(&twice_the_cache, device.into())).transpose()?,
        };
        Ok(Self { gpu: Some(events), site })
    }

    pub fn sample(&self, hold: Hold, work: Work<'_>) -> Result<Sample> {
        let timed = |work: Work<'_>| {
            let began = Instant::now();
            work().map(|()| began.elapsed())
        };
        let (Some(Events { stream, start, end, flush }), site) = (&self.gpu, self.site) else {
            let host = timed(work)?;
            return Ok(Sample { seconds: host.as_secs_f64(), was_held: false, host });
        };
        hold.map_or(Ok(()), |hold| stream.stall(hold, site))?;
        flush.as_ref().map(|buffer| buffer.sum(..)).transpose()?;
        start.record(*stream, site)?;
        let host = timed(work)?;
        end.record(*stream, site)?;
        let was_held = !start.peek(site)?;
        end.synchronize(site)?;
        Ok(Sample {
            seconds: f64::from(start.milliseconds_until(end, site)?) / 1e3,
            was_held,
            host,
        })
    }

    /// Lets the work load its kernels and get its memory, and finds the hold that it needs.
    pub fn warm_up(&self, work: Work<'_>) -> Result<Hold> {
        self.sample(None, work)?;
        let (began, mut host) = (Instant::now(), Duration::MAX);
        while host == Duration::MAX || began.elapsed() < WARM_UP {
            host = host.min(self.sample(None, work)?.host);
        }
        if self.gpu.is_some() {
            for margin in [2, 4, 8] {
                let hold = Some(((host + SHORTEST_HOLD / 2) * margin).min(LONGEST_HOLD));
                if self.sample(hold, work)?.was_held {
                    return Ok(hold);
                }
            }
        }
        Ok(None)
    }

    /// Whether the work uses a stream that the timed one does not wait for.
    pub fn leaves_work_behind(&self, hold: Hold, work: Work<'_>) -> Result<bool> {
        let Some(Events { stream, .. }) = &self.gpu else { return Ok(false) };
        strays::are_left(*stream, hold.unwrap_or(LONGEST_HOLD), self.site, work)
    }

    /// What the events add to the time of a kernel between them.
    ///
    /// Two adjacent events measure one gap between commands of the stream, and a kernel between them makes two gaps.
    /// The estimate is twice the gap, but at most the time measured around an empty kernel.
    pub fn overhead(&self) -> Result<f64> {
        let Some(Events { stream, .. }) = &self.gpu else { return Ok(0.0) };
        let median = |work: Work<'_>| -> Result<f64> {
            let samples = (0..31).map(|_| Ok(self.sample(Some(2 * SHORTEST_HOLD), work)?.seconds));
            Ok(samples.collect::<Result<Sorted>>()?.quantile(0.5))
        };
        let hand_over = median(&mut || Ok(()))?;
        Ok(median(&mut || stream.stall(Duration::ZERO, self.site))?.min(2.0 * hand_over))
    }
}
