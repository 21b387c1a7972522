//! Which libtorch is loaded. One that cannot be is an error that says what to do.

use std::fs;

use flodl::{CudaEvent, CudaEventFlags, Device, ErrorKind, Result, Tensor, backend, cuda, no_grad};

use crate::{assert_fails, child};

/// Lays out `files` as a libtorch, and expects a child that is pointed at it to report `cause`.
fn assert_refused(files: &[(&str, &str)], cause: &str) {
    if child::is_child() {
        let (kind, words) =
            (ErrorKind::LibtorchUnavailable, [cause, "pip install torch==", "set LIBTORCH"]);
        assert_fails(no_grad(|| Tensor::zeros(&[1], Default::default())), kind, &words);
        assert_fails(backend::libtorch(), kind, &words);
        assert_fails(flodl::manual_seed(1), kind, &words);
        assert_fails(CudaEvent::new(CudaEventFlags::Default), kind, &words);
        assert_eq!(Device::best(), Device::Cpu);
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    child::passes(child::again().env("LIBTORCH", folder.path()));
}

#[test]
fn a_folder_without_libtorch() {
    assert_refused(&[], "has no libtorch");
}

#[test]
fn another_version() {
    let header = "#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 4\n#define TORCH_VERSION_PATCH 1\n";
    let files =
        [("lib/libtorch_cpu.so", ""), ("include/torch/csrc/api/include/torch/version.h", header)];
    assert_refused(&files, "has version 2.4.1");
}

#[test]
fn a_damaged_library() {
    assert_refused(&[("lib/libtorch_cpu.so", "cut")], "libtorch_cpu.so: file too short");
}

#[test]
fn it_says_which_libtorch_and_cuda_it_has() -> Result<()> {
    let libtorch = backend::libtorch()?;
    let library = libtorch.folder.join("lib/libtorch_cpu.so");
    assert!(fs::read_to_string("/proc/self/maps")?.contains(&*library.to_string_lossy()));
    assert!(libtorch.version >= (2, 11, 0));
    if cfg!(feature = "cuda") {
        let versions = cuda::versions()?;
        assert_eq!(versions.runtime, (13, 0));
        assert!(!cuda::is_available() || versions.driver >= Some(versions.runtime));
    } else {
        assert_fails(cuda::versions(), ErrorKind::CudaUnavailable, &["--features cuda"]);
    }
    Ok(())
}
