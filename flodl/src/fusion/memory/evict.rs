//! Lowers a program's peak by not keeping a buffer between two uses that lie either side of it.
//!
//! ```text
//! before:  a = mm(x, w);  h = gelu(a);  y = mm(h, v);  ...peak...  dv = mm(hᵀ, dy)
//! after:   a = mm(x, w);  h = gelu(a);  y = mm(h, v);  ...peak...  h' = gelu(a);  dv = mm(h'ᵀ, dy)
//! ```
//!
//! It takes the buffer that saves the most bytes for the least work, finds the new peak, and repeats.

use std::collections::HashMap;

use super::replica::{Replica, Scope, Uses};
use super::{lifetime, workspace};
use crate::fusion::Target;
use crate::fusion::program::{BufferId, Node, Program};

/// Once the peak is within the limit, recomputing may add one part in this many to the step's estimated time, and may
/// repeat only loops.
const ALLOWANCE_SHARE: usize = 200;
/// A peak within the limit is left alone if moving that many bytes takes less time than this many launches.
const LEAST_PEAK_IN_LAUNCHES: usize = 64;
/// A buffer below this share of the peak is left alone.
const LEAST_SHARE: usize = 2048;
/// Several peaks may have to fall before the highest does. The search stops after this many evictions with no gain.
const PATIENCE: usize = 64;

/// What recomputing has done for a program.
#[derive(Clone, Debug, Default)]
pub(in crate::fusion) struct Recomputed {
    /// For each buffer that is recomputed, the operators that make it.
    pub origins: Vec<String>,
    pub peak_before: usize,
    pub peak_after: usize,
    /// As a share of the step's estimated time.
    pub extra_work: f64,
}

/// Brings the peak down to `wanted`, or as far as possible. If `takes_bargains`, it lowers the peak further while the
/// extra work stays within `ALLOWANCE_SHARE`.
pub(super) fn lower_peak(
    program: &mut Program,
    target: &Target,
    wanted: usize,
    takes_bargains: bool,
) -> Recomputed {
    let mut uses = Uses::of(program);
    let mut load = Load::of(program, &uses);
    let mut best =
        Recomputed { peak_before: load.peak, peak_after: load.peak, ..Recomputed::default() };
    let takes_bargains =
        takes_bargains && load.peak >= LEAST_PEAK_IN_LAUNCHES * target.launch_bytes;
    if load.peak <= wanted && !takes_bargains {
        return best;
    }
    let work: usize = program.nodes.iter().map(|node| node.estimated_time(target)).sum();
    let (mut trial, mut evictions, mut spent) = (program.clone(), Vec::new(), 0);
    let (mut prices, mut useful) = (HashMap::new(), 0);
    while (load.peak > wanted || takes_bargains) && evictions.len() < useful + PATIENCE {
        let allowance =
            (load.peak <= wanted).then(|| (work / ALLOWANCE_SHARE).saturating_sub(spent));
        let scope = Scope { program: &trial, uses: &uses, target, peak: load.peak_at, allowance };
        let Some(replica) = cheapest(&scope, &load, &mut prices) else { break };
        spent += replica.cost;
        replica.insert(&mut trial);
        uses.follow(&replica, &trial);
        evictions.push(replica);
        load = Load::of(&trial, &uses);
        if load.peak < best.peak_after {
            (best.peak_after, best.extra_work) = (load.peak, spent as f64 / work as f64);
            useful = evictions.len();
        }
    }
    for replica in &evictions[..useful] {
        replica.insert(program);
        best.origins.extend(replica.nodes.last().map(Node::to_string));
    }
    best
}

/// The bytes that are live in the arena over the course of the program.
struct Load {
    /// Just before each node.
    before: Vec<usize>,
    /// The most, and the first node that has it.
    peak: usize,
    peak_at: usize,
}

impl Load {
    fn of(program: &Program, uses: &Uses) -> Self {
        let end = program.nodes.len();
        let (mut coming, mut going) = (vec![0; end + 1], vec![0; end + 1]);
        for (buffer, users) in program.buffers.iter().zip(&uses.users) {
            if let Some((first, last)) = lifetime(buffer, users, end) {
                coming[first] += buffer.bytes;
                going[last] += buffer.bytes;
            }
        }
        let (mut load, mut held) = (Self { before: Vec::new(), peak: 0, peak_at: 0 }, 0);
        for (at, node) in program.nodes.iter().enumerate() {
            load.before.push(held);
            held += coming[at];
            if held + workspace(node) > load.peak {
                (load.peak, load.peak_at) = (held + workspace(node), at);
            }
            held -= going[at];
        }
        load
    }

    /// A replica's cost for each byte that it saves.
    fn price(&self, replica: &Replica, scope: &Scope<'_>) -> f64 {
        // A replica that feeds other replicas runs together with them. Charging it for their time makes a chain of
        // buffers evict every other buffer first.
        let fed = scope.program.nodes[replica.at..].iter().take_while(|node| node.is_replica);
        let cost = replica.cost + fed.map(|node| node.estimated_time(scope.target)).sum::<usize>();
        // A replica that would itself reach the current peak is the last resort.
        let own_peak = self.before[replica.at] - replica.saving + replica.own_bytes;
        let saving = if own_peak < self.peak { replica.saving } else { 1 };
        cost as f64 / saving as f64
    }
}

/// The replica with the least cost per byte saved. `prices` caches that ratio for each buffer and is used as a lower
/// bound: an eviction seldom makes another cheaper, so most need not be worked out again.
fn cheapest(
    scope: &Scope<'_>,
    load: &Load,
    prices: &mut HashMap<BufferId, f64>,
) -> Option<Replica> {
    let is_idle = |users: &[usize]| matches!(users.binary_search(&scope.peak), Err(next) if 0 < next && next < users.len());
    let buffers = scope.program.buffers.iter().zip(&scope.uses.users).enumerate();
    let mut candidates: Vec<_> = buffers
        .filter(|(_, (buffer, users))| {
            buffer.is_temporary() && buffer.bytes > load.peak / LEAST_SHARE && is_idle(users)
        })
        .map(|(id, _)| (prices.get(&id).copied().unwrap_or(0.0), id))
        .collect();
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut best, mut lowest) = (None, f64::INFINITY);
    for (least_price, buffer) in candidates {
        if best.is_some() && least_price >= lowest {
            break;
        }
        let replica = Replica::of(buffer, scope);
        prices.insert(
            buffer,
            replica.as_ref().map_or(f64::MAX, |own| own.cost as f64 / own.saving as f64),
        );
        let price = replica.as_ref().map_or(f64::INFINITY, |own| load.price(own, scope));
        if price < lowest {
            (best, lowest) = (replica, price);
        }
    }
    best
}
