//! Bands of frequency, as wide as the ear takes them to be.

use flodl::{DType, Result, Tensor, TensorOptions};

use super::Stft;
use crate::require::require;
use crate::setters::setters;

/// Slaney's scale is linear up to this frequency, which is this many mels, and logarithmic above.
const KNEE: (f64, f64) = (1000.0, 15.0);

/// A bank of triangular filters of equal area, evenly spaced on Slaney's mel scale, as librosa's is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Mel {
    /// Samples per second.
    pub sample_rate: f64,
    /// The number of filters; 128 unless set.
    pub bands: usize,
    /// Where the first starts, in Hz; 0 unless set.
    pub lowest: f64,
    /// Where the last ends; half the sample rate unless set.
    pub highest: f64,
}

impl Mel {
    /// For a signal of this many samples per second.
    pub fn new(sample_rate: f64) -> Self {
        Self { sample_rate, bands: 128, lowest: 0.0, highest: sample_rate / 2.0 }
    }

    setters! {
        /// Sets the number of filters.
        bands: usize;
        /// Sets the lowest frequency.
        lowest: f64;
        /// Sets the highest frequency.
        highest: f64;
    }

    /// The weights, `[bands, bins]`, for [`Stft::mel`]. Make them once.
    #[track_caller]
    pub fn filters(&self, stft: &Stft, options: TensorOptions) -> Result<Tensor> {
        const OP: &str = "Mel::filters";
        stft.check(OP)?;
        let Self { sample_rate, bands, lowest, highest } = *self;
        require!(
            bands > 0
                && 0.0 <= lowest
                && lowest < highest
                && highest <= sample_rate / 2.0
                && sample_rate.is_finite(),
            OP,
            InvalidArgument,
            "expected some bands, between 0 Hz and half the sample rate; got {self:?}"
        );
        let (exact, per_mel) = (TensorOptions::from(DType::F64), 6.4_f64.ln() / 27.0);
        let to_mels = |hz: f64| match hz / KNEE.0 {
            share @ ..1.0 => share * KNEE.1,
            ratio => KNEE.1 + ratio.ln() / per_mel,
        };
        let mels =
            Tensor::linspace(to_mels(lowest), to_mels(highest), bands.saturating_add(2), exact)?;
        let ratios = mels
            .lt(KNEE.1)?
            .where_cond(&(&mels / KNEE.1)?, &((&mels - KNEE.1)? * per_mel)?.exp()?)?;
        let edges = (ratios * KNEE.0)?.unsqueeze(1)?;
        let (start, peak, end) = (edges.get(..-2)?, edges.narrow(0, 1, bands)?, edges.get(2..)?); // [bands, 1]

        let hz = Tensor::rfftfreq(stft.frame, 1.0 / sample_rate, exact)?; // [bins]
        let (rise, fall) =
            (((&hz - &start)? / (&peak - &start))?, ((&end - &hz)? / (&end - &peak))?);
        let weights = ((rise.minimum(&fall)?.clamp_min(0)? * 2)? / (end - start))?;
        weights.to_dtype(options.dtype)?.to(options.device)
    }
}
