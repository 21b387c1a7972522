//! What a frame is multiplied by.

use std::f64::consts::TAU;

use flodl::{DType, Result, Tensor, TensorOptions};

use crate::require::require;

/// A window function. The periodic ones, which suit spectra, are the symmetric ones of one more sample
/// without their last.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Window {
    /// Periodic Hann.
    #[default]
    Hann,
    /// Hann, with a zero at both ends.
    SymmetricHann,
    /// Periodic Hamming.
    Hamming,
    /// Periodic Blackman.
    Blackman,
    /// All ones.
    Rectangular,
    /// These samples, as many as a frame has.
    Custom(Tensor),
}

impl Window {
    /// Its values for a frame of `length`.
    #[track_caller]
    pub fn samples(&self, length: usize, options: TensorOptions) -> Result<Tensor> {
        let (period, [constant, first, second]) = match self {
            Self::Custom(samples) => {
                let (dtype, shape) = (samples.dtype(), samples.shape());
                require!(
                    shape == [length] && !dtype.is_complex(),
                    "Window::samples",
                    Shape,
                    "the window is {dtype}{shape:?}, and a frame has {length} real samples"
                );
                return samples.to(options.device)?.to_dtype(options.dtype);
            }
            _ if length <= 1 => return Tensor::ones(&[length], options),
            Self::Rectangular => return Tensor::ones(&[length], options),
            Self::Hann => (length, [0.5, 0.5, 0.0]),
            Self::SymmetricHann => (length - 1, [0.5, 0.5, 0.0]),
            Self::Hamming => (length, [0.54, 0.46, 0.0]),
            Self::Blackman => (length, [0.42, 0.5, 0.08]),
        };
        let end = TAU * (length - 1) as f64 / period as f64;
        let angles = Tensor::linspace(0.0, end, length, options.dtype(DType::F64))?;
        let mut values = (constant - (angles.cos()? * first)?)?;
        if second != 0.0 {
            values = (values + (angles * 2)?.cos()? * second)?;
        }
        values.to_dtype(options.dtype)
    }
}
