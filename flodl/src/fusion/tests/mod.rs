//! Fused steps against eager ones. Without a GPU, `host` runs the generated kernels.

mod draws;
mod failure;
mod gpu_only;
mod host;
mod lanes;
mod layouts;
mod models;
mod operators;
mod random;

use std::collections::HashMap;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::gpu::builder;
use super::program::Role;
use super::{Fused, Loaded, Target, trace};
use crate::cuda::KernelBuilder;
use crate::error::{Result, Site};
use crate::raw::{Form, Layout};
use crate::{CudaStream, DType, Device, Generator, Tensor, no_grad};
use host::Host;

const SITE: Site = Site::here("test");

/// So small a GPU that small tensors get the kernels of large ones.
const SMALL: Target = Target { multiprocessors: 2, launch_bytes: 16, ..H100 };
const H100: Target =
    Target { multiprocessors: 132, launch_bytes: 1 << 20, tf32_channels: 64, is_exact: false };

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
    fused: Fused,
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
        let mut state = Vec::new();
        for buffer in trace(device, SITE, &mut step)?.1.unwrap().buffers {
            if let Role::Given(storage) = buffer.role {
                let layout = Layout { sizes: vec![buffer.bytes], strides: vec![1], offset: 0 };
                let bytes = Tensor(storage.view(&Form::new(DType::U8, layout), SITE)?);
                state.push((bytes.copy()?, bytes));
            }
        }
        let go_back = || state.iter().try_for_each(|(then, now)| now.copy_(then));
        step()?;
        let expected = step()?;
        let expected = no_grad(|| expected.iter().map(Tensor::copy).collect::<Result<_>>())?;
        let (results, traced) =
            trace(device, SITE, || step()?.iter().map(Tensor::detach).collect())?;
        go_back()?;
        let fused = Fused::new(traced, &target).unwrap();
        Ok(Self { name: name.into(), fused, results, expected, _step: Box::new(step) })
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
        self.fused.program.nodes.iter().filter_map(|node| Some(node.as_call()?.stem())).collect()
    }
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

/// Compiles the kernels of all the cases together, which keeps every core busy.
fn compile(cases: &[Case], device: Device) -> Result<()> {
    let launches = cases.iter().flat_map(|case| case.fused.kernels());
    let distinct: HashMap<_, _> =
        launches.map(|launch| (&launch.source, builder(launch))).collect();
    KernelBuilder::build_all(&Vec::from_iter(distinct.into_values()), device, SITE).map(drop)
}

/// Takes two fused steps of each case. On the CPU, the second has its lanes run in a random order.
fn run(cases: &[Case]) -> Result<()> {
    let (device, steps) = (cases[0].fused.program.device, cases.iter().map(|case| &case.fused));
    let host = if device.is_cuda() {
        compile(cases, device).map(|()| None)?
    } else {
        Some(Host::new(steps))
    };
    for Case { name, fused, .. } in cases {
        lanes::assert_sound(fused);
        let run_twice = || match &host {
            Some(host) => {
                fused.run(host, SITE)?.hand_over(SITE)?;
                lanes::run_in_any_order(fused, host)
            }
            None => {
                let loaded = Loaded::new(fused, &CudaStream::current(device)?, SITE)?;
                (0..2).try_for_each(|_| {
                    let hand_over = loaded.queue(SITE)?;
                    crate::cuda::synchronize(device).and_then(|()| hand_over())
                })
            }
        };
        run_twice().map_err(|error| error.within(name))?;
    }
    Ok(())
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
