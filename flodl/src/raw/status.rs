//! From the shim's errors to ours.

use std::ffi::CStr;

use flodl_sys::Status;

use super::{Value, callback, diagnose, loaded};
use crate::error::{Error, Result, Site};

/// An error as the shim reported it.
pub(super) struct Failure {
    pub kind: i32,
    pub cuda_code: i32,
    pub message: String,
}

impl Failure {
    /// # Safety
    ///
    /// `status` must come straight from a function of the shim.
    pub unsafe fn take(status: Status) -> Option<Self> {
        // SAFETY: a status is null or an error that we own, whose message is a C string.
        unsafe {
            let error = status.as_ref()?;
            let message = CStr::from_ptr(error.message).to_string_lossy().into_owned();
            let failure = Self { kind: error.kind, cuda_code: error.cuda_code, message };
            (loaded().error_free)(status);
            Some(failure)
        }
    }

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
