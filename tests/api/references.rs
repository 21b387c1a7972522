//! What librosa and eventcv give, from `scripts/make_pipeline_fixtures.py`.

use std::io::Write;

use flodl::testing::test_device;
use flodl::{Result, Tensor, io};

/// On the test device.
pub fn reference(name: &str) -> Result<Tensor> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(include_bytes!("files/pipelines.npz"))?;
    let (_, tensor) = io::read(file.path())?.into_iter().find(|(key, _)| key == name).unwrap();
    tensor.to(test_device())
}
