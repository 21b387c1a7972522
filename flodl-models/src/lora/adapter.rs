//! The two thin matrices beside one layer.

use std::rc::Rc;

use flodl::nn::{Dropout, Linear, LinearRef, Replacement, init};
use flodl::{DType, Module, Parameter, Result, Tensor, Visitor, autocast, no_grad};

#[derive(Debug, Module)]
pub(super) struct Adapter {
    /// `[rank, in]`
    #[module(rename = "lora_A.weight")]
    down: Parameter,
    /// `[out, rank]`
    #[module(rename = "lora_B.weight")]
    up: Parameter,
    lora_dropout: Dropout,
    #[module(skip)]
    scale: f64,
}

impl Adapter {
    /// One that changes nothing yet. It is at least `f32`, in which small updates are not lost.
    pub fn new(layer: &LinearRef, rank: usize, scale: f64, dropout: f64) -> Result<Self> {
        let options = layer.options();
        let options = if options.dtype == DType::F64 { options } else { options.dtype(DType::F32) };
        init::with_options(options, || {
            Ok(Self {
                down: Linear::builder(layer.in_features(), rank).bias(false).build()?.weight,
                up: Parameter::new(Tensor::zeros(&[layer.out_features(), rank], options)?)?,
                lora_dropout: Dropout::new(dropout)?,
                scale,
            })
        })
    }

    pub fn attach(self: &Rc<Self>, layer: &LinearRef) -> Result<()> {
        layer.replace(Attached(self.clone()))
    }

    /// Adds the adapter's update to `weight`. The sum is rounded once.
    pub fn add_to(&self, weight: &Tensor) -> Result<()> {
        no_grad(|| autocast(DType::F32, || weight.add_(self.up.matmul(&self.down)? * self.scale)))
    }
}

/// The layer's handle to its adapter.
struct Attached(Rc<Adapter>);

impl Module for Attached {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}

impl Replacement for Attached {
    /// The products are in the layer's dtype, as they would be under autocast.
    fn forward(
        &self,
        input: &Tensor,
        original: &dyn Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (Adapter { down, up, lora_dropout, scale }, output) = (&*self.0, original(input)?);
        let apply = |x: &Tensor, weight: &Tensor| x.linear(&weight.to_dtype(output.dtype())?, None);
        let thin = apply(&lora_dropout.forward(input)?, down)?;
        // Scaling the weight fuses with its cast, whereas scaling the result would be a kernel of its own.
        &output + apply(&thin, &(up * *scale)?)
    }
}
