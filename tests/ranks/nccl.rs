//! NCCL, which takes no two ranks on one GPU.

use flodl::distributed::{Backend, DataParallel};
use flodl::prelude::*;
use flodl::testing::{assert_close, cuda_test, stall, test_opts};
use flodl::{CudaStream, Reduce};

use crate::collectives::check_each;
use crate::spawn::on_ranks;
use crate::training::Run;

#[cuda_test]
fn each_collective_works_and_is_ordered_on_the_current_stream() -> Result<()> {
    on_ranks(&[1], |group| {
        assert_eq!(group.backend(), Some(Backend::Nccl));
        check_each(group)?;
        let (side, x) = (CudaStream::new(group.device())?, Tensor::zeros(&[1 << 16], test_opts())?);
        // The first round loads kernels and allocates, which can synchronise.
        for (round, pause) in [(1, 0), (2, 500)] {
            let forked = side.fork(|| {
                stall(&side, std::time::Duration::from_millis(pause))?;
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
