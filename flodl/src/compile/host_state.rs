//! What a step depends on and changes besides the elements of tensors: layers' modes, which
//! parameters are frozen or have gradients, and where tensors' memory is.
//!
//! A replay runs none of the user's code, so these are checked before it and set after it.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::HashMap;

use crate::error::{Result, Site};
use crate::raw::{Form, Handle, Metadata, WeakHandle};

type Flag = Rc<Cell<bool>>;

/// A tensor from outside the step, as it was when the step first touched it.
struct Watched {
    /// Weak, so that we see when the user drops it.
    tensor: WeakHandle,
    then: Metadata,
    grad: Option<OldGradient>,
    /// Its gradient, or its lack of one, affects the step.
    grad_read: bool,
    grad_replaced: bool,
    /// The program has its value as a number, and not its address.
    is_constant: bool,
}

/// The form and the storage that a gradient from before the step must have for a replay to be valid.
pub(super) struct OldGradient {
    pub form: Form,
    pub place: Place,
}

pub(super) enum Place {
    Anywhere,
    /// In one storage with this tensor's gradient, as those of concatenated parameters are.
    With(WeakHandle),
    /// In the storage with this identity, which the step also reaches in another way.
    Storage(usize),
}

impl Watched {
    /// Autograd sets a missing gradient without telling the observer. It would have accumulated into an existing one,
    /// so the step depends on the gradient being absent.
    fn notice_new_grad(&mut self, tensor: &Handle) {
        self.grad_read |= !self.grad_replaced && self.grad.is_none() && tensor.grad().is_some();
    }

    fn has_its_gradient(&self, tensor: &Handle) -> bool {
        match (&self.grad, tensor.grad()) {
            (Some(OldGradient { form, place }), Some(now)) => {
                let storage = |grad: &Handle| grad.metadata().storage;
                *form == Form::of(&now)
                    && match place {
                        Place::Anywhere => true,
                        Place::With(other) => other
                            .upgrade()
                            .and_then(|other| other.grad())
                            .is_some_and(|grad| storage(&grad) == storage(&now)),
                        Place::Storage(own) => *own == storage(&now),
                    }
            }
            (then, now) => then.is_none() && now.is_none(),
        }
    }
}

/// How the current host state compares with a recorded one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fit {
    /// Modes, frozen parameters and gradients are as they were when recorded. Users switch these back and forth, so
    /// each combination gets its own variant.
    pub applies: bool,
    /// Every tensor is alive, where it was and with the same hooks. If not, the recording is of no more use.
    pub is_intact: bool,
    /// A hash of how many references each tensor has. It changes when a variable is given another tensor.
    pub holders: u64,
}

#[derive(Default)]
pub(super) struct HostState {
    /// With their values before and after the step.
    flags: Vec<(Flag, bool, bool)>,
    tensors: Vec<Watched>,
    /// From a tensor's identity to its place in `tensors`, while recording.
    places: HashMap<usize, usize>,
    /// The places of the tensors whose writes autograd counts.
    written: Vec<usize>,
    /// The indices in `tensors` of the tensors that the step freezes or unfreezes.
    toggled: Vec<usize>,
}

/// Recording.
impl HostState {
    pub fn watch_flag(&mut self, flag: &Flag) {
        if !self.flags.iter().any(|(known, ..)| Rc::ptr_eq(known, flag)) {
            self.flags.push((flag.clone(), flag.get(), flag.get()));
        }
    }

    pub fn watches(&self, tensor: &Handle) -> bool {
        self.places.contains_key(&tensor.id())
    }

    pub fn watch(&mut self, tensor: &Handle, grad: Option<OldGradient>, is_constant: bool) {
        self.places.insert(tensor.id(), self.tensors.len());
        let (then, tensor) = (tensor.metadata(), WeakHandle::new(tensor));
        self.tensors.push(Watched {
            tensor,
            then,
            grad,
            grad_read: false,
            grad_replaced: false,
            is_constant,
        });
    }

    fn watched(&mut self, id: usize) -> Option<&mut Watched> {
        self.tensors.get_mut(*self.places.get(&id)?)
    }

    /// The step asks for this tensor's gradient.
    pub fn read_grad(&mut self, id: usize) {
        if let Some(watched) = self.watched(id) {
            watched.grad_read |= !watched.grad_replaced;
        }
    }

    /// An operator uses the gradient that this tensor had before the step.
    pub fn use_old_grad(&mut self, id: usize) {
        if let Some(watched) = self.watched(id) {
            watched.grad_read = true;
        }
    }

    pub fn replace_grad(&mut self, tensor: &Handle) {
        if let Some(watched) = self.watched(tensor.id()) {
            watched.notice_new_grad(tensor);
            watched.grad_replaced = true;
        }
    }

    /// The tensors to which the step has given another gradient, or none.
    pub fn with_new_gradients(&mut self) -> Vec<Handle> {
        let each = self.tensors.iter_mut().filter_map(|watched| {
            let tensor = watched.tensor.upgrade()?;
            watched.notice_new_grad(&tensor);
            let is_new =
                watched.grad_replaced || (watched.grad.is_none() && tensor.grad().is_some());
            is_new.then_some(tensor)
        });
        each.collect()
    }

    /// `place` gets the identities of an owner and of its gradient's storage.
    pub fn place_gradients(&mut self, place: impl Fn(usize, usize) -> Place) {
        for Watched { tensor, grad, .. } in &mut self.tensors {
            if let Some(grad) = grad
                && let Place::Storage(storage) = grad.place
            {
                grad.place = place(tensor.id(), storage);
            }
        }
    }

    /// Ends the recording. Tensors that are gone by now were the step's own views.
    pub fn finish(&mut self) {
        self.places = HashMap::default();
        self.tensors.retain(|watched| watched.tensor.upgrade().is_some());
        self.flags.iter_mut().for_each(|(flag, _, after)| *after = flag.get());
        for (place, Watched { tensor, then, .. }) in self.tensors.iter().enumerate() {
            let Some(now) = tensor.upgrade().map(|tensor| tensor.metadata()) else { continue };
            self.written.extend((now.version != then.version).then_some(place));
            self.toggled.extend((now.requires_grad != then.requires_grad).then_some(place));
        }
    }
}

/// Checking and restoring.
impl HostState {
    /// The tensors from outside the step that are still alive.
    pub fn tensors(&self) -> impl Iterator<Item = Handle> {
        self.tensors.iter().filter_map(|watched| watched.tensor.upgrade())
    }

    /// The identities of the tensors whose earlier gradients matter to the step.
    pub fn gradient_readers(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().filter(|watched| watched.grad_read).map(|watched| watched.tensor.id())
    }

    pub fn fit(&self) -> Fit {
        let applies = self.flags.iter().all(|(flag, before, _)| flag.get() == *before);
        let mut fit = Fit { applies, is_intact: true, holders: 0 };
        for watched @ Watched { then, .. } in &self.tensors {
            let Some(tensor) = watched.tensor.upgrade() else {
                fit.is_intact = false;
                continue;
            };
            let now = tensor.metadata();
            fit.applies &= now.requires_grad == then.requires_grad
                && (!watched.grad_read || watched.has_its_gradient(&tensor));
            fit.is_intact &= (now.storage, now.address, now.hook_changes)
                == (then.storage, then.address, then.hook_changes)
                && (!watched.is_constant || now.version == then.version);
            fit.holders = fit.holders.wrapping_mul(31).wrapping_add(now.holders.into());
        }
        fit
    }

    /// Makes the changes that the step makes.
    pub fn apply(&self, site: Site) -> Result<()> {
        self.flags.iter().for_each(|(flag, _, after)| flag.set(*after));
        let living = |place: &usize| {
            Some((self.tensors[*place].tensor.upgrade()?, self.tensors[*place].then))
        };
        self.written
            .iter()
            .filter_map(living)
            .try_for_each(|(tensor, _)| tensor.note_write(site))?;
        let mut toggled = self.toggled.iter().filter_map(living);
        toggled.try_for_each(|(tensor, then)| tensor.set_requires_grad(!then.requires_grad, site))
    }
}
