//! Backward passes. They run on the calling thread.

use crate::error::{ErrorKind, Result, Site, ensure};
use crate::raw::Pass;
use crate::setters::setters;
use crate::tensor::Tensor;

/// The settings of [`grad`] and [`Tensor::backward_with`]. A gradient converts to one.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct GradOptions<'a> {
    /// The output's own gradient, with its shape. An output of one value needs none.
    pub gradient: Option<&'a Tensor>,
    /// Whether the record is kept for another pass; false unless set.
    pub retain_graph: bool,
    /// Whether the pass is itself recorded, for a derivative of higher order; false unless set. It
    /// keeps the first record too.
    pub create_graph: bool,
    /// Whether [`grad`] gives zeros for an input that the output does not depend on. Unless set,
    /// that is an error.
    pub allow_unused: bool,
}

impl<'a> GradOptions<'a> {
    setters! {
        /// Sets the output's gradient.
        gradient: &'a Tensor => gradient = Some(gradient);
        /// Sets whether the record is kept.
        retain_graph: bool;
        /// Sets whether the pass is recorded.
        create_graph: bool;
        /// Sets whether inputs may be unused.
        allow_unused: bool;
    }

    fn pass(self, root: &'a Tensor) -> Pass<'a> {
        Pass {
            root: &root.0,
            gradient: self.gradient.map(|gradient| &gradient.0),
            retain_graph: self.retain_graph || self.create_graph,
            create_graph: self.create_graph,
        }
    }
}

impl<'a> From<&'a Tensor> for GradOptions<'a> {
    fn from(gradient: &'a Tensor) -> Self {
        Self::default().gradient(gradient)
    }
}

/// The gradient of `output` with respect to each input. No leaf's [`grad`](Tensor::grad) changes.
///
/// ```
/// # use flodl::{Tensor, autograd::{GradOptions, grad}};
/// let x = Tensor::full(&[], 2.0, Default::default())?.with_grad()?;
/// let slope = grad(&x.pow(3)?, &[&x], GradOptions::default().create_graph(true))?;
/// let curvature = grad(&slope[0], &[&x], GradOptions::default())?;
/// assert_eq!(curvature[0].item::<f32>()?, 12.0);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn grad(
    output: &Tensor,
    inputs: &[impl AsRef<Tensor>],
    options: GradOptions<'_>,
) -> Result<Vec<Tensor>> {
    let site = Site::here("grad");
    // libtorch would take an empty list for all leaves, and run their hooks.
    ensure!(!inputs.is_empty(), site, InvalidArgument, "there are no inputs");
    let inputs: Vec<_> = inputs.iter().map(AsRef::as_ref).collect();
    for (index, input) in inputs.iter().enumerate() {
        ensure!(input.requires_grad(), site, Autograd, "input {index} does not require a gradient");
    }
    let handles: Vec<_> = inputs.iter().map(|input| input.0.clone()).collect();
    let gradients = options.pass(output).differentiate(&handles, site)?;
    let complete = |(index, gradient): (usize, Option<_>)| match gradient {
        Some(gradient) => Ok(Tensor(gradient)),
        None if options.allow_unused => inputs[index].zeros_like(),
        None => Err(site.error(
            ErrorKind::Autograd,
            format!("the output does not depend on input {index}; `allow_unused` gives zeros"),
        )),
    };
    gradients.into_iter().enumerate().map(complete).collect()
}

/// # The backward pass
impl Tensor {
    /// Adds the gradient of this single value to every leaf that it came from, and frees the
    /// record of how. The pass runs on the calling thread.
    #[track_caller]
    pub fn backward(&self) -> Result<()> {
        GradOptions::default().pass(self).accumulate(Site::here("backward"))
    }

    /// Like [`backward`](Self::backward), given this tensor's own gradient or other settings.
    ///
    /// With `create_graph`, each leaf and its gradient keep each other alive until that is unset;
    /// [`grad`] has no such cycle.
    #[track_caller]
    pub fn backward_with<'a>(&'a self, options: impl Into<GradOptions<'a>>) -> Result<()> {
        options.into().pass(self).accumulate(Site::here("backward_with"))
    }
}
