//! What a step is compiled for, and how far.

/// What a step is compiled for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub multiprocessors: usize,
    /// Moving this many bytes takes about as long as a kernel launch. Passes state their thresholds in this unit.
    pub launch_bytes: usize,
    /// From this many channels on, tensor cores take convolutions of `f32` in any layout. With fewer, a new
    /// layout may bring TF32's rounding where there was none.
    pub tf32_channels: usize,
    /// It has the tensor cores of compute capability 9.0, for which products can be generated.
    pub has_wgmma: bool,
    /// Each result must have the bits that libtorch's own kernels give.
    pub is_exact: bool,
}

impl Target {
    pub const LAUNCH_BYTES: usize = 1 << 20;

    #[cfg(any(test, feature = "host-machine"))]
    pub const H100: Self = Self {
        multiprocessors: 132,
        launch_bytes: Self::LAUNCH_BYTES,
        tf32_channels: 64,
        has_wgmma: true,
        is_exact: false,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    /// Each call stays as it was recorded.
    Off,
    /// As `Off`, except that dropout draws the masks that it would in the fused step.
    DropoutOnly,
    On,
}
