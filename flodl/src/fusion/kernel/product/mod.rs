//! The source of a kernel that multiplies two matrices and runs a loop on the result. `product.cuh` has all
//! that is the same for every such kernel.

use super::part::Part;
use super::template::{SIZE_ARGUMENTS, SIZE_PARAMETERS, Template, size};
use super::{
    BOX, Boxes, Family, KernelSet, Launch, MOST_PARAMETERS, Plan, Pointer, SHARED_BYTES, Sizing,
};
use crate::fusion::Target;
use crate::fusion::loops::Way;
use crate::fusion::program::{Factors, FusedProduct, Lines, Program, Tiling};

pub(super) const PRELUDE: &str = include_str!("product.cuh");

/// These are as in `product.cuh`.
pub(in crate::fusion) const TILE_HEIGHT: usize = 128;
const THREADS: usize = 640;
const INSTRUCTION_WIDTH: usize = 128;

/// The alignment of a box in shared memory.
const BOX_ALIGNMENT: usize = 1024;
const MOST_STAGES: usize = 8;
/// A product with a shorter inner dimension is limited by memory, so a cluster's shared loads do not help.
const LEAST_DEPTH_FOR_CLUSTERS: usize = 256;

impl Tiling {
    /// The tilings worth timing for these factors.
    pub fn candidates(factors: &Factors) -> Vec<Self> {
        let [rows, depth, columns] = factors.lengths();
        let widths: &[usize] = match columns {
            ..=64 => &[64],
            65..=128 => &[128],
            _ => &[256, 128],
        };
        let shares = |width| width > BOX && rows > TILE_HEIGHT && depth >= LEAST_DEPTH_FOR_CLUSTERS;
        widths
            .iter()
            .map(|&width| Self { width, cluster: 1 + usize::from(shares(width)) })
            .collect()
    }

    /// How many blocks would have work if each took one tile.
    pub fn tiles(&self, factors: &Factors) -> usize {
        let [rows, _, columns] = factors.lengths();
        rows.div_ceil(TILE_HEIGHT).next_multiple_of(self.cluster) * columns.div_ceil(self.width)
    }
}

/// How a block divides its shared memory.
struct Room {
    for_loop: usize,
    stages: usize,
    total: usize,
}

impl Room {
    fn of(product: &FusedProduct, plan: &Plan) -> Option<Self> {
        let width = product.tiling.width;
        // Reductions across a tile's row stay within a warp.
        let needed = product.epilogue.axes_reduced(Way::Down).map_or(0, |_| plan.shared_bytes);
        let for_loop = needed.next_multiple_of(BOX_ALIGNMENT);
        let (stage, tile) = ((TILE_HEIGHT + width) * BOX * 2, TILE_HEIGHT * (width + 8) * 2);
        let others = for_loop + tile + 16 * (1 + MOST_STAGES);
        let stages = (SHARED_BYTES.checked_sub(others)? / stage).min(MOST_STAGES);
        (stages >= 2).then_some(Self { for_loop, stages, total: others + stages * stage })
    }
}

impl FusedProduct {
    pub(in crate::fusion) fn has_kernel(&self, target: &Target) -> bool {
        self.plan(target).and_then(|plan| Room::of(self, &plan)).is_some()
    }

    fn plan(&self, target: &Target) -> Option<Plan> {
        Plan::of_epilogue(&self.epilogue, self.columns, self.tiling.width, target)
    }

    /// The kernel takes the loop's pointers, the bias, the sizes, and then a tensor map of each factor.
    pub(super) fn launch(
        &self,
        name: String,
        (program, target): (&Program, &Target),
        (kernels, sizing): (&KernelSet, Sizing),
    ) -> Option<Launch> {
        let (Self { factors, tiling, epilogue, .. }, plan) = (self, self.plan(target)?);
        let room = Room::of(self, &plan)?;
        let Part { function, mut pointers, .. } = Part::with_plan(epilogue, plan, program);
        let arguments: String = (pointers.iter().enumerate())
            .map(|(at, pointer)| format!("static_cast<{}>(p{at}), ", pointer.declaration()))
            .collect();
        let bias =
            factors.bias.as_ref().map_or("nullptr".to_owned(), |_| format!("p{}", pointers.len()));
        pointers.extend(factors.bias.as_ref().and_then(|bias| Pointer::to(bias, false)));
        let parameters =
            Vec::from_iter(pointers.iter().enumerate().map(|(at, own)| own.parameter(at)))
                .join(", ");
        let lines = [Lines::of(&factors.left)?, Lines::of(&factors.right)?];
        let (settings, lengths) =
            (self.settings(&room, &lines), factors.lengths().map(size).join(", "));
        let (dtype, Tiling { width, cluster }) = (factors.dtype, *tiling);
        let text = format!(
            "{settings}\
             using LoopTile = Tile<{dtype}, {width}>;\n\
             __device__ __forceinline__ void epilogue{function}\
             __global__ void __launch_bounds__({THREADS}, 1) __cluster_dims__({cluster}, 1, 1) {name}(\
             {parameters}{SIZE_PARAMETERS}, const __grid_constant__ TensorMap left, \
             const __grid_constant__ TensorMap right) {{\n  \
               using Index = unsigned;\n  \
               const Product<Tiling> product{{{{{lengths}}}}};\n  \
               product.run(left, right, static_cast<const {dtype}*>({bias}), \
               [&](const LoopTile& tile) {{ epilogue({arguments}tile{SIZE_ARGUMENTS}); }});\n}}\n"
        );
        let (source, sizes) =
            kernels.specialise(&Template::parse(&text), sizing, MOST_PARAMETERS / 2);
        Some(Launch {
            family: Family::Product,
            name,
            source,
            pointers,
            sizes,
            maps: lines
                .iter()
                .map(|own| Boxes::of(&own.matrix, BOX, false))
                .collect::<Option<_>>()?,
            blocks: tiling.tiles(factors).min(target.multiprocessors / cluster * cluster),
            threads: THREADS,
            shared_bytes: room.total,
            starts_early: false,
        })
    }

    /// The `Tiling` of `product.cuh`. An instruction must spell out each of its registers.
    fn settings(
        &self,
        &Room { for_loop, stages, .. }: &Room,
        [left, right]: &[Lines; 2],
    ) -> String {
        let (Tiling { width, cluster }, dtype) = (self.tiling, self.factors.dtype);
        let (has_bias, left_runs_deep, right_runs_deep) =
            (self.factors.bias.is_some(), left.are_rows, !right.are_rows);
        let columns = width.min(INSTRUCTION_WIDTH);
        let list =
            |item: &dyn Fn(usize) -> String| Vec::from_iter((0..columns / 2).map(item)).join(", ");
        let (registers, sums) =
            (list(&|at| format!("%{at}")), list(&|at| format!("\"+f\"(sums[{at}])")));
        let [a, b, adds] = [0, 1, 2].map(|at| columns / 2 + at);
        let [turn_left, turn_right] = [left_runs_deep, right_runs_deep].map(|deep| u8::from(!deep));
        format!(
            "struct Tiling {{\n  \
               using Element = {dtype};\n  \
               static constexpr int kWidth = {width}, kStages = {stages}, kCluster = {cluster}, kLoopBytes = {for_loop};\n  \
               static constexpr bool kHasBias = {has_bias}, kLeftRunsDeep = {left_runs_deep}, kRightRunsDeep = {right_runs_deep};\n\
             #ifdef __CUDA_ARCH__\n  \
               __device__ __forceinline__ static void multiply(float* sums, u64 left, u64 right, bool adds) {{\n    \
                 asm volatile(\"{{ .reg .pred adds; setp.ne.b32 adds, %{adds}, 0; \
                 wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {{{registers}}}, %{a}, %{b}, \
                 adds, 1, 1, {turn_left}, {turn_right}; }}\" : {sums} : \"l\"(left), \"l\"(right), \"r\"(int(adds)));\n  \
               }}\n\
             #endif\n}};\n"
        )
    }
}
