//! The sensor on threads. `sensor.cu` follows it step by step, and the order of the `f32` operations
//! matters.

use std::f32::consts::TAU;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, thread};

use flodl::{DType, Result, Tensor, backend};

use super::Timing;
use super::draws::{Key, NOISE_TIMES};
use super::light::{LINEAR, Light, linear};
use super::sensor::{Interval, MOST_CROSSINGS, Pass, Sensor};

/// Fewer do not pay for a thread.
const LEAST_PIXELS_PER_THREAD: usize = 4096;
/// Pixels go through each sub-step this many at a time, since one alone would wait on its own filter.
const BLOCK: usize = 64;

pub(super) struct Cpu {
    /// OFF and ON, for each pixel.
    pub thresholds: Vec<[f32; 2]>,
}

#[derive(Clone, Copy)]
pub(super) struct Pixel {
    filter: f32,
    reference: f32,
    last_event: i64,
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
            for (first, block) in (number * share..).step_by(BLOCK).zip(pixels.chunks_mut(BLOCK)) {
                self.sense_block(interval, frames, first, block, steps.clone(), &mut outlet);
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

impl Cpu {
    fn sense_block(
        &self,
        interval: Interval<'_>,
        [old, new]: [&Vec<Light>; 2],
        first: usize,
        pixels: &mut [Pixel],
        steps: Range<u32>,
        outlet: &mut Outlet<'_>,
    ) {
        let Interval { settings, key, duration, layout, .. } = interval;
        let keys: [Key; BLOCK] = std::array::from_fn(|offset| key.field((first + offset) as u64));
        let boundary =
            |step: u32| (duration as f64 * f64::from(step) / f64::from(interval.steps)) as i64;
        for step in steps.clone() {
            let (start, share) = (boundary(step), (step + 1) as f32 / interval.steps as f32);
            let width = (boundary(step + 1) - start) as f64;
            let seconds = (width / 1e6) as f32;
            for ((index, pixel), key) in (first..).zip(&mut *pixels).zip(keys) {
                let (thresholds, old, new) = (self.thresholds[index], old[index], new[index]);
                let level = old.level + (new.level - old.level) * share;
                let luma = old.luma + (new.luma - old.luma) * share;
                let carried = pixel.filter - pixel.reference;
                if settings.cutoff_hz > 0.0 {
                    let rate = TAU * (settings.cutoff_hz * (0.1 + 0.9 * luma)) * seconds;
                    pixel.filter += rate.min(1.0) * (level - pixel.filter);
                } else {
                    pixel.filter = level;
                }
                pixel.reference -= thresholds[1] * settings.leak_hz * seconds;

                let mut emit = |last_event: &mut i64, when: f64, is_on: bool| {
                    let time = start + (width * when) as i64;
                    if settings.refractory_us == 0
                        || time - *last_event >= settings.refractory_us.into()
                    {
                        *last_event = time;
                        outlet.push(
                            time << layout.time_shift | layout.bits_of(index) | i64::from(is_on),
                        );
                    }
                };
                let difference = pixel.filter - pixel.reference;
                let (is_on, size) = (difference > 0.0, difference.abs());
                let threshold = thresholds[usize::from(is_on)];
                if size >= threshold {
                    let (sign, crossings) = (difference.signum(), (size / threshold).floor());
                    let from = if settings.timing == Timing::Exact { sign * carried } else { 0.0 };
                    for crossing in 1..=crossings.min(MOST_CROSSINGS) as u32 {
                        let when = if size > from {
                            (crossing as f32 * threshold - from) / (size - from)
                        } else {
                            0.0
                        };
                        emit(&mut pixel.last_event, when.clamp(0.0, 1.0).into(), is_on);
                    }
                    pixel.reference += sign * crossings * threshold;
                }

                let expected =
                    f64::from(settings.shot_noise_hz * (1.0 - 0.75 * luma) * seconds / 2.0);
                let key = key.field(step.into());
                // The chance is less than the expected count, so most draws need no exponential.
                let fires =
                    key.uniforms().map(|draw| draw < expected && draw < -(-expected).exp_m1());
                if fires != [false; 2] {
                    let times = key.field(NOISE_TIMES).uniforms();
                    let order = if times[0] <= times[1] { [0, 1] } else { [1, 0] };
                    for polarity in order.into_iter().filter(|&polarity| fires[polarity]) {
                        emit(&mut pixel.last_event, times[polarity], polarity == 1);
                    }
                }
            }
        }
        if steps.end == interval.steps {
            pixels.iter_mut().for_each(|pixel| {
                pixel.last_event = (pixel.last_event - duration).max(i64::MIN / 2)
            });
        }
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
