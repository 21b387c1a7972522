//! Lays images out with their channels last, wherever they pass between convolutions and loops.
//!
//! Tensor cores convolve in no other layout, so cuDNN would transpose each argument and result. A loop
//! reads any layout, but the results and the operators that stay libtorch's keep theirs. Where one of
//! those meets a convolution a copy comes between them, which can then join its neighbours.

use super::program::{Arg, Call, Node, Operand, Program, Work};
use super::{Target, lower, run};
use crate::dtype::DType;
use crate::raw::{Layout, Use, find_op};

/// It must run before any call has become a loop.
pub(super) fn put_channels_last(program: &mut Program, target: &Target) {
    let (users, nodes) = (program.users(), 0..program.nodes.len());
    let changes: Vec<_> = nodes.clone().map(|at| is_to_change(at, program, target)).collect();
    let mut open: Vec<_> = nodes.filter(|&at| changes[at]).collect();
    while let Some(at) = open.pop() {
        let tensors: Vec<_> = call_of(&program.nodes[at]).tensors().cloned().collect();
        if !changes[at] && !tensors.iter().any(has_channels_last) {
            continue;
        }
        for image in &tensors {
            let users = &users[image.buffer];
            if lay_out(image, users, &changes, program, target).is_some() {
                open.extend(users);
                break;
            }
        }
    }
    for (node, changes) in std::mem::take(&mut program.nodes).into_iter().zip(changes) {
        let nodes = changes.then(|| with_copies(&node, program)).flatten();
        program.nodes.extend(nodes.unwrap_or_else(|| vec![node]));
    }
}

fn call_of(node: &Node) -> &Call {
    node.as_call().expect("there are no loops yet")
}

fn has_channels_last(tensor: &Operand) -> bool {
    let Layout { sizes, strides, .. } = &tensor.form.layout;
    matches!(strides[..], [_, 1, _, _]) && sizes[1] > 1 && sizes[2] * sizes[3] > 1
}

/// A tensor of the same shape at the start of the same buffer, dense, and with its channels last if it
/// is an image.
fn wanted(tensor: &Operand) -> Operand {
    let &[_, channels, height, width] = tensor.sizes() else { return tensor.clone() };
    let mut wanted = tensor.clone();
    wanted.form.layout.strides = vec![height * width * channels, 1, width * channels, channels];
    wanted.form.layout.offset = 0;
    wanted
}

/// Whether the node is a convolution that is better off with its channels last, and takes them so.
fn is_to_change(at: usize, program: &mut Program, target: &Target) -> bool {
    let (call, site) = (call_of(&program.nodes[at]), program.nodes[at].site);
    let suits = |tensor: &Operand| {
        tensor.device == program.device
            && tensor.numel() > 0
            && match tensor.form.plain_dtype() {
                Some(DType::F32) => target.convolves_in_tf32,
                dtype => matches!(dtype, Some(DType::BF16 | DType::F16)),
            }
    };
    let is_awry = |tensor: &Operand| !tensor.form.reads_as(&wanted(tensor).form);
    if !(matches!(call.op.name(), "convolution" | "convolution_backward")
        && call.tensors().all(suits)
        && call.tensors().any(is_awry))
    {
        return false;
    }
    let mut trial = call.clone();
    for tensor in trial.tensors_mut() {
        *tensor = match tensor.form.plain_dtype() {
            Some(dtype) => wanted(&program.scratch(dtype, tensor.sizes())),
            None => return false,
        };
    }
    // cuDNN cannot tune itself during a capture, so this is also its chance to.
    run::rehearse(&trial, program, site).is_ok()
}

/// Changes the buffer of a contiguous image that fills it, if all its users can go along.
fn lay_out(
    image: &Operand,
    users: &[usize],
    changes: &[bool],
    program: &mut Program,
    target: &Target,
) -> Option<()> {
    let (&[_, channels, height, width], buffer) = (image.sizes(), &program.buffers[image.buffer])
    else {
        return None;
    };
    let is_plain = image.is_contiguous() && image.form.bytes() == buffer.bytes;
    (buffer.is_temporary() && is_plain && channels > 1 && height * width > 1).then_some(())?;
    let mut calls = Vec::new();
    for &user in users {
        let mut call = call_of(&program.nodes[user]).clone();
        for view in call.tensors_mut().filter(|view| view.buffer == image.buffer) {
            (view.form.plain_dtype() == image.form.plain_dtype()).then_some(())?;
            view.form.layout = transposed(&view.form.layout, channels, height * width)?;
        }
        // A mask follows its layout, and one that is drawn again must be the same.
        let is_bound = call.op.is_random() && !program.windings.is_empty();
        (changes[user] || (!is_bound && lower::has_loops(&call, program, target))).then_some(())?;
        calls.push(call);
    }
    for (&user, call) in users.iter().zip(calls) {
        program.nodes[user].work = Work::Call(call);
    }
    Some(())
}

/// The same elements, once channels and pixels have changed places in each image. There is no such view
/// if one of its axes runs from a channel into the next, or from an image into the next.
fn transposed(view: &Layout, channels: usize, pixels: usize) -> Option<Layout> {
    let (channel, pixel) = (|at: usize| at / pixels % channels, |at: usize| at % pixels);
    let reach = |part: &dyn Fn(usize) -> usize| {
        let axes = view.sizes.iter().zip(&view.strides);
        let far = axes.map(|(size, &stride)| size.saturating_sub(1) * part(stride));
        part(view.offset) + far.sum::<usize>()
    };
    let moved = |at: usize| at - at % (channels * pixels) + pixel(at) * channels + channel(at);
    (reach(&channel) < channels && reach(&pixel) < pixels).then(|| Layout {
        sizes: view.sizes.clone(),
        strides: view.strides.iter().map(|&stride| moved(stride)).collect(),
        offset: moved(view.offset),
    })
}

/// The convolution as it was rehearsed, between copies of the tensors that are still laid out otherwise.
fn with_copies(node: &Node, program: &mut Program) -> Option<Vec<Node>> {
    let (mut call, op) = (call_of(node).clone(), find_op("aten::clone", node.site).ok()?);
    let copy = |from: &Operand, to: &Operand| {
        let args = vec![Arg::Tensor(from.clone(), Use::Read), Arg::None];
        let (results, makes) = (vec![Some(to.clone())], vec![to.buffer]);
        let work = Work::Call(Call { op, args, results, makes, grad_enabled: false });
        Node { work, operators: vec!["channels_last"], ..*node }
    };
    let (made, mut before, mut after) = (call.makes.clone(), Vec::new(), Vec::new());
    for tensor in call.tensors_mut() {
        let traced = std::mem::replace(tensor, wanted(tensor));
        if !traced.form.reads_as(&tensor.form) {
            tensor.buffer = program.temporary(tensor.form.bytes());
            match made.contains(&traced.buffer) {
                true => after.push(copy(tensor, &traced)),
                false => before.push(copy(&traced, tensor)),
            }
        }
    }
    call.makes = call.results.iter().flatten().map(|result| result.buffer).collect();
    Some([before, vec![node.with(Work::Call(call))], after].concat())
}
