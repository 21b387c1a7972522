//! The compiler's questions to the device.

use super::program::{Call, Operand, Program};
use crate::Tensor;

/// What only the device can tell the compiler. The defaults are for a thread that has none.
pub(crate) trait Trials {
    /// The workspace of a call, if libtorch lays its results out as the call says.
    fn rehearse(&mut self, _: &Call) -> Option<usize> {
        None
    }

    /// The calls that `body` would make on the device, where a graph can hold them all. It runs none.
    fn record(&mut self, _body: &dyn Fn() -> crate::Result<Vec<Tensor>>) -> Option<Fragment> {
        None
    }

    /// The value of an operand after a program that needs no input, on the host.
    fn evaluate(&mut self, _: &Program, _: &Operand) -> Option<Tensor> {
        None
    }

    fn can_time(&self) -> bool {
        false
    }

    /// For each list of alternatives, the index of the fastest. Index 0 is the default, and wins if any alternative
    /// needs more than `limit` bytes.
    fn fastest(&mut self, _contests: Vec<Vec<Program>>, _limit: usize) -> Vec<usize> {
        Vec::new()
    }
}

/// Some calls, and the tensors that their code returned.
pub(crate) struct Fragment {
    pub program: Program,
    pub tensors: Vec<Operand>,
}

pub(crate) struct NoTrials;

impl Trials for NoTrials {}
