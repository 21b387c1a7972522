//! The sensor on threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, thread};

use flodl::{DType, Result, Tensor, backend};

use super::Settings;
use super::block::{BLOCK, Block, Pixel};
use super::draws::thresholds;
use super::light::{LINEAR, Light, linear};
use super::sensor::{Interval, Pass, Sensor};

/// Fewer do not pay for a thread.
const LEAST_PIXELS_PER_THREAD: usize = 4096;

pub(super) struct Cpu {
    /// OFF and ON, for each pixel.
    thresholds: Vec<[f32; 2]>,
}

impl Cpu {
    pub fn new(pixels: usize, settings: &Settings) -> Self {
        Self { thresholds: (0..pixels).map(|pixel| thresholds(settings, pixel)).collect() }
    }
}

impl Sensor for Cpu {
    type Frame = Vec<Light>;
    type State = Vec<Pixel>;

    fn expose(
        &self,
        values: &Tensor,
        before: Option<&Vec<Light>>,
    ) -> Result<Option<(Vec<Light>, f32)>> {
        let (channels, table) = (values.size(1)?, &*LINEAR);
        let of_byte = |channels: &[u8]| Light::of(channels, |level| table[usize::from(level)]);
        let frame: Vec<_> = if values.dtype() != DType::U8 {
            let values = values.to_vec::<f32>()?;
            if !values.iter().all(|value| (0.0..=1.0).contains(value)) {
                return Ok(None);
            }
            values.chunks(channels).map(|channels| Light::of(channels, linear)).collect()
        } else if channels == 1 {
            let greys = Vec::from_iter((0..=u8::MAX).map(|level| of_byte(&[level])));
            values.to_vec::<u8>()?.into_iter().map(|level| greys[usize::from(level)]).collect()
        } else {
            values.to_vec()?.chunks(channels).map(of_byte).collect()
        };
        let pairs = before.into_iter().flatten().zip(&frame).zip(&self.thresholds);
        let change = pairs
            .map(|((old, new), [_, on])| (new.level - old.level).abs() / on)
            .fold(0.0, f32::max);
        Ok(Some((frame, change)))
    }

    fn settle(&self, frame: &Vec<Light>) -> Result<Vec<Pixel>> {
        Ok(frame
            .iter()
            .map(|light| Pixel { filter: light.level, reference: light.level, last_event: 0 })
            .collect())
    }

    fn sense(
        &self,
        interval: Interval<'_>,
        frames: [&Vec<Light>; 2],
        state: &Vec<Pixel>,
        steps: Range<u32>,
        capacity: usize,
    ) -> Result<Pass<Vec<Pixel>>> {
        let share = state.len().div_ceil(backend::num_threads()?).max(LEAST_PIXELS_PER_THREAD);
        let (mut state, wanted) = (state.clone(), AtomicUsize::new(0));
        let mut found = vec![Vec::new(); state.len().div_ceil(share)];
        let work = |(number, (pixels, events)): (usize, (&mut [Pixel], &mut Vec<i64>))| {
            let mut outlet = Outlet { events, wanted: &wanted, capacity, counted: 0 };
            let (frames, mut give) = (frames.map(Vec::as_slice), |event| outlet.push(event));
            for block in (number * share..).step_by(BLOCK).zip(pixels.chunks_mut(BLOCK)) {
                Block::sense(interval, block, frames, &self.thresholds, steps.clone(), &mut give);
            }
            outlet.count();
        };
        thread::scope(|scope| {
            let mut shares = state.chunks_mut(share).zip(&mut found).enumerate();
            let own = shares.next();
            shares.try_for_each(|share| {
                thread::Builder::new().spawn_scoped(scope, move || work(share)).map(drop)
            })?;
            own.into_iter().for_each(work);
            io::Result::Ok(())
        })?;
        let wanted = wanted.into_inner();
        let events = (wanted <= capacity)
            .then(|| Tensor::from_slice(&found.concat(), &[wanted]))
            .transpose()?;
        Ok(Pass { wanted, outcome: events.map(|events| (events, state)) })
    }
}

/// One thread's events. They are counted in batches, and let go once all threads together want too many.
struct Outlet<'a> {
    events: &'a mut Vec<i64>,
    wanted: &'a AtomicUsize,
    capacity: usize,
    counted: usize,
}

impl Outlet<'_> {
    fn push(&mut self, event: i64) {
        const BATCH: usize = 4096;
        self.events.push(event);
        if self.events.len() - self.counted == BATCH {
            self.count();
        }
    }

    fn count(&mut self) {
        let new = self.events.len() - self.counted;
        if self.wanted.fetch_add(new, Relaxed) + new > self.capacity {
            self.events.clear();
        }
        self.counted = self.events.len();
    }
}
