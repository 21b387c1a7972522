//! Group norm as three loops: a large one for the statistics of each channel of each sample, a small one that combines
//! them by group, and a large one that normalises. The large loops ignore groups, and suit any layout.

use super::reduce::way;
use super::{Rule, Signature};
use crate::dtype::DType;
use crate::fusion::loops::{Builder, Fold, Function, Loop, Mask, Val, Way, held_as, mask_of};
use crate::fusion::program::{Operand, Program};

/// Masks for the small loops' axes, which are `[sample, group, channel within the group]`.
const SAMPLES: Mask = 0b001;
const MEMBERS: Mask = 0b100;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "native_group_norm" => forward,
        "native_group_norm_backward" => backward,
        _ => return None,
    })
}

struct Groups<'a> {
    input: &'a Operand,
    weight: Option<&'a Operand>,
    large: Builder,
    small: Builder,
    sizes: [usize; 3],
    /// How many elements a channel of a sample has.
    places: f64,
    dtype: DType,
}

impl<'a> Groups<'a> {
    fn new(call: &'a Signature<'_>) -> Option<Self> {
        let (input, groups) =
            (call.tensor("input")?, usize::try_from(call.integer("group")?).ok()?);
        let &[samples, channels, ..] = input.sizes() else { return None };
        let sizes = [samples, groups, channels / groups];
        Some(Self {
            input,
            weight: call.optional("weight")?,
            large: Builder::new(input.sizes()),
            small: Builder::new(&sizes),
            sizes,
            places: (input.numel() / samples / channels) as f64,
            dtype: held_as(input.real_dtype()?),
        })
    }

    /// `N` temporary tensors of shape `[samples, channels]`.
    fn tables<const N: usize>(&self, program: &mut Program) -> [Operand; N] {
        std::array::from_fn(|_| program.scratch(self.dtype, &self.input.sizes()[..2]))
    }

    /// The input minus `means`, which holds for each channel the mean of that channel's group.
    fn centred(&self, means: &Operand) -> Option<Val<'_>> {
        Some(self.large.load(self.input)? - self.of_channel(means)?)
    }

    fn of_channel(&self, table: &Operand) -> Option<Val<'_>> {
        Some(self.large.read(self.large.access(table, 0..)?))
    }

    /// The axes of a channel, and how a reduction goes along them.
    fn within_channel(&self) -> (Mask, Way) {
        let places = mask_of(2..self.input.sizes().len());
        (places, way(self.input, places))
    }

    fn write(&self, table: &Operand, total: Val<'_>) -> Option<()> {
        self.large.access(table, 0..).map(|access| self.large.write(access, total))
    }

    fn sum_into(&self, table: &Operand, value: Val<'_>) -> Option<()> {
        let (places, way) = self.within_channel();
        self.write(table, value.reduce(Fold::Sum, places, way))
    }

    /// With its last axis, the channels, as groups and their members.
    fn grouped(&self, tensor: &Operand) -> Option<Operand> {
        let mut tensor = tensor.clone();
        let layout = &mut tensor.form.layout;
        let (_, stride) = (layout.sizes.pop(), layout.strides.pop()?);
        layout.sizes.extend(&self.sizes[1..]);
        layout.strides.extend([stride * self.sizes[2], stride]);
        Some(tensor)
    }

    fn load(&self, by_channel: &Operand) -> Option<Val<'_>> {
        Some(self.small.load(&self.grouped(by_channel)?)?.to(self.dtype))
    }

    fn store(&self, by_channel: &Operand, value: Val<'_>) -> Option<()> {
        self.small.store(&self.grouped(by_channel)?, value)
    }

    fn of_group(&self, statistic: &Operand) -> Option<Val<'_>> {
        Some(self.small.read(self.small.access(statistic, 0..)?).to(self.dtype))
    }

    fn average<'b>(&self, value: Val<'b>) -> Val<'b> {
        value.reduce(Fold::Sum, MEMBERS, Way::Across) / self.sizes[2] as f64
    }

    fn weighted<'b>(&'b self, value: Val<'b>) -> Option<Val<'b>> {
        self.weight.map_or(Some(value), |weight| Some(value * self.load(weight)?))
    }
}

fn forward(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let on = Groups::new(call)?;
    let [means, squares, centre, gain, level] = on.tables(program);
    let (places, way) = on.within_channel();
    let totals = on.large.load(on.input)?.moments(places, way);
    on.write(&means, totals.0)?;
    on.write(&squares, totals.1)?;
    let summing = on.large.finish();

    // The variance between the channels of a group, and that within them.
    let (mean, between) = on.load(&means)?.moments(MEMBERS, Way::Across);
    let variance = between / on.sizes[2] as f64 + on.average(on.load(&squares)?) / on.places;
    let scale = (variance + call.real("eps")?).apply(Function::Rsqrt);
    for (at, value) in [(1, mean), (2, scale)] {
        on.small.write(on.small.access(call.result(at)?, 0..)?, value);
    }
    let bias = call.optional("bias")?.map_or(Some(mean.like(0.0)), |bias| on.load(bias))?;
    on.store(&gain, on.weighted(scale)?)?;
    on.store(&centre, mean)?;
    on.store(&level, bias)?;

    let y = on.centred(&centre)?.mul_add(on.of_channel(&gain)?, on.of_channel(&level)?);
    on.large.store(call.result(0)?, y)?;
    Some(vec![summing, on.small.finish(), on.large.finish()])
}

fn backward(call: &Signature<'_>, program: &mut Program) -> Option<Vec<Loop>> {
    let on = Groups::new(call)?;
    let [centre, totals, moments, gain, slope, level] = on.tables(program);
    // A maximum over equal numbers changes no value. Being a reduction, it keeps this loop from joining the large
    // loops, whose runs of channels would be cut at each group. It can still join the forward pass's small loop.
    let mean = on.of_group(call.tensor("mean")?)?;
    on.store(&centre, mean.reduce(Fold::Max, MEMBERS, Way::Across))?;
    let grad = || Some(on.large.load(call.tensor("grad_out")?)?.to(on.dtype));
    on.sum_into(&totals, grad()?)?;
    on.sum_into(&moments, grad()? * on.centred(&centre)?)?;
    let mut loops = vec![on.small.finish(), on.large.finish()];

    // The sum of the gradient, and that of its product with the normalised input.
    let (scale, total) = (|| on.of_group(call.tensor("rstd")?), || on.load(&totals));
    let moment = || Some(on.load(&moments)? * scale()?);
    if let Some(result) = call.result(0) {
        let share = |sum| Some(on.average(on.weighted(sum)?) / -on.places * scale()?);
        let by = share(moment()?)? * scale()?;
        on.store(&gain, on.weighted(scale()?)?)?;
        on.store(&slope, by)?;
        on.store(&level, share(total()?)?)?;
        let rest = on.centred(&centre)?.mul_add(on.of_channel(&slope)?, on.of_channel(&level)?);
        on.large.store(result, grad()?.mul_add(on.of_channel(&gain)?, rest))?;
        loops.extend([on.small.finish(), on.large.finish()]);
    }
    for (at, result) in [1, 2].into_iter().filter_map(|at| Some((at, call.result(at)?))) {
        let each = if at == 1 { moment()? } else { total()? };
        on.store(result, each.reduce(Fold::Sum, SAMPLES, Way::Down))?;
        loops.push(on.small.finish());
    }
    Some(loops)
}
