//! The switches, and runs that repeat.

use flodl::autograd::{GradOptions, grad};
use flodl::backend;
use flodl::data::{Loader, from_fn};
use flodl::nn::{
    CrossEntropyLoss, Dropout, Linear, Lstm, Masks, Reduction, TransformerEncoderLayer,
    cross_entropy, nll_loss,
};
use flodl::optim::{AdamW, Schedule, clip_grad_norm};
use flodl::prelude::*;
use flodl::testing::{assert_close, cuda_test, test_device, test_opts};
use flodl::{ErrorKind, MemoryFormat, autocast_dtype};
use serial_test::serial;

use crate::trainee::Deterministic;
use crate::{assert_fails, child};

#[test]
fn the_switches_start_as_pytorchs_and_can_be_set() -> Result<()> {
    if child::ran_alone() {
        return Ok(());
    }
    assert_eq!((backend::is_matmul_tf32(), backend::is_cudnn_tf32()), (false, true));
    backend::set_matmul_tf32(true)?;
    backend::set_cudnn_tf32(false)?;
    assert_eq!((backend::is_matmul_tf32(), backend::is_cudnn_tf32()), (true, false));
    backend::set_num_threads(3)?;
    assert_eq!(std::thread::spawn(backend::num_threads).join().unwrap()?, 3);
    assert_fails(backend::set_num_threads(0), ErrorKind::InvalidArgument, &["0"]);
    Ok(())
}

#[test]
fn attention_has_a_second_derivative_unless_it_is_fused() -> Result<()> {
    if child::ran_alone() {
        return Ok(());
    }
    let x = Tensor::randn(&[1, 2, 8, 8], test_opts())?.with_grad()?;
    let penalise = || {
        let mixed =
            x.scaled_dot_product_attention(&x, &x, Default::default())?.square()?.sum(..)?;
        grad(&mixed, &[&x], GradOptions::default().create_graph(true))?[0]
            .square()?
            .sum(..)?
            .backward()
    };
    assert!(backend::is_fused_attention());
    assert_fails(penalise(), ErrorKind::Unsupported, &["set_fused_attention"]);
    backend::set_fused_attention(false)?;
    penalise()
}

#[cuda_test]
fn tf32_rounds_the_inputs_of_a_product_only_when_it_is_on() -> Result<()> {
    let x = Tensor::full(&[256, 256], 1.0 + 1.0 / 8192.0, test_opts())?;
    let corner = || x.matmul(&Tensor::eye(256, test_opts())?)?.get((0, 0))?.item::<f32>();
    backend::set_matmul_tf32(true)?;
    let rounded = corner();
    backend::set_matmul_tf32(false)?;
    assert_eq!((rounded?, corner()?), (1.0, 1.0 + 1.0 / 8192.0));
    Ok(())
}

#[test]
fn autocast_nests_stays_on_its_thread_and_serves_no_stale_weight() -> Result<()> {
    let weight = Tensor::ones(&[1, 1], Default::default())?.with_grad()?;
    let square = || weight.matmul(&weight)?.to_dtype(DType::F32)?.item::<f32>();
    autocast(DType::F16, || {
        assert_eq!(autocast(DType::BF16, || Ok(autocast_dtype()))?, DType::BF16);
        assert_eq!(std::thread::spawn(autocast_dtype).join().unwrap(), DType::F32);
        assert_eq!((autocast_dtype(), square()?), (DType::F16, 1.0));
        no_grad(|| weight.fill_(3))?;
        assert_eq!(square()?, 9.0);
        Ok(())
    })?;
    assert!(std::panic::catch_unwind(|| autocast::<()>(DType::BF16, || panic!("inside"))).is_err());
    assert_eq!(autocast_dtype(), DType::F32);
    assert_fails(autocast(DType::I64, || Ok(())), ErrorKind::DType, &["i64"]);
    Ok(())
}

/// A short run on the CPU, whose last weights it prints as bits.
fn print_run(seed: u64) -> Result<()> {
    flodl::manual_seed(seed)?;
    let encoder =
        TransformerEncoderLayer::builder(32, 4).feedforward(256).batch_first(true).build()?;
    let net = (
        Lstm::builder(8, 32).batch_first(true).build()?,
        encoder,
        Dropout::new(0.1)?,
        Linear::new(32, 3)?,
    );
    let mut optimizer = AdamW::new(net.parameters(), 0.01)?;
    let mut schedule = Schedule::cosine(8, 0.0).start(&mut optimizer)?;
    let data = from_fn(256, |index| Ok((Tensor::randn(&[20, 8], Default::default())?, index % 3)));
    for batch in Loader::new(data, 32)?.shuffle(seed).workers(3).epoch() {
        let (x, labels) = batch?;
        optimizer.zero_grad();
        let features = net.1.forward(&net.0.forward(&x, None)?.0, Masks::default())?.mean(1)?;
        cross_entropy(&net.3.forward(&net.2.forward(&features)?)?, &labels)?.backward()?;
        clip_grad_norm(&net.parameters(), 1.0)?;
        optimizer.step()?;
        schedule.step(&mut optimizer)?;
    }
    for parameter in net.parameters() {
        println!("\nbits {:x?}", Vec::from_iter(parameter.to_vec()?.into_iter().map(f32::to_bits)));
    }
    Ok(())
}

#[test]
fn a_seed_gives_the_same_bits_in_another_process() -> Result<()> {
    const SEED: &str = "FLODL_TEST_SEED";
    if let Ok(seed) = std::env::var(SEED) {
        return print_run(seed.parse().unwrap());
    }
    let bits = |seed| {
        let said = child::passes(child::again().arg("--nocapture").env(SEED, seed));
        Vec::from_iter(said.lines().filter(|line| line.starts_with("bits")).map(str::to_owned))
    };
    let first = bits("1");
    assert!(first == bits("1") && first != bits("2"));
    Ok(())
}

#[test]
#[serial]
fn a_loss_over_images_is_the_same_with_determinism_or_channels_last() -> Result<()> {
    let scores = Tensor::randn(&[3, 5, 4, 2], test_opts())?;
    let labels = Tensor::randint(0, 5, &[3, 4, 2], test_device())?;
    let losses = |scores: &Tensor| -> Result<[Tensor; 3]> {
        let each = CrossEntropyLoss::default().reduction(Reduction::None).ignore_index(1);
        Ok([
            cross_entropy(scores, &labels)?,
            each.forward(scores, &labels)?,
            nll_loss(scores, &labels)?,
        ])
    };
    let (plain, last) = (losses(&scores)?, losses(&scores.to_format(MemoryFormat::ChannelsLast)?)?);
    let _until_the_end = Deterministic::new()?;
    for (found, plain) in last.iter().chain(&losses(&scores)?).zip(plain.iter().cycle()) {
        assert_close(found, plain);
    }
    Ok(())
}
