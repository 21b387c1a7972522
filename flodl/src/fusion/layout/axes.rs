//! Chooses the axis along which a tensor's elements are neighbours: a convolution's channels, and a norm's
//! features.
//!
//! ```text
//! before:  y = conv(x, w);  z = relu(y)     x, w, y and z are NCHW
//! after:   y = conv(x, copy(w));  z = relu(y)     temporaries x, y and z are NHWC, as is the copy of w
//! ```
//!
//! Tensor cores convolve only with channels last, so cuDNN would otherwise transpose each argument and result. And a
//! transformer that starts with a transposition would carry the transposed layout through all its layers.
//!
//! The layout propagates from convolutions and norms through the operators that become loops. The step's results, and
//! the tensors of other libtorch calls, keep their layouts; a copy is put between such a tensor and a convolution.

use super::sequences::{HEIGHT, as_images};
use super::{call_of, is_dense, replace};
use crate::device::Device;
use crate::dtype::DType;
use crate::fusion::loops::Affine;
use crate::fusion::program::{Arg, Call, Convolution, Kind, Node, Operand, Program, Work};
use crate::fusion::{Target, Trials, lower};
use crate::raw::Layout;

const PURPOSE: &str = "channels_last";
const CHANNELS: usize = 1;

pub(super) fn reorder(program: &mut Program, target: &Target, trials: &mut dyn Trials) {
    replace(program, |_, node, program| with_dense_gradient(node, program));
    replace(program, |_, node, program| {
        let call = as_images(call_of(node))?;
        is_to_change(&call, program, target, trials).then(|| vec![node.with(Work::Call(call))])
    });
    let (users, nodes) = (program.users(), 0..program.nodes.len());
    let calls = Vec::from_iter(program.calls().cloned());
    let changes =
        Vec::from_iter(calls.iter().map(|call| is_to_change(call, program, target, trials)));
    let (mut open, mut moved) = (Vec::from_iter(nodes.rev()), vec![false; program.buffers.len()]);
    while let Some(at) = open.pop() {
        let call = call_of(&program.nodes[at]);
        let tensors: Vec<_> = call.tensors().cloned().collect();
        let rank = |tensor: &Operand| tensor.sizes().len();
        let wish = match call.stem() {
            _ if changes[at] => Some((tensors.iter().map(rank).max().unwrap_or(0), CHANNELS)),
            "native_layer_norm" | "_fused_rms_norm" => {
                tensors.first().map(|input| (rank(input), rank(input).saturating_sub(1)))
            }
            _ => (tensors.iter().find(|tensor| moved[tensor.buffer]))
                .map(|leader| (rank(leader), leader.fastest_axis())),
        };
        let Some((wanted_rank, axis)) = wish else { continue };
        for tensor in tensors.iter().filter(|tensor| rank(tensor) == wanted_rank) {
            let users = &users[tensor.buffer];
            if !moved[tensor.buffer]
                && make_fastest(tensor, axis, users, &changes, program, target).is_some()
            {
                moved[tensor.buffer] = true;
                open.extend(users);
            }
        }
    }
    replace(program, |at, node, program| changes[at].then(|| with_copies(node, program))?);
}

/// A norm's backward pass with a copy of its gradient, if that comes transposed. No loop could read it as it is.
fn with_dense_gradient(node: &Node, program: &mut Program) -> Option<Vec<Node>> {
    let is_norm = |call: &&Call| {
        matches!(call.stem(), "native_layer_norm_backward" | "_fused_rms_norm_backward")
    };
    let mut call = Some(call_of(node)).filter(is_norm)?.clone();
    let axes = call.arg("normalized_shape")?.items().len();
    let Arg::Tensor(gradient, _) = call.arg_mut("grad_out")? else { return None };
    (gradient.fastest_axis() + axes < gradient.sizes().len()).then_some(())?;
    let dense = program.scratch(gradient.form.plain_dtype()?, gradient.sizes());
    let copy = node.copy("dense_rows", &std::mem::replace(gradient, dense.clone()), &dense)?;
    Some(vec![copy, node.with(Work::Call(call))])
}

/// A tensor of the same shape at the start of the same buffer, dense, and with its channels last if it
/// is an image or a volume.
pub(super) fn wanted(tensor: &Operand) -> Operand {
    let (mut wanted, sizes) = (tensor.clone(), tensor.sizes());
    if is_spatial(tensor) {
        let order = [0].into_iter().chain(CHANNELS + 1..sizes.len()).chain([CHANNELS]);
        wanted.form.layout.strides = Affine::dense(sizes, order).strides;
        wanted.form.layout.offset = 0;
    }
    wanted
}

fn is_spatial(tensor: &Operand) -> bool {
    matches!(tensor.sizes().len(), 4 | 5)
}

/// Whether it is a convolution that is better off with its channels last, and lacks that layout.
fn wants_channels_last(call: &Call, device: Device, target: &Target) -> bool {
    let suits = |tensor: &Operand| {
        let is_narrow = is_spatial(tensor) && tensor.sizes()[CHANNELS] < target.tf32_channels;
        tensor.device == device
            && tensor.numel() > 0
            && match tensor.form.plain_dtype() {
                Some(DType::F32) => !is_narrow,
                dtype => matches!(dtype, Some(DType::BF16 | DType::F16)),
            }
    };
    let is_awry = |tensor: &Operand| !tensor.form.reads_as(&wanted(tensor).form);
    matches!(call.kind(), Kind::Convolution(_))
        && (call.tensors().all(|tensor| tensor.sizes().len() < 5) || is_dense(call))
        && call.tensors().all(suits)
        && call.tensors().any(is_spatial)
        && call.tensors().any(is_awry)
}

/// What fusion will call in place of a convolution that has no results yet, if its input and its weight are
/// contiguous. libtorch would then make its results contiguous too.
pub(crate) fn with_channels_last(call: &Call, device: Device, target: &Target) -> Option<Call> {
    let lifted = as_images(call);
    let call = lifted.as_ref().unwrap_or(call);
    let Kind::Convolution(Convolution { weight, .. }) = call.kind() else { return None };
    let is_contiguous =
        |tensor: &Operand| tensor.form.layout.strides == Layout::contiguous(tensor.sizes()).strides;
    let has_narrow_output = weight.form.plain_dtype() == Some(DType::F32)
        && *weight.sizes().first()? < target.tf32_channels;
    let changes = !target.is_exact
        && !has_narrow_output
        && wants_channels_last(call, device, target)
        && [call.arg("input")?.as_tensor()?, weight].into_iter().all(is_contiguous);
    let mut changed = changes.then(|| call.clone())?;
    for (buffer, tensor) in changed.tensors_mut().enumerate() {
        *tensor = Operand { buffer, ..wanted(tensor) };
    }
    Some(changed)
}

/// The layout of a result of `call`, from the sizes that [`with_channels_last`] gives it.
pub(crate) fn traced_layout(call: &Call, mut sizes: Vec<usize>) -> Layout {
    if sizes.len() == 4 && as_images(call).is_some() {
        sizes.remove(HEIGHT);
    }
    Layout::contiguous(&sizes)
}

/// Whether it is a convolution that is better off with its channels last, and takes them so.
fn is_to_change(
    call: &Call,
    program: &mut Program,
    target: &Target,
    trials: &mut dyn Trials,
) -> bool {
    if !wants_channels_last(call, program.device, target) {
        return false;
    }
    let mut trial = call.clone();
    for tensor in trial.tensors_mut() {
        *tensor = match tensor.form.plain_dtype() {
            Some(dtype) => wanted(&program.scratch(dtype, tensor.sizes())),
            None => return false,
        };
    }
    trials.rehearse(&trial).is_some()
}

/// Lays out the tensor's buffer again with `axis` innermost, if the tensor fills it and all its users can follow.
fn make_fastest(
    tensor: &Operand,
    axis: usize,
    users: &[usize],
    changes: &[bool],
    program: &mut Program,
    target: &Target,
) -> Option<()> {
    let (Layout { sizes, strides, .. }, buffer) =
        (&tensor.form.layout, &program.buffers[tensor.buffer]);
    let (length, stride) = (*sizes.get(axis)?, strides[axis]);
    // Whole blocks are transposed, so none may reach beyond the buffer.
    let is_whole =
        tensor.form.bytes() == buffer.bytes && tensor.numel().is_multiple_of(length * stride);
    (buffer.is_temporary() && length > 1 && stride > 1 && is_whole && !strides.contains(&0))
        .then_some(())?;
    let mut calls = Vec::new();
    for &user in users {
        let mut call = call_of(&program.nodes[user]).clone();
        for view in call.tensors_mut().filter(|view| view.buffer == tensor.buffer) {
            (view.form.plain_dtype() == tensor.form.plain_dtype()).then_some(())?;
            view.form.layout = transposed(&view.form.layout, length, stride)?;
        }
        // A dropout mask depends on the layout, and a checkpoint must draw the same mask again.
        let is_bound = call.draws() && !program.rng_restores.is_empty();
        (changes[user] || (!is_bound && lower::has_loops(&call, program, target))).then_some(())?;
        calls.push(call);
    }
    for (&user, call) in users.iter().zip(calls) {
        program.nodes[user].work = Work::Call(call);
    }
    Some(())
}

/// The view of the same elements after each `rows` × `columns` matrix in its buffer has been transposed. `None` if an
/// axis of the view runs from a row into the next, or from a matrix into the next.
fn transposed(view: &Layout, rows: usize, columns: usize) -> Option<Layout> {
    let (row, column) = (|at: usize| at / columns % rows, |at: usize| at % columns);
    let reach = |part: &dyn Fn(usize) -> usize| {
        let axes = view.sizes.iter().zip(&view.strides);
        let far = axes.map(|(size, &stride)| size.saturating_sub(1) * part(stride));
        part(view.offset) + far.sum::<usize>()
    };
    let moved = |at: usize| at - at % (rows * columns) + column(at) * rows + row(at);
    (reach(&row) < rows && reach(&column) < columns).then(|| Layout {
        sizes: view.sizes.clone(),
        strides: view.strides.iter().map(|&stride| moved(stride)).collect(),
        offset: moved(view.offset),
    })
}

/// The convolution as it was rehearsed, between copies of the tensors that are still laid out otherwise.
fn with_copies(node: &Node, program: &mut Program) -> Option<Vec<Node>> {
    let mut call = call_of(node).clone();
    let (made, mut before, mut after) = (call.makes.clone(), Vec::new(), Vec::new());
    for tensor in call.tensors_mut() {
        let traced = std::mem::replace(tensor, wanted(tensor));
        if !traced.form.reads_as(&tensor.form) {
            tensor.buffer = program.temporary(tensor.form.bytes());
            match made.contains(&traced.buffer) {
                true => after.push(node.copy(PURPOSE, tensor, &traced)?),
                false => before.push(node.copy(PURPOSE, &traced, tensor)?),
            }
        }
    }
    call.makes = call.results.iter().flatten().map(|result| result.buffer).collect();
    Some([before, vec![node.with(Work::Call(call))], after].concat())
}
