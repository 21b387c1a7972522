//! Writes calls down as a program, with a buffer for each storage.

use foldhash::HashMap;

use crate::device::Device;
use crate::error::{Result, Site};
use crate::fusion::program::{
    Arg, Buffer, BufferId, Call, Node, Operand, Program, RngRestore, Role, Work,
};
use crate::profile::attribution::{self, Source};
use crate::raw::switch::Switch;
use crate::raw::{Form, GeneratorHandle, Handle, OpInfo, Use, Value, View, WeakStorage, aten};

/// Where a storage came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    /// It stands in for the step's input at this position.
    Input(usize),
    /// The step met it as the gradient of the tensor with this identity.
    Gradient(usize),
    Made,
    /// Anything else, such as a parameter.
    Outside,
}

/// The storage behind a buffer.
pub(super) struct Tracked {
    /// It keeps the storage's identity from being reused.
    pub storage: WeakStorage,
    pub origin: Origin,
    /// For a given buffer, until the pending work has run: a tensor that keeps it alive.
    pub alias: Option<Handle>,
    pub is_written: bool,
    /// The call that first touched it.
    pub site: Site,
}

pub(super) struct Writer {
    pub program: Program,
    /// One for each buffer.
    pub tracked: Vec<Tracked>,
    /// By the storages' identities.
    buffers: HashMap<usize, BufferId>,
    /// The origins of storages that may get a buffer, by the storages' identities.
    expected: HashMap<usize, (Option<WeakStorage>, Origin)>,
    pub generators: Vec<GeneratorHandle>,
    /// The generators' states that the step has saved, each with its place in [`Program::rng_restores`].
    pub rng_states: Vec<(usize, Handle)>,
    draws: usize,
    /// For each node, if a model is being traced.
    pub sources: Vec<Option<Source>>,
}

impl Writer {
    pub fn new() -> Self {
        let (tracked, buffers, expected, generators, rng_states) = Default::default();
        Self {
            program: Program::new(Device::Cpu),
            tracked,
            buffers,
            expected,
            generators,
            rng_states,
            draws: 0,
            sources: Vec::new(),
        }
    }

    /// The first origin that a storage is given stays.
    pub fn expect(&mut self, tensor: &Handle, origin: Origin) {
        self.expected
            .entry(tensor.metadata().storage)
            .or_insert_with(|| (WeakStorage::of(tensor), origin));
    }

    /// Reclassifies a gradient's storage as `Origin::Outside`, when the closure turns out to capture it too.
    pub fn take_for_outside(&mut self, storage: usize) {
        if matches!(self.origin(storage), Origin::Gradient(_)) {
            self.expected.remove(&storage);
            self.buffers
                .get(&storage)
                .inspect(|&&buffer| self.tracked[buffer].origin = Origin::Outside);
        }
    }

    pub fn origin(&self, storage: usize) -> Origin {
        match self.buffers.get(&storage) {
            Some(&buffer) => self.tracked[buffer].origin,
            None => self.expected.get(&storage).map_or(Origin::Outside, |(_, origin)| *origin),
        }
    }

    pub fn has_drawn(&self) -> bool {
        self.draws > 0
    }

    /// Whether this use of a tensor must come after some call of the program.
    pub fn conflicts_with(&self, tensor: &Handle, usage: Use) -> bool {
        let tracked =
            self.buffers.get(&tensor.metadata().storage).map(|&buffer| &self.tracked[buffer]);
        tracked.is_some_and(|tracked| {
            usage == Use::Write || (usage == Use::Read && tracked.is_written)
        })
    }

    /// The call with no results yet, and the tensors of its operands. `None` if `Arg` cannot represent an argument.
    pub fn call(
        &mut self,
        op: &'static OpInfo,
        values: &[Value<'_>],
        site: Site,
    ) -> Result<Option<(Call, Vec<Handle>)>> {
        let (mut uses, mut operands) = (Vec::new(), Vec::new());
        op.each_use(values, |_, usage| uses.push(usage));
        let args = self.args(values, &mut uses.into_iter(), &mut operands, site)?;
        Ok(args.map(|args| {
            (Call { grad_enabled: Switch::Grad.is_on(), ..Call::new(op, args) }, operands)
        }))
    }

    fn args(
        &mut self,
        values: &[Value<'_>],
        uses: &mut impl Iterator<Item = Use>,
        operands: &mut Vec<Handle>,
        site: Site,
    ) -> Result<Option<Vec<Arg>>> {
        let each = values.iter().map(|value| {
            Ok(match value.view() {
                View::None => Some(Arg::None),
                View::Number(number) => Some(Arg::Number(number)),
                View::Device(device) => Some(Arg::Device(device)),
                View::Text(text) => Some(Arg::Text(String::from_utf8_lossy(text).into_owned())),
                View::Generator(generator) => Some(Arg::Generator(self.generator(generator))),
                View::List(items) => self.args(items, uses, operands, site)?.map(Arg::List),
                View::Tensor(tensor) => {
                    let (now, usage) = (tensor.metadata(), uses.next().unwrap_or(Use::Write));
                    if now.is_number
                        || (now.device != self.program.device
                            && !self.buffers.contains_key(&now.storage))
                    {
                        let number = aten!(site => "_local_scalar_dense", tensor)?;
                        return Ok(Some(Arg::Constant(Form::of(tensor).at_start(), number)));
                    }
                    operands.push(tensor.clone());
                    self.operand(tensor, site)?.map(|operand| Arg::Tensor(operand, usage))
                }
                View::Other => None,
            })
        });
        each.collect()
    }

    /// The operand for a tensor that the step makes or is given. `None` if the tensor is not strided, or has no memory,
    /// as with a sharded parameter.
    pub fn operand(&mut self, tensor: &Handle, site: Site) -> Result<Option<Operand>> {
        let storage = tensor.metadata().storage;
        let is_new = !self.buffers.contains_key(&storage);
        if is_new && tensor.is_absent() {
            return Ok(None);
        }
        let alias = is_new.then(|| tensor.alias(site)).transpose()?;
        Ok(self.track(tensor, self.origin(storage), alias, site))
    }

    /// `origin` and `alias` are those of its buffer, if that is new.
    fn track(
        &mut self,
        tensor: &Handle,
        origin: Origin,
        alias: Option<Handle>,
        site: Site,
    ) -> Option<Operand> {
        let now = tensor.metadata();
        let buffer = match self.buffers.get(&now.storage) {
            Some(&buffer) => buffer,
            None => {
                let (storage, is_written) = (WeakStorage::of(tensor)?, origin == Origin::Made);
                let role = match origin {
                    Origin::Made if now.device == self.program.device => Role::Temporary,
                    Origin::Made => Role::Unplaced,
                    _ => Role::Given,
                };
                let is_aligned =
                    role != Role::Given || now.address.is_multiple_of(Buffer::ALIGNMENT);
                self.program.buffers.push(Buffer { is_aligned, ..Buffer::new(0, role) });
                self.tracked.push(Tracked { storage, origin, alias, is_written, site });
                *self.buffers.entry(now.storage).or_insert(self.tracked.len() - 1)
            }
        };
        let bytes = &mut self.program.buffers[buffer].bytes;
        *bytes = now.storage_bytes.max(*bytes);
        Some(Operand { buffer, form: Form::of(tensor), device: now.device })
    }

    /// Adds a call and its results to the program. A call that only makes a view gets no node.
    pub fn add(&mut self, mut call: Call, results: &[Value<'_>], stream: usize, site: Site) {
        let first_new = self.tracked.len();
        Value::each_place(results, &mut |result| {
            call.results
                .push(result.and_then(|result| self.track(result, Origin::Made, None, site)));
        });
        call.makes = (first_new..self.tracked.len()).collect();
        call.changed().for_each(|buffer| self.tracked[buffer].is_written = true);
        self.draws += usize::from(call.draws());
        let source = attribution::with(|attributor| attributor.made(results));
        if call.writes_in_place() || call.has_effects() || !call.makes.is_empty() {
            let (operators, position) = (vec![call.stem()], self.program.nodes.len());
            self.sources.extend(source);
            self.program.nodes.push(Node {
                work: Work::Call(call),
                operators,
                site,
                origin: position,
                position,
                stream,
                is_replica: false,
            });
        }
    }

    /// The number of the present point, at which a span begins or ends.
    pub fn mark(&mut self) -> usize {
        self.program.marks.push(self.program.nodes.len());
        self.program.marks.dedup();
        self.program.marks.len() - 1
    }

    fn generator(&mut self, generator: &GeneratorHandle) -> usize {
        self.generators.iter().position(|known| known.id() == generator.id()).unwrap_or_else(|| {
            self.generators.push(generator.clone());
            self.generators.len() - 1
        })
    }

    pub fn save_state(
        &mut self,
        generator: &GeneratorHandle,
        state: &Handle,
        site: Site,
    ) -> Result<()> {
        self.rng_states.push((self.program.rng_restores.len(), state.alias(site)?));
        self.add_restore(generator, None);
        Ok(())
    }

    /// Returns whether the step has saved that state.
    pub fn restore_state(&mut self, generator: &GeneratorHandle, state: &Handle) -> bool {
        let saved = self
            .rng_states
            .iter()
            .find(|(_, own)| own.metadata().storage == state.metadata().storage);
        saved
            .map(|&(place, _)| place)
            .map(|place| self.add_restore(generator, Some(place)))
            .is_some()
    }

    fn add_restore(&mut self, generator: &GeneratorHandle, back_to: Option<usize>) {
        let generator = self.generator(generator);
        self.program.rng_restores.push(RngRestore { draws: self.draws, generator, back_to });
    }
}
