//! The public face of a compiled step.

use std::any::TypeId;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};

use super::StepCall;
use super::context::Context;
use super::key::{Given, Key};
use super::log::StepStats;
use super::recorder::is_recording;
use super::variants::Variants;
use crate::error::{Result, Site};
use crate::setters::setters;
use crate::tensor::{Tensor, TensorGroup};
use crate::{cuda, raw};

/// Runs a training step as one CUDA graph.
///
#[doc = include_str!("../../docs/compiled-step.md")]
#[derive(Default)]
pub struct CompiledStep {
    variants: Variants,
    pub(super) context: Context,
}

/// What tells one closure from another.
struct Closure {
    type_id: TypeId,
    captures: u64,
}

impl Closure {
    fn of<F>(closure: &F, site: Site) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        hasher.write(&raw::bytes_of(closure, site)?);
        Ok(Self { type_id: typeid::of::<F>(), captures: hasher.finish() })
    }
}

impl CompiledStep {
    /// A step that has not run yet.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether to [fuse](#fusion) the step's kernels; true unless set.
        fuse: bool => context.settings.fuses = fuse;
        /// Whether it compiles at all; true unless set. If not, it only calls the closure.
        enabled: bool => context.settings.is_enabled = enabled;
        /// The most GPU memory, in bytes, that the process is to hold: for its tensors and for this step. The
        /// step [recomputes](#memory) as much as that takes. Unless it is set, the budget is what the GPU has.
        memory_budget: usize => context.settings.memory_budget = Some(memory_budget);
        /// How many CUDA graphs it keeps; 512 unless set. A call that has none launches its kernels one by one.
        max_graphs: usize => context.settings.max_graphs = max_graphs;
        /// Whether every call [checks](#when-the-step-changes) the closure, on the CPU too. Unless it is set,
        /// that is so if `FLODL_CHECK_STEPS=1`.
        check_every_call: bool => context.settings.checks_every_call = check_every_call;
    }

    /// Has it treat the CPU as its GPU, which is slow and only serves the library's own tests.
    #[cfg(any(test, feature = "host-machine"))]
    #[doc(hidden)]
    #[must_use]
    pub fn on_host_machine(mut self) -> Self {
        self.context.settings.is_on_host_machine = true;
        self
    }

    /// Takes one step on `inputs`. The closure may return any [`TensorGroup`].
    #[track_caller]
    pub fn run<const N: usize, O: TensorGroup>(
        &mut self,
        inputs: [&Tensor; N],
        step: impl FnMut([&Tensor; N]) -> Result<O>,
    ) -> Result<O> {
        self.run_keyed((), inputs, step)
    }

    /// Like [`run`](Self::run), with a separate graph for each `key`. Use it for a choice that the
    /// closure makes on the host, such as whether to update on this call.
    #[track_caller]
    pub fn run_keyed<const N: usize, O: TensorGroup, F: FnMut([&Tensor; N]) -> Result<O>>(
        &mut self,
        key: impl Eq + 'static,
        inputs: [&Tensor; N],
        mut step: F,
    ) -> Result<O> {
        let site = Site::here("CompiledStep::run");
        let Closure { type_id, captures } = Closure::of(&step, site)?;
        let body = &mut |inputs: &[Tensor]| step(std::array::from_fn(|index| &inputs[index]));
        let call = StepCall {
            inputs: &inputs.map(Tensor::clone),
            first_in_place: N,
            body,
            captures,
            site,
        };
        self.dispatch(type_id, Given::new(key), Vec::new(), call)
    }

    /// Takes one step on any two [`TensorGroup`]s. `inputs` are as for [`run`](Self::run). The tensors of
    /// `state`, such as key/value caches, are [used in place](#state): never copied, wherever they are.
    #[track_caller]
    pub fn run_group<I: TensorGroup, S: TensorGroup, O: TensorGroup>(
        &mut self,
        inputs: &I,
        state: &S,
        step: impl FnMut(&I, &S) -> Result<O>,
    ) -> Result<O> {
        self.run_group_keyed((), inputs, state, step)
    }

    /// Like [`run_group`](Self::run_group), with a key as for [`run_keyed`](Self::run_keyed).
    #[track_caller]
    pub fn run_group_keyed<
        I: TensorGroup,
        S: TensorGroup,
        O: TensorGroup,
        F: FnMut(&I, &S) -> Result<O>,
    >(
        &mut self,
        key: impl Eq + 'static,
        inputs: &I,
        state: &S,
        mut step: F,
    ) -> Result<O> {
        let site = Site::here("CompiledStep::run_group");
        let Closure { type_id, captures } = Closure::of(&step, site)?;
        let body = &mut |tensors: &[Tensor]| {
            let mut tensors = tensors.iter();
            let next = &mut |own: &Tensor| Ok(tensors.next().unwrap_or(own).clone());
            step(&inputs.map_tensors(next)?, &state.map_tensors(next)?)
        };
        let (mut tensors, mut lengths) = (inputs.tensors(), Vec::new());
        let first_in_place = tensors.len();
        tensors.extend(state.tensors());
        inputs.push_lengths(&mut lengths);
        state.push_lengths(&mut lengths);
        lengths.push(first_in_place);
        self.dispatch(
            type_id,
            Given::new(key),
            lengths,
            StepCall { inputs: &tensors, first_in_place, body, captures, site },
        )
    }

    /// How the calls so far have run.
    pub fn stats(&self) -> StepStats {
        self.context.log.stats
    }

    /// How many calls after the warm-up have [checked](#when-the-step-changes) the closure.
    pub fn checks(&self) -> u64 {
        self.context.log.checks
    }

    /// Why some calls on a GPU run eagerly. It is empty if none do.
    pub fn eager_reasons(&self) -> &[String] {
        &self.context.log.reasons
    }

    /// For each graph, its memory plan, what was fused, and what was not and why; and why any calls run
    /// eagerly. It is for people to read, and its wording may change.
    pub fn explain(&self) -> String {
        let mut text = self.variants.explain(&self.context);
        text.extend(
            self.eager_reasons()
                .iter()
                .map(|reason| format!("calls run eagerly, because {reason}\n")),
        );
        if text.is_empty() {
            "there is no graph; that takes a GPU and four calls\n".to_owned()
        } else {
            text
        }
    }

    fn dispatch<O: TensorGroup>(
        &mut self,
        closure: TypeId,
        given: Given,
        lengths: Vec<usize>,
        mut call: StepCall<'_, O>,
    ) -> Result<O> {
        let Context { settings, log, .. } = &mut self.context;
        let records_on_cpu = settings.checks_every_call || settings.is_on_host_machine;
        // Inside another step's recording, the closure is just called, and becomes part of the outer step's program.
        if !settings.is_enabled || is_recording() || !(records_on_cpu || cuda::is_available()) {
            return log.run_plainly(&mut call);
        }
        if raw::inspect::is_on() {
            log.explain("anomaly mode is on, or the call is being exported");
            return log.run_plainly(&mut call);
        }
        if call.inputs.iter().any(|input| input.requires_grad() || input.0.grad().is_some()) {
            if records_on_cpu || call.inputs.iter().any(|input| input.device().is_cuda()) {
                log.explain("an input requires a gradient, or has one; detach it, compute it inside the step, or let the closure capture it");
            }
            return log.run_plainly(&mut call);
        }
        // A replay would read the null address of a sharded parameter, where an eager call fails.
        if call.inputs.iter().any(|input| input.0.is_absent()) {
            return log.run_plainly(&mut call);
        }
        // Foreign code that has a tensor's raw address may queue work that a recording cannot see. A user signals that
        // by turning fusion off.
        if !settings.fuses && raw::exposed::is_any_alive() {
            log.explain("fusion is off and other code has a tensor's address, so there may be work that it cannot see");
            return log.run_plainly(&mut call);
        }
        let key = Key::new(closure, given, lengths, call.inputs, call.first_in_place);
        self.variants.take_step(key, &mut call, &mut self.context)
    }
}

impl fmt::Debug for CompiledStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompiledStep")
            .field("stats", &self.stats())
            .field("eager_reasons", &self.eager_reasons())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::aten;
    use crate::testing::{cuda_test, test_opts};

    /// Inverting waits for the GPU deep inside libtorch, so only CUDA's refusal shows it.
    #[cuda_test]
    fn a_capture_that_cuda_refuses_leaves_it_usable() -> Result<()> {
        let two = Tensor::full(&[1, 1], 2, test_opts())?;
        let (mut refused, mut fine) = (CompiledStep::new(), CompiledStep::new());
        for _ in 0..6 {
            let inverse: Tensor = refused.run([&two], |[x]| aten!("linalg_inv", x))?;
            assert_eq!(inverse.item::<f32>()?, 0.5);
            assert!(Tensor::rand(&[], test_opts())?.item::<f32>()? < 1.0);
            fine.run([&two], |[x]| x.dropout(0.5, true))?;
        }
        assert!(refused.eager_reasons()[0].contains("its capture failed"), "{refused:?}");
        assert_eq!((refused.stats().replays, fine.stats().replays), (0, 3));
        cuda::empty_cache()
    }
}
