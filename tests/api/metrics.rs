//! Means, the progress bar and the logs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::fd::FromRawFd;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};
use std::time::Duration;

use flodl::metrics::{CsvLog, Mean, Progress, ScalarLog, TensorBoardLog};
use flodl::prelude::*;
use flodl::testing::{cuda_test, stall, test_device, test_opts};
use flodl::{ErrorKind, bf16, inference_mode};
use serde_json::{Value, json};
use serial_test::serial;

use crate::stalling::{PAUSE, current};
use crate::trainee::assert_graphs;
use crate::{assert_fails, child, tensor};

#[test]
#[serial]
fn a_mean_weighs_its_values_in_full_precision() -> Result<()> {
    let mean = inference_mode(|| Mean::new(test_device()))?;
    assert!(mean.value()?.is_nan());
    mean.add_weighted(&tensor(&[2.0_f32], &[]).with_grad()?, 3.0)?;
    inference_mode(|| mean.add(&tensor(&[10_i64], &[1])))?;
    assert_eq!((mean.value()?, mean.take_download()?.wait()?), (4.0, vec![4.0]));
    mean.add(&tensor(&[bf16::ONE; 1001], &[1001]))?;
    mean.add(&tensor(&[true], &[]))?;
    mean.add_weighted(&tensor(&[f32::NAN], &[]), 0.0)?;
    assert_eq!(mean.take()?, 1.0);
    assert_fails(
        mean.add_weighted(&tensor(&[1.0], &[]), -1.0),
        ErrorKind::InvalidArgument,
        &["-1"],
    );
    Ok(())
}

#[cuda_test]
fn neither_a_mean_nor_the_progress_waits_and_replays_add_to_a_mean() -> Result<()> {
    let (mean, mut step) = (Mean::new(test_device())?, CompiledStep::new());
    let mut progress = Progress::new(10).interval(Duration::ZERO);
    for round in 0..10 {
        if round == 5 {
            current()?.synchronize()?;
            stall(&current()?, PAUSE)?;
        }
        let loss = Tensor::full(&[], round, test_opts())?;
        step.run([&loss], |[loss]| mean.add(loss))?;
        progress.step(&loss)?;
    }
    assert!(!current()?.is_complete());
    assert_eq!((progress.finish()?, mean.value()?), (4.5, 4.5));
    assert_graphs(&step, 1);
    Ok(())
}

/// Both ends of a new terminal.
fn terminal() -> [File; 2] {
    let (mut screen, mut program) = (0, 0);
    // SAFETY: it writes two descriptors, which nothing else owns.
    unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut program, null_mut(), null(), null()), 0);
        [File::from_raw_fd(screen), File::from_raw_fd(program)]
    }
}

#[test]
fn progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_pipe() -> Result<()> {
    if child::is_child() {
        let mut progress = Progress::new(4).label("epoch\x1b[2J").interval(Duration::ZERO);
        (1..=4)
            .try_for_each(|loss| progress.step(&Tensor::full(&[], loss, Default::default())?))?;
        return progress.finish().map(drop);
    }
    let piped = String::from_utf8(child::again().output()?.stderr).unwrap();
    let starts = Vec::from_iter(piped.lines().map(|line| line.get(..27).unwrap_or(line)));
    assert_eq!(
        (starts.len(), starts[1], starts[4]),
        (5, "epoch [2J  2/4  loss 2.0000", "epoch [2J  4/4  loss 2.5000")
    );
    assert!(!piped.contains(['\r', '\x1b', '█']), "{piped:?}");

    let ([mut screen, program], mut shown) = (terminal(), Vec::new());
    assert!(child::again().stderr(program).output()?.status.success());
    let mut chunk = [0; 4096];
    while !shown.ends_with(b"\n") {
        let length = screen.read(&mut chunk)?;
        shown.extend(&chunk[..length]);
    }
    let shown = String::from_utf8(shown).unwrap();
    assert!(
        shown.contains("██████████░░░░░░░░░░  2/4") && shown.matches('\n').count() == 1,
        "{shown:?}"
    );
    Ok(())
}

#[test]
fn csv_names_stay_text_and_a_later_run_adds_rows() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("new folder/log.csv");
    let mut log = CsvLog::open(&path)?;
    for name in ["loss", "=1+1", " @x", "a,\"b\""] {
        log.log(name, 7, 0.1)?;
    }
    CsvLog::open(&path)?.log("lr", u64::MAX, 1e-300)?;
    let text = fs::read_to_string(&path)?;
    let rows = Vec::from_iter(text.lines().map(|row| row.rsplit_once(',').unwrap().0));
    let expected = "name,step,value|loss,7,0.1|'=1+1,7,0.1|' @x,7,0.1|\"a,\"\"b\"\"\",7,0.1|lr,18446744073709551615,1e-300";
    assert_eq!(rows.join("|"), expected);

    let resaved = "\u{feff}\"name\",\"step\",\"value\",\"time\"\r\nloss,1,2,3";
    fs::write(&path, resaved)?;
    CsvLog::open(&path)?.log("loss", 2, f64::NAN)?;
    assert!(fs::read_to_string(&path)?.starts_with(&format!("{resaved}\nloss,2,NaN,")));
    fs::write(&path, "my,notes")?;
    assert_fails(CsvLog::open(&path), ErrorKind::Format, &["log.csv", "name,step"]);
    assert_eq!(fs::read_to_string(&path)?, "my,notes");
    assert_fails(CsvLog::open("/dev/full"), ErrorKind::Io, &["/dev/full"]);
    assert_fails(TensorBoardLog::create(&path), ErrorKind::Io, &["log.csv"]);
    Ok(())
}

/// Prints the folder's scalars as JSON.
const READER: &str = "
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
run = EventAccumulator(sys.argv[1], size_guidance={'scalars': 0}).Reload()
print(json.dumps({tag: [[e.step, e.value] for e in run.Scalars(tag)] for tag in run.Tags()['scalars']}))
";

#[test]
#[ignore = "needs tensorboard in python3"]
fn tensorboard_reads_all_that_a_killed_run_logged_and_the_run_after_it() -> Result<()> {
    const FOLDER: &str = "FLODL_TEST_FOLDER";
    if let Ok(folder) = std::env::var(FOLDER) {
        let mut log = TensorBoardLog::create(folder)?;
        for step in 0.. {
            log.log("train/loss", step, step as f64 / 4.0)?;
            println!("\nlogged {step}");
        }
    }
    let folder = tempfile::tempdir()?;
    let mut run = child::again()
        .arg("--nocapture")
        .env(FOLDER, folder.path())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut said = BufReader::new(run.stdout.take().unwrap()).lines().map_while(Result::ok);
    assert!(said.any(|line| line == "logged 1000"));
    run.kill()?;
    run.wait()?;
    let last =
        said.filter_map(|line| line.strip_prefix("logged ")?.parse().ok()).max().unwrap_or(1000);
    let long_name = "größe ".repeat(40);
    TensorBoardLog::create(folder.path())?.log(&long_name, 1 << 40, -1.5)?;

    let output = Command::new("python3").args(["-c", READER]).arg(folder.path()).output()?;
    let read: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", child::text(&output)));
    let losses = read["train/loss"].as_array().unwrap();
    assert!(losses.len() > last, "{} values, and {last} was logged", losses.len());
    assert!(
        (0_u32..).zip(losses).all(|(step, pair)| *pair == json!([step, f64::from(step) / 4.0]))
    );
    assert_eq!(read[&long_name], json!([[1_u64 << 40, -1.5]]));
    Ok(())
}
