//! Packed examples, and padded ones.

use flodl::nn::{CrossEntropyLoss, Layer, Reduction};
use flodl::optim::AdamW;
use flodl::testing::{assert_close_within, test_device};
use flodl_models::prelude::*;
use flodl_models::{Context, Example, PackedBatch};
use serial_test::serial;

use crate::command::Fallible;
use crate::tiny::{Tiny, assert_matches, assert_refused, ids, new_step, row};

/// Prompts and answers of many lengths.
fn pairs() -> Vec<[Vec<u32>; 2]> {
    let tokens =
        |count: u32, seed: u32| Vec::from_iter((0..count).map(|place| (place * place + seed) % 20));
    (0..9).map(|at| [tokens(1 + at * 5 % 7, at), tokens(1 + at * 3 % 11, 2 * at)]).collect()
}

fn batches(
    examples: impl IntoIterator<Item = Example>,
    length: usize,
    rows: usize,
) -> Result<Vec<PackedBatch>> {
    Packed::new(examples, length)?.loader(rows)?.device(test_device()).epoch().collect()
}

fn examples() -> impl Iterator<Item = Example> {
    pairs().into_iter().map(|[prompt, answer]| Example::answering(&prompt, &answer))
}

/// The loss and then the gradients, which it clears.
fn outcome(model: &CausalLm, loss: Tensor) -> Result<Tensor> {
    let mut all = vec![loss.detach()?.reshape(&[1])?];
    for parameter in model.parameters() {
        all.push(parameter.grad().unwrap().flatten(0, -1)?.to_dtype(DType::F32)?);
        parameter.clear_grad();
    }
    Tensor::cat(&all, 0)
}

/// Each example goes through the model by itself.
fn unpacked(model: &CausalLm) -> Result<Tensor> {
    let (mut sums, summed) = (Vec::new(), CrossEntropyLoss::default().reduction(Reduction::Sum));
    for [prompt, answer] in pairs() {
        let logits = model.forward(&row(&[&prompt[..], &answer].concat()))?.get(0)?;
        let logits =
            logits.narrow(0, prompt.len() as isize - 1, answer.len())?.to_dtype(DType::F32)?;
        sums.push(summed.forward(&logits, &row(&answer).get(0)?)?);
    }
    let loss = (Tensor::stack(&sums, 0)?.sum(0)?
        / pairs().iter().map(|pair| pair[1].len()).sum::<usize>())?;
    loss.backward().and_then(|()| outcome(model, loss))
}

#[test]
#[serial]
fn packed_and_unpacked_batches_give_the_same_gradient_in_any_parts() -> Fallible<()> {
    let batch = &batches(examples(), 24, 6)?[0];
    for family in ["llama3", "mistral", "qwen2", "gpt2"] {
        let model: CausalLm = Tiny::new(&format!("families/{family}"))?.load()?;
        let (expected, loss) = (unpacked(&model)?, model.loss(batch)?);
        loss.backward()?;
        assert_matches(&outcome(&model, loss)?, &expected);
        for parts in [2, 6] {
            assert_matches(&outcome(&model, model.accumulate(batch, parts)?)?, &expected);
        }
        // On a GPU, this is FlashAttention.
        let rounded = outcome(&model, autocast(DType::BF16, || model.accumulate(batch, 1))?)?;
        let error =
            ((rounded - &expected)?.norm(2.0, 0)? / expected.norm(2.0, 0))?.item::<f32>()?;
        assert!(error < 0.05, "{family}: {error}");
    }
    Ok(())
}

#[test]
#[serial]
fn one_compiled_step_serves_every_batch() -> Fallible<()> {
    let all = batches(examples().chain(examples()), 24, 1)?;
    for (dtype, tolerance) in [(DType::F32, 1e-3), (DType::BF16, 0.1)] {
        let train = |step: &mut CompiledStep| -> Fallible<Tensor> {
            let model: CausalLm = Tiny::new("families/qwen2")?.files().dtype(dtype).load()?;
            flodl::manual_seed(0)?;
            let mut optimizer = AdamW::new(Lora::new(&model, 2)?.parameters(), 1e-2)?;
            let losses = all.iter().map(|batch| {
                step.run_group(batch, &(), |batch, ()| {
                    optimizer.zero_grad();
                    let loss = model.accumulate(batch, 1)?;
                    optimizer.step().map(|()| loss)
                })
            });
            Ok(Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?)
        };
        let mut step = new_step();
        assert_close_within(
            &train(&mut step)?,
            &train(&mut new_step().enabled(false))?,
            0.0,
            tolerance,
        );
        assert!(step.stats().replays as usize >= all.len() - 4, "{}", step.explain());
    }
    Ok(())
}

#[test]
#[serial]
fn padding_on_either_side_changes_no_logits() -> Fallible<()> {
    let tokens = Tensor::cat(&[row(&[4, 5, 6, 7, 8, 9, 1, 1]), row(&[1, 1, 4, 5, 6, 7, 8, 9])], 0)?;
    for family in ["mistral", "gpt2"] {
        let model: CausalLm = Tiny::new(&format!("families/{family}"))?.load()?;
        let logits = model.logits(&tokens, Context::default().mask(&tokens.ne(1)?))?;
        let alone = model.forward(&tokens.get((..1, ..6))?)?;
        assert_matches(&logits.get((..1, ..6))?, &alone);
        assert_matches(&logits.get((1.., 2..))?, &alone);
    }
    Ok(())
}

#[test]
#[serial]
fn a_long_text_goes_on_in_other_rows_and_a_long_answer_is_cut() -> Fallible<()> {
    let labels = |example| -> Result<Vec<u32>> {
        let labels = &batches([example], 4, 3)?[0].labels;
        Ok(ids(&labels.masked_select(&labels.ge(0)?)?))
    };
    assert_eq!(labels(Example::new(0..11))?, Vec::from_iter(1..11));
    let long = Example::answering(&[1, 2], &[3, 4, 5, 6, 7]);
    assert_eq!(
        (Packed::new([long.clone()], 4)?.truncated_count(), labels(long)?),
        (1, vec![3, 4, 5])
    );
    assert_eq!(Packed::new([Example::answering(&[1, 2], &[3, 4, 5])], 4)?.truncated_count(), 0);
    assert_refused(labels(Example::answering(&[1; 5], &[2])), "no example has a token to learn");
    assert_refused(Packed::new([Example::default(), Example::new([1])], 4), "no example");
    assert_refused(Packed::new(examples(), 0), "0 tokens");
    Ok(())
}
