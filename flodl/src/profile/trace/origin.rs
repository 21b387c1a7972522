//! Where in a model and in the source some work comes from.

use std::fmt;
use std::panic::Location;

/// A part of a training step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// The forward pass and the loss.
    Forward,
    /// The backward pass.
    Backward,
    /// Forward work that is done again to save memory.
    Recompute,
    /// The optimizer's step, and other work on gradients.
    Update,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["forward", "backward", "recompute", "update"][*self as usize])
    }
}

/// Where some work or a tensor comes from. A fused kernel has the origin of its first operation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Origin {
    /// The module's path, such as `blocks.3.attention`. The model's own is empty.
    pub module: Option<String>,
    /// Whether the work is outside the model, as a loss is, and uses the result of `module`.
    pub is_after_module: bool,
    /// The part of the step.
    pub phase: Phase,
    /// The line that called flodl. For the backward pass, it is that of the forward call.
    pub location: &'static Location<'static>,
}

impl Origin {
    /// The module, in words.
    pub(super) fn place(&self) -> String {
        let module = match self.module.as_deref() {
            None => "(outside the model)",
            Some("") => "(the model)",
            Some(path) => path,
        };
        if self.is_after_module { format!("after {module}") } else { module.to_owned() }
    }

    /// The same for the same work in each of a model's repeated blocks.
    pub(super) fn in_any_block(&self) -> Self {
        let masked = |path: &String| {
            let names =
                path.split('.').map(|name| if name.parse::<usize>().is_ok() { "*" } else { name });
            Vec::from_iter(names).join(".")
        };
        Self { module: self.module.as_ref().map(masked), ..*self }
    }

    /// With a `*` for each index in which the paths differ. They must be alike [`in_any_block`](Self::in_any_block).
    pub(super) fn widen(&mut self, other: &Self) {
        if let (Some(own), Some(other)) = (&mut self.module, &other.module) {
            let names = own
                .split('.')
                .zip(other.split('.'))
                .map(|(own, other)| if own == other { own } else { "*" });
            *own = Vec::from_iter(names).join(".");
        }
    }

    /// The file's name and the line.
    pub(super) fn line(&self) -> String {
        format!(
            "{}:{}",
            self.location.file().rsplit('/').next().unwrap_or_default(),
            self.location.line()
        )
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}, at {}", self.place(), self.phase, self.location)
    }
}
