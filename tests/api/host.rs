//! Copies between tensors and Rust.

use std::fmt::Debug;

use flodl::testing::test_opts;
use flodl::{Complex, DType, Element, ErrorKind, Result, Tensor, bf16, f16};
use serial_test::serial;

use crate::{assert_fails, tensor};

fn round_trip<T: Element + PartialEq + Debug>(dtype: DType, values: [T; 2]) -> Result<()> {
    let pair = tensor(&values, &[2]);
    assert_eq!((pair.dtype(), dtype.size()), (dtype, size_of::<T>()));
    assert_eq!(pair.to_vec::<T>()?, values);
    assert_eq!(pair.select(0, 1)?.item::<T>()?, values[1]);
    // libtorch must read the bytes as the same numbers that Rust does.
    assert_eq!(
        pair.ones_like()?.to_dtype(DType::Complex128)?.sum(..)?.item::<Complex<f64>>()?.re,
        2.0
    );
    assert_eq!(pair.ne(0)?.to_vec::<bool>()?, values.map(|value| value != T::default()));
    Ok(())
}

#[test]
#[serial]
fn every_dtype_makes_the_round_trip() -> Result<()> {
    round_trip(DType::Bool, [true, false])?;
    round_trip(DType::U8, [0, u8::MAX])?;
    round_trip(DType::I8, [i8::MIN, i8::MAX])?;
    round_trip(DType::I16, [i16::MIN, i16::MAX])?;
    round_trip(DType::I32, [i32::MIN, i32::MAX])?;
    round_trip(DType::I64, [i64::MIN, i64::MAX])?;
    round_trip(DType::F16, [f16::MIN, f16::EPSILON])?;
    round_trip(DType::BF16, [bf16::MAX, bf16::ZERO])?;
    round_trip(DType::F32, [f32::MIN_POSITIVE, f32::INFINITY])?;
    round_trip(DType::F64, [f64::MAX, -0.1])?;
    round_trip(DType::Complex64, [Complex::new(1.0_f32, -2.0), Complex::new(0.0, 3.0)])?;
    round_trip(DType::Complex128, [Complex::new(1e300, -2.0), Complex::new(0.0, 0.0)])
}

#[test]
#[serial]
fn complex_numbers_need_only_rusts_alignment() -> Result<()> {
    #[repr(C, align(16))]
    struct Shifted(f64, [Complex<f64>; 2]);
    let mut host = Shifted(0.0, [Complex::new(1.0, 2.0), Complex::new(3.0, 4.0)]);
    let matrix = Tensor::zeros(&[2, 2], test_opts().dtype(DType::Complex128))?;
    matrix.select(1, 0)?.copy_from_slice(&host.1)?;
    (&matrix * 2)?.select(1, 0)?.copy_to_slice(&mut host.1)?;
    assert_eq!(host.1, [Complex::new(2.0, 4.0), Complex::new(6.0, 8.0)]);
    Ok(())
}

#[test]
#[serial]
fn the_two_half_types_are_not_mixed_up() -> Result<()> {
    let value = tensor(&[1.5_f32], &[]);
    assert_eq!(value.to_dtype(DType::F16)?.item::<f64>()?, 1.5);
    assert_eq!(value.to_dtype(DType::U8)?.item::<i64>()?, 1);
    assert_fails(value.to_dtype(DType::I16)?.item::<f32>(), ErrorKind::DType, &[]);
    assert_fails(value.to_dtype(DType::F64)?.item::<f32>(), ErrorKind::DType, &[]);
    assert_eq!(value.to_dtype(DType::F16)?.item::<f16>()?, f16::from_f32(1.5));
    assert_eq!(value.to_dtype(DType::BF16)?.item::<bf16>()?, bf16::from_f32(1.5));
    Ok(())
}

#[test]
#[serial]
fn views_are_read_and_written_in_row_major_order() -> Result<()> {
    let matrix = tensor(&[1, 2, 3, 4, 5, 6], &[2, 3]);
    let turned = matrix.transpose(0, 1)?;
    assert_eq!(turned.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
    assert_eq!(matrix.select(0, 1)?.expand(&[2, 3])?.to_vec::<i32>()?, [4, 5, 6, 4, 5, 6]);
    turned.copy_from_slice(&[10, 20, 30, 40, 50, 60])?;
    let mut out = [0; 6];
    matrix.copy_to_slice(&mut out)?;
    assert_eq!(out, [10, 30, 50, 20, 40, 60]);
    Ok(())
}

#[test]
#[serial]
fn empty_tensors_and_those_with_gradients_can_be_read() -> Result<()> {
    assert_eq!(tensor::<f32>(&[], &[0, 3]).to_vec::<f32>()?, [0.0_f32; 0]);
    let leaf = tensor(&[1.0_f32, 2.0], &[1, 2]).with_grad()?;
    assert_eq!(leaf.expand(&[2, 2])?.to_vec::<f32>()?, [1.0, 2.0, 1.0, 2.0]);
    Ok(())
}

#[test]
#[serial]
fn a_wrong_length_or_type_is_refused_and_changes_nothing() -> Result<()> {
    let x = tensor(&[1.0_f32, 2.0], &[2]);
    assert_fails(
        Tensor::from_slice(&[1_u8; 5], &[2, 3]),
        ErrorKind::Shape,
        &["5 values", "[2, 3]"],
    );
    assert_fails(Tensor::from_slice::<u8>(&[], &[1 << 32, 1 << 32]), ErrorKind::Shape, &[]);
    assert_fails(x.to_vec::<f64>(), ErrorKind::DType, &["f64", "f32[2]", "to_dtype"]);
    assert_fails(x.item::<f32>(), ErrorKind::Shape, &["one element"]);
    assert_fails(x.copy_to_slice(&mut [0.0_f32; 3]), ErrorKind::Shape, &["3 values"]);
    assert_fails(x.copy_from_slice(&[0.0_f32]), ErrorKind::Shape, &["1 values"]);
    assert_fails(x.copy_from_slice(&[0, 0]), ErrorKind::DType, &["i32"]);
    assert_eq!(x.to_vec::<f32>()?, [1.0, 2.0]);
    Ok(())
}

#[test]
#[serial]
fn more_than_fits_in_memory_is_an_error() -> Result<()> {
    assert_fails(Tensor::zeros(&[1 << 50], test_opts()), ErrorKind::OutOfMemory, &[]);
    let vast = tensor(&[1.0_f32], &[1]).expand(&[1 << 50])?;
    assert_fails(vast.to_vec::<f32>(), ErrorKind::OutOfMemory, &[]);
    assert_eq!(Tensor::ones(&[4], test_opts())?.sum(..)?.item::<f32>()?, 4.0);
    Ok(())
}

#[test]
fn large_blocks_that_are_reused_never_overlap() -> Result<()> {
    let filled =
        |round: usize| Tensor::full(&[40_000 + 9_001 * (round % 7)], round, DType::I32.into());
    let mut live = std::collections::VecDeque::new();
    for round in 0..200 {
        live.push_back((round, filled(round)?));
        if let Some((round, oldest)) = (live.len() > 5).then(|| live.pop_front()).flatten() {
            assert_eq!(oldest.ne(round)?.sum(..)?.item::<i64>()?, 0);
        }
    }
    Ok(())
}

#[test]
#[serial_test::serial]
fn a_conjugate_view_with_gaps_is_conjugated_once() -> Result<()> {
    let values = [0.0_f32, 1.0, 2.0, 3.0].map(|part| flodl::Complex::new(0.0, part));
    let view = crate::tensor(&values, &[2, 2]).conj()?.select(1, 1)?;
    let on_host = Tensor::zeros(&[2], view.dtype().into())?;
    on_host.copy_(&view)?;
    for copy in [&view, &view.to(flodl::Device::Cpu)?, &on_host] {
        assert_eq!(copy.to_vec::<flodl::Complex<f32>>()?, [values[1].conj(), values[3].conj()]);
        assert_eq!(copy.imag()?.to(flodl::Device::Cpu)?.to_vec::<f32>()?, [-1.0, -3.0]);
    }
    Ok(())
}
