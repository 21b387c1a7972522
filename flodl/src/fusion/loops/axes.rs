//! Moving a loop onto other indices, such as those of a loop that reads what it stores.

use std::cmp::Reverse;

use super::{Access, Affine, Expr, Loop, Mask, axes_of, mask_of};

/// No loop gets more axes than this by being split, so that a [`Mask`] can name them.
const MOST_AXES: usize = 32;

/// An axis that a loop is to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    /// The loop's current axis that this one moves along, and the step. `None` for a broadcast axis.
    pub source: Option<(usize, usize)>,
}

impl Affine {
    fn on_axes(&self, axes: &[Axis], start: &[usize]) -> Self {
        let stride = |axis: &Axis| axis.source.map_or(0, |(old, step)| self.strides[old] * step);
        let skipped: usize = start.iter().zip(&self.strides).map(|(index, by)| index * by).sum();
        Self { offset: self.offset + skipped, strides: axes.iter().map(stride).collect() }
    }
}

impl Access {
    pub fn on_axes(&self, axes: &[Axis]) -> Self {
        Self { at: self.at.on_axes(axes, &[]), ..*self }
    }
}

impl Loop {
    /// The same values and stores over `axes`, whose first point is at the present indices `start`.
    pub fn on_axes(&self, axes: &[Axis], start: &[usize]) -> Self {
        let mut moved = self.clone();
        moved.sizes = axes.iter().map(|axis| axis.size).collect();
        for value in &mut moved.values {
            match &mut value.expr {
                Expr::Load(Access { at, .. })
                | Expr::Gather(Access { at, .. }, _)
                | Expr::Index(at)
                | Expr::Product(_, at) => *at = at.on_axes(axes, start),
                Expr::Reduce(reduction, _) => {
                    let is_reduced = |(old, _)| reduction.axes >> old & 1 == 1;
                    reduction.axes = mask_of(
                        (0..axes.len()).filter(|&at| axes[at].source.is_some_and(is_reduced)),
                    );
                }
                _ => {}
            }
        }
        for store in &mut moved.stores {
            store.access.at = store.access.at.on_axes(axes, start);
        }
        moved
    }

    /// Its own axes, to be changed and given to [`on_axes`](Self::on_axes).
    pub fn axes(&self) -> Vec<Axis> {
        let sizes = self.sizes.iter().enumerate();
        sizes.map(|(axis, &size)| Axis { size, source: Some((axis, 1)) }).collect()
    }

    /// Whether the access reaches each of its elements from one index only, broadcasting aside. The test is
    /// conservative: it may return false for an access that does.
    pub fn is_one_to_one(&self, access: &Access) -> bool {
        let mut axes: Vec<_> = axes_of(access.at.axes()).collect();
        axes.sort_by_key(|&axis| access.at.strides[axis]);
        let mut reach = 0;
        axes.into_iter().all(|axis| {
            let (stride, before) = (access.at.strides[axis], reach);
            reach += stride * (self.sizes[axis] - 1);
            stride > before
        })
    }
}

/// Common axes for two loops, such that an access of each loop reaches the same element at every point.
#[derive(Debug, Default, PartialEq)]
pub struct Alignment {
    pub first: Vec<Axis>,
    pub second: Vec<Axis>,
    /// The first loop's indices at the second's first point.
    pub start: Vec<usize>,
}

impl Alignment {
    fn push(&mut self, size: usize, first: Option<(usize, usize)>, second: Option<(usize, usize)>) {
        self.first.push(Axis { size, source: first });
        self.second.push(Axis { size, source: second });
    }

    /// Finds, for each point of the second loop, the point at which the first has the same element.
    /// The axes are the second's, split where they run across several of the first's.
    pub fn locate((first, a): (&Loop, &Access), (second, b): (&Loop, &Access)) -> Option<Self> {
        let is_affine = a.lookup.is_none() && b.lookup.is_none();
        if (a.buffer, a.dtype) != (b.buffer, b.dtype) || !is_affine || !first.is_one_to_one(a) {
            return None;
        }
        let mut coarsest_first: Vec<_> = axes_of(a.at.axes()).collect();
        coarsest_first.sort_by_key(|&axis| Reverse(a.at.strides[axis]));
        let mut found = Self { start: vec![0; first.sizes.len()], ..Self::default() };
        let mut rest = b.at.offset.checked_sub(a.at.offset)?;
        for &axis in &coarsest_first {
            (found.start[axis], rest) = (rest / a.at.strides[axis], rest % a.at.strides[axis]);
        }
        let mut reach = found.start.clone();
        for (own, &size) in second.sizes.iter().enumerate().rev() {
            if b.at.strides[own] == 0 {
                found.push(size, None, Some((own, 1)));
                continue;
            }
            let mut done = 1;
            while done < size {
                let (stride, left) = (b.at.strides[own] * done, size / done);
                let axis = *coarsest_first.iter().find(|&&axis| a.at.strides[axis] <= stride)?;
                let step = stride / a.at.strides[axis];
                let piece = left.min(first.sizes[axis].div_ceil(step));
                if step * a.at.strides[axis] != stride || piece < 2 || !left.is_multiple_of(piece) {
                    return None;
                }
                reach[axis] += step * (piece - 1);
                found.push(piece, Some((axis, step)), Some((own, done)));
                done *= piece;
            }
        }
        let is_inside = reach.iter().zip(&first.sizes).all(|(reach, size)| reach < size);
        found.first.reverse();
        found.second.reverse();
        (rest == 0 && is_inside && found.first.len() <= MOST_AXES).then_some(found)
    }

    /// Like [`locate`](Self::locate), but the axes also reach every point of the first loop, once.
    ///
    /// The two accesses' broadcast axes are paired with each other. If only one loop has any, the other loop is
    /// repeated along them.
    pub fn join((first, a): (&Loop, &Access), (second, b): (&Loop, &Access)) -> Option<Self> {
        let located = Self::locate((first, a), (second, b))?;
        if !axes_of(a.at.axes()).all(|axis| spans(&located.first, axis, first.sizes[axis])) {
            return None;
        }
        let still: Mask = first.all_axes() & !a.at.axes();
        let mut unpaired: Vec<_> = axes_of(still).map(|axis| (axis, 1)).collect();
        let mut joined = Self::default();
        for (ours, theirs) in located.first.iter().zip(&located.second).rev() {
            if ours.source.is_some() || still == 0 {
                joined.push(ours.size, ours.source, theirs.source);
                continue;
            }
            let mut done = 1;
            while done < theirs.size {
                let (axis, step) = unpaired.pop()?;
                let lefts = [first.sizes[axis] / step, theirs.size / done];
                let piece = lefts[0].min(lefts[1]);
                if !lefts.iter().all(|left| left.is_multiple_of(piece)) {
                    return None;
                }
                joined.push(
                    piece,
                    Some((axis, step)),
                    theirs.source.map(|(own, by)| (own, by * done)),
                );
                unpaired.extend((piece < lefts[0]).then_some((axis, step * piece)));
                done *= piece;
            }
        }
        for (axis, step) in unpaired.into_iter().rev() {
            joined.push(first.sizes[axis] / step, Some((axis, step)), None);
        }
        joined.first.reverse();
        joined.second.reverse();
        (joined.first.len() <= MOST_AXES).then_some(joined)
    }
}

/// Whether `axes` reach each of the `size` indices of a present axis once.
fn spans(axes: &[Axis], present: usize, size: usize) -> bool {
    let along = axes.iter().filter_map(|axis| {
        axis.source.filter(|(old, _)| *old == present).map(|(_, step)| (step, axis.size))
    });
    let mut pieces: Vec<_> = along.collect();
    pieces.sort_unstable();
    pieces.into_iter().try_fold(1, |done, (step, piece)| (step == done).then_some(done * piece))
        == Some(size)
}
