//! Lets many blocks share a reduction down many rows. A second, small loop adds up their totals.
//!
//! ```text
//! before:  s[j] = sum over all i of x[i][j]
//! after:   t[p][j] = sum over part p's i of x[i][j];  s[j] = sum over p of t[p][j]
//! ```

use crate::fusion::Target;
use crate::fusion::kernel::Plan;
use crate::fusion::program::Program;

pub fn share_columns(program: &mut Program, target: &Target) {
    for node in std::mem::take(&mut program.nodes) {
        let stages = node.as_loop().and_then(|body| {
            let parts = Some(Plan::of(body, target)?.wanted_parts).filter(|&parts| parts > 1)?;
            body.in_parts(parts, &mut program.buffers)
        });
        match stages.filter(|stages| stages.iter().all(|stage| Plan::of(stage, target).is_some())) {
            Some(stages) => program.nodes.extend(stages.map(|stage| node.with_loop(stage))),
            None => program.nodes.push(node),
        }
    }
}
