//! Operators that read or write at indices which a tensor gives.
//!
//! ```text
//! out = zeros.index_add(0, to, x.index_select(0, from) * w)
//! out[n][c] = 0;  then  out[to[e]][c] += x[from[e]][c] * w[e]
//! ```

use super::movement::{copy, fill};
use super::signature::wrapped;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Access, Builder, Lookup, Loop, Val, held_as};
use crate::fusion::program::{Arg, Operand, Program};
use crate::scalar::Scalar;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "embedding" => |call, _| gathered(call, "weight", &Indexing::of_rows(call)?),
        "index_select" => |call, _| gathered(call, "self", &Indexing::of_slices(call)?),
        "gather" => |call, _| gathered(call, "self", &Indexing::of_elements(call)?),
        "index" => |call, _| gathered(call, "self", &Indexing::of_list(call)?),
        "flip" => flipped,
        "index_add" | "index_copy" => slices_scattered,
        "index_fill" => slices_filled,
        "scatter" | "scatter_add" => elements_scattered,
        "index_put" | "_index_put_impl" => put,
        "embedding_dense_backward" => embedding_backward,
        _ => return None,
    })
}

/// How the points of a loop reach a table's elements.
struct Indexing<'a> {
    sizes: Vec<usize>,
    /// One for each of the table's axes.
    axes: Vec<Along<'a>>,
    /// A negative index counts from the end.
    wraps: bool,
}

enum Along<'a> {
    /// The table's axis follows this axis of the loop, which may be shorter.
    Loop(usize),
    /// The table's axis is indexed by this tensor, whose axes map to the loop's, starting at the given one.
    Tensor(&'a Operand, usize),
}

impl<'a> Indexing<'a> {
    /// As `embedding` has it. The table may be the result.
    fn of_rows(call: &'a Signature<'_>) -> Option<Self> {
        let indices = call.tensor("indices")?;
        let sizes = [indices.sizes(), &[*call.result(0)?.sizes().last()?]].concat();
        let axes = vec![Along::Tensor(indices, 0), Along::Loop(sizes.len() - 1)];
        Some(Self { sizes, axes, wraps: false })
    }

    /// As `index_select` has it.
    fn of_slices(call: &'a Signature<'_>) -> Option<Self> {
        let (mut sizes, index) = (call.tensor("self")?.sizes().to_vec(), call.tensor("index")?);
        let axis = call.axis("dim", sizes.len())?;
        sizes[axis] = index.numel();
        let mut axes = Vec::from_iter((0..sizes.len()).map(Along::Loop));
        axes[axis] = Along::Tensor(index, axis);
        Some(Self { sizes, axes, wraps: false })
    }

    /// As `gather` has it.
    fn of_elements(call: &'a Signature<'_>) -> Option<Self> {
        let (rank, index) = (call.tensor("self")?.sizes().len(), call.tensor("index")?);
        let mut axes = Vec::from_iter((0..rank).map(Along::Loop));
        axes[call.axis("dim", rank)?] = Along::Tensor(index, 0);
        (index.sizes().len() == rank).then(|| Self {
            sizes: index.sizes().to_vec(),
            axes,
            wraps: false,
        })
    }

    /// As `x[i, :, j]` has it. The indices are broadcast together. Their axes take the place of the indexed
    /// ones if those are neighbours, and otherwise come first.
    fn of_list(call: &'a Signature<'_>) -> Option<Self> {
        let (table, list) = (call.tensor("self")?.sizes(), call.list("indices")?);
        let is_indexed = |axis: &usize| !matches!(list.get(*axis), None | Some(Arg::None));
        let (indexed, plain): (Vec<_>, Vec<_>) = (0..table.len()).partition(is_indexed);
        let tensors =
            indexed.iter().map(|&axis| list[axis].as_tensor()).collect::<Option<Vec<_>>>()?;
        let rank = tensors.iter().map(|index| index.sizes().len()).max()?;
        let length =
            |back| tensors.iter().filter_map(|own| own.sizes().iter().nth_back(back)).max();
        let first = if indexed.last()? - indexed[0] < indexed.len() { indexed[0] } else { 0 };

        let mut sizes = Vec::from_iter(plain.iter().map(|&axis| table[axis]));
        sizes.splice(first..first, (0..rank).rev().filter_map(length).copied());
        let along = |axis| match plain.binary_search(&axis) {
            Ok(place) => Along::Loop(if place < first { place } else { place + rank }),
            Err(plain_before) => {
                let index = tensors[axis - plain_before];
                Along::Tensor(index, first + rank - index.sizes().len())
            }
        };
        Some(Self { sizes, axes: (0..table.len()).map(along).collect(), wraps: true })
    }

    /// The access to the table, and the index for its lookup. An index out of range on any axis is a device fault.
    fn locate<'b>(&self, table: &Operand, builder: &'b Builder) -> Option<(Access, Val<'b>)> {
        let (mut rest, mut loop_axes, mut parts) = (table.clone(), Vec::new(), Vec::new());
        for (axis, along) in self.axes.iter().enumerate() {
            let (length, own) = (*table.sizes().get(axis)?, &mut rest.form.layout.sizes[axis]);
            match *along {
                Along::Loop(on) => {
                    *own = Some(self.sizes[on]).filter(|&size| size <= length)?;
                    loop_axes.push(on);
                }
                Along::Tensor(index, first) => {
                    matches!(index.dtype()?, DType::I32 | DType::I64).then_some(())?;
                    let mut index = builder.read(builder.access(index, first..)?);
                    if self.wraps {
                        index = (index + length as f64).if_else(index.lt(0.0), index);
                    }
                    parts.push((axis, index.checked(index.ge(0.0) & index.lt(length as f64))));
                    *own = 1;
                    loop_axes.push(first);
                }
            }
        }
        with_lookup(builder.access(&rest, loop_axes)?, table, &parts)
    }

    /// Loops that put `value` in the table, which starts as `start` or else as zeros. Sums of 16-bit numbers
    /// are made in `f32`, and rounded once.
    fn scatter(
        &self,
        (start, table): (Option<&Operand>, &Operand),
        adds: bool,
        program: &mut Program,
        value: impl for<'b> FnOnce(&'b Builder) -> Option<Val<'b>>,
    ) -> Option<Vec<Loop>> {
        let dtype = if adds { held_as(table.real_dtype()?) } else { table.dtype()? };
        let is_own = table.dtype() == Some(dtype);
        let sums = if is_own { table.clone() } else { program.scratch(dtype, table.sizes()) };
        let mut loops = match start {
            Some(start) if *start == sums => Vec::new(),
            Some(start) => vec![copy(&sums, start)?],
            None => vec![fill(&sums, Scalar::Int(0))?],
        };
        let builder = Builder::new(&self.sizes);
        let (access, index) = self.locate(&sums, &builder)?;
        builder.scatter(access, index, value(&builder)?, adds);
        loops.push(builder.finish());
        if !is_own {
            loops.push(copy(table, &sums)?);
        }
        Some(loops)
    }
}

/// Gives an access one lookup for several of a table's axes, each with its index.
pub(super) fn with_lookup<'b>(
    access: Access,
    table: &Operand,
    parts: &[(usize, Val<'b>)],
) -> Option<(Access, Val<'b>)> {
    let stride_of =
        |axis: usize| if table.sizes()[axis] > 1 { table.form.layout.strides[axis] } else { 0 };
    let stride = parts.iter().map(|&(axis, _)| stride_of(axis)).fold(0, common_divisor);
    let step = |axis| stride_of(axis).checked_div(stride).unwrap_or(0);
    let last: usize = parts.iter().map(|&(axis, _)| (table.sizes()[axis] - 1) * step(axis)).sum();
    let terms = parts.iter().map(|&(axis, index)| match step(axis) {
        1 => index,
        step => index * step as f64,
    });
    let lookup = Some(Lookup { count: last + 1, stride });
    Some((Access { lookup, ..access }, terms.reduce(|sum, term| sum + term)?))
}

/// The table's element at these indices, each with its axis. The table's other axes are the loop's.
pub(super) fn looked_up<'b>(
    table: &Operand,
    parts: &[(usize, Val<'b>)],
    builder: &'b Builder,
) -> Option<Val<'b>> {
    let rest = parts.iter().fold(table.clone(), |rest, &(axis, _)| rest.sliced(axis, 0, 1, 1));
    let (access, index) = with_lookup(builder.broadcast(&rest)?, table, parts)?;
    Some(builder.gather(access, index))
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

fn gathered(call: &Signature<'_>, table: &str, indexing: &Indexing<'_>) -> Option<Vec<Loop>> {
    let builder = Builder::new(&indexing.sizes);
    let (access, index) = indexing.locate(call.tensor(table)?, &builder)?;
    builder.store(call.result(0)?, builder.gather(access, index))?;
    Some(vec![builder.finish()])
}

/// A stride cannot be negative, so the reversed axes are looked up.
fn flipped(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor("self")?, call.result(0)?);
    let (builder, mut parts) = (Builder::new(input.sizes()), Vec::new());
    for axis in call.integers("dims")? {
        let axis = wrapped(axis, input.sizes().len())?;
        parts.push((axis, (input.sizes()[axis] - 1) as f64 - builder.index_along(axis)));
    }
    builder.store(result, looked_up(input, &parts, &builder)?)?;
    Some(vec![builder.finish()])
}

/// The table before the call, and after it.
fn changed<'a>(call: &'a Signature<'_>) -> Option<(Option<&'a Operand>, &'a Operand)> {
    Some((Some(call.tensor("self")?), call.result(0)?))
}

fn slices_scattered(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let (adds, dtype) = (call.name == "index_add", call.result(0)?.dtype()?);
    Indexing::of_slices(call)?.scatter(changed(call)?, adds, program, |builder| {
        let source = call.value("source", dtype, builder)?;
        match adds && call.real("alpha")? != 1.0 {
            true => Some(source * call.value("alpha", dtype, builder)?.to(dtype)),
            false => Some(source),
        }
    })
}

fn slices_filled(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let (indexing, dtype) =
        (Indexing { wraps: true, ..Indexing::of_slices(call)? }, call.result(0)?.dtype()?);
    indexing.scatter(changed(call)?, false, program, |builder| call.value("value", dtype, builder))
}

fn elements_scattered(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let (indexing, dtype) =
        (Indexing::of_elements(call).filter(|_| !call.has("reduce"))?, call.result(0)?.dtype()?);
    indexing.scatter(changed(call)?, call.name == "scatter_add", program, |builder| {
        if call.has("value") {
            return call.value("value", dtype, builder);
        }
        let mut source =
            call.tensor("src").filter(|own| own.sizes().len() == indexing.sizes.len())?.clone();
        source.form.layout.sizes.clone_from(&indexing.sizes);
        builder.load(&source)
    })
}

fn put(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let (adds, dtype) = (call.flag("accumulate")?, call.result(0)?.dtype()?);
    let rank = call.tensor("values").map_or(0, |values| values.sizes().len());
    let indexing = Indexing::of_list(call).filter(|own| rank <= own.sizes.len())?;
    indexing.scatter(changed(call)?, adds, program, |builder| call.value("values", dtype, builder))
}

fn embedding_backward(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let indexing =
        Indexing::of_rows(call).filter(|_| call.flag("scale_grad_by_freq") == Some(false))?;
    indexing.scatter((None, call.result(0)?), true, program, |builder| {
        let (grad, padding) =
            (builder.load(call.tensor("grad_output")?)?, call.integer("padding_idx")?);
        let index = builder.read(builder.access(call.tensor("indices")?, 0..)?);
        Some(if padding < 0 { grad } else { grad.if_else(!index.eq(padding as f64), 0.0) })
    })
}
