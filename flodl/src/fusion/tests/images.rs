//! Images get their channels last, and no user of theirs can tell.

use super::operators::{Function, case};
use super::{Case, H100, SMALL, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::Target;
use crate::{ConvOptions, DType, Device, Interpolation, Tensor};

/// An image, a kernel, one for a convolution by channel, and a vector.
const SHAPES: &[&[usize]] = &[&[3, 8, 6, 4], &[8, 8, 3, 3], &[8, 1, 3, 3], &[8]];

fn convolve(x: &Tensor, all: &[Tensor]) -> Result<Tensor> {
    x.conv2d(&(&all[1] * 0.1)?, Some(&all[3]), ConvOptions::default().padding(1))
}

/// Each goes between two convolutions, with whether the images must be copied for it.
const BETWEEN: &[(&str, Function, bool)] = &[
    ("a norm", |all| all[0].group_norm(2, Some(&all[3]), Some(&all[3]), 1e-5)?.silu(), false),
    ("a gate", |all| &all[0] * all[0].mean([2, 3])?.sigmoid()?.view(&[3, 8, 1, 1])?, false),
    ("a write", |all| all[0].narrow(2, 1, 3)?.mul_(2).map(|()| all[0].clone()), false),
    (
        "pieces",
        |all| {
            let coarse = all[0].narrow(1, 2, 4)?.avg_pool2d(2)?;
            let fine = coarse.interpolate(&[6, 4], Interpolation::Nearest, false)?;
            Tensor::cat(&[&fine, &all[0].narrow(1, 0, 4)?], 1)
        },
        false,
    ),
    (
        "groups",
        |all| all[0].conv2d(&(&all[2] * 0.3)?, Some(&all[3]), ConvOptions::default().groups(8)),
        false,
    ),
    ("a flat view", |all| all[0].flatten(1, 3)?.softmax(1)?.view(&[3, 8, 6, 4]), true),
    ("an operator of libtorch", |all| all[0].flip(&[3]), true),
];

fn cases(device: Device, target: Target) -> Result<Vec<Case>> {
    let each = BETWEEN.iter().map(|&(name, between, _)| {
        case(name, SHAPES, DType::F32, device, target, move |all| {
            let hidden = convolve(&all[0].tanh()?, all)?;
            convolve(&between(&[&[hidden], &all[1..]].concat())?, all)?.tanh()
        })
    });
    each.collect()
}

/// For each image of each convolution, whether its channels are neighbours.
fn layouts(case: &Case) -> Vec<bool> {
    let calls = case.fused.program.nodes.iter().filter_map(|node| node.as_call());
    let tensors = calls.filter(|call| call.stem().contains("conv")).flat_map(|call| call.tensors());
    let images = tensors.filter(|tensor| matches!(tensor.sizes(), [3, 8, _, _]));
    images.map(|image| image.form.layout.strides[1] == 1).collect()
}

on_each_device! {
    fn convolutions_get_their_channels_last(device) {
        let all = cases(device, SMALL)?;
        run(&all)?;
        for (case, (.., copies)) in all.iter().zip(BETWEEN) {
            assert!(layouts(case).len() >= 12 && !layouts(case).contains(&false), "{}", case.name);
            let copying = case.fused.program.nodes.iter().filter(|node| node.operators.contains(&"channels_last"));
            assert_eq!(copying.count() > 0, *copies, "{}: {}", case.name, case.fused);
        }
        // On a GPU, the convolutions round to TF32.
        assert_within(&all, if device.is_cuda() { 5e-3 } else { 1e-5 })
    }
}

#[test]
fn without_tensor_cores_or_with_exact_results_they_stay_as_they_are() -> Result<()> {
    for target in [Target { convolves_in_tf32: false, ..H100 }, Target { is_exact: true, ..H100 }] {
        assert!(!cases(Device::Cpu, target)?.iter().flat_map(layouts).any(|is_last| is_last));
    }
    Ok(())
}
