//! Has a loop compute again what it would have loaded, where that moves fewer bytes.
//!
//! ```text
//! before:  m[i] = x[i] > 0;  ...  dx[i] = m[i] ? g[i] * x[i] : 0
//! after:   dx[i] = x[i] > 0 ? g[i] * x[i] : 0
//! ```
//!
//! This removes tensors of constants, and the mask of an activation after a norm, whose backward pass
//! loads the norm's input anyway.

use crate::fusion::Target;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::{Access, Expr, Loop, Store};
use crate::fusion::program::{BufferId, Node, Program, Work};
use crate::ordering::Region;

/// How many instructions an element may take: about what a GPU runs in the time of one load, and next to
/// none if the element is broadcast.
const MOST_COST: usize = 16;
const MOST_COST_BROADCAST: usize = 2;
/// Loads count as small if they have at most this share of the bytes of the one that they replace.
const SMALL_SHARE: usize = 8;

pub fn recompute(program: &mut Program, target: &Target) {
    let (mut users, writes) = (program.users(), writes(program));
    for at in 0..program.nodes.len() {
        let Some(producer) = program.nodes[at].as_loop().cloned() else { continue };
        for store in &producer.stores {
            let mut later = users[store.access.buffer].iter().filter(|&&user| user > at);
            let has_loop_after = later.any(|&user| program.nodes[user].as_loop().is_some());
            if !has_loop_after || store.scatter.is_some() || cost(&producer, store) > MOST_COST {
                continue;
            }
            let source = Loop { stores: vec![store.clone()], ..producer.clone() }.tidied();
            let users_of_store = &users[store.access.buffer];
            for Change { reader, body, .. } in
                changes(program, users_of_store, &writes, at, &source, target)
            {
                for load in source.loads() {
                    if let Err(place) = users[load.buffer].binary_search(&reader) {
                        users[load.buffer].insert(place, reader);
                    }
                }
                program.nodes[reader].work = Work::Loops(vec![body]);
            }
        }
    }
}

/// For each buffer, the nodes that write it, and where. This pass changes only what nodes read.
fn writes(program: &Program) -> Vec<Vec<(usize, Region)>> {
    let mut writes = vec![Vec::new(); program.buffers.len()];
    for (at, node) in program.nodes.iter().enumerate() {
        for touch in node.touches().into_iter().filter(|touch| touch.writes) {
            writes[touch.buffer].push((at, touch.region));
        }
    }
    writes
}

/// The instructions for one element of a store. A reduction costs too much to be done again.
fn cost(body: &Loop, store: &Store) -> usize {
    let values = body.values.iter().zip(body.needed([store.value], |_| false));
    let each = values.filter(|(_, is_needed)| *is_needed).map(|(value, _)| match value.expr {
        Expr::Reduce(..) => MOST_COST + 1,
        Expr::Apply(function, _) => function.cost(),
        Expr::Convert(..) | Expr::Index(_) | Expr::Gather(..) => 1,
        _ => 0,
    });
    each.sum()
}

/// A reader that no longer loads what the source stores.
struct Change {
    reader: usize,
    body: Loop,
    /// `saved` is the bytes of the loads removed, and `spent` the bytes of the loads added.
    saved: usize,
    spent: usize,
}

/// The changes that reduce traffic. `source` is the loop of node `at` cut down to one store, and `users` are the nodes
/// that use that store's buffer.
fn changes(
    program: &Program,
    users: &[usize],
    writes: &[Vec<(usize, Region)>],
    at: usize,
    source: &Loop,
    target: &Target,
) -> Vec<Change> {
    let stored = &source.stores[0].access;
    let first_write = |access: &Access, from: usize| {
        let region = source.region(access);
        let mut later = writes[access.buffer].iter().skip_while(|(writer, _)| *writer < from);
        later.find(|(_, written)| written.overlaps(&region)).map(|(writer, _)| *writer)
    };
    let ends =
        source.loads().map(|load| first_write(load, at)).chain([first_write(stored, at + 1)]);
    let last_valid = ends.flatten().min().unwrap_or(usize::MAX);

    let region = source.region(stored);
    let readers = users
        .iter()
        .filter(|&&user| user > at && reads(&program.nodes[user], stored.buffer, &region));
    // Work stays on the stream that the user gave it, and between the same events.
    let may_move_to = |reader: usize| {
        let is_event = |node: &Node| {
            node.as_call()
                .is_some_and(|call| call.results.is_empty() && call.kind().event().is_some())
        };
        reader <= last_valid
            && program.nodes[reader].stream == program.nodes[at].stream
            && !program.nodes[at..reader].iter().any(is_event)
    };
    let tried: Vec<_> = readers
        .map(|&reader| may_move_to(reader).then(|| change(program, reader, source, target))?)
        .collect();
    let is_complete =
        program.buffers[stored.buffer].is_temporary() && tried.iter().all(Option::is_some);
    let mut changes: Vec<_> = tried.into_iter().flatten().collect();
    // If all readers change, the store is dropped too, so each may load as many bytes as before.
    let small = source.bytes(stored) / SMALL_SHARE;
    if !(is_complete && changes.iter().all(|change| change.spent <= change.saved + small)) {
        changes.retain(|change| change.spent <= change.saved / SMALL_SHARE);
    }
    changes
}

/// Whether a node reads a byte of this region.
fn reads(node: &Node, buffer: BufferId, region: &Region) -> bool {
    match node.as_loop() {
        // Finding the regions of all a loop's accesses would take most of this pass's time.
        Some(body) => {
            body.loads().any(|load| load.buffer == buffer && body.region(load).overlaps(region))
        }
        None => (node.touches().iter())
            .any(|touch| touch.buffer == buffer && !touch.writes && touch.region.overlaps(region)),
    }
}

fn change(program: &Program, reader: usize, source: &Loop, target: &Target) -> Option<Change> {
    let (before, stored) = (program.nodes[reader].as_loop()?, &source.stores[0].access);
    let is_stored = |body: &Loop, load: &Access| {
        load.buffer == stored.buffer && body.region(load).overlaps(&source.region(stored))
    };
    let replaced = before.loads().filter(|load| is_stored(before, load));
    let is_broadcast = replaced.clone().all(|load| load.at.axes() != before.all_axes());
    if is_broadcast && cost(source, &source.stores[0]) > MOST_COST_BROADCAST {
        return None;
    }
    let (mut body, mut saved) = (before.clone(), 0);
    for _ in replaced {
        let load = body.loads().find(|load| is_stored(&body, load))?;
        saved += body.bytes(load);
        body = body.recomputing(load, source)?;
    }
    Plan::of(&body, target)?;
    Some(Change {
        reader,
        spent: (body.traffic() + saved).saturating_sub(before.traffic()),
        saved,
        body,
    })
}
