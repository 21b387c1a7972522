//! Linear interpolation and average pooling, which take a weighted sum over a window along each axis.
//!
//! ```text
//! y[o] = Σ weight(o, i) · x[i]      for i in a window whose start is looked up
//! dx[i] = Σ weight(o, i) · dy[o]    for o in such a window
//! ```
//!
//! So the backward pass needs no atomic additions. An element whose weight is zero takes no part, even if it is NaN.

use std::ops::Range;

use super::filters::{Filter, Resampling};
use super::indexing::{looked_up, with_lookup};
use super::reduce::way;
use super::{Rule, Signature, tiles};
use crate::fusion::loops::{Builder, Fold, Function, Loop, Val, held_as};
use crate::fusion::program::{Operand, Program};

/// A loop loads at most this many elements for one result. With more, each axis has a loop of its own.
const MOST_LOADS: usize = 16;
/// The batch and the channels come before the axes that are resampled.
const FIRST_AXIS: usize = 2;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Filter::reader(name).map(|_| {
        (|call, program| tiles::averaged(call).or_else(|| resampled(call, program))) as Rule
    })
}

fn resampled(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let is_backward = call.name.ends_with("_backward");
    // The overload `vec` of an interpolation has its scales in a list.
    (!call.has("scale_factors")).then_some(())?;
    let (from, to) =
        (call.tensor(if is_backward { "grad_output" } else { "self" })?, call.result(0)?);
    let (input, output) = if is_backward { (to, from) } else { (from, to) };
    let axes =
        Resampling::of(call, input.sizes().get(FIRST_AXIS..)?, &output.sizes()[FIRST_AXIS..])?;
    let windows = (FIRST_AXIS..).zip(axes).map(|(axis, own)| Windows::new(axis, own, is_backward));
    let mut windows = windows.collect::<Option<Vec<_>>>()?;
    if windows.iter().map(|own| own.length).product::<usize>() <= MOST_LOADS {
        return Some(vec![unrolled(&windows, from, to)?]);
    }
    let (mut from, mut loops) = (from.clone(), Vec::new());
    // Axes that shrink come first, so that what lies between two loops stays small.
    windows.sort_by_key(|own| to.sizes()[own.axis] > from.sizes()[own.axis]);
    for (at, own) in windows.iter().enumerate() {
        let mut sizes = from.sizes().to_vec();
        sizes[own.axis] = to.sizes()[own.axis];
        let next = match at + 1 < windows.len() {
            true => program.scratch_like(held_as(to.real_dtype()?), &sizes, &from),
            false => to.clone(),
        };
        loops.push(match own.length {
            ..=MOST_LOADS => unrolled(std::slice::from_ref(own), &from, &next)?,
            _ => reduced(own, &from, &next)?,
        });
        from = next;
    }
    Some(loops)
}

/// Along one axis, a window for each position of the loop's result. All have one length, and their starts lie on a
/// line, so a window may also hold elements of weight zero.
struct Windows {
    axis: usize,
    resampling: Resampling,
    is_backward: bool,
    length: usize,
    /// The window of position `p` starts at `(p · rise + offset) / run`, moved to lie within the axis.
    rise: i64,
    run: i64,
    offset: i64,
    last_start: usize,
}

impl Windows {
    fn new(axis: usize, resampling: Resampling, is_backward: bool) -> Option<Self> {
        let mut needed = Vec::from_iter((0..resampling.outputs).map(|at| resampling.support(at)));
        let (mut slope, mut size) = (resampling.slope(), resampling.inputs);
        if is_backward {
            (needed, size) = (inverted(&needed, size), resampling.outputs);
            slope.reverse();
        }
        let [rise, run] = slope.map(|own| own.max(1) as i64);
        let needed = (0_i64..).zip(needed).filter(|(_, range)| !range.is_empty());
        // The largest offset with which no window starts too late.
        let offset = needed
            .clone()
            .map(|(at, range)| (range.start as i64 + 1) * run - 1 - at * rise)
            .min()?;
        let start = |at: i64| ((at * rise + offset).max(0) / run) as usize;
        let length = needed.map(|(at, range)| range.end - start(at)).max()?;
        let last_start = size - length;
        Some(Self { axis, resampling, is_backward, length, rise, run, offset, last_start })
    }

    fn start<'b>(&self, builder: &'b Builder) -> Val<'b> {
        let line = builder.index_along(self.axis).mul_add(self.rise as f64, self.offset as f64);
        let start = line.with(Function::Maximum, 0.0) / self.run as f64;
        start.with(Function::Minimum, self.last_start as f64)
    }

    /// The weight of the element at `position`, which is an integer.
    fn weight<'b>(&self, position: Val<'b>, builder: &'b Builder) -> Val<'b> {
        let own = builder.index_along(self.axis);
        let (output, input) = if self.is_backward { (position, own) } else { (own, position) };
        self.resampling.weight(output, input)
    }

    /// The element at that place of every window, indexed by the window's start.
    fn element(&self, whole: &Operand, place: usize) -> Operand {
        whole.sliced(self.axis, place, self.last_start + 1, 1)
    }
}

/// For each of `count` positions, the ranges that hold it. The ranges' starts and ends must be in order.
fn inverted(ranges: &[Range<usize>], count: usize) -> Vec<Range<usize>> {
    let holding = |at| {
        ranges.partition_point(|own| own.end <= at)..ranges.partition_point(|own| own.start <= at)
    };
    (0..count).map(holding).collect()
}

/// Loads each element of the windows by itself.
fn unrolled(windows: &[Windows], from: &Operand, to: &Operand) -> Option<Loop> {
    let builder = Builder::new(to.sizes());
    let starts = Vec::from_iter(windows.iter().map(|own| (own.axis, own.start(&builder))));
    let mut terms: Vec<(Operand, Option<Val<'_>>)> = vec![(from.clone(), None)];
    for (own, &(_, start)) in windows.iter().zip(&starts) {
        let weights = (0..own.length).map(|place| own.weight(start + place as f64, &builder));
        let weights = Vec::from_iter(weights);
        let finer = terms.iter().flat_map(|(whole, earlier)| {
            weights.iter().enumerate().map(move |(place, &weight)| {
                (own.element(whole, place), Some(earlier.map_or(weight, |all| all * weight)))
            })
        });
        terms = finer.collect();
    }
    let mut total = builder.constant(0.into(), to.dtype()?)?;
    for (table, weight) in terms {
        total = looked_up(&table, &starts, &builder)?
            .mul_add(weight?, total)
            .if_else(weight?.gt(0.0), total);
    }
    builder.store(to, total)?;
    Some(builder.finish())
}

/// Gives the loop an axis that goes through the window.
fn reduced(windows: &Windows, from: &Operand, to: &Operand) -> Option<Loop> {
    let (axis, through) = (windows.axis, to.sizes().len());
    let builder = Builder::new(&[to.sizes(), &[windows.length]].concat());
    let axes = (0..through).map(|own| if own == axis { through } else { own });
    let first = builder.access(&from.sliced(axis, 0, windows.length, 1), axes)?;
    let start = windows.start(&builder);
    let (access, index) = with_lookup(first, &windows.element(from, 0), &[(axis, start)])?;
    let weight = windows.weight(start + builder.index_along(through), &builder);
    let term = (builder.gather(access, index) * weight).if_else(weight.gt(0.0), 0.0);
    let total = term.reduce(Fold::Sum, 1 << through, way(from, 1 << axis));
    builder.write(builder.access(to, 0..)?, total);
    Some(builder.finish())
}
