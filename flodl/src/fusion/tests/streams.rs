//! Checks a plan by brute force, against nothing but what its nodes touch.

use std::collections::HashSet;
use std::ops::Range;

use super::{Case, Dice, H100, SITE, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::program::{Arg, Call, Node, Work};
use crate::fusion::{Code, MAIN, segments};
use crate::raw::{Use, find_op};
use crate::{DType, Device, Tensor};

/// For each node, all that are over when it starts.
fn finished_before(code: &Code) -> Vec<HashSet<usize>> {
    let (steps, mut finished) = (&code.plan.steps, Vec::<HashSet<usize>>::new());
    for (at, step) in steps.iter().enumerate() {
        assert!(step.waits.iter().all(|&earlier| steps[earlier].signals));
        let previous = (0..at).rfind(|&earlier| steps[earlier].stream == step.stream);
        let direct = step.waits.iter().copied().chain(previous);
        finished.push(
            direct.flat_map(|earlier| finished[earlier].iter().copied().chain([earlier])).collect(),
        );
    }
    finished
}

pub fn assert_sound(code: &Code) {
    let (Code { program, plan, .. }, finished) = (code, finished_before(code));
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

    let mut blocks: Vec<(Range<usize>, Vec<usize>)> = Vec::new();
    for ((buffer, offset), users) in program.buffers.iter().zip(&plan.offsets).zip(program.users())
    {
        assert_eq!(offset.is_some(), buffer.is_temporary() && !users.is_empty());
        blocks.extend(offset.map(|offset| (offset..offset + buffer.bytes, users)));
    }
    for (at, (node, &offset)) in program.nodes.iter().zip(&plan.workspaces).enumerate() {
        blocks.extend(node.as_call().map(|call| (offset..offset + call.workspace, vec![at])));
    }
    blocks.retain(|(bytes, _)| !bytes.is_empty());
    for (at, (bytes, users)) in blocks.iter().enumerate() {
        assert!(bytes.end <= plan.bytes);
        for (_, others) in
            blocks[..at].iter().filter(|(own, _)| own.start < bytes.end && bytes.start < own.end)
        {
            let precedes = |a: &[usize], b: &[usize]| {
                b.iter().all(|&b| a.iter().all(|a| finished[b].contains(a)))
            };
            assert!(
                precedes(users, others) || precedes(others, users),
                "{users:?} and {others:?} share memory"
            );
        }
    }
}

#[test]
fn work_on_other_streams_holds_back_only_so_much_memory() -> Result<()> {
    const LINK: usize = 8 << 20;
    let x = Tensor::zeros(&[2048, LINK / 2048 / 4], Default::default())?;
    let case = Case::new("", Device::Cpu, H100, move || {
        let (mut x, mut sums) = (x.clone(), Vec::new());
        for _ in 0..24 {
            x = x.atan()?;
            sums.push(x.sum(1)?);
        }
        Ok(sums)
    })?;
    assert_sound(&case.fused);
    assert!(case.fused.plan.streams().len() > 1);
    // Two links, and the least that may be spent on avoiding waits.
    assert!(case.fused.plan.bytes < 2 * LINK + (65 << 20), "{}", case.fused);
    Ok(())
}

#[test]
fn a_piece_that_is_ready_early_does_not_allocate_its_whole_early() -> Result<()> {
    let x = Tensor::zeros(&[1024, 1024], Default::default())?;
    let case = Case::new("", Device::Cpu, H100, move || {
        let mut grown = x.clone();
        for _ in 0..12 {
            grown = Tensor::cat(&[&grown.atan()?, &x], 0)?.atan()?.narrow(0, 0, 1024)?;
        }
        Ok(vec![grown])
    })?;
    assert!(case.peak_bytes() <= 5 * (4 << 20), "{}", case.fused);
    Ok(())
}

/// `matmul`, `exp`, `tanh` and `matmul`, after `change` has had its way with the program's nodes and marks.
fn chain(change: impl FnOnce(&mut Vec<Node>, &mut Vec<usize>)) -> Result<Case> {
    let x = Dice::new(7).tensor(&[4, 4], DType::F64, Device::Cpu)?;
    let mut case = Case::new("", Device::Cpu, H100, move || {
        Ok(vec![x.matmul(&x)?.exp()?.tanh()?.matmul(&x)?])
    })?;
    change(&mut case.traced.program.nodes, &mut case.traced.program.marks);
    case.fused = case.traced.fuse(H100);
    Ok(case)
}

#[test]
fn marks_keep_their_places_on_the_main_stream() -> Result<()> {
    let case = chain(|_, marks| *marks = vec![0, 1, 2, 4])?;
    // The third was inside what is now one kernel, and follows it. The last comes after all.
    assert_eq!(Vec::from_iter(case.fused.plan.steps.iter().map(|step| step.marks)), [1, 1, 1]);
    Ok(())
}

#[test]
fn forked_work_is_fused_on_a_stream_of_its_own() -> Result<()> {
    let whole = chain(|nodes, _| nodes[1..3].iter_mut().for_each(|node| node.stream = 1))?;
    let half = chain(|nodes, _| nodes[2].stream = 1)?;
    let is_aside =
        |case: &Case| Vec::from_iter(case.fused.plan.steps.iter().map(|step| step.stream != MAIN));
    assert_eq!(is_aside(&whole), [false, true, false]);
    assert_eq!(is_aside(&half).len(), 4);
    let cases = [whole, half];
    run(&cases)?;
    assert_within(&cases, 1e-12)
}

#[test]
fn nothing_is_fused_or_moved_across_an_event() -> Result<()> {
    let record = Call::new(
        find_op("flodl::record_event", SITE)?,
        [0, 1].map(|n| Arg::Number(n.into())).into(),
    );
    let case = chain(|nodes, _| nodes.insert(2, nodes[1].with(Work::Call(record))))?;
    assert_eq!(case.calls(), ["mm", "record_event", "mm"]);
    let finished = finished_before(&case.fused);
    assert_eq!(Vec::from_iter(finished.iter().map(HashSet::len)), [0, 1, 2, 3, 4]);
    Ok(())
}

#[test]
fn a_graph_ends_at_each_collective_and_where_its_result_is_first_needed() -> Result<()> {
    let x = Dice::new(7).tensor(&[4, 4], DType::F64, Device::Cpu)?;
    let mut case = Case::new("", Device::Cpu, H100, move || {
        let first = x.matmul(&x)?;
        let second = x.matmul(&x.exp()?)?;
        let last = x.matmul(&x.sin()?)?;
        Ok(vec![first.tanh()?, second.cos()?, last])
    })?;
    assert_eq!(segments(&case.fused.plan.steps).len(), 1);
    let (nodes, op) = (&mut case.traced.program.nodes, find_op("flodl::collective", SITE)?);
    for at in [2, 0] {
        let sum = nodes[at].as_call().unwrap().results[0].clone().unwrap();
        let tensors = [Use::Read, Use::Write].map(|usage| Arg::Tensor(sum.clone(), usage));
        let args = [&[0, 0, 0].map(|n| Arg::Number(n.into()))[..], &tensors].concat();
        nodes.insert(at + 1, nodes[at].with(Work::Call(Call::new(op, args))));
    }
    let code = case.traced.fuse(H100);
    assert_sound(&code);
    let (steps, all) = (&code.plan.steps, segments(&code.plan.steps));
    let waits = |at: usize| steps[at].waits.iter().any(|&own| steps[own].is_collective());
    let collectives = Vec::from_iter((0..steps.len()).filter(|&at| steps[at].is_collective()));
    assert!(collectives.len() == 2 && collectives.iter().all(|&at| all.contains(&(at..at + 1))));
    assert!(all.iter().cloned().flatten().eq(0..steps.len()));
    assert!(!all.iter().flat_map(|own| own.clone().skip(1)).any(waits));
    assert!((0..steps.len()).find(|&at| waits(at)) > Some(collectives[1]), "{code}");
    Ok(())
}

on_each_device! {
    fn the_kernels_of_a_chain_of_products_with_one_row_prefetch_their_weights(device) {
        let mut dice = Dice::new(0);
        let mut draw = |shape| dice.tensor(shape, DType::F32, device)? * 0.1;
        let (x, up, down) = (draw(&[1, 72])?, draw(&[100, 72])?, draw(&[72, 100])?);
        let all = [Case::new("", device, H100, move || {
            let layer = |own: Tensor, _| own.linear(&up, None)?.tanh()?.linear(&down, None)? + &x;
            Ok(vec![(0..20).try_fold(x.clone(), layer)?])
        })?];
        let kernels = all[0].fused.kernels();
        assert!(kernels.iter().all(|own| own.source.contains("prefetch(")), "{}", all[0].fused);
        if crate::raw::cuda::kernel::compiler(SITE).is_ok() {
            kernels[0].builder().resources((9, 0))?;
        }
        run(&all)?;
        assert_within(&all, 1e-4)
    }

    fn a_kernel_that_starts_early_still_reads_its_predecessors_results(device) {
        let side = if device.is_cuda() { 1024 } else { 8 };
        let start = Dice::new(0).tensor(&[side, side], DType::F64, device)?;
        let chain = Case::new("", device, H100, move || {
            let turn = |x: Tensor| (&x - x.sin()?.mean_keepdim(0)?)?.cumsum(1)?.sin();
            let shift = |x: Tensor| &x * 0.5 + (x.flip(&[0])? * 0.4)?.roll(1, 1)?;
            // The rounds differ, so that what an earlier one left in memory is wrong.
            let damped = |x: Tensor, round: usize| (&start * [1.0, -1.0, 0.5][round % 3])? + (turn((shift(x)? / side)?)? * 0.5)?;
            Ok(vec![(0..40).try_fold(start.clone(), damped)?])
        })?;
        let launches = &chain.fused.launches;
        assert!(launches.len() >= 32 && launches.values().all(|own| own.starts_early), "{}", chain.fused);
        let all = [chain];
        run(&all)?;
        assert_within(&all, 1e-9)
    }
}
