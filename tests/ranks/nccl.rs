//! NCCL, with one rank and with two that share a GPU.

use std::time::Duration;

use flodl::distributed::{Backend, DataParallel, Group};
use flodl::optim::AdamW;
use flodl::prelude::*;
use flodl::testing::{assert_close, assert_close_within, cuda_test, stall, test_device, test_opts};
use flodl::{CudaStream, ErrorKind, Reduce};

use crate::assert_fails;
use crate::collectives::check_each;
use crate::sharded::{self, Model, SHARDINGS};
use crate::spawn::{on_ranks, on_ranks_with, signal_self, unlaunched};
use crate::training::{Net, Run, points};

fn on_two_ranks(test: impl FnOnce(&Group) -> Result<()>) -> Result<()> {
    on_ranks_with(&[2], &[("FLODL_SHARE_GPUS", "1")], |group| {
        assert_eq!(group.backend(), Some(Backend::Nccl));
        test(group)
    })
}

#[cuda_test]
fn two_ranks_run_each_collective_also_in_a_subgroup() -> Result<()> {
    on_two_ranks(|group| {
        check_each(group)?;
        let own = Tensor::full(&[2], group.rank(), test_opts())?;
        assert_eq!(group.split(0)?.all_to_all(&own)?.to_vec::<f32>()?, [0.0, 1.0]);
        Ok(())
    })
}

#[cuda_test]
fn two_ranks_replay_a_data_parallel_step() -> Result<()> {
    on_two_ranks(|group| {
        let mut run = Run::new(group.rank(), 2)?;
        let parallel = DataParallel::new(&run.net, group)?.bucket_bytes(100);
        let step = run.train(40, |loss, samples| parallel.backward(loss, samples), |_| Ok(()))?;
        assert!(step.eager_reasons().is_empty() && step.stats().replays > 20, "{step:?}");
        run.assert_as_alone(group)
    })
}

#[cuda_test]
fn two_ranks_agree_while_one_replays_and_the_other_meets_new_shapes() -> Result<()> {
    let train = |ranks: Option<&Group>| -> Result<_> {
        let (net, all, mut step) = (Net::new(0)?, points(20)?, CompiledStep::new());
        let parallel = ranks
            .map(|group| DataParallel::new(&net, group))
            .transpose()?
            .map(|own| own.bucket_bytes(100));
        let mut optimizer = AdamW::new(net.parameters(), 1e-2)?;
        for extra in (0..36).map(|number| 1 + number * number % 7) {
            let (start, rows) =
                ranks.map_or((0, 8 + extra), |own| [(0, 8), (8, extra)][own.rank()]);
            step.run([&all.narrow(0, start, rows)?.copy()?], |[x]| {
                optimizer.zero_grad();
                let loss = net.loss(x)?;
                parallel
                    .as_ref()
                    .map_or_else(|| loss.backward(), |own| own.backward(&loss, x.size(0)?))?;
                optimizer.step()
            })?;
        }
        assert!(step.eager_reasons().is_empty() && step.stats().replays > 8, "{step:?}");
        Ok(net.parameters())
    };
    on_two_ranks(|group| {
        for (ours, alone) in train(Some(group))?.iter().zip(train(None)?) {
            assert_close_within(ours, &alone, 0.0, 1e-5);
        }
        Ok(())
    })
}

#[cuda_test]
fn two_ranks_are_ended_by_a_replay_that_only_one_makes() -> Result<()> {
    unlaunched(&[(0, 2), (1, 2)], None, |builder| {
        let group = builder.device(test_device()).timeout(Duration::from_secs(120)).join()?;
        let (x, mut step) = (Tensor::ones(&[1024], test_opts())?, CompiledStep::new());
        let mut take = || step.run([&x], |[x]| group.all_reduce(x, Reduce::Sum)).map(drop);
        (0..10).try_for_each(|_| take())?;
        let extra = if group.rank() == 0 { take() } else { Ok(()) };
        assert_fails(extra.and_then(|()| group.barrier()), ErrorKind::Distributed, &["disagree"]);
        assert_fails(group.barrier(), ErrorKind::Distributed, &["disagree"]);
        Ok(())
    })
}

/// Rank 1 fails while rank 0's GPU waits for it in a replay.
fn fail_in_a_replay(how: fn(), words: &str) -> Result<()> {
    unlaunched(&[(0, 2), (1, 2)], Some(1), |builder| {
        let group = builder.device(test_device()).timeout(Duration::from_secs(25)).join()?;
        let (x, mut step) = (Tensor::ones(&[1024], test_opts())?, CompiledStep::new());
        let mut take = || {
            step.run([&x], |[x]| group.all_reduce(&x.abs()?, Reduce::Sum)?.sum(..))?.item::<f32>()
        };
        for _ in 0..10 {
            assert_eq!((take()?, group.backend()), (2048.0, Some(Backend::Nccl)));
        }
        if group.rank() == 1 {
            std::thread::sleep(Duration::from_secs(1));
            how();
        }
        assert_fails(take().and_then(|_| take()), ErrorKind::Distributed, &[words]);
        assert_eq!(x.sum(..)?.item::<f32>()?, 1024.0);
        Ok(())
    })
}

#[cuda_test]
fn two_ranks_of_which_one_is_killed_in_a_replay() -> Result<()> {
    fail_in_a_replay(|| signal_self(libc::SIGKILL), "no sign of life from rank 1")
}

#[cuda_test]
fn two_ranks_of_which_one_stalls_in_a_replay() -> Result<()> {
    fail_in_a_replay(|| std::thread::sleep(Duration::from_secs(120)), "rank 1 stalled")
}

fn train_sharded(group: &Group, is_compiled: bool) -> Result<()> {
    SHARDINGS.into_iter().try_for_each(|sharding| {
        let mut run = sharded::Run::new(Model::sharded(group, sharding)?, group.rank(), 2)?;
        run.model.freeze_prefix("spare")?;
        let mut step = CompiledStep::new().enabled(is_compiled);
        run.train(20, &mut step, |_| Ok(()))?;
        assert!(!is_compiled || step.stats().replays > 5, "{step:?}");
        sharded::assert_as_alone(&run.model.unshard(group.device())?, 20)
    })
}

#[cuda_test]
fn two_ranks_train_a_sharded_model() -> Result<()> {
    on_two_ranks(|group| train_sharded(group, false))
}

#[cuda_test]
fn two_ranks_replay_a_sharded_step() -> Result<()> {
    on_two_ranks(|group| train_sharded(group, true))
}

#[cuda_test]
fn each_collective_works_and_is_ordered_on_the_current_stream() -> Result<()> {
    on_ranks(&[1], |group| {
        assert_eq!(group.backend(), Some(Backend::Nccl));
        check_each(group)?;
        let (side, x) = (CudaStream::new(group.device())?, Tensor::zeros(&[1 << 16], test_opts())?);
        // The first round loads kernels and allocates, which can synchronise.
        for (round, pause) in [(1, 0), (2, 500)] {
            let forked = side.fork(|| {
                stall(&side, Duration::from_millis(pause))?;
                x.fill_(round)?;
                group.all_gather(&x)? + 1
            })?;
            assert!(pause == 0 || !forked.is_complete(), "the host waited");
            assert_close(&forked.join()?.get(0)?, &x.full_like(round + 1)?);
            flodl::cuda::synchronize(group.device())?;
        }
        Ok(())
    })
}

#[cuda_test]
fn a_step_with_collectives_is_replayed() -> Result<()> {
    on_ranks(&[1], |group| {
        let mut run = Run::new(0, 1)?;
        let parallel = DataParallel::new(&run.net, group)?.bucket_bytes(100);
        let step = run.train(40, |loss, samples| parallel.backward(loss, samples), |_| Ok(()))?;
        assert!(step.eager_reasons().is_empty() && step.stats().replays > 20, "{step:?}");
        run.assert_as_alone(group)?;

        let mut step = CompiledStep::new();
        for _ in 0..8 {
            let x = Tensor::randn(&[64], test_opts())?;
            let result =
                step.run([&x], |[x]| group.all_gather(&group.reduce_scatter(x, Reduce::Mean)?))?;
            assert_close(&result.get(0)?, &x);
        }
        assert!(step.eager_reasons().is_empty() && step.stats().replays > 2, "{step:?}");
        Ok(())
    })
}

#[cuda_test]
fn ranks_that_share_a_gpu_use_gloo_and_their_step_says_why_it_is_eager() -> Result<()> {
    on_ranks(&[flodl::cuda::device_count() + 1], |group| {
        assert_eq!(group.backend(), Some(Backend::Gloo));
        let mut run = Run::new(group.rank(), group.size())?;
        let parallel = DataParallel::new(&run.net, group)?;
        let step = run.train(20, |loss, samples| parallel.backward(loss, samples), |_| Ok(()))?;
        assert!(format!("{:?}", step.eager_reasons()).contains("Gloo"), "{step:?}");
        run.assert_as_alone(group)
    })
}
