//! `formula!` computes what the same line does in Python.

use flodl::testing::{assert_close, test_opts};
use flodl::{DType, ErrorKind, Parameter, Result, Tensor, formula};
use serial_test::serial;

use crate::assert_fails;

#[test]
#[serial]
fn it_borrows_any_operand_and_keeps_pythons_precedence() -> Result<()> {
    let x = Tensor::arange(1, 4, 1, test_opts())?;
    let (borrowed, weight, count) = (&x, Parameter::new(x.copy()?)?, 4_usize);
    let y = formula!(x * x.square() - borrowed / count + 2 * (weight - 1) - -x + 6 / x)?;
    assert_eq!(y.to_vec::<f32>()?, [7.75, 14.5, 35.25]);
    y.sum(..)?.backward()?;
    assert_close(&weight.grad().expect("it took part"), &x.full_like(2)?);
    Ok(())
}

#[test]
#[serial]
fn numbers_combine_as_in_python() -> Result<()> {
    let ones = Tensor::ones(&[1], test_opts().dtype(DType::I64))?;
    assert_eq!(formula!((2 * 3 - -1) * ones)?.to_vec::<i64>()?, [7]);
    assert_eq!(formula!(1 / 2 * ones)?.to_vec::<f32>()?, [0.5]);
    assert_eq!(formula!((i64::MAX + 1) * ones)?.to_vec::<f32>()?, [2_f32.powi(63)]);
    assert_fails(formula!(1 + 2), ErrorKind::InvalidArgument, &["no tensor"]);
    Ok(())
}

#[test]
#[serial]
fn the_first_error_comes_out_with_its_operators_line() -> Result<()> {
    let [two, three] = [Tensor::ones(&[2], test_opts())?, Tensor::ones(&[3], test_opts())?];
    let (error, line) = (formula!(two * three + two.select(0, 9)).unwrap_err(), line!());
    assert_eq!((error.op(), error.location().line()), ("mul", line));
    Ok(())
}
