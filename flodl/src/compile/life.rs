//! The stages in the life of a variant.
//!
//! ```text
//! New -> WarmingUp -> Replaying
//!            |   \--> CheckedOnCpu  when every call is checked
//!            |------> OnHost        it uses no GPU
//!            \------> Eager         there is an obstacle, or its calls differ
//! ```
//!
//! A variant is new again when the tensors that it used are gone, and eager for good if a check fails.

use super::builder::Build;
use super::checks::Checks;
use super::recording::Recording;
use super::replay::Replayer;

/// Each stage but `New` holds the latest recording, with which the next recording is compared.
pub(super) enum Life {
    /// It has had this many calls, all of them eager.
    New(u64),
    WarmingUp(Recording, WarmUp),
    Replaying(Recording, Replayer, Checks),
    CheckedOnCpu(Recording),
    OnHost(Recording),
    Eager(Recording),
}

#[derive(Default)]
pub(super) struct WarmUp {
    pub calls: u32,
    pub replayer: Option<Replayer>,
    /// The fused program, if another thread is compiling it.
    pub build: Option<Build>,
    /// The step's count of calls when that began.
    pub build_start: u64,
}

impl Life {
    pub fn recording(&self) -> Option<&Recording> {
        match self {
            Self::New(_) => None,
            Self::WarmingUp(own, _) | Self::Replaying(own, ..) => Some(own),
            Self::CheckedOnCpu(own) | Self::OnHost(own) | Self::Eager(own) => Some(own),
        }
    }

    pub fn replayer(&self) -> Option<&Replayer> {
        match self {
            Self::WarmingUp(_, warm_up) => warm_up.replayer.as_ref(),
            Self::Replaying(_, replayer, _) => Some(replayer),
            _ => None,
        }
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::New(0))
    }
}
