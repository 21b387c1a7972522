//! Spectrograms, medians and masks, on the GPU if there is one.

use flodl::ErrorKind;
use flodl::autograd::gradcheck;
use flodl::prelude::*;
use flodl::signal::{Mel, Stft, Window, median_filter, soft_mask};
use flodl::testing::{assert_close, assert_close_within, test_opts};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serial_test::serial;

use crate::references::reference;
use crate::{assert_fails, tensor};

/// What an FFT's rounding can do to values up to `largest`. cuFFT's tables are less exact than the CPU's.
pub fn rounding(largest: f64) -> f64 {
    largest * if test_opts().device.is_cuda() { 2.5e-6 } else { 5e-7 }
}

pub fn small() -> Stft {
    Stft::default().frame(128).hop(32)
}

#[test]
#[serial]
fn spectra_are_librosas() -> Result<()> {
    let signal = reference("signal")?;
    let unpadded = Stft::default().frame(101).hop(77).centered(false);
    assert_close_within(
        &small().forward(&signal.get(0)?)?,
        &reference("stft")?,
        0.0,
        rounding(35.0),
    );
    assert_close_within(
        &unpadded.forward(&signal)?.get(0)?,
        &reference("unpadded")?,
        0.0,
        rounding(35.0),
    );
    let filters = Mel::new(8000.0).bands(12).lowest(90.0).filters(&small(), test_opts())?;
    assert_close_within(&small().mel(&signal, &filters)?, &reference("mel")?, 1e-4, 1e-7);
    Ok(())
}

#[test]
#[serial]
fn windows_have_their_known_values() -> Result<()> {
    for (window, expected) in [
        (Window::Hann, [0.0_f32, 0.5, 1.0, 0.5]),
        (Window::SymmetricHann, [0.0, 0.75, 0.75, 0.0]),
        (Window::Hamming, [0.08, 0.54, 1.0, 0.54]),
        (Window::Blackman, [0.0, 0.34, 1.0, 0.34]),
        (Window::Rectangular, [1.0; 4]),
    ] {
        assert_close(&window.samples(4, test_opts())?, &tensor(&expected, &[4]));
        assert_eq!(window.samples(1, test_opts())?.to_vec::<f32>()?, [1.0]);
    }
    Ok(())
}

/// So the gain is 1, and the samples after the last whole frame are kept.
#[test]
#[serial]
fn the_inverse_gives_back_any_length_and_leaves_the_spectrum_alone() -> Result<()> {
    let custom = Window::Custom((Tensor::rand(&[50], test_opts())? + 0.5)?);
    let odd = Stft::default().frame(51).hop(20).window(Window::SymmetricHann);
    for stft in [Stft::default(), small(), odd, Stft::default().frame(50).hop(25).window(custom)] {
        for length in [0, 1, 31, 500, 2048, 5119] {
            let signal = Tensor::randn(&[2, 3, length], test_opts())?;
            let spectrum = stft.forward(&signal)?;
            assert_eq!(spectrum.shape(), [2, 3, stft.bins(), 1 + length / stft.hop]);
            let before = spectrum.copy()?;
            assert_close_within(&stft.inverse(&spectrum, length)?, &signal, 0.0, 1e-5);
            assert!(spectrum.equal(&before)?);
        }
    }
    Ok(())
}

#[test]
#[serial]
fn the_inverse_ignores_the_imaginary_parts_that_no_signal_has() -> Result<()> {
    let (stft, signal) =
        (Stft::default().frame(8192).hop(2048), Tensor::randn(&[2, 30_000], test_opts())?);
    let spectrum = stft.forward(&signal)?;
    for bin in [0, -1] {
        spectrum.select(1, bin)?.imag()?.fill_(1000)?;
    }
    assert_close_within(&stft.inverse(&spectrum, 30_000)?, &signal, 0.0, 1e-5);
    Ok(())
}

#[test]
#[serial]
fn without_padding_a_short_signal_has_no_frames() -> Result<()> {
    let stft = small().centered(false);
    for (length, frames) in [(0, 0), (127, 0), (128, 1), (159, 1), (160, 2)] {
        let spectrum = stft.forward(&Tensor::ones(&[length], test_opts())?)?;
        assert_eq!(spectrum.shape(), [65, frames]);
        assert_eq!(stft.inverse(&spectrum, length)?.shape(), [length]);
    }
    Ok(())
}

#[test]
#[serial]
fn both_directions_are_differentiable() -> Result<()> {
    let stft = Stft::default().frame(8).hop(3);
    let signal = Tensor::randn(&[13], test_opts().dtype(DType::F64))?.with_grad()?;
    gradcheck([&signal], |[signal]| stft.magnitude(signal))?;
    gradcheck([&signal], |[signal]| stft.inverse(&stft.forward(signal)?.square()?, 13))
}

#[test]
#[serial]
fn wrong_settings_and_inputs_are_named() -> Result<()> {
    use ErrorKind::{Autograd, DType as Type, InvalidArgument, Shape};
    let x = Tensor::ones(&[300], test_opts())?;
    assert_fails(small().hop(0).forward(&x), InvalidArgument, &["the hop is 0"]);
    assert_fails(small().frame(0).forward(&x), InvalidArgument, &["the frame is 0"]);
    assert_fails(small().forward(&x.to_dtype(DType::I16)?), Type, &["i16[300]"]);
    assert_fails(small().forward(&x.sum(..)?), Shape, &["one axis"]);
    assert_fails(small().window(Window::Custom(x.clone())).forward(&x), Shape, &["[300]", "128"]);
    assert_fails(small().inverse(&x, 300), Type, &["complex"]);
    assert_fails(Stft::default().inverse(&small().forward(&x)?, 300), Shape, &["1025", "[65, 10]"]);
    assert_fails(
        Mel::new(8e3).highest(5e3).filters(&small(), test_opts()),
        InvalidArgument,
        &["half"],
    );
    for size in [0, 4, usize::MAX] {
        assert_fails(median_filter(&x, size, 0), InvalidArgument, &["odd"]);
    }
    assert_fails(median_filter(&x, 3, 1), ErrorKind::Index, &[]);
    assert_fails(median_filter(&x.copy()?.with_grad()?, 3, 0), Autograd, &["detach"]);
    assert_fails(soft_mask(&x, &x, f64::NAN, 1.0), InvalidArgument, &["power"]);
    assert_fails(soft_mask(&x, &x, 2.0, 0.5), InvalidArgument, &["margin"]);
    Ok(())
}

#[test]
#[serial]
fn medians_have_their_known_values_and_nan_counts_as_infinity() -> Result<()> {
    let median = |values: &[f32], size| {
        median_filter(&tensor(values, &[values.len()]), size, -1)?.to_vec::<f32>()
    };
    assert_eq!(median(&[1.0, 9.0, 2.0, 8.0, 3.0, 7.0], 3)?, [1.0, 2.0, 8.0, 3.0, 7.0, 7.0]);
    assert_eq!(median(&[1.0, 9.0, 2.0, 8.0, 3.0, 7.0], 5)?, [2.0, 2.0, 3.0, 7.0, 7.0, 7.0]);
    assert_eq!(median(&[1.0, f32::NAN, 2.0, 0.0, 5.0], 3)?, [1.0, 2.0, 2.0, 2.0, 5.0]);
    assert!(median(&[], 3)?.is_empty());
    Ok(())
}

/// The median at one place of a line, by sorting.
fn sorted_median(line: &[f64], middle: usize, size: usize) -> f64 {
    let there_and_back = Vec::from_iter(line.iter().chain(line.iter().rev()));
    let start = middle + size * there_and_back.len() - size / 2;
    let mut window =
        Vec::from_iter((start..start + size).map(|at| *there_and_back[at % there_and_back.len()]));
    window.sort_by(f64::total_cmp);
    window[size / 2]
}

#[test]
#[serial]
fn medians_of_any_size_along_any_axis_are_those_of_sorting() -> Result<()> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let cases: [(&[usize], isize, usize, DType); 9] = [
        (&[3, 70, 19], 1, 31, DType::F32),
        (&[3, 19, 70], -1, 31, DType::F64),
        (&[130, 5], 0, 33, DType::F32),
        (&[2, 140], 1, 63, DType::F32),
        (&[2, 140], 1, 65, DType::F32),
        (&[7, 3], 0, 101, DType::F64),
        (&[2, 1, 2], 1, 5, DType::F32),
        (&[4, 4], 0, 1, DType::F32),
        (&[40_001], 0, 5, DType::F32),
    ];
    for (shape, axis, size, dtype) in cases {
        // Few distinct values, so that there are ties.
        let draw = |_| {
            [f64::NEG_INFINITY, f64::INFINITY]
                .get(random.random_range(0..40))
                .copied()
                .unwrap_or(random.random_range(-20..20).into())
        };
        let values = tensor(&Vec::from_iter((0..shape.iter().product()).map(draw)), shape);
        let medians = median_filter(&values.to_dtype(dtype)?, size, axis)?;
        assert_eq!((&medians.shape()[..], medians.dtype()), (shape, dtype));
        let along = |x: &Tensor| x.to_dtype(DType::F64)?.transpose(axis, -1)?.to_vec::<f64>();
        let length = values.size(axis)?;
        for (line, medians) in along(&values)?.chunks(length).zip(along(&medians)?.chunks(length)) {
            for (at, median) in medians.iter().enumerate() {
                let (first, end) = (at.saturating_sub(size), length.min(at + size));
                assert_eq!(
                    *median,
                    sorted_median(&line[first..end], at - first, size),
                    "{shape:?} at {at}"
                );
            }
        }
    }
    Ok(())
}

#[test]
#[serial]
fn a_mask_does_not_depend_on_loudness() -> Result<()> {
    let (own, rival) =
        (tensor(&[3.0_f32, 0.0, 0.0, 2.0], &[4]), tensor(&[4.0_f32, 0.0, 1.0, 0.0], &[4]));
    for loudness in [1e-30, 1.0, 1e30] {
        let mask =
            |power, margin| soft_mask(&(&own * loudness)?, &(&rival * loudness)?, power, margin);
        assert_close(&mask(2.0, 1.0)?, &tensor(&[0.36_f32, 0.5, 0.0, 1.0], &[4]));
        assert_close(&mask(1.0, 3.0)?, &tensor(&[0.2_f32, 0.5, 0.0, 1.0], &[4]));
        assert_close(&mask(f64::INFINITY, 1.0)?, &tensor(&[0.0_f32, 0.5, 0.0, 1.0], &[4]));
    }
    Ok(())
}
