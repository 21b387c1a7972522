//! Rewrites of a program, each of which leaves what it computes as it was.

mod blocks;
mod bundle;
mod dead;
mod epilogue;
mod fuse;
mod narrow;
mod overwrite;
mod recompute;
mod repeated;
mod share;
mod slices;
mod split;

pub(super) use blocks::take_in_blocks;
pub(super) use bundle::hoist_and_bundle;
pub(super) use dead::drop_dead;
pub(super) use epilogue::fuse_products;
pub(super) use fuse::{Updates, fuse};
pub(super) use narrow::narrow_indices;
pub(super) use overwrite::overwrite_inputs;
pub(super) use recompute::recompute;
pub(super) use repeated::drop_repeated;
pub(super) use share::share_columns;
pub(super) use slices::add_slices_in_place;
pub(super) use split::split_readers;

/// Holding this many bytes for longer is never a reason to leave a rewrite out.
const LITTLE_MEMORY: usize = 1 << 20;
