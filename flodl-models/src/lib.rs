#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod error;
mod families;
mod files;
mod generation;
mod language;
mod lora;
#[cfg(feature = "text")]
mod text;

pub use families::{
    Bert, BertForMaskedLm, BertForQuestionAnswering, BertForSequenceClassification,
    BertForTokenClassification, BertInput, BertWith, CausalLm, Gpt2, Llama, ResNet, Vit,
    bert_heads,
};
pub use files::{Config, Layout, Model, Pretrained};
pub use generation::{Generation, GenerationOptions, Token, TokenGenerator};
pub use language::{
    Cache, CausalOptions, Context, Example, LanguageModel, Packed, PackedBatch, PackedRow, Sizes,
    Surroundings,
};
pub use lora::{Lora, LoraBuilder};
#[cfg(feature = "text")]
pub use text::{Message, TextStream, Tokenizer};

/// The names that nearly every program with a pretrained model uses, with those of [`flodl::prelude`].
pub mod prelude {
    #[doc(no_inline)]
    pub use flodl::prelude::*;

    #[doc(no_inline)]
    pub use crate::{
        CausalLm, GenerationOptions, LanguageModel, Lora, Model, Packed, Pretrained, TokenGenerator,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/fine-tuning.md")]
#[doc = include_str!("../../docs/generation.md")]
struct Manual;
