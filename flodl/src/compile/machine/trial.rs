//! Probing a call on a GPU, in a stream capture and at addresses that all share a little memory.

use std::cell::RefCell;
use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::compile::first_fit::FirstFit;
use crate::compile::probe::{Probe, Request, Trial};
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, Site};
use crate::fusion::program::{Call, Kind};
use crate::raw::cuda::{AddressRange, Allocator, Gpu, StreamId, exclude_captures, try_out};
use crate::raw::switch::Switch;
use crate::raw::{Form, GeneratorHandle, Handle, Layout, Owned, call_kernel, find_op};

/// The memory that the addresses share. Each repeat of it is one mapping for the driver.
const SHARED_BYTES: usize = 16 << 20;
/// One operator may take this many times a GPU's memory, so that the plan can say what a step would need.
const CAPACITY_IN_GPUS: usize = 8;

/// One for each GPU, for the life of the process.
pub(super) struct Sandbox {
    /// The stream for probes, on which no real work runs. Graphs are captured on it too, since libtorch may clear the
    /// capture stream's cuBLAS workspace when a graph is dropped.
    pub stream: StreamId,
    pub start: usize,
    range: Mutex<AddressRange>,
}

impl Sandbox {
    pub fn of(gpu: Gpu, site: Site) -> Result<&'static Self> {
        static ALL: Mutex<BTreeMap<usize, &'static Sandbox>> = Mutex::new(BTreeMap::new());
        let _alone = exclude_captures();
        let mut all = ALL.lock();
        let sandbox = match all.get(&gpu.index()) {
            Some(&sandbox) => sandbox,
            None => {
                let mut range =
                    AddressRange::new(gpu, CAPACITY_IN_GPUS * gpu.memory(site)?.total, site)?;
                range.grow(SHARED_BYTES, site)?;
                let (stream, start) = (StreamId::create(gpu, false, site)?, range.start());
                Box::leak(Box::new(Self { stream, start, range: Mutex::new(range) }))
            }
        };
        all.insert(gpu.index(), sandbox);
        // cuBLAS cannot start up in a capture.
        multiply(gpu, site)?;
        // Put the cuBLAS workspaces of the sandbox's stream at sandbox addresses, where they take no extra memory.
        gpu.redirecting(&Addresses::new(sandbox, site), || set_up_cublas(sandbox.stream, site))?;
        Ok(sandbox)
    }

    pub fn probe(&self, call: &Call, generators: &[GeneratorHandle], site: Site) -> Result<Probe> {
        let gpu = self.stream.gpu();
        // cuDNN cannot tune itself in a capture, nor fairly in memory that its cache can hold.
        if matches!(call.kind(), Kind::Convolution(_)) && Switch::CudnnBenchmark.is_on() {
            let zeros = |bytes| Handle::zeroed(gpu.device(), bytes, site);
            match Trial::new(call, generators, site, zeros).and_then(|trial| trial.run(site)) {
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                _ => {}
            }
        }
        let addresses = Addresses::new(self, site);
        let trial = Trial::new(call, generators, site, |bytes| {
            let address = addresses.take(bytes)?;
            Handle::wrapping(gpu.device(), address, bytes, None, site)
        })?;
        let generators = call.draws().then_some(generators);
        let results = try_out(self.stream, generators, site, || {
            gpu.redirecting(&addresses, || trial.run(site))
        })?;
        Ok(trial.probe(results, &addresses.requests.borrow()))
    }
}

/// Has cuBLAS allocate the workspaces that it keeps for this thread and that stream. They must not be
/// taken for an operator's own memory.
pub(super) fn set_up_cublas(stream: StreamId, site: Site) -> Result<()> {
    match stream == StreamId::current(stream.gpu(), site)? {
        true => multiply(stream.gpu(), site),
        false => try_out(stream, None, site, || multiply(stream.gpu(), site)),
    }
}

fn multiply(gpu: Gpu, site: Site) -> Result<()> {
    let zeros = Handle::zeroed(gpu.device(), 256, site)?;
    let view = |sizes: &[usize], strides: &[usize]| {
        let layout = Layout { sizes: sizes.to_vec(), strides: strides.to_vec(), offset: 0 };
        zeros.viewed_as(&Form::new(DType::F32, layout), site).map(Owned::Tensor)
    };
    let args = [view(&[8], &[1])?, view(&[8, 8], &[8, 1])?, view(&[8, 8], &[8, 1])?];
    // `addmm` sets up cuBLASLt, and `mm` sets up cuBLAS.
    call_kernel(find_op("aten::addmm", site)?, &args, false, site)?;
    call_kernel(find_op("aten::mm", site)?, &args[1..], false, site).map(drop)
}

/// Gives out a sandbox's addresses, and notes what an operator asks for.
struct Addresses<'a> {
    sandbox: &'a Sandbox,
    taken: RefCell<FirstFit>,
    requests: RefCell<Vec<Request>>,
    site: Site,
}

impl<'a> Addresses<'a> {
    fn new(sandbox: &'a Sandbox, site: Site) -> Self {
        Self { sandbox, taken: RefCell::default(), requests: RefCell::default(), site }
    }

    fn take(&self, bytes: usize) -> Result<usize> {
        let offset = self.taken.borrow_mut().take(bytes, usize::MAX).unwrap_or(usize::MAX);
        self.sandbox.range.lock().mirror(offset.saturating_add(bytes), self.site)?;
        Ok(self.sandbox.start + offset)
    }
}

impl Allocator for Addresses<'_> {
    fn allocate(&self, bytes: usize) -> Option<usize> {
        let address = self.take(bytes).ok()?;
        self.requests.borrow_mut().push(Request::Allocate { address, bytes });
        Some(address)
    }

    fn release(&self, address: usize) -> bool {
        let was_taken = self.taken.borrow_mut().give_back(address.wrapping_sub(self.sandbox.start));
        self.requests.borrow_mut().extend(was_taken.then_some(Request::Release { address }));
        was_taken
    }
}
