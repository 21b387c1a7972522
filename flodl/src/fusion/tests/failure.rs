//! What is left when a fused step cannot be captured.

use super::{H100, SITE};
use crate::error::Result;
use crate::fusion::program::Work;
use crate::fusion::{Fused, Loaded, trace};
use crate::raw::cuda::{GraphHandle, exclude_captures};
use crate::testing::{cuda_test, test_device, test_opts};
use crate::{CudaStream, Tensor, cuda};

#[cuda_test]
fn what_the_step_made_has_memory_again() -> Result<()> {
    let (device, x) = (test_device(), Tensor::ones(&[8, 8], test_opts())?);
    let step = || x.matmul(&x)? + 1.0;
    let stream = CudaStream::new(device)?;
    cuda::synchronize(device)?;
    // cuBLAS cannot be set up inside a capture.
    stream.scope(step)?;

    let _alone = exclude_captures();
    let (first, (result, traced)) =
        GraphHandle::capture(stream.id, &[], SITE, || trace(device, SITE, step))?;
    let mut fused = Fused::new(traced, &H100).unwrap();
    let Work::Call(product) = &mut fused.program.nodes[0].work else { panic!("{fused}") };
    product.results[0].as_mut().unwrap().form.layout.strides.reverse();
    let loaded = Loaded::new(&fused, &stream, SITE)?;
    drop(first);

    let second = GraphHandle::capture(stream.id, &[], SITE, || loaded.queue(SITE));
    let error = second.err().unwrap();
    assert!(error.message().contains("is not laid out as it was"), "{error}");
    assert!(result.address().is_null());
    loaded.abandon(SITE);
    cuda::empty_cache()?;
    result.copy_(&step()?)?;
    assert_eq!(result.to_vec::<f32>()?, [9.0; 64]);
    Ok(())
}
