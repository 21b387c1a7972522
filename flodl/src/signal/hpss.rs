//! Harmonic/percussive separation by median filtering (Fitzgerald, 2010; Driedger, Müller and Disch, 2014).

use flodl::{Result, Tensor};

use super::{Stft, mask, median, median_filter, real_type};
use crate::require::require;
use crate::setters::setters;

const OP: &str = "Hpss::separate";
/// The points of a chunk's spectrum: on the CPU few enough for its caches, on a GPU enough to fill it.
const CHUNK_POINTS: [usize; 2] = [1 << 19, 1 << 25];

/// The settings of a separation. Tones are lines along time in a spectrogram, and beats are lines along
/// frequency; a median in each direction keeps one kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hpss {
    /// The frames, which must be centred and overlap by half or more.
    pub stft: Stft,
    /// The odd sizes of the medians, in frames for the harmonic part and in bins for the percussive; 31
    /// each unless set.
    pub sizes: [usize; 2],
    /// That of the [`soft_mask`](super::soft_mask)s; 2 unless set.
    pub power: f64,
    /// By how much the harmonic part, and the percussive, must outweigh the other. With 1 each, as it is
    /// unless set, the parts sum to the signal.
    pub margins: [f64; 2],
    /// How many frames are separated at a time, which bounds the memory and does not change the result.
    pub chunk_frames: Option<usize>,
}

/// Two signals of one shape.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parts {
    /// The tones.
    pub harmonic: Tensor,
    /// The beats.
    pub percussive: Tensor,
}

impl Default for Hpss {
    fn default() -> Self {
        Self {
            stft: Stft::default(),
            sizes: [31; 2],
            power: 2.0,
            margins: [1.0; 2],
            chunk_frames: None,
        }
    }
}

impl Hpss {
    setters! {
        /// Sets the frames.
        stft: Stft;
        /// Sets the medians' sizes.
        sizes: [usize; 2];
        /// Sets the power.
        power: f64;
        /// Sets the margins.
        margins: [f64; 2];
        /// Sets the size of a chunk. Zero is taken as one.
        chunk_frames: usize => chunk_frames = Some(chunk_frames);
    }

    /// Separates `[.., samples]`, on its device. NaN or infinity in a sample spoils the frames that have it.
    #[track_caller]
    pub fn separate(&self, signal: &Tensor) -> Result<Parts> {
        self.check()?;
        real_type(signal, OP)?;
        self.separate_range(signal, 0, signal.size(-1)?)
    }

    /// For a recording that arrives in pieces, or does not fit in memory.
    #[track_caller]
    pub fn separator(&self) -> Result<Separator> {
        self.check().map(|()| Separator { settings: self.clone(), pending: None, done: 0 })
    }

    #[track_caller]
    fn check(&self) -> Result<()> {
        self.stft.check(OP)?;
        require!(
            self.stft.centered,
            OP,
            InvalidArgument,
            "the frames must be centred, or the ends would be lost"
        );
        let Stft { frame, hop, .. } = self.stft;
        require!(
            hop <= frame / 2,
            OP,
            InvalidArgument,
            "the hop is {hop}; with more than half a frame of {frame}, samples would be lost"
        );
        for (size, margin) in self.sizes.into_iter().zip(self.margins) {
            median::check_size(size, OP)?;
            mask::check(self.power, margin, OP)?;
        }
        Ok(())
    }

    /// How many samples on each side a result depends on, in whole hops.
    fn reach(&self) -> usize {
        (self.stft.frame.div_ceil(self.stft.hop) + self.sizes[0] / 2) * self.stft.hop
    }

    /// The samples in a chunk, in whole hops.
    fn chunk(&self, signal: &Tensor) -> usize {
        let batch: usize = signal.shape().iter().rev().skip(1).product();
        let frames =
            CHUNK_POINTS[usize::from(signal.device().is_cuda())] / self.stft.bins() / batch.max(1);
        let usual = (frames * self.stft.hop).max(8 * self.reach());
        self.chunk_frames.map_or(usual, |frames| frames.max(1).saturating_mul(self.stft.hop))
    }

    /// The parts of `start..end`, where `start` is a whole number of hops. Each chunk is separated with all
    /// the samples that reach it, so its edges are not felt.
    #[track_caller]
    fn separate_range(&self, signal: &Tensor, start: usize, end: usize) -> Result<Parts> {
        let (length, chunk, reach) = (signal.size(-1)?, self.chunk(signal), self.reach());
        let shape = [&[2], &signal.shape()[..signal.ndim() - 1], &[end - start]].concat();
        let both = Tensor::zeros(&shape, signal.options())?;
        for from in (start..end).step_by(chunk) {
            let (count, first) = (chunk.min(end - from), from.saturating_sub(reach));
            let around =
                signal.narrow(-1, first as isize, length.min(from + count + reach) - first)?;
            let parts = self.separate_whole(&around)?.narrow(-1, (from - first) as isize, count)?;
            both.narrow(-1, (from - start) as isize, count)?.copy_(&parts)?;
        }
        Ok(Parts { harmonic: both.get(0)?, percussive: both.get(1)? })
    }

    /// From `[.., samples]` to `[2, .., samples]`.
    #[track_caller]
    fn separate_whole(&self, signal: &Tensor) -> Result<Tensor> {
        let parts = {
            let spectrum = self.stft.forward(signal)?.transpose(-1, -2)?; // [.., frames, bins], as in memory
            let magnitude = spectrum.abs()?;
            let tones = median_filter(&magnitude, self.sizes[0], -2)?;
            let beats = median_filter(&magnitude, self.sizes[1], -1)?;
            mask::share_out(&spectrum, [&tones, &beats], self.power, self.margins)?
        };
        self.stft.invert(&parts.transpose(-1, -2)?, signal.size(-1)?, true)
    }
}

/// Separates a recording piece by piece, holding about one chunk. Joined, its results are those of
/// [`Hpss::separate`].
#[derive(Debug)]
pub struct Separator {
    settings: Hpss,
    pending: Option<Tensor>,
    /// How many of those samples are kept only because they reach later ones.
    done: usize,
}

impl Separator {
    /// Takes the next `[.., samples]`, and gives the parts of as many as are ready, which is often none. An
    /// error leaves it as it was.
    #[track_caller]
    pub fn push(&mut self, samples: &Tensor) -> Result<Parts> {
        real_type(samples, OP)?;
        let earlier = self.pending.clone().map_or_else(|| samples.narrow(-1, 0, 0), Ok)?;
        let (ours, theirs) = (earlier.dtype(), samples.dtype());
        require!(
            ours == theirs,
            OP,
            DType,
            "the earlier samples were {ours}, and these are {theirs}"
        );
        let signal = Tensor::cat(&[&earlier, samples], -1)?;
        let (length, chunk, reach) =
            (signal.size(-1)?, self.settings.chunk(&signal), self.settings.reach());
        let end = self.done + length.saturating_sub(self.done + reach) / chunk * chunk;
        let parts = self.settings.separate_range(&signal, self.done, end)?;
        let first = end.saturating_sub(reach);
        self.pending = Some(if first == 0 {
            signal
        } else {
            signal.narrow(-1, first as isize, length - first)?.copy()?
        });
        self.done = end - first;
        Ok(parts)
    }

    /// Gives the parts of the rest.
    #[track_caller]
    pub fn finish(self) -> Result<Parts> {
        let signal = self.pending.map_or_else(|| Tensor::zeros(&[0], Default::default()), Ok)?;
        self.settings.separate_range(&signal, self.done, signal.size(-1)?)
    }
}
