//! Sequences of different lengths in one batch.

use super::Collate;
use crate::error::{ErrorKind, Site, ensure};
use crate::raw::{List, aten};
use crate::setters::setters;
use crate::{DType, Pad, Result, Tensor};

/// Sequences `[length, ...]` of any lengths as one `[batch, longest, ...]`, with `value` after each.
/// [`Padding`] has more options.
///
/// ```
/// # use flodl::{Tensor, data::pad_batch};
/// let rows = [Tensor::from_slice(&[7_i64], &[1])?, Tensor::from_slice(&[8_i64, 9], &[2])?];
/// assert_eq!(pad_batch(&rows, -100.0)?.to_vec::<i64>()?, [7, -100, 8, 9]);
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn pad_batch(sequences: &[impl AsRef<Tensor>], value: f64) -> Result<Tensor> {
    Padding::new(value).apply(sequences, Site::here("pad_batch"))
}

/// How sequences are brought to one length.
///
/// ```
/// # use flodl::data::Padding;
/// let padding = Padding::new(0.0).multiple_of(4);
/// let batch = padding.rows(vec![vec![7_u32], vec![8, 9]])?;
/// assert_eq!(batch.to_vec::<i64>()?, [7, 0, 0, 0, 8, 9, 0, 0]);
/// assert_eq!(padding.mask(&[2])?.to_vec::<bool>()?, [false, false, true, true]);
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Padding {
    value: f64,
    multiple_of: usize,
    left: bool,
}

impl Padding {
    /// Puts `value` after each sequence, up to the length of the longest.
    pub fn new(value: f64) -> Self {
        Self { value, multiple_of: 1, left: false }
    }

    setters! {
        /// Rounds the padded length up to a multiple of this, so that a compiled step meets few shapes; 1 unless set.
        multiple_of: usize;
        /// Whether the padding goes before each sequence; false unless set.
        left: bool;
    }

    /// Sequences `[length, ...]` as one `[batch, padded length, ...]`. They must have one dtype, which
    /// can hold the value.
    #[track_caller]
    pub fn tensors(&self, sequences: &[impl AsRef<Tensor>]) -> Result<Tensor> {
        self.apply_exactly(sequences, Site::here("Padding::tensors"))
    }

    /// Like `tensors`, for rows of numbers such as a tokenizer's ids. They get the dtype that [`Collate`] gives them.
    #[track_caller]
    pub fn rows<T: Collate<Batch = Tensor>>(&self, rows: Vec<Vec<T>>) -> Result<Tensor> {
        let sequences = rows.into_iter().map(T::collate).collect::<Result<Vec<_>>>()?;
        self.apply_exactly(&sequences, Site::here("Padding::rows"))
    }

    /// For sequences of these lengths, a `[batch, padded length]` on the CPU that is true at the
    /// padding, as PyTorch's `key_padding_mask` is.
    #[track_caller]
    pub fn mask(&self, lengths: &[usize]) -> Result<Tensor> {
        let kept = lengths.iter().map(|&length| Tensor::zeros(&[length], DType::Bool.into()));
        let kept = kept.collect::<Result<Vec<_>>>()?;
        Self { value: 1.0, ..*self }.apply(&kept, Site::here("Padding::mask"))
    }

    /// libtorch would convert all to the first sequence's dtype, so that -100 becomes the byte 156.
    #[track_caller]
    fn apply_exactly(&self, sequences: &[impl AsRef<Tensor>], site: Site) -> Result<Tensor> {
        let (value, mut dtypes) = (self.value, sequences.iter().map(|each| each.as_ref().dtype()));
        if let Some(dtype) = dtypes.next() {
            let other = dtypes.find(|other| *other != dtype).unwrap_or(dtype);
            ensure!(other == dtype, site, DType, "got sequences of {dtype} and of {other}");
            // libtorch itself refuses a value that is too large.
            let holds = match dtype {
                DType::Bool => value == 0.0 || value == 1.0,
                DType::U8 if value < 0.0 => false,
                _ => dtype.is_floating_point() || dtype.is_complex() || value.fract() == 0.0,
            };
            ensure!(holds, site, InvalidArgument, "cannot pad {dtype} with {value}");
        }
        self.apply(sequences, site)
    }

    #[track_caller]
    fn apply(&self, sequences: &[impl AsRef<Tensor>], site: Site) -> Result<Tensor> {
        let (Self { value, multiple_of, left }, sequences) =
            (*self, sequences.iter().map(AsRef::as_ref));
        let mut entries =
            sequences.clone().map(|sequence| Some(sequence.shape().get(1..)?.to_vec()));
        let first = entries.next().flatten();
        ensure!(
            first.is_some() && entries.all(|entry| entry == first),
            site,
            Shape,
            "expected sequences that differ only in their first axis; got {:?}",
            Vec::from_iter(sequences.take(8).map(Tensor::shape))
        );
        let side = if left { "left" } else { "right" };
        let batch: Tensor = aten!(site => "pad_sequence", List::of(sequences), true, value, side)?;

        let longest = batch.size(1)?;
        let length = longest.checked_next_multiple_of(multiple_of);
        let Some(length) = length.and_then(|length| isize::try_from(length).ok()) else {
            let message = format!("cannot pad to a multiple of {multiple_of}");
            return Err(site.error(ErrorKind::InvalidArgument, message));
        };
        let more = length - longest as isize;
        if more == 0 {
            return Ok(batch);
        }
        // A pair for each axis, from the last.
        let mut amounts = vec![0; 2 * (batch.ndim() - 2)];
        amounts.extend(if left { [more, 0] } else { [0, more] });
        batch.pad(&amounts, Pad::Constant(value))
    }
}
