//! A picture of one interval's events, over a faint copy of its frame.

use std::path::Path;

use flodl::event_camera::Events;
use flodl::io::Draft;
use flodl::prelude::*;
use image::{ImageFormat, Rgb, RgbImage};

use crate::command::Fallible;

const ON: [f32; 3] = [214.0, 39.0, 40.0];
const OFF: [f32; 3] = [31.0, 90.0, 200.0];
/// A pixel with this many more events of one polarity has its full colour.
const FULL: f32 = 3.0;

pub fn draw(events: &Events, frame: &Tensor, path: &Path) -> Fallible<Draft> {
    let [height, width] = events.shape;
    let balance = events.voxel_grid(1, 0..=i64::MAX)?.to_vec::<f32>()?;
    let grey = frame
        .to_dtype(DType::F32)?
        .reshape(&[height * width, flodl::INFER])?
        .mean(1)?
        .to_vec::<f32>()?;
    let image = RgbImage::from_fn(width as u32, height as u32, |x, y| {
        let pixel = y as usize * width + x as usize;
        let (faint, share) = (170.0 + grey[pixel] / 3.0, (balance[pixel].abs() / FULL).min(1.0));
        let colour = if balance[pixel] > 0.0 { ON } else { OFF };
        Rgb(colour.map(|full| (faint + (full - faint) * share) as u8))
    });
    let mut draft = Draft::create(path)?;
    image.write_to(&mut draft, ImageFormat::Png)?;
    Ok(draft)
}
