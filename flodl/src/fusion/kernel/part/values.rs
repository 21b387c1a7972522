//! The source of single values, and of the addresses that they come from and go to.

use super::Writer;
use super::constants::{constant, literal};
use crate::dtype::DType;
use crate::fusion::kernel::template::size;
use crate::fusion::loops::{Access, Affine, Expr, Value, ValueId, axes_of};
use crate::fusion::program::Buffer;

impl Writer<'_> {
    pub(super) fn define(&mut self, id: ValueId) {
        let Value { expr, dtype } = &self.body.values[id];
        let text = match expr {
            Expr::Constant(bits) if self.folded[id] => literal(*bits, *dtype),
            Expr::Constant(bits) => constant(*bits, *dtype),
            Expr::Load(access) | Expr::Gather(access, _) => {
                format!("widen({})", self.element(id, access))
            }
            Expr::Product(..) => format!("widen(l{id}.at[e])"),
            Expr::Index(index) => {
                let element = match self.stride_along_row(index).unwrap_or(0) {
                    0 => String::new(),
                    // This shows the compiler what the elements of a run have in common.
                    1 if self.runs_start_at_multiples(index, self.plan.width) => " | e".to_owned(),
                    stride => format!(" + Index(e) * {}", size(stride)),
                };
                // Told that it fits 32 bits, the compiler compares it in one instruction.
                let narrow = if self.has_long_indices { "i64" } else { "i32" };
                format!("{narrow}(Index({}){}{element})", size(index.offset), offsets(index))
            }
            Expr::Convert(to, input) => format!("rounded<{to}>(v{input})"),
            Expr::Reduce(..) if !self.plan.table.scopes[id].by_column => format!("t{id}.add_up()"),
            Expr::Reduce(..) => format!("t{id}.at[k][e]"),
            Expr::Apply(function, inputs) => {
                let suffix = if *dtype == DType::F32 { "f" } else { "" };
                let source = function.source().replace("$f", suffix);
                let inputs = inputs.iter().enumerate();
                inputs.fold(source, |text, (at, input)| {
                    text.replace(&format!("${at}"), &format!("v{input}"))
                })
            }
        };
        let kind = if expr.is_spread() { format!("Spread<{dtype}>") } else { dtype.to_string() };
        emit!(self, "const {kind} v{id} = {text};");
    }

    pub(super) fn element(&self, id: ValueId, access: &Access) -> String {
        let by_column = self.plan.table.scopes[id].by_column;
        match self.body.values[id].expr {
            Expr::Gather(_, index) if !by_column => {
                format!(
                    "load({}{})",
                    self.address(access),
                    looked_up(access, &format!("Index(v{index})"))
                )
            }
            Expr::Gather(_, index) if !self.is_same_in_run(index) => {
                format!("load({})", self.element_address(access, Some(index)))
            }
            _ if !by_column => format!("load({})", self.address(access)),
            _ if self.held[id] => format!("l{id}[k].at[e]"),
            _ => format!("l{id}.at[e]"),
        }
    }

    pub(super) fn is_same_in_run(&self, id: ValueId) -> bool {
        axes_of(self.plan.table.columns)
            .next_back()
            .is_none_or(|last| self.axes[id] >> last & 1 == 0)
    }

    pub(super) fn address(&self, access: &Access) -> String {
        let start = (access.buffer, access.dtype, access.at.offset);
        let pointer = self.pointers.iter().position(|at| (at.buffer, at.dtype, at.offset) == start);
        format!(
            "p{} + (Index(0){})",
            pointer.expect("each access has a pointer"),
            offsets(&access.at)
        )
    }

    /// The address of element `e` of a run. `index` is the value that indexes the access's lookup, if it has one.
    pub(super) fn element_address(&self, access: &Access, index: Option<ValueId>) -> String {
        let stride = size(self.stride_along_row(&access.at).unwrap_or(0));
        let row =
            index.map_or(String::new(), |index| looked_up(access, &format!("Index(v{index})")));
        format!("{}{row} + Index(e) * {stride}", self.address(access))
    }

    fn stride_along_row(&self, at: &Affine) -> Option<usize> {
        axes_of(self.plan.table.columns).next_back().map(|last| at.strides[last])
    }

    /// Whether `at` is a multiple of `of` at the start of every run. `of` must divide the width of a run.
    fn runs_start_at_multiples(&self, at: &Affine, of: usize) -> bool {
        starts_at_multiples(at, axes_of(self.plan.table.columns).next_back(), of)
    }

    /// What `load_run` and `store_run` both take, such as `<4, true>(p0 + i0, 1`. See `runs.cuh`.
    pub(super) fn run_arguments(
        &self,
        access: &Access,
        index: Option<ValueId>,
        pitch: usize,
    ) -> String {
        let (width, stride) = (self.plan.width, self.stride_along_row(&access.at).unwrap_or(0));
        let alignment = width.min(Buffer::ALIGNMENT / access.dtype.size());
        let is_whole = stride == 1
            && self.program.buffers[access.buffer].is_aligned
            && self.runs_start_at_multiples(&access.at, alignment)
            && access.lookup.is_none_or(|lookup| lookup.stride.is_multiple_of(alignment))
            && pitch.is_multiple_of(alignment);
        let row = index.map_or(String::new(), |index| looked_up(access, &format!("x{index}")));
        let share = if pitch == 0 { String::new() } else { format!(" + part * {}", size(pitch)) };
        format!("<{width}, {is_whole}>({}{row}{share}, {}", self.address(access), size(stride))
    }
}

/// Whether `at` is a multiple of `of` wherever the index on the axis `along` is zero.
pub(super) fn starts_at_multiples(at: &Affine, along: Option<usize>, of: usize) -> bool {
    let others = at.strides.iter().enumerate().filter(|(axis, _)| Some(*axis) != along);
    others.map(|(_, stride)| *stride).chain([at.offset]).all(|start| start.is_multiple_of(of))
}

/// Such as ` + i0 * 8 + i1 * 1`.
fn offsets(at: &Affine) -> String {
    axes_of(at.axes()).map(|axis| format!(" + i{axis} * {}", size(at.strides[axis]))).collect()
}

/// Such as ` + x3 * 8`.
fn looked_up(access: &Access, index: &str) -> String {
    access.lookup.map_or(String::new(), |lookup| format!(" + {index} * {}", size(lookup.stride)))
}
