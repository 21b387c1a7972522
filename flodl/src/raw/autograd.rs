//! A tensor's gradient, and the backward pass.

use super::hook;
use std::cell::Cell;
use std::ptr;

use flodl_sys::{Status, flodl_pass};

use super::failure::Failure;
use super::gpu::race;
use super::status::check;
use super::{Handle, ToValue, loaded, thread_log};
use crate::error::{Result, Site, ensure};
use crate::on_drop::OnDrop;

impl Handle {
    pub fn set_requires_grad(&self, required: bool, site: Site) -> Result<()> {
        // SAFETY: the tensor is alive.
        unsafe { check((loaded().set_requires_grad)(self.as_ptr(), required), site) }
    }

    /// libtorch cannot tell for a view whose base was wrongly changed in place. That is no leaf.
    pub fn is_leaf(&self) -> bool {
        let mut leaf = false;
        // SAFETY: the tensor is alive.
        unsafe { Failure::take((loaded().is_leaf)(self.as_ptr(), &mut leaf)) };
        leaf
    }

    pub fn grad(&self) -> Option<Self> {
        // SAFETY: the tensor is alive, and the shim returns a count or null.
        unsafe { Self::adopt((loaded().grad)(self.as_ptr())) }
    }

    /// The tensor to which a view passes its gradient on.
    pub fn view_base(&self) -> Option<Self> {
        // SAFETY: the tensor is alive, and the shim returns a count or null.
        unsafe { Self::adopt((loaded().view_base)(self.as_ptr())) }
    }

    /// The gradient must have this tensor's shape, dtype and device.
    pub fn set_grad(&self, grad: Option<&Self>, site: Site) -> Result<()> {
        let grad = grad.map_or(ptr::null_mut(), Self::as_ptr);
        // SAFETY: both tensors are alive.
        unsafe { check((loaded().set_grad)(self.as_ptr(), grad), site) }
    }

    /// Counts a write that libtorch did not, so that a backward pass that needs the old values fails.
    pub fn note_write(&self, site: Site) -> Result<()> {
        // SAFETY: the tensor is alive.
        unsafe { check((loaded().note_write)(self.as_ptr()), site) }
    }

    pub fn retain_grad(&self, site: Site) -> Result<()> {
        // SAFETY: the tensor is alive.
        unsafe { check((loaded().retain_grad)(self.as_ptr()), site) }
    }
}

/// libtorch hands a pass that is nested more than 60 deep to another thread, where closures that
/// hold tensors must not run.
const DEEPEST: u32 = 32;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// A backward pass from one tensor.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub root: &'a Handle,
    pub gradient: Option<&'a Handle>,
    pub retain_graph: bool,
    pub create_graph: bool,
}

impl Pass<'_> {
    /// Whether this thread is inside one.
    pub fn is_running() -> bool {
        DEPTH.get() > 0
    }

    /// Adds to the gradients of the leaves.
    pub fn accumulate(self, site: Site) -> Result<()> {
        // SAFETY: the pass's tensors are alive.
        self.run(site, |pass| unsafe { (loaded().backward)(pass) })
    }

    /// The gradient of each input that the root depends on.
    pub fn differentiate(self, inputs: &[Handle], site: Site) -> Result<Vec<Option<Handle>>> {
        let mut gradients = vec![None; inputs.len()];
        let out = gradients.as_mut_ptr().cast();
        // SAFETY: a handle is a pointer and `None` a null one, and each list has that length.
        self.run(site, |pass| unsafe {
            (loaded().differentiate)(pass, inputs.as_ptr().cast(), inputs.len(), out)
        })?;
        Ok(gradients)
    }

    fn run(self, site: Site, call: impl FnOnce(&flodl_pass) -> Status) -> Result<()> {
        let Self { root, gradient, retain_graph, create_graph } = self;
        let depth = DEPTH.get();
        ensure!(depth < DEEPEST, site, Autograd, "backward passes are nested {DEEPEST} deep");
        DEPTH.set(depth + 1);
        let _done = OnDrop(|| DEPTH.set(depth));
        let seed = gradient.map_or(ptr::null_mut(), Handle::as_ptr);
        let pass = flodl_pass { root: root.as_ptr(), gradient: seed, retain_graph, create_graph };
        hook::enter(site);
        // SAFETY: the status comes straight from the shim.
        let run = || unsafe { Failure::take(call(&pass)) };
        match race::around_backward(root, site, || thread_log::around(site.op, false, site, run))? {
            None => Ok(()),
            Some(failure) => Err(failure.into_error(site, &[root.to_value(), gradient.to_value()])),
        }
    }
}
