//! The life of one form of a step: warming up, replaying with checks, or running eagerly for good.

use super::Body;
use super::capture::Failure;
use super::graph::{Graph, copy_back, private_copies};
use super::log::{Log, unshared};
use super::recorder::{Recording, record};
use crate::error::{ErrorKind, Result, Site, notice};
use crate::raw::observe::state_epoch;
use crate::tensor::{Tensor, TensorGroup};

/// Eager calls before a capture. The first may set things up; the others must agree.
const WARM_UP: u32 = 3;
/// Replays before the first check. The interval then doubles, and is kept odd so that checks do
/// not stay in phase with a step that changes every 2ⁿ calls.
const FIRST_INTERVAL: u32 = 8;
const LONGEST_INTERVAL: u32 = 1000;
/// A graph that is replayed less often than this was not worth capturing.
const WORTHWHILE_REPLAYS: u64 = 32;
/// How many such false starts in a row a step may have.
const MOST_FALSE_STARTS: u32 = 5;
/// How many calls in a row may be checks that new parameters forced.
const MOST_UNSETTLED: u32 = 8;

/// What the next call will do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Plan {
    Plain,
    Record,
    Capture,
    Replay,
}

#[derive(Default)]
pub(super) struct Variant {
    /// The call that the next is compared with.
    reference: Option<Recording>,
    pub graph: Option<Graph>,
    /// Why its graphs are not to be fused, if they are not.
    unfused: Option<String>,
    gave_up: bool,
    /// Eager calls since the last start.
    recorded: u32,
    has_replayed: bool,
    interval: u32,
    until_check: u32,
    /// The state epoch at the latest recorded call.
    epoch: u64,
    /// How many calls in a row have found it changed.
    unsettled: u32,
    false_starts: u32,
}

impl Variant {
    pub fn new(fuse: bool) -> Self {
        Self { unfused: (!fuse).then(|| "fusion is off".to_owned()), ..Self::default() }
    }

    pub fn applies(&self) -> bool {
        self.reference.as_ref().is_none_or(|reference| reference.state.applies())
    }

    pub fn plan(&mut self, log: &mut Log) -> Plan {
        let Some(reference) = self.reference.as_ref().filter(|_| !self.gave_up) else {
            return if self.gave_up { Plan::Plain } else { Plan::Record };
        };
        if self.epoch != state_epoch() && reference.state.is_intact() {
            // New parameters may have replaced those that the graph trains.
            Plan::Record
        } else if reference.device.is_none() && self.epoch == state_epoch() {
            Plan::Plain
        } else if self.recorded < WARM_UP {
            Plan::Record
        } else if !reference.state.is_intact() {
            self.start_again(log);
            self.plan(log)
        } else if self.until_check == 0 {
            Plan::Record
        } else if self.graph.is_none() {
            Plan::Capture
        } else {
            Plan::Replay
        }
    }

    pub fn run<O: TensorGroup>(
        &mut self,
        plan: Plan,
        inputs: &[Tensor],
        site: Site,
        log: &mut Log,
        body: Body<'_, O>,
    ) -> Result<O> {
        match plan {
            Plan::Plain => log.run_plainly(inputs, body),
            Plan::Record => {
                log.stats.eager += 1;
                let copies = private_copies(inputs)?;
                let (results, recording) = record(&copies, None, site, body)?;
                copy_back(&recording, &copies, inputs)?;
                self.compare(recording, site, log)?;
                unshared(&results)
            }
            Plan::Capture => self.capture(inputs, site, log, body),
            Plan::Replay => self.replay(inputs, site, log),
        }
    }

    /// Takes in an eager call. It is an error if replays have stood in for a step that changed.
    fn compare(&mut self, recording: Recording, site: Site, log: &mut Log) -> Result<()> {
        let new_state = std::mem::replace(&mut self.epoch, state_epoch()) != self.epoch;
        self.recorded += 1;
        self.unsettled = if new_state { self.unsettled + 1 } else { 0 };
        let (difference, other_tensors) =
            self.reference.as_ref().map_or((None, false), |reference| {
                (recording.trace.difference(&reference.trace), !recording.has_tensors_of(reference))
            });
        if new_state && other_tensors && self.recorded > 2 {
            self.start_again(log);
            self.recorded = 1;
        }
        let fault = match self.recorded {
            _ if recording.device.is_none() && !self.has_replayed => None,
            1 => None,
            2 => recording.obstacle.clone(),
            _ => recording.obstacle.clone().or(difference),
        };
        if self.unsettled > MOST_UNSETTLED && recording.device.is_some() {
            self.give_up("a layer or an optimizer is made or moved before every call", log);
        }
        if self.graph.is_none() {
            self.reference = Some(recording);
        }
        let Some(fault) = fault else {
            if self.until_check == 0 {
                self.interval = (2 * self.interval + 1).clamp(FIRST_INTERVAL, LONGEST_INTERVAL);
                self.until_check = self.interval;
            }
            return Ok(());
        };
        self.give_up(&fault, log);
        if !self.has_replayed {
            return Ok(());
        }
        let message = format!(
            "the step has changed since it was captured: {fault}. Up to {} replays may have run \
             it as it was; this call ran it eagerly, as later ones will",
            self.interval - self.until_check
        );
        Err(site.error(ErrorKind::StepChanged, message))
    }

    fn capture<O: TensorGroup>(
        &mut self,
        inputs: &[Tensor],
        site: Site,
        log: &mut Log,
        body: Body<'_, O>,
    ) -> Result<O> {
        let Some((reference, device)) = self.reference.as_ref().and_then(|r| Some((r, r.device?)))
        else {
            return log.run_plainly(inputs, body);
        };
        let fusion = self.unfused.as_deref().map_or(Ok(()), Err);
        match Graph::capture(reference, device, inputs, fusion, site, body) {
            Ok((graph, recording)) => {
                log.stats.captures += 1;
                let obstacle = recording.obstacle.clone();
                (self.graph, self.reference) = (Some(graph), Some(recording));
                let results = self.replay(inputs, site, log);
                // It kept a tensor, which now has its values and must not get others.
                if let Some(obstacle) = obstacle {
                    self.give_up(&obstacle, log);
                }
                results
            }
            Err(Failure::Fusion(failure)) if self.unfused.is_none() => {
                notice(format_args!("a CompiledStep is not fused, because that failed: {failure}"));
                self.unfused = Some(format!("that failed: {failure}"));
                log.run_plainly(inputs, body)
            }
            Err(Failure::Step(failure) | Failure::Fusion(failure)) => {
                // If the step fails when run plainly too, the capture was not at fault.
                let results = log.run_plainly(inputs, body)?;
                match failure.kind() {
                    ErrorKind::StepChanged => self.give_up(failure.message(), log),
                    _ => self.give_up(&format!("its capture failed: {failure}"), log),
                }
                Ok(results)
            }
        }
    }

    fn replay<O: TensorGroup>(
        &mut self,
        inputs: &[Tensor],
        site: Site,
        log: &mut Log,
    ) -> Result<O> {
        let (Some(graph), Some(recording)) = (&mut self.graph, &self.reference) else {
            unreachable!("a replay is planned only when there is a graph");
        };
        let results = graph.replay(recording, inputs, site)?;
        log.stats.replays += 1;
        self.has_replayed = true;
        self.until_check -= 1;
        self.unsettled = 0;
        Ok(results)
    }

    /// Frees the variant for any modes, if its graph is of no more use.
    pub fn recycle(&mut self, log: &mut Log) {
        let is_spoilt = |reference: &Recording| !reference.state.is_intact();
        if self.graph.is_some() && self.reference.as_ref().is_some_and(is_spoilt) {
            self.start_again(log);
        }
    }

    /// The tensors that the step used are gone or have moved.
    fn start_again(&mut self, log: &mut Log) {
        self.lose_graph("the tensors that it uses keep being replaced; pass them as inputs", log);
        let Self { false_starts, epoch, gave_up, .. } = *self;
        *self =
            Self { false_starts, epoch, gave_up, unfused: self.unfused.take(), ..Self::default() };
    }

    /// Drops the graph. If that keeps happening before it has paid off, it gives up for `reason`.
    pub fn lose_graph(&mut self, reason: &str, log: &mut Log) {
        let paid_off = self.graph.take().is_some_and(|graph| graph.replays >= WORTHWHILE_REPLAYS);
        self.false_starts = if paid_off { 0 } else { self.false_starts + 1 };
        if self.false_starts > MOST_FALSE_STARTS {
            self.give_up(reason, log);
        }
    }

    fn give_up(&mut self, reason: &str, log: &mut Log) {
        (self.gave_up, self.graph) = (true, None);
        log.explain(reason);
    }
}
