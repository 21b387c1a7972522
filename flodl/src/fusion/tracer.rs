//! Writes down the operators that a thread runs, as a [`Program`].

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::program::{Arg, Buffer, BufferId, Call, Node, Operand, Program, Role, Winding, Work};
use crate::device::Device;
use crate::error::{Result, Site};
use crate::raw::observe::{Event, Observer, Watch};
use crate::raw::switch::{self, Switch};
use crate::raw::{Form, GeneratorHandle, Handle, OpInfo, Use, Value, View, WeakStorage, aten};

/// These change how a tensor reads memory, which its next use shows, and no element.
const REFORMING: [&str; 7] =
    ["as_strided_", "detach_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"];

/// A program, or why there is none, in words that follow "because".
pub(crate) type Traced = std::result::Result<Program, String>;

/// Runs `body`. Whatever it made and has not dropped by its end counts as the program's output.
pub(crate) fn trace<R>(
    device: Device,
    site: Site,
    body: impl FnOnce() -> Result<R>,
) -> Result<(R, Traced)> {
    let tracer = Rc::new(RefCell::new(Tracer {
        program: Program {
            device,
            buffers: Vec::new(),
            nodes: Vec::new(),
            marks: Vec::new(),
            windings: Vec::new(),
        },
        known: HashMap::new(),
        running: None,
        draws: 0,
        states: HashMap::new(),
        switches: switch::shared_positions(),
        obstacle: None,
    }));
    let watch = Watch::new(tracer.clone(), site)?;
    let result = body()?;
    drop(watch);
    let tracer = Rc::into_inner(tracer).expect("the watch was its only other holder");
    Ok((result, tracer.into_inner().finish()))
}

struct Tracer {
    program: Program,
    /// By the storage's identity, which the buffer keeps from being reused.
    known: HashMap<usize, BufferId>,
    running: Option<Call>,
    draws: usize,
    /// The winding that saved each of the generators' states, by its storage's identity.
    states: HashMap<usize, (usize, Handle)>,
    switches: u32,
    obstacle: Option<String>,
}

impl Observer for Tracer {
    fn see(&mut self, site: Site, event: Event<'_>) -> Result<()> {
        match event {
            // cuDNN's recurrent layers do this to find their weights. It only makes a view.
            Event::Call(op, _) if op.points_at_storage() => {}
            Event::Call(op, values) => self.begin(op, values, site)?,
            Event::Return(values) => self.end(values, site),
            Event::Mark => self.program.marks.push(self.program.nodes.len()),
            Event::StateSaved(generator, state) => {
                let saved = (self.program.windings.len(), state.clone());
                self.states.insert(state.facts().storage, saved);
                self.wind(generator, None);
            }
            Event::StateRestored(generator, state) => {
                match self.states.get(&state.facts().storage) {
                    Some(&(winding, _)) => self.wind(generator, Some(winding)),
                    None => self
                        .object(format!("it sets a generator to a state from before it ({site})")),
                }
            }
            Event::Errand(_) => self.object(format!("it has a collective ({site})")),
            Event::ForeignWork => self.object("it may queue work that is no operator".to_owned()),
            Event::HostWork(work) => self.object(format!("it {work} ({site})")),
            _ => {}
        }
        Ok(())
    }
}

impl Tracer {
    fn object(&mut self, obstacle: String) {
        self.obstacle.get_or_insert(obstacle);
    }

    fn wind(&mut self, generator: &GeneratorHandle, back_to: Option<usize>) {
        self.program.windings.push(Winding {
            draws: self.draws,
            generator: generator.clone(),
            back_to,
        });
    }

    fn begin(&mut self, op: &'static OpInfo, values: &[Value<'_>], site: Site) -> Result<()> {
        if switch::shared_positions() != self.switches {
            self.object(format!("it changes a setting of the backend before {site}"));
        }
        let mut uses = Vec::new();
        op.each_use(values, |_, usage| uses.push(usage));
        let args = self.args(values, &mut uses.into_iter(), site)?;
        let grad_enabled = Switch::Grad.is_on();
        let call = Call { op, args, results: Vec::new(), makes: Vec::new(), grad_enabled };
        if self.running.replace(call).is_some() {
            self.object(format!("an operation failed before {site}"));
        }
        Ok(())
    }

    fn args(
        &mut self,
        values: &[Value<'_>],
        uses: &mut impl Iterator<Item = Use>,
        site: Site,
    ) -> Result<Vec<Arg>> {
        let mut args = Vec::new();
        for value in values {
            args.push(match value.view() {
                View::None => Arg::None,
                View::Number(number) => Arg::Number(number),
                View::Device(device) => Arg::Device(device),
                View::Text(text) => Arg::Text(String::from_utf8_lossy(text).into_owned()),
                View::Generator(generator) => Arg::Generator(generator.clone()),
                View::List(items) => Arg::List(self.args(items, uses, site)?),
                View::Tensor(tensor) => {
                    self.tensor(tensor, uses.next().unwrap_or(Use::Write), site)?
                }
                View::Other => {
                    self.object(format!("an argument of {site} cannot be written down"));
                    Arg::None
                }
            });
        }
        Ok(args)
    }

    fn tensor(&mut self, tensor: &Handle, usage: Use, site: Site) -> Result<Arg> {
        let facts = tensor.facts();
        let is_on_host = facts.rank == 0 && facts.device != self.program.device;
        if facts.is_number || (is_on_host && !self.known.contains_key(&facts.storage)) {
            // Holding the tensor itself would make it look like one that outlives the step.
            let alias = Rc::new(tensor.alias(site)?);
            return Ok(Arg::Constant(alias, aten!(site => "_local_scalar_dense", tensor)?));
        }
        let operand = self.operand(tensor, Role::Given, site);
        Ok(operand.map_or(Arg::None, |operand| Arg::Tensor(operand, usage)))
    }

    /// `role` is that of its buffer, if that is new.
    fn operand(
        &mut self,
        tensor: &Handle,
        role: fn(WeakStorage) -> Role,
        site: Site,
    ) -> Option<Operand> {
        let facts = tensor.facts();
        let Some(storage) = WeakStorage::of(tensor).filter(|_| facts.storage != 0) else {
            self.object(format!("{site} has a tensor that is not strided"));
            return None;
        };
        let buffers = &mut self.program.buffers;
        let buffer = *self.known.entry(facts.storage).or_insert_with(|| {
            let is_aligned = facts.address.is_multiple_of(Buffer::ALIGNMENT);
            buffers.push(Buffer { bytes: 0, role: role(storage), is_aligned });
            buffers.len() - 1
        });
        buffers[buffer].bytes = buffers[buffer].bytes.max(facts.storage_bytes);
        Some(Operand { buffer, form: Form::of(tensor), device: facts.device })
    }

    fn end(&mut self, values: &[Value<'_>], site: Site) {
        let Some(mut call) = self.running.take() else { return };
        let (first_new, mut places) = (self.program.buffers.len(), Vec::new());
        Value::each_place(values, &mut |tensor| places.push(tensor));
        let is_constant = |tensor: &Handle| {
            let shares = |alias: &Handle| alias.facts().storage == tensor.facts().storage;
            matches!(call.args.first(), Some(Arg::Constant(alias, _)) if shares(alias))
        };
        call.results = places
            .into_iter()
            .map(|place| self.operand(place.filter(|&at| !is_constant(at))?, Role::Kept, site))
            .collect();
        call.makes = (first_new..self.program.buffers.len()).collect();
        self.draws += usize::from(call.op.is_random());
        let writes = call.writes_in_place() && !REFORMING.contains(&call.stem());
        if writes || call.has_effects() || !call.makes.is_empty() {
            let (operators, position) = (vec![call.stem()], self.program.nodes.len());
            self.program.nodes.push(Node { work: Work::Call(call), operators, site, position });
        }
    }

    fn finish(mut self) -> Traced {
        if self.running.is_some() {
            self.object("its last operation failed".to_owned());
        }
        for buffer in &mut self.program.buffers {
            match &buffer.role {
                Role::Kept(storage) if storage.holders() == 0 => buffer.role = Role::Temporary,
                Role::Given(storage) if storage.holders() == 0 => {
                    self.obstacle.get_or_insert("it drops a tensor that it did not make".into());
                }
                _ => {}
            }
        }
        self.obstacle.map_or(Ok(self.program), Err)
    }
}
