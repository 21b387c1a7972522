//! The workloads of `pytorch_steps.py`, and a training step on each.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use clap::ValueEnum;
use flodl::data::{Loader, from_fn};
use flodl::distributed::{DataParallel, Group};
use flodl::export::ExportedModel;
use flodl::io::ReadOptions;
use flodl::nn::{Layer, cross_entropy};
use flodl::optim::AdamW;
use flodl::prelude::*;
use flodl::profile::{SpanTimer, Trace, span};
use flodl::{MemoryFormat, SharedTensor, fp8};

use crate::encoder::{Encoder, biased_attention};
use crate::graph::{GraphNetwork, NODES};
use crate::mobilenet::mobilenet;
use crate::narrow::{RadianceField, SAMPLES};
use crate::published::{gpt, llama, resnet50};
use crate::small::{Recurrent, convnet, lstm, mlp};
use crate::unet::unet;

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    Mlp,
    Convnet,
    Recurrent,
    CharGpt,
    Gpt2,
    Resnet50,
    Llama,
    #[value(name = "llama-1b")]
    Llama1b,
    Mobilenet,
    Unet,
    Graph,
    Lstm,
    Narrow,
    Encoder,
    Attention,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    Eager,
    /// Compiled, with fusion off
    Graph,
    Compiled,
    /// Compiled, with a loader that makes each batch from samples in host memory; resnet50 only
    Loaded,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Spans {
    /// The step has none
    None,
    /// It has four, and nothing times them
    Off,
    /// It has four, which are timed
    On,
}

impl Spans {
    fn around<T>(self, name: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
        if self == Self::None { body() } else { span(name, body) }
    }
}

type Batches = Box<dyn Iterator<Item = Result<(Tensor, Tensor)>>>;

/// A model that gives logits, and its inputs and labels.
pub struct Task {
    model: Box<dyn Layer>,
    /// On a GPU.
    precision: DType,
    batches: Batches,
}

impl Task {
    /// From the two files that `pytorch_steps.py --export` writes for a workload.
    pub fn exported(path: &Path, device: Device) -> Result<Self> {
        let options = ReadOptions::default().device(device);
        let tensors = BTreeMap::from_iter(options.read(path.with_extension("safetensors"))?);
        let batch = |at| {
            (tensors[&format!("input.{at}")].clone(), tensors[&format!("labels.{at}")].clone())
        };
        let batches = Box::new([batch(0), batch(1)].into_iter().cycle().map(Ok));
        Ok(Self { model: Box::new(ExportedModel::load(path)?), precision: DType::BF16, batches })
    }
}

impl Workload {
    fn model(self, has_dropout: bool) -> Result<Box<dyn Layer>> {
        Ok(match self {
            Self::Mlp => Box::new(mlp()?),
            Self::Convnet => Box::new(convnet()?),
            Self::Recurrent => Box::new(Recurrent::new(256)?),
            Self::CharGpt => Box::new(gpt(65, 256, 384, 6, 6)?),
            Self::Gpt2 => Box::new(gpt(50304, 1024, 768, 12, 12)?),
            Self::Resnet50 => Box::new(resnet50()?),
            Self::Llama => Box::new(llama(32000, 1024, 2816, 8)?),
            Self::Mobilenet => Box::new(mobilenet(has_dropout)?),
            Self::Unet => Box::new(unet(16)?),
            Self::Llama1b => Box::new(llama(32000, 2048, 8192, 16)?),
            Self::Graph => Box::new(GraphNetwork::new(128, 16)?),
            Self::Lstm => Box::new(lstm(16384, 1024)?),
            Self::Narrow => Box::new(RadianceField::new(32, 128, 15)?),
            Self::Encoder => Box::new(Encoder::new(30528, 256, 768, 6, has_dropout)?),
            Self::Attention => Box::new(biased_attention(8192, 512, 512, 6)?),
        })
    }

    /// The samples in a batch, unless `--batch` is given.
    pub fn batch_size(self) -> usize {
        match self {
            Self::Mlp | Self::Convnet | Self::Resnet50 | Self::Mobilenet => 128,
            Self::Recurrent | Self::CharGpt => 64,
            Self::Gpt2 => 16,
            Self::Llama | Self::Llama1b => 8,
            Self::Graph => 1,
            Self::Lstm | Self::Encoder => 64,
            Self::Narrow => 8192,
            Self::Attention => 32,
            Self::Unet => 96,
        }
    }

    /// The tokens in a sample, for a language model.
    pub fn tokens(self) -> Option<usize> {
        match self {
            Self::Lstm => Some(128),
            Self::CharGpt | Self::Encoder => Some(256),
            Self::Attention => Some(512),
            Self::Gpt2 | Self::Llama | Self::Llama1b => Some(1024),
            _ => None,
        }
    }

    fn batch(self, size: usize, device: Device) -> Result<(Tensor, Tensor)> {
        let real = |shape: &[usize]| Tensor::randn(shape, device.into());
        let below = |classes, shape: &[usize]| Tensor::randint(0, classes, shape, device);
        let length = self.tokens().unwrap_or(1);
        let text = |words| -> Result<_> {
            Ok((below(words, &[size, length])?, below(words, &[size * length])?))
        };
        Ok(match self {
            Self::Mlp => (real(&[size, 784])?, below(10, &[size])?),
            Self::Convnet => (real(&[size, 1, 28, 28])?, below(10, &[size])?),
            Self::Recurrent => (real(&[32, size, 256])?, below(10, &[size])?),
            Self::CharGpt => text(65)?,
            Self::Gpt2 => text(50304)?,
            Self::Resnet50 => {
                let images = real(&[size, 3, 224, 224])?.to_format(MemoryFormat::ChannelsLast)?;
                (images, below(1000, &[size])?)
            }
            Self::Llama | Self::Llama1b => text(32000)?,
            Self::Graph => (real(&[size, NODES, 128])?, below(16, &[size * NODES])?),
            Self::Lstm => text(16384)?,
            Self::Narrow => (real(&[size, SAMPLES, 32])?, below(15, &[size])?),
            Self::Encoder => {
                let ends = Tensor::randint(length as i64 / 2, length as i64, &[size, 1], device)?;
                let places = Tensor::arange(0, length, 1, ends.options())?;
                (text(30528)?.0.masked_fill(&places.gt(&ends)?, 0)?, below(2, &[size])?)
            }
            Self::Attention => text(8192)?,
            Self::Mobilenet => (real(&[size, 3, 224, 224])?, below(1000, &[size])?),
            Self::Unet => (real(&[size, 3, 64, 64])?, below(16, &[size * 64 * 64])?),
        })
    }

    pub fn task(
        self,
        mode: Mode,
        batch_size: usize,
        has_dropout: bool,
        device: Device,
    ) -> Result<Task> {
        let (model, batch) = (self.model(has_dropout)?, || self.batch(batch_size, device));
        let batches = match mode {
            Mode::Loaded => loaded_images(batch_size, device)?,
            _ => Box::new([batch()?, batch()?].into_iter().cycle().map(Ok)),
        };
        let is_small = matches!(self, Self::Mlp | Self::Convnet | Self::Recurrent);
        Ok(Task { model, precision: if is_small { DType::F32 } else { DType::BF16 }, batches })
    }

    pub fn has(self, mode: Mode) -> bool {
        mode != Mode::Loaded || matches!(self, Self::Resnet50)
    }
}

/// Shuffled batches like resnet50's, from far more `f32` images than the CPU's caches hold.
fn loaded_images(size: usize, device: Device) -> Result<Batches> {
    const DISTINCT: usize = 2048;
    let pixels = SharedTensor::new(Tensor::randn(&[DISTINCT, 224, 224, 3], Default::default())?)?;
    let dataset = from_fn(1 << 20, move |index| Ok((pixels.row(index % DISTINCT)?, index % 1000)));
    let loader = Loader::with_collate(dataset, size, |samples| {
        let (images, labels): (Tensor, Tensor) = flodl::data::Collate::collate(samples)?;
        Ok((images.permute(&[0, 3, 1, 2])?, labels))
    })?;
    Ok(Box::new(loader.shuffle(0).device(device).epoch()))
}

/// A workload in training, on two resident batches in turn unless they are loaded.
pub struct Training {
    model: Rc<dyn Layer>,
    precision: DType,
    pub is_fp8: bool,
    pub optimizer: AdamW,
    parallel: Option<DataParallel>,
    pub batches: Batches,
    pub compiled: Option<CompiledStep>,
    spans: Spans,
    pub timer: Option<SpanTimer>,
}

impl Training {
    pub fn new(task: Task, mode: Mode, spans: Spans, device: Device) -> Result<Self> {
        let Task { model, precision, batches } = task;
        model.move_to(device)?;
        Ok(Self {
            optimizer: AdamW::new(model.parameters(), 1e-3)?,
            precision: if device.is_cuda() { precision } else { DType::F32 },
            is_fp8: false,
            parallel: None,
            model: model.into(),
            batches,
            compiled: (mode != Mode::Eager).then(|| CompiledStep::new().fuse(mode != Mode::Graph)),
            spans,
            timer: (spans == Spans::On).then(|| SpanTimer::start(device)).transpose()?,
        })
    }

    pub fn join(&mut self, group: &Group) -> Result<()> {
        self.parallel = Some(DataParallel::new(&*self.model, group)?);
        Ok(())
    }

    pub fn step(&mut self) -> Result<Tensor> {
        let spans = self.spans;
        let next = || self.batches.next().expect("there are more batches than steps");
        let (input, labels) = spans.around("data", next)?;
        let mut learn = |[input, labels]: [&Tensor; 2]| {
            self.optimizer.zero_grad();
            let forward =
                || cross_entropy(&fp8(self.is_fp8, || self.model.forward(input))?, labels);
            let loss = spans.around("forward", || autocast(self.precision, forward))?;
            spans.around("backward", || match &self.parallel {
                Some(parallel) => parallel.backward(&loss, labels.numel()),
                None => loss.backward(),
            })?;
            spans.around("optimizer", || self.optimizer.step())?;
            Ok(loss)
        };
        match &mut self.compiled {
            Some(compiled) => compiled.run([&input, &labels], learn),
            None => learn([&input, &labels]),
        }
    }

    pub fn trace(&mut self, device: Device) -> Result<Trace> {
        Trace::of_model(&*self.model.clone(), device, || self.step())
    }

    /// From `bf16` to `f32`, or from that to `f64`.
    pub fn raise_precision(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.precision, DType::F32) == DType::F32 {
            self.model.cast_to(DType::F64)?;
            self.optimizer = AdamW::new(self.model.parameters(), self.optimizer.lr())?;
            let batches = std::mem::replace(&mut self.batches, Box::new(std::iter::empty()));
            let widen = |(input, labels): (Tensor, _)| {
                let is_real = input.dtype().is_floating_point();
                Ok((if is_real { input.to_dtype(DType::F64)? } else { input }, labels))
            };
            self.batches = Box::new(batches.map(move |batch| batch.and_then(widen)));
        }
        Ok(())
    }

    pub fn parameters(&self) -> usize {
        self.model.summary().parameters
    }
}
