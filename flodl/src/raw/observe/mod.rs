//! How higher floors watch what a thread does.
//!
//! An observer sees every operator below autograd, so the backward pass too, and is told of the host-side
//! state that the thread reads and changes. It may refuse an operator, or answer it. A thread with no observer
//! pays a few reads for each call.

mod epoch;
mod event;

pub use epoch::{note_new_state, state_epoch};
pub use event::{Answer, Event, ReplayHook, StreamEvent};

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{library, profiler};
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;

pub trait Observer {
    /// An error stops the call that caused the event, and becomes its error.
    fn see(&mut self, site: Site, event: Event<'_>) -> Result<()>;

    /// Whether it only measures, so that the program must do just what it would unobserved.
    fn is_passive(&self) -> bool {
        false
    }
}

thread_local! {
    /// There are observers.
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
    /// An observer is at work.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    static OBSERVERS: RefCell<Vec<Rc<RefCell<dyn Observer>>>> = const { RefCell::new(Vec::new()) };
}

/// Shows this thread's events to an observer until it is dropped.
pub struct Watch(Rc<RefCell<dyn Observer>>);

impl Watch {
    pub fn new(observer: Rc<RefCell<dyn Observer>>, site: Site) -> Result<Self> {
        library(site)?;
        OBSERVERS.with_borrow_mut(|observers| observers.push(observer.clone()));
        ACTIVE.set(true);
        Ok(Self(observer))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let others = OBSERVERS.try_with(|observers| {
            let mut observers = observers.borrow_mut();
            observers.retain(|observer| !Rc::ptr_eq(observer, &self.0));
            !observers.is_empty()
        });
        ACTIVE.set(others == Ok(true));
    }
}

/// Whether an observer answers this thread's operators on a device, and will have them run later.
#[inline]
pub fn is_deferring() -> bool {
    DEFERRING.get()
}

pub fn set_deferring(on: bool) {
    DEFERRING.set(on);
}

/// Runs `body`, which makes state that later steps go on using, such as an optimizer's. A step that is
/// being recorded runs it at once where it can, and so records the same as its next call will.
pub fn setting_up<R>(site: Site, body: impl FnOnce() -> Result<R>) -> Result<R> {
    report(site, Event::Setup(true))?;
    let _done = OnDrop(|| drop(report(site, Event::Setup(false))));
    body()
}

#[inline]
pub(super) fn has_observers() -> bool {
    ACTIVE.get()
}

/// Whether this thread has an observer that is not passive, as it does while a compiled step records.
pub fn is_recording() -> bool {
    let is_passive = |observer: &Rc<RefCell<dyn Observer>>| {
        observer.try_borrow().is_ok_and(|own| own.is_passive())
    };
    has_observers() && !OBSERVERS.with_borrow(|observers| observers.iter().all(is_passive))
}

#[inline]
pub fn report(site: Site, event: Event<'_>) -> Result<()> {
    if let Event::HostWork(_) = event {
        profiler::note_call(site);
    }
    if ACTIVE.get() && !INSIDE.get() { broadcast(site, event) } else { Ok(()) }
}

/// For events that no observer refuses.
#[track_caller]
pub fn mention(event: Event<'_>) {
    let _ = report(Site::here("read"), event);
}

fn broadcast(site: Site, event: Event<'_>) -> Result<()> {
    unseen(|| {
        OBSERVERS.with_borrow(|observers| {
            observers.iter().try_for_each(|observer| observer.borrow_mut().see(site, event))
        })
    })
}

/// Hides `body` from the observers, as their own work is.
pub fn unseen<R>(body: impl FnOnce() -> R) -> R {
    let outer = INSIDE.replace(true);
    let _resume = OnDrop(|| INSIDE.set(outer));
    body()
}

#[cfg(test)]
mod tests {
    use std::panic;

    use super::*;
    use crate::error::{Error, ErrorKind};
    use crate::raw::switch::Switch;
    use crate::raw::{Handle, Pass, aten};

    struct OnCall<F>(F);

    impl<F: FnMut(&str) -> Result<()>> Observer for OnCall<F> {
        fn see(&mut self, _: Site, event: Event<'_>) -> Result<()> {
            if let Event::Call(op, ..) = event { (self.0)(op.name()) } else { Ok(()) }
        }
    }

    fn watch(on_call: impl FnMut(&str) -> Result<()> + 'static) -> Result<Watch> {
        Watch::new(Rc::new(RefCell::new(OnCall(on_call))), Site::here("test"))
    }

    fn ones() -> Result<Handle> {
        aten!("ones", [3_usize])
    }

    #[test]
    fn the_backward_pass_is_seen_and_nothing_after_the_watch() -> Result<()> {
        let x = ones()?;
        x.set_requires_grad(true, Site::here("test"))?;
        let seen = Rc::new(RefCell::new(Vec::new()));
        let log = seen.clone();
        let watching = watch(move |name| {
            log.borrow_mut().push(name.to_owned());
            Ok(())
        })?;
        let y: Handle = aten!("tanh", x)?;
        let pass = Pass { root: &y, gradient: Some(&y), retain_graph: false, create_graph: false };
        pass.accumulate(Site::here("test"))?;
        drop(watching);
        ones()?;
        assert_eq!(seen.borrow()[0], "tanh");
        assert!(seen.borrow().contains(&"tanh_backward".to_owned()), "{seen:?}");
        assert!(!seen.borrow().contains(&"ones".to_owned()), "{seen:?}");
        Ok(())
    }

    #[test]
    fn inference_mode_shows_the_same_operators() -> Result<()> {
        let _modes = [Switch::Inference.hold(true), Switch::Grad.hold(false)];
        let x = ones()?;
        let _watching = watch(|name| Err(Error::new(ErrorKind::Other, "observer", name)))?;
        let product: Result<Handle> = aten!("matmul", x, x);
        assert_eq!(product.err().unwrap().message(), "dot");
        Ok(())
    }

    #[test]
    fn a_refusal_becomes_the_error_of_the_call() -> Result<()> {
        let _watching = watch(|_| Err(Error::new(ErrorKind::NotReady, "observer", "not now")))?;
        assert_eq!(ones().err().map(|error| error.kind()), Some(ErrorKind::NotReady));
        Ok(())
    }

    #[test]
    fn a_panic_resumes_once_libtorch_has_returned() -> Result<()> {
        let watching = watch(|_| panic::resume_unwind(Box::new(7_u8)))?;
        let payload = panic::catch_unwind(|| ones().is_ok()).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&7_u8));
        drop(watching);
        assert_eq!(ones()?.sizes(), [3]);
        Ok(())
    }
}
