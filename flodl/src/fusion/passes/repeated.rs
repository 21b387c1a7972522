//! Drops a call that repeats an earlier one, as casting a weight does at each step of a sequence.
//!
//! ```text
//! before:  a = cast(w);  h = mm(x, a);  b = cast(w);  y = mm(h, b)
//! after:   a = cast(w);  h = mm(x, a);  y = mm(h, a)
//! ```

use std::collections::HashMap;

use super::LITTLE_MEMORY;
use crate::fusion::program::{BufferId, Call, Node, Program};

/// A large result is kept for at most this many large nodes after its last use. Work that is repeated from
/// further back is likely repeated on purpose, to save memory.
const LONGEST_WAIT: usize = 32;

/// It must run before any call has become a loop.
pub fn drop_repeated(program: &mut Program) {
    let mut last_use: Vec<_> = program.users().iter().map(|users| users.last().copied()).collect();
    let is_large =
        |node: &Node| node.buffers().iter().any(|&own| program.buffers[own].bytes > LITTLE_MEMORY);
    let large_so_far = Vec::from_iter(program.nodes.iter().scan(0, |count, node| {
        *count += usize::from(is_large(node));
        Some(*count)
    }));
    let mut all_writes = vec![0; program.buffers.len()];
    for call in program.calls() {
        call.changed().for_each(|buffer| all_writes[buffer] += 1);
    }
    let mut writes = vec![0; program.buffers.len()];
    let mut names: Vec<BufferId> = (0..program.buffers.len()).collect();
    let mut earlier: HashMap<_, Vec<BufferId>> = HashMap::new();

    for (at, mut node) in std::mem::take(&mut program.nodes).into_iter().enumerate() {
        node.rename(|buffer| names[buffer]);
        let call = node.as_call().expect("there are no loops yet");
        call.changed().for_each(|buffer| writes[buffer] += 1);
        if call.is_pure() && call.makes.iter().all(|&buffer| all_writes[buffer] == 0) {
            let key = key(call, &writes);
            let can_stand_in = |(&first, &again): (&BufferId, &BufferId)| {
                let is_near = last_use[first]
                    .is_some_and(|last| large_so_far[at] <= large_so_far[last] + LONGEST_WAIT);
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

/// The call without the buffers of its results, and how many writes each operand's buffer has had.
fn key(call: &Call, writes: &[usize]) -> (Call, Vec<usize>) {
    let mut bare = Call { makes: Vec::new(), ..call.clone() };
    bare.results.iter_mut().flatten().for_each(|result| result.buffer = 0);
    (bare, call.operands().map(|(operand, _)| writes[operand.buffer]).collect())
}
