//! The loader with worker threads.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use flodl::data::images::{random_crop, random_flip};
use flodl::data::{Dataset, Loader, from_fn};
use flodl::prelude::*;
use flodl::testing::{assert_close, cuda_test, test_device};
use flodl::{Complex, Error, ErrorKind, MemoryFormat, Pad, SharedTensor, cuda};
use serial_test::serial;

use crate::stalling::{self, LEN, assert_all};
use crate::trainee::{assert_graphs, matches_eager};
use crate::{assert_fails, child};

/// Every kind of random operation, with delays that put the workers out of order.
fn noisy() -> impl Dataset<Sample = (Tensor, usize)> {
    from_fn(23, |index| {
        std::thread::sleep(Duration::from_micros((index as u64 * 7 % 5) * 300));
        let image = Tensor::arange(0, 32, 1, Default::default())?.reshape(&[2, 4, 4])?;
        let image = random_flip(&random_crop(&image, 4, 2)?, 0.5)?.dropout(0.25, true)?;
        let image = (image.feature_dropout(0.25, true)? + image.randn_like())?;
        Ok(((&image + image.rand_like()?.bernoulli())?, index))
    })
}

fn epochs(workers: usize, seed: u64) -> Result<Vec<(Vec<f32>, Vec<i64>)>> {
    let mixing = |samples| {
        let (images, labels): (Tensor, Tensor) = flodl::data::Collate::collate(samples)?;
        Ok(((images * Tensor::rand(&[], Default::default()))?, labels))
    };
    let loader = Loader::with_collate(noisy(), 5, mixing)?;
    let mut loader = loader.shuffle(seed).workers(workers).device(test_device());
    let batches = (0..2).flat_map(|_| loader.epoch());
    batches.map(|batch| batch.and_then(|(x, y)| Ok((x.to_vec()?, y.to_vec()?)))).collect()
}

#[test]
#[serial]
fn batches_depend_on_the_seed_and_the_epoch_alone() -> Result<()> {
    let next_draw = || Tensor::rand(&[], Default::default())?.item::<f32>();
    flodl::manual_seed(1)?;
    let (batches, after) = (epochs(1, 7)?, next_draw()?);
    flodl::manual_seed(1)?;
    assert_eq!(next_draw()?, after);
    for workers in [0, 2, 7, 100] {
        assert_eq!(epochs(workers, 7)?, batches);
    }
    assert_ne!(epochs(2, 8)?, batches);
    assert_ne!(batches[..5], batches[5..]);
    let mut seen: Vec<_> = batches[5..].iter().flat_map(|(_, labels)| labels.clone()).collect();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..23));
    Ok(())
}

#[test]
fn each_sample_and_epoch_has_random_numbers_of_its_own_whatever_the_batch() -> Result<()> {
    let draws = |batch_size, epoch| -> Result<Vec<f32>> {
        let dataset = from_fn(6, |_| Tensor::rand(&[], Default::default()));
        let mut loader = Loader::new(dataset, batch_size)?.seed(3);
        loader.set_epoch(epoch);
        Tensor::cat(&loader.epoch().collect::<Result<Vec<_>>>()?, 0)?.to_vec()
    };
    assert_eq!(draws(4, 1)?, draws(1, 1)?);
    let mut all = [draws(4, 0)?, draws(4, 1)?].concat();
    all.sort_by(f32::total_cmp);
    all.dedup();
    assert_eq!(all.len(), 12);
    Ok(())
}

#[test]
fn tuples_numbers_and_strings_are_collated_and_a_function_can_pad() -> Result<()> {
    let rows = SharedTensor::new(Tensor::eye(3, Default::default())?)?;
    let notes = from_fn(3, |index| Ok((index as f32 / 2.0, format!("#{index}"))));
    let mut loader = Loader::new((rows, notes), 2)?.drop_last(true);
    assert_eq!((loader.len(), loader.epoch().len()), (1, 1));
    let (rows, (halves, names)) = loader.epoch().next().unwrap()?;
    assert_eq!(rows.to_vec::<f32>()?, [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]);
    assert_eq!((halves.to_vec::<f32>()?, names), (vec![0.0, 0.5], vec!["#0".into(), "#1".into()]));

    let ragged = || from_fn(2, |index| Tensor::ones(&[index + 1], Default::default()));
    let stacked = Loader::new(ragged(), 2)?.epoch().next().unwrap();
    assert_fails(stacked, ErrorKind::Shape, &["samples [0, 1]"]);
    let mut padding = Loader::with_collate(ragged(), 2, |samples| {
        let lengths: Vec<_> = samples.iter().map(Tensor::numel).collect();
        let pad = |x: &Tensor| x.pad(&[0, 2 - x.numel() as isize], Pad::Constant(0.0));
        Ok((Tensor::stack(&samples.iter().map(pad).collect::<Result<Vec<_>>>()?, 0)?, lengths))
    })?;
    let (padded, lengths) = padding.epoch().next().unwrap()?;
    assert_eq!((padded.to_vec::<f32>()?, lengths), (vec![1.0, 0.0, 1.0, 1.0], vec![1, 2]));
    Ok(())
}

#[test]
fn an_error_or_a_panic_names_its_sample_and_the_epoch_goes_on() -> Result<()> {
    let faulty = from_fn(8, |index| match index {
        3 => Err(Error::new(ErrorKind::Format, "decode", "not a picture")),
        4 => panic!("out of film"),
        _ => Ok(index),
    });
    let mut epoch = Loader::new(faulty, 2)?.workers(1).epoch();
    assert_eq!(epoch.next().unwrap()?.to_vec::<i64>()?, [0, 1]);
    assert_fails(epoch.next().unwrap(), ErrorKind::Format, &["sample 3", "not a picture"]);
    assert_fails(epoch.next().unwrap(), ErrorKind::Panicked, &["sample 4", "out of film"]);
    assert_eq!(epoch.next().unwrap()?.to_vec::<i64>()?, [6, 7]);
    assert!(epoch.next().is_none());
    Ok(())
}

#[test]
fn senseless_loaders_are_errors() -> Result<()> {
    assert_fails(Loader::new(from_fn(1, Ok), 0), ErrorKind::InvalidArgument, &["zero"]);
    assert_eq!(Loader::new(from_fn(0, Ok), 1)?.epoch().count(), 0);
    let mut endless = Loader::new(from_fn(usize::MAX, Ok), 1)?.epoch();
    assert_fails(endless.next().unwrap(), ErrorKind::OutOfMemory, &[]);
    assert!(endless.next().is_none());
    let nowhere = Loader::new(from_fn(4, Ok), 1)?.device(Device::Cuda(99)).epoch().next();
    assert_fails(nowhere.unwrap(), ErrorKind::CudaUnavailable, &[]);
    let uneven = Loader::new((from_fn(2, Ok), from_fn(3, Ok)), 1)?.epoch().next();
    assert_fails(uneven.unwrap(), ErrorKind::Shape, &["2 and 3"]);
    Ok(())
}

#[test]
#[serial]
fn dropping_an_epoch_stops_its_threads_and_frees_everything() -> Result<()> {
    if child::ran_alone() {
        return Ok(());
    }
    let fetched = Arc::new(AtomicUsize::new(0));
    let count = fetched.clone();
    let dataset = from_fn(100_000, move |_| {
        count.fetch_add(1, SeqCst);
        Tensor::ones(&[1 << 14], Default::default())
    });
    let mut loader = Loader::new(dataset, 4)?.workers(3).prefetch(1).device(test_device());
    for taken in (0..3).cycle().take(60) {
        loader.epoch().take(taken).try_for_each(|batch| batch.map(drop))?;
        assert!(fetched.swap(0, SeqCst) <= 4 * (taken + 4));
    }
    drop(loader);
    assert_eq!(Arc::strong_count(&fetched), 1);
    if test_device().is_cuda() {
        cuda::synchronize(test_device())?;
        assert_eq!(cuda::memory_stats(test_device())?.allocated, 0);
    }
    Ok(())
}

#[test]
fn a_program_can_exit_in_the_middle_of_an_epoch() -> Result<()> {
    if !child::is_child() {
        for _ in 0..5 {
            let output = child::again().output()?;
            assert_eq!(output.status.code(), Some(7), "{}", child::text(&output));
        }
        return Ok(());
    }
    let dataset = from_fn(100_000, |_| Tensor::randn(&[1 << 16], Default::default()));
    let mut epoch =
        Loader::new(dataset, 8)?.workers(4).prefetch(1000).device(test_device()).epoch();
    epoch.next().unwrap()?;
    std::process::exit(7)
}

#[test]
fn a_workers_operations_keep_to_its_thread() -> Result<()> {
    if !child::is_child() {
        child::passes(&mut child::again());
        for variable in ["OMP_NUM_THREADS", "MKL_NUM_THREADS"] {
            child::passes(child::again().env(variable, "2"));
        }
        return Ok(());
    }
    assert_a_worker_starts_no_thread()?;
    flodl::backend::set_num_threads(3)?;
    assert_a_worker_starts_no_thread()
}

fn assert_a_worker_starts_no_thread() -> Result<()> {
    let threads = || -> Result<HashSet<_>> {
        std::fs::read_dir("/proc/self/task")?.map(|task| Ok(task?.file_name())).collect()
    };
    let dataset = from_fn(1, move |_| {
        let before = threads()?;
        let x = Tensor::ones(&[512, 512], Default::default())?;
        x.matmul(&x)?.exp()?;
        Ok((flodl::backend::num_threads()?, threads()?.difference(&before).count()))
    });
    let before = flodl::backend::num_threads()?;
    let (count, started) = Loader::new(dataset, 1)?.workers(1).epoch().next().unwrap()?;
    assert_eq!((count.item::<i64>()?, started.item::<i64>()?), (1, 0));
    assert_eq!(flodl::backend::num_threads()?, before);
    Ok(())
}

#[cuda_test]
fn an_upload_keeps_values_and_order_in_memory() -> Result<()> {
    let odd_ones = || -> Result<Vec<Tensor>> {
        let x = Tensor::arange(0, 24, 1, Default::default())?.reshape(&[2, 3, 2, 2])?;
        let z = Tensor::from_slice(&[Complex::new(1.0_f32, 2.0)], &[1])?.conj()?;
        let empty = x.narrow(0, 0, 0)?;
        Ok(vec![
            x.to_format(MemoryFormat::ChannelsLast)?,
            x.get(1)?,
            x.get((.., 1))?,
            x.gt(3)?,
            x.sum(..)?,
            z.imag()?,
            z,
            empty,
        ])
    };
    let mut loader =
        Loader::with_collate(from_fn(1, Ok), 1, move |_| odd_ones())?.device(test_device());
    let (uploaded, expected) = (loader.epoch().next().unwrap()?, odd_ones()?);
    assert_eq!(uploaded[0].strides(), expected[0].strides());
    for (uploaded, expected) in uploaded.iter().zip(&expected) {
        assert_eq!(uploaded.device(), test_device());
        assert_close(uploaded, expected);
    }
    Ok(())
}

#[cuda_test]
fn a_slow_loop_sees_each_batch_whole_and_holds_few() -> Result<()> {
    let numbered = from_fn(40, |index| Tensor::full(&[LEN], index, Default::default()));
    let mut loader = Loader::new(numbered, 1)?.workers(2).device(test_device());
    let seen = Tensor::zeros(&[40, LEN], test_device().into())?;
    let mut addresses = std::collections::HashSet::new();
    for (index, batch) in loader.epoch().enumerate() {
        let batch = batch?;
        flodl::testing::stall(&stalling::current()?, Duration::from_millis(10))?;
        seen.narrow(0, index as isize, 1)?.copy_(&batch)?;
        addresses.insert(batch.data_ptr());
    }
    for (index, row) in (0..).zip(seen.unbind(0)?) {
        assert_all(&row.to_vec()?, index);
    }
    assert!(addresses.len() <= 2 + 2 + 3 + 1, "{} blocks", addresses.len());
    Ok(())
}

#[cuda_test]
fn a_step_is_captured_beside_a_busy_loader() -> Result<()> {
    let step = matches_eager(|runner, net, optimizer| {
        let images =
            from_fn(400, |index| Ok((Tensor::randn(&[1, 8, 8], Default::default())?, index % 5)));
        for batch in Loader::new(images, 16)?.shuffle(1).workers(4).device(test_device()).epoch() {
            let (images, labels) = batch?;
            runner.run([&images, &labels], |[images, labels]| {
                net.learn(optimizer, [&random_flip(&random_crop(images, 8, 1)?, 0.5)?, labels])
            })?;
        }
        Ok(())
    })?;
    assert_graphs(&step, 1);
    Ok(())
}
