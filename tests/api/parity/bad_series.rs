//! Seeded series of bad calls on what has state and no line of its own: loaders, streams and transfers.
//! Whatever succeeds among them must still be right.

use std::time::Duration;

use flodl::checkpoint::Checkpoint;
use flodl::cuda::{PinnedBuffer, StreamedBuffer};
use flodl::data::{Loader, TensorLoader, from_fn, pad_batch};
use flodl::testing::{cuda_test, test_device, test_opts};
use flodl::{CudaEvent, CudaStream, DType, Device, ErrorKind, Result, Tensor};

use super::bad_calls::{calls, limit_memory};
use super::vary::{self, chance, pick, vary};
use crate::child;

/// Sets a loader up at random, and goes through the start of some epochs, with a checkpoint in each.
macro_rules! go_through {
    ($loader:expr, $indices:expr) => {{
        let mut loader = $loader.shuffle(vary(0_u64)).drop_last(chance(0.5));
        if chance(0.4) {
            loader = loader.shard(vary(1_usize), vary(2_usize))?;
        }
        loader.set_epoch(vary(0_u64));
        for _ in 0..3 {
            let (mut seen, epoch) = (Vec::new(), loader.epoch());
            for batch in epoch.take(pick(&[0, 1, 50])).flatten() {
                seen.extend($indices(batch).to_vec::<i64>()?);
            }
            let count = seen.len();
            seen.sort_unstable();
            seen.dedup();
            assert_eq!(seen.len(), count, "a sample came twice");
            Checkpoint::of(&mut loader)?.restore(&mut loader)?;
        }
    }};
}

fn load_badly() -> Result<()> {
    let (odd_one, fault) = (vary(3_usize), pick(&[0, 0, 0, 1, 2, 3]));
    let dataset = from_fn(vary(17_usize), move |index| {
        let (length, dtype) = match (index == odd_one).then_some(fault) {
            Some(1) => (0, DType::F32),
            Some(2) => (2, DType::Bool),
            Some(3) => (usize::MAX, DType::F32),
            _ => (2, DType::F32),
        };
        Ok((Tensor::zeros(&[length], dtype.into())?, index))
    });
    let loader = Loader::new(dataset, vary(4_usize))?.device(vary(Device::Cpu));
    go_through!(loader.workers(vary(2_usize)).prefetch(vary(2_usize)), |(_, indices)| -> Tensor {
        indices
    });
    Ok(())
}

fn load_tensors_badly() -> Result<()> {
    let rows = vary(9_usize);
    let values = Tensor::zeros(vary(&[rows, 2][..]), Default::default())?;
    let _ = pad_batch(&[&values, &values.narrow(0, 0, vary(1_usize))?], vary(0.0));
    let indices = Tensor::arange(0, rows, 1, DType::I64.into())?;
    go_through!(TensorLoader::new((values, indices), vary(4_usize))?, |(_, indices)| -> Tensor {
        indices
    });
    Ok(())
}

#[test]
fn no_loader_crashes_or_repeats_a_sample() {
    if !child::is_child() {
        child::passes(
            child::again().envs([("CUDA_VISIBLE_DEVICES", ""), ("OMP_NUM_THREADS", "1")]),
        );
        return;
    }
    limit_memory();
    let mut good = 0;
    for seed in 0..4 * calls() {
        // SAFETY: it only sets a timer, which ends a child that hangs.
        unsafe { libc::alarm(60) };
        vary::seed(seed);
        eprint!("\nseries {seed}");
        good += [load_badly(), load_tensors_badly()].into_iter().flatten().count();
    }
    assert!(good as u64 > calls(), "only {good} series came to their end");
}

/// Each pool has whatever could be made so far.
#[derive(Default)]
struct Pools {
    streams: Vec<CudaStream>,
    events: Vec<CudaEvent>,
}

fn any<T>(pool: &[T]) -> Result<&T> {
    let at = pick(&Vec::from_iter(0..pool.len().max(1)));
    pool.get(at).ok_or_else(|| std::io::Error::other("there is none yet").into())
}

fn threes() -> Result<Tensor> {
    let options = test_opts().dtype(vary(DType::F32)).device(vary(test_device()));
    let threes = Tensor::full(&[pick(&[0, 1, 4, 8])], 3, options)?;
    if chance(0.2) { threes.narrow(0, 0, 1)?.expand(&[4]) } else { Ok(threes) }
}

fn assert_threes(values: &[f32]) {
    assert!(values.iter().all(|&value| value == 3.0), "{values:?}");
}

fn call_badly(Pools { streams, events }: &mut Pools) -> Result<()> {
    let timeout = pick(&[Duration::ZERO, Duration::from_nanos(1), Duration::MAX]);
    // Between these, a size would be had, and take a long time to pin.
    let length = pick(&[0, 1, 2, 4, 4, 4, 9, 1 << 56, usize::MAX]);
    match pick(&Vec::from_iter(0..12)) {
        0 => streams.push(CudaStream::new(vary(test_device()))?),
        1 => {
            let event = CudaEvent::builder().device(vary(test_device())).timing(chance(0.7));
            events.push(event.blocking(chance(0.5)).build()?);
        }
        2 if chance(0.5) => drop(streams.pop()),
        2 => drop(events.pop()),
        3 => any(events)?.record_on(any(streams)?)?,
        4 => any(streams)?.wait_event(any(events)?)?,
        5 => any(streams)?.wait_stream(any(streams)?)?,
        6 => assert!(CudaEvent::elapsed_time(any(events)?, any(events)?)?.is_finite()),
        7 => any(events)?.synchronize_timeout(timeout)?,
        8 => {
            let (outer, inner) = (any(streams)?, any(streams)?);
            let forked = outer.fork(|| inner.fork(threes)?.join())?;
            if chance(0.7) {
                assert_threes(&forked.join()?.download()?.wait_timeout(timeout)?);
            }
        }
        9 => {
            let mut pinned = PinnedBuffer::<f32>::new(length)?;
            any(streams)?.scope(|| pinned.download_from(&threes()?))?;
            assert_threes(pinned.read()?);
        }
        10 => PinnedBuffer::from_slice(&[3_f32; 4])?.upload_to(&threes()?)?,
        _ => {
            let mut buffer = StreamedBuffer::new(length, vary(test_device()))?;
            buffer.for_each(&vec![3_f32; pick(&[0, 1, 7])], |batch, _, _| {
                assert_threes(&batch.to_vec()?);
                threes().map(drop)
            })?;
        }
    }
    Ok(())
}

/// What is left, and how many calls succeeded.
fn call_streams_badly() -> (Pools, u64) {
    let (mut pools, mut good) = (Pools::default(), 0);
    vary::seed(0);
    for _ in 0..20 * calls() {
        match call_badly(&mut pools) {
            Ok(()) => good += 1,
            Err(error) => assert_ne!(error.kind(), ErrorKind::DeviceFault, "{error}"),
        }
    }
    (pools, good)
}

#[test]
fn without_a_gpu_no_stream_is_made_and_none_crashes() {
    if child::is_child() {
        let Pools { streams, events } = call_streams_badly().0;
        assert!(streams.is_empty() && events.is_empty());
    } else {
        child::passes(
            child::again().env("CUDA_VISIBLE_DEVICES", "").env_remove("FLODL_REQUIRE_CUDA"),
        );
    }
}

#[cuda_test]
fn no_stream_crashes_or_spoils_the_gpu() -> Result<()> {
    if !child::ran_alone() {
        assert!(call_streams_badly().1 > 5 * calls());
        flodl::cuda::synchronize(test_device())?;
        assert_threes(&(Tensor::ones(&[4], test_opts())? * 3)?.to_vec()?);
    }
    Ok(())
}
