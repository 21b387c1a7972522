//! An owned reference to a libtorch tensor.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use flodl_sys::{flodl_tensor, flodl_tensor_info};

use super::{device_from_code, loaded, slice};
use crate::device::Device;
use crate::dtype::DType;

/// One count on a `TensorImpl`. It is neither `Send` nor `Sync`.
#[repr(transparent)]
pub struct Handle(NonNull<flodl_tensor>);

/// Nothing implements this. It makes the compiler's `Send` and `Sync` errors give our advice, and not name a pointer.
#[diagnostic::on_unimplemented(
    message = "a `Tensor` cannot leave the thread that made it, and nor can a model",
    label = "this holds a `Tensor`",
    note = "in a dataset, or for another thread, hold a `SharedTensor`: `SharedTensor::new(tensor)?`",
    note = "build a model on the thread that uses it, as `Worker::new` does"
)]
pub trait CrossesThreads {}

// SAFETY: the bound never holds. The lifetime keeps the compiler from refusing it here.
unsafe impl Send for Handle where for<'a> &'a Handle: CrossesThreads {}
// SAFETY: likewise.
unsafe impl Sync for Handle where for<'a> &'a Handle: CrossesThreads {}

/// What can be known of a tensor without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub rank: usize,
    pub numel: usize,
    /// `None` only inside libtorch: the boxed operator call returns no tensor of a dtype that flodl lacks.
    pub dtype: Option<DType>,
    pub device: Device,
    /// The same for all views of one storage, while that lives. Zero if there is none.
    pub storage: usize,
    /// Where the storage's bytes are.
    pub address: usize,
    pub storage_bytes: usize,
    /// How many references to the tensor there are, this one included.
    pub holders: u32,
    pub version: u32,
    /// Grows whenever a gradient hook is added or removed.
    pub hook_changes: u32,
    pub requires_grad: bool,
    pub is_contiguous: bool,
    /// No gaps and no overlap, in any order of axes.
    pub is_dense: bool,
    /// Whether this is a wrapped number: a tensor that libtorch made from an operator's scalar argument.
    pub is_number: bool,
}

/// Where a tensor's elements lie in its storage, counted in elements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl Layout {
    /// Row-major, from the start of a storage.
    pub fn contiguous(sizes: &[usize]) -> Self {
        let strides = (1..=sizes.len()).map(|axis| sizes[axis..].iter().product()).collect();
        Self { sizes: sizes.to_vec(), strides, offset: 0 }
    }
}

impl Handle {
    /// # Safety
    ///
    /// `tensor` must be null, or a count that the caller owns.
    pub(super) unsafe fn adopt(tensor: *mut flodl_tensor) -> Option<Self> {
        NonNull::new(tensor).map(Self)
    }

    pub(super) fn as_ptr(&self) -> *mut flodl_tensor {
        self.0.as_ptr()
    }

    /// The same for clones of this handle, and for nothing else while one of them lives.
    pub fn id(&self) -> usize {
        self.0.addr().get()
    }

    pub(super) fn info(&self) -> flodl_tensor_info {
        let mut info = MaybeUninit::uninit();
        // SAFETY: the tensor is alive, and the shim fills every field.
        unsafe {
            (loaded().tensor_describe)(self.as_ptr(), info.as_mut_ptr());
            info.assume_init()
        }
    }

    pub fn metadata(&self) -> Metadata {
        let info = self.info();
        Metadata {
            rank: info.rank,
            numel: info.numel as usize,
            dtype: DType::from_code(info.dtype),
            device: device_from_code(info.device.into()),
            storage: info.storage.addr(),
            address: info.storage_data.expose_provenance(),
            storage_bytes: info.storage_bytes,
            holders: info.holders,
            version: info.version,
            hook_changes: info.hook_changes,
            requires_grad: info.requires_grad,
            is_contiguous: info.is_contiguous,
            is_dense: info.is_dense,
            is_number: info.is_number,
        }
    }

    pub fn device(&self) -> Device {
        self.metadata().device
    }

    pub fn sizes(&self) -> Vec<usize> {
        let info = self.info();
        // SAFETY: there are `rank` sizes, none negative, and they are copied at once.
        unsafe { slice(info.sizes.cast(), info.rank) }.to_vec()
    }

    pub fn layout(&self) -> Layout {
        let info = self.info();
        let rank = if info.strides.is_null() { 0 } else { info.rank };
        // SAFETY: as for the sizes.
        let strides = unsafe { slice(info.strides.cast(), rank) }.to_vec();
        Layout { sizes: self.sizes(), strides, offset: info.offset as usize }
    }

    /// Such as `f32[2, 3] on cpu`.
    pub fn summary(&self) -> String {
        let Metadata { dtype, device, .. } = self.metadata();
        let dtype = dtype.map_or("tensor".to_owned(), |dtype| dtype.to_string());
        format!("{dtype}{:?} on {device}", self.sizes())
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        // SAFETY: the tensor is alive.
        unsafe { (loaded().tensor_retain)(self.as_ptr()) };
        Self(self.0)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this handle owns one count.
        unsafe { (loaded().tensor_release)(self.as_ptr()) };
    }
}
