//! Low-rank adaptation (Hu and others, 2021).

mod adapter;
mod builder;
mod peft;

pub use builder::LoraBuilder;

use std::rc::Rc;

use flodl::nn::LinearRef;
use flodl::{Module, Parameter, Result, Visitor};

use crate::error::ensure;
use adapter::Adapter;

/// Low-rank adapters on a model's linear layers, each of which then computes `W x + scale · B A x`.
///
/// It works on any model, with no change to its code. The adapters become part of the model, and all else in it is
/// frozen. As a module, this is just what is trained: give it to the optimizer and to a checkpoint.
///
/// ```
/// use flodl::nn::{Linear, Sequential};
/// use flodl_models::prelude::*;
///
/// let net = Sequential::new().with(Linear::new(64, 64)?).with(Linear::new(64, 10)?);
/// let lora = Lora::builder(4).targets(&["0"]).build(&net)?;
/// assert_eq!(net.summary().trained, 2 * 4 * 64);
/// // Training, with an optimizer of `lora.parameters()`.
/// lora.merge()?;
/// # Ok::<(), flodl::Error>(())
/// ```
///
/// Dropping it leaves the adapters in the model.
#[derive(Debug)]
pub struct Lora {
    adapters: Vec<(LinearRef, Rc<Adapter>)>,
    /// The model's own parameters that are trained too, with their keys.
    others: Vec<(String, Parameter)>,
    settings: LoraBuilder,
}

impl Lora {
    /// Adapters of this rank, with the [builder](LoraBuilder)'s defaults.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), rank: usize) -> Result<Self> {
        Self::builder(rank).build(model)
    }

    /// A builder with the same defaults as [`new`](Self::new).
    pub fn builder(rank: usize) -> LoraBuilder {
        LoraBuilder::new(rank)
    }

    /// Adds each adapter into its layer's weight and removes the adapter, so that the model is as fast as it was and
    /// can be saved. The model stays frozen.
    ///
    /// If a layer is in 4 bits or has a tied weight, that is an error and nothing changes.
    #[track_caller]
    pub fn merge(self) -> Result<()> {
        for (layer, _) in &self.adapters {
            let (op, path) = ("Lora::merge", layer.path());
            ensure!(!layer.is_tied(), op, Unsupported, "the weight of `{path}` is tied to another");
            ensure!(
                !layer.is_quantized(),
                op,
                Unsupported,
                "`{path}` is in 4 bits; load the adapter into a model that is not, and merge it there"
            );
        }
        self.adapters.iter().try_for_each(|(layer, adapter)| {
            adapter.add_to(&layer.weight()?)?;
            layer.remove_replacement()
        })
    }

    /// Takes the adapters away, and leaves the layers as they were.
    #[track_caller]
    pub fn remove(self) -> Result<()> {
        self.adapters.iter().try_for_each(|(layer, _)| layer.remove_replacement())
    }
}

/// Its keys are those that the same tensors have in the model.
impl Module for Lora {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (layer, adapter) in &self.adapters {
            match layer.path() {
                "" => adapter.visit(visitor),
                path => visitor.field(path, &**adapter),
            }
        }
        self.others.iter().for_each(|(key, parameter)| visitor.field(key, parameter));
    }
}
