//! Settings of libtorch's kernels, for the whole process. Set them before work starts.

use crate::error::{Result, Site, ensure};
use crate::raw::switch::Switch;
use crate::raw::threads;

/// Chooses only kernels that give the same bits on every run; off unless set.
///
/// An operation that has no such kernel then returns an error.
#[track_caller]
pub fn set_deterministic(on: bool) -> Result<()> {
    Switch::Deterministic.set(on, Site::here("set_deterministic"))
}

/// Whether [`set_deterministic`] is on.
pub fn is_deterministic() -> bool {
    Switch::Deterministic.is_on()
}

/// Lets cuDNN time its algorithms for each new convolution shape and keep the fastest; off unless
/// set. The choice, and so the last bits of results, can differ between runs.
#[track_caller]
pub fn set_cudnn_benchmark(on: bool) -> Result<()> {
    Switch::CudnnBenchmark.set(on, Site::here("set_cudnn_benchmark"))
}

/// Whether [`set_cudnn_benchmark`] is on.
pub fn is_cudnn_benchmark() -> bool {
    Switch::CudnnBenchmark.is_on()
}

/// Lets `f32` matrix products on a GPU round their inputs to TF32's 10 bits, which is several times
/// faster; off unless set.
#[track_caller]
pub fn set_matmul_tf32(on: bool) -> Result<()> {
    Switch::MatmulTf32.set(on, Site::here("set_matmul_tf32"))
}

/// Whether [`set_matmul_tf32`] is on.
pub fn is_matmul_tf32() -> bool {
    Switch::MatmulTf32.is_on()
}

/// The same for cuDNN's convolutions and recurrent layers; on unless set.
#[track_caller]
pub fn set_cudnn_tf32(on: bool) -> Result<()> {
    Switch::CudnnTf32.set(on, Site::here("set_cudnn_tf32"))
}

/// Whether [`set_cudnn_tf32`] is on.
pub fn is_cudnn_tf32() -> bool {
    Switch::CudnnTf32.is_on()
}

/// Sets how many threads an operation uses on the CPU, for this thread and for those that have not
/// run one yet. It is the number of cores unless set. The last bits of sums depend on it.
#[track_caller]
pub fn set_num_threads(count: usize) -> Result<()> {
    // OpenMP ends the process if it cannot start them all.
    const MOST: usize = 1024;
    let site = Site::here("set_num_threads");
    ensure!((1..=MOST).contains(&count), site, InvalidArgument, "{count} is not from 1 to {MOST}");
    threads::set_count(count as u16, site)
}

/// How many threads an operation of this thread uses on the CPU.
#[track_caller]
pub fn num_threads() -> Result<usize> {
    threads::count(Site::here("num_threads"))
}
