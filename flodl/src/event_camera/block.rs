//! The sensor's model, for a few pixels at a time. `sensor.cu` follows it step by step.
//!
//! The order of the `f32` operations is that which gives eventcv's events to the microsecond.

use std::array;
use std::f32::consts::TAU;
use std::ops::Range;

use super::Timing;
use super::draws::{Key, NOISE_TIMES};
use super::light::Light;
use super::sensor::{Interval, MOST_CROSSINGS};
use crate::vectors::widely;

/// The pixels in a block.
pub(super) const BLOCK: usize = 64;

/// What a pixel keeps from one frame to the next.
#[derive(Clone, Copy)]
pub(super) struct Pixel {
    pub filter: f32,
    pub reference: f32,
    pub last_event: i64,
}

/// Laid out so that the work which every pixel has in every sub-step goes into vector registers.
pub(super) struct Block<'a> {
    interval: Interval<'a>,
    /// The index of its first pixel.
    first: usize,
    /// In the frame before, and the change from there.
    level: [[f32; BLOCK]; 2],
    luma: [[f32; BLOCK]; 2],
    /// OFF and ON.
    thresholds: [[f32; BLOCK]; 2],
    keys: [Key; BLOCK],
    filter: [f32; BLOCK],
    reference: [f32; BLOCK],
    /// The difference of those two before this sub-step.
    carried: [f32; BLOCK],
    last_event: [i64; BLOCK],
}

#[derive(Clone, Copy)]
struct Step {
    /// In microseconds.
    start: i64,
    width: f64,
    seconds: f32,
    /// How far its end is through the interval.
    share: f32,
}

impl<'a> Block<'a> {
    /// Takes `pixels` through `steps`. They begin at `first` of the frames and the thresholds.
    pub fn sense(
        interval: Interval<'a>,
        (first, pixels): (usize, &mut [Pixel]),
        [old, new]: [&[Light]; 2],
        thresholds: &[[f32; 2]],
        steps: Range<u32>,
        give: &mut impl FnMut(i64),
    ) {
        // A short block repeats its last pixel.
        let own: [_; BLOCK] = array::from_fn(|lane| lane.min(pixels.len() - 1));
        let all = own.map(|lane| first + lane);
        let blend = |of: fn(Light) -> f32| {
            [all.map(|at| of(old[at])), all.map(|at| of(new[at]) - of(old[at]))]
        };
        let mut block = Self {
            interval,
            first,
            level: blend(|light| light.level),
            luma: blend(|light| light.luma),
            thresholds: [0, 1].map(|polarity| all.map(|at| thresholds[at][polarity])),
            keys: all.map(|at| interval.key.field(at as u64)),
            filter: own.map(|lane| pixels[lane].filter),
            reference: own.map(|lane| pixels[lane].reference),
            carried: [0.0; BLOCK],
            last_event: own.map(|lane| pixels[lane].last_event),
        };
        let elapsed = if steps.end == interval.steps { interval.duration } else { 0 };
        steps.for_each(|index| block.step(index, pixels.len(), give));
        for (lane, pixel) in pixels.iter_mut().enumerate() {
            let last_event = (block.last_event[lane] - elapsed).max(i64::MIN / 2);
            *pixel =
                Pixel { filter: block.filter[lane], reference: block.reference[lane], last_event };
        }
    }

    fn step(&mut self, index: u32, lanes: usize, give: &mut impl FnMut(i64)) {
        let Interval { duration, steps, .. } = self.interval;
        let [start, end] = [index, index + 1]
            .map(|index| (duration as f64 * f64::from(index) / f64::from(steps)) as i64);
        let (width, share) = ((end - start) as f64, (index + 1) as f32 / steps as f32);
        let step = Step { start, width, seconds: (width / 1e6) as f32, share };

        let has_crossed = widely(
            #[inline(always)]
            || self.follow(step),
        );
        // Nothing is noisier than black, so most draws need no second look.
        let bound = Key::bound_for(self.expected_noise(0.0, step));
        for (lane, has_crossed) in has_crossed.into_iter().enumerate().take(lanes) {
            if has_crossed {
                self.cross(lane, step, give);
            }
            let key = self.keys[lane].field(index.into());
            if key.has_draw_below(bound) {
                self.add_noise(lane, key, step, give);
            }
        }
    }

    /// Moves the filters and leaks the references. Says which pixels are then past a threshold.
    #[inline(always)]
    fn follow(&mut self, Step { seconds, share, .. }: Step) -> [bool; BLOCK] {
        let (settings, mut has_crossed) = (self.interval.settings, [false; BLOCK]);
        let (cutoff, leak) = (settings.cutoff_hz, settings.leak_hz);
        for (lane, has_crossed) in has_crossed.iter_mut().enumerate() {
            let [level, luma] =
                [&self.level, &self.luma].map(|[old, by]| old[lane] + by[lane] * share);
            let (filter, [off, on]) =
                (self.filter[lane], self.thresholds.each_ref().map(|all| all[lane]));
            let time_constant = 1.0 / (TAU * cutoff * (0.1 + 0.9 * luma));
            let filtered = filter + (seconds / time_constant).min(1.0) * (level - filter);
            self.carried[lane] = filter - self.reference[lane];
            self.filter[lane] = if cutoff > 0.0 { filtered } else { level };
            self.reference[lane] -= on * leak * seconds;
            let difference = self.filter[lane] - self.reference[lane];
            *has_crossed = (difference >= on) | (-difference >= off);
        }
        has_crossed
    }

    #[inline(never)]
    fn cross(&mut self, lane: usize, step: Step, give: &mut impl FnMut(i64)) {
        let difference = self.filter[lane] - self.reference[lane];
        let (is_on, sign, size) = (difference > 0.0, difference.signum(), difference.abs());
        let threshold = self.thresholds[usize::from(is_on)][lane];
        let crossings = (size / threshold).floor();
        let is_exact = self.interval.settings.timing == Timing::Exact;
        let from = if is_exact { sign * self.carried[lane] } else { 0.0 };
        for crossing in 1..=crossings.min(MOST_CROSSINGS) as u32 {
            let when = if size > from {
                (crossing as f32 * threshold - from) / (size - from)
            } else {
                0.0
            };
            self.emit(lane, step, when.clamp(0.0, 1.0).into(), is_on, give);
        }
        self.reference[lane] += sign * crossings * threshold;
    }

    /// Of each polarity.
    fn expected_noise(&self, luma: f32, step: Step) -> f64 {
        (self.interval.settings.shot_noise_hz * (1.0 - 0.75 * luma) * step.seconds / 2.0).into()
    }

    #[inline(never)]
    fn add_noise(&mut self, lane: usize, key: Key, step: Step, give: &mut impl FnMut(i64)) {
        let luma = self.luma[0][lane] + self.luma[1][lane] * step.share;
        let chance = -(-self.expected_noise(luma, step)).exp_m1();
        let (draws, times) = (key.uniforms(), key.field(NOISE_TIMES).uniforms());
        for polarity in if times[0] <= times[1] { [0, 1] } else { [1, 0] } {
            if draws[polarity] < chance {
                self.emit(lane, step, times[polarity], polarity == 1, give);
            }
        }
    }

    /// `when` is a share of the sub-step.
    fn emit(
        &mut self,
        lane: usize,
        step: Step,
        when: f64,
        is_on: bool,
        give: &mut impl FnMut(i64),
    ) {
        let Interval { settings, layout, .. } = self.interval;
        let (time, rest) = (step.start + (step.width * when) as i64, settings.refractory_us);
        if rest == 0 || time - self.last_event[lane] >= rest.into() {
            self.last_event[lane] = time;
            give(time << layout.time_shift | layout.bits_of(self.first + lane) | i64::from(is_on));
        }
    }
}
