//! Ranks train as one process does.

use flodl::checkpoint::Resumable;
use flodl::data::TensorLoader;
use flodl::distributed::{DataParallel, Group};
use flodl::nn::{BatchNorm1d, Conv2d, Linear, cross_entropy};
use flodl::optim::{AdamW, GradScaler, accumulate};
use flodl::prelude::*;
use flodl::testing::{assert_close, assert_close_within, test_device};
use flodl::{ErrorKind, MemoryFormat, manual_seed};

use crate::assert_fails;
use crate::spawn::on_ranks;

#[derive(Module)]
pub struct Net {
    pub hidden: Linear,
    pub head: Linear,
}

impl Net {
    pub fn new(seed: usize) -> Result<Self> {
        manual_seed(seed as u64)?;
        let net = Self { hidden: Linear::new(5, 17)?, head: Linear::new(17, 5)? };
        net.move_to(test_device()).map(|()| net)
    }

    pub fn loss(&self, x: &Tensor) -> Result<Tensor> {
        cross_entropy(&self.head.forward(&self.hidden.forward(x)?.tanh()?)?, &x.argmax(1)?)
    }
}

/// The same on every rank.
pub fn points(count: usize) -> Result<Tensor> {
    manual_seed(99)?;
    Tensor::randn(&[count, 5], Default::default())?.to(test_device())
}

#[derive(Resumable)]
pub struct Run {
    pub net: Net,
    optimizer: AdamW,
    loader: TensorLoader<Tensor>,
    pub steps: usize,
}

impl Run {
    /// No batch divides evenly among two or four ranks.
    pub fn new(rank: usize, ranks: usize) -> Result<Self> {
        let loader = TensorLoader::new(points(76)?, 23)?.shuffle(3).shard(rank, ranks)?;
        let net = Net::new(rank)?;
        Ok(Self { optimizer: AdamW::new(net.parameters(), 1e-2)?, net, loader, steps: 0 })
    }

    /// It leaves the epoch under way in `after`, at the last step.
    pub fn train(
        &mut self,
        steps: usize,
        backward: impl Fn(&Tensor, usize) -> Result<()>,
        after: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<CompiledStep> {
        let mut step = CompiledStep::new();
        loop {
            for batch in self.loader.epoch() {
                step.run([&batch?], |[x]| {
                    self.optimizer.zero_grad();
                    let loss = self.net.loss(x)?;
                    backward(&loss, x.size(0)?)?;
                    self.optimizer.step().map(|()| loss)
                })?;
                self.steps += 1;
                if self.steps == steps {
                    return after(self).map(|()| step);
                }
            }
        }
    }

    /// All ranks hold the same weights, and they are those of one process after as many steps.
    pub fn assert_as_alone(&self, group: &Group) -> Result<()> {
        let mut alone = Self::new(0, 1)?;
        let first = alone.net.head.parameters()[0].detach()?.copy()?;
        alone.train(self.steps, |loss, _| loss.backward(), |_| Ok(()))?;
        assert!(!first.equal(&alone.net.head.parameters()[0])?);
        for ((_, ours), (_, expected)) in self.net.state_dict()?.iter().zip(alone.net.state_dict()?)
        {
            assert_close_within(ours, &expected, 0.0, 1e-5);
            assert!(group.broadcast(ours, 0)?.equal(ours)?);
        }
        Ok(())
    }
}

#[test]
fn two_and_four_ranks_match_one_process_after_twenty_steps() -> Result<()> {
    on_ranks(&[2, 4], |group| {
        let mut run = Run::new(group.rank(), group.size())?;
        let parallel = DataParallel::new(&run.net, group)?.bucket_bytes(if group.size() == 2 {
            100
        } else {
            1 << 20
        });
        run.train(20, |loss, samples| parallel.backward(loss, samples), |_| Ok(()))?;
        run.assert_as_alone(group)
    })
}

/// Takes them from the model.
fn gradients(model: &impl Module) -> Vec<Option<Tensor>> {
    let take = |parameter: &flodl::Parameter| (parameter.grad(), parameter.clear_grad()).0;
    model.parameters().iter().map(take).collect()
}

#[track_caller]
fn assert_same(ours: &[Option<Tensor>], expected: &[Option<Tensor>], error: f64) {
    for (ours, expected) in ours.iter().zip(expected) {
        assert_eq!(ours.as_ref().map(Tensor::strides), expected.as_ref().map(Tensor::strides));
        ours.iter()
            .zip(expected)
            .for_each(|(ours, expected)| assert_close_within(ours, expected, 0.0, error));
    }
}

#[test]
fn accumulation_and_a_rank_without_samples_give_the_whole_batchs_gradient() -> Result<()> {
    on_ranks(&[2], |group| {
        let (net, all) = (Net::new(group.rank())?, points(12)?);
        let parallel = DataParallel::new(&net, group)?;
        net.loss(&all)?.backward()?;
        let (expected, own) = (gradients(&net), all.split(8, 0)?.remove(group.rank()));

        let halves = own.chunk(2, 0)?;
        (net.loss(&halves[0])? / 2)?.backward()?;
        parallel.backward(&(net.loss(&halves[1])? / 2)?, own.size(0)?)?;
        assert_same(&gradients(&net), &expected, 1e-6);

        accumulate([&own], 3, |[x]| net.loss(x))?;
        parallel.average_gradients(own.size(0)?)?;
        assert_same(&gradients(&net), &expected, 1e-6);

        let own = all.narrow(0, 0, 12 * group.rank())?;
        parallel.backward(&net.loss(&own)?, own.size(0)?)?;
        assert_same(&gradients(&net), &expected, 1e-6);
        assert_fails(parallel.average_gradients(0), ErrorKind::InvalidArgument, &["no rank"]);
        Ok(())
    })
}

#[test]
fn parameters_may_be_unused_frozen_tied_or_of_any_dtype_and_layout() -> Result<()> {
    on_ranks(&[2], |group| {
        let layers = (0..5).map(|_| Conv2d::new(2, 3, 2)).collect::<Result<Vec<_>>>()?;
        layers.move_to(group.device())?;
        layers[0].lay_out_as(MemoryFormat::ChannelsLast)?;
        layers[1].cast_to(DType::F64)?;
        layers[4].freeze()?;
        let model = vec![layers.parameters(), layers[0].parameters()];
        let parallel = DataParallel::new(&model, group)?.bucket_bytes(1);
        // Layer 0 is everyone's, 1 and 2 are one rank's each, and 3 is nobody's.
        let loss = |rank: usize| -> Result<Tensor> {
            let used = [0, 1 + rank, 4].map(|at| layers[at].parameters());
            let terms = used
                .concat()
                .iter()
                .map(|weight| (weight.sin()? * (rank + 1))?.sum(..)?.to_dtype(DType::F32))
                .collect::<Result<Vec<_>>>()?;
            Tensor::stack(&terms, 0)?.sum(..)
        };
        ((loss(0)? + loss(1))? / 2)?.backward()?;
        let expected = gradients(&layers);
        parallel.backward(&loss(group.rank())?, 1)?;
        assert_same(&gradients(&layers), &expected, 1e-6);
        assert_eq!(expected.iter().flatten().count(), 6);
        Ok(())
    })
}

#[test]
fn in_mixed_precision_an_overflow_on_one_rank_is_skipped_by_all() -> Result<()> {
    on_ranks(&[2], |group| {
        let (net, all) = (Net::new(group.rank())?, points(16)?);
        let (parallel, own) =
            (DataParallel::new(&net, group)?, all.chunk(2, 0)?.remove(group.rank()));
        let (mut optimizer, scaler) =
            (AdamW::new(net.parameters(), 0.1)?, GradScaler::new(group.device())?);
        let weight = net.head.parameters()[0].detach()?;
        for overflows in [true, false] {
            let (before, factor) =
                (weight.copy()?, if overflows && group.rank() == 1 { f64::INFINITY } else { 1e-3 });
            optimizer.zero_grad();
            let loss = (autocast(DType::F16, || net.loss(&own))? * factor)?;
            parallel.backward(&scaler.scale(&loss)?, 8)?;
            scaler.step(&mut optimizer)?;
            scaler.update()?;
            assert_eq!(weight.equal(&before)?, overflows);
            assert!(group.broadcast(&weight, 0)?.equal(&weight)?);
        }
        Ok(())
    })
}

/// Rank 1 holds up the end of its pass until rank 0 has finished, which takes rank 1's gradients.
#[test]
fn gradients_travel_before_the_pass_has_ended() -> Result<()> {
    on_ranks(&[2], |group| {
        let (layer, x) = (Linear::new(5, 1)?, points(4)?.with_grad()?);
        layer.move_to(group.device())?;
        let (parallel, done) =
            (DataParallel::new(&layer, group)?, crate::spawn::folder().join("done"));
        // Made first, so the pass comes to it last.
        let early = x.sum(..)?;
        if group.rank() == 1 {
            let done = done.clone();
            early.register_hook(move |_| {
                let waits = (0..6000).take_while(|_| !done.exists());
                waits.for_each(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
                assert!(done.exists(), "nothing was sent during the pass");
                Ok(None)
            })?;
        }
        parallel.backward(&(layer.forward(&x)?.sum(..)? + early)?, 4)?;
        Ok(std::fs::write(done, "")?)
    })
}

#[test]
fn buffers_come_from_rank_0_and_models_that_differ_are_named() -> Result<()> {
    on_ranks(&[2], |group| {
        let rank = group.rank();
        let norm = BatchNorm1d::new(3)?;
        norm.state_dict()?.iter().try_for_each(|(_, tensor)| tensor.fill_(7 + rank))?;
        let parallel = DataParallel::new(&norm, group)?;
        norm.state_dict()?
            .iter()
            .for_each(|(_, tensor)| assert_close(tensor, &tensor.full_like(7).unwrap()));

        let differs = |result: Result<()>, words: &[&str]| {
            assert_fails(result, ErrorKind::Distributed, words)
        };
        differs(
            group.broadcast_module(&Linear::new(2, 3 + rank)?),
            &["`weight` as f32[3, 2] where rank 1", "[4, 2]"],
        );
        let layers = (0..=rank).map(|_| Linear::new(2, 2)).collect::<Result<Vec<_>>>()?;
        differs(DataParallel::new(&layers, group).map(drop), &["nothing more", "`1.weight`"]);
        if rank == 1 {
            norm.freeze_prefix("bias")?;
        }
        differs(parallel.average_gradients(1), &["2 unfrozen", "1 unfrozen"]);
        Ok(())
    })
}

#[test]
fn shards_have_each_sample_once_and_as_many_batches_and_none_is_empty() -> Result<()> {
    for (samples, batch, ranks) in
        [(10, 4, 2), (10, 4, 3), (9, 4, 4), (3, 8, 3), (12, 5, 1), (0, 4, 2), (8, 4, 4)]
    {
        for drop_last in [false, true] {
            let numbers = Tensor::arange(0, samples, 1, DType::I64.into())?;
            let loader = || {
                Result::<_>::Ok(
                    TensorLoader::new(numbers.clone(), batch)?.shuffle(1).drop_last(drop_last),
                )
            };
            let epoch = |mut loader: TensorLoader<Tensor>| {
                loader.epoch().map(|batch| batch?.to_vec::<i64>()).collect::<Result<Vec<_>>>()
            };
            let shards = (0..ranks)
                .map(|rank| epoch(loader()?.shard(rank, ranks)?))
                .collect::<Result<Vec<_>>>()?;
            assert!(
                shards.iter().all(|shard| shard.len() == shards[0].len()
                    && shard.iter().all(|part| !part.is_empty()))
            );
            let joined = (0..shards[0].len())
                .flat_map(|at| shards.iter().flat_map(move |shard| shard[at].clone()));
            assert_eq!(Vec::from_iter(joined), epoch(loader()?)?.concat());
        }
    }
    let loader = |batch| TensorLoader::new(Tensor::zeros(&[3], Default::default())?, batch);
    assert_fails(loader(2)?.shard(0, 3), ErrorKind::InvalidArgument, &["batches of 2"]);
    assert_fails(loader(9)?.shard(0, 4), ErrorKind::InvalidArgument, &["3 samples"]);
    assert_fails(loader(9)?.shard(2, 2), ErrorKind::InvalidArgument, &["no rank 2"]);
    Ok(())
}
