//! The roofline and the curve of memory, as SVG.

use std::fmt::Write;

use super::costs::{Limits, merged};
use super::report::escaped;
use super::{KernelCost, MemoryProfile};
use crate::text::{amount, percent, rate, size, time};

const WIDTH: f64 = 700.0;
const HEIGHT: f64 = 330.0;
/// The plot's edges. Labels go beyond them.
const LEFT: f64 = 90.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = HEIGHT - 40.0;

/// An SVG image in the making. Places are shares of the plot's width and height, from its lower left.
struct Plot(String);

fn pixel((x, y): (f64, f64)) -> (f64, f64) {
    (LEFT + x.clamp(0.0, 1.0) * (RIGHT - LEFT), BOTTOM - y.clamp(0.0, 1.0) * (BOTTOM - TOP))
}

impl Plot {
    fn new(description: &str, across: &str) -> Self {
        let mut plot = Self(format!(
            "<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=img aria-label=\"{description}\">\n"
        ));
        plot.text((0.5, 0.0), (0.0, 34.0), "middle", across);
        plot
    }

    fn line(&mut self, class: &str, places: impl IntoIterator<Item = (f64, f64)>) {
        let points =
            Vec::from_iter(places.into_iter().map(pixel).map(|(x, y)| format!("{x:.1},{y:.1}")));
        let _ = writeln!(self.0, "<polyline class={class} points=\"{}\"/>", points.join(" "));
    }

    fn text(&mut self, place: (f64, f64), (right, down): (f64, f64), anchor: &str, text: &str) {
        let (x, y) = pixel(place);
        let _ = writeln!(
            self.0,
            "<text x={:.1} y={:.1} text-anchor={anchor}>{}</text>",
            x + right,
            y + down,
            escaped(text)
        );
    }

    fn level(&mut self, y: f64, label: &str) {
        self.line("grid", [(0.0, y), (1.0, y)]);
        self.text((0.0, y), (-6.0, 4.0), "end", label);
    }

    fn dot(&mut self, class: &str, place: (f64, f64), radius: f64, tip: &str) {
        let (x, y) = pixel(place);
        let _ = writeln!(
            self.0,
            "<circle class={class} cx={x:.1} cy={y:.1} r={radius:.1}><title>{}</title></circle>",
            escaped(tip)
        );
    }

    fn finish(self) -> String {
        self.0 + "</svg>"
    }
}

/// A logarithmic axis, between two powers of ten.
struct Decades(i32, i32);

impl Decades {
    fn around(values: impl Iterator<Item = f64> + Clone) -> Self {
        let logs = values.map(f64::log10);
        let (least, most) = (logs.clone().fold(f64::MAX, f64::min), logs.fold(f64::MIN, f64::max));
        Self(least.floor() as i32, (most + 0.1).ceil() as i32)
    }

    fn place(&self, value: f64) -> f64 {
        (value.log10() - f64::from(self.0)) / f64::from(self.1 - self.0)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (self.0..=self.1).map(|power| 10_f64.powi(power))
    }
}

/// There is none unless some kernel does arithmetic. One with a thousandth of the time is too small to draw.
pub(super) fn roofline(costs: &[KernelCost], limits: &Limits) -> Option<String> {
    let whole: f64 = costs.iter().map(|row| row.total.as_secs_f64()).sum();
    let mut rows = merged(costs);
    rows.retain(|row| row.flops > 0 && row.bytes > 0 && row.total.as_secs_f64() > whole / 1000.0);
    rows.sort_by_key(|row| std::cmp::Reverse(row.total));
    rows.first()?;
    let point = |row: &KernelCost| {
        (row.flops as f64 / row.bytes as f64, row.flops as f64 / row.mean().as_secs_f64())
    };
    let ridges = limits.flops.values().map(|&peak| (peak / limits.bandwidth, peak));
    let points = rows.iter().map(point).chain(ridges);
    let (xs, ys) =
        (Decades::around(points.clone().map(|(x, _)| x)), Decades::around(points.map(|(_, y)| y)));
    let place = |(x, y)| (xs.place(x), ys.place(y));

    let mut plot = Plot::new(
        "The rate of each kernel by its operations for each byte",
        "operations for each byte",
    );
    ys.ticks().for_each(|tick| {
        plot.level(ys.place(tick), &rate(tick, "FLOP").replace(".00", "").replace(".0", ""))
    });
    for tick in xs.ticks() {
        plot.line("grid", [(xs.place(tick), 0.0), (xs.place(tick), 1.0)]);
        plot.text((xs.place(tick), 0.0), (0.0, 16.0), "middle", &(tick as f32).to_string());
    }
    let on_slope = |x: f64| place((x, x * limits.bandwidth));
    let start = 10_f64.powi(xs.0).max(10_f64.powi(ys.0) / limits.bandwidth);
    let top = limits.flops.values().copied().reduce(f64::max).unwrap_or(10_f64.powi(ys.1));
    let end = (top / limits.bandwidth).min(10_f64.powi(xs.1));
    plot.line("roof", [on_slope(start), on_slope(end)]);
    plot.text(on_slope((start * end).sqrt()), (-8.0, -8.0), "end", &rate(limits.bandwidth, "B"));
    for (name, &peak) in &limits.flops {
        let ridge = on_slope(peak / limits.bandwidth);
        plot.line("roof", [ridge, (1.0, ys.place(peak))]);
        plot.text(ridge, (-8.0, -4.0), "end", &format!("{name}: {}", rate(peak, "FLOP")));
    }
    for row in &rows {
        let origin = row.origin.as_ref().map_or(String::new(), ToString::to_string);
        let work = format!(
            "{} and {} in {}",
            amount(row.flops as f64, "FLOP"),
            size(row.bytes),
            time(row.mean())
        );
        let tip = format!(
            "{}\n{origin}\n{work}: {} of the limit",
            row.operators,
            percent(row.share_of_limit())
        );
        let class = if row.share_of_limit() < 0.5 { "far" } else { "near" };
        plot.dot(
            class,
            place(point(row)),
            2.5 + 22.0 * (row.total.as_secs_f64() / whole).sqrt(),
            &tip,
        );
    }
    Some(plot.finish())
}

/// A long curve is drawn by the highest of each stretch.
pub(super) fn memory(profile: &MemoryProfile) -> Option<String> {
    let curve = Vec::from_iter(
        profile
            .curve
            .chunks(profile.curve.len().div_ceil(1200).max(1))
            .filter_map(|stretch| stretch.iter().max().copied()),
    );
    let most = curve.iter().copied().max().filter(|&most| most > 0)?;
    let step = (most / 6).next_power_of_two();
    let top = (most + 1).next_multiple_of(step);
    let place = |(at, &bytes): (usize, &usize)| {
        (at as f64 / (curve.len() - 1).max(1) as f64, bytes as f64 / top as f64)
    };

    let mut plot = Plot::new(
        "The memory in use over the traced steps",
        "operators and kernels, in their order",
    );
    (0..=top).step_by(step).for_each(|bytes| {
        plot.level(
            bytes as f64 / top as f64,
            &if bytes == 0 { "0".to_owned() } else { size(bytes) },
        )
    });
    plot.line(
        "area",
        [(0.0, 0.0)].into_iter().chain(curve.iter().enumerate().map(place)).chain([(1.0, 0.0)]),
    );
    let peak = place(curve.iter().enumerate().find(|(_, bytes)| **bytes == most)?);
    let origin = profile
        .peak_at
        .as_ref()
        .map_or(String::new(), |origin| format!(" in {}, {}", origin.place(), origin.phase));
    plot.dot("far", peak, 4.0, &size(most));
    let (shift, anchor) = if peak.0 < 0.5 { (8.0, "start") } else { (-8.0, "end") };
    plot.text(peak, (shift, -6.0), anchor, &format!("{}{origin}", size(most)));
    Some(plot.finish())
}
