//! Tensors get better layouts, and no user of theirs can tell.

use super::operators::{Function, case, check};
use super::{Case, H100, SITE, SMALL, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::Target;
use crate::nn::{Reduction, blocks};
use crate::{ConvOptions, DType, Device, Interpolation, Tensor, no_grad};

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
    ("an operator of libtorch", |all| all[0].atan(), true),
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
    let images = tensors.filter(|tensor| matches!(tensor.sizes(), [3, 8, ..]));
    images.map(|image| image.form.layout.strides[1] == 1).collect()
}

on_each_device! {
    fn convolutions_get_their_channels_last(device) {
        let all = cases(device, Target { tf32_channels: 1, ..SMALL })?;
        run(&all)?;
        for (case, (.., copies)) in all.iter().zip(BETWEEN) {
            assert!(layouts(case).len() >= 12 && !layouts(case).contains(&false), "{}", case.name);
            let copying = case.fused.program.nodes.iter().filter(|node| node.operators.contains(&"channels_last"));
            assert_eq!(copying.count() > 0, *copies, "{}: {}", case.name, case.fused);
        }
        // On a GPU, the convolutions round to TF32.
        assert_within(&all, if device.is_cuda() { 5e-3 } else { 1e-5 })
    }

    fn so_do_those_of_sequences_and_of_volumes(device) {
        let of_sequences = |all: &[Tensor]| {
            let options = ConvOptions::default().padding(2).dilation(2);
            let hidden = all[0].tanh()?.conv1d(&(&all[1] * 0.1)?, Some(&all[2]), options)?.gelu()?;
            hidden.conv_transpose1d(&(&all[1] * 0.1)?, None, ConvOptions::default().stride(2), 1)?.tanh()
        };
        let of_volumes = |all: &[Tensor]| {
            let convolve = |x: Tensor| x.conv3d(&(&all[1] * 0.1)?, Some(&all[2]), ConvOptions::default().padding(1));
            convolve(convolve(all[0].tanh()?)?.interpolate(&[2, 5, 6], Interpolation::Linear, false)?)?.tanh()
        };
        let all = [
            case("sequences", &[&[3, 8, 11], &[8, 8, 3], &[8]], DType::BF16, device, SMALL, of_sequences)?,
            case("volumes", &[&[3, 8, 4, 6, 4], &[8, 8, 3, 3, 3], &[8]], DType::BF16, device, SMALL, of_volumes)?,
        ];
        for case in &all {
            assert!(layouts(case).len() >= 12 && !layouts(case).contains(&false), "{}", case.name);
            assert!(!case.fused.program.nodes.iter().any(|node| node.operators.contains(&"channels_last")), "{}", case.fused);
        }
        check(&all, &["convolution", "convolution_backward"])
    }

    fn groups_of_an_odd_width_become_one_dense_convolution(device) {
        let convolve = |all: &[Tensor]| {
            let options = ConvOptions::default().padding(1).stride(2).groups(3);
            all[0].tanh()?.conv2d(&(&all[1] * 0.1)?, Some(&all[2]), options)?.tanh()
        };
        let all = [6, 4].map(|width| {
            let shapes: &[&[usize]] = &[&[2, 3 * width, 6, 8], &[15, width, 3, 3], &[15]];
            case("", shapes, DType::BF16, device, SMALL, convolve)
        });
        let all = all.into_iter().collect::<Result<Vec<_>>>()?;
        let groups = |case: &Case| {
            Vec::from_iter(case.fused.program.calls().filter_map(|call| call.arg("groups")?.as_number()))
        };
        assert_eq!([groups(&all[0]), groups(&all[1])], [[1.into(); 3], [3.into(); 3]]);
        check(&all, &["convolution", "convolution_backward"])
    }

    fn a_depthwise_gradient_is_a_forward_convolution_unless_it_has_a_stride(device) {
        let options = ConvOptions::default().groups(8);
        let all = [options.padding([1, 2]), options.padding([3, 0]).dilation([2, 1]), options.stride(2)].map(|options| {
            case("", &[&[2, 8, 9, 10], &[8, 1, 3, 5], &[8]], DType::BF16, device, SMALL, move |all| {
                all[0].tanh()?.conv2d(&(&all[1] * 0.2)?, Some(&all[2]), options)?.tanh()
            })
        });
        let all = all.into_iter().collect::<Result<Vec<_>>>()?;
        let forward = |case: &Case| case.calls().iter().filter(|&&call| call == "convolution").count();
        assert_eq!(Vec::from_iter(all.iter().map(forward)), [2, 2, 1]);
        check(&all, &["convolution", "convolution_backward"])
    }

    fn a_first_convolution_takes_several_pixels_as_one(device) {
        // The input's and the weight's shapes, the stride, the padding, and the channels of a wide pixel.
        let stems = [
            ([2, 3, 15, 16], [8, 3, 7, 7], 2, 3, 64),
            ([2, 3, 9, 23], [16, 3, 3, 3], 2, 1, 64),
            ([2, 3, 32, 35], [8, 3, 16, 16], 16, 0, 768),
            ([2, 2, 9, 16], [8, 2, 4, 4], 4, 0, 128),
            ([2, 1, 8, 13], [8, 1, 2, 5], 3, 2, 96),
            ([2, 3, 8, 16], [8, 3, 3, 3], 1, 1, 32),
            ([2, 5, 8, 16], [8, 5, 3, 3], 2, 1, 5),
            ([2, 2, 3, 90], [8, 2, 1, 41], 1, 0, 2),
        ];
        let all = stems.map(|(input, weight, stride, padding, _)| {
            let options = ConvOptions::default().stride([stride; 2]).padding([padding; 2]);
            case("stem", &[&input, &weight, &weight[..1]], DType::BF16, device, SMALL, move |all| {
                // One of them needs the input's gradient too.
                let x = if stride == 4 { all[0].clone() } else { all[0].detach()? };
                (x * 0.125)?.conv2d(&all[1], Some(&all[2]), options)?.tanh()
            })
        });
        let all = all.into_iter().collect::<Result<Vec<_>>>()?;
        for (case, (.., channels)) in all.iter().zip(stems) {
            let with_weights = case.fused.program.calls().filter(|call| call.stem() == "convolution" || call.results[1].is_some());
            let found = with_weights.filter_map(|call| Some(call.arg("input")?.as_tensor()?.sizes()[1]));
            assert_eq!(Vec::from_iter(found), [channels; 2], "{}", case.name);
        }
        check(&all, &["convolution", "convolution_backward"])
    }

    fn a_transposition_does_not_reach_the_norms_after_it(device) {
        let all = [case("", &[&[3, 16, 10], &[16, 16], &[16]], DType::F64, device, SMALL, |all| {
            let mut x = all[0].transpose(1, 2)?.sin()?;
            for _ in 0..2 {
                x = (&x + x.layer_norm(&[16], Some(&all[2]), Some(&all[2]), 1e-5)?.matmul(&all[1])?)?;
            }
            x.mean(1)
        })?];
        check(&all, &["mm"])
    }

    fn norms_stay_fused_between_the_transpositions_of_an_mlp_mixer(device) {
        let all = [case("", &[&[3, 32, 24], &[24, 24], &[32, 32], &[32]], DType::F64, device, SMALL, |all| {
            let norm = |x: &Tensor| x.layer_norm(&[32], Some(&all[3]), Some(&all[3]), 1e-5);
            let mut x = all[0].sin()?.transpose(1, 2)?;
            for _ in 0..2 {
                x = (&x + norm(&x)?.transpose(1, 2)?.matmul(&all[1])?.transpose(1, 2)?)?;
                x = (&x + norm(&x)?.matmul(&all[2])?)?;
            }
            norm(&x)?.mean(1)
        })?];
        check(&all, &["mm"])
    }

    fn a_large_product_gets_rows_of_whole_loads(device) {
        let shapes: &[&[usize]] = &[&[400, 384], &[13, 384], &[13]];
        let classify = |all: &[Tensor]| (all[0].linear(&all[1], Some(&all[2]))? * 0.05)?.log_softmax(1);
        let all = [
            case("padded", shapes, DType::BF16, device, SMALL, classify)?,
            case("too small", shapes, DType::BF16, device, H100, classify)?,
            case("all three", &[&[1601, 1603], &[1605, 1601]], DType::BF16, device, SMALL, |all| {
                all[0].detach()?.transpose(0, 1)?.matmul(&all[1].detach()?.transpose(0, 1)?)
            })?,
        ];
        let is_aligned = |case: &Case| {
            let calls = case.fused.program.nodes.iter().filter_map(|node| node.as_call());
            let mut strides = calls.flat_map(|call| call.tensors()).flat_map(|tensor| &tensor.form.layout.strides);
            strides.all(|&stride| stride == 1 || stride % 8 == 0)
        };
        assert_eq!(all.each_ref().map(is_aligned), [true, false, true]);
        check(&all, &["mm", "addmm"])
    }
}

#[test]
fn with_few_channels_of_f32_or_with_exact_results_they_stay_as_they_are() -> Result<()> {
    for target in [H100, Target { tf32_channels: 1, is_exact: true, ..H100 }] {
        assert!(!cases(Device::Cpu, target)?.iter().flat_map(layouts).any(|is_last| is_last));
    }
    Ok(())
}

#[test]
fn padded_logits_are_still_the_only_tensor_of_their_size() -> Result<()> {
    let (samples, width, classes) = (768, 256, 1501);
    let labels = Tensor::zeros(&[samples], DType::I64.into())?;
    let shapes: &[&[usize]] = &[&[samples, width], &[classes, width]];
    let all = [case("", shapes, DType::BF16, Device::Cpu, SMALL, move |all| {
        let logits = (&all[0] * 0.05)?.linear(&all[1], None)?;
        blocks::cross_entropy(&logits, &labels, 64, Reduction::Mean, -1, SITE)
    })?];
    let program = &all[0].fused.program;
    let used = program.buffers.iter().zip(program.users()).filter(|(_, users)| !users.is_empty());
    let large =
        used.map(|(buffer, _)| buffer.bytes).filter(|&bytes| bytes >= 2 * samples * classes);
    assert_eq!(Vec::from_iter(large), [2 * samples * 1504], "{}", all[0].fused);
    check(&all, &["mm"])
}

#[test]
fn a_copy_for_a_convolution_does_not_stand_in_for_the_users() -> Result<()> {
    let target = Target { tf32_channels: 1, ..SMALL };
    let all = [case("", SHAPES, DType::F32, Device::Cpu, target, |all| {
        no_grad(|| {
            let (copy, hidden) = (all[0].copy()?, convolve(&all[0], all)?);
            copy.atan()? + hidden + all[0].copy()?.atan()?
        })
    })?];
    check(&all, &["convolution", "atan"])
}
