//! Replaces attention that is written out by hand with libtorch's fused kernels, which store no scores.
//!
//! ```text
//! before:  p = softmax(bmm(q, kᵀ) · scale + bias);  o = bmm(dropout(p), v)     and their backward pass
//! after:   o = scaled_dot_product_attention(q, k, v, bias)                     and its backward pass
//! ```
//!
//! `find` matches the calls. The replacement is ordinary code on tensors, which the device records as a fragment
//! of a program, so libtorch chooses its kernel as it would for the user.

mod find;
mod generate;
mod in_place;
mod masks;

pub(super) use generate::generate;
pub(super) use in_place::skip_copies;
pub(super) use masks::drop_constant_masks;

use std::collections::HashMap;

use super::program::{BufferId, Kind, Node, Operand, Program, Role};
use super::{Fragment, Target, Trials};
use crate::autograd::{GradOptions, grad};
use crate::error::Result;
use crate::raw::aten;
use crate::{AttentionOptions, DType, Tensor, TensorOptions};
use find::{Attention, Term};

/// It must run on the calls as they were recorded.
pub(super) fn fuse(program: &mut Program, target: &Target, trials: &mut dyn Trials) {
    let all = find::all(program, target);
    let mut places = Vec::from_iter(program.nodes.iter().map(|node| vec![node.clone()]));
    for found in all {
        let has_kernel = |fragment: &Fragment| {
            // Only tests compile for a CPU, which has no kernel for some cases.
            !program.device.is_cuda()
                || fragment.program.calls().any(|call| matches!(call.kind(), Kind::Attention(_)))
        };
        let fragment = trials.record(&|| found.replacement(program)).filter(has_kernel);
        let Some([forward, backward]) = fragment.and_then(|own| found.splice(own, program)) else {
            continue;
        };
        found.replaced.iter().for_each(|&at| places[at].clear());
        places[found.forward_at] = forward;
        if let Some(gradients) = &found.gradients {
            places[gradients.at] = backward;
        }
    }
    program.nodes = places.concat();
}

impl Attention {
    /// What the replacement reads. The output's gradient comes last, if there is one.
    fn inputs(&self) -> Vec<&Operand> {
        let terms = self.terms.iter().map(|term| &term.operand);
        let gradient = self.gradients.iter().map(|gradients| &gradients.of_output);
        [&self.query, &self.turned_key, &self.value]
            .into_iter()
            .chain(terms)
            .chain(gradient)
            .collect()
    }

    /// Where its results belong: the output, and the gradients that something uses.
    fn outputs(&self) -> Vec<&Operand> {
        let gradients =
            self.gradients.iter().flat_map(|gradients| gradients.wanted.iter().flatten());
        [&self.output].into_iter().chain(gradients).collect()
    }

    /// Gives a stand-in for each of the inputs, and then the outputs.
    fn replacement(&self, program: &Program) -> Result<Vec<Tensor>> {
        let (inputs, [batch, heads, ..]) = (self.inputs(), self.shape);
        let stand_in = |operand: &Operand| stand_in(operand, program);
        let mut tensors = inputs[..3 + self.terms.len()]
            .iter()
            .map(|own| stand_in(own))
            .collect::<Result<Vec<_>>>()?;
        let wanted = self
            .gradients
            .as_ref()
            .map_or([false; 4], |own| own.wanted.each_ref().map(Option::is_some));
        let leaf = |tensor: &Tensor, at: usize| {
            if wanted[at] { tensor.detach()?.with_grad() } else { tensor.detach() }
        };
        let mut leaves = (0..3).map(|at| leaf(&tensors[at], at)).collect::<Result<Vec<_>>>()?;
        let by_heads = |matrices: &Tensor| {
            matrices.reshape(&[batch, heads, matrices.size(1)?, matrices.size(2)?])
        };
        let (query, value) =
            (by_heads(&leaves[0])?.with_dense_rows()?, by_heads(&leaves[2])?.with_dense_rows()?);
        let key = by_heads(&leaves[1])?.transpose(2, 3)?.with_dense_rows()?;

        let mut options = AttentionOptions::default().scale(self.scale).dropout(self.dropout);
        if let Some(bias) = self.bias(&tensors[3..], query.options())? {
            leaves.push(leaf(&bias.expand(&self.shape)?, 3)?);
        }
        options.mask = leaves.get(3);
        let output = query.scaled_dot_product_attention(&key, &value, options)?;
        let mut results = vec![output.reshape(self.output.sizes())?];
        if let Some(gradients) = &self.gradients {
            let seed = stand_in(&gradients.of_output)?;
            let leaves = Vec::from_iter(leaves.iter().filter(|leaf| leaf.requires_grad()));
            let found = grad(&output, &leaves, GradOptions::default().gradient(&by_heads(&seed)?))?;
            for (gradient, place) in found.iter().zip(gradients.wanted.iter().flatten()) {
                results.push(gradient.reshape(place.sizes())?);
            }
            tensors.push(seed);
        }
        Ok([tensors, results].concat())
    }

    /// The sum of the terms, minus each row's maximum. Subtracting leaves the softmax unchanged, and keeps the digits
    /// that matter in 16 bits. A fully masked row becomes NaN, as it does in a softmax.
    fn bias(&self, tensors: &[Tensor], options: TensorOptions) -> Result<Option<Tensor>> {
        let mut sum = Tensor::zeros(&[1, 1, 1, self.shape[3]], options.dtype(DType::F32))?;
        for (Term { factor, sizes, .. }, tensor) in self.terms.iter().zip(tensors).rev() {
            let term = if *sizes == self.shape {
                tensor.clone()
            } else {
                tensor.expand(sizes)?.reshape(&self.shape)?
            };
            sum = match factor {
                Some(factor) => (sum + term.to_dtype(DType::F32)? * *factor)?,
                None => sum.masked_fill(&term, f64::NEG_INFINITY)?,
            };
        }
        (!self.terms.is_empty())
            .then(|| (&sum - sum.amax_keepdim(3))?.to_dtype(options.dtype))
            .transpose()
    }

    /// The fragment's forward and backward nodes, on the program's buffers.
    fn splice(
        &self,
        Fragment { program: own, tensors }: Fragment,
        program: &mut Program,
    ) -> Option<[Vec<Node>; 2]> {
        let (inputs, model) = (self.inputs(), program.nodes[self.forward_at].clone());
        let (stand_ins, results) = tensors.split_at_checked(inputs.len())?;
        let given: HashMap<BufferId, BufferId> =
            stand_ins.iter().zip(inputs).map(|(own, real)| (own.buffer, real.buffer)).collect();
        let first = program.buffers.len();
        program.buffers.extend(&own.buffers);
        own.buffers.iter().all(|buffer| buffer.role != Role::Given).then_some(())?;
        let name = |buffer: BufferId| given.get(&buffer).copied().unwrap_or(first + buffer);

        let seed = self.gradients.as_ref().and(stand_ins.last()).map(|own| own.buffer);
        let (mut halves, mut half) = ([Vec::new(), Vec::new()], 0);
        for mut node in own.nodes {
            let made = &node.as_call()?.makes;
            if made.iter().any(|buffer| given.contains_key(buffer)) {
                half = usize::from(made.first() == seed.as_ref());
                continue;
            }
            node.rename(name);
            halves[half].push(node);
        }
        for (at, (result, place)) in results.iter().zip(self.outputs()).enumerate() {
            let result = Operand { buffer: name(result.buffer), ..result.clone() };
            halves[usize::from(at > 0)].push(model.copy("attention", &result, place)?);
        }
        let backward_at = self.gradients.as_ref().map_or(self.forward_at, |gradients| gradients.at);
        for (nodes, at) in halves.iter_mut().zip([self.forward_at, backward_at]) {
            let Node { site, origin, position, stream, .. } = program.nodes[at];
            nodes.iter_mut().for_each(|node| {
                (node.site, node.origin, node.position, node.stream) =
                    (site, origin, position, stream)
            });
        }
        Some(halves)
    }
}

/// A tensor of the same form, in a storage of the same size.
fn stand_in(Operand { buffer, form, device }: &Operand, program: &Program) -> Result<Tensor> {
    let (dtype, layout) = (form.plain_dtype().unwrap_or_default(), &form.layout);
    let storage = Tensor::zeros(
        &[program.buffers[*buffer].bytes / dtype.size()],
        TensorOptions::from(*device).dtype(dtype),
    )?;
    aten!("as_strided", storage, &layout.sizes[..], &layout.strides[..], layout.offset)
}

impl Tensor {
    /// The fused kernels need the features of a position side by side.
    fn with_dense_rows(&self) -> Result<Self> {
        if self.strides().last() == Some(&1) { Ok(self.clone()) } else { self.contiguous() }
    }
}
