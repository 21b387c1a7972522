//! Operators that do the same to each tensor of a list.

use super::Signature;
use crate::fusion::program::Arg;

/// The plain calls that a `_foreach_` one stands for.
pub(super) fn each_item<'a>(call: &Signature<'a>) -> Option<Vec<Signature<'a>>> {
    let (plain, first) = (plain_operator(call)?, call.list("self")?);
    // One-element tensors, such as step counters, have no loop to join, and libtorch updates them all in one kernel.
    let are_counters =
        first.iter().all(|item| item.as_tensor().is_some_and(|item| item.numel() == 1));
    if are_counters {
        return None;
    }
    (0..first.len())
        .map(|at| {
            let item = |arg: &Arg| match arg {
                Arg::List(items) => items.get(at).cloned(),
                shared => Some(shared.clone()),
            };
            let result = if call.in_place { first[at].as_tensor() } else { call.result(at) };
            let args = call.args.iter().map(item).collect::<Option<_>>()?;
            Some(Signature { in_place: call.in_place, ..Signature::of(plain, args, result?)? })
        })
        .collect()
}

/// The operator that takes one item of each list, in the same order.
fn plain_operator(call: &Signature<'_>) -> Option<&'static str> {
    Some(match call.name.strip_prefix("_foreach_")? {
        "add" => "aten::add.Tensor",
        "sub" => "aten::sub.Tensor",
        "mul" => "aten::mul.Tensor",
        "div" => "aten::div.Tensor",
        "lerp" => "aten::lerp.Tensor",
        "sqrt" => "aten::sqrt",
        "neg" => "aten::neg",
        "zero" => "aten::zero_",
        "addcmul" if call.has("value") => "aten::addcmul",
        "addcdiv" if call.has("value") => "aten::addcdiv",
        "clamp_min" => "aten::clamp_min",
        "clamp_max" => "aten::clamp_max",
        "copy" => "aten::copy_",
        _ => return None,
    })
}
