//! The files that the `hpss` and `event_camera` examples read and write.

#![expect(dead_code, reason = "there is no command line")]

#[path = "../examples/support/command.rs"]
mod command;
#[path = "../examples/event_camera/frames.rs"]
mod frames;
#[path = "../examples/support/images.rs"]
mod images;
#[path = "../examples/hpss/picture.rs"]
mod picture;
#[path = "../examples/hpss/recording.rs"]
mod recording;
#[path = "../examples/event_camera/rows.rs"]
mod rows;
#[path = "../examples/hpss/wav.rs"]
mod wav;

use std::fs;
use std::path::Path;

use flodl::io;
use flodl::prelude::*;
use flodl::signal::Hpss;
use image::{GrayImage, Luma};

use crate::command::Fallible;
use crate::frames::Frames;
use crate::picture::Picture;
use crate::recording::{Format, Recording};
use crate::rows::RowFile;
use crate::wav::Wav;

fn read_all(path: &Path) -> Fallible<Tensor> {
    let (mut recording, mut pieces) = (Recording::open(path)?, Vec::new());
    while let Some(piece) = recording.read()? {
        pieces.push(piece);
    }
    Ok(Tensor::cat(&pieces, 1)?)
}

fn write_wav(path: &Path, samples: &Tensor) -> Fallible<()> {
    let mut draft = flodl::io::Draft::create(path)?;
    let mut wav = Wav::start(&mut draft, Format { rate: 8000, channels: samples.size(0)? })?;
    wav.write(samples)?;
    wav.finish()?;
    Ok(draft.publish()?)
}

#[track_caller]
fn assert_refused<T>(result: Fallible<T>, words: &str) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn sound_of_several_pieces_comes_back_whole() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let (path, options) = (folder.path().join("sound.MP3"), TensorOptions::default());
    let samples = Tensor::linspace(-2.0, 2.0, 1_200_002, options)?.reshape(&[2, 600_001])?;
    write_wav(&path, &samples)?;
    assert!(read_all(&path)?.equal(&samples)?);
    Ok(())
}

/// Each is 0.2 s of a 440 Hz tone at 8,000 Hz from ffmpeg's `sine`, whose amplitude is 1/8.
#[test]
fn each_compressed_format_gives_its_tone() -> Fallible<()> {
    let file = tempfile::NamedTempFile::new()?;
    let angles =
        Tensor::arange(0, 1600, 1, DType::F32.into())? * (std::f64::consts::TAU * 440.0 / 8000.0);
    let tone = (angles?.sin()? / 8)?;
    for bytes in [
        &include_bytes!("api/files/tone.flac")[..],
        include_bytes!("api/files/tone.ogg"),
        include_bytes!("api/files/tone.mp3"),
    ] {
        fs::write(&file, bytes)?;
        let error = (read_all(file.path())? - &tone)?.abs()?.mean(..)?.item::<f32>()?;
        assert!(error < 0.01, "{error}");
        fs::write(&file, &bytes[..bytes.len() - 150])?;
        assert_refused(read_all(file.path()), "cut short");
    }
    Ok(())
}

#[test]
fn unusable_sound_is_refused_with_its_cause() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("sound.wav");
    for (length, value, cause) in [(0, 0.0, "no samples"), (9, f64::NAN, "NaN")] {
        write_wav(&path, &Tensor::full(&[1, length], value, Default::default())?)?;
        assert_refused(read_all(&path), cause);
    }
    for (text, cause) in [("", "empty"), ("<html></html>", "not WAV"), ("RF64....", "RF64")] {
        fs::write(&path, text)?;
        assert_refused(read_all(&path), cause);
    }
    Ok(())
}

#[test]
fn a_tone_is_a_line_in_the_harmonic_panel_at_any_length() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("picture.png");
    for length in [8000, 700_000] {
        let tone = (Tensor::arange(0, length, 1, DType::F64.into())? * 0.5)?
            .sin()?
            .to_dtype(DType::F32)?;
        let mut picture = Picture::new(8000, Device::Cpu)?;
        picture.add(&Hpss::default().sizes([5, 31]).separate(&tone.unsqueeze(0)?)?)?;
        picture.finish(&path)?.publish()?;
        let image = image::open(&path)?.into_rgb8();
        let bright = Vec::from_iter(
            (0..image.height()).filter(|&y| matches!(image[(640, y)].0, [240..=255, _, 0..=250])),
        );
        let third = image.height() / 3;
        assert!(
            (2..12).contains(&bright.len())
                && (third..2 * third).contains(&bright[bright.len() - 1]),
            "{bright:?}"
        );
    }
    Ok(())
}

#[test]
fn frames_are_in_counting_order_and_no_input_is_overwritten() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let (path, out) = (|name| folder.path().join(name), Path::new("events.npy"));
    assert_refused(Frames::open(folder.path(), [out; 2]), "no frames");
    for (level, name) in (0..).zip(["f2.png", "F09.PNG", "f10.bmp"]) {
        GrayImage::from_pixel(2, 1, Luma([level])).save(path(name))?;
    }
    fs::write(path("._f1.png"), "")?;
    fs::write(path("notes.txt"), "")?;
    let frames = Frames::open(folder.path(), [out; 2])?;
    let first_level = |index| frames.get(index).unwrap().to_vec::<u8>().unwrap()[0];
    assert_eq!(Vec::from_iter((0..frames.len()).map(first_level)), [0, 1, 2]);
    assert_refused(Frames::open(folder.path(), [out, &path("f2.png")]), "overwritten");
    io::write_npy(path("floats.npy"), &Tensor::zeros(&[2, 3, 4], Default::default())?)?;
    assert_refused(Frames::open(&path("floats.npy"), [out; 2]), "f32[2, 3, 4]");
    Ok(())
}

#[test]
fn rows_replace_the_old_file_only_when_finished() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("events.npy");
    let rows = Tensor::arange(0, 40, 1, DType::I64.into())?.reshape(&[10, 4])?;
    let mut file = RowFile::create(&path)?;
    rows.split(3, 0)?.iter().try_for_each(|rows| file.write(rows))?;
    file.finish()?.publish()?;
    RowFile::create(&path)?.write(&rows.get(..1)?)?;
    assert!(io::read_npy(&path)?.equal(&rows)?);
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}
