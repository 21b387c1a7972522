//! A tensor that threads can share, because nothing can write to it.

use super::observe::{self, Event};
use super::{Handle, aten};
use crate::error::{Result, Site};

/// The only holder of its storage, but for the short-lived aliases that [`read`](Self::read) lends.
pub struct Frozen(Handle);

// SAFETY: no other handle, view or autograd graph reaches the storage, and libtorch's counts are
// atomic.
unsafe impl Send for Frozen {}
// SAFETY: through a shared reference, the tensor and its storage are only read.
unsafe impl Sync for Frozen {}

impl Frozen {
    /// Takes the storage if nothing else holds it, and otherwise a copy.
    pub fn new(tensor: Handle, site: Site) -> Result<Self> {
        observe::report(site, Event::HostWork("shares a tensor between threads"))?;
        let mut own = tensor.alias(site)?;
        drop(tensor);
        if own.storage_holders() > 1 {
            // An observer may know the copy's handle, so that too is exchanged for an alias.
            let copy: Handle = aten!(site => "clone", own)?;
            own = copy.alias(site)?;
        }
        // The first `keep_for_current_stream` changes the storage, so it must come before any thread shares it.
        own.keep_for_current_stream(site)?;
        Ok(Self(own))
    }

    /// `copy` must only read the alias, and return a tensor in new memory.
    pub fn read(&self, site: Site, copy: impl FnOnce(&Handle) -> Result<Handle>) -> Result<Handle> {
        let alias = self.0.alias(site)?;
        alias.keep_for_current_stream(site)?;
        copy(&alias)
    }

    pub fn thaw(self, site: Site) -> Result<Handle> {
        self.0.keep_for_current_stream(site)?;
        Ok(self.0)
    }
}
