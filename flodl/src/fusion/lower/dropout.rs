//! Dropout, as a seed that libtorch draws and a loop that makes the mask from it. So the mask follows
//! the generator as any other draw does, but is not the one that libtorch's own kernel would give.

use super::{Pieces, Rule, Signature};
use crate::dtype::DType;
use crate::error::Site;
use crate::fusion::loops::{Builder, Function, Loop};
use crate::fusion::program::{Arg, Call, Program};
use crate::raw::{Use, find_op};

/// For fewer elements, drawing the seed takes about as long as libtorch's dropout.
const FEWEST: usize = 1 << 18;

pub(super) fn rule(name: &str) -> Option<Rule> {
    (name == "seeded_dropout").then_some(seeded)
}

pub(super) fn apart(call: &Call, whole: &Signature<'_>, program: &mut Program) -> Option<Pieces> {
    let drops = whole.flag(2) != Some(false) && whole.real(1).is_some_and(|p| 0.0 < p && p < 1.0);
    let device = whole.tensor(0).filter(|input| drops && input.numel() >= FEWEST)?.device;
    let seed = program.scratch(DType::I64, &[]);
    let [low, high, dtype] = [0, i64::MAX, DType::I64.code().into()].map(|n| Arg::Number(n.into()));
    let draw = Call {
        op: find_op("aten::randint.low", Site::here("dropout")).ok()?,
        args: vec![low, high, Arg::List(Vec::new()), dtype, Arg::None, Arg::Device(device)],
        results: vec![Some(seed.clone())],
        makes: vec![seed.buffer],
        ..*call
    };
    let args = vec![call.args[0].clone(), call.args[1].clone(), Arg::Tensor(seed, Use::Read)];
    Some((vec![draw], Some(Signature::new("seeded_dropout", args, call.results.clone()))))
}

fn seeded(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (result, mask, kept) = (call.result(0)?, call.result(1)?, 1.0 - call.real(1)?);
    let builder = Builder::new(result.sizes());
    let place = builder.index(0, &builder.broadcast(mask)?.at.strides);
    let stays = builder.load(call.tensor(2)?)?.with(Function::Uniform, place).lt(kept);
    builder.store(mask, stays)?;
    builder.store(result, call.value(0, result.real_dtype()?, &builder)? * stays * (1.0 / kept))?;
    Some(vec![builder.finish()])
}
