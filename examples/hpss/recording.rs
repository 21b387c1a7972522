//! Decoding a sound file, piece by piece.

use std::fmt;
use std::fs::File;
use std::io::{ErrorKind::UnexpectedEof, Read, Seek};
use std::path::{Path, PathBuf};

use flodl::Tensor;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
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
    /// The packets in a row that the decoder has dropped for being past the end.
    surplus: usize,
}

impl Recording {
    pub fn open(path: &Path) -> Fallible<Self> {
        let open = || -> Fallible<Self> {
            let reader = probe(path)?;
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
            let samples = sound.frames() as u64;
            self.samples_read += samples;
            self.track.count(samples)?;
        }
        Ok(())
    }
}

fn probe(path: &Path) -> Fallible<Box<dyn FormatReader>> {
    let (mut file, mut start) = (File::open(path)?, Vec::new());
    file.by_ref().take(4).read_to_end(&mut start)?;
    match &start[..] {
        [] => Err("it is empty")?,
        b"RF64" => Err("it is an RF64 file, which is not read; convert it to FLAC")?,
        _ => file.rewind()?,
    }
    let stream = MediaSourceStream::new(Box::new(file), Default::default());
    let reader = symphonia::default::get_probe().probe(
        &Default::default(),
        stream,
        Default::default(),
        Default::default(),
    );
    Ok(reader.map_err(|error| match error {
        Error::Unsupported(why) if why.contains("probe") => {
            "it is not WAV, FLAC, Ogg or MP3".to_owned()
        }
        Error::Unsupported(_) => error.to_string(),
        _ => format!("it is cut short or damaged: {error}"),
    })?)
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
        // Without a header for it, an MP3 file's length is a guess, and must not cut the sound.
        let is_guess = codec.codec == CODEC_ID_MP3 && track.delay.is_none();
        let options = AudioDecoderOptions::default().gapless(!is_guess);
        let decoder = symphonia::default::get_codecs().make_audio_decoder(codec, &options)?;
        // Ogg has only the time of the end, and a track may start a little after zero.
        let slack = if reader.format_info().short_name == "ogg" { 2048 } else { 0 };
        let owed = track.num_frames.filter(|_| !is_guess).unwrap_or(0).saturating_sub(slack);
        Ok(Self { id: track.id, decoder, owed, surplus: 0 })
    }

    fn count(&mut self, samples: u64) -> Fallible<()> {
        self.owed = self.owed.saturating_sub(samples);
        self.surplus = if samples == 0 && self.owed == 0 { self.surplus + 1 } else { 0 };
        if self.surplus > 8 {
            Err(
                "it goes on after the end that its header gives, as joined files do; convert it to WAV",
            )?;
        }
        Ok(())
    }

    fn check_whole(&self) -> Fallible<()> {
        match self.owed {
            0 => Ok(()),
            owed => Err(format!("it is cut short or damaged: {owed} samples are missing"))?,
        }
    }
}
