//! What the comparison with PyTorch does not show of Fourier transforms.

use flodl::cuda::FftPlans;
use flodl::prelude::*;
use flodl::testing::{assert_close, assert_close_within, cuda_test, test_device, test_opts};
use flodl::{ErrorKind, FftNorm, SharedTensor, Worker};
use serial_test::serial;

use crate::assert_fails;
use crate::trainee::assert_graphs;

#[test]
#[serial]
fn each_inverse_undoes_its_transform_and_no_input_is_overwritten() -> Result<()> {
    for (dtype, error) in [(DType::F32, 1e-5), (DType::F64, 1e-13)] {
        let x = Tensor::randn(&[3, 6, 5, 64], test_opts().dtype(dtype))?;
        let original = x.copy()?;
        for axes in [&[-1][..], &[1, 3], &[1, 2, 3]] {
            for norm in [FftNorm::Backward, FftNorm::Ortho, FftNorm::Forward] {
                let (half, full) = (x.rfft(axes, norm)?, x.fft(axes, norm)?);
                let copies = [half.copy()?, full.copy()?];
                assert_close_within(&half.irfft(axes, 64, norm)?, &original, 0.0, error);
                assert_close_within(&full.ifft(axes, norm)?.real()?, &original, 0.0, error);
                assert!(x.equal(&original)? && half.equal(&copies[0])? && full.equal(&copies[1])?);
            }
        }
    }
    Ok(())
}

/// Each task asks for the strongest frequency of its own wave.
#[test]
#[serial]
fn a_worker_answers_many_tasks_and_a_bad_request_fails_alone() -> Result<()> {
    async fn ask(worker: Worker<()>, cycles: usize) -> Result<SharedTensor> {
        let length = if cycles.is_multiple_of(10) { 0 } else { 256 + cycles % 3 };
        let angle = |at| std::f32::consts::TAU * (cycles * at) as f32 / length as f32;
        let wave = Vec::from_iter((0..length).map(angle).map(f32::sin));
        let transform = move |_: &mut ()| {
            let wave = Tensor::from_slice(&wave, &[length])?.to(test_device())?;
            SharedTensor::new(wave.rfft(0, FftNorm::Backward)?)
        };
        worker.call_async(transform).await
    }

    let (worker, runtime) =
        (Worker::new(test_device(), || Ok(()))?, tokio::runtime::Runtime::new()?);
    let tasks = Vec::from_iter((1..100).map(|cycles| runtime.spawn(ask(worker.clone(), cycles))));
    for (cycles, task) in (1..).zip(tasks) {
        match runtime.block_on(task).unwrap() {
            Err(error) => {
                assert!(cycles % 10 == 0 && error.message().contains("data points"), "{error}")
            }
            Ok(spectrum) => {
                assert_eq!(spectrum.into_tensor()?.abs()?.argmax(0)?.item::<i64>()?, cycles)
            }
        }
    }
    Ok(())
}

#[test]
fn the_cpu_has_no_cache_of_plans() {
    assert!(FftPlans::of(Device::Cpu).is_err());
}

fn transform(length: usize) -> Result<Tensor> {
    Tensor::ones(&[length], test_opts())?.rfft(0, FftNorm::Backward)
}

#[cuda_test]
fn plans_are_reused_within_the_capacity() -> Result<()> {
    let plans = FftPlans::of(test_device())?;
    let usual = plans.capacity()?;
    plans.clear()?;
    plans.set_capacity(2)?;
    let sizes = [8, 8, 16, 32].map(|length| transform(length).and_then(|_| plans.size()).unwrap());
    assert_eq!((sizes, plans.capacity()?), ([1, 1, 2, 2], 2));
    plans.set_capacity(0)?;
    assert_eq!((transform(8)?.abs()?.sum(..)?.item::<f32>()?, plans.size()?), (8.0, 0));
    plans.set_capacity(usual)
}

#[cuda_test]
fn plans_can_be_dropped_while_another_thread_transforms() -> Result<()> {
    let plans = FftPlans::of(test_device())?;
    std::thread::scope(|scope| {
        let check = |_| transform(64)?.abs()?.sum(..)?.item().map(|sum: f32| assert_eq!(sum, 64.0));
        let transforms = scope.spawn(move || (0..200).try_for_each(check));
        while !transforms.is_finished() {
            plans.clear()?;
        }
        transforms.join().unwrap()
    })
}

#[cuda_test]
fn a_compiled_step_keeps_its_plans() -> Result<()> {
    let plans = FftPlans::of(test_device())?;
    let usual = plans.capacity()?;
    plans.set_capacity(1)?;
    let (mut step, power) = (CompiledStep::new(), |x: &Tensor| x.rfft(1, FftNorm::Ortho)?.abs());
    for round in 0..12 {
        let x = Tensor::randn(&[4, 1000], test_opts())?;
        assert_close(&step.run([&x], |[x]| power(x))?, &power(&x)?);
        if round > 5 {
            transform(round)?;
        }
    }
    assert_graphs(&step, 1);
    assert_fails(plans.clear(), ErrorKind::InvalidArgument, &["compiled step"]);
    drop(step);
    assert_eq!((plans.size()?, plans.capacity()?), (1, 1));
    plans.set_capacity(usual)
}
