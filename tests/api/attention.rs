//! Attention against a cache, with padding, and at given positions.

use flodl::nn::{Masks, MultiheadAttention, RotaryEmbedding};
use flodl::prelude::*;
use flodl::profile::Trace;
use flodl::testing::{assert_close_within, cuda_test, test_device, test_opts};
use flodl::{AttentionOptions, ErrorKind};
use serial_test::serial;

use crate::{assert_fails, tensor};

#[track_caller]
fn assert_near(actual: &Tensor, expected: &Tensor) {
    assert_close_within(actual, expected, 1e-4, 1e-4);
}

/// A layer, two sequences of five, and padding at the start of the first.
fn padded_batch() -> Result<(MultiheadAttention, Tensor, Tensor)> {
    let layer = MultiheadAttention::builder(8, 2).batch_first(true).build()?;
    layer.move_to(test_device())?;
    let padding = tensor(&[1, 1, 0, 0, 0, 0, 0, 0, 0, 0], &[2, 5]).eq(1)?;
    Ok((layer, Tensor::randn(&[2, 5, 8], test_opts())?.with_grad()?, padding))
}

#[test]
#[serial]
fn the_last_queries_against_all_keys_give_the_last_rows_of_a_causal_pass() -> Result<()> {
    let (layer, x, padding) = padded_batch()?;
    let causal = Masks::default().causal(true);
    for masks in [causal, causal.key_padding(&padding)] {
        let whole = layer.forward(&x, &x, &x, masks)?;
        for first in 1..5 {
            let (new, expected) = (x.get((.., first..))?, whole.get((.., first..))?);
            assert_near(&layer.forward(&new, &x, &x, masks)?, &expected);
            assert_near(&layer.forward_with_weights(&new, &x, &x, masks)?.0, &expected);
        }
    }
    Ok(())
}

#[test]
#[serial]
fn a_query_that_sees_no_key_has_weights_of_zero_and_the_gradients_of_forward() -> Result<()> {
    let (layer, x, padding) = padded_batch()?;
    let masks = Masks::default().causal(true).key_padding(&padding);
    let (output, weights) = layer.forward_with_weights(&x, &x, &x, masks)?;
    let fused = layer.forward(&x, &x, &x, masks)?;
    assert_near(&output, &fused);
    assert_near(&weights.sum(-1)?.get((0, 0))?, &tensor(&[0.0_f32, 0.0, 1.0, 1.0, 1.0], &[5]));

    let leaves = [&x, layer.in_proj_weight.as_ref().unwrap()];
    let grads = |y: &Tensor| flodl::autograd::grad(&y.sin()?.sum(..)?, &leaves, Default::default());
    grads(&output)?.iter().zip(&grads(&fused)?).for_each(|(a, b)| assert_near(a, b));
    Ok(())
}

#[test]
#[serial]
fn a_causal_mask_starts_at_the_first_key_or_ends_at_the_last_and_joins_any_other() -> Result<()> {
    // With equal scores, each result is the mean of the positions that the query sees.
    let keys = Tensor::zeros(&[1, 1, 4, 8], test_opts())?;
    let values =
        Tensor::arange(0, 4, 1, test_opts())?.reshape(&[1, 1, 4, 1])?.repeat(&[1, 1, 1, 8])?;
    let check = |options: AttentionOptions<'_>, expected: &[f32]| -> Result<()> {
        let queries = Tensor::zeros(&[1, 1, expected.len(), 8], test_opts())?;
        let means = queries.scaled_dot_product_attention(&keys, &values, options)?;
        assert_near(&means.get((0, 0, .., 0))?, &tensor(expected, &[expected.len()]));
        Ok(())
    };
    let plain = AttentionOptions::default();
    check(plain.causal(true), &[0.0, 0.5])?;
    check(plain.causal_at_end(true), &[1.5])?;
    check(plain.causal_at_end(true), &[1.0, 1.5])?;
    check(plain.causal_at_end(true), &[0.0, 0.5, 1.0, 1.5])?;
    check(plain.causal_at_end(true), &[0.0, 0.0, 0.5, 1.0, 1.5])?;
    let tokens = tensor(&[false, true, true, true], &[1, 1, 1, 4]);
    for mask in [&tokens, &tokens.to_dtype(DType::F32)?.log()?] {
        check(plain.mask(mask).causal(true), &[0.0, 1.0, 1.5])?;
        check(plain.mask(mask).causal_at_end(true), &[1.5, 2.0])?;
        check(plain.mask(mask).causal_at_end(true), &[2.0])?;
    }
    Ok(())
}

#[test]
#[serial]
fn each_sample_is_turned_by_its_own_row_of_positions() -> Result<()> {
    let rope = RotaryEmbedding::new(8)?;
    for (heads, length) in [(2, 3), (4, 3), (2, 1)] {
        let x = Tensor::randn(&[2, heads, length, 8], test_opts())?;
        let positions = tensor(&[0_i64, 1, 2, 7, 8, 9], &[2, 3]).get((.., ..length))?;
        let turned = rope.forward_at(&x, &positions)?;
        for sample in 0..2 {
            let alone = rope.forward_at(&x.get(sample)?, &positions.get(sample)?)?;
            assert_near(&turned.get(sample)?, &alone);
        }
        assert_near(&rope.forward_at(&x, &positions.unsqueeze(1)?)?, &turned);
    }
    Ok(())
}

#[test]
#[serial]
fn a_column_of_positions_serves_heads_that_come_last_and_a_misfit_is_an_error() -> Result<()> {
    let (rope, x) = (RotaryEmbedding::new(8)?, Tensor::randn(&[3, 4, 3, 8], test_opts())?);
    let column = tensor(&[0_i64, 1, 2], &[3, 1]);
    assert_near(
        &rope.forward_at(&x.transpose(1, 2)?, &column)?.transpose(1, 2)?,
        &rope.forward(&x)?,
    );

    let for_heads = Tensor::zeros(&[4, 3], test_opts())?;
    assert_fails(rope.forward_at(&x, &for_heads), ErrorKind::Shape, &["[batch, length]", "[4, 3]"]);
    let one_token = x.get((.., .., ..1))?;
    assert_fails(rope.forward_at(&one_token, &column.squeeze(1)?), ErrorKind::Shape, &["[3]"]);
    Ok(())
}

#[test]
#[serial]
fn a_query_that_may_see_no_key_gives_zeros_with_every_kernel() -> Result<()> {
    // So large a shape goes to cuDNN, whatever came before.
    let length = if test_device().is_cuda() { 6144 } else { 16 };
    for (length, dtype) in [(length, DType::BF16), (16, DType::F16), (16, DType::F32)] {
        let x = Tensor::randn(&[4, 16, length, 64], test_opts().dtype(dtype))?.with_grad()?;
        let mask = Tensor::ones(&[length, length], test_opts().dtype(DType::Bool))?;
        mask.set_(3, false)?;
        let output =
            x.scaled_dot_product_attention(&x, &x, AttentionOptions::default().mask(&mask))?;
        let largest = |x: Tensor| x.abs()?.amax(..)?.to_dtype(DType::F32)?.item::<f32>();
        assert_eq!(largest(output.select(2, 3)?)?, 0.0);
        output.sum(..)?.backward()?;
        assert!(largest(x.grad().unwrap())?.is_finite());
    }
    Ok(())
}

#[cuda_test]
fn a_mask_that_is_expanded_or_permuted_gets_a_fused_kernel() -> Result<()> {
    let x = Tensor::randn(&[2, 4, 32, 16], test_opts().dtype(DType::BF16))?.with_grad()?;
    let everything = Tensor::ones(&[32, 1], test_opts().dtype(DType::Bool))?;
    let bias = Tensor::randn(&[32, 32, 4], x.options())?.with_grad()?.permute(&[2, 0, 1])?;
    for mask in [everything.expand(&[2, 1, 32, 32])?, bias.unsqueeze(0)?] {
        let attend = |mask: &Tensor| {
            x.scaled_dot_product_attention(&x, &x, AttentionOptions::default().mask(mask))
        };
        let trace = Trace::record(test_device(), || attend(&mask)?.sum(..)?.backward())?;
        assert!(trace.ops().iter().all(|op| op.name != "aten::bmm"), "{trace}");
        assert_close_within(&attend(&mask)?, &attend(&mask.contiguous()?)?, 2e-2, 2e-2);
    }
    Ok(())
}
