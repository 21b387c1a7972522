//! The kernel benchmark. A stall is work whose length is known.

use std::cell::RefCell;
use std::time::Duration;

use flodl::prelude::*;
use flodl::profile::{Bench, time};
use flodl::testing::{cuda_test, stall, test_device, test_opts};
use flodl::{Error, ErrorKind};
use serial_test::serial;

use crate::assert_fails;
use crate::stalling::{MS, current, nap};

fn quick(device: Device) -> Bench {
    Bench::new(device).time_limit(150 * MS)
}

#[test]
fn on_the_cpu_it_uses_the_hosts_clock_and_says_so() -> Result<()> {
    let timing = quick(Device::Cpu).run(|| nap(2 * MS))?;
    assert!(timing.percentile(0.0) >= 2 * MS && timing.percentile(100.0) >= timing.median());
    assert!(timing.to_string().contains("by the host's clock") && !timing.hides_launches);
    Ok(())
}

#[test]
fn it_stops_at_the_time_limit_with_six_samples_and_passes_errors_on() -> Result<()> {
    let timing = Bench::new(Device::Cpu).time_limit(Duration::ZERO).run(|| Ok(()))?;
    assert_eq!((timing.samples(), timing.is_steady), (6, false));
    assert!(timing.to_string().contains("not steady"));
    let lax = Bench::new(Device::Cpu).time_limit(Duration::MAX).precision(10.0);
    assert!(lax.run(|| nap(MS))?.is_steady);

    let failing = time(Device::Cpu, || Err::<(), _>(Error::new(ErrorKind::Io, "read", "gone")));
    assert_fails(failing, ErrorKind::Io, &["gone"]);
    assert_fails(time(Device::Cuda(99), || Ok(())), ErrorKind::CudaUnavailable, &[]);
    Ok(())
}

#[test]
fn variants_take_turns_in_changing_order() -> Result<()> {
    let calls = RefCell::new(String::new());
    let work = |name, length| {
        calls.borrow_mut().push(name);
        nap(length)
    };
    let bench = Bench::new(Device::Cpu).time_limit(Duration::ZERO);
    let comparison =
        bench.variant("a", || work('a', MS)).variant("b", || work('b', 40 * MS)).compare()?;
    assert!(calls.borrow().ends_with("baabbaabbaab"), "{calls:?}");
    let [first, second] = [0, 1].map(|at| comparison.variants[at].ratio);
    assert_eq!((first.low, first.estimate, first.high), (1.0, 1.0, 1.0));
    assert!(
        second.low <= second.estimate && second.estimate <= second.high && second.estimate > 1.0
    );
    Ok(())
}

#[test]
#[serial]
fn rates_follow_from_the_median_and_leave_the_random_numbers_alone() -> Result<()> {
    let x = Tensor::ones(&[64, 64], test_opts())?;
    let draw = || Tensor::rand(&[], test_opts())?.item::<f32>();
    flodl::manual_seed(0)?;
    let timing = quick(test_device()).bytes(1000).flops(5000.0, DType::F32).run(|| x.matmul(&x))?;
    let after = draw()?;
    flodl::manual_seed(0)?;
    assert_eq!(draw()?, after);
    let (bytes, flops) = (timing.bandwidth.unwrap(), timing.flops.unwrap());
    assert!((bytes.per_second * timing.median().as_secs_f64() - 1000.0).abs() < 1.0);
    assert!((flops.per_second / bytes.per_second - 5.0).abs() < 1e-9);
    assert!((0.0..1.0).contains(&bytes.share()) && (0.0..1.0).contains(&flops.share()));
    Ok(())
}

#[cuda_test]
fn the_hosts_time_before_and_between_launches_is_hidden() -> Result<()> {
    let x = Tensor::ones(&[4], test_opts())?;
    let dawdle = || nap(2 * MS).and(x.exp());
    let timing = quick(test_device()).run(|| dawdle().and_then(|_| dawdle()))?;
    assert!(timing.hides_launches && timing.median() < MS, "{timing}");
    Ok(())
}

#[cuda_test]
fn twice_the_work_has_a_ratio_of_two() -> Result<()> {
    let stream = current()?;
    let bench = quick(test_device()).variant("one", || stall(&stream, MS));
    let comparison = bench.variant("two", || stall(&stream, 2 * MS)).compare()?;
    assert!((comparison.variants[1].ratio.estimate - 2.0).abs() < 0.1, "{comparison}");
    Ok(())
}

#[cuda_test]
fn work_that_waits_or_fills_the_queue_ends_and_is_flagged() -> Result<()> {
    let x = Tensor::ones(&[4], test_opts())?;
    let waiting = quick(test_device()).run(|| x.sum(..)?.item::<f32>())?;
    let flooding = quick(test_device()).run(|| (0..20_000).try_for_each(|_| x.add_(1)))?;
    for timing in [waiting, flooding] {
        assert!(
            !timing.hides_launches && timing.to_string().contains("time to launch"),
            "{timing}"
        );
    }
    Ok(())
}

#[cuda_test]
fn a_flush_makes_data_that_fits_the_cache_slower_and_is_not_itself_timed() -> Result<()> {
    let x = Tensor::ones(&[1 << 20], test_opts())?;
    let [warm, flushed] = [false, true].map(|flush| quick(test_device()).flush_l2(flush));
    assert!(flushed.run(|| x.neg_())?.median() > warm.run(|| x.neg_())?.median());
    let nothing = flushed.bytes(1000).run(|| Ok(()))?;
    assert!(!nothing.saw_work && nothing.bandwidth.is_none(), "{nothing}");
    Ok(())
}
