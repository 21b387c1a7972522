//! Gradients as values, hooks and custom functions.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use flodl::autograd::{Context, Function, GradCheck, GradOptions, grad, gradcheck};
use flodl::prelude::*;
use flodl::testing::assert_close;
use flodl::{Error, ErrorKind, autocast_dtype};
use serial_test::serial;

use crate::autograd::{assert_grad, leaf};
use crate::{assert_fails, tensor};

const KIND: ErrorKind = ErrorKind::Autograd;

#[test]
#[serial]
fn derivatives_of_each_order_leave_the_leaves_alone() -> Result<()> {
    let x = leaf()?;
    let mut y = x.pow(4)?;
    for expected in [[4.0_f32, -32.0], [12.0, 48.0], [24.0, -48.0]] {
        y = grad(&y.sum(..)?, &[&x], GradOptions::default().create_graph(true))?.remove(0);
        assert_close(&y, &tensor(&expected, &[2]));
    }
    assert!(x.grad().is_none());
    Ok(())
}

#[test]
#[serial]
fn an_unused_input_is_an_error_unless_it_is_allowed() -> Result<()> {
    let (x, unused) = (leaf()?, leaf()?);
    let (y, options) = (x.sum(..)?, GradOptions::default());
    assert_fails(grad(&y, &[&x, &unused], options), KIND, &["input 1"]);
    assert_fails(grad(&y, &[x.detach()?], options), KIND, &["input 0"]);
    assert_close(&grad(&y, &[&x, &unused], options.allow_unused(true))?[1], &x.zeros_like()?);
    Ok(())
}

#[test]
#[serial]
fn a_retained_graph_serves_again_and_a_result_can_keep_its_gradient() -> Result<()> {
    let x = leaf()?;
    let square = x.square()?;
    square.retain_grad()?;
    let loss = (&square * 3)?.sum(..)?;
    loss.backward_with(GradOptions::default().retain_graph(true))?;
    loss.backward()?;
    assert_grad(&x, [12.0, -24.0]);
    assert_grad(&square, [6.0, 6.0]);
    Ok(())
}

#[test]
#[serial]
fn hooks_run_in_order_until_they_are_removed() -> Result<()> {
    let (x, alive) = (leaf()?, Rc::new(()));
    let held = alive.clone();
    let double = x.register_hook(move |grad| (grad * Rc::strong_count(&held)).map(Some))?;
    x.register_hook(|grad| (grad + 1).map(Some))?;
    x.register_hook(|_| Ok(None))?;
    x.sum(..)?.backward()?;
    assert_grad(&x, [3.0, 3.0]);
    double.remove();
    assert_eq!(Rc::strong_count(&alive), 1);

    let result = (&x * 1)?;
    let (hook, loss) = (result.register_hook(|grad| (grad * 100).map(Some))?, result.sum(..)?);
    drop(result);
    hook.remove();
    loss.backward()?;
    assert_grad(&x, [5.0, 5.0]);
    Ok(())
}

#[test]
#[serial]
fn a_hook_may_remove_itself_and_add_others() -> Result<()> {
    let (x, slot) = (leaf()?, Rc::new(RefCell::new(None::<flodl::autograd::Hook>)));
    let (same, own) = (x.clone(), slot.clone());
    *slot.borrow_mut() = Some(x.register_hook(move |grad| {
        own.take().unwrap().remove();
        (0..100).try_for_each(|_| same.register_hook(|_| Ok(None)).map(drop))?;
        (grad * 10).map(Some)
    })?);
    x.sum(..)?.backward()?;
    x.sum(..)?.backward()?;
    assert_grad(&x, [11.0, 11.0]);
    Ok(())
}

#[test]
#[serial]
fn a_hooks_error_or_panic_reaches_the_caller() -> Result<()> {
    let pass = |hook: fn(&Tensor) -> Result<Option<Tensor>>| {
        let x = leaf()?;
        x.register_hook(hook)?;
        x.sum(..)?.backward()
    };
    assert_fails(pass(|_| Err(Error::new(ErrorKind::Io, "log", "full"))), ErrorKind::Io, &["full"]);
    assert_fails(pass(|grad| grad.sum(..).map(Some)), ErrorKind::Shape, &["f32[]"]);
    let panicked = catch_unwind(AssertUnwindSafe(|| pass(|_| resume_unwind(Box::new(7_u8)))));
    assert_eq!(panicked.unwrap_err().downcast_ref(), Some(&7_u8));
    pass(|_| Ok(None))
}

#[test]
fn passes_nested_without_end_are_an_error() {
    fn nest() -> Result<()> {
        let x = Tensor::ones(&[], Default::default())?.with_grad()?;
        x.register_hook(|_| nest().map(|()| None))?;
        x.backward()
    }
    assert_fails(nest(), KIND, &["nested"]);
}

/// `a · exp(b)` and `exp(b)`, with the first gradient multiplied by a factor.
pub struct Growth(pub f64);

impl Function<2, 2> for Growth {
    fn forward(&mut self, [a, b]: [&Tensor; 2], context: &mut Context) -> Result<[Tensor; 2]> {
        let rate = b.exp()?;
        context.save(a);
        context.save(&rate);
        Ok([(a * &rate)?, rate])
    }

    fn backward(
        &self,
        [first, second]: [&Tensor; 2],
        context: &Context,
    ) -> Result<[Option<Tensor>; 2]> {
        let [a, rate] = context.saved()?;
        let of_a = context.needs_grad(0).then(|| (first * rate)? * self.0).transpose()?;
        Ok([of_a, Some((((first * a)? + second)? * rate)?)])
    }
}

fn pair() -> Result<[Tensor; 2]> {
    Ok([tensor(&[0.5, -2.0], &[2]).with_grad()?, tensor(&[0.25, 1.0], &[2]).with_grad()?])
}

#[test]
#[serial]
fn a_custom_function_has_first_and_second_derivatives() -> Result<()> {
    let [a, b] = pair()?;
    gradcheck([&a, &b], |inputs| Growth(1.0).apply(inputs))?;
    gradcheck([&a.detach()?, &b], |inputs| Growth(1.0).apply(inputs))?;
    gradcheck([&a, &b], |inputs| {
        let [product, _] = Growth(1.0).apply(inputs)?;
        grad(&product.square()?.sum(..)?, &inputs, GradOptions::default().create_graph(true))
    })
}

#[test]
#[serial]
fn gradcheck_finds_wrong_and_missing_gradients() -> Result<()> {
    let [a, b] = pair()?;
    let wrong = |inputs: [&Tensor; 2]| Growth(1.01).apply(inputs);
    assert_fails(gradcheck([&a, &b], wrong), KIND, &["element 0 of input 0"]);
    GradCheck::default().rtol(0.02).run([&a, &b], wrong)?;
    assert_fails(gradcheck([&a, &b], |[a, b]| a + b.detach()), KIND, &["gives 0 ", "input 1"]);
    assert_fails(gradcheck([&a], |[a]| a.detach()), KIND, &["gives 0 "]);
    assert_fails(gradcheck([&a], |[a]| a.sqrt()), KIND, &["NaN"]);
    assert_fails(gradcheck([&leaf()?], |[x]| x.exp()), ErrorKind::DType, &["f64"]);
    Ok(())
}

/// Does whatever its two functions do.
struct Loose(
    fn(&Tensor) -> Result<Tensor>,
    fn(&Tensor) -> Result<Tensor>,
    #[expect(dead_code)] Rc<()>,
);

impl Function<1, 1> for Loose {
    fn forward(&mut self, [x]: [&Tensor; 1], context: &mut Context) -> Result<[Tensor; 1]> {
        let y = self.0(x)?;
        context.save(&y);
        Ok([y])
    }

    fn backward(&self, [grad]: [&Tensor; 1], _: &Context) -> Result<[Option<Tensor>; 1]> {
        Ok([Some(self.1(grad)?)])
    }
}

#[test]
#[serial]
fn a_custom_function_may_return_its_input_and_is_freed_with_its_graph() -> Result<()> {
    let (x, alive) = (leaf()?, Rc::new(()));
    let [same] = Loose(|x| Ok(x.clone()), |grad| -grad, alive.clone()).apply([&x])?;
    let [other] = Loose(Tensor::exp, |grad| grad * 3, alive.clone()).apply([&x])?;
    (same + other)?.sum(..)?.backward()?;
    assert_grad(&x, [2.0, 2.0]);
    assert!(x.is_leaf() && Rc::strong_count(&alive) == 1);
    Ok(())
}

#[test]
#[serial]
fn a_custom_functions_mistakes_are_errors() -> Result<()> {
    let x = leaf()?;
    let apply = |forward, backward| Loose(forward, backward, Rc::default()).apply([&x]);
    let [y] = apply(Tensor::exp, |grad| grad.repeat(&[3]))?;
    assert_fails(y.sum(..)?.backward(), KIND, &["invalid gradient", "[6]"]);
    let [y] = apply(Tensor::exp, Tensor::copy)?;
    y.mul_(2)?;
    assert_fails(y.sum(..)?.backward(), KIND, &["modified"]);
    assert_fails(apply(|x| x.mul_(2).and(x.copy()), Tensor::copy), KIND, &["in place"]);
    Ok(())
}

#[test]
#[serial]
fn a_custom_backward_runs_under_its_forwards_autocast() -> Result<()> {
    let x = leaf()?;
    let by_size = || Loose(Tensor::copy, |grad| grad * autocast_dtype().size(), Rc::default());
    let ([low], [full]) =
        (autocast(DType::BF16, || by_size().apply([&x]))?, by_size().apply([&x])?);
    low.sum(..)?.backward()?;
    autocast(DType::BF16, || full.sum(..)?.backward())?;
    assert_grad(&x, [6.0, 6.0]);
    Ok(())
}
