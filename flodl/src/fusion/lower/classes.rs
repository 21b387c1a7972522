//! Softmax and the loss over classes. Joined, their loops take the gradient of cross-entropy from the
//! logits in one kernel.

use super::losses::{EACH, MEAN};
use super::pointwise::exp;
use super::reduce::way;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Fold, Function, Loop, Mask, Val, Way, held_as};
use crate::fusion::program::{Operand, Program};

/// The second axis of `[samples, classes]`.
const CLASSES: Mask = 0b10;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "_softmax" | "_log_softmax" => softmax,
        "_softmax_backward_data" | "_log_softmax_backward_data" => softmax_backward,
        "log_probability" => log_probability,
        "log_probability_backward" => log_probability_backward,
        "nll_loss_forward" => loss,
        "nll_loss_backward" => loss_backward,
        _ => return None,
    })
}

/// The axis that `dim` names, if the elements of `rows` lie along it.
fn class_axis(call: &Signature<'_>, rows: &Operand) -> Option<Mask> {
    let axis = 1 << call.axis("dim", rows.sizes().len())?;
    (way(rows, axis) == Way::Across).then_some(axis)
}

/// The parts of a softmax, whose result has `dtype`.
struct Odds<'a> {
    lowered: Val<'a>,
    each: Val<'a>,
    total: Val<'a>,
}

impl<'a> Odds<'a> {
    fn new(x: Val<'a>, axis: Mask, dtype: DType) -> Self {
        let lowered = x - x.reduce(Fold::Max, axis, Way::Across);
        let each = exp(lowered, dtype);
        Self { lowered, each, total: each.reduce(Fold::Sum, axis, Way::Across) }
    }

    fn logarithm(&self) -> Val<'a> {
        self.lowered - self.total.apply(Function::Log)
    }
}

fn softmax(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (input, result) = (call.tensor("self")?, call.result(0)?);
    let (axis, builder) = (class_axis(call, input)?, Builder::new(input.sizes()));
    let odds = Odds::new(builder.load(input)?, axis, result.real_dtype()?);
    let is_log = call.name == "_log_softmax";
    builder
        .store(result, if is_log { odds.logarithm() } else { odds.each * (1.0 / odds.total) })?;
    Some(vec![builder.finish()])
}

fn softmax_backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (output, result) = (call.tensor("output")?, call.result(0)?);
    let (axis, builder) = (class_axis(call, output)?, Builder::new(output.sizes()));
    let (y, grad) = (builder.load(output)?, builder.load(call.tensor("grad_output")?)?);
    let value = match call.name {
        "_softmax_backward_data" => y * (grad - (y * grad).reduce(Fold::Sum, axis, Way::Across)),
        _ => exp(y, result.real_dtype()?).mul_add(-grad.reduce(Fold::Sum, axis, Way::Across), grad),
    };
    builder.store(result, value)?;
    Some(vec![builder.finish()])
}

/// Whether this point of a loop over `[samples, classes]` is the sample's label. False where `counts` is false.
fn is_at<'a>(
    label: Val<'a>,
    counts: Val<'a>,
    classes: usize,
    builder: &'a Builder,
) -> Option<Val<'a>> {
    let label = label.checked(!counts | (label.ge(0.0) & label.lt(classes as f64)));
    let label = label.if_else(counts, -1.0).to(DType::I32);
    (classes < 1 << 31).then(|| builder.index(0, &[0, 1]).eq(label))
}

/// The logits' log-softmax, and whether this point is the label's.
fn labelled<'a>(call: &Signature<'_>, builder: &'a Builder) -> Option<(Val<'a>, Val<'a>)> {
    let (logits, labels) = (call.tensor("logits")?, call.tensor("labels")?);
    let dtype = logits.real_dtype()?;
    let logarithm = Odds::new(builder.load(logits)?, CLASSES, dtype).logarithm().to(dtype);
    let always = builder.constant(true.into(), DType::Bool)?;
    Some((logarithm, is_at(builder.load(labels)?, always, logits.sizes()[1], builder)?))
}

fn log_probability(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let builder = Builder::new(call.tensor("logits")?.sizes());
    let (logarithm, is_label) = labelled(call, &builder)?;
    let picked = logarithm.if_else(is_label, 0.0).reduce(Fold::Sum, CLASSES, Way::Across);
    builder.store(call.result(0)?, picked)?;
    Some(vec![builder.finish()])
}

fn log_probability_backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let logits = call.tensor("logits")?;
    let builder = Builder::new(logits.sizes());
    let ((logarithm, is_label), grad) =
        (labelled(call, &builder)?, builder.load(call.tensor("grad")?)?);
    let probability = exp(logarithm, logits.real_dtype()?);
    builder.store(logits, probability.mul_add(-grad, grad.if_else(is_label, 0.0)))?;
    Some(vec![builder.finish()])
}

/// The labels of scores `[samples, classes]`, which have no weights.
struct Labels<'a> {
    labels: &'a Operand,
    classes: usize,
    reduction: i64,
    ignored: i64,
}

impl<'a> Labels<'a> {
    fn new(call: &'a Signature<'_>) -> Option<Self> {
        let &[_, classes] = call.tensor("self")?.sizes() else { return None };
        let (reduction, ignored) = (call.integer("reduction")?, call.integer("ignore_index")?);
        let labels = call.tensor("target").filter(|_| call.is_unset("weight"))?;
        Some(Self { labels, classes, reduction, ignored })
    }

    /// Each sample's label, and whether it counts.
    fn load<'b>(&self, builder: &'b Builder) -> Option<(Val<'b>, Val<'b>)> {
        let label = builder.read(builder.access(self.labels, [0])?);
        Some((label, !label.eq(builder.constant(self.ignored.into(), DType::I64)?)))
    }

    /// Whether this point of a loop over the scores is that of a label that counts.
    fn is_here<'b>(&self, builder: &'b Builder) -> Option<Val<'b>> {
        let (label, counts) = self.load(builder)?;
        is_at(label, counts, self.classes, builder)
    }
}

fn loss(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let (scores, labels, result) = (call.tensor("self")?, Labels::new(call)?, call.result(0)?);
    let (samples, dtype) = (scores.sizes()[0], held_as(scores.real_dtype()?));
    let losses =
        if labels.reduction == EACH { result.clone() } else { program.scratch(dtype, &[samples]) };
    let table = Builder::new(scores.sizes());
    let picked = table.load(scores)?.if_else(labels.is_here(&table)?, 0.0);
    table.write(table.access(&losses, [0])?, -picked.reduce(Fold::Sum, CLASSES, Way::Across));

    // The backward pass needs the count and not the loss, so each has a loop of its own.
    let column = Builder::new(&[samples]);
    let count = || Some(labels.load(&column)?.1.to(dtype).reduce(Fold::Sum, 1, Way::Across));
    let counted = if labels.reduction == EACH { count()?.like(0.0) } else { count()? };
    column.store(call.result(1)?, counted)?;
    let mut loops = vec![column.finish(), table.finish()];
    if labels.reduction != EACH {
        let total = column.load(&losses)?.reduce(Fold::Sum, 1, Way::Across);
        column.store(result, if labels.reduction == MEAN { total / count()? } else { total })?;
        loops.push(column.finish());
    }
    Some(loops)
}

fn loss_backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (labels, result) = (Labels::new(call)?, call.result(0)?);
    let builder = Builder::new(result.sizes());
    let mut grad = -builder.read(builder.access(call.tensor("grad_output")?, [0])?);
    if labels.reduction == MEAN {
        grad = grad / builder.load(call.tensor("total_weight")?)?;
    }
    builder.store(result, grad.if_else(labels.is_here(&builder)?, 0.0))?;
    Some(vec![builder.finish()])
}
