//! The least that each node must move and compute, for the profiler, and an estimate of its time.

use super::Target;
use std::collections::{HashMap, HashSet};

use super::loops::{Expr, Fold, Function, Loop};
use super::program::{Arg, BufferId, Call, FusedAttention, Kind, Node, Program, Work};
use crate::dtype::DType;
use crate::profile::attribution::Cost;
use crate::raw::Use;
use crate::raw::switch::Switch;
use crate::scalar::Scalar;

/// These do not read what they write to.
const OVERWRITERS: [&str; 7] =
    ["copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_"];

/// A GPU does about this many multiplications in the time that it moves a byte: in 16 bits, and in more.
const MULTIPLICATIONS_PER_BYTE: [usize; 2] = [128, 16];
/// What a kernel costs even if it is empty, in units of [`Target::launch_bytes`].
const KERNEL_COST: usize = 4;

impl Node {
    /// The node's estimated time, in units of the time to move one byte.
    pub(super) fn estimated_time(&self, target: &Target) -> usize {
        let work = match &self.work {
            Work::Loops(loops) => loops.iter().map(Loop::traffic).sum(),
            Work::Product(product) => {
                let multiplications: usize = product.factors.lengths().iter().product();
                product.epilogue.traffic().max(multiplications / MULTIPLICATIONS_PER_BYTE[0])
            }
            Work::Attention(attention) => attention.busy_time(),
            Work::Call(call) => {
                let is_wide =
                    call.tensors().next().is_some_and(|first| first.form.element_size() > 2);
                let traffic: usize = call.tensors().map(|tensor| tensor.form.bytes()).sum();
                traffic.max(call.multiplications() / MULTIPLICATIONS_PER_BYTE[usize::from(is_wide)])
            }
        };
        work + KERNEL_COST * target.launch_bytes
    }

    pub fn cost(&self, program: &Program) -> Cost {
        match &self.work {
            Work::Call(call) => call.cost(),
            Work::Attention(attention) => Cost {
                bytes: attention.bytes(),
                flops: 2 * attention.multiplications(),
                dtype: attention.dtype(),
                is_tf32: false,
            },
            Work::Loops(loops) => Cost {
                bytes: traffic(loops, program),
                flops: loops.iter().map(Loop::flops).sum(),
                ..Cost::default()
            },
            Work::Product(product) => {
                let factors: usize =
                    product.factors.tensors().map(|factor| factor.form.bytes()).sum();
                Cost {
                    bytes: factors + traffic(std::slice::from_ref(&product.epilogue), program),
                    flops: 2 * product.factors.lengths().iter().product::<usize>()
                        + product.epilogue.flops(),
                    dtype: Some(product.factors.dtype),
                    is_tf32: false,
                }
            }
        }
    }
}

impl FusedAttention {
    /// Its time without the launch, if it kept the whole GPU busy.
    pub(super) fn busy_time(&self) -> usize {
        self.bytes().max(self.multiplications() / MULTIPLICATIONS_PER_BYTE[0])
    }
}

/// Windows that overlap, as a pool's do, read their buffer only once.
fn traffic(loops: &[Loop], program: &Program) -> usize {
    let mut by_buffer = HashMap::<(BufferId, bool), usize>::new();
    for body in loops {
        body.loads().for_each(|load| {
            *by_buffer.entry((load.buffer, false)).or_default() += body.bytes(load)
        });
        for store in &body.stores {
            let parts = body.parts.filter(|_| store.pitch > 0).unwrap_or(1);
            *by_buffer.entry((store.access.buffer, true)).or_default() +=
                parts * body.bytes(&store.access);
        }
    }
    by_buffer.into_iter().map(|((buffer, _), bytes)| bytes.min(program.buffers[buffer].bytes)).sum()
}

impl Loop {
    fn flops(&self) -> usize {
        use Function::*;
        let axes = self.axes_of_values();
        let floats =
            self.values.iter().enumerate().filter(|(_, value)| value.dtype.is_floating_point());
        let each = floats.map(|(id, value)| match value.expr {
            Expr::Apply(MulAdd, _) => 2 * self.extent(axes[id]),
            Expr::Apply(
                Neg | Abs | Maximum | Minimum | Uniform | Choose | Checked | InOrder | Count | Mean
                | Squares | Spread,
                _,
            ) => 0,
            Expr::Apply(..) => self.extent(axes[id]),
            Expr::Reduce(reduction, input) => {
                let for_each_element = match reduction.fold {
                    Fold::Sum | Fold::Scan => 1,
                    // A difference, its sum, and the sum of its square.
                    Fold::Moments => 4,
                    Fold::Max | Fold::Min => 0,
                };
                for_each_element * self.extent(axes[input] | reduction.axes)
            }
            _ => 0,
        });
        each.sum()
    }
}

impl Call {
    fn cost(&self) -> Cost {
        let is_read = |usage| {
            usage == Use::Read || (usage == Use::Write && !OVERWRITERS.contains(&self.stem()))
        };
        let read: HashSet<_> = self
            .operands()
            .filter(|(_, usage)| is_read(*usage))
            .map(|(operand, _)| operand)
            .collect();
        let changed =
            self.operands().filter(|(_, usage)| *usage == Use::Write).map(|(operand, _)| operand);
        let made =
            self.results.iter().flatten().filter(|result| self.makes.contains(&result.buffer));
        let bytes =
            read.into_iter().chain(changed).chain(made).map(|operand| operand.form.bytes()).sum();

        let is_set = |name| self.arg(name).and_then(Arg::as_number) == Some(Scalar::Bool(true));
        let (factor, multiplications) = match self.kind() {
            Kind::Product(product) => (Some(product.left), self.multiplications()),
            Kind::Attention(attention) => (
                Some(attention.query),
                self.multiplications() / if is_set("is_causal") { 2 } else { 1 },
            ),
            Kind::Convolution(convolution) => {
                let input =
                    self.arg("input").and_then(Arg::as_tensor).filter(|_| is_set("transposed"));
                let of_one = input.map_or(self.multiplications(), |input| {
                    input.numel() * convolution.weight.sizes()[1..].iter().product::<usize>()
                });
                // The backward pass takes as many for the input's gradient, and for the weight's.
                (Some(convolution.weight), of_one * self.results.iter().take(2).flatten().count())
            }
            _ => (None, 0),
        };
        let dtype = factor.and_then(|factor| factor.form.plain_dtype());
        let is_tf32 = dtype == Some(DType::F32)
            && matches!(self.kind(), Kind::Convolution(_))
            && Switch::CudnnTf32.is_on();
        Cost { bytes, flops: 2 * multiplications, dtype, is_tf32 }
    }
}
