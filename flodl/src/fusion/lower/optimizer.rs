//! Adam and AdamW, as one loop for each parameter. That can run as soon as its gradient is there, and
//! join the loop that makes the gradient.

use super::{Rule, Signature};
use crate::fusion::loops::{Builder, Function, Loop, held_as};
use crate::fusion::program::Program;

pub(super) fn rule(name: &str) -> Option<Rule> {
    matches!(name, "_fused_adam" | "_fused_adamw").then_some(adam)
}

fn adam(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    // The other settings are to maximise, and to scale the gradients.
    (call.in_place && !call.flag(12)? && call.is_unset(13)).then_some(())?;
    (0..call.list(0)?.len()).map(|at| update(call, at)).collect()
}

fn update(call: &Signature<'_>, at: usize) -> Option<Loop> {
    let item = |list| call.list(list)?.get(at)?.as_tensor();
    let (builder, dtype) = (Builder::new(item(0)?.sizes()), held_as(item(0)?.real_dtype()?));
    let load = |list| Some(builder.load(item(list)?)?.to(dtype));
    let (beta1, beta2, decay, eps) = (call.real(7)?, call.real(8)?, call.real(9)?, call.real(10)?);
    let (mut parameter, mut grad, lr) = (load(0)?, load(1)?, call.value(6, dtype, &builder)?);
    if decay != 0.0 && call.name == "_fused_adamw" {
        parameter = parameter.mul_add(lr * -decay, parameter);
    } else if decay != 0.0 {
        grad = parameter.mul_add(decay, grad);
    }
    let mean = grad.mul_add(1.0 - beta1, load(2)? * beta1);
    let mut square = (grad * grad).mul_add(1.0 - beta2, load(3)? * beta2);
    let mut stores = vec![(2, mean), (3, square)];
    if call.flag(11)? {
        square = square.with(Function::Maximum, load(4)?);
        stores.push((4, square));
    }
    // 1 - βᵗ, in a form that keeps its digits where βᵗ is close to 1.
    let correction = |beta: f64| Some(-(load(5)? * beta.ln()).apply(Function::Expm1));
    let spread =
        square.apply(Function::Sqrt).mul_add(correction(beta2)?.apply(Function::Rsqrt), eps);
    stores.push((0, (mean / spread).mul_add(-(lr / correction(beta1)?), parameter)));

    for (list, mut value) in stores {
        if let Some(skip) = call.optional(14)? {
            value = load(list)?.if_else(builder.load(skip)?.eq(1.0), value);
        }
        builder.store(item(list)?, value)?;
    }
    Some(builder.finish())
}
