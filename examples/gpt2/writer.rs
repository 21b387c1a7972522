//! GPT-2 with its tokenizer: from text to more text.

use std::fs;
use std::io::Write;
use std::path::Path;

use flodl::prelude::*;
use flodl::{inference_mode, io};
use serde_json::{Map, Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

use super::model::{Cache, Gpt2};
use crate::command::Fallible;
use crate::config::read_config;
use crate::hub::Repository;

pub struct Writer {
    pub model: Gpt2,
    tokenizer: Tokenizer,
    repository: Repository,
}

impl Writer {
    pub fn load(repository: Repository, device: Device) -> Fallible<Self> {
        let model = Gpt2::load(&repository, device)?;
        Ok(Self { model, tokenizer: read_tokenizer(&repository)?, repository })
    }

    /// The text's tokens, `[length]`. No text is the token that begins one.
    pub fn encode(&self, text: &str) -> Fallible<Tensor> {
        let config = &self.model.config;
        let encoding = self.tokenizer.encode_fast(text, true).map_err(|error| error.to_string())?;
        let mut tokens = Vec::from_iter(encoding.get_ids().iter().map(|&token| i64::from(token)));
        if tokens.is_empty() {
            tokens.push(config.bos_token_id.ok_or("this model needs a prompt")?.into());
        }
        // On a GPU, looking one up would be a device fault.
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocab_size) {
            Err(format!("the text has token {token}, and the model has {}", config.vocab_size))?;
        }
        Ok(Tensor::from_slice(&tokens, &[tokens.len()])?.to(self.model.device())?)
    }

    /// The tokens of a prompt that leaves room for `more`, `[1, length]`.
    pub fn prompt(&self, text: &str, more: usize) -> Fallible<Tensor> {
        let (tokens, context) = (self.encode(text)?, self.model.config.n_positions);
        let length = tokens.numel();
        if length.saturating_add(more) > context {
            Err(format!(
                "the prompt's {length} tokens and {more} more exceed the model's context of {context}"
            ))?;
        }
        Ok(tokens.unsqueeze(0)?)
    }

    /// Writes the prompt and then, as they come, `count` tokens or those before the end of the text.
    pub fn write(
        &self,
        prompt: &str,
        count: usize,
        temperature: f64,
        out: &mut impl Write,
    ) -> Fallible<()> {
        let (model, mut unseen) = (&self.model, self.prompt(prompt, count)?);
        write!(out, "{prompt}")?;
        let (mut cache, mut tokens, mut written) = (Cache::default(), Vec::new(), 0);
        for _ in 0..count {
            let scores = inference_mode(|| {
                model.lm_head.forward(&model.forward(&unseen, &mut cache)?.get((0, -1))?)
            })?;
            let token = choose(&scores, temperature)?;
            if Some(token) == model.config.eos_token_id {
                break;
            }
            tokens.push(token);
            unseen = Tensor::full(&[1, 1], i64::from(token), unseen.options())?;

            // A token can end within a character, which then waits for the rest of its bytes.
            let text = self.tokenizer.decode(&tokens, false).map_err(|error| error.to_string())?;
            let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
            let new = whole.get(written..).unwrap_or_default();
            written += new.len();
            write!(out, "{new}")?;
            out.flush()?;
        }
        Ok(writeln!(out)?)
    }

    /// Writes a folder that `transformers` reads too. It may be the one that the model came from.
    pub fn save(&self, folder: &Path) -> Fallible<()> {
        let mut config: Map<String, Value> =
            read_config(&self.repository.find(&["config.json"])?, json!({}))?;
        config.insert("architectures".into(), json!(["GPT2LMHeadModel"]));
        for key in ["dtype", "torch_dtype"] {
            config.entry(key).and_modify(|dtype| *dtype = json!("float32"));
        }
        io::write_safetensors(folder.join("model.safetensors"), &self.model.state_dict()?)?;
        fs::write(folder.join("config.json"), serde_json::to_string_pretty(&config)?)?;
        let tokenizer = self.tokenizer.to_string(false).map_err(|error| error.to_string())?;
        fs::write(folder.join("tokenizer.json"), tokenizer)?;
        // Only `transformers` reads these, and it can do without.
        for name in ["tokenizer_config.json", "generation_config.json"] {
            if let Ok(path) = self.repository.find(&[name]) {
                fs::write(folder.join(name), fs::read(path)?)?;
            }
        }
        Ok(())
    }
}

/// The likeliest token at a temperature of zero, and otherwise a random one.
fn choose(scores: &Tensor, temperature: f64) -> Result<u32> {
    let token = if temperature == 0.0 {
        scores.argmax(0)?
    } else {
        // On the CPU, so that a seed means the same on every device.
        let scores = scores.to(Device::Cpu)?.to_dtype(DType::F64)?;
        (scores.log_softmax(0)? / temperature.max(1e-30))?.softmax(0)?.multinomial(1, true)?
    };
    Ok(token.item::<i64>()? as u32)
}

/// From `tokenizer.json`, or else from the two files that older folders have in its place.
fn read_tokenizer(repository: &Repository) -> Fallible<Tokenizer> {
    let path = repository.find(&["tokenizer.json", "vocab.json"])?;
    let fault = |error| format!("{}: {error}", path.display());
    let mut tokenizer;
    if path.ends_with("tokenizer.json") {
        tokenizer = Tokenizer::from_file(&path).map_err(fault)?;
    } else {
        let merges = repository.find(&["merges.txt"])?;
        let pairs = BPE::from_file(&path.to_string_lossy(), &merges.to_string_lossy());
        let bytes = ByteLevel::default().add_prefix_space(false);
        tokenizer = Tokenizer::new(pairs.build().map_err(fault)?);
        tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
        tokenizer.add_special_tokens([AddedToken::from("<|endoftext|>", true)]).map_err(fault)?;
    }
    // The file keeps whatever its last user asked for.
    tokenizer.with_padding(None).with_truncation(None).map_err(fault)?;
    Ok(tokenizer)
}
