//! Memory, streams and events that another library has too.

mod manual;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cudarc::driver::{CudaContext, DevicePtr, result};
use flodl::interop::ManagedTensor;
use flodl::prelude::*;
use flodl::testing::{assert_close, cuda_test, stall, test_device, test_opts};
use flodl::{CudaEvent, CudaStream, ErrorKind, cuda};
use serial_test::serial;

use crate::assert_fails;
use crate::stalling::{LEN, PAUSE, assert_all, current, filled, raced, trample};

/// `DLManagedTensorVersioned`, as another library declares it.
#[repr(C)]
#[derive(Clone, Copy)]
struct Theirs {
    version: [u32; 2],
    context: *const AtomicUsize,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    /// The code, the bits, and the two bytes of the lanes.
    dtype: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[test]
#[serial]
fn every_dtype_and_layout_goes_through_dlpack_with_no_copy() -> Result<()> {
    use DType::*;
    for dtype in
        [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, Complex64, Complex128, F8E4M3, F8E5M2]
    {
        let whole = (Tensor::rand(&[4, 6], test_opts())? * 9)?.to_dtype(dtype)?;
        for view in [
            whole.clone(),
            whole.narrow(1, 1, 3)?.transpose(0, 1)?,
            whole.select(0, 2)?.select(0, 1)?,
            whole.narrow(0, 0, 0)?,
        ] {
            let raw = view.to_dlpack(None)?.into_raw();
            // SAFETY: it was just made, and both tensors are used in turn on one stream.
            let back = unsafe { Tensor::from_dlpack(ManagedTensor::from_raw(raw)?, None) }?;
            assert_eq!(
                (back.options(), back.shape(), back.strides()),
                (view.options(), view.shape(), view.strides())
            );
            assert!(view.numel() == 0 || back.data_ptr() == view.data_ptr());
            assert_close(&back.to_dtype(Complex128)?, &view.to_dtype(Complex128)?);
        }
    }
    let lent = filled(7)?.to_dlpack(None)?;
    trample()?;
    // SAFETY: nothing else has the memory.
    let read = move || unsafe { Tensor::from_dlpack(lent, None) }?.to_vec::<f32>();
    assert_all(&std::thread::spawn(read).join().unwrap()?, 7);
    assert_fails(filled(1)?.with_grad()?.to_dlpack(None), ErrorKind::Autograd, &["detach"]);
    assert_fails(
        filled(1)?.to_dtype(Complex64)?.conj()?.to_dlpack(None),
        ErrorKind::InvalidArgument,
        &["conjugation"],
    );
    Ok(())
}

#[test]
fn a_producers_deleter_is_called_once_whether_or_not_its_tensor_is_taken() -> Result<()> {
    unsafe extern "C" fn delete(theirs: *mut Theirs) {
        // SAFETY: the counter outlives the test's tensors.
        unsafe { (*(*theirs).context).fetch_add(1, SeqCst) };
    }
    let (mut values, deletions) = ([0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0], AtomicUsize::new(0));
    let (shape, backwards, huge) = ([2_i64, 3], [-3_i64, 1], [i64::MAX, 3]);
    let mut good = Theirs {
        version: [1, 0],
        context: &deletions,
        deleter: delete,
        flags: 0,
        data: values.as_mut_ptr().cast(),
        device: [1, 0],
        rank: 2,
        dtype: [2, 32, 1, 0],
        shape: shape.as_ptr(),
        strides: null_mut(),
        byte_offset: 4,
    };
    // SAFETY: each describes `values`, or is refused.
    let import = |theirs: &mut Theirs| unsafe {
        Tensor::from_dlpack(ManagedTensor::from_raw(std::ptr::from_mut(theirs).cast())?, None)
    };
    for (mut wrong, kind, words) in [
        (Theirs { version: [2, 0], ..good }, ErrorKind::Unsupported, "DLPack 2"),
        (Theirs { flags: 1, ..good }, ErrorKind::Unsupported, "read-only"),
        (Theirs { device: [10, 0], ..good }, ErrorKind::Unsupported, "type 10"),
        (Theirs { dtype: [1, 32, 1, 0], ..good }, ErrorKind::Unsupported, "code 1, 32 bits"),
        (Theirs { strides: backwards.as_ptr(), ..good }, ErrorKind::Unsupported, "negative"),
        (Theirs { shape: huge.as_ptr(), ..good }, ErrorKind::Shape, "no memory can hold"),
        (Theirs { strides: huge.as_ptr(), ..good }, ErrorKind::Shape, "no memory can hold"),
        (Theirs { rank: -1, ..good }, ErrorKind::Shape, "no shape"),
        (Theirs { byte_offset: 2, ..good }, ErrorKind::InvalidArgument, "not aligned"),
    ] {
        assert_fails(import(&mut wrong), kind, &[words]);
        assert_eq!(deletions.swap(0, SeqCst), 1, "{words}");
    }
    let row = import(&mut good)?.select(0, 1)?;
    row.mul_(10)?;
    assert_eq!(deletions.load(SeqCst), 0);
    drop(row);
    assert_eq!((deletions.load(SeqCst), values), (1, [0.0, 1.0, 2.0, 3.0, 40.0, 50.0, 60.0]));
    Ok(())
}

#[test]
fn an_owner_lives_as_long_as_any_view_of_its_memory() -> Result<()> {
    let values = Arc::new([1_i64, 2, 3, 4]);
    // SAFETY: the owner has the four values, which are only read.
    let x = unsafe {
        Tensor::from_raw_parts(
            values.as_ptr().cast_mut().cast(),
            &[2, 2],
            &[1, 2],
            DType::I64.into(),
            values.clone(),
        )
    }?;
    let row = x.select(0, 0)?;
    drop(x);
    assert_eq!((row.to_vec::<i64>()?, Arc::strong_count(&values)), (vec![1, 3], 2));
    drop(row);
    assert_eq!(Arc::strong_count(&values), 1);
    Ok(())
}

/// A stream of cudarc's, and flodl's handle to it.
fn cudarc_stream() -> Result<(Arc<cudarc::driver::CudaStream>, CudaStream)> {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    // SAFETY: cudarc uses the primary context, and keeps the stream while a clone lives.
    let ours = unsafe {
        CudaStream::from_raw(theirs.cu_stream().cast(), Device::Cuda(0), theirs.clone())
    }?;
    Ok((theirs, ours))
}

#[cuda_test]
fn cudarc_reads_the_right_values_only_with_the_handshake() -> Result<()> {
    let (theirs, consumer) = cudarc_stream()?;
    for waits in [true, false] {
        let x = filled(0)?;
        x.fill_(1)?;
        cuda::synchronize(test_device())?;
        stall(&current()?, PAUSE)?;
        x.fill_(2)?;
        let told = if waits { consumer.clone() } else { current()? };
        let (managed, mut values) =
            (x.to_dlpack(Some(&told))?.into_raw().cast::<Theirs>(), vec![0.0_f32; LEN]);
        // SAFETY: it has that many values until its deleter is called, after the copy has ended.
        unsafe {
            result::memcpy_dtoh_async(&mut values, (*managed).data as u64, theirs.cu_stream())
                .unwrap();
            theirs.synchronize().unwrap();
            ((*managed).deleter)(managed);
        }
        assert_all(&values, if waits { 2 } else { 1 });
    }
    Ok(())
}

#[cuda_test]
fn cudarcs_memory_and_events_are_used_in_order_and_given_back_only_after_that() -> Result<()> {
    let (theirs, producer) = cudarc_stream()?;
    raced(|hold, number| {
        let (source, memory) = (filled(number)?, Arc::new(theirs.alloc_zeros::<f32>(LEN).unwrap()));
        let address = memory.device_ptr(&theirs).0;
        cuda::synchronize(test_device())?;
        producer.scope(hold)?;
        // SAFETY: both have that many values, and outlive the copy.
        unsafe {
            result::memcpy_dtod_async(
                address,
                source.data_ptr() as u64,
                4 * LEN,
                theirs.cu_stream(),
            )
        }
        .unwrap();
        let written = theirs.record_event(None).unwrap();
        // SAFETY: each owner keeps its object, and the wait orders the copy before all uses.
        let (written, x) = unsafe {
            (
                CudaEvent::from_raw(written.cu_event().cast(), test_device(), written)?,
                Tensor::from_raw_parts(address as _, &[LEN], &[1], test_opts(), memory.clone())?,
            )
        };
        current()?.wait_event(&written)?;
        let copy = x.copy()?;
        drop(x);
        assert!(current()?.query()? && Arc::strong_count(&memory) == 1);
        assert_all(&copy.to_vec()?, number);
        Ok(())
    })?;
    let mut on_host = [0.0_f32];
    // SAFETY: it is refused.
    let misplaced =
        unsafe { Tensor::from_raw_parts(on_host.as_mut_ptr().cast(), &[1], &[1], test_opts(), ()) };
    assert_fails(misplaced, ErrorKind::Device, &["is on no GPU"]);
    Ok(())
}

/// Rustdoc cannot compile it, since cudarc is no dependency of the library.
#[test]
fn the_manual_has_this_example_of_cudarc() {
    assert!(include_str!("../../../docs/interop.md").contains(include_str!("manual.rs")));
}

#[cuda_test]
fn the_manuals_example_fills_its_tensor() -> Result<()> {
    assert_eq!(manual::filled_by_cudarc(LEN, 7).unwrap().to_vec::<u8>()?, vec![7; LEN]);
    Ok(())
}
