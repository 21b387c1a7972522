//! Totals of spans, in bounded memory.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::time::Duration;

use super::Path;
use super::queue::{self, Finished, Listener, Listening};
use crate::Device;
use crate::error::{Result, Site};
use crate::text::{Table, grouped, percent, time};

/// Spans with yet other names, such as ones that hold a step's number, are counted together.
const MOST_ROWS: usize = 1000;
const OTHERS: &str = "(others)";
/// The median is that of so many of the latest times.
const RECENT: usize = 256;

/// Times this thread's [`span`](super::span)s for as long as it lives.
///
/// ```
/// # use flodl::profile::{SpanTimer, span};
/// # use flodl::{Device, Tensor};
/// let x = Tensor::randn(&[64, 64], Device::best().into())?;
/// let timer = SpanTimer::start(x.device())?;
/// for _ in 0..10 {
///     span("step", || span("product", || x.matmul(&x))?.tanh())?;
/// }
/// let table = timer.finish()?;
/// assert_eq!((table.rows[1].path.join("/"), table.rows[1].calls), ("step/product".into(), 10));
/// # Ok::<(), flodl::Error>(())
/// ```
#[must_use = "it stops timing when it is dropped"]
pub struct SpanTimer(Listening<Totals>);

impl SpanTimer {
    /// Starts to time spans by events on a GPU, or by the host's clock on the CPU.
    #[track_caller]
    pub fn start(device: Device) -> Result<Self> {
        Listening::new(Totals::new(device), device, Site::here("SpanTimer::start")).map(Self)
    }

    /// The spans that the device has finished. It does not wait.
    #[track_caller]
    pub fn table(&self) -> Result<SpanTable> {
        queue::deliver(false, Site::here("SpanTimer::table"))?;
        Ok(self.0.0.borrow().table())
    }

    /// Like [`table`](Self::table), and the totals then start afresh.
    #[track_caller]
    pub fn take(&self) -> Result<SpanTable> {
        let table = self.table()?;
        self.0.0.borrow_mut().rows.clear();
        Ok(table)
    }

    /// Waits for the device to finish all spans so far, and stops.
    #[track_caller]
    pub fn finish(self) -> Result<SpanTable> {
        queue::deliver(true, Site::here("SpanTimer::finish"))?;
        self.table()
    }
}

impl fmt::Debug for SpanTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpanTimer").finish_non_exhaustive()
    }
}

struct Totals {
    device: Device,
    rows: HashMap<Path, Total>,
}

#[derive(Default)]
struct Total {
    /// How many paths had been seen before this one.
    order: usize,
    calls: usize,
    timed: usize,
    sum: Duration,
    longest: Duration,
    recent: VecDeque<Duration>,
    host: Duration,
}

impl Listener for Totals {
    fn hear(&mut self, span: &Finished, site: Site) -> Result<()> {
        let time = match &span.bounds {
            Some(bounds) => Some(bounds.first.until(&bounds.last, site)?),
            None => span.host.filter(|_| !self.device.is_cuda()),
        };
        let Some(total) = self.total(&span.path) else { return Ok(()) };
        total.calls += 1;
        total.host += span.host.unwrap_or_default();
        if let Some(time) = time {
            (total.timed, total.sum, total.longest) =
                (total.timed + 1, total.sum + time, total.longest.max(time));
            if total.recent.len() == RECENT {
                total.recent.pop_front();
            }
            total.recent.push_back(time);
        }
        Ok(())
    }
}

impl Totals {
    fn new(device: Device) -> Self {
        Self { device, rows: HashMap::new() }
    }

    /// The row for `path`. Past `MOST_ROWS`, new names share an `OTHERS` row, and spans nested in them get `None`.
    fn total(&mut self, path: &[String]) -> Option<&mut Total> {
        let known =
            (1..=path.len()).take_while(|&depth| self.rows.contains_key(&path[..depth])).count();
        let path = match path.len() - known {
            unknown if unknown == 0 || self.rows.len() < MOST_ROWS => Cow::Borrowed(path),
            1 => Cow::Owned([&path[..known], &[OTHERS.to_owned()]].concat()),
            _ => return None,
        };
        // A span ends after those inside it, and its row comes before theirs.
        for around in (known + 1..=path.len()).map(|depth| &path[..depth]) {
            let order = self.rows.len();
            self.rows.entry(around.to_vec()).or_insert_with(|| Total { order, ..Total::default() });
        }
        self.rows.get_mut(&*path)
    }

    fn table(&self) -> SpanTable {
        let mut totals = Vec::from_iter(&self.rows);
        let place = |path: &Path| {
            Vec::from_iter((1..=path.len()).map(|depth| self.rows[&path[..depth]].order))
        };
        totals.sort_by_cached_key(|(path, _)| place(path));
        let row = |(path, total): (&Path, &Total)| {
            let mut recent = Vec::from_iter(total.recent.iter().copied());
            recent.sort_unstable();
            let median = recent.get(recent.len() / 2).copied().unwrap_or_default();
            let &Total { calls, timed, sum, longest, host, .. } = total;
            SpanRow { path: path.clone(), calls, timed, total: sum, median, longest, host }
        };
        SpanTable { device: self.device, rows: totals.into_iter().map(row).collect() }
    }
}

/// The totals of all spans with one path.
///
/// On a GPU, a span's time runs from when its stream reaches its start until it reaches its end. So
/// it includes any wait for the host or for another stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpanRow {
    /// The names of the spans around it, outermost first, and then its own.
    pub path: Vec<String>,
    /// How often it ran.
    pub calls: usize,
    /// How many of the calls were timed. A call is not if thousands of spans were already waiting for the GPU.
    pub timed: usize,
    /// The sum of those times.
    pub total: Duration,
    /// The median of the latest 256.
    pub median: Duration,
    /// The longest of all.
    pub longest: Duration,
    /// The time that the host spent in it, which in a replay is none.
    pub host: Duration,
}

/// What a [`SpanTimer`] has found. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpanTable {
    /// Where the times were taken.
    pub device: Device,
    /// One row for each path. A span's row comes before the rows of the spans inside it.
    pub rows: Vec<SpanRow>,
}

impl SpanTable {
    /// The time of the spans directly inside `path`. A span that has not ended counts as the sum of its children.
    fn time_within(&self, path: &[String]) -> Duration {
        let inside = self
            .rows
            .iter()
            .filter(|row| row.path.split_last().is_some_and(|(_, around)| around == path));
        inside.map(|row| row.total.max(self.time_within(&row.path))).sum()
    }

    pub(in crate::profile) fn cells(&self) -> Table {
        let whole = self.time_within(&[]).max(Duration::from_nanos(1));
        let cells = |row: &SpanRow| {
            let name = row.path.last().map_or("", String::as_str);
            let calls = match row.timed == row.calls {
                true => grouped(row.calls),
                false => format!("{} of {}", grouped(row.timed), grouped(row.calls)),
            };
            let mut cells =
                vec![format!("{}{name}", "  ".repeat(row.path.len().saturating_sub(1))), calls];
            cells.extend([row.median, row.longest, row.total, row.host].map(time));
            cells.push(percent(row.total.div_duration_f64(whole)));
            cells
        };
        let headings =
            &["span", ">calls", ">median", ">longest", ">total", ">on the host", ">share"];
        Table { headings, rows: self.rows.iter().map(cells).collect() }
    }
}

impl fmt::Display for SpanTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cells().fmt(f)
    }
}
