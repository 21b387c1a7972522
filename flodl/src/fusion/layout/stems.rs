//! Gives a network's first convolution many channels, by gathering the inputs of a few neighbouring outputs into one
//! wide pixel.
//!
//! ```text
//! before:  y = conv(x, w, stride 2)    in memory, x is [n, 224, 224, 3], w [64, 7, 7, 3] and y [n, 112, 112, 64]
//! after:   y = conv(wide, shifted)     wide is [n, 115, 56, 64], shifted [128, 4, 1, 64], and the same y [n, 112, 56, 128]
//! ```
//!
//! A wide pixel has a window from each row within one stride: here 2 rows of 32 elements. The windows overlap, and
//! the new weight has zeros for what an output does not use. Tensor cores take 32 channels at a time, and with three
//! cuDNN needs four times as long as for this larger product.

use super::axes::wanted;
use super::groups::channels_second;
use super::{call_of, list, replace};
use crate::dtype::DType;
use crate::fusion::program::{Arg, Call, Convolution, Kind, Node, Operand, Program, Work};
use crate::fusion::{Target, Trials};
use crate::raw::{Layout, Use};
use crate::scalar::Scalar;

const PURPOSE: &str = "wide_pixels";
const MOST_CHANNELS: usize = 4;
const WIDE_CHANNELS: usize = 32;
/// The elements of one aligned load.
const RUN: usize = 8;
/// A smaller image does not repay the copies.
const LEAST_BYTES_IN_LAUNCHES: usize = 4;

/// Convolutions must have their channels last by now.
pub(super) fn widen_pixels(program: &mut Program, target: &Target, trials: &mut dyn Trials) {
    replace(program, |_, node, program| {
        let stem = Stem::of(call_of(node), target)?;
        match call_of(node).arg("grad_output") {
            None => stem.forward(node, program, trials),
            Some(_) => stem.backward(node, program, trials),
        }
    });
}

struct Stem {
    dtype: DType,
    input: Operand,
    weight: Operand,
    /// Or its gradient.
    output: Operand,
    strides: [usize; 2],
    paddings: [usize; 2],
    /// How many pixels of the output become one.
    outputs: usize,
    /// The elements that a wide pixel has of each row.
    window: usize,
}

impl Stem {
    fn of(call: &Call, target: &Target) -> Option<Self> {
        let Kind::Convolution(Convolution { weight, output }) = call.kind() else { return None };
        let (input, output) = (call.arg("input")?.as_tensor()?, output?);
        let &[_, channels, _, columns] = weight.sizes() else { return None };
        let pair = |name| Some(call.pair(name)?.map(|number| number as usize));
        let (strides, paddings) = (pair("stride")?, pair("padding")?);
        let dtype =
            weight.form.plain_dtype().filter(|own| matches!(own, DType::BF16 | DType::F16))?;
        (channels <= MOST_CHANNELS
            && output.form.reads_as(&wanted(output).form)
            && input.form.bytes() >= LEAST_BYTES_IN_LAUNCHES * target.launch_bytes
            && (pair("dilation")?, call.arg("groups")?.as_integer()?) == ([1, 1], 1)
            && call.arg("transposed")?.as_number()? == Scalar::Bool(false))
        .then_some(())?;

        let needed = |outputs: usize| channels * (columns + (outputs - 1) * strides[1]);
        let fits = |&outputs: &usize| {
            output.sizes()[3].is_multiple_of(outputs) && needed(outputs) <= WIDE_CHANNELS
        };
        let outputs = [4, 2].into_iter().find(fits).unwrap_or(1);
        let mut windows = (needed(outputs).next_multiple_of(RUN)..).step_by(RUN);
        let window = windows.find(|window| (window * strides[0]).is_multiple_of(WIDE_CHANNELS))?;
        // The windows of a long filter overlap so much that they would dwarf the input and the output.
        let per_pixel = outputs * (channels * strides[0] * strides[1] + output.sizes()[1]);
        (window <= WIDE_CHANNELS || strides[0] * window <= 2 * per_pixel).then_some(())?;
        let [input, weight, output] = [input, weight, output].map(Clone::clone);
        Some(Self { dtype, input, weight, output, strides, paddings, outputs, window })
    }

    /// The new weight's `[outputs, rows, columns, channels]`.
    fn weight_in_memory(&self) -> [usize; 4] {
        let (sizes, down) = (self.weight.sizes(), self.strides[0]);
        [self.outputs * sizes[0], sizes[2].div_ceil(down), 1, down * self.window]
    }

    /// The old weight's places in the new one, after an axis for the pixels of the output.
    fn shifted(&self, wide: &Operand) -> Operand {
        let (sizes, filter) = (self.weight.sizes(), wide.form.layout.strides[0]);
        let pixel = sizes[0] * filter + self.strides[1] * sizes[1];
        view(wide, [&[self.outputs], sizes].concat(), vec![pixel, filter, 1, self.window, sizes[1]])
    }

    fn wide_output(&self) -> Operand {
        let &[batch, channels, rows, columns] = self.output.sizes() else { unreachable!() };
        image(&self.output, [batch, rows, columns / self.outputs, channels * self.outputs])
    }

    /// The nodes that pad the input and gather its windows, and the result.
    fn wide_input(&self, node: &Node, program: &mut Program) -> Option<([Node; 2], Operand)> {
        let &[batch, channels, rows, columns] = self.input.sizes() else { return None };
        let (&[_, _, output_rows, wide_columns], [_, reach, ..]) =
            (self.wide_output().sizes(), self.weight_in_memory())
        else {
            return None;
        };
        let (wide_rows, [down, across]) = (output_rows + reach - 1, self.strides);
        // The padded rows are aligned, and so is the input's place in them.
        let left = self.paddings[1].next_multiple_of(RUN);
        let (first, step) =
            ((left - self.paddings[1]) * channels, self.outputs * across * channels);
        let length = (first + (wide_columns - 1) * step + self.window)
            .div_ceil(channels)
            .next_multiple_of(RUN);
        let padded = channels_second(
            program.scratch(self.dtype, &[batch, wide_rows * down, length, channels]),
        );
        let ends = |before: usize, own: usize, whole: usize| {
            [before as i64, whole as i64 - (before + own) as i64]
        };
        let ([left, right], [top, bottom]) =
            (ends(left, columns, length), ends(self.paddings[0], rows, wide_rows * down));
        let settings = vec![list([left, right, top, bottom]), Arg::Number(0_i64.into())];
        let pad = node.helper(PURPOSE, "aten::constant_pad_nd", &self.input, settings, &padded)?;

        let (sizes, pitch) =
            ([batch * wide_rows, wide_columns, down, self.window], length * channels);
        let mut windows = view(&padded, sizes.into(), vec![down * pitch, step, pitch, 1]);
        windows.form.layout.offset = first;
        let wide = program.scratch(self.dtype, &sizes);
        let gather = node.copy(PURPOSE, &windows, &wide)?;
        Some(([pad, gather], image(&wide, [batch, wide_rows, wide_columns, down * self.window])))
    }

    /// The call on wide pixels, and the nodes that make its input.
    fn wide(
        &self,
        node: &Node,
        weight: Operand,
        program: &mut Program,
    ) -> Option<([Node; 2], Call)> {
        let ((nodes, input), mut call) = (self.wide_input(node, program)?, call_of(node).clone());
        *call.arg_mut("input")? = Arg::Tensor(input, Use::Read);
        *call.arg_mut("weight")? = Arg::Tensor(weight, Use::Read);
        *call.arg_mut("stride")? = list([1, 1]);
        *call.arg_mut("padding")? = list([0, 0]);
        Some((nodes, call))
    }

    /// Zeros with the new weight's shape, and the node that makes them.
    fn zeros(&self, node: &Node, program: &mut Program) -> Option<(Node, Operand)> {
        let sizes = self.weight_in_memory();
        let zeros = program.scratch(self.dtype, &sizes);
        let fill =
            node.helper(PURPOSE, "aten::new_zeros", &self.weight, vec![list(sizes)], &zeros)?;
        Some((fill, channels_second(zeros)))
    }

    fn forward(
        &self,
        node: &Node,
        program: &mut Program,
        trials: &mut dyn Trials,
    ) -> Option<Vec<Node>> {
        let (fill, weight) = self.zeros(node, program)?;
        let place = node.copy_into(PURPOSE, &self.repeated(&self.weight), self.shifted(&weight))?;
        let ([pad, gather], mut call) = self.wide(node, weight, program)?;
        let mut nodes = vec![fill, place, pad, gather];
        if let Some(Arg::Tensor(bias, _)) = call.arg_mut("bias") {
            let repeated = self.repeated(bias);
            let copy = program.scratch(self.dtype, repeated.sizes());
            nodes.push(node.copy(PURPOSE, &repeated, &copy)?);
            *bias = view(&copy, vec![copy.numel()], vec![1]);
        }
        let mut call = call.making(&self.wide_output());
        call.workspace = trials.rehearse(&call)?;
        nodes.push(node.with(Work::Call(call)));
        Some(nodes)
    }

    /// Only the weight's gradient changes.
    fn backward(
        &self,
        node: &Node,
        program: &mut Program,
        trials: &mut dyn Trials,
    ) -> Option<Vec<Node>> {
        let (asked, rest) = call_of(node).without_gradient(1)?;
        // The call reads only the shape of these zeros.
        let (fill, weight) = self.zeros(node, program)?;
        let ([pad, gather], mut call) = self.wide(node, weight, program)?;
        let gradient = channels_second(program.scratch(self.dtype, &self.weight_in_memory()));
        *call.arg_mut("grad_output")? = Arg::Tensor(self.wide_output(), Use::Read);
        *call.arg_mut("bias_sizes")? = Arg::None;
        *call.arg_mut("output_mask")? = list([false, true, false]);
        (call.results, call.makes) =
            (vec![None, Some(gradient.clone()), None], vec![gradient.buffer]);
        call.workspace = trials.rehearse(&call)?;
        let sum = node.helper(
            PURPOSE,
            "aten::sum.dim_IntList",
            &self.shifted(&gradient),
            vec![list([0])],
            &asked,
        )?;
        let rest = rest.map(|call| node.with(Work::Call(call)));
        Some(
            [fill, pad, gather, node.with(Work::Call(call)), sum].into_iter().chain(rest).collect(),
        )
    }

    /// Once for each pixel of the output, along a new first axis.
    fn repeated(&self, tensor: &Operand) -> Operand {
        let Layout { sizes, strides, .. } = &tensor.form.layout;
        view(tensor, [&[self.outputs], &sizes[..]].concat(), [&[0], &strides[..]].concat())
    }
}

fn view(tensor: &Operand, sizes: Vec<usize>, strides: Vec<usize>) -> Operand {
    let mut view = tensor.clone();
    (view.form.layout.sizes, view.form.layout.strides) = (sizes, strides);
    view
}

/// The start of the tensor's buffer, as an image with these sizes in memory.
fn image(tensor: &Operand, in_memory: [usize; 4]) -> Operand {
    channels_second(view(tensor, in_memory.into(), Layout::contiguous(&in_memory).strides))
}
