//! Tensors over memory that belongs to another library or process.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use super::gpu::{Gpu, Owner};
use super::loans::{self, Loan};
use super::status::check;
use super::{Form, Handle, Layout, device_code, library};
use crate::device::Device;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::tensor_options::TensorOptions;

impl Handle {
    /// `owner` is dropped with the last view, on whichever thread that is, or at once if this fails.
    ///
    /// # Safety
    ///
    /// Until then the elements must be at those addresses, and nothing else may race with operations on them.
    pub unsafe fn borrowed(
        address: usize,
        layout: Layout,
        options: TensorOptions,
        owner: Owner,
        site: Site,
    ) -> Result<Self> {
        unsafe extern "C" fn release(loan: *mut c_void) {
            // SAFETY: it is the count that was given away below.
            let loan = unsafe { Arc::from_raw(loan.cast_const().cast::<Loan>()) };
            let _ = catch_unwind(AssertUnwindSafe(|| drop(loan)));
        }
        let bytes = checked_span(address, &layout, options, site)?;
        let (borrow, mut vector) = (library(site)?.core.storage_borrow, ptr::null_mut());
        let loan = Loan::new(owner);
        let (weak, context) = (Arc::downgrade(&loan), Arc::into_raw(loan).cast_mut().cast());
        // SAFETY: the caller answers for the memory, and success gives a count on a tensor.
        let vector = unsafe {
            check(
                borrow(device_code(options.device), address, bytes, context, release, &mut vector),
                site,
            )?;
            Self::adopt(vector).expect("a vector is a tensor")
        };
        loans::register(weak, &vector, site)?;
        vector.viewed_as(&Form::new(options.dtype, layout), site)
    }
}

/// The bytes from the first element to the end of the last, after the checks that can be made of them.
fn checked_span(
    address: usize,
    Layout { sizes, strides, .. }: &Layout,
    TensorOptions { dtype, device }: TensorOptions,
    site: Site,
) -> Result<usize> {
    ensure!(
        sizes.len() == strides.len(),
        site,
        Shape,
        "the shape {sizes:?} has the strides {strides:?}"
    );
    let gpu = device.is_cuda().then(|| Gpu::new(device, site)).transpose()?;
    let fits = |number: &usize| isize::try_from(*number).is_ok();
    let span = || {
        sizes.iter().chain(strides).all(fits).then_some(())?;
        sizes
            .iter()
            .try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)))
            .filter(fits)?;
        if sizes.contains(&0) {
            return Some(0);
        }
        let last = sizes.iter().zip(strides).try_fold(0_usize, |last, (size, &stride)| {
            last.checked_add((size - 1).checked_mul(stride)?)
        })?;
        last.checked_add(1)?.checked_mul(dtype.size()).filter(fits)
    };
    let too_large = || {
        site.error(
            ErrorKind::Shape,
            format!("no memory can hold {sizes:?} with the strides {strides:?}"),
        )
    };
    let bytes =
        span().filter(|&bytes| address.checked_add(bytes).is_some()).ok_or_else(too_large)?;
    if bytes == 0 {
        return Ok(0);
    }
    ensure!(
        address != 0 && address.is_multiple_of(dtype.size()),
        site,
        InvalidArgument,
        "{address:#x} is null, or is not aligned for {dtype}"
    );
    if let Some(gpu) = gpu {
        for end in [address, address + bytes - 1] {
            let found = gpu.device_of(end, site)?;
            let place = if found == Device::Cpu { "no GPU".to_owned() } else { found.to_string() };
            ensure!(
                found == device,
                site,
                Device,
                "the memory at {end:#x} is on {place}, not on {device}"
            );
        }
    }
    Ok(bytes)
}
