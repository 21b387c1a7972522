//! Shares a loop out among threads.
//!
//! A block is `depth` rows of `lanes` threads: a lane is a thread's place within its row.
//! Each thread takes `chunks` runs of `width` neighbouring
//! columns, in every row that comes its way.

use super::product::TILE_HEIGHT;
use super::scope::Table;
use crate::fusion::Target;
use crate::fusion::loops::{Access, Fold, Loop, Mask, Way, axes_of};

const THREADS: usize = 256;
const WARP: usize = 32;
/// With this many blocks for each multiprocessor, one can load while another waits at a barrier.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// One block goes down this many rows about as fast as a second kernel starts.
const MOST_ROWS_UNSHARED: usize = 1024;
/// The registers that a thread may fill with a row's elements and its columns' totals.
const REGISTERS: usize = 96;
const REGISTERS_IN_FULL_BLOCK: usize = 32;
/// A row that needs more threads than this gets a full block, and may be read again for each sweep.
const MOST_LANES_HOLDING: usize = 512;
/// Rows of which a thread holds up to this many elements can all share one kernel.
const LEAST_CAPACITY: usize = 16;
/// A GPU moves memory in pieces of this many bytes.
pub const SECTOR: usize = 32;
/// The bytes in a GPU's cache line.
const LINE: usize = 128;
/// About how much that cache holds, in units of [`Target::launch_bytes`].
const CACHE: usize = 32;
/// Bytes that are transposed are stored this many at a time.
const STACK: usize = 8;
/// A longer loop takes long to compile, and runs out of registers.
const MOST_VALUES: usize = 320;
const MOST_ACCESSES: usize = 40;

pub struct Plan {
    pub(super) table: Table,
    pub(super) width: usize,
    pub(super) lanes: usize,
    pub(super) depth: usize,
    pub(super) chunks: usize,
    /// At least `chunks`. A kernel that serves rows of several lengths has registers for this many, and
    /// skips those beyond the end of its row.
    pub(super) chunk_capacity: usize,
    /// What a thread loads of a row stays in its registers.
    pub(super) holds_row: bool,
    /// In a transposing loop, the row axis along which a large access is contiguous. It is iterated fastest.
    pub(super) crossing: Option<usize>,
    /// A thread takes this many consecutive rows along `crossing`, and writes each column of them with one store.
    pub(super) stack: usize,
    pub(super) column_blocks: usize,
    pub(super) row_blocks: usize,
    /// The blocks go through all rows for some columns, before they come to the next ones.
    pub(super) goes_by_columns: bool,
    pub(super) shared_bytes: usize,
    /// It is an epilogue, and each of its blocks is one tile of the product.
    pub(super) is_tiled: bool,
    /// How many blocks ought to share the reductions down the rows.
    pub wanted_parts: usize,
}

impl Plan {
    /// There is none if no kernel can do the loop.
    pub fn of(body: &Loop, target: &Target) -> Option<Self> {
        let (across, down) = (body.axes_reduced(Way::Across), body.axes_reduced(Way::Down));
        let columns = across.or(down.map(|rows| body.all_axes() & !rows));
        let columns = columns.unwrap_or_else(|| pointwise_columns(body, target));
        let crossing = crossing(body, columns, target);
        let mut plan =
            Self { crossing: crossing.map(|(axis, _)| axis), ..Self::new(body, columns)? };
        let (rows, runs) = (body.extent(plan.table.rows), plan.runs(body));
        let enough_blocks = BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors;
        match (across, down, crossing) {
            // A transposed access would cost a sector for each element. A separate copy loop is cheaper.
            (Some(_), _, Some(_)) => return None,
            (Some(_), _, None) => plan.shape_across(body, enough_blocks)?,
            // A warp then has a sector's worth along both axes.
            (None, _, Some((axis, size))) => {
                plan.stack = if down.is_none() && can_stack(body, axis) { STACK } else { 1 };
                plan.set_lanes((WARP * size * plan.stack / SECTOR).max(2));
            }
            (None, Some(_), None) => plan.shape_down(rows, runs, enough_blocks),
            (None, None, None) if rows > 1 => {
                let (lanes, band) = (THREADS.min(1 << runs.trailing_zeros()), band(body, target));
                let band = band.map(|columns| columns / plan.width).filter(|&band| band < runs);
                plan.goes_by_columns = band.is_some();
                plan.set_lanes(band.map_or(lanes, |band| band.min(lanes)));
            }
            (None, None, None) => {}
        }
        plan.column_blocks = plan.runs(body).div_ceil(plan.lanes * plan.chunks);
        plan.row_blocks = rows.div_ceil(plan.depth * plan.stack);
        if down.is_some() {
            if across.is_some() || rows > MOST_ROWS_UNSHARED {
                let wanted = enough_blocks.div_ceil(plan.column_blocks).min(MOST_ROWS_UNSHARED);
                // Each part's totals are written and read again, so a part should have many rows.
                let least = target.multiprocessors.min(plan.row_blocks.div_ceil(2));
                plan.wanted_parts = wanted.min(least.max(plan.row_blocks / 8));
            }
            plan.row_blocks = body.parts.unwrap_or(1);
        } else if across.is_none() && plan.stack == 1 {
            // What a thread loads for its columns then serves several rows.
            let rows_each = (plan.blocks() / (4 * enough_blocks)).clamp(1, 4);
            plan.row_blocks = plan.row_blocks.div_ceil(rows_each);
        }
        let shared =
            if down.is_some() { plan.threads() * plan.width } else { plan.threads() / WARP };
        plan.shared_bytes = if across.or(down).is_some() { shared * body.total_bytes() } else { 0 };
        Some(plan)
    }

    /// For tiles of that many columns. A thread has one run in each of its rows.
    pub(super) fn of_epilogue(
        body: &Loop,
        columns: Mask,
        tile_width: usize,
        target: &Target,
    ) -> Option<Self> {
        let mut plan = Self { width: 8, is_tiled: true, ..Self::new(body, columns)? };
        plan.set_lanes(tile_width / plan.width);
        plan.column_blocks = plan.runs(body).div_ceil(plan.lanes);
        plan.row_blocks = body.extent(plan.table.rows).div_ceil(TILE_HEIGHT);
        plan.shared_bytes = plan.threads() * plan.width * body.total_bytes();
        let fits = body.sizes.last()?.is_multiple_of(plan.width)
            && crossing(body, columns, target).is_none()
            && (plan.column_blocks == 1 || body.axes_reduced(Way::Across).is_none());
        fits.then_some(plan)
    }

    /// With one row of threads, which is yet to be shaped.
    fn new(body: &Loop, columns: Mask) -> Option<Self> {
        if body.values.len() > MOST_VALUES || body.accesses().count() > MOST_ACCESSES {
            return None;
        }
        Some(Self {
            table: Table::new(body, columns)?,
            width: width(body, columns),
            lanes: THREADS,
            depth: 1,
            chunks: 1,
            chunk_capacity: 1,
            holds_row: true,
            crossing: None,
            stack: 1,
            column_blocks: 1,
            row_blocks: 1,
            goes_by_columns: false,
            shared_bytes: 0,
            is_tiled: false,
            wanted_parts: 1,
        })
    }

    pub fn threads(&self) -> usize {
        self.lanes * self.depth
    }

    pub fn transposes_bytes(&self) -> bool {
        self.stack > 1
    }

    pub fn blocks(&self) -> usize {
        self.column_blocks * self.row_blocks
    }

    /// Whether the two plans add up a reduction's elements in the same order, given loops of the same shape.
    pub fn sums_like(&self, other: &Self) -> bool {
        let order =
            |plan: &Self| (plan.width, plan.lanes, plan.depth, plan.chunks, plan.wanted_parts);
        order(self) == order(other)
    }

    /// How many runs of `width` columns a row has.
    pub(super) fn runs(&self, body: &Loop) -> usize {
        body.extent(self.table.columns) / self.width
    }

    fn set_lanes(&mut self, lanes: usize) {
        (self.lanes, self.depth) = (lanes, 1 << (THREADS / lanes).max(1).ilog2());
    }

    /// Gives each row to one block, and to as few threads as can hold it, since one warp needs no barrier.
    fn shape_across(&mut self, body: &Loop, enough_blocks: usize) -> Option<()> {
        let rows = body.extent(self.table.rows);
        let is_held = |axes: Mask| {
            axes & self.table.columns != 0 && (rows == 1 || axes & self.table.rows != 0)
        };
        let held = Vec::from_iter(body.loads().filter(|load| is_held(body.axes_moved(load))));
        let totals = body.reductions().filter(|reduction| reduction.way == Way::Down).count();
        let scans = body.reductions().filter(|reduction| reduction.fold == Fold::Scan).count();
        let room = (REGISTERS / (held.len() + 2 * (totals + scans) + 1)).min(32);
        // Sums down the rows need the row held, and narrow runs leave less of that room unused.
        if totals > 0 {
            self.width = self.width.min(4);
        }
        let (runs, most_chunks) = (self.runs(body), (room / self.width).max(1));
        let lanes_for = |chunks: usize| runs.div_ceil(chunks).next_multiple_of(WARP);
        let fewest = lanes_for(most_chunks);
        self.holds_row = fewest <= MOST_LANES_HOLDING;
        self.set_lanes(match runs {
            ..=WARP => runs.next_power_of_two(),
            _ if !self.holds_row => lanes_for(runs.div_ceil(2 * MOST_LANES_HOLDING)),
            _ if rows < enough_blocks => lanes_for(1).min(THREADS).max(fewest),
            _ => {
                let mut choices = (fewest..=THREADS.max(fewest)).step_by(WARP);
                // Idle lanes cost more than a barrier does, once they are a sixth of all.
                let is_full = |lanes: &usize| 6 * runs > 5 * runs.next_multiple_of(*lanes);
                choices.find(is_full).unwrap_or(fewest)
            }
        });
        self.chunks = runs.div_ceil(self.lanes);
        let capacity = self.chunks.next_power_of_two().max(LEAST_CAPACITY / self.width);
        // A single row has a multiprocessor to itself, so spare registers cost nothing.
        let capacity = if rows == 1 { most_chunks } else { capacity.min(most_chunks) };
        self.chunk_capacity = capacity.max(self.chunks);
        // The longest rows may still fit as they were loaded, with two 16-bit elements to a register.
        let registers: usize =
            held.iter().map(|load| (self.width * load.dtype.size()).div_ceil(4)).sum();
        self.holds_row |= totals + scans == 0 && self.chunks * registers <= REGISTERS_IN_FULL_BLOCK;
        (self.holds_row || totals + scans == 0).then_some(())
    }

    /// Narrow blocks give a small table more threads, and wide ones read a large one in longer runs.
    fn shape_down(&mut self, rows: usize, runs: usize, enough_blocks: usize) {
        let is_large = rows > MOST_ROWS_UNSHARED || runs >= WARP * enough_blocks;
        let is_tall = rows >= THREADS && runs < enough_blocks;
        let most = if is_large {
            WARP
        } else if is_tall {
            2
        } else {
            WARP / 4
        };
        let lanes = runs.next_power_of_two().min(most);
        self.set_lanes(lanes.max(THREADS / rows.next_power_of_two()));
    }
}

/// If a large access is contiguous along a row axis, as one side of a transposition is: that axis, and the access's
/// element size.
fn crossing(body: &Loop, columns: Mask, target: &Target) -> Option<(usize, usize)> {
    let last = axes_of(columns).next_back()?;
    let mut large = body.accesses().filter(|access| body.bytes(access) >= target.launch_bytes);
    large.find_map(|Access { at, dtype, .. }| {
        let axis = axes_of(body.all_axes() & !columns).find(|&axis| at.strides[axis] == 1)?;
        let spans = [at.strides[last], body.sizes[last], body.sizes[axis]];
        spans.iter().all(|span| span * dtype.size() >= SECTOR).then_some((axis, dtype.size()))
    })
}

/// For a loop that scatters repeatedly to tables larger than the cache, as a graph network's does: how many columns
/// fill one cache line. Taking all rows for that many columns at a time makes cache hits more likely.
fn band(body: &Loop, target: &Target) -> Option<usize> {
    let tables = || body.accesses().filter(|access| access.lookup.is_some());
    let recurs =
        |table: &Access| 4 * body.bytes(table) <= body.extent(body.all_axes()) * table.dtype.size();
    let bytes: usize = tables().map(|table| body.bytes(table)).sum();
    let widest = tables().map(|table| table.dtype.size()).max()?;
    (body.has_scatter() && tables().all(recurs) && bytes > CACHE * target.launch_bytes)
        .then_some(LINE / widest)
}

/// Whether every full-size access that is contiguous along this row axis is a store of one-byte elements.
fn can_stack(body: &Loop, axis: usize) -> bool {
    let crosses = |access: &&Access| {
        access.at.strides[axis] == 1 && body.axes_moved(access) == body.all_axes()
    };
    body.sizes[axis].is_multiple_of(STACK)
        && !body.has_scatter()
        && !body.loads().any(|load| crosses(&load))
        && body.accesses().filter(crosses).all(|access| access.dtype.size() == 1)
}

/// The column axes of a loop with no reduction. That is the last axis if the loop transposes, or if some load varies
/// along only that axis and its runs are a multiple of 8. Otherwise it is all axes.
fn pointwise_columns(body: &Loop, target: &Target) -> Mask {
    let Some(&length) = body.sizes.last() else { return 0 };
    let last = 1 << (body.sizes.len() - 1);
    let divides = (length / width(body, last)).is_multiple_of(8);
    let shares_loads = divides && body.loads().any(|load| load.at.axes() == last);
    if shares_loads || crossing(body, last, target).is_some() { last } else { body.all_axes() }
}

/// The length of a run, which must divide the last axis: 16 bytes of the widest element, but four
/// elements if narrower ones come with those of 8 bytes.
fn width(body: &Loop, columns: Mask) -> usize {
    let Some(last) = axes_of(columns).next_back() else { return 1 };
    let whole = body.accesses().filter(|access| body.axes_moved(access) == body.all_axes());
    let sizes = whole.map(|access| access.dtype.size());
    let wanted = match (sizes.clone().min(), sizes.max()) {
        (_, Some(..=2)) => 8,
        (Some(8), _) => 2,
        _ => 4,
    };
    wanted.min(1 << body.sizes[last].trailing_zeros())
}
