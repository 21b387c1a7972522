//! Work on the second GPU leaves the first alone. These run on a stand-in for a host with two.

use std::process::Command;

use flodl::cuda::{self, PinnedBuffer};
use flodl::prelude::*;
use flodl::{CudaEvent, CudaStream, ErrorKind, Worker};

use crate::{assert_fails, child};

const SECOND: Device = Device::Cuda(1);

/// The GPUs on which the calling test opens a context.
fn contexts() -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let (source, library) =
        (folder.path().join("stand-in.cpp"), folder.path().join("libcuda.so.1"));
    std::fs::write(&source, include_str!("two_gpus.cpp"))?;
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    assert!(
        compiler
            .args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"])
            .args([&library, &source])
            .status()?
            .success()
    );
    let text = child::passes(child::again().env("LD_PRELOAD", &library));
    Ok(text
        .lines()
        .filter_map(|line| Some(line.split_once("context on GPU ")?.1.to_owned()))
        .collect())
}

#[test]
fn events_streams_futures_workers_and_pinned_memory_open_no_other_context() -> Result<()> {
    if !child::is_child() {
        assert_eq!(contexts()?, ["1"]);
        return Ok(());
    }
    let work = || {
        let (stream, event) =
            (CudaStream::new(SECOND)?, CudaEvent::builder().device(SECOND).build()?);
        for stream in [stream.clone(), CudaStream::default_of(SECOND)?] {
            stream.scope(|| event.record())?;
            pollster::block_on(event.completion())?;
            stream.wait_event(&event)?;
            stream.query().and(stream.synchronize()).and(event.synchronize())?;
            CudaEvent::elapsed_time(&event, &event)?;
        }
        stream.fork(|| Ok(()))?.join()?;
        Worker::new(SECOND, || Ok(()))?.call(|()| Ok(()))?;
        drop(PinnedBuffer::<f32>::new(8)?);
        cuda::memory_stats(SECOND).and(cuda::synchronize(SECOND)).and(cuda::empty_cache())?;
        cuda::current_device()
    };
    assert_eq!(
        (work()?, std::thread::spawn(work).join().unwrap()?),
        (Device::Cuda(0), Device::Cuda(0))
    );
    Ok(())
}

#[test]
fn the_stand_in_notices_a_context_on_the_first() -> Result<()> {
    if child::is_child() {
        return CudaStream::new(SECOND).and(CudaStream::new(Device::Cuda(0))).map(drop);
    }
    assert_eq!(contexts()?, ["1", "0"]);
    Ok(())
}

#[test]
fn a_fault_on_the_second_explains_an_error_while_the_first_is_current() -> Result<()> {
    if !child::is_child() {
        return contexts().map(drop);
    }
    let stream = CudaStream::new(SECOND)?;
    // SAFETY: this process runs one test, and has no other thread that reads its environment.
    unsafe { std::env::set_var("FAULT_ON_GPU_1", "1") };
    // The stand-in lacks this call, so it fails with an error that is no fault.
    assert_fails(
        flodl::testing::stall(&stream, crate::stalling::MS),
        ErrorKind::DeviceFault,
        &["illegal memory access"],
    );
    Ok(())
}
