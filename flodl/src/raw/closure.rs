//! Rust closures inside the backward pass: hooks, custom functions and stand-ins for saved tensors.
//!
//! Only this thread's tensors lead to a closure and passes run on the calling thread, so a closure
//! is called and dropped where it was made.

use super::hook;
use std::cell::RefCell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use flodl_sys::{flodl_closure, flodl_packer, flodl_tensor, flodl_tensors};

use super::inspect::{self, Callee, Operation};
use super::status::check;
use super::{Handle, Owned, ToValue, callback, library, loaded, slice};
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;

/// It is given tensors, and fills in its results, which are `None` at first.
pub type Closure = Box<dyn Fn(&[Option<Handle>], &mut [Option<Handle>]) -> Result<()>>;

/// The shim must be given the result, and then owns it.
pub(super) fn export(closure: Closure) -> flodl_closure {
    unsafe extern "C" fn call(
        context: *mut c_void,
        given: *const *mut flodl_tensor,
        count: usize,
        results: *mut *mut flodl_tensor,
        result_count: usize,
    ) -> bool {
        // SAFETY: the context is the box below. A handle is a pointer and `None` a null one, and
        // the shim lends the first list and takes what is put in the second.
        let (closure, given, results) = unsafe {
            let results = match result_count {
                0 => &mut [],
                _ => std::slice::from_raw_parts_mut(results.cast(), result_count),
            };
            (&*context.cast::<Closure>(), slice(given.cast(), count), results)
        };
        hook::nested(|| callback::run(|| closure(given, results)))
    }

    unsafe extern "C" fn release(context: *mut c_void) {
        // SAFETY: the context is the box below, and this is the shim's last use of it.
        let closure = unsafe { Box::from_raw(context.cast::<Closure>()) };
        // A C++ destructor has no way to pass a panic on.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(closure)));
    }

    flodl_closure { context: Box::into_raw(Box::new(closure)).cast(), call, drop: release }
}

impl Handle {
    /// Has `hook` called after each node of this tensor's history whose number is `first` or more. The hook is given
    /// the gradients that the node produced, then the gradients that the node received. It has a result slot for each
    /// produced gradient, which is ignored.
    pub fn hook_nodes(&self, first: u64, hook: Closure, site: Site) -> Result<()> {
        // SAFETY: the tensor is alive.
        unsafe { check((loaded().hook_nodes)(self.as_ptr(), first, &export(hook)), site) }
    }

    /// The hook is given the gradient, if there is one, and its one result replaces that.
    pub fn add_hook(&self, hook: Closure, site: Site) -> Result<u32> {
        let mut id = 0;
        // SAFETY: the tensor is alive.
        unsafe { check((loaded().add_hook)(self.as_ptr(), &export(hook), &mut id), site) }?;
        Ok(id)
    }

    /// A leaf's one hook for when a pass has added to its gradient. It must not replace itself.
    pub fn set_arrival_hook(&self, hook: Option<Closure>, site: Site) -> Result<()> {
        let hook = hook.map(export);
        let hook = hook.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the tensor is alive.
        unsafe { check((loaded().set_arrival_hook)(self.as_ptr(), hook), site) }
    }

    pub fn remove_hook(&self, id: u32, site: Site) -> Result<()> {
        // SAFETY: the tensor is alive, and libtorch checks the number.
        unsafe { check((loaded().remove_hook)(self.as_ptr(), id), site) }
    }
}

/// Returns the outputs with `backward` as their autograd node. `backward` is given the outputs' gradients and then the
/// saved tensors, and has a result for each input.
pub fn record_function(
    [inputs, outputs, saved]: [&[Handle]; 3],
    backward: Closure,
    site: Site,
) -> Result<Vec<Handle>> {
    let list = |list: &[Handle]| flodl_tensors { items: list.as_ptr().cast(), count: list.len() };
    let record = library(site)?.core.record_function;
    let (mut backward, mut recorded) = (Some(backward), Vec::new());
    let run = &mut || {
        let Some(backward) = backward.take() else { return Ok(Vec::new()) };
        let mut slots: Vec<Option<Handle>> = vec![None; outputs.len()];
        let out = slots.as_mut_ptr().cast();
        hook::enter(site);
        // SAFETY: a handle is a pointer and `None` a null one, and there is room for each output.
        unsafe {
            check(record(list(inputs), list(outputs), list(saved), &export(backward), out), site)
        }?;
        recorded.extend(slots.into_iter().flatten());
        Ok(recorded.iter().cloned().map(Owned::Tensor).collect())
    };
    let args = Vec::from_iter(outputs.iter().map(Handle::to_value));
    inspect::around(Operation { callee: Callee::Function, args: &args, site }, run)?;
    Ok(recorded)
}

/// Is shown a tensor that is being saved for the backward pass, and makes a closure whose one result
/// stands in for it then.
pub type Packer = Rc<dyn Fn(&Handle) -> Result<Closure>>;

thread_local! {
    static PACKER: RefCell<Option<Packer>> = const { RefCell::new(None) };
}

pub fn current_packer() -> Option<Packer> {
    PACKER.with_borrow(Clone::clone)
}

/// Runs `body` with this packer in place of any other.
pub fn with_packer<R>(packer: Packer, site: Site, body: impl FnOnce() -> R) -> Result<R> {
    unsafe extern "C" fn pack(tensor: *mut flodl_tensor, out: *mut flodl_closure) -> bool {
        let pack = || {
            let packer = current_packer().expect("the shim was told of one");
            // SAFETY: a handle is a pointer. The shim lends one, and has room for a closure.
            unsafe { out.write(export(packer(&*(&raw const tensor).cast())?)) };
            Ok(())
        };
        hook::nested(|| callback::run(pack))
    }

    let set_packer = library(site)?.core.set_packer;
    let replace = |packer: Option<Packer>| {
        // SAFETY: `pack` keeps the contract of `flodl_packer`.
        unsafe { set_packer(packer.is_some().then_some(pack as flodl_packer)) };
        PACKER.replace(packer)
    };
    let mut outer = replace(Some(packer));
    let _back = OnDrop(|| drop(replace(outer.take())));
    Ok(body())
}
