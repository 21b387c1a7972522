//! `flodl::testing` itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use flodl::testing::{assert_close, assert_close_within, cuda_test, test_device};
use flodl::{DType, Tensor};
use serial_test::serial;

use crate::{child, tensor};

#[cuda_test]
fn the_body_of_a_gpu_test_runs_only_with_a_gpu() {
    assert!(test_device().is_cuda());
}

fn without_a_gpu(required: &str) -> Command {
    let mut command = child::command("skipping::the_body_of_a_gpu_test_runs_only_with_a_gpu");
    command.env("CUDA_VISIBLE_DEVICES", "").env("FLODL_REQUIRE_CUDA", required);
    command
}

#[test]
fn a_skip_is_seen_although_the_harness_captures_output() {
    let said = child::passes(&mut without_a_gpu("0"));
    assert!(said.contains("SKIPPED api::skipping::the_body_of_a_gpu_test"), "{said}");
}

#[test]
fn a_skip_fails_when_a_gpu_is_required() {
    let output = without_a_gpu("1").output().unwrap();
    let said = child::text(&output);
    assert!(!output.status.success() && said.contains("FLODL_REQUIRE_CUDA is set"), "{said}");
}

#[test]
fn gpu_tests_are_ignored_only_in_a_build_without_cuda() {
    let listing =
        Command::new(std::env::current_exe().unwrap()).args(["--list", "--ignored"]).output();
    let ignored = child::text(&listing.unwrap()).contains("the_body_of_a_gpu_test");
    let required = option_env!("FLODL_REQUIRE_CUDA") == Some("1");
    assert_eq!(ignored, !cfg!(feature = "cuda") && !required);
}

fn complaint(actual: &Tensor, expected: &Tensor) -> String {
    let panic = catch_unwind(AssertUnwindSafe(|| assert_close(actual, expected))).unwrap_err();
    *panic.downcast::<String>().unwrap()
}

#[test]
#[serial]
fn closeness_fails_on_values_shapes_dtypes_and_nan() {
    let x = tensor(&[1.0_f32, 2.0], &[1, 2]);
    assert_close(&x, &tensor(&[1.000_001_f32, 2.0], &[1, 2]));
    let off = tensor(&[1.0_f32, 2.5], &[1, 2]);
    assert_close_within(&x, &off, 0.0, 0.5);
    let said = complaint(&x, &off);
    assert!(
        said.contains("1 of 2 elements") && said.contains("at [0, 1], 2 should be 2.5"),
        "{said}"
    );
    assert!(complaint(&x, &x.squeeze(0).unwrap()).contains("shapes"));
    assert!(complaint(&x, &x.to_dtype(DType::F64).unwrap()).contains("dtypes"));
    let nan = tensor(&[f32::NAN], &[]);
    assert!(complaint(&nan, &nan).contains("NaN"));
    assert!(
        complaint(&tensor(&[i64::MAX], &[1]), &tensor(&[i64::MAX - 1], &[1])).contains("1 of 1")
    );
}

#[test]
#[serial]
fn a_seeded_test_is_not_disturbed_by_another_threads_seeds_and_draws() -> flodl::Result<()> {
    let draw = |is_disturbed: bool| {
        flodl::testing::with_seed(3, || {
            let layer = flodl::nn::Linear::new(4, 4)?;
            if is_disturbed {
                let disturb =
                    || flodl::manual_seed(9).and(Tensor::rand(&[9], test_device().into()));
                std::thread::spawn(move || disturb().map(drop)).join().unwrap()?;
            }
            let noise = Tensor::randn(&[4, 4], test_device().into())?.dropout(0.5, true)?;
            (noise + layer.weight.to(test_device())?)?.to_vec::<f32>()
        })
    };
    assert_eq!(draw(false)?, draw(true)?);
    Ok(())
}
