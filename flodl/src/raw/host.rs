//! Between tensors and the host's memory.

use super::hook;
use std::fs::File;
use std::os::fd::AsRawFd;

use super::inspect::{self, Callee, Operation};
use super::observe::{self, Event};
use super::status::check;
use super::{Handle, Metadata, ToValue, aten, library, loaded, slice};
use crate::dtype::{DType, Element};
use crate::error::{Result, Site, ensure};

impl Handle {
    pub fn copy_from_host<T: Element>(&self, source: &[T], site: Site) -> Result<()> {
        self.check_slice::<T>(source.len(), site)?;
        let operation = Operation { callee: Callee::CopyFromHost, args: &[self.to_value()], site };
        inspect::around(operation, &mut || {
            observe::report(site, Event::HostWork("copies values from the host"))?;
            hook::enter(site);
            let copy = loaded().tensor_copy_from_host;
            // SAFETY: the slice has the tensor's length and element type.
            unsafe { check(copy(self.as_ptr(), source.as_ptr().cast()), site) }?;
            Ok(Vec::new())
        })
    }

    pub fn copy_to_host<T: Element>(&self, destination: &mut [T], site: Site) -> Result<()> {
        self.check_slice::<T>(destination.len(), site)?;
        observe::report(site, Event::HostWork("reads a value on the host"))?;
        hook::enter(site);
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
}

/// The bytes of a value, in which padding reads as whatever it happens to hold.
pub fn bytes_of<T>(value: &T, site: Site) -> Result<Vec<u8>> {
    let (copy, mut bytes) = (library(site)?.core.copy_bytes, vec![0_u8; size_of::<T>()]);
    let from = std::ptr::from_ref(value).cast();
    // SAFETY: both have that many bytes. Rust may not read padding, but C may, and what it writes is set.
    unsafe { check(copy(bytes.as_mut_ptr().cast(), from, bytes.len()), site) }?;
    Ok(bytes)
}
