//! Building a model around loaded weights: `init::skip` and `LoadOptions::assign`.

use flodl::nn::{Embedding, LayerNorm, Linear, MultiheadAttention, init};
use flodl::prelude::*;
use flodl::{Generator, LoadOptions, inference_mode};

fn assign(model: &impl Module, weights: &[(String, Tensor)]) -> Result<()> {
    model.load_state_dict_with(weights, &LoadOptions::default().assign(true)).map(drop)
}

fn is_zero(tensor: &Tensor) -> Result<bool> {
    tensor.eq(0)?.all(..)?.item()
}
use serial_test::serial;

#[test]
#[serial]
fn skipping_draws_nothing_and_ends_with_its_scope() -> Result<()> {
    let draw = || Linear::new(4, 4).map(|layer| layer.weight);
    let first = Generator::new(Device::Cpu, 1)?.scope(draw)?;
    Generator::new(Device::Cpu, 1)?.scope(|| {
        let (table, attention, norm) = init::skip(|| -> Result<_> {
            Ok((Embedding::new(3, 4)?, MultiheadAttention::new(4, 2)?, LayerNorm::new(&[4])?))
        })?;
        for parameter in (table, attention).parameters() {
            assert!(is_zero(&parameter)?);
        }
        assert_eq!(norm.weight.unwrap().to_vec::<f32>()?, [1.0; 4]);
        assert!(draw()?.equal(&first)? && !is_zero(&first)?);
        Ok(())
    })
}

#[test]
#[serial]
fn skipped_weights_are_zeros_in_memory_that_was_used() -> Result<()> {
    for rows in [0, 7, 50, 1001] {
        drop(Tensor::ones(&[rows, 1001], TensorOptions::default())?);
        assert!(is_zero(&init::skip(|| Linear::new(1001, rows))?.weight)?);
    }
    Ok(())
}

#[test]
#[serial]
fn assigning_takes_the_memory_and_keeps_ties_and_training() -> Result<()> {
    let (weights, layer) = (Linear::new(4, 4)?.state_dict()?, Linear::new(4, 4)?);
    let tied = layer.weight.clone();
    layer.load_state_dict(&weights)?;
    assert_ne!(tied.data_ptr(), weights[0].1.data_ptr());
    assign(&layer, &weights)?;
    assert_eq!(tied.data_ptr(), weights[0].1.data_ptr());
    layer.forward(&weights[1].1)?.sum(..)?.backward()?;
    assert!(tied.grad().is_some());
    Ok(())
}

#[test]
#[serial]
fn assigning_copies_what_the_model_could_not_use_as_it_is() -> Result<()> {
    let plain = Tensor::randn(&[4, 4], TensorOptions::default())?;
    for (first, given) in [
        (plain.copy()?, plain.transpose(0, 1)?),
        (plain.copy()?, plain.to_dtype(DType::F64)?),
        (plain.copy()?, inference_mode(|| plain.copy())?),
        (plain.clone(), plain.clone()),
    ] {
        let tables = (Embedding::new(4, 4)?, Embedding::new(4, 4)?);
        assign(&tables, &[("0.weight".into(), first), ("1.weight".into(), given.clone())])?;
        assert_ne!(tables.1.weight.data_ptr(), given.data_ptr());
        assert!(tables.1.weight.equal(&given.to_dtype(DType::F32)?)?);
    }
    Ok(())
}
