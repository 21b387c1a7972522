//! Keeps indices that only loops see, such as those of max pooling, in 16 or 32 bits instead of 64.
//!
//! ```text
//! before:  at: i64[n] = argmax of each window;  dx = f(dy, at)     every index is below 32768
//! after:   at: i16[n] = argmax of each window;  dx = f(dy, at)
//! ```

use crate::dtype::DType;
use crate::fusion::loops::{Expr, Function, Loop};
use crate::fusion::program::{Program, Work};

pub fn narrow_indices(program: &mut Program) {
    // The largest number in each buffer, if it holds nothing but such indices.
    let mut largest: Vec<_> =
        program.buffers.iter().map(|buffer| buffer.is_temporary().then_some(0)).collect();
    for node in &program.nodes {
        if node.loops().is_empty() {
            node.buffers().into_iter().for_each(|buffer| largest[buffer] = None);
        }
        for body in node.loops() {
            let bounds = bounds(body);
            for store in &body.stores {
                let known = &mut largest[store.access.buffer];
                let bound = bounds[store.value].filter(|_| store.scatter.is_none());
                *known = known.zip(bound).map(|(known, bound)| bound.max(known));
            }
            body.accesses()
                .filter(|access| access.dtype != DType::I64)
                .for_each(|access| largest[access.buffer] = None);
        }
    }
    let narrower = |largest: Option<usize>| {
        [DType::I16, DType::I32]
            .into_iter()
            .find(|dtype| largest.is_some_and(|largest| largest < 1 << (8 * dtype.size() - 1)))
    };
    let dtypes: Vec<_> = largest.into_iter().map(narrower).collect();
    for (buffer, dtype) in program.buffers.iter_mut().zip(&dtypes) {
        buffer.bytes /= dtype.map_or(1, |dtype| DType::I64.size() / dtype.size());
    }
    for node in &mut program.nodes {
        if let Work::Loops(loops) = &mut node.work {
            for access in loops.iter_mut().flat_map(Loop::accesses_mut) {
                access.dtype = dtypes[access.buffer].unwrap_or(access.dtype);
            }
        }
    }
}

/// For each value that is an index or a choice of indices, the most that it can be.
fn bounds(body: &Loop) -> Vec<Option<usize>> {
    let mut bounds: Vec<Option<usize>> = Vec::new();
    for value in &body.values {
        bounds.push(match &value.expr {
            Expr::Index(index) => Some(index.offset + index.reach(&body.sizes)),
            Expr::Apply(Function::Choose, inputs) => {
                bounds[inputs[0]].zip(bounds[inputs[1]]).map(|(a, b)| a.max(b))
            }
            _ => None,
        });
    }
    bounds
}
