//! Decoding a sound file, piece by piece.

use std::fmt;
use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::path::{Path, PathBuf};

use flodl::Tensor;
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::errors::Error;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;

use crate::command::Fallible;

/// The values in a piece, at least.
const PIECE: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Format {
    pub rate: u32,
    pub channels: usize,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.channels {
            1 => write!(f, "mono at {} Hz", self.rate),
            2 => write!(f, "stereo at {} Hz", self.rate),
            channels => write!(f, "{channels} channels at {} Hz", self.rate),
        }
    }
}

pub struct Recording {
    path: PathBuf,
    reader: Box<dyn FormatReader>,
    track: Track,
    format: Format,
    /// Decoded and not yet given, with the channels interleaved.
    values: Vec<f32>,
    samples_read: u64,
}

/// An Ogg file may have several, one after another.
struct Track {
    id: u32,
    decoder: Box<dyn AudioDecoder>,
    /// How many more samples its header promises.
    owed: u64,
}

impl Recording {
    pub fn open(path: &Path) -> Fallible<Self> {
        let open = || -> Fallible<Self> {
            let stream = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
            let probe = symphonia::default::get_probe();
            let reader = probe
                .probe(&Default::default(), stream, Default::default(), Default::default())
                .map_err(|error| {
                    format!("it is not a WAV, FLAC, Ogg or MP3 file that can be read ({error})")
                })?;
            let mut recording = Self {
                path: path.to_owned(),
                track: Track::of(&*reader)?,
                reader,
                format: Format::default(),
                values: Vec::new(),
                samples_read: 0,
            };
            recording.decode_piece()?;
            if recording.values.is_empty() {
                Err("it has no samples")?;
            }
            Ok(recording)
        };
        Ok(open().map_err(|error| format!("{}: {error}", path.display()))?)
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn samples_read(&self) -> u64 {
        self.samples_read
    }

    /// The next `[channels, samples]`.
    pub fn read(&mut self) -> Fallible<Option<Tensor>> {
        if self.values.is_empty() {
            return Ok(None);
        }
        let shape = [self.values.len() / self.format.channels, self.format.channels];
        let piece = Tensor::from_slice(&self.values, &shape)?.transpose(0, 1)?;
        self.values.clear();
        if piece.numel() >= PIECE {
            self.decode_piece().map_err(|error| format!("{}: {error}", self.path.display()))?;
        }
        Ok(Some(piece))
    }

    fn decode_piece(&mut self) -> Fallible<()> {
        let mut values = Vec::new();
        while self.values.len() < PIECE {
            let seconds = self.samples_read as f64 / f64::from(self.format.rate.max(1));
            let damaged = |error| format!("it is damaged at {seconds:.2} s: {error}");
            let packet = match self.reader.next_packet() {
                Ok(Some(packet)) if packet.track_id == self.track.id => packet,
                Ok(Some(_)) => continue,
                Ok(None) => return self.track.check_whole(),
                // What was written to a pipe does not say where it ends.
                Err(Error::IoError(error)) if error.kind() == UnexpectedEof => {
                    return self.track.check_whole();
                }
                Err(Error::ResetRequired) => {
                    self.track = Track::of(&*self.reader)?;
                    continue;
                }
                Err(error) => Err(damaged(error))?,
            };
            let sound = self.track.decoder.decode(&packet).map_err(damaged)?;
            let format = Format { rate: sound.spec().rate(), channels: sound.num_planes() };
            if self.samples_read > 0 && format != self.format {
                Err(format!("it changes from {} to {format} at {seconds:.2} s", self.format))?;
            }
            sound.copy_to_vec_interleaved::<f32>(&mut values);
            if !values.iter().all(|value| value.is_finite()) {
                Err(format!("it has NaN or infinity near {seconds:.2} s"))?;
            }
            self.format = format;
            self.values.extend(&values);
            self.samples_read += sound.frames() as u64;
            self.track.owed = self.track.owed.saturating_sub(sound.frames() as u64);
        }
        Ok(())
    }
}

impl Track {
    fn of(reader: &dyn FormatReader) -> Fallible<Self> {
        let track =
            reader.default_track(TrackType::Audio).ok_or("it has no sound that can be read")?;
        let codec = track
            .codec_params
            .as_ref()
            .and_then(|codec| codec.audio())
            .ok_or("its codec is unknown")?;
        if codec.codec == CODEC_ID_OPUS {
            Err(
                "it is Opus, and only Vorbis and FLAC are read from Ogg; convert it to WAV or FLAC",
            )?;
        }
        let decoder =
            symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default())?;
        // The length of an MP3 file may be a guess.
        let owed = track.num_frames.filter(|_| codec.codec != CODEC_ID_MP3).unwrap_or(0);
        Ok(Self { id: track.id, decoder, owed })
    }

    fn check_whole(&self) -> Fallible<()> {
        match self.owed {
            0 => Ok(()),
            owed => Err(format!("it is cut short or damaged: {owed} samples are missing"))?,
        }
    }
}
