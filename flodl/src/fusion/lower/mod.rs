//! Lowers to loops each operator that has a rule.
//!
//! ```text
//! before:  y = aten::add(x, b)
//! after:   y[i][j] = x[i][j] + b[j]
//! ```

mod batch_norm;
mod bias;
mod classes;
mod convolution;
mod dropout;
mod extremes;
mod filters;
mod gates;
mod gradients;
mod group_norm;
mod indexing;
mod lists;
mod losses;
mod movement;
mod norm;
mod optimizer;
mod pointwise;
mod pool;
mod reduce;
mod reflection;
mod resample;
mod signature;
mod softmax;
mod tiles;
mod vector;

pub(super) use dropout::seed_dropouts;
pub(super) use movement::spread_part;

use std::collections::HashMap;

use super::Target;
use super::kernel::Plan;
use super::loops::Loop;
use super::program::{Arg, Call, Operand, Program, Work};
use crate::raw::Use;
use signature::Signature;

/// Why an operator stays libtorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Refusal {
    NoRule,
    /// The rule does not cover these arguments or these layouts.
    Arguments,
    /// A loop would round differently.
    Inexact,
}

/// The loops of an operator, in order. It may add buffers for what passes between them.
type Rule = fn(&Signature<'_>, &mut Program) -> Option<Vec<Loop>>;

/// Calls for libtorch, and after them one that is to become loops.
type Pieces = (Vec<Call>, Option<Signature<'static>>);

/// Returns why each remaining libtorch call was not lowered, by its position in the recording.
pub(super) fn lower(program: &mut Program, target: &Target) -> HashMap<usize, Refusal> {
    let (mut refusals, mut lowered) = (HashMap::new(), Vec::new());
    // For each buffer, whether the next node to touch it is a loop. Nodes are visited last first to know that.
    let mut meets_loop = HashMap::new();
    for node in std::mem::take(&mut program.nodes).into_iter().rev() {
        let is_alone = |buffer| meets_loop.get(buffer) != Some(&true);
        // With no loop to join, a product's bias would cost a pass of its own.
        let work = match node.as_call() {
            None => Ok(vec![node.work.clone()]),
            Some(call)
                if call.op.name() == "addmm"
                    && call.makes.iter().any(is_alone)
                    && !vector::is_product(call) =>
            {
                Err(Refusal::NoRule)
            }
            Some(call) => work_of(call, program, target),
        };
        let work = work.unwrap_or_else(|refusal| {
            refusals.insert(node.position, refusal);
            vec![node.work.clone()]
        });
        for node in work.into_iter().rev().map(|work| node.with(work)) {
            meets_loop.extend(node.buffers().into_iter().map(|at| (at, !node.loops().is_empty())));
            lowered.push(node);
        }
    }
    program.nodes.extend(lowered.into_iter().rev());
    refusals
}

/// Turns only the seeded dropouts into loops, for which libtorch has no kernel.
pub(super) fn lower_dropouts(program: &mut Program, target: &Target) {
    for node in std::mem::take(&mut program.nodes) {
        let seeded = node.as_call().filter(|call| call.stem() == "seeded_dropout");
        match seeded.and_then(|call| work_of(call, program, target).ok()) {
            Some(work) => program.nodes.extend(work.into_iter().map(|work| node.with(work))),
            None => program.nodes.push(node),
        }
    }
}

/// The loop of GELU's approximation.
pub(super) fn tanh_gelu(input: &Operand, result: &Operand, program: &mut Program) -> Option<Loop> {
    let args = vec![Arg::Tensor(input.clone(), Use::Read), Arg::Text("tanh".to_owned())];
    rule("gelu")?(&Signature::of("aten::gelu", args, result)?, program)?.pop()
}

/// Whether loops would take the place of all that the call does with its tensors.
pub(super) fn has_loops(call: &Call, program: &mut Program, target: &Target) -> bool {
    let buffers = program.buffers.len();
    let work = work_of(call, program, target);
    program.buffers.truncate(buffers);
    let has_none = |work: &Work| match work {
        Work::Call(call) => call.operands().next().is_none(),
        _ => true,
    };
    work.is_ok_and(|work| work.iter().all(has_none))
}

fn work_of(call: &Call, program: &mut Program, target: &Target) -> Result<Vec<Work>, Refusal> {
    let whole = Signature::new(call.op, call.args.clone(), call.results.clone());
    let (calls, signatures) = match apart(call, &whole, program) {
        Some(_) if target.is_exact => return Err(Refusal::Inexact),
        Some((calls, rest)) => (calls, Vec::from_iter(rest)),
        None => (Vec::new(), lists::each_item(&whole).unwrap_or_else(|| vec![whole])),
    };
    let mut work: Vec<_> = calls.into_iter().map(Work::Call).collect();
    let is_within_reach = is_within_reach(call, program);
    for signature in &signatures {
        let rule = if vector::is_product(call) {
            Some(vector::product as Rule)
        } else {
            rule(signature.name)
        };
        let rule = rule.ok_or(Refusal::NoRule)?;
        if target.is_exact && !is_exact(signature) {
            return Err(Refusal::Inexact);
        }
        let loops = is_within_reach.then(|| rule(signature, program)).flatten();
        for body in loops.ok_or(Refusal::Arguments)? {
            for stage in reduce::in_stages(body, program, target) {
                Plan::of(&stage, target).ok_or(Refusal::Arguments)?;
                work.push(Work::Loops(vec![stage]));
            }
        }
    }
    Ok(work)
}

fn apart(call: &Call, whole: &Signature<'_>, program: &mut Program) -> Option<Pieces> {
    match call.op.name() {
        "addmm" if !vector::is_product(call) => bias::of_product(call, whole, program),
        "convolution" => bias::of_convolution(call, whole, program),
        "convolution_backward" => convolution::by_gradient(call, whole),
        _ => None,
    }
}

fn rule(name: &str) -> Option<Rule> {
    let families = [
        movement::rule,
        indexing::rule,
        pointwise::rule,
        gates::rule,
        dropout::rule,
        reduce::rule,
        extremes::rule,
        losses::rule,
        norm::rule,
        batch_norm::rule,
        group_norm::rule,
        softmax::rule,
        classes::rule,
        pool::rule,
        tiles::rule,
        resample::rule,
        reflection::rule,
        optimizer::rule,
    ];
    families.iter().find_map(|family| family(name))
}

/// Whether a generated kernel could access all the call's tensors, and the call is not an `out=` overload.
fn is_within_reach(call: &Call, program: &Program) -> bool {
    const MOST_AXES: usize = 16;
    let used = call.operands().filter(|(_, usage)| *usage != Use::Shape).map(|(tensor, _)| tensor);
    let has_out =
        call.writes_in_place() && !call.stem().ends_with('_') && call.op.name() != call.stem();
    !has_out
        && used.chain(call.results.iter().flatten()).all(|operand| {
            operand.device == program.device
                && operand.form.plain_dtype().is_some()
                && operand.sizes().len() <= MOST_AXES
                && (operand.numel() > 0 || may_be_empty(call.stem()))
        })
}

fn may_be_empty(stem: &str) -> bool {
    matches!(stem, "cat" | "slice_backward") || stem.contains("batch_norm")
}

/// Whether IEEE 754 fixes the operator's result, so that a loop gives the same bits as libtorch.
fn is_exact(signature: &Signature<'_>) -> bool {
    // A number, or a tensor with no axes and another dtype, may or may not be rounded first.
    let dtype = signature.result(0).and_then(Operand::dtype);
    let is_plain = |tensor: &Operand| !tensor.sizes().is_empty() || tensor.dtype() == dtype;
    let has_two_tensors =
        || ["self", "other"].iter().all(|name| signature.tensor(name).is_some_and(is_plain));
    match signature.name {
        "add" | "sub" => {
            has_two_tensors() && signature.real("alpha").is_none_or(|alpha| alpha == 1.0)
        }
        "mul" => has_two_tensors(),
        "neg" | "abs" | "where" | "masked_fill" | "threshold_backward" => true,
        "arange" => dtype.is_some_and(|dtype| !dtype.is_floating_point()),
        "embedding" | "index_select" | "index" | "gather" | "flip" => true,
        name => movement::rule(name).is_some(),
    }
}
