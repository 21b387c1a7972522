//! Batch norm: one loop for each channel's statistics, and one that applies them.

use super::reduce::way;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Access, Builder, Fold, Function, Loop, Mask, Val, held_as, mask_of};
use crate::fusion::program::{Operand, Program};

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "native_batch_norm" => |call, _| forward(call, "momentum", "eps"),
        "cudnn_batch_norm" => |call, _| {
            // The fourth result is for cuDNN's own backward pass, which must not get one left unwritten.
            call.result(3).is_none_or(|reserve| reserve.numel() == 0).then_some(())?;
            forward(call, "exponential_average_factor", "epsilon")
        },
        "native_batch_norm_backward" => |call, program| {
            call.flag("train")?.then_some(())?;
            backward(call, call.tensor("grad_out")?, call.tensor("save_invstd")?, program)
        },
        // Despite its name, `save_var` is the inverse of the deviation.
        "cudnn_batch_norm_backward" => |call, program| {
            backward(call, call.tensor("grad_output")?, call.tensor("save_var")?, program)
        },
        _ => return None,
    })
}

/// A loop over an input whose second axis is its channels.
struct Channels<'a> {
    builder: Builder,
    input: &'a Operand,
    /// All the other axes, and how many elements they span.
    others: Mask,
    count: f64,
    dtype: DType,
}

impl<'a> Channels<'a> {
    fn new(input: &'a Operand) -> Option<Self> {
        let channels = *input.sizes().get(1).filter(|_| input.numel() > 0)?;
        Some(Self {
            builder: Builder::new(input.sizes()),
            input,
            others: mask_of((0..input.sizes().len()).filter(|&axis| axis != 1)),
            count: (input.numel() / channels) as f64,
            dtype: held_as(input.real_dtype()?),
        })
    }

    fn place(&self, vector: &Operand) -> Option<Access> {
        self.builder.access(vector, [1])
    }

    fn load(&self, vector: &Operand) -> Option<Val<'_>> {
        Some(self.builder.read(self.place(vector)?).to(self.dtype))
    }

    fn store(&self, vector: &Operand, value: Val<'_>) -> Option<()> {
        self.builder.write(self.place(vector)?, value);
        Some(())
    }

    fn sum<'b>(&self, value: Val<'b>) -> Val<'b> {
        value.reduce(Fold::Sum, self.others, way(self.input, self.others))
    }

    fn centred(&self, mean: &Operand) -> Option<Val<'_>> {
        Some(self.builder.load(self.input)? - self.load(mean)?)
    }

    fn weighted<'b>(&'b self, scale: Val<'b>, weight: Option<&Operand>) -> Option<Val<'b>> {
        weight.map_or(Some(scale), |weight| Some(scale * self.load(weight)?))
    }

    fn normalise(&self, call: &Signature<'_>, mean: &Operand, scale: Val<'_>) -> Option<Loop> {
        let bias = call.optional("bias")?.map_or(Some(scale.like(0.0)), |bias| self.load(bias))?;
        let y = self.centred(mean)?.mul_add(self.weighted(scale, call.optional("weight")?)?, bias);
        self.builder.store(call.result(0)?, y)?;
        Some(self.builder.finish())
    }
}

/// `momentum` and `eps` are what the operator calls those arguments.
fn forward(call: &Signature<'_>, momentum: &str, eps: &str) -> Option<Vec<Loop>> {
    let eps = call.real(eps)?;
    if call.flag("training")? {
        training(call, call.real(momentum)?, eps)
    } else {
        evaluating(call, eps)
    }
}

fn training(call: &Signature<'_>, momentum: f64, eps: f64) -> Option<Vec<Loop>> {
    let (input, saved_mean, saved_scale) =
        (call.tensor("input")?, call.result(1)?, call.result(2)?);
    let on = Channels::new(input)?;
    let (mean, squares) = on.builder.load(input)?.moments(on.others, way(input, on.others));
    on.store(saved_mean, mean)?;
    on.store(saved_scale, (squares / on.count + eps).apply(Function::Rsqrt))?;
    let unbiased = squares / (on.count - 1.0);
    for (name, value) in [("running_mean", mean), ("running_var", unbiased)] {
        if let Some(running) = call.optional(name)? {
            on.store(running, value.mul_add(momentum, on.load(running)? * (1.0 - momentum)))?;
        }
    }
    let statistics = on.builder.finish();
    Some(vec![statistics, on.normalise(call, saved_mean, on.load(saved_scale)?)?])
}

fn evaluating(call: &Signature<'_>, eps: f64) -> Option<Vec<Loop>> {
    let (on, mean, mut loops) =
        (Channels::new(call.tensor("input")?)?, call.tensor("running_mean")?, Vec::new());
    let scale = || Some((on.load(call.tensor("running_var")?)? + eps).apply(Function::Rsqrt));
    // On a GPU, libtorch returns the mean and the inverse deviation in evaluation too.
    if call.result(1)?.numel() > 0 {
        on.store(call.result(1)?, on.load(mean)?)?;
        on.store(call.result(2)?, scale()?)?;
        loops.push(on.builder.finish());
    }
    loops.push(on.normalise(call, mean, scale()?)?);
    Some(loops)
}

fn backward(
    call: &Signature<'_>,
    grad: &Operand,
    scale: &Operand,
    program: &mut Program,
) -> Option<Vec<Loop>> {
    let (input, mean) = (call.tensor("input")?, call.tensor("save_mean")?);
    let (on, weight) = (Channels::new(input)?, call.optional("weight")?);
    let [level, slope] = [(); 2].map(|()| program.scratch(on.dtype, &input.sizes()[1..2]));

    let (dy, by) = (on.builder.load(grad)?.to(on.dtype), on.load(scale)?);
    let (total, moment) = (on.sum(dy), on.sum(dy * on.centred(mean)?) * by);
    on.store(&level, total / on.count)?;
    on.store(&slope, -(moment * by / on.count))?;
    for (at, value) in [(1, moment), (2, total)] {
        call.result(at).map_or(Some(()), |result| on.store(result, value))?;
    }
    let mut loops = vec![on.builder.finish()];

    if let Some(result) = call.result(0) {
        let dy = on.builder.load(grad)?.to(on.dtype) - on.load(&level)?;
        let dx = on.centred(mean)?.mul_add(on.load(&slope)?, dy);
        on.builder.store(result, dx * on.weighted(on.load(scale)?, weight)?)?;
        loops.push(on.builder.finish());
    }
    Some(loops)
}
