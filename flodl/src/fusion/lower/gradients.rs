//! The formulas of the pointwise operators that only a backward pass has. The first argument of each
//! is the gradient of the result.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::losses::MEAN;
use super::pointwise::{Formula, GELU_CUBIC, GELU_LINEAR, Point, exp, mish_gate, normal_below};
use crate::fusion::loops::{Function, Val};

pub(super) fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "threshold_backward" => |p| Some(p.x(0)?.if_else(!p.x(1)?.le(p.rounded(2)?), 0.0)),
        "hardtanh_backward" => {
            |p| Some(p.x(0)?.if_else(!(p.x(1)?.le(p.x(2)?) | p.x(1)?.ge(p.x(3)?)), 0.0))
        }
        "leaky_relu_backward" => |p| Some(p.x(0)?.if_else(p.x(1)?.gt(0.0), p.x(0)? * p.x(2)?)),
        "sigmoid_backward" => |p| Some(p.x(0)? * (1.0 - p.x(1)?) * p.x(1)?),
        "tanh_backward" => |p| Some(p.x(0)? * (-p.x(1)?).mul_add(p.x(1)?, 1.0)),
        "silu_backward" => |p| {
            let gate = p.sigmoid(p.x(1)?);
            Some(p.x(0)? * gate * p.x(1)?.mul_add(1.0 - gate, 1.0))
        },
        "softplus_backward" => |p| {
            let scaled = p.x(1)? * p.x(2)?;
            let grown = scaled.apply(Function::Exp);
            Some(p.x(0)?.if_else(scaled.gt(p.x(3)?), p.x(0)? * grown / (grown + 1.0)))
        },
        "elu_backward" => |p| {
            let (x, floor) = (p.x(5)?, p.x(1)? * p.x(2)?);
            let below = if p.call.flag(4)? {
                x + floor
            } else {
                (x * p.x(3)?).apply(Function::Exp) * floor
            };
            Some(p.x(0)? * (below * p.x(3)?).if_else(x.le(0.0), p.x(2)?))
        },
        "hardsigmoid_backward" => {
            |p| Some((p.x(0)? * (1.0 / 6.0)).if_else(p.x(1)?.apply(Function::Abs).lt(3.0), 0.0))
        }
        "hardswish_backward" => |p| {
            let (grad, x) = (p.x(0)?, p.x(1)?);
            Some(
                (grad * x.mul_add(1.0 / 3.0, 0.5))
                    .if_else(x.lt(3.0), grad)
                    .if_else(!x.le(-3.0), 0.0),
            )
        },
        "mish_backward" => |p| {
            let (x, gate) = (p.x(1)?, mish_gate(p.x(1)?));
            Some(p.x(0)? * (x * p.sigmoid(x)).mul_add((-gate).mul_add(gate, 1.0), gate))
        },
        "mse_loss_backward" => |p| Some((p.x(1)? - p.x(2)?) * (2.0 * share(p)?) * p.x(0)?),
        "huber_loss_backward" => |p| {
            let error = (p.x(1)? - p.x(2)?).with(Function::Maximum, -p.x(4)?);
            Some(error.with(Function::Minimum, p.x(4)?) * share(p)? * p.x(0)?)
        },
        "gelu_backward" => gelu,
        "native_dropout_backward" => |p| Some(p.x(0)? * p.x(1)? * p.x(2)?),
        _ => return None,
    })
}

/// The weight of each element in a loss, whose reduction is the fourth argument.
fn share(p: &Point<'_>) -> Option<f64> {
    Some(if p.call.integer(3)? == MEAN { 1.0 / p.call.result(0)?.numel() as f64 } else { 1.0 })
}

fn gelu<'a>(p: &Point<'a>) -> Option<Val<'a>> {
    let (x, approximation) = (p.x(1)?, p.call.text(2)?);
    let below = normal_below(p, x, approximation)?;
    let density = match approximation {
        "none" => exp(x * x * -0.5, p.dtype) * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI),
        _ => below * (1.0 - below) * (x * x).mul_add(3.0 * GELU_CUBIC, GELU_LINEAR),
    };
    Some(p.x(0)? * x.mul_add(density, below))
}
