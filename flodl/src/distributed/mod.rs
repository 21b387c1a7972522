//! Training on several processes and machines.
//!
#![doc = include_str!("../../docs/distributed.md")]

mod agreement;
mod bucket;
mod builder;
mod collectives;
mod group;
mod launch;
mod links;
mod monitor;
mod parallel;
mod place;
mod rendezvous;
mod round;
mod sharded;
mod state;
mod subgroup;
mod transfer;

pub use builder::{Backend, GroupBuilder};
pub use group::Group;
pub use launch::{Role, launch, relaunch};
pub use parallel::DataParallel;
pub use sharded::{Sharded, ShardedBuilder, Sharding};

/// "rank 2", or "ranks 1, 3".
fn named(ranks: &[usize]) -> String {
    let numbers = Vec::from_iter(ranks.iter().take(16).map(usize::to_string)).join(", ");
    match ranks.len() {
        1 => format!("rank {numbers}"),
        ..=16 => format!("ranks {numbers}"),
        count => format!("ranks {numbers} and {} more", count - 16),
    }
}
