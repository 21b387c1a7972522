//! Sweeps, their files, the comparison of two runs, and tuning.

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use flodl::prelude::*;
use flodl::profile::{Bench, Results, Sweep};
use flodl::testing::{cuda_test, stall, test_device};
use flodl::{Error, ErrorKind};
use serde_json::json;

use crate::stalling::{MS, current, filled, nap, stream};
use crate::{assert_fails, child};

fn quick() -> Bench {
    Bench::new(Device::Cpu).time_limit(Duration::ZERO)
}

/// Each has a name, a device, and a time with its bounds.
fn results(rows: &[(&str, &str, [f64; 3])]) -> Result<Results> {
    let row = |(name, device, [low, seconds, high]): &(_, _, [f64; 3])| json!({ "name": name, "axes": {}, "device": device, "seconds": seconds, "low": low, "high": high });
    loaded(
        json!({ "version": 1, "measurements": Vec::from_iter(rows.iter().map(row)) })
            .to_string()
            .as_bytes(),
    )
}

fn loaded(bytes: &[u8]) -> Result<Results> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    Results::load(&file)
}

#[test]
fn a_sweep_visits_every_point_in_each_repeat_and_its_file_reads_back() -> Result<()> {
    let (mut visited, folder) = (Vec::new(), tempfile::tempdir()?);
    let results = Sweep::new("nap").axis("ms", [1, 3]).axis("name", ["a\"<"]).repeats(2).run(
        |(ms, name)| {
            visited.push((ms, name.len()));
            quick().run(|| nap(ms * MS))
        },
    )?;
    assert_eq!(visited, [(1, 3), (3, 3), (1, 3), (3, 3)]);
    let [_, longer] = &results.measurements[..] else { panic!("{results}") };
    assert_eq!((&*longer.label(), &*longer.device), ("nap ms=3 name=a\"<", "CPU"));
    assert!(
        0.003 <= longer.low && longer.low <= longer.seconds && longer.seconds <= longer.high,
        "{results}"
    );

    let path = folder.path().join("new/times.json");
    results.save(&path)?;
    let text = fs::read_to_string(&path)?;
    for saved in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        assert_eq!(loaded(saved.as_bytes())?, results);
    }
    assert_fails(
        Results::from_iter([results.clone(), results]).save(&path),
        ErrorKind::Format,
        &["twice"],
    );
    assert_eq!(fs::read_to_string(&path)?, text);
    Ok(())
}

#[test]
fn a_wrong_sweep_or_file_is_named() {
    let run = |values: &[i32]| Sweep::new("").axis("n", values).run(|_| quick().run(|| Ok(())));
    assert_fails(run(&[]), ErrorKind::InvalidArgument, &["empty"]);
    assert_fails(run(&[1, 1]), ErrorKind::InvalidArgument, &["two points"]);
    assert_fails(Results::load("absent.json"), ErrorKind::Io, &["absent.json"]);
    assert_fails(loaded(b"{\"version\": 1, \"measurements\": [{"), ErrorKind::Format, &["line 1"]);
    assert_fails(
        loaded(b"{\"version\": 2, \"measurements\": 7}"),
        ErrorKind::Format,
        &["version 2"],
    );
    assert_fails(loaded(b"\xff\xfe{\0}\0"), ErrorKind::Io, &["UTF-8"]);
    assert_fails(results(&[("a", "CPU", [0.0; 3])]), ErrorKind::Format, &["`a` has a time of 0"]);
}

#[test]
fn only_a_slowdown_beyond_the_uncertainty_and_the_tolerance_fails_the_check() -> Result<()> {
    let earlier = results(&[("a", "CPU", [0.99, 1.0, 1.01])])?;
    let check = |rows: &[_]| results(rows)?.against(&earlier)?.check(0.02);
    check(&[("a", "CPU", [0.5, 0.5, 0.5]), ("new", "CPU", [9.0; 3])])?;
    check(&[("a", "CPU", [1.025, 1.025, 1.025])])?;
    check(&[("a", "CPU", [1.0, 1.2, 1.4])])?;
    assert_fails(
        check(&[("a", "CPU", [1.04, 1.05, 1.06])]),
        ErrorKind::Regression,
        &["`a` is 5.0% slower"],
    );
    assert_fails(check(&[("b", "CPU", [1.0; 3])]), ErrorKind::Regression, &["`a` did not run"]);
    assert_fails(check(&[("a", "H100", [1.0; 3])]), ErrorKind::Device, &["H100", "CPU"]);
    assert_fails(
        earlier.against(&results(&[])?)?.check(0.02),
        ErrorKind::Regression,
        &["no benchmarks"],
    );
    assert_fails(earlier.against(&earlier)?.check(f64::NAN), ErrorKind::InvalidArgument, &["NaN"]);
    Ok(())
}

#[test]
fn tuning_picks_the_fastest_that_runs_and_a_later_process_runs_none() -> Result<()> {
    if !child::is_child() {
        let folder = tempfile::tempdir()?;
        let run = || {
            child::passes(child::again().arg("--nocapture").env("FLODL_CACHE_DIR", folder.path()))
        };
        let (first, second) = (run(), run());
        assert!(first.contains("leaves out 0: too few") && !first.contains("calls: 0"), "{first}");
        assert!(second.contains("calls: 0"), "{second}");
        return Ok(());
    }
    let calls = Cell::new(0);
    let work = |ms: &u32| {
        calls.set(calls.get() + 1);
        if *ms == 0 {
            Err(Error::new(ErrorKind::InvalidArgument, "nap", "too few"))
        } else {
            nap(*ms * MS)
        }
    };
    assert_eq!(quick().tune("naps", &[30, 0, 1, 20], work)?, &1);
    println!("calls: {}", calls.replace(0));
    assert_eq!((quick().tune("naps", &[30, 0, 1, 20], work)?, calls.get()), (&1, 0));
    assert_fails(quick().tune("naps", &[0], work), ErrorKind::InvalidArgument, &["too few"]);
    assert_fails(quick().tune("naps", &[], work), ErrorKind::InvalidArgument, &["no candidates"]);
    Ok(())
}

#[cuda_test]
fn work_that_is_left_on_another_stream_is_reported() -> Result<()> {
    let (x, side, bench) =
        (filled(1)?, stream()?, Bench::new(test_device()).time_limit(50 * MS).bytes(1));
    current()?.synchronize()?;
    let left = bench.run(|| side.scope(|| x.exp()).and(x.tanh()))?;
    assert!(
        left.leaves_work_behind
            && left.bandwidth.is_none()
            && left.to_string().contains("another stream"),
        "{left}"
    );
    assert!(bench.run(|| stream()?.scope(|| stall(&current()?, MS)))?.leaves_work_behind);
    let joined = bench.run(|| side.fork(|| x.exp())?.join())?;
    assert!(!joined.leaves_work_behind && joined.bandwidth.is_some(), "{joined}");
    assert!(!side.scope(|| bench.run(|| side.scope(|| x.exp())))?.leaves_work_behind);
    Ok(())
}
