//! Wider vector instructions than the build may assume.

/// Runs `work` with AVX2 if this CPU has it. Only what is inlined into it gains, and no result changes:
/// the compiler fuses no multiplication with an addition.
pub(crate) fn widely<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[allow(unsafe_code)]
        // SAFETY: the CPU has the feature.
        return unsafe { with_avx2(work) };
    }
    work()
}
