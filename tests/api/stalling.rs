//! For race tests, which stall a stream so that a missing wait fails every time.

use std::time::Duration;

use flodl::testing::{stall, test_device, test_opts};
use flodl::{CudaStream, Result, Tensor, cuda};

pub const PAUSE: Duration = Duration::from_millis(200);
pub const MS: Duration = Duration::from_millis(1);
pub const LEN: usize = 1 << 16;

/// Stalls the host.
pub fn nap(duration: Duration) -> Result<()> {
    std::thread::sleep(duration);
    Ok(())
}

pub fn stream() -> Result<CudaStream> {
    CudaStream::new(test_device())
}

pub fn current() -> Result<CudaStream> {
    CudaStream::current(test_device())
}

pub fn filled(value: i32) -> Result<Tensor> {
    Tensor::full(&[LEN], value, test_opts())
}

#[track_caller]
pub fn assert_all(values: &[f32], expected: i32) {
    let wrong = values.iter().find(|&&value| value != expected as f32);
    assert!(!values.is_empty() && wrong.is_none(), "found {wrong:?}, expected {expected}");
}

/// Runs `test` twice, with a function that stalls the current stream and a number to tell its data
/// from the last round's. The first round loads kernels and allocates, which can synchronise.
pub fn raced(mut test: impl FnMut(&dyn Fn() -> Result<()>, i32) -> Result<()>) -> Result<()> {
    for (pause, round) in [(Duration::ZERO, 10), (PAUSE, 20)] {
        test(&|| stall(&current()?, pause), round)?;
        cuda::synchronize(test_device())?;
    }
    Ok(())
}

/// Takes every block of that size which the current stream could reuse, and writes over it.
pub fn trample() -> Result<()> {
    (0..64).map(|_| filled(-1)).collect::<Result<Vec<_>>>().map(drop)
}
