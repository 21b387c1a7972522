//! Many gradients in one vector, so that they travel together.

use crate::error::Result;
use crate::raw::{Layout, Unset, aten};
use crate::{Parameter, Tensor, TensorOptions};

/// The size limit of the first bucket, which is small so that communication starts early.
const FIRST_BYTES: usize = 1 << 20;
/// In elements. Fused optimizers are slower on gradients that are not aligned.
const ALIGNMENT: usize = 8;

/// The layout of several parameters' gradients in one vector. The gradients are followed by a used flag for each
/// parameter, which is nonzero if that parameter had a gradient.
pub(super) struct Bucket {
    pub options: TensorOptions,
    pub slots: Vec<Slot>,
    /// The number of elements before the used flags.
    length: usize,
}

pub(super) struct Slot {
    pub parameter: Parameter,
    /// The parameter's index among the model's parameters.
    pub index: usize,
    pub layout: Layout,
}

impl Bucket {
    /// Buckets for the parameters that are not frozen, in the order in which a backward pass is likely to fill them.
    pub fn plan(parameters: &[Parameter], most_bytes: usize) -> Vec<Self> {
        let (mut full, mut open) = (Vec::new(), Vec::<Self>::new());
        for (index, parameter) in parameters.iter().enumerate().rev() {
            if !parameter.requires_grad() {
                continue;
            }
            let options = parameter.options();
            let at = open.iter().position(|bucket| bucket.options == options).unwrap_or(open.len());
            if at == open.len() {
                open.push(Self { options, slots: Vec::new(), length: 0 });
            }
            open[at].add(parameter, index);
            let limit = if full.is_empty() { most_bytes.min(FIRST_BYTES) } else { most_bytes };
            if open[at].length * options.dtype.size() >= limit {
                full.push(open.remove(at));
            }
        }
        full.extend(open);
        full
    }

    /// A gradient has its parameter's strides, as the backward pass would give it.
    fn add(&mut self, parameter: &Parameter, index: usize) {
        let mut layout = Layout { offset: self.length, ..parameter.0.layout() };
        if !parameter.0.metadata().is_dense {
            for axis in 0..layout.sizes.len() {
                layout.strides[axis] = layout.sizes[axis + 1..].iter().product();
            }
        }
        self.length += parameter.numel().next_multiple_of(ALIGNMENT);
        self.slots.push(Slot { parameter: parameter.clone(), index, layout });
    }

    /// Allocates the bucket's vector with all used flags set. The caller must then write every slot.
    pub fn vector(&self) -> Result<Tensor> {
        let shape = [self.length + self.slots.len()];
        let TensorOptions { dtype, device } = self.options;
        let vector: Tensor = aten!("empty.memory_format", &shape[..], dtype, Unset, device)?;
        for Slot { parameter, layout, .. } in &self.slots {
            let (end, count) = (layout.offset + parameter.numel(), parameter.numel());
            if !count.is_multiple_of(ALIGNMENT) {
                vector
                    .narrow(0, end as isize, count.next_multiple_of(ALIGNMENT) - count)?
                    .zero_()?;
            }
        }
        self.used_flags(&vector)?.fill_(1).map(|()| vector)
    }

    pub fn used_flags(&self, vector: &Tensor) -> Result<Tensor> {
        vector.narrow(0, self.length as isize, self.slots.len())
    }
}

impl Slot {
    /// Its part of the bucket's vector.
    pub fn within(&self, vector: &Tensor) -> Result<Tensor> {
        let Layout { sizes, strides, offset } = &self.layout;
        aten!("as_strided", vector, &sizes[..], &strides[..], *offset).map(Tensor)?.detach()
    }
}
