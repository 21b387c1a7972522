//! Operations against known answers.

use flodl::testing::{assert_close, test_device, test_opts};
use flodl::{
    ConvOptions, DType, Device, Generator, INFER, PoolOptions, Result, Tensor, TensorOptions,
};
use serial_test::serial;

use crate::tensor;

#[track_caller]
fn check(actual: Result<Tensor>, shape: &[usize], values: &[f32]) {
    assert_close(&actual.unwrap(), &tensor(values, shape));
}

#[track_caller]
fn check_indices(actual: Result<Tensor>, shape: &[usize], values: &[i64]) {
    assert_close(&actual.unwrap(), &tensor(values, shape));
}

/// `[[1, 2, 3], [4, 5, 6]]`
fn grid() -> Tensor {
    tensor(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])
}

#[test]
#[serial]
fn creation() -> Result<()> {
    check(Tensor::zeros(&[2], test_opts()), &[2], &[0.0; 2]);
    check(Tensor::ones(&[], test_opts()), &[], &[1.0]);
    check(Tensor::full(&[1, 2], 7, test_opts()), &[1, 2], &[7.0; 2]);
    check(Tensor::arange(1.0, 2.0, 0.25, test_opts()), &[4], &[1.0, 1.25, 1.5, 1.75]);
    check(grid().zeros_like(), &[2, 3], &[0.0; 6]);
    let x = Tensor::zeros(&[2, 3], test_opts().dtype(DType::I16))?;
    assert_eq!(x.options(), TensorOptions::from(test_device()).dtype(DType::I16));
    assert_eq!((x.ndim(), x.numel(), x.size(-1)?, x.dims()?), (2, 6, 3, [2, 3]));
    Ok(())
}

#[test]
#[serial]
fn operators_take_tensors_references_numbers_and_results() -> Result<()> {
    let (a, b) = (tensor(&[1.0_f32, 4.0], &[2]), tensor(&[2.0_f32, 8.0], &[2]));
    check(&a + &b, &[2], &[3.0, 12.0]);
    check(a.clone() - b.clone(), &[2], &[-1.0, -4.0]);
    check(&a * 2.5_f32, &[2], &[2.5, 10.0]);
    check(&a / 2_usize, &[2], &[0.5, 2.0]);
    check(-&a, &[2], &[-1.0, -4.0]);
    check(1.0 - &a, &[2], &[0.0, -3.0]);
    check(2 / &a, &[2], &[2.0, 0.5]);
    check((3 + &a)?.sqrt(), &[2], &[2.0, 7_f32.sqrt()]);
    check(a.sqrt() - &b, &[2], &[-1.0, -6.0]);
    check(&b / a.sqrt(), &[2], &[2.0, 4.0]);
    check((&a * &b)? + (1.0 - &a)? * b.abs(), &[2], &[2.0, 8.0]);
    assert_eq!((a.reshape(&[3]) + &b).unwrap_err().op(), "reshape");
    Ok(())
}

#[test]
#[serial]
fn a_number_changes_the_dtype_only_by_its_kind() -> Result<()> {
    let half = Tensor::ones(&[], test_opts().dtype(DType::F16))?;
    assert_eq!((&half * 0.5_f64)?.dtype(), DType::F16);
    let bytes = tensor(&[3_u8], &[1]);
    assert_eq!((&bytes + 1_i64)?.dtype(), DType::U8);
    check(&bytes / 2, &[1], &[1.5]);
    Ok(())
}

#[test]
#[serial]
fn clones_and_views_share_memory_and_copies_do_not() -> Result<()> {
    let x = grid();
    let (alias, copy) = (x.clone(), x.copy()?);
    x.add_(1)?;
    x.mul_(&copy)?;
    x.select(0, 0)?.sub_(2)?;
    x.narrow(0, 1, 1)?.div_(2)?;
    x.select(1, -1)?.fill_(9)?;
    check(Ok(alias), &[2, 3], &[0.0, 4.0, 9.0, 10.0, 15.0, 9.0]);
    x.copy_(&copy.select(0, 0)?)?;
    check(Ok(x), &[2, 3], &[1.0, 2.0, 3.0, 1.0, 2.0, 3.0]);
    Ok(())
}

#[test]
#[serial]
fn pointwise_functions_match_rusts() {
    type Pair = (fn(&Tensor) -> Result<Tensor>, fn(f32) -> f32);
    let pairs: [Pair; 13] = [
        (Tensor::abs, f32::abs),
        (Tensor::exp, f32::exp),
        (|x| x.abs()?.log(), |x| x.abs().ln()),
        (|x| x.abs()?.sqrt(), |x| x.abs().sqrt()),
        (Tensor::square, |x| x * x),
        (Tensor::reciprocal, f32::recip),
        (Tensor::sin, f32::sin),
        (Tensor::cos, f32::cos),
        (Tensor::tanh, f32::tanh),
        (Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (Tensor::relu, |x| x.max(0.0)),
        (|x| x.pow(3), |x| x.powi(3)),
        (|x| x.clamp(-1.0, 1.0), |x| x.clamp(-1.0, 1.0)),
    ];
    let values = [-2.0, 0.5, 3.0];
    for (ours, rusts) in pairs {
        check(ours(&tensor(&values, &[3])), &[3], &values.map(rusts));
    }
}

#[test]
#[serial]
fn comparisons() -> Result<()> {
    let x = tensor(&[1, 2, 3], &[3]);
    let two = tensor(&[2], &[]);
    let results = [x.eq(&two), x.ne(2), x.lt(2), x.le(&two), x.gt(2), x.ge(2)];
    let expected = [[0, 1, 0], [1, 0, 1], [1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 1]];
    for (result, expected) in results.into_iter().zip(expected) {
        assert_eq!(result?.to_vec::<bool>()?, expected.map(|bit| bit == 1));
    }
    Ok(())
}

#[test]
#[serial]
fn reductions_take_one_axis_several_or_all() {
    let x = grid();
    check(x.sum(0), &[3], &[5.0, 7.0, 9.0]);
    check(x.sum([0, -1]), &[], &[21.0]);
    check(x.sum_keepdim(..), &[1, 1], &[21.0]);
    check(x.mean(..), &[], &[3.5]);
    check(x.mean_keepdim(-1), &[2, 1], &[2.0, 5.0]);
    check(x.amax(1), &[2], &[3.0, 6.0]);
    check(x.amin_keepdim(0), &[1, 3], &[1.0, 2.0, 3.0]);
    check_indices(x.argmax(1), &[2], &[2, 2]);
    check_indices(x.argmin_keepdim(0), &[1, 3], &[0; 3]);
    check(x.prod_keepdim(-1), &[2, 1], &[6.0, 120.0]);
    check(x.prod(..), &[], &[720.0]);
    for bad in [[0, -2], [0, 2]] {
        assert_eq!(x.prod_keepdim(bad).unwrap_err().kind(), x.sum(bad).unwrap_err().kind());
    }
}

#[test]
#[serial]
fn shapes_and_indexing() -> Result<()> {
    let x = grid();
    let (rows, columns) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    check(x.reshape(&[INFER, 2]), &[3, 2], &rows);
    check(x.unsqueeze(-1)?.flatten(0, 1), &[6, 1], &rows);
    check(x.unsqueeze(0)?.squeeze(0), &[2, 3], &rows);
    check(x.permute(&[1, 0])?.contiguous(), &[3, 2], &columns);
    check(Tensor::cat(&x.chunk(2, 1)?, 1), &[2, 3], &rows);
    check(Tensor::stack(&[&x.select(0, 0)?, &x.select(0, 1)?], 1), &[3, 2], &columns);
    check(x.narrow(1, -2, 1), &[2, 1], &[2.0, 5.0]);
    check(x.index_select(1, &tensor(&[2_i64, 0], &[2])), &[2, 2], &[3.0, 1.0, 6.0, 4.0]);
    check_indices(x.gt(4)?.nonzero(), &[2, 2], &[1, 1, 1, 2]);
    assert_eq!(
        (x.transpose(0, 1)?.strides(), x.transpose(0, 1)?.is_contiguous()),
        (vec![1, 3], false)
    );
    Ok(())
}

#[test]
#[serial]
fn products_windows_and_softmax() -> Result<()> {
    let x = grid();
    check(x.matmul(&x.transpose(0, 1)?), &[2, 2], &[14.0, 32.0, 32.0, 77.0]);
    check(x.linear(&x, Some(&tensor(&[1.0_f32, -1.0], &[2]))), &[2, 2], &[15.0, 31.0, 33.0, 76.0]);
    let image = x.reshape(&[1, 1, 2, 3])?;
    let ones = Tensor::ones(&[1, 1, 2, 2], test_opts())?;
    check(image.conv2d(&ones, None, ConvOptions::default()), &[1, 1, 1, 2], &[12.0, 16.0]);
    let sparse = ConvOptions::default().padding([0, 1]).stride(2).dilation([1, 2]);
    check(image.conv2d(&ones, None, sparse), &[1, 1, 1, 2], &[7.0, 7.0]);
    check(image.max_pool2d(2), &[1, 1, 1, 1], &[5.0]);
    check(image.max_pool2d(PoolOptions::new(2).ceil_mode(true)), &[1, 1, 1, 2], &[5.0, 6.0]);
    check(image.avg_pool2d(PoolOptions::new(2).padding([0, 1])), &[1, 1, 1, 2], &[1.25, 4.0]);
    check(image.adaptive_avg_pool2d([2, 1]), &[1, 1, 2, 1], &[2.0, 5.0]);
    let logits = tensor(&[1000.0, 1000.0_f32], &[2]);
    check(logits.softmax(0), &[2], &[0.5; 2]);
    check(logits.log_softmax(0), &[2], &[0.5_f32.ln(); 2]);
    Ok(())
}

#[test]
#[serial]
fn a_seed_gives_pytorchs_draws() -> Result<()> {
    let (cpu, options) = (Device::Cpu, TensorOptions::default());
    let own = Generator::new(cpu, 42)?;
    flodl::manual_seed(42)?;
    for normal in [Tensor::randn(&[3], options), own.randn(&[3], options)] {
        check(normal, &[3], &[0.336_690_37, 0.128_809_4, 0.234_462_37]);
    }
    for uniform in [Tensor::rand(&[2], options), own.rand(&[2], options)] {
        check(uniform, &[2], &[0.940_771_46, 0.133_185_92]);
    }
    for integers in [Tensor::randint(0, 100, &[3], cpu), own.randint(0, 100, &[3], cpu)] {
        check_indices(integers, &[3], &[78, 14, 10]);
    }
    for order in [Tensor::randperm(5, cpu), own.randperm(5, cpu)] {
        check_indices(order, &[5], &[4, 0, 3, 1, 2]);
    }
    Ok(())
}

#[test]
#[serial]
fn a_seed_repeats_on_the_test_device() -> Result<()> {
    let draw = |seed| {
        flodl::manual_seed(seed)?;
        let x = Tensor::zeros(&[10_000], test_opts())?;
        x.normal_(5.0, 0.1)?;
        assert!((x.mean(..)?.item::<f32>()? - 5.0).abs() < 0.01);
        x.to_vec::<f32>()
    };
    assert_eq!(draw(1)?, draw(1)?);
    assert_ne!(draw(1)?, draw(2)?);
    Ok(())
}
