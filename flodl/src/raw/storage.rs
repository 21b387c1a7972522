//! The memory that tensors share, and the forms in which they read it.

use super::call_site;
use super::observe::Event;
use std::ffi::CStr;
use std::ptr::{self, NonNull};

use flodl_sys::{flodl_form, flodl_storage};

use super::status::check;
use super::{Handle, Layout, Owned, call_kernel, device_code, find_op, library, loaded, observe};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::ordering::Region;
use crate::scalar::Scalar;
use crate::tensor_options::TensorOptions;

/// All that tells one tensor from another over the same storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub layout: Layout,
    /// libtorch's `ScalarType`, which may have no [`DType`].
    code: i32,
    element_size: usize,
    /// Whether this is a wrapped number: a tensor made from a scalar argument, which does not decide a result's dtype.
    is_number: bool,
    is_conj: bool,
    is_neg: bool,
}

impl Form {
    pub fn new(dtype: DType, layout: Layout) -> Self {
        Self {
            layout,
            code: dtype.code(),
            element_size: dtype.size(),
            is_number: false,
            is_conj: false,
            is_neg: false,
        }
    }

    /// The form of the tensor in which libtorch wraps a scalar argument.
    pub fn of_number(number: Scalar) -> Self {
        let dtype = match number {
            Scalar::Bool(_) => DType::Bool,
            Scalar::Int(_) => DType::I64,
            Scalar::Float(_) => DType::F64,
            Scalar::Complex(_) => DType::Complex128,
        };
        let layout = Layout { sizes: Vec::new(), strides: Vec::new(), offset: 0 };
        Self { is_number: true, ..Self::new(dtype, layout) }
    }

    pub fn of(tensor: &Handle) -> Self {
        let info = tensor.info();
        Self {
            layout: tensor.layout(),
            code: info.dtype,
            element_size: info.element_size,
            is_number: info.is_number,
            is_conj: info.is_conj,
            is_neg: info.is_neg,
        }
    }

    /// The dtype, if the elements are real numbers that mean what their bits say.
    pub fn plain_dtype(&self) -> Option<DType> {
        DType::from_code(self.code).filter(|dtype| !dtype.is_complex() && !self.is_neg)
    }

    /// Whether its elements are still to be conjugated or negated.
    pub fn is_lazy(&self) -> bool {
        self.is_conj || self.is_neg
    }

    /// Whether both give the same element at each index.
    pub fn reads_as(&self, other: &Self) -> bool {
        let essence = |form: &Self| {
            let mut form = form.clone();
            let Layout { sizes, strides, .. } = &mut form.layout;
            let is_empty = sizes.contains(&0);
            let idle = sizes.iter().zip(strides).filter(|(size, _)| is_empty || **size == 1);
            idle.for_each(|(_, stride)| *stride = 0);
            form
        };
        essence(self) == essence(other)
    }

    /// Whether both have the same dtype and shape.
    pub fn has_elements_of(&self, other: &Self) -> bool {
        (self.code, &self.layout.sizes) == (other.code, &other.layout.sizes)
    }

    pub fn element_size(&self) -> usize {
        self.element_size
    }

    /// How many bytes there are from its first element to the end of its last.
    pub fn span(&self) -> usize {
        let axes = self.layout.sizes.iter().zip(&self.layout.strides);
        let reach: Option<usize> =
            axes.map(|(size, stride)| Some(size.checked_sub(1)? * stride)).sum();
        reach.map_or(0, |reach| (reach + 1) * self.element_size)
    }

    /// How many bytes its storage must have.
    pub fn reach(&self) -> usize {
        self.layout.offset * self.element_size + self.span()
    }

    /// The same, at the start of a storage.
    pub fn at_start(mut self) -> Self {
        self.layout.offset = 0;
        self
    }

    fn lend<R>(&self, site: Site, borrower: impl FnOnce(&flodl_form) -> Result<R>) -> Result<R> {
        let Layout { sizes, strides, offset } = &self.layout;
        ensure!(sizes.len() == strides.len(), site, Shape, "{sizes:?} has the strides {strides:?}");
        borrower(&flodl_form {
            sizes: sizes.as_ptr().cast(),
            strides: strides.as_ptr().cast(),
            rank: sizes.len(),
            offset: *offset as i64,
            dtype: self.code,
            is_number: self.is_number,
            is_conj: self.is_conj,
            is_neg: self.is_neg,
        })
    }

    /// None if it has no elements.
    pub fn region(&self) -> Option<Region> {
        let Layout { sizes, strides, offset } = &self.layout;
        Region::new(*offset, sizes, strides, self.element_size)
    }

    /// How many bytes of the storage it has, counting none twice for being broadcast.
    pub fn bytes(&self) -> usize {
        let axes = self.layout.sizes.iter().zip(&self.layout.strides);
        axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }).product::<usize>()
            * self.element_size
    }
}

/// While it lives, no other storage takes this one's [`Metadata::storage`](super::Metadata::storage).
pub struct WeakStorage(NonNull<flodl_storage>);

impl WeakStorage {
    pub fn of(tensor: &Handle) -> Option<Self> {
        // SAFETY: the tensor is alive.
        NonNull::new(unsafe { (loaded().storage_retain_weak)(tensor.as_ptr()) }).map(Self)
    }

    pub fn id(&self) -> usize {
        self.0.addr().get()
    }

    /// How many distinct tensors use the storage.
    pub fn holders(&self) -> usize {
        // SAFETY: this owns a weak count.
        unsafe { (loaded().storage_holders)(self.0.as_ptr()) }
    }

    /// A tensor with no history, of which no observer is told.
    pub fn view(&self, form: &Form, site: Site) -> Result<Handle> {
        let mut view = ptr::null_mut();
        // SAFETY: the shim checks the view against the storage, and success gives a count on a tensor.
        form.lend(site, |form| unsafe {
            check((loaded().storage_view)(self.0.as_ptr(), form, &mut view), site)?;
            Ok(Handle::adopt(view).expect("a view is a tensor"))
        })
    }

    /// Gives a placeholder memory of its own, with any values, under all its tensors.
    pub fn allocate(&self, site: Site) -> Result<()> {
        call_site::name_call(site);
        // SAFETY: this owns a weak count, and no slice of a storage is ever lent out.
        unsafe { check((loaded().placeholder_allocate)(self.0.as_ptr()), site) }
    }

    /// Makes each use of a placeholder's elements fail with this message.
    pub fn poison(&self, message: &CStr, site: Site) -> Result<()> {
        // SAFETY: as for `allocate`.
        unsafe { check((loaded().placeholder_poison)(self.0.as_ptr(), message.as_ptr()), site) }
    }
}

/// Tensors over memory that libtorch did not allocate. None of these calls is observed.
impl Handle {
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

    /// Like `set_data`, for a change that a step undoes before it ends, so that a replay need not make it.
    pub fn swap_data(&self, data: &Self, site: Site) -> Result<()> {
        // SAFETY: both tensors are alive, and nothing borrows their sizes.
        unsafe { check((loaded().tensor_set_data)(self.as_ptr(), data.as_ptr()), site) }
    }

    /// A vector of bytes in a new storage, which keeps `owner`'s alive. The memory must be there whenever
    /// a kernel uses it.
    pub fn wrapping(
        device: Device,
        address: usize,
        bytes: usize,
        owner: Option<&Self>,
        site: Site,
    ) -> Result<Self> {
        let (wrap, mut vector) = (library(site)?.core.storage_wrap, ptr::null_mut());
        let owner = owner.map_or(ptr::null_mut(), Self::as_ptr);
        // SAFETY: the owner is alive, and success gives a count on a tensor.
        unsafe {
            check(wrap(device_code(device), address, bytes, owner, &mut vector), site)?;
            Ok(Self::adopt(vector).expect("a vector is a tensor"))
        }
    }

    /// A tensor with no memory. Each use of its elements fails with this message.
    pub fn absent(
        shape: &[usize],
        options: TensorOptions,
        message: &CStr,
        site: Site,
    ) -> Result<Self> {
        let form = Form::new(options.dtype, Layout::contiguous(shape));
        let vector = Self::wrapping(options.device, 0, form.reach(), None, site)?;
        let storage = WeakStorage::of(&vector).expect("a vector has a storage");
        let tensor = storage.view(&form, site)?;
        storage.poison(message, site).map(|()| tensor)
    }

    /// Whether it has elements, and no memory for them.
    pub fn is_absent(&self) -> bool {
        let metadata = self.metadata();
        metadata.numel > 0 && metadata.storage != 0 && metadata.address == 0
    }

    /// A vector of bytes with any values, from libtorch's allocator.
    pub fn allocated(device: Device, bytes: usize, site: Site) -> Result<Self> {
        let vector = Self::wrapping(device, 0, bytes, None, site)?;
        WeakStorage::of(&vector).expect("a vector has a storage").allocate(site).map(|()| vector)
    }

    /// Likewise, with zeros.
    pub fn zeroed(device: Device, bytes: usize, site: Site) -> Result<Self> {
        let vector = Self::allocated(device, bytes, site)?;
        call_kernel(find_op("aten::zero_", site)?, &[Owned::Tensor(vector.clone())], false, site)
            .map(|_| vector)
    }

    /// Another tensor over this one's storage, with no history.
    pub fn viewed_as(&self, form: &Form, site: Site) -> Result<Self> {
        let storage = WeakStorage::of(self);
        storage
            .ok_or_else(|| site.error(ErrorKind::Unsupported, "it is not strided"))?
            .view(form, site)
    }

    /// Gives a placeholder this form, and its storage at least `bytes`.
    pub fn resize_placeholder(&self, form: &Form, bytes: usize, site: Site) -> Result<()> {
        // SAFETY: the tensor is alive, and nothing borrows its sizes.
        form.lend(site, |form| unsafe {
            check((loaded().placeholder_resize)(self.as_ptr(), form, bytes), site)
        })
    }

    /// A number on the host, in a tensor of this form, which has no axes.
    pub fn constant(number: Scalar, form: &Form, site: Site) -> Result<Self> {
        let args = [Owned::Number(number), Owned::Number(form.code.into())];
        let results = call_kernel(find_op("aten::scalar_tensor", site)?, &args, false, site)?;
        let tensor = Owned::into_places(results).pop().flatten();
        tensor.expect("the operator gives a tensor").viewed_as(form, site)
    }
}

impl Drop for WeakStorage {
    fn drop(&mut self) {
        // SAFETY: this owns a weak count.
        unsafe { (loaded().storage_release_weak)(self.0.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;

    #[test]
    fn a_placeholder_gets_memory_or_an_error_for_each_use() -> Result<()> {
        let site = Site::here("test");
        let placeholder = || Handle::wrapping(Device::Cpu, 512, 4, None, site).map(Tensor);
        let (bound, failed) = (placeholder()?, placeholder()?);
        WeakStorage::of(&bound.0).unwrap().allocate(site)?;
        bound.fill_(2)?;
        assert_eq!(bound.to_vec::<u8>()?, [2; 4]);
        WeakStorage::of(&failed.0).unwrap().poison(c"no values", site)?;
        for error in [failed.fill_(2).err(), failed.to_vec::<u8>().err(), failed.sum(..).err()] {
            assert!(error.unwrap().message().contains("no values"));
        }
        Ok(())
    }
}
