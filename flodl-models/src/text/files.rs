//! A tokenizer's files.

use std::fs;
use std::path::Path;

use flodl::{ErrorKind, Result};
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper};

use super::{Tokenizer, failure, guarded};
use crate::error::in_file;
use crate::files::{Source, write};
use crate::{Config, Pretrained};

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";

impl Pretrained {
    /// The model's tokenizer, from its `tokenizer.json`.
    #[track_caller]
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let (source, model) =
            (&self.source, self.source.config("config.json")?.unwrap_or_default());
        let mut config = source.config(CONFIG)?.unwrap_or_default();
        if !config.has("eos_token") && !config.has("pad_token") {
            let older = source.config("special_tokens_map.json")?.unwrap_or_default();
            config = older
                .entries()
                .fold(config, |config, (key, value)| config.with(key, value.clone()));
        }
        let is_gpt2 = model.get::<String>("model_type")?.is_some_and(|family| family == "gpt2");
        if is_gpt2 && !config.has("eos_token") {
            config = config.with("bos_token", END_OF_TEXT).with("eos_token", END_OF_TEXT);
        }
        let (mut inner, template) =
            (read_tokenizer(source, is_gpt2)?, read_template(source, &config)?);
        mend_llama_spaces(&mut inner, &config)?;
        let (variables, vocabulary) = (serde_json::Map::new(), model.get("vocab_size")?);
        Ok(Tokenizer { inner, config, template, variables, vocabulary })
    }
}

const END_OF_TEXT: &str = "<|endoftext|>";

/// Older folders of GPT-2 have a vocabulary file and a merges file in place of `tokenizer.json`.
fn read_tokenizer(source: &Source, is_gpt2: bool) -> Result<tokenizers::Tokenizer> {
    let path = source.require(&[TOKENIZER, "vocab.json"][..1 + usize::from(is_gpt2)])?;
    let fault = |error| in_file(ErrorKind::Format, &path, error);
    let mut tokenizer;
    if path.ends_with(TOKENIZER) {
        let text = read(&path)?;
        tokenizer = guarded(|| text.parse::<tokenizers::Tokenizer>()).map_err(fault)?;
    } else {
        let merges = source.require(&["merges.txt"])?;
        let pairs = BPE::from_file(&path.to_string_lossy(), &merges.to_string_lossy());
        let bytes = ByteLevel::default().add_prefix_space(false);
        tokenizer = tokenizers::Tokenizer::new(guarded(|| pairs.build()).map_err(fault)?);
        tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
        tokenizer.add_special_tokens([AddedToken::from(END_OF_TEXT, true)]).map_err(fault)?;
    }
    // Clears the padding and truncation settings that were saved in the file.
    tokenizer.with_padding(None).with_truncation(None).map_err(fault)?;
    Ok(tokenizer)
}

/// The files of Llama 2 and its kin put a space after every special token, where the models saw none.
/// `transformers` replaces that step, and so must we to give its tokens.
fn mend_llama_spaces(tokenizer: &mut tokenizers::Tokenizer, config: &Config) -> Result<()> {
    let class = config.get_or("tokenizer_class", String::new())?;
    let is_llamas = class.starts_with("LlamaTokenizer") && tokenizer.get_pre_tokenizer().is_none();
    if !is_llamas {
        return Ok(());
    }
    let scheme = match (config.get_or("add_prefix_space", true)?, config.get_or("legacy", false)?) {
        (false, _) => PrependScheme::Never,
        (true, true) => PrependScheme::Always,
        (true, false) => PrependScheme::First,
    };
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    tokenizer.with_normalizer(None::<NormalizerWrapper>).map(drop).map_err(failure)
}

fn read_template(source: &Source, config: &Config) -> Result<Option<String>> {
    if let Some(path) = source.find(&[TEMPLATE])? {
        return read(&path).map(|template| Some(template.replace("\r\n", "\n")));
    }
    let Some(Value::Array(named)) = config.get("chat_template")? else {
        return config.get("chat_template");
    };
    let usual = named.iter().find(|entry| entry["name"] == "default");
    Ok(usual.and_then(|entry| entry["template"].as_str()).map(str::to_owned))
}

fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|error| in_file(ErrorKind::Io, path, error))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl Tokenizer {
    /// Writes its files into a model's folder, as `transformers` reads them.
    #[track_caller]
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        write(folder, TOKENIZER, &self.inner.to_string(false).map_err(failure)?)?;
        write(folder, CONFIG, &format!("{}\n", self.config))?;
        self.template.iter().try_for_each(|template| write(folder, TEMPLATE, template))
    }
}
