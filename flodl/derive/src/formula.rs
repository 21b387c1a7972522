//! `formula!`: each operand becomes a term, whose operators pass errors on.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{BinOp, Expr, ExprBinary, ExprUnary, UnOp};

pub fn expand(formula: &Expr) -> TokenStream {
    let term = term(formula);
    quote! {{
        use ::flodl::__private::ToTerm as _;
        ::flodl::__private::Term::finish(#term)
    }}
}

fn term(expression: &Expr) -> TokenStream {
    match expression {
        Expr::Paren(inner) => term(&inner.expr),
        Expr::Group(inner) => term(&inner.expr),
        Expr::Unary(ExprUnary { op: UnOp::Neg(sign), expr, .. }) => {
            let operand = term(expr);
            quote_spanned!(sign.span()=> ::core::ops::Neg::neg(#operand))
        }
        Expr::Binary(ExprBinary { left, op, right, .. }) => {
            // With the operator's span, an error has its line and column.
            let function = match op {
                BinOp::Add(_) => quote_spanned!(op.span()=> ::core::ops::Add::add),
                BinOp::Sub(_) => quote_spanned!(op.span()=> ::core::ops::Sub::sub),
                BinOp::Mul(_) => quote_spanned!(op.span()=> ::core::ops::Mul::mul),
                BinOp::Div(_) => quote_spanned!(op.span()=> ::core::ops::Div::div),
                _ => return operand(expression),
            };
            let (left, right) = (term(left), term(right));
            quote_spanned!(op.span()=> #function(#left, #right))
        }
        _ => operand(expression),
    }
}

fn operand(expression: &Expr) -> TokenStream {
    quote_spanned!(expression.span()=> (#expression).to_formula_term())
}
