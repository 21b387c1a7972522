//! Gives products, convolutions and norms their tensors as their fast kernels need them.
//!
//! Loops read any layout, so most of the copies that this adds join their neighbours and cost nothing.

mod axes;
mod depthwise;
mod groups;
mod padding;
mod sequences;
mod siblings;
mod stems;

pub(crate) use axes::{traced_layout, with_channels_last};

use super::program::{Arg, Call, Node, Operand, Program, Work};
use super::{Target, Trials};
use crate::raw::{Use, find_op};
use crate::scalar::Scalar;

/// It must run before any call has become a loop.
pub(super) fn improve(program: &mut Program, target: &Target, trials: &mut dyn Trials) {
    axes::reorder(program, target, trials);
    depthwise::convolve_gradients(program, trials);
    groups::make_dense(program, trials);
    stems::widen_pixels(program, target, trials);
    siblings::join_products(program, target);
    padding::align_products(program, target);
}

fn call_of(node: &Node) -> &Call {
    node.as_call().expect("there are no loops yet")
}

/// Replaces each node with the nodes that `others` returns for it. `None` keeps the node.
fn replace(
    program: &mut Program,
    mut others: impl FnMut(usize, &Node, &mut Program) -> Option<Vec<Node>>,
) {
    for (at, node) in std::mem::take(&mut program.nodes).into_iter().enumerate() {
        let nodes = others(at, &node, program);
        program.nodes.extend(nodes.unwrap_or_else(|| vec![node]));
    }
}

/// Whether a convolution has one group. Of sequences and volumes, only those get their channels last, since cuDNN's
/// kernels for groups are made for images.
fn is_dense(call: &Call) -> bool {
    call.arg("groups").and_then(Arg::as_integer) == Some(1)
}

fn list<const N: usize>(numbers: [impl Into<Scalar>; N]) -> Arg {
    Arg::List(numbers.map(|number| Arg::Number(number.into())).into())
}

impl Call {
    /// A convolution's setting for the height and the width.
    fn pair(&self, name: &str) -> Option<[i64; 2]> {
        let items = self.arg(name)?.items();
        Some([items.first()?.as_integer()?, items.last()?.as_integer()?])
    }

    /// One of the gradients that a convolution's backward call is asked for, and the call for the others, if any.
    fn without_gradient(&self, place: usize) -> Option<(Operand, Option<Self>)> {
        let (mut rest, [yes, no]) =
            (self.clone(), [true, false].map(|own| Arg::Number(own.into())));
        let Arg::List(asked) = rest.arg_mut("output_mask")? else { return None };
        (std::mem::replace(asked.get_mut(place)?, no) == yes).then_some(())?;
        let has_others = asked.contains(&yes);
        let gradient = rest.results.get_mut(place)?.take()?;
        rest.makes.retain(|&buffer| buffer != gradient.buffer);
        Some((gradient, has_others.then_some(rest)))
    }
}

impl Node {
    /// A new node that computes `to = op(from, settings)` for this one. Reports show it as `purpose`.
    fn helper(
        &self,
        purpose: &'static str,
        op: &str,
        from: &Operand,
        settings: Vec<Arg>,
        to: &Operand,
    ) -> Option<Self> {
        let args = [vec![Arg::Tensor(from.clone(), Use::Read)], settings].concat();
        let call = Call::new(find_op(op, self.site).ok()?, args).making(to);
        Some(Self { work: Work::Call(call), operators: vec![purpose], ..*self })
    }

    pub(super) fn copy(&self, purpose: &'static str, from: &Operand, to: &Operand) -> Option<Self> {
        self.helper(purpose, "aten::clone", from, vec![Arg::None], to)
    }

    /// Unlike `copy`, it may write to part of a buffer.
    pub(super) fn copy_into(
        &self,
        purpose: &'static str,
        from: &Operand,
        to: Operand,
    ) -> Option<Self> {
        let args = vec![Arg::Tensor(to.clone(), Use::Write), Arg::Tensor(from.clone(), Use::Read)];
        let call = Call::new(find_op("aten::copy_", self.site).ok()?, args);
        let work = Work::Call(Call { results: vec![Some(to)], ..call });
        Some(Self { work, operators: vec![purpose], ..*self })
    }
}
