//! A benchmark at each combination of some settings.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use super::statistics::Sorted;
use super::{Measurement, Results, Timing};
use crate::error::{Result, Site, ensure};
use crate::profile::device_name;
use crate::setters::setters;

/// A benchmark over up to four named axes. `P` is the tuple of a value of each.
///
/// ```
/// # use std::time::Duration;
/// # use flodl::profile::{Bench, Sweep};
/// # use flodl::{DType, Device, Tensor, TensorOptions};
/// let device = Device::best();
/// let results = Sweep::new("exp")
///     .axis("length", [1 << 10, 1 << 14])
///     .axis("dtype", [DType::F32, DType::BF16])
///     .repeats(1)
///     .run(|(length, dtype)| {
///         let x = Tensor::randn(&[length], TensorOptions::from(device).dtype(dtype))?;
///         Bench::new(device).time_limit(Duration::from_millis(50)).run(|| x.exp())
///     })?;
/// assert_eq!(results.measurements[1].label(), "exp dtype=bf16 length=1024");
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sweep<P> {
    name: String,
    /// Each with its values as text, by their axes.
    points: Vec<(BTreeMap<String, String>, P)>,
    repeats: usize,
}

impl Sweep<()> {
    /// With no axis, it has one point.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), points: vec![(BTreeMap::new(), ())], repeats: 5 }
    }
}

macro_rules! axes {
    ($(($($earlier:ident: $type:ident),*))*) => {$(
        impl<$($type: Clone),*> Sweep<($($type,)*)> {
            /// Adds an axis. Saved results know its values by their text.
            pub fn axis<T: Clone + Display>(self, name: &str, values: impl IntoIterator<Item = T>) -> Sweep<($($type,)* T,)> {
                self.crossed(name, Vec::from_iter(values), |($($earlier,)*), value| ($($earlier,)* value,))
            }
        }
    )*};
}

axes!(() (a: A) (a: A, b: B) (a: A, b: B, c: C));

impl<P: Clone> Sweep<P> {
    fn crossed<T: Clone + Display, Q>(
        self,
        axis: &str,
        values: Vec<T>,
        join: impl Fn(P, T) -> Q,
    ) -> Sweep<Q> {
        let mut points = Vec::new();
        for (texts, point) in &self.points {
            for value in &values {
                let mut texts = texts.clone();
                texts.insert(axis.to_owned(), value.to_string());
                points.push((texts, join(point.clone(), value.clone())));
            }
        }
        Sweep { name: self.name, points, repeats: self.repeats }
    }

    setters! {
        /// How often it goes through all points; 5 unless set. The samples of one [`Timing`] share their memory and the
        /// card's temperature, so only repeats show how much two runs may differ.
        repeats: usize;
    }

    /// Calls `measure` for each point, in each repeat. That should make its tensors and run a
    /// [`Bench`](super::Bench).
    #[track_caller]
    pub fn run(self, mut measure: impl FnMut(P) -> Result<Timing>) -> Result<Results> {
        let (site, mut seen) = (Site::here("Sweep::run"), HashSet::new());
        ensure!(
            self.repeats > 0 && !self.points.is_empty(),
            site,
            InvalidArgument,
            "an axis is empty, or there are no repeats"
        );
        for (texts, _) in &self.points {
            ensure!(seen.insert(texts), site, InvalidArgument, "two points are both {texts:?}");
        }
        let mut timings = vec![Vec::new(); self.points.len()];
        for _ in 0..self.repeats {
            for ((texts, point), timings) in self.points.iter().zip(&mut timings) {
                let timing = measure(point.clone())
                    .map_err(|error| error.within(format_args!("at {texts:?}")))?;
                ensure!(
                    timing.saw_work && !timing.leaves_work_behind,
                    site,
                    InvalidArgument,
                    "{texts:?} cannot be timed: {timing}"
                );
                timings.push(timing);
            }
        }
        let each = self
            .points
            .into_iter()
            .zip(timings)
            .map(|((axes, _), timings)| summarize(&self.name, axes, timings));
        Ok(Results { measurements: each.collect::<Result<_>>()? })
    }
}

/// The bounds leave out a quarter of the repeats on each side, so one that was disturbed changes nothing.
fn summarize(
    name: &str,
    axes: BTreeMap<String, String>,
    mut timings: Vec<Timing>,
) -> Result<Measurement> {
    timings.sort_by_key(Timing::median);
    let middle = &timings[timings.len() / 2];
    let (lows, highs): (Vec<_>, Vec<_>) =
        timings.iter().map(|timing| timing.seconds.median_bounds()).unzip();
    Ok(Measurement {
        name: name.to_owned(),
        axes,
        device: device_name(middle.device)?,
        seconds: middle.seconds.quantile(0.5),
        low: Sorted::from_iter(lows).quantile(0.25),
        high: Sorted::from_iter(highs).quantile(0.75),
        remarks: middle.remarks(),
    })
}
