//! ResNet (He and others, 2016): stages of blocks, each of which adds a few convolutions' result to its input.

mod timm;

use flodl::hooks::hookable;
use flodl::nn::init::{self, Fan, Gain};
use flodl::nn::{BatchNorm2d, Conv2d, Layer, Linear};
use flodl::{Module, PoolOptions, Result, Tensor};

use crate::files::PREPROCESSOR;
use crate::{Config, Layout, Model};

/// A bottleneck's inner convolutions have this many times fewer channels than its result.
const REDUCTION: usize = 4;

#[derive(Debug, Module)]
struct Unit {
    convolution: Conv2d,
    normalization: BatchNorm2d,
}

impl Unit {
    fn new(from: usize, to: usize, kernel: usize, stride: usize) -> Result<Self> {
        let builder =
            Conv2d::builder(from, to, kernel).stride(stride).padding(kernel / 2).bias(false);
        let convolution = init::skip(|| builder.build())?;
        init::kaiming_normal(&convolution.weight, Fan::Out, Gain::RELU)?;
        Ok(Self { convolution, normalization: BatchNorm2d::new(to)? })
    }

    #[hookable]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.normalization.forward(&self.convolution.forward(x)?)
    }
}

#[derive(Debug, Module)]
struct Block {
    #[module(rename = "layer")]
    units: Vec<Unit>,
    shortcut: Option<Unit>,
}

impl Block {
    fn new(config: &Config, from: usize, to: usize, stride: usize) -> Result<Self> {
        let units = match config.get_or("layer_type", "bottleneck".to_owned())?.as_str() {
            "basic" => vec![Unit::new(from, to, 3, stride)?, Unit::new(to, to, 3, 1)?],
            "bottleneck" => {
                // The paper strides in the first convolution, and most trained models in the second.
                let is_early = config.get_or("downsample_in_bottleneck", false)?;
                let ([first, second], inner) =
                    (if is_early { [stride, 1] } else { [1, stride] }, to / REDUCTION);
                vec![
                    Unit::new(from, inner, 1, first)?,
                    Unit::new(inner, inner, 3, second)?,
                    Unit::new(inner, to, 1, 1)?,
                ]
            }
            _ => return Err(config.unsupported("layer_type", "basic or bottleneck")),
        };
        let shortcut =
            (from != to || stride != 1).then(|| Unit::new(from, to, 1, stride)).transpose()?;
        Ok(Self { units, shortcut })
    }

    #[hookable]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let first = self.units[0].forward(x)?;
        let branch = self.units[1..].iter().try_fold(first, |x, unit| unit.forward(&x.relu()?))?;
        let shortcut = self.shortcut.as_ref().map_or(Ok(x.clone()), |unit| unit.forward(x))?;
        (branch + shortcut)?.relu()
    }
}

#[derive(Debug, Module)]
struct Stage {
    layers: Vec<Block>,
}

/// ResNet with its classifier, from the files of `transformers` or of `timm`. It is saved in the format that it
/// came in, and its own keys are those of `transformers`.
#[derive(Debug, Module)]
pub struct ResNet {
    #[module(rename = "resnet.embedder.embedder")]
    stem: Unit,
    #[module(rename = "resnet.encoder.stages")]
    stages: Vec<Stage>,
    /// From [`features`](Self::features) to logits.
    #[module(rename = "classifier.1")]
    pub classifier: Linear,
    #[module(skip)]
    config: Config,
}

impl ResNet {
    /// From normalised images, `[batch, channels, height, width]`, to logits.
    #[hookable]
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.classifier.forward(&self.features(images)?)
    }

    /// The mean of each of the last stage's channels, `[batch, channels]`.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        let x = self
            .stem
            .forward(images)?
            .relu()?
            .max_pool2d(PoolOptions::new(3).stride(2).padding(1))?;
        let mut blocks = self.stages.iter().flat_map(|stage| &stage.layers);
        blocks.try_fold(x, |x, block| block.forward(&x))?.adaptive_avg_pool2d(1)?.flatten(1, 3)
    }
}

impl Model for ResNet {
    fn new(given: &Config) -> Result<Self> {
        let config = &if given.is_timm() { timm::translate(given)? } else { given.clone() };
        config.family(&["resnet"])?;
        config.require_value("hidden_act", "relu")?;
        let depths: Vec<u8> = config.get_or("depths", vec![3, 4, 6, 3])?;
        let widths: Vec<u16> = config.get_or("hidden_sizes", vec![256, 512, 1024, 2048])?;
        if depths.len() != widths.len() || depths.contains(&0) {
            return Err(
                config.malformed("depths must have a positive number for each of hidden_sizes")
            );
        }
        let mut channels = config.size("embedding_size", 64)?;
        let stem = Unit::new(config.size("num_channels", 3)?, channels, 7, 2)?;
        let mut stages = Vec::new();
        for (depth, width) in depths.into_iter().zip(widths.into_iter().map(usize::from)) {
            let halves = !stages.is_empty() || config.get_or("downsample_in_first_stage", false)?;
            let first = Block::new(config, channels, width, if halves { 2 } else { 1 });
            let others = (1..depth).map(|_| Block::new(config, width, width, 1));
            stages
                .push(Stage { layers: [first].into_iter().chain(others).collect::<Result<_>>()? });
            channels = width;
        }
        let classifier = Linear::new(channels, given.labels()?.len())?;
        Ok(Self { stem, stages, classifier, config: given.clone() })
    }

    fn config(&self) -> &Config {
        &self.config
    }

    fn layout(&self) -> Layout {
        let companion = (!self.config.is_timm()).then_some(PREPROCESSOR);
        Layout {
            head: &["classifier"],
            companion,
            ..Layout::new("ResNetForImageClassification", "resnet")
        }
    }

    fn key_in_files(&self, key: &str) -> String {
        self.config.is_timm().then(|| timm::key(key)).flatten().unwrap_or_else(|| key.to_owned())
    }
}

impl Layer for ResNet {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        Self::forward(self, images)
    }
}
