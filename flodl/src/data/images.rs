//! Augmentation of images, `[batch, channels, height, width]` or one without the batch.
//!
//! Each image gets its own random numbers. All of it works on any device, in a dataset or in a
//! compiled step, and none of it makes the host wait.

use crate::error::{Site, ensure};
use crate::tensor::check_probability;
use crate::{DType, Extent, Pad, Result, Tensor};

/// Cuts `size` out of the middle.
#[track_caller]
pub fn center_crop(images: &Tensor, size: impl Extent<2>) -> Result<Tensor> {
    let [height, width] = size.into_sizes();
    // Rounded as torchvision does it.
    let [top, left] = slack(images, [height, width], Site::here("center_crop"))?
        .map(|slack| (slack as f64 / 2.0).round_ties_even() as isize);
    images.narrow(-2, top, height)?.narrow(-1, left, width)
}

/// Adds `padding` zeros on every side, and cuts `size` out at a random place.
#[track_caller]
pub fn random_crop(images: &Tensor, size: impl Extent<2>, padding: usize) -> Result<Tensor> {
    let (size, padding) = (size.into_sizes(), padding.try_into().unwrap_or(isize::MAX));
    let mut images = images.pad(&[padding; 4], Pad::Constant(0.0))?;
    let slack = slack(&images, size, Site::here("random_crop"))?;
    for (axis, length, slack) in [(-2, size[0], slack[0]), (-1, size[1], slack[1])] {
        let starts = Tensor::randint(0, slack as i64 + 1, &one_each(&images), images.device())?;
        let steps = Tensor::arange(0, length, 1, starts.options())?;
        let places = (starts + if axis == -2 { steps.unsqueeze(1)? } else { steps })?;
        let shape = images.narrow(axis, 0, length)?.shape();
        images = images.gather(axis, &places.expand(&shape)?)?;
    }
    Ok(images)
}

/// Mirrors each image from left to right with probability `p`.
#[track_caller]
pub fn random_flip(images: &Tensor, p: f64) -> Result<Tensor> {
    let site = Site::here("random_flip");
    check_probability(p, site)?;
    check_rank(images, site)?;
    let chosen = Tensor::rand(&one_each(images), images.device().into())?.lt(p)?;
    chosen.where_cond(&images.flip(&[-1])?, images)
}

/// `(images - mean) / std`, with one of each for every channel. `u8` images are first brought to
/// `f32` from 0 to 1.
#[track_caller]
pub fn normalize(images: &Tensor, mean: &[f64], std: &[f64]) -> Result<Tensor> {
    let (site, got) = (Site::here("normalize"), images.0.summary());
    check_rank(images, site)?;
    let fit = [mean.len(), std.len()] == [images.size(-3)?; 2];
    ensure!(fit, site, Shape, "expected a mean and a deviation for each channel of {got}");
    ensure!(std.iter().all(|std| *std > 0.0), site, InvalidArgument, "the deviations are {std:?}");
    let images = match images.dtype() {
        DType::U8 => (images.to_dtype(DType::F32)? / 255)?,
        _ => images.clone(),
    };
    ensure!(
        images.dtype().is_floating_point(),
        site,
        DType,
        "expected u8 or real images; got {got}"
    );
    // Filled in on the device, since a copy from the host could not be replayed.
    let per_channel = |values: &[f64]| {
        let each = values.iter().map(|&value| Tensor::full(&[1, 1], value, images.options()));
        Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0)
    };
    (&images - per_channel(mean))? / per_channel(std)
}

fn check_rank(images: &Tensor, site: Site) -> Result<()> {
    let fits = matches!(images.ndim(), 3 | 4);
    ensure!(fits, site, Shape, "expected an image or a batch of them; got {}", images.0.summary());
    Ok(())
}

/// The shape that broadcasts one value over each image.
fn one_each(images: &Tensor) -> Vec<usize> {
    let mut shape = images.shape();
    shape.iter_mut().rev().take(3).for_each(|size| *size = 1);
    shape
}

/// How many rows and columns a crop leaves out.
fn slack(images: &Tensor, [height, width]: [usize; 2], site: Site) -> Result<[usize; 2]> {
    check_rank(images, site)?;
    let (rows, columns) = (images.size(-2)?, images.size(-1)?);
    let fits = height <= rows && width <= columns;
    ensure!(fits, site, Shape, "cannot cut {height} by {width} out of {rows} by {columns}");
    Ok([rows - height, columns - width])
}
