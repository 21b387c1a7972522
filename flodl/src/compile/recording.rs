//! All that was learnt from one call of a step.

use std::any::Any;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::host_state::{Fit, HostState};
use super::streams::StreamUse;
use crate::device::Device;
use crate::fusion::program::{BufferId, Operand, Program};
use crate::profile::RecordedSpans;
use crate::profile::attribution::Source;
use crate::raw::observe::ReplayHook;
use crate::raw::{Form, GeneratorHandle, Handle, WeakHandle, WeakStorage};
use crate::tensor::Tensor;

pub(super) struct Recording {
    /// It is whole only if there is no obstacle.
    pub program: Arc<Program>,
    pub interface: Interface,
    pub state: HostState,
    /// The device that it worked on. There is none if a GPU was expected and not used.
    pub device: Option<Device>,
    /// Why a replay could not stand in for it, in words that follow "because".
    pub obstacle: Option<String>,
    /// If a model was being traced: that trace's number, and where each of the program's calls came from.
    pub sources: Option<(u64, Vec<Option<Source>>)>,
}

/// What a program's given buffers and outputs are to the rest of the process.
#[derive(Default)]
pub(super) struct Interface {
    pub inputs: Vec<Input>,
    /// Parameters and all else that the closure captures, by the storages' identities.
    pub outside: HashMap<usize, Outside>,
    pub old_gradients: Vec<OldGradient>,
    /// The owners of old gradients that are among `outside`, since more than their owners hold them.
    pub shared_gradients: Vec<WeakHandle>,
    pub new_gradients: Vec<NewGradient>,
    pub results: Vec<Operand>,
    /// The closure's return value, with a valueless stand-in for each tensor of `results`.
    pub arrangement: Option<Box<dyn Any>>,
    pub generators: Vec<GeneratorHandle>,
    pub streams: StreamUse,
    /// Each with the number of collectives that come before it.
    pub hooks: Vec<(usize, Rc<dyn ReplayHook>)>,
    pub spans: RecordedSpans,
}

#[derive(PartialEq)]
pub(super) struct Input {
    /// Its index among the call's inputs.
    pub position: usize,
    /// The whole input. Its buffer starts at its first element.
    pub operand: Operand,
    pub is_written: bool,
}

pub(super) struct Outside {
    pub buffer: BufferId,
    pub storage: WeakStorage,
    pub address: usize,
    pub is_written: bool,
}

/// A buffer that is whatever gradient its owner has when the step is called.
pub(super) struct OldGradient {
    pub buffer: BufferId,
    pub owner: WeakHandle,
    pub is_written: bool,
}

/// What the step leaves as a tensor's gradient.
pub(super) struct NewGradient {
    pub owner: WeakHandle,
    pub operand: Option<Operand>,
}

impl Recording {
    pub fn fit(&self) -> Fit {
        let fit = self.state.fit();
        Fit {
            applies: fit.applies && self.interface.has_gradients_apart(),
            is_intact: fit.is_intact && self.interface.streams.is_intact(),
            ..fit
        }
    }
}

impl Interface {
    /// Whether both use the same tensors from outside the step.
    pub fn has_tensors_of(&self, other: &Self) -> bool {
        self.outside.len() == other.outside.len()
            && self.outside.keys().all(|storage| other.outside.contains_key(storage))
    }

    /// Whether the old gradients that have buffers of their own still have storages of their own.
    fn has_gradients_apart(&self) -> bool {
        let gradients = self.old_gradients.iter().filter_map(|old| old.owner.upgrade()?.grad());
        let mut storages: Vec<_> = gradients.map(|grad| grad.metadata().storage).collect();
        storages.sort_unstable();
        storages.is_sorted_by(|a, b| a < b)
            && !storages.iter().any(|storage| self.outside.contains_key(storage))
    }

    /// Whether two of the program's buffers would alias memory that it writes. The program assumes that buffers do not
    /// overlap, so it cannot run such a call.
    pub fn has_aliases(&self, inputs: &[Tensor]) -> bool {
        let inputs =
            self.inputs.iter().map(|input| (inputs[input.position].0.clone(), input.is_written));
        let gradients = self
            .old_gradients
            .iter()
            .filter_map(|old| Some((old.owner.upgrade()?.grad()?, old.is_written)));
        let mut bound: Vec<(usize, Handle, bool)> = inputs
            .chain(gradients)
            .map(|(tensor, is_written)| (tensor.metadata().storage, tensor, is_written))
            .collect();
        bound.sort_unstable_by_key(|(storage, ..)| *storage);
        bound.chunk_by(|a, b| a.0 == b.0).any(|sharers| {
            let outside = self.outside.get(&sharers[0].0);
            let is_any_written = sharers.iter().any(|(.., is_written)| *is_written);
            outside.is_some_and(|outside| outside.is_written || is_any_written)
                || (is_any_written && sharers.len() > 1 && overlap(sharers))
        })
    }
}

/// Whether a tensor that is written shares a byte with another.
fn overlap(sharers: &[(usize, Handle, bool)]) -> bool {
    let regions = sharers
        .iter()
        .filter_map(|(_, tensor, is_written)| Some((Form::of(tensor).region()?, *is_written)));
    let regions: Vec<_> = regions.collect();
    regions.iter().enumerate().any(|(at, (region, is_written))| {
        regions[..at].iter().any(|(other, also)| (*is_written || *also) && region.overlaps(other))
    })
}
