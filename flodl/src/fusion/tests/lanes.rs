//! Checks a schedule by brute force, against nothing but what its nodes touch.

use std::collections::HashSet;

use super::host::Host;
use super::{Case, Dice, H100, SITE};
use crate::error::Result;
use crate::fusion::Fused;
use crate::fusion::run::Memory;
use crate::fusion::schedule::peak_bytes;
use crate::raw::observe::{Event, report};
use crate::{DType, Device, Tensor, no_grad};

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

/// The most that is allocated at once, with buffers held for as long as the schedule says.
fn scheduled_peak(fused: &Fused) -> usize {
    let (buffers, mut living) = (&fused.program.buffers, HashSet::new());
    let each = fused.program.nodes.iter().zip(&fused.steps).map(|(node, step)| {
        living.retain(|buffer| !step.releases.contains(buffer));
        living.extend(node.buffers().into_iter().filter(|&buffer| !buffers[buffer].is_given()));
        living.iter().map(|&buffer| buffers[buffer].bytes).sum()
    });
    each.max().unwrap()
}

#[test]
fn work_on_other_lanes_holds_back_only_so_much_memory() -> Result<()> {
    const LINK: usize = 8 << 20;
    let x = Tensor::zeros(&[2048, LINK / 2048 / 4], Default::default())?;
    let case = Case::new("", Device::Cpu, H100, move || {
        let (mut x, mut sums) = (x.clone(), Vec::new());
        for _ in 0..24 {
            x = x.flip(&[0])?;
            sums.push(x.sum(1)?);
        }
        Ok(sums)
    })?;
    assert_sound(&case.fused);
    assert!(case.fused.lanes().count() > 1);
    // Two links, and the least that a lane may hold for others.
    assert!(scheduled_peak(&case.fused) < 2 * LINK + (33 << 20), "{}", scheduled_peak(&case.fused));
    Ok(())
}

#[test]
fn a_piece_that_is_ready_early_does_not_allocate_its_whole_early() -> Result<()> {
    let x = Tensor::zeros(&[1024, 1024], Default::default())?;
    let case = Case::new("", Device::Cpu, H100, move || {
        let mut grown = x.clone();
        for _ in 0..12 {
            grown = Tensor::cat(&[&grown.flip(&[0])?, &x], 0)?.flip(&[1])?.narrow(0, 0, 1024)?;
        }
        Ok(vec![grown])
    })?;
    assert!(
        peak_bytes(&case.fused.program) <= 5 * (4 << 20),
        "{}",
        peak_bytes(&case.fused.program)
    );
    Ok(())
}

#[test]
fn marks_keep_their_places_among_the_main_lane() -> Result<()> {
    let x = Dice::new(7).tensor(&[4, 4], DType::F32, Device::Cpu)?;
    let case = Case::new("", Device::Cpu, H100, move || {
        let mark = || report(SITE, Event::Mark);
        let product = mark().and_then(|()| x.matmul(&x))?;
        let smooth = mark().and_then(|()| product.exp())?;
        let last = mark().and_then(|()| smooth.tanh()?.matmul(&x))?;
        mark().map(|()| vec![last])
    })?;
    // The third was inside what is now one kernel, and follows it.
    assert_eq!(Vec::from_iter(case.fused.steps.iter().map(|step| step.marks)), [1, 1, 1]);
    let host = Host::new([&case.fused]);
    case.fused.run(&host, SITE)?;
    assert_eq!(host.marks.get(), 4);
    Ok(())
}
