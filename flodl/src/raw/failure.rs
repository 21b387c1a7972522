//! The shim's errors.

use std::ffi::CStr;

use flodl_sys::Status;

use super::loaded;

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
}
