//! Mel spectrograms of both parts and of each, in a picture of one size for any length of sound.

use std::path::Path;

use flodl::io::Draft;
use flodl::prelude::*;
use flodl::signal::{Mel, Parts, Stft};
use image::{ImageFormat, Rgb, RgbImage};

use crate::command::Fallible;

const WIDTH: usize = 1280;
const BANDS: usize = 224;
const PANELS: usize = 3;
/// The rows between two panels.
const GAP: usize = 4;
const DECIBELS: f32 = 70.0;
/// From the quietest to the loudest.
const RAMP: [[u8; 3]; 5] =
    [[6, 6, 24], [72, 22, 116], [184, 56, 110], [250, 140, 70], [255, 250, 200]];

pub struct Picture {
    stft: Stft,
    filters: Tensor,
    /// `[panels, samples]`, from the start of the next frame.
    rest: Tensor,
    /// The power at each of `[panels, bands]`, summed over the column's frames.
    columns: Vec<[f32; PANELS * BANDS]>,
    frames_per_column: usize,
    frames: usize,
}

impl Picture {
    pub fn new(rate: u32, device: Device) -> Result<Self> {
        // About a tenth of a second, so that each band has a bin at any rate.
        let frame = (rate as usize / 12).next_power_of_two().clamp(1024, 1 << 16);
        let stft = Stft::default().frame(frame).hop(frame / 4).centered(false);
        Ok(Self {
            filters: Mel::new(rate.into()).bands(BANDS).filters(&stft, device.into())?,
            rest: Tensor::zeros(&[PANELS, frame / 2], device.into())?,
            stft,
            columns: Vec::new(),
            frames_per_column: 1,
            frames: 0,
        })
    }

    pub fn add(&mut self, parts: &Parts) -> Result<()> {
        let (harmonic, percussive) = (parts.harmonic.mean(0)?, parts.percussive.mean(0)?);
        self.add_samples(&Tensor::stack(&[(&harmonic + &percussive)?, harmonic, percussive], 0)?)
    }

    fn add_samples(&mut self, samples: &Tensor) -> Result<()> {
        let signal = Tensor::cat(&[&self.rest, samples], 1)?;
        let power = self.stft.mel(&signal, &self.filters)?.permute(&[2, 0, 1])?; // [frames, panels, bands]
        let used = power.size(0)? * self.stft.hop;
        self.rest = signal.narrow(1, used as isize, signal.size(1)? - used)?;
        power.to_vec::<f32>()?.as_chunks().0.iter().for_each(|frame| self.add_frame(frame));
        Ok(())
    }

    fn add_frame(&mut self, power: &[f32; PANELS * BANDS]) {
        let sum = |a: &[f32; PANELS * BANDS], b: &[f32; PANELS * BANDS]| {
            std::array::from_fn(|i| a[i] + b[i])
        };
        if self.frames == 2 * WIDTH * self.frames_per_column {
            self.columns = self.columns.chunks(2).map(|pair| sum(&pair[0], &pair[1])).collect();
            self.frames_per_column *= 2;
        }
        match self.columns.get_mut(self.frames / self.frames_per_column) {
            Some(column) => *column = sum(column, power),
            None => self.columns.push(*power),
        }
        self.frames += 1;
    }

    pub fn finish(mut self, path: &Path) -> Fallible<Draft> {
        self.add_samples(&Tensor::zeros(&[PANELS, self.stft.frame / 2], self.rest.options())?)?;
        let loudest = self.columns.as_flattened().iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let image =
            RgbImage::from_fn(WIDTH as u32, (PANELS * (BANDS + GAP) - GAP) as u32, |x, y| {
                let (x, panel, row) =
                    (x as usize, y as usize / (BANDS + GAP), y as usize % (BANDS + GAP));
                let Some(band) = (BANDS - 1).checked_sub(row) else { return Rgb([255; 3]) };
                let [first, end] = [x, x + 1].map(|x| x * self.columns.len() / WIDTH);
                let columns = self.columns[first..end.max(first + 1)].iter();
                let power = columns.map(|column| column[panel * BANDS + band]).fold(0.0, f32::max);
                colour(1.0 + 10.0 * (power / loudest).log10() / DECIBELS)
            });
        let mut draft = Draft::create(path)?;
        image.write_to(&mut draft, ImageFormat::Png)?;
        Ok(draft)
    }
}

/// For a loudness from 0 to 1.
fn colour(loudness: f32) -> Rgb<u8> {
    let place = loudness.clamp(0.0, 1.0) * (RAMP.len() - 1) as f32;
    let (below, above) = (RAMP[place as usize], RAMP[place.ceil() as usize]);
    Rgb([0, 1, 2].map(|i| {
        (f32::from(below[i]) * (1.0 - place.fract()) + f32::from(above[i]) * place.fract()) as u8
    }))
}
