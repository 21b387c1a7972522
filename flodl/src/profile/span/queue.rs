//! Spans whose events the GPU has not reached yet, and who is to be told of them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::Path;
use crate::Device;
use crate::error::{Result, Site, ensure};
use crate::raw::cuda::{EventHandle, Gpu, StreamId};

/// With this many waiting, later spans go without a time on the GPU. Waiting for it would change
/// what is measured.
const MOST_PENDING: usize = 8192;

/// A timed event that goes back to its thread's pool.
pub(in crate::profile) struct Stamp(Option<EventHandle>);

impl Stamp {
    pub fn unrecorded(gpu: Gpu, site: Site) -> Result<Rc<Self>> {
        let pooled = POOL
            .try_with(|pool| pool.borrow_mut().pop())
            .ok()
            .flatten()
            .filter(|event| event.gpu() == gpu);
        Ok(Rc::new(Self(Some(
            pooled.map_or_else(|| EventHandle::new(gpu, true, false, site), Ok)?,
        ))))
    }

    pub fn now(stream: StreamId, site: Site) -> Result<Rc<Self>> {
        let stamp = Self::unrecorded(stream.gpu(), site)?;
        stamp.event().stamp(stream, site).map(|()| stamp)
    }

    pub fn event(&self) -> &EventHandle {
        self.0.as_ref().expect("it is taken only when the stamp is dropped")
    }

    /// The time from this event to `later`, or zero if `later` came first. The GPU must have passed both.
    pub fn until(&self, later: &Self, site: Site) -> Result<Duration> {
        let milliseconds = self.event().milliseconds_until(later.event(), site)?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        let _ = POOL.try_with(|pool| pool.borrow_mut().extend(self.0.take()));
    }
}

/// Where a span lies in a stream.
pub(in crate::profile) struct Bounds {
    pub stream: StreamId,
    pub first: Rc<Stamp>,
    pub last: Rc<Stamp>,
}

/// A span that has ended, on the GPU too.
pub(in crate::profile) struct Finished {
    pub path: Path,
    /// None in a replay.
    pub host: Option<Duration>,
    pub bounds: Option<Bounds>,
}

pub(in crate::profile) trait Listener {
    fn hear(&mut self, span: &Finished, site: Site) -> Result<()>;
}

/// The listeners that were registered when a span began.
pub(super) type Listeners = Vec<Weak<RefCell<dyn Listener>>>;

#[derive(Default)]
struct Queue {
    gpu: Option<Gpu>,
    listeners: Listeners,
    pending: VecDeque<(Listeners, Finished)>,
}

thread_local! {
    static QUEUE: RefCell<Queue> = RefCell::default();
    static POOL: RefCell<Vec<EventHandle>> = const { RefCell::new(Vec::new()) };
}

/// Tells a listener of this thread's spans until it is dropped.
pub(in crate::profile) struct Listening<L>(pub Rc<RefCell<L>>);

impl<L: Listener + 'static> Listening<L> {
    pub fn new(listener: L, device: Device, site: Site) -> Result<Self> {
        let gpu = device.is_cuda().then(|| Gpu::new(device, site)).transpose()?;
        let listener = Rc::new(RefCell::new(listener));
        QUEUE.with_borrow_mut(|queue| {
            let agrees = queue.listeners.is_empty() || queue.gpu == gpu;
            ensure!(agrees, site, Device, "this thread's spans are being timed on another device");
            queue.gpu = gpu;
            queue.listeners.push(Rc::<RefCell<L>>::downgrade(&listener));
            Ok(Self(listener))
        })
    }
}

impl<L> Drop for Listening<L> {
    fn drop(&mut self) {
        let _ = QUEUE.try_with(|queue| {
            let mut queue = queue.borrow_mut();
            queue.listeners.retain(|other| !std::ptr::addr_eq(other.as_ptr(), Rc::as_ptr(&self.0)));
            if queue.listeners.is_empty() {
                *queue = Queue::default();
            }
        });
    }
}

pub(super) fn has_listeners() -> bool {
    QUEUE.try_with(|queue| !queue.borrow().listeners.is_empty()) == Ok(true)
        && super::OPEN.try_with(|_| ()).is_ok()
}

pub(super) fn listeners() -> Listeners {
    QUEUE.with_borrow(|queue| queue.listeners.clone())
}

/// The listeners' GPU, if there is one and this many more spans can wait for it.
pub(super) fn gpu_with_room(spans: usize, site: Site) -> Result<Option<Gpu>> {
    deliver(false, site)?;
    Ok(QUEUE.with_borrow(|queue| queue.gpu.filter(|_| queue.pending.len() + spans <= MOST_PENDING)))
}

pub(super) fn push(
    listeners: Listeners,
    path: Path,
    host: Option<Duration>,
    bounds: Option<Bounds>,
    site: Site,
) -> Result<()> {
    let span = Finished { path, host, bounds };
    if span.bounds.is_none() {
        return tell(&listeners, &span, site);
    }
    QUEUE.with_borrow_mut(|queue| queue.pending.push_back((listeners, span)));
    Ok(())
}

/// Tells of the spans that the GPU has passed, or waits until that is all of them.
pub(in crate::profile) fn deliver(wait: bool, site: Site) -> Result<()> {
    let deliver = |queue: &RefCell<Queue>| {
        let mut queue = queue.borrow_mut();
        while let Some((listeners, span)) = queue.pending.front() {
            match span.bounds.as_ref().map(|bounds| bounds.last.event()) {
                Some(last) if wait => last.synchronize(site)?,
                Some(last) if !last.peek(site)? => break,
                _ => {}
            }
            tell(listeners, span, site)?;
            queue.pending.pop_front();
        }
        Ok(())
    };
    // A thread that is ending may have lost its queue already.
    QUEUE.try_with(deliver).unwrap_or(Ok(()))
}

fn tell(listeners: &Listeners, span: &Finished, site: Site) -> Result<()> {
    listeners
        .iter()
        .filter_map(Weak::upgrade)
        .try_for_each(|listener| listener.borrow_mut().hear(span, site))
}
