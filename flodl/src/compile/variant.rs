//! One form of a step, and what each call does with it at each stage of its life.

use std::time::Instant;

use super::StepCall;
use super::checks::{Checks, Guards, KnownGuards, News};
use super::context::Context;
use super::host_state::{Fit, Place};
use super::key::Key;
use super::life::{Life, WarmUp};
use super::recorder::{Mode, record};
use super::recording::{Interface, Recording};
use crate::cuda;
use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::fusion::Fusion;
use crate::tensor::TensorGroup;

/// The recorded calls up to the first replay. The first may set things up; the others must agree.
const WARM_UP: u32 = 4;
/// A program that is replayed less often than this was not worth compiling.
const WORTHWHILE_REPLAYS: u64 = 16;
/// How many times in a row a variant may restart with fewer replays than that, before it stays eager.
const MOST_FALSE_STARTS: u32 = 5;
/// How many calls in a row may find that new parameters have been made.
const MOST_WITH_NEW_PARAMETERS: u32 = 8;

const ALIASES: &str = "it writes to an input that shares memory with another of its tensors";
const NEW_PARAMETERS: &str = "a layer or an optimizer is made or moved before every call";

pub(super) struct Variant {
    pub key: Key,
    pub life: Life,
    pub guards: KnownGuards,
    /// The step's call count when this variant was last used.
    pub last_call: u64,
    /// It uses no GPU, so it is watched as it runs.
    is_on_cpu: bool,
    /// Replays since the variant was last in `Life::New`.
    replays: u64,
    false_starts: u32,
    /// How many calls in a row have found new parameters.
    with_new_parameters: u32,
}

/// What is known of a call besides its key.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    /// How the host state compares with the variant's latest recording, if it has one.
    pub fit: Option<Fit>,
    /// `may_start`: there is room for one more compiled variant. `may_split`: there is room for one more variant with
    /// this key.
    pub may_start: bool,
    pub may_split: bool,
}

/// A call whose closure has been recorded.
struct Recorded<O> {
    recording: Recording,
    /// If the step has been taken.
    results: Option<O>,
    guards: Guards,
}

impl Variant {
    pub fn new(key: Key, context: &Context) -> Self {
        let is_on_cpu = !context.settings.is_on_host_machine && !cuda::is_available();
        let (life, guards) = (Life::New(0), KnownGuards::default());
        Self {
            key,
            life,
            guards,
            last_call: 0,
            is_on_cpu,
            replays: 0,
            false_starts: 0,
            with_new_parameters: 0,
        }
    }

    /// Takes one step. If the closure turns out to capture other tensors, a new variant takes the step, and is put in
    /// `sibling`.
    pub fn take_step<O: TensorGroup>(
        &mut self,
        call: &mut StepCall<'_, O>,
        now: Circumstances,
        context: &mut Context,
        sibling: &mut Option<Self>,
    ) -> Result<O> {
        self.last_call = context.history.calls;
        let fit = now.fit.filter(|fit| fit.is_intact || !self.is_warm());
        if fit.is_none() && now.fit.is_some() {
            self.start_again(context);
        }
        let guards = Guards { captures: call.captures, holders: fit.map(|fit| fit.holders) };
        let news = self.guards.news(guards);
        let needs_sources = self.life.recording().is_some_and(Recording::needs_sources);
        let is_routine = |news: News| {
            !news.any()
                && !needs_sources
                && !context.settings.checks_every_call
                && fit.is_some_and(|fit| fit.is_intact)
        };
        match &mut self.life {
            Life::Eager(_) => return context.log.run_plainly(call),
            Life::OnHost(_) if !news.parameters => return context.log.run_plainly(call),
            Life::New(visits)
                if !(now.may_start && context.history.is_worth_recording(*visits)) =>
            {
                *visits += 1;
                return context.log.run_plainly(call);
            }
            Life::WarmingUp(recording, _) | Life::Replaying(recording, ..)
                if !self.is_on_cpu && recording.interface.has_aliases(call.inputs) =>
            {
                context.log.explain(ALIASES);
                return context.log.run_plainly(call);
            }
            Life::WarmingUp(
                recording,
                WarmUp { replayer: Some(replayer), build, build_start, .. },
            ) if context.history.trusts_one_recording()
                && recording.obstacle.is_none()
                && is_routine(News { holders: false, ..news }) =>
            {
                self.guards.add(guards);
                if build.is_some() && !context.history.has_had_time_to_build(*build_start) {
                    context.log.stats.eager += 1;
                    return replayer.run(recording, call.inputs, false, context, call.site);
                }
                let Life::WarmingUp(recording, warm_up) = self.life.take() else {
                    unreachable!("it was just matched")
                };
                return self.begin_replays(recording, warm_up, call, context);
            }
            Life::Replaying(_, _, checks)
                if is_routine(news) && !checks.is_due() && !context.history.is_time_to_check() =>
            {
                checks.replays += 1;
                self.with_new_parameters = 0;
                return self.replay(call, context);
            }
            _ => {}
        }
        let began = Instant::now();
        let recorded = self.record(call, guards, context)?;
        self.with_new_parameters = if news.parameters { self.with_new_parameters + 1 } else { 0 };
        let difference = self.life.recording().and_then(|before| {
            before.obstacle.clone().or_else(|| recorded.recording.difference(before))
        });
        let (cost, has_room) =
            (began.elapsed(), now.may_split && fit.is_some_and(|fit| fit.is_intact));
        let results = if !self.is_another_step(&recorded.recording, difference.is_some(), news) {
            self.advance(recorded, difference, call, context)
        } else if news.captures && has_room {
            let Self { last_call, is_on_cpu, .. } = *self;
            let new = Self { last_call, is_on_cpu, ..Self::new(self.key.clone(), context) };
            sibling.insert(new).advance(recorded, None, call, context)
        } else {
            self.start_again(context);
            self.advance(recorded, None, call, context)
        };
        context.history.note_recording(cost);
        results
    }

    fn record<O: TensorGroup>(
        &self,
        call: &mut StepCall<'_, O>,
        guards: Guards,
        context: &Context,
    ) -> Result<Recorded<O>> {
        let mode = match self.is_on_cpu {
            true => Mode::Watching(Device::Cpu),
            false => Mode::Deferring(context.settings.is_on_host_machine.then_some(Device::Cpu)),
        };
        let (recording, results) = record(call, mode, context)?;
        Ok(Recorded { recording, results, guards })
    }

    /// Whether a change in captures, parameters or reference counts explains why the recording differs. Such a change
    /// is seen before replaying, so no replay can have been stale.
    fn is_another_step(&self, recording: &Recording, differs: bool, news: News) -> bool {
        let has_other_tensors = |before: &Recording| {
            recording.obstacle.is_none()
                && before.obstacle.is_none()
                && !recording.interface.has_tensors_of(&before.interface)
        };
        match &self.life {
            Life::WarmingUp(before, warm_up) => {
                warm_up.calls > 1 && (news.parameters || news.captures) && has_other_tensors(before)
            }
            Life::Replaying(before, ..) | Life::CheckedOnCpu(before) => {
                (differs && (news.captures || news.parameters))
                    || (news.holders && (recording.obstacle.is_some() || has_other_tensors(before)))
            }
            _ => false,
        }
    }

    /// Takes in a recorded call, and takes its step if that is still to be done.
    fn advance<O: TensorGroup>(
        &mut self,
        recorded: Recorded<O>,
        difference: Option<String>,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        let Recorded { recording, guards, .. } = &recorded;
        if difference.is_some() || matches!(self.life, Life::New(_)) {
            self.guards = KnownGuards::default();
        }
        self.guards.add(*guards);
        let fault = match &self.life {
            Life::Replaying(..) | Life::CheckedOnCpu(_) => {
                return self.check(recorded, difference, call, context);
            }
            _ if recording.device.is_none() => None,
            _ if self.false_starts > MOST_FALSE_STARTS => {
                Some("the tensors that it uses keep being replaced; pass them as inputs".to_owned())
            }
            _ if self.with_new_parameters > MOST_WITH_NEW_PARAMETERS => {
                Some(NEW_PARAMETERS.to_owned())
            }
            Life::WarmingUp(_, warm_up) => {
                recording.obstacle.clone().or(difference.clone().filter(|_| warm_up.calls > 1))
            }
            _ => None,
        };
        match fault {
            Some(fault) => self.give_up(recorded, &fault, call, context),
            None => self.warm_up(recorded, difference.is_none(), call, context),
        }
    }

    fn warm_up<O: TensorGroup>(
        &mut self,
        Recorded { recording, results, .. }: Recorded<O>,
        agrees: bool,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        let mut warm_up = match self.life.take() {
            Life::WarmingUp(_, warm_up) if agrees => warm_up,
            Life::WarmingUp(_, WarmUp { calls, .. }) => WarmUp { calls, ..WarmUp::default() },
            _ => WarmUp::default(),
        };
        warm_up.calls += 1;
        if warm_up.calls == 2 {
            context.history.note_second_call(agrees);
        }
        let is_last = warm_up.calls >= WARM_UP;
        if let Some(results) = results {
            context.log.stats.eager += 1;
            self.is_on_cpu |= recording.device.is_none() && context.settings.checks_every_call;
            self.life = match recording.device {
                None if self.is_on_cpu => Life::New(0),
                None => Life::OnHost(recording),
                Some(_) if is_last && self.is_on_cpu => Life::CheckedOnCpu(recording),
                Some(_) => Life::WarmingUp(recording, warm_up),
            };
            return Ok(results);
        }
        if is_last {
            return self.begin_replays(recording, warm_up, call, context);
        }
        let mut replayer = match warm_up.replayer.take() {
            Some(replayer) => replayer,
            None => {
                let (replayer, build) = context.for_warm_up(&recording, call.site)?;
                (warm_up.build, warm_up.build_start) = (build, context.history.calls);
                replayer
            }
        };
        let results = replayer.run(&recording, call.inputs, false, context, call.site)?;
        context.log.stats.eager += 1;
        self.life = Life::WarmingUp(recording, WarmUp { replayer: Some(replayer), ..warm_up });
        Ok(results)
    }

    fn begin_replays<O: TensorGroup>(
        &mut self,
        recording: Recording,
        WarmUp { replayer, build, .. }: WarmUp,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        let replayer =
            match replayer.filter(|own| own.executable.code.fusion != Fusion::DropoutOnly) {
                Some(replayer) => replayer,
                None => context.for_replays(&recording, build, call.site)?,
            };
        self.life =
            Life::Replaying(recording, replayer, Checks::new(context.history.has_many_shapes));
        self.replay(call, context)
    }

    fn replay<O: TensorGroup>(
        &mut self,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        let Life::Replaying(recording, replayer, _) = &mut self.life else {
            unreachable!("only a variant that is replaying replays");
        };
        let may_capture = context.history.is_worth_capturing(self.replays);
        let results = replayer.run(recording, call.inputs, may_capture, context, call.site)?;
        match replayer.capture_failure.take() {
            None => {
                context.log.stats.replays += 1;
                self.replays += 1;
            }
            Some(failure) => {
                context.log.stats.eager += 1;
                context.log.explain(&failure);
                context.has_garbage = true;
                if let Life::Replaying(recording, ..) = self.life.take() {
                    self.life = Life::Eager(recording);
                }
            }
        }
        Ok(results)
    }

    /// Handles a recording made as a check. A changed step is an error, since earlier replays may have been stale.
    fn check<O: TensorGroup>(
        &mut self,
        recorded: Recorded<O>,
        difference: Option<String>,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        context.log.checks += 1;
        if let Some(fault) = recorded.recording.obstacle.clone().or(difference) {
            let stale =
                if let Life::Replaying(_, _, checks) = &self.life { checks.replays } else { 0 };
            self.give_up(recorded, &fault, call, context)?;
            let message = format!(
                "the step has changed since it was captured: {fault}. Up to {stale} replays may have run it as it \
                 was; this call ran it eagerly, as later ones will"
            );
            return Err(call.site.error(ErrorKind::StepChanged, message));
        }
        if self.with_new_parameters > MOST_WITH_NEW_PARAMETERS && !self.is_on_cpu {
            return self.give_up(recorded, NEW_PARAMETERS, call, context);
        }
        let Recorded { recording, results, .. } = recorded;
        match &mut self.life {
            Life::Replaying(latest, _, checks) => {
                *latest = recording;
                checks.passed();
            }
            life => *life = Life::CheckedOnCpu(recording),
        }
        let Some(results) = results else { return self.replay(call, context) };
        context.log.stats.eager += 1;
        Ok(results)
    }

    /// Takes this step as it was recorded, and all later ones eagerly.
    fn give_up<O: TensorGroup>(
        &mut self,
        Recorded { mut recording, results, .. }: Recorded<O>,
        reason: &str,
        call: &mut StepCall<'_, O>,
        context: &mut Context,
    ) -> Result<O> {
        context.log.explain(reason);
        context.has_garbage = true;
        let mut run = || {
            let mut replayer = context.unfused(&recording, reason.to_owned(), call.site)?;
            replayer.run(&recording, call.inputs, false, context, call.site)
        };
        let results = results.map_or_else(&mut run, Ok);
        context.log.stats.eager += 1;
        recording.state.place_gradients(|_, _| Place::Anywhere);
        recording.interface = Interface::default();
        self.life = Life::Eager(recording);
        results
    }

    /// Whether a replay is near or has begun. Before that, a recording is expected to be replaced.
    pub fn is_warm(&self) -> bool {
        match &self.life {
            Life::WarmingUp(_, warm_up) => warm_up.calls + 1 >= WARM_UP,
            life => matches!(life, Life::Replaying(..) | Life::CheckedOnCpu(_)),
        }
    }

    /// Makes it new, since its recording is of no more use.
    pub fn start_again(&mut self, context: &mut Context) {
        let has_paid = std::mem::take(&mut self.replays) >= WORTHWHILE_REPLAYS || self.is_on_cpu;
        self.false_starts = if has_paid { 0 } else { self.false_starts + 1 };
        (self.life, context.has_garbage) = (Life::New(0), true);
    }
}
