//! The running median along one axis.
//!
//! Both devices keep the window sorted as it slides. Dropping one value and taking in another is four
//! operations on each place, with no branch, so many windows go side by side.

mod cpu;

use flodl::cuda::{Grid, Kernel, KernelBuilder};
use flodl::{DType, Result, Tensor, is_grad_enabled};

use super::real_type;
use crate::require::require;

const OP: &str = "median_filter";
/// The work grows with the size, and this is already half an hour of frames.
const LARGEST: usize = 65_535;
/// The largest window that a GPU thread keeps in registers.
const LARGEST_SORTED: usize = 63;
/// How many results in a row such a thread gives, after filling its window.
const RUN: usize = 64;

/// The elements as `[outer, length, inner]`, with the filter along the middle.
#[derive(Clone, Copy)]
struct Lines {
    outer: usize,
    length: usize,
    inner: usize,
}

/// The median of the `size` values around each, along `axis`. The size is odd, up to 65,535.
///
/// Beyond an edge is its mirror image, with the edge repeated. NaN counts as infinity. It has no
/// gradient.
///
/// ```
/// # use flodl::{Tensor, signal::median_filter};
/// let x = Tensor::from_slice(&[1.0_f32, 9.0, 2.0, 8.0, 3.0, 7.0], &[6])?;
/// assert_eq!(median_filter(&x, 3, 0)?.to_vec::<f32>()?, [1.0, 2.0, 8.0, 3.0, 7.0, 7.0]);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn median_filter(values: &Tensor, size: usize, axis: isize) -> Result<Tensor> {
    check_size(size, OP)?;
    let (real, shape, length) = (real_type(values, OP)?, values.shape(), values.size(axis)?);
    require!(
        !(values.requires_grad() && is_grad_enabled()),
        OP,
        Autograd,
        "it has no gradient; `detach` the input"
    );
    if values.numel() == 0 {
        return values.zeros_like();
    }
    let outer = shape[..axis.rem_euclid(shape.len() as isize) as usize].iter().product();
    let lines = Lines { outer, length, inner: values.numel() / (outer * length) };
    match values.dtype() {
        _ if values.device().is_cuda() => on_gpu(values, lines, size, real)?.reshape(&shape),
        DType::F32 => {
            Tensor::from_slice(&cpu::filter::<f32>(&values.to_vec()?, lines, size)?, &shape)
        }
        _ => Tensor::from_slice(&cpu::filter::<f64>(&values.to_vec()?, lines, size)?, &shape),
    }
}

#[track_caller]
pub(super) fn check_size(size: usize, op: &'static str) -> Result<()> {
    require!(
        size % 2 == 1 && size <= LARGEST,
        op,
        InvalidArgument,
        "a median's size is {size}, and must be odd and at most {LARGEST}"
    );
    Ok(())
}

pub(super) fn kernel(real: &str, size: usize) -> KernelBuilder {
    let name = if size <= LARGEST_SORTED {
        format!("slide<{real}, {size}>")
    } else {
        format!("bisect<{real}>")
    };
    Kernel::builder(include_str!("median.cu"), &name)
}

#[track_caller]
fn on_gpu(values: &Tensor, lines: Lines, size: usize, real: &str) -> Result<Tensor> {
    let Lines { outer, length, inner } = lines;
    if inner == 1 && outer > 1 {
        // Neighbouring threads take neighbouring lines, which should be neighbours in memory.
        let turned = values.reshape(&[outer, length])?.transpose(0, 1)?;
        return on_gpu(&turned, Lines { outer: 1, length, inner: outer }, size, real)?
            .transpose(0, 1);
    }
    let (values, kernel) = (values.contiguous()?, kernel(real, size).build(values.device())?);
    let (threads, run_or_size) = match size <= LARGEST_SORTED {
        true => (outer * length.div_ceil(RUN) * inner, RUN),
        false => (values.numel(), size),
    };
    #[allow(unsafe_code)]
    // SAFETY: the lines are those of the tensor, and the threads cover each of them once.
    unsafe {
        let medians = Tensor::empty(&values.shape(), values.options())?;
        kernel.launch(
            Grid::over(threads),
            &[&values, &medians, &threads, &length, &inner, &run_or_size],
        )?;
        Ok(medians)
    }
}
