//! Max pooling of images. A loop has no conditions on its loads, so each part of the border, where
//! windows are cut short, has a loop of its own.

use std::ops::Range;

use super::tiles::{LONGEST_SIDE, Tiles};
use super::{Rule, Signature};
use crate::fusion::loops::{Builder, Loop};
use crate::fusion::program::{Operand, Program};

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "max_pool2d_with_indices" => forward,
        "max_pool2d_with_indices_backward" => backward,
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
    /// The windows along the height, and along the width.
    fn of(call: &Signature<'_>, pooled: &Operand) -> Option<[Self; 2]> {
        let (sizes, lengths) = (call.tensor("self")?.sizes(), call.pair("kernel_size")?);
        let (strides, paddings) = (call.pair("stride").unwrap_or(lengths), call.pair("padding")?);
        let is_small = lengths.iter().chain(&strides).all(|&side| side <= LONGEST_SIDE);
        (is_small && sizes.len() == 4 && call.pair("dilation")? == [1, 1]).then(|| {
            [0, 1].map(|axis| Self {
                count: pooled.sizes()[2 + axis],
                length: lengths[axis],
                stride: strides[axis],
                padding: paddings[axis],
                size: sizes[2 + axis],
            })
        })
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

fn grid<T: Clone>(
    ys: impl IntoIterator<Item = T>,
    xs: impl IntoIterator<Item = T> + Clone,
) -> Vec<[T; 2]> {
    ys.into_iter().flat_map(|y| xs.clone().into_iter().map(move |x| [y.clone(), x])).collect()
}

/// `counts` rows and columns of images, from `start` on and `steps` apart.
fn patch(images: &Operand, start: [usize; 2], counts: [usize; 2], steps: [usize; 2]) -> Operand {
    images.sliced(2, start[0], counts[0], steps[0]).sliced(3, start[1], counts[1], steps[1])
}

fn forward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (images, result, places) = (call.tensor("self")?, call.result(0)?, call.result(1)?);
    let [down, across] = Windows::of(call, result)?;
    let (steps, width) = ([down.stride, across.stride], across.size);
    let part = |[ys, xs]: [Range<usize>; 2]| {
        let counts = [ys.len(), xs.len()];
        let [result, places] =
            [result, places].map(|whole| patch(whole, [ys.start, xs.start], counts, [1, 1]));
        let (builder, mut best) = (Builder::new(result.sizes()), None);
        for [y, x] in grid(down.elements(ys.start), across.elements(xs.start)) {
            let value = builder.load(&patch(images, [y, x], counts, steps))?;
            let place = builder.index(y * width + x, &[0, 0, steps[0] * width, steps[1]]);
            let (most, at) = *best.get_or_insert((value, place));
            let wins = value.gt(most) | !value.eq(value);
            best = Some((value.if_else(wins, most), place.if_else(wins, at)));
        }
        builder.store(&result, best?.0)?;
        builder.store(&places, best?.1)?;
        Some(builder.finish())
    };
    grid(down.runs_of_windows(), across.runs_of_windows()).into_iter().map(part).collect()
}

fn backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (grad, places, result) =
        (call.tensor("grad_output")?, call.tensor("indices")?, call.result(0)?);
    let [down, across] = Windows::of(call, grad)?;
    let (steps, width) = ([down.stride, across.stride], across.size);
    if down.tile() && across.tile() {
        return Tiles::new(result, grad)?.fill(|builder, of_tile| {
            let place = builder.index(0, &[0, 0, steps[0] * width, width, steps[1], 1]);
            Some(of_tile(grad)?.if_else(of_tile(places)?.eq(place), 0.0))
        });
    }
    let part = |[ys, xs]: [Range<usize>; 2]| {
        let counts = [ys.len(), xs.len()];
        let builder = Builder::new(&[&result.sizes()[..2], &counts].concat());
        for [y, x] in grid(down.block(ys.start), across.block(xs.start)) {
            let place = builder.index(y * width + x, &[0, 0, steps[0] * width, steps[1]]);
            let mut total = builder.constant(0.into(), result.dtype()?)?;
            for window in grid(down.over(y), across.over(x)) {
                let of_window = |whole| builder.load(&patch(whole, window, counts, [1, 1]));
                total = total + of_window(grad)?.if_else(of_window(places)?.eq(place), 0.0);
            }
            builder.store(&patch(result, [y, x], counts, steps), total)?;
        }
        Some(builder.finish())
    };
    grid(down.runs_of_blocks(), across.runs_of_blocks()).into_iter().map(part).collect()
}
