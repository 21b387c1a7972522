//! From sentences to vectors, as a model saved by `sentence-transformers` prescribes.

use std::path::Path;

use flodl::inference_mode;
use flodl::prelude::*;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokenizers::{Tokenizer, TruncationParams};

use super::bert::Bert;
use crate::command::Fallible;
use crate::config::read_config;
use crate::hub::Repository;

const BATCH: usize = 32;

pub struct Encoder {
    bert: Bert,
    tokenizer: Tokenizer,
    device: Device,
}

impl Encoder {
    pub fn load(repository: &Repository, device: Device) -> Fallible<Self> {
        check_stages(repository)?;
        let bert = Bert::load(repository, device)?;
        let max_length = longest_input(repository)?.min(bert.config.max_position_embeddings);
        if max_length < 3 {
            Err(format!("an input of {max_length} tokens has no room for a word"))?;
        }

        let path = repository.find(&["tokenizer.json"])?;
        let fault = |error| format!("{}: {error}", path.display());
        let mut tokenizer = Tokenizer::from_file(&path).map_err(fault)?;
        // The file has a padding and a limit of its own, which `sentence-transformers` overrides.
        let truncation = TruncationParams { max_length, ..Default::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation)).map_err(fault)?;
        if tokenizer.get_vocab_size(true) > bert.config.vocab_size {
            Err(fault("it has more tokens than the model".into()))?;
        }
        Ok(Self { bert, tokenizer, device })
    }

    /// A vector of length one for each sentence, `[sentences, width]`.
    pub fn encode(&self, sentences: &[String]) -> Fallible<Tensor> {
        let inputs = Vec::from_iter(sentences.iter().map(String::as_str));
        let encodings =
            self.tokenizer.encode_batch_fast(inputs, true).map_err(|error| error.to_string())?;
        // Sentences of like length go together, so that little is padding.
        let mut order = Vec::from_iter(0..encodings.len());
        order.sort_by_key(|&place| encodings[place].len());
        let mut vectors = Vec::new();
        for places in order.chunks(BATCH) {
            let rows = Vec::from_iter(places.iter().map(|&place| encodings[place].get_ids()));
            vectors.extend(places.iter().zip(inference_mode(|| self.pool(&rows))?.unbind(0)?));
        }
        vectors.sort_by_key(|(place, _)| *place);
        Ok(Tensor::stack(&Vec::from_iter(vectors.iter().map(|(_, vector)| vector)), 0)?)
    }

    fn pool(&self, rows: &[&[u32]]) -> Result<Tensor> {
        let length = rows.iter().map(|row| row.len()).max().unwrap_or(0);
        let padded = rows.iter().flat_map(|row| {
            (0..length).map(|place| row.get(place).map_or(-1, |&token| i64::from(token)))
        });
        let tokens = Tensor::from_slice(&Vec::from_iter(padded), &[rows.len(), length])?;
        let tokens = tokens.to(self.device)?;
        let real = tokens.ge(0)?;
        let states = self.bert.forward(&tokens.clamp_min(0)?, &real)?;
        // The sum has the direction of the mean.
        (states * real.unsqueeze(2))?.sum(1)?.normalize(2.0, 1)
    }
}

/// Refuses a model that does anything but encode, take the mean and normalise.
fn check_stages(repository: &Repository) -> Fallible<()> {
    #[derive(Deserialize)]
    struct Stage {
        r#type: String,
    }
    let path = repository.find(&["modules.json"])?;
    let stages: Vec<Stage> = read_config(&path, json!({}))?;
    let kinds = Vec::from_iter(stages.iter().filter_map(|stage| stage.r#type.rsplit('.').next()));
    let only = ["Transformer", "Pooling", "Normalize"];
    if kinds != only {
        Err(format!("{} has {kinds:?}, and only {only:?} is implemented", path.display()))?;
    }
    let check = |path: &Path, fixed| read_config(path, fixed).map(|IgnoredAny| ());
    let mean = json!({
        "pooling_mode": "mean",
        "pooling_mode_mean_tokens": true,
        "pooling_mode_cls_token": false,
        "pooling_mode_max_tokens": false,
        "pooling_mode_mean_sqrt_len_tokens": false,
        "pooling_mode_weightedmean_tokens": false,
        "pooling_mode_lasttoken": false,
    });
    check(&repository.find(&["1_Pooling/config.json"])?, mean)?;
    let plain = json!({ "default_prompt_name": null, "truncate_dim": null });
    check(&repository.find(&["config_sentence_transformers.json"])?, plain)
}

/// In tokens. Older folders give it themselves, and newer ones leave it to the tokenizer.
fn longest_input(repository: &Repository) -> Fallible<usize> {
    #[derive(Deserialize)]
    struct Limit {
        // A tokenizer with no limit has 10³⁰ here.
        #[serde(alias = "model_max_length")]
        max_seq_length: Option<f64>,
    }
    let read = |name, fixed| read_config::<Limit>(&repository.find(&[name])?, fixed);
    let mut limit = read("sentence_bert_config.json", json!({ "do_lower_case": false }))?;
    if limit.max_seq_length.is_none() {
        limit = read("tokenizer_config.json", json!({ "truncation_side": "right" }))?;
    }
    Ok(limit.max_seq_length.map_or(usize::MAX, |tokens| tokens as usize))
}
