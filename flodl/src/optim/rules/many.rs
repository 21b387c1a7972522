//! Arithmetic on lists of tensors, with one kernel for a whole list where libtorch has one.

use crate::optim::Update;
use crate::raw::{List, aten};
use crate::{DType, Result, Tensor};

/// Tensors of one dtype on one device. Each operation pairs them with those of its arguments.
pub(super) struct Many(pub Vec<Tensor>);

macro_rules! in_place {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $op:literal($($value:expr),*);)*) => {$(
        #[track_caller]
        pub fn $name(&self, $($argument: $type),*) -> Result<()> {
            aten!($op, self.list() $(, $value)*)
        }
    )*};
}

impl Many {
    fn list(&self) -> List<'_> {
        List::of(&self.0)
    }

    /// `self + scale · other`.
    #[track_caller]
    pub fn add(&self, other: &Self, scale: f64) -> Result<Self> {
        aten!("_foreach_add.List", self.list(), other.list(), scale).map(Self)
    }

    /// `self + scale · a · b`.
    #[track_caller]
    pub fn addcmul(&self, a: &Self, b: &Self, scale: f64) -> Result<Self> {
        aten!("_foreach_addcmul.Scalar", self.list(), a.list(), b.list(), scale).map(Self)
    }

    #[track_caller]
    pub fn lerp(&self, end: &Self, weight: f64) -> Result<Self> {
        aten!("_foreach_lerp.Scalar", self.list(), end.list(), weight).map(Self)
    }

    #[track_caller]
    pub fn div(&self, other: &Self) -> Result<Self> {
        aten!("_foreach_div.List", self.list(), other.list()).map(Self)
    }

    /// `self · factor`, for a tensor of one value.
    #[track_caller]
    pub fn times(&self, factor: &Tensor) -> Result<Self> {
        aten!("_foreach_mul.Tensor", self.list(), factor).map(Self)
    }

    /// Each times its own element of a vector.
    #[track_caller]
    pub fn times_each(&self, factors: &Tensor) -> Result<Self> {
        aten!("_foreach_mul.List", self.list(), List::of(&factors.unbind(0)?)).map(Self)
    }

    /// `√self + eps`.
    #[track_caller]
    pub fn root(&self, eps: f64) -> Result<Self> {
        let roots = Self(aten!("_foreach_sqrt", self.list())?);
        aten!("_foreach_add_.Scalar", roots.list(), eps).map(|()| roots)
    }

    in_place! {
        fn add_(other: &Self, scale: f64) = "_foreach_add_.List"(other.list(), scale);
        fn addcmul_(a: &Self, b: &Self, scale: f64) = "_foreach_addcmul_.Scalar"(a.list(), b.list(), scale);
        fn mul_(factor: f64) = "_foreach_mul_.Scalar"(factor);
        fn times_(factor: &Tensor) = "_foreach_mul_.Tensor"(factor);
        fn lerp_(end: &Self, weight: f64) = "_foreach_lerp_.Scalar"(end.list(), weight);
        fn copy_(source: &Self) = "_foreach_copy_"(source.list());
    }

    /// Makes this a running mean of squares.
    #[track_caller]
    pub fn mix_in_squares(&self, values: &Self, decay: f64) -> Result<()> {
        self.mul_(decay)?;
        self.addcmul_(values, values, 1.0 - decay)
    }
}

impl Update<'_> {
    #[track_caller]
    pub(super) fn many(&self, name: &str) -> Result<Many> {
        self.state(name).map(Many)
    }

    /// The gradients, after weight decay. That is added to them, or, if it is `decoupled`, shrinks
    /// the parameters.
    #[track_caller]
    pub(super) fn decay(&self, weight_decay: f64, decoupled: bool) -> Result<Many> {
        let (parameters, grads) = (Many(self.parameters.to_vec()), Many(self.grads.to_vec()));
        if weight_decay == 0.0 {
            Ok(grads)
        } else if decoupled {
            parameters.times_(&(1.0 - (self.lr * weight_decay)?)?).map(|()| grads)
        } else {
            grads.add(&parameters, weight_decay)
        }
    }

    /// Takes the gradients into Adam's running mean and mean square, and returns those.
    #[track_caller]
    pub(super) fn moments(&self, grads: &Many, betas: (f64, f64)) -> Result<[Many; 2]> {
        let (means, squares) = (self.many("exp_avg")?, self.many("exp_avg_sq")?);
        means.lerp_(grads, 1.0 - betas.0)?;
        squares.mix_in_squares(grads, betas.1)?;
        Ok([means, squares])
    }

    /// Adds `direction` to what is kept of the last one, and returns the sum.
    #[track_caller]
    pub(super) fn momentum(&self, direction: &Many, kept: f64) -> Result<Many> {
        let buffers = self.many("momentum_buffer")?;
        buffers.mul_(kept)?;
        buffers.add_(direction, 1.0).map(|()| buffers)
    }

    /// Subtracts `change` from the parameters.
    #[track_caller]
    pub(super) fn descend(&self, change: &Many) -> Result<()> {
        Many(self.parameters.to_vec()).add_(change, -1.0)
    }

    /// The step counts as one `f64` vector, from which a few kernels give all coefficients.
    #[track_caller]
    pub(super) fn counts(&self) -> Result<Tensor> {
        Tensor::stack(self.steps, 0)?.to_dtype(DType::F64)
    }
}

/// `base` to the power of each element.
#[track_caller]
pub(super) fn power(base: f64, exponents: &Tensor) -> Result<Tensor> {
    exponents.full_like(base)?.pow(exponents)
}
