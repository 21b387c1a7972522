//! Fused steps against eager ones. Without a GPU, the host machine runs them.

mod attention;
mod attention_kernels;
mod blocks;
mod draws;
mod extremes;
mod fp8;
mod gpu_only;
mod indexing;
mod layouts;
mod manual;
mod memory;
mod models;
mod operators;
mod opinfo;
mod pixels;
mod products;
mod random;
mod shapes;
mod siblings;
mod statistics;
mod streams;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::program::Role;
use super::{Code, Target};
use crate::compile::testing::{Runner, Traced, trace};
use crate::error::{Result, Site};
use crate::{DType, Device, Generator, Tensor, no_grad};

const SITE: Site = Site::here("test");

/// So small a GPU that small tensors get the kernels of large ones.
const SMALL: Target = Target { multiprocessors: 2, launch_bytes: 16, ..H100 };
const H100: Target = Target::H100;

struct Dice(Xoshiro256PlusPlus);

impl Dice {
    fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    fn below(&mut self, count: usize) -> usize {
        self.0.next_u64() as usize % count.max(1)
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Normal numbers, the same on every device.
    fn tensor(&mut self, shape: &[usize], dtype: DType, device: Device) -> Result<Tensor> {
        let generator = Generator::new(Device::Cpu, self.0.next_u64())?;
        generator.scope(|| Tensor::randn(shape, DType::F64.into()))?.to_dtype(dtype)?.to(device)
    }
}

/// A step, fused, and what two eager calls of it left in the tensors that it returns.
struct Case {
    name: String,
    traced: Traced,
    fused: Code,
    results: Vec<Tensor>,
    expected: Vec<Tensor>,
    /// Whatever keeps the step's tensors alive.
    _step: Box<dyn FnMut() -> Result<Vec<Tensor>>>,
}

impl Case {
    /// `step` must return all that it makes and keeps.
    fn new(
        name: impl Into<String>,
        device: Device,
        target: Target,
        mut step: impl FnMut() -> Result<Vec<Tensor>> + 'static,
    ) -> Result<Self> {
        step()?;
        let go_back = snapshot(&trace(device, &mut step)?.1)?;
        step()?;
        let expected = step()?;
        let expected = no_grad(|| expected.iter().map(Tensor::copy).collect::<Result<_>>())?;
        let (results, traced) = trace(device, || step()?.iter().map(Tensor::detach).collect())?;
        go_back()?;
        let fused = traced.fuse(target);
        Ok(Self { name: name.into(), traced, fused, results, expected, _step: Box::new(step) })
    }

    /// The first element that is further from eager's than this share of the largest, or of 1.
    fn fault(&self, tolerance: f64) -> Result<Option<String>> {
        for (at, (found, expected)) in self.results.iter().zip(&self.expected).enumerate() {
            let numbers = |tensor: &Tensor| tensor.to_dtype(DType::F64)?.to_vec::<f64>();
            let (found, expected) = (numbers(found)?, numbers(expected)?);
            let sizes = expected.iter().map(|number| number.abs()).filter(|size| size.is_finite());
            let most = tolerance * sizes.fold(1.0, f64::max);
            let agree = |(a, b): (&f64, &f64)| {
                a == b || (a - b).abs() <= most || (a.is_nan() && b.is_nan())
            };
            if let Some(index) = found.iter().zip(&expected).position(|pair| !agree(pair)) {
                let (found, expected) = (found[index], expected[index]);
                return Ok(Some(format!(
                    "result {at} has {found} at {index}, and should have {expected}"
                )));
            }
        }
        Ok(None)
    }

    /// The operators that are left to libtorch.
    fn calls(&self) -> Vec<&'static str> {
        self.fused.program.calls().map(|call| call.stem()).collect()
    }

    /// The most that its temporaries take at once, before any is recomputed.
    fn peak_bytes(&self) -> usize {
        self.fused.plan.recomputed.peak_before
    }
}

/// Gives a function that puts the present values back in all that a program is given.
fn snapshot(traced: &Traced) -> Result<impl Fn() -> Result<()> + use<>> {
    let given = traced.memory(Role::Given)?.into_iter();
    let state = given.map(|(_, bytes)| Ok((bytes.copy()?, bytes))).collect::<Result<Vec<_>>>()?;
    Ok(move || state.iter().try_for_each(|(then, now)| now.copy_(then)))
}

/// It shows all the cases that have a fault, since a run on a GPU is not quickly repeated.
#[track_caller]
fn assert_faultless(cases: &[Case], fault: impl Fn(&Case) -> Result<Option<String>>) -> Result<()> {
    let mut faults = String::new();
    for case in cases {
        faults
            .extend(fault(case)?.map(|fault| format!("{}: {fault}\n{}\n", case.name, case.fused)));
    }
    assert!(faults.is_empty(), "{faults}");
    Ok(())
}

#[track_caller]
fn assert_within(cases: &[Case], tolerance: f64) -> Result<()> {
    assert_faultless(cases, |case| case.fault(tolerance))
}

/// Takes two fused steps of each case.
fn run(cases: &[Case]) -> Result<()> {
    let runner = Runner::new(&Vec::from_iter(cases.iter().map(|case| &case.fused)))?;
    cases.iter().try_for_each(|Case { name, traced, fused, .. }| {
        streams::assert_sound(fused);
        runner.run_twice(fused, traced).map_err(|error| error.within(name))
    })
}

/// A test that runs on the CPU, and on a GPU if there is one.
macro_rules! on_each_device {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn test($device: Device) -> Result<()> $body

            #[test]
            fn cpu() -> Result<()> {
                test(Device::Cpu)
            }

            #[crate::testing::cuda_test]
            fn gpu() -> Result<()> {
                test(crate::testing::test_device())
            }
        }
    )*};
}
use on_each_device;
