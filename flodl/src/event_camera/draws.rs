//! Random numbers that are a function of what they are for, so that no order of work changes them.
//!
//! Each field picks one output of a SplitMix64 stream, which seeds the next field's stream: seed, frame,
//! pixel, sub-step, purpose. `sensor.cu` has the same.

use std::f64::consts::TAU;

use super::Settings;

#[derive(Clone, Copy)]
pub(super) struct Key(pub u64);

/// Within a sub-step, its own key decides whether noise fires.
pub(super) const NOISE_TIMES: u64 = 0;
const DRAWS: f64 = 4_294_967_296.0;

impl Key {
    pub fn of_frame(seed: u64, frame: u64) -> Self {
        Self(0).field(seed).field(frame)
    }

    pub fn field(self, value: u64) -> Self {
        let mut bits =
            self.0.wrapping_add(value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ bits >> 31)
    }

    /// Two numbers in (0, 1): for OFF, and for ON.
    pub fn uniforms(self) -> [f64; 2] {
        [self.0 as u32, (self.0 >> 32) as u32].map(|bits| (f64::from(bits) + 0.5) / DRAWS)
    }

    /// For [`has_draw_below`](Self::has_draw_below), which then holds if a uniform is below `chance`.
    pub fn bound_for(chance: f64) -> u64 {
        (chance * DRAWS).ceil() as u64
    }

    pub fn has_draw_below(self, bound: u64) -> bool {
        u64::from((self.0 as u32).min((self.0 >> 32) as u32)) < bound
    }
}

/// A pixel's OFF and ON thresholds. They are the draws of the first frame, which has no noise.
pub(super) fn thresholds(settings: &Settings, pixel: usize) -> [f32; 2] {
    let [first, second] = Key::of_frame(settings.seed, 0).field(pixel as u64).uniforms();
    // Box and Muller's pair of normal draws.
    let (radius, (sine, cosine)) = ((-2.0 * first.ln()).sqrt(), (TAU * second).sin_cos());
    [(settings.off_threshold, sine), (settings.on_threshold, cosine)].map(|(nominal, direction)| {
        (nominal + settings.mismatch * (radius * direction) as f32).max(nominal / 10.0).max(0.001)
    })
}

#[test]
fn a_key_gives_the_published_stream() {
    assert_eq!(
        [0, 1].map(|field| Key(0).field(field).0),
        [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]
    );
}
