//! What a kernel takes of a multiprocessor.

use std::fmt;

use crate::text::{grouped, percent};

/// What the compiler has given a kernel. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// The registers that each thread uses.
    pub registers: usize,
    /// The bytes that each thread stores to local memory for lack of registers.
    pub spilled_bytes: usize,
    /// The bytes of each thread's local memory: spills, and arrays that are indexed at run time.
    pub stack_bytes: usize,
    /// The bytes of each block's `__shared__` variables, without any dynamic shared memory.
    pub shared_bytes: usize,
}

impl Resources {
    /// From the assembler's verbose log.
    pub(super) fn from_log(log: &str, symbol: &str) -> Option<Self> {
        let section = log
            .split("Compiling entry function '")
            .find(|section| section.split('\'').next() == Some(symbol))?;
        let before =
            |words: &str| section.split_once(words)?.0.split_whitespace().next_back()?.parse().ok();
        Some(Self {
            registers: before(" registers")?,
            spilled_bytes: before(" bytes spill stores")?,
            stack_bytes: before(" bytes stack frame")?,
            shared_bytes: before(" bytes smem").unwrap_or(0),
        })
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [spilled, stack, shared] =
            [self.spilled_bytes, self.stack_bytes, self.shared_bytes].map(grouped);
        write!(
            f,
            "{} registers, {spilled} bytes spilled, {stack} of stack, {shared} of static shared memory",
            self.registers
        )
    }
}

/// How much of a multiprocessor a launch can fill. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Occupancy {
    /// How many blocks one multiprocessor can run at once.
    pub blocks: usize,
    /// The warps of the resident blocks, as a fraction of the most warps that a multiprocessor can hold.
    pub share: f64,
}

impl fmt::Display for Occupancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} occupancy, blocks on a multiprocessor: {}", percent(self.share), self.blocks)
    }
}
