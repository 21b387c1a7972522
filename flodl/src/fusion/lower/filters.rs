//! The weights with which interpolation and average pooling take an input's elements, along one axis.

use std::ops::Range;

use super::Signature;
use crate::dtype::DType;
use crate::fusion::loops::{Function, Val, held_as};

/// An `f32` holds each position of a shorter axis, and the middle between two.
const LONGEST_AXIS: usize = 1 << 23;

/// One axis of an operator, as its forward pass has it.
#[derive(Clone, Copy)]
pub(super) struct Resampling {
    filter: Filter,
    pub inputs: usize,
    pub outputs: usize,
    /// The type of the weights.
    dtype: DType,
}

#[derive(Clone, Copy)]
pub(super) enum Filter {
    /// Output `o` lies at `(o + centre) · scale - centre` among the inputs.
    Linear {
        scale: f64,
        centre: f64,
    },
    Average {
        length: usize,
        stride: usize,
        padding: usize,
        counts_padding: bool,
    },
    /// The outputs share the axis evenly, and each averages the inputs that it touches.
    Adaptive,
}

/// Reads a call's settings for one of `rank` axes, which has that many inputs and outputs.
type Reader = fn(&Signature<'_>, usize, usize, [usize; 2]) -> Option<Filter>;

impl Filter {
    /// The number of axes that the operator resamples, and how to read its settings.
    pub fn reader(name: &str) -> Option<(usize, Reader)> {
        Some(match name.strip_suffix("_backward").unwrap_or(name) {
            "upsample_linear1d" => (1, Self::linear),
            "upsample_bilinear2d" => (2, Self::linear),
            "upsample_trilinear3d" => (3, Self::linear),
            "avg_pool2d" => (2, Self::average),
            "avg_pool3d" => (3, Self::average),
            "_adaptive_avg_pool2d" => (2, |_, _, _, _| Some(Self::Adaptive)),
            "_adaptive_avg_pool3d" => (3, |_, _, _, _| Some(Self::Adaptive)),
            _ => return None,
        })
    }

    fn linear(call: &Signature<'_>, axis: usize, rank: usize, sizes: [usize; 2]) -> Option<Self> {
        let [inputs, outputs] = sizes.map(|size| size as f64);
        let name = if rank == 1 {
            "scales"
        } else {
            ["scales_d", "scales_h", "scales_w"][3 - rank + axis]
        };
        if call.flag("align_corners")? {
            let scale = if outputs > 1.0 { (inputs - 1.0) / (outputs - 1.0) } else { 0.0 };
            return Some(Self::Linear { scale, centre: 0.0 });
        }
        let scale =
            call.real(name).filter(|&given| given > 0.0).map_or(inputs / outputs, f64::recip);
        // Some of libtorch's kernels ignore the scale of an axis that keeps its size.
        (inputs != outputs || scale == 1.0).then_some(Self::Linear { scale, centre: 0.5 })
    }

    fn average(call: &Signature<'_>, axis: usize, _: usize, _: [usize; 2]) -> Option<Self> {
        let length =
            call.for_axis("kernel_size", axis).filter(|_| call.is_unset("divisor_override"))?;
        let stride = call.for_axis("stride", axis).unwrap_or(length);
        (length.max(stride) < LONGEST_AXIS).then_some(Self::Average {
            length,
            stride,
            padding: call.for_axis("padding", axis)?,
            counts_padding: call.flag("count_include_pad")?,
        })
    }
}

impl Resampling {
    /// One for each axis, given the sizes of those that are resampled.
    pub fn of(call: &Signature<'_>, inputs: &[usize], outputs: &[usize]) -> Option<Vec<Self>> {
        let (rank, read) = Filter::reader(call.name).filter(|(rank, _)| *rank == inputs.len())?;
        let dtype = held_as(call.result(0)?.real_dtype()?);
        let each = inputs.iter().zip(outputs).enumerate().map(|(axis, (&inputs, &outputs))| {
            let filter = read(call, axis, rank, [inputs, outputs])?;
            (inputs.max(outputs) < LONGEST_AXIS).then_some(Self { filter, inputs, outputs, dtype })
        });
        each.collect()
    }

    /// About how many inputs go with how many outputs.
    pub fn slope(&self) -> [usize; 2] {
        match self.filter {
            Filter::Linear { centre: 0.0, .. } => [self.inputs - 1, self.outputs - 1],
            Filter::Average { stride, .. } => [stride, 1],
            _ => [self.inputs, self.outputs],
        }
    }

    /// The inputs for which [`weight`](Self::weight) is not zero.
    pub fn support(&self, output: usize) -> Range<usize> {
        match self.filter {
            Filter::Linear { scale, centre } => {
                let rounded =
                    |x: f64| if self.dtype == DType::F32 { f64::from(x as f32) } else { x };
                let at = rounded((output as f64 + centre).mul_add(rounded(scale), -centre));
                let at = at.clamp(0.0, (self.inputs - 1) as f64);
                at.floor() as usize..at.ceil() as usize + 1
            }
            Filter::Average { length, stride, padding, .. } => {
                let start = output * stride;
                start.saturating_sub(padding)..(start + length - padding).min(self.inputs)
            }
            Filter::Adaptive => {
                output * self.inputs / self.outputs
                    ..((output + 1) * self.inputs).div_ceil(self.outputs)
            }
        }
    }

    /// Both positions are integers.
    pub fn weight<'b>(&self, output: Val<'b>, input: Val<'b>) -> Val<'b> {
        let (inputs, outputs) = (self.inputs as f64, self.outputs as f64);
        let real = |position: Val<'b>| position.to(self.dtype);
        let average = |start: Val<'b>, end: Val<'b>, count: Val<'b>| {
            (1.0 / count).if_else(real(input).ge(start) & real(input).lt(end), 0.0)
        };
        match self.filter {
            Filter::Linear { scale, centre } => {
                let at = (real(output) + centre).mul_add(scale, -centre);
                let at = at.with(Function::Maximum, 0.0).with(Function::Minimum, inputs - 1.0);
                (1.0 - (at - real(input)).apply(Function::Abs)).with(Function::Maximum, 0.0)
            }
            Filter::Average { length, stride, padding, counts_padding } => {
                let start = real(output).mul_add(stride as f64, -(padding as f64));
                let (end, margin) =
                    (start + length as f64, if counts_padding { padding } else { 0 });
                let count = end.with(Function::Minimum, inputs + margin as f64)
                    - start.with(Function::Maximum, -(margin as f64));
                average(start, end, count)
            }
            Filter::Adaptive => {
                let start = real(output * inputs / outputs);
                let end = real(output.mul_add(inputs, inputs + outputs - 1.0) / outputs);
                average(start, end, end - start)
            }
        }
    }
}
