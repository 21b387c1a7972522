//! The bytes of a buffer that a strided view touches.

/// After this many steps, two regions are taken to overlap. Slices of one tensor need a handful.
const MOST_STEPS: usize = 100_000;

/// The bytes `start + Σ index · stride`, with each index from zero to its axis's last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    start: usize,
    /// Stride and last index, by falling stride. An element's bytes are one more axis.
    axes: Vec<(usize, usize)>,
}

impl Region {
    /// A buffer's first byte.
    pub const FIRST: Self = Self { start: 0, axes: Vec::new() };

    /// From a tensor's layout, which counts in elements. None if it has no elements.
    pub fn new(offset: usize, sizes: &[usize], strides: &[usize], element: usize) -> Option<Self> {
        let axes = sizes
            .iter()
            .zip(strides)
            .map(|(size, stride)| Some((stride * element, size.checked_sub(1)?)));
        let axes = axes.chain([Some((1, element - 1))]).collect::<Option<_>>()?;
        Some(Self { start: offset * element, axes: simplified(axes) })
    }

    fn last(&self) -> usize {
        self.start + reach(&self.axes)
    }

    /// True only if every byte of `other` is one of these. It may miss such a case.
    pub fn covers(&self, other: &Self) -> bool {
        let has_no_gaps = matches!(self.axes[..], [] | [(1, _)]);
        self == other || (has_no_gaps && self.start <= other.start && other.last() <= self.last())
    }

    /// Whether they share a byte. Interleaved views, such as two columns of a matrix, do not.
    pub fn overlaps(&self, other: &Self) -> bool {
        // A byte is reached forwards from our first, and backwards from the other's last.
        let Some(distance) = other.last().checked_sub(self.start) else { return false };
        let axes = simplified([&self.axes[..], &other.axes[..]].concat());
        is_sum(distance, &axes, &mut { MOST_STEPS })
    }
}

fn reach(axes: &[(usize, usize)]) -> usize {
    axes.iter().map(|(stride, last)| stride * last).sum()
}

/// The same sums from fewer axes: one that steps no further than a finer one reaches joins it.
fn simplified(mut axes: Vec<(usize, usize)>) -> Vec<(usize, usize)> {
    axes.retain(|&(stride, last)| stride > 0 && last > 0);
    axes.sort_unstable();
    axes.dedup_by(|(stride, last), (fine, fine_last)| {
        let joins = stride.is_multiple_of(*fine) && *stride / *fine <= *fine_last + 1;
        if joins {
            *fine_last += *stride / *fine * *last;
        }
        joins
    });
    axes.reverse();
    axes
}

/// Whether some indices along `axes` give exactly `target`.
fn is_sum(target: usize, axes: &[(usize, usize)], steps: &mut usize) -> bool {
    let Some((&(stride, last), finer)) = axes.split_first() else { return target == 0 };
    let fewest = target.saturating_sub(reach(finer)).div_ceil(stride);
    (fewest..=last.min(target / stride)).any(|index| {
        *steps = steps.saturating_sub(1);
        *steps == 0 || is_sum(target - index * stride, finer, steps)
    })
}
