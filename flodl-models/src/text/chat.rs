//! Conversations, as a model's chat template writes them down.

use std::ops::Range;

use flodl::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::json;

use super::{Tokenizer, failure};
use crate::Example;

/// Far more instructions than a template needs for any conversation that a model can read.
const FUEL: u64 = 100_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// In any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// The instructions that come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model answers.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

impl Tokenizer {
    /// Sets a variable that the chat template reads, such as Qwen 3's `enable_thinking`.
    #[must_use]
    pub fn template_variable(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.variables.insert(name.to_owned(), value.into());
        self
    }

    /// The conversation as the model's template writes it, up to where the model is to answer.
    #[track_caller]
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<String> {
        self.render(messages, true)
    }

    /// The tokens of the text that `chat_prompt` gives.
    #[track_caller]
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.encoding(self.chat_prompt(messages)?.into(), false)?.get_ids().to_vec())
    }

    /// A conversation to learn from. Only the assistant's messages count, each with the special token that ends it.
    #[track_caller]
    pub fn chat_example(&self, messages: &[Message]) -> Result<Example> {
        let text = self.render(messages, false)?;
        let encoding = self.encoding(text.as_str().into(), false)?;
        let (tokens, spans) = (encoding.get_ids(), encoding.get_offsets());
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut is_counted = vec![false; tokens.len()];
        for turn in (0..messages.len()).filter(|&turn| messages[turn].role == "assistant") {
            let Some(answer) = self.span_of(turn, messages, &text)? else { continue };
            // What the template puts between the prompt and the content, such as empty thoughts, is the model's too.
            let prompt = self.render(&messages[..turn], true).ok();
            let prompt = prompt.filter(|prompt| turn > 0 && text.starts_with(prompt));
            let start = prompt.map_or(answer.start, |prompt| prompt.len().min(answer.start));
            let first = spans.partition_point(|&(_, end)| end <= start);
            let after = spans.partition_point(|&(start, _)| start < answer.end).max(first);
            let is_blank = |&place: &usize| {
                text.get(spans[place].0..spans[place].1).is_some_and(|own| own.trim().is_empty())
            };
            let next = (after..tokens.len()).find(|place| !is_blank(place));
            let end =
                next.filter(|&place| added.get(&tokens[place]).is_some_and(|own| own.special));
            is_counted[first..end.map_or(after, |place| place + 1)].fill(true);
        }
        Ok(tokens.iter().copied().zip(is_counted).collect())
    }

    /// The bytes of `text` that come from one message: those that change when its content does. A template may
    /// treat the last turns differently, so the text of a conversation's beginning would not tell.
    fn span_of(
        &self,
        turn: usize,
        messages: &[Message],
        text: &str,
    ) -> Result<Option<Range<usize>>> {
        let (mut marked, content) = (messages.to_vec(), &messages[turn].content);
        let is_unused = |&mark: &char| !content.contains(mark);
        marked[turn].content = ('\u{1}'..='\u{8}').find(is_unused).unwrap_or('\u{e}').into();
        let other = self.render(&marked, false)?;
        let start = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        let ends =
            text.as_bytes()[start..].iter().rev().zip(other.as_bytes()[start..].iter().rev());
        Ok((text != other).then(|| start..text.len() - ends.take_while(|(a, b)| a == b).count()))
    }

    #[track_caller]
    fn render(&self, messages: &[Message], is_prompt: bool) -> Result<String> {
        let template =
            self.template.as_ref().ok_or_else(|| failure("this model has no chat template"))?;
        let mut values =
            json!({ "messages": messages, "add_generation_prompt": is_prompt, "tools": null });
        for role in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            if let Some(text) = self.special_text(role) {
                values[role] = text.into();
            }
        }
        self.variables.iter().for_each(|(name, value)| values[name] = value.clone());
        let rendered = environment()
            .and_then(|own| own.render_str(&plain_jinja(template), Value::from(Serde(values))));
        rendered.map_err(|error| failure(format!("the chat template failed: {error}")))
    }
}

/// What `transformers` gives a template.
fn environment() -> Result<Environment<'static>, Error> {
    let refusal = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_function("raise_exception", move |cause: String| Err::<(), _>(refusal(cause)));
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now())
            .map_err(|error| refusal(error.to_string()))
    });
    environment.add_filter("tojson", |text: &str, _: Kwargs| json!(text).to_string());
    Ok(environment)
}

/// Without the `generation` blocks, which only mark the answers for `transformers`.
fn plain_jinja(template: &str) -> String {
    let mut pieces = template.split("{%");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |text, piece| {
        let tag = piece.split("%}").next().unwrap_or_default().trim_matches([' ', '-', '+']);
        let piece = match tag {
            "generation" => &piece.replacen(tag, "if true", 1),
            "endgeneration" => &piece.replacen(tag, "endif", 1),
            _ => piece,
        };
        text + "{%" + piece
    })
}
