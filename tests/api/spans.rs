//! Spans and their timer.

use std::cell::RefCell;
use std::panic::catch_unwind;
use std::time::Duration;

use flodl::prelude::*;
use flodl::profile::{SpanTable, SpanTimer, span};
use flodl::testing::{cuda_test, stall, test_device, test_opts};
use flodl::{Error, ErrorKind};

use crate::stalling::{MS, PAUSE, current, nap, stream};
use crate::trainee::{assert_graphs, batch, matches_eager};

fn calls(table: &SpanTable) -> Vec<String> {
    table.rows.iter().map(|row| format!("{} {}", row.path.join("/"), row.calls)).collect()
}

#[test]
fn spans_nest_and_only_those_that_end_well_under_a_timer_count() -> Result<()> {
    let nothing = || Ok(());
    span("early", nothing)?;
    let timer = SpanTimer::start(Device::Cpu)?;
    for _ in 0..3 {
        span("step", || span("forward", || nap(2 * MS)))?;
        span("forward", nothing)?;
    }
    span("step", || span("late", nothing))?;
    assert!(span("failing", || Err::<(), _>(Error::new(ErrorKind::Other, "f", ""))).is_err());
    assert!(catch_unwind(|| span::<()>("panicking", || panic!("inside"))).is_err());
    std::thread::spawn(move || span("elsewhere", nothing)).join().unwrap()?;

    let table = timer.take()?;
    assert_eq!(calls(&table), ["step 4", "step/forward 3", "step/late 1", "forward 3"]);
    assert!(table.rows[1].median >= 2 * MS && table.rows[0].total >= table.rows[1].total);
    span("after", nothing)?;
    assert_eq!(calls(&timer.finish()?), ["after 1"]);
    Ok(())
}

#[test]
fn endless_names_share_one_row() -> Result<()> {
    let timer = SpanTimer::start(Device::Cpu)?;
    let step = |step| span(&format!("step\0{step}"), || span("forward", || Ok(())));
    span("epoch", || (0..5000).try_for_each(step))?;
    let table = timer.finish()?;
    assert_eq!(
        (table.rows.len(), calls(&table).pop().unwrap()),
        (1002, "epoch/(others) 4500".into())
    );
    Ok(())
}

#[test]
fn shares_add_up_while_the_outer_span_is_still_open() -> Result<()> {
    let timer = SpanTimer::start(Device::Cpu)?;
    let table = span("epoch", || span("step", || nap(MS)).and_then(|()| timer.table()))?;
    assert!(table.to_string().ends_with(" 100.0%"), "{table}");
    Ok(())
}

#[test]
fn a_thread_can_use_spans_as_it_ends() {
    struct Farewell(Option<SpanTimer>);
    impl Drop for Farewell {
        fn drop(&mut self) {
            span("farewell", || Ok(())).unwrap();
            self.0.take().unwrap().finish().unwrap();
        }
    }
    thread_local!(static LAST: RefCell<Farewell> = const { RefCell::new(Farewell(None)) });

    let work = || {
        LAST.with_borrow_mut(|last| last.0 = SpanTimer::start(Device::Cpu).ok());
        span("work", || Ok(()))
    };
    assert!(std::thread::spawn(work).join().unwrap().is_ok());
}

#[cuda_test]
fn a_span_is_timed_on_its_own_stream_and_reading_does_not_wait() -> Result<()> {
    let (side, timer) = (stream()?, SpanTimer::start(test_device())?);
    side.scope(|| span("warm", || stall(&side, Duration::ZERO)))?;
    side.synchronize()?;
    timer.take()?;
    span("idle", || Ok(()))?;
    side.scope(|| span("stalled", || stall(&side, PAUSE)))?;
    span("beside", || Ok(()))?;
    assert!(timer.table()?.rows.iter().all(|row| row.path != ["stalled"]) && !side.is_complete());
    let rows = timer.finish()?.rows;
    assert!(
        rows[1].total > PAUSE / 2 && rows[1].host < PAUSE / 2 && rows[2].total < PAUSE / 2,
        "{rows:?}"
    );
    Ok(())
}

#[cuda_test]
fn each_replay_has_its_own_times_however_far_the_host_is_ahead() -> Result<()> {
    let (x, mut step) = (Tensor::ones(&[4], test_opts())?, CompiledStep::new());
    let mut run = || {
        step.run([&x], |[x]| {
            span("short", || stall(&current()?, MS))?;
            span("long", || span("inner", || stall(&current()?, 4 * MS)).and(x.exp()))
        })
    };
    // The graph is captured before any timer exists.
    (0..5).try_for_each(|_| run().map(drop))?;
    let timer = SpanTimer::start(test_device())?;
    stall(&current()?, PAUSE)?;
    (0..6).try_for_each(|_| span("step", &mut run).map(drop))?;
    assert!(timer.table()?.rows.is_empty(), "the host waited for the GPU");
    let table = timer.finish()?;
    assert_eq!(calls(&table), ["step 6", "step/short 6", "step/long 6", "step/long/inner 6"]);
    let [whole, short, long, inner] = [0, 1, 2, 3].map(|at| table.rows[at].total.as_secs_f64());
    assert!(
        (3.6..4.4).contains(&(inner / short)) && inner < long && short + long <= whole,
        "{table}"
    );
    assert_eq!(table.rows[1].host, Duration::ZERO);
    run()?;
    assert_graphs(&step, 1);
    Ok(())
}

#[cuda_test]
fn timed_and_untimed_replays_have_the_bits_of_eager_steps() -> Result<()> {
    let step = matches_eager(|runner, net, optimizer| {
        for timed in [true, false, true] {
            let timer = timed.then(|| SpanTimer::start(test_device())).transpose()?;
            for _ in 0..7 {
                runner.run(batch(8)?.each_ref(), |batch| {
                    span("empty", || Ok(()))?;
                    optimizer.zero_grad();
                    let loss = span("forward", || net.loss(batch))?;
                    span("backward", || loss.backward())?;
                    span("optimizer", || optimizer.step()).map(|()| loss)
                })?;
            }
            if let Some(timer) = timer {
                assert_eq!(
                    calls(&timer.finish()?),
                    ["empty 7", "forward 7", "backward 7", "optimizer 7"]
                );
            }
        }
        Ok(())
    })?;
    assert_graphs(&step, 1);
    Ok(())
}

#[cuda_test]
fn spans_beyond_what_can_wait_are_counted_without_a_time() -> Result<()> {
    let (x, mut step) = (Tensor::ones(&[4], test_opts())?, CompiledStep::new());
    let mut run =
        || step.run([&x], |[x]| (0..3000).try_for_each(|_| span("tiny", || Ok(()))).and(x.exp()));
    (0..4).try_for_each(|_| run().map(drop))?;
    let timer = SpanTimer::start(test_device())?;
    run()?;
    current()?.synchronize()?;
    stall(&current()?, 5 * PAUSE)?;
    (0..5).try_for_each(|_| run().map(drop))?;
    let row = timer.finish()?.rows.remove(0);
    assert_eq!((row.calls, row.timed), (18_000, 9000));
    Ok(())
}
