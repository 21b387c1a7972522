//! Max pooling of images and volumes. A loop has no conditions on its loads, so each part of the border, where
//! windows are cut short, has a loop of its own.

use std::ops::Range;

use super::tiles::{LONGEST_SIDE, Tiles};
use super::{Rule, Signature};
use crate::fusion::loops::{Builder, Loop, Val};
use crate::fusion::program::{Operand, Program};

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "max_pool2d_with_indices" | "max_pool3d_with_indices" => forward,
        "max_pool2d_with_indices_backward" | "max_pool3d_with_indices_backward" => backward,
        _ => return None,
    })
}

/// The windows along one axis.
struct Windows {
    count: usize,
    length: usize,
    stride: usize,
    padding: usize,
    /// The images' length along this axis.
    size: usize,
}

impl Windows {
    /// The windows along each axis after the batch and the channels.
    fn of(call: &Signature<'_>, pooled: &Operand) -> Option<Vec<Self>> {
        let rank = if call.name.starts_with("max_pool3d") { 3 } else { 2 };
        let sizes = call.tensor("self")?.sizes().get(2..).filter(|own| own.len() == rank)?;
        let each = sizes.iter().enumerate().map(|(axis, &size)| {
            let length = call.for_axis("kernel_size", axis)?;
            let stride = call.for_axis("stride", axis).unwrap_or(length);
            let (count, padding) = (pooled.sizes()[2 + axis], call.for_axis("padding", axis)?);
            (length.max(stride) <= LONGEST_SIDE && call.for_axis("dilation", axis)? == 1)
                .then_some(Self { count, length, stride, padding, size })
        });
        each.collect()
    }

    fn elements(&self, window: usize) -> Range<usize> {
        let start = window * self.stride;
        start.saturating_sub(self.padding)..(start + self.length - self.padding).min(self.size)
    }

    fn over(&self, element: usize) -> Range<usize> {
        let end = element + self.padding + 1;
        end.saturating_sub(self.length).div_ceil(self.stride)
            ..end.div_ceil(self.stride).min(self.count)
    }

    /// The elements from the start of one stride to the next.
    fn block(&self, block: usize) -> Range<usize> {
        block * self.stride..((block + 1) * self.stride).min(self.size)
    }

    fn tile(&self) -> bool {
        (self.stride, self.padding, self.size) == (self.length, 0, self.count * self.length)
    }

    /// Runs of windows that have their elements in the same places.
    fn runs_of_windows(&self) -> Vec<Range<usize>> {
        runs(self.count, |window| relative(self.elements(window), window * self.stride))
    }

    /// Runs of blocks that lie under windows in the same way.
    fn runs_of_blocks(&self) -> Vec<Range<usize>> {
        let windows = |block| self.block(block).map(move |at| relative(self.over(at), block));
        runs(self.size.div_ceil(self.stride), |block| Vec::from_iter(windows(block)))
    }
}

fn relative(range: Range<usize>, origin: usize) -> Vec<usize> {
    range.map(|at| at.wrapping_sub(origin)).collect()
}

fn runs<T: PartialEq>(count: usize, kind: impl Fn(usize) -> T) -> Vec<Range<usize>> {
    let all: Vec<_> = (0..count).collect();
    all.chunk_by(|&a, &b| kind(a) == kind(b)).map(|run| run[0]..run[0] + run.len()).collect()
}

/// Each way to take one item for every axis, with the last axis changing fastest.
fn grid<T: Clone>(axes: impl Iterator<Item = impl IntoIterator<Item = T> + Clone>) -> Vec<Vec<T>> {
    axes.fold(vec![Vec::new()], |points, items| {
        let longer = |point: Vec<T>| {
            items.clone().into_iter().map(move |item| [&point[..], &[item]].concat())
        };
        points.into_iter().flat_map(longer).collect()
    })
}

/// A loop over a run of windows or of blocks along each axis.
struct Part<'a> {
    windows: &'a [Windows],
    runs: Vec<Range<usize>>,
    builder: Builder,
}

impl<'a> Part<'a> {
    fn new(windows: &'a [Windows], runs: Vec<Range<usize>>, result: &Operand) -> Self {
        let sizes = result.sizes()[..2].iter().copied().chain(runs.iter().map(Range::len));
        Self { windows, builder: Builder::new(&Vec::from_iter(sizes)), runs }
    }

    /// All combinations of what `along` gives for the start of each axis's run.
    fn points(&self, along: fn(&Windows, usize) -> Range<usize>) -> Vec<Vec<usize>> {
        grid(self.windows.iter().zip(&self.runs).map(|(own, run)| along(own, run.start)))
    }

    /// One element for each point of the loop, from `start` on.
    fn patch(&self, whole: &Operand, start: &[usize], step: fn(&Windows) -> usize) -> Operand {
        (0..start.len()).fold(whole.clone(), |patch, axis| {
            patch.sliced(2 + axis, start[axis], self.runs[axis].len(), step(&self.windows[axis]))
        })
    }

    fn of_pooled(&self, whole: &Operand, start: &[usize]) -> Operand {
        self.patch(whole, start, |_| 1)
    }

    fn of_images(&self, whole: &Operand, start: &[usize]) -> Operand {
        self.patch(whole, start, |own| own.stride)
    }

    /// The index within its channel of each element that [`of_images`](Self::of_images) has.
    fn place(&self, start: &[usize]) -> Val<'_> {
        let (mut offset, mut strides, mut pitch) = (0, vec![0; 2 + start.len()], 1);
        for (axis, own) in self.windows.iter().enumerate().rev() {
            (offset, strides[2 + axis]) = (offset + start[axis] * pitch, own.stride * pitch);
            pitch *= own.size;
        }
        self.builder.index(offset, &strides)
    }
}

fn forward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (images, result, places) = (call.tensor("self")?, call.result(0)?, call.result(1)?);
    let windows = Windows::of(call, result)?;
    let each = grid(windows.iter().map(Windows::runs_of_windows)).into_iter().map(|runs| {
        let first = Vec::from_iter(runs.iter().map(|run| run.start));
        let (part, mut best) = (Part::new(&windows, runs, result), None);
        for element in part.points(Windows::elements) {
            let value = part.builder.load(&part.of_images(images, &element))?;
            let place = part.place(&element);
            let (most, at) = *best.get_or_insert((value, place));
            let wins = value.gt(most) | !value.eq(value);
            best = Some((value.if_else(wins, most), place.if_else(wins, at)));
        }
        part.builder.store(&part.of_pooled(result, &first), best?.0)?;
        part.builder.store(&part.of_pooled(places, &first), best?.1)?;
        Some(part.builder.finish())
    });
    each.collect()
}

fn backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (grad, places, result) =
        (call.tensor("grad_output")?, call.tensor("indices")?, call.result(0)?);
    let windows = Windows::of(call, grad)?;
    if let [down, across] = &windows[..]
        && down.tile()
        && across.tile()
    {
        let width = across.size;
        return Tiles::new(result, grad)?.fill(|builder, of_tile| {
            let place = builder.index(0, &[0, 0, down.stride * width, width, across.stride, 1]);
            Some(of_tile(grad)?.if_else(of_tile(places)?.eq(place), 0.0))
        });
    }
    let each = grid(windows.iter().map(Windows::runs_of_blocks)).into_iter().map(|runs| {
        let part = Part::new(&windows, runs, result);
        for element in part.points(Windows::block) {
            let place = part.place(&element);
            let mut total = part.builder.constant(0.into(), result.dtype()?)?;
            for window in grid(windows.iter().zip(&element).map(|(own, &at)| own.over(at))) {
                let of_window = |whole| part.builder.load(&part.of_pooled(whole, &window));
                total = total + of_window(grad)?.if_else(of_window(places)?.eq(place), 0.0);
            }
            part.builder.store(&part.of_images(result, &element), total)?;
        }
        Some(part.builder.finish())
    });
    each.collect()
}
