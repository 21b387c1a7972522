//! Gives products, convolutions and norms their tensors as their fast kernels need them.
//!
//! Loops read any layout, so most of the copies that this adds join their neighbours and cost nothing.

mod axes;
mod depthwise;
mod groups;
mod padding;
mod siblings;

pub(crate) use axes::with_channels_last;

use super::program::{Arg, Call, Node, Operand, Program, Work};
use super::{Target, Trials};
use crate::raw::{Use, find_op};

/// It must run before any call has become a loop.
pub(super) fn improve(program: &mut Program, target: &Target, trials: &mut dyn Trials) {
    axes::reorder(program, target, trials);
    depthwise::convolve_gradients(program, trials);
    groups::make_dense(program, trials);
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
}
