//! One sequence to learn from.

use std::ops::Range;

use super::IGNORED;

/// A sequence of tokens, and which of them a model is to learn to write.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    tokens: Vec<u32>,
    is_counted: Vec<bool>,
}

impl Example {
    /// A text, all of which is learnt.
    pub fn new(tokens: impl IntoIterator<Item = u32>) -> Self {
        tokens.into_iter().map(|token| (token, true)).collect()
    }

    /// A prompt, which is only read, and its answer, which is learnt.
    pub fn answering(prompt: &[u32], answer: &[u32]) -> Self {
        let prompt = prompt.iter().map(|&token| (token, false));
        prompt.chain(answer.iter().map(|&token| (token, true))).collect()
    }

    /// All of its tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The tokens that the loss counts. The first token is never counted, since nothing comes before it.
    pub fn counted(&self) -> impl Iterator<Item = u32> {
        let all = self.tokens.iter().zip(&self.is_counted).skip(1);
        all.filter(|(_, is_counted)| **is_counted).map(|(&token, _)| token)
    }

    /// The runs of at most `length` inputs that it is learnt from, and whether any counted token is left out. A
    /// text goes on in further runs. An answer does not, since it would lack its prompt.
    pub(super) fn runs(&self, length: usize) -> (Vec<Range<usize>>, bool) {
        let last_counted =
            |end: usize| self.is_counted[..end].iter().rposition(|&own| own).unwrap_or(0);
        let inputs = last_counted(self.tokens.len());
        if inputs > length && self.is_counted.iter().skip(1).any(|&own| !own) {
            let kept = 0..last_counted(length + 1);
            return (Vec::from_iter((!kept.is_empty()).then_some(kept)), true);
        }
        (
            (0..inputs).step_by(length).map(|start| start..inputs.min(start + length)).collect(),
            false,
        )
    }

    /// The token at a place, and the label of what follows it.
    pub(super) fn pair(&self, place: usize) -> (i64, i64) {
        let label =
            if self.is_counted[place + 1] { self.tokens[place + 1].into() } else { IGNORED };
        (self.tokens[place].into(), label)
    }
}

/// From each token, and whether it is learnt.
impl FromIterator<(u32, bool)> for Example {
    fn from_iter<I: IntoIterator<Item = (u32, bool)>>(pairs: I) -> Self {
        let (tokens, is_counted) = pairs.into_iter().unzip();
        Self { tokens, is_counted }
    }
}
