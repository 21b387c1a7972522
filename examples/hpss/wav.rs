//! Writing a WAV file of 32-bit floats, piece by piece.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use flodl::Tensor;
use hound::{SampleFormat, WavSpec, WavWriter};

use crate::command::Fallible;
use crate::draft::Draft;
use crate::recording::Format;

/// The format counts bytes in 32 bits, its header among them.
const MOST_VALUES: usize = (u32::MAX as usize - 128) / size_of::<f32>();

pub struct Wav {
    writer: WavWriter<BufWriter<File>>,
    draft: Draft,
}

impl Wav {
    pub fn create(path: &Path, format: Format) -> Fallible<Self> {
        if !(1..=MOST_VALUES).contains(&(format.rate as usize * format.channels)) {
            Err(format!("a WAV file cannot hold {format}"))?;
        }
        let spec = WavSpec {
            channels: format.channels.try_into()?,
            sample_rate: format.rate,
            bits_per_sample: 32,
            sample_format: SampleFormat::Float,
        };
        let (draft, file) = Draft::create(path)?;
        Ok(Self { writer: draft.check(WavWriter::new(file, spec))?, draft })
    }

    /// Adds `[channels, samples]`.
    pub fn write(&mut self, samples: &Tensor) -> Fallible<()> {
        if self.writer.len() as usize + samples.numel() > MOST_VALUES {
            self.draft.check(Err("a WAV file holds at most 4 GiB; cut the recording in parts"))?
        }
        let mut values = samples.transpose(0, 1)?.to_vec::<f32>()?.into_iter();
        Ok(self.draft.check(values.try_for_each(|value| self.writer.write_sample(value)))?)
    }

    pub fn finish(self) -> Fallible<Draft> {
        self.draft.check(self.writer.finalize())?;
        Ok(self.draft)
    }
}
