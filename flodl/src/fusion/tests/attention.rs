//! Attention that is written out by hand.

use super::operators::{Function, case};
use super::{Case, Dice, H100, assert_within, on_each_device, products, run};
use crate::error::Result;
use crate::fusion::Target;
use crate::fusion::program::{Arg, Slot, Work};
use crate::raw::aten;
use crate::{AttentionOptions, DType, Device, Tensor, autocast, no_grad};

const LENGTH: usize = 128;
const TARGET: Target = Target { launch_bytes: 1 << 12, ..H100 };
/// The query, the key and the value by position, and a bias.
const SHAPES: &[&[usize]] =
    &[&[2, LENGTH, 2, 16], &[2, LENGTH, 2, 16], &[2, LENGTH, 2, 16], &[2, LENGTH, LENGTH]];

fn scores(x: &[Tensor]) -> Result<Tensor> {
    x[0].transpose(1, 2)?.matmul(&x[1].permute(&[0, 2, 3, 1])?)
}

fn mix(weights: &Tensor, x: &[Tensor]) -> Result<Tensor> {
    weights.to_dtype(x[2].dtype())?.matmul(&x[2].transpose(1, 2)?)?.transpose(1, 2)?.flatten(2, 3)
}

fn attend(scores: Result<Tensor>, x: &[Tensor]) -> Result<Tensor> {
    mix(&scores?.softmax(-1)?, x)
}

fn future(x: &[Tensor]) -> Result<Tensor> {
    Tensor::ones(&[LENGTH, LENGTH], x[0].options())?.triu(1)?.gt(0)
}

macro_rules! forms {
    (|$all:ident| $($body:expr;)*) => { &[$((stringify!($body), |$all| $body)),*] };
}

const FOUND: &[(&str, Function)] = forms! { |x|
    attend(scores(x)? / 4, x);
    attend((scores(x)? * 0.25)?.masked_fill(&future(x)?, f64::NEG_INFINITY), x);
    attend((scores(x)? / 4)? + &x[3], x);
    attend(((scores(x)? + &x[3])? * 0.25)?.masked_fill(&future(x)?, f64::NEG_INFINITY), x);
    // As ALiBi's, these terms are far larger than their differences.
    attend((scores(x)? / 4)?.to_dtype(DType::F32)? + (x[3].detach()?.to_dtype(DType::F32)?.narrow(1, 0, 1)? + 200), x);
    no_grad(|| scores(x).and_then(|own| own.div_(4).and(own.add_(&x[3])).and(attend(Ok(own), x))));
    attend(scores(&[x[0].detach()?, x[1].clone()])? / 4, &[x[0].clone(), x[1].clone(), x[2].detach()?]);
};

const LEFT: &[(&str, Function)] = forms! { |x|
    attend((scores(x)? / 4)?.masked_fill(&future(x)?, -2), x);
    attend((scores(x)? / 4)?.tanh(), x);
    attend(scores(x)? / -4, x);
    mix(&(scores(x)? / 4)?.softmax(-2)?, x);
    mix(&(scores(x)? / 4)?.softmax(-1)?.transpose(2, 3)?, x);
    (scores(x)? / 4)?.softmax(-1).and_then(|weights| mix(&weights, x)? * weights.amax(..));
    scores(x).and_then(|own| attend(&own / 4, x)? + own.mean(..));
};

fn masked(x: &[Tensor], mask: Result<Tensor>) -> Result<Tensor> {
    let [query, key, value] = [0, 1, 2].map(|at| x[at].transpose(1, 2));
    query?.scaled_dot_product_attention(&key?, &value?, AttentionOptions::default().mask(&mask?))
}

/// How far each key lies before each query.
fn lags(x: &[Tensor]) -> Result<Tensor> {
    let places = Tensor::arange(0, LENGTH, 1, x[0].options().dtype(DType::I64))?;
    places.unsqueeze(1)? - &places
}

const NEEDLESS_MASKS: &[(&str, Function)] = forms! { |x|
    masked(x, lags(x)?.ge(0)?.expand(&[2, 1, LENGTH, LENGTH]));
    masked(x, x[3].detach()?.select(0, 0)?.zeros_like()?.masked_fill(&future(x)?, -65504));
    masked(x, lags(x)?.lt(LENGTH));
    attend((scores(x)? / 4)?.masked_fill(&future(x)?, f64::NEG_INFINITY), x);
};

const NEEDED_MASKS: &[(&str, Function)] = forms! { |x|
    masked(x, lags(x)?.ge(-1));
    masked(x, lags(x)?.le(0));
    masked(x, lags(x)?.ge(0)?.logical_and(&lags(x)?.lt(LENGTH - 1)?));
    masked(x, x[3].detach()?.select(0, 0)?.zeros_like()?.masked_fill(&future(x)?, -9));
    masked(x, (x[3].detach()?.select(0, 0)? * 0)?.masked_fill(&future(x)?, f64::NEG_INFINITY));
    masked(x, lags(x)?.narrow(0, 0, 1)?.ge(0));
};

/// For each attention kernel, libtorch's or ours, whether it has a mask.
fn masks(case: &Case) -> Vec<bool> {
    let each = case.fused.program.nodes.iter().filter_map(|node| match &node.work {
        Work::Attention(own) => Some(own.tensors.contains_key(&Slot::Bias)),
        Work::Call(call) if call.stem().contains("attention") => {
            Some(call.arg("attn_bias").or(call.arg("attn_mask")).and_then(Arg::as_tensor).is_some())
        }
        _ => None,
    });
    each.collect()
}

/// Each form for a card that leaves attention to libtorch, and for one that does not, if the device is such a card.
fn cases(forms: &[(&str, Function)], dtype: DType, device: Device) -> Result<Vec<Case>> {
    let has_own = dtype == DType::BF16 && products::target(device)?.is_some();
    let targets = [false, true].map(|has_wgmma| Target { has_wgmma, multiprocessors: 2, ..TARGET });
    let each = targets[..1 + usize::from(has_own)].iter().flat_map(|&target| {
        forms.iter().map(move |(name, form)| case(name, SHAPES, dtype, device, target, *form))
    });
    each.collect()
}

/// A CPU's stand-in for a kernel has products of its own, but none of the user's.
fn is_replaced(case: &Case) -> bool {
    case.fused.program.nodes.iter().any(|node| node.operators.contains(&"attention"))
}

on_each_device! {
    fn scales_masks_and_biases_go_into_one_kernel(device) {
        for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::BF16, 3e-2)] {
            let all = cases(FOUND, dtype, device)?;
            for case in &all {
                assert!(is_replaced(case), "{}: {}", case.name, case.fused);
            }
            assert!(!all[1].calls().contains(&"bmm"), "{}", all[1].fused);
            run(&all)?;
            assert_within(&all, tolerance)?;
        }
        Ok(())
    }

    fn a_mask_goes_only_if_it_is_constant_and_open_or_causal(device) {
        for (forms, stays) in [(NEEDLESS_MASKS, false), (NEEDED_MASKS, true)] {
            let all = cases(forms, DType::BF16, device)?;
            for case in &all {
                let masks = masks(case);
                assert!(!masks.is_empty() && masks.iter().all(|&has| has == stays), "{}: {}", case.name, case.fused);
            }
            run(&all)?;
            assert_within(&all, 3e-2)?;
        }
        Ok(())
    }

    fn so_does_attention_under_autocast(device) {
        let form: Function = |x| autocast(DType::BF16, || attend((scores(x)? / 4)? + &x[3], x));
        let all = cases(&[("autocast", form)], DType::F32, device)?;
        assert!(is_replaced(&all[0]), "{}", all[0].fused);
        run(&all)?;
        assert_within(&all, 3e-2)
    }

    fn what_a_fused_kernel_would_change_stays_as_it_is(device) {
        let all = cases(LEFT, DType::F32, device)?;
        for case in &all {
            assert!(!is_replaced(case), "{}", case.name);
        }
        Ok(())
    }

    fn a_row_that_is_all_masked_is_still_nan(device) {
        let form: Function = |x| no_grad(|| attend(scores(x)?.masked_fill(&future(x)?.logical_not()?, f64::NEG_INFINITY), x));
        let all = cases(&[("masked", form)], DType::F32, device)?;
        assert!(is_replaced(&all[0]) && all[0].expected[0].isnan()?.any(..)?.item::<bool>()?);
        run(&all)?;
        assert_within(&all, 1e-4)
    }

    fn the_gradient_has_the_mask_of_its_dropout(device) {
        let mut dice = Dice::new(1);
        let x = SHAPES.iter().map(|shape| dice.tensor(shape, DType::F32, device)?.with_grad()).collect::<Result<Vec<_>>>()?;
        let value = x[2].detach()?;
        let all = [Case::new("dropout", device, TARGET, move || {
            x.iter().for_each(Tensor::clear_grad);
            let (kept, _): (Tensor, Tensor) = aten!("native_dropout", (scores(&x)? / 4)?.softmax(-1)?, 0.5, true)?;
            let (output, plain) = (mix(&kept, &x)?, no_grad(|| attend(scores(&x)? / 4, &x))?);
            output.square()?.sum(..)?.backward()?;
            Ok([output, plain].into_iter().chain(x.iter().filter_map(Tensor::grad)).collect())
        })?];
        assert!(!all[0].calls().iter().any(|call| call.contains("dropout")) && is_replaced(&all[0]));
        run(&all)?;
        // The output is linear in the value.
        let [output, plain, _, _, of_value] = &all[0].results[..] else { panic!("a gradient is missing") };
        let total = |x: Result<Tensor>| x?.sum(..)?.item::<f32>();
        assert!((total(of_value * &value)? / total(output.square())? - 2.0).abs() < 1e-3);
        assert!(total((output - plain)?.square())? > 0.5 * total(plain.square())?);
        Ok(())
    }
}
