//! Events as tensors.

use std::ops::RangeInclusive;

use flodl::{DType, Result, Tensor};

use super::sensor::Layout;
use crate::require::require;

/// Events in columns of `i64`, on one device. A camera gives them sorted by time, y, x and polarity.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Events {
    /// The column of each one's pixel.
    pub x: Tensor,
    /// The row.
    pub y: Tensor,
    /// The time, in microseconds.
    pub t: Tensor,
    /// 1 for ON and 0 for OFF.
    pub polarity: Tensor,
    /// The sensor's height and width.
    pub shape: [usize; 2],
}

impl Events {
    /// Sorts a sensor's events, whose times count from `start`.
    pub(super) fn unpack(
        packed: &Tensor,
        start: i64,
        layout: Layout,
        shape: [usize; 2],
    ) -> Result<Self> {
        let (sorted, _) = packed.sort(0, false)?;
        let from = |shift: u32| sorted.bitwise_right_shift(i64::from(shift));
        let between = |low: u32, high: u32| from(low)?.bitwise_and((1_i64 << (high - low)) - 1);
        Ok(Self {
            x: between(1, layout.y_shift)?,
            y: between(layout.y_shift, layout.time_shift)?,
            t: (from(layout.time_shift)? + start)?,
            polarity: sorted.bitwise_and(1)?,
            shape,
        })
    }

    /// From rows of (x, y, t, polarity), as [`rows`](Self::rows) gives them and a file has them.
    #[track_caller]
    pub fn from_rows(rows: &Tensor, shape: [usize; 2]) -> Result<Self> {
        const OP: &str = "Events::from_rows";
        let (dtype, size) = (rows.dtype(), rows.shape());
        require!(
            dtype == DType::I64 && matches!(size[..], [_, 4]),
            OP,
            Shape,
            "expected i64[events, 4]; got {dtype}{size:?}"
        );
        let column = |index| rows.select(1, index);
        let events =
            Self { x: column(0)?, y: column(1)?, t: column(2)?, polarity: column(3)?, shape };
        for (name, values, end) in [
            ("x", &events.x, shape[1]),
            ("y", &events.y, shape[0]),
            ("polarity", &events.polarity, 2),
        ] {
            let strays = values.lt(0)?.logical_or(&values.ge(end)?)?.any(..)?.item::<bool>()?;
            require!(!strays, OP, Index, "some {name} is negative, or not below {end}");
        }
        Ok(events)
    }

    /// Those of several intervals, one after another.
    #[track_caller]
    pub fn cat(parts: &[Self]) -> Result<Self> {
        let shapes = Vec::from_iter(parts.iter().map(|part| part.shape));
        let agree = !shapes.is_empty() && shapes.iter().all(|shape| *shape == shapes[0]);
        require!(
            agree,
            "Events::cat",
            Shape,
            "expected the events of one sensor; got those of {shapes:?}"
        );
        let join = |column: fn(&Self) -> &Tensor| {
            Tensor::cat(&Vec::from_iter(parts.iter().map(column)), 0)
        };
        Ok(Self {
            x: join(|part| &part.x)?,
            y: join(|part| &part.y)?,
            t: join(|part| &part.t)?,
            polarity: join(|part| &part.polarity)?,
            shape: shapes[0],
        })
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.t.numel()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// `[events, 4]`, each row (x, y, t, polarity).
    #[track_caller]
    pub fn rows(&self) -> Result<Tensor> {
        Tensor::stack(&[&self.x, &self.y, &self.t, &self.polarity], 1)
    }

    /// `f32[bins, height, width]`, to train on. The bins are evenly spaced in time, from the first of
    /// `span_us` to its last. Each event in that span counts as 1 if ON and as -1 if OFF, shared linearly
    /// between the two nearest bins.
    #[track_caller]
    pub fn voxel_grid(&self, bins: usize, span_us: RangeInclusive<i64>) -> Result<Tensor> {
        // Sums of whole numbers are the same in any order, which those of floats on a GPU are not.
        const ONE: f64 = (1 << 24) as f64;
        let ((first, last), [height, width]) = (span_us.into_inner(), self.shape);
        let length = last.checked_sub(first).filter(|&length| length > 0 && bins > 0);
        require!(
            length.is_some(),
            "Events::voxel_grid",
            InvalidArgument,
            "expected some bins and some time; got {bins} for {first}..={last} µs"
        );
        let grid = Tensor::zeros(&[bins, height, width], self.t.options())?;
        let spacing = (bins - 1) as f64 / (last - first) as f64;
        let place = ((self.t.clamp(first, last)? - first)?.to_dtype(DType::F64)? * spacing)?;
        let sign =
            (((&self.polarity * 2)? - 1)? * self.t.ge(first)?.logical_and(&self.t.le(last)?))?;
        let later = (place.frac()? * ONE)?.round()?.to_dtype(DType::I64)?;
        let (bin, pixel) = (place.to_dtype(DType::I64)?, (&self.x + &self.y * width)?);
        for (step, weight) in [(0, (ONE as i64 - &later)?), (1, later)] {
            let cells = (&pixel + (&bin + step)?.clamp_max(bins - 1)? * (height * width))?;
            grid.flatten(0, 2)?.index_add_(0, &cells, &(weight * &sign)?)?;
        }
        grid.to_dtype(DType::F32)? / ONE
    }
}
