//! What a [`Sequential`](super::Sequential) can hold.

use crate::error::Result;
use crate::hooks::__private::Call;
use crate::module::Module;
use crate::tensor::Tensor;

/// A module that takes one tensor to another, and so can stand in a
/// [`Sequential`](super::Sequential). No other model needs it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a layer",
    note = "a block in a `Sequential` needs `impl Layer for {Self}`, with its `forward(&self, &Tensor)` in there"
)]
pub trait Layer: Module {
    /// Applies the layer.
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Result<Tensor>;
}

/// Hooks see any layer that is called through a pointer, whether or not it is hookable itself.
macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<L: Layer + ?Sized> Layer for $pointer {
            fn forward(&self, input: &Tensor) -> Result<Tensor> {
                let call = Call::begin(self, &[Some(input)])?;
                call.end(self, L::forward(self, call.input(0, input)))
            }
        }
    )*};
}

pointers!(Box<L>, std::rc::Rc<L>);

/// Their names, for an error.
pub(super) fn spatial_axes(count: usize) -> &'static str {
    match count {
        1 => "length",
        2 => "height, width",
        3 => "depth, height, width",
        _ => "...",
    }
}

/// Makes layers of types that have a `forward` of their own, which is callable with no import.
macro_rules! layers {
    ($(<const $axes:ident>)? for $layer:ty) => {
        impl $(<const $axes: usize>)? $crate::nn::Layer for $layer {
            fn forward(&self, input: &Tensor) -> Result<Tensor> {
                Self::forward(self, input)
            }
        }
    };
    ($($layer:ty),*) => { $($crate::nn::layer::layers!(for $layer);)* };
}
pub(super) use layers;

/// Layers that are one method of `Tensor`, with these settings or none.
macro_rules! stateless {
    ($($(#[$doc:meta])* $layer:ident $(($($name:ident: $given:ty $(=> $kept:ty = $value:expr)?),+))? = $method:ident $(($($fixed:expr),+))?;)*) => {$(
        stateless!(@type $(#[$doc])* $layer $method $($($name: $given $(=> $kept = $value)?),+)?);

        impl $layer {
            /// Applies the layer.
            #[$crate::hooks::hookable]
            #[track_caller]
            pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
                input.$method($($(self.$name),+)? $($($fixed),+)?)
            }
        }

        $crate::nn::layer::layers!($layer);
    )*};
    (@type $(#[$doc:meta])* $layer:ident $method:ident) => {
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, $crate::Module)]
        pub struct $layer;
    };
    (@type $(#[$doc:meta])* $layer:ident $method:ident $($name:ident: $given:ty $(=> $kept:ty = $value:expr)?),+) => {
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $layer {
            $($name: stateless!(@kept $given $(, $kept)?),)+
        }

        impl $layer {
            /// A layer with these settings.
            pub fn new($($name: $given),+) -> Self {
                Self { $($name $(: $value)?),+ }
            }
        }

        impl $crate::Module for $layer {
            fn visit(&self, _: &mut $crate::Visitor<'_>) {}
        }
    };
    (@kept $given:ty) => { $given };
    (@kept $given:ty, $kept:ty) => { $kept };
}
pub(super) use stateless;
