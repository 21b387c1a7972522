//! Which parameters travel together, and which rank keeps which of their elements.

use std::cell::Cell;
use std::ops::Range;

use crate::error::Result;
use crate::module::Cut;
use crate::{DType, Parameter, Tensor};

/// In elements. Kernels are slower on tensors that are not aligned.
const ALIGNMENT: usize = 16;

/// Parameters that are gathered at one time.
pub(super) struct Block {
    pub flats: Vec<Flat>,
}

/// Parameters of one dtype, end to end in one vector, of which each rank keeps an equal slice. So a gathered vector
/// needs no unpacking. Frozen parameters go in a separate vector, for which no gradient is sent.
pub(super) struct Flat {
    pub members: Vec<Member>,
    /// How many elements of the vector each rank keeps.
    pub shard_len: usize,
    /// The dtype of the shards.
    pub dtype: DType,
}

pub(super) struct Member {
    pub key: String,
    /// The model's own parameter.
    pub whole: Tensor,
    pub shard: Parameter,
    /// What `whole` has in place of values, while it is not gathered.
    pub absent: Tensor,
    pub place: Place,
    /// Whether `whole` was last made to require a gradient, as its shard did.
    pub was_trained: Cell<bool>,
}

impl Block {
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.flats.iter().flat_map(|flat| &flat.members)
    }
}

impl Member {
    pub fn is_trained(&self) -> bool {
        self.whole.requires_grad() && self.shard.requires_grad()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    pub cut: Cut,
    /// Where the parameter starts in the vector.
    offset: usize,
    /// Where the shard starts in this rank's part of the block.
    own_offset: usize,
}

impl Place {
    /// For parameters of these shapes, with the length of each rank's part of the block.
    pub fn plan(shapes: &[Vec<usize>], rank: usize, ranks: usize) -> (Vec<Self>, usize) {
        let count = |shape: &Vec<usize>| shape.iter().product::<usize>();
        let length: usize = shapes.iter().map(|own| count(own).next_multiple_of(ALIGNMENT)).sum();
        let shard_len = length.div_ceil(ranks).next_multiple_of(ALIGNMENT);
        let (own, mut next) = (rank * shard_len..(rank + 1) * shard_len, 0);
        let place = |shape: &Vec<usize>| {
            let (offset, end) = (next, next + count(shape));
            next = end.next_multiple_of(ALIGNMENT);
            let range = own.start.clamp(offset, end) - offset..own.end.clamp(offset, end) - offset;
            let own_offset = offset.clamp(own.start, own.end) - own.start;
            Self { cut: Cut { shape: shape.clone(), range }, offset, own_offset }
        };
        (shapes.iter().map(place).collect(), shard_len)
    }

    /// The parameter's part of a whole vector.
    pub fn whole_in(&self, vector: &Tensor) -> Result<Tensor> {
        let count = self.cut.shape.iter().product();
        vector.narrow(0, self.offset as isize, count)?.reshape(&self.cut.shape)
    }

    /// The shard's part of this rank's part of the block.
    pub fn shard_in(&self, vector: &Tensor) -> Result<Tensor> {
        let own = vector.narrow(0, self.own_offset as isize, self.cut.range.len())?;
        own.reshape(&self.cut.shard_shape())
    }
}

/// Cuts parameters, given by their keys and bytes, into blocks of at least `least_bytes`.
///
/// No cut is within an item of a list, such as `layers.3`, since its parameters may be used in any order.
pub(super) fn divide(parameters: &[(&str, usize)], least_bytes: usize) -> Vec<Range<usize>> {
    let (mut blocks, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (at, &(key, own)) in parameters.iter().enumerate() {
        bytes += own;
        let is_cut = |&(next, _): &(&str, usize)| bytes >= least_bytes && layer(next) != layer(key);
        if parameters.get(at + 1).is_none_or(is_cut) {
            blocks.push(start..at + 1);
            (start, bytes) = (at + 1, 0);
        }
    }
    blocks
}

/// A key's names up to its first index, or else all but its last.
fn layer(key: &str) -> Vec<&str> {
    let mut names = Vec::from_iter(key.split('.'));
    let index = names.iter().position(|name| name.parse::<usize>().is_ok());
    names.truncate(index.map_or(names.len() - 1, |index| index + 1));
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_end_between_layers_once_they_are_large_enough() {
        let keys = [
            "embed.weight",
            "h.0.up.weight",
            "h.0.down.weight",
            "h.1.up.weight",
            "norm.weight",
            "norm.bias",
        ];
        let parameters = keys.map(|key| (key, 10));
        assert_eq!(divide(&parameters, 0), [0..1, 1..3, 3..4, 4..6]);
        assert_eq!(divide(&parameters, 11), [0..3, 3..6]);
    }

    #[test]
    fn each_element_has_one_rank() {
        let shapes = [vec![3, 11], vec![], vec![0, 4], vec![100], vec![2, 2, 2]];
        for ranks in 1..20 {
            let mut ends = vec![0; shapes.len()];
            for rank in 0..ranks {
                let (places, shard_len) = Place::plan(&shapes, rank, ranks);
                for (Place { cut, own_offset, .. }, end) in places.iter().zip(&mut ends) {
                    assert!(cut.range.start == *end && own_offset + cut.range.len() <= shard_len);
                    *end = cut.range.end;
                }
            }
            assert_eq!(ends, [33, 1, 0, 100, 8]);
        }
    }
}
