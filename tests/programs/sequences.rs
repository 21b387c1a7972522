//! A transformer tags each token with whether it is the largest of its padded sequence.

use flodl::checkpoint::{Resumable, Saver};
use flodl::data::{Dataset, Loader, pad_batch};
use flodl::nn::{Embedding, Linear, Masks, TransformerEncoderLayer, cross_entropy};
use flodl::optim::{AdamW, clip_grad_norm};
use flodl::prelude::*;
use flodl::{Pad, manual_seed};

const PAD: i64 = 0;
const IGNORE: i64 = -100;
const VOCABULARY: usize = 10;
const WIDTH: usize = 32;

struct Sequences(usize);

impl Dataset for Sequences {
    type Sample = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize) -> Result<Self::Sample> {
        let tokens = Tensor::randint(1, VOCABULARY as i64, &[3 + index % 10], Device::Cpu)?;
        let largest = tokens.eq(tokens.amax(..))?;
        Ok((tokens, largest.to_dtype(DType::I64)?))
    }
}

/// Pads to a multiple of four, so that a compiled step sees few shapes.
fn pad(rows: &[Tensor], value: i64) -> Result<Tensor> {
    let batch = pad_batch(rows, value as f64)?;
    batch.pad(&[0, (-(batch.size(1)? as isize)).rem_euclid(4)], Pad::Constant(value as f64))
}

fn batches(count: usize, device: Device) -> Result<Loader<Sequences, (Tensor, Tensor)>> {
    let loader = Loader::with_collate(Sequences(count), 32, |samples| {
        let (tokens, labels): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
        Ok((pad(&tokens, PAD)?, pad(&labels, IGNORE)?))
    })?;
    Ok(loader.workers(2).device(device))
}

#[derive(Module)]
struct Tagger {
    embedding: Embedding,
    encoder: TransformerEncoderLayer,
    head: Linear,
}

impl Tagger {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let padding = tokens.eq(PAD)?;
        let masks = Masks::default().key_padding(&padding);
        self.head.forward(&self.encoder.forward(&self.embedding.forward(tokens)?, masks)?)
    }
}

#[derive(Resumable)]
struct Run {
    net: Tagger,
    optimizer: AdamW,
    loader: Loader<Sequences, (Tensor, Tensor)>,
}

impl Run {
    fn new(seed: u64, device: Device) -> Result<Self> {
        manual_seed(seed)?;
        let net = Tagger {
            embedding: Embedding::builder(VOCABULARY, WIDTH).padding_idx(PAD as usize).build()?,
            encoder: TransformerEncoderLayer::builder(WIDTH, 2)
                .feedforward(64)
                .batch_first(true)
                .build()?,
            head: Linear::new(WIDTH, 2)?,
        };
        net.move_to(device)?;
        let optimizer = AdamW::new(net.parameters(), 5e-3)?;
        Ok(Self { net, optimizer, loader: batches(960, device)?.shuffle(seed) })
    }

    fn train_until(&mut self, epoch: u64, step: &mut CompiledStep) -> Result<()> {
        let mut learn = |[tokens, labels]: [&Tensor; 2]| {
            self.optimizer.zero_grad();
            let loss = cross_entropy(&self.net.forward(tokens)?.transpose(1, 2)?, labels)?;
            loss.backward()?;
            clip_grad_norm(&self.net.parameters(), 1.0)?;
            self.optimizer.step()
        };
        while self.loader.position().epoch < epoch {
            for batch in self.loader.epoch() {
                let (tokens, labels) = batch?;
                step.run([&tokens, &labels], &mut learn)?;
            }
        }
        Ok(())
    }
}

fn accuracy(net: &Tagger, device: Device) -> Result<f64> {
    net.eval();
    let (mut right, mut total) = (0, 0);
    for batch in batches(320, device)?.seed(99).epoch() {
        let (tokens, labels) = batch?;
        right +=
            no_grad(|| net.forward(&tokens))?.argmax(-1)?.eq(&labels)?.sum(..)?.item::<i64>()?;
        total += labels.ne(IGNORE)?.sum(..)?.item::<i64>()?;
    }
    net.train();
    Ok(right as f64 / total as f64)
}

pub fn train(device: Device, step: &mut CompiledStep) -> Result<()> {
    flodl::backend::set_deterministic(true)?;
    let folder = tempfile::tempdir()?;
    let mut saver = Saver::new(folder.path().join("run.safetensors"));

    let mut first = Run::new(0, device)?;
    assert!(accuracy(&first.net, device)? < 0.85);
    first.train_until(2, step)?;
    saver.save(&mut first)?;
    first.train_until(4, step)?;

    let mut resumed = Run::new(1, device)?;
    assert!(saver.resume(&mut resumed)?);
    resumed.train_until(4, step)?;
    assert!(first.net.head.weight.equal(&resumed.net.head.weight)?);
    let accuracy = accuracy(&resumed.net, device)?;
    assert!(accuracy > 0.97, "{accuracy}");
    Ok(())
}
