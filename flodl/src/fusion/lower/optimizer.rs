//! Adam, AdamW and SGD, as one loop for each parameter. That can run as soon as its gradient is there, and
//! join the loop that makes the gradient.

use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Function, Loop, Val, held_as};
use crate::fusion::program::Operand;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "_fused_adam" | "_fused_adamw" => |call, _| each_parameter(call, 12, 13, adam),
        "_fused_sgd" => |call, _| each_parameter(call, 8, 10, sgd),
        _ => return None,
    })
}

/// What belongs to one parameter. The first two lists are the parameters and their gradients.
struct Item<'a> {
    call: &'a Signature<'a>,
    builder: &'a Builder,
    at: usize,
    dtype: DType,
}

impl<'a> Item<'a> {
    fn tensor(&self, list: usize) -> Option<&Operand> {
        self.call.list(list)?.get(self.at)?.as_tensor()
    }

    fn load(&self, list: usize) -> Option<Val<'a>> {
        Some(self.builder.load(self.tensor(list)?)?.to(self.dtype))
    }

    fn setting(&self, at: usize) -> Option<Val<'a>> {
        self.call.value(at, self.dtype, self.builder)
    }
}

/// Gives the lists that change, with their new values.
type Update = for<'a> fn(&Item<'a>) -> Option<Vec<(usize, Val<'a>)>>;

/// The arguments at `maximize` and `scale` must not be set. The one after `scale` is 1 to skip the step.
fn each_parameter(
    call: &Signature<'_>,
    maximize: usize,
    scale: usize,
    update: Update,
) -> Option<Vec<Loop>> {
    (call.in_place && !call.flag(maximize)? && call.is_unset(scale)).then_some(())?;
    let parameters = call.list(0)?.iter().enumerate();
    parameters
        .map(|(at, parameter)| {
            let parameter = parameter.as_tensor()?;
            let builder = Builder::new(parameter.sizes());
            let item =
                Item { call, builder: &builder, at, dtype: held_as(parameter.real_dtype()?) };
            for (list, mut value) in update(&item)? {
                if let Some(skip) = call.optional(scale + 1)? {
                    value = item.load(list)?.if_else(builder.load(skip)?.eq(1.0), value);
                }
                builder.store(item.tensor(list)?, value)?;
            }
            Some(builder.finish())
        })
        .collect()
}

fn adam<'a>(item: &Item<'a>) -> Option<Vec<(usize, Val<'a>)>> {
    let call = item.call;
    let (beta1, beta2, decay, eps) = (call.real(7)?, call.real(8)?, call.real(9)?, call.real(10)?);
    let (mut parameter, mut grad, lr) = (item.load(0)?, item.load(1)?, item.setting(6)?);
    if decay != 0.0 && call.name == "_fused_adamw" {
        parameter = parameter.mul_add(lr * -decay, parameter);
    } else if decay != 0.0 {
        grad = parameter.mul_add(decay, grad);
    }
    let mean = grad.mul_add(1.0 - beta1, item.load(2)? * beta1);
    let mut square = (grad * grad).mul_add(1.0 - beta2, item.load(3)? * beta2);
    let mut changes = vec![(2, mean), (3, square)];
    if call.flag(11)? {
        square = square.with(Function::Maximum, item.load(4)?);
        changes.push((4, square));
    }
    // 1 - βᵗ, in a form that keeps its digits where βᵗ is close to 1.
    let correction = |beta: f64| Some(-(item.load(5)? * beta.ln()).apply(Function::Expm1));
    let spread =
        square.apply(Function::Sqrt).mul_add(correction(beta2)?.apply(Function::Rsqrt), eps);
    changes.push((0, (mean / spread).mul_add(-(lr / correction(beta1)?), parameter)));
    Some(changes)
}

fn sgd<'a>(item: &Item<'a>) -> Option<Vec<(usize, Val<'a>)>> {
    let (call, parameter, mut changes) = (item.call, item.load(0)?, Vec::new());
    let (decay, momentum) = (call.real(3)?, call.real(4)?);
    // These are dampening, and a first step that ignores the buffer.
    (call.real(6)? == 0.0 && !call.flag(9)?).then_some(())?;
    let mut grad =
        if decay == 0.0 { item.load(1)? } else { parameter.mul_add(decay, item.load(1)?) };
    if momentum != 0.0 {
        let velocity = item.load(2)?.mul_add(momentum, grad);
        changes.push((2, velocity));
        grad = if call.flag(7)? { velocity.mul_add(momentum, grad) } else { velocity };
    }
    changes.push((0, grad.mul_add(-item.setting(5)?, parameter)));
    Some(changes)
}
