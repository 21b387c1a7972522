//! What networks do with each pixel of an image: resampling, padding, and choosing among its classes.

use super::operators::{Function, case, cases, check, functions, labels};
use super::{Case, H100, SMALL, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::Target;
use crate::nn::{CrossEntropyLoss, Reduction, cross_entropy};
use crate::raw::aten;
use crate::{
    ConvOptions, DType, Device, ErrorKind, Interpolation, MemoryFormat, Pad, PoolOptions, Tensor,
};

const IMAGES: &[usize] = &[2, 8, 9, 20];

fn resized(x: &Tensor, size: &[usize], align_corners: bool) -> Result<Tensor> {
    x.interpolate(size, Interpolation::Linear, align_corners)
}

const RESAMPLING: &[(&str, Function)] = functions! { |x, y|
    resized(x, &[18, 40], false);
    resized(x, &[31, 20], true);
    resized(x, &[4, 7], false);
    resized(x, &[1, 3], true);
    resized(&x.narrow(2, 0, 1)?.narrow(3, 3, 2)?, &[19, 45], false);
    aten!("upsample_bilinear2d", x, &[13_isize, 14][..], false, 1.5, 0.7);
    x.avg_pool2d(PoolOptions::new(3).stride(1).padding(1));
    x.avg_pool2d(PoolOptions::new([2, 5]).stride([3, 2]).padding([0, 2]).ceil_mode(true));
    aten!("avg_pool2d", x, &[4_isize][..], &[3_isize][..], &[2_isize][..], true, false);
    x.avg_pool2d([9, 4]);
    x.adaptive_avg_pool2d([2, 6]);
    x.adaptive_avg_pool2d([12, 1]);
    x.interpolate(&[9, 80], Interpolation::Nearest, false);
    x.pixel_shuffle(2)?.tanh()?.narrow(2, 0, 16)?.pixel_unshuffle(4);
    x.pad(&[3, 1, 0, 2], Pad::Reflect);
};

const OTHER_RANKS: &[(&str, Function)] = functions! { |x, y|
    resized(&x.select(2, 0)?, &[47], false);
    resized(&x.view(&[2, 2, 4, 9, 20])?, &[7, 9, 11], true);
    x.view(&[2, 2, 4, 9, 20])?.max_pool3d(2);
    x.view(&[2, 2, 4, 9, 20])?.max_pool3d(PoolOptions::new([1, 3, 3]).stride([1, 2, 2]).padding([0, 1, 1]));
    x.view(&[2, 2, 4, 9, 20])?.avg_pool3d(PoolOptions::new(3).stride([1, 2, 3]).padding(1))?.adaptive_avg_pool3d([3, 2, 4]);
    x.select(2, 0)?.pad(&[0, 18], Pad::Reflect);
};

fn labels_of_pixels(x: &Tensor) -> Result<Tensor> {
    labels(&x.select(1, 0)?, x.shape()[1])
}

/// Rounding to whole numbers makes ties.
const CHOOSING: &[(&str, Function)] = functions! { |x, y|
    x.softmax(1)?.log_softmax(2);
    x.logsumexp(1);
    CrossEntropyLoss::default().ignore_index(-1).forward(x, &labels_of_pixels(x)?);
    CrossEntropyLoss::default().ignore_index(-1).weight(Some(&y.detach()?.exp()?)).forward(x, &labels_of_pixels(x)?);
    CrossEntropyLoss::default().ignore_index(-1).reduction(Reduction::None).forward(x, &labels_of_pixels(x)?);
    CrossEntropyLoss::default().ignore_index(-1).weight(Some(&y.detach()?.exp()?)).forward(&x.sum([2, 3])?, &labels(&x.mean([1, 2, 3])?, 8)?);
    (x + (x.floor()? - x)?.detach()?)?.max(1).map(|(most, _)| most);
    x.floor()?.min_keepdim(-1)?.1.to_dtype(x.dtype());
    x.detach()?.log()?.max(1)?.1.to_dtype(x.dtype());
    (x + x.zeros_like()?.masked_fill(&x.gt(2)?, f64::NAN)?)?.adaptive_max_pool2d(1);
    (x + (x.floor()? - x)?.detach()?)?.adaptive_max_pool2d(1);
};

fn with_channels_last(
    functions: &[(&str, Function)],
    dtype: DType,
    device: Device,
) -> Result<Vec<Case>> {
    let each = functions.iter().map(|&(name, function)| {
        case(name, &[IMAGES, &[8]], dtype, device, SMALL, move |all| {
            function(&[all[0].to_format(MemoryFormat::ChannelsLast)?, all[1].clone()])
        })
    });
    each.collect()
}

on_each_device! {
    fn images_are_resampled_in_either_layout(device) {
        let mut all = cases(&[RESAMPLING, OTHER_RANKS].concat(), &[IMAGES, &[]], &[DType::F64], device, H100)?;
        all.extend(with_channels_last(RESAMPLING, DType::F32, device)?);
        all.extend(with_channels_last(&RESAMPLING[6..9], DType::BF16, device)?);
        check(&all, &[])
    }

    fn classes_are_chosen_along_any_axis(device) {
        let mut all = cases(CHOOSING, &[IMAGES, &[8]], &[DType::F64], device, H100)?;
        all.extend(with_channels_last(CHOOSING, DType::F32, device)?);
        check(&all, &[])
    }

    fn an_infinity_reaches_only_the_windows_that_hold_it(device) {
        let pooled = case("pooling", &[IMAGES], DType::F32, device, H100, |x| {
            let x = x[0].detach()?;
            x.masked_fill(&x.gt(2)?, f64::INFINITY)?.avg_pool2d(PoolOptions::new(3).stride(2).padding(1))
        })?;
        check(&[pooled], &[])
    }

    fn one_axis_shrinks_before_another_grows(device) {
        let pooled = case("pooling", &[&[1, 1, 1, 300]], DType::F32, device, H100, |x| x[0].adaptive_avg_pool2d([300, 1]))?;
        assert!(pooled.fused.program.buffers.iter().all(|buffer| buffer.bytes <= 4 * 300), "{}", pooled.fused);
        check(&[pooled], &[])
    }

    fn a_segmentation_head_keeps_its_channels_last(device) {
        let target = Target { tf32_channels: 1, ..SMALL };
        let head = [case("head", &[IMAGES, &[8, 8, 1, 1]], DType::F32, device, target, |x| {
            let scores = x[0].tanh()?.conv2d(&(&x[1] * 0.1)?, None, ConvOptions::default())?;
            cross_entropy(&resized(&scores, &[18, 40], false)?, &Tensor::ones(&[2, 18, 40], x[0].options().dtype(DType::I64))?)
        })?];
        run(&head)?;
        let nodes = &head[0].fused.program.nodes;
        assert!(!nodes.iter().any(|node| node.operators.contains(&"channels_last")), "{}", head[0].fused);
        assert!(head[0].calls().iter().all(|call| call.contains("conv")));
        // On a GPU, the convolution rounds to TF32.
        assert_within(&head, if device.is_cuda() { 5e-3 } else { 1e-5 })
    }
}

#[test]
fn a_label_out_of_range_is_a_fault_before_its_weight_is_read() -> Result<()> {
    let (scores, weights) = (
        Tensor::zeros(&[1, 3, 2, 2], Default::default())?,
        Tensor::ones(&[3], Default::default())?,
    );
    let labels = Tensor::zeros(&[1, 2, 2], DType::I64.into())?;
    let kept = labels.clone();
    let loss = move || CrossEntropyLoss::default().weight(Some(&weights)).forward(&scores, &labels);
    let cases = [Case::new("loss", Device::Cpu, H100, move || Ok(vec![loss()?]))?];
    kept.fill_(3)?;
    assert_eq!(run(&cases).unwrap_err().kind(), ErrorKind::DeviceFault);
    Ok(())
}
