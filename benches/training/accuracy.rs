//! How far a mode's loss and gradients are from those of a more precise eager step.

use flodl::backend::{set_cudnn_benchmark, set_cudnn_tf32};
use flodl::prelude::*;
use serde_json::{Value, json};

use crate::workloads::Training;

/// Enough for a compiled step to be replayed, and even, so that each series ends on the same batch.
const STEPS: usize = 6;

/// The errors are relative, in the L2 norm: of the loss, of all gradients together, and of the worst
/// parameter's gradient as a multiple of eager mode's error there.
pub fn measure(training: &mut Training, after: usize, line: &mut Value) -> Result<()> {
    if after > 0 {
        train_on_colours(training, after)?;
    }
    training.optimizer.set_lr(0.0)?;
    let found = outcome(training)?;
    (training.compiled, training.is_fp8) = (None, false);
    let eager = outcome(training)?;
    training.raise_precision()?;
    let set_shortcuts = |on| set_cudnn_tf32(on).and_then(|()| set_cudnn_benchmark(on));
    set_shortcuts(false)?;
    let exact = outcome(training)?;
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
        line["worst"] = json!({ "ratio": ratio, "shape": gradient.shape() });
    }
    Ok(())
}

/// A new network with batch norms amplifies any rounding until its gradients are all error, and memorising two batches
/// of noise does not change that. So it learns to tell images by their mean colour, from a new batch at each step.
/// Two more such batches then come in turn.
fn train_on_colours(training: &mut Training, steps: usize) -> Result<()> {
    const CLASSES: usize = 10;
    let (images, _) = training.batches.next().expect("there are more batches than steps")?;
    let [batch, channels, _, _] = images.dims()?;
    let colours = Tensor::randn(&[CLASSES, channels, 1, 1], images.options())?;
    let draw = move || {
        let labels = Tensor::randint(0, CLASSES as i64, &[batch], images.device())?;
        Ok(((images.randn_like()? + colours.index_select(0, &labels)?)?, labels))
    };
    let last = [draw()?, draw()?].into_iter().cycle().map(Ok);
    training.batches = Box::new(std::iter::repeat_with(draw).take(steps).chain(last));
    (0..steps).try_for_each(|_| training.step().map(drop))
}

/// The loss, and then the gradients.
fn outcome(training: &mut Training) -> Result<Vec<Tensor>> {
    (1..STEPS).try_for_each(|_| training.step().map(drop))?;
    // A small dropout then draws the same mask in each mode.
    flodl::manual_seed(1)?;
    let loss = training.step()?;
    let parameters = training.optimizer.parameters();
    let all = [loss].into_iter().chain(parameters.iter().filter_map(|parameter| parameter.grad()));
    all.map(|tensor| tensor.detach()?.to_dtype(DType::F64)?.copy()).collect()
}

fn squares(tensor: &Tensor) -> Result<f64> {
    tensor.square()?.sum(..)?.item()
}
