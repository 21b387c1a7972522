//! The structs of [DLPack](https://dmlc.github.io/dlpack/latest/c_api.html) 1, and an owner of one.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::gpu::Owner;
use super::{Handle, Layout, slice};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::tensor_options::TensorOptions;

const MAJOR: u32 = 1;
/// The first with 8-bit floats.
const MINOR: u32 = 1;
const IS_READ_ONLY: u64 = 1;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// With their `DLDataTypeCode`s.
#[rustfmt::skip]
const DTYPES: [(DType, u8); 14] = {
    use DType::*;
    [
        (I8, 0), (I16, 0), (I32, 0), (I64, 0), (U8, 1), (F16, 2), (F32, 2), (F64, 2), (BF16, 4),
        (Complex64, 5), (Complex128, 5), (Bool, 6), (F8E4M3, 10), (F8E5M2, 12),
    ]
};

/// `DLManagedTensorVersioned`. Only its first four fields are the same in other major versions.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Description,
}

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    device_index: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// What one of ours points to.
#[repr(C)]
struct Lent {
    versioned: Versioned,
    layout: Layout,
    alias: Handle,
}

#[derive(Debug)]
pub struct Managed(NonNull<Versioned>);

// SAFETY: DLPack lets any thread call a deleter. Ours drops a tensor with no history, and libtorch's counts are atomic.
unsafe impl Send for Managed {}

impl Managed {
    /// The tensor's elements must mean what their bits say.
    pub fn of(tensor: &Handle, dtype: DType, site: Site) -> Result<Self> {
        unsafe extern "C" fn delete(versioned: *mut Versioned) {
            // SAFETY: it is the start of the box below, and a deleter is called once.
            drop(unsafe { Box::from_raw(versioned.cast::<Lent>()) });
        }
        let (now, layout) = (tensor.metadata(), tensor.layout());
        let (device_type, device_index) = match now.device {
            Device::Cpu => (CPU, 0),
            Device::Cuda(index) => (CUDA, index as i32),
        };
        let (_, code) =
            DTYPES.into_iter().find(|(own, _)| *own == dtype).expect("the table has every dtype");
        let description = Description {
            data: ptr::with_exposed_provenance_mut(now.address + layout.offset * dtype.size()),
            device_type,
            device_index,
            rank: now.rank as i32,
            code,
            bits: 8 * dtype.size() as u8,
            lanes: 1,
            shape: layout.sizes.as_ptr().cast(),
            strides: layout.strides.as_ptr().cast(),
            byte_offset: 0,
        };
        let versioned = Versioned {
            major: MAJOR,
            minor: MINOR,
            context: ptr::null_mut(),
            deleter: Some(delete),
            flags: 0,
            tensor: description,
        };
        let lent = Box::new(Lent { versioned, layout, alias: tensor.alias(site)? });
        Ok(Self(NonNull::from(Box::leak(lent)).cast()))
    }

    /// # Safety
    ///
    /// It must point to a `DLManagedTensorVersioned` that the caller owns.
    pub unsafe fn adopt(versioned: NonNull<c_void>) -> Self {
        Self(versioned.cast())
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// Nothing else may race with operations on the elements.
    pub unsafe fn into_tensor(self, site: Site) -> Result<Handle> {
        // SAFETY: every version starts with this.
        let major = unsafe { self.0.cast::<u32>().read() };
        ensure!(
            major == MAJOR,
            site,
            Unsupported,
            "it is of DLPack {major}, and flodl reads {MAJOR}"
        );
        // SAFETY: this owns it, and it is of our version.
        let Versioned { flags, tensor, .. } = unsafe { self.0.as_ref() };
        ensure!(
            flags & IS_READ_ONLY == 0,
            site,
            Unsupported,
            "it is read-only, which a tensor cannot be; ask its producer for a copy"
        );
        let (layout, options) = (tensor.layout(site)?, tensor.options(site)?);
        let address = tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize);
        // SAFETY: the memory is there until the deleter is called, and the caller answers for races.
        unsafe { Handle::borrowed(address, layout, options, Owner(Box::new(self)), site) }
    }
}

impl Description {
    fn options(&self, site: Site) -> Result<TensorOptions> {
        let Self { device_type, device_index, code, bits, lanes, .. } = *self;
        let unsupported = |message: String| site.error(ErrorKind::Unsupported, message);
        let device = match (device_type, usize::try_from(device_index)) {
            (CPU | CUDA_HOST, _) => Device::Cpu,
            (CUDA | CUDA_MANAGED, Ok(index)) => Device::Cuda(index),
            _ => {
                return Err(unsupported(format!(
                    "it is on device {device_index} of DLPack's type {device_type}"
                )));
            }
        };
        let found = DTYPES
            .into_iter()
            .find(|&(dtype, own)| (own, 8 * dtype.size(), 1) == (code, bits.into(), lanes));
        let (dtype, _) = found.ok_or_else(|| {
            unsupported(format!("no dtype has DLPack's code {code}, {bits} bits and {lanes} lanes"))
        })?;
        Ok(TensorOptions { dtype, device })
    }

    fn layout(&self, site: Site) -> Result<Layout> {
        ensure!(
            self.rank == 0 || (self.rank > 0 && !self.shape.is_null()),
            site,
            Shape,
            "it has no shape"
        );
        let read = |numbers: *const i64, what: &str| {
            // SAFETY: each list has one number for each axis.
            let numbers = unsafe { slice(numbers, self.rank as usize) };
            let negative = |_| {
                site.error(
                    ErrorKind::Unsupported,
                    format!("it has the {what} {numbers:?}, and none may be negative"),
                )
            };
            numbers
                .iter()
                .map(|&number| usize::try_from(number).map_err(negative))
                .collect::<Result<Vec<_>>>()
        };
        let sizes = read(self.shape, "sizes")?;
        if !self.strides.is_null() {
            return Ok(Layout { strides: read(self.strides, "strides")?, sizes, offset: 0 });
        }
        let count = sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)));
        ensure!(count.is_some(), site, Shape, "no memory can hold {sizes:?}");
        Ok(Layout::contiguous(&sizes))
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: this owns it, and every version has the deleter in this place.
        unsafe {
            if let Some(delete) = (*self.0.as_ptr()).deleter {
                delete(self.0.as_ptr());
            }
        }
    }
}
