//! Muon.

use super::many::Many;
use super::{rule, zeros};
use crate::error::{Site, ensure};
use crate::optim::{Rule, State, Update};
use crate::raw::aten;
use crate::{DType, Result, Tensor};

rule! {
    /// Steps each matrix by its momentum, made nearly orthogonal (Jordan and others, 2024).
    ///
    /// It takes only matrices, and is meant for those of hidden layers. Pair it with an
    /// [`AdamW`](super::AdamW) for the rest: a tuple of optimizers is an optimizer.
    Muon, MuonRule {
        /// Each step shrinks a parameter by this times the learning rate; 0.1 unless set.
        weight_decay: f64 = 0.1 => not_negative,
        /// The decay rate of the gradient's mean; 0.95 unless set.
        momentum: f64 = 0.95 => not_negative,
        /// Whether the momentum looks a step ahead; true unless set.
        nesterov: bool = true,
        /// The Newton-Schulz polynomial's coefficients of x, x³ and x⁵; the authors' unless set.
        ns_coefficients: (f64, f64, f64) = (3.4445, -4.775, 2.0315),
        /// How often that is applied; 5 unless set.
        ns_steps: u8 = 5,
        /// The least norm that a matrix is divided by; 1e-7 unless set.
        eps: f64 = 1e-7 => not_negative,
        /// How the rate depends on a matrix's shape; the original way unless set.
        scale: MuonScale = MuonScale::Original,
    }
}

/// What [`Muon`] multiplies the learning rate by: PyTorch's `adjust_lr_fn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MuonScale {
    /// √(rows / columns), and at least 1.
    Original,
    /// 0.2 √(the longer side), which lets it share AdamW's rate and decay.
    MatchRmsAdamW,
}

impl MuonRule {
    /// Pushes the singular values towards one, in `bf16`.
    #[track_caller]
    fn orthogonalized(&self, matrix: &Tensor, is_tall: bool) -> Result<Tensor> {
        let (linear, cubic, quintic) = self.ns_coefficients;
        // Lying down, it has the smaller of the two Gram matrices.
        let turned = |x: Tensor| if is_tall { x.transpose(0, 1) } else { Ok(x) };
        let mut x = turned(matrix.to_dtype(DType::BF16)?)?;
        x = (&x / x.norm(2.0, ..)?.clamp_min(self.eps))?;
        for _ in 0..self.ns_steps {
            let gram = x.matmul(&x.transpose(0, 1)?)?;
            let higher: Tensor = aten!("addmm", gram, gram, gram, cubic, quintic)?;
            x = aten!("addmm", x, higher, x, linear)?;
        }
        turned(x)
    }
}

impl Rule for MuonRule {
    fn first_state(&self, parameter: &Tensor) -> Result<State> {
        zeros(parameter, &[("momentum_buffer", true)])
    }

    fn apply(&self, update: &Update<'_>) -> Result<()> {
        let grads = update.decay(self.weight_decay, true)?;
        let means = update.many("momentum_buffer")?;
        means.lerp_(&grads, 1.0 - self.momentum)?;
        let Many(directions) =
            if self.nesterov { grads.lerp(&means, self.momentum)? } else { means };
        for (parameter, direction) in update.parameters.iter().zip(directions) {
            let [rows, columns] = parameter.dims()?.map(|size| size as f64);
            let scale = match self.scale {
                MuonScale::Original => (rows / columns).max(1.0).sqrt(),
                MuonScale::MatchRmsAdamW => 0.2 * rows.max(columns).sqrt(),
            };
            let direction = self.orthogonalized(&direction, rows > columns)?;
            parameter.addcmul_(&direction.to_dtype(parameter.dtype())?, update.lr, -scale)?;
        }
        Ok(())
    }

    fn check(&self, parameter: &Tensor) -> Result<()> {
        ensure!(
            parameter.ndim() == 2,
            Site::here("Muon::new"),
            Shape,
            "it trains only matrices; give {} to another optimizer",
            parameter.0.summary()
        );
        self.check_settings()
    }
}
