//! MobileNetV2 as torchvision has it, in the default layout.

use flodl::nn::{
    AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Dropout, Flatten, Layer, Linear, Relu6, Sequential,
};
use flodl::prelude::*;

/// For each stage: by how much its blocks widen, their channels, how many they are, and the first's stride.
const STAGES: [[usize; 4]; 7] = [
    [1, 16, 1, 1],
    [6, 24, 2, 2],
    [6, 32, 3, 2],
    [6, 64, 4, 2],
    [6, 96, 3, 1],
    [6, 160, 3, 2],
    [6, 320, 1, 1],
];

/// A convolution and its batch norm.
fn unit(from: usize, to: usize, kernel: usize, stride: usize, groups: usize) -> Result<Sequential> {
    let conv = Conv2d::builder(from, to, kernel).stride(stride).padding(kernel / 2).groups(groups);
    Ok(Sequential::new().with(conv.bias(false).build()?).with(BatchNorm2d::new(to)?))
}

#[derive(Module)]
struct Residual(Sequential);

impl Layer for Residual {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + self.0.forward(x)
    }
}

pub fn mobilenet(has_dropout: bool) -> Result<Sequential> {
    let (mut net, mut from) = (Sequential::new().with(unit(3, 32, 3, 2, 1)?).with(Relu6), 32);
    for [factor, to, blocks, first_stride] in STAGES {
        for block in 0..blocks {
            let (wide, stride) = (factor * from, if block == 0 { first_stride } else { 1 });
            let mut branch = Sequential::new();
            if factor > 1 {
                branch = branch.with(unit(from, wide, 1, 1, 1)?).with(Relu6);
            }
            branch = branch.with(unit(wide, wide, 3, stride, wide)?).with(Relu6);
            branch = branch.with(unit(wide, to, 1, 1, 1)?);
            net = if block == 0 { net.with(branch) } else { net.with(Residual(branch)) };
            from = to;
        }
    }
    let net = net.with(unit(from, 1280, 1, 1, 1)?).with(Relu6).with(AdaptiveAvgPool2d::new(1));
    Ok(net
        .with(Flatten)
        .with(Dropout::new(if has_dropout { 0.2 } else { 0.0 })?)
        .with(Linear::new(1280, 1000)?))
}
