//! The public face: sorting calls into variants.

use std::any::{Any, TypeId};
use std::fmt;

use super::Body;
use super::log::{Log, StepStats};
use super::recorder::is_recording;
use super::variant::{Plan, Variant};
use crate::autograd::mode::is_grad_enabled;
use crate::cuda;
use crate::error::{Result, Site};
use crate::raw::switch;
use crate::setters::setters;
use crate::tensor::{Tensor, TensorGroup, TensorOptions};

/// Each may hold a graph, with memory for all of the step's intermediate results.
const MOST_VARIANTS: usize = 32;

/// Runs a training step as one CUDA graph.
///
#[doc = include_str!("../../docs/compiled-step.md")]
#[derive(Default)]
pub struct CompiledStep {
    variants: Vec<(Key, Variant)>,
    log: Log,
    is_unfused: bool,
    is_off: bool,
}

/// What is known of a call before it runs.
#[derive(PartialEq)]
struct Key {
    closure: TypeId,
    given: Given,
    switches: u32,
    inputs: Vec<InputKey>,
}

/// The caller's key, and how to compare it with one of any type.
struct Given(Box<dyn Any>, fn(&dyn Any, &dyn Any) -> bool);

impl Given {
    fn new<K: Eq + 'static>(key: K) -> Self {
        Self(Box::new(key), |own, other| own.downcast_ref::<K>() == other.downcast_ref())
    }
}

impl PartialEq for Given {
    fn eq(&self, other: &Self) -> bool {
        self.1(&*self.0, &*other.0)
    }
}

#[derive(PartialEq)]
struct InputKey {
    shape: Vec<usize>,
    strides: Option<Vec<usize>>,
    options: TensorOptions,
    needs_grad: bool,
}

impl InputKey {
    fn of(input: &Tensor) -> Self {
        Self {
            shape: input.shape(),
            strides: (!input.is_contiguous()).then(|| input.strides()),
            options: input.options(),
            needs_grad: input.requires_grad() && is_grad_enabled(),
        }
    }
}

impl CompiledStep {
    /// A step that has not run yet.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether to [fuse](#fusion) the step's kernels; true unless set.
        fuse: bool => is_unfused = !fuse;
        /// Whether it makes graphs at all; true unless set. If not, it only calls the closure.
        enabled: bool => is_off = !enabled;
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
        let body = &mut |inputs: &[Tensor]| step(std::array::from_fn(|index| &inputs[index]));
        self.dispatch(typeid::of::<F>(), Given::new(key), &inputs.map(Tensor::clone), site, body)
    }

    /// How the calls so far have run.
    pub fn stats(&self) -> StepStats {
        self.log.stats
    }

    /// Why some calls on a GPU run eagerly for good. It is empty if none do.
    pub fn eager_reasons(&self) -> &[String] {
        &self.log.reasons
    }

    /// For each graph, what was fused, what was not and why; and why any calls run eagerly. It is for
    /// people to read, and its wording may change.
    pub fn explain(&self) -> String {
        let graphs = self.variants.iter().filter_map(|(key, variant)| {
            let shapes: Vec<_> = key.inputs.iter().map(|input| &input.shape).collect();
            Some(format!("a graph for {shapes:?}: {}", variant.graph.as_ref()?.capture.explanation))
        });
        let eager = self
            .eager_reasons()
            .iter()
            .map(|reason| format!("calls run eagerly, because {reason}\n"));
        let text: String = graphs.chain(eager).collect();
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
        inputs: &[Tensor],
        site: Site,
        body: Body<'_, O>,
    ) -> Result<O> {
        // Inside another step, this one becomes part of that one's graph.
        if self.is_off || is_recording() || !cuda::is_available() {
            return self.log.run_plainly(inputs, body);
        }
        let switches = switch::positions();
        let key =
            Key { closure, given, switches, inputs: inputs.iter().map(InputKey::of).collect() };
        let Some(index) = self.find_or_add(key) else {
            return self.log.run_plainly(inputs, body);
        };
        let mut plan = self.variants[index].1.plan(&mut self.log);
        if plan != Plan::Replay && self.make_room()? {
            plan = self.variants[index].1.plan(&mut self.log);
        }
        self.variants[index].1.run(plan, inputs, site, &mut self.log, body)
    }

    fn find_or_add(&mut self, key: Key) -> Option<usize> {
        let find = |variants: &[(Key, Variant)]| {
            variants.iter().position(|(known, variant)| *known == key && variant.applies())
        };
        let known = find(&self.variants).or_else(|| {
            // A dropped model's variants would never apply again, and would keep its memory.
            self.variants.iter_mut().for_each(|(_, variant)| variant.recycle(&mut self.log));
            find(&self.variants)
        });
        if known.is_some() {
            return known;
        }
        let on_gpu =
            key.inputs.is_empty() || key.inputs.iter().any(|input| input.options.device.is_cuda());
        if self.variants.len() == MOST_VARIANTS {
            if on_gpu {
                self.log.explain(&format!(
                    "it has more than {MOST_VARIANTS} forms, and only the first have graphs; pad the inputs to fewer shapes"
                ));
            }
            return None;
        }
        if key.inputs.iter().any(|input| input.needs_grad) {
            if on_gpu {
                self.log.explain("an input requires a gradient; compute it inside the step");
            }
            return None;
        }
        self.variants.push((key, Variant::new(!self.is_unfused)));
        Some(self.variants.len() - 1)
    }

    /// A call that is not a replay needs an eager step's memory beside what the graphs hold. If that is
    /// not to be had, this drops the graphs, to be captured again later, and returns true.
    fn make_room(&mut self) -> Result<bool> {
        let graphs = || self.variants.iter().filter_map(|(_, variant)| variant.graph.as_ref());
        let Some(largest) = graphs().max_by_key(|graph| graph.eager_footprint) else {
            return Ok(false);
        };
        let memory = cuda::memory_stats(largest.device())?;
        let held: usize = graphs().map(|graph| graph.footprint).sum();
        let cached = memory.reserved.saturating_sub(memory.allocated + held);
        if memory.free + cached >= largest.eager_footprint {
            return Ok(false);
        }
        for (_, variant) in self.variants.iter_mut().filter(|(_, variant)| variant.graph.is_some())
        {
            variant.lose_graph("the GPU has too little memory to keep its graph", &mut self.log);
        }
        Ok(true)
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

    #[test]
    fn keys_are_compared_whole_and_by_type() {
        assert!(Given::new((1, "a")) == Given::new((1, "a")));
        assert!(
            Given::new((1, "a")) != Given::new((1, "b")) && Given::new(1_u8) != Given::new(1_i8)
        );
    }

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
