//! ResNet-18, with the keys and the settings that `timm` gives it.

use std::fs;
use std::path::Path;

use flodl::nn::{BatchNorm2d, Conv2d, Linear, init};
use flodl::prelude::*;
use flodl::{LoadOptions, PoolOptions, io};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::preprocess::Preprocess;
use crate::command::Fallible;
use crate::config::read_config;
use crate::hub::Repository;

const STEM: usize = 64;

#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "pretrained_cfg")]
    pub preprocess: Preprocess,
    pub label_names: Option<Vec<String>>,
    num_classes: usize,
    model_args: Option<Variant>,
    /// Kept to be saved again.
    #[serde(skip)]
    whole: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Variant {
    channels: Option<[usize; 4]>,
    #[serde(rename = "global_pool")]
    _pool: Option<Pool>,
    // The shapes of the weights are checked in place of these.
    #[serde(rename = "in_chans")]
    _inputs: Option<usize>,
    #[serde(rename = "num_classes")]
    _classes: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Pool {
    Avg,
}

fn conv(from: usize, to: usize, kernel: usize, stride: usize) -> Result<Conv2d> {
    Conv2d::builder(from, to, kernel).stride(stride).padding(kernel / 2).bias(false).build()
}

#[derive(Module)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    downsample: Option<(Conv2d, BatchNorm2d)>,
}

impl Block {
    fn new(from: usize, to: usize, stride: usize) -> Result<Self> {
        Ok(Self {
            conv1: conv(from, to, 3, stride)?,
            bn1: BatchNorm2d::new(to)?,
            conv2: conv(to, to, 3, 1)?,
            bn2: BatchNorm2d::new(to)?,
            downsample: match from == to && stride == 1 {
                true => None,
                false => Some((conv(from, to, 1, stride)?, BatchNorm2d::new(to)?)),
            },
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shortcut = match &self.downsample {
            Some((conv, norm)) => norm.forward(&conv.forward(x)?)?,
            None => x.clone(),
        };
        let x = self.bn1.forward(&self.conv1.forward(x)?)?.relu()?;
        (self.bn2.forward(&self.conv2.forward(&x)?)? + shortcut)?.relu()
    }
}

#[derive(Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    layer1: [Block; 2],
    layer2: [Block; 2],
    layer3: [Block; 2],
    layer4: [Block; 2],
    pub fc: Linear,
    #[module(skip)]
    pub config: Config,
}

impl ResNet {
    fn new(config: Config) -> Result<Self> {
        let channels = config.model_args.as_ref().and_then(|variant| variant.channels);
        let [a, b, c, d] = channels.unwrap_or([64, 128, 256, 512]);
        let layer = |from, to, stride| -> Result<_> {
            Ok([Block::new(from, to, stride)?, Block::new(to, to, 1)?])
        };
        Ok(Self {
            conv1: conv(3, STEM, 7, 2)?,
            bn1: BatchNorm2d::new(STEM)?,
            layer1: layer(STEM, a, 1)?,
            layer2: layer(a, b, 2)?,
            layer3: layer(b, c, 2)?,
            layer4: layer(c, d, 2)?,
            fc: Linear::new(d, config.num_classes)?,
            config,
        })
    }

    /// The model, in evaluation mode. With `classes`, its head is a new one for those, all zeros.
    pub fn load(
        repository: &Repository,
        classes: Option<&[String]>,
        device: Device,
    ) -> Fallible<Self> {
        let path = repository.find(&["config.json"])?;
        let whole =
            read_config(&path, json!({ "architecture": "resnet18", "global_pool": "avg" }))?;
        let mut config = Config { whole, ..read_config(&path, json!({}))? };
        config.preprocess.check().map_err(|fault| format!("{}: {fault}", path.display()))?;
        let mut weights = repository.weights()?;
        if let Some(classes) = classes {
            (config.num_classes, config.label_names) = (classes.len(), Some(classes.to_vec()));
            // The old head would fit if it had as many classes.
            weights.retain(|(key, _)| !key.starts_with("fc."));
        }
        let model = init::skip(|| Self::new(config))?;
        let options = LoadOptions::default().assign(true).partial(classes.is_some());
        let report = model.load_state_dict_with(&weights, &options)?;
        let lacks_more = report.missing.iter().any(|key| !key.starts_with("fc."));
        if lacks_more || !report.unexpected.is_empty() || !report.misshapen.is_empty() {
            Err(format!("the weights are not a ResNet-18's: {report}"))?;
        }
        model.move_to(device)?;
        model.eval();
        Ok(model)
    }

    /// Writes a folder that `timm` reads too.
    pub fn save(&self, folder: &Path) -> Fallible<()> {
        let mut config = self.config.whole.clone();
        config.insert("num_classes".into(), json!(self.config.num_classes));
        config.insert("label_names".into(), json!(self.config.label_names));
        // These would describe the old head.
        config.shift_remove("label_descriptions");
        if let Some(Value::Object(variant)) = config.get_mut("model_args") {
            variant.shift_remove("num_classes");
        }
        io::write_safetensors(folder.join("model.safetensors"), &self.state_dict()?)?;
        Ok(fs::write(folder.join("config.json"), serde_json::to_string_pretty(&config)?)?)
    }

    /// From normalised images, `[batch, 3, height, width]`, to what `fc` takes, `[batch, channels]`.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.bn1.forward(&self.conv1.forward(images)?)?.relu()?;
        let x = x.max_pool2d(PoolOptions::new(3).stride(2).padding(1))?;
        let mut blocks =
            [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        blocks.try_fold(x, |x, block| block.forward(&x))?.mean([2, 3])
    }
}
