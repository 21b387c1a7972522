//! The stream race check. No stream is stalled here: its verdicts do not depend on timing.

use flodl::nn::BatchNorm2d;
use flodl::prelude::*;
use flodl::testing::{cuda_test, test_device, test_opts};
use flodl::{CudaEvent, CudaEventFlags, CudaStream, ErrorKind, cuda};

use crate::stalling::{assert_all, current, filled, stream};
use crate::{assert_fails, child};

/// Runs `test` with the check on, and a stream beside the default one.
pub fn checked(test: impl FnOnce(&CudaStream) -> Result<()>) -> Result<()> {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            cuda::set_check_streams(self.0);
        }
    }

    let _restore = Restore(cuda::is_checking_streams());
    cuda::set_check_streams(true);
    test(&stream()?)?;
    cuda::synchronize(test_device())
}

#[track_caller]
fn assert_races<T>(result: Result<T>, words: &[&str]) {
    assert_fails(result, ErrorKind::StreamRace, words);
}

#[cuda_test]
fn the_error_names_both_ops_streams_and_lines_and_the_op_does_not_run() -> Result<()> {
    checked(|side| {
        let (x, first) =
            (Tensor::ones(&[4], test_opts())?, format!("`ones` at {}:{}", file!(), line!()));
        let (race, second) =
            (side.scope(|| x.mul_(5)), format!("`mul_` at {}:{}", file!(), line!()));
        let side = format!("stream {:p}", side.as_raw());
        assert_races(race, &[&first, &second, &side, "the default stream", "writes f32[4]"]);
        assert_all(&x.to_vec()?, 1);
        Ok(())
    })
}

#[cuda_test]
fn the_variable_switches_it_on_from_the_first_tensor() -> Result<()> {
    if !child::is_child() {
        child::passes(child::again().env("FLODL_CHECK_STREAMS", "1"));
        return Ok(());
    }
    let x = filled(1)?;
    assert_races(stream()?.scope(|| x.exp()), &["`full`"]);
    Ok(())
}

#[cuda_test]
fn a_write_beside_a_read_races_and_two_reads_do_not() -> Result<()> {
    checked(|side| {
        let x = filled(1)?;
        let forked = side.fork(|| x.exp())?;
        x.tanh()?;
        assert_races(x.fill_(0), &["`exp`", "may still be reading"]);
        forked.join()?;
        x.fill_(0)
    })
}

#[cuda_test]
fn every_kind_of_wait_gives_an_order() -> Result<()> {
    type Wait = fn(&CudaEvent, &CudaStream, &Tensor) -> Result<()>;
    let waits: [Wait; 10] = [
        |event, _, _| current()?.wait_event(event),
        |_, side, _| current()?.wait_stream(side),
        |event, _, _| event.synchronize(),
        |event, _, _| (0..).find_map(|_| event.is_complete().then_some(Ok(()))).unwrap(),
        |_, side, _| side.synchronize(),
        |_, side, _| pollster::block_on(side.completion()),
        |_, _, _| cuda::synchronize(test_device()),
        |_, side, x| side.scope(|| x.sum(..)?.item::<f32>()).map(drop),
        |_, side, x| side.scope(|| x.download::<f32>())?.wait().map(drop),
        |event, _, _| {
            let between = stream()?;
            between.wait_event(event)?;
            current()?.wait_stream(&between)
        },
    ];
    checked(|side| {
        let event = CudaEvent::new(CudaEventFlags::DisableTiming)?;
        waits.into_iter().try_for_each(|wait| {
            // This record is too early to order anything.
            event.record_on(side)?;
            let x = side.scope(|| filled(1))?;
            current()?.wait_event(&event)?;
            assert_races(x.add_(1), &[]);
            event.record_on(side)?;
            wait(&event, side, &x)?;
            x.add_(1)
        })
    })
}

#[cuda_test]
fn views_race_only_where_their_elements_meet() -> Result<()> {
    checked(|side| {
        let matrix = Tensor::zeros(&[100, 8], test_opts())?;
        let forked = side.fork(|| matrix.narrow(1, 0, 4)?.fill_(1))?;
        matrix.narrow(1, 4, 4)?.fill_(2)?;
        matrix.transpose(0, 1)?.zeros_like()?;
        assert_races(matrix.select(1, 3)?.sum(..), &["`fill_`"]);
        assert_races(matrix.select(0, 99)?.to_vec::<f32>(), &["`to_vec`"]);
        forked.join()
    })
}

#[cuda_test]
fn the_backward_pass_is_seen() -> Result<()> {
    checked(|side| {
        let leaf = filled(1)?.with_grad()?;
        let loss = || leaf.square()?.sum(..);
        side.wait_stream(&current()?)?;
        loss()?.backward()?;
        let grad = leaf.grad().unwrap();
        assert_races(side.scope(|| grad.exp()), &["`backward`", "may still be writing"]);

        let _reading = side.fork(|| grad.exp())?;
        let refused =
            assert_fails(loss()?.backward(), ErrorKind::StreamRace, &["add_.Tensor", "`exp`"]);
        assert_eq!(refused.op(), "backward");
        Ok(())
    })
}

#[cuda_test]
fn a_backward_pass_over_two_streams_is_ordered_by_libtorch() -> Result<()> {
    checked(|side| {
        let leaf = filled(1)?.with_grad()?;
        let forked = side.fork(|| &leaf * 2)?;
        ((&leaf * 3)? * forked.join())?.sum(..)?.backward()?;
        assert_all(&leaf.grad().unwrap().to_vec()?, 12);
        Ok(())
    })
}

#[cuda_test]
fn batch_norm_writes_its_statistics_only_in_training() -> Result<()> {
    checked(|side| {
        let (layer, x) = (BatchNorm2d::new(2)?, Tensor::randn(&[4, 2, 3, 3], test_opts())?);
        layer.move_to(test_device())?;
        layer.eval();
        let _other = side.fork(|| layer.forward(&x))?;
        layer.forward(&x)?;
        layer.train();
        assert_races(layer.forward(&x), &["batch_norm", "writes f32[2]"]);
        Ok(())
    })
}

#[cuda_test]
fn a_replay_is_seen() -> Result<()> {
    checked(|side| {
        let (mut step, total) = (CompiledStep::new(), filled(0)?);
        let mut run = || step.run([], |[]| total.add_(1));
        (0..5).try_for_each(|_| run())?;
        side.wait_stream(&current()?)?;
        run()?;
        assert_races(side.scope(|| total.exp()), &["\"replay\""]);
        let _reading = side.fork(|| total.exp())?;
        assert_races(run(), &["\"replay\"", "`exp`"]);
        Ok(())
    })
}

#[cuda_test]
fn an_optimizer_only_reads_the_gradients() -> Result<()> {
    checked(|side| {
        let weight = flodl::Parameter::new(filled(1)?)?;
        weight.sum(..)?.backward()?;
        let _norm = side.fork(|| weight.grad().unwrap().square())?;
        flodl::optim::AdamW::new([weight], 0.1)?.step()
    })
}

#[cuda_test]
fn work_that_happens_to_have_finished_still_races() -> Result<()> {
    checked(|_| {
        let x = filled(1)?;
        let side = stream()?;
        side.wait_stream(&current()?)?;
        drop(side.scope(|| x.fill_(2).and_then(|()| x.download::<f32>()))?);
        drop(side);
        std::thread::sleep(crate::stalling::PAUSE);
        // Both pools look at whether what they have is idle.
        let _reused = (stream()?, cuda::PinnedBuffer::<f32>::new(x.numel())?);
        assert_races(x.exp(), &["`fill_`"]);
        Ok(())
    })
}
