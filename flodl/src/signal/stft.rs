//! The short-time Fourier transform and its inverse.

use flodl::{DType, FftNorm, Pad, Result, Tensor};

use super::{Window, real_type};
use crate::require::require;
use crate::setters::setters;

/// How a signal is cut into frames. Its methods are batched over leading axes, and differentiable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stft {
    /// The samples in a frame; 2048 unless set.
    pub frame: usize,
    /// The samples from one frame's start to the next; 512 unless set.
    pub hop: usize,
    /// Whether half a frame of zeros is added at each end, so that frame `t` is centred on sample
    /// `t · hop`; true unless set.
    pub centered: bool,
    /// Periodic Hann unless set.
    pub window: Window,
}

impl Default for Stft {
    fn default() -> Self {
        Self { frame: 2048, hop: 512, centered: true, window: Window::Hann }
    }
}

impl Stft {
    setters! {
        /// Sets the length of a frame.
        frame: usize;
        /// Sets the hop.
        hop: usize;
        /// Sets whether frames are centred.
        centered: bool;
        /// Sets the window.
        window: Window;
    }

    /// The frequencies in a frame's spectrum.
    pub fn bins(&self) -> usize {
        self.frame / 2 + 1
    }

    /// From `[.., samples]` to the complex, unscaled `[.., bins, frames]`.
    ///
    /// There are `1 + samples / hop` centred frames. Of others there are as many as fit, which may be
    /// none.
    #[track_caller]
    pub fn forward(&self, signal: &Tensor) -> Result<Tensor> {
        self.check("Stft::forward")?;
        real_type(signal, "Stft::forward")?;
        let window = self.window.samples(self.frame, signal.options())?;
        let ends = [self.frame / 2, self.frame.div_ceil(2)].map(|zeros| zeros as isize);
        let padded =
            if self.centered { signal.pad(&ends, Pad::Constant(0.0))? } else { signal.clone() };
        let count = padded.size(-1)?.checked_sub(self.frame).map_or(0, |room| room / self.hop + 1);
        if count == 0 || padded.numel() == 0 {
            // The FFT libraries refuse an empty batch.
            let shape = [&signal.shape()[..signal.ndim() - 1], &[self.bins(), count, 2]].concat();
            return Tensor::zeros(&shape, signal.options())?.view_as_complex();
        }
        let frames = (padded.unfold(-1, self.frame, self.hop)? * window)?;
        frames.rfft(-1, FftNorm::Backward)?.transpose(-1, -2)
    }

    /// The magnitudes of [`forward`](Self::forward).
    #[track_caller]
    pub fn magnitude(&self, signal: &Tensor) -> Result<Tensor> {
        self.forward(signal)?.abs()
    }

    /// The power in each band, `[.., bands, frames]`, for [`Mel::filters`](super::Mel::filters).
    #[track_caller]
    pub fn mel(&self, signal: &Tensor, filters: &Tensor) -> Result<Tensor> {
        filters.matmul(&self.magnitude(signal)?.square()?)
    }

    /// From `[.., bins, frames]` back to `[.., length]`, by overlap-add over the sum of the squared
    /// windows. A sample that no window reaches is zero.
    ///
    /// The imaginary parts at zero and at half the sample rate are ignored, as no signal has any.
    #[track_caller]
    pub fn inverse(&self, spectrum: &Tensor, length: usize) -> Result<Tensor> {
        self.invert(spectrum, length, !spectrum.device().is_cuda())
    }

    /// cuFFT does not ignore those parts, so they are cleared unless they `do_no_harm`.
    #[track_caller]
    pub(super) fn invert(
        &self,
        spectrum: &Tensor,
        length: usize,
        do_no_harm: bool,
    ) -> Result<Tensor> {
        const OP: &str = "Stft::inverse";
        self.check(OP)?;
        let (dtype, shape, bins) = (spectrum.dtype(), spectrum.shape(), self.bins());
        require!(
            dtype.is_complex(),
            OP,
            DType,
            "expected a complex spectrum; got {dtype}{shape:?}"
        );
        require!(
            shape.iter().nth_back(1) == Some(&bins),
            OP,
            Shape,
            "frames of {} samples have a spectrum of [.., {bins}, frames]; got {shape:?}",
            self.frame
        );
        let (real, least) = match dtype {
            DType::Complex64 => (DType::F32, f32::MIN_POSITIVE.into()),
            _ => (DType::F64, f64::MIN_POSITIVE),
        };
        let window = self.window.samples(self.frame, spectrum.options().dtype(real))?;
        if spectrum.numel() == 0 {
            return Tensor::zeros(
                &[&shape[..shape.len() - 2], &[length]].concat(),
                window.options(),
            );
        }
        let mut spectrum = spectrum.transpose(-1, -2)?; // [.., frames, bins]
        if !do_no_harm {
            spectrum = spectrum.copy()?;
            for bin in [0, -1].into_iter().take(2 - self.frame % 2) {
                spectrum.select(-1, bin)?.imag()?.zero_()?;
            }
        }
        // Unscaled, since dividing the window costs less than dividing the frames.
        let frames = spectrum.irfft(-1, self.frame, FftNorm::Forward)?;
        let sum = self.overlap_add(&frames, &(&window / self.frame)?, length)?;
        let gain =
            self.overlap_add(&window.expand(&[frames.size(-2)?, self.frame])?, &window, length)?;
        sum / gain.masked_fill(&gain.le(least)?, 1)
    }

    /// Each pass adds one hop's worth of every frame. No two of those overlap, so the order of the sums
    /// is fixed.
    #[track_caller]
    fn overlap_add(&self, frames: &Tensor, window: &Tensor, length: usize) -> Result<Tensor> {
        let Self { frame, hop, .. } = *self;
        let (count, start) = (frames.size(-2)?, if self.centered { frame / 2 } else { 0 });
        let rows =
            (count + frame.div_ceil(hop) - 1).max(length.saturating_add(start).div_ceil(hop));
        let shape = [&frames.shape()[..frames.ndim() - 2], &[rows, hop]].concat();
        let sum = Tensor::zeros(&shape, frames.options())?;
        for (row, (frames, window)) in
            (0..).zip(frames.split(hop, -1)?.iter().zip(window.split(hop, 0)?))
        {
            sum.narrow(-2, row, count)?
                .narrow(-1, 0, window.numel())?
                .addcmul_(frames, &window, 1)?;
        }
        sum.flatten(-2, -1)?.narrow(-1, start as isize, length)
    }

    #[track_caller]
    pub(super) fn check(&self, op: &'static str) -> Result<()> {
        // The FFT libraries count in 32 bits.
        const MOST: usize = 1 << 30;
        for (name, samples) in [("frame", self.frame), ("hop", self.hop)] {
            require!(
                (1..=MOST).contains(&samples),
                op,
                InvalidArgument,
                "the {name} is {samples} samples, not 1 to {MOST}"
            );
        }
        Ok(())
    }
}
