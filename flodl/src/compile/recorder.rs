//! Watches one call of a step.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::Body;
use super::host_state::HostState;
use super::trace::{Call, Number, Origin, Token, Trace};
use crate::device::Device;
use crate::error::{ErrorKind, Result, Site};
use crate::on_drop::OnDrop;
use crate::raw::observe::{Errand, Event, Observer, Watch};
use crate::raw::{GeneratorHandle, Handle, OpInfo, Use, Value, View, WeakStorage, aten};
use crate::tensor::{Tensor, TensorGroup};

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a step that is being recorded.
pub(super) fn is_recording() -> bool {
    RECORDING.get()
}

/// All that was learnt from one call.
#[derive(Default)]
pub(super) struct Recording {
    pub trace: Rc<Trace>,
    pub state: HostState,
    /// The GPU that it used, if any.
    pub device: Option<Device>,
    /// Why a graph could not stand in for it, in words that follow "because".
    pub obstacle: Option<String>,
    /// The inputs and the outside storages that it wrote to.
    pub written: HashSet<Origin>,
    pub is_random: bool,
    pub uses_fft: bool,
    pub generators: Vec<GeneratorHandle>,
    pub errands: Vec<Rc<dyn Errand>>,
    /// The storages from outside the step. Holding them keeps their identities from being reused.
    outside: HashMap<usize, WeakStorage>,
}

impl Recording {
    /// Whether both used the same tensors from outside the step.
    pub fn has_tensors_of(&self, other: &Self) -> bool {
        self.outside.len() == other.outside.len()
            && self.outside.keys().all(|storage| other.outside.contains_key(storage))
    }
}

/// Calls `body` on `inputs`, which nothing else may hold, and returns its results detached.
///
/// With an `expected` trace, the first call that departs from it fails before it runs.
pub(super) fn record<O: TensorGroup>(
    inputs: &[Tensor],
    expected: Option<Rc<Trace>>,
    site: Site,
    body: Body<'_, O>,
) -> Result<(O, Recording)> {
    let recorder = Rc::new(RefCell::new(Recorder { expected, ..Recorder::default() }));
    for (position, input) in inputs.iter().enumerate() {
        recorder.borrow_mut().remember(&input.0, Origin::Input(position), site);
    }
    let results = {
        let views = inputs.iter().map(Tensor::detach).collect::<Result<Vec<_>>>()?;
        let results = {
            RECORDING.set(true);
            let _done = OnDrop(|| RECORDING.set(false));
            let _watch = Watch::new(recorder.clone(), site)?;
            body(&views)?
        };
        let mut recorder = recorder.borrow_mut();
        let args = results
            .tensors()
            .iter()
            .map(|result| recorder.tensor(&result.0, site))
            .collect::<Result<_>>()?;
        recorder.calls.push(Call { name: "return", args, site });
        results.map_tensors(&mut Tensor::detach)?
    };
    let held = [inputs, &results.tensors()].concat();
    Ok((results, recorder.take().finish(&held)))
}

struct Memory {
    storage: WeakStorage,
    origin: Origin,
    /// The call that first touched it.
    site: Site,
    /// For an earlier gradient, the tensors whose gradient it is.
    owners: Vec<usize>,
}

#[derive(Default)]
struct Recorder {
    expected: Option<Rc<Trace>>,
    calls: Vec<Call>,
    /// By the storage's identity.
    memories: HashMap<usize, Memory>,
    made: usize,
    /// The running operator points a tensor at a storage that exists, and so makes none.
    rebinding: bool,
    found: Recording,
}

impl Observer for Recorder {
    fn see(&mut self, site: Site, event: Event<'_>) -> Result<()> {
        match event {
            Event::Call(op, values) => {
                let mut args = Vec::new();
                self.tokenize(values, &mut args, site)?;
                self.judge(op, values, site);
                self.rebinding = op.points_at_storage();
                self.push(Call { name: op.name(), args, site })?;
            }
            Event::Return(results) => Value::each_tensor(results, &mut |result| {
                if self.origin(result).is_none() && !self.rebinding {
                    self.remember(result, Origin::Made(self.made), site);
                    self.made += 1;
                }
            }),
            Event::HostWork(work) => {
                self.object(format!("it {work} ({site})"));
                self.push(Call { name: work, args: Vec::new(), site })?;
            }
            Event::Errand(errand) => {
                self.found.errands.push(errand.clone());
                let args = vec![Token::Text(errand.name().into())];
                self.push(Call { name: "a collective", args, site })?;
            }
            Event::Mark | Event::ForeignWork | Event::StateSaved(..) | Event::StateRestored(..) => {
            }
            Event::Flag(flag) => self.found.state.watch_flag(flag),
            Event::RequiresGrad(tensor) => self.watch(tensor, site),
            Event::GradRead(tensor) => {
                self.watch(tensor, site);
                self.found.state.read_grad(tensor.id());
            }
            Event::GradWrite(tensor) => {
                self.watch(tensor, site);
                self.found.state.replace_grad(tensor);
            }
        }
        Ok(())
    }
}

impl Recorder {
    fn push(&mut self, call: Call) -> Result<()> {
        let departure = self
            .expected
            .as_ref()
            .and_then(|trace| call.difference(trace.calls.get(self.calls.len())));
        let site = call.site;
        self.calls.push(call);
        departure.map_or(Ok(()), |how| Err(site.error(ErrorKind::StepChanged, how)))
    }

    fn object(&mut self, obstacle: String) {
        self.found.obstacle.get_or_insert(obstacle);
    }

    fn origin(&self, tensor: &Handle) -> Option<Origin> {
        Some(self.memories.get(&tensor.facts().storage)?.origin)
    }

    /// The first origin that a storage is given stays.
    fn remember(&mut self, tensor: &Handle, origin: Origin, site: Site) -> Option<&mut Memory> {
        let memory = Memory { storage: WeakStorage::of(tensor)?, origin, site, owners: Vec::new() };
        Some(self.memories.entry(tensor.facts().storage).or_insert(memory))
    }

    /// Starts to watch a tensor if it is from outside the step.
    fn watch(&mut self, tensor: &Handle, site: Site) {
        if matches!(self.origin(tensor), None | Some(Origin::Outside(_)))
            && self.found.state.watch(tensor)
            && let Some(grad) = tensor.grad()
            && let Some(memory) = self.remember(&grad, Origin::Gradient, site)
        {
            memory.owners.push(tensor.id());
        }
    }

    fn tokenize(
        &mut self,
        values: &[Value<'_>],
        tokens: &mut Vec<Token>,
        site: Site,
    ) -> Result<()> {
        for value in values {
            let view = value.view();
            tokens.push(match view {
                View::None | View::Other => Token::None,
                View::Number(number) => Token::Number(Number(number)),
                View::Device(device) => Token::Device(device),
                View::Text(text) => Token::Text(text.to_vec()),
                View::Tensor(tensor) => self.tensor(tensor, site)?,
                View::List(items) => Token::List(items.len()),
                View::Generator(generator) => {
                    if !self.found.generators.iter().any(|known| known.id() == generator.id()) {
                        self.found.generators.push(generator.clone());
                    }
                    Token::Generator(generator.id())
                }
            });
            if let View::List(items) = view {
                self.tokenize(items, tokens, site)?;
            }
        }
        Ok(())
    }

    fn tensor(&mut self, tensor: &Handle, site: Site) -> Result<Token> {
        let facts = tensor.facts();
        self.watch(tensor, site);
        // libtorch wraps numbers in such tensors, and kernels take their values.
        if facts.rank == 0 && !facts.device.is_cuda() && self.origin(tensor).is_none() {
            return Ok(Token::Number(Number(aten!(site => "_local_scalar_dense", tensor)?)));
        }
        let Some(memory) = self.remember(tensor, Origin::Outside(facts.storage), site) else {
            return Ok(Token::None);
        };
        let (origin, mut layout) = (memory.origin, tensor.layout());
        for owner in memory.owners.clone() {
            self.found.state.use_old_grad(owner);
        }
        if origin == Origin::Gradient {
            // A graph has copies of its own, at other places.
            layout.offset = 0;
        }
        Ok(Token::Tensor(origin, facts.dtype, layout))
    }

    /// Notes where an operator runs, what it writes, and whether a graph can hold it.
    fn judge(&mut self, op: &OpInfo, values: &[Value<'_>], site: Site) {
        let mut gpus =
            Vec::from_iter(values.iter().filter_map(Value::device).filter(|d| d.is_cuda()));
        let mut host_data = false;
        op.each_use(values, |tensor, usage| {
            let (device, origin) = (tensor.device(), self.origin(tensor));
            if let (Some(origin @ (Origin::Input(_) | Origin::Outside(_))), Use::Write) =
                (origin, usage)
            {
                self.found.written.insert(origin);
            }
            match origin {
                _ if device.is_cuda() => gpus.push(device),
                // What the step makes on the host, from constants alone, is a constant.
                Some(Origin::Made(_)) => {}
                Some(_) => host_data = true,
                None => host_data |= usage == Use::Write,
            }
        });
        let on_gpu = !gpus.is_empty();
        self.found.is_random |= op.is_random();
        self.found.uses_fft |= op.name().starts_with("_fft_");
        let obstacle = if gpus.iter().any(|gpu| self.found.device.get_or_insert(*gpu) != gpu) {
            "uses more than one GPU"
        } else if op.is_transfer(values) {
            "copies between the host and the GPU; do that before or after the step"
        } else if on_gpu && op.reads_values() {
            "needs a tensor's values on the host"
        } else if host_data || (op.is_random() && !on_gpu) {
            "works on the CPU too"
        } else {
            return;
        };
        self.object(format!("it {obstacle} ({site})"));
    }

    /// `held` are the inputs and the results.
    fn finish(mut self, held: &[Tensor]) -> Recording {
        let state = &mut self.found.state;
        state.finish();
        let gradients_read = state.gradient_readers().map(|tensor| tensor.0.id()).collect();
        let storage = |tensor: &Tensor| tensor.0.facts().storage;
        let outside: HashSet<_> = state.tensors().map(|tensor| storage(&tensor)).collect();
        let grads: HashSet<_> =
            state.tensors().filter_map(|tensor| Some(tensor.0.grad()?.facts().storage)).collect();
        let held: Vec<_> = held.iter().map(storage).collect();

        // Latest first: a kept result also keeps, through autograd, what it was made from.
        let mut memories: Vec<_> = self.memories.drain().collect();
        memories.sort_by_key(|(_, memory)| Reverse(memory.origin));
        for (id, memory) in memories {
            let ours = held.iter().filter(|&&held| held == id).count();
            let site = memory.site;
            match memory.origin {
                Origin::Input(_) | Origin::Made(_)
                    if memory.storage.holders() > ours && !grads.contains(&id) =>
                {
                    self.object(format!(
                        "it keeps a tensor, from {site}, that a replay would overwrite; return it \
                         instead, or copy it into a tensor made before the step"
                    ));
                }
                Origin::Outside(_) => {
                    if !outside.contains(&id) {
                        self.object(format!("it drops a tensor that it gave to {site}"));
                    }
                    self.found.outside.insert(id, memory.storage);
                }
                _ => {}
            }
        }
        Recording { trace: Rc::new(Trace { calls: self.calls, gradients_read }), ..self.found }
    }
}

#[cfg(test)]
mod tests;
