//! The macros of `flodl`, which documents and re-exports them. This crate is internal.

mod cuda_test;
mod fields;
mod formula;
mod hookable;

use proc_macro::TokenStream;
use syn::{Error, parse_macro_input};

/// Implements `Module` by visiting every field that is not marked `#[module(skip)]`.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(item: TokenStream) -> TokenStream {
    fields::module(parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}

/// Implements `Resumable` for every field that is not marked `#[resumable(skip)]`.
#[proc_macro_derive(Resumable, attributes(resumable))]
pub fn derive_resumable(item: TokenStream) -> TokenStream {
    fields::resumable(parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}

/// It gives a `Result<Tensor>`.
#[proc_macro]
pub fn formula(formula: TokenStream) -> TokenStream {
    formula::expand(&parse_macro_input!(formula)).into()
}

/// It goes on a method of a module.
#[proc_macro_attribute]
pub fn hookable(arguments: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    hookable::expand(parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}

/// The test returns `()` or a `Result<(), E>`.
#[proc_macro_attribute]
pub fn cuda_test(arguments: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    cuda_test::expand(parse_macro_input!(item)).unwrap_or_else(Error::into_compile_error).into()
}
