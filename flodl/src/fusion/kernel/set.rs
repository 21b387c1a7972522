//! Lets the programs of one step share kernels, so that a new shape seldom needs a new compilation.
//!
//! The first program's kernels have literal sizes. When a later one needs the same template with other
//! numbers, those become parameters, and the numbers that have never changed stay literal.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use super::template::{Filling, Hole, Template};

/// The specialisations that the programs of one step have used so far. Threads can share it.
#[derive(Default)]
pub struct KernelSet {
    has_program: AtomicBool,
    /// By the keys of their templates.
    known: Mutex<HashMap<String, Vec<Specialisation>>>,
}

/// How one program's kernels get their sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// Layers of different sizes each get a kernel of their own.
    Literal,
    /// Sizes that differ from those of a known kernel become parameters.
    Shared,
}

struct Specialisation {
    /// One for each hole. Parameters are numbered in the order of their first holes.
    fillings: Vec<Filling>,
    /// A more general specialisation was made from this one, and only that is generalised further. So a parameter never
    /// turns back into a literal, and the number of specialisations stays small.
    is_superseded: bool,
}

impl KernelSet {
    /// Call it once for each program, and pass the result to each of that program's launches.
    pub fn add_program(&self) -> Sizing {
        if self.has_program.swap(true, Ordering::Relaxed) {
            Sizing::Shared
        } else {
            Sizing::Literal
        }
    }

    /// A source for the template's values, and the arguments of its size parameters, at most `room`.
    pub(super) fn specialise(
        &self,
        template: &Template<'_>,
        sizing: Sizing,
        room: usize,
    ) -> (String, Vec<u64>) {
        let (key, holes) = (template.key(), &template.holes[..]);
        let fillings = {
            let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
            choose(known.entry(key).or_default(), holes, sizing, room)
        };
        let sizes = arguments(&fillings, holes).expect("the chosen specialisation matches");
        (template.source(&fillings, sizes.len()), sizes)
    }
}

/// Finds a specialisation for these values, or adds one.
fn choose(
    known: &mut Vec<Specialisation>,
    holes: &[Hole<'_>],
    sizing: Sizing,
    room: usize,
) -> Vec<Filling> {
    let mut fillings: Vec<_> = holes.iter().map(Hole::as_literal).collect();
    if sizing == Sizing::Shared {
        let matching = known.iter().filter(|old| arguments(&old.fillings, holes).is_some());
        if let Some(best) = matching.min_by_key(|old| open_holes(&old.fillings)) {
            return best.fillings.clone();
        }
        let nearest = (known.iter_mut().filter(|old| !old.is_superseded))
            .map(|old| (generalised(&old.fillings, holes), old))
            .filter(|(new, _)| arguments(new, holes).is_some_and(|sizes| sizes.len() <= room))
            .min_by_key(|(new, _)| open_holes(new));
        if let Some((new, old)) = nearest {
            (fillings, old.is_superseded) = (new, true);
        }
    }
    if known.iter().all(|old| old.fillings != fillings) {
        known.push(Specialisation { fillings: fillings.clone(), is_superseded: false });
    }
    fillings
}

fn open_holes(fillings: &[Filling]) -> usize {
    fillings.iter().filter(|filling| !matches!(filling, Filling::Literal(..))).count()
}

/// The values of a specialisation's parameters, if it can serve these holes.
fn arguments(fillings: &[Filling], holes: &[Hole<'_>]) -> Option<Vec<u64>> {
    let mut sizes = Vec::new();
    for (filling, hole) in fillings.iter().zip(holes) {
        match *filling {
            Filling::Literal(..) if *filling != hole.as_literal() => return None,
            Filling::Parameter(at) if at == sizes.len() => sizes.push(hole.value),
            Filling::Parameter(at) if sizes[at] != hole.value => return None,
            _ => {}
        }
    }
    Some(sizes)
}

/// The most literal specialisation that serves both these holes and all that `old` serves. Holes share a
/// parameter if they were equal before and are equal now.
fn generalised(old: &[Filling], holes: &[Hole<'_>]) -> Vec<Filling> {
    let mut parameters = HashMap::new();
    let fill = |(&filling, hole): (&Filling, &Hole<'_>)| {
        let next = parameters.len();
        if filling == hole.as_literal() {
            filling
        } else if hole.takes_parameter() {
            Filling::Parameter(*parameters.entry((filling, hole.as_literal())).or_insert(next))
        } else {
            Filling::General
        }
    };
    old.iter().zip(holes).map(fill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fusion::kernel::template::size;

    /// The sources of one program, with their arguments. Each kernel is just three sizes.
    fn program(set: &KernelSet, kernels: &[[usize; 3]], room: usize) -> Vec<String> {
        let sizing = set.add_program();
        let each = kernels.iter().map(|sizes| {
            let text = sizes.map(size).join(" ");
            let (source, sizes) = set.specialise(&Template::parse(&text), sizing, room);
            format!("{} {sizes:?}", source.replace("Index", ""))
        });
        each.collect()
    }

    #[test]
    fn only_the_sizes_that_change_between_programs_become_parameters() {
        let set = KernelSet::default();
        let layers = |rows| program(&set, &[[rows, rows, 64], [rows, rows, 128]], 9);
        assert_eq!(layers(5), ["5 5 64 []", "5 5 128 []"]);
        assert_eq!(layers(6), ["(n0) (n0) 64 [6]", "(n0) (n0) 128 [6]"]);
        assert_eq!(layers(7), ["(n0) (n0) 64 [7]", "(n0) (n0) 128 [7]"]);
        assert_eq!(layers(5), ["5 5 64 []", "5 5 128 []"]);
        assert_eq!(program(&set, &[[5, 8, 64]], 9), ["(n0) (n1) 64 [5, 8]"]);
    }

    #[test]
    fn sizes_stay_literal_if_there_is_no_room_for_their_parameters() {
        let set = KernelSet::default();
        program(&set, &[[1, 2, 3]], 2);
        assert_eq!(program(&set, &[[4, 5, 6]], 2), ["4 5 6 []"]);
    }
}
