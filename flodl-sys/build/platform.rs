//! The systems that flodl builds for.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Result;

/// Linux with glibc, on one kind of processor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Platform {
    /// As Rust's targets and the wheels' tags name it.
    pub processor: &'static str,
    /// Where its wheels go within the cache, which cross builds share.
    pub cache_folder: &'static str,
    elf_machine: u16,
}

impl Platform {
    pub const X86_64: Self = Self { processor: "x86_64", cache_folder: "", elf_machine: 62 };
    pub const AARCH64: Self =
        Self { processor: "aarch64", cache_folder: "aarch64", elf_machine: 183 };
    const ALL: [Self; 2] = [Self::X86_64, Self::AARCH64];

    pub fn of_target(target: &str) -> Result<Self> {
        let processor = target.strip_suffix("-unknown-linux-gnu");
        Self::ALL.into_iter().find(|own| Some(own.processor) == processor).ok_or_else(|| {
            format!(
                "flodl needs Linux with glibc, on x86-64 or aarch64, and the target is {target}.\n\
                 On Windows, build under WSL 2. On a Mac, build in a Linux container."
            )
        })
    }

    /// The one that a shared library was built for, if it is a known one.
    pub fn of_library(path: &Path) -> Option<Self> {
        let mut header = [0; 20];
        File::open(path).ok()?.read_exact(&mut header).ok()?;
        let [.., low, high] = header;
        Self::ALL.into_iter().find(|own| own.elf_machine == u16::from_le_bytes([low, high]))
    }
}
