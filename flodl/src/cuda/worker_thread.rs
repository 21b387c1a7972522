//! A worker's own thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use async_channel::Receiver;

use super::reply::Responder;
use super::{Completion, CudaStream};
use crate::error::{Error, ErrorKind, Result, Site};
use crate::raw::exit;

/// Runs a job and sends its reply.
pub(super) type Job<S> = Box<dyn FnOnce(&mut S, &mut WorkerThread) + Send>;

/// What the thread has besides the user's state.
pub(super) struct WorkerThread {
    stream: Option<CudaStream>,
    cancels_on_drop: bool,
    fault: Option<Error>,
}

impl WorkerThread {
    pub fn new(stream: Option<CudaStream>, cancels_on_drop: bool) -> Self {
        Self { stream, cancels_on_drop, fault: None }
    }

    pub fn serve<S>(
        mut self,
        build: impl FnOnce() -> Result<S>,
        started: Responder<()>,
        inbox: &Receiver<Job<S>>,
        site: Site,
    ) {
        let mut state = None;
        self.answer(started, site, || {
            state = Some(build()?);
            exit::guard_present_state();
            Ok(())
        });
        let Some(mut state) = state else { return };
        let mut first = true;
        while let Ok(job) = inbox.recv_blocking() {
            // Dropping a result that nobody waits for runs the user's code too.
            let _ = catch_unwind(AssertUnwindSafe(|| job(&mut state, &mut self)));
            // The first job starts libraries, such as cuBLAS, that building did not.
            if std::mem::take(&mut first) {
                exit::guard_present_state();
            }
        }
        let _running = exit::postpone();
        drop(state);
    }

    pub fn answer<R>(
        &mut self,
        responder: Responder<R>,
        site: Site,
        job: impl FnOnce() -> Result<R>,
    ) {
        let _running = exit::postpone();
        if self.cancels_on_drop && responder.is_abandoned() {
            return;
        }
        if let Some(fault) = &self.fault {
            return responder.send(Err(fault.clone()), Completion::new(Ok(None), site));
        }
        let job = || {
            catch_unwind(AssertUnwindSafe(job))
                .unwrap_or_else(|panic| Err(site.panicked("the job", &*panic)))
        };
        let (result, end) = match &self.stream {
            None => (job(), Ok(None)),
            // One stream needs no tracking of tensors. A job that uses another switches that on.
            Some(CudaStream { id, .. }) => {
                let result = id.gpu().make_current(site).and_then(|()| id.scope(site, job)?);
                (result, id.new_event(site).map(|end| Some(Arc::new(end))))
            }
        };
        self.fault =
            end.as_ref().err().filter(|error| error.kind() == ErrorKind::DeviceFault).cloned();
        responder.send(result, Completion::new(end, site));
    }
}
