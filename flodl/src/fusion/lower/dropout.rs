//! Dropout, as a seed that libtorch draws and a loop that makes the mask from it. So the mask follows
//! the generator as any other draw does, but is not the one that libtorch's own kernel would give.
//!
//! ```text
//! before:  y, mask = native_dropout(x, p)
//! after:   seed = randint();  mask[i] = uniform(seed, i) < 1 - p;  y[i] = x[i] * mask[i] / (1 - p)
//! ```

use super::{Rule, Signature, has_loops};
use crate::dtype::DType;
use crate::fusion::Target;
use crate::fusion::loops::{Builder, Function, Loop};
use crate::fusion::program::{Arg, Call, Node, Program, Work};
use crate::raw::{Use, find_op};

/// For fewer elements, drawing the seed takes about as long as libtorch's dropout.
const FEWEST: usize = 1 << 18;

pub(super) fn rule(name: &str) -> Option<Rule> {
    (name == "seeded_dropout").then_some(seeded)
}

/// It must come before any change of layout, so that a seed gives one mask however the step is fused.
pub(in crate::fusion) fn seed_dropouts(program: &mut Program, target: &Target) {
    for node in std::mem::take(&mut program.nodes) {
        match apart(&node, program, target) {
            Some(calls) => program.nodes.extend(calls.map(|call| node.with(Work::Call(call)))),
            None => program.nodes.push(node),
        }
    }
}

fn apart(node: &Node, program: &mut Program, target: &Target) -> Option<[Call; 2]> {
    let call = node.as_call().filter(|call| call.op.name() == "native_dropout")?;
    let whole = Signature::new(call.op, call.args.clone(), call.results.clone());
    let drops =
        whole.flag("train") != Some(false) && whole.real("p").is_some_and(|p| 0.0 < p && p < 1.0);
    let device = whole.tensor("input").filter(|input| drops && input.numel() >= FEWEST)?.device;
    let seed = program.scratch(DType::I64, &[]);
    let [low, high, dtype] = [0, i64::MAX, DType::I64.code().into()].map(|n| Arg::Number(n.into()));
    let args = vec![low, high, Arg::List(Vec::new()), dtype, Arg::None, Arg::Device(device)];
    let draw = Call::new(find_op("aten::randint.low", node.site).ok()?, args).making(&seed);

    let strides = whole.result(1)?.form.layout.strides.iter();
    let strides = Arg::List(strides.map(|&stride| Arg::Number(stride.into())).collect());
    let (input, chance) = (call.arg("input")?.clone(), call.arg("p")?.clone());
    let args = vec![input, chance, Arg::Tensor(seed, Use::Read), strides];
    let op = find_op("flodl::seeded_dropout", node.site).ok()?;
    let seeded = Call { op, args, workspace: 0, ..call.clone() };
    has_loops(&seeded, program, target).then_some([draw, seeded])
}

fn seeded(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (result, mask, kept) = (call.result(0)?, call.result(1)?, 1.0 - call.real("p")?);
    let builder = Builder::new(result.sizes());
    let strides = call.integers("strides")?.into_iter().map(|stride| stride as usize);
    let place = builder.index(0, &Vec::from_iter(strides));
    let stays = builder.load(call.tensor("seed")?)?.with(Function::Uniform, place).lt(kept);
    builder.store(mask, stays)?;
    builder.store(
        result,
        call.value("input", result.real_dtype()?, &builder)? * stays * (1.0 / kept),
    )?;
    Some(vec![builder.finish()])
}
