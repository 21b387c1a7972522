//! Each rule, forward and backward, and each shape of kernel.

use super::{Case, Dice, H100, SITE, SMALL, assert_faultless, assert_within, on_each_device, run};
use crate::error::Result;
use crate::fusion::Target;
use crate::fusion::kernel::Launch;
use crate::nn::{
    BceWithLogitsLoss, CrossEntropyLoss, HuberLoss, MseLoss, Reduction,
    binary_cross_entropy_with_logits, blocks, cross_entropy, mse_loss,
};
use crate::raw::aten;
use crate::{
    BatchNormOptions, DType, Device, ErrorKind, Interpolation, MemoryFormat, Pad, PoolOptions,
    Tensor,
};

pub type Function = fn(&[Tensor]) -> Result<Tensor>;

/// The function of random tensors with these shapes, and its gradients.
pub fn case(
    name: &str,
    shapes: &[&[usize]],
    dtype: DType,
    device: Device,
    target: Target,
    function: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
) -> Result<Case> {
    let mut dice = Dice::new(1);
    let inputs = shapes.iter().map(|shape| dice.tensor(shape, dtype, device)?.with_grad());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let result = function(&inputs)?;
    let weights = dice.tensor(&result.shape(), result.dtype(), device)?;
    Case::new(format!("{name} of {dtype}{shapes:?}"), device, target, move || {
        inputs.iter().for_each(Tensor::clear_grad);
        let result = function(&inputs)?;
        if result.requires_grad() {
            (&result * &weights)?.sum(..)?.backward()?;
        }
        Ok(inputs.iter().filter_map(Tensor::grad).chain([result]).collect())
    })
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 1e-5,
        DType::F16 => 3e-3,
        _ => 2e-2,
    }
}

/// Runs the cases, of which libtorch may keep only the operators in `left`.
pub fn check(cases: &[Case], left: &[&str]) -> Result<()> {
    run(cases)?;
    assert_faultless(cases, |case| match case.calls().iter().find(|call| !left.contains(call)) {
        Some(call) => Ok(Some(format!("{call} is left"))),
        None => case.fault(tolerance(case.results[0].dtype())),
    })
}

fn positive(x: &Tensor) -> Result<Tensor> {
    x.abs()? + 0.5
}

pub fn labels(x: &Tensor, classes: usize) -> Result<Tensor> {
    // From -1 up, so that some are ignored.
    ((x.detach()?.sigmoid()? * (classes as f64 + 0.5))?.to_dtype(DType::I64)? - 1)?
        .clamp_max(classes - 1)
}

macro_rules! functions {
    (|$x:ident, $y:ident| $($body:expr;)*) => {
        &[$((stringify!($body), |inputs| {
            #[allow(unused_variables)]
            let ($x, $y) = (&inputs[0], &inputs[1]);
            $body
        })),*]
    };
}
pub(super) use functions;

const POINTWISE: &[(&str, Function)] = functions! { |x, y|
    (((x + y)? - 0.5)? * (2 - y)?)? / 3;
    x / positive(y)?;
    aten!("sub.Tensor", x, y, 0.25);
    x.addcmul(x, y, 0.5)?.addcdiv(x, &positive(y)?, 0.25);
    x.lerp(y, 0.25)?.lerp(x, 0.75);
    x.pow(2)? + x.pow(3)?;
    positive(x)?.pow(0.5)? + (positive(y)?.pow(-1)? + positive(x)?.pow(1.7)?)?;
    positive(x)?.sqrt()? + (positive(x)?.rsqrt()? + positive(y)?.reciprocal()?)?;
    (x.sign()? + x.floor()?)? - y.ceil()?;
    x.exp()? + y.expm1()?;
    positive(x)?.log()? + positive(y)?.log1p()?;
    x.sin()? + y.cos()?;
    x.tanh()? + y.erf()?;
    x.maximum(y)? + x.minimum(&(-y)?)?;
    (x.clamp(-0.5, 0.75)? + x.clamp_min(0.25)?)? + y.clamp_max(0)?;
    x.relu()? + y.leaky_relu(0.125)?;
    x.hardtanh(-0.5, 1.0)? + (y * 12)?.softplus()?;
    (x * 30)?.sigmoid()? + y.silu()?;
    (x * 4)?.gelu()? + y.gelu_tanh()?;
    (x * 30)?.gelu_tanh();
    x.elu(0.5)? + y.selu()?;
    (x * 9)?.mish()? + y.threshold(0.25, 2.0)?;
    x.prelu(y)?.glu(-1);
    x.roll(-70, 1)?.tril(2)? + y.roll(0, 0)?.repeat(&[5, 1])?.triu(-1)?;
    x.repeat(&[2, 1, 3]);
    aten!("roll", x.sin()?, &[3_isize, -1, 130][..], &[-1_isize, 0, -1][..]);
    (Tensor::cat(&[&(-&x.narrow(1, 60, 4)?)?, &x.narrow(1, 0, 60)?], 1)? * y.sum(..)?)?.sum(..)? + x.cos()? + x.select(0, -1)?;
    HuberLoss::default().delta(0.5).forward(x, &y.expand_as(x)?)? + HuberLoss::default().reduction(Reduction::None).forward(x, &x.sin()?)?;
    binary_cross_entropy_with_logits(&(x * 40)?, &y.expand_as(x)?.detach()?.sigmoid()?);
    BceWithLogitsLoss::default().weight(Some(&y.detach()?)).pos_weight(Some(&y.detach()?.exp()?)).reduction(Reduction::None).forward(x, &x.detach()?.cos()?);
    x * Tensor::arange(7, -121, -2, x.options())?;
    x.pad(&[2, -3, 1, 0], Pad::Constant(0.5));
    Tensor::cat(&[&x.sin()?, &x.narrow(1, 64, 0)?], 1);
    MseLoss::default().reduction(Reduction::None).forward(x, &y.expand_as(x)?)? * mse_loss(&x.sin()?, x)?;
    x.masked_fill(&x.ge(y)?.logical_or(&x.le(-1)?)?, 3);
    x.ne(y)?.logical_and(&x.gt(0)?.logical_not()?)?.bitwise_not()?.where_cond(x, y);
    x.detach()?.log()?.isnan()?.to_dtype(DType::U8)?.eq(1)?.where_cond(x, y);
    x.detach()?.log()?.relu()?.maximum(&y.detach()?);
    (((x * 100)?.to_dtype(DType::I32)? * 3)? - 1)?.to_dtype(DType::I8)?.to_dtype(x.dtype());
    aten!("native_dropout_backward", x.detach()?, y.expand_as(x)?.gt(0)?, 1.25);
};

/// In `f64` these show whose sixth has only the digits of an `f32`.
const HARD: &[(&str, Function)] = functions! { |x, y|
    (x * 3)?.hardswish()? + (y * 3)?.hardsigmoid()?;
};

const REDUCING: &[(&str, Function)] = functions! { |x, y|
    x.sum(-1)? * x.mean(..)?;
    x.sum(0)? * y;
    x.amax(-1)?.sum(..)? + x.amin(0)?;
    (x + y)?.softmax(-1);
    x.norm_keepdim(2.0, -1)? * x.norm(1.0, 0)?;
    x.layer_norm(&y.shape(), Some(y), Some(&y.sin()?), 1e-5);
    x.rms_norm(&y.shape(), Some(y), 1e-5);
    CrossEntropyLoss::default().ignore_index(-1).forward(x, &labels(&x.select(1, 0)?, y.numel())?);
};

/// Their second reduction needs the first one's result.
const NESTED: &[(&str, Function)] = functions! { |x, y|
    (x + 30)?.var_keepdim(-1, 1)? * (x * y)?.std_keepdim(-1, 0)?;
    (x * 50)?.logsumexp(-1);
    x.logsumexp_keepdim(..);
    x.detach()?.masked_fill(&x.sum_keepdim(-1)?.gt(0)?, f64::NEG_INFINITY)?.logsumexp(-1);
};

/// Each is a transposition, with something on one side of it.
const TURNING: &[(&str, Function)] = functions! { |x, y|
    x.transpose(1, 2)?.contiguous();
    (x.permute(&[2, 1, 0])?.contiguous()? + x.transpose(0, 2)?)?.tanh();
    (x + y)?.transpose(1, 2)?.contiguous()?.sum([0, 1]);
    x.layer_norm(&y.shape(), Some(y), None, 1e-5)?.transpose(1, 2)?.contiguous()?.detach();
};

const CLASSES: &[(&str, Function)] = functions! { |x, y|
    cross_entropy(x, &labels(y, 5)?.clamp_min(0)?);
    cross_entropy(x, &x.softmax(1)?.detach()?);
    CrossEntropyLoss::default().ignore_index(-1).label_smoothing(0.1).forward(x, &labels(y, 5)?);
    CrossEntropyLoss::default().ignore_index(2).reduction(Reduction::Sum).forward(x, &labels(y, 5)?.clamp_min(0)?);
    CrossEntropyLoss::default().ignore_index(-1).reduction(Reduction::None).forward(x, &labels(y, 5)?);
    blocks::cross_entropy(x, &labels(y, 5)?, 8, Reduction::Mean, -1, SITE);
    blocks::cross_entropy(&x.sin()?, &labels(y, 5)?, 8, Reduction::None, -1, SITE);
};

fn batch_norm(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let (bias, mean, variance) = (y.cos()?, y.detach()?.sin()?, positive(&y.detach()?)?);
    let options =
        BatchNormOptions::default().affine(Some((y, &bias))).running(Some((&mean, &variance)));
    let of_channel = |vector: Result<Tensor>| vector?.view(&[y.numel(), 1, 1]);
    x.batch_norm(true, options)? + of_channel(&mean + &variance)?
}

const IMAGES: &[(&str, Function)] = functions! { |x, y|
    batch_norm(x, y);
    batch_norm(&x.to_format(MemoryFormat::ChannelsLast)?, y)?.relu();
    x.batch_norm(true, BatchNormOptions::default());
    crate::no_grad(|| x.batch_norm(false, BatchNormOptions::default().affine(Some((y, y))).running(Some((&y.sin()?, &positive(y)?)))));
    x.group_norm(4, Some(y), Some(&y.cos()?), 1e-5)?.silu();
    x.group_norm(1, None, None, 1e-5);
    x.group_norm(8, Some(y), None, 1e-5);
    x.sum([2, 3])?.group_norm(2, Some(y), Some(y), 1e-5);
    x.avg_pool2d([2, 3])?.interpolate(&[4, 6], Interpolation::Nearest, false);
    x.max_pool2d(2);
    x.to_format(MemoryFormat::ChannelsLast)?.relu()?.max_pool2d([2, 3]);
};

const OVERLAPPING: &[(&str, Function)] = functions! { |x, y|
    x.to_format(MemoryFormat::ChannelsLast)?.relu()?.max_pool2d(PoolOptions::new(3).stride(2).padding(1));
    x.max_pool2d(PoolOptions::new([3, 2]).stride(1).padding(1));
    x.max_pool2d(PoolOptions::new(2).stride([3, 2]).ceil_mode(true));
    x.max_pool2d(2);
};

pub fn cases(
    functions: &[(&str, Function)],
    shapes: &[&[usize]],
    dtypes: &[DType],
    device: Device,
    target: Target,
) -> Result<Vec<Case>> {
    let all =
        dtypes.iter().flat_map(|&dtype| functions.iter().map(move |function| (dtype, function)));
    all.map(|(dtype, &(name, function))| case(name, shapes, dtype, device, target, function))
        .collect()
}

on_each_device! {
    fn pointwise_operators(device) {
        let mut all = cases(POINTWISE, &[&[5, 64], &[64]], &[DType::F64, DType::BF16], device, H100)?;
        all.extend(cases(&POINTWISE[15..20], &[&[3, 7], &[3, 1]], &[DType::F32, DType::F16], device, H100)?);
        all.extend(cases(HARD, &[&[5, 64], &[64]], &[DType::F64, DType::F32], device, H100)?);
        check(&all, &[])
    }

    fn reductions_of_every_shape(device) {
        let mut all = cases(REDUCING, &[&[9, 96], &[96]], &[DType::BF16], device, H100)?;
        // Within a warp, one warp, several, a full block, too long to hold, and too many to go down alone.
        for [rows, length] in [[37, 5], [19, 264], [11, 1100], [3, 20_000], [2, 36_000], [1100, 6]] {
            all.extend(cases(REDUCING, &[&[rows, length], &[length]], &[DType::F32], device, SMALL)?);
        }
        check(&all, &[])
    }

    fn reductions_that_need_another(device) {
        check(&cases(NESTED, &[&[9, 96], &[96]], &[DType::F64, DType::F32], device, H100)?, &[])
    }

    fn transpositions_go_in_tiles(device) {
        let all = cases(TURNING, &[&[17, 21, 40], &[40]], &[DType::F64, DType::BF16], device, SMALL)?;
        for case in &all {
            let has_tiles = |launch: &Launch| ["% 2,", "% 8,"].iter().any(|lanes| launch.source.contains(&format!("threadIdx.x {lanes}")));
            assert!(case.fused.launches.values().any(has_tiles), "{}", case.name);
        }
        // The norm's rows would each write to sectors of their own.
        assert_eq!(all[3].fused.launches.len(), 2, "{}", all[3].fused);
        check(&all, &[])
    }

    fn what_reads_a_concatenation_joins_its_pieces(device) {
        let joined = |function: Function| case("", &[&[12, 40], &[12, 24]], DType::F32, device, SMALL, function);
        let all = [
            joined(|x| Tensor::cat(&[&x[0].detach()?.sin()?, &x[1].detach()?], 1)?.exp()?.sum(0))?,
            joined(|x| Tensor::cat(&[&x[0].detach()?.sin()?, &x[1].detach()?], 1)?.exp()?.sum(1))?,
        ];
        let traffic = |case: &Case| case.fused.program.nodes.iter().flat_map(|node| node.loops()).map(|body| body.traffic()).sum::<usize>();
        // The inputs and the sums; a sum across the pieces has to wait for them all.
        assert_eq!(all.each_ref().map(traffic), [4 * (12 * 64 + 64), 4 * (3 * 12 * 64 + 12)]);
        check(&all, &[])
    }

    fn losses_over_classes(device) {
        check(&cases(CLASSES, &[&[33, 5], &[33]], &[DType::F64], device, H100)?, &[])
    }

    fn operators_on_images(device) {
        let mut all = cases(IMAGES, &[&[3, 8, 4, 6], &[8]], &[DType::F64], device, H100)?;
        all.extend(cases(OVERLAPPING, &[&[2, 4, 8, 7], &[]], &[DType::F64], device, H100)?);
        all.extend(cases(&IMAGES[..2], &[&[9, 2, 32, 36], &[2]], &[DType::F32], device, SMALL)?);
        check(&all, &[])
    }

    fn a_bias_leaves_its_product_only_for_a_loop(device) {
        let product = |dtype, function: Function| case("", &[&[5, 8], &[8, 8], &[8]], dtype, device, H100, function);
        let all = [
            product(DType::F32, |x| x[0].linear(&x[1], Some(&x[2]))?.tanh())?,
            product(DType::F32, |x| x[0].linear(&x[1], Some(&x[2]))?.atan())?,
            product(DType::BF16, |x| x[0].linear(&x[1], Some(&x[2]))?.tanh())?,
        ];
        assert_eq!(all.each_ref().map(|case| case.calls().contains(&"addmm")), [false, true, true]);
        check(&all, &["mm", "addmm", "atan"])
    }

    fn memory_is_saved_on_indices_and_on_inputs_that_are_spent(device) {
        let pooling = case("pooling", &[&[1, 2, 192, 192]], DType::F32, device, H100, |x| x[0].max_pool2d(2)?.atan())?;
        let chain = case("chain", &[&[600, 512]], DType::F32, device, H100, |x| {
            x[0].detach()?.atan()?.log_softmax(1)?.atan()?.select(0, 0)?.copy()
        })?;
        let dtypes = |case: &Case| Vec::from_iter(case.fused.launches.values().flat_map(|launch| &launch.pointers).map(|at| at.dtype));
        assert!(dtypes(&pooling).contains(&DType::I32) && !dtypes(&pooling).contains(&DType::I64));
        assert_eq!(chain.fused.launches[&1].pointers.len(), 1, "{}", chain.fused);
        check(&[pooling, chain], &["atan"])
    }

    fn what_has_no_rule_stays_with_libtorch(device) {
        const LEFT: &[(&str, Function)] = functions! { |x, y|
            x.cumsum(0)?.tanh();
            x.complex(y)?.conj()?.imag()? * 2;
            x.narrow(0, 0, 0)?.exp()?.sum(..)? + y;
            x.sort(-1, false)?.0 * y;
            aten!("mse_loss", y.detach()?, y.detach()?.unsqueeze(1)?);
            x.floor_divide(&positive(y)?)?.detach();
        };
        let all = cases(LEFT, &[&[4, 6], &[6]], &[DType::F32], device, H100)?;
        run(&all)?;
        assert!(all.iter().all(|case| !case.calls().is_empty()));
        assert!(all[0].fused.to_string().contains("× cumsum: no kernel is generated for these"));
        assert_within(&all, 1e-5)
    }
}

#[test]
fn a_label_out_of_range_is_a_fault() -> Result<()> {
    let (scores, label) =
        (Tensor::zeros(&[1, 3], Default::default())?, Tensor::from_slice(&[2_i64], &[1])?);
    let labels = label.clone();
    let cases =
        [Case::new("loss", Device::Cpu, H100, move || Ok(vec![cross_entropy(&scores, &labels)?]))?];
    label.fill_(3)?;
    assert_eq!(run(&cases).unwrap_err().kind(), ErrorKind::DeviceFault);
    Ok(())
}

#[test]
fn gelu_of_16_bits_is_within_one_step_of_the_exact_value() -> Result<()> {
    let x = Tensor::arange(-6.0, 6.0, 1.0 / 256.0, DType::F16.into())?;
    let exact = x.to_dtype(DType::F64)?.gelu()?;
    let all = [Case::new("gelu", Device::Cpu, H100, move || Ok(vec![x.gelu()?]))?];
    check(&all, &[])?;
    let error = (all[0].results[0].to_dtype(DType::F64)? - &exact)?.abs()?;
    assert!(error.le(&((exact.abs()? / 1024)? + 4e-7)?)?.all(..)?.item::<bool>()?);
    Ok(())
}
