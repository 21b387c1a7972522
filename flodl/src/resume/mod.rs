//! How the parts of a training run give their state to a checkpoint, and take it back.

mod containers;
mod ledger;
mod options;
mod random;
mod values;
mod weights;

pub use ledger::Ledger;
pub(crate) use ledger::{Entries, restore, sharded_snapshot, snapshot, weights_of};
pub use options::RestoreOptions;
pub(crate) use weights::{Weights, is_shard_key, shard_key};

use std::collections::{HashMap, HashSet};

use crate::module::named_tensors;
use crate::{Module, Result};

/// Something that a [checkpoint](crate::checkpoint) can hold.
///
/// Derive it for a struct. Every field must be resumable or be marked `#[resumable(skip)]`, so none
/// is forgotten. `#[resumable(rename = "name")]` sets a field's name in keys.
///
/// Written by hand, one method serves both saving and restoring:
///
/// ```
/// use flodl::checkpoint::{Checkpoint, Ledger, Resumable};
///
/// struct Spent(std::time::Duration);
///
/// impl Resumable for Spent {
///     fn exchange(&mut self, ledger: &mut Ledger) -> flodl::Result<()> {
///         let mut seconds = self.0.as_secs();
///         ledger.field("seconds", &mut seconds)?;
///         if ledger.is_restoring() {
///             self.0 = std::time::Duration::from_secs(seconds);
///         }
///         Ok(())
///     }
/// }
///
/// let mut spent = Spent(Default::default());
/// Checkpoint::of(&mut Spent(std::time::Duration::from_secs(7)))?.restore(&mut spent)?;
/// assert_eq!(spent.0.as_secs(), 7);
/// # Ok::<(), flodl::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "a checkpoint cannot hold `{Self}`",
    note = "derive `Resumable` for a type of your own, or mark the field `#[resumable(skip)]`",
    note = "numbers, strings and tensors are resumable, also in a `Vec`, an `Option`, a tuple or a map"
)]
pub trait Resumable {
    /// Shows each field to the ledger, which reads it when saving and sets it when restoring. It may
    /// be called several times for one checkpoint.
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()>;
}

/// The parameters and buffers, which keep their identity, dtype and device. A tied one is stored
/// under its first key.
#[diagnostic::do_not_recommend]
impl<M: Module + ?Sized> Resumable for M {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        let mut seen = HashSet::new();
        let mut own = named_tensors(self).into_iter().filter(|(_, own)| seen.insert(own.0.id()));
        let parameters =
            HashMap::<_, _>::from_iter(self.parameters().into_iter().map(|own| (own.0.id(), own)));
        own.try_for_each(|(key, tensor)| {
            ledger.within(key, |ledger| {
                let parameter = parameters.get(&tensor.0.id());
                ledger.give_name_to(&tensor, parameter);
                match parameter {
                    Some(parameter) => ledger.in_place_for(parameter, &tensor),
                    None => ledger.in_place(&tensor),
                }
            })
        })
    }
}
