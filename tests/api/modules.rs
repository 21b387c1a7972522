//! `#[derive(Module)]` and what rests on it.

use std::collections::{BTreeMap, HashMap};

use flodl::nn::{Conv2d, Dropout, Linear};
use flodl::optim::{Adam, Optimizer};
use flodl::testing::{assert_close, test_device};
use flodl::{Buffer, DType, ErrorKind, MemoryFormat, Mode, Module, Parameter, Result, Tensor};
use serial_test::serial;

use crate::assert_fails;

#[derive(Module)]
struct Pair<M>(M, #[module(rename = "second")] M);

#[derive(Module)]
enum Head {
    Plain,
    Learned { r#type: Parameter },
}

#[derive(Module)]
struct Net<Note> {
    blocks: Vec<Pair<Linear>>,
    absent: Option<Linear>,
    heads: [Box<Head>; 2],
    seen: Buffer,
    tied: Parameter,
    dropout: Dropout,
    mode: Mode,
    #[module(skip)]
    _note: Note,
}

fn net() -> Result<Net<&'static str>> {
    let linear = || Linear::builder(2, 2).bias(false).build();
    let (first, learned) = (linear()?, Parameter::new(Tensor::ones(&[3], Default::default())?)?);
    Ok(Net {
        tied: first.weight.clone(),
        blocks: vec![Pair(first, linear()?)],
        absent: None,
        heads: [Box::new(Head::Plain), Box::new(Head::Learned { r#type: learned })],
        seen: Buffer::new(Tensor::zeros(&[], DType::I64.into())?)?,
        dropout: Dropout::new(1.0)?,
        mode: Mode::default(),
        _note: "not a module",
    })
}

fn keys<T>(entries: Vec<(String, T)>) -> Vec<String> {
    entries.into_iter().map(|(key, _)| key).collect()
}

#[test]
#[serial]
fn keys_follow_the_fields_and_a_tied_parameter_is_trained_once() -> Result<()> {
    let net = net()?;
    let trained = ["blocks.0.0.weight", "blocks.0.second.weight", "heads.1.type"];
    assert_eq!(keys(net.named_parameters()), trained);
    assert_eq!(keys(net.state_dict()?), [&trained[..], &["seen", "tied"]].concat());
    Ok(())
}

#[test]
#[serial]
fn train_and_eval_reach_every_mode() -> Result<()> {
    let net = net()?;
    let survivors = || net.dropout.forward(&net.tied)?.ne(0)?.sum(..)?.item::<i64>();
    net.eval();
    assert_eq!((net.mode.is_training(), survivors()?), (false, 4));
    net.train();
    assert_eq!((net.mode.is_training(), survivors()?), (true, 0));
    Ok(())
}

#[test]
#[serial]
fn a_moved_parameter_keeps_its_identity_and_its_gradient() -> Result<()> {
    let net = net()?;
    let held = net.parameters().remove(0);
    (&held * 3)?.sum(..)?.backward()?;
    net.move_to(test_device())?;
    net.cast_to(DType::F64)?;
    let options = flodl::TensorOptions::from(test_device()).dtype(DType::F64);
    assert_eq!((held.options(), held.grad().unwrap().options()), (options, options));
    assert_eq!(net.seen.options(), options.dtype(DType::I64));
    net.tied.sum(..)?.backward()?;
    assert_eq!(held.grad().unwrap().to_vec::<f64>()?, [4.0; 4]);
    assert_fails(net.cast_to(DType::I32), ErrorKind::DType, &["i32"]);
    Ok(())
}

#[test]
#[serial]
fn loading_copies_into_the_same_parameters() -> Result<()> {
    let (source, target) = (net()?, net()?);
    target.move_to(test_device())?;
    let held = target.tied.clone();
    target.load_state_dict(&source.state_dict()?)?;
    assert_close(&held, &source.tied);
    assert!(held.requires_grad() && held.device() == test_device());
    Ok(())
}

#[test]
#[serial]
fn a_load_that_does_not_fit_lists_every_fault_and_changes_nothing() -> Result<()> {
    let (mut state, target) = (net()?.state_dict()?, net()?);
    let before = target.tied.copy()?;
    state[1].0 = "stray".to_owned();
    state[2].1 = before.clone();
    let faults =
        ["stray is unexpected", "blocks.0.second.weight is missing", "heads.1.type is [2, 2]"];
    assert_fails(target.load_state_dict(&state), ErrorKind::StateMismatch, &faults);
    assert_close(&target.tied, &before);
    Ok(())
}

#[test]
#[serial]
fn a_frozen_part_gets_no_gradient() -> Result<()> {
    let Pair(first, second) = &net()?.blocks[0];
    let learn = || second.forward(&first.forward(&first.weight.ones_like()?)?)?.sum(..)?.backward();
    learn()?;
    first.freeze()?;
    learn()?;
    assert!(first.weight.grad().is_none() && second.weight.grad().is_some());
    first.unfreeze()?;
    learn()?;
    assert!(first.weight.grad().is_some());
    Ok(())
}

#[test]
#[serial]
fn maps_name_their_values_in_the_order_of_their_keys() -> Result<()> {
    let entries = || {
        ["text", "audio", "image"]
            .map(|key| (key, Linear::builder(1, 1).bias(false).build().unwrap()))
    };
    let maps = (HashMap::from(entries()), BTreeMap::from(entries()));
    let keys: Vec<_> = maps.named_parameters().into_iter().map(|(key, _)| key).collect();
    let expected =
        "0.audio.weight 0.image.weight 0.text.weight 1.audio.weight 1.image.weight 1.text.weight";
    assert_eq!(keys.join(" "), expected);
    Ok(())
}

#[test]
#[serial]
fn a_prefix_freezes_whole_names_and_must_match_something() -> Result<()> {
    let layers = (0..11).map(|_| Linear::new(1, 1)).collect::<Result<Vec<_>>>()?;
    let frozen = || {
        let all = layers.named_parameters().into_iter();
        Vec::from_iter(all.filter(|(_, parameter)| !parameter.requires_grad()).map(|(key, _)| key))
    };
    layers.freeze_prefix("1")?;
    layers.freeze_prefix("2.")?;
    layers.unfreeze_prefix("2.bias")?;
    assert_eq!(frozen(), ["1.weight", "1.bias", "2.weight"]);
    assert_fails(layers.freeze_prefix("1.weigh"), ErrorKind::InvalidArgument, &["1.weigh"]);

    let tied = net()?;
    tied.freeze_prefix("tied")?;
    assert!(!tied.blocks[0].0.weight.requires_grad());
    Ok(())
}

#[test]
#[serial]
fn a_model_trains_the_same_with_its_channels_last() -> Result<()> {
    let run = |format| -> Result<(Tensor, Vec<usize>)> {
        flodl::manual_seed(0)?;
        let conv = Conv2d::new(3, 4, 2)?;
        let mut optimizer = Adam::new(conv.parameters(), 0.1)?;
        let x = Tensor::randn(&[2, 3, 4, 4], Default::default())?;
        for step in 0..4 {
            conv.forward(&x)?.sin()?.sum(..)?.backward()?;
            if step == 1 {
                conv.lay_out_as(format)?;
            }
            optimizer.step()?;
        }
        Ok((conv.weight.detach()?, conv.forward(&x)?.strides()))
    };
    let (plain, last) = (run(MemoryFormat::Contiguous)?, run(MemoryFormat::ChannelsLast)?);
    assert_close(&last.0, &plain.0);
    assert_eq!((plain.1, last.1), (vec![36, 9, 3, 1], vec![36, 1, 12, 4]));
    Ok(())
}

#[test]
#[serial]
fn a_summary_counts_tied_parameters_once_and_marks_frozen_ones() -> Result<()> {
    let net = net()?;
    net.heads.freeze()?;
    let table = "\
key              type               parameters  shapes
blocks           Vec<Pair<Linear>>           8
blocks.0         Pair<Linear>                8
blocks.0.0       Linear                      4  weight [2, 2]
blocks.0.second  Linear                      4  weight [2, 2]
heads            [Box<Head>; 2]              3
heads.0          Head                        0
heads.1          Head                        3  type [3] (frozen)
tied             Parameter                   0  [2, 2] (tied)
dropout          Dropout                     0
11 parameters, 8 of them trained; 0.05 KiB with the buffers";
    assert_eq!(net.summary().to_string(), table);
    Ok(())
}
