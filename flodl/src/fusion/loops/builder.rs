//! Writing a loop as ordinary arithmetic.

use std::cell::RefCell;
use std::ops;

use super::{
    Access, Affine, Expr, Fold, Function, Loop, Mask, Reduction, Scatter, Store, ValueId, Values,
    Way, held_as,
};
use crate::dtype::DType;
use crate::fusion::buffers::Operand;
use crate::scalar::Scalar;

pub(in crate::fusion) struct Builder {
    sizes: Vec<usize>,
    values: RefCell<Values>,
    stores: RefCell<Vec<Store>>,
}

/// A number at each point of the loop.
#[derive(Clone, Copy)]
pub(in crate::fusion) struct Val<'a> {
    builder: &'a Builder,
    id: ValueId,
}

impl Builder {
    pub fn new(sizes: &[usize]) -> Self {
        Self { sizes: sizes.to_vec(), values: RefCell::default(), stores: RefCell::default() }
    }

    pub fn finish(&self) -> Loop {
        self.values.take().into_loop(self.sizes.clone(), self.stores.take())
    }

    fn add(&self, expr: Expr, dtype: DType) -> Val<'_> {
        Val { builder: self, id: self.values.borrow_mut().add(expr, dtype) }
    }

    /// An access to the operand, whose axes map to these `axes` of the loop. An axis of length 1 is broadcast.
    pub fn access(
        &self,
        operand: &Operand,
        axes: impl IntoIterator<Item = usize>,
    ) -> Option<Access> {
        let (layout, mut axes) = (&operand.form.layout, axes.into_iter());
        let mut strides = vec![0; self.sizes.len()];
        for (&size, &stride) in layout.sizes.iter().zip(&layout.strides) {
            let axis = axes.next();
            if size != 1 {
                strides[axis.filter(|&axis| self.sizes.get(axis) == Some(&size))?] = stride;
            }
        }
        let at = Affine { offset: layout.offset, strides };
        Some(Access {
            buffer: operand.buffer,
            dtype: operand.form.plain_dtype()?,
            at,
            lookup: None,
        })
    }

    /// The operand, with its last axis on the loop's last.
    pub fn broadcast(&self, operand: &Operand) -> Option<Access> {
        self.access(operand, self.sizes.len().saturating_sub(operand.sizes().len())..)
    }

    pub fn read(&self, access: Access) -> Val<'_> {
        let dtype = held_as(access.dtype);
        self.add(Expr::Load(access), dtype)
    }

    pub fn load(&self, operand: &Operand) -> Option<Val<'_>> {
        Some(self.read(self.broadcast(operand)?))
    }

    /// An indexed load. `access` must have a lookup, and `index` must be below the lookup's count.
    pub fn gather(&self, access: Access, index: Val<'_>) -> Val<'_> {
        let dtype = held_as(access.dtype);
        self.add(Expr::Gather(access, index.id), dtype)
    }

    /// An indexed store, with the same requirements as `gather`.
    pub fn scatter(&self, access: Access, index: Val<'_>, value: Val<'_>, adds: bool) {
        let (value, scatter) = (value.to(access.dtype).id, Some(Scatter { index: index.id, adds }));
        self.stores.borrow_mut().push(Store { scatter, ..Store::new(access, value) });
    }

    pub fn write(&self, access: Access, value: Val<'_>) {
        let value = value.to(access.dtype).id;
        self.stores.borrow_mut().push(Store::new(access, value));
    }

    pub fn store(&self, operand: &Operand, value: Val<'_>) -> Option<()> {
        self.write(self.broadcast(operand)?, value);
        Some(())
    }

    /// A number, as precise as a kernel holds one of `dtype`.
    pub fn constant(&self, number: Scalar, dtype: DType) -> Option<Val<'_>> {
        let (real, integer) = match number {
            Scalar::Bool(flag) => (f64::from(flag), i64::from(flag)),
            Scalar::Int(number) => (number as f64, number),
            Scalar::Float(number) => (number, number as i64),
            Scalar::Complex(_) => return None,
        };
        let bits = match held_as(dtype) {
            DType::Bool => u64::from(real != 0.0),
            DType::I64 => integer as u64,
            DType::F32 => f64::from(real as f32).to_bits(),
            _ => real.to_bits(),
        };
        Some(self.add(Expr::Constant(bits), held_as(dtype)))
    }

    /// `offset + Σ index · stride`, as an integer.
    pub fn index(&self, offset: usize, strides: &[usize]) -> Val<'_> {
        self.add(Expr::Index(Affine { offset, strides: strides.to_vec() }), DType::I64)
    }

    pub fn index_along(&self, axis: usize) -> Val<'_> {
        self.index(0, &Vec::from_iter((0..self.sizes.len()).map(|own| usize::from(own == axis))))
    }
}

/// The second argument of a binary operation: a value or a plain number.
pub(in crate::fusion) trait Other<'a> {
    fn beside(self, first: Val<'a>) -> Val<'a>;
}

impl<'a> Other<'a> for Val<'a> {
    fn beside(self, first: Val<'a>) -> Val<'a> {
        self.to(first.dtype())
    }
}

impl<'a> Other<'a> for f64 {
    fn beside(self, first: Val<'a>) -> Val<'a> {
        first.builder.constant(Scalar::Float(self), first.dtype()).expect("it is real")
    }
}

impl<'a> Val<'a> {
    pub fn dtype(self) -> DType {
        self.builder.values.borrow().dtype(self.id)
    }

    /// Rounded as a tensor of `dtype` would have it.
    pub fn to(self, dtype: DType) -> Self {
        Self { id: self.builder.values.borrow_mut().convert(self.id, dtype), ..self }
    }

    /// A constant of its type.
    pub fn like(self, number: f64) -> Self {
        number.beside(self)
    }

    fn call(self, function: Function, others: &[Self]) -> Self {
        let inputs = [self].iter().chain(others).map(|input| input.id).collect();
        self.builder.add(Expr::Apply(function, inputs), function.dtype(self.dtype()))
    }

    pub fn apply(self, function: Function) -> Self {
        self.call(function, &[])
    }

    pub fn with(self, function: Function, other: impl Other<'a>) -> Self {
        self.call(function, &[other.beside(self)])
    }

    /// `self · factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Other<'a>, addend: impl Other<'a>) -> Self {
        self.call(Function::MulAdd, &[factor.beside(self), addend.beside(self)])
    }

    pub fn lt(self, other: impl Other<'a>) -> Self {
        self.with(Function::Less, other)
    }

    pub fn le(self, other: impl Other<'a>) -> Self {
        self.with(Function::LessOrEqual, other)
    }

    pub fn gt(self, other: impl Other<'a>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn ge(self, other: impl Other<'a>) -> Self {
        other.beside(self).le(self)
    }

    pub fn eq(self, other: impl Other<'a>) -> Self {
        self.with(Function::Equal, other)
    }

    /// Itself where `condition` holds, and elsewhere `other`.
    pub fn if_else(self, condition: Self, other: impl Other<'a>) -> Self {
        self.call(Function::Choose, &[other.beside(self), condition.to(DType::Bool)])
    }

    /// Itself, and a device fault wherever `condition` does not hold.
    pub fn checked(self, condition: Self) -> Self {
        self.call(Function::Checked, &[condition])
    }

    pub fn reduce(self, fold: Fold, axes: Mask, way: Way) -> Self {
        self.builder.add(Expr::Reduce(Reduction { fold, axes, way }, self.id), self.dtype())
    }

    /// The sum of the elements up to and including this one.
    pub fn scan(self, axis: usize) -> Self {
        let ordered = self.call(Function::InOrder, &[self.builder.index_along(axis)]);
        ordered.reduce(Fold::Scan, 1 << axis, Way::Across)
    }

    /// The mean along `axes`, and the sum of the squared distances from it.
    pub fn moments(self, axes: Mask, way: Way) -> (Self, Self) {
        let total = self.reduce(Fold::Moments, axes, way);
        (total.apply(Function::Mean), total.apply(Function::Squares))
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident = $function:ident;)*) => {$(
        impl<'a, T: Other<'a>> ops::$trait<T> for Val<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.with(Function::$function, other)
            }
        }

        impl<'a> ops::$trait<Val<'a>> for f64 {
            type Output = Val<'a>;

            fn $method(self, other: Val<'a>) -> Val<'a> {
                other.like(self).with(Function::$function, other)
            }
        }
    )*};
}

operators! {
    Add::add = Add;
    Sub::sub = Sub;
    Mul::mul = Mul;
    Div::div = Div;
    BitAnd::bitand = And;
    BitOr::bitor = Or;
    BitXor::bitxor = Xor;
}

impl ops::Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Function::Neg)
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.to(DType::Bool).apply(Function::Not)
    }
}
