//! From sentences to vectors, as a model saved by `sentence-transformers` prescribes.

use std::fs;
use std::path::Path;

use flodl::inference_mode;
use flodl_models::prelude::*;
use flodl_models::{Bert, Config, Tokenizer};
use serde::Deserialize;

use crate::command::Fallible;

const BATCH: usize = 32;

pub struct Encoder {
    bert: Bert,
    tokenizer: Tokenizer,
    device: Device,
}

impl Encoder {
    pub fn load(model: &Path, device: Device) -> Fallible<Self> {
        let files = Pretrained::open(model)?.device(device).dtype(DType::F32);
        check_stages(&files)?;
        let bert: Bert = files.load()?;
        let tokenizer =
            files.tokenizer()?.max_length(longest_input(&files)?.min(bert.longest_input()))?;
        Ok(Self { bert, tokenizer, device })
    }

    /// A vector of length one for each sentence, `[sentences, width]`.
    pub fn encode(&self, sentences: &[String]) -> Fallible<Tensor> {
        // Sentences of like length go together, so that little is padding.
        let mut order = Vec::from_iter(0..sentences.len());
        order.sort_by_key(|&place| sentences[place].len());
        let mut vectors = Vec::new();
        for places in order.chunks(BATCH) {
            let batch = Vec::from_iter(places.iter().map(|&place| &sentences[place]));
            vectors.extend(places.iter().zip(inference_mode(|| self.pool(&batch))?.unbind(0)?));
        }
        vectors.sort_by_key(|(place, _)| *place);
        Ok(Tensor::stack(&Vec::from_iter(vectors.iter().map(|(_, vector)| vector)), 0)?)
    }

    fn pool(&self, sentences: &[&String]) -> Result<Tensor> {
        let input = self.tokenizer.encode_batch(sentences)?.to(self.device)?;
        let states = self.bert.forward(&input)?;
        let real = input.mask.iter().try_fold(states, |states, mask| states * mask.unsqueeze(2))?;
        // The sum has the direction of the mean.
        real.sum(1)?.normalize(2.0, 1)
    }
}

/// Refuses a model that does anything but encode, take the mean and normalise.
fn check_stages(files: &Pretrained) -> Fallible<()> {
    #[derive(Deserialize)]
    struct Stage {
        r#type: String,
    }
    let path = files.file("modules.json")?;
    let stages: Vec<Stage> =
        serde_json::from_str(fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("{}: {error}", path.display()))?;
    let kinds = Vec::from_iter(stages.iter().filter_map(|stage| stage.r#type.rsplit('.').next()));
    let only = ["Transformer", "Pooling", "Normalize"];
    if kinds != only {
        Err(format!("{} has {kinds:?}, and only {only:?} is implemented", path.display()))?;
    }
    let pooling = Config::read(files.file("1_Pooling/config.json")?)?;
    pooling.require_value("pooling_mode", "mean")?;
    pooling.require_value("pooling_mode_mean_tokens", true)?;
    for other in
        ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    {
        pooling.require_value(&format!("pooling_mode_{other}"), false)?;
    }
    let whole = Config::read(files.file("config_sentence_transformers.json")?)?;
    whole.require_value("default_prompt_name", ())?;
    Ok(whole.require_value("truncate_dim", ())?)
}

/// In tokens. Older folders give it themselves, and newer ones leave it to the tokenizer.
fn longest_input(files: &Pretrained) -> Result<usize> {
    let own = Config::read(files.file("sentence_bert_config.json")?)?;
    own.require_value("do_lower_case", false)?;
    // A tokenizer with no limit has 10³⁰ here.
    let tokenizers = || {
        Config::read(files.file("tokenizer_config.json")?)?
            .get_or("model_max_length", f64::INFINITY)
    };
    Ok(own.get("max_seq_length")?.map_or_else(tokenizers, Ok)? as usize)
}
