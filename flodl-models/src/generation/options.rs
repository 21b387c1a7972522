//! How much is written, and how each token is chosen.

/// The settings of a [`Generation`](super::Generation). It is greedy unless there is a temperature.
///
/// As in `transformers`, the temperature applies first, then `top_k`, and then `top_p`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most tokens to add to each prompt.
    pub max_new_tokens: usize,
    /// 0 takes the likeliest token; above 0 a token is sampled, more randomly the higher this is. 0 unless set.
    pub temperature: f64,
    /// Only this many of the likeliest tokens are drawn from; all unless set.
    pub top_k: Option<usize>,
    /// Only the fewest tokens whose probabilities add up to this are drawn from; 1 unless set.
    pub top_p: f64,
    /// The seed for sampling, whose random numbers are drawn on the CPU. Unless set, the CPU's default generator is
    /// used.
    pub seed: Option<u64>,
    /// The tokens that end a sequence; the model's own unless set.
    pub stop_tokens: Option<Vec<u32>>,
}

impl GenerationOptions {
    /// For at most this many new tokens.
    pub fn new(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: None,
            stop_tokens: None,
        }
    }

    /// Sets the temperature.
    #[must_use]
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Sets how many tokens are drawn from.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Sets how much of the probability is drawn from.
    #[must_use]
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Sets the seed.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets the stop tokens. With none, every sequence gets all of its tokens.
    #[must_use]
    pub fn stop_tokens(self, stop_tokens: &[u32]) -> Self {
        Self { stop_tokens: Some(stop_tokens.to_vec()), ..self }
    }
}
