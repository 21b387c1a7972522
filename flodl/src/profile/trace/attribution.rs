//! Says which module each operator belongs to while a model is traced, and follows the tensors that they make.
//!
//! A forward operator belongs to the module whose method is running. A backward one goes by the number of its autograd
//! node, which a forward operator made. What runs outside the model goes by the tensors that it uses.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::costs::Labelled;
use super::memory::{MemoryProfile, Storages};
use super::{Origin, Phase};
use crate::error::{Result, Site};
use crate::hooks::watcher::Watch;
use crate::on_drop::OnDrop;
use crate::raw::observe::{self, Event, Observer};
use crate::raw::switch::Switch;
use crate::raw::{Handle, OpInfo, Pass, Use, Value, inspect};
use crate::{DType, Device, Module};

/// The start of the name of a compiled node's range, which goes on with the number of its label.
pub(crate) const NODE_RANGE: &str = "flodl::node ";

thread_local! {
    static CURRENT: RefCell<Option<Rc<RefCell<Attributor>>>> = const { RefCell::new(None) };
}

/// An [`Origin`] whose module is a node of the model's tree.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    module: Option<usize>,
    is_after_module: bool,
    phase: Phase,
    site: Site,
}

/// What a node of a compiled step must do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Cost {
    /// The bytes read plus the bytes written, counting none twice.
    pub bytes: usize,
    pub flops: usize,
    /// The dtype in which the node multiplies, if the node may be limited by arithmetic.
    pub dtype: Option<DType>,
    /// It is a convolution of `f32` that runs on tensor cores.
    pub is_tf32: bool,
}

/// A node of a compiled step.
pub(crate) struct Node {
    pub source: Option<Source>,
    pub is_recomputed: bool,
    pub operators: String,
    pub cost: Cost,
    /// The identities of the storages from outside the step that it writes.
    pub written: Vec<usize>,
}

/// A part of the arena, which is in use from one node to another.
pub(crate) struct Block {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
    pub is_workspace: bool,
}

/// A tensor that a compiled step uses where it is.
pub(crate) struct Bound<'a> {
    pub tensor: &'a Handle,
    pub first_node: usize,
    pub is_given: bool,
}

pub(crate) struct Attributor {
    /// Distinguishes this trace from others.
    pub id: u64,
    watch: Watch,
    /// By storages: the module of each parameter and of each cast of one, and its size.
    parameters: HashMap<usize, (usize, usize)>,
    /// Each forward operator, with the number that the next autograd node had when it ran.
    forward: Vec<(u64, Source)>,
    /// The operator whose results come next, and the parameter that it casts if it does.
    running: Option<(Source, Option<usize>)>,
    storages: Storages,
    labels: Vec<Labelled>,
}

/// Calls `visit` with this thread's attributor, if a model is being traced.
#[inline]
pub(crate) fn with<R>(visit: impl FnOnce(&mut Attributor) -> R) -> Option<R> {
    let current = CURRENT.try_with(|current| current.borrow().clone()).ok()??;
    Some(visit(&mut current.borrow_mut()))
}

/// The labels of the compiled nodes that `body` launched, and its memory on `device`.
pub(super) fn follow<M: Module + ?Sized>(
    model: &M,
    device: Device,
    site: Site,
    body: impl FnOnce() -> Result<()>,
) -> Result<(Vec<Labelled>, MemoryProfile)> {
    static TRACES: AtomicU64 = AtomicU64::new(0);
    let (watch, mut parameters, mut storages) =
        (Watch::new(model), HashMap::new(), Storages::new(device));
    for (module, node) in watch.tree.nodes.iter().enumerate() {
        for (_, parameter) in &node.parameters {
            let (now, source) = (
                parameter.0.metadata(),
                Source {
                    module: Some(module),
                    is_after_module: false,
                    phase: Phase::Forward,
                    site,
                },
            );
            parameters.entry(now.storage).or_insert((module, now.storage_bytes));
            storages.find(&parameter.0, Some(source), "parameter");
            parameter.0.grad().inspect(|grad| storages.find(grad, Some(source), "gradient"));
        }
    }
    let (id, forward, labels) = (TRACES.fetch_add(1, Relaxed), Vec::new(), Vec::new());
    let attributor = Rc::new(RefCell::new(Attributor {
        id,
        watch,
        parameters,
        forward,
        running: None,
        storages,
        labels,
    }));
    {
        CURRENT.set(Some(attributor.clone()));
        let _done = (OnDrop(|| CURRENT.set(None)), observe::Watch::new(attributor.clone(), site)?);
        body()?;
    }
    let mut attributor = attributor.borrow_mut();
    let memory = attributor.storages.profile(|source| attributor.origin(source));
    Ok((std::mem::take(&mut attributor.labels), memory))
}

impl Observer for Attributor {
    fn see(&mut self, site: Site, event: Event<'_>) -> Result<()> {
        match event {
            Event::Call(op, args, _) => self.call(op, args, site),
            Event::Return(results) => {
                if let Some(source) = self.made(results) {
                    self.storages.sample(Some(source));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn is_passive(&self) -> bool {
        true
    }
}

impl Attributor {
    fn call(&mut self, op: &OpInfo, args: &[Value<'_>], site: Site) {
        let (mut operands, mut writes) = (Vec::new(), false);
        op.each_use(args, |tensor, usage| {
            writes |= usage == Use::Write;
            operands.push(tensor);
        });
        let parameter =
            self.largest_parameter(operands.iter().map(|tensor| tensor.metadata().storage));
        let source = self.source_of(&operands, parameter, writes, site);
        if !Pass::is_running() && source.phase == Phase::Forward {
            self.forward.push((inspect::next_node(), source));
        }
        // One optimizer call may update all parameters, so its state cannot be attributed to one module.
        let (user, what) = match source.phase {
            Phase::Update if op.name() != "copy_" => (None, "optimizer state"),
            _ => (Some(source), "tensor from before the trace"),
        };
        operands.iter().for_each(|tensor| self.storages.find(tensor, user, what));
        self.running =
            (!op.is_view()).then_some((source, parameter.filter(|_| op.name() == "_to_copy")));
    }

    fn largest_parameter(&self, among: impl Iterator<Item = usize>) -> Option<usize> {
        let parameters = among.filter_map(|storage| self.parameters.get(&storage));
        parameters.max_by_key(|(_, bytes)| *bytes).map(|(module, _)| *module)
    }

    fn source_of(
        &self,
        operands: &[&Handle],
        parameter: Option<usize>,
        writes: bool,
        site: Site,
    ) -> Source {
        let inside =
            |module, phase| Source { module: Some(module), is_after_module: false, phase, site };
        let outside = |phase| Source { module: None, is_after_module: false, phase, site };
        let is_backward = Pass::is_running();
        if let Some(running) = self.watch.innermost() {
            let within = &self.watch.tree.nodes[running].descendants;
            // In a backward pass, it is an activation checkpoint that runs the module again.
            let phase = if is_backward { Phase::Recompute } else { Phase::Forward };
            return inside(
                parameter.filter(|module| within.contains(module)).unwrap_or(running),
                phase,
            );
        }
        let maker = is_backward.then(inspect::running_node).flatten().and_then(|node| {
            self.forward
                .get(self.forward.partition_point(|&(next, _)| next <= node))
                .filter(|_| self.forward[0].0 <= node + 1)
        });
        if let Some(&(_, forward)) = maker {
            return Source { phase: Phase::Backward, ..forward };
        }
        let made = operands
            .iter()
            .filter_map(|tensor| Some((self.storages.source(tensor)?, tensor.metadata().numel)));
        let input = made
            .filter(|(source, _)| source.module.is_some())
            .max_by_key(|(_, numel)| *numel)
            .map(|(source, _)| source);
        match (parameter, input) {
            (Some(module), _) if !is_backward => {
                inside(module, if writes { Phase::Update } else { Phase::Forward })
            }
            (_, Some(input)) if is_backward => Source { phase: Phase::Backward, ..input },
            (_, Some(input)) if input.phase == Phase::Forward => {
                Source { is_after_module: true, site, ..input }
            }
            (_, Some(input)) => Source { phase: Phase::Update, site, ..input },
            _ if is_backward => outside(Phase::Backward),
            _ => outside(if writes && !Switch::Grad.is_on() {
                Phase::Update
            } else {
                Phase::Forward
            }),
        }
    }

    /// The latest operator gave these results, or is answered with them.
    pub fn made(&mut self, results: &[Value<'_>]) -> Option<Source> {
        let (source, cast) = self.running?;
        Value::each_tensor(results, &mut |result| {
            let now = result.metadata();
            if self.storages.add(result, Some(source), !observe::is_deferring()) {
                self.parameters
                    .extend(cast.map(|module| (now.storage, (module, now.storage_bytes))));
            }
        });
        Some(source)
    }

    /// This tensor lies in an arena, which is counted as a whole.
    pub fn ignore(&mut self, tensor: &Handle) {
        self.storages.add(tensor, None, false);
    }

    /// A compiled step is about to launch these nodes. Returns the number of the first one's label.
    pub fn replay(
        &mut self,
        nodes: Vec<Node>,
        arena: (usize, &[Block]),
        outside: &[Bound<'_>],
    ) -> usize {
        let sources = Vec::from_iter(nodes.iter().map(|node| {
            let source = node.source?;
            // One call may have updated all parameters.
            Some(match self.largest_parameter(node.written.iter().copied()) {
                Some(module) if source.phase == Phase::Update => {
                    Source { module: Some(module), is_after_module: false, ..source }
                }
                _ if node.is_recomputed => Source { phase: Phase::Recompute, ..source },
                _ => source,
            })
        }));
        for &Bound { tensor, first_node, is_given } in outside {
            let source = sources.get(first_node).copied().flatten();
            let what = match source.map(|source| source.phase) {
                _ if is_given => "input or state",
                Some(Phase::Backward) => "gradient",
                _ => "result",
            };
            self.storages.find(tensor, source, what);
        }
        self.storages.replay(&sources, arena);
        let first = self.labels.len();
        for (node, source) in nodes.into_iter().zip(sources) {
            let origin = source.map(|source| self.origin(source));
            self.labels.push(Labelled { origin, operators: node.operators, cost: node.cost });
        }
        first
    }

    fn origin(&self, Source { module, is_after_module, phase, site }: Source) -> Origin {
        let module = module.map(|module| self.watch.tree.nodes[module].path.clone());
        Origin { module, is_after_module, phase, location: site.location }
    }
}
