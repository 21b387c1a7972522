//! Has a loop compute again what it would have loaded, where that moves fewer bytes.
//!
//! That does away with tensors of constants, and with the mask of an activation after a norm, whose
//! backward pass has the norm's input at hand anyway.

use crate::fusion::Target;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::{Access, Expr, Loop};
use crate::fusion::program::{Program, Work};

/// How many instructions an element may take: about what a GPU runs in the time of one load, and next to
/// none if the element is broadcast.
const DEAREST: usize = 16;
const DEAREST_BROADCAST: usize = 2;
/// Loads count as small if they have at most this share of the bytes of the one that they replace.
const SMALL_SHARE: usize = 8;

pub fn recompute(program: &mut Program, target: &Target) {
    let mut users = program.users();
    for at in 0..program.nodes.len() {
        let Some(producer) = program.nodes[at].as_loop().cloned() else { continue };
        for store in &producer.stores {
            let source = Loop { stores: vec![store.clone()], ..producer.clone() }.tidied();
            if source.reductions().next().is_some() || cost(&source) > DEAREST {
                continue;
            }
            for Change { reader, body, .. } in changes(program, &users, at, &source, target) {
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

fn cost(body: &Loop) -> usize {
    let each = body.values.iter().map(|value| match value.expr {
        Expr::Apply(function, _) => function.cost(),
        Expr::Convert(..) | Expr::Index(_) => 1,
        _ => 0,
    });
    each.sum()
}

/// A reader that no longer loads what the source stores.
struct Change {
    reader: usize,
    body: Loop,
    /// The bytes of the loads that are gone, and of those that have come.
    saved: usize,
    spent: usize,
}

/// Those that pay. `source` is one store of the node `at`.
fn changes(
    program: &Program,
    users: &[Vec<usize>],
    at: usize,
    source: &Loop,
    target: &Target,
) -> Vec<Change> {
    let stored = &source.stores[0].access;
    let touches = |node: usize, access: &Access, writes: bool| {
        let (region, touches) = (source.region(access), program.nodes[node].touches());
        let mut alike =
            touches.iter().filter(|touch| (touch.buffer, touch.writes) == (access.buffer, writes));
        alike.any(|touch| touch.region.overlaps(&region))
    };
    let first_write = |access: &Access, from: usize| {
        users[access.buffer]
            .iter()
            .copied()
            .find(|&user| user >= from && touches(user, access, true))
    };
    let writes =
        source.loads().map(|load| first_write(load, at)).chain([first_write(stored, at + 1)]);
    let last_valid = writes.flatten().min().unwrap_or(usize::MAX);

    let readers =
        users[stored.buffer].iter().filter(|&&user| user > at && touches(user, stored, false));
    let tried: Vec<_> = readers
        .map(|&reader| change(program, reader, source, target).filter(|_| reader <= last_valid))
        .collect();
    let is_complete =
        program.buffers[stored.buffer].is_temporary() && tried.iter().all(Option::is_some);
    let mut changes: Vec<_> = tried.into_iter().flatten().collect();
    // With no reader left the store goes too, so each may load as much as it did.
    let small = source.bytes(stored) / SMALL_SHARE;
    if !(is_complete && changes.iter().all(|change| change.spent <= change.saved + small)) {
        changes.retain(|change| change.spent <= change.saved / SMALL_SHARE);
    }
    changes
}

fn change(program: &Program, reader: usize, source: &Loop, target: &Target) -> Option<Change> {
    let (before, stored) = (program.nodes[reader].as_loop()?, &source.stores[0].access);
    let is_stored = |body: &Loop, load: &Access| {
        load.buffer == stored.buffer && body.region(load).overlaps(&source.region(stored))
    };
    let replaced = before.loads().filter(|load| is_stored(before, load));
    let is_broadcast = replaced.clone().all(|load| load.at.axes() != before.all_axes());
    if is_broadcast && cost(source) > DEAREST_BROADCAST {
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
