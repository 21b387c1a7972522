//! What was fused, what was not and why, in words.

use std::fmt;

use super::Fused;
use super::lower::Refusal;

impl fmt::Display for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut kernels, mut calls) = (Tally::default(), Tally::default());
        for node in &self.program.nodes {
            let Some(call) = node.as_call() else {
                kernels.count(format!("{} (from {})", node.operators.join(", "), node.site));
                continue;
            };
            let reason = match self.refusals.get(&node.position) {
                None | Some(Refusal::NoRule) => "",
                Some(Refusal::Arguments) => ": no kernel is generated for these arguments",
                Some(Refusal::Inexact) => ": fusing it would change its bits",
            };
            calls.count(format!("{}{reason}", call.stem()));
        }
        let (generated, lanes) = (self.launches.len(), self.lanes().count());
        writeln!(f, "operators traced: {}; streams: {lanes}", self.traced)?;
        write!(f, "generated kernels: {generated}\n{kernels}")?;
        write!(f, "left to libtorch: {}\n{calls}", self.program.nodes.len() - generated)
    }
}

/// Lines in the order in which they first came, and how often each did.
#[derive(Default)]
struct Tally(Vec<(String, usize)>);

impl Tally {
    fn count(&mut self, line: String) {
        match self.0.iter_mut().find(|(known, _)| *known == line) {
            Some((_, count)) => *count += 1,
            None => self.0.push((line, 1)),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(line, count)| writeln!(f, "{count:>5} × {line}"))
    }
}
