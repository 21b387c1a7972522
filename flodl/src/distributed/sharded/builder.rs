//! Dividing a model among the ranks.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fmt;
use std::rc::Rc;

use super::blocks::{Block, Flat, Member, Place, divide};
use super::{Gathered, Sharded};
use crate::distributed::Group;
use crate::error::{Result, Site, ensure};
use crate::module::building::Building;
use crate::module::{Cut, Shard, move_buffers, named_tensors};
use crate::raw::{Handle, aten};
use crate::setters::setters;
use crate::{DType, Module, Parameter, Tensor, TensorOptions, no_grad};

const ABSENT: &CStr =
    c"this parameter is sharded, and has values only for operations within `Sharded::run`";

/// How long a rank keeps the parameters that it has gathered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sharding {
    /// A rank keeps all parameters from the forward pass to the end of the backward pass. So only the gradients and the
    /// optimizer's state take less memory, as in ZeRO stage 2. Ranks may use different parameters.
    Optimizer,
    /// A rank keeps three blocks of parameters at a time, and the backward pass gathers them again, as in ZeRO stage 3.
    /// All ranks must use the same parameters in the same order.
    #[default]
    Parameters,
}

type Initializer<'a> = Box<dyn FnMut(&str, &Tensor) -> Result<()> + 'a>;

/// The settings of a [`Sharded`].
pub struct ShardedBuilder<'a, M> {
    model: M,
    sharding: Sharding,
    dtype: Option<DType>,
    block_bytes: usize,
    initialize: Option<Initializer<'a>>,
}

impl<'a, M: Module> ShardedBuilder<'a, M> {
    pub(super) fn new(model: M) -> Self {
        let (sharding, dtype, initialize) = Default::default();
        Self { model, sharding, dtype, block_bytes: 4 << 20, initialize }
    }

    setters! {
        /// [`Sharding::Parameters`] unless set.
        sharding: Sharding;
        /// The dtype in which floating-point parameters are gathered and used; their own unless set. The shards and
        /// their gradients keep their dtype. Under `autocast`, set this to autocast's dtype, or its casts of whole
        /// weights stay in memory until the backward pass.
        dtype: DType => dtype = Some(dtype);
        /// Layers are joined into blocks of at least this many bytes; 4 MiB unless set.
        block_bytes: usize;
    }

    /// Sets what gives each parameter its first values, for a model that was made under
    /// [`init::skip`](crate::nn::init::skip). Rank 0 calls it with each key and a tensor of zeros to fill.
    #[must_use]
    pub fn initialize(self, initialize: impl FnMut(&str, &Tensor) -> Result<()> + 'a) -> Self {
        Self { initialize: Some(Box::new(initialize)), ..self }
    }

    /// Divides rank 0's parameters among the ranks, one at a time, and copies its buffers to every rank. Both go to the
    /// group's device, so the model may be on the CPU, or mapped from a file. The other ranks' values are never read.
    #[track_caller]
    pub fn build(mut self, group: &Group) -> Result<Sharded<M>> {
        let (site, parameters) = (Site::here("Sharded::new"), self.model.named_parameters());
        group.share(self.check(&parameters, site), site)?;
        let tensors = named_tensors(&self.model);
        group.compare_models(&tensors, site)?;
        let sizes = parameters.iter().map(|(key, own)| (&**key, own.numel() * own.dtype().size()));
        let mut blocks = Vec::new();
        for range in divide(&Vec::from_iter(sizes), self.block_bytes) {
            blocks
                .push(Building::default().during(|| self.block(&parameters[range], group, site))?);
        }

        let mut shards = HashMap::new();
        for Member { whole, shard, absent, .. } in blocks.iter().flat_map(Block::members) {
            whole.clear_grad();
            whole.0.set_data(&absent.0, site)?;
            shards.insert(whole.0.id(), shard.clone());
        }
        move_buffers(&self.model, group.device(), site)?;
        for (_, buffer) in tensors.iter().filter(|(_, own)| !shards.contains_key(&own.0.id())) {
            no_grad(|| buffer.copy_(&group.broadcast(buffer, 0)?))?;
        }
        let gathered = Rc::new(Gathered::new(blocks, group.clone(), self.sharding));
        Ok(Sharded { model: self.model, shards, gathered })
    }

    fn check(&self, parameters: &[(String, Parameter)], site: Site) -> Result<()> {
        let dtype = self.dtype.unwrap_or(DType::F32);
        ensure!(
            dtype.is_floating_point(),
            site,
            DType,
            "expected a floating-point dtype; got {dtype}"
        );
        for (key, parameter) in parameters {
            let is_whole = parameter.shard().is_none() && !parameter.0.is_absent();
            ensure!(is_whole, site, InvalidArgument, "`{key}` is sharded already");
            ensure!(parameter.dtype().is_floating_point(), site, DType, "`{key}` is not real");
        }
        Ok(())
    }

    #[track_caller]
    fn block(
        &mut self,
        parameters: &[(String, Parameter)],
        group: &Group,
        site: Site,
    ) -> Result<Block> {
        let class = |(_, own): &&(String, Parameter)| (own.dtype(), own.requires_grad());
        let (mut left, mut flats) = (Vec::from_iter(parameters), Vec::new());
        // Freezing affects the layout of the shards, so all ranks must have frozen the same parameters.
        group
            .agree_on(&format!("a block of {:?}", Vec::from_iter(left.iter().map(class))), site)?;
        while let Some(first) = left.first().map(class) {
            let alike = Vec::from_iter(left.extract_if(.., |own| class(own) == first));
            let shapes = Vec::from_iter(alike.iter().map(|(_, own)| own.shape()));
            let (places, shard_len) = Place::plan(&shapes, group.rank(), group.size());
            let mut members = Vec::new();
            for ((key, whole), place) in alike.into_iter().zip(places) {
                let options = TensorOptions::from(group.device());
                let options = options.dtype(self.dtype.unwrap_or(whole.dtype()));
                let absent = Tensor(Handle::absent(&whole.shape(), options, ABSENT, site)?);
                let shard = self.shard(key, whole, place.cut.clone(), group, site)?;
                members.push(Member {
                    key: key.clone(),
                    whole: Tensor::clone(whole),
                    shard,
                    absent,
                    place,
                    was_trained: whole.requires_grad().into(),
                });
            }
            flats.push(Flat { members, shard_len, dtype: first.0 });
        }
        Ok(Block { flats })
    }

    #[track_caller]
    fn shard(
        &mut self,
        key: &str,
        whole: &Tensor,
        cut: Cut,
        group: &Group,
        site: Site,
    ) -> Result<Parameter> {
        let mut own_values = || {
            let options = TensorOptions::from(group.device()).dtype(whole.dtype());
            let values = Tensor::zeros(&whole.shape(), options)?;
            match &mut self.initialize {
                _ if group.rank() > 0 => {}
                Some(initialize) => initialize(key, &values)?,
                None => aten!(site => "copy_", values, *whole)?,
            }
            Ok(values)
        };
        let values = group.broadcast(&group.share(no_grad(&mut own_values), site)?, 0)?;
        let (values, ranks) = (cut.of(&values)?.copy()?, group.as_ranks());
        let shard = Parameter::of_shard(values, Shard { cut, ranks, whole: whole.clone() })?;
        shard.set_requires_grad(whole.requires_grad()).map(|()| shard)
    }
}

impl<M> fmt::Debug for ShardedBuilder<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedBuilder")
            .field("sharding", &self.sharding)
            .field("dtype", &self.dtype)
            .field("block_bytes", &self.block_bytes)
            .finish_non_exhaustive()
    }
}
