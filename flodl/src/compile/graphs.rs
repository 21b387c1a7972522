//! A step's graphs: one for each executable and set of addresses that has come often enough.
//!
//! A job with no graph is launched directly, which costs the host more and the GPU no more. So when there
//! are too many, it is better to do without than to capture again and again.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use super::machine::Graph;

/// The least recently used graph is evicted only if it has been idle this many times as long as the interval between
/// the new key's last two uses.
const IDLE_FACTOR: u64 = 8;
/// At most one graph is evicted in this many runs.
const EVICTION_INTERVAL: u64 = 32;
/// How many keys without a graph are remembered.
const MOST_MISSES: usize = 4096;

/// An executable's number, and the addresses of its buffers that are neither fixed nor in the arena.
pub(super) type GraphKey = (u64, Vec<usize>);

#[derive(Default)]
pub(super) struct Graphs {
    /// With the time of their last use.
    entries: HashMap<GraphKey, (Box<dyn Graph>, u64)>,
    /// By a key's hash, when it last had no graph.
    misses: HashMap<u64, u64>,
    hasher: RandomState,
    /// Time is counted in lookups.
    now: u64,
    last_eviction: u64,
}

impl Graphs {
    pub fn find(&mut self, key: &GraphKey) -> Option<&dyn Graph> {
        self.now += 1;
        let (graph, last_use) = self.entries.get_mut(key)?;
        *last_use = self.now;
        Some(&**graph)
    }

    /// Whether to capture a graph for a key that `find` missed. The key must have been seen before, unless `is_first`
    /// (the executable's first capture). If the cache is full, a yes evicts a graph.
    pub fn admits(&mut self, key: &GraphKey, is_first: bool, most: usize) -> bool {
        if self.misses.len() == MOST_MISSES {
            self.misses.clear();
        }
        let interval =
            self.misses.insert(self.hasher.hash_one(key), self.now).map(|then| self.now - then);
        if self.entries.len() < most {
            return is_first || interval.is_some();
        }
        let Some(interval) =
            interval.filter(|_| self.now - self.last_eviction >= EVICTION_INTERVAL)
        else {
            return false;
        };
        let oldest = self.entries.iter().min_by_key(|(_, (_, last_use))| *last_use);
        let Some((victim, _)) =
            oldest.filter(|(_, (_, last_use))| self.now - last_use > IDLE_FACTOR * interval)
        else {
            return false;
        };
        self.entries.remove(&victim.clone());
        self.last_eviction = self.now;
        true
    }

    pub fn insert(&mut self, key: GraphKey, graph: Box<dyn Graph>) -> &dyn Graph {
        &*self.entries.entry(key).or_insert((graph, self.now)).0
    }

    pub fn count(&self, executable: u64) -> usize {
        self.entries.keys().filter(|(own, _)| *own == executable).count()
    }

    pub fn keep_only(&mut self, executables: &HashSet<u64>) {
        self.entries.retain(|(own, _), _| executables.contains(own));
    }
}
