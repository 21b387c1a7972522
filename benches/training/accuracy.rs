//! How far a mode's loss and gradients are from those of a more precise eager step.

use flodl::backend::{set_cudnn_benchmark, set_cudnn_tf32};
use flodl::prelude::*;
use serde_json::{Value, json};

use crate::workloads::Training;

/// The batches that come in turn: those of the benchmark, and those that follow some training. One batch alone says
/// little there, since a few numbers decide most of its error.
const RESIDENT_BATCHES: usize = 2;
const BATCHES_AFTER_TRAINING: usize = 8;
/// Enough for a compiled step to be replayed, and a multiple of both.
const WARM_UP: usize = 8;

/// The errors are relative, in the L2 norm over all batches: of the loss, of all gradients together, and of the worst
/// parameter's gradient as a multiple of eager mode's error there.
pub fn measure(training: &mut Training, after: usize, line: &mut Value) -> Result<()> {
    let batches = if after > 0 { train_on_colours(training, after)? } else { RESIDENT_BATCHES };
    training.optimizer.set_lr(0.0)?;
    (0..WARM_UP).try_for_each(|_| training.step().map(drop))?;
    let found = outcome(training, batches)?;
    (training.compiled, training.is_fp8) = (None, false);
    let eager = outcome(training, batches)?;
    training.raise_precision()?;
    let set_shortcuts = |on| set_cudnn_tf32(on).and_then(|()| set_cudnn_benchmark(on));
    set_shortcuts(false)?;
    let exact = outcome(training, batches)?;
    set_shortcuts(true)?;

    let errors = |tensors: &[Tensor]| -> Result<Vec<f64>> {
        tensors.iter().zip(&exact).map(|(tensor, exact)| squares(&(tensor - exact)?)).collect()
    };
    let (found, eager) = (errors(&found)?, errors(&eager)?);
    let sizes = exact.iter().map(squares).collect::<Result<Vec<_>>>()?;
    for (name, part) in [("loss_error", 0..1), ("gradient_error", 1..sizes.len())] {
        let total = |squares: &[f64]| squares[part.clone()].iter().sum::<f64>().sqrt();
        line[name] = json!(total(&found) / total(&sizes));
        line[format!("eager_{name}")] = json!(total(&eager) / total(&sizes));
    }
    let ratios = found.iter().zip(&eager).skip(1).map(|(found, eager)| (found / eager).sqrt());
    let worst = ratios.zip(&exact[1..]).filter(|(ratio, _)| !ratio.is_nan());
    if let Some((ratio, gradient)) = worst.max_by(|a, b| a.0.total_cmp(&b.0)) {
        line["worst"] = json!({ "ratio": ratio, "shape": gradient.shape()[1..] });
    }
    Ok(())
}

/// A new network with batch norms amplifies any rounding until its gradients are all error, and memorising two batches
/// of noise does not change that. So it learns to tell images by their mean colour, from a new batch at each step. Two
/// classes share each colour, so the loss does not vanish. Returns how many more such batches then come in turn.
fn train_on_colours(training: &mut Training, steps: usize) -> Result<usize> {
    const CLASSES: usize = 10;
    let (images, _) = training.batches.next().expect("there are more batches than steps")?;
    let [batch, channels, _, _] = images.dims()?;
    let colours = Tensor::randn(&[CLASSES / 2, channels, 1, 1], images.options())?;
    let colours = colours.repeat(&[2, 1, 1, 1])?;
    let draw = move || {
        let labels = Tensor::randint(0, CLASSES as i64, &[batch], images.device())?;
        Ok(((images.randn_like()? + colours.index_select(0, &labels)?)?, labels))
    };
    let last = (0..BATCHES_AFTER_TRAINING).map(|_| draw()).collect::<Result<Vec<_>>>()?;
    let last = last.into_iter().cycle().map(Ok);
    training.batches = Box::new(std::iter::repeat_with(draw).take(steps).chain(last));
    (0..steps).try_for_each(|_| training.step().map(drop))?;
    Ok(BATCHES_AFTER_TRAINING)
}

/// The loss, and then the gradients, each with a first axis for the batches.
fn outcome(training: &mut Training, batches: usize) -> Result<Vec<Tensor>> {
    let each = (0..batches).map(|_| {
        let loss = training.step()?;
        let parameters = training.optimizer.parameters();
        let all =
            [loss].into_iter().chain(parameters.iter().filter_map(|parameter| parameter.grad()));
        all.map(|tensor| tensor.detach()?.copy()).collect()
    });
    let each: Vec<Vec<Tensor>> = each.collect::<Result<_>>()?;
    let stacked =
        |at: usize| Tensor::stack(&Vec::from_iter(each.iter().map(|own| own[at].clone())), 0);
    (0..each[0].len()).map(|at| stacked(at)?.to_dtype(DType::F64)).collect()
}

fn squares(tensor: &Tensor) -> Result<f64> {
    tensor.square()?.sum(..)?.item()
}
