//! Writing tokens with a language model.

mod options;
mod sampling;
mod state;

pub use options::GenerationOptions;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

use flodl::cuda::Download;
use flodl::{CompiledStep, Result, StepStats, no_grad};

use crate::LanguageModel;
use crate::error::ensure;
use sampling::Choice;
use state::State;

/// How many tokens a GPU may be at work on beyond the one that the host waits for.
const STEPS_AHEAD: usize = 3;

/// A language model with its compiled step for decoding. Reuse it, since each new generator compiles again.
///
/// It takes the model, a reference to it or an `Rc`.
///
/// ```
/// # use flodl_models::{Config, prelude::*};
/// # let model = CausalLm::new(&Config::new("gpt2").with("n_layer", 1).with("n_embd", 12))?;
/// model.eval();
/// let generator = TokenGenerator::new(&model);
/// let answers = generator.generate(&[vec![5, 6, 7], vec![8]], &GenerationOptions::new(10))?;
/// assert_eq!(answers.len(), 2);
/// # Ok::<(), flodl::Error>(())
/// ```
pub struct TokenGenerator<M>(Rc<Decoder<M>>);

struct Decoder<M> {
    model: M,
    step: RefCell<CompiledStep>,
}

impl<M: LanguageModel> TokenGenerator<M> {
    /// With a compiled step of the usual settings.
    pub fn new(model: M) -> Self {
        Self::with_step(model, CompiledStep::new())
    }

    /// With a step of your own, such as one that is not enabled.
    pub fn with_step(model: M, step: CompiledStep) -> Self {
        Self(Rc::new(Decoder { model, step: RefCell::new(step) }))
    }

    /// The model.
    pub fn model(&self) -> &M {
        &self.0.model
    }

    /// What its compiled step has done.
    pub fn stats(&self) -> StepStats {
        self.0.step.borrow().stats()
    }

    /// [`CompiledStep::explain`] of the decoding step.
    pub fn explain(&self) -> String {
        self.0.step.borrow().explain()
    }

    /// The new tokens for each prompt, without the stop token.
    #[track_caller]
    pub fn generate(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerationOptions,
    ) -> Result<Vec<Vec<u32>>> {
        let mut answers = vec![Vec::new(); prompts.len()];
        for token in self.start(prompts, options)? {
            let Token { sequence, id } = token?;
            answers[sequence].push(id);
        }
        Ok(answers)
    }

    /// Reads the prompts, which may have any lengths, and gives their continuations token by token. The model must
    /// be in evaluation mode, and each prompt must leave room in its context for all the new tokens.
    #[track_caller]
    pub fn start(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerationOptions,
    ) -> Result<Generation<M>> {
        let (model, op) = (&self.0.model, "TokenGenerator::start");
        let (prompts, choice) =
            (Vec::from_iter(prompts.iter().map(AsRef::as_ref)), Choice::new(options)?);
        let (sizes, more) = (model.sizes(), options.max_new_tokens);
        ensure!(
            !model.is_training(),
            op,
            InvalidArgument,
            "the model is in training mode; call `eval` first"
        );
        for (number, prompt) in prompts.iter().enumerate() {
            let (length, context, vocabulary) = (prompt.len(), sizes.context, sizes.vocabulary);
            ensure!(length > 0, op, InvalidArgument, "prompt {number} is empty");
            ensure!(
                length.saturating_add(more) <= context,
                op,
                InvalidArgument,
                "the prompt's {length} tokens and {more} more exceed the model's context of {context}"
            );
            let largest = prompt.iter().max().map_or(0, |&token| token as usize);
            ensure!(
                largest < vocabulary,
                op,
                Index,
                "a prompt has token {largest}, and the model has {vocabulary}"
            );
        }
        let mut generation = Generation {
            decoder: self.0.clone(),
            choice,
            stops: options.stop_tokens.clone().map_or_else(|| model.stop_tokens(), Ok)?,
            is_open: vec![true; prompts.len()],
            steps_left: more.saturating_sub(1),
            state: None,
            on_their_way: VecDeque::new(),
            arrived: VecDeque::new(),
        };
        if more > 0 && !prompts.is_empty() {
            let state = State::new(model, &prompts, options)?;
            generation
                .on_their_way
                .push_back(no_grad(|| state.read(model, &prompts, choice))?.download()?);
            generation.state = Some(state);
        }
        Ok(generation)
    }
}

/// A new token of one of a batch's sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The index of the prompt that this token continues.
    pub sequence: usize,
    /// The token's id in the vocabulary.
    pub id: u32,
}

/// The tokens that continue a batch of prompts, as they come. Dropping it stops the writing.
///
/// It has a cache and random numbers of its own, so any number of them can take turns on one generator.
pub struct Generation<M> {
    decoder: Rc<Decoder<M>>,
    choice: Choice,
    stops: Vec<u32>,
    /// For each sequence, whether it has had no stop token.
    is_open: Vec<bool>,
    steps_left: usize,
    /// There is none once it has ended.
    state: Option<State>,
    on_their_way: VecDeque<Download<i64>>,
    arrived: VecDeque<Token>,
}

impl<M: LanguageModel> Generation<M> {
    /// Queues more steps, and then waits for the oldest. It says whether more may follow.
    fn advance(&mut self) -> Result<bool> {
        let (Some(state), Decoder { model, step }, choice) =
            (&self.state, &*self.decoder, self.choice)
        else {
            return Ok(false);
        };
        let ahead = if state.device().is_cuda() { STEPS_AHEAD } else { 0 };
        while self.steps_left > 0 && self.on_their_way.len() <= ahead {
            let decode = |(): &(), state: &State| state.decode(model, choice);
            let tokens = no_grad(|| step.borrow_mut().run_group_keyed(choice, &(), state, decode))?;
            self.on_their_way.push_back(tokens.download()?);
            self.steps_left -= 1;
        }
        let Some(oldest) = self.on_their_way.pop_front() else { return Ok(false) };
        for (sequence, (token, is_open)) in
            oldest.wait()?.into_iter().zip(&mut self.is_open).enumerate()
        {
            ensure!(
                token >= 0 || !*is_open,
                "Generation",
                NotFinite,
                "the logits of sequence {sequence} are not finite"
            );
            *is_open &= !self.stops.contains(&(token as u32));
            self.arrived.extend(is_open.then_some(Token { sequence, id: token as u32 }));
        }
        Ok(self.is_open.contains(&true))
    }
}

/// It ends after an error.
impl<M: LanguageModel> Iterator for Generation<M> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        while self.arrived.is_empty() && self.state.is_some() {
            let goes_on = self.advance();
            if !matches!(goes_on, Ok(true)) {
                self.state = None;
            }
            if let Err(error) = goes_on {
                self.arrived.clear();
                return Some(Err(error));
            }
        }
        self.arrived.pop_front().map(Ok)
    }
}

impl<M> fmt::Debug for TokenGenerator<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenGenerator").finish_non_exhaustive()
    }
}

impl<M> fmt::Debug for Generation<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("is_open", &self.is_open).finish_non_exhaustive()
    }
}
