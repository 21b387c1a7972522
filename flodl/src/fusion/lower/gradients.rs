//! The formulas of the pointwise operators that only a backward pass has.

use super::losses::MEAN;
use super::pointwise::{
    Formula, GELU_CUBIC, GELU_LINEAR, NORMAL_PEAK, Point, SIXTH, bell, mish_gate, normal_below,
};
use crate::fusion::loops::{Function, Val};

/// It is given the gradient of the result.
type Gradient = for<'a> fn(&Point<'a>, Val<'a>) -> Option<Val<'a>>;

pub(super) fn formula(name: &str) -> Option<Formula> {
    gradient(name)?;
    Some(|p| gradient(p.call.name)?(p, p.x("grad_output")?))
}

fn gradient(name: &str) -> Option<Gradient> {
    Some(match name {
        "threshold_backward" => {
            |p, grad| Some(grad.if_else(!p.x("self")?.le(p.rounded("threshold")?), 0.0))
        }
        "hardtanh_backward" => |p, grad| {
            let x = p.x("self")?;
            Some(grad.if_else(!(x.le(p.x("min_val")?) | x.ge(p.x("max_val")?)), 0.0))
        },
        "leaky_relu_backward" => {
            |p, grad| Some(grad.if_else(p.x("self")?.gt(0.0), grad * p.x("negative_slope")?))
        }
        "sigmoid_backward" => |p, grad| p.x("output").map(|y| grad * (1.0 - y) * y),
        "tanh_backward" => |p, grad| {
            let y = p.x("output")?;
            // In 16 bits libtorch's GPU kernel rounds the square, which shows where it is near one.
            let rounds = p.dtype.size() == 2 && p.call.tensor("output")?.device.is_cuda();
            Some(grad * if rounds { 1.0 - (y * y).to(p.dtype) } else { (-y).mul_add(y, 1.0) })
        },
        "silu_backward" => |p, grad| {
            let gate = p.sigmoid(p.x("self")?);
            Some(grad * gate * p.x("self")?.mul_add(1.0 - gate, 1.0))
        },
        "softplus_backward" => |p, grad| {
            let scaled = p.x("self")? * p.x("beta")?;
            let grown = scaled.apply(Function::Exp);
            Some(grad.if_else(scaled.gt(p.x("threshold")?), grad * grown / (grown + 1.0)))
        },
        "elu_backward" => |p, grad| {
            let (x, floor) = (p.x("self_or_result")?, p.x("alpha")? * p.x("scale")?);
            let below = if p.call.flag("is_result")? {
                x + floor
            } else {
                (x * p.x("input_scale")?).apply(Function::Exp) * floor
            };
            Some(grad * (below * p.x("input_scale")?).if_else(x.le(0.0), p.x("scale")?))
        },
        "hardsigmoid_backward" => {
            |p, grad| Some((grad * SIXTH).if_else(p.x("self")?.apply(Function::Abs).lt(3.0), 0.0))
        }
        "hardswish_backward" => |p, grad| {
            let x = p.x("self")?;
            let within = grad * x.mul_add(1.0 / 3.0, 0.5);
            Some(within.if_else(x.lt(3.0), grad).if_else(!x.le(-3.0), 0.0))
        },
        "mish_backward" => |p, grad| {
            let (x, gate) = (p.x("self")?, mish_gate(p.x("self")?));
            Some(grad * (x * p.sigmoid(x)).mul_add((-gate).mul_add(gate, 1.0), gate))
        },
        "mse_loss_backward" => {
            |p, grad| Some((p.x("self")? - p.x("target")?) * (2.0 * share(p)?) * grad)
        }
        "huber_loss_backward" => |p, grad| {
            let error = (p.x("self")? - p.x("target")?).with(Function::Maximum, -p.x("delta")?);
            Some(error.with(Function::Minimum, p.x("delta")?) * share(p)? * grad)
        },
        "gelu_backward" => gelu,
        "native_dropout_backward" => |p, grad| Some(grad * p.x("mask")? * p.x("scale")?),
        _ => return None,
    })
}

/// The weight of each element in a loss.
fn share(p: &Point<'_>) -> Option<f64> {
    let is_mean = p.call.integer("reduction")? == MEAN;
    Some(if is_mean { 1.0 / p.call.result(0)?.numel() as f64 } else { 1.0 })
}

fn gelu<'a>(p: &Point<'a>, grad: Val<'a>) -> Option<Val<'a>> {
    let (x, approximation) = (p.x("self")?, p.call.text("approximate")?);
    let below = normal_below(p, x, approximation)?;
    let density = match approximation {
        "none" => bell(x, p.dtype) * NORMAL_PEAK,
        _ => below * (1.0 - below) * (x * x).mul_add(3.0 * GELU_CUBIC, GELU_LINEAR),
    };
    Some(grad * x.mul_add(density, below))
}
