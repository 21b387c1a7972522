//! The running median on threads, each with several windows in the lanes of vector registers.

use std::{array, thread};

use flodl::{Element, Result, backend};

use super::Lines;
use crate::vectors::widely;

const LANES: usize = 16;
/// Long lines are cut into tracks of this many medians, so that a single line fills the lanes too.
const LONGEST_TRACK: usize = 2048;
/// Fewer elements do not pay for a thread.
const LEAST_PER_THREAD: usize = 1 << 14;

pub(super) trait Real: Element + PartialOrd + From<f32> {}

impl Real for f32 {}
impl Real for f64 {}

/// A part of one line.
#[derive(Clone, Copy, Default)]
struct Track {
    /// The index of the line's first element.
    first: usize,
    start: usize,
    count: usize,
}

pub(super) fn filter<T: Real>(values: &[T], lines: Lines, size: usize) -> Result<Vec<T>> {
    let Lines { outer, length, inner } = lines;
    let threads = backend::num_threads()?.min(values.len().div_ceil(LEAST_PER_THREAD));
    let (rows, mut medians) =
        ((outer * length).div_ceil(threads), vec![T::default(); values.len()]);
    let work = |(number, slab): (usize, &mut [T])| fill(values, lines, size, number * rows, slab);
    thread::scope(|scope| {
        let mut slabs = medians.chunks_mut(rows * inner).enumerate();
        let own = slabs.next();
        slabs.try_for_each(|slab| {
            thread::Builder::new().spawn_scoped(scope, move || work(slab)).map(drop)
        })?;
        own.into_iter().for_each(work);
        std::io::Result::Ok(())
    })?;
    Ok(medians)
}

/// Fills the rows from `first_row` on, a row being `inner` elements.
fn fill<T: Real>(values: &[T], lines: Lines, size: usize, first_row: usize, slab: &mut [T]) {
    let (Lines { length, inner, .. }, mut tracks) = (lines, Vec::new());
    let (mut row, end) = (first_row, first_row + slab.len() / inner);
    while row < end {
        let start = row % length;
        let (first, count) =
            ((row - start) * inner, LONGEST_TRACK.min(length - start).min(end - row));
        tracks.extend((first..first + inner).map(|first| Track { first, start, count }));
        row += count;
    }
    let mut sorted = vec![[T::default(); LANES]; size];
    for group in tracks.chunks(LANES) {
        let lanes = array::from_fn(|lane| group.get(lane).copied().unwrap_or_default());
        slide(values, lines, &lanes, &mut sorted, |index, median| {
            slab[index - first_row * inner] = median
        });
    }
}

fn slide<T: Real>(
    values: &[T],
    Lines { length, inner, .. }: Lines,
    tracks: &[Track; LANES],
    sorted: &mut [[T; LANES]],
    mut give: impl FnMut(usize, T),
) {
    let (size, infinity) = (sorted.len(), T::from(f32::INFINITY));
    // The value that enters each window at a step.
    let entering = |step: usize| -> [T; LANES] {
        array::from_fn(|lane| {
            let Track { first, start, .. } = tracks[lane];
            least(
                values[first
                    + mirrored((start + step) as isize - (size / 2) as isize, length) * inner],
                infinity,
            )
        })
    };
    sorted.fill([infinity; LANES]);
    for step in 0..size - 1 + tracks.iter().map(|track| track.count).max().unwrap_or(0) {
        let (leaving, coming) =
            (step.checked_sub(size).map_or([infinity; LANES], entering), entering(step));
        widely(
            #[inline(always)]
            || exchange(sorted, leaving, coming),
        );
        let Some(done) = (step + 1).checked_sub(size) else { continue };
        for (track, &median) in
            tracks.iter().zip(&sorted[size / 2]).filter(|(track, _)| done < track.count)
        {
            give(track.first + (track.start + done) * inner, median);
        }
    }
}

fn mirrored(place: isize, length: usize) -> usize {
    let place = if place < 0 { -1 - place } else { place } as usize;
    if place < length {
        place
    } else {
        (place % (2 * length)).min(2 * length - 1 - place % (2 * length))
    }
}

/// Takes `leaving` out of each lane's sorted values, and puts `coming` in.
#[inline(always)]
fn exchange<T: Real>(sorted: &mut [[T; LANES]], leaving: [T; LANES], coming: [T; LANES]) {
    let mut below = [T::from(f32::NEG_INFINITY); LANES];
    for place in 1..sorted.len() {
        let (mut own, next) = (sorted[place - 1], sorted[place]);
        for lane in 0..LANES {
            let kept = if own[lane] < leaving[lane] { own[lane] } else { next[lane] };
            own[lane] = most(below[lane], least(kept, coming[lane]));
            below[lane] = kept;
        }
        sorted[place - 1] = own;
    }
    for lane in 0..LANES {
        sorted[sorted.len() - 1][lane] = most(below[lane], coming[lane]);
    }
}

/// One instruction, unlike `min`. If `a` is NaN, it gives `b`.
fn least<T: Real>(a: T, b: T) -> T {
    if a < b { a } else { b }
}

fn most<T: Real>(a: T, b: T) -> T {
    if a > b { a } else { b }
}
