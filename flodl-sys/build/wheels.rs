//! The pinned wheels.

use std::ops::RangeInclusive;
use std::path::Path;

use crate::libtorch::Version;

pub const DEFAULT_VERSION: Version = Version(2, 11, 0);
pub const SUPPORTED_VERSIONS: RangeInclusive<(u8, u8)> = (2, 11)..=(2, 16);

/// Wheels that are installed together into one folder of the cache.
pub struct WheelSet {
    pub folder: &'static str,
    pub description: &'static str,
    /// A set whose files this one also holds, since libtorch finds libraries by relative paths.
    pub extends: Option<&'static WheelSet>,
    /// Names and versions.
    pub wheels: &'static [(&'static str, &'static str)],
    /// A file whose absence shows that the folder was damaged.
    pub landmark: &'static str,
}

impl WheelSet {
    /// With `==`, an installer would prefer another build of the same version, such as `2.11.0+cpu`.
    pub fn requirements(&self) -> impl Iterator<Item = String> {
        self.wheels.iter().map(|(name, version)| format!("{name}==={version}"))
    }

    /// A wheel that is not installed in `folder` at exactly its version.
    pub fn first_missing(&self, folder: &Path) -> Option<String> {
        let is_there = |name: &str, version| {
            folder.join(format!("{}-{version}.dist-info", name.replace('-', "_"))).is_dir()
        };
        let (name, version) =
            self.wheels.iter().find(|(name, version)| !is_there(name, version))?;
        Some(format!("{name} {version}"))
    }
}

pub const CPU: WheelSet = WheelSet {
    folder: "torch-2.11.0-cpu",
    description: "libtorch 2.11.0 (1.2 GB)",
    extends: None,
    wheels: &[
        ("torch", "2.11.0"),
        ("nvidia-cuda-runtime", "13.0.96"),
        ("nvidia-cuda-cupti", "13.0.85"),
    ],
    landmark: "torch/lib/libtorch_cpu.so",
};

pub const CUDA: WheelSet = WheelSet {
    folder: "torch-2.11.0-cuda",
    description: "libtorch's CUDA 13.0 libraries (2.6 GB more)",
    extends: Some(&CPU),
    wheels: &[
        ("nvidia-cublas", "13.1.0.3"),
        ("nvidia-cuda-nvrtc", "13.0.88"),
        ("nvidia-cudnn-cu13", "9.19.0.56"),
        ("nvidia-cufft", "12.0.0.61"),
        ("nvidia-cufile", "1.15.1.6"),
        ("nvidia-curand", "10.4.0.35"),
        ("nvidia-cusolver", "12.0.4.66"),
        ("nvidia-cusparse", "12.6.3.3"),
        ("nvidia-cusparselt-cu13", "0.8.0"),
        ("nvidia-nccl-cu13", "2.28.9"),
        ("nvidia-nvjitlink", "13.0.88"),
        ("nvidia-nvshmem-cu13", "3.4.5"),
        ("nvidia-nvtx", "13.0.85"),
    ],
    landmark: "torch/lib/libtorch_cpu.so",
};

/// What compiling the shim needs of a CUDA toolkit.
pub const CUDA_HEADERS: WheelSet = WheelSet {
    folder: "cuda-13.0-headers",
    description: "the CUDA 13.0 headers (25 MB)",
    extends: None,
    wheels: &[
        ("nvidia-cuda-runtime", "13.0.96"),
        ("nvidia-cuda-crt", "13.0.88"),
        ("nvidia-cuda-cccl", "13.0.85"),
    ],
    landmark: "nvidia/cu13/include/cuda_runtime_api.h",
};
