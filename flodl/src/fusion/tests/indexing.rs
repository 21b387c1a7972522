//! Gathers, scatters and scans.

use super::operators::{Function, case, cases, check, functions};
use super::{Case, Dice, H100, SMALL, on_each_device, run, trace};
use crate::compile::testing::Runner;
use crate::error::Result;
use crate::fusion::Target;
use crate::raw::{List, aten};
use crate::{DType, Device, ErrorKind, Tensor};

/// Numbers below `count`, one for each element of `x`.
fn below(count: usize, x: &Tensor) -> Result<Tensor> {
    let spread = (x.detach()?.to_dtype(DType::F32)?.abs()? * 8)?.floor()?;
    spread.to_dtype(DType::I64)?.clamp_max(count - 1)
}

/// Each place along an axis of that length at most once.
fn distinct(count: usize, x: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, count, 1, x.options().dtype(DType::I64))?.flip(&[0])
}

/// Of `[5, 6, 8]` and `[6]`.
const INDEXED: &[(&str, Function)] = functions! { |x, y|
    x.index_select(0, &below(5, y)?)?.tanh();
    x.index_select(1, &below(6, y)?)? * x;
    x.index_select(2, &below(8, y)?.to_dtype(DType::I32)?)?.softmax(-1);
    x.select(2, 0)?.index_select(0, &below(5, y)?)?.index_select(1, &below(6, y)?);
    below(30, x)?.embedding(&x.flatten(0, 1)?)?.layer_norm(&[8], None, None, 0.1);
    aten!("embedding", x.flatten(0, 1)?, below(4, y)?, 3_i64);
    x.gather(2, &below(8, x)?)? + x.gather(0, &below(5, &x.narrow(0, 0, 1)?)?)?;
    x.gather(1, &below(6, &x.narrow(2, 1, 3)?.narrow(0, 0, 2)?)?);
    x.get((.., &(below(6, y)? - 6)?));
    x.get((&below(5, y)?, .., &below(8, y)?.unsqueeze(1)?));
    x.get((.., &below(6, y)?.unsqueeze(1)?, &below(8, y)?))?.exp();
    x.flip(&[0, 2])? * x.flip(&[1])?;
    x.transpose(0, 2)?.flip(&[0])?.sum(1);
    x.index_add(1, &below(6, y)?, &x.sin()?);
    aten!("index_add", x, 2_i64, below(8, y)?, x.narrow(2, 1, 6)?, 0.5);
    x.zeros_like()?.index_add(0, &below(5, &y.narrow(0, 0, 5)?)?, &x.ones_like()?)? * x;
    x.index_copy(1, &distinct(3, x)?, &x.narrow(1, 2, 3)?.cos()?);
    x.index_fill(2, &(below(8, y)? - 4)?, 0.5);
    x.scatter_add(2, &below(8, &x.narrow(1, 0, 4)?)?, &x.narrow(1, 2, 4)?.square()?);
    x.scatter(1, &distinct(2, x)?.unsqueeze(1)?.expand(&[5, 2, 8])?, &x.narrow(1, 3, 2)?.tanh()?);
    aten!("scatter.value", x, 2_i64, below(8, &x.narrow(2, 0, 1)?)?, 0.25);
    aten!("index_put", x, List::of(&[below(5, y)?, below(6, y)?]), x.select(0, 1)?, true);
    aten!("index_put", x, List::of(&[distinct(2, x)?]), y.unsqueeze(1)?, false);
};

const SCANS: &[(&str, Function)] = functions! { |x, y|
    x.cumsum(-1);
    ((x * y)?.tanh()?.cumsum(-1)? * 0.125)?.softmax(-1)?.cumsum(-1);
    (x - x.mean_keepdim(-1)?)?.cumsum(-1)?.sum(0);
    x.gt(0)?.cumsum(-1)?.to_dtype(x.dtype())? * y;
};

/// One round of a graph network, with 4,096 edges between 64 nodes.
pub fn passing_messages(device: Device, width: usize) -> Result<Case> {
    let mut dice = Dice::new(2);
    let mut nodes =
        || Tensor::from_slice(&[0; 4096].map(|_| dice.below(64) as i64), &[4096])?.to(device);
    let (from, to) = (nodes()?, nodes()?);
    case("messages", &[&[64, width], &[4096, 1]], DType::F32, device, H100, move |x| {
        let (own, other) = (x[0].index_select(0, &to)?, x[0].index_select(0, &from)?);
        x[0].zeros_like()?.index_add(0, &to, &((other - own)?.relu()? * &x[1])?)
    })
}

on_each_device! {
    fn indexed_operators_and_their_gradients(device) {
        let shapes: &[&[usize]] = &[&[5, 6, 8], &[6]];
        let mut all = cases(INDEXED, shapes, &[DType::F64, DType::F32], device, H100)?;
        all.extend(cases(&INDEXED[..5], shapes, &[DType::BF16], device, SMALL)?);
        check(&all, &[])
    }

    fn running_sums_along_rows_of_any_length(device) {
        let mut all = Vec::new();
        for (length, target) in [(3, H100), (40, SMALL), (300, H100), (1000, SMALL), (1500, H100)] {
            all.extend(cases(SCANS, &[&[9, length], &[length]], &[DType::F64], device, target)?);
        }
        check(&all, &[])
    }

    fn a_running_sum_keeps_its_order_between_two_transpositions(device) {
        let turned = |x: &Tensor, shape: [usize; 3]| x.reshape(&shape)?.transpose(1, 2)?.reshape(&[2, 24]);
        let all = [case("", &[&[2, 24]], DType::F64, device, H100, move |x| {
            turned(&turned(&x[0], [2, 4, 6])?.cumsum(1)?, [2, 6, 4])
        })?];
        check(&all, &[])
    }

    fn nothing_the_size_of_the_messages_is_stored(device) {
        let all = [passing_messages(device, 32)?, passing_messages(device, 25)?];
        for case in &all {
            assert!(case.peak_bytes() < 4096 * 25 * 4 / 4, "{}", case.fused);
        }
        check(&all, &[])
    }

    fn tables_that_overflow_the_cache_are_taken_in_bands_of_columns(device) {
        let passing = |target| {
            let edges = below(50, &Dice::new(3).tensor(&[2, 1001], DType::F32, device)?)?;
            case("", &[&[50, 96]], DType::F32, device, target, move |x| {
                x[0].zeros_like()?.index_add(0, &edges.get(1)?, &x[0].index_select(0, &edges.get(0)?)?.relu()?)
            })
        };
        let all = [passing(SMALL)?, passing(H100)?];
        let has_bands = |case: &Case| case.fused.kernels().iter().any(|own| own.source.contains("part = block %"));
        assert_eq!(all.each_ref().map(has_bands), [true, false]);
        check(&all, &[])
    }

    fn many_small_gradients_of_one_row_are_not_lost_in_16_bits(device) {
        let table = Tensor::zeros(&[2, 8], DType::BF16.into())?.to(device)?.with_grad()?;
        let tokens = Tensor::zeros(&[1024], DType::I64.into())?.to(device)?;
        let all = [Case::new("", device, H100, move || {
            table.clear_grad();
            tokens.embedding(&table)?.sum(..)?.backward()?;
            Ok(Vec::from_iter(table.grad()))
        })?];
        run(&all)?;
        assert_eq!(all[0].results[0].to_dtype(DType::F32)?.select(1, 0)?.to_vec::<f32>()?, [1024.0, 0.0]);
        Ok(())
    }
}

#[test]
fn with_exact_results_only_the_gathers_are_fused() -> Result<()> {
    let exact = Target { is_exact: true, ..H100 };
    let all = [case("", &[&[5, 8], &[6]], DType::F32, Device::Cpu, exact, |x| {
        x[0].index_select(0, &below(5, &x[1])?)
    })?];
    assert!(all[0].calls().contains(&"index_add_") || all[0].calls().contains(&"index_add"));
    assert!(!all[0].calls().contains(&"index_select"));
    Ok(())
}

#[test]
fn an_index_out_of_range_is_a_fault_and_reaches_no_memory() -> Result<()> {
    type Use = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let uses: [(Use, [i64; 2]); 5] = [
        (|x, at| x.index_select(0, at), [-1, 4]),
        (|x, at| at.embedding(x), [-1, 1 << 32]),
        (|x, at| x.get((.., at)), [-5, 4]),
        (|x, at| x.index_add(0, at, &x.narrow(0, 0, 1)?), [-1, 4]),
        (|x, at| x.scatter(1, &at.unsqueeze(0)?, x), [-1, 4]),
    ];
    for (function, bad) in uses {
        let (x, at) =
            (Tensor::ones(&[4, 4], Default::default())?, Tensor::from_slice(&[3_i64], &[1])?);
        let (_result, traced) = trace(Device::Cpu, || function(&x, &at))?;
        let code = traced.fuse(H100);
        let runner = Runner::new(&[&code])?;
        for index in bad {
            at.fill_(index)?;
            let fault = runner.run_twice(&code, &traced).unwrap_err();
            assert_eq!(fault.kind(), ErrorKind::DeviceFault);
            assert!(fault.message().contains("an assertion failed"), "{fault}");
        }
    }
    Ok(())
}
