//! How near each kernel of a compiled step is to the device's limits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::attribution::{Cost, NODE_RANGE};
use super::{Activity, ActivityKind, Origin};
use crate::error::{Result, Site};
use crate::profile::bench::peak;
use crate::text::{Table, amount, grouped, percent, size, time};
use crate::{DType, Device};

/// A node that a compiled step has launched.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Labelled {
    pub origin: Option<Origin>,
    pub operators: String,
    pub cost: Cost,
}

/// A generated kernel of a compiled step, or a call of libtorch with all its kernels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCost {
    /// Where it comes from.
    pub origin: Option<Origin>,
    /// The operators whose work it does.
    pub operators: String,
    /// The name of its longest kernel.
    pub kernel: String,
    /// How often it ran.
    pub calls: usize,
    /// The sum of its times.
    pub total: Duration,
    /// What one call reads and writes, counting nothing twice.
    pub bytes: usize,
    /// The floating-point operations of one call. A function such as `exp` is one. There are none for a call of
    /// libtorch that is no product, convolution or attention.
    pub flops: usize,
    /// The time of one call at the device's peak bandwidth or at its peak rate of arithmetic, whichever is longer.
    pub least: Duration,
    /// Whether arithmetic, and not bandwidth, determines `least`.
    pub is_compute_bound: bool,
}

impl KernelCost {
    /// The time of one call.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.calls.max(1) as f64)
    }

    /// Its speed as a share of the device's limit. Work whose data is in the L2 cache can get more than 1.
    pub fn share_of_limit(&self) -> f64 {
        self.least.div_duration_f64(self.mean().max(Duration::from_nanos(1)))
    }

    /// The time that all its calls would save if they ran at the device's limit.
    pub fn possible_saving(&self) -> Duration {
        self.total.saturating_sub(self.least.mul_f64(self.calls as f64))
    }
}

/// The device's measured peaks, in bytes and in operations a second.
#[derive(Clone, Debug, Default)]
pub(super) struct Limits {
    pub bandwidth: f64,
    pub flops: BTreeMap<String, f64>,
}

impl Limits {
    fn flops_for(&mut self, cost: Cost, device: Device, site: Site) -> Result<Option<f64>> {
        let Some(dtype) = cost.dtype.filter(|dtype| dtype.is_floating_point()) else {
            return Ok(None);
        };
        // Tensor cores are twice as fast for each halving of the bits.
        let (name, measured, factor) = match dtype {
            DType::F8E4M3 | DType::F8E5M2 => ("fp8".to_owned(), DType::BF16, 2.0),
            _ if cost.is_tf32 => ("tf32".to_owned(), DType::BF16, 0.5),
            _ => (dtype.to_string(), dtype, 1.0),
        };
        let rate = factor * peak::flops(device, measured, site)?;
        Ok(Some(*self.flops.entry(name).or_insert(rate)))
    }
}

/// Takes the nodes' ranges out of `activities`, and gives their kernels an origin. The most to gain comes first.
pub(super) fn measure(
    activities: &mut Vec<Activity>,
    labels: &[Labelled],
    device: Device,
    site: Site,
) -> Result<(Vec<KernelCost>, Limits)> {
    let label =
        |range: &Activity| labels.get(range.name.strip_prefix(NODE_RANGE)?.parse::<usize>().ok()?);
    let ranges = Vec::from_iter(
        activities.extract_if(.., |own| own.kind == ActivityKind::HostSpan && label(own).is_some()),
    );
    let calls = activities.iter().filter(|own| own.kind == ActivityKind::CudaCall);
    let launches: HashMap<_, _> = calls
        .filter_map(|call| {
            let place = ranges.partition_point(|range| range.start <= call.start).checked_sub(1)?;
            (call.start <= ranges[place].end()).then_some((call.launch_id, place))
        })
        .collect();
    let mut kernels = vec![Vec::new(); ranges.len()];
    for work in activities.iter_mut().filter(|own| own.is_gpu_work()) {
        if let Some(&place) = launches.get(&work.launch_id) {
            work.origin = label(&ranges[place]).and_then(|label| label.origin.clone());
            kernels[place].push((work.duration, work.name.clone()));
        }
    }

    let (mut rows, mut limits) = (HashMap::<&Labelled, KernelCost>::new(), Limits::default());
    for (range, mut kernels) in ranges.iter().zip(kernels) {
        kernels.extend((!device.is_cuda()).then(|| (range.duration, String::new())));
        let (Some(label), Some((_, kernel))) = (label(range), kernels.iter().max().cloned()) else {
            continue;
        };
        let Labelled { origin, operators, cost } = label.clone();
        limits.bandwidth = peak::bandwidth(device)?;
        let (moving, computing) = (
            cost.bytes as f64 / limits.bandwidth,
            limits.flops_for(cost, device, site)?.map_or(0.0, |rate| cost.flops as f64 / rate),
        );
        let row = rows.entry(label).or_insert(KernelCost {
            origin,
            operators,
            kernel,
            calls: 0,
            total: Duration::ZERO,
            bytes: cost.bytes,
            flops: cost.flops,
            least: Duration::from_secs_f64(moving.max(computing)),
            is_compute_bound: computing > moving,
        });
        (row.calls, row.total) =
            (row.calls + 1, row.total + kernels.iter().map(|(time, _)| time).sum());
    }
    Ok((by_gain(rows.into_values()), limits))
}

fn by_gain(rows: impl Iterator<Item = KernelCost>) -> Vec<KernelCost> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| (Reverse((row.possible_saving(), row.total)), row.origin.clone()));
    rows
}

/// One row for the same work in all of a model's repeated blocks.
pub(super) fn merged(rows: &[KernelCost]) -> Vec<KernelCost> {
    let mut groups = HashMap::<_, KernelCost>::new();
    for row in rows {
        let key =
            (row.origin.as_ref().map(Origin::in_any_block), &row.operators, row.bytes, row.flops);
        let group = groups.entry(key).or_insert(KernelCost {
            calls: 0,
            total: Duration::ZERO,
            ..row.clone()
        });
        group.origin.iter_mut().zip(&row.origin).for_each(|(own, other)| own.widen(other));
        (group.calls, group.total) = (group.calls + row.calls, group.total + row.total);
    }
    by_gain(groups.into_values())
}

pub(super) fn table(rows: &[KernelCost]) -> Table {
    let row = |row: KernelCost| {
        let [place, phase, line] = row
            .origin
            .as_ref()
            .map(|own| [own.place(), own.phase.to_string(), own.line()])
            .unwrap_or_default();
        let limit = if row.is_compute_bound { "arithmetic" } else { "memory" };
        let (possible_saving, share) = (time(row.possible_saving()), percent(row.share_of_limit()));
        let sizes = [
            grouped(row.calls),
            time(row.mean()),
            size(row.bytes),
            amount(row.flops as f64, "FLOP"),
        ];
        [
            vec![row.operators, place, phase, line],
            sizes.into(),
            vec![possible_saving, limit.to_owned(), share],
        ]
        .concat()
    };
    let headings = &[
        "operators",
        "module",
        "phase",
        "line",
        ">calls",
        ">mean",
        ">bytes",
        ">arithmetic",
        ">to gain",
        "limit",
        ">of that",
    ];
    Table { headings, rows: merged(rows).into_iter().map(row).collect() }
}
