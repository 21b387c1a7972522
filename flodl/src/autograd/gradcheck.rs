//! Gradients against finite differences.

use super::mode::enable_grad;
use super::{GradOptions, grad};
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::setters::setters;
use crate::tensor::{Tensor, TensorGroup};

/// Compares every derivative of `function` at `inputs` with a central difference. The error, of
/// kind [`Autograd`](crate::ErrorKind::Autograd), names the first that is wrong.
///
/// Inputs that require a gradient are checked, and must be `f64`. It calls the function twice for
/// each of their elements, so keep them small. [`GradCheck`] has its settings.
///
/// ```
/// # use flodl::{DType, Tensor, autograd::gradcheck};
/// let x = Tensor::from_slice(&[0.5, -2.0], &[2])?.with_grad()?;
/// gradcheck([&x], |[x]| x * x.tanh())?;
/// assert!(gradcheck([&x], |[x]| x * x.detach()).is_err());
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn gradcheck<const N: usize, O: TensorGroup>(
    inputs: [&Tensor; N],
    function: impl FnMut([&Tensor; N]) -> Result<O>,
) -> Result<()> {
    GradCheck::default().run(inputs, function)
}

/// The settings of [`gradcheck`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GradCheck {
    /// The step to each side; 1e-6 unless set.
    pub eps: f64,
    /// The absolute tolerance; 1e-5 unless set.
    pub atol: f64,
    /// The relative tolerance; 1e-3 unless set.
    pub rtol: f64,
}

impl Default for GradCheck {
    fn default() -> Self {
        Self { eps: 1e-6, atol: 1e-5, rtol: 1e-3 }
    }
}

impl GradCheck {
    setters! {
        /// Sets the step.
        eps: f64;
        /// Sets the absolute tolerance.
        atol: f64;
        /// Sets the relative tolerance.
        rtol: f64;
    }

    /// The check, with these settings.
    #[track_caller]
    pub fn run<const N: usize, O: TensorGroup>(
        self,
        inputs: [&Tensor; N],
        mut function: impl FnMut([&Tensor; N]) -> Result<O>,
    ) -> Result<()> {
        let site = Site::here("gradcheck");
        let checked: Vec<_> = (0..N).filter(|&at| inputs[at].requires_grad()).collect();
        ensure!(!checked.is_empty(), site, Autograd, "no input requires a gradient");
        for at in checked {
            let input = inputs[at];
            let got = input.0.summary();
            ensure!(input.dtype() == DType::F64, site, DType, "input {at} must be f64; got {got}");
            // Recorded throughout, since the function may itself take gradients.
            enable_grad(|| {
                self.check_input(at, input, site, |point| {
                    let mut inputs = inputs;
                    inputs[at] = point;
                    as_vector(&function(inputs)?.tensors(), site)
                })
            })?;
        }
        Ok(())
    }

    fn check_input(
        self,
        at: usize,
        input: &Tensor,
        site: Site,
        mut function: impl FnMut(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let point = |values: &[f64]| {
            Tensor::from_slice(values, &input.shape())?.to(input.device())?.with_grad()
        };
        let mut values = input.to_vec::<f64>()?;
        let centre = point(&values)?;
        let options = GradOptions::default().retain_graph(true).allow_unused(true);
        let row = |output: Tensor| match output.requires_grad() {
            true => grad(&output, &[&centre], options)?[0].to_vec::<f64>(),
            false => Ok(vec![0.0; centre.numel()]),
        };
        let rows =
            function(&centre)?.unbind(0)?.into_iter().map(row).collect::<Result<Vec<_>>>()?;

        for element in 0..values.len() {
            let value = values[element];
            let mut beside = |step: f64| {
                values[element] = value + step;
                function(&point(&values)?)?.to_vec::<f64>()
            };
            let (above, below) = (beside(self.eps)?, beside(-self.eps)?);
            values[element] = value;
            for (output, ((row, above), below)) in rows.iter().zip(above).zip(below).enumerate() {
                let (found, expected) = (row[element], (above - below) / (2.0 * self.eps));
                ensure!(
                    (found - expected).abs() <= self.atol + self.rtol * expected.abs(),
                    site,
                    Autograd,
                    "the backward pass gives {found} and a finite difference {expected}, for \
                     element {output} of the outputs by element {element} of input {at}"
                );
            }
        }
        Ok(())
    }
}

/// All real numbers of the outputs, one after another.
fn as_vector(outputs: &[Tensor], site: Site) -> Result<Tensor> {
    let mut parts = Vec::new();
    for output in outputs {
        if output.dtype().is_complex() {
            parts.push(output.copy()?.view_as_real()?.flatten(0, -1)?);
        } else if output.dtype().is_floating_point() {
            parts.push(output.flatten(0, -1)?);
        }
    }
    ensure!(!parts.is_empty(), site, Autograd, "no output is real or complex");
    Tensor::cat(&parts, 0)?.to_dtype(DType::F64)
}
