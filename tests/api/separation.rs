//! Harmonic/percussive separation, on the GPU if there is one.

use flodl::ErrorKind;
use flodl::cuda::{self, FftPlans};
use flodl::prelude::*;
use flodl::signal::{Hpss, Parts};
use flodl::testing::{assert_close_within, cuda_test, test_device, test_opts};
use serial_test::serial;

use crate::assert_fails;
use crate::references::reference;
use crate::signal::{rounding, small};

fn hpss() -> Hpss {
    Hpss::default().stft(small())
}

fn stacked(parts: Result<Parts>) -> Result<Tensor> {
    parts.and_then(|parts| Tensor::stack(&[parts.harmonic, parts.percussive], 0))
}

#[test]
#[serial]
fn the_parts_are_librosas_and_sum_to_the_signal() -> Result<()> {
    let unusual = hpss().sizes([9, 65]).power(1.5).margins([2.0, 3.0]);
    for dtype in [DType::F32, DType::F64] {
        let get = |name| reference(name)?.to_dtype(dtype);
        let parts = stacked(hpss().separate(&get("signal")?))?;
        assert_close_within(&parts, &get("parts")?, 0.0, 1e-5);
        assert_close_within(&parts.sum(0)?, &get("signal")?, 0.0, rounding(4.0));
        let parts = stacked(unusual.separate(&get("signal")?))?;
        assert_close_within(&parts, &get("unusual_parts")?, 0.0, 1e-5);
    }
    Ok(())
}

#[test]
#[serial]
fn neither_a_second_run_nor_the_loudness_changes_a_bit() -> Result<()> {
    let signal = Tensor::randn(&[2, 100_000], test_opts())?;
    let parts = stacked(Hpss::default().separate(&signal))?;
    for loudness in [0, -60, 60].map(|exponent| 2_f64.powi(exponent)) {
        let again = stacked(Hpss::default().separate(&(&signal * loudness)?))?;
        assert!((again / loudness)?.equal(&parts)?, "at {loudness}");
    }
    Ok(())
}

#[test]
#[serial]
fn chunks_and_pieces_of_any_size_give_the_same() -> Result<()> {
    let signal = Tensor::randn(&[2, 9001], test_opts())?;
    let odd = Hpss::default().stft(small().frame(101).hop(37)).sizes([7, 3]);
    for settings in [hpss(), odd] {
        let whole = stacked(settings.clone().chunk_frames(usize::MAX).separate(&signal))?;
        for (frames, piece) in [(1, 4000), (7, 100), (50, 1111), (1000, 9001)] {
            let settings = settings.clone().chunk_frames(frames);
            assert_close_within(&stacked(settings.separate(&signal))?, &whole, 0.0, rounding(4.0));
            let mut separator = settings.separator()?;
            let push = |piece: &Tensor| stacked(separator.push(piece));
            let mut parts = signal.split(piece, 1)?.iter().map(push).collect::<Result<Vec<_>>>()?;
            parts.push(stacked(separator.finish())?);
            assert!(frames == 1000 || parts[parts.len() - 1].size(-1)? < 2500, "it holds too much");
            assert_close_within(&Tensor::cat(&parts, -1)?, &whole, 0.0, rounding(4.0));
        }
    }
    Ok(())
}

#[test]
#[serial]
fn short_empty_and_silent_signals_are_separated() -> Result<()> {
    for shape in [&[0][..], &[1], &[100], &[2, 0], &[0, 50]] {
        let signal = Tensor::randn(shape, test_opts())?;
        assert_close_within(
            &stacked(Hpss::default().separate(&signal))?.sum(0)?,
            &signal,
            0.0,
            1e-5,
        );
    }
    let silence = Tensor::zeros(&[2, 999], test_opts())?;
    assert!(stacked(hpss().separate(&silence.get(0)?))?.equal(&silence)?);
    assert_eq!(hpss().separator()?.finish()?.harmonic.shape(), [0]);
    Ok(())
}

#[test]
#[serial]
fn nan_spoils_only_the_frames_that_have_it() -> Result<()> {
    let signal = Tensor::randn(&[4000], test_opts())?;
    signal.get(2000)?.fill_(f64::NAN)?;
    let spoiled = stacked(hpss().separate(&signal))?.isnan()?.any(0)?.to_vec::<bool>()?;
    // cuFFT may transform two frames as one.
    let reach = if test_device().is_cuda() { 128 + 32 } else { 128 };
    assert!(spoiled[2000] && (0..4000_usize).all(|at| !spoiled[at] || at.abs_diff(2000) < reach));
    Ok(())
}

#[test]
#[serial]
fn wrong_settings_are_named_and_a_wrong_piece_loses_nothing() -> Result<()> {
    let signal = Tensor::randn(&[2, 500], test_opts())?;
    for (settings, word) in [
        (hpss().stft(small().hop(0)), "hop"),
        (hpss().stft(small().hop(65)), "half a frame"),
        (hpss().stft(small().centered(false)), "centred"),
        (hpss().sizes([31, 30]), "odd"),
        (hpss().power(0.0), "power"),
        (hpss().margins([1.0, f64::NAN]), "margin"),
    ] {
        assert_fails(settings.separate(&signal), ErrorKind::InvalidArgument, &[word]);
        assert_fails(settings.separator(), ErrorKind::InvalidArgument, &[word]);
    }
    let mut separator = hpss().separator()?;
    separator.push(&signal)?;
    assert_fails(separator.push(&signal.get(..1)?), ErrorKind::Shape, &[]);
    assert_fails(separator.push(&signal.to_dtype(DType::F64)?), ErrorKind::DType, &["f64"]);
    assert!(stacked(separator.finish())?.equal(&stacked(hpss().separate(&signal))?)?);
    Ok(())
}

#[cuda_test]
fn a_second_call_makes_no_plan_and_length_takes_no_more_memory_than_the_parts() -> Result<()> {
    let (device, settings) = (test_device(), hpss().chunk_frames(2000));
    let scratch = |length: usize| -> Result<usize> {
        let signal = Tensor::randn(&[length], test_opts())?;
        cuda::reset_peak_memory(device)?;
        let _parts = settings.separate(&signal)?;
        let memory = cuda::memory_stats(device)?;
        Ok(memory.peak_allocated - memory.allocated)
    };
    let (short, plans) = (scratch(200_000)?, FftPlans::of(device)?);
    let planned = plans.size()?;
    scratch(200_000)?;
    assert_eq!(plans.size()?, planned);
    assert!(scratch(4_000_000)? < 2 * short);
    Ok(())
}
