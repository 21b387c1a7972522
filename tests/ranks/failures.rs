//! What the other ranks are told when one fails.

use std::time::Duration;

use flodl::distributed::{DataParallel, Group, GroupBuilder};
use flodl::nn::Linear;
use flodl::prelude::*;
use flodl::{Error, ErrorKind, Reduce};

use crate::assert_fails;
use crate::spawn::{signal_self, unlaunched};

const FOUR: [(usize, usize); 4] = [(0, 4), (1, 4), (2, 4), (3, 4)];

/// The victim fails after one good collective. The others' next is an error with these words, as is any
/// after that.
fn fail(victim: usize, how: impl FnOnce(Group), words: &[&str]) -> Result<()> {
    unlaunched(&FOUR, Some(victim), |builder| {
        let (group, x) = (builder.join()?, Tensor::ones(&[1000], Default::default())?);
        group.all_reduce(&x, Reduce::Sum)?;
        group.barrier()?;
        if group.rank() == victim {
            // Or the others might still be in the barrier.
            std::thread::sleep(Duration::from_millis(300));
            how(group);
            return Ok(());
        }
        assert_fails(group.all_reduce(&x, Reduce::Sum), ErrorKind::Distributed, words);
        assert_fails(group.barrier(), ErrorKind::Distributed, words);
        assert_eq!(x.sum(..)?.item::<f32>()?, 1000.0);
        Ok(())
    })
}

#[test]
fn a_killed_rank_is_named() -> Result<()> {
    fail(2, |_| signal_self(libc::SIGKILL), &["no sign of life from rank 2"])
}

#[test]
fn a_killed_rank_0_is_named() -> Result<()> {
    fail(0, |_| signal_self(libc::SIGKILL), &["rank 0", "has exited"])
}

#[test]
fn a_frozen_rank_is_named() -> Result<()> {
    fail(3, |_group| signal_self(libc::SIGSTOP), &["no sign of life from rank 3"])
}

#[test]
fn a_frozen_rank_0_is_named() -> Result<()> {
    fail(0, |_group| signal_self(libc::SIGSTOP), &["rank 0", "frozen"])
}

#[test]
fn a_stalled_rank_is_named() -> Result<()> {
    fail(1, |_group| std::thread::sleep(Duration::from_secs(60)), &["rank 1 stalled", "4s"])
}

#[test]
fn a_rank_that_ends_early_is_named() -> Result<()> {
    fail(1, drop, &["rank 1 left"])
}

#[test]
fn a_backward_pass_that_fails_on_one_rank_ends_all_and_changes_no_gradient() -> Result<()> {
    unlaunched(&[(0, 2), (1, 2)], None, |builder| {
        let (group, layer) = (builder.join()?, Linear::new(2, 2)?);
        let parallel = DataParallel::new(&layer, &group)?;
        let loss = layer.forward(&Tensor::ones(&[3, 2], Default::default())?)?.sum(..)?;
        if group.rank() == 1 {
            loss.register_hook(|_| Err(Error::new(ErrorKind::Other, "hook", "out of luck")))?;
            assert_fails(parallel.backward(&loss, 3), ErrorKind::Other, &["out of luck"]);
        } else {
            assert_fails(
                parallel.backward(&loss, 3),
                ErrorKind::Distributed,
                &["rank 1 failed: out of luck"],
            );
            assert_eq!(layer.parameters()[1].grad().unwrap().to_vec::<f32>()?, [3.0, 3.0]);
        }
        Ok(())
    })
}

fn refused(words: &'static [&'static str]) -> impl FnOnce(GroupBuilder) -> Result<()> {
    move |builder| {
        assert_fails(builder.join(), ErrorKind::Distributed, words);
        Ok(())
    }
}

#[test]
fn ranks_that_never_join_are_named() -> Result<()> {
    unlaunched(&[(0, 4), (2, 4)], None, refused(&["ranks 1, 3 did not join within 4s"]))
}

#[test]
fn a_rank_0_that_never_joins_is_named() -> Result<()> {
    unlaunched(&[(1, 2)], None, refused(&["rank 0 (at 127.0.0.1:", "not there within 4s"]))
}

#[test]
fn a_rank_that_is_there_twice_is_named() -> Result<()> {
    unlaunched(&[(0, 3), (1, 3), (1, 3)], None, refused(&["two processes are rank 1"]))
}

#[test]
fn world_sizes_that_differ_are_named() -> Result<()> {
    unlaunched(&[(0, 2), (1, 3)], None, refused(&["WORLD_SIZE"]))
}
