//! A step's variants: finding the one for a call, and letting go of what is no longer used.

use std::collections::HashSet;
use std::fmt::Write;

use super::StepCall;
use super::context::Context;
use super::host_state::Fit;
use super::key::Key;
use super::life::Life;
use super::variant::{Circumstances, Variant};
use crate::error::{Result, Site};
use crate::raw::observe::state_epoch;
use crate::tensor::TensorGroup;

/// Limits for each graph that `max_graphs` allows: on compiled variants, and on variants of any kind.
const PROGRAMS_PER_GRAPH: usize = 2;
const VARIANTS_PER_GRAPH: usize = 16;
/// Those limits treat `max_graphs` as at least this.
const FEWEST_GRAPHS: usize = 32;
/// A compiled variant can be evicted once it has been idle for this many calls times the limit on such variants.
const IDLE_ROUNDS: u64 = 8;
/// How many variants one key may have, for different modes, frozen parameters or captured tensors.
const MOST_SIBLINGS: usize = 64;
/// `explain` lists the kernels of this many variants.
const MOST_EXPLAINED: usize = 4;

#[derive(Default)]
pub(super) struct Variants {
    /// Each with its key's hash.
    all: Vec<(u64, Box<Variant>)>,
    /// The state epoch when all were last looked over.
    epoch: u64,
}

impl Variants {
    pub fn take_step<O: TensorGroup>(
        &mut self,
        key: Key,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        context.history.calls += 1;
        if std::mem::replace(&mut self.epoch, state_epoch()) != self.epoch {
            self.recycle(Variant::is_warm, context);
        }
        let (mut found, siblings) = self.find(&key, call.captures);
        if found.is_none() && siblings > 0 {
            // Restart stale variants of this key: those of a dropped model never apply again, and would pile up.
            let is_chosen = |own: &Variant| {
                own.key == key && !matches!(own.life, Life::Eager(_) | Life::OnHost(_))
            };
            self.recycle(is_chosen, context);
            let oldest = self
                .all
                .iter_mut()
                .map(|(_, own)| own)
                .filter(|own| own.key == key)
                .min_by_key(|own| own.last_call);
            oldest
                .filter(|_| siblings >= MOST_SIBLINGS)
                .into_iter()
                .for_each(|own| own.start_again(context));
            found = self.find(&key, call.captures).0;
        }
        let (at, fit) = found.unwrap_or_else(|| (self.add(key, siblings == 0, context), None));
        let may_start = fit.is_some() || self.make_room(context);
        let (now, mut sibling) =
            (Circumstances { fit, may_start, may_split: siblings < MOST_SIBLINGS }, None);
        let results = self.all[at].1.take_step(call, now, context, &mut sibling);
        self.all.extend(sibling.map(|sibling| (sibling.key.hash, Box::new(sibling))));
        let collected = if std::mem::take(&mut context.has_garbage) {
            self.collect_garbage(context, call.site)
        } else {
            Ok(())
        };
        results.and_then(|results| collected.map(|()| results))
    }

    /// The variant that applies, and how many variants have this key. Variants with a recording are tried first, then
    /// those that have seen these captures, then the most recently used.
    fn find(&self, key: &Key, captures: u64) -> (Option<(usize, Option<Fit>)>, usize) {
        let with_key = self
            .all
            .iter()
            .enumerate()
            .filter(|(_, (hash, own))| *hash == key.hash && own.key == *key);
        let mut siblings: Vec<_> = with_key.map(|(at, (_, variant))| (at, variant)).collect();
        siblings.sort_by_key(|(_, own)| {
            (own.life.recording().is_some(), own.guards.has_captures(captures), own.last_call)
        });
        let mut fits =
            siblings.iter().rev().map(|(at, own)| (*at, own.life.recording().map(|own| own.fit())));
        (fits.find(|(_, fit)| fit.is_none_or(|fit| fit.applies)), siblings.len())
    }

    fn add(&mut self, key: Key, is_new_key: bool, context: &mut Context) -> usize {
        if is_new_key {
            context.history.note_key(self.all.iter().any(|(_, own)| own.key.is_reshaped(&key)));
        }
        if self.all.len() >= VARIANTS_PER_GRAPH * context.settings.max_graphs.max(FEWEST_GRAPHS) {
            let oldest = (0..self.all.len()).min_by_key(|&at| self.all[at].1.last_call);
            context.has_garbage |= self.all.remove(oldest.unwrap_or(0)).1.life.replayer().is_some();
        }
        self.all.push((key.hash, Box::new(Variant::new(key, context))));
        self.all.len() - 1
    }

    /// Returns whether one more variant may have a program.
    fn make_room(&mut self, context: &mut Context) -> bool {
        let most = PROGRAMS_PER_GRAPH * context.settings.max_graphs.max(FEWEST_GRAPHS);
        let with_programs =
            self.all.iter_mut().map(|(_, own)| own).filter(|own| own.life.replayer().is_some());
        let mut with_programs: Vec<_> = with_programs.collect();
        if with_programs.len() < most {
            return true;
        }
        let oldest = with_programs.iter_mut().min_by_key(|own| own.last_call);
        let patience =
            if context.history.is_short_of_memory { 0 } else { IDLE_ROUNDS * most as u64 };
        let idle = oldest.filter(|own| context.history.calls - own.last_call > patience);
        idle.map(|own| (own.life, context.has_garbage) = (Life::New(0), true)).is_some()
    }

    fn recycle(&mut self, is_chosen: impl Fn(&Variant) -> bool, context: &mut Context) {
        for (_, variant) in self.all.iter_mut().filter(|(_, variant)| is_chosen(variant)) {
            if variant.life.recording().is_some_and(|recording| !recording.fit().is_intact) {
                variant.start_again(context);
            }
        }
    }

    /// Frees the graphs, the gradients' slots and the arena that no executable needs.
    fn collect_garbage(&self, context: &mut Context, site: Site) -> Result<()> {
        let living =
            self.all.iter().filter_map(|(_, own)| own.life.replayer().zip(own.life.recording()));
        let living: Vec<_> = living.collect();
        context.graphs.keep_only(&living.iter().map(|(replayer, _)| replayer.id).collect());
        let gradients = living.iter().flat_map(|(_, recording)| &recording.interface.new_gradients);
        context.slots.keep_only(&HashSet::from_iter(gradients.map(|new| new.owner.id())));
        context.runtimes.all().iter().try_for_each(|runtime| {
            let own = living
                .iter()
                .filter(|(_, recording)| recording.device == Some(runtime.machine.device()));
            let needed = own.map(|(replayer, _)| replayer.arena_bytes()).max().unwrap_or(0);
            runtime.machine.resize_arena(needed.min(runtime.machine.arena().len()), site)
        })
    }

    /// A line for each variant that is replayed, and for the first few how they were compiled.
    pub fn explain(&self, context: &Context) -> String {
        let replaying = self.all.iter().filter(|(_, own)| matches!(own.life, Life::Replaying(..)));
        let mut text = String::new();
        for (at, (variant, replayer)) in
            replaying.filter_map(|(_, own)| Some((own, own.life.replayer()?))).enumerate()
        {
            let (code, shapes) = (&replayer.executable.code, variant.key.shapes());
            let _ = match context.graphs.count(replayer.id) {
                0 => write!(text, "no graph for {shapes:?}: "),
                1 => write!(text, "a graph for {shapes:?}: "),
                count => write!(text, "{count} graphs for {shapes:?}, at different addresses: "),
            };
            text.extend(
                replayer.unfused.as_ref().map(|why| format!("nothing is fused, because {why}\n")),
            );
            let full = code.to_string();
            text.extend(full.split_inclusive('\n').take(if at < MOST_EXPLAINED {
                usize::MAX
            } else {
                2
            }));
        }
        text
    }
}
