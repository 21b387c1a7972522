//! Attention.

mod flash;
mod packing;

pub use packing::Packing;

use super::attention_policy::avoids_cudnn;
use super::random::check_probability;
use super::{Tensor, TensorOptions};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, Site, ensure};
use crate::raw::switch::autocast_dtype;
use crate::raw::{aten, avoiding_cudnn_attention};
use crate::setters::setters;

/// The settings of [`Tensor::scaled_dot_product_attention`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AttentionOptions<'a> {
    /// Broadcast to `[..., queries, keys]`: true where a query may attend, or numbers to add to the
    /// scores; none unless set.
    pub mask: Option<&'a Tensor>,
    /// Whether a query attends only to keys up to its own position, where the first query is at the first
    /// key, as in PyTorch; false unless set. A mask applies as well.
    pub causal: bool,
    /// Whether attention is causal with the last query at the last key, as new tokens are against a cache
    /// of keys; false unless set. It overrides `causal`, and a mask applies as well.
    pub causal_at_end: bool,
    /// The probability of dropping each weight; 0 unless set. Set it only in training.
    pub dropout: f64,
    /// Multiplies the scores; 1 / √width unless set.
    pub scale: Option<f64>,
    /// A query attends only to keys that are fewer than this many positions from its own; to any unless set.
    /// With `causal`, that is the sliding window of Mistral: the query's own key and those before it.
    pub window: Option<usize>,
    /// The sequences that share each row, none of which attends to another; one for each row unless set.
    pub packing: Option<&'a Packing>,
}

impl<'a> AttentionOptions<'a> {
    setters! {
        /// Sets the mask.
        mask: &'a Tensor => mask = Some(mask);
        /// Sets whether attention is causal.
        causal: bool;
        /// Sets whether attention is causal, with the last query at the last key.
        causal_at_end: bool;
        /// Sets the probability of dropout.
        dropout: f64;
        /// Sets the scale.
        scale: f64 => scale = Some(scale);
        /// Sets the size of the sliding window.
        window: usize => window = Some(window);
        /// Sets where the sequences in each row end.
        packing: &'a Packing => packing = Some(packing);
    }

    /// The same as a mask or a causal flag: libtorch takes only one, and starts a causal mask at the first key.
    #[track_caller]
    fn one_restriction(self, queries: &Tensor, keys: &Tensor) -> Result<(Option<Tensor>, bool)> {
        let (lengths, at_end) = ([queries.size(-2)?, keys.size(-2)?], self.causal_at_end);
        let first = if at_end { lengths[1] as isize - lengths[0] as isize } else { 0 };
        let is_causal = if at_end { lengths[0] != 1 } else { self.causal };
        if first == 0 && self.mask.is_none() && self.window.is_none() && self.packing.is_none() {
            return Ok((None, is_causal));
        }
        let after = |offset| future_keys(lengths, first + offset, queries.device());
        let mut hidden = Vec::new();
        hidden.extend(is_causal.then(|| after(0)).transpose()?);
        if let Some(window) = self.window.map(|window| window as isize) {
            hidden.push(after(window - 1)?.logical_or(&after(-window)?.logical_not()?)?);
        }
        hidden.extend(self.packing.map(Packing::foreign_keys).transpose()?);
        let mask = hidden.iter().try_fold(self.mask.cloned(), |mask, hidden| {
            Some(match mask {
                None => hidden.logical_not(),
                Some(mask) if mask.dtype().is_floating_point() => {
                    mask.masked_fill(hidden, f64::NEG_INFINITY)
                }
                Some(mask) => mask.masked_fill(hidden, false),
            })
            .transpose()
        })?;
        Ok((mask, false))
    }
}

/// A GPU's fused kernels take a mask only if its rows are dense. With any other, such as an expanded one or T5's
/// permuted bias, libtorch would store all the scores, in `f32`.
#[track_caller]
fn with_dense_rows(mut mask: Tensor) -> Result<Tensor> {
    let strides = mask.strides();
    let Some((&along_rows, others)) = strides.split_last() else { return Ok(mask) };
    if along_rows == 1 || !mask.device().is_cuda() || mask.numel() == 0 {
        return Ok(mask);
    }
    for (axis, &stride) in (0..).zip(others) {
        if stride == 0 && !mask.requires_grad() {
            mask = mask.narrow(axis, 0, 1)?;
        }
    }
    mask.contiguous()
}

/// For cuDNN, libtorch would add -65,504 where a mask is false. A query that may see no key would then see them all,
/// where every other kernel gives zeros.
#[track_caller]
fn as_bias(mask: Tensor, queries: &Tensor) -> Result<Tensor> {
    if mask.dtype() != DType::Bool || !mask.device().is_cuda() {
        return Ok(mask);
    }
    let dtype = if queries.dtype() == DType::F32 { autocast_dtype() } else { queries.dtype() };
    let options = TensorOptions { dtype, device: mask.device() };
    mask.where_cond(&Tensor::zeros(&[], options)?, &Tensor::full(&[], f64::NEG_INFINITY, options)?)
}

/// `[queries, keys]`, true where the key comes after the query. The first query is at the key `first`.
#[track_caller]
pub(crate) fn future_keys(lengths: [usize; 2], first: isize, device: Device) -> Result<Tensor> {
    Tensor::ones(&lengths, TensorOptions { dtype: DType::Bool, device })?.triu(first + 1)
}

/// # Attention
impl Tensor {
    /// `softmax(scale · Q Kᵀ + mask) V` for these queries, `[batch, heads, length, width]`, by a
    /// fused kernel where one fits. With fewer heads of keys and values, groups of queries share
    /// them.
    ///
    /// ```
    /// # use flodl::{AttentionOptions, Tensor};
    /// let cache = Tensor::randn(&[1, 4, 5, 8], Default::default())?;
    /// let new = Tensor::randn(&[1, 4, 2, 8], Default::default())?;
    /// // [batch, 1, 1, keys], false for padding
    /// let tokens = Tensor::from_slice(&[false, true, true, true, true], &[1, 1, 1, 5])?;
    /// let options = AttentionOptions::default().causal_at_end(true).mask(&tokens);
    /// assert_eq!(new.scaled_dot_product_attention(&cache, &cache, options)?.shape(), new.shape());
    /// # Ok::<(), flodl::Error>(())
    /// ```
    ///
    /// cuDNN takes about 0.1 s to plan each new shape. So after a process's first eight shapes, only those
    /// whose work repays that use it, and the others use another fused kernel, which rounds differently.
    #[track_caller]
    pub fn scaled_dot_product_attention(
        &self,
        keys: &Self,
        values: &Self,
        options: AttentionOptions<'_>,
    ) -> Result<Self> {
        let site = Site::here("scaled_dot_product_attention");
        check_probability(options.dropout, site)?;
        // The fused kernels take these for granted.
        let heads = |tensor: &Self| tensor.size(-3).unwrap_or(1);
        let (groups, shapes) = (heads(keys), [self, keys, values].map(Self::shape));
        ensure!(
            keys.size(-2)? == values.size(-2)?
                && groups == heads(values)
                && groups > 0
                && heads(self).is_multiple_of(groups),
            site,
            Shape,
            "keys and values must be equally many, with heads that divide the queries'; got {shapes:?}"
        );
        ensure!(options.window != Some(0), site, InvalidArgument, "a window of 0 has no key");
        options.packing.map_or(Ok(()), |packing| packing.check(self, keys, site))?;
        let longest = self.size(-2)?.max(keys.size(-2)?);
        let options =
            AttentionOptions { window: options.window.filter(|&own| own < longest), ..options };
        if let Some(output) = flash::attend([self, keys, values], options, site)? {
            return Ok(output);
        }
        // One head of keys could also be broadcast, but no fused kernel takes it so.
        let grouped = groups != heads(self) && keys.ndim().min(values.ndim()) > 2;
        let (mask, causal) = options.one_restriction(self, keys)?;
        let mask = mask.map(|mask| as_bias(with_dense_rows(mask)?, self)).transpose()?;
        let options =
            AttentionOptions { mask: mask.as_ref(), causal, causal_at_end: false, ..options };
        let AttentionOptions { mask, dropout, scale, .. } = options;
        let attend = || aten!(site => "scaled_dot_product_attention", self, keys, values, mask, dropout, causal, scale, grouped);
        if avoids_cudnn(self, keys, options) {
            avoiding_cudnn_attention(site, attend)
        } else {
            attend()
        }
    }
}
