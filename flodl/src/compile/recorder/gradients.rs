//! Distinguishes two ways in which a step reaches an existing gradient: only through the tensor that owns it, or also
//! as a tensor that the closure captures.
//!
//! A gradient reached only through its owner is looked up again at each call. A captured gradient is treated like any
//! other tensor from outside the step, and must still be its owner's gradient at a replay.

use std::collections::HashSet;

use foldhash::HashMap;

use super::Recorder;
use super::writer::Origin;
use crate::compile::host_state::{OldGradient, Place};
use crate::raw::{Form, Handle, Pass, WeakHandle, WeakStorage};
use crate::tensor::Tensor;

/// The gradients from before the step.
#[derive(Default)]
pub(super) struct OldGradients {
    /// By their owners' identities. They are put back at the end, for the run to find.
    pub by_owner: HashMap<usize, Handle>,
    /// By the identity of a gradient's storage, the tensors whose gradients lie in it.
    pub owners: HashMap<usize, (Option<WeakStorage>, Vec<usize>)>,
    /// The owners that the step has asked for their gradients.
    pub asked: HashSet<usize>,
    /// Tensors in gradients' storages that the step may have captured and not got from an owner. Views that the step
    /// made itself are dropped by its end, so the survivors are captures.
    others: Vec<WeakHandle>,
}

impl Recorder {
    /// Notes the gradient that a tensor has when the step first meets it.
    pub(super) fn watch_gradient(&mut self, owner: &Handle) -> Option<OldGradient> {
        let grad = owner.grad()?;
        let (storage, form) = (grad.metadata().storage, Form::of(&grad));
        self.writer.expect(&grad, Origin::Gradient(owner.id()));
        let owners = self
            .gradients
            .owners
            .entry(storage)
            .or_insert_with(|| (WeakStorage::of(&grad), Vec::new()));
        owners.1.push(owner.id());
        if self.mode != super::Mode::Eager {
            self.gradients.by_owner.insert(owner.id(), grad);
        }
        Some(OldGradient { form, place: Place::Storage(storage) })
    }

    /// The step uses this tensor, which may lie in an old gradient's storage.
    pub(super) fn touch_gradient(&mut self, tensor: &Handle) {
        let OldGradients { by_owner, owners, asked, others } = &mut self.gradients;
        let Some((_, owners)) = owners.get(&tensor.metadata().storage) else { return };
        owners.iter().for_each(|&owner| self.state.use_old_grad(owner));
        let owner = owners
            .iter()
            .find(|owner| by_owner.get(owner).is_some_and(|grad| grad.id() == tensor.id()));
        if !owner.is_some_and(|owner| asked.contains(owner) || Pass::is_running()) {
            others.push(WeakHandle::new(tensor));
        }
    }

    /// Once the step's own tensors are gone: decides where each gradient must be for a replay.
    pub(super) fn place_gradients(&mut self) {
        for captured in
            std::mem::take(&mut self.gradients.others).iter().filter_map(WeakHandle::upgrade)
        {
            self.writer.take_for_outside(captured.metadata().storage);
            self.watch(&captured);
        }
        let watched: HashMap<_, _> =
            self.state.tensors().map(|tensor| (tensor.id(), tensor)).collect();
        self.state.place_gradients(|owner, storage| match self.writer.origin(storage) {
            Origin::Gradient(first) if first == owner => Place::Anywhere,
            Origin::Gradient(first) if watched.contains_key(&first) => {
                Place::With(WeakHandle::new(&watched[&first]))
            }
            _ => Place::Storage(storage),
        });
        self.gradients.by_owner.clear();
    }

    /// Each tensor whose gradient the step has set to one of its inputs, paired with that gradient.
    pub(super) fn owners_of_inputs(&mut self) -> Vec<(Handle, Tensor)> {
        let each = self.state.with_new_gradients().into_iter().filter_map(|owner| {
            let is_input = |grad: &Handle| {
                matches!(self.writer.origin(grad.metadata().storage), Origin::Input(_))
            };
            owner.grad().filter(is_input).map(|grad| (owner, Tensor(grad)))
        });
        each.collect()
    }
}
