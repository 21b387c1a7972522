//! Cropping, flipping and normalising.

use std::collections::HashSet;

use flodl::data::images::{center_crop, normalize, random_crop, random_flip};
use flodl::testing::{assert_close, test_opts};
use flodl::{ErrorKind, Pad, Result, Tensor};
use serial_test::serial;

use crate::{assert_fails, tensor};

/// Two channels of 3 by 4, counting from one.
fn image() -> Result<Tensor> {
    Tensor::arange(1, 25, 1, test_opts())?.reshape(&[2, 3, 4])
}

fn distinct(images: &[Tensor]) -> Result<HashSet<String>> {
    images.iter().map(|image| Ok(format!("{:?}", image.to_vec::<f32>()?))).collect()
}

#[test]
#[serial]
fn random_crops_are_all_the_windows_of_the_padded_image_and_no_others() -> Result<()> {
    flodl::manual_seed(0)?;
    let padded = image()?.pad(&[1; 4], Pad::Constant(0.0))?;
    let window = |at: isize| padded.narrow(1, at / 4, 4)?.narrow(2, at % 4, 3);
    let windows = (0..8).map(window).collect::<Result<Vec<_>>>()?;
    let crops = random_crop(&image()?.expand(&[300, 2, 3, 4])?, [4, 3], 1)?;
    assert_eq!(distinct(&crops.unbind(0)?)?, distinct(&windows)?);
    assert_close(&random_crop(&image()?, [3, 4], 0)?, &image()?);
    Ok(())
}

#[test]
#[serial]
fn each_image_is_flipped_or_not_by_itself() -> Result<()> {
    flodl::manual_seed(0)?;
    let flipped = random_flip(&image()?.expand(&[1000, 2, 3, 4])?, 0.25)?;
    assert_eq!(distinct(&flipped.unbind(0)?)?, distinct(&[image()?, image()?.flip(&[2])?])?);
    let count = flipped.get((.., 0, 0, 0))?.eq(4)?.sum(..)?.item::<i64>()?;
    assert!((200..300).contains(&count), "{count}");
    Ok(())
}

#[test]
#[serial]
fn the_centre_is_cut_and_channels_are_normalised() -> Result<()> {
    assert_close(
        &center_crop(&image()?, [1, 2])?,
        &tensor(&[6.0_f32, 7.0, 18.0, 19.0], &[2, 1, 2]),
    );
    let bytes = tensor(&[0_u8, 255, 51, 102], &[1, 2, 1, 2]);
    let expected = tensor(&[-1.0_f32, 1.0, 0.0, 2.0], &[1, 2, 1, 2]);
    assert_close(&normalize(&bytes, &[0.5, 0.2], &[0.5, 0.1])?, &expected);
    Ok(())
}

#[test]
#[serial]
fn what_does_not_fit_is_an_error() -> Result<()> {
    let (x, kind) = (image()?, ErrorKind::Shape);
    assert_fails(center_crop(&x, 4), kind, &["4 by 4 out of 3 by 4"]);
    assert_fails(random_crop(&x, 6, 1), kind, &["6 by 6 out of 5 by 6"]);
    assert_fails(random_crop(&x, 1, usize::MAX), ErrorKind::InvalidArgument, &["padding"]);
    assert_fails(random_flip(&x.get(0)?, 0.5), kind, &["f32[3, 4]"]);
    assert_fails(normalize(&x, &[0.0; 3], &[1.0; 3]), kind, &["each channel"]);
    assert_fails(normalize(&x, &[0.0; 2], &[0.0; 2]), ErrorKind::InvalidArgument, &["deviations"]);
    Ok(())
}
