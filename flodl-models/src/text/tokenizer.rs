//! A model's tokenizer.

use std::fmt;

use flodl::{Result, Tensor};
use tokenizers::{EncodeInput, Encoding, TruncationParams};

use super::{failure, guarded};
use crate::{BertInput, Config};

/// A model's tokenizer and chat template, from [`Pretrained::tokenizer`](crate::Pretrained::tokenizer).
///
/// As in `transformers`, the name of a special token within a text becomes that token.
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// Its `tokenizer_config.json`, with the special tokens of older folders added.
    pub(super) config: Config,
    pub(super) template: Option<String>,
    pub(super) variables: serde_json::Map<String, serde_json::Value>,
    /// The size of the model's vocabulary, since a token beyond it would be a device fault on a GPU.
    pub(super) vocabulary: Option<usize>,
}

impl Tokenizer {
    /// The text's tokens, with the special tokens that the model expects around any text, such as a start token.
    #[track_caller]
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(text.into(), true)?.get_ids().to_vec())
    }

    /// The tokens' text, with the names of the special ones.
    #[track_caller]
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(tokens, false)).map_err(failure)
    }

    /// The token that has this text in the vocabulary, such as `[MASK]`.
    pub fn token(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    /// The token of a role, such as `bos_token`, `eos_token` or `pad_token`, if the tokenizer's files name one.
    pub fn special_token(&self, role: &str) -> Option<u32> {
        self.token(&self.special_text(role)?)
    }

    /// The same tokenizer, which cuts the ends off texts so that none has more than `most` tokens in all.
    #[track_caller]
    pub fn max_length(mut self, most: usize) -> Result<Self> {
        self.config.require_value("truncation_side", "right")?;
        let around = self.encoding(("", "").into(), true)?.len();
        if most < around.max(1) {
            return Err(failure(format!("an input of {most} tokens has no room for a word")));
        }
        self.inner
            .with_truncation(Some(TruncationParams { max_length: most, ..Default::default() }))
            .map_err(failure)?;
        Ok(self)
    }

    /// The texts as one batch on the CPU, padded on the right to the longest.
    #[track_caller]
    pub fn encode_batch(&self, texts: &[impl AsRef<str>]) -> Result<BertInput> {
        self.padded(texts.iter().map(|text| text.as_ref().into()))
    }

    /// Like `encode_batch`, for pairs of texts.
    #[track_caller]
    pub fn encode_pairs(&self, pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<BertInput> {
        self.padded(pairs.iter().map(|(first, second)| (first.as_ref(), second.as_ref()).into()))
    }

    fn padded<'a>(&self, inputs: impl Iterator<Item = EncodeInput<'a>>) -> Result<BertInput> {
        let rows = inputs.map(|input| self.encoding(input, true)).collect::<Result<Vec<_>>>()?;
        let length = rows.iter().map(Encoding::len).max().unwrap_or(0);
        let table = |part: fn(&Encoding) -> &[u32], padding| {
            let row = |row| {
                (0..length).map(move |place| i64::from(*part(row).get(place).unwrap_or(&padding)))
            };
            Tensor::from_slice(&Vec::from_iter(rows.iter().flat_map(row)), &[rows.len(), length])
        };
        // RoBERTa knows its padding by the token.
        let padding = self.special_token("pad_token").or(self.token("<pad>")).unwrap_or(0);
        let input = BertInput::new(&table(Encoding::get_ids, padding)?);
        Ok(input
            .mask(&table(Encoding::get_attention_mask, 0)?.ne(0)?)
            .segments(&table(Encoding::get_type_ids, 0)?))
    }

    #[track_caller]
    pub(super) fn encoding(
        &self,
        input: EncodeInput<'_>,
        adds_special_tokens: bool,
    ) -> Result<Encoding> {
        let encoding =
            guarded(|| self.inner.encode(input, adds_special_tokens)).map_err(failure)?;
        match encoding.get_ids().iter().max().zip(self.vocabulary) {
            Some((&token, vocabulary)) if token as usize >= vocabulary => {
                Err(failure(format!("the text has token {token}, and the model has {vocabulary}")))
            }
            _ => Ok(encoding),
        }
    }

    /// Older files have an object in place of the text.
    pub(super) fn special_text(&self, role: &str) -> Option<String> {
        [role, &format!("{role}.content")].iter().find_map(|key| self.config.get(key).ok()?)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer")
            .field("tokens", &self.inner.get_vocab_size(true))
            .finish_non_exhaustive()
    }
}
