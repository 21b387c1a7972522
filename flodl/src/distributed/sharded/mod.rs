//! One model, of which each rank keeps a part.

mod blocks;
mod builder;
mod gathered;
mod scatter;

pub use builder::{ShardedBuilder, Sharding};

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

use super::Group;
use crate::error::{Result, Site, ensure};
use crate::{Device, Module, Parameter, Tensor, Visitor, is_grad_enabled};
use gathered::Gathered;
use scatter::Scatter;

/// A model whose parameters, gradients and optimizer state are divided among a group's ranks, as by PyTorch's
/// `fully_shard`.
///
/// As a module it has the model's keys, buffers and modes, and this rank's shard of each parameter. Give it to the
/// optimizer and to [`Group::save`]. A shard has as many axes as its parameter, with all its elements along the first,
/// and may be empty. It has no `state_dict`.
///
#[doc = include_str!("../../../docs/sharding.md")]
pub struct Sharded<M> {
    model: M,
    /// By the identities of the model's parameters.
    shards: HashMap<usize, Parameter>,
    gathered: Rc<Gathered>,
}

impl<M: Module> Sharded<M> {
    /// Divides rank 0's parameters among the ranks, with the [builder](ShardedBuilder)'s defaults.
    #[track_caller]
    pub fn new(model: M, group: &Group) -> Result<Self> {
        Self::builder(model).build(group)
    }

    /// A builder with the default settings.
    pub fn builder<'a>(model: M) -> ShardedBuilder<'a, M> {
        ShardedBuilder::new(model)
    }

    /// Lends the model to `body`, and gathers its parameters as operations need them. All ranks must call this
    /// together.
    ///
    /// The model's parameters cannot be changed inside `body`, and have no values outside it.
    #[track_caller]
    pub fn run<T>(&self, body: impl FnOnce(&M) -> Result<T>) -> Result<T> {
        let site = Site::here("Sharded::run");
        for (key, parameter) in self.model.named_parameters() {
            let is_known = self.shards.contains_key(&parameter.0.id());
            ensure!(
                is_known,
                site,
                InvalidArgument,
                "`{key}` was added after the model was sharded"
            );
        }
        self.gathered.forward(is_grad_enabled(), site, || body(&self.model))
    }

    /// In place of `loss.backward()`. It adds the mean gradient over the samples of all ranks to the shards, block
    /// by block while the pass is running.
    ///
    /// `loss` is a mean over this rank's `samples`. A rank with none must still compute a loss, which counts for
    /// nothing.
    ///
    /// Gradients from a plain `backward` within [`run`](Self::run) are averaged too. That accumulates with less
    /// communication, and keeps whole gradients until then.
    #[track_caller]
    pub fn backward(&self, loss: &Tensor, samples: usize) -> Result<()> {
        Scatter::run(&self.gathered, Some(loss), samples, Site::here("Sharded::backward"))
    }

    /// Like `backward`, for gradients that are already computed, such as by [`accumulate`](crate::optim::accumulate)
    /// within [`run`](Self::run).
    #[track_caller]
    pub fn average_gradients(&self, samples: usize) -> Result<()> {
        Scatter::run(&self.gathered, None, samples, Site::here("Sharded::average_gradients"))
    }

    /// The group among whose ranks the model is divided.
    pub fn group(&self) -> &Group {
        &self.gathered.group
    }

    /// Gives every rank the whole model, on this device and in the shards' dtypes.
    #[track_caller]
    pub fn unshard(self, device: Device) -> Result<M> {
        self.gathered.make_whole(device, Site::here("Sharded::unshard"))?;
        self.model.move_to(device).map(|()| self.model)
    }
}

impl<M: Module> Module for Sharded<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.substituting(&self.model, &self.shards);
    }
}

impl<M> fmt::Debug for Sharded<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded")
            .field("group", &self.gathered.group)
            .field("blocks", &self.gathered.blocks.len())
            .finish_non_exhaustive()
    }
}
