//! Writing a WAV file of 32-bit floats, piece by piece.

use flodl::Tensor;
use flodl::io::Draft;
use hound::{SampleFormat, WavSpec, WavWriter};

use crate::command::Fallible;
use crate::recording::Format;

/// The format counts bytes in 32 bits, its header among them.
const MOST_VALUES: usize = (u32::MAX as usize - 128) / size_of::<f32>();

pub struct Wav<'a> {
    writer: WavWriter<&'a mut Draft>,
}

impl<'a> Wav<'a> {
    pub fn start(draft: &'a mut Draft, format: Format) -> Fallible<Self> {
        if !(1..=MOST_VALUES).contains(&(format.rate as usize * format.channels)) {
            Err(format!("a WAV file cannot hold {format}"))?;
        }
        let spec = WavSpec {
            channels: format.channels.try_into()?,
            sample_rate: format.rate,
            bits_per_sample: 32,
            sample_format: SampleFormat::Float,
        };
        Ok(Self { writer: WavWriter::new(draft, spec)? })
    }

    /// Adds `[channels, samples]`.
    pub fn write(&mut self, samples: &Tensor) -> Fallible<()> {
        if self.writer.len() as usize + samples.numel() > MOST_VALUES {
            Err("a WAV file holds at most 4 GiB; cut the recording in parts")?
        }
        let mut values = samples.transpose(0, 1)?.to_vec::<f32>()?.into_iter();
        Ok(values.try_for_each(|value| self.writer.write_sample(value))?)
    }

    pub fn finish(self) -> Fallible<()> {
        Ok(self.writer.finalize()?)
    }
}
