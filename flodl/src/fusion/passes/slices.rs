//! Adds the gradient of a slice to just that part of a sum, and not its zeros to the rest.
//!
//! ```text
//! before:  t = zeros;  t[a..b] = g;  sum += t
//! after:   sum[a..b] += g
//! ```

use crate::fusion::lower::spread_part;
use crate::fusion::program::{Arg, Call, Program, Work};
use crate::raw::Use;

/// It must run before any call has become a loop. A negative zero in the rest keeps its sign.
pub fn add_slices_in_place(program: &mut Program) {
    let users = program.users();
    for at in 0..program.nodes.len() {
        if let Some(call) = on_the_part(program, &users, at) {
            program.nodes[at].work = Work::Call(call);
        }
    }
}

fn on_the_part(program: &Program, users: &[Vec<usize>], at: usize) -> Option<Call> {
    let add = program.nodes[at].as_call().filter(|call| call.op.name() == "add_.Tensor")?;
    let (sum, term) = (add.arg("self")?.as_tensor()?, add.arg("other")?.as_tensor()?);
    let &[maker, _] = &users[term.buffer][..] else { return None };
    let spread = program.nodes[maker].as_call().filter(|_| maker < at)?;
    let gradient = spread.arg("grad_output")?.as_tensor()?;
    let is_whole = spread.results.first()?.as_ref() == Some(term) && sum.sizes() == term.sizes();
    let changes_gradient =
        |later: usize| program.nodes[later].uses().contains(&(gradient.buffer, true));
    let is_plain = add.arg("alpha").is_none_or(|alpha| alpha.as_integer() == Some(1));
    (is_whole && is_plain && !(maker..=at).any(changes_gradient)).then_some(())?;

    let part = spread_part(spread, sum).filter(|part| part.sizes() == gradient.sizes())?;
    let mut add = Call { results: vec![Some(part.clone())], ..add.clone() };
    *add.arg_mut("self")? = Arg::Tensor(part, Use::Write);
    *add.arg_mut("other")? = Arg::Tensor(gradient.clone(), Use::Read);
    Some(add)
}
