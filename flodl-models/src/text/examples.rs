//! Reading examples from a file of JSON Lines.

use std::fs;
use std::path::Path;

use flodl::{ErrorKind, Result};
use serde_json::Value;

use super::{Message, Tokenizer, failure};
use crate::Example;
use crate::error::in_file;

const ROLES: [&str; 5] = ["system", "user", "assistant", "tool", "developer"];

impl Tokenizer {
    /// A text to learn all of, and the token that ends it.
    #[track_caller]
    pub fn text_example(&self, text: &str) -> Result<Example> {
        let (mut tokens, end) = (self.encode(text)?, self.special_token("eos_token"));
        tokens.extend(end.filter(|end| tokens.last() != Some(end)));
        Ok(Example::new(tokens))
    }

    /// The examples of a file. Each line that is not blank is a JSON object with one of:
    ///
    /// - `messages`, a list of objects with a `role` and a `content`, of which the assistant's are learnt;
    /// - `text`, all of which is learnt;
    /// - `prompt` and `completion`, two texts of which the second is learnt.
    ///
    /// An error names its line. A file whose name ends with `.txt` is one text instead. Either may be UTF-8, or
    /// UTF-16 with a byte order mark, and have any line ends.
    #[track_caller]
    pub fn read_examples(&self, path: impl AsRef<Path>) -> Result<Vec<Example>> {
        // Unlike a closure, this gives the error the caller's line.
        match self.examples_in(path.as_ref()) {
            Err(error) => Err(flodl::Error::new(error.kind(), "read_examples", error.message())),
            examples => examples,
        }
    }

    fn examples_in(&self, path: &Path) -> Result<Vec<Example>> {
        let bytes = fs::read(path).map_err(|error| in_file(ErrorKind::Io, path, error))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let lines = || (1..).zip(text.lines());
        let bad = |number: usize, cause: &str| {
            in_file(ErrorKind::Format, path, format!("line {number}: {cause}"))
        };
        let is_garbled = |line: &str| {
            line.contains('\0') || (is_malformed && line.contains(char::REPLACEMENT_CHARACTER))
        };
        if let Some((number, _)) = lines().find(|(_, line)| is_garbled(line)) {
            return Err(bad(number, "this is not text in UTF-8; save the file so"));
        }
        if text.trim().is_empty() {
            return Err(in_file(ErrorKind::Format, path, "there is no example"));
        }
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt")) {
            return Ok(vec![self.text_example(&text)?]);
        }
        // Files that were joined have a byte order mark where each began.
        let lines = lines().map(|(number, line)| (number, line.trim_start_matches('\u{feff}')));
        let lines = lines.filter(|(_, line)| !line.trim().is_empty());
        lines
            .map(|(number, line)| self.example(line).map_err(|error| bad(number, error.message())))
            .collect()
    }

    fn example(&self, line: &str) -> Result<Example> {
        let object: Value = serde_json::from_str(line).map_err(|error| {
            failure(format!(
                "this is not JSON: {}",
                error.to_string().replace(" line 1 column", " column")
            ))
        })?;
        let example = match (
            &object["messages"],
            &object["text"],
            &object["prompt"],
            &object["completion"],
        ) {
            (Value::Array(_), ..) if !is_empty(&object["tools"]) => {
                return Err(failure("tools are not implemented"));
            }
            (Value::Array(messages), ..) => {
                self.chat_example(&messages.iter().map(message).collect::<Result<Vec<_>>>()?)?
            }
            (Value::Null, Value::String(text), ..) if text.is_empty() => Example::default(),
            (Value::Null, Value::String(text), ..) => self.text_example(text)?,
            (Value::Null, Value::Null, Value::String(prompt), Value::String(completion)) => {
                let (prompt, whole) =
                    (self.encode(prompt)?, self.text_example(&format!("{prompt}{completion}"))?);
                let shared = prompt.iter().zip(whole.tokens()).take_while(|(a, b)| a == b).count();
                Example::answering(&whole.tokens()[..shared], &whole.tokens()[shared..])
            }
            _ => {
                return Err(failure(
                    "expected an object with a list `messages`, a `text`, or a `prompt` and a `completion`",
                ));
            }
        };
        if example.counted().next().is_none() {
            return Err(failure(
                "there is nothing to learn: no text, or no message of the assistant's",
            ));
        }
        Ok(example)
    }
}

fn message(object: &Value) -> Result<Message> {
    let mut keys = object.as_object().into_iter().flatten();
    if let Some((key, _)) =
        keys.find(|(key, value)| !["role", "content"].contains(&key.as_str()) && !is_empty(value))
    {
        return Err(failure(format!(
            "a message has `{key}`, and only `role` and `content` are implemented"
        )));
    }
    match (object["role"].as_str(), object["content"].as_str()) {
        (Some(role), Some(content)) if ROLES.contains(&role) => Ok(Message::new(role, content)),
        (Some(role), Some(_)) => {
            Err(failure(format!("the role {role:?} is none of {}", ROLES.join(", "))))
        }
        _ => Err(failure("a message needs a `role` and a `content`, both of them texts")),
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}
