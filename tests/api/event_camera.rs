//! The event camera, on the GPU if there is one.

use flodl::event_camera::{CameraStats, EventCamera, Events, Settings, SubSteps, Timing};
use flodl::prelude::*;
use flodl::testing::{assert_close, cuda_test, test_device, test_opts};
use flodl::{ErrorKind, backend};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serial_test::serial;

use crate::references::reference;
use crate::{assert_fails, child, tensor};

/// x, y, t and polarity.
type Row = [i64; 4];

fn rows(events: &Events) -> Result<Vec<Row>> {
    Ok(events.rows()?.to_vec()?.as_chunks().0.to_vec())
}

fn film_on(
    device: Device,
    frames: &Tensor,
    period: i64,
    settings: Settings,
) -> Result<(Vec<Row>, CameraStats)> {
    let mut camera = EventCamera::new([frames.size(1)?, frames.size(2)?], settings, device)?;
    let see = |index| camera.see(&frames.select(0, index)?, index as i64 * period);
    let events = (0..frames.size(0)? as isize).map(see).collect::<Result<Vec<_>>>()?;
    assert_eq!(events[1].t.device(), device);
    Ok((rows(&Events::cat(&events)?)?, camera.stats()))
}

fn film(frames: &Tensor, period: i64, settings: Settings) -> Result<Vec<Row>> {
    Ok(film_on(test_device(), frames, period, settings)?.0)
}

/// Those of one pixel, negated for OFF events.
fn times(levels: &[u8], settings: Settings) -> Result<Vec<i64>> {
    let rows = film(&tensor(levels, &[levels.len(), 1, 1]), 10_000, settings)?;
    Ok(rows.iter().map(|[.., time, polarity]| time * (2 * polarity - 1)).collect())
}

fn random_frames(shape: &[usize]) -> Tensor {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    tensor(&Vec::from_iter((0..shape.iter().product()).map(|_| random.random::<u8>())), shape)
}

const RISE: [i64; 7] = [1304, 2609, 3913, 5218, 6522, 7827, 9131];

#[test]
#[serial]
fn one_pixel_has_its_known_events() -> Result<()> {
    let ideal = Settings::ideal().timing(Timing::Eventcv);
    let rise = |settings| times(&[128, 255], settings);
    assert_eq!(rise(ideal)?, RISE);
    assert_eq!(times(&[255, 128], ideal)?, RISE.map(|time| -time));
    assert_eq!(rise(ideal.refractory_us(2000))?, [2609, 5218, 7827]);
    assert_eq!(
        rise(ideal.sub_steps(SubSteps::Fixed(4)))?,
        [1304, 3382, 4265, 5909, 6818, 8437, 9375]
    );
    let adaptive = ideal.sub_steps(Settings::default().sub_steps);
    assert_eq!(rise(adaptive)?, [1902, 3166, 4432, 5697, 6964, 8232, 9500]);
    assert_eq!(rise(ideal.cutoff_hz(10.0))?, [2076, 4152, 6228, 8304]);
    assert_eq!(times(&[128, 137, 146], ideal)?, [16983]);
    Ok(())
}

#[test]
#[serial]
fn exact_times_do_not_depend_on_the_sub_steps() -> Result<()> {
    for steps in [1, 2, 3, 7, 64, 1000] {
        let found = times(&[128, 255], Settings::ideal().sub_steps(SubSteps::Fixed(steps)))?;
        assert!(
            found.len() == 7 && found.iter().zip(RISE).all(|(a, b)| (a - b).abs() <= 1),
            "{found:?}"
        );
    }
    Ok(())
}

#[test]
#[serial]
fn without_chance_the_events_are_eventcvs() -> Result<()> {
    let quiet = Settings::default().mismatch(0.0).shot_noise_hz(0.0).timing(Timing::Eventcv);
    let slow =
        quiet.cutoff_hz(0.0071).leak_hz(0.0317).off_threshold(0.3).sub_steps(SubSteps::Fixed(5));
    let frames = reference("frames")?;
    assert_eq!(film(&frames, 2500, quiet)?.concat(), reference("events")?.to_vec::<i64>()?);
    let events = film(&frames.select(3, 0)?, 84_033_613, slow)?;
    assert_eq!(events.concat(), reference("slow_events")?.to_vec::<i64>()?);
    Ok(())
}

#[test]
#[serial]
fn noise_has_its_rate_and_falls_anywhere_in_each_interval() -> Result<()> {
    let black = Tensor::zeros(&[101, 100, 100], DType::U8.into())?;
    let noisy = Settings::ideal().shot_noise_hz(10.0);
    let events = film(&black, 1000, noisy)?;
    assert!(events.len().abs_diff(9975) < 400, "{}", events.len());
    let count = |chosen: &dyn Fn(&Row) -> bool| events.iter().filter(|row| chosen(row)).count();
    assert!(count(&|row| row[3] == 1).abs_diff(events.len() / 2) < 200);
    for tenth in 0..10 {
        assert!(count(&|row| row[2] % 1000 / 100 == tenth).abs_diff(events.len() / 10) < 130);
    }
    let places = std::collections::HashSet::<_>::from_iter(
        events.iter().map(|&[x, y, t, _]| [x, y, t % 1000]),
    );
    assert!(places.len() + 20 > events.len());
    assert_eq!(film(&black, 1000, noisy)?, events);
    assert_ne!(film(&black, 1000, noisy.seed(1))?, events);
    Ok(())
}

#[test]
#[serial]
fn thresholds_have_their_mean_and_their_spread() -> Result<()> {
    let frames = tensor(&[128_u8, 255], &[2, 1, 1]).expand(&[2, 100, 100])?;
    let mut first = vec![f64::INFINITY; 10_000];
    for [x, y, time, _] in film(&frames, 1_000_000, Settings::ideal().mismatch(0.03))? {
        let own = &mut first[(100 * y + x) as usize];
        *own = own.min(time as f64 * 1e-6 * (5.541264 - 4.008141));
    }
    let mean = first.iter().sum::<f64>() / 1e4;
    let spread = (first.iter().map(|own| (own - mean).powi(2)).sum::<f64>() / 1e4).sqrt();
    assert!((mean - 0.2).abs() < 0.0012 && (spread - 0.03).abs() < 0.001, "{mean} ± {spread}");
    Ok(())
}

#[test]
#[serial]
fn tiny_buffers_and_splits_change_nothing() -> Result<()> {
    let (frames, settings) = (random_frames(&[4, 9, 11]), Settings::default().shot_noise_hz(300.0));
    let run = |settings| film_on(test_device(), &frames, 5000, settings);
    let (roomy, stats) = run(settings.first_capacity(1 << 20))?;
    assert!(roomy.len() > 1000 && (stats.retries, stats.splits) == (0, 0), "{stats:?}");
    assert!(roomy.is_sorted_by_key(|&[x, y, t, polarity]| (t, y, x, polarity)));
    let (grown, stats) = run(settings.first_capacity(0))?;
    assert!(grown == roomy && stats.retries > 0 && stats.splits == 0, "{stats:?}");
    for most in [0, 1, 100] {
        let (split, stats) = run(settings.most_capacity(most))?;
        assert!(split == roomy && stats.splits > 3 && stats.capacity <= most, "{stats:?}");
    }
    Ok(())
}

#[test]
#[serial]
fn the_capacity_follows_the_need() -> Result<()> {
    let mut camera = EventCamera::new([1, 1], Settings::ideal(), test_device())?;
    let mut capacities = Vec::new();
    for (time, level) in (0..).zip([0_u8, 255, 0, 255, 0, 0]) {
        camera.see(&tensor(&[level], &[1, 1]), time * 1000)?;
        capacities.push(camera.stats().capacity);
    }
    assert_eq!((capacities, camera.stats().retries), (vec![1, 54, 54, 54, 54, 0], 1));
    Ok(())
}

#[test]
#[serial]
fn times_go_on_past_32_bits_and_may_be_negative() -> Result<()> {
    for start in [-5000, 1 << 31, 1 << 60] {
        let mut camera = EventCamera::new([1, 1], Settings::ideal(), test_device())?;
        camera.see(&tensor(&[128_u8], &[1, 1]), start)?;
        let events = camera.see(&tensor(&[255_u8], &[1, 1]), start + 10_000)?;
        assert_eq!(events.t.to_vec::<i64>()?, RISE.map(|time| start + time));
    }
    let day = film(&tensor(&[128_u8, 255], &[2, 1, 1]), 86_400_000_000, Settings::ideal())?;
    assert_eq!(Vec::from_iter(day.iter().map(|row| row[2] / 8_640_000)), RISE);
    Ok(())
}

#[test]
#[serial]
fn a_wrong_frame_is_refused_and_changes_nothing() -> Result<()> {
    use ErrorKind::{InvalidArgument, Shape};
    let frames = random_frames(&[2, 3, 4]);
    let mut camera = EventCamera::new([3, 4], Settings::default(), test_device())?;
    let (first, second) = (frames.get(0)?, frames.get(1)?);
    assert!(camera.see(&first, 0)?.is_empty());
    assert_fails(camera.see(&second.transpose(0, 1)?, 9), Shape, &["[3, 4]", "[4, 3]"]);
    assert_fails(camera.see(&second.to_dtype(DType::I64)?, 9), ErrorKind::DType, &["i64"]);
    for time in [0, -1, i64::MIN, i64::MAX] {
        assert_fails(camera.see(&second, time), InvalidArgument, &["time must go forward"]);
    }
    for value in [f64::NAN, -0.1, 255.0] {
        let frame = Tensor::zeros(&[3, 4], test_opts())?;
        frame.get(2)?.get(3)?.fill_(value)?;
        assert_fails(camera.see(&frame, 9), InvalidArgument, &["NaN", "0 to 1"]);
    }
    assert_eq!(rows(&camera.see(&second, 5000)?)?, film(&frames, 5000, Settings::default())?);

    assert_fails(EventCamera::new([0, 4], Settings::ideal(), test_device()), Shape, &["[0, 4]"]);
    let ideal = Settings::ideal();
    for (settings, word) in [
        (ideal.on_threshold(0.0), "ON threshold"),
        (ideal.leak_hz(f32::NAN), "leak"),
        (ideal.mismatch(-1.0), "mismatch"),
        (ideal.sub_steps(SubSteps::Fixed(0)), "sub-steps"),
    ] {
        assert_fails(EventCamera::new([1, 1], settings, test_device()), InvalidArgument, &[word]);
    }
    Ok(())
}

#[test]
#[serial]
fn floats_are_seen_as_their_bytes_are() -> Result<()> {
    let bytes = random_frames(&[3, 6, 7, 3]);
    let floats = (bytes.to(Device::Cpu)?.to_dtype(DType::F64)? / 255)?;
    assert_nearly_same(
        &film(&floats, 5000, Settings::default())?,
        &film(&bytes, 5000, Settings::default())?,
    );
    Ok(())
}

/// Fewer than 0.01% of either lack a twin within a microsecond in the other.
#[track_caller]
fn assert_nearly_same(ours: &[Row], theirs: &[Row]) {
    for (some, others) in [(ours, theirs), (theirs, ours)] {
        let others = std::collections::HashSet::<Row>::from_iter(others.iter().copied());
        let is_alone =
            |&&[x, y, t, p]: &&Row| (t - 1..=t + 1).all(|t| !others.contains(&[x, y, t, p]));
        let alone = some.iter().filter(is_alone).count();
        assert!(alone * 10_000 < some.len(), "{alone} of {} have no twin", some.len());
    }
}

#[test]
fn the_number_of_threads_changes_nothing() -> Result<()> {
    if child::ran_alone() {
        return Ok(());
    }
    let frames = random_frames(&[2, 101, 131]);
    let with = |threads| {
        backend::set_num_threads(threads)?;
        film_on(Device::Cpu, &frames, 5000, Settings::default())
    };
    assert_eq!(with(3)?, with(1)?);
    Ok(())
}

#[cuda_test]
fn the_gpu_gives_the_events_of_the_cpu_with_noise() -> Result<()> {
    for (shape, timing) in [(&[4, 67, 93][..], Timing::Exact), (&[4, 67, 93, 3], Timing::Eventcv)] {
        let (frames, settings) = (random_frames(shape), Settings::default().timing(timing).seed(7));
        let (on_cpu, _) = film_on(Device::Cpu, &frames, 40_000, settings)?;
        assert_nearly_same(&film(&frames, 40_000, settings)?, &on_cpu);
    }
    Ok(())
}

#[test]
#[serial]
fn a_voxel_grid_shares_each_event_between_two_bins() -> Result<()> {
    let rows = [[0_i64, 0, 100, 1], [1, 0, 125, 1], [1, 0, 300, 0], [0, 0, 99, 1], [0, 0, 301, 1]];
    let rows = tensor(rows.as_flattened(), &[5, 4]);
    let events = Events::from_rows(&rows, [1, 2])?;
    let expected = tensor(&[1.0_f32, 0.75, 0.0, 0.25, 0.0, -1.0], &[3, 1, 2]);
    assert_close(&events.voxel_grid(3, 100..=300)?, &expected);
    assert_close(&events.voxel_grid(1, 100..=300)?.get(0)?, &expected.sum(0)?);
    assert_fails(events.voxel_grid(0, 0..=1), ErrorKind::InvalidArgument, &["bins"]);
    assert_fails(Events::from_rows(&rows, [1, 1]), ErrorKind::Index, &["some x"]);
    Ok(())
}
