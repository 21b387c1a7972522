//! The check of indices and other values on a GPU, where a kernel that meets a bad one ends CUDA for the process.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Tensor;
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::raw::aten;

static ON: LazyLock<AtomicBool> =
    LazyLock::new(|| crate::environment::is_set("FLODL_CHECK_INDICES").into());

pub(crate) fn set_check_indices(on: bool) {
    ON.store(on, Relaxed);
}

pub(crate) fn is_checking_indices() -> bool {
    ON.load(Relaxed)
}

/// Which values may index `size` entries.
#[derive(Clone, Copy)]
pub(crate) enum Valid {
    FromZero,
    /// Negative ones count from the end.
    EitherEnd,
    /// From zero, or this value.
    Ignoring(i64),
}

impl Tensor {
    /// In the checking mode, fails if these indices are on a GPU and one is out of range. On the
    /// CPU libtorch checks.
    #[track_caller]
    pub(crate) fn check_indices(&self, size: usize, valid: Valid, site: Site) -> Result<()> {
        let is_index = matches!(self.dtype(), DType::I32 | DType::I64);
        if !is_checking_indices() || !self.device().is_cuda() || !is_index {
            return Ok(());
        }
        let size = size as i64;
        let least = if matches!(valid, Valid::EitherEnd) { -size } else { 0 };
        for index in self.to_dtype(DType::I64)?.to_vec::<i64>()? {
            let fits =
                (least..size).contains(&index) || matches!(valid, Valid::Ignoring(i) if i == index);
            ensure!(fits, site, Index, "the index {index} is out of range for a size of {size}");
        }
        Ok(())
    }

    /// In the checking mode, fails if this is on a GPU and `valid` is not all true. It is for what
    /// libtorch checks on the CPU and asserts on a GPU.
    #[track_caller]
    pub(crate) fn check_on_gpu(
        &self,
        rule: &str,
        site: Site,
        valid: impl FnOnce() -> Result<Self>,
    ) -> Result<()> {
        if is_checking_indices() && self.device().is_cuda() {
            valid()?.require(rule, site)?;
        }
        Ok(())
    }

    #[track_caller]
    pub(crate) fn check_probabilities(&self, site: Site) -> Result<()> {
        let valid = || self.ge(0)?.logical_and(&self.le(1)?);
        self.check_on_gpu("probabilities must be from 0 to 1", site, valid)
    }

    /// Fails unless this is all true. On a GPU that is a device fault, but for the checking mode.
    #[track_caller]
    pub(crate) fn require(&self, rule: &str, site: Site) -> Result<()> {
        let all = self.all(..)?;
        if self.device().is_cuda() && !is_checking_indices() {
            return aten!(site => "_assert_async.msg", all, rule);
        }
        ensure!(all.item()?, site, InvalidArgument, "{rule}");
        Ok(())
    }
}
