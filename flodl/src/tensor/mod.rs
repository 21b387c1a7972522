//! The tensor, then one file for each family of operations on it.

mod activation;
#[cfg(feature = "ndarray")]
mod arrays;
mod attention;
mod attention_policy;
mod axes;
mod bounds;
mod by_name;
mod compare;
mod conv;
mod convert;
mod create;
mod display;
mod division;
mod fft;
pub(crate) mod formula;
mod gather;
mod group;
mod host;
mod index;
mod linalg;
mod matrix;
mod norm;
mod operators;
mod overlap;
mod pointwise;
mod pool;
mod random;
mod reduce;
mod resample;
mod scan;
mod shape;
mod sort;
mod table;

pub use crate::tensor_options::TensorOptions;
pub(crate) use attention::future_keys;
pub use attention::{AttentionOptions, Packing};
pub(crate) use attention_policy::with_repeatable_attention;
pub use axes::{Axes, Extent};
pub(crate) use bounds::{Valid, is_checking_indices, set_check_indices};
pub(crate) use by_name::call as call_with_values;
pub use by_name::{OpValue, call_op};
pub use conv::ConvOptions;
pub(crate) use conv::check_extents;
pub use convert::MemoryFormat;
pub use fft::FftNorm;
pub use gather::Reduce;
pub use group::TensorGroup;
pub(crate) use host::reserve;
pub use index::{Index, Indices};
pub use norm::BatchNormOptions;
pub use operators::Operand;
pub(crate) use operators::{Resolved, arithmetic};
pub use pool::PoolOptions;
pub(crate) use random::check_probability;
pub use random::{Generator, manual_seed};
pub use resample::{GridPadding, Interpolation, Pad};
pub use shape::INFER;
pub(crate) use shape::{check_pieces, squarable};

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, Site};
use crate::raw::observe::{self, Event};
use crate::raw::{FromResults, Handle, ToValue, Value};

/// An array of any rank on the CPU or a GPU, which can record how to differentiate its results.
///
/// Operations have PyTorch's names and behaviour. Sizes are `usize`; axes and indices are `isize`
/// and count from the end when negative. A name that ends in `_` works in place, and reads
/// its arguments as they were before, even where they share its memory.
///
/// ```
/// # use flodl::Tensor;
/// let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// let y = (x.matmul(&x)? + 1.0)?.sum(-1)?;
/// assert_eq!(y.to_vec::<f32>()?, [19.0, 39.0]);
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// # Sharing
///
/// `clone` gives another handle to the same tensor, as assignment does in Python;
/// [`copy`](Self::copy) gives new memory. Since handles and views can write each other's elements,
/// a tensor stays on the thread that made it:
///
/// ```compile_fail,E0277
/// let x = flodl::Tensor::zeros(&[1], Default::default()).unwrap();
/// std::thread::spawn(move || x.numel());
/// ```
#[derive(Clone)]
pub struct Tensor(pub(crate) Handle);

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.0.sizes()
    }

    /// The shape as an array, for `let [batch, width] = x.dims()?`. Another rank is an error.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        let site = Site::here("dims");
        self.shape().try_into().map_err(|_| {
            site.error(ErrorKind::Shape, format!("expected {N} axes; got {}", self.0.summary()))
        })
    }

    /// The size of one axis.
    #[track_caller]
    pub fn size(&self, axis: isize) -> Result<usize> {
        let (site, shape) = (Site::here("size"), self.shape());
        let index = usize::try_from(axis).ok().or(shape.len().checked_add_signed(axis));
        index.and_then(|index| shape.get(index).copied()).ok_or_else(|| {
            site.error(ErrorKind::Index, format!("there is no axis {axis} in {}", self.0.summary()))
        })
    }

    /// The number of axes.
    pub fn ndim(&self) -> usize {
        self.0.metadata().rank
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.0.metadata().numel
    }

    /// How many elements apart, in memory, the neighbours along each axis are.
    pub fn strides(&self) -> Vec<usize> {
        self.0.layout().strides
    }

    /// Whether the elements lie in memory in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.0.metadata().is_contiguous
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.metadata().dtype.expect("the shim returns no tensor of another dtype")
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// The address of the first element, on the tensor's device, for another library.
    ///
    /// It is valid while the tensor lives and is not moved. flodl sees nothing of what is done
    /// through it: queue such work on the current stream. A compiled step that asks for it runs eagerly.
    #[track_caller]
    pub fn data_ptr(&self) -> *mut std::ffi::c_void {
        observe::mention(Event::ForeignWork);
        crate::raw::exposed::note(&self.0);
        self.address()
    }

    pub(crate) fn address(&self) -> *mut std::ffi::c_void {
        let offset = self.0.layout().offset * self.dtype().size();
        std::ptr::with_exposed_provenance_mut(self.0.metadata().address + offset)
    }

    /// The dtype and the device, for making another tensor like this one.
    pub fn options(&self) -> TensorOptions {
        TensorOptions { dtype: self.dtype(), device: self.device() }
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl ToValue for Tensor {
    fn to_value(&self) -> Value<'_> {
        self.0.to_value()
    }
}

impl FromResults for Tensor {
    fn from_results(results: &[Value<'_>]) -> Option<Self> {
        Handle::from_results(results).map(Self)
    }
}
