//! Operators that go between an image and a smaller one, each of whose elements stands for one tile.

use super::movement::copy;
use super::reduce::way;
use super::{Rule, Signature};
use crate::fusion::loops::{Builder, Fold, Loop, Mask, Val};
use crate::fusion::program::Operand;

/// Up to this size, each element of a window or a tile is a load of its own.
pub(super) const LONGEST_SIDE: usize = 3;
/// The axes of [`Tiles::large`] that go from tile to tile, and those that stay within one.
const BETWEEN: [usize; 4] = [0, 1, 2, 4];
const WITHIN: Mask = 1 << 3 | 1 << 5;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "upsample_nearest2d" => |call, _| {
            // The overload `vec` has its scales in a list.
            call.has("scales_h").then_some(())?;
            Tiles::new(call.result(0)?, call.tensor("self")?)
                .filter(|tiles| tiles.has_scales(call))?
                .spread(1.0)
        },
        "upsample_nearest2d_backward" => |call, _| {
            Tiles::new(call.tensor("grad_output")?, call.result(0)?)
                .filter(|tiles| tiles.has_scales(call))?
                .gather(1.0)
        },
        "pixel_shuffle" => |call, _| {
            let [deep, wide] = shuffled(call.tensor("self")?, call.result(0)?)?;
            Some(vec![copy(&wide, &deep)?])
        },
        "pixel_unshuffle" => |call, _| {
            let [deep, wide] = shuffled(call.result(0)?, call.tensor("self")?)?;
            Some(vec![copy(&deep, &wide)?])
        },
        _ => return None,
    })
}

/// Average pooling, or its backward pass, if its windows are tiles.
pub(super) fn averaged(call: &Signature<'_>) -> Option<Vec<Loop>> {
    match call.name {
        "avg_pool2d" => {
            let tiles = Tiles::new(call.tensor("self")?, call.result(0)?)?;
            tiles.gather(tiles.share(call)?)
        }
        "avg_pool2d_backward" => {
            let tiles = Tiles::new(call.result(0)?, call.tensor("grad_output")?)?;
            tiles.spread(tiles.share(call)?)
        }
        _ => None,
    }
}

/// The two sides of a pixel shuffle, with the axes of [`Tiles::large`]. `deep` has each tile in its channels.
fn shuffled(deep: &Operand, wide: &Operand) -> Option<[Operand; 2]> {
    let (Tiles { large, sides: [side, _], .. }, mut deep) = (Tiles::new(wide, deep)?, deep.clone());
    let &[n, c, y, x] = &deep.form.layout.strides[..] else { return None };
    deep.form.layout.sizes = large.sizes().to_vec();
    deep.form.layout.strides = vec![n, c * side * side, y, c * side, x, c];
    Some([deep, large])
}

pub(super) struct Tiles<'a> {
    /// With the axes batch, channel, row of tiles, row within that, and the same two for columns.
    large: Operand,
    small: &'a Operand,
    sides: [usize; 2],
}

impl<'a> Tiles<'a> {
    pub fn new(large: &Operand, small: &'a Operand) -> Option<Self> {
        let mut large = large.clone();
        let layout = &mut large.form.layout;
        let (&[batch, channels, height, width], &[n, c, y, x], &[_, _, rows, columns]) =
            (&layout.sizes[..], &layout.strides[..], small.sizes())
        else {
            return None;
        };
        let sides @ [high, wide] = [height / rows, width / columns];
        layout.sizes = vec![batch, channels, rows, high, columns, wide];
        layout.strides = vec![n, c, y * high, y, x * wide, x];
        let fit = (rows * high, columns * wide) == (height, width);
        (fit && small.real_dtype().is_some()).then_some(Self { large, small, sides })
    }

    /// The weight of each element in an average, if the settings make the tiles its windows.
    fn share(&self, call: &Signature<'_>) -> Option<f64> {
        let are_windows = call.pair("kernel_size")? == self.sides
            && call.pair("stride").is_none_or(|strides| strides == self.sides)
            && call.pair("padding")? == [0, 0];
        (are_windows && call.is_unset("divisor_override"))
            .then_some(1.0 / (self.sides[0] * self.sides[1]) as f64)
    }

    fn has_scales(&self, call: &Signature<'_>) -> bool {
        let mut scales = ["scales_h", "scales_w"].into_iter().zip(self.sides);
        scales.all(|(name, side)| call.real(name).is_none_or(|scale| scale == side as f64))
    }

    /// A loop that stores each element of the large image, and so can join those that use them. `value` is
    /// also given a way to load from images like the small one.
    pub fn fill(
        &self,
        value: impl for<'b> FnOnce(&'b Builder, &dyn Fn(&Operand) -> Option<Val<'b>>) -> Option<Val<'b>>,
    ) -> Option<Vec<Loop>> {
        let builder = Builder::new(self.large.sizes());
        let of_tile = |small: &Operand| Some(builder.read(builder.access(small, BETWEEN)?));
        builder.store(&self.large, value(&builder, &of_tile)?)?;
        Some(vec![builder.finish()])
    }

    fn spread(&self, factor: f64) -> Option<Vec<Loop>> {
        self.fill(|_, of_tile| Some(of_tile(self.small)? * factor))
    }

    fn gather(&self, factor: f64) -> Option<Vec<Loop>> {
        let [high, wide] = self.sides;
        if high.max(wide) > LONGEST_SIDE {
            let builder = Builder::new(self.large.sizes());
            let total =
                builder.load(&self.large)?.reduce(Fold::Sum, WITHIN, way(&self.large, WITHIN));
            builder.write(builder.access(self.small, BETWEEN)?, total * factor);
            return Some(vec![builder.finish()]);
        }
        let builder = Builder::new(self.small.sizes());
        let element = |at| builder.load(&self.large.selected(5, at % wide).selected(3, at / wide));
        let total =
            (1..high * wide).try_fold(element(0)?, |total, at| Some(total + element(at)?))?;
        builder.store(self.small, total * factor)?;
        Some(vec![builder.finish()])
    }
}
