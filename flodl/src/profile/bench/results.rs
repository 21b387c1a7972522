//! Benchmarks' results as a file, and how two runs differ.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::observe::{self, Event};
use crate::replace::replace;
use crate::text::{Table, percent, time};

const VERSION: u32 = 1;

/// The time of a benchmark at one point of a [`Sweep`](super::Sweep).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The name of the sweep.
    pub name: String,
    /// The value of each axis, as text.
    pub axes: BTreeMap<String, String>,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub device: String,
    /// The median time of the middle repeat.
    pub seconds: f64,
    /// The lower quartile, over the repeats, of the lower end of the median's 95% confidence interval.
    pub low: f64,
    /// The upper quartile, over the repeats, of the upper end of the median's 95% confidence interval.
    pub high: f64,
    /// Rates and warnings, as a [`Timing`](super::Timing) prints them.
    #[serde(default)]
    pub remarks: Vec<String>,
}

impl Measurement {
    /// The name and the axes, by which two runs are matched.
    pub fn label(&self) -> String {
        self.axes
            .iter()
            .fold(self.name.clone(), |label, (axis, value)| format!("{label} {axis}={value}"))
    }
}

/// What sweeps have measured. It prints as a table. Those of several sweeps can be collected into one.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Results {
    /// In the order of the points, with the last axis changing fastest.
    pub measurements: Vec<Measurement>,
}

#[derive(Serialize, Deserialize)]
struct File<M> {
    version: u32,
    measurements: M,
}

impl FromIterator<Self> for Results {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self { measurements: all.into_iter().flat_map(|results| results.measurements).collect() }
    }
}

impl Results {
    /// Writes them as JSON.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let site = Site::here("Results::save");
        self.by_label(site)?;
        replace(path.as_ref(), site, |out| {
            serde_json::to_writer_pretty(
                &mut *out,
                &File { version: VERSION, measurements: &self.measurements },
            )
            .map_err(io::Error::from)?;
            Ok(writeln!(out)?)
        })
    }

    /// Reads what [`save`](Self::save) wrote.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (site, path) = (Site::here("Results::load"), path.as_ref());
        observe::report(site, Event::HostWork("reads a file"))?;
        let read = || {
            let text = fs::read_to_string(path)
                .map_err(|error| site.error(ErrorKind::Io, error.to_string()))?;
            let wrong = |error| {
                site.error(
                    ErrorKind::Format,
                    format!("it does not hold benchmark results: {error}"),
                )
            };
            let text = text.trim_start_matches('\u{feff}');
            let File { version, .. } =
                serde_json::from_str::<File<serde::de::IgnoredAny>>(text).map_err(wrong)?;
            ensure!(
                version == VERSION,
                site,
                Format,
                "it is of version {version}, and this flodl reads {VERSION}"
            );
            let results = Self {
                measurements: serde_json::from_str::<File<_>>(text).map_err(wrong)?.measurements,
            };
            results.by_label(site)?;
            Ok(results)
        };
        read().map_err(|error: crate::Error| error.within(path.display()))
    }

    /// How they differ from an earlier run's. It is an error if a benchmark ran on another kind of device.
    #[track_caller]
    pub fn against(&self, earlier: &Self) -> Result<Changes> {
        let site = Site::here("Results::against");
        let (now, then) = (self.by_label(site)?, earlier.by_label(site)?);
        let mut changes = Changes::default();
        for after in &self.measurements {
            let Some(&before) = then.get(&after.label()) else {
                changes.added.push(after.label());
                continue;
            };
            ensure!(
                before.device == after.device,
                site,
                Device,
                "`{}` ran on {}, and earlier on {}",
                after.label(),
                after.device,
                before.device
            );
            changes.matched.push(Change { before: before.clone(), after: after.clone() });
        }
        changes.missing.extend(
            earlier
                .measurements
                .iter()
                .map(Measurement::label)
                .filter(|label| !now.contains_key(label)),
        );
        Ok(changes)
    }

    /// It fails unless the labels are distinct and the times make sense.
    fn by_label(&self, site: Site) -> Result<HashMap<String, &Measurement>> {
        let mut all = HashMap::new();
        for own @ Measurement { low, seconds, high, .. } in &self.measurements {
            let is_ordered = 0.0 < *low && low <= seconds && seconds <= high && high.is_finite();
            ensure!(
                is_ordered,
                site,
                Format,
                "`{}` has a time of {seconds} s, within {low} to {high}",
                own.label()
            );
            ensure!(
                all.insert(own.label(), own).is_none(),
                site,
                Format,
                "`{}` is there twice",
                own.label()
            );
        }
        Ok(all)
    }
}

fn written(seconds: f64) -> String {
    time(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |own: &Measurement| {
            vec![
                own.label(),
                written(own.seconds),
                format!("{} to {}", written(own.low), written(own.high)),
                own.remarks.join("; "),
            ]
        };
        Table {
            headings: &["benchmark", ">median", "within", ""],
            rows: self.measurements.iter().map(row).collect(),
        }
        .fmt(f)
    }
}

/// One benchmark in two runs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// In the earlier run.
    pub before: Measurement,
    /// In the later one.
    pub after: Measurement,
}

impl Change {
    /// The later time over the earlier.
    pub fn ratio(&self) -> f64 {
        self.after.seconds / self.before.seconds
    }

    /// The least and the most that the ratio can be, within both measurements' bounds.
    pub fn bounds(&self) -> (f64, f64) {
        (self.after.low / self.before.high, self.after.high / self.before.low)
    }
}

/// How a run differs from an earlier one. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Changes {
    /// The benchmarks that both have.
    pub matched: Vec<Change>,
    /// The labels of the benchmarks that only the later run has.
    pub added: Vec<String>,
    /// The labels of the benchmarks that only the earlier run has.
    pub missing: Vec<String>,
}

impl Changes {
    /// Fails with [`Regression`](ErrorKind::Regression) if a benchmark is slower by more than `tolerance`, a share such
    /// as 0.02, even at the lower of its [bounds](Change::bounds). It also fails if a benchmark of the earlier run is
    /// missing, or if the runs have none in common.
    #[track_caller]
    pub fn check(&self, tolerance: f64) -> Result<()> {
        let site = Site::here("Changes::check");
        ensure!(
            tolerance >= 0.0 && tolerance.is_finite(),
            site,
            InvalidArgument,
            "the tolerance is {tolerance}"
        );
        let slower = self.matched.iter().filter(|change| change.bounds().0 > 1.0 + tolerance);
        let slower = slower.map(|change| {
            format!("`{}` is {} slower", change.after.label(), percent(change.ratio() - 1.0))
        });
        let faults = Vec::from_iter(
            slower.chain(self.missing.iter().map(|label| format!("`{label}` did not run"))),
        );
        ensure!(faults.is_empty(), site, Regression, "{}", faults.join("; "));
        ensure!(!self.matched.is_empty(), site, Regression, "the earlier run has no benchmarks");
        Ok(())
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let matched = self.matched.iter().map(|change @ Change { before, after }| {
            let (low, high) = change.bounds();
            vec![
                after.label(),
                written(before.seconds),
                written(after.seconds),
                format!("{:.3} ({low:.3} to {high:.3})", change.ratio()),
            ]
        });
        let others = self
            .added
            .iter()
            .map(|label| (label, "new"))
            .chain(self.missing.iter().map(|label| (label, "missing")));
        let others = others.map(|(label, note)| {
            vec![label.clone(), String::new(), String::new(), note.to_owned()]
        });
        Table {
            headings: &["benchmark", ">before", ">after", "after over before"],
            rows: matched.chain(others).collect(),
        }
        .fmt(f)
    }
}
