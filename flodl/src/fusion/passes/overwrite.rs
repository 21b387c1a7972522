//! Has a loop store its result over an input that nothing else reads, as the gradient of a loss can overwrite the
//! scores.
//!
//! ```text
//! before:  z = mm(x, w);  g[i] = f(z[i]);  dx = mm(g, wᵀ)
//! after:   z = mm(x, w);  z[i] = f(z[i]);  dx = mm(z, wᵀ)
//! ```

use super::LITTLE_MEMORY;
use crate::fusion::Target;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::Access;
use crate::fusion::program::{BufferId, Program};

pub fn overwrite_inputs(program: &mut Program, target: &Target) {
    let (mut users, buffers) = (program.users(), &program.buffers);
    let mut names: Vec<BufferId> = (0..buffers.len()).collect();
    for (at, node) in program.nodes.iter_mut().enumerate() {
        node.rename(|buffer| names[buffer]);
        for store in 0..node.as_loop().map_or(0, |body| body.stores.len()) {
            let body = &node.loops()[0];
            let (new, buffer) = (&body.stores[store].access, |load: &Access| &buffers[load.buffer]);
            // With another reader, which may be on another stream, this loop would have to wait for it.
            let is_spent = |load: &&Access| {
                matches!(users[load.buffer][..], [_, last] if last == at)
                    && (buffer(load).is_temporary() && buffer(load).bytes == buffer(new).bytes)
                    && (load.dtype, &load.at) == (new.dtype, &new.at)
                    && body.accesses().filter(|access| access.buffer == load.buffer).count() == 1
            };
            let is_new = buffer(new).is_temporary() && users[new.buffer][0] == at;
            let Some(spent) =
                body.loads().find(is_spent).filter(|_| is_new && buffer(new).bytes > LITTLE_MEMORY)
            else {
                continue;
            };
            let (new, spent, mut changed) = (new.buffer, spent.buffer, node.clone());
            names[new] = spent;
            changed.rename(|buffer| names[buffer]);
            if Plan::of(&changed.loops()[0], target).is_some() {
                (*node, users[spent]) = (changed, std::mem::take(&mut users[new]));
            } else {
                names[new] = new;
            }
        }
    }
}
