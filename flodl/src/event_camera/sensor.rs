//! What the CPU and the GPU each do for a camera.

use std::ops::Range;

use flodl::{Result, Tensor};

use super::Settings;
use super::draws::Key;

/// The time between two frames.
#[derive(Clone, Copy)]
pub(super) struct Interval<'a> {
    pub settings: &'a Settings,
    pub key: Key,
    /// In microseconds. A sensor counts time from the interval's start.
    pub duration: i64,
    pub steps: u32,
    pub layout: Layout,
}

/// An event is one number that sorts as (time, y, x, polarity) do.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub width: usize,
    pub y_shift: u32,
    pub time_shift: u32,
}

impl Layout {
    pub fn new(height: usize, width: usize) -> Self {
        let bits = |size: usize| size.next_power_of_two().ilog2();
        Self { width, y_shift: 1 + bits(width), time_shift: 1 + bits(width) + bits(height) }
    }

    /// Those of a pixel's OFF event at time zero.
    pub fn bits_of(self, pixel: usize) -> i64 {
        ((pixel / self.width) << self.y_shift | (pixel % self.width) << 1) as i64
    }

    /// Times are worked out in `f64`, so they must fit in that too.
    pub fn longest_interval(self) -> i64 {
        (i64::MAX >> self.time_shift).min(1 << 52)
    }
}

/// One try at some sub-steps.
pub(super) struct Pass<State> {
    /// All the events that there were, with room or without.
    pub wanted: usize,
    /// If all had room: those events in any order, and the state after them.
    pub outcome: Option<(Tensor, State)>,
}

/// No method changes its arguments, so a pass that had too little room can be made again.
pub(super) trait Sensor {
    /// The light at each pixel.
    type Frame;
    /// Each pixel's filter, its reference, and the time of its last event.
    type State;

    /// The light of `[pixels, channels]`, in `u8` or `f32`, and by how many ON thresholds the busiest pixel
    /// has changed since the frame before. None if a value is not from 0 to 1.
    fn expose(
        &self,
        values: &Tensor,
        before: Option<&Self::Frame>,
    ) -> Result<Option<(Self::Frame, f32)>>;

    /// The state on seeing the first frame.
    fn settle(&self, frame: &Self::Frame) -> Result<Self::State>;

    /// The pass that ends the interval leaves its times counted from the next one's start.
    fn sense(
        &self,
        interval: Interval<'_>,
        frames: [&Self::Frame; 2],
        state: &Self::State,
        steps: Range<u32>,
        capacity: usize,
    ) -> Result<Pass<Self::State>>;
}

/// One pixel's events in one sub-step are cut off here. Only a leak over hours can come near.
pub(super) const MOST_CROSSINGS: f32 = 65_536.0;
