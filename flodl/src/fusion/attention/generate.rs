//! Puts flodl's own kernels in the place of libtorch's attention, forward and backward together.
//!
//! ```text
//! before:  o, l = cudnn_attention(q, k, v);  dq, dk, dv = cudnn_attention_backward(do, q, k, v, o, l)
//! after:   o, l = forward(q, k, v);  dq, d = query_gradient(do, q, k, v, o, l);  dk, dv = key_gradients(do, q, k, v, d, l)
//! ```
//!
//! They draw no random numbers, so attention with dropout stays with libtorch.

use std::collections::BTreeMap;

use crate::dtype::DType;
use crate::fusion::Target;
use crate::fusion::kernel::BOX;
use crate::fusion::program::{
    Arg, Call, FusedAttention, Kind, Node, Operand, Program, Role, Slot, Stage, Work,
};
use crate::raw::Layout;
use crate::scalar::Scalar;

/// With fewer, much of each tile is padding.
const FEWEST_ROWS: usize = 2 * BOX;
/// It keeps the numbers of tiles within 32 bits.
const MOST_ROWS_IN_ALL: usize = 1 << 31;

/// How many times as long libtorch's kernels take as ours do with every multiprocessor busy, on an H100: with no backward
/// pass, with one, and with a gradient for the bias, which cuDNN does not give.
const LEADS: [f64; 3] = [1.15, 1.4, 3.0];
/// So much time, in kernel launches, does not count against our kernels. They launch fewer than libtorch does.
const SLACK_IN_LAUNCHES: usize = 16;

/// What the forward call and its backward calls have in common.
#[derive(PartialEq)]
struct Problem {
    tensors: BTreeMap<Slot, Operand>,
    scale: f32,
    is_causal: bool,
}

/// It must come last before the other calls are lowered. Returns whether it replaced any.
pub(in crate::fusion) fn generate(program: &mut Program, target: &Target) -> bool {
    let users = program.users();
    let candidates = (0..program.nodes.len()).filter(|_| target.has_wgmma);
    let mut found = BTreeMap::from_iter(
        candidates.filter_map(|at| replacements(at, &users, program, target)).flatten(),
    );
    let has_any = !found.is_empty();
    for (at, node) in std::mem::take(&mut program.nodes).into_iter().enumerate() {
        program.nodes.extend(found.remove(&at).unwrap_or_else(|| vec![node]));
    }
    has_any
}

/// The new nodes for a forward call, and for each of its backward calls.
fn replacements(
    at: usize,
    users: &[Vec<usize>],
    program: &mut Program,
    target: &Target,
) -> Option<Vec<(usize, Vec<Node>)>> {
    let call = program.nodes[at].as_call()?;
    let mut problem = Problem::of(call, false, program)?;
    // Our kernels save other things for the backward pass, so nothing else may use what libtorch's save.
    let mut backward = Vec::new();
    for saved in call.results[1..].iter().flatten() {
        let role = program.buffers[saved.buffer].role;
        matches!(role, Role::Temporary | Role::Unplaced).then_some(())?;
        backward.extend(users[saved.buffer].iter().filter(|&&user| user != at));
    }
    backward.sort_unstable();
    backward.dedup();
    let is_partner = |&user: &usize| {
        let call = program.nodes[user].as_call();
        call.and_then(|call| Problem::of(call, true, program)).as_ref() == Some(&problem)
    };
    backward.iter().all(is_partner).then_some(())?;

    let &[batch, heads, queries, _] = problem.tensors[&Slot::Query].sizes() else { return None };
    let rows = [batch, heads, queries.next_multiple_of(BOX)];
    problem.tensors.insert(Slot::LogSums, program.scratch(DType::F32, &rows));
    let mut found = vec![(at, vec![problem.node(Stage::Forward, [], &program.nodes[at])])];
    for at in backward {
        found.push((at, problem.backward(&program.nodes[at].clone(), program)?));
    }
    pays(found.iter().flat_map(|(_, nodes)| nodes), target).then_some(found)
}

/// Whether there are heads enough. libtorch's kernels divide a head's work more finely than ours.
fn pays<'a>(nodes: impl Iterator<Item = &'a Node>, target: &Target) -> bool {
    let (mut ideal, mut real, mut lead) = (0.0, 0.0, LEADS[0]);
    for node in nodes {
        let Work::Attention(kernel) = &node.work else { continue };
        let time = kernel.busy_time() as f64;
        (ideal, real) = (ideal + time, real + time / kernel.occupancy(target));
        let has = |slot| usize::from(kernel.tensors.contains_key(&slot));
        lead = lead.max(LEADS[has(Slot::OfOutput) + has(Slot::OfBias)]);
    }
    real <= lead * ideal + (SLACK_IN_LAUNCHES * target.launch_bytes) as f64
}

impl Problem {
    /// `None` unless the call goes in that direction, and the kernels can do it.
    fn of(call: &Call, is_backward: bool, program: &Program) -> Option<Self> {
        let Kind::Attention(attention) = call.kind() else { return None };
        (call.stem().starts_with("_scaled_dot_product_")
            && attention.is_backward == is_backward
            && !attention.has_dropout)
            .then_some(())?;
        let tensor = |name| call.arg(name).and_then(Arg::as_tensor);
        let output = if is_backward { tensor("out") } else { call.results.first()?.as_ref() };
        let (query, key, value) = (attention.query, tensor("key")?, tensor("value")?);
        let &[batch, heads, queries, features] = query.sizes() else { return None };
        let &[_, key_heads, keys, value_features] = value.sizes() else { return None };

        let slots = [Slot::Query, Slot::Key, Slot::Value, Slot::Output];
        let mut tensors = BTreeMap::from_iter(
            slots.into_iter().zip([query, key, value, output?].map(Clone::clone)),
        );
        if let Some(bias) = tensor("attn_bias").or(tensor("attn_mask")) {
            tensors.insert(Slot::Bias, broadcast(bias, [batch, heads, queries, keys])?);
        }
        let is_causal = call.arg("is_causal")?.as_number()? == Scalar::Bool(true);
        let scale = match call.arg("scale").and_then(Arg::as_number) {
            Some(Scalar::Float(scale)) => scale as f32,
            None => (features as f64).sqrt().recip() as f32,
            Some(_) => return None,
        };
        let fits = |own: &Operand| {
            own.has_tensor_map(program) && own.form.plain_dtype() == query.form.plain_dtype()
        };
        (tensors.values().all(fits)
            && key.sizes() == [batch, key_heads, keys, features]
            && heads.is_multiple_of(key_heads)
            && [features, value_features].iter().all(|&own| own <= BOX && own.is_multiple_of(8))
            && queries.min(keys) >= FEWEST_ROWS
            && batch * heads * queries.max(keys) < MOST_ROWS_IN_ALL
            // libtorch's kernels disagree on where the diagonal lies otherwise.
            && (!is_causal || queries == keys)
            && scale.is_normal()
            && scale > 0.0)
            .then_some(Self { tensors, scale, is_causal })
    }

    fn node<const N: usize>(
        &self,
        stage: Stage,
        more: [&BTreeMap<Slot, Operand>; N],
        old: &Node,
    ) -> Node {
        let all = more.into_iter().chain([&self.tensors]).flatten();
        let used =
            all.filter(|(slot, _)| stage.reads().contains(slot) || stage.writes().contains(slot));
        let tensors = used.map(|(&slot, tensor)| (slot, tensor.clone())).collect();
        let (scale, is_causal) = (self.scale, self.is_causal);
        let work = Work::Attention(Box::new(FusedAttention { stage, tensors, scale, is_causal }));
        let name = if stage == Stage::Forward { "attention" } else { "attention_backward" };
        Node { work, operators: vec![name], ..*old }
    }

    fn backward(&self, old: &Node, program: &mut Program) -> Option<Vec<Node>> {
        let (call, mut nodes) = (old.as_call()?, Vec::new());
        let like = |slot, program: &mut Program| {
            let model: &Operand = &self.tensors[&slot];
            Some(program.scratch(model.form.plain_dtype()?, model.sizes()))
        };
        let mut of_output = call.args.first()?.as_tensor()?.clone();
        if !of_output.has_tensor_map(program) {
            let dense = like(Slot::Output, program)?;
            nodes.push(old.copy("attention", &of_output, &dense)?);
            of_output = dense;
        }
        let deltas = like(Slot::LogSums, program)?;
        let mut tensors = BTreeMap::from([(Slot::OfOutput, of_output), (Slot::Deltas, deltas)]);

        let gradients = [Slot::OfQuery, Slot::OfKey, Slot::OfValue, Slot::OfBias];
        let inputs = [Slot::Query, Slot::Key, Slot::Value, Slot::Bias];
        for (at, (slot, input)) in gradients.into_iter().zip(inputs).enumerate() {
            let gradient = match call.results.get(at).cloned().flatten() {
                None if slot == Slot::OfBias => continue,
                None => like(input, program)?,
                Some(wanted) => wanted,
            };
            let is_like_input = gradient.sizes() == self.tensors.get(&input)?.sizes();
            (is_like_input && gradient.has_tensor_map(program)).then_some(())?;
            tensors.insert(slot, gradient);
        }
        // A causal kernel would leave the tiles that it skips unwritten.
        (!self.is_causal || !tensors.contains_key(&Slot::OfBias)).then_some(())?;
        let stages = [Stage::QueryGradient, Stage::KeyGradients];
        nodes.extend(stages.map(|stage| self.node(stage, [&tensors], old)));
        Some(nodes)
    }
}

/// The bias with these sizes, and a stride of zero along each axis that it repeats along. If all queries have the
/// same, it keeps one row.
fn broadcast(bias: &Operand, mut sizes: [usize; 4]) -> Option<Operand> {
    let (Layout { sizes: own, strides, offset }, mut whole) = (&bias.form.layout, [0; 4]);
    let first = sizes.len().checked_sub(own.len())?;
    for (axis, (&size, &stride)) in (first..).zip(own.iter().zip(strides)) {
        (size == 1 || size == sizes[axis]).then_some(())?;
        whole[axis] = if size == 1 { 0 } else { stride };
    }
    sizes[2] = if whole[2] == 0 { 1 } else { sizes[2] };
    let mut bias = bias.clone();
    bias.form.layout = Layout { sizes: sizes.into(), strides: whole.into(), offset: *offset };
    Some(bias)
}
