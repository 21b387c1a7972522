//! What a device can do at best, measured once. A data sheet's figures are out of reach.

use std::time::Duration;

use parking_lot::Mutex;

use super::Bench;
use crate::error::{Site, ensure};
use crate::{DType, Device, Generator, Result, Tensor, TensorOptions, autocast, backend, cuda};

#[derive(Clone, Copy, PartialEq)]
enum Ceiling {
    Bandwidth,
    /// With TF32 or not.
    Flops(DType, bool),
}

fn remembered(
    device: Device,
    ceiling: Ceiling,
    measure: impl FnOnce() -> Result<f64>,
) -> Result<f64> {
    static KNOWN: Mutex<Vec<((Device, Ceiling), f64)>> = Mutex::new(Vec::new());
    let mut known = KNOWN.lock();
    if let Some(&(_, peak)) = known.iter().find(|(key, _)| *key == (device, ceiling)) {
        return Ok(peak);
    }
    let peak = measure()?;
    known.push(((device, ceiling), peak));
    Ok(peak)
}

/// The fastest tenth of the samples, since a GPU slows down as it gets warm.
fn best_seconds<T>(device: Device, work: impl FnMut() -> Result<T>) -> Result<f64> {
    let timing = Bench::new(device).time_limit(Duration::from_millis(200)).run(work)?;
    Ok(timing.percentile(10.0).as_secs_f64())
}

/// Bytes read and written in a second, in a copy that no cache holds.
pub(in crate::profile) fn bandwidth(device: Device) -> Result<f64> {
    remembered(device, Ceiling::Bandwidth, || {
        let bytes: usize = match device {
            Device::Cpu => 128 << 20,
            _ => (cuda::memory_stats(device)?.free / 4).clamp(64 << 20, 512 << 20),
        };
        let from = Tensor::ones(&[bytes / size_of::<f32>()], device.into())?;
        let to = from.zeros_like()?;
        Ok(2.0 * bytes as f64 / best_seconds(device, || to.copy_(&from))?)
    })
}

/// Operations in a second, in a large product of random matrices: zeros take less power.
pub(in crate::profile) fn flops(device: Device, dtype: DType, site: Site) -> Result<f64> {
    ensure!(dtype.is_floating_point(), site, DType, "expected a floating-point dtype; got {dtype}");
    remembered(device, Ceiling::Flops(dtype, backend::is_matmul_tf32()), || {
        let side = if device.is_cuda() { 4096 } else { 512 };
        let x = Generator::new(device, 0)?.randn(&[side, side], TensorOptions { dtype, device })?;
        let seconds = autocast(DType::F32, || best_seconds(device, || x.matmul(&x)))?;
        Ok(2.0 * (side as f64).powi(3) / seconds)
    })
}
