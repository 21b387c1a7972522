//! Gives a libtorch error a kind to match on, and adds what the operation was given.

use flodl_sys as sys;

use super::failure::Failure;
use super::{Value, holders, runtime};
use crate::error::{Error, ErrorKind, Site};

/// The CUDA errors after which a process cannot use the GPU again.
const STICKY: [i32; 13] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
const CUDA_OUT_OF_MEMORY: i32 = 2;
const CUDA_NOT_READY: i32 = 600;
const MOST_TENSORS_NAMED: usize = 6;

/// libtorch throws one type for most mistakes, so its wording is all there is to go by. The first
/// row with a matching phrase decides.
#[rustfmt::skip]
const PHRASES: &[(ErrorKind, &[&str])] = &[
    (ErrorKind::OutOfMemory, &["can't allocate memory", "out of memory", "alloc_failed"]),
    (ErrorKind::Unsupported, &["derivative for"]),
    (ErrorKind::Autograd, &[
        "grad_fn", "backward through the graph", "leaf variable", "for gradient computation",
        "grad can be implicitly created", "inference tensor", "invalid gradient",
        "requires_grad",
    ]),
    (ErrorKind::Device, &["same device", "expected device", "device type", "wrong device"]),
    (ErrorKind::DType, &[
        "dtype", "scalar type", "not implemented for '", "input type", "result type",
        "can't be cast", "converted to type", "floating point", "bool tensor", "for complex",
    ]),
    (ErrorKind::Index, &["out of range", "out of bounds", "out of data bounds", "class values"]),
    (ErrorKind::InvalidArgument, &["repeated dim"]),
    (ErrorKind::Shape, &[
        "shape", "size", "dimension", "channels", "elements", " dim ", "matrix", "d tensor",
        "d input", "batch mode", "at least 1d", "input to conv",
    ]),
];

/// A phrase of a message that speaks in Python's terms, and what to say in that message's place.
#[rustfmt::skip]
const REWORDINGS: &[(&str, &str)] = &[
    ("Inference tensors cannot be saved for backward",
        "Inference tensors cannot be saved for a backward pass; `copy` one, or make it in `no_grad`"),
    ("modified by an inplace operation",
        "a tensor that this pass needs has been modified in place since the forward pass, perhaps by an \
         optimizer's step, a load or a cast; do that afterwards, or on a `copy`"),
    ("backward through the graph a second time",
        "this goes through a record a second time, and the first pass has freed it; `detach` what is \
         carried over from that step, or give that pass `GradOptions::retain_graph`"),
    ("does not require grad and does not have a grad_fn",
        "the tensor does not require a gradient: it was made in `no_grad`, is detached, or depends on \
         nothing that is trained"),
    ("operator, with a bool tensor is not supported",
        "a bool tensor cannot be subtracted or negated; `logical_not` inverts a mask"),
    ("movedim: repeated dim", "an axis is named twice"),
    ("derivative for aten::_scaled_dot_product",
        "fused attention has no second derivative; see `backend::set_fused_attention`"),
];

pub(super) fn explain(failure: Failure, site: Site, args: &[Value<'_>]) -> Error {
    // After a fault, cuBLAS and cuDNN fail with errors of their own that hide it.
    let on_the_cpu = !args.is_empty() && Value::first_gpu(args).is_none();
    let fault = if on_the_cpu { None } else { runtime::lasting_failure().filter(is_fault) };
    if let Some(fault) = fault.as_ref().or(Some(&failure).filter(|&failure| is_fault(failure))) {
        let cause = fault.message.lines().next().unwrap_or_default();
        let message = format!(
            "{cause}. A kernel failed, here or earlier, and this process cannot use CUDA again. \
             FLODL_CHECK_INDICES=1 turns a bad index or label into an error at its own line; \
             CUDA_LAUNCH_BLOCKING=1 finds any other operation"
        );
        return site.error(ErrorKind::DeviceFault, message);
    }

    let mut tensors = Vec::new();
    Value::each_tensor(args, &mut |tensor| tensors.push(tensor.clone()));
    let devices_differ = tensors.windows(2).any(|two| two[0].device() != two[1].device());
    let kind = classify(&failure, devices_differ);

    let mut message = tidy(&failure).to_owned();
    if !tensors.is_empty() {
        let named: Vec<_> = tensors.iter().take(MOST_TENSORS_NAMED).map(|t| t.summary()).collect();
        message += &format!("; got {}", named.join(", "));
        if tensors.len() > named.len() {
            message += &format!(" and {} more", tensors.len() - named.len());
        }
    }
    if let Some(holders) = exhausted_gpu(&failure).and_then(holders::largest) {
        message += &format!(". The largest holders of its memory are: {holders}");
    }
    site.error(kind, message)
}

/// The index of the GPU whose memory has run out, if that is the failure.
fn exhausted_gpu(failure: &Failure) -> Option<usize> {
    failure.message.starts_with("CUDA out of memory").then_some(())?;
    let named = || failure.message.split_once(" GPU ")?.1.split(' ').next()?.parse().ok();
    named().or_else(runtime::current_index)
}

fn is_fault(failure: &Failure) -> bool {
    failure.kind == sys::FLODL_ERROR_CUDA && STICKY.contains(&failure.cuda_code)
}

fn classify(failure: &Failure, devices_differ: bool) -> ErrorKind {
    let text = failure.message.to_ascii_lowercase();
    let by_wording = PHRASES
        .iter()
        .find(|(_, phrases)| phrases.iter().any(|phrase| text.contains(phrase)))
        .map(|&(kind, _)| kind);
    match (failure.kind, by_wording) {
        (sys::FLODL_ERROR_CUDA, _) => match failure.cuda_code {
            CUDA_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            CUDA_NOT_READY => ErrorKind::NotReady,
            _ => ErrorKind::Cuda,
        },
        (sys::FLODL_ERROR_OUT_OF_MEMORY, _) => ErrorKind::OutOfMemory,
        (sys::FLODL_ERROR_INDEX, _) => ErrorKind::Index,
        // libtorch has the device in a tensor's "type".
        (_, Some(ErrorKind::DType)) if devices_differ && text.contains("cuda") => ErrorKind::Device,
        (_, Some(kind)) => kind,
        (sys::FLODL_ERROR_TYPE, None) => ErrorKind::DType,
        (sys::FLODL_ERROR_NOT_IMPLEMENTED, None) => ErrorKind::Unsupported,
        _ if text.contains("internal assert") || text.contains("_status_") => ErrorKind::Other,
        _ => ErrorKind::InvalidArgument,
    }
}

/// Without the C++ source location, and without advice to Python users.
fn tidy(failure: &Failure) -> &str {
    let mut text = failure.message.as_str();
    if let Some((_, ours)) = REWORDINGS.iter().find(|(phrase, _)| text.contains(phrase)) {
        return ours;
    }
    if failure.kind == sys::FLODL_ERROR_CUDA {
        text = text.lines().next().unwrap_or_default();
    }
    text = text.split(" If reserved but unallocated memory is large").next().unwrap_or(text);
    if text.starts_with("[enforce fail") {
        text = text.split_once(". ").map_or(text, |(_, cause)| cause);
    }
    text.trim().trim_end_matches('.')
}
