//! Records one call of a step, without running it.
//!
//! The recorder answers each operator on the device with placeholders: tensors with the right forms and no
//! memory. Views and work on the host run as usual. The `writer` makes a program of the answered calls, and
//! `order` follows the user's streams. When the closure needs what only running can give, such as a value,
//! `flush` runs all that is pending, and the rest of the call is eager. Otherwise `finish` takes the
//! placeholders back, and the call has yet to be run.

mod calls;
mod finish;
mod flush;
mod gradients;
mod inputs;
mod order;
#[cfg(test)]
mod tests;
mod writer;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;

use super::StepCall;
use super::context::Context;
use super::host_state::HostState;
use super::recording::Recording;
use super::runtime::{Runtime, Runtimes};
use crate::autograd::mode::{autocast, enable_grad, no_grad};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result, Site};
use crate::fusion::Fragment;
use crate::fusion::program::{Call, Kind};
use crate::on_drop::OnDrop;
use crate::profile::RecordedSpans;
use crate::raw::observe::{self, Event, Observer, ReplayHook, Watch};
use crate::raw::{GeneratorScope, Handle, Pass, WeakStorage};
use crate::tensor::{Tensor, TensorGroup};
use gradients::OldGradients;
use inputs::StandIn;
use order::Order;
use writer::{Origin, Writer};

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a step that is being recorded.
pub(super) fn is_recording() -> bool {
    RECORDING.get()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    /// Operators are answered, to be run later: on this device, or else on the first GPU that is used.
    Deferring(Option<Device>),
    /// Operators on this device run at once, and are written down.
    Watching(Device),
    /// There was an obstacle. Only the host state is still followed.
    Eager,
}

/// Calls the closure once and records it. The results are returned too if the step has already run.
pub(super) fn record<O: TensorGroup>(
    call: &mut StepCall<'_, O>,
    mode: Mode,
    context: &Context,
) -> Result<(Recording, Option<O>)> {
    let (mut recorder, site) = (Recorder::new(mode, context), call.site);
    for (position, input) in call.inputs.iter().enumerate() {
        let may_copy = position < call.first_in_place && !matches!(mode, Mode::Watching(_));
        let stand_in = StandIn::new(input, may_copy, site)?;
        recorder.writer.expect(&stand_in.tensor, Origin::Input(position));
        recorder.inputs.push(stand_in);
    }
    let (recorder, (spans, results)) = recorder.observe(site, |recorder| {
        let inputs = recorder
            .borrow()
            .inputs
            .iter()
            .map(|input| input.tensor.alias(site).map(Tensor))
            .collect::<Result<Vec<_>>>()?;
        let recorded = RecordedSpans::collect(|| (call.body)(&inputs))?;
        // The caller's input is not the step's to give away.
        let owners = recorder.borrow_mut().owners_of_inputs();
        no_grad(|| {
            owners.iter().try_for_each(|(owner, grad)| owner.set_grad(Some(&grad.copy()?.0), site))
        })?;
        Ok(recorded)
    })?;
    recorder.finish(results, spans, call)
}

/// Records code of the compiler's own, which makes all its tensors itself. The user's modes do not apply to it.
pub(super) fn fragment(
    runtime: &Rc<Runtime>,
    body: &dyn Fn() -> Result<Vec<Tensor>>,
    site: Site,
) -> Option<Fragment> {
    let context = Context { runtimes: Rc::new(Runtimes::of(runtime)), ..Context::default() };
    let recorder = Recorder::new(Mode::Deferring(Some(runtime.machine.device())), &context);
    let record = || {
        recorder.observe(site, |recorder| {
            let operand = |tensor: &Tensor| recorder.borrow_mut().writer.operand(&tensor.0, site);
            body()?.iter().map(operand).collect::<Result<Option<Vec<_>>>>()
        })
    };
    let plain = || GeneratorScope::enter(None, || autocast(DType::F32, record));
    let (Recorder { writer, obstacle, .. }, tensors) = enable_grad(plain).ok()?;
    obstacle.is_none().then_some(Fragment { program: writer.program, tensors: tensors? })
}

/// Writes down what `body` does on a device, as it runs.
#[cfg(test)]
pub(super) fn trace<R>(
    device: Device,
    site: Site,
    body: impl FnOnce() -> Result<R>,
) -> Result<(R, super::testing::Traced)> {
    let recorder = Recorder::new(Mode::Watching(device), &Context::default());
    let (Recorder { writer, obstacle, .. }, result) = recorder.observe(site, |_| body())?;
    let Writer { mut program, tracked, generators, .. } = writer;
    let storages: Vec<_> = tracked.into_iter().map(|tracked| tracked.storage).collect();
    for (buffer, _) in program
        .buffers
        .iter_mut()
        .zip(&storages)
        .filter(|(own, storage)| own.is_temporary() && storage.holders() > 0)
    {
        buffer.role = crate::fusion::program::Role::Output;
    }
    Ok((result, super::testing::Traced { program, obstacle, storages, generators }))
}

struct Recorder {
    mode: Mode,
    /// The device that the step works on, once that is known.
    device: Option<Device>,
    runtimes: Rc<Runtimes>,
    will_fuse: bool,
    /// The runtime of `device`, while deferring.
    runtime: Option<Rc<Runtime>>,
    writer: Writer,
    order: Order,
    state: HostState,
    inputs: Vec<StandIn>,
    gradients: OldGradients,
    /// The storages that the step has made on the host, from constants alone.
    host_constants: HashMap<usize, Option<WeakStorage>>,
    /// The step has used a tensor with autograd history from before the step. A backward pass through that history
    /// would reach leaves that the recorder does not watch.
    has_earlier_graph: bool,
    running: Running,
    /// How many scopes that set up lasting state are open.
    setups: usize,
    hooks: Vec<(usize, Rc<dyn ReplayHook>)>,
    obstacle: Option<String>,
    /// Why the pending work could not be run.
    failure: Option<Error>,
}

/// The operator whose results come next.
#[derive(Default)]
enum Running {
    #[default]
    Ignored,
    OnHost,
    Watched(Call),
    /// It writes to the private copies of these inputs.
    Eager(Vec<usize>),
}

impl Observer for Recorder {
    fn see(&mut self, site: Site, event: Event<'_>) -> Result<()> {
        match event {
            Event::Call(op, values, answer) => return self.call(op, values, answer, site),
            Event::Return(results) => return self.returned(results, site),
            Event::Flag(flag) => self.state.watch_flag(flag),
            Event::RequiresGrad(tensor) => self.watch(tensor),
            Event::GradRead(tensor) => {
                self.watch(tensor);
                self.gradients.asked.insert(tensor.id());
                self.state.read_grad(tensor.id());
            }
            Event::GradWrite(tensor) => {
                self.watch(tensor);
                self.state.replace_grad(tensor);
            }
            Event::Setup(begins) => {
                self.setups = if begins { self.setups + 1 } else { self.setups - 1 }
            }
            _ if self.mode == Mode::Eager => {}
            Event::HostWork(work) => return self.stop(work, site),
            Event::ForeignWork => {
                return self.stop("hands a pointer to other code, whose work it cannot see", site);
            }
            Event::ReplayHook(hook) => {
                let collectives = self
                    .writer
                    .program
                    .calls()
                    .filter(|call| matches!(call.kind(), Kind::Collective));
                self.hooks.push((collectives.count(), hook.clone()));
            }
            Event::Mark(number) => number.set(self.is_deferring().then(|| self.writer.mark())),
            Event::Stream(event) => return self.follow(event, site),
            Event::StateSaved(generator, state) => {
                self.writer.save_state(generator, state, site)?
            }
            Event::StateRestored(generator, state) => {
                if !self.writer.restore_state(generator, state) {
                    return self.stop("sets a generator to a state from before it", site);
                }
            }
        }
        Ok(())
    }
}

impl Recorder {
    fn new(mode: Mode, context: &Context) -> Self {
        Self {
            mode,
            device: None,
            runtimes: context.runtimes.clone(),
            will_fuse: context.settings.fuses,
            runtime: None,
            writer: Writer::new(),
            order: Order::default(),
            state: HostState::default(),
            inputs: Vec::new(),
            gradients: OldGradients::default(),
            host_constants: HashMap::default(),
            has_earlier_graph: false,
            running: Running::Ignored,
            setups: 0,
            hooks: Vec::new(),
            obstacle: None,
            failure: None,
        }
    }

    /// Runs `body` with this recorder observing. If `body` fails or panics, the operators recorded so far are run, as
    /// they would have been in an eager step.
    fn observe<R>(
        mut self,
        site: Site,
        body: impl FnOnce(&RefCell<Self>) -> Result<R>,
    ) -> Result<(Self, R)> {
        if let Mode::Deferring(Some(device)) | Mode::Watching(device) = self.mode {
            self.settle_on(device, site)?;
        }
        observe::set_deferring(self.is_deferring());
        let recorder = Rc::new(RefCell::new(self));
        let result = {
            RECORDING.set(true);
            let _done = OnDrop(|| {
                RECORDING.set(false);
                observe::set_deferring(false);
            });
            let _watch = Watch::new(recorder.clone(), site)?;
            let unwind = OnDrop(|| drop(observe::unseen(|| recorder.borrow_mut().flush(site))));
            let result = body(&recorder)?;
            unwind.cancel();
            result
        };
        let mut recorder =
            Rc::into_inner(recorder).expect("the watch was its only other holder").into_inner();
        recorder.failure.take().map_or(Ok((recorder, result)), Err)
    }

    fn is_deferring(&self) -> bool {
        matches!(self.mode, Mode::Deferring(_))
    }

    /// Returns whether `device` is the step's device. The first device passed here becomes the step's device.
    fn settle_on(&mut self, device: Device, site: Site) -> Result<bool> {
        if self.device.is_none() {
            self.runtime =
                self.is_deferring().then(|| self.runtimes.on(device, site)).transpose()?;
            self.order = Order::on(device, site)?;
            (self.device, self.writer.program.device) = (Some(device), device);
        }
        Ok(self.device == Some(device))
    }

    /// Notes an obstacle, in words that follow "it", and goes on eagerly.
    fn stop(&mut self, obstacle: &str, site: Site) -> Result<()> {
        self.stop_because(format!("it {obstacle} ({site})"), site)
    }

    fn stop_because(&mut self, obstacle: String, site: Site) -> Result<()> {
        self.obstacle.get_or_insert(obstacle);
        self.flush(site)
    }

    /// Starts to watch a tensor if it is from outside the step.
    fn watch(&mut self, tensor: &Handle) {
        let now = tensor.metadata();
        let is_outside = self.writer.origin(now.storage) == Origin::Outside
            && !self.host_constants.contains_key(&now.storage);
        if !is_outside || now.is_number || self.state.watches(tensor) {
            return;
        }
        let grad = self.watch_gradient(tensor);
        self.state.watch(tensor, grad, !now.device.is_cuda() && self.device != Some(Device::Cpu));
        if now.requires_grad && !Pass::is_running() {
            match tensor.view_base() {
                Some(base) => self.watch(&base),
                None => self.has_earlier_graph |= !tensor.is_leaf(),
            }
        }
    }

    /// The step uses this tensor, or a view of it.
    fn touch(&mut self, tensor: &Handle) {
        self.watch(tensor);
        self.touch_gradient(tensor);
    }
}
