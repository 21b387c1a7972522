//! From loops to CUDA source. `scope` checks that a loop fits the one shape that kernels have, `plan`
//! shares it out among threads, and `part` writes it. This file joins parts into a kernel, and `product` makes
//! one the epilogue of a matrix product. `attention` has kernels that are written by hand.
//!
//! Offsets are in the pointers, so layers of one shape share a kernel. Sizes and strides are holes in a
//! `template`, and the step's `set` of kernels fills each with a literal or a parameter.

mod attention;
mod part;
mod plan;
mod product;
mod scope;
mod set;
mod template;

pub(crate) use attention::PRELUDE as ATTENTION_PRELUDE;
pub(super) use plan::{Plan, SECTOR};
pub(super) use product::TILE_HEIGHT;
pub(crate) use set::KernelSet;
pub(super) use set::Sizing;

use std::fmt::Write;

use super::Target;
use super::program::{Buffer, BufferId, Node, Operand, Program, Work};
use crate::cuda::{Kernel, KernelBuilder};
use crate::dtype::DType;
use crate::raw::Layout;
use part::{Part, Weight};
use template::{SIZE_ARGUMENTS, SIZE_PARAMETERS, Template, hole};

/// Both preludes are put before each kernel's source. `DEVICE_PRELUDE` is for a GPU only; `PRELUDE` is portable.
const DEVICE_PRELUDE: &str = include_str!("device.cuh");
pub(crate) const PRELUDE: &str = concat!(
    include_str!("numbers.cuh"),
    include_str!("runs.cuh"),
    include_str!("random.cuh"),
    include_str!("reduce.cuh")
);

const HOPPER_PRELUDE: &str = include_str!("hopper.cuh");

/// The elements in a line of a box that the tensor memory accelerator (TMA) copies.
pub(crate) const BOX: usize = 64;
/// What a block may have of shared memory, on compute capability 9.0.
const SHARED_BYTES: usize = 227 << 10;

/// A kernel is named for this many of its operators, which is how a profiler shows it.
const NAMED_OPERATORS: usize = 5;

/// All of CUDA's versions take 4 KiB of parameters, and each of ours has 8 bytes.
pub(crate) const MOST_PARAMETERS: usize = 512;

/// A program with fewer kernels gains too little from launching them early.
const FEWEST_TO_OVERLAP: usize = 32;
/// A kernel that starts early asks for this much of its weights while it waits. More would not stay in the cache.
const MOST_PREFETCHED: usize = 16 << 20;

/// A kernel's parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    pub buffer: BufferId,
    pub dtype: DType,
    pub offset: usize,
    pub writes: bool,
}

/// A tensor that a kernel copies in boxes of `rows` lines, through a tensor map.
#[derive(Clone)]
pub(crate) struct Boxes {
    pub start: Pointer,
    pub layout: Layout,
    pub rows: usize,
}

/// Which preludes a kernel needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Loops,
    Product,
    Attention,
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub family: Family,
    /// That of the source's `__global__` function.
    pub name: String,
    pub source: String,
    pub pointers: Vec<Pointer>,
    /// The arguments that follow the pointers. Each is declared as `u64`.
    pub sizes: Vec<u64>,
    /// A tensor map of each comes last.
    pub maps: Vec<Boxes>,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// It may be launched before the previous kernel has ended, and waits for that itself.
    pub starts_early: bool,
}

impl Launch {
    /// For a GPU.
    pub fn builder(&self) -> KernelBuilder {
        let (own, options): (&[_], &[_]) = match self.family {
            Family::Loops => (&[], &[]),
            Family::Product => {
                (&[HOPPER_PRELUDE, product::PRELUDE], &["-DIS_PRODUCT", "-arch=sm_90a"])
            }
            Family::Attention => {
                (&[HOPPER_PRELUDE, attention::INSTRUCTIONS, ATTENTION_PRELUDE], &["-arch=sm_90a"])
            }
        };
        let source = [DEVICE_PRELUDE, PRELUDE, &own.concat(), &self.source].concat();
        let builder = Kernel::builder(&source, &self.name);
        options
            .iter()
            .fold(builder.option("--fmad=false"), |builder, &option| builder.option(option))
    }

    /// `None` unless each of the node's loops has a plan, and all the plans have the same number of threads.
    pub(super) fn of(
        node: &Node,
        program: &Program,
        target: &Target,
        kernels: &KernelSet,
        sizing: Sizing,
    ) -> Option<Self> {
        let words = node.operators.iter().take(NAMED_OPERATORS).map(|name| name.trim_matches('_'));
        let name = words.fold("fused".to_owned(), |name, word| format!("{name}_{word}"));
        match &node.work {
            Work::Product(own) => return own.launch(name, (program, target), (kernels, sizing)),
            Work::Attention(own) => return own.launch(target),
            _ => {}
        }
        let mut alike: Vec<Vec<Part>> = Vec::new();
        for body in node.loops() {
            let part = Part::with_plan(body, Plan::of(body, target)?, program);
            match alike.iter_mut().find(|parts| parts[0].is_like(&part)) {
                Some(parts) => parts.push(part),
                None => alike.push(vec![part]),
            }
        }
        let parts = || alike.iter().flatten();
        let threads = parts().next()?.plan.threads();
        parts().all(|part| part.plan.threads() == threads).then_some(())?;
        let pointers: Vec<_> = parts().flat_map(|part| part.pointers.iter().copied()).collect();
        let starts_early = overlaps_launches(program, target);
        let text = template(&name, &alike, threads, starts_early);
        let room = MOST_PARAMETERS.saturating_sub(pointers.len());
        let (source, sizes) = kernels.specialise(&Template::parse(&text), sizing, room);
        Some(Self {
            family: Family::Loops,
            name,
            source,
            pointers,
            sizes,
            maps: Vec::new(),
            blocks: parts().map(|part| part.plan.blocks()).sum(),
            threads,
            shared_bytes: parts().map(|part| part.plan.shared_bytes).max().unwrap_or(0),
            starts_early,
        })
    }
}

/// Whether the program is a long chain of loops, as decoding is. The gaps between its kernels are then a tenth of
/// its time, and CUDA's programmatic dependent launches close them.
fn overlaps_launches(program: &Program, target: &Target) -> bool {
    target.has_wgmma
        && program.nodes.len() >= FEWEST_TO_OVERLAP
        && program.marks.is_empty()
        && program.nodes.iter().all(|node| matches!(node.work, Work::Loops(_)))
}

/// Each part has a range of the blocks. Those that differ only in their pointers share a function.
fn template(name: &str, alike: &[Vec<Part>], threads: usize, starts_early: bool) -> String {
    let (mut functions, mut parameters, mut calls) = (String::new(), Vec::new(), String::new());
    let count = |blocks: usize, points| hole(blocks, "unsigned($)", blocks as u64, points);
    let (mut first_block, mut points_before) = (0, 0);
    for (number, parts) in alike.iter().enumerate() {
        let (Part { function, pointers, plan, points, weights }, first) =
            (&parts[0], parameters.len());
        let _ = writeln!(functions, "__device__ __forceinline__ void part{number}{function}");
        for pointer in parts.iter().flat_map(|part| &part.pointers) {
            parameters.push(pointer.parameter(parameters.len()));
        }
        let choice = |at: usize| {
            let of_part = |part: usize| format!("p{}", first + part * pointers.len() + at);
            (1..parts.len()).fold(of_part(0), |rest, part| {
                format!("which == {part} ? {} : {rest}", of_part(part))
            })
        };
        let cast = |(at, pointer): (usize, &Pointer)| {
            format!("static_cast<{}>({}), ", pointer.declaration(), choice(at))
        };
        let (blocks, arguments) =
            (plan.blocks(), String::from_iter(pointers.iter().enumerate().map(cast)));
        let start = count(first_block, points_before);
        points_before += points * parts.len();
        first_block += blocks * parts.len();
        let (end, blocks) = (count(first_block, points_before), count(blocks, *points));
        // Dividing by a parameter is slow, and the compiler cannot tell that this quotient is zero.
        let which = if parts.len() == 1 {
            "0".to_owned()
        } else {
            format!("(blockIdx.x - {start}) / {blocks}")
        };
        let (block, mut early) =
            (format!("blockIdx.x - {start} - which * {blocks}"), String::new());
        if starts_early {
            let share =
                (MOST_PREFETCHED / (weights.len() * parts.len()).max(1)) & !(Buffer::ALIGNMENT - 1);
            for &Weight { pointer, bytes, block_bytes } in weights {
                let [each, end] =
                    [block_bytes, bytes.min(share)].map(|bytes| count(bytes, *points));
                let _ =
                    writeln!(early, "    prefetch({}, {block}, {each}, {end});", choice(pointer));
            }
            early += "    wait_for_previous_kernel();\n";
        }
        let _ = writeln!(
            calls,
            "  if (blockIdx.x < {end}) {{\n    \
               const unsigned which = {which};\n{early}    \
               return part{number}({arguments}{block}{SIZE_ARGUMENTS});\n  }}"
        );
    }
    let parameters = parameters.join(", ");
    let text = format!(
        "{functions}__global__ void __launch_bounds__({threads}) {name}({parameters}{SIZE_PARAMETERS}) {{\n{calls}}}\n"
    );
    // The CUDA compiler treats data behind a `const __restrict__` pointer as constant, and may load it before the wait.
    if starts_early { text.replace(" __restrict__", "") } else { text }
}

impl Boxes {
    fn of(tensor: &Operand, rows: usize, writes: bool) -> Option<Self> {
        Some(Self { start: Pointer::to(tensor, writes)?, layout: tensor.form.layout.clone(), rows })
    }
}

impl Pointer {
    fn to(Operand { buffer, form, .. }: &Operand, writes: bool) -> Option<Self> {
        Some(Self {
            buffer: *buffer,
            dtype: form.plain_dtype()?,
            offset: form.layout.offset,
            writes,
        })
    }

    pub fn byte_offset(&self) -> usize {
        self.offset * self.dtype.size()
    }

    /// As the kernel's parameter with this number.
    fn parameter(&self, number: usize) -> String {
        format!("{}void* __restrict__ p{number}", if self.writes { "" } else { "const " })
    }

    fn declaration(&self) -> String {
        format!("{}{}*", if self.writes { "" } else { "const " }, self.dtype)
    }
}
