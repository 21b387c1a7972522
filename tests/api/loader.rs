//! Batches from tensors.

use flodl::data::{TensorLoader, pad_batch};
use flodl::testing::test_device;
use flodl::{Device, ErrorKind, Result, Tensor};
use serial_test::serial;

use crate::{assert_fails, tensor};

const SAMPLES: [i64; 10] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];

fn loader(batch_size: usize) -> Result<TensorLoader<Tensor>> {
    TensorLoader::new(tensor(&SAMPLES, &[10]), batch_size)
}

fn epoch(loader: &mut TensorLoader<Tensor>) -> Result<Vec<Vec<i64>>> {
    loader.epoch().map(|batch| batch?.to_vec()).collect()
}

#[test]
#[serial]
fn batches_come_in_order_with_a_short_last_one_unless_it_is_dropped() -> Result<()> {
    assert_eq!(epoch(&mut loader(4)?)?, [&SAMPLES[..4], &SAMPLES[4..8], &SAMPLES[8..]]);
    assert_eq!(epoch(&mut loader(4)?.drop_last(true))?, [&SAMPLES[..4], &SAMPLES[4..8]]);
    assert_eq!(epoch(&mut loader(usize::MAX)?)?, [SAMPLES]);
    assert_eq!((loader(4)?.len(), loader(11)?.drop_last(true).is_empty()), (3, true));
    assert_eq!(TensorLoader::new(tensor::<i64>(&[], &[0]), 4)?.epoch().count(), 0);
    Ok(())
}

#[test]
#[serial]
fn a_shuffle_depends_on_the_seed_and_the_epoch_alone() -> Result<()> {
    let mut shuffled = loader(3)?.shuffle(5);
    let (first, second) = (epoch(&mut shuffled)?.concat(), epoch(&mut shuffled)?.concat());
    assert_ne!(first, second);
    assert_ne!(first, epoch(&mut loader(3)?.shuffle(6))?.concat());

    let mut resumed = loader(7)?.shuffle(5);
    resumed.set_epoch(1);
    assert_eq!(epoch(&mut resumed)?.concat(), second);

    let mut sorted = first;
    sorted.sort();
    assert_eq!(sorted, SAMPLES);
    Ok(())
}

#[test]
#[serial]
fn samples_keep_their_labels_and_batches_are_copies() -> Result<()> {
    let (inputs, labels) = (tensor(&SAMPLES, &[10, 1]), Tensor::from_slice(&SAMPLES, &[10])?);
    for batch in TensorLoader::new((inputs.clone(), labels), 4)?.shuffle(1).epoch() {
        let (inputs, labels) = batch?;
        assert_eq!((inputs.device(), labels.device()), (test_device(), Device::Cpu));
        assert_eq!(inputs.to_vec::<i64>()?, labels.to_vec::<i64>()?);
        inputs.fill_(-1)?;
    }
    assert_eq!(inputs.to_vec::<i64>()?, SAMPLES);
    Ok(())
}

#[test]
#[serial]
fn unequal_lengths_and_empty_batches_are_refused() {
    let uneven = (tensor(&SAMPLES, &[10]), tensor(&SAMPLES, &[5, 2]));
    assert_fails(TensorLoader::new(uneven, 2), ErrorKind::Shape, &["[10]", "[5, 2]"]);
    assert_fails(TensorLoader::new(tensor(&[1], &[]), 2), ErrorKind::Shape, &[]);
    assert_fails(loader(0), ErrorKind::InvalidArgument, &["zero"]);
}

#[test]
fn only_sequences_of_like_entries_are_padded() {
    let zeros = |shape: &[usize]| Tensor::zeros(shape, Default::default()).unwrap();
    let padded =
        |shapes: &[&[usize]]| pad_batch(&Vec::from_iter(shapes.iter().copied().map(zeros)), 1.0);
    assert_eq!(padded(&[&[0, 3], &[2, 3]]).unwrap().shape(), [2, 2, 3]);
    for shapes in [&[&[2, 3][..], &[2, 1]][..], &[&[]], &[]] {
        crate::assert_fails(padded(shapes), flodl::ErrorKind::Shape, &["first axis"]);
    }
}
