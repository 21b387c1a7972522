//! The memory in use after each operator and at each compiled node, and who holds it at the peak.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use super::Origin;
use super::attribution::{Block, Source};
use crate::Device;
use crate::raw::{Handle, WeakStorage};
use crate::text::{Table, grouped, percent, size};

/// The memory of the tensors that traced steps used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryProfile {
    /// The bytes in use after each operator, and at each node of a compiled step, in their order.
    pub curve: Vec<usize>,
    /// Who holds the memory at the curve's highest point, with the largest first.
    pub holders: Vec<Holder>,
    /// What runs at that point.
    pub peak_at: Option<Origin>,
}

/// Tensors of one kind and origin, in all of a model's repeated blocks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Holder {
    /// Such as `parameter` or `intermediate result`.
    pub what: &'static str,
    /// Where the tensors were made. For tensors from before the trace, where they were first used.
    pub origin: Option<Origin>,
    /// How many there are.
    pub count: usize,
    /// The sum of their sizes.
    pub bytes: usize,
}

impl MemoryProfile {
    /// The sum of the holders. It lacks libraries' workspaces, and the tensors that the steps did not use.
    pub fn peak(&self) -> usize {
        self.holders.iter().map(|holder| holder.bytes).sum()
    }

    pub(super) fn table(&self) -> Table {
        let whole = self.peak().max(1) as f64;
        let row = |Holder { what, origin, count, bytes }: &Holder| {
            let (place, line) = match origin {
                Some(origin) if *what == MADE => {
                    (origin.place(), format!("{}, {}", origin.phase, origin.line()))
                }
                origin => (origin.as_ref().map_or(String::new(), Origin::place), String::new()),
            };
            vec![
                place,
                (*what).to_owned(),
                line,
                grouped(*count),
                size(*bytes),
                percent(*bytes as f64 / whole),
            ]
        };
        Table {
            headings: &["module", "holder", "made in", ">count", ">size", ">share"],
            rows: self.holders.iter().map(row).collect(),
        }
    }
}

const MADE: &str = "intermediate result";

struct Holding {
    what: &'static str,
    source: Option<Source>,
    bytes: usize,
    /// Places in the curve.
    life: Range<usize>,
}

/// The storages on a device that a trace has met.
pub(super) struct Storages {
    device: Device,
    holdings: Vec<Holding>,
    /// By their identities, with their places among the holdings. Dead ones stay, so that no identity comes twice.
    known: HashMap<usize, (WeakStorage, usize)>,
    living: Vec<usize>,
    /// What ran at each point of the curve.
    samples: Vec<Option<Source>>,
    /// For each replay: its points, its blocks among the holdings, and the size of its arena.
    arenas: Vec<(Range<usize>, Range<usize>, usize)>,
}

impl Storages {
    pub fn new(device: Device) -> Self {
        let (holdings, known, living, samples, arenas) = Default::default();
        Self { device, holdings, known, living, samples, arenas }
    }

    pub fn source(&self, tensor: &Handle) -> Option<Source> {
        self.holdings[self.known.get(&tensor.metadata().storage)?.1].source
    }

    /// Notes an operand's storage. A storage that is not known yet is taken to predate the trace.
    pub fn find(&mut self, tensor: &Handle, source: Option<Source>, what: &'static str) {
        self.insert(
            tensor,
            Holding { what, source, bytes: tensor.metadata().storage_bytes, life: 0..usize::MAX },
        );
    }

    /// An operator's result. Returns whether its storage is new.
    pub fn add(&mut self, tensor: &Handle, source: Option<Source>, has_memory: bool) -> bool {
        let bytes = if has_memory { tensor.metadata().storage_bytes } else { 0 };
        self.insert(
            tensor,
            Holding { what: MADE, source, bytes, life: self.samples.len()..usize::MAX },
        )
    }

    fn insert(&mut self, tensor: &Handle, holding: Holding) -> bool {
        let now = tensor.metadata();
        let is_new =
            now.device == self.device && !now.is_number && !self.known.contains_key(&now.storage);
        let Some(storage) = is_new.then(|| WeakStorage::of(tensor)).flatten() else { return false };
        self.living.push(now.storage);
        self.known.insert(now.storage, (storage, self.holdings.len()));
        self.holdings
            .push(Holding { bytes: if tensor.is_absent() { 0 } else { holding.bytes }, ..holding });
        true
    }

    /// Adds a point to the curve.
    pub fn sample(&mut self, source: Option<Source>) {
        let Self { holdings, known, living, samples, .. } = self;
        for id in living.extract_if(.., |id| known[id].0.holders() == 0) {
            holdings[known[&id].1].life.end = samples.len();
        }
        samples.push(source);
    }

    /// Adds a point for each node of a compiled step, whose arena has this size and these blocks.
    pub fn replay(&mut self, sources: &[Option<Source>], (bytes, blocks): (usize, &[Block])) {
        let (start, first_block) = (self.samples.len(), self.holdings.len());
        let Some((&first, rest)) = sources.split_first() else { return };
        self.sample(first);
        self.samples.extend(rest);
        self.holdings.extend(blocks.iter().map(|block| Holding {
            what: if block.is_workspace { "workspace" } else { MADE },
            source: sources.get(block.first).copied().flatten(),
            bytes: block.bytes,
            life: start + block.first..start + sources.len().min(block.last + 1),
        }));
        self.arenas.push((start..self.samples.len(), first_block..self.holdings.len(), bytes));
    }

    pub fn profile(&self, origin: impl Fn(Source) -> Origin) -> MemoryProfile {
        let mut changes = vec![0_isize; self.samples.len() + 1];
        for Holding { bytes, life, .. } in &self.holdings {
            changes[life.start.min(self.samples.len())] += *bytes as isize;
            changes[life.end.min(self.samples.len())] -= *bytes as isize;
        }
        let sums = changes[..self.samples.len()].iter().scan(0, |sum, change| {
            *sum += change;
            Some(*sum as usize)
        });
        let curve = Vec::from_iter(sums);
        let peak = (0..curve.len()).min_by_key(|&at| Reverse(curve[at])).unwrap_or(0);
        let is_held = |holding: &&Holding| holding.bytes > 0 && holding.life.contains(&peak);

        let mut groups = HashMap::<_, Holder>::new();
        for &Holding { what, source, bytes, .. } in self.holdings.iter().filter(is_held) {
            let origin = source.map(&origin);
            // Only where a tensor is made do its phase and its line say anything.
            let masked = origin.as_ref().map(Origin::in_any_block);
            let key = (what, masked.clone().map(|own| own.module), masked.filter(|_| what == MADE));
            let holder = groups.entry(key).or_insert(Holder {
                what,
                origin: origin.clone(),
                count: 0,
                bytes: 0,
            });
            holder.origin.iter_mut().zip(&origin).for_each(|(own, other)| own.widen(other));
            (holder.count, holder.bytes) = (holder.count + 1, holder.bytes + bytes);
        }
        let mut holders = Vec::from_iter(groups.into_values());
        if let Some((_, blocks, arena)) =
            self.arenas.iter().find(|(samples, ..)| samples.contains(&peak))
        {
            let used: usize =
                self.holdings[blocks.clone()].iter().filter(is_held).map(|block| block.bytes).sum();
            holders.extend((*arena > used).then(|| Holder {
                what: "rest of the arena",
                origin: None,
                count: 1,
                bytes: arena - used,
            }));
        }
        holders.sort_by_key(|holder| (Reverse(holder.bytes), holder.origin.clone()));
        MemoryProfile {
            curve,
            holders,
            peak_at: self.samples.get(peak).copied().flatten().map(origin),
        }
    }
}
