//! What a call gives and allocates, learnt by making it once on stand-ins for its tensors.
//!
//! libtorch can tell the shapes of only half its operators without running them. But in a stream capture an
//! operator runs all its host code and no kernel, so its tensors need addresses and no memory.

use foldhash::HashMap;

use super::first_fit::FirstFit;
use super::invoke::bind;
use crate::error::{Result, Site, ensure};
use crate::fusion::program::{Call, Kind};
use crate::raw::{Form, GeneratorHandle, Handle, Owned, call_kernel};

/// Libraries choose their kernels by a tensor's alignment, up to this many elements.
const ALIGNMENT: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Probe {
    pub results: Vec<Outcome>,
    /// The size in bytes of each storage that the call allocates for its results.
    pub storages: Vec<usize>,
    /// The call's allocations in order, without those that libtorch keeps for itself.
    pub allocations: Vec<Allocation>,
    /// The bytes needed for the allocations that the call frees before it returns.
    pub workspace: usize,
}

/// One of an operator's results.
#[derive(Clone)]
pub(super) enum Outcome {
    /// It has no tensor.
    Plain(Owned),
    List(Vec<Outcome>),
    /// The operand at this place, with its new form if it was resized.
    Operand(usize, Option<Form>),
    /// A view of that operand. The offset counts from the operand's.
    View(usize, Form),
    /// A tensor in the new storage at this place.
    New(usize, Form),
    /// A tensor that is on the host, unless a graph is being captured.
    Unplaced(Form),
}

#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub bytes: usize,
    /// The place of the result that it is for, with lists laid flat.
    pub result: Option<usize>,
}

/// What an allocator was asked for.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Allocate { address: usize, bytes: usize },
    Release { address: usize },
}

/// The call without what cannot matter to a probe: its results, and where in the program its tensors are.
pub(super) fn canonical_call(call: &Call) -> Call {
    let mut bare =
        Call { grad_enabled: call.grad_enabled, ..Call::new(call.op, call.args.clone()) };
    let mut seen: HashMap<usize, (usize, usize)> = HashMap::default();
    for (operand, _) in call.operands() {
        let next = seen.len();
        seen.entry(operand.buffer).or_insert((next, 0)).1 += 1;
    }
    for operand in bare.tensors_mut() {
        let (number, uses) = seen[&operand.buffer];
        operand.buffer = number;
        // Two views of one buffer may overlap, which an operator may refuse.
        if uses == 1 {
            operand.form.layout.offset %= ALIGNMENT;
        }
    }
    bare
}

/// A call with stand-ins for its operands.
pub(super) struct Trial<'a> {
    call: &'a Call,
    args: Vec<Owned>,
    operands: Vec<Handle>,
}

impl<'a> Trial<'a> {
    /// `call` must come from [`canonical_call`], and `memory` gives a vector of that many bytes.
    pub fn new(
        call: &'a Call,
        generators: &[GeneratorHandle],
        site: Site,
        memory: impl FnMut(usize) -> Result<Handle>,
    ) -> Result<Self> {
        let mut sizes = Vec::new();
        for (operand, _) in call.operands() {
            sizes.resize(sizes.len().max(operand.buffer + 1), 0);
            sizes[operand.buffer] = operand.form.reach().max(sizes[operand.buffer]);
        }
        let buffers = sizes.into_iter().map(memory).collect::<Result<Vec<_>>>()?;
        let mut operands = Vec::new();
        let args = bind(&call.args, generators, site, &mut |operand| {
            buffers[operand.buffer]
                .viewed_as(&operand.form, site)
                .inspect(|view| operands.push(view.clone()))
        })?;
        Ok(Self { call, args, operands })
    }

    pub fn run(&self, site: Site) -> Result<Vec<Owned>> {
        let storages = || Vec::from_iter(self.operands.iter().map(|own| own.metadata().storage));
        let (before, op) = (storages(), self.call.op);
        let results = call_kernel(op, &self.args, self.call.grad_enabled, site)?;
        ensure!(storages() == before, site, Unsupported, "{} moves its arguments", op.name());
        Ok(results)
    }

    /// `requests` are those of the run that gave `results`.
    pub fn probe(&self, results: Vec<Owned>, requests: &[Request]) -> Probe {
        let (mut probe, mut storages) = (Probe::default(), Vec::new());
        probe.results = results.iter().map(|result| self.outcome(result, &mut storages)).collect();
        probe.storages = storages.iter().map(|&(_, bytes)| bytes).collect();

        let is_made =
            |result: &Handle| storages.iter().any(|&(own, _)| own == result.metadata().storage);
        let places = Owned::into_places(results.clone()).into_iter();
        let addresses: Vec<_> =
            places.map(|result| Some(result.filter(is_made)?.metadata().address)).collect();
        let (mut workspace, mut offsets) = (FirstFit::default(), HashMap::default());
        for (at, request) in requests.iter().enumerate() {
            match *request {
                Request::Allocate { address, bytes } => {
                    let is_its_release = |later: &Request| matches!(*later, Request::Release { address: own } if own == address);
                    let is_temporary = requests[at..].iter().any(is_its_release);
                    let result =
                        addresses.iter().position(|&own| !is_temporary && own == Some(address));
                    if is_temporary || result.is_some() {
                        probe.allocations.push(Allocation { bytes, result });
                    }
                    if is_temporary {
                        offsets.insert(address, workspace.take(bytes, usize::MAX));
                        probe.workspace = probe.workspace.max(workspace.end());
                    }
                }
                Request::Release { address } => {
                    offsets.remove(&address).flatten().map(|offset| workspace.give_back(offset));
                }
            }
        }
        probe
    }

    /// The memory-efficient attention kernel returns its dropout's RNG state in scalar tensors, which are on the host
    /// except during a capture.
    fn has_unplaced_results(&self) -> bool {
        matches!(self.call.kind(), Kind::Attention(_)) && self.call.stem().contains("efficient")
    }

    /// `storages` are the new ones so far, by identity and size.
    fn outcome(&self, result: &Owned, storages: &mut Vec<(usize, usize)>) -> Outcome {
        let tensor = match result {
            Owned::Tensor(tensor) => tensor,
            Owned::List(items) => {
                return Outcome::List(
                    items.iter().map(|item| self.outcome(item, storages)).collect(),
                );
            }
            plain => return Outcome::Plain(plain.clone()),
        };
        let (metadata, mut form) = (tensor.metadata(), Form::of(tensor));
        let before =
            |place: usize| &self.call.operands().nth(place).expect("each has a stand-in").0.form;
        if let Some(place) = self.operands.iter().position(|operand| operand.id() == tensor.id()) {
            return Outcome::Operand(place, Some(form).filter(|now| now != before(place)));
        }
        if let Some(place) =
            self.operands.iter().position(|own| own.metadata().storage == metadata.storage)
        {
            form.layout.offset = form.layout.offset.wrapping_sub(before(place).layout.offset);
            return Outcome::View(place, form);
        }
        if metadata.rank == 0 && self.has_unplaced_results() {
            return Outcome::Unplaced(form);
        }
        let place = storages
            .iter()
            .position(|&(known, _)| known == metadata.storage)
            .unwrap_or_else(|| {
                storages.push((metadata.storage, metadata.storage_bytes));
                storages.len() - 1
            });
        Outcome::New(place, form)
    }
}
