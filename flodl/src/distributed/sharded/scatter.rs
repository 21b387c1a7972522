//! Sending gradients to their shards while the backward pass makes them.

use std::cell::RefCell;
use std::rc::Rc;

use super::Sharding;
use super::blocks::{Flat, Member};
use super::gathered::{Gathered, aside};
use crate::distributed::transfer::Transfer;
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::aten;
use crate::raw::observe::{self, Event};
use crate::{DType, Parameter, Reduce, Tensor, TensorOptions};

/// One averaging of all gradients.
pub(super) struct Scatter {
    gathered: Rc<Gathered>,
    /// In the order in which a backward pass is likely to fill them.
    buckets: Vec<Bucket>,
    /// The one bucket in flight. There is never a second, since each holds a block's unsharded gradients.
    sent: Option<(usize, Transfer)>,
    /// This rank's fraction of all ranks' samples, or `None` if it has no samples.
    share: Option<Tensor>,
    /// For each member of each bucket, whether it had a gradient here.
    used: Vec<Vec<bool>>,
    /// Shards that were given a gradient, and may have been used on no rank, with their places in `used`.
    doubtful: Vec<(Parameter, usize, usize)>,
    site: Site,
}

struct Bucket {
    block: usize,
    flat: usize,
    /// The members whose gradients have yet to come.
    awaited: usize,
    is_sent: bool,
}

impl Scatter {
    pub fn run(
        gathered: &Rc<Gathered>,
        loss: Option<&Tensor>,
        samples: usize,
        site: Site,
    ) -> Result<()> {
        let (mut buckets, mut trained, mut sum) = (Vec::new(), Vec::new(), flate2::Crc::new());
        for (block, own) in gathered.blocks.iter().enumerate().rev() {
            for (flat, Flat { members, .. }) in own.flats.iter().enumerate() {
                let own = Vec::from_iter(members.iter().filter(|own| own.is_trained()));
                own.iter().for_each(|member| sum.update(member.key.as_bytes()));
                trained.extend(own.iter().map(|member| (&member.whole, buckets.len())));
                let bucket = Bucket { block, flat, awaited: own.len(), is_sent: false };
                buckets.extend((!own.is_empty()).then_some(bucket));
            }
        }
        let what =
            format!("a backward pass for {} unfrozen shards ({:08x})", trained.len(), sum.sum());
        let group = &gathered.group;
        let share = aside(|| group.share_of(what, samples, group.uses_nccl(), site))?;
        let scatter = Rc::new(RefCell::new(Self {
            gathered: gathered.clone(),
            used: vec![Vec::new(); buckets.len()],
            buckets,
            sent: None,
            share: Some(share).filter(|_| samples > 0),
            doubtful: Vec::new(),
            site,
        }));
        gathered.scope(false, site, || {
            let Some(loss) = loss else { return Ok(()) };
            aside(|| gathered.send_for_all(site))?;
            let _unhook = OnDrop(|| {
                trained.iter().for_each(|(own, _)| drop(own.0.set_arrival_hook(None, site)))
            });
            for &(parameter, bucket) in &trained {
                let scatter = scatter.clone();
                let hook =
                    move |_: &[_], _: &mut [_]| aside(|| scatter.borrow_mut().note_arrival(bucket));
                parameter.0.set_arrival_hook(Some(Box::new(hook)), site)?;
            }
            loss.backward()
        })?;
        aside(|| scatter.borrow_mut().finish())
    }

    fn note_arrival(&mut self, at: usize) -> Result<()> {
        let awaited = &mut self.buckets[at].awaited;
        ensure!(
            *awaited > 0,
            self.site,
            Autograd,
            "a gradient was added to twice, by a pass inside the pass; use `average_gradients`"
        );
        *awaited -= 1;
        if *awaited > 0 {
            return Ok(());
        }
        // Where ranks may use different parameters, only the buckets' own order is the same on all ranks.
        let ready = match self.gathered.sharding {
            Sharding::Optimizer => {
                0..self.buckets.iter().take_while(|own| own.awaited == 0).count()
            }
            Sharding::Parameters => at..at + 1,
        };
        ready.into_iter().try_for_each(|at| self.send(at))
    }

    fn send(&mut self, at: usize) -> Result<()> {
        if std::mem::replace(&mut self.buckets[at].is_sent, true) {
            return Ok(());
        }
        let (gathered, site) = (self.gathered.clone(), self.site);
        let (flat, group) = (self.buckets[at].flat_of(&gathered), &gathered.group);
        let options = TensorOptions::from(group.device()).dtype(flat.dtype);
        let vector = Tensor::zeros(&[flat.shard_len * group.size()], options)?;
        for Member { whole, place, .. } in &flat.members {
            let grad = whole.grad();
            whole.clear_grad();
            self.used[at].push(grad.is_some());
            if let Some((grad, share)) = grad.zip(self.share.as_ref()) {
                let grad = grad.to_dtype(flat.dtype)?;
                let _: Tensor = aten!(site => "mul.out", grad, *share, place.whole_in(&vector)?)?;
            }
        }
        self.receive()?;
        let mut what = format!("the gradients of the block of `{}`", flat.members[0].key);
        if gathered.sharding == Sharding::Parameters {
            let unused = flat.members.iter().zip(&self.used[at]).filter(|(_, is_used)| !**is_used);
            what.extend(unused.map(|(member, _)| format!(" but `{}`", member.key)));
        }
        self.sent = Some((at, Transfer::scatter(group, &what, vector, site)?));
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        let Some((at, transfer)) = self.sent.take() else { return Ok(()) };
        let (sums, members) =
            (transfer.finish(self.site)?, &self.buckets[at].flat_of(&self.gathered).members);
        for (number, member) in members.iter().enumerate().filter(|(_, own)| own.is_trained()) {
            let Member { shard, place, .. } = member;
            let sum = place.shard_in(&sums)?.to(shard.device())?.to_dtype(shard.dtype())?;
            if let Some(grad) = shard.grad() {
                grad.add_(&sum)?;
                continue;
            }
            shard.set_grad(&sum.detach()?)?;
            self.doubtful.extend((!self.used[at][number]).then(|| (shard.clone(), at, number)));
        }
        Ok(())
    }

    /// A parameter that no rank used keeps having no gradient, so that the optimizer leaves it alone.
    fn finish(&mut self) -> Result<()> {
        (0..self.buckets.len()).try_for_each(|at| self.send(at))?;
        self.receive()?;
        if self.gathered.sharding == Sharding::Parameters {
            // All ranks use the same parameters in this mode, so a parameter unused here is unused everywhere.
            self.doubtful.iter().for_each(|(shard, ..)| shard.clear_grad());
            return Ok(());
        }
        if !self.doubtful.is_empty() {
            observe::report(self.site, Event::HostWork("leaves an unfrozen parameter unused"))?;
        }
        let (group, used) = (&self.gathered.group, self.used.concat());
        let flags =
            Tensor::ones(&[used.len()], TensorOptions::from(group.device()).dtype(DType::I32))?;
        if used.contains(&false) {
            flags.copy_(&Tensor::from_slice(&used, &[used.len()])?)?;
        }
        let counts = group.all_reduce(&flags, Reduce::Sum)?;
        // Reading the counts makes the host wait for the GPU, so only a rank with doubtful shards does.
        let counts = if self.doubtful.is_empty() { Vec::new() } else { counts.to_vec::<i32>()? };
        for (shard, at, number) in &self.doubtful {
            if counts[self.used[..*at].iter().map(Vec::len).sum::<usize>() + number] == 0 {
                shard.clear_grad();
            }
        }
        Ok(())
    }
}

impl Bucket {
    fn flat_of<'a>(&self, gathered: &'a Gathered) -> &'a Flat {
        &gathered.blocks[self.block].flats[self.flat]
    }
}
