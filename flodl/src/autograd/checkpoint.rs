//! Trading time for memory: what the backward pass needs is computed again.
//!
//! The forward pass is recorded as usual, but each tensor that it saves is replaced by a ticket.
//! The first ticket that is shown runs the body again, which fills in all the others.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use super::mode::{autocast, autocast_dtype, enable_grad, is_grad_enabled};
use super::rerun::Log;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, Site, ensure};
use crate::on_drop::OnDrop;
use crate::raw::closure::{Closure, Packer, with_packer};
use crate::raw::switch::Switch;
use crate::raw::{GeneratorHandle, GeneratorScope, Handle, Layout};
use crate::tensor::{Generator, Tensor, with_repeatable_attention};

/// Runs `body` on `inputs` and keeps none of its intermediate results. The backward pass runs it
/// again to get them, with the same [`autocast`], and the same random numbers on the CPU and the
/// inputs' devices.
///
/// The gradients are those of a plain call, for parameters that `body` holds too, and a batch-norm
/// layer counts the batch once. Since it is called later, `body` must own what it uses: keep the
/// layer in an `Rc`, or borrow it within a [`checkpoint_scope`](super::checkpoint_scope).
/// It may not use a [`Generator`], but may be in the scope of one.
///
/// ```
/// # use std::rc::Rc;
/// # use flodl::{Tensor, autograd::checkpoint, nn::Linear};
/// let layer = Rc::new(Linear::new(8, 8)?);
/// let x = Tensor::ones(&[4, 8], Default::default())?;
/// let block = layer.clone();
/// checkpoint([&x], move |[x]| block.forward(x)?.gelu())?.sum(..)?.backward()?;
/// assert!(layer.weight.grad().is_some());
/// # Ok::<(), flodl::Error>(())
/// ```
#[track_caller]
pub fn checkpoint<const N: usize, O>(
    inputs: [&Tensor; N],
    body: impl Fn([&Tensor; N]) -> Result<O> + 'static,
) -> Result<O> {
    if !is_grad_enabled() {
        return body(inputs);
    }
    let body = Rc::new(body);
    let again = body.clone();
    let again = move |inputs: &[Tensor]| again(inputs_of(inputs)).map(drop);
    record(&inputs, || body(inputs), Box::new(again), Site::here("checkpoint"))
}

/// The inputs that a segment has kept, as its body takes them.
pub(super) fn inputs_of<const N: usize>(kept: &[Tensor]) -> [&Tensor; N] {
    std::array::from_fn(|at| &kept[at])
}

/// Runs `first`, with tickets that run `again`.
#[track_caller]
pub(super) fn record<O>(
    inputs: &[&Tensor],
    first: impl FnOnce() -> Result<O>,
    again: Body,
    site: Site,
) -> Result<O> {
    let segment = Rc::new(Segment {
        body: again,
        inputs: inputs.iter().copied().map(Input::of).collect::<Result<_>>()?,
        log: Log::default(),
        draws: Draws::from_here(inputs, site)?,
        precision: autocast_dtype(),
        is_fp8: Switch::Fp8.is_on(),
        tickets: RefCell::default(),
        finished: false.into(),
        site,
    });
    let (issuer, uses) = (segment.clone(), Generator::uses());
    let run = || segment.log.first_run(|| with_repeatable_attention(first));
    let outputs = with_packer(Rc::new(move |tensor| issuer.issue_ticket(tensor)), site, run)??;
    segment.finished.set(true);
    let repeats = Generator::uses() == uses;
    ensure!(
        repeats,
        site,
        Autograd,
        "a generator that the body uses cannot be wound back; put the call in its scope"
    );
    Ok(outputs)
}

type Body = Box<dyn Fn(&[Tensor]) -> Result<()>>;

/// All that is needed to run a body again.
struct Segment {
    body: Body,
    inputs: Vec<Input>,
    log: Log,
    draws: Draws,
    precision: DType,
    is_fp8: bool,
    /// In the order in which the tensors were saved.
    tickets: RefCell<Vec<Weak<Ticket>>>,
    /// Until the first run has ended, as when the body itself takes a gradient, more may follow.
    finished: Cell<bool>,
    site: Site,
}

struct Input {
    /// The same for inputs that are one tensor, which a body may tell.
    id: usize,
    values: Tensor,
    requires_grad: bool,
    version: u32,
}

impl Input {
    fn of(input: &Tensor) -> Result<Self> {
        let (requires_grad, version) = (input.requires_grad(), input.0.metadata().version);
        Ok(Self { id: input.0.id(), values: input.detach()?, requires_grad, version })
    }
}

struct Ticket {
    form: Form,
    tensor: Cell<Option<Tensor>>,
}

type Form = (Vec<usize>, Vec<usize>, Option<DType>, Device);

fn form(tensor: &Handle) -> Form {
    let (Layout { sizes, strides, .. }, metadata) = (tensor.layout(), tensor.metadata());
    (sizes, strides, metadata.dtype, metadata.device)
}

/// Kernels trust saved indices and workspaces, so those must not depend on a body that may have
/// changed.
fn is_kept(tensor: &Handle) -> bool {
    let remade =
        |dtype: DType| dtype.is_floating_point() || dtype.is_complex() || dtype == DType::Bool;
    !tensor.metadata().dtype.is_some_and(remade)
}

fn holding(tensor: Handle) -> Closure {
    Box::new(move |_, results| {
        results[0] = Some(tensor.clone());
        Ok(())
    })
}

impl Segment {
    fn issue_ticket(self: &Rc<Self>, tensor: &Handle) -> Result<Closure> {
        if is_kept(tensor) {
            return Ok(holding(tensor.clone()));
        }
        let (segment, ticket) =
            (self.clone(), Rc::new(Ticket { form: form(tensor), tensor: Cell::new(None) }));
        self.tickets.borrow_mut().push(Rc::downgrade(&ticket));
        Ok(Box::new(move |_, results| {
            results[0] = Some(segment.redeem(&ticket)?.0);
            Ok(())
        }))
    }

    fn redeem(&self, ticket: &Ticket) -> Result<Tensor> {
        if let Some(tensor) = ticket.tensor.take() {
            return Ok(tensor);
        }
        self.recompute()?;
        ticket.tensor.take().ok_or_else(|| self.changed())
    }

    fn recompute(&self) -> Result<()> {
        let saved = Rc::new(RefCell::new(Vec::new()));
        let (site, list) = (self.site, saved.clone());
        let collect: Packer = Rc::new(move |tensor| {
            if is_kept(tensor) {
                return Ok(holding(tensor.clone()));
            }
            // Detached, since a result that is saved would hold its own history in a cycle.
            let values = Tensor(tensor.clone()).detach()?;
            list.borrow_mut().push(values.clone());
            Ok(holding(values.0))
        });
        enable_grad(|| {
            let inputs = self.fresh_inputs()?;
            let _fp8 = Switch::Fp8.hold(self.is_fp8);
            let run = || self.log.later_run(|| autocast(self.precision, || (self.body)(&inputs)));
            self.draws.again(site, || with_packer(collect, site, run)?)
        })?;

        let (saved, tickets) = (saved.take(), self.tickets.borrow());
        if saved.len() < tickets.len() || (saved.len() > tickets.len() && self.finished.get()) {
            return Err(self.changed());
        }
        for (tensor, ticket) in saved.into_iter().zip(tickets.iter()) {
            match ticket.upgrade() {
                Some(ticket) if ticket.form != form(&tensor.0) => return Err(self.changed()),
                Some(ticket) => ticket.tensor.set(Some(tensor)),
                None => {}
            }
        }
        Ok(())
    }

    fn fresh_inputs(&self) -> Result<Vec<Tensor>> {
        let mut fresh = HashMap::new();
        for Input { id, values, requires_grad, version } in &self.inputs {
            let unchanged = values.0.metadata().version == *version;
            ensure!(unchanged, self.site, Autograd, "an input has been modified in place");
            let input = values.detach()?;
            input.set_requires_grad(*requires_grad)?;
            fresh.insert(id, input);
        }
        Ok(self.inputs.iter().map(|input| fresh[&input.id].clone()).collect())
    }

    fn changed(&self) -> crate::Error {
        let message = "the body did something else when it was run again; a layer's mode, its \
                       device and what is frozen must stay the same until the backward pass";
        self.site.error(ErrorKind::Autograd, message)
    }
}

/// The generators that a body may use, and their states when it began.
struct Draws {
    scoped: Option<GeneratorScope>,
    states: Vec<(GeneratorHandle, Handle)>,
}

impl Draws {
    fn from_here(inputs: &[&Tensor], site: Site) -> Result<Self> {
        let scoped = GeneratorScope::current();
        let own = scoped.iter().flat_map(|scope| scope.0.iter());
        let mut generators = Vec::from_iter(own.map(|(_, generator)| generator.clone()));
        let mut devices = vec![Device::Cpu];
        devices.extend(inputs.iter().map(|input| input.device()));
        devices.dedup();
        for device in devices {
            generators.push(GeneratorHandle::default_of(device, site)?);
        }
        Ok(Self { scoped, states: states(generators, site)? })
    }

    /// Runs `body` from those states, and then goes back to the present ones.
    fn again(&self, site: Site, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let present = states(self.states.iter().map(|(generator, _)| generator.clone()), site)?;
        let _back = OnDrop(|| drop(restore(&present, site)));
        restore(&self.states, site)?;
        GeneratorScope::enter(self.scoped.clone(), body)
    }
}

fn states(
    generators: impl IntoIterator<Item = GeneratorHandle>,
    site: Site,
) -> Result<Vec<(GeneratorHandle, Handle)>> {
    generators
        .into_iter()
        .map(|generator| Ok((generator.clone(), generator.state(site)?)))
        .collect()
}

fn restore(states: &[(GeneratorHandle, Handle)], site: Site) -> Result<()> {
    states.iter().try_for_each(|(generator, state)| generator.set_state(state, site))
}
