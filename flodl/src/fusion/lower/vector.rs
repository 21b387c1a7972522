//! The product of one row with a matrix, as each layer has when a model decodes one token.
//!
//! Such a product is limited by reading the matrix, which a loop does as fast as cuBLAS. And loops can be fused: a
//! gate's two products and its activation become one kernel.

use super::Signature;
use super::reduce::way;
use crate::fusion::loops::{Builder, Fold, Loop, Way, held_as};
use crate::fusion::program::{Call, Kind, Product, Program};

/// Whether [`product`] may be the rule for this call.
pub(super) fn is_product(call: &Call) -> bool {
    matches!(call.op.name(), "mm" | "addmm")
        && matches!(call.kind(), Kind::Product(Product { left, right, .. })
            if left.sizes()[0] == 1 && right.sizes()[0] > 1 && way(right, 1) == Way::Across)
}

pub(super) fn product(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (row, matrix, result) = (
        call.tensor(if call.has("mat1") { "mat1" } else { "self" })?,
        call.tensor("mat2")?,
        call.result(0)?,
    );
    let (&[depth, columns], dtype) = (matrix.sizes(), held_as(result.real_dtype()?)) else {
        return None;
    };
    let builder = Builder::new(&[columns, depth]);
    let terms = builder.load(row)?.to(dtype) * builder.read(builder.access(matrix, [1, 0])?);
    let mut sum = terms.reduce(Fold::Sum, 0b10, Way::Across);
    if call.has("mat1") {
        let bias = call
            .tensor("self")
            .filter(|_| [call.real("alpha"), call.real("beta")] == [Some(1.0); 2])?;
        let axes = if bias.sizes().len() == 2 { &[1, 0][..] } else { &[0] };
        sum = sum + builder.read(builder.access(bias, axes.iter().copied())?);
    }
    builder.write(builder.access(result, [1, 0])?, sum);
    Some(vec![builder.finish()])
}
