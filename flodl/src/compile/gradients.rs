//! The memory of the gradients that a step makes.
//!
//! Gradients outlive a step, so they are not in its arena. Each parameter's stay at the same address from
//! call to call, which a graph needs, unless the user still holds the last one.

use std::collections::{HashMap, HashSet};

use crate::error::{Result, Site};
use crate::fusion::program::Operand;
use crate::raw::{Form, Handle, WeakHandle};

/// With two, a step may read the old gradient as it makes the new, and the user may keep each for a step.
const SLOTS: usize = 2;

struct Slot {
    tensor: Handle,
    /// The form that the tensor was allocated with.
    form: Form,
    /// The identity of its original storage. The storage changes if the parameter is moved or converted.
    storage: usize,
}

/// Each parameter's gradient slots, by the parameter's identity.
#[derive(Default)]
pub(super) struct GradientSlots(HashMap<usize, (WeakHandle, Vec<Slot>)>);

impl GradientSlots {
    /// A tensor like `operand`, in a storage of `bytes` that nothing else holds.
    pub fn free_slot(
        &mut self,
        owner: &Handle,
        operand: &Operand,
        bytes: usize,
        site: Site,
    ) -> Result<Handle> {
        let (_, slots) =
            self.0.entry(owner.id()).or_insert_with(|| (WeakHandle::new(owner), Vec::new()));
        let is_free =
            |slot: &Slot| slot.tensor.metadata().holders == 1 && slot.tensor.storage_holders() == 1;
        let suits = |Slot { tensor, form, storage }: &Slot| {
            let now = tensor.metadata();
            (form, now.device, now.storage, now.storage_bytes)
                == (&operand.form, operand.device, *storage, bytes)
                && !now.requires_grad
        };
        if let Some(slot) = slots.iter().find(|slot| is_free(slot) && suits(slot)) {
            return Ok(slot.tensor.clone());
        }
        slots.truncate(SLOTS - 1);
        let tensor =
            Handle::allocated(operand.device, bytes, site)?.viewed_as(&operand.form, site)?;
        slots.push(Slot {
            tensor: tensor.clone(),
            form: operand.form.clone(),
            storage: tensor.metadata().storage,
        });
        Ok(tensor)
    }

    pub fn has_slot(&self, owner: &WeakHandle) -> bool {
        self.0.contains_key(&owner.id())
    }

    /// Frees the slots of all owners but these.
    pub fn keep_only(&mut self, owners: &HashSet<usize>) {
        self.0.retain(|id, (owner, _)| owners.contains(id) && owner.upgrade().is_some());
    }
}
