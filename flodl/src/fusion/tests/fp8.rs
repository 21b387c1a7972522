//! Casts to and from 8-bit floats, and the layers that use them.

use super::operators::{case, check};
use super::{Case, H100, SMALL, assert_within, on_each_device, run};
use crate::compile::testing::trace;
use crate::error::Result;
use crate::fusion::Target;
use crate::nn::RotaryEmbedding;
use crate::nn::eight_bits::in_eight_bits;
use crate::{DType, Device, Tensor};

const DTYPES: [DType; 2] = [DType::F8E4M3, DType::F8E5M2];

/// Two layers with a gate between them. They are small, since 8 bits are very slow on some CPUs.
fn gated(device: Device) -> Result<Case> {
    let shapes: &[&[usize]] = &[&[256, 64], &[128, 64], &[128, 64], &[64, 128]];
    let linear = |x: &Tensor, weight: &Tensor| in_eight_bits(x, weight, None, DType::BF16);
    let target = Target { launch_bytes: 1 << 12, ..H100 };
    case("gated", shapes, DType::F32, device, target, move |all| {
        let x = (&all[0] / 8)?.to_dtype(DType::BF16)?;
        linear(&(linear(&x, &all[1])?.silu()? * linear(&x, &all[2])?)?, &all[3])
    })
}

on_each_device! {
    fn every_half_is_cast_as_libtorch_casts_it(device) {
        let halves = Vec::from_iter((0..=u16::MAX).map(|bits| half::f16::from_bits(bits).to_f32()));
        let near = halves.iter().flat_map(|half| [*half, half.next_up(), half.next_down(), half * 1e30]);
        let x = Tensor::from_slice(&Vec::from_iter(near), &[4 << 16])?.to(device)?;
        let cases = DTYPES.map(|dtype| {
            let x = x.clone();
            Case::new("", device, H100, move || {
                let narrow = x.to_dtype(dtype)?;
                Ok(vec![narrow.narrow(0, 1, 3 << 16)?.to_dtype(DType::F32)?, narrow])
            })
        });
        let cases = cases.into_iter().collect::<Result<Vec<_>>>()?;
        assert!(cases.iter().all(|case| case.calls().is_empty()));
        run(&cases)?;
        assert_within(&cases, 0.0)
    }

    fn bytes_are_transposed_eight_at_a_time(device) {
        let turned = |shape: &[usize], offset| case("", &[shape], DType::BF16, device, SMALL, move |x| {
            let part = x[0].detach()?.narrow(-1, offset, 40)?;
            (part * 3)?.to_dtype(DType::F8E4M3)?.transpose(-1, -2)?.contiguous()
        });
        let all = [turned(&[520, 40], 0)?, turned(&[3, 48, 43], 3)?, turned(&[36, 40], 0)?];
        let is_stacked = |case: &Case| case.fused.kernels().iter().any(|kernel| kernel.source.contains("c0[e]"));
        assert_eq!(all.each_ref().map(is_stacked), [true, true, false]);
        check(&all, &[])
    }

    fn each_matrix_is_cast_once_and_its_largest_element_is_found_as_it_is_made(device) {
        if device.is_cuda() && crate::cuda::properties(device)?.compute_capability < (8, 9) {
            return Ok(());
        }
        let all = [gated(device)?];
        assert_eq!(all[0].calls(), ["_scaled_mm"; 9], "{}", all[0].fused);
        let with = |names: &[&str]| {
            let nodes = all[0].fused.program.nodes.iter();
            nodes.filter(|node| names.iter().all(|name| node.operators.contains(name))).count()
        };
        assert!(with(&["silu", "amax"]) > 0 && with(&["silu_backward", "amax"]) > 0, "{}", all[0].fused);
        let pointers = all[0].fused.launches.values().flat_map(|launch| &launch.pointers);
        let bytes = Vec::from_iter(pointers.filter(|pointer| DTYPES.contains(&pointer.dtype)));
        // Both layouts of two inputs, three weights and three gradients.
        assert_eq!((bytes.len(), bytes.iter().all(|pointer| pointer.writes)), (16, true), "{}", all[0].fused);
        run(&all)?;
        assert_within(&all, 0.03)
    }
}

#[test]
fn a_large_input_of_three_layers_is_cast_once() -> Result<()> {
    let x = Tensor::zeros(&[1 << 17, 16], DType::BF16.into())?;
    let weights = [(); 3].map(|()| Tensor::zeros(&[16, 16], DType::F32.into())?.with_grad());
    let weights = weights.into_iter().collect::<Result<Vec<_>>>()?;
    let project = |weight| in_eight_bits(&x, weight, None, DType::BF16);
    let step = || {
        let [a, b, c] = [0, 1, 2].map(|at| project(&weights[at]));
        ((a? * b?)? * c?)?.sum(..)?.backward()
    };
    let code = trace(Device::Cpu, step)?.1.fuse(H100);
    let factors =
        code.program.calls().filter_map(|call| Some(call.arg("self")?.as_tensor()?.buffer));
    let factors = Vec::from_iter(factors.take(3));
    assert_eq!(factors, [factors[0]; 3], "{code}");
    Ok(())
}

#[test]
fn the_halves_of_a_rotary_gradient_are_cast_together() -> Result<()> {
    let (rotary, target) = (RotaryEmbedding::new(64)?, Target { launch_bytes: 1 << 10, ..H100 });
    let case = case("", &[&[128, 16], &[256, 16]], DType::BF16, Device::Cpu, target, move |all| {
        let heads = in_eight_bits(&all[0], &all[1], None, DType::BF16)?.reshape(&[2, 64, 4, 64])?;
        rotary.forward(&heads.transpose(1, 2)?)
    })?;
    let pointers = case.fused.launches.values().flat_map(|launch| &launch.pointers);
    // One for each layout.
    assert_eq!(pointers.filter(|own| own.dtype == DType::F8E5M2).count(), 2, "{}", case.fused);
    Ok(())
}
