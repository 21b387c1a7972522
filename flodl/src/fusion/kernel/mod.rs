//! From loops to CUDA source. `scope` checks that a loop fits the one shape that kernels have, `plan`
//! shares it out among threads, and `part` writes it. This file joins parts into a kernel.
//!
//! Sizes and strides are constants in the source, and offsets are in the pointers. So layers of one
//! shape share a kernel.

mod part;
mod plan;
mod scope;

pub(super) use plan::Plan;

use std::fmt::Write;

use super::Target;
use super::program::{BufferId, Node, Program};
use crate::dtype::DType;
use part::Part;

/// What a source needs before it: what only a GPU has, and then what is built on that.
pub(super) const DEVICE_PRELUDE: &str = include_str!("device.cuh");
pub(super) const PRELUDE: &str =
    concat!(include_str!("numbers.cuh"), include_str!("random.cuh"), include_str!("reduce.cuh"));

/// A kernel is named for this many of its operators, which is how a profiler shows it.
const NAMED_OPERATORS: usize = 5;

/// A kernel's parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pointer {
    pub buffer: BufferId,
    pub dtype: DType,
    pub offset: usize,
    pub writes: bool,
}

pub(super) struct Launch {
    /// That of the source's `__global__` function.
    pub name: String,
    pub source: String,
    pub pointers: Vec<Pointer>,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Launch {
    /// There is none unless each loop has a plan, and all for the same number of threads.
    pub fn of(node: &Node, program: &Program, target: &Target) -> Option<Self> {
        let mut alike: Vec<Vec<Part>> = Vec::new();
        for body in node.loops() {
            let part = Part::of(body, program, target)?;
            match alike.iter_mut().find(|parts| parts[0].is_like(&part)) {
                Some(parts) => parts.push(part),
                None => alike.push(vec![part]),
            }
        }
        let parts = || alike.iter().flatten();
        let threads = parts().next()?.plan.threads();
        let words = node.operators.iter().take(NAMED_OPERATORS).map(|name| name.trim_matches('_'));
        let name = words.fold("fused".to_owned(), |name, word| format!("{name}_{word}"));
        parts().all(|part| part.plan.threads() == threads).then(|| Self {
            source: source(&name, &alike, threads),
            name,
            pointers: parts().flat_map(|part| part.pointers.iter().copied()).collect(),
            blocks: parts().map(|part| part.plan.blocks()).sum(),
            threads,
            shared_bytes: parts().map(|part| part.plan.shared_bytes).max().unwrap_or(0),
        })
    }
}

/// Each part has a range of the blocks. Those that differ only in their pointers share a function.
fn source(name: &str, alike: &[Vec<Part>], threads: usize) -> String {
    let (mut functions, mut parameters, mut calls) = (String::new(), Vec::new(), String::new());
    let mut first_block = 0;
    for (number, parts) in alike.iter().enumerate() {
        let (Part { function, pointers, plan }, first) = (&parts[0], parameters.len());
        let _ = writeln!(functions, "__device__ __forceinline__ void part{number}{function}");
        for pointer in parts.iter().flat_map(|part| &part.pointers) {
            let access = if pointer.writes { "" } else { "const " };
            parameters.push(format!("{access}void* __restrict__ p{}", parameters.len()));
        }
        let (blocks, mut arguments) = (plan.blocks(), String::new());
        for (at, pointer) in pointers.iter().enumerate() {
            let of_part = |part: usize| format!("p{}", first + part * pointers.len() + at);
            let choice = (1..parts.len()).fold(of_part(0), |rest, part| {
                format!("which == {part} ? {} : {rest}", of_part(part))
            });
            let _ = write!(arguments, "static_cast<{}>({choice}), ", pointer.declaration());
        }
        let end = first_block + blocks * parts.len();
        let _ = writeln!(
            calls,
            "  if (blockIdx.x < {end}) {{\n    \
               const unsigned which = (blockIdx.x - {first_block}) / {blocks};\n    \
               return part{number}({arguments}blockIdx.x - {first_block} - which * {blocks});\n  }}"
        );
        first_block = end;
    }
    let parameters = parameters.join(", ");
    format!(
        "{functions}__global__ void __launch_bounds__({threads}) {name}({parameters}) {{\n{calls}}}\n"
    )
}

impl Pointer {
    fn declaration(&self) -> String {
        format!("{}{}*", if self.writes { "" } else { "const " }, self.dtype)
    }
}
