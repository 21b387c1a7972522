//! Checks a schedule by brute force, against nothing but what its nodes touch.

use std::collections::HashSet;

use super::host::Host;
use super::{Dice, SITE};
use crate::error::Result;
use crate::fusion::Fused;
use crate::fusion::run::Memory;
use crate::no_grad;

/// For each node, all that are over when it starts.
fn finished_before(fused: &Fused) -> Vec<HashSet<usize>> {
    let mut finished: Vec<HashSet<usize>> = Vec::new();
    for (at, step) in fused.steps.iter().enumerate() {
        assert!(step.waits.iter().all(|&earlier| fused.steps[earlier].signals));
        let previous = (0..at).rfind(|&earlier| fused.steps[earlier].lane == step.lane);
        let direct = step.waits.iter().copied().chain(previous);
        finished.push(
            direct.flat_map(|earlier| finished[earlier].iter().copied().chain([earlier])).collect(),
        );
    }
    finished
}

pub fn assert_sound(fused: &Fused) {
    let (program, finished) = (&fused.program, finished_before(fused));
    let touches: Vec<_> = program.nodes.iter().map(|node| node.touches()).collect();
    for (second, first) in
        (0..touches.len()).flat_map(|at| (0..at).map(move |earlier| (at, earlier)))
    {
        let mut pairs =
            touches[first].iter().flat_map(|a| touches[second].iter().map(move |b| (a, b)));
        let clash = pairs.any(|(a, b)| {
            a.buffer == b.buffer && (a.writes || b.writes) && a.region.overlaps(&b.region)
        });
        assert!(!clash || finished[second].contains(&first), "{first} and {second} race");
    }
    let users = program.users();
    for (users, buffer) in users.iter().zip(&program.buffers) {
        let is_allocated = |user: &usize| finished[*user].contains(&users[0]);
        assert!(buffer.is_given() || users.iter().skip(1).all(is_allocated), "{users:?}");
    }
    for (at, step) in fused.steps.iter().enumerate() {
        for users in step.releases.iter().map(|&buffer| &users[buffer]) {
            let owner = fused.steps[users[0]].lane;
            let next = (at..touches.len()).find(|&later| fused.steps[later].lane == owner);
            let is_over =
                |user: &usize| *user < at && next.is_none_or(|next| finished[next].contains(user));
            assert!(users.iter().all(is_over), "the memory of {users:?} may be reused at {next:?}");
        }
        assert!(step.releases.iter().all(|&buffer| program.buffers[buffer].is_temporary()));
    }
}

pub fn run_in_any_order(fused: &Fused, host: &Host) -> Result<()> {
    let (finished, mut dice) = (finished_before(fused), Dice::new(0));
    let (mut memory, mut done) = (Memory::new(&fused.program), HashSet::new());
    while done.len() < finished.len() {
        let ready: Vec<_> = (0..finished.len())
            .filter(|at| !done.contains(at) && finished[*at].is_subset(&done))
            .collect();
        let next = *dice.pick(&ready);
        no_grad(|| fused.queue_node(next, host, &mut memory))?;
        done.insert(next);
    }
    memory.hand_over(SITE)
}
