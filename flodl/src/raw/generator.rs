//! libtorch's random number generators.

use std::cell::RefCell;
use std::ptr;
use std::rc::Rc;

use super::observe::{self, Event};
use super::status::check;
use super::{GeneratorHandle, Handle, device_code, gpu, library, loaded};
use crate::device::Device;
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;

thread_local! {
    static SCOPED: RefCell<Option<GeneratorScope>> = const { RefCell::new(None) };
}

/// Seeds the default generator of every device.
pub fn manual_seed(seed: u64, site: Site) -> Result<()> {
    let seed_all = library(site)?.core.manual_seed;
    observe::report(site, Event::HostWork("sets the seed"))?;
    let _no_capture = gpu::exclude_draws();
    // SAFETY: it takes any seed.
    unsafe { check(seed_all(seed), site) }
}

impl GeneratorHandle {
    pub fn new(device: Device, seed: u64, site: Site) -> Result<Self> {
        if device.is_cuda() {
            gpu::Gpu::new(device, site)?;
        }
        let create = library(site)?.core.generator_new;
        observe::report(site, Event::HostWork("makes a generator"))?;
        let mut generator = ptr::null_mut();
        // SAFETY: the device exists.
        unsafe { check(create(device_code(device), seed, &mut generator), site) }?;
        Ok(Self(generator))
    }

    /// The one that all threads share on a device that exists.
    pub fn default_of(device: Device, site: Site) -> Result<Self> {
        let (find, mut generator) = (library(site)?.core.generator_default, ptr::null_mut());
        // SAFETY: libtorch checks the device.
        unsafe { check(find(device_code(device), &mut generator), site) }?;
        Ok(Self(generator))
    }

    /// The generator that this thread's scope uses on `device` in place of the default one. If the scope has none for
    /// that device, this returns another device's generator, so that libtorch reports the mismatch.
    pub fn scoped(device: Device) -> Option<Self> {
        let GeneratorScope(all) = GeneratorScope::current()?;
        all.iter().find(|(own, _)| *own == device).or(all.first()).map(|(_, own)| own.clone())
    }

    /// Bytes on the CPU.
    pub fn state(&self, site: Site) -> Result<Handle> {
        let (_no_capture, mut state) = (gpu::exclude_draws(), ptr::null_mut());
        // SAFETY: the generator is alive, and success gives a count on a tensor.
        let state = unsafe {
            check((loaded().generator_state)(self.0, &mut state), site)?;
            Handle::adopt(state).expect("a state is a tensor")
        };
        observe::report(site, Event::StateSaved(self, &state)).map(|()| state)
    }

    pub fn set_state(&self, state: &Handle, site: Site) -> Result<()> {
        observe::report(site, Event::StateRestored(self, state))?;
        let _no_capture = gpu::exclude_draws();
        // SAFETY: both are alive, and libtorch checks the state.
        unsafe { check((loaded().generator_set_state)(self.0, state.as_ptr()), site) }
    }
}

/// The generators that a thread uses in place of the default ones, with their devices.
#[derive(Clone, PartialEq)]
pub struct GeneratorScope(pub Rc<[(Device, GeneratorHandle)]>);

impl GeneratorScope {
    pub fn current() -> Option<Self> {
        SCOPED.try_with(|scoped| scoped.borrow().clone()).ok()?
    }

    pub fn enter<R>(scope: Option<Self>, body: impl FnOnce() -> R) -> R {
        let mut outer = SCOPED.replace(scope);
        let _back = OnDrop(|| SCOPED.set(outer.take()));
        body()
    }
}
