//! The source of an attention kernel. Its sizes are all parameters, so one source serves every shape.

use super::{BOX, Boxes, Family, Launch, Pointer, SHARED_BYTES};
use crate::fusion::Target;
use crate::fusion::program::{FusedAttention, Operand, Slot, Stage};

pub(super) const INSTRUCTIONS: &str = include_str!("instructions.cuh");
pub(crate) const PRELUDE: &str =
    concat!(include_str!("tiles.cuh"), include_str!("pipeline.cuh"), include_str!("attention.cuh"));

/// These are as in `tiles.cuh` and `pipeline.cuh`.
const TILE_BYTES: usize = 2 * BOX * BOX;
const WARP_ROWS: usize = 16;
const NUMBERS_AND_GATES: usize = 8 * BOX + 16;
const MOST_STAGES: usize = 12;

impl Stage {
    fn function(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::QueryGradient => "query_gradient",
            Self::KeyGradients => "key_gradients",
        }
    }
}

impl FusedAttention {
    /// The kernel takes the pointers to the numbers of each query, the `Shape`, and then the tensor maps.
    pub(super) fn launch(&self, target: &Target) -> Option<Launch> {
        let &[batch, heads, queries, _] = self.tensors[&Slot::Query].sizes() else { return None };
        let &[_, key_heads, keys, _] = self.tensors[&Slot::Key].sizes() else { return None };
        let shape = [batch, heads, heads / key_heads, queries, keys].map(|size| size as u64);
        let (mut pointers, mut maps, mut fields) = (Vec::new(), Vec::new(), String::new());
        for (slot, tensor) in &self.tensors {
            let writes = self.stage.writes().contains(slot);
            let value = if matches!(slot, Slot::LogSums | Slot::Deltas) {
                pointers.push(Pointer::to(tensor, writes)?);
                format!("(float*)p{}", pointers.len() - 1)
            } else {
                maps.push(Boxes::of(tensor, box_rows(tensor, writes), writes)?);
                format!("&m{}", maps.len() - 1)
            };
            fields += &format!(".{} = {value}, ", slot.field());
        }
        let parameters = (pointers.iter().enumerate().map(|(at, own)| own.parameter(at)))
            .chain((0..=shape.len()).map(|at| format!("u64 n{at}")))
            .chain((0..maps.len()).map(|at| format!("const __grid_constant__ TensorMap m{at}")));
        let parameters = Vec::from_iter(parameters).join(", ");

        let groups = self.groups(target);
        let (settings, shared_bytes) = self.settings(groups)?;
        let (function, threads) = (self.stage.function(), 128 * (groups + 1));
        let name = format!("fused_attention_{function}");
        let source = format!(
            "{settings}__global__ void __launch_bounds__({threads}, 1) {name}({parameters}) {{\n  \
               const Shape shape{{unsigned(n0), unsigned(n1), unsigned(n2), unsigned(n3), unsigned(n4), \
               float_of_bits(n5)}};\n  \
               Attention<Settings>{{shape, {{{fields}}}}}.{function}();\n}}\n"
        );
        Some(Launch {
            family: Family::Attention,
            name,
            source,
            pointers,
            sizes: [&shape[..], &[self.scale.to_bits().into()]].concat(),
            maps,
            blocks: self.turns(groups).min(target.multiprocessors),
            threads,
            shared_bytes,
            starts_early: false,
        })
    }

    /// How many groups of four warps compute. Four have registers enough only for the forward pass.
    fn groups(&self, target: &Target) -> usize {
        if self.stage == Stage::Forward && self.turns(4) >= target.multiprocessors { 4 } else { 2 }
    }

    /// How many equal pieces of work the blocks share.
    fn turns(&self, groups: usize) -> usize {
        let own = if self.stage == Stage::KeyGradients { Slot::Key } else { Slot::Query };
        let sizes = self.tensors[&own].sizes();
        let items = sizes[2].div_ceil(groups * BOX);
        sizes[0] * sizes[1] * items.div_ceil(1 + usize::from(self.is_causal))
    }

    /// The share of the multiprocessors' time for which they have work.
    pub(in crate::fusion) fn occupancy(&self, target: &Target) -> f64 {
        let turns = self.turns(self.groups(target));
        turns as f64 / turns.next_multiple_of(target.multiprocessors) as f64
    }

    /// The `Settings` of `pipeline.cuh`, and the shared memory that they need.
    fn settings(&self, groups: usize) -> Option<(String, usize)> {
        let (dtype, is_causal) = (self.dtype()?, self.is_causal);
        let bias_rows = self.tensors.get(&Slot::Bias).map_or(0, |bias| box_rows(bias, false));
        let gives_bias_gradient = self.tensors.contains_key(&Slot::OfBias);
        let tiles = groups.max(2 + if bias_rows > 0 { groups } else { 0 });
        let (stage, writers) = (tiles * TILE_BYTES + NUMBERS_AND_GATES, 2 * groups * TILE_BYTES);
        let stages = ((SHARED_BYTES - writers) / stage).min(MOST_STAGES);
        let text = format!(
            "struct Settings {{\n  \
               using Element = {dtype};\n  \
               static constexpr int kGroups = {groups}, kStages = {stages}, kBiasRows = {bias_rows};\n  \
               static constexpr bool kIsCausal = {is_causal}, kGivesBiasGradient = {gives_bias_gradient};\n}};\n"
        );
        Some((text, writers + stages * stage))
    }
}

/// Each warp stores its own rows. Only a bias can have a single row.
fn box_rows(tensor: &Operand, is_written: bool) -> usize {
    match tensor.sizes() {
        _ if is_written => WARP_ROWS,
        [.., 1, _] => 1,
        _ => BOX,
    }
}

impl Slot {
    /// Its name among the `Tensors` of `attention.cuh`, which has them in the same order.
    fn field(self) -> &'static str {
        match self {
            Self::LogSums => "log_sums",
            Self::Deltas => "deltas",
            Self::Query => "query",
            Self::Key => "key",
            Self::Value => "value",
            Self::Bias => "bias",
            Self::Output => "output",
            Self::OfOutput => "of_output",
            Self::OfQuery => "of_query",
            Self::OfBias => "of_bias",
            Self::OfKey => "of_key",
            Self::OfValue => "of_value",
        }
    }
}
