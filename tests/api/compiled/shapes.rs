//! Steps whose inputs have many shapes.

use flodl::prelude::*;
use flodl::testing::{assert_close_within, test_opts};
use serial_test::serial;

use crate::trainee::{matches_eager, new_step};

fn count_ones(step: &mut CompiledStep, sizes: impl IntoIterator<Item = usize>) -> Result<()> {
    sizes.into_iter().try_for_each(|size| {
        let total = step.run([&Tensor::ones(&[size], test_opts())?], |[x]| x.sum(..))?;
        assert_eq!(total.item::<f32>()?, size as f32);
        Ok(())
    })
}

fn in_turn(sizes: std::ops::Range<usize>, rounds: usize) -> impl Iterator<Item = usize> {
    std::iter::repeat_n(sizes, rounds).flatten()
}

#[test]
#[serial]
fn each_of_sixty_shapes_gets_one_graph() -> Result<()> {
    let mut step = new_step().fuse(false);
    count_ones(&mut step, in_turn(1..61, 20))?;
    let before = step.stats();
    count_ones(&mut step, in_turn(1..61, 2))?;
    assert_eq!((step.stats().captures, step.stats().replays - before.replays), (60, 120));
    assert!(step.eager_reasons().is_empty(), "{step:?}");
    Ok(())
}

#[test]
#[serial]
fn training_on_many_batch_sizes_has_the_bits_of_eager_training() -> Result<()> {
    let step = matches_eager(|runner, net, optimizer| {
        in_turn(2..8, 12).try_for_each(|size| runner.train(net, optimizer, 1, size))
    })?;
    assert!(step.eager_reasons().is_empty() && step.stats().captures == 6, "{step:?}");
    Ok(())
}

#[test]
#[serial]
fn kernels_that_are_compiled_in_the_background_serve_each_shape() -> Result<()> {
    let (function, mut step) =
        (|[x]: [&Tensor; 1]| (x.tanh()? * 3)?.softmax(-1)?.sin()?.sum(0), new_step());
    for rows in in_turn(3..15, 20) {
        let x = Tensor::randn(&[rows, 8], test_opts())?;
        assert_close_within(&step.run([&x], function)?, &function([&x])?, 1e-5, 1e-5);
    }
    assert_eq!(step.stats().captures, 12);
    assert!(!step.explain().contains("nothing is fused"), "{}", step.explain());
    Ok(())
}

#[test]
#[serial]
fn more_shapes_than_graphs_do_not_thrash() -> Result<()> {
    let mut step = new_step().fuse(false).max_graphs(4);
    count_ones(&mut step, in_turn(1..7, 100))?;
    assert_eq!(step.stats().captures, 4);
    assert!(step.stats().replays > 500 && step.eager_reasons().is_empty(), "{step:?}");
    Ok(())
}

#[test]
#[serial]
fn idle_graphs_make_way_one_at_a_time() -> Result<()> {
    let mut step = new_step().fuse(false).max_graphs(4);
    count_ones(&mut step, in_turn(1..5, 20))?;
    count_ones(&mut step, in_turn(4..7, 50))?;
    assert_eq!(step.stats().captures, 6);
    // The two that were idle for longest have gone, and the third has not.
    let has_graph = |size| step.explain().contains(&format!("a graph for [[{size}]]"));
    assert_eq!([1, 2, 3, 4, 5, 6].map(has_graph), [false, false, true, true, true, true]);
    Ok(())
}

#[test]
#[serial]
fn shapes_that_never_come_again_are_not_compiled() -> Result<()> {
    let mut step = new_step();
    count_ones(&mut step, 1..1000)?;
    assert_eq!((step.stats().captures, step.eager_reasons().len()), (0, 0));
    // Only a step that is recorded has a reason to give.
    let (x, before) = (Tensor::ones(&[1000], test_opts())?, step.stats());
    (0..2).try_for_each(|_| step.run([&x], |[x]| x.sum(..)?.item::<f32>().map(drop)))?;
    assert!(step.eager_reasons().is_empty() && step.stats().eager == before.eager + 2, "{step:?}");
    Ok(())
}
