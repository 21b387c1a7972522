//! The heads of [`BertWith`](crate::BertWith). Those of RoBERTa have other keys, and its classifier has no pooler.

use flodl::nn::{Dropout, LayerNorm, Linear, init};
use flodl::{Module, Parameter, Result, Tensor, TensorGroup, Visitor};

use super::{Bert, hidden_dropout, norm};
use crate::Config;
use crate::families::parts::{Activation, Maker, activation, dropout};

/// What turns the encoder's states into logits. Its keys are beside the encoder's.
pub trait Head: Module + Sized {
    /// How its class's name ends in `transformers`.
    const CLASS: &str;
    /// The starts of the keys that a [new head](crate::Pretrained::new_head) has.
    const KEYS: &[&str];
    /// Whether it uses BERT's pooler.
    const POOLS: bool = false;
    /// The logits.
    type Output: TensorGroup;

    /// An untrained head for this encoder.
    fn new(bert: &Bert) -> Result<Self>;

    /// From the states, `[batch, length, width]`.
    fn forward(&self, states: &Tensor, bert: &Bert) -> Result<Self::Output>;
}

/// Guesses masked words.
#[derive(Debug)]
pub struct MaskedLm {
    dense: Linear,
    norm: LayerNorm,
    decoder: Linear,
    bias: Parameter,
    activation: Activation,
    is_roberta: bool,
}

impl Module for MaskedLm {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let [head, dense, norm] = match self.is_roberta {
            true => ["lm_head", "dense", "layer_norm"],
            false => ["cls.predictions", "transform.dense", "transform.LayerNorm"],
        };
        visitor.field(format_args!("{head}.bias"), &self.bias);
        visitor.field(format_args!("{head}.{dense}"), &self.dense);
        visitor.field(format_args!("{head}.{norm}"), &self.norm);
        visitor.field(format_args!("{head}.decoder"), &self.decoder);
    }
}

impl Head for MaskedLm {
    const CLASS: &str = "ForMaskedLM";
    const KEYS: &[&str] = &[];
    type Output = Tensor;

    fn new(bert: &Bert) -> Result<Self> {
        let (config, width, is_roberta) = (&bert.config, bert.width(), bert.is_roberta());
        config.require_value("tie_word_embeddings", true)?;
        let (maker, vocabulary) = (Maker::new(config)?, bert.tokens.weight.size(0)?);
        let bias = Parameter::new(Tensor::zeros(&[vocabulary], init::options())?)?;
        let mut decoder = maker.output(&bert.tokens, true)?;
        decoder.bias = Some(bias.clone());
        let activation =
            if is_roberta { Tensor::gelu } else { activation(config, "hidden_act", "gelu")? };
        let (dense, norm) = (maker.linear(width, width, true)?, norm(config, width)?);
        Ok(Self { dense, norm, decoder, bias, activation, is_roberta })
    }

    fn forward(&self, states: &Tensor, _: &Bert) -> Result<Tensor> {
        self.decoder.forward(&self.norm.forward(&(self.activation)(&self.dense.forward(states)?)?)?)
    }
}

/// Labels a text, or a pair of texts.
#[derive(Debug)]
pub struct SequenceClassification {
    /// What RoBERTa has in place of the pooler.
    dense: Option<Linear>,
    dropout: Dropout,
    classifier: Linear,
}

impl Module for SequenceClassification {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.field("dropout", &self.dropout);
        let Some(dense) = &self.dense else { return visitor.field("classifier", &self.classifier) };
        visitor.field("classifier.dense", dense);
        visitor.field("classifier.out_proj", &self.classifier);
    }
}

impl Head for SequenceClassification {
    const CLASS: &str = "ForSequenceClassification";
    const KEYS: &[&str] = &["classifier", "bert.pooler"];
    const POOLS: bool = true;
    type Output = Tensor;

    fn new(bert: &Bert) -> Result<Self> {
        let (maker, width) = (Maker::new(&bert.config)?, bert.width());
        let dense = bert.is_roberta().then(|| maker.linear(width, width, true)).transpose()?;
        Ok(Self {
            dense,
            dropout: classifier_dropout(&bert.config)?,
            classifier: classifier(bert)?,
        })
    }

    fn forward(&self, states: &Tensor, bert: &Bert) -> Result<Tensor> {
        let pooled = match &self.dense {
            Some(dense) => dense.forward(&self.dropout.forward(&states.select(1, 0)?)?)?.tanh()?,
            None => bert.pool(states)?,
        };
        self.classifier.forward(&self.dropout.forward(&pooled)?)
    }
}

/// Labels each token.
#[derive(Debug, Module)]
pub struct TokenClassification {
    dropout: Dropout,
    classifier: Linear,
}

impl Head for TokenClassification {
    const CLASS: &str = "ForTokenClassification";
    const KEYS: &[&str] = &["classifier"];
    type Output = Tensor;

    fn new(bert: &Bert) -> Result<Self> {
        Ok(Self { dropout: classifier_dropout(&bert.config)?, classifier: classifier(bert)? })
    }

    fn forward(&self, states: &Tensor, _: &Bert) -> Result<Tensor> {
        self.classifier.forward(&self.dropout.forward(states)?)
    }
}

/// Finds an answer in a text. A new one takes two labels, such as `start` and `end`.
#[derive(Debug, Module)]
pub struct QuestionAnswering {
    qa_outputs: Linear,
}

impl Head for QuestionAnswering {
    const CLASS: &str = "ForQuestionAnswering";
    const KEYS: &[&str] = &["qa_outputs"];
    type Output = (Tensor, Tensor);

    fn new(bert: &Bert) -> Result<Self> {
        match bert.config.labels()?.len() {
            2 => Ok(Self { qa_outputs: classifier(bert)? }),
            count => Err(bert
                .config
                .malformed(format!("an answer has two ends, and there are {count} labels"))),
        }
    }

    fn forward(&self, states: &Tensor, _: &Bert) -> Result<Self::Output> {
        let logits = self.qa_outputs.forward(states)?;
        Ok((logits.select(2, 0)?, logits.select(2, 1)?))
    }
}

fn classifier(bert: &Bert) -> Result<Linear> {
    Maker::new(&bert.config)?.linear(bert.width(), bert.config.labels()?.len(), true)
}

fn classifier_dropout(config: &Config) -> Result<Dropout> {
    dropout(config, "classifier_dropout", hidden_dropout(config)?.probability())
}
