//! From a frame's values to the light at each pixel. `sensor.cu` has the same.

use std::sync::LazyLock;

/// The light of each 8-bit level.
pub(super) static LINEAR: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|level| linear(level as f32 / 255.0)));

/// Undoes sRGB's curve.
pub(super) fn linear(value: f32) -> f32 {
    if value <= 0.04045 { value / 12.92 } else { ((value + 0.055) / 1.055).powf(2.4) }
}

/// What a pixel sees.
#[derive(Clone, Copy)]
pub(super) struct Light {
    /// From 0 to 1.
    pub luma: f32,
    /// Logarithmic, but linear in the dark.
    pub level: f32,
}

impl Light {
    /// From three channels, or from one that stands for all three.
    pub fn of<T: Copy>(channels: &[T], linear: impl Fn(T) -> f32) -> Self {
        let [red, green, blue] = match *channels {
            [red, green, blue] => [red, green, blue].map(linear),
            _ => [linear(channels[0]); 3],
        };
        let luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue;
        let lit = 255.0 * luma;
        Self { luma, level: if lit <= 20.0 { lit * (20_f32.ln() / 20.0) } else { lit.ln() } }
    }
}
