//! The hook that gives a tensor its values just before an operator needs them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Value;
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;

pub trait Supplier {
    /// Called with each operator's arguments before it runs, except for operators that a supplier itself calls.
    fn supply(&self, args: &[Value<'_>], site: Site) -> Result<()>;
}

thread_local! {
    static SUPPLIERS: RefCell<Vec<Rc<dyn Supplier>>> = const { RefCell::new(Vec::new()) };
    static IS_ON: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with this supplier beside any others.
pub fn with_supplier<R>(supplier: Rc<dyn Supplier>, body: impl FnOnce() -> R) -> R {
    SUPPLIERS.with_borrow_mut(|all| all.push(supplier));
    let _gone = OnDrop(|| drop(SUPPLIERS.with_borrow_mut(Vec::pop)));
    switched(true, body)
}

/// Runs operations that no supplier is shown.
pub fn unsupplied<R>(body: impl FnOnce() -> R) -> R {
    switched(false, body)
}

fn switched<R>(is_on: bool, body: impl FnOnce() -> R) -> R {
    let outer = IS_ON.replace(is_on);
    let _back = OnDrop(|| IS_ON.set(outer));
    body()
}

#[inline]
pub(super) fn before(args: &[Value<'_>], site: Site) -> Result<()> {
    if !IS_ON.get() {
        return Ok(());
    }
    let all = SUPPLIERS.with_borrow(Clone::clone);
    unsupplied(|| all.iter().try_for_each(|supplier| supplier.supply(args, site)))
}
