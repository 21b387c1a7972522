//! libtorch has kernels of their own for images with their channels last. They must agree with the plain ones.

use flodl::Interpolation::{Cubic, Linear, Nearest};
use flodl::prelude::*;
use flodl::testing::{assert_close_within, test_device};
use flodl::{BatchNormOptions, ConvOptions, MemoryFormat, Pad, PoolOptions};

type Operation = fn(&Tensor) -> Result<Tensor>;

fn filters(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().product::<usize>();
    Tensor::arange(0, count, 1, x.options())?.sin()?.view(shape)
}

const OPERATIONS: &[Operation] = &[
    |x| x.avg_pool2d(PoolOptions::new(3).stride(1).padding(1)),
    |x| x.avg_pool2d(PoolOptions::new([2, 5]).stride([3, 2]).padding([0, 2]).ceil_mode(true)),
    |x| x.avg_pool2d(2),
    |x| x.max_pool2d(PoolOptions::new(5).stride(2).padding(2).ceil_mode(true)),
    |x| x.adaptive_avg_pool2d([4, 3]),
    |x| x.adaptive_max_pool2d([4, 3]),
    |x| x.interpolate(&[18, 40], Nearest, false),
    |x| x.interpolate(&[13, 7], Linear, false),
    |x| x.interpolate(&[13, 7], Cubic, true),
    |x| x.interpolate_antialiased(&[4, 7], Linear, false),
    |x| x.pad(&[2, 1, 0, 3], Pad::Reflect),
    |x| x.pad(&[2, 1, 0, 3], Pad::Replicate),
    |x| x.pixel_shuffle(2),
    |x| x.group_norm(4, None, None, 1e-5),
    |x| x.batch_norm(true, BatchNormOptions::default()),
    |x| x.log_softmax(1),
    |x| x.conv2d(&filters(x, &[8, 16, 3, 3])?, None, ConvOptions::default().padding(1).stride(2)),
    |x| x.conv2d(&filters(x, &[16, 1, 3, 3])?, None, ConvOptions::default().padding(1).groups(16)),
];

#[test]
fn channels_last_changes_no_result_and_no_gradient() -> Result<()> {
    let images = Tensor::randn(&[2, 16, 9, 20], DType::F64.into())?;
    for operation in OPERATIONS {
        let run = |device, format| -> Result<[Tensor; 2]> {
            let x = images.to(device)?.to_format(format)?.detach()?.with_grad()?;
            let y = operation(&x)?;
            (&y * filters(&y, &y.shape())?)?.sum(..)?.backward()?;
            Ok([y.to(Device::Cpu)?, x.grad().expect("it is a leaf").to(Device::Cpu)?])
        };
        let expected = run(Device::Cpu, MemoryFormat::Contiguous)?;
        for (found, expected) in
            run(test_device(), MemoryFormat::ChannelsLast)?.iter().zip(&expected)
        {
            assert_close_within(found, expected, 1e-9, 1e-9);
        }
    }
    Ok(())
}
