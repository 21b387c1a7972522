//! The hook through which anomaly mode and export see each operation as the user called it, above autograd.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{OpInfo, Owned, Value, loaded};
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;

/// Something that gives or writes tensors, and may add nodes to the autograd graph.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub callee: Callee<'a>,
    pub args: &'a [Value<'a>],
    pub site: Site,
}

#[derive(Clone, Copy)]
pub enum Callee<'a> {
    Operator(&'a OpInfo),
    /// The arguments are the outputs of a custom function's `forward`. The results are those with a history.
    Function,
    /// The one argument is filled from Rust's memory.
    CopyFromHost,
}

impl<'a> Operation<'a> {
    pub fn op(&self) -> Option<&'a OpInfo> {
        if let Callee::Operator(op) = self.callee { Some(op) } else { None }
    }
}

pub trait Inspector {
    /// It must call `run` once, which gives the results. Its own operations are not inspected.
    fn inspect(&self, operation: Operation<'_>, run: Run<'_>) -> Result<()>;
}

pub type Run<'a> = &'a mut dyn FnMut() -> Result<Vec<Owned>>;

thread_local! {
    static INSPECTOR: RefCell<Option<Rc<dyn Inspector>>> = const { RefCell::new(None) };
    static IS_ON: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn is_on() -> bool {
    IS_ON.get()
}

/// Runs `body` with this inspector in place of any other.
pub fn with_inspector<R>(inspector: Option<Rc<dyn Inspector>>, body: impl FnOnce() -> R) -> R {
    let replace = |inspector: Option<Rc<dyn Inspector>>| {
        IS_ON.set(inspector.is_some());
        INSPECTOR.replace(inspector)
    };
    let mut outer = replace(inspector);
    let _back = OnDrop(|| drop(replace(outer.take())));
    body()
}

/// Runs operations whose NaNs and infinities are no fault, such as those that only show a tensor.
pub fn uninspected<R>(body: impl FnOnce() -> R) -> R {
    if is_on() { with_inspector(None, body) } else { body() }
}

#[cold]
pub(super) fn around(operation: Operation<'_>, run: Run<'_>) -> Result<()> {
    match is_on().then(|| INSPECTOR.with_borrow(Clone::clone)).flatten() {
        Some(inspector) => with_inspector(None, || inspector.inspect(operation, run)),
        None => run().map(drop),
    }
}

/// The number that this thread's next autograd node gets.
pub fn next_node() -> u64 {
    // SAFETY: it only reads a counter.
    unsafe { (loaded().next_node)() }
}

/// The number of the node that this thread is running, unless that only adds to a leaf's gradient.
pub fn running_node() -> Option<u64> {
    // SAFETY: it only reads a variable of this thread.
    Some(unsafe { (loaded().running_node)() }).filter(|&number| number != u64::MAX)
}
