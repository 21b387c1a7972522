//! Drops a call that repeats an earlier one, as casting a weight does at each step of a sequence.

use std::collections::HashMap;

use super::LITTLE_MEMORY;
use crate::fusion::program::{Arg, BufferId, Call, Operand, Program};
use crate::raw::Form;

/// A large result is kept for at most this many nodes after its last use. Work that is repeated from
/// further back is likely repeated on purpose, to save memory.
const LONGEST_WAIT: usize = 32;

#[derive(PartialEq, Eq, Hash)]
enum Token {
    /// With the number of writes that its buffer has had.
    Tensor(Operand, usize),
    Form(Form),
    Other(String),
}

/// It must run before any call has become a loop.
pub fn drop_repeated(program: &mut Program) {
    let mut last_use: Vec<_> = program.users().iter().map(|users| users.last().copied()).collect();
    let mut all_writes = vec![0; program.buffers.len()];
    for call in program.nodes.iter().filter_map(|node| node.as_call()) {
        call.changed().for_each(|buffer| all_writes[buffer] += 1);
    }
    let mut writes = vec![0; program.buffers.len()];
    let mut names: Vec<BufferId> = (0..program.buffers.len()).collect();
    let mut earlier: HashMap<Vec<Token>, Vec<BufferId>> = HashMap::new();

    for (at, mut node) in std::mem::take(&mut program.nodes).into_iter().enumerate() {
        node.rename(&names);
        let call = node.as_call().expect("there are no loops yet");
        call.changed().for_each(|buffer| writes[buffer] += 1);
        if call.is_pure() && call.makes.iter().all(|&buffer| all_writes[buffer] == 0) {
            let key = call.key(&writes);
            let can_stand_in = |(&first, &again): (&BufferId, &BufferId)| {
                let is_near = last_use[first].is_some_and(|last| at <= last + LONGEST_WAIT);
                let again = &program.buffers[again];
                again.is_temporary() && (is_near || again.bytes <= LITTLE_MEMORY)
            };
            if let Some(first) =
                earlier.get(&key).filter(|first| first.iter().zip(&call.makes).all(can_stand_in))
            {
                for (&first, &again) in first.iter().zip(&call.makes) {
                    names[again] = first;
                    last_use[first] = last_use[first].max(last_use[again]);
                }
                continue;
            }
            earlier.insert(key, call.makes.clone());
        }
        program.nodes.push(node);
    }
}

impl Call {
    /// Whether all that it does is to make its results, from its arguments alone.
    fn is_pure(&self) -> bool {
        !self.has_effects() && !self.writes_in_place() && !self.makes.is_empty()
    }

    fn key(&self, writes: &[usize]) -> Vec<Token> {
        fn collect(args: &[Arg], writes: &[usize], tokens: &mut Vec<Token>) {
            for arg in args {
                tokens.push(match arg {
                    Arg::Tensor(operand, _) => {
                        Token::Tensor(operand.clone(), writes[operand.buffer])
                    }
                    Arg::Constant(tensor, _) => Token::Form(Form::of(tensor)),
                    Arg::List(items) => Token::Other(format!("list of {}", items.len())),
                    Arg::Number(number) => Token::Other(format!("{number:?}")),
                    Arg::Device(device) => Token::Other(device.to_string()),
                    Arg::Text(text) => Token::Other(format!("{text:?}")),
                    Arg::None | Arg::Generator(_) => Token::Other(String::new()),
                });
                match arg {
                    Arg::List(items) => collect(items, writes, tokens),
                    Arg::Constant(tensor, number) => {
                        tokens
                            .push(Token::Other(format!("{number:?} {}", tensor.facts().is_number)));
                    }
                    _ => {}
                }
            }
        }
        let mut tokens = vec![Token::Other(format!("{} {}", self.op.name(), self.grad_enabled))];
        collect(&self.args, writes, &mut tokens);
        // Once layouts have been changed, the arguments do not tell those of the results.
        tokens.extend(self.results.iter().flatten().map(|result| Token::Form(result.form.clone())));
        tokens
    }
}
