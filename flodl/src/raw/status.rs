//! From the shim's errors to ours.

use flodl_sys::Status;

use super::failure::Failure;
use super::{Value, callback, diagnose};
use crate::error::{Error, Result, Site};

impl Failure {
    /// If a callback stopped the call, its reason is the error.
    #[cold]
    pub fn into_error(self, site: Site, args: &[Value<'_>]) -> Error {
        callback::take_refusal().unwrap_or_else(|| diagnose::explain(self, site, args))
    }
}

/// # Safety
///
/// `status` must come straight from a function of the shim.
#[inline]
pub(super) unsafe fn check(status: Status, site: Site) -> Result<()> {
    // SAFETY: as the caller promises.
    match unsafe { Failure::take(status) } {
        None => Ok(()),
        Some(failure) => Err(failure.into_error(site, &[])),
    }
}
