//! A generated kernel of attention, or of its gradients.

use std::collections::BTreeMap;

use super::{Operand, Touch};
use crate::dtype::DType;

#[derive(Clone)]
pub(crate) struct FusedAttention {
    pub(in crate::fusion) stage: Stage,
    pub(in crate::fusion) tensors: BTreeMap<Slot, Operand>,
    pub scale: f32,
    /// There are then as many queries as keys.
    pub is_causal: bool,
}

/// Each is a function of `attention.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::fusion) enum Stage {
    Forward,
    QueryGradient,
    KeyGradients,
}

/// What a tensor is to the kernels. All but the first two are `[batch, heads, rows, columns]`, in 16 bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::fusion) enum Slot {
    LogSums,
    Deltas,
    Query,
    Key,
    Value,
    Bias,
    Output,
    OfOutput,
    OfQuery,
    OfBias,
    OfKey,
    OfValue,
}

impl Stage {
    pub fn reads(self) -> &'static [Slot] {
        use Slot::*;
        match self {
            Self::Forward => &[Query, Key, Value, Bias],
            Self::QueryGradient => &[Query, Key, Value, Bias, OfOutput, LogSums, Output],
            Self::KeyGradients => &[Query, Key, Value, Bias, OfOutput, LogSums, Deltas],
        }
    }

    pub fn writes(self) -> &'static [Slot] {
        use Slot::*;
        match self {
            Self::Forward => &[Output, LogSums],
            Self::QueryGradient => &[OfQuery, OfBias, Deltas],
            Self::KeyGradients => &[OfKey, OfValue],
        }
    }
}

impl FusedAttention {
    /// Each tensor, and whether the kernel writes it.
    pub(in crate::fusion) fn operands(&self) -> impl Iterator<Item = (&Operand, bool)> {
        self.tensors.iter().map(|(slot, tensor)| (tensor, self.stage.writes().contains(slot)))
    }

    pub(super) fn touches(&self) -> Vec<Touch> {
        self.operands().map(|(tensor, writes)| tensor.touch(writes)).collect()
    }

    pub fn dtype(&self) -> Option<DType> {
        self.tensors[&Slot::Query].form.plain_dtype()
    }

    pub fn bytes(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.form.bytes()).sum()
    }

    pub fn multiplications(&self) -> usize {
        let products = match self.stage {
            Stage::Forward => 2,
            Stage::QueryGradient => 3,
            Stage::KeyGradients => 4,
        };
        let (query, key) = (&self.tensors[&Slot::Query], &self.tensors[&Slot::Key]);
        products * query.numel() * key.sizes()[2] / if self.is_causal { 2 } else { 1 }
    }
}
