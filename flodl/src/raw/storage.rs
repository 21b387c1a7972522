//! The memory that tensors share, and the forms in which they read it.

use std::ptr::{self, NonNull};

use flodl_sys::{flodl_form, flodl_storage};

use super::status::check;
use super::{Handle, Layout, loaded};
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::ordering::Region;

/// All that tells one tensor from another over the same storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub layout: Layout,
    /// libtorch's `ScalarType`, which may have no [`DType`].
    code: i32,
    element_size: usize,
    is_conj: bool,
    is_neg: bool,
}

impl Form {
    pub fn new(dtype: DType, layout: Layout) -> Self {
        Self {
            layout,
            code: dtype.code(),
            element_size: dtype.size(),
            is_conj: false,
            is_neg: false,
        }
    }

    pub fn of(tensor: &Handle) -> Self {
        let info = tensor.info();
        Self {
            layout: tensor.layout(),
            code: info.dtype,
            element_size: info.element_size,
            is_conj: info.is_conj,
            is_neg: info.is_neg,
        }
    }

    /// The dtype, if the elements are real numbers that mean what their bits say.
    pub fn plain_dtype(&self) -> Option<DType> {
        DType::from_code(self.code).filter(|dtype| !dtype.is_complex() && !self.is_neg)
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

/// While it lives, no other storage takes this one's [`Facts::storage`](super::Facts::storage).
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
        let Layout { sizes, strides, offset } = &form.layout;
        ensure!(sizes.len() == strides.len(), site, Shape, "{sizes:?} has the strides {strides:?}");
        let form = flodl_form {
            sizes: sizes.as_ptr().cast(),
            strides: strides.as_ptr().cast(),
            rank: sizes.len(),
            offset: *offset as i64,
            dtype: form.code,
            is_conj: form.is_conj,
            is_neg: form.is_neg,
        };
        let mut view = ptr::null_mut();
        // SAFETY: both lists have that length, the shim checks the view against the storage, and
        // success gives a count on a tensor.
        unsafe {
            check((loaded().storage_view)(self.0.as_ptr(), &form, &mut view), site)?;
            Ok(Handle::adopt(view).expect("a view is a tensor"))
        }
    }

    /// Exchanges the memory of two storages of one size and device, under all their tensors.
    pub fn swap(&self, other: &Self, site: Site) -> Result<()> {
        // SAFETY: both own a weak count, and no slice of a storage is ever lent out.
        unsafe { check((loaded().storage_swap)(self.0.as_ptr(), other.0.as_ptr()), site) }
    }

    /// Frees its memory. None of its tensors may be read until a swap or a refill has given it other memory.
    pub fn free(&self, site: Site) -> Result<()> {
        // SAFETY: as for `swap`.
        unsafe { check((loaded().storage_free)(self.0.as_ptr()), site) }
    }

    /// Gives it memory, with any values, if it has none.
    pub fn refill(&self, site: Site) -> Result<()> {
        // SAFETY: as for `swap`.
        unsafe { check((loaded().storage_refill)(self.0.as_ptr()), site) }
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
    fn a_refill_gives_memory_only_to_a_storage_with_none() -> Result<()> {
        let (x, site) = (Tensor::ones(&[4], Default::default())?, Site::here("test"));
        let storage = WeakStorage::of(&x.0).unwrap();
        storage.refill(site)?;
        assert_eq!(x.to_vec::<f32>()?, [1.0; 4]);
        storage.free(site)?;
        assert!(x.address().is_null());
        storage.refill(site)?;
        x.fill_(2)?;
        assert_eq!(x.to_vec::<f32>()?, [2.0; 4]);
        Ok(())
    }
}
