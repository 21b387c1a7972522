//! c10d's store, its two backends, and their work.

use std::ffi::CString;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::time::Duration;
use std::{ptr, thread};

use flodl_sys::{
    self as sys, flodl_backend, flodl_collective, flodl_member, flodl_store, flodl_work,
};

use super::gpu::Gpu;
use super::status::check;
use super::{Handle, Op, ToValue, library, loaded};
use crate::error::{Result, Site};

/// A longer value in the store is cut.
const LONGEST_VALUE: usize = 2048;

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).expect("the zeros are gone")
}

pub struct Store(*mut flodl_store);

// SAFETY: `TCPStore` takes a lock for each call.
unsafe impl Send for Store {}
// SAFETY: likewise.
unsafe impl Sync for Store {}

impl Store {
    /// With a listener, which must be bound to that port, it is also the server.
    pub fn new(
        address: SocketAddr,
        listener: Option<TcpListener>,
        timeout: Duration,
        site: Site,
    ) -> Result<Self> {
        let (new, mut store) = (library(site)?.core.store_new, ptr::null_mut());
        let (host, port) = (c_text(&address.ip().to_string()), address.port().into());
        let listener = listener.map_or(-1, IntoRawFd::into_raw_fd);
        // SAFETY: the host is a C string, and nothing else owns the socket now.
        unsafe {
            check(new(host.as_ptr(), port, listener, timeout.as_secs_f64(), &mut store), site)
        }?;
        Ok(Self(store))
    }

    pub fn set(&self, key: &str, value: &str, site: Site) -> Result<()> {
        let (key, value) = (c_text(key), c_text(value));
        // SAFETY: the store is alive, and both are C strings.
        unsafe { check((loaded().store_set)(self.0, key.as_ptr(), value.as_ptr()), site) }
    }

    /// Sets the key unless it is set, and gives the value that it then has.
    pub fn claim(&self, key: &str, value: &str, site: Site) -> Result<String> {
        let (name, value) = (c_text(key), c_text(value));
        // SAFETY: likewise.
        unsafe { check((loaded().store_claim)(self.0, name.as_ptr(), value.as_ptr()), site) }?;
        self.get(key, site)
    }

    /// Empty if the key is not set.
    pub fn get(&self, key: &str, site: Site) -> Result<String> {
        let (key, mut value, mut length) = (c_text(key), [0_u8; LONGEST_VALUE], 0);
        let (get, room) = (loaded().store_get, value.as_mut_ptr().cast());
        // SAFETY: likewise, and it is told how much room there is.
        unsafe { check(get(self.0, key.as_ptr(), room, LONGEST_VALUE, &mut length), site) }?;
        Ok(String::from_utf8_lossy(&value[..length]).into_owned())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { (loaded().store_free)(self.0) }
    }
}

/// One rank of a group that meets at a store.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub store: &'a Store,
    pub prefix: &'a str,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
}

impl Member<'_> {
    /// `make` must not keep its arguments.
    fn join(
        self,
        make: impl FnOnce(&flodl_member, &mut *mut flodl_backend) -> Result<()>,
    ) -> Result<Backend> {
        let (prefix, mut backend) = (c_text(self.prefix), ptr::null_mut());
        let member = flodl_member {
            store: self.store.0,
            prefix: prefix.as_ptr(),
            rank: self.rank as i32,
            size: self.size as i32,
            timeout: self.timeout.as_secs_f64(),
        };
        make(&member, &mut backend).map(|()| Backend(backend))
    }

    /// Connects to every other rank. It listens at `address`, or else where PyTorch would.
    pub fn gloo(self, address: Option<IpAddr>, site: Site) -> Result<Backend> {
        let address = c_text(&address.map(|address| address.to_string()).unwrap_or_default());
        let connect = || {
            // Gloo's threads inherit this scheduling policy. Gloo's reader spins while its writer holds a lock, so with
            // few cores, a reader that preempts the writer wastes a whole time slice.
            sys::wake_without_preempting();
            // SAFETY: all that it points to is alive.
            self.join(|member, out| unsafe {
                check((loaded().gloo_new)(member, address.as_ptr(), out), site)
            })
        };
        let outcome = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, connect).map(|thread| thread.join())
        })?;
        outcome.unwrap_or_else(|panic| Err(site.panicked("connecting", &*panic)))
    }

    /// It connects in its first collective.
    pub fn nccl(self, gpu: Gpu, site: Site) -> Result<Backend> {
        // SAFETY: all that it points to is alive.
        self.join(|member, out| unsafe { check((gpu.api.nccl_new)(member, out), site) })
    }
}

/// In the order of their numbers in `flodl.h`.
#[derive(Clone, Copy, Debug)]
pub enum Combine {
    Sum,
    Product,
    Largest,
    Smallest,
}

#[derive(Clone, Copy, Debug)]
pub enum Collective {
    AllReduce(Combine),
    Broadcast { root: usize },
    AllGather,
    ReduceScatter(Combine),
    Barrier,
    AllToAll,
}

impl Collective {
    /// Its kind and its argument, as `flodl.h` has them.
    fn codes(self) -> (i32, i32) {
        match self {
            Self::AllReduce(combine) => (sys::FLODL_ALL_REDUCE, combine as i32),
            Self::Broadcast { root } => (sys::FLODL_BROADCAST, root as i32),
            Self::AllGather => (sys::FLODL_ALL_GATHER, 0),
            Self::ReduceScatter(combine) => (sys::FLODL_REDUCE_SCATTER, combine as i32),
            Self::AllToAll => (sys::FLODL_ALL_TO_ALL, 0),
            Self::Barrier => (sys::FLODL_BARRIER, 0),
        }
    }
}

pub struct Backend(*mut flodl_backend);

// SAFETY: c10d's backends have threads of their own, and lock their state.
unsafe impl Send for Backend {}
// SAFETY: likewise.
unsafe impl Sync for Backend {}

impl Backend {
    /// Starts a collective. Its input and output must be contiguous, and alike on every rank. c10d's threads use them
    /// until the work is done, so nothing else may.
    pub fn start(
        &self,
        collective: Collective,
        input: &Handle,
        output: &Handle,
        site: Site,
    ) -> Result<Work> {
        let (kind, argument) = collective.codes();
        let call =
            flodl_collective { kind, argument, input: input.as_ptr(), output: output.as_ptr() };
        let mut work = ptr::null_mut();
        // SAFETY: the backend and the tensors are alive, and the work takes counts on those.
        unsafe { check((loaded().work_start)(self.0, &call, &mut work), site) }?;
        Ok(Work(work))
    }

    /// For NCCL: starts the work and orders the current stream after it, as one operator that a step can
    /// record. The backend must outlive the recording.
    pub fn queue(
        &self,
        collective: Collective,
        input: &Handle,
        output: &Handle,
        site: Site,
    ) -> Result<()> {
        static COLLECTIVE: Op = Op::new("flodl::collective");
        let ((kind, argument), backend) = (collective.codes(), self.0.expose_provenance() as i64);
        let args: [&dyn ToValue; 5] =
            [&backend, &i64::from(kind), &i64::from(argument), input, output];
        COLLECTIVE.call(site, &args.map(ToValue::to_value))
    }

    /// For NCCL: whether its watchdog has ended some work half done.
    pub fn has_failed(&self) -> bool {
        // SAFETY: the backend is alive.
        unsafe { (loaded().backend_has_failed)(self.0) }
    }

    /// Shuts the backend down; `at_once` aborts work in flight. With NCCL it returns only once no graph refers to it.
    pub fn stop(&self, at_once: bool, site: Site) -> Result<()> {
        // SAFETY: the backend is alive.
        unsafe { check((loaded().backend_stop)(self.0, at_once), site) }
    }
}

impl Drop for Backend {
    /// Gloo first waits for all of its work.
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { (loaded().backend_free)(self.0) }
    }
}

pub struct Work(*mut flodl_work);

impl Work {
    /// Whether it was done in that time. With no limit, NCCL only orders the current stream after it.
    pub fn wait(&self, limit: Option<Duration>, site: Site) -> Result<bool> {
        let (seconds, mut done) = (limit.unwrap_or_default().as_secs_f64(), false);
        // SAFETY: the work is alive.
        unsafe { check((loaded().work_wait)(self.0, seconds, &mut done), site) }.map(|()| done)
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { (loaded().work_free)(self.0) }
    }
}
