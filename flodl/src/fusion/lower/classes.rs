//! The loss over classes. Joined with those of a softmax, its loops take the gradient of cross-entropy from the logits in
//! one kernel.

use super::indexing::looked_up;
use super::losses::{EACH, MEAN};
use super::pointwise::exp;
use super::reduce::way;
use super::softmax::Odds;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Fold, Loop, Mask, Val, Way, held_as, mask_of};
use crate::fusion::program::{Operand, Program};

/// The second axis of `[samples, classes]` and of `[samples, classes, height, width]`.
const CLASSES: Mask = 0b10;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "log_probability" => log_probability,
        "log_probability_backward" => log_probability_backward,
        "nll_loss_forward" | "nll_loss2d_forward" => loss,
        "nll_loss_backward" | "nll_loss2d_backward" => loss_backward,
        _ => return None,
    })
}

/// The label, and a device fault if it counts and is no class.
fn checked<'a>(label: Val<'a>, counts: Val<'a>, classes: usize) -> Val<'a> {
    label.checked(!counts | (label.ge(0.0) & label.lt(classes as f64)))
}

/// Whether this point of a loop over the scores is the sample's label. False where `counts` is false.
fn is_at<'a>(
    label: Val<'a>,
    counts: Val<'a>,
    classes: usize,
    builder: &'a Builder,
) -> Option<Val<'a>> {
    let label = checked(label, counts, classes).if_else(counts, -1.0).to(DType::I32);
    (classes < 1 << 31).then(|| builder.index_along(1).eq(label))
}

/// The logits' log-softmax, and whether this point is the label's.
fn labelled<'a>(call: &Signature<'_>, builder: &'a Builder) -> Option<(Val<'a>, Val<'a>)> {
    let (logits, labels) = (call.tensor("logits")?, call.tensor("labels")?);
    let dtype = logits.real_dtype()?;
    let logarithm =
        Odds::new(builder.load(logits)?, CLASSES, Way::Across, dtype).logarithm().to(dtype);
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

/// The axes of a loop over the scores along which the labels and their losses lie.
const SAMPLES: [usize; 3] = [0, 2, 3];

struct Labels<'a> {
    labels: &'a Operand,
    classes: usize,
    /// One for each class.
    weights: Option<&'a Operand>,
    reduction: i64,
    ignored: i64,
}

impl<'a> Labels<'a> {
    fn new(call: &'a Signature<'_>) -> Option<Self> {
        let &[_, classes, ..] = call.tensor("self")?.sizes() else { return None };
        let (reduction, ignored) = (call.integer("reduction")?, call.integer("ignore_index")?);
        let (labels, weights) = (call.tensor("target")?, call.optional("weight")?);
        let is_vector = weights.is_none_or(|weights| weights.sizes() == [classes]);
        is_vector.then_some(Self { labels, classes, weights, reduction, ignored })
    }

    fn counts<'b>(&self, label: Val<'b>, builder: &'b Builder) -> Option<Val<'b>> {
        Some(!label.eq(builder.constant(self.ignored.into(), DType::I64)?))
    }

    /// In a loop over the labels, each one's weight, which is zero if it is ignored.
    fn weight<'b>(&self, dtype: DType, builder: &'b Builder) -> Option<Val<'b>> {
        let label = builder.load(self.labels)?;
        let counts = self.counts(label, builder)?;
        let Some(weights) = self.weights else { return Some(counts.to(dtype)) };
        let class = checked(label, counts, self.classes).if_else(counts, 0.0);
        Some(looked_up(weights, &[(0, class)], builder)?.if_else(counts, 0.0))
    }

    /// In a loop over the scores, the weighted value at each label that counts, and zero elsewhere.
    fn pick<'b>(&self, value: Val<'b>, builder: &'b Builder) -> Option<Val<'b>> {
        let label = builder.read(builder.access(self.labels, SAMPLES)?);
        let weighted = match self.weights {
            Some(weights) => value * builder.read(builder.access(weights, [1])?),
            None => value,
        };
        Some(
            weighted
                .if_else(is_at(label, self.counts(label, builder)?, self.classes, builder)?, 0.0),
        )
    }
}

fn loss(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let (scores, labels, result) = (call.tensor("self")?, Labels::new(call)?, call.result(0)?);
    let (samples, dtype) = (labels.labels.sizes(), held_as(scores.real_dtype()?));
    let losses =
        if labels.reduction == EACH { result.clone() } else { program.scratch(dtype, samples) };
    let (table, way) = (Builder::new(scores.sizes()), way(scores, CLASSES));
    let picked = labels.pick(table.load(scores)?, &table)?;
    table.write(table.access(&losses, SAMPLES)?, -picked.reduce(Fold::Sum, CLASSES, way));

    // The backward pass needs the count and not the loss, so each has a loop of its own.
    let (column, all) = (Builder::new(samples), mask_of(0..samples.len()));
    let count = || Some(labels.weight(dtype, &column)?.reduce(Fold::Sum, all, Way::Across));
    let counted = if labels.reduction == EACH { count()?.like(0.0) } else { count()? };
    column.store(call.result(1)?, counted)?;
    let mut loops = vec![column.finish(), table.finish()];
    if labels.reduction != EACH {
        let total = column.load(&losses)?.reduce(Fold::Sum, all, Way::Across);
        column.store(result, if labels.reduction == MEAN { total / count()? } else { total })?;
        loops.push(column.finish());
    }
    Some(loops)
}

fn loss_backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (labels, result) = (Labels::new(call)?, call.result(0)?);
    let builder = Builder::new(result.sizes());
    let mut grad = -builder.read(builder.access(call.tensor("grad_output")?, SAMPLES)?);
    if labels.reduction == MEAN {
        grad = grad / builder.load(call.tensor("total_weight")?)?;
    }
    builder.store(result, labels.pick(grad, &builder)?)?;
    Some(vec![builder.finish()])
}
