//! Finding linear layers by path, replacing them, and keeping them in 4 bits.

use std::rc::Rc;

use flodl::nn::{Dropout, Embedding, Layer, Linear, Replacement, Sequential, init, linear_layers};
use flodl::prelude::*;
use flodl::testing::{assert_close, assert_close_within, cuda_test, test_device, test_opts};
use flodl::{ErrorKind, Parameter, cuda};
use serial_test::serial;

use crate::assert_fails;
use crate::trainee::new_step;

/// Multiplies a layer's result by a gain.
#[derive(Module)]
pub struct Scaled {
    gain: Parameter,
    dropout: Dropout,
}

impl Scaled {
    pub fn new(gain: f64, dropout: f64) -> Result<Self> {
        Ok(Self {
            gain: Parameter::new(Tensor::full(&[], gain, test_opts())?)?,
            dropout: Dropout::new(dropout)?,
        })
    }
}

impl Replacement for Scaled {
    fn forward(&self, x: &Tensor, original: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.dropout.forward(&original(x)?)? * &self.gain
    }
}

fn linear(from: usize, to: usize) -> Result<Linear> {
    init::with_options(test_opts(), || Linear::new(from, to))
}

fn keys(model: &impl Module) -> Result<Vec<String>> {
    Ok(model.state_dict()?.into_iter().map(|(key, _)| key).collect())
}

#[test]
#[serial]
fn a_pattern_is_the_end_of_a_path_in_whole_names() -> Result<()> {
    #[derive(Module)]
    struct Block {
        up: Linear,
        setup: Linear,
    }
    let block = |_| Ok(Block { up: linear(1, 1)?, setup: linear(1, 1)? });
    let model = (0..12).map(block).collect::<Result<Vec<_>>>()?;
    let paths = |patterns: &[&str]| -> Result<Vec<String>> {
        Ok(linear_layers(&model, patterns)?.iter().map(|layer| layer.path().to_owned()).collect())
    };
    assert_eq!(
        (paths(&["up"])?.len(), paths(&["*up"])?.len(), paths(&["*", "up"])?.len()),
        (12, 24, 24)
    );
    assert_eq!(paths(&["1.up", "0.*"])?, ["0.up", "0.setup", "1.up"]);
    assert_eq!(paths(&["1*.set*"])?, ["1.setup", "10.setup", "11.setup"]);
    assert_fails(
        paths(&["up", "down"]),
        ErrorKind::InvalidArgument,
        &["\"down\"", "[\"setup\", \"up\"]"],
    );
    Ok(())
}

#[test]
#[serial]
fn a_replacement_is_part_of_the_model_and_takes_its_mode() -> Result<()> {
    let (shared, x) = (Rc::new(linear(4, 4)?), Tensor::randn(&[3, 4], test_opts())?);
    let net = Sequential::new().with(shared.clone()).with(shared.clone());
    let plain = shared.forward(&x)?;
    net.eval();
    let [layer] = &linear_layers(&net, &["1"])?[..] else { panic!("a shared layer comes once") };
    layer.replace(Scaled::new(2.0, 1.0)?)?;
    assert!(!layer.is_tied());
    assert_eq!(keys(&net)?[..3], ["0.weight", "0.bias", "0.gain"]);
    assert_close(&shared.forward(&x)?, &(&plain * 2)?);
    net.train();
    assert_close(&net.forward(&x)?, &plain.zeros_like()?);
    assert_fails(layer.replace(Scaled::new(1.0, 0.0)?), ErrorKind::InvalidArgument, &["already"]);
    layer.remove_replacement()?;
    assert_close(&shared.forward(&x)?, &plain);
    Ok(())
}

#[test]
#[serial]
fn a_replacement_that_leads_back_to_its_layer_is_refused() -> Result<()> {
    #[derive(Module)]
    struct Holding(flodl::nn::LinearRef);

    impl Replacement for Holding {
        fn forward(
            &self,
            x: &Tensor,
            original: &dyn Fn(&Tensor) -> Result<Tensor>,
        ) -> Result<Tensor> {
            original(x)
        }
    }

    let nets = [linear(4, 4)?, linear(4, 4)?];
    let layer = |at: usize| linear_layers(&nets[at], &["*"]).map(|mut all| all.remove(0));
    let refused = |result| assert_fails(result, ErrorKind::InvalidArgument, &["#[module(skip)]"]);
    refused(layer(0)?.replace(Holding(layer(0)?)));
    layer(0)?.replace(Holding(layer(1)?))?;
    refused(layer(1)?.replace(Holding(layer(0)?)));
    assert_eq!(nets.parameters().len(), 4);
    Ok(())
}

#[test]
#[serial]
fn a_compiled_step_follows_each_change() -> Result<()> {
    let (net, x, mut step) = (linear(64, 8)?, Tensor::randn(&[3, 64], test_opts())?, new_step());
    let layer = &linear_layers(&net, &["*"])?[0];
    let changes: [&dyn Fn() -> Result<()>; 4] =
        [&|| Ok(()), &|| layer.replace(Scaled::new(2.0, 0.0)?), &|| layer.quantize(), &|| {
            layer.remove_replacement()
        }];
    for change in changes {
        change()?;
        let before = step.stats().replays;
        for _ in 0..14 {
            assert_close_within(
                &step.run([&x], |[x]| net.forward(x))?,
                &net.forward(&x)?,
                0.0,
                1e-5,
            );
        }
        assert!(step.stats().replays > before, "{}", step.explain());
    }
    Ok(())
}

#[test]
#[serial]
fn a_weight_in_four_bits_is_the_nearest_level_and_passes_gradients_on() -> Result<()> {
    for (from, to, transposed) in [(128, 64, false), (5, 27, false), (48, 7, true)] {
        let net = init::with_options(test_opts(), || {
            Linear::builder(from, to).transposed(transposed).build()
        })?;
        init::normal(&net.weight, 0.0, 1.0)?;
        let layer = &linear_layers(&net, &["*"])?[0];
        layer.weight()?.get(..13.min(to - 1))?.zero_()?;
        let whole = layer.weight()?.copy()?;
        layer.quantize()?;
        let rounded = layer.weight()?;
        assert_eq!((layer.in_features(), layer.out_features()), (from, to));
        assert_eq!(keys(&net)?, ["weight_codes", "weight_scales", "bias"]);
        assert!(rounded.eq(0)?.ge(whole.eq(0)?)?.all(..)?.item::<bool>()?);
        // NormalFloat's error on normal values is 9%.
        let error: f32 = ((&rounded - &whole)?.norm(2.0, ..)? / whole.norm(2.0, ..))?.item()?;
        assert!((0.06..0.11).contains(&error), "{error}");

        let x = Tensor::randn(&[2, 3, from], test_opts())?.with_grad()?;
        let gradient =
            |y: Tensor| flodl::autograd::grad(&y.square()?.sum(..)?, &[&x], Default::default());
        let expected = gradient(x.linear(&rounded, net.bias.as_deref())?)?;
        assert_close_within(&gradient(net.forward(&x)?)?[0], &expected[0], 1e-4, 1e-3);
        assert_eq!(autocast(DType::BF16, || net.forward(&x))?.dtype(), DType::BF16);
        net.cast_to(DType::BF16)?;
        net.move_to(Device::Cpu)?;
        assert_eq!(layer.weight()?.options(), DType::BF16.into());
    }
    Ok(())
}

#[cuda_test]
fn a_compiled_step_holds_few_expanded_weights_at_once() -> Result<()> {
    const WIDTH: usize = 4096;
    let net: Sequential = (0..32).map(|_| linear(WIDTH, WIDTH)).collect::<Result<_>>()?;
    let expanded = net.summary().bytes;
    linear_layers(&net, &["*"])?.iter().try_for_each(|layer| layer.quantize())?;
    let (x, mut step) = (Tensor::randn(&[256, WIDTH], test_opts())?, new_step());
    let before = cuda::memory_stats(test_device())?.allocated;
    for _ in 0..6 {
        step.run([&x], |[x]| net.forward(x)?.sum(..)?.backward())?;
    }
    let more = cuda::memory_stats(test_device())?.allocated - before;
    assert!(step.stats().replays > 0 && more < expanded / 4, "{}", step.explain());
    Ok(())
}

#[test]
#[serial]
fn a_tied_weight_is_not_quantized() -> Result<()> {
    let (table, mut head) = (Embedding::new(8, 4)?, Linear::new(4, 8)?);
    head.weight = table.weight.clone();
    let model = (table, head);
    model.move_to(test_device())?;
    assert_eq!(model.tied_keys(), [["0.weight", "1.weight"]]);
    assert_fails(
        linear_layers(&model, &["1"])?[0].quantize(),
        ErrorKind::InvalidArgument,
        &["`0.weight`"],
    );
    Ok(())
}
