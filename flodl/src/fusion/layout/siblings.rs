//! Makes one product of several that do not depend on each other, where the copies for that cost less than it saves.
//!
//! ```text
//! columns:  x · a,  x · b           x · [a b]
//! rows:     x · a,  y · a           [x; y] · a
//! depth:    x · a + y · b           [x y] · [a; b]
//! batch:    x · a,  y · b           bmm([x, y], [a, b])
//! ```

use std::collections::{BTreeSet, HashMap};

use super::call_of;
use crate::fusion::dependencies::with_users;
use crate::fusion::program::{Arg, Call, Kind, Node, Operand, Product, Program, Work};
use crate::fusion::{Target, lower};
use crate::raw::{Use, find_op};

const PURPOSE: &str = "siblings";
/// The fixed cost of a product, in kernel launches.
const LAUNCHES: usize = 4;
/// The most pieces for which a concatenation is lowered to loops.
const MOST_MEMBERS: usize = 64;
/// Joining products that are more nodes apart would reorder too much.
const LONGEST_GAP: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Join {
    Depth,
    Columns,
    Rows,
    Batch,
}

/// What siblings have in common.
#[derive(PartialEq, Eq, Hash)]
enum Family {
    /// The node at which their sum is complete.
    Sum(usize),
    Shared(Vec<Operand>, bool),
    Shapes([Vec<usize>; 2]),
}

/// Siblings, and the other nodes among them that must follow one of them.
struct Group {
    members: Vec<usize>,
    followers: BTreeSet<usize>,
}

pub(super) fn join_products(program: &mut Program, target: &Target) {
    for join in [Join::Depth, Join::Columns, Join::Rows, Join::Batch] {
        let mut is_open = true;
        while std::mem::take(&mut is_open) {
            // From the last to the first, so that the places of the others stay right.
            for Group { members, followers } in join.groups(program, target).into_iter().rev() {
                if let Some(nodes) = join.nodes(&members, program) {
                    program.replace_group(&members.into_iter().collect(), &followers, nodes);
                    is_open = true;
                }
            }
        }
    }
}

/// A product of two plain matrices that has not been joined yet.
fn candidate(node: &Node) -> Option<(Product<'_>, &Operand)> {
    let call = call_of(node);
    let (Kind::Product(product), "mm" | "addmm") = (call.kind(), call.op.name()) else {
        return None;
    };
    let result = call.results.first()?.as_ref()?;
    let is_one = |name| call.arg(name).is_none_or(|own| own.as_integer() == Some(1));
    // A single row becomes a loop.
    let is_plain = result.form.plain_dtype()?.is_floating_point()
        && result.sizes()[0] > 1
        && call.tensors().all(|tensor| tensor.numel() > 0)
        && product.bias.is_none_or(|bias| bias.sizes() == &result.sizes()[1..])
        && is_one("alpha")
        && is_one("beta");
    (is_plain && !node.operators.contains(&PURPOSE)).then_some((product, result))
}

/// Follows the product's result through casts and additions, while nothing else uses it. Returns the last addition.
fn end_of_sum(mut at: usize, program: &Program, users: &[Vec<usize>]) -> Option<usize> {
    let mut end = None;
    loop {
        let own = call_of(&program.nodes[at]).results.first()?.as_ref()?;
        let later = &users[own.buffer][users[own.buffer].partition_point(|&user| user <= at)..];
        let Some(&next) = later.first() else { return end };
        let call = call_of(&program.nodes[next]);
        let is_whole = |tensor: &Operand| {
            tensor.numel() == own.numel()
                && tensor.form.bytes() == program.buffers[tensor.buffer].bytes
                && tensor.is_contiguous()
                && tensor.form.plain_dtype().is_some_and(|dtype| dtype.is_floating_point())
        };
        let terms = call.operands().filter(|(tensor, _)| tensor.buffer == own.buffer).count();
        let is_sum = matches!(call.op.name(), "add.Tensor" | "add_.Tensor")
            && call.arg("alpha").is_none_or(|own| own.as_integer() == Some(1));
        let is_replaced = call.changed().any(|buffer| buffer == own.buffer);
        let is_spent = later.len() == 1 && program.buffers[own.buffer].is_temporary();
        if !((is_sum || call.op.name() == "_to_copy")
            && terms == 1
            && (is_spent || is_replaced)
            && call.tensors().all(is_whole))
        {
            return end;
        }
        (at, end) = (next, if is_sum { Some(next) } else { end });
    }
}

impl Join {
    fn family(self, at: usize, program: &Program, users: &[Vec<usize>]) -> Option<Family> {
        let (Product { bias, left, right }, _) = candidate(&program.nodes[at])?;
        Some(match self {
            Self::Columns => Family::Shared(vec![left.clone()], bias.is_some()),
            Self::Rows => Family::Shared([right].into_iter().chain(bias).cloned().collect(), false),
            _ if bias.is_some() => return None,
            Self::Depth => Family::Sum(end_of_sum(at, program, users)?),
            Self::Batch => Family::Shapes([left, right].map(|own| own.sizes().to_vec())),
        })
    }

    /// Groups of products that are worth joining, in program order. Each group ends before the next begins.
    fn groups(self, program: &mut Program, target: &Target) -> Vec<Group> {
        let (users, mut families) = (program.users(), HashMap::<_, Vec<usize>>::new());
        for (at, node) in program.nodes.iter().enumerate() {
            let Some((family, (_, result))) = self.family(at, program, &users).zip(candidate(node))
            else {
                continue;
            };
            let shape = (self == Self::Depth).then(|| result.sizes().to_vec());
            families
                .entry((family, shape, result.form.plain_dtype(), node.stream))
                .or_default()
                .push(at);
        }
        let mut families = Vec::from_iter(families.into_values());
        families.retain(|members| self.pays(members, program, &users, target));
        let before =
            if families.is_empty() { Vec::new() } else { with_users(program, usize::MAX).0 };
        let mut starts = Vec::from_iter(
            families.iter().flat_map(|all| (0..all.len()).map(|first| &all[first..])),
        );
        starts.sort_unstable_by_key(|nodes| nodes[0]);
        let (mut groups, mut free) = (Vec::new(), 0);
        for nodes in starts {
            let group = (nodes[0] >= free).then(|| independent(nodes, &before));
            if let Some(group) =
                group.filter(|own| self.pays(&own.members, program, &users, target))
            {
                free = group.members[group.members.len() - 1] + 1;
                groups.push(group);
            }
        }
        groups
    }

    /// Whether joining `members` saves more than its copies cost, both counted in bytes moved.
    fn pays(
        self,
        members: &[usize],
        program: &mut Program,
        users: &[Vec<usize>],
        target: &Target,
    ) -> bool {
        let (mut saved, mut spent) = (0, 0);
        for (place, &at) in members.iter().enumerate() {
            let Some((Product { left, right, .. }, result)) = candidate(&program.nodes[at]) else {
                return false;
            };
            let ([left, right, bytes], buffer) =
                ([left, right, result].map(|own| own.form.bytes()), result.buffer);
            let (spared, copied) = match self {
                Self::Depth => (2 * bytes, left + right),
                Self::Columns => (left, right),
                Self::Rows => (right, left),
                Self::Batch => (0, left + right),
            };
            // A loop reads its part of the joint result where that lies.
            let mut readers = users[buffer].iter().filter(|&&user| user != at && members.len() > 1);
            let is_copied = self != Self::Depth
                && (!program.buffers[buffer].is_temporary()
                    || readers.any(|&user| {
                        !lower::has_loops(&call_of(&program.nodes[user]).clone(), program, target)
                    }));
            spent += 2 * (copied + if is_copied { bytes } else { 0 });
            saved += if place == 0 { 0 } else { spared + LAUNCHES * target.launch_bytes };
        }
        // The copies may need a launch before the product, and another after it.
        saved > spent + LAUNCHES * target.launch_bytes
    }

    /// The copies into the joint factors, their product, and what gives each member its result.
    fn nodes(self, members: &[usize], program: &mut Program) -> Option<Vec<Node>> {
        let members = Vec::from_iter(members.iter().map(|&at| program.nodes[at].clone()));
        let (products, results): (Vec<_>, Vec<_>) =
            members.iter().map(candidate).collect::<Option<Vec<_>>>()?.into_iter().unzip();
        let (last, mut nodes) = (members.last()?, Vec::new());
        let mut factor = |pick: fn(Product<'_>) -> Option<&Operand>, axis: Option<usize>| {
            let pieces = products.iter().map(|&own| pick(own)).collect::<Option<Vec<_>>>()?;
            let Some(axis) = axis else { return Some(pieces[0].clone()) };
            let (node, joint) = concatenated(&pieces, axis, self == Self::Batch, last, program)?;
            nodes.push(node);
            Some(joint)
        };
        let [of_left, of_right, of_bias] = match self {
            Self::Depth => [Some(1), Some(0), None],
            Self::Columns => [None, Some(1), Some(0)],
            Self::Rows => [Some(0), None, None],
            Self::Batch => [Some(0), Some(0), None],
        };
        let (left, right) =
            (factor(|own| Some(own.left), of_left)?, factor(|own| Some(own.right), of_right)?);
        let bias = factor(|own| own.bias, of_bias);
        let sizes = [&left.sizes()[..left.sizes().len() - 1], &[*right.sizes().last()?]].concat();
        let whole = program.scratch(left.form.plain_dtype()?, &sizes);
        let op = if self == Self::Batch {
            find_op("aten::bmm", last.site).ok()?
        } else {
            call_of(last).op
        };
        let args =
            bias.into_iter().chain([left, right]).map(|own| Arg::Tensor(own, Use::Read)).collect();
        let work = Work::Call(Call::new(op, args).making(&whole));
        nodes.push(Node { work, operators: [&last.operators[..], &[PURPOSE]].concat(), ..*last });

        let mut start = 0;
        for (place, result) in results.into_iter().enumerate() {
            let axis = usize::from(self == Self::Columns);
            nodes.push(match self {
                Self::Depth if place > 0 => {
                    last.helper(PURPOSE, "aten::zeros_like", &whole, Vec::new(), result)?
                }
                Self::Depth => last.copy(PURPOSE, &whole, result)?,
                Self::Batch => last.copy(PURPOSE, &whole.selected(0, place), result)?,
                _ => {
                    last.copy(PURPOSE, &whole.sliced(axis, start, result.sizes()[axis], 1), result)?
                }
            });
            start += result.sizes()[axis];
        }
        Some(nodes)
    }
}

/// `nodes[0]`, and those of the later `nodes` that depend on no earlier member of the group.
fn independent(nodes: &[usize], before: &[Vec<usize>]) -> Group {
    let (mut members, mut followers) = (vec![nodes[0]], BTreeSet::new());
    for (at, before) in before.iter().enumerate().skip(nodes[0] + 1) {
        if at > members[members.len() - 1] + LONGEST_GAP || members.len() == MOST_MEMBERS {
            break;
        }
        if before.iter().any(|earlier| followers.contains(earlier) || members.contains(earlier)) {
            followers.insert(at);
        } else if nodes.binary_search(&at).is_ok() {
            members.push(at);
        }
    }
    Group { members, followers }
}

/// Concatenates `pieces` along `axis`, or stacks them on a new first axis. The result is row- or column-major as the
/// first piece is, so that pieces of that layout are not transposed.
fn concatenated(
    pieces: &[&Operand],
    axis: usize,
    is_stack: bool,
    node: &Node,
    program: &mut Program,
) -> Option<(Node, Operand)> {
    let mut sizes = pieces[0].sizes().to_vec();
    match is_stack {
        true => sizes.insert(0, pieces.len()),
        false => sizes[axis] = pieces.iter().map(|piece| piece.sizes()[axis]).sum(),
    }
    let mut joint = program.scratch(pieces[0].form.plain_dtype()?, &sizes);
    if let ([.., rows, _], [1, _]) = (&sizes[..], &pieces[0].form.layout.strides[..]) {
        joint.form.layout.strides.splice(sizes.len() - 2.., [1, *rows]);
    }
    let list =
        Arg::List(pieces.iter().map(|&piece| Arg::Tensor(piece.clone(), Use::Read)).collect());
    let op = find_op(if is_stack { "aten::stack" } else { "aten::cat" }, node.site).ok()?;
    let work = Work::Call(Call::new(op, vec![list, Arg::Number(axis.into())]).making(&joint));
    Some((Node { work, operators: vec![PURPOSE], ..*node }, joint))
}
