//! What one generation keeps on the device, so that no step needs anything from the host.

use flodl::{DType, Device, Generator, Result, Tensor, TensorGroup};

use super::{Choice, GenerationOptions};
use crate::{Cache, Context, LanguageModel};

/// Caches have a few sizes, of at least this many slots, so that most generations share a compiled step.
const FEWEST_SLOTS: usize = 256;
/// A prompt is read in pieces of this many tokens, which bounds the memory of the mask.
const PIECE: usize = 512;

pub(super) struct State {
    cache: Cache,
    /// The tokens that are not in the cache yet, `[rows, 1]`.
    newest: Tensor,
    /// For each row, the random number that chooses the token after each length.
    draws: Tensor,
    numbers: Tensor,
}

impl State {
    pub fn new(
        model: &impl LanguageModel,
        prompts: &[&[u32]],
        options: &GenerationOptions,
    ) -> Result<Self> {
        let (rows, longest) = (prompts.len(), longest(prompts));
        let slots = (longest + options.max_new_tokens).next_power_of_two().max(FEWEST_SLOTS);
        let cache = Cache::new(model, rows, (slots - 1).min(model.sizes().context))?;
        let (draws, device) =
            (Tensor::zeros(&[rows, slots], DType::F32.into())?, cache.lengths().device());
        if options.temperature > 0.0 {
            let generator =
                options.seed.map(|seed| Generator::new(Device::Cpu, seed)).transpose()?;
            for (row, prompt) in draws.unbind(0)?.iter().zip(prompts) {
                let draw = || {
                    row.narrow(0, prompt.len() as isize, options.max_new_tokens)?.uniform_(0.0, 1.0)
                };
                generator.as_ref().map_or_else(draw, |generator| generator.scope(draw))?;
            }
        }
        let newest = Tensor::zeros(&[rows, 1], cache.lengths().options())?;
        Ok(Self {
            cache,
            newest,
            draws: draws.to(device)?,
            numbers: Choice::numbers(options)?.to(device)?,
        })
    }

    pub fn device(&self) -> Device {
        self.newest.device()
    }

    /// Fills the cache with the prompts, and gives the first new tokens.
    pub fn read(
        &self,
        model: &impl LanguageModel,
        prompts: &[&[u32]],
        choice: Choice,
    ) -> Result<Tensor> {
        // With the padding on the left, every row ends with a token of its own.
        let length = longest(prompts);
        let padded = prompts.iter().flat_map(|prompt| {
            std::iter::repeat_n(-1, length - prompt.len())
                .chain(prompt.iter().map(|&token| i64::from(token)))
        });
        let padded = Tensor::from_slice(&Vec::from_iter(padded), &[prompts.len(), length])?;
        let mut states = padded.to(self.device())?;
        for piece in states.split(PIECE, 1)? {
            let is_real = piece.ge(0)?;
            states = model.states(
                &piece.clamp_min(0)?,
                Context::default().cache(&self.cache).mask(&is_real),
            )?;
        }
        self.choose(model, &states, choice)
    }

    /// Adds the newest tokens to the cache, and gives the next.
    pub fn decode(&self, model: &impl LanguageModel, choice: Choice) -> Result<Tensor> {
        self.choose(
            model,
            &model.states(&self.newest, Context::default().cache(&self.cache))?,
            choice,
        )
    }

    fn choose(
        &self,
        model: &impl LanguageModel,
        states: &Tensor,
        choice: Choice,
    ) -> Result<Tensor> {
        let logits = model.head().forward(&states.select(1, -1)?)?;
        let draws = self.draws.gather(1, &self.cache.lengths().unsqueeze(1)?)?;
        let tokens = choice.choose(&logits, &self.numbers, &draws)?;
        self.newest.copy_(&tokens.clamp_min(0)?.unsqueeze(1)?)?;
        Ok(tokens)
    }
}

fn longest(prompts: &[&[u32]]) -> usize {
    prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0)
}

impl TensorGroup for State {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let cache = self.cache.map_tensors(f)?;
        Ok(Self {
            cache,
            newest: f(&self.newest)?,
            draws: f(&self.draws)?,
            numbers: f(&self.numbers)?,
        })
    }

    fn push_lengths(&self, lengths: &mut Vec<usize>) {
        self.cache.push_lengths(lengths);
    }
}
