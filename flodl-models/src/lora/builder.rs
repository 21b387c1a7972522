//! Choosing the layers, and putting adapters on them.

use std::rc::Rc;

use flodl::nn::{LinearRef, linear_layers};
use flodl::{DType, Module, Parameter, Result};

use super::{Adapter, Lora};
use crate::error::{ensure, notice};

/// These may be untrained, and an adapter would be of no use without them.
const HEADS: [&str; 3] = ["classifier", "pooler", "qa_outputs"];

/// The settings of a new [`Lora`].
#[derive(Clone, Debug)]
pub struct LoraBuilder {
    pub(super) rank: usize,
    pub(super) alpha: f64,
    pub(super) dropout: f64,
    pub(super) rank_stabilized: bool,
    targets: Option<Vec<String>>,
    pub(super) also_train: Option<Vec<String>>,
    pub(super) base_model: Option<String>,
}

fn owned(texts: &[impl AsRef<str>]) -> Vec<String> {
    texts.iter().map(|text| text.as_ref().to_owned()).collect()
}

impl LoraBuilder {
    pub(super) fn new(rank: usize) -> Self {
        let (targets, also_train, base_model) = Default::default();
        Self {
            rank,
            alpha: rank as f64,
            dropout: 0.0,
            rank_stabilized: false,
            targets,
            also_train,
            base_model,
        }
    }

    /// Sets `alpha`: the adapters' scale is `alpha / rank`. It equals the rank unless set.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The probability of dropping each of an adapter's inputs; 0 unless set.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Whether the scale is `alpha` over the rank's square root instead; false unless set.
    #[must_use]
    pub fn rank_stabilized(self, rank_stabilized: bool) -> Self {
        Self { rank_stabilized, ..self }
    }

    /// The ends of the layers' paths, as [`linear_layers`] takes them. Unless set, it is every linear layer but
    /// `lm_head`, those with a tied weight, and those that are trained in full.
    #[must_use]
    pub fn targets(self, patterns: &[impl AsRef<str>]) -> Self {
        Self { targets: Some(owned(patterns)), ..self }
    }

    /// The names of modules that are trained in full and saved with the adapters. Unless set, they are
    /// `classifier`, `pooler` and `qa_outputs`, where the model has them.
    #[must_use]
    pub fn also_train(self, names: &[impl AsRef<str>]) -> Self {
        Self { also_train: Some(owned(names)), ..self }
    }

    /// The model's name or folder, which is saved for `peft` to find it by; none unless set.
    #[must_use]
    pub fn base_model(self, name: impl Into<String>) -> Self {
        Self { base_model: Some(name.into()), ..self }
    }

    /// Puts the adapters on the model, and freezes the rest of it. After an error the model is as it was.
    #[track_caller]
    pub fn build(mut self, model: &(impl Module + ?Sized)) -> Result<Lora> {
        let in_full = &*self.also_train.get_or_insert_with(|| heads(model));
        let mut layers = linear_layers(model, self.targets.as_deref().unwrap_or(&["*".into()]))?;
        if self.targets.is_none() {
            let is_trained = |path: &str| in_full.iter().any(|name| is_within(path, name));
            layers.retain(|own| {
                !(own.is_tied() || is_within(own.path(), "lm_head") || is_trained(own.path()))
            });
        }
        if layers.iter().any(|layer| layer.options().dtype == DType::F16) {
            notice("gradients in f16 underflow; load the model as bf16, or use a GradScaler");
        }
        let others = parameters_within(model, in_full)?;
        let lora = self.prepare(layers, others)?;
        lora.attach(model).map(|()| lora)
    }

    /// The adapters, before they are on their layers.
    #[track_caller]
    pub(super) fn prepare(
        self,
        layers: Vec<LinearRef>,
        others: Vec<(String, Parameter)>,
    ) -> Result<Lora> {
        let (Self { rank, alpha, .. }, op) = (&self, "Lora::new");
        ensure!(
            *rank > 0 && alpha.is_finite(),
            op,
            InvalidArgument,
            "the rank is {rank} and alpha is {alpha}"
        );
        ensure!(!layers.is_empty(), op, InvalidArgument, "the model has no linear layer to adapt");
        let scale = alpha / if self.rank_stabilized { (*rank as f64).sqrt() } else { *rank as f64 };
        let mut adapters = Vec::new();
        for layer in layers {
            ensure!(
                !layer.is_replaced(),
                op,
                InvalidArgument,
                "`{}` has an adapter already",
                layer.path()
            );
            let adapter = Rc::new(Adapter::new(&layer, *rank, scale, self.dropout)?);
            adapters.push((layer, adapter));
        }
        Ok(Lora { adapters, others, settings: self })
    }
}

impl Lora {
    pub(super) fn attach(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        model.freeze()?;
        self.unfreeze()?;
        self.adapters.iter().try_for_each(|(layer, adapter)| adapter.attach(layer))
    }
}

fn heads(model: &(impl Module + ?Sized)) -> Vec<String> {
    let parameters = model.named_parameters();
    let is_there = |name: &&str| parameters.iter().any(|(key, _)| is_within(key, name));
    HEADS.into_iter().filter(is_there).map(str::to_owned).collect()
}

fn parameters_within(
    model: &(impl Module + ?Sized),
    names: &[String],
) -> Result<Vec<(String, Parameter)>> {
    let (mut parameters, tied, op) =
        (model.named_parameters(), model.tied_keys().concat(), "Lora::new");
    for name in names {
        let is_tied = tied.iter().any(|key| is_within(key, name));
        ensure!(!is_tied, op, Unsupported, "{name:?} has a tied weight, which peft would untie");
        let is_there = parameters.iter().any(|(key, _)| is_within(key, name));
        ensure!(is_there, op, InvalidArgument, "no parameter is within a module named {name:?}");
    }
    parameters.retain(|(key, _)| names.iter().any(|name| is_within(key, name)));
    Ok(parameters)
}

/// Whether these names, with dots between them, are anywhere in the path.
fn is_within(path: &str, names: &str) -> bool {
    format!(".{path}.").contains(&format!(".{names}."))
}
