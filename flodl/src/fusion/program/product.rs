//! A matrix product that a generated kernel does, with a loop as its epilogue.

use super::{Arg, Buffer, Call, Kind, Operand, Product, Program, Touch};
use crate::dtype::DType;
use crate::fusion::loops::{Loop, Mask};
use crate::raw::Layout;

#[derive(Clone)]
pub(crate) struct FusedProduct {
    pub factors: Factors,
    pub(in crate::fusion) tiling: Tiling,
    /// The loop's axes go through the product in row-major order. `columns` are the axes within one row.
    pub epilogue: Loop,
    pub columns: Mask,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::fusion) struct Tiling {
    /// The columns of a tile.
    pub width: usize,
    /// The blocks that share their loads of the right factor.
    pub cluster: usize,
}

/// What a product of 16-bit matrices reads.
#[derive(Clone)]
pub(crate) struct Factors {
    pub dtype: DType,
    pub left: Operand,
    pub right: Operand,
    /// One element for each column, next to each other.
    pub bias: Option<Operand>,
}

/// A matrix as memory has it.
pub(in crate::fusion) struct Lines {
    pub are_rows: bool,
    /// It has a row for each line of neighbouring elements.
    pub matrix: Operand,
}

impl Lines {
    pub fn of(matrix: &Operand) -> Option<Self> {
        let mut matrix = matrix.clone();
        let Layout { sizes, strides, .. } = &mut matrix.form.layout;
        let are_rows = strides.last() == Some(&1);
        if !are_rows {
            sizes.reverse();
            strides.reverse();
        }
        matches!((&sizes[..], &strides[..]), ([_, length], [pitch, 1]) if pitch >= length)
            .then_some(Self { are_rows, matrix })
    }
}

impl Factors {
    /// The factors of a product or of a 1 × 1 convolution, and its result as a contiguous matrix. `None` unless the
    /// tensor memory accelerator (TMA) can read them.
    pub fn of(call: &Call, program: &Program) -> Option<(Self, Operand)> {
        let result = call.results.first()?.as_ref().filter(|own| call.makes == [own.buffer])?;
        let (left, right, bias, result) = match call.kind() {
            Kind::Product(Product { bias, left, right }) => {
                let is_one = |name| call.arg(name).is_none_or(|own| own.as_integer() == Some(1));
                (is_one("alpha") && is_one("beta") && call.arg("use_gelu").is_none())
                    .then_some(())?;
                (left.clone(), right.clone(), bias.cloned(), result.clone())
            }
            Kind::Convolution(convolution) => {
                let (left, right) = of_convolution(call, convolution.weight)?;
                (left, right, None, pixels(result)?)
            }
            _ => return None,
        };
        let dtype =
            result.form.plain_dtype().filter(|own| matches!(own, DType::BF16 | DType::F16))?;
        let factors = Self { dtype, left, right, bias };
        let is_readable = |tensor: &Operand| {
            tensor.form.plain_dtype() == Some(dtype) && tensor.has_tensor_map(program)
        };
        let has_lines = |matrix| Lines::of(matrix).is_some_and(|lines| is_readable(&lines.matrix));
        let is_contiguous =
            |tensor: &Operand, sizes: &[usize]| tensor.sizes() == sizes && tensor.is_contiguous();
        let fit = factors.bias.iter().all(is_readable)
            && [&factors.left, &factors.right, &result].into_iter().all(has_lines)
            && {
                let [rows, _, columns] = factors.lengths();
                is_contiguous(&result, &[rows, columns])
                    && factors.bias.iter().all(|bias| is_contiguous(bias, &[columns]))
            };
        fit.then_some((factors, result))
    }

    /// The result's rows, the length of each sum, and the result's columns.
    pub fn lengths(&self) -> [usize; 3] {
        [self.left.sizes()[0], self.left.sizes()[1], self.right.sizes()[1]]
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Operand> {
        [&self.left, &self.right].into_iter().chain(&self.bias)
    }

    pub(super) fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        [&mut self.left, &mut self.right].into_iter().chain(&mut self.bias)
    }
}

impl FusedProduct {
    pub(super) fn touches(&self) -> Vec<Touch> {
        let factors = self.factors.tensors().map(|factor| factor.touch(false));
        factors.chain(self.epilogue.touches()).collect()
    }
}

/// The forward pass or the input's gradient, if each pixel is simply multiplied by the weight.
fn of_convolution(call: &Call, weight: &Operand) -> Option<(Operand, Operand)> {
    let all_are = |name, value| {
        Some(call.arg(name)?.items().iter().all(|own| own.as_integer() == Some(value)))
    };
    let is_plain = all_are("stride", 1)?
        && all_are("padding", 0)?
        && all_are("groups", 1)?
        && call.arg("transposed")? == &Arg::Number(false.into())
        && call.arg("bias").is_none_or(|bias| *bias == Arg::None);
    let mut matrix = weight.clone();
    let Layout { sizes, strides, .. } = &mut matrix.form.layout;
    (is_plain && sizes.get(2..)? == [1, 1]).then_some(())?;
    sizes.truncate(2);
    strides.truncate(2);
    let image = call.arg("grad_output").or_else(|| {
        sizes.reverse();
        strides.reverse();
        call.arg("input")
    });
    Some((pixels(image?.as_tensor()?)?, matrix))
}

/// A row for each pixel of a dense image with its channels last.
fn pixels(image: &Operand) -> Option<Operand> {
    let &[batch, channels, height, width] = image.sizes() else { return None };
    let mut matrix = image.clone();
    matrix.form.layout.strides = vec![height * width * channels, 1, width * channels, channels];
    matrix.form.reads_as(&image.form).then_some(())?;
    let offset = image.form.layout.offset;
    matrix.form.layout =
        Layout { offset, ..Layout::contiguous(&[batch * height * width, channels]) };
    Some(matrix)
}

impl Operand {
    /// Whether the tensor memory accelerator (TMA) can copy boxes of it.
    pub(in crate::fusion) fn has_tensor_map(&self, program: &Program) -> bool {
        let (layout, per_line) = (&self.form.layout, Buffer::ALIGNMENT / DType::BF16.size());
        let Some((1, others)) = layout.strides.split_last() else { return false };
        matches!(self.form.plain_dtype(), Some(DType::BF16 | DType::F16))
            && self.device == program.device
            && program.buffers[self.buffer].is_aligned
            && layout.sizes.iter().all(|size| (1..1 << 30).contains(size))
            && others.iter().chain([&layout.offset]).all(|step| step.is_multiple_of(per_line))
    }
}
