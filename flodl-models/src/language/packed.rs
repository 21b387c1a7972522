//! Examples packed into rows of one length.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use flodl::data::{Batch, Dataset, Loader, Packer};
use flodl::{Device, Error, ErrorKind, Packing, Result, Tensor, TensorGroup};

use super::{Example, IGNORED};
use crate::error::{ensure, notice};

/// A row may have one sequence for each this many of its positions. The attention kernel's workspace grows with
/// their number.
const POSITIONS_PER_SEQUENCE: usize = 8;

/// An example's number, and a run of its places.
type Run = (usize, Range<usize>);

/// Examples packed into rows of one length, so that every batch has one shape and next to no padding.
///
/// ```
/// use flodl_models::{Example, Packed};
/// let examples = (2..40).map(|length| Example::new(0..length));
/// let packed = Packed::new(examples, 64)?;
/// assert!(packed.occupancy() > 0.95);
/// for batch in packed.loader(4)?.shuffle(1).epoch() {
///     assert_eq!(batch?.tokens.shape(), [4, 64]);
/// }
/// # Ok::<(), flodl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Packed {
    examples: Vec<Example>,
    rows: Vec<Vec<Run>>,
    length: usize,
    cut: usize,
}

impl Packed {
    /// Puts each example, longest first, into the fullest row that has room for it.
    ///
    /// A text that is longer than a row goes on in others. An example with a prompt is cut short instead, and a
    /// notice on standard error says how many were. It is an error if nothing is left to learn.
    #[track_caller]
    pub fn new(examples: impl IntoIterator<Item = Example>, length: usize) -> Result<Self> {
        let op = "Packed::new";
        ensure!(
            (1..=1 << 24).contains(&length),
            op,
            InvalidArgument,
            "a row cannot have {length} tokens"
        );
        let (examples, mut runs, mut cut) = (Vec::from_iter(examples), Vec::new(), 0);
        for (number, example) in examples.iter().enumerate() {
            let (own, is_cut) = example.runs(length);
            runs.extend(own.into_iter().map(|run| (number, run)));
            cut += usize::from(is_cut);
        }
        ensure!(
            !runs.is_empty(),
            op,
            InvalidArgument,
            "no example has a token to learn within its first {length}"
        );
        if cut > 0 {
            notice(format_args!(
                "{cut} of {} examples are cut short at {length} tokens",
                examples.len()
            ));
        }
        Ok(Self { examples, rows: best_fit(runs, length), length, cut })
    }

    /// The share of the rows that is not padding.
    pub fn occupancy(&self) -> f64 {
        let tokens: usize = self.rows.iter().flatten().map(|(_, run)| run.len()).sum();
        tokens as f64 / (self.rows.len() * self.length) as f64
    }

    /// The number of examples that were cut short.
    pub fn truncated_count(&self) -> usize {
        self.cut
    }

    /// A loader of batches of this many rows. An epoch's last batch is filled up with empty rows.
    #[track_caller]
    pub fn loader(self, rows: usize) -> Result<Loader<Self, PackedBatch>> {
        let (length, sequences) = (self.length, self.rows.iter().map(Vec::len).max().unwrap_or(0));
        let fits = rows.saturating_mul(length) <= i32::MAX as usize;
        ensure!(
            fits,
            "Packed::loader",
            InvalidArgument,
            "{rows} rows of {length} tokens are too many"
        );
        Loader::with_collate(self, rows, move |mut samples: Vec<PackedRow>| {
            samples.resize(rows, PackedRow::default());
            let (mut pairs, mut lengths) = (Vec::new(), Vec::new());
            for mut row in samples {
                row.pairs.resize(length, (0, IGNORED));
                row.lengths.resize(sequences, 0);
                pairs.extend(row.pairs);
                lengths.push(row.lengths);
            }
            let (tokens, labels): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            let [tokens, labels] =
                [tokens, labels].map(|all| Tensor::from_slice(&all, &[rows, length]));
            Ok(PackedBatch {
                tokens: tokens?,
                labels: labels?,
                packing: Packing::new(&lengths, length)?,
            })
        })
    }
}

fn best_fit(mut runs: Vec<Run>, length: usize) -> Vec<Vec<Run>> {
    let most = (length / POSITIONS_PER_SEQUENCE).max(POSITIONS_PER_SEQUENCE);
    runs.sort_by_key(|(_, run)| Reverse(run.len()));
    // The room that is left in each row that may take more, and its number.
    let (mut open, mut rows) = (BTreeSet::new(), Vec::<Vec<Run>>::new());
    for run in runs {
        let needed = run.1.len();
        let (room, row) = open.range((needed, 0)..).next().copied().unwrap_or((length, rows.len()));
        if !open.remove(&(room, row)) {
            rows.push(Vec::new());
        }
        rows[row].push(run);
        if rows[row].len() < most {
            open.insert((room - needed, row));
        }
    }
    rows
}

/// A sample of [`Packed`], which its [loader](Packed::loader) collates.
#[derive(Clone, Debug, Default)]
pub struct PackedRow {
    /// Tokens and their labels.
    pairs: Vec<(i64, i64)>,
    lengths: Vec<usize>,
}

impl Dataset for Packed {
    type Sample = PackedRow;

    fn len(&self) -> usize {
        self.rows.len()
    }

    fn get(&self, index: usize) -> Result<PackedRow> {
        let beyond =
            || Error::new(ErrorKind::Index, "Packed::get", format!("there is no row {index}"));
        let runs = self.rows.get(index).ok_or_else(beyond)?;
        let pairs = |(example, run): &Run| {
            let example = &self.examples[*example];
            run.clone().map(move |place| example.pair(place))
        };
        let lengths = runs.iter().map(|(_, run)| run.len()).collect();
        Ok(PackedRow { pairs: runs.iter().flat_map(pairs).collect(), lengths })
    }
}

/// Rows of packed sequences, for a [`LanguageModel`](crate::LanguageModel)'s loss.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PackedBatch {
    /// `[rows, length]`
    pub tokens: Tensor,
    /// The token that should follow each, or -100 where none is counted.
    pub labels: Tensor,
    /// Where the sequences end.
    pub packing: Packing,
}

impl PackedBatch {
    /// From its parts.
    pub fn new(tokens: &Tensor, labels: &Tensor, packing: Packing) -> Self {
        Self { tokens: tokens.clone(), labels: labels.clone(), packing }
    }

    /// The number of tokens that the loss counts, on the batch's device.
    pub fn token_count(&self) -> Result<Tensor> {
        self.labels.ne(IGNORED)?.sum(..)
    }

    /// This batch, on `device`.
    pub fn to(&self, device: Device) -> Result<Self> {
        self.map_tensors(&mut |tensor| tensor.to(device))
    }
}

impl TensorGroup for PackedBatch {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self {
            tokens: f(&self.tokens)?,
            labels: f(&self.labels)?,
            packing: self.packing.map_tensors(f)?,
        })
    }
}

impl Batch for PackedBatch {
    type Packed = <(Tensor, Tensor, Packing) as Batch>::Packed;

    fn pack(self, packer: &Packer) -> Result<Self::Packed> {
        (self.tokens, self.labels, self.packing).pack(packer)
    }

    fn unpack(packed: Self::Packed) -> Result<Self> {
        let (tokens, labels, packing) = Batch::unpack(packed)?;
        Ok(Self { tokens, labels, packing })
    }
}
