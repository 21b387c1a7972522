//! What a benchmark found.

use std::fmt;
use std::time::Duration;

use super::statistics::Sorted;
use crate::Device;
use crate::text::{Table, grouped, percent, rate, time};

/// The samples of a benchmark. It prints as one line.
#[derive(Clone, Debug)]
pub struct Timing {
    /// Where the work ran. On the CPU the times are the host clock's.
    pub device: Device,
    /// Whether the median reached the precision that was asked for before the time limit.
    pub is_steady: bool,
    /// Whether the times are those of the GPU alone. If the work waits for the GPU, or is more than
    /// its queue holds, they include the host's time to launch it.
    pub hides_launches: bool,
    /// Whether anything ran on the stream that was timed. If not, there are no rates, and its ratios
    /// are NaN.
    pub saw_work: bool,
    /// Whether the work left some of itself on another stream, which the timed one did not wait for. The times miss
    /// that part, so there are no rates.
    pub leaves_work_behind: bool,
    /// Bytes a second, if [`Bench::bytes`](super::Bench::bytes) was set.
    pub bandwidth: Option<Rate>,
    /// Operations a second, if [`Bench::flops`](super::Bench::flops) was set.
    pub flops: Option<Rate>,
    pub(super) seconds: Sorted,
}

impl Timing {
    /// The middle sample.
    pub fn median(&self) -> Duration {
        self.percentile(50.0)
    }

    /// The time within which `percent` percent of the samples finished.
    pub fn percentile(&self, percent: f64) -> Duration {
        Duration::from_secs_f64(self.seconds.quantile(percent / 100.0))
    }

    /// The interquartile range of the samples.
    pub fn spread(&self) -> Duration {
        self.percentile(75.0).saturating_sub(self.percentile(25.0))
    }

    /// The number of samples.
    pub fn samples(&self) -> usize {
        self.seconds.len()
    }

    /// The rates, and what to know before trusting the figures.
    pub(super) fn remarks(&self) -> Vec<String> {
        let describe = |(found, unit): (Option<Rate>, &str)| {
            found.map(|found| {
                format!("{}, {} of peak", rate(found.per_second, unit), percent(found.share()))
            })
        };
        let warnings = [
            (!self.device.is_cuda(), "by the host's clock"),
            (self.device.is_cuda() && !self.hides_launches, "with the time to launch"),
            (!self.saw_work, "nothing ran on the current stream"),
            (self.leaves_work_behind, "work was left on another stream and is not timed; join it"),
            (!self.is_steady, "not steady"),
        ];
        let rates = [(self.bandwidth, "B"), (self.flops, "FLOP")].into_iter().filter_map(describe);
        rates
            .chain(warnings.iter().filter(|(holds, _)| *holds).map(|(_, words)| words.to_string()))
            .collect()
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, low, high] = [50.0, 5.0, 95.0].map(|percent| time(self.percentile(percent)));
        let (spread, samples) = (time(self.spread()), grouped(self.samples()));
        write!(f, "{median} (spread {spread}, p5 {low}, p95 {high}, {samples} samples)")?;
        self.remarks().iter().try_for_each(|remark| write!(f, "; {remark}"))
    }
}

/// An amount in a second, at the median time.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rate {
    /// What the work reached.
    pub per_second: f64,
    /// What this device reached in a large copy, or in a large matrix product of the same dtype.
    pub peak: f64,
}

impl Rate {
    /// The share of the peak. Work whose data stays in a cache can get more than 1.
    pub fn share(&self) -> f64 {
        self.per_second / self.peak
    }
}

/// A variant's time over the first variant's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ratio {
    /// The median over the rounds.
    pub estimate: f64,
    /// The lower end of its 95% confidence interval.
    pub low: f64,
    /// The upper end.
    pub high: f64,
}

/// The timings of several variants. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// In the order in which they were given.
    pub variants: Vec<Compared>,
}

/// One variant of a [`Comparison`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compared {
    /// The name that it was given.
    pub name: String,
    /// Its own time.
    pub timing: Timing,
    /// Its time over the first variant's.
    pub ratio: Ratio,
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |Compared { name, timing, ratio: Ratio { estimate, low, high } }: &Compared| {
            let (median, spread) = (time(timing.median()), time(timing.spread()));
            let ratio = format!("{estimate:.3} ({low:.3} to {high:.3})");
            vec![
                name.clone(),
                median,
                spread,
                grouped(timing.samples()),
                ratio,
                timing.remarks().join("; "),
            ]
        };
        let headings = &["variant", ">median", ">spread", ">samples", "time over the first's", ""];
        Table { headings, rows: self.variants.iter().map(row).collect() }.fmt(f)
    }
}
