//! Starting CUDA, and calls that concern a whole device.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use flodl_sys::{Cuda, flodl_memory, flodl_properties};
use parking_lot::Mutex;

use super::race::{self, Awaited};
use super::{exclude_captures, holders, pinned_pool};
use crate::device::Device;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::observe::{self, Event};
use crate::raw::status::{Failure, check};
use crate::raw::{Handle, borrowed, device_from_code, library};

struct Runtime {
    api: &'static Cuda,
    device_count: usize,
}

static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();

fn runtime(site: Site) -> Result<&'static Runtime> {
    let library = library(site)?;
    let started = RUNTIME.get_or_init(|| {
        let api = library.cuda.as_ref().map_err(String::clone)?;
        if crate::environment::is_set("FLODL_CHECK_STREAMS") {
            race::set(true);
        }
        let mut count = 0;
        // SAFETY: it writes one integer.
        match unsafe { Failure::take((api.init)(&mut count)) } {
            None => {
                holders::start(api);
                Ok(Runtime { api, device_count: count as usize })
            }
            Some(failure) => Err(failure.message),
        }
    });
    started.as_ref().map_err(|cause| site.error(ErrorKind::CudaUnavailable, cause))
}

/// At least one, or the reason why there is none.
pub fn device_count(site: Site) -> Result<usize> {
    Ok(runtime(site)?.device_count)
}

/// The runtime's and the driver's, as CUDA encodes them. It needs no device.
pub fn versions(site: Site) -> Result<(i32, i32)> {
    let api = library(site)?.cuda.as_ref();
    let api = api.map_err(|cause| site.error(ErrorKind::CudaUnavailable, cause))?;
    let (mut runtime, mut driver) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { check((api.versions)(&mut runtime, &mut driver), site) }?;
    Ok((runtime, driver))
}

/// The error with which every CUDA call now fails, if there is one.
pub(in crate::raw) fn lasting_failure() -> Option<Failure> {
    let runtime = RUNTIME.get()?.as_ref().ok()?;
    // SAFETY: CUDA has started.
    unsafe { Failure::take((runtime.api.lasting_error)()) }
}

/// Returns the allocator's unused memory, on every device, to the driver.
pub fn empty_cache(site: Site) -> Result<()> {
    let api = runtime(site)?.api;
    observe::report(site, Event::HostWork("empties the memory cache"))?;
    let _no_capture = exclude_captures();
    pinned_pool::trim(0, site);
    // SAFETY: CUDA has started.
    unsafe { check((api.empty_cache)(), site) }
}

impl Handle {
    /// Once this tensor is freed, its memory is not reused until the current stream has got there.
    pub fn keep_for_current_stream(&self, site: Site) -> Result<()> {
        let Some(Ok(runtime)) = RUNTIME.get() else { return Ok(()) };
        borrowed::note_current_stream(self, site)?;
        // SAFETY: the tensor is alive. A storage that threads share had its first call before.
        unsafe { check((runtime.api.keep_for_stream)(self.as_ptr()), site) }
    }
}

/// A GPU that is known to exist.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub(in crate::raw) api: &'static Cuda,
    pub(super) index: i32,
}

impl Gpu {
    pub fn new(device: Device, site: Site) -> Result<Self> {
        let &Runtime { api, device_count } = runtime(site)?;
        let Device::Cuda(index) = device else {
            return Err(site.error(ErrorKind::Device, format!("expected a GPU, got {device}")));
        };
        ensure!(
            index < device_count,
            site,
            CudaUnavailable,
            "there is no {device}; the last GPU is cuda:{}",
            device_count - 1
        );
        Ok(Self { api, index: index as i32 })
    }

    /// This thread's current device.
    pub fn current(site: Site) -> Result<Self> {
        let api = runtime(site)?.api;
        let mut index = 0;
        // SAFETY: it writes one integer.
        unsafe { check((api.current_device)(&mut index), site) }?;
        Ok(Self { api, index })
    }

    pub fn index(self) -> usize {
        self.index as usize
    }

    pub fn device(self) -> Device {
        Device::Cuda(self.index())
    }

    pub fn make_current(self, site: Site) -> Result<()> {
        // SAFETY: the device exists.
        unsafe { check((self.api.set_device)(self.index), site) }
    }

    pub fn synchronize(self, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("waits for the GPU"))?;
        let _no_capture = exclude_captures();
        let awaited = Awaited::streams(|stream| stream.gpu() == self);
        // SAFETY: the device exists.
        unsafe { check((self.api.synchronize)(self.index), site) }?;
        awaited.finished();
        Ok(())
    }

    /// Runs `body` with this device current, and puts the other back even on a panic.
    pub fn scope<R>(self, site: Site, body: impl FnOnce() -> R) -> Result<R> {
        let before = Self::current(site)?;
        // SAFETY: the device exists.
        let _restore =
            OnDrop(|| drop(unsafe { check((self.api.restore_device)(before.index), site) }));
        self.make_current(site)?;
        Ok(body())
    }

    /// They are kept, since the runtime takes far longer for them than for a launch.
    pub fn properties(self, site: Site) -> Result<(String, flodl_properties)> {
        static KNOWN: Mutex<BTreeMap<i32, (String, flodl_properties)>> =
            Mutex::new(BTreeMap::new());
        if let Some(known) = KNOWN.lock().get(&self.index) {
            return Ok(known.clone());
        }
        let (mut properties, mut name) = (MaybeUninit::uninit(), [0_u8; 256]);
        let read = self.api.properties;
        // SAFETY: the device exists, the name has that room, and success fills every field.
        let properties = unsafe {
            check(
                read(self.index, properties.as_mut_ptr(), name.as_mut_ptr().cast(), name.len()),
                site,
            )?;
            properties.assume_init()
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        let found = (name.to_string_lossy().into_owned(), properties);
        Ok(KNOWN.lock().entry(self.index).or_insert(found).clone())
    }

    pub fn uuid(self, site: Site) -> Result<u128> {
        let (_, found) = self.properties(site)?;
        Ok(u128::from(found.uuid_start.to_be()) << 64 | u128::from(found.uuid_end.to_be()))
    }

    /// The device that has the memory at an address. It is the CPU unless some GPU has.
    pub fn device_of(self, address: usize, site: Site) -> Result<Device> {
        let mut code = 0;
        // SAFETY: it only looks the address up.
        unsafe { check((self.api.device_of)(address, &mut code), site) }?;
        Ok(device_from_code(code.into()))
    }

    pub(super) fn allocators_memory(self, site: Site) -> Result<flodl_memory> {
        let mut memory = MaybeUninit::uninit();
        // SAFETY: the device exists, and success fills every field.
        unsafe {
            check((self.api.memory)(self.index, memory.as_mut_ptr()), site)?;
            Ok(memory.assume_init())
        }
    }

    pub(super) fn reset_allocators_peaks(self, site: Site) -> Result<()> {
        // SAFETY: the device exists.
        unsafe { check((self.api.reset_peak_memory)(self.index), site) }
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.device())
    }
}
