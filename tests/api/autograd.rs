//! Gradients.

use std::panic::catch_unwind;

use flodl::testing::assert_close;
use flodl::{
    DType, ErrorKind, Result, Tensor, enable_grad, inference_mode, is_grad_enabled, no_grad,
};
use serial_test::serial;

use crate::{assert_fails, tensor};

pub fn leaf() -> Result<Tensor> {
    tensor(&[1.0_f32, -2.0], &[2]).with_grad()
}

#[track_caller]
pub fn assert_grad(leaf: &Tensor, expected: [f32; 2]) {
    assert_close(&leaf.grad().unwrap(), &tensor(&expected, &[2]));
}

#[test]
#[serial]
fn gradients_add_up_until_they_are_cleared() -> Result<()> {
    let x = leaf()?;
    assert!(x.grad().is_none());
    x.pow(3)?.sum(..)?.backward()?;
    assert_grad(&x, [3.0, 12.0]);
    (&x * 2)?.backward_with(&tensor(&[1.0_f32, 10.0], &[2]))?;
    assert_grad(&x, [5.0, 32.0]);
    x.clear_grad();
    assert!(x.grad().is_none());
    Ok(())
}

#[test]
#[serial]
fn no_gradient_flows_through_detach_or_no_grad() -> Result<()> {
    let x = leaf()?;
    let constant = (x.detach()? + no_grad(|| &x * 2))?;
    assert!(!constant.requires_grad());
    let product = (&x * constant)?;
    assert!(x.is_leaf() && !product.is_leaf());
    product.sum(..)?.backward()?;
    assert_grad(&x, [3.0, -6.0]);
    Ok(())
}

#[test]
fn no_grad_nests_stays_on_its_thread_and_ends_on_a_panic() {
    no_grad(|| {
        assert!(enable_grad(is_grad_enabled) && !is_grad_enabled());
        assert!(std::thread::spawn(is_grad_enabled).join().unwrap());
    });
    assert!(catch_unwind(|| no_grad(|| panic!("inside"))).is_err());
    assert!(is_grad_enabled());
}

#[test]
#[serial]
fn what_inference_mode_makes_cannot_be_saved_for_a_backward_pass() -> Result<()> {
    let x = leaf()?;
    let made = inference_mode(|| &x * 2)?;
    assert!(!made.requires_grad() && is_grad_enabled());
    assert_fails(&x * &made, ErrorKind::Autograd, &["Inference tensors"]);
    assert_fails(made.add_(1), ErrorKind::Autograd, &["inference tensor"]);
    let constant = made.copy()?;
    inference_mode(|| enable_grad(|| (&x * constant)?.sum(..)?.backward()))?;
    assert_grad(&x, [2.0, -4.0]);
    assert!(no_grad(|| !inference_mode(is_grad_enabled) && !is_grad_enabled()));
    Ok(())
}

#[test]
#[serial]
fn misuse_is_an_error() -> Result<()> {
    let (x, kind) = (leaf()?, ErrorKind::Autograd);
    assert_fails(x.detach()?.sum(..)?.backward(), kind, &["does not require a gradient"]);
    assert_fails(x.exp()?.backward(), kind, &["scalar", "f32[2]"]);
    assert_fails(x.add_(1), kind, &["in-place"]);
    assert_fails(x.copy_from_slice(&[0.0_f32; 2]), kind, &["in-place"]);
    assert_fails(x.exp()?.set_requires_grad(false), kind, &["detach"]);

    let loss = x.exp()?.sum(..)?;
    loss.backward()?;
    assert_fails(loss.backward(), kind, &["second time"]);

    let saved = x.exp()?;
    saved.mul_(2)?;
    assert_fails(saved.sum(..)?.backward(), kind, &["modified"]);
    Ok(())
}

#[test]
#[serial]
fn a_gradient_that_is_set_must_fit() -> Result<()> {
    let x = leaf()?;
    assert_fails(x.set_grad(&x.sum(..)?), ErrorKind::Shape, &["f32[]"]);
    assert_fails(x.set_grad(&x.to_dtype(DType::F64)?), ErrorKind::DType, &["f64[2]"]);
    x.set_grad(&(&x * 2)?)?;
    assert_grad(&x, [2.0, -4.0]);
    Ok(())
}
