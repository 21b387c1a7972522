//! Sharded ranks train as one process does.

use std::rc::Rc;

use flodl::autograd::checkpoint;
use flodl::checkpoint::Resumable;
use flodl::data::TensorLoader;
use flodl::distributed::{Group, Sharded, Sharding};
use flodl::nn::{Embedding, LayerNorm, Linear, cross_entropy, init};
use flodl::optim::{
    Adafactor, Adagrad, AdamW, GradScaler, Lbfgs, NAdam, RAdam, RmsProp, Sgd, WeightAverage,
    clip_grad_norm, grad_norm,
};
use flodl::prelude::*;
use flodl::testing::{assert_close_within, test_device};
use flodl::{ErrorKind, Parameter, autocast, manual_seed};

use crate::assert_fails;
use crate::spawn::{folder, on_ranks};

pub const SHARDINGS: [Sharding; 2] = [Sharding::Optimizer, Sharding::Parameters];

#[derive(Module)]
struct Block {
    up: Linear,
    down: Linear,
    norm: LayerNorm,
}

impl Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + self.down.forward(&self.up.forward(&self.norm.forward(x)?)?.tanh()?)
    }
}

/// It has a tied weight, a frozen one, one without axes and one that is never used.
#[derive(Module)]
pub struct Model {
    tokens: Embedding,
    blocks: Vec<Rc<Block>>,
    spare: Linear,
    scale: Parameter,
    head: Linear,
}

impl Model {
    pub fn new(seed: usize) -> Result<Self> {
        manual_seed(seed as u64)?;
        let block = |_| -> Result<_> {
            let (up, down) = (Linear::new(9, 21)?, Linear::new(21, 9)?);
            Ok(Rc::new(Block { up, down, norm: LayerNorm::new(&[9])? }))
        };
        let (tokens, mut head) = (Embedding::new(11, 9)?, Linear::new(9, 11)?);
        head.weight = tokens.weight.clone();
        let scale = Parameter::new(Tensor::full(&[], 0.5, Default::default())?)?;
        let blocks = (0..5).map(block).collect::<Result<_>>()?;
        let model = Self { tokens, blocks, spare: Linear::new(3, 3)?, scale, head };
        model.freeze_prefix("blocks.1.up")?;
        model.move_to(test_device()).map(|()| model)
    }

    pub fn loss(&self, tokens: &Tensor) -> Result<Tensor> {
        let mut x = self.tokens.forward(tokens)?;
        for (number, block) in self.blocks.iter().cloned().enumerate() {
            x = match number {
                2 => checkpoint([&x], move |[x]| block.forward(x)),
                _ => block.forward(&x),
            }?;
        }
        let logits = (self.head.forward(&x)? * &self.scale)?.to_dtype(DType::F32)?;
        cross_entropy(&logits, &(10 - tokens)?)
    }

    /// With a block for each layer.
    pub fn sharded(group: &Group, sharding: Sharding) -> Result<Sharded<Self>> {
        Sharded::builder(Self::new(group.rank())?).sharding(sharding).block_bytes(0).build(group)
    }
}

pub fn tokens(count: usize) -> Result<Tensor> {
    Tensor::arange(0, count, 1, DType::I64.into())?.square()?.remainder(11)?.to(test_device())
}

/// How a model, sharded or not, gets the gradients of a batch.
pub trait Learns: Module + 'static {
    fn learn(&self, tokens: &Tensor) -> Result<Tensor>;
}

impl Learns for Model {
    fn learn(&self, tokens: &Tensor) -> Result<Tensor> {
        let loss = self.loss(tokens)?;
        loss.backward().map(|()| loss)
    }
}

impl Learns for Sharded<Model> {
    fn learn(&self, tokens: &Tensor) -> Result<Tensor> {
        let loss = self.run(|model| model.loss(tokens))?;
        self.backward(&loss, tokens.numel()).map(|()| loss)
    }
}

#[derive(Resumable)]
pub struct Run<M: Learns> {
    pub model: M,
    optimizer: AdamW,
    loader: TensorLoader<Tensor>,
    pub steps: usize,
}

impl<M: Learns> Run<M> {
    /// No batch divides evenly among two, three or four ranks.
    pub fn new(model: M, rank: usize, ranks: usize) -> Result<Self> {
        let loader = TensorLoader::new(tokens(76)?, 23)?.shuffle(3).shard(rank, ranks)?;
        let optimizer = AdamW::builder(model.parameters(), 1e-2).eps(1e-4).build()?;
        Ok(Self { model, optimizer, loader, steps: 0 })
    }

    /// It leaves the epoch under way in `after`, at the last step.
    pub fn train(
        &mut self,
        steps: usize,
        step: &mut CompiledStep,
        after: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        loop {
            for batch in self.loader.epoch() {
                step.run([&batch?], |[tokens]| {
                    self.optimizer.zero_grad();
                    let loss = self.model.learn(tokens)?;
                    clip_grad_norm(&self.model.parameters(), 0.3)?;
                    self.optimizer.step().map(|()| loss)
                })?;
                self.steps += 1;
                if self.steps == steps {
                    return after(self);
                }
            }
        }
    }
}

#[track_caller]
fn assert_same(ours: &Model, expected: &Model, error: f64) -> Result<()> {
    for ((_, ours), (_, expected)) in ours.state_dict()?.iter().zip(expected.state_dict()?) {
        assert_close_within(ours, &expected, 0.0, error);
    }
    Ok(())
}

/// The weights are those of one process after as many steps.
#[track_caller]
pub fn assert_as_alone(model: &Model, steps: usize) -> Result<()> {
    let mut alone = Run::new(Model::new(0)?, 0, 1)?;
    alone.train(steps, &mut CompiledStep::new().enabled(false), |_| Ok(()))?;
    assert!(!alone.model.tokens.weight.allclose(&Model::new(0)?.tokens.weight, 0.0, 1e-3)?);
    assert_same(model, &alone.model, 1e-5)
}

#[test]
fn one_to_four_ranks_match_one_process_after_twenty_steps() -> Result<()> {
    on_ranks(&[1, 2, 3, 4], |group| {
        SHARDINGS.into_iter().try_for_each(|sharding| {
            let mut run = Run::new(Model::sharded(group, sharding)?, group.rank(), group.size())?;
            run.train(20, &mut CompiledStep::new(), |_| Ok(()))?;
            assert_as_alone(&run.model.unshard(test_device())?, 20)
        })
    })
}

#[test]
#[serial_test::serial]
fn a_sharded_step_is_fused_and_replayed() -> Result<()> {
    SHARDINGS.into_iter().try_for_each(|sharding| {
        let group = Group::builder().device(test_device()).join()?;
        let (mut run, mut step) =
            (Run::new(Model::sharded(&group, sharding)?, 0, 1)?, CompiledStep::new());
        if !group.device().is_cuda() {
            step = step.on_host_machine();
        }
        if sharding == Sharding::Optimizer {
            run.model.freeze_prefix("spare")?;
        }
        run.train(30, &mut step, |_| Ok(()))?;
        assert!(step.eager_reasons().is_empty() && step.stats().replays > 10, "{step:?}");
        assert_as_alone(&run.model.unshard(test_device())?, 30)
    })
}

/// This rank's part of 23 tokens.
fn own_tokens(group: &Group) -> Result<Tensor> {
    Ok(tokens(23)?.chunk(group.size(), 0)?.swap_remove(group.rank()))
}

#[test]
fn each_elementwise_optimizer_trains_shards_and_the_others_refuse_them() -> Result<()> {
    type Make = fn(Vec<Parameter>) -> Result<Box<dyn Optimizer>>;
    let optimizers: [Make; 5] = [
        |all| Ok(Box::new(Sgd::builder(all, 0.1).momentum(0.9).build()?)),
        |all| Ok(Box::new(Adagrad::builder(all, 0.01).eps(1e-3).build()?)),
        |all| Ok(Box::new(RmsProp::builder(all, 0.001).eps(1e-3).build()?)),
        |all| Ok(Box::new(NAdam::builder(all, 0.01).eps(1e-3).build()?)),
        |all| Ok(Box::new(RAdam::new(all, 0.01)?)),
    ];
    on_ranks(&[3], |group| {
        for make in optimizers {
            let (sharded, alone) = (Model::sharded(group, Sharding::Parameters)?, Model::new(0)?);
            let mut both = (make(sharded.parameters())?, make(alone.parameters())?);
            for _ in 0..3 {
                both.zero_grad();
                sharded.learn(&own_tokens(group)?)?;
                alone.learn(&tokens(23)?)?;
                for p in [1.0, 2.0, f64::INFINITY] {
                    let [ours, expected] =
                        [sharded.parameters(), alone.parameters()].map(|all| grad_norm(&all, p));
                    assert_close_within(&ours?, &expected?, 1e-5, 0.0);
                }
                both.step()?;
            }
            assert_same(&sharded.unshard(test_device())?, &alone, 1e-5)?;
        }
        let sharded = Model::sharded(group, Sharding::Parameters)?;
        assert_fails(
            Adafactor::new(sharded.parameters(), 0.1),
            ErrorKind::Unsupported,
            &["shards"],
        );
        assert_fails(Lbfgs::new(sharded.parameters(), 0.1), ErrorKind::Unsupported, &["shards"]);
        assert_fails(WeightAverage::equal(&sharded), ErrorKind::Unsupported, &["shards"]);
        Ok(())
    })
}

/// The gradient that one step of descent subtracts is that of all 23 tokens, within `error` of its norm.
#[track_caller]
fn assert_has_gradient(sharded: Sharded<Model>, error: f64) -> Result<()> {
    let alone = Model::new(0)?;
    alone.learn(&tokens(23)?)?;
    let error = error * f64::from(grad_norm(&alone.parameters(), 2.0)?.item::<f32>()?);
    (Sgd::new(sharded.parameters(), 1.0)?, Sgd::new(alone.parameters(), 1.0)?).step()?;
    assert_same(&sharded.unshard(test_device())?, &alone, error)
}

#[test]
fn gradients_accumulate_in_the_shards_or_whole_and_a_rank_may_have_no_samples() -> Result<()> {
    on_ranks(&[2], |group| {
        for sharding in SHARDINGS {
            let (own, sharded) = (own_tokens(group)?, Model::sharded(group, sharding)?);
            for _ in 0..2 {
                sharded.backward(&sharded.run(|model| model.loss(&own)? / 2)?, own.numel())?;
            }
            assert_has_gradient(sharded, 2e-7)?;

            let sharded = Model::sharded(group, sharding)?;
            sharded.run(|model| flodl::optim::accumulate([&own], 3, |[part]| model.loss(part)))?;
            let step = Sgd::new(sharded.parameters(), 1.0)?.step();
            assert_fails(step, ErrorKind::Autograd, &["has not reached its shards"]);
            sharded.average_gradients(own.numel())?;
            assert_has_gradient(sharded, 2e-7)?;

            let sharded = Model::sharded(group, sharding)?;
            sharded.run(|model| model.learn(&own))?;
            Sgd::new(sharded.parameters(), 1.0)?.zero_grad();
            sharded.learn(&tokens(23 * group.rank())?)?;
            assert_has_gradient(sharded, 2e-7)?;
        }
        Ok(())
    })
}

#[test]
fn parameters_travel_in_bf16_and_an_overflow_on_one_rank_skips_the_step_on_all() -> Result<()> {
    on_ranks(&[3], |group| {
        let sharded = Sharded::builder(Model::new(0)?).dtype(DType::BF16).build(group)?;
        let own = own_tokens(group)?;
        let loss = sharded.run(|model| {
            assert_eq!(model.scale.dtype(), DType::BF16);
            autocast(DType::BF16, || model.loss(&own))
        })?;
        sharded.backward(&loss, own.numel())?;
        assert!(sharded.parameters().iter().all(|shard| shard.dtype() == DType::F32));
        assert_has_gradient(sharded, f64::powi(2.0, -7))?;

        let (sharded, scaler) =
            (Model::sharded(group, Sharding::Parameters)?, GradScaler::new(test_device())?);
        let mut optimizer = Sgd::new(sharded.parameters(), 1.0)?;
        sharded.learn(&own)?;
        if group.rank() == 1 {
            sharded.parameters()[0].grad().unwrap().fill_(f64::INFINITY)?;
        }
        assert!(optimizer.step_if_finite()?.item::<bool>()?);
        scaler.step(&mut optimizer).and_then(|()| scaler.update())?;
        assert_eq!(scaler.current_scale()?, 32768.0);
        assert_same(&sharded.unshard(test_device())?, &Model::new(0)?, 0.0)
    })
}

#[test]
fn a_parameter_that_only_some_ranks_use_gets_their_gradient_or_a_clear_error() -> Result<()> {
    on_ranks(&[2], |group| {
        let learn = |sharded: &Sharded<Model>| {
            let loss = sharded.run(|model| match group.rank() {
                0 => model.spare.weight.sum(..),
                _ => &model.scale * 4,
            })?;
            sharded.backward(&loss, 1)
        };
        let (sharded, expected) = (Model::sharded(group, Sharding::Optimizer)?, Model::new(0)?);
        learn(&sharded)?;
        let with_gradient =
            sharded.named_parameters().into_iter().filter(|(_, own)| own.grad().is_some());
        assert_eq!(Vec::from_iter(with_gradient.map(|(key, _)| key)), ["spare.weight", "scale"]);
        Sgd::new(sharded.parameters(), 1.0)?.step()?;
        no_grad(|| expected.spare.weight.sub_(0.5).and(expected.scale.sub_(2)))?;
        assert_same(&sharded.unshard(test_device())?, &expected, 0.0)?;

        let outcome = learn(&Model::sharded(group, Sharding::Parameters)?);
        assert_fails(outcome, ErrorKind::Distributed, &["disagree", "`spare.weight`", "`scale`"]);
        Ok(())
    })
}

#[test]
fn misuse_is_an_error_that_names_the_remedy() -> Result<()> {
    on_ranks(&[2], |group| {
        let model = Rc::new(Model::new(0)?);
        let mut stale = Sgd::new(model.parameters(), 1.0)?;
        let sharded = Sharded::builder(model.clone()).block_bytes(0).build(group)?;
        let own = own_tokens(group)?;
        assert!(model.loss(&own).unwrap_err().message().contains("within `Sharded::run`"));
        assert_fails(stale.step(), ErrorKind::InvalidArgument, &["has been sharded"]);
        assert_fails(
            clip_grad_norm(&model.parameters(), 1.0),
            ErrorKind::InvalidArgument,
            &["has been sharded"],
        );
        assert_fails(
            Sharded::new(model.clone(), group),
            ErrorKind::InvalidArgument,
            &["sharded already"],
        );

        let loss = || sharded.run(|model| model.loss(&own));
        assert_fails(loss()?.backward(), ErrorKind::Autograd, &["needs `Sharded::backward`"]);
        let early = loss()?;
        no_grad(|| sharded.parameters().iter().try_for_each(|shard| shard.mul_(1)))?;
        assert_fails(sharded.backward(&early, 1), ErrorKind::Autograd, &["has changed"]);
        let write = sharded.run(|model| no_grad(|| model.scale.zero_()));
        assert_fails(write, ErrorKind::Unsupported, &["`scale` was changed in place"]);

        let steps_inside = sharded.run(|model| {
            sharded.backward(&model.loss(&own)?, 1)?;
            Sgd::new(sharded.parameters(), 1.0)?.step()?;
            model.loss(&own)
        });
        assert_fails(steps_inside, ErrorKind::Autograd, &["outside `run`"]);
        model.freeze_prefix("spare")?;
        assert_fails(loss(), ErrorKind::InvalidArgument, &["`spare.weight` was frozen"]);

        assert_fails(sharded.state_dict(), ErrorKind::Unsupported, &["`Sharded::unshard`"]);
        let file = folder().join(group.rank().to_string());
        assert!(
            flodl::io::write_safetensors(&file, &model.state_dict()?).is_err() && !file.exists()
        );

        let other = Model::new(0)?;
        if group.rank() == 1 {
            other.freeze_prefix("spare")?;
        }
        assert_fails(Sharded::new(other, group), ErrorKind::Distributed, &["disagree"]);
        Ok(())
    })
}

#[test]
#[serial_test::serial]
fn a_compiled_step_refuses_a_sharded_parameter_as_an_input_or_a_capture() -> Result<()> {
    on_ranks(&[1], |group| {
        let model = Linear::new(4, 4)?;
        model.freeze()?;
        let (weight, present) = (Tensor::clone(&model.weight), model.weight.copy()?);
        let _sharded = Sharded::new(model, group)?;
        for mut step in
            [CompiledStep::new().check_every_call(true), CompiledStep::new().on_host_machine()]
        {
            let mut sum = |input: &Tensor| step.run([input], |[input]| input.sin()?.sum(..));
            (0..6).try_for_each(|_| sum(&present).map(drop))?;
            assert!(sum(&weight).unwrap_err().message().contains("within `Sharded::run`"));
            let captured = step.run([&present], |[input]| input + weight.sin());
            assert!(captured.unwrap_err().message().contains("within `Sharded::run`"));
        }
        Ok(())
    })
}

#[test]
fn two_sharded_models_run_one_within_the_other() -> Result<()> {
    on_ranks(&[2], |group| {
        let [student, teacher] = SHARDINGS.map(|_| Model::sharded(group, Sharding::Parameters));
        let (student, teacher, own) = (student?, teacher?, own_tokens(group)?);
        let loss = || {
            student
                .run(|ours| teacher.run(|theirs| ours.loss(&own)? + no_grad(|| theirs.loss(&own))?))
        };
        // It would succeed, had the student's whole weights been kept for it.
        assert_fails(loss()?.backward(), ErrorKind::Autograd, &["needs `Sharded::backward`"]);
        Sgd::new(student.parameters(), 1.0)?.zero_grad();
        student.backward(&loss()?, own.numel())?;
        assert_has_gradient(student, 2e-7)
    })
}

#[test]
fn an_untouched_model_is_given_its_values_one_parameter_at_a_time() -> Result<()> {
    on_ranks(&[3], |group| {
        let fill = |key: &str, values: &Tensor| values.fill_(key.len());
        let sharded =
            Sharded::builder(init::skip(|| Model::new(0))?).initialize(fill).build(group)?;
        let held: usize = sharded.parameters().iter().map(|shard| shard.numel()).sum();
        let model = sharded.unshard(test_device())?;
        assert!(held * 5 < model.summary().parameters * 2);
        for (key, parameter) in model.named_parameters() {
            assert!(parameter.eq(key.len())?.all(..)?.item::<bool>()?);
        }
        Ok(())
    })
}
