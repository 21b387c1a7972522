//! Safe code that goes behind libtorch's back gets an error or the right result, never a crash.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use flodl::autograd::GradOptions;
use flodl::checkpoint::Checkpoint;
use flodl::nn::ctc_loss;
use flodl::prelude::*;
use flodl::testing::assert_close_within;
use flodl::{
    Buffer, ConvOptions, ErrorKind, LoadOptions, MemoryFormat, Parameter, backend, inference_mode,
    is_grad_enabled,
};
use serial_test::serial;

use crate::{assert_fails, child};

fn whole(values: &[i64]) -> Result<Tensor> {
    Tensor::from_slice(values, &[1, values.len()])
}

/// The backward pass of this loss takes the labels as offsets, unchecked.
fn loss_of(labels: &Tensor) -> Result<Tensor> {
    ctc_loss(&Tensor::zeros(&[8, 1, 4], Default::default())?.with_grad()?, labels, &[8], &[2])
}

fn assign(module: &impl Module, values: &Tensor) -> Result<()> {
    let state = [(String::new(), values.clone())];
    module.load_state_dict_with(&state, &LoadOptions::default().assign(true)).map(drop)
}

#[test]
fn labels_that_loading_changes_stop_the_backward_pass() -> Result<()> {
    let labels = Buffer::new(whole(&[1, 2])?)?;
    let loss = loss_of(&labels)?;
    assign(&labels, &whole(&[1 << 40; 2])?)?;
    assert_fails(loss.backward(), ErrorKind::Autograd, &["modified"]);

    let source = whole(&[1, 2])?;
    assign(&labels, &source)?;
    let loss = loss_of(&labels)?;
    source.fill_(1_i64 << 40)?;
    loss.backward()
}

#[test]
fn labels_that_a_failed_operation_has_half_changed_stop_the_backward_pass() -> Result<()> {
    let labels = whole(&[1, 2])?;
    let loss = loss_of(&labels)?;
    let places = Tensor::from_slice(&[0_i64, 99], &[2])?;
    assert_fails(labels.index_copy_(1, &places, &whole(&[1 << 40; 2])?), ErrorKind::Index, &[]);
    assert_fails(loss.backward(), ErrorKind::Autograd, &["modified"]);
    Ok(())
}

#[test]
fn a_weight_that_is_assigned_stops_the_backward_pass() -> Result<()> {
    let ones = || Tensor::ones(&[2], Default::default());
    let weight = Parameter::new(ones()?)?;
    let loss = weight.square()?.sum(..)?;
    assign(&weight, &ones()?)?;
    assert_fails(loss.backward(), ErrorKind::Autograd, &["modified"]);
    Ok(())
}

#[test]
fn a_hook_can_register_one_on_another_result_of_the_same_operation() -> Result<()> {
    let x = Tensor::ones(&[3], Default::default())?.with_grad()?;
    let (parts, double) = (x.unbind(0)?, |grad: &Tensor| (grad * 2).map(Some));
    let last = parts[2].clone();
    let first = parts[0].register_hook(move |_| last.register_hook(double).map(|_| None))?;
    parts[1].register_hook(double)?;
    let total = Tensor::stack(&parts, 0)?.sum(..)?;
    total.backward_with(GradOptions::default().retain_graph(true))?;
    first.remove();
    total.backward()?;
    assert_eq!(x.grad().unwrap().to_vec::<f32>()?, [2.0, 4.0, 3.0]);
    Ok(())
}

#[test]
fn removing_a_hook_frees_what_it_holds() -> Result<()> {
    let (y, token) = (Tensor::ones(&[1], Default::default())?.with_grad()?.exp()?, Rc::new(()));
    let held = (y.clone(), token.clone());
    y.register_hook(move |_| Ok(Some(held.clone().0)))?.remove();
    assert_eq!(Rc::strong_count(&token), 1);
    Ok(())
}

#[test]
fn a_setting_can_be_read_while_another_thread_changes_it() -> Result<()> {
    if child::ran_alone() {
        return Ok(());
    }
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                std::hint::black_box((backend::is_cudnn_tf32(), backend::is_matmul_tf32()));
            }
        });
        let changes = [true, false].into_iter().cycle().take(500_000).try_for_each(|on| {
            backend::set_cudnn_tf32(on).and_then(|()| backend::set_matmul_tf32(on))
        });
        done.store(true, Ordering::Relaxed);
        changes
    })
}

#[test]
#[serial]
fn a_checkpoint_leaves_the_modes_as_they_were() -> Result<()> {
    let save = || Checkpoint::of(&mut 1_u8).map(|_| is_grad_enabled());
    assert_eq!([save()?, no_grad(save)?, inference_mode(save)?], [true, false, false]);
    Ok(())
}

#[test]
fn the_median_of_an_expanded_tensor_is_one_of_its_own_values() -> Result<()> {
    let zeros = whole(&[0, 1, 2, 3, 4])?.narrow(1, 0, 1)?.expand(&[3, 5])?;
    for (medians, _) in [zeros.median(1)?, zeros.median_keepdim(-1)?] {
        assert_eq!(medians.to_vec::<i64>()?, [0; 3]);
    }
    Ok(())
}

/// oneDNN gets some of these wrong, and writes out of bounds, on CPUs that have instructions for `bf16`.
#[test]
fn a_convolution_in_16_bits_is_right_where_an_axis_is_shorter_than_the_filter() -> Result<()> {
    let cases: [(&[usize], &[usize], usize); 4] = [
        (&[3, 16, 2, 5, 6], &[16, 16, 3, 3, 3], 1),
        (&[3, 8, 2, 8, 8], &[8, 8, 3, 3, 3], 1),
        (&[1, 2, 1, 9, 4], &[64, 1, 3, 3, 3], 2),
        (&[3, 2, 4, 1, 1], &[6, 1, 3, 3, 3], 2),
    ];
    for (input, weight, groups) in cases {
        let [input, weight] = [input, weight].map(|shape| Tensor::randn(shape, DType::BF16.into()));
        let (input, weight) = (input?, weight?);
        let results = |dtype, format| -> Result<Vec<Tensor>> {
            let leaf = |own: &Tensor| own.to_dtype(dtype)?.to_format(format)?.detach()?.with_grad();
            let (input, weight) = (leaf(&input)?, leaf(&weight)?);
            let output =
                input.conv3d(&weight, None, ConvOptions::default().padding(1).groups(groups))?;
            output.sum(..)?.backward()?;
            Ok([input.grad(), weight.grad()].into_iter().flatten().chain([output]).collect())
        };
        for format in [MemoryFormat::Contiguous, MemoryFormat::ChannelsLast3d] {
            for (found, exact) in
                results(DType::BF16, format)?.iter().zip(results(DType::F64, format)?)
            {
                assert_eq!(found.dtype(), DType::BF16);
                assert_close_within(&found.to_dtype(DType::F64)?, &exact, 0.01, 0.01);
            }
        }
    }
    Ok(())
}
