//! Sending gradients while the backward pass makes them.

use std::cell::RefCell;
use std::rc::Rc;

use super::bucket::Bucket;
use super::collectives::{cast, real};
use super::links::{Links, Pending};
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::aten;
use crate::raw::c10d::{Collective, Combine};
use crate::{CudaStream, Tensor, no_grad};

pub(super) const SUM: Collective = Collective::AllReduce(Combine::Sum);

/// One averaging of all gradients. Buckets leave in their order, which is the same on every rank.
pub(super) struct Round {
    links: Rc<Links>,
    states: Vec<BucketState>,
    /// The all-reduces started so far, one for each of the leading `states`.
    sent: Vec<Pending>,
    /// This rank's fraction of all ranks' samples, by which its gradients are weighted.
    share: Tensor,
    site: Site,
}

struct BucketState {
    bucket: Bucket,
    vector: Tensor,
    is_packed: Vec<bool>,
    unpacked: usize,
    lacks_some: bool,
    /// The streams that have written to `vector`.
    streams: Vec<CudaStream>,
}

impl Round {
    pub fn run(
        links: Rc<Links>,
        buckets: Vec<Bucket>,
        share: Tensor,
        loss: Option<&Tensor>,
        site: Site,
    ) -> Result<()> {
        let (mut states, mut places) = (Vec::new(), Vec::new());
        for (number, bucket) in buckets.into_iter().enumerate() {
            let count = bucket.slots.len();
            places.extend(
                bucket
                    .slots
                    .iter()
                    .enumerate()
                    .map(|(at, slot)| (slot.parameter.clone(), number, at)),
            );
            let (vector, is_packed) = (bucket.vector()?, vec![false; count]);
            states.push(BucketState {
                bucket,
                vector,
                is_packed,
                unpacked: count,
                lacks_some: false,
                streams: Vec::new(),
            });
        }
        let round = Rc::new(RefCell::new(Self { links, states, sent: Vec::new(), share, site }));
        if let Some(loss) = loss {
            let _unhook = OnDrop(|| {
                places
                    .iter()
                    .for_each(|(parameter, ..)| drop(parameter.0.set_arrival_hook(None, site)))
            });
            for &(ref parameter, state, slot) in &places {
                let round = round.clone();
                let hook =
                    Box::new(move |_: &[_], _: &mut [_]| round.borrow_mut().pack(state, slot));
                parameter.0.set_arrival_hook(Some(hook), site)?;
            }
            loss.backward()?;
        }
        let mut round = round.borrow_mut();
        for &(_, state, slot) in &places {
            if !round.states[state].is_packed[slot] {
                round.pack(state, slot)?;
            }
        }
        round.deliver()
    }

    /// Copies one gradient, weighted, and sends what is then ready.
    fn pack(&mut self, state: usize, at: usize) -> Result<()> {
        let (state, site) = (&mut self.states[state], self.site);
        let (slot, device) = (&state.bucket.slots[at], state.vector.device());
        ensure!(
            !state.is_packed[at],
            site,
            Autograd,
            "a gradient was added to twice, by a pass inside the pass; use `average_gradients`"
        );
        match slot.parameter.grad() {
            Some(grad) => drop(no_grad(|| {
                aten!(site => "mul.out", grad, self.share, slot.within(&state.vector)?).map(Tensor)
            })?),
            None => {
                state.lacks_some = true;
                slot.within(&state.vector)?.zero_()?;
                state.bucket.used_flags(&state.vector)?.select(0, at as isize)?.zero_()?;
            }
        }
        (state.is_packed[at], state.unpacked) = (true, state.unpacked - 1);
        let stream = device.is_cuda().then(|| CudaStream::current(device)).transpose()?;
        state.streams.extend(stream.filter(|stream| !state.streams.contains(stream)));

        while let Some(next) = self.states.get(self.sent.len()).filter(|next| next.unpacked == 0) {
            for stream in &next.streams {
                CudaStream::current(stream.device())?.wait_stream(stream)?;
            }
            let vector = real(&next.vector)?;
            self.sent.push(self.links.start(SUM, &vector, &vector, site)?);
        }
        Ok(())
    }

    /// Waits for all the all-reduces, and then sets each gradient to a view of its bucket's sum.
    fn deliver(&mut self) -> Result<()> {
        let sums = self.sent.drain(..).map(|pending| self.links.finish(pending, self.site));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        for (BucketState { bucket, lacks_some, .. }, sum) in self.states.iter().zip(sums) {
            let sum = cast(&sum, bucket.options.dtype)?;
            // Reading the used flags makes the host wait for the GPU, so only a rank that lacked a gradient does.
            let were_used =
                lacks_some.then(|| bucket.used_flags(&sum)?.ne(0)?.to_vec::<bool>()).transpose()?;
            for (at, slot) in bucket.slots.iter().enumerate() {
                if were_used.as_ref().is_none_or(|used| used[at]) {
                    slot.parameter.set_grad(&slot.within(&sum)?)?;
                }
            }
        }
        Ok(())
    }
}
