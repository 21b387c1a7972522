//! The blocks that a rank holds whole for the moment.
//!
//! A block is gathered when an operator is about to use one of its parameters, and the next block is prefetched.
//! Autograd saves no gathered memory, only a tensor's position in its block. So dropping a block frees its memory, and
//! the backward pass gathers it again.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;

use super::Sharding;
use super::blocks::{Block, Flat, Member};
use crate::distributed::Group;
use crate::distributed::transfer::Transfer;
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::closure::{Closure, Packer, current_packer, with_packer};
use crate::raw::inspect::uninspected;
use crate::raw::supply::{Supplier, unsupplied, with_supplier};
use crate::raw::switch::Switch;
use crate::raw::{Form, Handle, List, Pass, Value, aten};
use crate::{DType, Device, Tensor, TensorOptions};

/// How many gathered blocks are kept, besides the block that is being prefetched.
const KEPT: usize = 2;

pub(super) struct Gathered {
    pub blocks: Vec<Block>,
    pub group: Group,
    pub sharding: Sharding,
    /// The block of each of the model's parameters, by its identity.
    homes: HashMap<usize, usize>,
    /// The gathered blocks, with the most recently used at the back.
    held: RefCell<VecDeque<Held>>,
    /// The blocks being gathered, each with one transfer for each of its vectors.
    coming: RefCell<BTreeMap<usize, Vec<Transfer>>>,
    /// The version counters of each block's shards when the last forward pass began.
    versions: RefCell<Vec<Vec<u32>>>,
    /// How many calls of `scope` are in progress.
    depth: Cell<usize>,
}

struct Held {
    block: usize,
    vectors: Vec<Tensor>,
    /// While the model's parameters point at `vectors`, their version counters from when that began.
    lent_at: Option<Vec<u32>>,
}

fn version(tensor: &Tensor) -> u32 {
    tensor.0.metadata().version
}

/// Runs sharding's own operations, with autograd, autocast, inference mode, suppliers and inspectors all off.
pub(super) fn aside<R>(body: impl FnOnce() -> R) -> R {
    let _modes = [Switch::Inference, Switch::Grad, Switch::Autocast].map(|mode| mode.hold(false));
    unsupplied(|| uninspected(body))
}

impl Gathered {
    pub fn new(blocks: Vec<Block>, group: Group, sharding: Sharding) -> Self {
        let mut homes = HashMap::new();
        for (number, block) in blocks.iter().enumerate() {
            homes.extend(block.members().map(|member| (member.whole.0.id(), number)));
        }
        let (held, coming, versions, depth) = Default::default();
        Self { blocks, group, sharding, homes, held, coming, versions, depth }
    }

    /// With `keeps`, the last blocks stay for the backward pass.
    pub fn forward<T>(
        self: &Rc<Self>,
        keeps: bool,
        site: Site,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.depth.get() == 0 {
            aside(|| self.begin(site))?;
        }
        let this = self.clone();
        let outer = current_packer();
        let packer = Rc::new(move |tensor: &Handle| this.stand_in(tensor, outer.as_ref(), site));
        self.scope(keeps, site, || with_packer(packer, site, body)?)
    }

    fn begin(&self, site: Site) -> Result<()> {
        // The shards may have changed since these were gathered.
        self.held.take();
        self.versions
            .replace((0..self.blocks.len()).map(|block| self.versions_of(block)).collect());
        for Member { key, whole, shard, was_trained, .. } in
            self.blocks.iter().flat_map(Block::members)
        {
            let is_as_left = whole.requires_grad() == was_trained.get();
            ensure!(
                is_as_left,
                site,
                InvalidArgument,
                "`{key}` was frozen or unfrozen in the model; do that to the `Sharded`"
            );
            if was_trained.replace(shard.requires_grad()) != shard.requires_grad() {
                whole.set_requires_grad(shard.requires_grad())?;
            }
        }
        self.send_for_all(site)
    }

    fn versions_of(&self, block: usize) -> Vec<u32> {
        self.blocks[block].members().map(|member| version(&member.shard)).collect()
    }

    /// Starts gathering every block under `Sharding::Optimizer`. Ranks may then use different parameters, so gathering
    /// on demand would mismatch their collectives.
    pub fn send_for_all(&self, site: Site) -> Result<()> {
        let all = (0..self.blocks.len()).filter(|_| self.sharding == Sharding::Optimizer);
        all.into_iter().try_for_each(|block| self.prefetch(block, site))
    }

    /// Runs `body` with the model's parameters gathered as operators need them.
    pub fn scope<T>(
        self: &Rc<Self>,
        keeps: bool,
        site: Site,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outer = self.depth.replace(self.depth.get() + 1);
        let end = || {
            self.depth.set(outer);
            if outer == 0 { aside(|| self.end(keeps, site)) } else { Ok(()) }
        };
        let anyway = OnDrop(|| drop(end()));
        let value = with_supplier(self.clone(), body)?;
        anyway.cancel();
        end().map(|()| value)
    }

    fn end(&self, keeps: bool, site: Site) -> Result<()> {
        let (mut held, mut outcome) = (self.held.take(), Ok(()));
        for own in &mut held {
            outcome = outcome.and(self.take_back(own, site));
        }
        self.await_all(site)?.into_iter().for_each(|arrived| held.push_front(arrived));
        self.held.replace(if keeps { held } else { VecDeque::new() });
        outcome
    }

    fn prefetch(&self, block: usize, site: Site) -> Result<()> {
        let is_held = self.held.borrow().iter().any(|held| held.block == block);
        if !is_held && !self.coming.borrow().contains_key(&block) {
            let start = |flat: &Flat| self.gather(flat, flat.members[0].absent.dtype(), site);
            let transfers = self.blocks[block].flats.iter().map(start).collect::<Result<_>>()?;
            self.coming.borrow_mut().insert(block, transfers);
        }
        Ok(())
    }

    fn gather(&self, flat: &Flat, dtype: DType, site: Site) -> Result<Transfer> {
        let options = TensorOptions::from(self.group.device()).dtype(dtype);
        let own = Tensor::zeros(&[flat.shard_len], options)?;
        let members = || flat.members.iter().filter(|member| member.shard.numel() > 0);
        let places =
            members().map(|member| member.place.shard_in(&own)).collect::<Result<Vec<_>>>()?;
        if !places.is_empty() {
            let shards = List::of(members().map(|member| &*member.shard));
            let () = aten!(site => "_foreach_copy_", List::of(&places), shards)?;
        }
        Transfer::gather(&self.group, &format!("the block of `{}`", flat.members[0].key), own, site)
    }

    /// Gathers these blocks if need be, marks them most recently used, and evicts older blocks.
    fn hold(&self, blocks: &[usize], site: Site) -> Result<()> {
        let mut is_new = false;
        for &block in blocks {
            ensure!(
                self.versions.borrow().get(block) == Some(&self.versions_of(block)),
                site,
                Autograd,
                "a shard has changed since `run` began; step the optimizer after the backward pass, outside `run`"
            );
            let at = self.held.borrow().iter().position(|held| held.block == block);
            let held = match at.and_then(|at| self.held.borrow_mut().remove(at)) {
                Some(held) => held,
                None => {
                    self.prefetch(block, site)?;
                    is_new = true;
                    let transfers = self.coming.borrow_mut().remove(&block).unwrap_or_default();
                    Held::arrived(block, transfers, site)?
                }
            };
            self.held.borrow_mut().push_back(held);
        }
        let Some(&last) = blocks.last().filter(|_| is_new && self.sharding == Sharding::Parameters)
        else {
            return Ok(());
        };
        let surplus = self.held.borrow().len().saturating_sub(KEPT.max(blocks.len()));
        let mut dropped = Vec::from_iter(self.held.borrow_mut().drain(..surplus));
        dropped.iter_mut().map(|held| self.take_back(held, site)).fold(Ok(()), Result::and)?;
        drop(dropped);
        // A model's fields are mostly in the order of their use. A prefetch still in flight was a wrong guess.
        self.await_all(site)?;
        let next = last.checked_add_signed(if Pass::is_running() { -1 } else { 1 });
        next.filter(|&next| next < self.blocks.len())
            .map_or(Ok(()), |next| self.prefetch(next, site))
    }

    fn await_all(&self, site: Site) -> Result<Vec<Held>> {
        let coming = self.coming.take().into_iter();
        coming.map(|(block, transfers)| Held::arrived(block, transfers, site)).collect()
    }

    fn lend(&self, held: &mut Held, site: Site) -> Result<()> {
        let block = &self.blocks[held.block];
        held.lent_at = Some(block.members().map(|member| version(&member.whole)).collect());
        for (flat, vector) in block.flats.iter().zip(&held.vectors) {
            for Member { whole, place, .. } in &flat.members {
                whole.0.swap_data(&place.whole_in(vector)?.0, site)?;
            }
        }
        Ok(())
    }

    fn take_back(&self, held: &mut Held, site: Site) -> Result<()> {
        let mut changed = None;
        for (member, lent_at) in
            self.blocks[held.block].members().zip(held.lent_at.take().unwrap_or_default())
        {
            member.whole.0.swap_data(&member.absent.0, site)?;
            changed = changed.or((version(&member.whole) != lent_at).then_some(&member.key));
        }
        let key = changed.map_or("", String::as_str);
        ensure!(
            changed.is_none(),
            site,
            Unsupported,
            "`{key}` was changed in place, which a gathered copy cannot pass on; change its shard"
        );
        Ok(())
    }

    /// What autograd keeps of a tensor.
    fn stand_in(
        self: &Rc<Self>,
        tensor: &Handle,
        outer: Option<&Packer>,
        site: Site,
    ) -> Result<Closure> {
        let storage = tensor.metadata().storage;
        let home = self.held.borrow().iter().find_map(|held| {
            Some((
                held.block,
                held.vectors.iter().position(|own| own.0.metadata().storage == storage)?,
            ))
        });
        let Some((block, flat)) = home else {
            if let Some(outer) = outer {
                return outer(tensor);
            }
            // Saves an alias with no history, since saving a node's own output would make a reference cycle.
            let values = tensor.alias(site)?;
            return Ok(Box::new(move |_, results| {
                results[0] = Some(values.clone());
                Ok(())
            }));
        };
        let (this, form, saved_at) = (self.clone(), Form::of(tensor), self.versions_of(block));
        Ok(Box::new(move |_, results| {
            let is_open = this.depth.get() > 0;
            ensure!(
                is_open,
                site,
                Autograd,
                "this loss needs `Sharded::backward`, or a pass within `run`"
            );
            let is_unchanged = this.versions_of(block) == saved_at;
            ensure!(is_unchanged, site, Autograd, "a shard has changed since the forward pass");
            aside(|| this.hold(&[block], site))?;
            let vector = this.held.borrow().back().map(|held| held.vectors[flat].clone());
            results[0] = vector.map(|vector| vector.0.viewed_as(&form, site)).transpose()?;
            Ok(())
        }))
    }

    /// Gives the model's parameters values of their own again.
    pub fn make_whole(&self, device: Device, site: Site) -> Result<()> {
        self.held.take();
        for flat in self.blocks.iter().flat_map(|block| &block.flats) {
            let vector = aside(|| self.gather(flat, flat.dtype, site)?.finish(site))?;
            for Member { whole, shard, place, .. } in &flat.members {
                whole
                    .0
                    .set_data(&aside(|| place.whole_in(&vector)?.copy()?.to(device))?.0, site)?;
                whole.clear_grad();
                whole.set_requires_grad(shard.requires_grad())?;
            }
        }
        Ok(())
    }
}

impl Held {
    fn arrived(block: usize, transfers: Vec<Transfer>, site: Site) -> Result<Self> {
        let vectors = transfers.into_iter().map(|own| own.finish(site)).collect::<Result<_>>()?;
        Ok(Self { block, vectors, lent_at: None })
    }
}

impl Supplier for Gathered {
    fn supply(&self, args: &[Value<'_>], site: Site) -> Result<()> {
        let mut blocks = Vec::new();
        Value::each_tensor(args, &mut |tensor| {
            blocks.extend(self.homes.get(&tensor.id()).filter(|block| !blocks.contains(*block)));
        });
        if blocks.is_empty() {
            return Ok(());
        }
        aside(|| {
            self.hold(&blocks, site)?;
            let mut held = self.held.borrow_mut();
            let needed = held.iter_mut().rev().take(blocks.len());
            needed.filter(|held| held.lent_at.is_none()).try_for_each(|held| self.lend(held, site))
        })
    }
}
