//! Tests of the public API, in one binary so that the bundle for a GPU host stays small.
//!
//! A test that draws random numbers or may use the GPU is `#[serial]`: the default generators and
//! the GPU's memory are shared by the whole process.

mod adamw;
mod anomalies;
mod attention;
mod autograd;
mod awaiting;
mod backend;
mod backward;
mod bench;
mod building;
mod checkpoint_files;
mod checkpoint_parts;
mod checkpoints;
mod child;
mod collation;
mod compiled;
mod display;
mod distributions;
mod errors;
mod event_camera;
mod events;
mod exit;
mod exported;
mod exporting;
mod fault;
mod fft;
mod files;
mod foreign_files;
mod forks;
mod formulas;
mod fp8;
mod hooks;
mod host;
mod idx;
mod images;
mod in_place;
mod indices;
mod initialisers;
mod interop;
mod ipc;
mod iterable_loader;
mod kernel_features;
mod kernels;
mod layer_tables;
mod layers;
mod lbfgs;
mod loader;
mod loading;
mod master_weights;
mod memory;
mod memory_formats;
mod metrics;
mod model_traces;
mod modules;
mod ops;
mod optimizers;
mod packing;
mod parity;
mod pinned;
mod race_check;
mod recompute;
mod references;
mod replacing;
mod sampling;
mod schedules;
mod separation;
mod shared;
mod signal;
mod skipping;
mod soundness;
mod spans;
mod stalling;
mod state_dicts;
mod stopping;
mod streamed;
mod streams;
mod subsets;
mod sweeps;
mod threaded_loader;
mod tokens;
mod traces;
mod trainee;
#[cfg(feature = "cuda")]
mod two_gpus;
mod weight_norms;
mod workers;

use flodl::testing::test_device;
use flodl::{Element, Error, ErrorKind, Result, Tensor};

/// A tensor on the test device.
fn tensor<T: Element>(values: &[T], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap().to(test_device()).unwrap()
}

/// Asserts that there is an error of this kind, whose message has all of `words`.
#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected an error of kind {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.message().contains(word), "no {word:?} in: {error}");
    }
    error
}
