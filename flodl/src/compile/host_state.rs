//! What a step depends on and changes besides the elements of tensors: layers' modes, which
//! parameters are frozen, where tensors' memory is, and which tensor is whose gradient.
//!
//! A replay runs none of the user's code, so these are checked before it and set after it.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::error::{Result, Site};
use crate::raw::{Facts, Handle, WeakHandle};
use crate::tensor::Tensor;

type Flag = Rc<Cell<bool>>;

/// A tensor from outside the step, as it was when the step first touched it.
struct Watched {
    /// Weak, so that we see when the user drops it.
    tensor: WeakHandle,
    facts: Facts,
    had_grad: bool,
    /// Its gradient, or its lack of one, affects the step.
    grad_read: bool,
    grad_replaced: bool,
}

impl Watched {
    /// The backward pass sets a missing gradient with no event, and would have added to one.
    fn notice_new_grad(&mut self, tensor: &Handle) {
        self.grad_read |= !self.grad_replaced && !self.had_grad && tensor.grad().is_some();
    }
}

#[derive(Default)]
pub(super) struct HostState {
    flags: Vec<(Flag, bool)>,
    tensors: Vec<Watched>,
    /// From a tensor's identity to its place in `tensors`, while recording.
    places: HashMap<usize, usize>,
}

/// Recording.
impl HostState {
    pub fn watch_flag(&mut self, flag: &Flag) {
        if !self.flags.iter().any(|(known, _)| Rc::ptr_eq(known, flag)) {
            self.flags.push((flag.clone(), flag.get()));
        }
    }

    /// Returns whether the tensor is new here.
    pub fn watch(&mut self, tensor: &Handle) -> bool {
        let place = *self.places.entry(tensor.id()).or_insert(self.tensors.len());
        let is_new = place == self.tensors.len();
        if is_new {
            self.tensors.push(Watched {
                tensor: WeakHandle::new(tensor),
                facts: tensor.facts(),
                had_grad: tensor.grad().is_some(),
                grad_read: false,
                grad_replaced: false,
            });
        }
        is_new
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

    /// Ends the recording. Tensors that are gone by now were the step's own views.
    pub fn finish(&mut self) {
        self.places = HashMap::new();
        self.tensors.retain_mut(|watched| {
            watched.tensor.upgrade().inspect(|tensor| watched.notice_new_grad(tensor)).is_some()
        });
    }
}

/// Checking and restoring.
impl HostState {
    fn living(&self) -> impl Iterator<Item = (&Watched, Handle)> {
        self.tensors.iter().filter_map(|watched| Some((watched, watched.tensor.upgrade()?)))
    }

    /// The tensors from outside the step that are still alive.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor> {
        self.living().map(|(_, tensor)| Tensor(tensor))
    }

    /// Those of them whose earlier gradients matter to the step.
    pub fn gradient_readers(&self) -> impl Iterator<Item = Tensor> {
        self.living().filter(|(watched, _)| watched.grad_read).map(|(_, tensor)| Tensor(tensor))
    }

    /// Whether modes, freezing and the presence of gradients are as the step found them. These
    /// come and go, so each setting deserves a graph.
    pub fn applies(&self) -> bool {
        self.flags.iter().all(|(flag, value)| flag.get() == *value)
            && self.living().all(|(watched, tensor)| {
                tensor.facts().requires_grad == watched.facts.requires_grad
                    && (!watched.grad_read || tensor.grad().is_some() == watched.had_grad)
            })
    }

    /// Whether every tensor is alive, where it was and with the same hooks. If not, a graph is of no more use.
    pub fn is_intact(&self) -> bool {
        self.tensors.iter().all(|Watched { tensor, facts: then, .. }| {
            tensor.upgrade().map(|tensor| tensor.facts()).is_some_and(|now| {
                (now.storage, now.address, now.hook_changes)
 == (then.storage, then.address, then.hook_changes)
                    // A graph holds the value of a number on the host, not its address.
                    && (now.device.is_cuda() || now.version == then.version)
            })
        })
    }

    /// The present state, with only the gradients that the step concerns.
    pub fn snapshot(&self) -> Snapshot {
        let tensors = self.living().map(|(watched, tensor)| Saved {
            tensor: WeakHandle::new(&tensor),
            requires_grad: tensor.facts().requires_grad,
            grad: (watched.grad_read || watched.grad_replaced).then(|| tensor.grad()),
        });
        Snapshot {
            flags: self.flags.iter().map(|(flag, _)| (flag.clone(), flag.get())).collect(),
            tensors: tensors.collect(),
        }
    }
}

pub(super) struct Snapshot {
    flags: Vec<(Flag, bool)>,
    tensors: Vec<Saved>,
}

struct Saved {
    tensor: WeakHandle,
    requires_grad: bool,
    grad: Option<Option<Handle>>,
}

impl Snapshot {
    pub fn grads(&self) -> impl Iterator<Item = &Handle> {
        self.tensors.iter().filter_map(|saved| saved.grad.as_ref()?.as_ref())
    }

    pub fn restore(&self, site: Site) -> Result<()> {
        self.flags.iter().for_each(|(flag, value)| flag.set(*value));
        for saved in &self.tensors {
            let Some(tensor) = saved.tensor.upgrade() else { continue };
            if tensor.facts().requires_grad != saved.requires_grad {
                tensor.set_requires_grad(saved.requires_grad, site)?;
            }
            if let Some(grad) = &saved.grad {
                tensor.set_grad(grad.as_ref(), site)?;
            }
        }
        Ok(())
    }
}
