//! Text from tokens, as they come.

use flodl::Result;

use super::Tokenizer;

/// How many tokens are kept from the text that has been given out. A token's text may depend on those before it,
/// as its first space does.
const TOKENS_BEFORE: usize = 4;

/// Turns one sequence's tokens into text, a piece at a time. A token can end within a character, which then waits
/// for the rest of its bytes.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokens: Vec<u32>,
    /// How many of `tokens` have had all their text returned.
    given: usize,
    /// How many bytes of the remaining tokens' text have been returned.
    bytes: usize,
}

impl TextStream {
    /// For the tokens that follow a prompt.
    pub fn after(prompt: &[u32]) -> Self {
        let tokens = prompt[prompt.len().saturating_sub(TOKENS_BEFORE)..].to_vec();
        Self { given: tokens.len(), tokens, bytes: 0 }
    }

    /// The text that this token completes, which may be none.
    #[track_caller]
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        self.tokens.push(token);
        // The kept tokens may begin within a character, which spoils the bytes that follow in some decoders.
        let mut before = tokenizer.decode(&self.tokens[..self.given])?;
        while before.starts_with(char::REPLACEMENT_CHARACTER) {
            self.tokens.remove(0);
            self.given -= 1;
            before = tokenizer.decode(&self.tokens[..self.given])?;
        }
        let all = tokenizer.decode(&self.tokens)?;
        let whole = all.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let new = whole.get(before.len() + self.bytes..).unwrap_or_default().to_owned();
        self.bytes += new.len();
        if whole.len() == all.len() {
            *self = Self::after(&self.tokens);
        }
        Ok(new)
    }
}
