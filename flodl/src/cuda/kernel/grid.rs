//! How many threads a launch has.

use crate::error::{Result, Site, ensure};
use crate::setters::setters;

/// CUDA's limits, along x, y and z.
const MOST_BLOCKS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
const MOST_THREADS: [usize; 3] = [1024, 1024, 64];
const MOST_IN_CLUSTER: usize = 16;

/// The blocks and threads of a launch. With no blocks, a launch does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    blocks: [usize; 3],
    threads: [usize; 3],
    shared_bytes: usize,
    cluster: [usize; 3],
    cooperative: bool,
}

fn padded<const D: usize>(sizes: [usize; D]) -> [usize; 3] {
    const { assert!(D <= 3, "a grid has at most three axes") };
    [0, 1, 2].map(|axis| sizes.get(axis).copied().unwrap_or(1))
}

impl Grid {
    /// This many blocks of this many threads, along x, or x and y, or all three.
    pub fn new<const D: usize>(blocks: [usize; D], threads: [usize; D]) -> Self {
        Self {
            blocks: padded(blocks),
            threads: padded(threads),
            shared_bytes: 0,
            cluster: [1; 3],
            cooperative: false,
        }
    }

    /// Enough blocks of `threads` for one thread at each point of `extent`, and a few beyond.
    pub fn tiling<const D: usize>(extent: [usize; D], threads: [usize; D]) -> Self {
        Self::new(std::array::from_fn(|axis| extent[axis].div_ceil(threads[axis].max(1))), threads)
    }

    /// For a kernel that loops over `flodl::indices(count)`, with a count of any size.
    pub fn over(count: usize) -> Self {
        const THREADS: usize = 256;
        Self::new([count.div_ceil(THREADS).min(MOST_BLOCKS[0])], [THREADS])
    }

    setters! {
        /// The dynamic shared memory of each block, which may exceed 48 KiB; none unless set.
        shared_bytes: usize;
        /// Whether all blocks run at once, as `this_grid().sync()` needs; false unless set. There can be only as many
        /// as the kernel's [occupancy](super::Kernel::occupancy) allows.
        cooperative: bool;
    }

    /// Groups the blocks into clusters of this many along each axis, which can reach each other's shared memory. That
    /// takes compute capability 9.0.
    #[must_use]
    pub fn cluster<const D: usize>(self, blocks: [usize; D]) -> Self {
        Self { cluster: padded(blocks), ..self }
    }

    /// The threads of a block, and its dynamic shared memory.
    pub(super) fn block(self) -> (usize, usize) {
        (self.threads.iter().product(), self.shared_bytes)
    }

    /// The grid in the form that the launch takes, or `None` if it has no blocks.
    pub(super) fn checked(
        self,
        (most_threads, most_shared): (usize, usize),
        site: Site,
    ) -> Result<Option<[usize; 11]>> {
        let Self {
            blocks: blocks @ [bx, by, bz],
            threads: threads @ [tx, ty, tz],
            shared_bytes,
            cluster: cluster @ [cx, cy, cz],
            cooperative,
        } = self;
        let within =
            |sizes: [usize; 3], most: [usize; 3]| (0..3).all(|axis| sizes[axis] <= most[axis]);
        ensure!(
            within(threads, MOST_THREADS) && (1..=most_threads).contains(&(tx * ty * tz)),
            site,
            InvalidArgument,
            "a block has {threads:?} threads, and this kernel takes 1 to {most_threads}, within {MOST_THREADS:?}"
        );
        ensure!(
            within(blocks, MOST_BLOCKS),
            site,
            InvalidArgument,
            "the grid has {blocks:?} blocks, and the most is {MOST_BLOCKS:?}"
        );
        ensure!(
            shared_bytes <= most_shared,
            site,
            InvalidArgument,
            "{shared_bytes} bytes of shared memory are asked for, and this kernel can have {most_shared}"
        );
        ensure!(
            within(cluster, [MOST_IN_CLUSTER; 3])
                && (1..=MOST_IN_CLUSTER).contains(&(cx * cy * cz))
                && (0..3).all(|axis| blocks[axis].is_multiple_of(cluster[axis])),
            site,
            InvalidArgument,
            "a cluster has {cluster:?} blocks; it must have 1 to {MOST_IN_CLUSTER}, and divide the grid's {blocks:?}"
        );
        Ok((!blocks.contains(&0)).then_some([
            bx,
            by,
            bz,
            tx,
            ty,
            tz,
            shared_bytes,
            cx,
            cy,
            cz,
            cooperative.into(),
        ]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_covers_its_extent_within_cudas_limits() {
        let checked = |grid: Grid| grid.checked((512, 1000), Site::here("test")).ok();
        assert_eq!(
            checked(Grid::tiling([33, 16], [16, 8])),
            Some(Some([3, 2, 1, 16, 8, 1, 0, 1, 1, 1, 0]))
        );
        assert_eq!(checked(Grid::over(usize::MAX)).flatten().unwrap()[0], (1 << 31) - 1);
        assert_eq!(checked(Grid::over(0)), Some(None));
        for wrong in [
            Grid::tiling([5], [0]),
            Grid::new([1, 1], [32, 32]),
            Grid::new([1; 3], [usize::MAX; 3]),
            Grid::new([1, 65_536], [1, 1]),
            Grid::over(1).shared_bytes(1001),
            Grid::new([6], [1]).cluster([4]),
            Grid::new([64], [1]).cluster([32]),
            Grid::new([0], [1]).cluster([0]),
        ] {
            assert_eq!(checked(wrong), None, "{wrong:?}");
        }
    }
}
