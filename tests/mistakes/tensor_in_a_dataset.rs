//! says: a `Tensor` cannot leave the thread that made it
//! says: hold a `SharedTensor`
//! not: NonNull

use flodl::{Result, Tensor};

struct Rows(Tensor);

impl flodl::data::Dataset for Rows {
    type Sample = Tensor;

    fn len(&self) -> usize {
        1
    }

    fn get(&self, index: usize) -> Result<Tensor> {
        self.0.get(index)
    }
}

fn main() {}
