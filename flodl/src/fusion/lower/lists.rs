//! Operators that do the same to each tensor of a list.

use super::Signature;
use crate::fusion::program::Arg;

/// The plain calls that a `_foreach_` one stands for.
pub(super) fn each_item<'a>(call: &Signature<'a>) -> Option<Vec<Signature<'a>>> {
    let (name, first) = (call.name.strip_prefix("_foreach_")?, call.list(0)?);
    let is_alike = matches!(name, "add" | "sub" | "mul" | "div" | "lerp" | "sqrt" | "neg" | "zero")
        || matches!(name, "addcmul" | "addcdiv" if call.number(3).is_some())
        || matches!(name, "clamp_min" | "clamp_max" | "copy");
    // Counters have nothing to join, and libtorch steps them all in one kernel.
    let are_counters =
        first.iter().all(|item| item.as_tensor().is_some_and(|item| item.numel() == 1));
    if !is_alike || are_counters {
        return None;
    }
    (0..first.len())
        .map(|at| {
            let item = |arg: &Arg| match arg {
                Arg::List(items) => items.get(at).cloned(),
                shared => Some(shared.clone()),
            };
            let result = if call.in_place { first[at].as_tensor() } else { call.result(at) };
            Some(Signature {
                name,
                in_place: call.in_place,
                args: call.args.iter().map(item).collect::<Option<_>>()?,
                results: vec![Some(result?.clone())],
            })
        })
        .collect()
}
