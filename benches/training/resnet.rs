//! ResNet-50 as torchvision has it, with its channels last.

use flodl::nn::init::{self, Fan, Gain};
use flodl::nn::{
    AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Flatten, Layer, Linear, MaxPool2d, Sequential,
};
use flodl::prelude::*;
use flodl::{MemoryFormat, PoolOptions};

/// A convolution and its batch norm.
fn unit(from: usize, to: usize, kernel: usize, stride: usize) -> Result<Sequential> {
    let conv =
        Conv2d::builder(from, to, kernel).stride(stride).padding(kernel / 2).bias(false).build()?;
    init::kaiming_normal(&conv.weight, Fan::Out, Gain::RELU)?;
    Ok(Sequential::new().with(conv).with(BatchNorm2d::new(to)?))
}

fn relu_in_place(x: &Tensor) -> Result<Tensor> {
    x.relu_().map(|()| x.clone())
}

#[derive(Module)]
struct Bottleneck {
    branch: Sequential,
    shortcut: Sequential,
}

impl Bottleneck {
    fn new(from: usize, narrow: usize, stride: usize) -> Result<Self> {
        let branch = Sequential::new()
            .with(unit(from, narrow, 1, 1)?)
            .with_fn(relu_in_place)
            .with(unit(narrow, narrow, 3, stride)?)
            .with_fn(relu_in_place)
            .with(unit(narrow, 4 * narrow, 1, 1)?);
        let keeps_shape = from == 4 * narrow;
        let shortcut =
            if keeps_shape { Sequential::new() } else { unit(from, 4 * narrow, 1, stride)? };
        Ok(Self { branch, shortcut })
    }
}

impl Layer for Bottleneck {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let sum = self.branch.forward(x)?;
        sum.add_(self.shortcut.forward(x))?;
        relu_in_place(&sum)
    }
}

pub fn resnet50() -> Result<Sequential> {
    let pool = MaxPool2d::new(PoolOptions::new(3).stride(2).padding(1));
    let mut net = Sequential::new().with(unit(3, 64, 7, 2)?).with_fn(relu_in_place).with(pool);
    let mut channels = 64;
    for (narrow, blocks, stride) in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)] {
        for block in 0..blocks {
            net = net.with(Bottleneck::new(channels, narrow, if block == 0 { stride } else { 1 })?);
            channels = 4 * narrow;
        }
    }
    let net = net.with(AdaptiveAvgPool2d::new(1)).with(Flatten).with(Linear::new(channels, 1000)?);
    net.lay_out_as(MemoryFormat::ChannelsLast).map(|()| net)
}
