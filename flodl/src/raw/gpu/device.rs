//! Calls that concern a whole device.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::mem::MaybeUninit;

use flodl_sys::{Cuda, flodl_memory, flodl_properties};
use parking_lot::Mutex;

use crate::device::Device;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::runtime::{Runtime, runtime};
use crate::raw::status::check;
use crate::raw::{device_from_code, library};

/// The runtime's and the driver's, as CUDA encodes them. It needs no device.
pub fn versions(site: Site) -> Result<(i32, i32)> {
    let api = library(site)?.cuda.as_ref();
    let api = api.map_err(|cause| site.error(ErrorKind::CudaUnavailable, cause))?;
    let (mut runtime, mut driver) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { check((api.versions)(&mut runtime, &mut driver), site) }?;
    Ok((runtime, driver))
}

/// A GPU that is known to exist.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub(in crate::raw) api: &'static Cuda,
    pub(in crate::raw) index: i32,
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

    pub(in crate::raw) fn allocators_memory(self, site: Site) -> Result<flodl_memory> {
        let mut memory = MaybeUninit::uninit();
        // SAFETY: the device exists, and success fills every field.
        unsafe {
            check((self.api.memory)(self.index, memory.as_mut_ptr()), site)?;
            Ok(memory.assume_init())
        }
    }

    pub(in crate::raw) fn reset_allocators_peaks(self, site: Site) -> Result<()> {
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
