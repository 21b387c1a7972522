//! The kinds of call that the compiler treats specially, with their operands named.

use super::{Arg, Call, Operand};
use crate::scalar::Scalar;

#[derive(Clone, Copy)]
pub(crate) enum Kind<'a> {
    Product(Product<'a>),
    Convolution(Convolution<'a>),
    Attention(Attention<'a>),
    /// All ranks must run these in the same order.
    Collective,
    /// It records one of the user's events, after the earlier work of each stream whose bit is set.
    EventRecord {
        event: usize,
        streams: u64,
    },
    /// It keeps its stream busy, for a test.
    Stall,
    Other,
}

/// Of two matrices, or of two batches of them.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub bias: Option<&'a Operand>,
    pub left: &'a Operand,
    pub right: &'a Operand,
}

/// Forwards or backwards.
#[derive(Clone, Copy)]
pub(crate) struct Convolution<'a> {
    pub weight: &'a Operand,
    /// The result of the forward pass or its gradient, once the call has results.
    pub output: Option<&'a Operand>,
}

/// One of the fused kernels, forwards or backwards.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub query: &'a Operand,
    /// The most keys that one query attends to.
    pub keys: usize,
    pub has_dropout: bool,
    pub is_backward: bool,
}

impl Kind<'_> {
    /// The number of the event that it records, if it does.
    pub fn event(self) -> Option<usize> {
        if let Self::EventRecord { event, .. } = self { Some(event) } else { None }
    }
}

impl Call {
    pub fn kind(&self) -> Kind<'_> {
        self.special_kind().unwrap_or(Kind::Other)
    }

    fn special_kind(&self) -> Option<Kind<'_>> {
        let tensor = |name| self.arg(name)?.as_tensor();
        let integer = |name| self.arg(name)?.as_integer();
        let product = |bias: Option<&str>, left, right| {
            let bias = bias.and_then(|name| self.arg(name)?.as_tensor());
            Some(Kind::Product(Product { bias, left: tensor(left)?, right: tensor(right)? }))
        };
        let attention = |keys| {
            Some(Kind::Attention(Attention {
                query: tensor("query")?,
                keys,
                has_dropout: self.arg("dropout_p")?.as_number()? != Scalar::Float(0.0),
                is_backward: self.op.name().ends_with("_backward"),
            }))
        };
        Some(match self.op.name() {
            "mm" | "bmm" | "_scaled_mm" => product(None, "self", "mat2")?,
            "addmm" | "_addmm_activation" => product(Some("self"), "mat1", "mat2")?,
            "baddbmm" => product(Some("self"), "batch1", "batch2")?,
            "convolution" | "convolution_backward" => {
                let output = tensor("grad_output").or_else(|| self.results.first()?.as_ref());
                Kind::Convolution(Convolution { weight: tensor("weight")?, output })
            }
            "collective" => Kind::Collective,
            "record_event" => Kind::EventRecord {
                event: integer("event")? as usize,
                streams: integer("streams")? as u64,
            },
            "stall" => Kind::Stall,
            "_flash_attention_forward" | "_flash_attention_backward" => {
                attention(usize::try_from(integer("max_k")?).ok()?)?
            }
            name if name.starts_with("_scaled_dot_product_") => {
                attention(*tensor("key")?.sizes().iter().nth_back(1)?)?
            }
            _ => return None,
        })
    }

    /// Whether the call draws random numbers, and so advances a generator.
    pub fn draws(&self) -> bool {
        self.op.is_random()
            && match self.kind() {
                Kind::Attention(attention) => attention.has_dropout && !attention.is_backward,
                _ => true,
            }
    }

    /// Whether the call must run even if nothing uses its results. A call with no results and no writes is a check or
    /// an event.
    pub fn has_effects(&self) -> bool {
        self.draws()
            || matches!(self.kind(), Kind::Collective)
            || (self.results.is_empty() && !self.writes_in_place())
    }

    /// Whether all that it does is to make its results, from its arguments alone.
    pub fn is_pure(&self) -> bool {
        !self.has_effects() && !self.writes_in_place() && !self.makes.is_empty()
    }

    /// About how many multiplications it takes, if it is limited by those and not by memory.
    pub fn multiplications(&self) -> usize {
        match self.kind() {
            Kind::Product(Product { left, right, .. }) => {
                left.numel() * right.sizes().last().unwrap_or(&0)
            }
            Kind::Convolution(Convolution { weight, output }) => {
                let each = weight.sizes().iter().skip(1).product::<usize>();
                output.map_or(0, Operand::numel) * each
            }
            Kind::Attention(Attention { query, keys, is_backward, .. }) => {
                query.numel() * keys * if is_backward { 5 } else { 2 }
            }
            _ => 0,
        }
    }
}

impl Arg {
    pub fn as_integer(&self) -> Option<i64> {
        if let Scalar::Int(number) = self.as_number()? { Some(number) } else { None }
    }
}
