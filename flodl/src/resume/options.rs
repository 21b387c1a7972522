//! The fields that a restore passes over.

use super::Entries;
use crate::error::{Result, Site, ensure};

/// Names the fields of a run that need not fit a checkpoint. All others still must.
///
/// A name is a key or the start of one, up to a dot: `"loader"`, `"net.head"`. Naming a part of a
/// model also covers the optimizers' state for its parameters.
///
/// ```
/// use flodl::checkpoint::{Checkpoint, RestoreOptions, Resumable};
///
/// #[derive(Resumable)]
/// struct Old { steps: u64, note: String }
/// #[derive(Resumable)]
/// struct New { steps: u64, best: f32 }
///
/// let checkpoint = Checkpoint::of(&mut Old { steps: 7, note: "first try".into() })?;
/// let mut run = New { steps: 0, best: 9.0 };
/// checkpoint.restore_with(&mut run, &RestoreOptions::default().leave_out("note").allow_new("best"))?;
/// assert_eq!((run.steps, run.best), (7, 9.0));
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    left_out: Vec<String>,
    new: Vec<String>,
}

impl RestoreOptions {
    /// Leaves the field as it is, whatever the checkpoint has for it. The field may be missing from the run or from the
    /// checkpoint, but it is an error if both lack it.
    #[must_use]
    pub fn leave_out(mut self, field: impl Into<String>) -> Self {
        self.left_out.push(field.into());
        self
    }

    /// The field stays as it is if the checkpoint has nothing for it, and is restored otherwise.
    #[must_use]
    pub fn allow_new(mut self, field: impl Into<String>) -> Self {
        self.new.push(field.into());
        self
    }

    /// `own` is what the run would save now.
    pub(super) fn fields_to_leave_out(
        &self,
        stored: &Entries,
        own: &Entries,
        site: Site,
    ) -> Result<Vec<String>> {
        let has = |entries: &Entries, field| entries.keys().any(|key| is_under(key, field));
        for field in &self.left_out {
            ensure!(
                has(stored, field) || has(own, field),
                site,
                InvalidArgument,
                "{field:?} is to be left out, but neither the run nor the checkpoint has it"
            );
        }
        let absent = self.new.iter().filter(|field| !has(stored, field));
        Ok(self.left_out.iter().chain(absent).cloned().collect())
    }
}

/// Whether `key` is `field` or lies within it.
pub(super) fn is_under(key: &str, field: &str) -> bool {
    key.strip_prefix(field).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
