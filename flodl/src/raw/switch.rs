//! The on-or-off settings that change what an operator does.

use flodl_sys as sys;

use super::library;
use super::status::check;
use crate::dtype::DType;
use crate::error::{Result, Site};

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Switch {
    // Per thread:
    Grad = sys::FLODL_SWITCH_GRAD,
    Inference = sys::FLODL_SWITCH_INFERENCE,
    Autocast = sys::FLODL_SWITCH_AUTOCAST,
    /// Whether autocast uses f16 instead of bf16.
    AutocastF16 = sys::FLODL_SWITCH_AUTOCAST_F16,
    Fp8 = sys::FLODL_SWITCH_FP8,
    // Per process:
    Deterministic = sys::FLODL_SWITCH_DETERMINISTIC,
    CudnnBenchmark = sys::FLODL_SWITCH_CUDNN_BENCHMARK,
    MatmulTf32 = sys::FLODL_SWITCH_MATMUL_TF32,
    CudnnTf32 = sys::FLODL_SWITCH_CUDNN_TF32,
    FusedAttention = sys::FLODL_SWITCH_FUSED_ATTENTION,
}

/// The state of every switch, one bit each.
pub fn positions() -> u32 {
    (0..sys::FLODL_SWITCH_COUNT).map(|which| u32::from(position(which)) << which).sum()
}

/// The bits of [`positions`] for the switches that all threads share.
pub fn shared_positions() -> u32 {
    positions() >> Switch::Deterministic as i32
}

/// All are off if libtorch is missing.
fn position(which: i32) -> bool {
    // SAFETY: it only reads.
    flodl_sys::library().is_ok_and(|library| unsafe { (library.core.switch)(which) })
}

impl Switch {
    pub fn is_on(self) -> bool {
        position(self as i32)
    }

    pub fn set(self, on: bool, site: Site) -> Result<()> {
        // SAFETY: it takes any values.
        unsafe { check((library(site)?.core.set_switch)(self as i32, on), site) }
    }

    /// Keeps the switch so set until the guard is dropped.
    pub fn hold(self, on: bool) -> Held {
        let held = Held { switch: self, before: self.is_on() };
        // It fails only if libtorch is missing, which the next operation reports.
        let _ = self.set(on, Site::here("hold"));
        held
    }
}

#[must_use]
pub struct Held {
    switch: Switch,
    before: bool,
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.switch.set(self.before, Site::here("hold"));
    }
}

/// What products compute in on this thread.
pub fn autocast_dtype() -> DType {
    match (Switch::Autocast.is_on(), Switch::AutocastF16.is_on()) {
        (false, _) => DType::F32,
        (true, false) => DType::BF16,
        (true, true) => DType::F16,
    }
}
