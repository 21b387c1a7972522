//! Products with a loop as their epilogue.

use super::operators::{self, Function, case, functions};
use super::{Case, H100, SMALL, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::program::Work;
use crate::fusion::{Code, Target};
use crate::{BatchNormOptions, ConvOptions, DType, Device, MemoryFormat, Tensor, cuda};

/// Of an input, a weight, a bias, and a tensor with the shape of their product.
fn linear(all: &[Tensor]) -> Result<Tensor> {
    (&all[0] * 0.125)?.linear(&all[1], Some(&all[2]))
}

macro_rules! layers {
    (|$all:ident| $($body:expr;)*) => { &[$((stringify!($body), |$all| $body)),*] };
}

const LAYERS: &[(&str, Function)] = layers! { |x|
    linear(x)?.gelu_tanh()?.matmul(&x[1]);
    (linear(x)?.relu()? + &x[3])?.matmul(&x[1]);
    (linear(x)?.silu()? * x[0].linear(&x[1].cos()?, None)?)?.matmul(&x[1]);
    linear(x)?.to_dtype(DType::F32)?.tanh()?.mean(0);
    x[3].transpose(0, 1)?.matmul(&(&x[0] * 0.125)?)?.sin();
    linear(x)?.reshape(&[2, x[3].size(0)? / 2, x[3].size(1)? / 8, 8])?.transpose(1, 2)?.tanh()?.contiguous();
};

const WHOLE_ROWS: &[(&str, Function)] = layers! { |x|
    (linear(x)? + &x[3])?.layer_norm(&x[2].shape(), Some(&x[2]), None, 1e-5)?.matmul(&x[1]);
    linear(x)?.softmax(1)?.cumsum(1);
};

fn products(code: &Code) -> usize {
    code.program.nodes.iter().filter(|node| matches!(node.work, Work::Product(_))).count()
}

/// None on a GPU for which no products or attention are generated.
pub(super) fn target(device: Device) -> Result<Option<Target>> {
    let has_wgmma = !device.is_cuda() || cuda::properties(device)?.compute_capability == (9, 0);
    Ok(has_wgmma.then_some(SMALL))
}

/// Each case takes the alternative at this place.
fn fused(
    layers: &[(&str, Function)],
    [rows, depth, columns]: [usize; 3],
    dtype: DType,
    device: Device,
    place: usize,
) -> Result<Vec<Case>> {
    let shapes: &[&[usize]] = &[&[rows, depth], &[columns, depth], &[columns], &[rows, columns]];
    let each = layers.iter().map(|(name, layer)| {
        let case = case(name, shapes, dtype, device, SMALL, *layer)?;
        Ok(Case { fused: case.traced.fuse_products(SMALL, place), ..case })
    });
    each.collect()
}

fn check(cases: &[Case]) -> Result<()> {
    for case in cases {
        assert!(products(&case.fused) > 0, "{}: {}", case.name, case.fused);
    }
    run(cases)?;
    assert_within(cases, 2e-2)
}

/// Two 1 × 1 convolutions, each with a batch norm.
fn bottleneck(device: Device) -> Result<Case> {
    let shapes: &[&[usize]] = &[&[3, 16, 7, 9], &[72, 16, 1, 1], &[16, 72, 1, 1]];
    let case = case("bottleneck", shapes, DType::BF16, device, SMALL, |all| {
        let unit = |x: &Tensor, weight| {
            x.conv2d(weight, None, ConvOptions::default())?
                .batch_norm(true, BatchNormOptions::default())
        };
        let x = all[0].to_format(MemoryFormat::ChannelsLast)?;
        unit(&unit(&x, &all[1])?.tanh()?, &all[2])? + x
    })?;
    Ok(Case { fused: case.traced.fuse_products(SMALL, 1), ..case })
}

on_each_device! {
    fn activations_gates_residuals_and_their_gradients(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let mut all = fused(LAYERS, [300, 24, 40], DType::BF16, device, 1)?;
        all.extend(fused(&LAYERS[..2], [130, 264, 136], DType::F16, device, 1)?);
        all.extend(fused(&LAYERS[..2], [130, 72, 264], DType::BF16, device, 2)?);
        if device.is_cuda() {
            for place in [1, 2] {
                all.extend(fused(LAYERS, [2600, 328, 520], DType::BF16, device, place)?);
            }
        }
        check(&all)
    }

    fn a_row_that_fits_in_a_tile_can_be_reduced(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let mut all = fused(WHOLE_ROWS, [140, 16, 48], DType::F16, device, 1)?;
        all.extend(fused(WHOLE_ROWS, [130, 8, 200], DType::F16, device, 1)?);
        check(&all)
    }

    fn a_gated_layer_for_one_token_is_two_kernels(device) {
        let shapes: &[&[usize]] = &[&[1, 96], &[200, 96], &[200, 96], &[96, 200], &[96]];
        let layer = |dtype| case("", shapes, dtype, device, H100, |x| {
            crate::no_grad(|| {
                let hidden = (x[0].linear(&x[1], None)?.silu()? * x[0].linear(&x[2], None)?)?;
                hidden.linear(&x[3], Some(&x[4]))? + &x[0]
            })
        });
        let all = [layer(DType::BF16)?, layer(DType::F32)?];
        assert!(all.iter().all(|case| case.fused.program.nodes.len() == 2), "{}", all[0].fused);
        operators::check(&all, &[])
    }

    fn on_other_cards_cublas_takes_a_gelu_whose_input_is_not_kept(device) {
        const GELUS: &[(&str, Function)] = layers! { |x|
            crate::no_grad(|| linear(x)?.gelu_tanh());
            crate::no_grad(|| linear(x)?.gelu());
            linear(x)?.gelu_tanh();
        };
        let mut all = fused(GELUS, [64, 32, 48], DType::BF16, device, 1)?;
        for case in &mut all {
            case.fused = case.traced.fuse_products(Target { has_wgmma: false, ..SMALL }, 1);
        }
        let is_joined = |case: &Case| case.calls().contains(&"_addmm_activation");
        assert_eq!(Vec::from_iter(all.iter().map(is_joined)), [true, false, false]);
        run(&all)?;
        assert_within(&all, 2e-2)
    }

    fn a_batch_norm_gets_its_statistics_from_a_small_convolution(device) {
        let Some(_) = target(device)? else { return Ok(()) };
        let all = [bottleneck(device)?];
        assert!(products(&all[0].fused) >= 3 && !all[0].calls().contains(&"convolution"), "{}", all[0].fused);
        check(&all)
    }
}

#[test]
fn a_loop_that_changes_a_factor_or_reads_only_some_of_the_result_stays_apart() -> Result<()> {
    const APART: &[(&str, Function)] = functions! { |x, y|
        x.detach().and_then(|x| x.add_(x.matmul(&y.detach()?)?).map(|()| x));
        x.detach()?.matmul(&y.detach()?)?.narrow(1, 8, 8)?.tanh();
        x.detach()?.matmul(&y.detach()?).and_then(|own| own.narrow(0, 0, 1)? + own);
    };
    for (name, function) in APART {
        let case =
            case(name, &[&[256, 16], &[16, 16]], DType::BF16, Device::Cpu, SMALL, *function)?;
        assert_eq!(products(&case.traced.fuse_products(SMALL, 1)), 0, "{name}");
    }
    Ok(())
}

#[test]
fn other_cards_and_exact_results_leave_products_to_libtorch() -> Result<()> {
    let case = &fused(&LAYERS[..1], [256, 16, 16], DType::BF16, Device::Cpu, 1)?[0];
    assert!(products(&case.fused) > 0);
    for target in [Target { has_wgmma: false, ..SMALL }, Target { is_exact: true, ..SMALL }] {
        assert_eq!(products(&case.traced.fuse_products(target, 1)), 0);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn each_tiling_compiles() -> Result<()> {
    let mut all = vec![bottleneck(Device::Cpu)?];
    all.extend(fused(&LAYERS[..1], [256, 256, 256], DType::BF16, Device::Cpu, 1)?);
    all.extend(fused(WHOLE_ROWS, [130, 8, 128], DType::F16, Device::Cpu, 1)?);
    let kernels = all.iter().flat_map(|case| case.fused.kernels());
    kernels
        .filter(|kernel| !kernel.maps.is_empty())
        .try_for_each(|kernel| kernel.builder().check((9, 0)))
}
