use std::error::Error;

use cudarc::driver::{CudaContext, result::memset_d8_async};
use flodl::{CudaStream, DType, Device, Tensor};

pub fn filled_by_cudarc(length: usize, byte: u8) -> Result<Tensor, Box<dyn Error>> {
    let device = Device::Cuda(0);
    let x = Tensor::zeros(&[length], DType::U8.into())?.to(device)?;
    let theirs = CudaContext::new(0)?.new_stream()?;
    // SAFETY: the stream lives as long as the clone.
    let ours = unsafe { CudaStream::from_raw(theirs.cu_stream().cast(), device, theirs.clone()) }?;
    ours.wait_stream(&CudaStream::current(device)?)?;
    // SAFETY: `x` has that many bytes, and the wait below comes before it is used or dropped.
    unsafe { memset_d8_async(x.data_ptr() as u64, byte, length, theirs.cu_stream()) }?;
    CudaStream::current(device)?.wait_stream(&ours)?;
    Ok(x)
}
