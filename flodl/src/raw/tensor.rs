//! An owned reference to a libtorch tensor.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use flodl_sys::{FLODL_VALUE_TENSOR, flodl_tensor, flodl_tensor_info};

use super::inspect::{self, Callee, Operation};
use super::observe::{self, Event};
use super::status::check;
use super::{ToValue, Value, WeakStorage, aten, device_from_code, library, loaded, slice};
use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::error::{Result, Site, ensure};

/// One count on a `TensorImpl`. It is neither `Send` nor `Sync`.
#[repr(transparent)]
pub struct Handle(NonNull<flodl_tensor>);

/// Nothing implements this. It has the compiler give our advice, where it would speak of a pointer.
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
    /// None only inside libtorch: the door lets no other dtype out.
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
    /// libtorch made it of a number that an operator was given.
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

    pub fn copy_from_host<T: Element>(&self, source: &[T], site: Site) -> Result<()> {
        self.check_slice::<T>(source.len(), site)?;
        let operation = Operation { callee: Callee::CopyFromHost, args: &[self.to_value()], site };
        inspect::around(operation, &mut || {
            observe::report(site, Event::HostWork("copies values from the host"))?;
            observe::enter(site);
            let copy = loaded().tensor_copy_from_host;
            // SAFETY: the slice has the tensor's length and element type.
            unsafe { check(copy(self.as_ptr(), source.as_ptr().cast()), site) }?;
            Ok(Vec::new())
        })
    }

    pub fn copy_to_host<T: Element>(&self, destination: &mut [T], site: Site) -> Result<()> {
        self.check_slice::<T>(destination.len(), site)?;
        observe::report(site, Event::HostWork("reads a value on the host"))?;
        observe::enter(site);
        let copy = loaded().tensor_copy_to_host;
        // SAFETY: the slice has the tensor's length and element type. Any bytes are valid for an
        // element but `bool`, for which the shim writes only 0 and 1.
        unsafe { check(copy(self.as_ptr(), destination.as_mut_ptr().cast()), site) }
    }

    /// Zeros on the CPU. Many of them take no memory, and no time, until they are written.
    pub fn lazy_zeros(shape: &[usize], dtype: DType, site: Site) -> Result<Self> {
        observe::report(site, Event::HostWork("fills a tensor on the host"))?;
        let tensor: Self = aten!(site => "empty.memory_format", shape, dtype)?;
        let Metadata { address, numel, .. } = tensor.metadata();
        if numel > 0 {
            let start = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: nothing else holds the tensor, whose storage has that many bytes from malloc.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start, numel * dtype.size()) };
            flodl_sys::clear_lazily(bytes);
        }
        Ok(tensor)
    }

    /// A new vector of bytes on the CPU, as `fill` leaves them.
    pub fn of_bytes(
        len: usize,
        site: Site,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let bytes = Self::lazy_zeros(&[len], DType::U8, site)?;
        let start = std::ptr::with_exposed_provenance_mut(bytes.metadata().address);
        match len {
            0 => fill(&mut [])?,
            // SAFETY: nothing else holds the tensor, whose storage has that many bytes, all set.
            _ => fill(unsafe { std::slice::from_raw_parts_mut(start, len) })?,
        }
        Ok(bytes)
    }

    /// A vector over `len` bytes of a file, which are read at their first use. Writing to it does not
    /// change the file.
    ///
    /// # Safety
    ///
    /// The file must have those bytes, unchanged, while the tensor lives.
    pub unsafe fn mapped(file: &File, offset: u64, len: usize, site: Site) -> Result<Self> {
        let (map, mut tensor) = (library(site)?.core.tensor_map, std::ptr::null_mut());
        // SAFETY: the file is open, and success gives a count on a tensor.
        unsafe {
            check(map(file.as_raw_fd(), offset, len, &mut tensor), site)?;
            Ok(Self::adopt(tensor).expect("a mapping is a tensor"))
        }
    }

    pub fn check_slice<T: Element>(&self, len: usize, site: Site) -> Result<()> {
        let Metadata { dtype, numel, .. } = self.metadata();
        ensure!(
            dtype == Some(T::DTYPE),
            site,
            DType,
            "the Rust type is {} and the tensor is {}; convert it with `to_dtype`",
            T::DTYPE,
            self.summary()
        );
        ensure!(
            len == numel,
            site,
            Shape,
            "the Rust side has {len} values and the tensor, {}, has {numel}",
            self.summary()
        );
        Ok(())
    }

    /// Lends the bytes of a contiguous tensor on the CPU. `take` must not write to any tensor.
    pub fn with_bytes<R>(&self, site: Site, take: impl FnOnce(&[u8]) -> R) -> Result<R> {
        observe::report(site, Event::HostWork("reads a value on the host"))?;
        let plain: Self = aten!(site => "resolve_conj", self)?;
        let plain: Self = aten!(site => "resolve_neg", plain)?;
        let Metadata { dtype, device, numel, address, is_contiguous, .. } = plain.metadata();
        let size = dtype.filter(|_| is_contiguous && !device.is_cuda()).map_or(0, DType::size);
        ensure!(
            !plain.is_absent(),
            site,
            InvalidArgument,
            "{} has no values here, as in a sharded model",
            self.summary()
        );
        ensure!(size > 0, site, InvalidArgument, "{} has no plain bytes", self.summary());
        let start = std::ptr::with_exposed_provenance(address + plain.layout().offset * size);
        // SAFETY: those bytes are in the storage, which only this thread can write.
        Ok(take(unsafe { slice(start, numel * size) }))
    }

    /// Another tensor over the same elements, with no history, of which no observer knows.
    pub fn alias(&self, site: Site) -> Result<Self> {
        let mut alias = std::ptr::null_mut();
        // SAFETY: the tensor is alive, and success gives a count on the new one.
        unsafe {
            check((loaded().tensor_alias)(self.as_ptr(), &mut alias), site)?;
            Ok(Self::adopt(alias).expect("an alias of a tensor is a tensor"))
        }
    }

    /// How many distinct tensors use this one's storage, itself included.
    pub fn storage_holders(&self) -> usize {
        WeakStorage::of(self).map_or(1, |storage| storage.holders())
    }

    /// Makes this tensor, under the same identity, refer to the storage of `data`.
    pub fn set_data(&self, data: &Self, site: Site) -> Result<()> {
        observe::report(site, Event::HostWork("moves a parameter or a buffer"))?;
        observe::note_new_state();
        self.swap_data(data, site)
    }

    /// Likewise, for a change that a step undoes before it ends, so that a replay need not make it.
    pub fn swap_data(&self, data: &Self, site: Site) -> Result<()> {
        // SAFETY: both tensors are alive, and nothing borrows their sizes.
        unsafe { check((loaded().tensor_set_data)(self.as_ptr(), data.as_ptr()), site) }
    }
}

impl ToValue for Handle {
    fn to_value(&self) -> Value<'_> {
        Value::handle(FLODL_VALUE_TENSOR, self.as_ptr())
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
