//! An operator's arguments and results.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use flodl_sys::{self as sys, flodl_value};
use num_complex::Complex;

use super::{GeneratorHandle, Handle, device_code, device_from_code, slice};
use crate::device::Device;
use crate::dtype::DType;
use crate::scalar::Scalar;

/// One argument or result, which borrows what it refers to.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Value<'a>(flodl_value, PhantomData<&'a ()>);

/// What a [`Value`] holds.
pub enum View<'a> {
    None,
    Number(Scalar),
    Device(Device),
    Tensor(&'a Handle),
    Generator(&'a GeneratorHandle),
    Text(&'a [u8]),
    List(&'a [Value<'a>]),
    Other,
}

impl Value<'_> {
    fn new(kind: i32, integer: i64) -> Self {
        Self(
            flodl_value { kind, integer, real: 0.0, imaginary: 0.0, pointer: ptr::null() },
            PhantomData,
        )
    }

    pub(super) fn handle<T>(kind: i32, pointer: *mut T) -> Self {
        Self(flodl_value { pointer: pointer.cast(), ..Self::new(kind, 0).0 }, PhantomData)
    }

    fn items<T>(kind: i32, items: &[T]) -> Value<'_> {
        let length = Self::new(kind, items.len() as i64).0;
        Value(flodl_value { pointer: items.as_ptr().cast(), ..length }, PhantomData)
    }

    pub fn view(&self) -> View<'_> {
        let flodl_value { kind, integer, real, imaginary, ref pointer } = self.0;
        let address: *const *const c_void = pointer;
        // SAFETY: the kind says what the pointer is, and the value borrows it. Both handles are
        // transparent wrappers of a pointer that is not null.
        unsafe {
            match kind {
                sys::FLODL_VALUE_NONE => View::None,
                sys::FLODL_VALUE_BOOL => View::Number(Scalar::Bool(integer != 0)),
                sys::FLODL_VALUE_INT => View::Number(Scalar::Int(integer)),
                sys::FLODL_VALUE_FLOAT => View::Number(Scalar::Float(real)),
                sys::FLODL_VALUE_COMPLEX => View::Number(Complex::new(real, imaginary).into()),
                sys::FLODL_VALUE_DEVICE => View::Device(device_from_code(integer)),
                sys::FLODL_VALUE_TENSOR => View::Tensor(&*address.cast()),
                sys::FLODL_VALUE_GENERATOR => View::Generator(&*address.cast()),
                sys::FLODL_VALUE_STRING => View::Text(slice(pointer.cast(), integer as usize)),
                sys::FLODL_VALUE_LIST => View::List(slice(pointer.cast(), integer as usize)),
                _ => View::Other,
            }
        }
    }

    /// Whether it stands for an argument's default.
    pub fn is_unset(&self) -> bool {
        self.0.kind == sys::FLODL_VALUE_DEFAULT
    }

    /// The integer that it is, which may have been given as a size.
    pub fn integer(&self) -> Option<i64> {
        matches!(self.0.kind, sys::FLODL_VALUE_INT | sys::FLODL_VALUE_SIZE)
            .then_some(self.0.integer)
    }

    /// The axes or sizes that it was made of.
    pub fn integers(&self) -> Option<&[i64]> {
        let flodl_value { kind, integer, pointer, .. } = self.0;
        // SAFETY: both kinds borrow that many integers of 64 bits.
        matches!(kind, sys::FLODL_VALUE_INTS | sys::FLODL_VALUE_SIZES)
            .then(|| unsafe { slice(pointer.cast(), integer as usize) })
    }

    /// The first GPU that one of `values` names or is on.
    pub fn first_gpu(values: &[Value<'_>]) -> Option<Device> {
        values.iter().find_map(|value| match value.view() {
            View::List(items) => Self::first_gpu(items),
            _ => value.device().filter(|device| device.is_cuda()),
        })
    }

    /// The device that it names or is on.
    pub fn device(&self) -> Option<Device> {
        match self.view() {
            View::Device(device) => Some(device),
            View::Tensor(tensor) => Some(tensor.device()),
            _ => None,
        }
    }

    /// Visits the tensors among `values`, those in lists too.
    pub fn each_tensor<'a>(values: &'a [Value<'a>], visit: &mut impl FnMut(&'a Handle)) {
        Self::each_place(values, &mut |tensor| tensor.into_iter().for_each(&mut *visit));
    }

    /// Like [`each_tensor`](Self::each_tensor), with none for each value that is no tensor or list.
    pub fn each_place<'a>(values: &'a [Value<'a>], visit: &mut impl FnMut(Option<&'a Handle>)) {
        for value in values {
            match value.view() {
                View::Tensor(tensor) => visit(Some(tensor)),
                View::List(items) => Self::each_place(items, visit),
                _ => visit(None),
            }
        }
    }
}

/// Something that an operator can be given.
pub trait ToValue {
    fn to_value(&self) -> Value<'_>;
}

/// Stands for an argument that keeps its default.
pub struct Unset;

/// A list of anything but integers, which need no wrapper.
pub struct List<'a>(Vec<Value<'a>>);

impl<'a> List<'a> {
    pub fn of<T: ToValue + 'a>(items: impl IntoIterator<Item = &'a T>) -> Self {
        Self(items.into_iter().map(T::to_value).collect())
    }
}

macro_rules! to_value {
    ($($type:ty, $this:pat => $value:expr;)*) => {$(
        impl ToValue for $type {
            fn to_value(&self) -> Value<'_> {
                let $this = self;
                $value
            }
        }
    )*};
}

to_value! {
    Unset, _ => Value::new(sys::FLODL_VALUE_DEFAULT, 0);
    bool, &flag => Value::new(sys::FLODL_VALUE_BOOL, flag.into());
    i64, &number => Value::new(sys::FLODL_VALUE_INT, number);
    isize, &number => Value::new(sys::FLODL_VALUE_INT, number as i64);
    usize, &size => Value::new(sys::FLODL_VALUE_SIZE, size as i64);
    f64, &real => Value(flodl_value { real, ..Value::new(sys::FLODL_VALUE_FLOAT, 0).0 }, PhantomData);
    Complex<f64>, &Complex { re: real, im: imaginary } => Value(
        flodl_value { real, imaginary, ..Value::new(sys::FLODL_VALUE_COMPLEX, 0).0 },
        PhantomData,
    );
    DType, dtype => Value::new(sys::FLODL_VALUE_INT, dtype.code().into());
    Device, &device => Value::new(sys::FLODL_VALUE_DEVICE, device_code(device).into());
    str, text => Value::items(sys::FLODL_VALUE_STRING, text.as_bytes());
    [isize], numbers => Value::items(sys::FLODL_VALUE_INTS, numbers);
    [usize], sizes => Value::items(sys::FLODL_VALUE_SIZES, sizes);
    List<'_>, list => Value::items(sys::FLODL_VALUE_LIST, &list.0);
    Scalar, number => match number {
        Scalar::Bool(flag) => flag.to_value(),
        Scalar::Int(number) => number.to_value(),
        Scalar::Float(number) => number.to_value(),
        Scalar::Complex(number) => number.to_value(),
    };
}

impl<T: ToValue + ?Sized> ToValue for &T {
    fn to_value(&self) -> Value<'_> {
        T::to_value(self)
    }
}

impl<T: ToValue> ToValue for Option<T> {
    fn to_value(&self) -> Value<'_> {
        self.as_ref().map_or(Value::new(sys::FLODL_VALUE_NONE, 0), T::to_value)
    }
}

impl<T, const N: usize> ToValue for [T; N]
where
    [T]: ToValue,
{
    fn to_value(&self) -> Value<'_> {
        self[..].to_value()
    }
}

impl ToValue for Handle {
    fn to_value(&self) -> Value<'_> {
        Value::handle(sys::FLODL_VALUE_TENSOR, self.as_ptr())
    }
}

impl ToValue for GeneratorHandle {
    fn to_value(&self) -> Value<'_> {
        Value::handle(sys::FLODL_VALUE_GENERATOR, self.0)
    }
}
