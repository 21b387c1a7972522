//! Seeded calls with wrong shapes, dtypes, axes, sizes and values. Each may fail, but none may
//! panic, abort, crash or hang.

use std::env;

use flodl::{DType, Device, Result, Tensor};

use super::fixture::Fixture;
use super::vary::{self, DTYPES, chance, pick};
use super::{Case, Inputs, cases, differentiate};
use crate::child;

const CALLS_PER_CASE: u64 = 100;
/// The case at which a child starts.
const FIRST: &str = "FLODL_TEST_FIRST_CASE";

fn spoil(input: &Tensor) -> Result<Tensor> {
    let mut shape = input.shape();
    let axis = pick(&Vec::from_iter(0..shape.len().max(1)));
    match pick(&[0, 0, 0, 0, 1, 2, 3, 4, 4]) {
        1 => shape.insert(axis, pick(&[0, 1, 2])),
        2 if !shape.is_empty() => drop(shape.remove(axis)),
        3 => shape.truncate(pick(&[0, 1])),
        4 if !shape.is_empty() => shape[axis] = pick(&[0, 0, 1, 2, 5]),
        _ => {}
    }
    let count: usize = shape.iter().product();
    let dtype = if chance(0.3) { pick(&DTYPES) } else { input.dtype() };
    let values = if dtype.is_floating_point() || dtype.is_complex() {
        let choices =
            pick(&[&[0.5, -1.0, 2.0][..], &[0.0], &[1.0, f64::NAN], &[1e38, -1e38, f64::INFINITY]]);
        Tensor::from_slice(&Vec::from_iter((0..count).map(|_| pick(choices))), &shape)?
    } else {
        let extremes = [i64::MIN, i64::MAX, i32::MIN.into(), 1 << 40, -1];
        let choices = pick(&[&[0, 1][..], &[-1], &[0, -100, 3, 4, 1000], &extremes]);
        Tensor::from_slice(&Vec::from_iter((0..count).map(|_| pick(choices))), &shape)?
    };
    let mut spoilt = values.to_dtype(dtype)?;
    if count > 0 && !shape.is_empty() && chance(0.15) {
        spoilt = spoilt.narrow(0, 0, 1)?.expand(&shape)?.detach()?;
    }
    spoilt.set_requires_grad(
        input.requires_grad() && (dtype.is_floating_point() || dtype.is_complex()),
    )?;
    Ok(spoilt)
}

fn call_badly(case: &Case, good: &Inputs) -> Result<()> {
    let (mut inputs, all_as) = (good.clone(), chance(0.15).then(|| pick(&DTYPES)));
    let words: Vec<_> = case.text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    for (name, input) in inputs.iter_mut().filter(|(name, _)| words.contains(&name.as_str())) {
        let needed = input.requires_grad();
        *input = match all_as.filter(|_| input.dtype() == DType::F32) {
            Some(dtype) => input.detach()?.to_dtype(dtype)?.copy()?,
            None => input.detach()?.copy()?,
        };
        input.set_requires_grad(needed && input.dtype().is_floating_point())?;
        if chance(0.45) {
            *input = spoil(input)?;
        }
        eprint!(" {name}={}{:?}", input.dtype(), input.shape());
    }
    if let Ok(outputs) = (case.call)(&inputs, Device::Cpu)
        && outputs.iter().all(|output| output.numel() < 1 << 20)
    {
        // Reading shows a view that reaches outside its memory.
        outputs.iter().for_each(|output| drop(output.copy()));
        let _ = differentiate(&outputs);
    }
    Ok(())
}

pub fn limit_memory() {
    let limit = libc::rlimit { rlim_cur: 2 << 30, rlim_max: 2 << 30 };
    // SAFETY: it reads one struct. Huge sizes then fail to allocate, whatever the machine has.
    unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) };
}

pub fn calls() -> u64 {
    env::var("FLODL_TEST_BAD_CALLS").map_or(CALLS_PER_CASE, |calls| calls.parse().unwrap())
}

fn run_from(first: usize) -> Result<()> {
    let good = Fixture::load().inputs(Device::Cpu)?;
    limit_memory();
    for (index, case) in cases().iter().enumerate().skip(first) {
        for seed in 0..calls() {
            // SAFETY: it only sets a timer, which ends a child that hangs.
            unsafe { libc::alarm(60) };
            vary::seed(seed + ((index as u64) << 32));
            eprint!("\ncase {index} {} with", case.text);
            call_badly(case, &good)?;
        }
    }
    Ok(())
}

#[test]
fn no_operation_crashes() -> Result<()> {
    if let Ok(first) = env::var(FIRST) {
        return run_from(first.parse().unwrap());
    }
    let (mut first, mut crashes) = (0, Vec::new());
    loop {
        let mut command = child::again();
        command.arg("--nocapture").env(FIRST, first.to_string());
        let output =
            command.envs([("CUDA_VISIBLE_DEVICES", ""), ("OMP_NUM_THREADS", "1")]).output()?;
        if output.status.success() {
            break;
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let (_, last) = said.rsplit_once("\ncase ").unwrap_or_else(|| panic!("{said}"));
        first = last.split(' ').next().unwrap().parse::<usize>().unwrap() + 1;
        crashes.push(format!("{}: {}", output.status, last.trim()));
    }
    assert!(crashes.is_empty(), "{}", crashes.join("\n"));
    Ok(())
}
