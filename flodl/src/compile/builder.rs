//! Turns planned programs into loaded kernels, on the caller's thread or on a few others.

use std::cell::{Cell, RefCell};
use std::num::NonZero;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use async_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::machine::{Kernels, Loader};
use crate::error::{ErrorKind, Result, Site};
use crate::fusion::program::{Kind, Program};
use crate::fusion::{Code, Fusion, KernelSet, NoTrials, Target};
use crate::raw::exit;

/// Compiling takes about twice as long as recording, so this many threads keep up with the caller.
const MOST_THREADS: usize = 3;

/// A program with its kernels loaded.
pub(super) type Built = (Code, Box<dyn Kernels>);

/// A program that another thread is compiling.
pub(super) struct Build(Receiver<Result<Built>>);

impl Build {
    /// Waits for the build. `None` if it failed; building again on the caller's thread then gives the error.
    pub fn finish(self) -> Option<Built> {
        self.0.recv_blocking().ok()?.ok()
    }
}

type Task = Box<dyn FnOnce() + Send>;

pub(super) struct Builder {
    shared: Arc<Shared>,
    has_fused: Cell<bool>,
    tasks: (Sender<Task>, Receiver<Task>),
    threads: RefCell<Vec<JoinHandle<()>>>,
}

/// What the step's builds have in common, on whichever thread.
struct Shared {
    loader: Loader,
    fused: KernelSet,
    dropouts: KernelSet,
    /// One build at a time compiles, on all cores. The others then find most of their kernels loaded.
    turn: Mutex<()>,
}

impl Builder {
    pub fn new(loader: Loader) -> Self {
        let (fused, dropouts, turn) = Default::default();
        let shared = Arc::new(Shared { loader, fused, dropouts, turn });
        Self {
            shared,
            has_fused: Cell::new(false),
            tasks: async_channel::unbounded(),
            threads: RefCell::default(),
        }
    }

    /// `shares` says whether kernels are to serve other shapes too, at a little cost in speed.
    pub fn build(&self, code: Code, shares: bool, site: Site) -> Result<Built> {
        let own = KernelSet::default();
        let kernels = match code.fusion {
            // The first program always uses the shared set: its sizes are literals anyway, and later programs
            // generalise its kernels.
            Fusion::On if !self.has_fused.replace(true) || shares => &self.shared.fused,
            Fusion::On => &own,
            _ => &self.shared.dropouts,
        };
        self.shared.build(code, kernels, site)
    }

    /// Fuses and builds on another thread, with no limit on memory. `None` for a program with convolutions, since
    /// cuDNN's cache of algorithms is per thread.
    pub fn start(&self, program: &Arc<Program>, target: Target, site: Site) -> Option<Build> {
        if program.calls().any(|call| matches!(call.kind(), Kind::Convolution(_))) {
            return None;
        }
        self.add_thread();
        (!self.threads.borrow().is_empty()).then_some(())?;
        self.has_fused.set(true);
        let (program, shared, (sender, receiver)) =
            (program.clone(), self.shared.clone(), async_channel::bounded(1));
        let task = move || {
            if !sender.is_closed() {
                let code = Code::new(
                    Program::clone(&program),
                    Fusion::On,
                    target,
                    usize::MAX,
                    &mut NoTrials,
                );
                let _no_exit = exit::postpone();
                let _ = sender.try_send(shared.build(code, &shared.fused, site));
            }
        };
        self.tasks.0.try_send(Box::new(task)).ok().map(|()| Build(receiver))
    }

    fn add_thread(&self) {
        let (mut threads, tasks) = (self.threads.borrow_mut(), self.tasks.1.clone());
        if threads.len() < MOST_THREADS
            && threads.len() < thread::available_parallelism().map_or(1, NonZero::get)
        {
            exit::guard_present_state();
            // A task that panics has dropped its sender, and the thread must go on to the others.
            let work = move || {
                std::iter::from_fn(|| tasks.recv_blocking().ok()).for_each(|task| {
                    drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(task)))
                })
            };
            threads.extend(thread::Builder::new().name("flodl-compiler".to_owned()).spawn(work));
        }
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        self.tasks.0.close();
        self.threads.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn build(&self, code: Code, kernels: &KernelSet, site: Site) -> Result<Built> {
        let code = code.with_kernels(kernels).map_err(|why| site.error(ErrorKind::Compile, why))?;
        let _turn = (!code.launches.is_empty()).then(|| self.turn.lock());
        let kernels = (self.loader)(&code, site)?;
        Ok((code, kernels))
    }
}
