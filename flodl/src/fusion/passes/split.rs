//! Splits a loop that reads what several others have stored side by side, such as a concatenation. Each
//! piece can then join the loop that stored its input.
//!
//! ```text
//! before:  c[..n] = f(a);  c[n..] = g(b);  y = h(c)
//! after:   c[..n] = f(a);  c[n..] = g(b);  y[..n] = h(c[..n]);  y[n..] = h(c[n..])
//! ```

use crate::fusion::Target;
use crate::fusion::kernel::Plan;
use crate::fusion::loops::{Access, Loop};
use crate::fusion::program::{Node, Program};

pub fn split_readers(program: &mut Program, target: &Target) {
    let mut writers = vec![Vec::new(); program.buffers.len()];
    for node in std::mem::take(&mut program.nodes) {
        let pieces = node.as_loop().and_then(|body| {
            // A piece of a transposition into bytes would have short rows, and take as long as the whole.
            Plan::of(body, target).filter(|plan| !plan.transposes_bytes())?;
            let mut large = body.loads().filter(|load| body.bytes(load) > 2 * target.launch_bytes);
            large.find_map(|load| {
                let writers = writers[load.buffer].iter().map(|&at| &program.nodes[at]);
                pieces(body, load, writers, target)
            })
        });
        let nodes = match pieces {
            Some(pieces) => pieces.into_iter().map(|piece| node.with_loop(piece)).collect(),
            None => vec![node],
        };
        for node in nodes {
            for touch in node.touches().into_iter().filter(|touch| touch.writes) {
                writers[touch.buffer].push(program.nodes.len());
                writers[touch.buffer].dedup();
            }
            program.nodes.push(node);
        }
    }
}

/// One piece of `body` for each store that `load` reads from, if the stores are large and cover each element once.
fn pieces<'a>(
    body: &Loop,
    load: &Access,
    writers: impl Iterator<Item = &'a Node>,
    target: &Target,
) -> Option<Vec<Loop>> {
    let (mut pieces, mut regions, mut points) = (Vec::new(), Vec::new(), 0);
    for writer in writers {
        let writer = writer.as_loop()?;
        for stored in writer.stores.iter().map(|store| &store.access) {
            let region = writer.region(stored);
            if stored.buffer != load.buffer || !region.overlaps(&body.region(load)) {
                continue;
            }
            let is_apart = regions.iter().all(|earlier| !region.overlaps(earlier));
            (is_apart && writer.bytes(stored) > target.launch_bytes).then_some(())?;
            let piece = body.where_it_meets(load, writer, stored)?;
            Plan::of(&piece, target)?;
            points += writer.extent(stored.at.axes());
            pieces.push(piece);
            regions.push(region);
        }
    }
    (pieces.len() > 1 && points == body.extent(body.all_axes())).then_some(pieces)
}
