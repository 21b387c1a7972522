//! Finding the parameters and buffers of a checkpoint that are not finite.

use std::collections::BTreeMap;

use super::Entries;
use crate::module::Cut;
use crate::{DType, Result, Tensor};

/// What follows a key, where the entry is only this rank's shard of that tensor.
pub(super) const SHARD: &str = "flodl.shard";
/// What precedes the key of a sharded parameter that is not finite, in the file that lists the shards.
const MARK: &str = "flodl.not_finite.";

pub(crate) fn shard_key(key: &str) -> String {
    if key.is_empty() { SHARD.to_owned() } else { format!("{key}.{SHARD}") }
}

pub(crate) fn is_shard_key(key: &str) -> bool {
    key.ends_with(SHARD)
}

/// The keys of a run's parameters and buffers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Weights {
    pub(super) parameters: Vec<String>,
    pub(super) buffers: Vec<String>,
    /// For each parameter that is a shard.
    pub cuts: BTreeMap<String, Cut>,
}

impl Weights {
    /// The parameters that are not finite, and the buffers that have a NaN. A buffer may well hold
    /// an infinity, as a mask does.
    pub fn non_finite(&self, entries: &Entries) -> Result<Vec<String>> {
        let parameters = self.parameters.iter().map(|key| (key, true));
        let mut non_finite = Vec::new();
        for (key, is_parameter) in parameters.chain(self.buffers.iter().map(|key| (key, false))) {
            let values = entries.get(key).or_else(|| entries.get(&shard_key(key)));
            let is_marked = entries.contains_key(&format!("{MARK}{key}"));
            if values.map_or(Ok(is_marked), |values| is_non_finite(values, is_parameter))? {
                non_finite.push(key.clone());
            }
        }
        Ok(non_finite)
    }

    /// Records that a sharded parameter, whose values are not in `entries`, is not finite.
    pub fn mark(entries: &mut Entries, key: &str) -> Result<()> {
        entries.insert(format!("{MARK}{key}"), Tensor::ones(&[], DType::Bool.into())?);
        Ok(())
    }

    pub fn remove_marks(entries: &mut Entries) {
        entries.retain(|key, _| !key.starts_with(MARK));
    }
}

fn is_non_finite(values: &Tensor, by_infinity: bool) -> Result<bool> {
    // A finite sum settles it in one pass, with no memory.
    if !values.dtype().is_floating_point() || values.sum(..)?.isfinite()?.item()? {
        return Ok(false);
    }
    let faults = if by_infinity { values.isfinite()?.logical_not()? } else { values.isnan()? };
    faults.any(..)?.item()
}
