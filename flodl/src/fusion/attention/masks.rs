//! Drops a mask that the step computes from sizes alone, if it hides nothing or just the future.
//!
//! ```text
//! before:  m = where(arange(n) ≤ arange(n)ᵀ, 0, -∞);  o = attention(q, k, v, m)
//! after:   o = attention(q, k, v, causal)
//! ```
//!
//! Exported language models have such masks. A kernel that knows itself causal skips half of its work.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::error::Result;
use crate::fusion::program::{Arg, BufferId, Call, Kind, Operand, Program, Work};
use crate::fusion::{Target, Trials, lower};
use crate::raw::{Use, observe};
use crate::{DType, Tensor};

/// A mask is evaluated on the host only if the buffers needed to compute it total at most this many bytes.
const MOST_BYTES: usize = 1 << 28;
/// A score that gets this added has no weight. It is the least `f16`, which models use for minus infinity.
const HIDDEN: f64 = -65504.0;

#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    Open,
    Causal,
}

/// It must run before any call has become a loop.
pub(in crate::fusion) fn drop_constant_masks(
    program: &mut Program,
    target: &Target,
    trials: &mut dyn Trials,
) {
    let mut users = BTreeMap::<BufferId, Vec<(usize, Operand)>>::new();
    for (at, call) in program.calls().enumerate() {
        if let Some(mask) = mask_name(call).and_then(|name| call.arg(name)?.as_tensor()) {
            users.entry(mask.buffer).or_default().push((at, mask.clone()));
        }
    }
    // Each layer may build an identical mask, so results are cached by the calls that build it.
    let mut known = HashMap::new();
    for users in users.into_values() {
        // A forward pass and its backward pass change together, or their dropout might differ.
        let changed = users.iter().map(|(at, mask)| {
            let recipe = recipe(program, *at, mask, target)?;
            let key = Vec::from_iter(recipe.program.calls().cloned());
            let find = || {
                observe::unseen(|| {
                    pattern(&trials.evaluate(&recipe.program, &recipe.mask)?).ok()?
                })
            };
            let pattern = (*known.entry((key, recipe.mask.clone())).or_insert_with(find))?;
            let call = without_mask(program.nodes[*at].as_call()?, pattern)?;
            Some((*at, Call { workspace: trials.rehearse(&call)?, ..call }))
        });
        for (at, call) in changed.collect::<Option<Vec<_>>>().unwrap_or_default() {
            program.nodes[at].work = Work::Call(call);
        }
    }
}

fn mask_name(call: &Call) -> Option<&'static str> {
    let is_attention = matches!(call.kind(), Kind::Attention(_));
    ["attn_bias", "attn_mask"].into_iter().find(|name| is_attention && call.arg(name).is_some())
}

/// The calls that make a mask, and the mask among their buffers.
struct Recipe {
    program: Program,
    mask: Operand,
}

/// None if the mask that the node `user` reads may differ between two runs.
fn recipe(program: &mut Program, user: usize, mask: &Operand, target: &Target) -> Option<Recipe> {
    let (mut needed, mut places) = (HashSet::from([mask.buffer]), vec![user]);
    for at in (0..user).rev() {
        let call = program.nodes[at].as_call()?;
        if call.makes.iter().copied().chain(call.changed()).any(|own| needed.contains(&own)) {
            let read = call.operands().filter(|(_, usage)| *usage != Use::Shape);
            needed.extend(read.map(|(operand, _)| operand.buffer));
            places.push(at);
            let is_constant =
                !call.has_effects() && !needed.iter().any(|&own| program.buffers[own].is_given());
            // An operator that can be lowered to loops is known to give the same result on the host as on the device.
            (is_constant && lower::has_loops(&call.clone(), program, target)).then_some(())?;
        }
    }
    let bytes: usize = needed.iter().map(|&own| program.buffers[own].bytes).sum();
    (places.len() > 1 && bytes <= MOST_BYTES).then_some(())?;
    places.reverse();
    let mut excerpt = program.excerpt(&places);
    let user = excerpt.nodes.pop()?;
    let user = user.as_call()?;
    Some(Recipe { mask: user.arg(mask_name(user)?)?.as_tensor()?.clone(), program: excerpt })
}

fn pattern(mask: &Tensor) -> Result<Option<Pattern>> {
    let mut mask = mask.clone();
    for (axis, stride) in (0..mask.ndim() as isize - 2).zip(mask.strides()) {
        mask = if stride == 0 { mask.narrow(axis, 0, 1)? } else { mask };
    }
    let (mask, all) = (mask.to_dtype(DType::F32)?, |flags: Tensor| flags.all(..)?.item::<bool>());
    let (is_open, lengths) = (mask.eq(0)?, [mask.size(-2)?, mask.size(-1)?]);
    if all(is_open.clone())? {
        return Ok(Some(Pattern::Open));
    }
    let future = Tensor::ones(&lengths, DType::Bool.into())?.triu(1)?;
    let agrees =
        is_open.masked_fill(&future, false)?.logical_or(&mask.le(HIDDEN)?.logical_and(&future)?)?;
    Ok((lengths[0] == lengths[1] && all(agrees)?).then_some(Pattern::Causal))
}

fn without_mask(call: &Call, pattern: Pattern) -> Option<Call> {
    let Kind::Attention(attention) = call.kind() else { return None };
    let (mut call, name) = (call.clone(), mask_name(call)?);
    let has_gradient = attention.is_backward && call.results.get(3).is_some_and(Option::is_some);
    let mask = std::mem::replace(call.arg_mut(name)?, Arg::None);
    // A mask with one row is broadcast to all queries, so only a full square mask can be causal.
    let is_square = mask.as_tensor()?.sizes().ends_with(&[attention.keys; 2])
        && attention.query.sizes().iter().nth_back(1) == Some(&attention.keys);
    if pattern == Pattern::Causal {
        *call.arg_mut("is_causal").filter(|_| is_square)? = Arg::Number(true.into());
    }
    (!has_gradient).then_some(call)
}
