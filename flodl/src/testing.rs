//! For tests that use a GPU when there is one, in this crate and in yours.
//!
//! ```no_run,test_harness
//! use flodl::testing::{assert_close, cuda_test, test_opts};
//! use flodl::{CudaEvent, CudaEventFlags, Result, Tensor};
//!
//! #[test]
//! fn runs_on_the_gpu_or_else_the_cpu() -> Result<()> {
//!     let x = Tensor::randn(&[4], test_opts())?;
//!     assert_close(&(&x + &x)?, &(&x * 2)?);
//!     Ok(())
//! }
//!
//! #[cuda_test]
//! fn needs_a_gpu() -> Result<()> {
//!     assert!(CudaEvent::new(CudaEventFlags::Default)?.is_complete());
//!     Ok(())
//! }
//! ```
//!
//! With `FLODL_REQUIRE_CUDA=1`, a missing GPU fails both kinds of test.

use std::time::Duration;

/// Marks a test that needs a GPU. Use it in place of `#[test]`.
///
/// Such tests run one at a time, and never beside one marked with `serial_test`'s `#[serial]`.
/// Without a GPU the test is never silently passed: it is ignored in a build without the `cuda`
/// feature, and otherwise prints `SKIPPED` and the reason, past the harness's capture.
/// `FLODL_REQUIRE_CUDA=1` makes it fail instead.
pub use flodl_derive::cuda_test;

use crate::cuda::{self, CudaStream};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result, Site, notice};
use crate::raw::observe::{self, Event, StreamEvent};
use crate::raw::{Op, ToValue, aten};
use crate::tensor::{Generator, Tensor, TensorOptions};

/// The first GPU if one can be used, else the CPU.
///
/// # Panics
///
/// If there is no GPU and `FLODL_REQUIRE_CUDA` is set.
#[track_caller]
pub fn test_device() -> Device {
    if missing_gpu().is_none() { Device::Cuda(0) } else { Device::Cpu }
}

/// `f32` on [`test_device`].
#[track_caller]
pub fn test_opts() -> TensorOptions {
    test_device().into()
}

/// Runs `body` with this thread's random numbers seeded, on the CPU and on [`test_device`].
///
/// Rust runs tests on several threads at once, and [`manual_seed`](crate::manual_seed) seeds generators that they all
/// share. This makes generators that no other test sees. The dropout inside a GPU's fused attention does not use them.
///
/// ```
/// # use flodl::{Tensor, testing::with_seed};
/// let draw = || with_seed(7, || Tensor::randn(&[3], Default::default())?.to_vec::<f32>());
/// assert_eq!(draw()?, draw()?);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn with_seed<R>(seed: u64, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut generators = vec![Generator::new(Device::Cpu, seed)?];
    if test_device().is_cuda() {
        generators.push(Generator::new(test_device(), seed)?);
    }
    Generator::scope_of(&generators, body)
}

#[track_caller]
fn missing_gpu() -> Option<Error> {
    let error = cuda::check_available().err()?;
    let required = crate::environment::is_set("FLODL_REQUIRE_CUDA");
    assert!(!required, "FLODL_REQUIRE_CUDA is set, and there is no GPU: {}", error.message());
    Some(error)
}

/// Keeps `stream` busy for about `duration`, so that a missing wait fails every time.
#[track_caller]
pub fn stall(stream: &CudaStream, duration: Duration) -> Result<()> {
    static STALL: Op = Op::new("flodl::stall");
    let site = Site::here("stall");
    if !observe::is_deferring() {
        return stream.id.stall(duration, site);
    }
    let (device, seconds) = (stream.device(), duration.as_secs_f64().min(3600.0));
    observe::report(site, Event::Stream(StreamEvent::Entered(stream.id)))?;
    stream.id.scope(site, || STALL.call(site, &[device.to_value(), seconds.to_value()]))?
}

/// Asserts that two tensors have one shape, one dtype and nearly the same values, on any devices.
///
/// The tolerances are those of PyTorch's `assert_close` for the dtype; integers must be equal.
/// NaN is close to nothing.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor) {
    let (rtol, atol) = match expected.dtype() {
        DType::F16 => (1e-3, 1e-5),
        DType::BF16 => (1.6e-2, 1e-5),
        DType::F32 | DType::Complex64 => (1.3e-6, 1e-5),
        DType::F64 | DType::Complex128 => (1e-7, 1e-7),
        _ => (0.0, 0.0),
    };
    assert_close_within(actual, expected, rtol, atol);
}

/// Like [`assert_close`], with `|actual - expected| <= atol + rtol * |expected|`.
#[track_caller]
pub fn assert_close_within(actual: &Tensor, expected: &Tensor, rtol: f64, atol: f64) {
    match mismatch(actual, expected, rtol, atol) {
        Ok(None) => {}
        Ok(Some(fault)) => panic!("{fault}\nactual: {actual:?}\nexpected: {expected:?}"),
        Err(error) => panic!("the tensors cannot be compared: {error}"),
    }
}

fn mismatch(actual: &Tensor, expected: &Tensor, rtol: f64, atol: f64) -> Result<Option<String>> {
    if (actual.shape(), actual.dtype()) != (expected.shape(), expected.dtype()) {
        return Ok(Some("the shapes or the dtypes differ".to_owned()));
    }
    let [actual, expected] =
        [actual.detach()?.to(Device::Cpu)?, expected.detach()?.to(Device::Cpu)?];
    let wrong = actual.isclose(&expected, rtol, atol)?.eq(false)?.nonzero()?;
    let count = wrong.size(0)?;
    if count == 0 {
        return Ok(None);
    }
    let first = wrong.select(0, 0)?.to_vec::<i64>()?;
    let value = |tensor: &Tensor| -> Result<crate::scalar::Scalar> {
        let element =
            first.iter().try_fold(tensor.clone(), |rest, &i| rest.select(0, i as isize))?;
        aten!("item", element)
    };
    Ok(Some(format!(
        "{count} of {} elements differ by more than rtol {rtol:e}, atol {atol:e}; at {first:?}, {} should be {}",
        actual.numel(),
        value(&actual)?,
        value(&expected)?
    )))
}

/// What `#[cuda_test]` expands to.
#[doc(hidden)]
pub mod __private {
    pub use serial_test;

    /// The result of a test that did not run.
    pub trait Skipped {
        fn skipped() -> Self;
    }

    impl Skipped for () {
        fn skipped() {}
    }

    impl<E> Skipped for Result<(), E> {
        fn skipped() -> Self {
            Ok(())
        }
    }

    #[track_caller]
    pub fn must_skip(test: &str) -> bool {
        let Some(error) = super::missing_gpu() else { return false };
        super::notice(format_args!("SKIPPED {test}: {}", error.message()));
        true
    }
}
