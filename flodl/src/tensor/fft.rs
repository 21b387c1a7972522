//! Discrete Fourier transforms.

use super::{Axes, Tensor, TensorOptions};
use crate::error::{Result, Site, ensure};
use crate::raw::{Unset, aten};

/// Which direction of a transform over `n` points is scaled. A transform and its inverse take the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FftNorm {
    /// The inverse, by 1/n, as by default in PyTorch and NumPy.
    #[default]
    Backward,
    /// Both, by 1/√n, which keeps the energy.
    Ortho,
    /// The forward transform, by 1/n.
    Forward,
}

impl FftNorm {
    fn name(self) -> &'static str {
        match self {
            Self::Backward => "backward",
            Self::Ortho => "ortho",
            Self::Forward => "forward",
        }
    }
}

/// # Fourier transforms
///
/// Each works over one axis (`-1`), several (`[-2, -1]`) or all (`..`), and the others are a batch.
/// All are differentiable, and leave their input as it is. On a GPU, their plans are in
/// [`FftPlans`](crate::cuda::FftPlans).
///
/// ```
/// # use flodl::{FftNorm, Tensor};
/// let wave = Tensor::from_slice(&[1.0_f32, 0.0, -1.0, 0.0], &[4])?;
/// let spectrum = wave.rfft(-1, FftNorm::Backward)?;
/// assert_eq!(spectrum.abs()?.to_vec::<f32>()?, [0.0, 2.0, 0.0]);
/// assert!(spectrum.irfft(-1, 4, FftNorm::Backward)?.equal(&wave)?);
/// # Ok::<(), flodl::Error>(())
/// ```
impl Tensor {
    /// The transform of real or complex values.
    #[doc(alias = "fft2", alias = "fftn")]
    #[track_caller]
    pub fn fft(&self, axes: impl Axes, norm: FftNorm) -> Result<Self> {
        aten!(Site::here("fft") => "fft_fftn", self, Unset, &self.named(&axes)[..], *norm.name())
    }

    /// The inverse of [`fft`](Self::fft).
    #[doc(alias = "ifft2", alias = "ifftn")]
    #[track_caller]
    pub fn ifft(&self, axes: impl Axes, norm: FftNorm) -> Result<Self> {
        aten!(Site::here("ifft") => "fft_ifftn", self, Unset, &self.named(&axes)[..], *norm.name())
    }

    /// The transform of real values, with only the `n / 2 + 1` frequencies from zero up along the last
    /// of the axes. The others are their conjugates.
    #[doc(alias = "rfft2", alias = "rfftn")]
    #[track_caller]
    pub fn rfft(&self, axes: impl Axes, norm: FftNorm) -> Result<Self> {
        aten!(Site::here("rfft") => "fft_rfftn", self, Unset, &self.named(&axes)[..], *norm.name())
    }

    /// The inverse of [`rfft`](Self::rfft). The last of the axes had the size `length`, which the
    /// spectrum alone does not tell; one of another size is cut, or padded with zeros.
    ///
    /// It must be a spectrum that real values can have. For another, such as one with an imaginary part
    /// at frequency zero, a GPU's result differs from the CPU's, as in PyTorch.
    #[doc(alias = "irfft2", alias = "irfftn")]
    #[track_caller]
    pub fn irfft(&self, axes: impl Axes, length: usize, norm: FftNorm) -> Result<Self> {
        let (site, axes) = (Site::here("irfft"), self.named(&axes));
        let mut sizes = Vec::new();
        for &axis in &axes {
            sizes.push(self.size(axis)?);
        }
        if let Some(last) = sizes.last_mut() {
            *last = length;
        }
        aten!(site => "fft_irfftn", self, &sizes[..], &axes[..], *norm.name())
    }

    /// Moves the frequency zero to the middle.
    #[track_caller]
    pub fn fftshift(&self, axes: impl Axes) -> Result<Self> {
        aten!(Site::here("fftshift") => "fft_fftshift", self, &self.named(&axes)[..])
    }

    /// Undoes [`fftshift`](Self::fftshift).
    #[track_caller]
    pub fn ifftshift(&self, axes: impl Axes) -> Result<Self> {
        aten!(Site::here("ifftshift") => "fft_ifftshift", self, &self.named(&axes)[..])
    }

    /// The frequency of each result of [`fft`](Self::fft), for `n` samples that are `spacing` apart.
    #[track_caller]
    pub fn fftfreq(n: usize, spacing: f64, options: TensorOptions) -> Result<Self> {
        let site = checked(n, Site::here("fftfreq"))?;
        aten!(site => "fft_fftfreq", n, spacing, options.dtype, Unset, options.device)
    }

    /// The same for [`rfft`](Self::rfft).
    #[track_caller]
    pub fn rfftfreq(n: usize, spacing: f64, options: TensorOptions) -> Result<Self> {
        let site = checked(n, Site::here("rfftfreq"))?;
        aten!(site => "fft_rfftfreq", n, spacing, options.dtype, Unset, options.device)
    }
}

fn checked(n: usize, site: Site) -> Result<Site> {
    ensure!(n > 0, site, InvalidArgument, "there are no samples");
    Ok(site)
}
