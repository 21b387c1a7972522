//! Timing one kernel, or a few.
//!
//! `clock` takes one sample. This file decides how many to take, and `timing` says what they show.
//! A `sweep` takes many timings, whose `results` can be saved and compared, and `tune` keeps a comparison's winner.

mod clock;
pub(super) mod peak;
mod results;
mod statistics;
mod strays;
mod sweep;
mod timing;
mod tune;

pub use results::{Change, Changes, Measurement, Results};
pub use sweep::Sweep;
pub use timing::{Compared, Comparison, Rate, Ratio, Timing};

use std::fmt;
use std::time::{Duration, Instant};

use crate::error::{Site, ensure};
use crate::raw::observe::{self, Event};
use crate::setters::setters;
use crate::{DType, Device, Result};
use clock::{Clock, Hold, Sample, Work};
use statistics::Sorted;

/// Taken whatever the time limit: fewer give no 95% interval.
const FEWEST_SAMPLES: usize = 6;
/// Events tell the time in steps of 32 ns.
const TICK: f64 = 32e-9;
/// With fewer samples than this, or before `ENOUGH_TIME`, an estimate does not count as steady.
const ENOUGH_SAMPLES: usize = 20;
const ENOUGH_TIME: Duration = Duration::from_millis(100);
const MOST_SAMPLES: usize = 100_000;

/// How long the work that `work` queues takes on `device`, with a warm cache. [`Bench`] has the
/// settings.
///
/// ```
/// # use flodl::{Device, Tensor, profile};
/// let x = Tensor::randn(&[256, 256], Device::best().into())?;
/// println!("{}", profile::time(x.device(), || x.matmul(&x))?);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn time<T>(device: Device, work: impl FnMut() -> Result<T>) -> Result<Timing> {
    Bench::new(device).run(work)
}

/// The settings of a benchmark. It times the device's current stream, so work on others counts only
/// if it is joined.
#[derive(Clone, Copy, Debug)]
pub struct Bench {
    device: Device,
    flush_l2: bool,
    bytes: Option<usize>,
    flops: Option<(f64, DType)>,
    time_limit: Duration,
    precision: f64,
}

impl Bench {
    /// A benchmark of work on `device`.
    pub fn new(device: Device) -> Self {
        let (time_limit, precision) = (Duration::from_secs(2), 0.005);
        Self { device, flush_l2: false, bytes: None, flops: None, time_limit, precision }
    }

    setters! {
        /// Whether each sample starts with none of its data in the GPU's L2 cache; false unless set.
        /// It does nothing on the CPU.
        flush_l2: bool;
        /// The bytes that one call reads and writes. Set it to have the bandwidth reported.
        bytes: usize => bytes = Some(bytes);
        /// When to stop if the estimate is not steady; 2 s unless set. There are always six samples.
        time_limit: Duration;
        /// The estimate is steady once the median is known to this share; 0.005 unless set.
        precision: f64;
    }

    /// The floating-point operations of one call, and their dtype. Set them to have the rate reported.
    #[must_use]
    pub fn flops(self, count: f64, dtype: DType) -> Self {
        Self { flops: Some((count, dtype)), ..self }
    }

    /// Times `work`, which is called many times.
    #[track_caller]
    pub fn run<T>(self, mut work: impl FnMut() -> Result<T>) -> Result<Timing> {
        let site = Site::here("Bench::run");
        observe::report(site, Event::HostWork("runs a benchmark"))?;
        let ceilings = self.ceilings(site)?;
        let (series, overhead) = self.sample(&mut [&mut || work().map(drop)], site)?;
        Ok(self.summarize(&series[0], overhead, ceilings))
    }

    /// Starts a comparison, with the variant that the others are measured against.
    ///
    /// ```
    /// # use flodl::{Device, Tensor, profile::Bench};
    /// let x = Tensor::randn(&[1 << 16], Device::best().into())?;
    /// let comparison = Bench::new(x.device())
    ///     .variant("by hand", || &x * x.sigmoid())
    ///     .variant("fused", || x.silu())
    ///     .compare()?;
    /// println!("{comparison}");
    /// # Ok::<(), flodl::Error>(())
    /// ```
    pub fn variant<'a, T>(self, name: &str, work: impl FnMut() -> Result<T> + 'a) -> Variants<'a> {
        Variants::new(self).variant(name, work)
    }

    /// Takes one sample of each variant in every round, and measures the overhead of the events.
    fn sample(&self, works: &mut [Work<'_>], site: Site) -> Result<(Vec<Series>, f64)> {
        ensure!(
            self.precision >= 0.0,
            site,
            InvalidArgument,
            "the precision is {}",
            self.precision
        );
        let clock = Clock::new(self.device, self.flush_l2, site)?;
        let mut series = Vec::new();
        for work in works.iter_mut() {
            let hold = clock.warm_up(work)?;
            series.push(Series {
                hold,
                leaves_work_behind: clock.leaves_work_behind(hold, work)?,
                samples: Vec::new(),
            });
        }
        let (overhead, start) = (clock.overhead()?, Instant::now());
        let (count, mut next_look) = (works.len(), ENOUGH_SAMPLES);
        for round in 1..=MOST_SAMPLES {
            // The order rotates each round, so that no variant always runs first.
            for at in (0..count).map(|place| (place + round) % count) {
                let sample = clock.sample(series[at].hold, works[at])?;
                series[at].samples.push(sample);
            }
            if start.elapsed() >= self.time_limit && whole_rounds(&series) >= FEWEST_SAMPLES {
                break;
            }
            if round >= next_look && start.elapsed() >= ENOUGH_TIME {
                if series.iter().all(|series| self.is_steady(&series.seconds(overhead))) {
                    break;
                }
                next_look = round + round / 4;
            }
        }
        Ok((series, overhead))
    }

    fn is_steady(&self, seconds: &Sorted) -> bool {
        // No number of samples gets closer than a tick.
        let least = if self.device.is_cuda() && self.precision > 0.0 { TICK } else { 0.0 };
        let (low, high) = seconds.median_bounds();
        seconds.len() >= ENOUGH_SAMPLES
            && (high - low) / 2.0 < (self.precision * seconds.quantile(0.5)).max(least)
    }

    /// One call's bytes and operations, each with the device's peak rate. Measured before the samples, as it may fail.
    fn ceilings(&self, site: Site) -> Result<Ceilings> {
        let bandwidth = |bytes| peak::bandwidth(self.device).map(|peak| (bytes as f64, peak));
        let flops =
            |(count, dtype)| peak::flops(self.device, dtype, site).map(|peak| (count, peak));
        Ok([self.bytes.map(bandwidth).transpose()?, self.flops.map(flops).transpose()?])
    }

    fn summarize(&self, series: &Series, overhead: f64, ceilings: Ceilings) -> Timing {
        let seconds = series.seconds(overhead);
        let median = seconds.quantile(0.5);
        let saw_work = !self.device.is_cuda() || median > TICK;
        let rate = |(amount, peak)| Rate { per_second: amount / median, peak };
        let [bandwidth, flops] = ceilings
            .map(|ceiling| ceiling.filter(|_| saw_work && !series.leaves_work_behind).map(rate));
        let (is_steady, hides_launches) = (self.is_steady(&seconds), series.hides_launches());
        Timing {
            device: self.device,
            is_steady,
            hides_launches,
            saw_work,
            leaves_work_behind: series.leaves_work_behind,
            bandwidth,
            flops,
            seconds,
        }
    }
}

/// The amount per call and the device's peak rate, for bytes and then for operations.
type Ceilings = [Option<(f64, f64)>; 2];

/// How many rounds have a time for every variant.
fn whole_rounds(series: &[Series]) -> usize {
    let mut whole = vec![true; series[0].samples.len()];
    for series in series {
        whole
            .iter_mut()
            .zip(series.by_round(0.0))
            .for_each(|(whole, time)| *whole &= time.is_some());
    }
    whole.into_iter().filter(|&whole| whole).count()
}

/// The samples of one variant.
struct Series {
    hold: Hold,
    leaves_work_behind: bool,
    samples: Vec<Sample>,
}

impl Series {
    fn hides_launches(&self) -> bool {
        2 * self.samples.iter().filter(|sample| sample.was_held).count() > self.samples.len()
    }

    /// Each round's time. If most samples hid the launch time, a round that did not is `None`.
    fn by_round(&self, overhead: f64) -> impl Iterator<Item = Option<f64>> {
        let (strict, least) = (self.hides_launches(), 1e-9);
        let net = move |sample: &Sample| (sample.seconds - overhead).max(least);
        self.samples.iter().map(move |sample| (sample.was_held || !strict).then(|| net(sample)))
    }

    fn seconds(&self, overhead: f64) -> Sorted {
        self.by_round(overhead).flatten().collect()
    }
}

/// Ways to do one thing, to be timed in turn so that drift in the clock rate falls on all alike.
#[must_use]
pub struct Variants<'a> {
    bench: Bench,
    names: Vec<String>,
    works: Vec<Box<dyn FnMut() -> Result<()> + 'a>>,
}

impl<'a> Variants<'a> {
    fn new(bench: Bench) -> Self {
        Self { bench, names: Vec::new(), works: Vec::new() }
    }

    /// Adds another variant.
    pub fn variant<T>(mut self, name: &str, mut work: impl FnMut() -> Result<T> + 'a) -> Self {
        self.names.push(name.to_owned());
        self.works.push(Box::new(move || work().map(drop)));
        self
    }

    /// Times them all.
    #[track_caller]
    pub fn compare(mut self) -> Result<Comparison> {
        let site = Site::here("Variants::compare");
        observe::report(site, Event::HostWork("runs a benchmark"))?;
        let mut works: Vec<Work<'_>> = self.works.iter_mut().map(|work| work as Work<'_>).collect();
        let ceilings = self.bench.ceilings(site)?;
        let (series, overhead) = self.bench.sample(&mut works, site)?;
        let first_saw_work = self.bench.summarize(&series[0], overhead, ceilings).saw_work;
        let mut variants = Vec::new();
        for (name, own) in self.names.into_iter().zip(&series) {
            let timing = self.bench.summarize(own, overhead, ceilings);
            // Each variant has a time in most rounds, so some rounds have a time for both.
            let pairs = own.by_round(overhead).zip(series[0].by_round(overhead));
            let ratios: Sorted = pairs.filter_map(|(own, first)| Some(own? / first?)).collect();
            let (low, high) = ratios.median_bounds();
            let known = |ratio| if first_saw_work && timing.saw_work { ratio } else { f64::NAN };
            let [estimate, low, high] = [ratios.quantile(0.5), low, high].map(known);
            variants.push(Compared { name, timing, ratio: Ratio { estimate, low, high } });
        }
        Ok(Comparison { variants })
    }
}

impl fmt::Debug for Variants<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variants").field("names", &self.names).finish_non_exhaustive()
    }
}
