//! flodl's own attention kernels. Without a GPU, the host runs their source on stand-ins for the instructions.

use super::memory::assert_recomputing_keeps_the_bits;
use super::operators::{Function, case};
use super::products::target;
use super::{Case, Dice, H100, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::program::{Slot, Work};
use crate::fusion::{Fusion, Target};
use crate::{AttentionOptions, DType, Device, Tensor, no_grad};

/// With two multiprocessors, each block takes many items.
const TARGET: Target = Target { multiprocessors: 2, ..H100 };

/// Of a query, a key and a value that are `[batch, length, heads, features]`.
fn attend(x: &[Tensor], options: AttentionOptions<'_>) -> Result<Tensor> {
    let [query, key, value] = [0, 1, 2].map(|at| x[at].transpose(1, 2));
    query?.scaled_dot_product_attention(&key?, &value?, options)
}

fn open(x: &[Tensor]) -> Result<Tensor> {
    attend(x, AttentionOptions::default())
}

fn causal(x: &[Tensor]) -> Result<Tensor> {
    attend(x, AttentionOptions::default().causal(true))
}

/// The bias is large, so that a row's greatest score keeps growing by more than the kernel lets pass.
fn biased(x: &[Tensor]) -> Result<Tensor> {
    attend(x, AttentionOptions::default().mask(&(x[3].detach()? * 8)?).scale(0.2))
}

/// It hides 3 keys of the first sequence, and of the second more than a tile, by adding `hidden` to their scores.
fn padded(x: &[Tensor], hidden: f64) -> Result<Tensor> {
    let places = Tensor::arange(0, x[1].size(1)?, 1, x[0].options().dtype(DType::I64))?;
    let starts = Tensor::arange(3, 71, 67, places.options())?.reshape(&[2, 1, 1, 1])?;
    let is_hidden = places.lt(&starts)?;
    let mask =
        Tensor::zeros(&is_hidden.shape(), x[0].options())?.masked_fill(&is_hidden, hidden)?;
    attend(x, AttentionOptions::default().mask(&mask))
}

/// The heads of a joint projection.
fn split(joint: &Tensor) -> Result<Vec<Tensor>> {
    joint.split(32, 2)?.iter().map(|part| part.unflatten(2, &[2, 16])).collect()
}

fn kernels(case: &Case) -> usize {
    case.fused.program.nodes.iter().filter(|node| matches!(node.work, Work::Attention(_))).count()
}

/// The bytes that its loops move.
fn loop_traffic(case: &Case) -> usize {
    case.fused.program.nodes.iter().flat_map(|node| node.loops()).map(|body| body.traffic()).sum()
}

fn check(cases: &[Case], count: usize, tolerance: f64) -> Result<()> {
    for case in cases {
        assert_eq!(kernels(case), count, "{}: {}", case.name, case.fused);
    }
    run(cases)?;
    assert_within(cases, tolerance)
}

/// The batch, the queries and the keys, the heads of each, and the features.
type Sizes = [usize; 6];

fn sized(name: &str, sizes: Sizes, dtype: DType, device: Device, form: Function) -> Result<Case> {
    let [batch, queries, keys, heads, key_heads, features] = sizes;
    let of_keys = [batch, keys, key_heads, features];
    let shapes: &[&[usize]] =
        &[&[batch, queries, heads, features], &of_keys, &of_keys, &[1, heads, queries, keys]];
    case(name, shapes, dtype, device, TARGET, form)
}

on_each_device! {
    fn outputs_and_gradients_are_those_of_libtorch(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        for (dtype, tolerance) in [(DType::BF16, 2e-2), (DType::F16, 3e-3)] {
            let mut all = vec![
                sized("open", [1, 130, 197, 2, 2, 24], dtype, device, open)?,
                sized("causal", [1, 330, 330, 2, 1, 64], dtype, device, causal)?,
                sized("biased", [1, 140, 200, 2, 2, 32], dtype, device, biased)?,
            ];
            if device.is_cuda() {
                all.push(sized("long", [3, 1100, 1100, 6, 2, 64], dtype, device, causal)?);
                all.push(sized("many", [9, 600, 328, 5, 5, 64], dtype, device, biased)?);
            }
            check(&all, 3, tolerance)?;
        }
        Ok(())
    }

    fn a_mask_may_hide_whole_tiles(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let forms: [Function; 4] =
            [|x| padded(x, f64::NEG_INFINITY), |x| padded(x, -3.38e38), |x| padded(x, -1e30), |x| padded(x, -1e10)];
        let all = forms.map(|form| sized("padded", [2, 128, 144, 1, 1, 16], DType::BF16, device, form));
        check(&all.into_iter().collect::<Result<Vec<_>>>()?, 3, 2e-2)
    }

    fn a_query_that_sees_no_key_gets_zeros(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let form: Function = |x| {
            let is_blind = x[3].narrow(3, 0, 1)?.gt(1);
            attend(x, AttentionOptions::default().mask(&x[3].detach()?.masked_fill(&is_blind?, f64::NEG_INFINITY)?))
        };
        let all = [sized("blind", [1, 128, 128, 1, 1, 16], DType::BF16, device, form)?];
        check(&all, 3, 2e-2)?;
        let output = all[0].results.last().unwrap();
        assert!(output.eq(0)?.all(3)?.any(..)?.item::<bool>()?);
        Ok(())
    }

    fn only_the_kernels_whose_results_are_wanted_run(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let sizes = [1, 128, 128, 1, 1, 16];
        check(&[sized("forward", sizes, DType::BF16, device, |x| no_grad(|| causal(x)))?], 1, 2e-2)?;
        let of_query: Function = |x| open(&[x[0].clone(), x[1].detach()?, x[2].detach()?]);
        check(&[sized("query", sizes, DType::BF16, device, of_query)?], 2, 2e-2)
    }

    fn a_joint_projection_and_its_gradient_are_not_copied(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let joint = Dice::new(2).tensor(&[2, 128, 96], DType::BF16, device)?.with_grad()?;
        let seed = Dice::new(3).tensor(&[2, 2, 128, 16], DType::BF16, device)?;
        let all = [Case::new("joint", device, TARGET, move || {
            let parts = split(&joint)?.into_iter().map(|part| part.transpose(1, 2)?.contiguous()?.transpose(1, 2));
            let output = causal(&parts.collect::<Result<Vec<_>>>()?)?;
            crate::autograd::grad(&output, &[&joint], crate::autograd::GradOptions::default().gradient(&seed))
        })?];
        assert_eq!(loop_traffic(&all[0]), 0, "{}", all[0].fused);
        check(&all, 3, 2e-2)
    }

    fn copies_that_something_else_reads_or_changes_stay(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let forms: [(&str, Function, usize); 3] = [
            ("changed source", |x| {
                let query = (&x[0] * 1)?;
                let copy = query.copy()?;
                query.mul_(-3)?;
                open(&[copy, x[1].clone(), x[2].clone()])? + query.transpose(1, 2)?
            }, 3),
            ("changed copy", |x| open(x)?.copy().and_then(|copy| copy.mul_(2).map(|()| copy)), 3),
            ("copy between two", |x| open(&[open(x)?.copy()?.transpose(1, 2)?, x[1].clone(), x[2].clone()]), 6),
        ];
        forms.into_iter().try_for_each(|(name, form, count)| {
            check(&[sized(name, [1, 128, 128, 1, 1, 16], DType::BF16, device, form)?], count, 2e-2)
        })
    }

    fn recomputing_attention_changes_no_bit(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let chain: Function = |x| {
            (0..4).try_fold(x[0].clone(), |query, _| causal(&[query, x[1].clone(), x[2].clone()])?.transpose(1, 2))
        };
        // Each output then lies beside the next kernel's query.
        let joined: Function = |x| {
            let first = causal(x)?;
            let second = causal(&[first.transpose(1, 2)?, x[1].clone(), x[2].clone()])?;
            Tensor::cat(&[first, second], 3)?.sum(3)?.sin()?.unsqueeze(3)?.repeat(&[1, 1, 1, 512])?.cumsum(2)?.sin()
        };
        let case = |form| sized("chain", [1, 128, 128, 1, 1, 64], DType::BF16, device, form);
        let mut all = [case(chain)?, case(joined)?];
        assert_recomputing_keeps_the_bits(&mut all, Fusion::On, TARGET)?;
        assert!(kernels(&all[0]) > 12, "{}", all[0].fused);
        Ok(())
    }
}

/// A CPU has no fused attention that gives this gradient.
#[crate::testing::cuda_test]
fn a_learned_bias_gets_its_gradient() -> Result<()> {
    let device = crate::testing::test_device();
    let Some(_) = target(device)? else { return Ok(()) };
    let form: Function = |x| attend(x, AttentionOptions::default().mask(&x[3]));
    let all = [[3, 200, 328, 2, 2, 64], [2, 197, 197, 2, 2, 32]]
        .map(|sizes| sized("learned", sizes, DType::BF16, device, form));
    let all = all.into_iter().collect::<Result<Vec<_>>>()?;
    let gives_it = |work: &Work| matches!(work, Work::Attention(own) if own.tensors.contains_key(&Slot::OfBias));
    assert!(
        all.iter().all(|case| case.fused.program.nodes.iter().any(|node| gives_it(&node.work)))
    );
    check(&all, 3, 2e-2)
}

#[test]
fn other_shapes_cards_and_exact_results_are_left_to_libtorch() -> Result<()> {
    let case = |sizes, dtype, form| sized("", sizes, dtype, Device::Cpu, form);
    for left in [
        case([1, 128, 128, 1, 1, 128], DType::BF16, open)?,
        case([1, 1, 128, 1, 1, 16], DType::BF16, open)?,
        case([1, 128, 192, 1, 1, 16], DType::BF16, causal)?,
        case([1, 128, 128, 1, 1, 16], DType::F32, open)?,
    ] {
        assert_eq!(kernels(&left), 0, "{}", left.name);
    }
    let mut case = case([1, 128, 128, 1, 1, 16], DType::BF16, open)?;
    assert_eq!(kernels(&case), 3);
    for target in [Target { has_wgmma: false, ..TARGET }, Target { is_exact: true, ..TARGET }] {
        case.fused = case.traced.fuse(target);
        assert_eq!(kernels(&case), 0);
    }
    Ok(())
}

#[test]
fn attention_with_too_few_heads_for_the_multiprocessors_is_left_to_libtorch() -> Result<()> {
    let mut case = sized("", [1, 1024, 1024, 4, 1, 64], DType::BF16, Device::Cpu, causal)?;
    assert_eq!(kernels(&case), 3);
    case.fused = case.traced.fuse(H100);
    assert_eq!(kernels(&case), 0);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn each_kernel_compiles() -> Result<()> {
    for (dtype, form) in [(DType::BF16, causal as Function), (DType::F16, biased)] {
        let case = sized("", [1, 128, 128, 1, 1, 16], dtype, Device::Cpu, form)?;
        assert_eq!(kernels(&case), 3);
        case.fused.kernels().iter().try_for_each(|kernel| kernel.builder().check((9, 0)))?;
    }
    Ok(())
}
