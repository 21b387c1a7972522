//! A running mean on the device.

use flodl_derive::Resumable;

use crate::cuda::Download;
use crate::error::{Site, ensure};
use crate::raw::aten;
use crate::raw::switch::Switch;
use crate::{Buffer, DType, Device, Result, Tensor, TensorOptions, enable_grad};

/// The mean of values that stay on their device until it is read. It can be added to in a compiled
/// step.
///
/// ```
/// # use flodl::{Device, Tensor, metrics::Mean};
/// let accuracy = Mean::new(Device::Cpu)?;
/// accuracy.add(&Tensor::from_slice(&[true, true, false], &[3])?)?;
/// accuracy.add(&Tensor::from_slice(&[true], &[1])?)?;
/// assert_eq!(accuracy.take()?, 0.75);
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Debug, Resumable)]
pub struct Mean {
    /// The weighted sum and the sum of the weights, in `f64`.
    pub(crate) sums: Buffer,
}

impl Mean {
    /// A mean of nothing yet, which reads as NaN.
    #[track_caller]
    pub fn new(device: Device) -> Result<Self> {
        // Out of any inference mode, so that it can be added to anywhere.
        let zeros =
            || Buffer::new(Tensor::zeros(&[2], TensorOptions::from(device).dtype(DType::F64))?);
        Ok(Self { sums: enable_grad(zeros)? })
    }

    /// Counts each element of `values` once.
    #[track_caller]
    pub fn add(&self, values: &Tensor) -> Result<()> {
        self.add_weighted(values, 1.0)
    }

    /// Counts each element `weight` times, as suits the mean loss of a batch of that size.
    #[track_caller]
    pub fn add_weighted(&self, values: &Tensor, weight: f64) -> Result<()> {
        let (site, device) = (Site::here("Mean::add"), self.sums.device());
        let got = || values.0.summary();
        ensure!(values.device() == device, site, Device, "the mean is on {device}; got {}", got());
        ensure!(!values.dtype().is_complex(), site, DType, "expected real values; got {}", got());
        ensure!(
            weight.is_finite() && weight >= 0.0,
            site,
            InvalidArgument,
            "the weight is {weight}"
        );
        if weight == 0.0 {
            // The mean loss of an empty batch is NaN.
            return Ok(());
        }
        let _no_grad = Switch::Grad.hold(false);
        let sum = if values.ndim() == 0 {
            values.clone()
        } else {
            aten!(site => "sum", values, DType::F64)?
        };
        let () = aten!(site => "add_.Tensor", self.sums.select(0, 0)?, sum, weight)?;
        self.sums.select(0, 1)?.add_(weight * values.numel() as f64)
    }

    /// The mean so far. It waits for the GPU.
    #[track_caller]
    pub fn value(&self) -> Result<f64> {
        self.sums.to_vec().map(|sums: Vec<f64>| sums[0] / sums[1])
    }

    /// Like [`value`](Self::value), and the mean then starts afresh.
    #[track_caller]
    pub fn take(&self) -> Result<f64> {
        let value = self.value()?;
        self.sums.zero_().map(|()| value)
    }

    /// Like [`take`](Self::take), but it returns at once. The download is of one value.
    #[track_caller]
    pub fn take_download(&self) -> Result<Download<f64>> {
        let download = (self.sums.select(0, 0)? / self.sums.select(0, 1))?.download()?;
        self.sums.zero_().map(|()| download)
    }
}
