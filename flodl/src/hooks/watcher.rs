//! What follows the calls of one model's modules on this thread.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::rc::Rc;

use crate::error::{ModuleId, Result, notice};
use crate::module::Module;
use crate::module::tree::{Node, Tree, id_of};
use crate::tensor::Tensor;
use crate::text::without_paths;

thread_local! {
    static WATCHERS: RefCell<Vec<Rc<Watcher>>> = const { RefCell::new(Vec::new()) };
    static IS_ANY: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(super) fn is_any() -> bool {
    IS_ANY.get()
}

pub(super) fn all() -> Vec<Rc<Watcher>> {
    WATCHERS.with_borrow(Clone::clone)
}

/// A value that is the same whenever this thread has hooks on the same modules, and zero with no hooks.
pub(crate) fn fingerprint() -> u64 {
    if !is_any() {
        return 0;
    }
    all().iter().fold(0, |sum, watcher| sum.wrapping_add(watcher.fingerprint.get()))
}

/// It is given a module's path, its inputs, and the tensors that it may replace.
pub(crate) type Listen = dyn Fn(&str, &[Tensor], &mut [Tensor]) -> Result<()>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Moment {
    Before,
    After,
}

#[derive(Clone)]
struct Listener {
    moment: Moment,
    listen: Rc<Listen>,
}

/// What is known of a node of the tree.
#[derive(Default)]
struct NodeState {
    listeners: RefCell<Vec<Listener>>,
    /// The user has hooked this module by its path, and it has neither run nor been reported as missed.
    is_awaited: Cell<bool>,
}

pub(crate) struct Watcher {
    pub tree: Tree,
    root: ModuleId,
    states: Vec<NodeState>,
    /// The calls that have begun and not ended, outermost first.
    running: RefCell<Vec<usize>>,
    last_ended: Cell<Option<usize>>,
    fingerprint: Cell<u64>,
}

/// Keeps a watcher at work until it is dropped. The model must not move until then.
pub(crate) struct Watch(Rc<Watcher>);

impl Watch {
    pub fn new<M: Module + ?Sized>(model: &M) -> Self {
        let tree = Tree::of(model);
        let watcher = Rc::new(Watcher {
            states: tree.nodes.iter().map(|_| NodeState::default()).collect(),
            tree,
            root: id_of(model),
            running: RefCell::default(),
            last_ended: Cell::new(None),
            fingerprint: Cell::new(0),
        });
        WATCHERS.with_borrow_mut(|all| all.push(watcher.clone()));
        IS_ANY.set(true);
        Self(watcher)
    }
}

impl Deref for Watch {
    type Target = Rc<Watcher>;

    fn deref(&self) -> &Rc<Watcher> {
        &self.0
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let others = WATCHERS.try_with(|all| {
            let mut all = all.borrow_mut();
            all.retain(|watcher| !Rc::ptr_eq(watcher, &self.0));
            !all.is_empty()
        });
        IS_ANY.set(others == Ok(true));
        if self.last_ended.get().is_some() && !std::thread::panicking() {
            self.tell_of_missed(0..self.states.len());
        }
    }
}

impl Watcher {
    pub fn listen(&self, node: usize, moment: Moment, listen: Rc<Listen>) {
        self.states[node].listeners.borrow_mut().push(Listener { moment, listen });
        let mut hasher = DefaultHasher::new();
        (self.root, node).hash(&mut hasher);
        self.fingerprint.set(self.fingerprint.get().wrapping_add(hasher.finish()));
    }

    /// Arranges a notice to the user if this node's hooks are bypassed.
    pub fn await_call(&self, node: usize) {
        self.states[node].is_awaited.set(true);
    }

    pub fn innermost(&self) -> Option<usize> {
        self.running.borrow().last().copied()
    }

    pub fn last_ended(&self) -> Option<usize> {
        self.last_ended.get()
    }

    /// The nodes whose call this begins. With none, there must be no [`leave`](Self::leave).
    pub(super) fn enter(&self, id: ModuleId) -> Vec<usize> {
        let (mut nodes, innermost) = (self.tree.find(id).to_vec(), self.innermost());
        nodes.retain(|&node| self.tree.nodes[node].twin.is_none());
        if let Some(innermost) = innermost {
            // A container has begun this call already, or one method of the module calls another.
            if nodes.contains(&innermost) {
                return Vec::new();
            }
            let within = &self.tree.nodes[innermost].descendants;
            if nodes.iter().any(|node| within.contains(node)) {
                nodes.retain(|node| within.contains(node));
            }
        }
        nodes.iter().for_each(|&node| self.states[node].is_awaited.set(false));
        if let [node] = nodes[..] {
            let parent = |&node: &usize| self.tree.nodes[node].parent;
            self.tell_of_missed(std::iter::successors(parent(&node), parent));
        }
        self.running.borrow_mut().extend(nodes.first());
        nodes
    }

    pub(super) fn leave(&self) {
        self.last_ended.set(self.running.borrow_mut().pop());
    }

    pub(super) fn has_listeners(&self, node: usize) -> bool {
        !self.states[node].listeners.borrow().is_empty()
    }

    /// A listener that is on several paths of a shared module runs once, for the first.
    pub(super) fn tell(
        &self,
        nodes: &[usize],
        moment: Moment,
        inputs: &[Tensor],
        tensors: &mut [Tensor],
    ) -> Result<()> {
        let mut told = HashSet::new();
        for &node in nodes {
            let listeners = self.states[node].listeners.borrow().clone();
            for Listener { listen, .. } in listeners.iter().filter(|own| own.moment == moment) {
                if nodes.len() == 1 || told.insert(Rc::as_ptr(listen).addr()) {
                    listen(&self.tree.nodes[node].path, inputs, tensors)?;
                }
            }
        }
        Ok(())
    }

    /// Gives one notice, for the first of these that is awaited.
    fn tell_of_missed(&self, nodes: impl Iterator<Item = usize>) {
        let Some(node) = nodes.into_iter().find(|&node| self.states[node].is_awaited.get()) else {
            return;
        };
        let missed = &self.tree.nodes[node];
        for (node, state) in self.tree.nodes.iter().zip(&self.states) {
            state.is_awaited.set(state.is_awaited.get() && node.type_name != missed.type_name);
        }
        notice(format_args!(
            "the hook on `{}` has not run, though other parts of its model have. {}",
            missed.path,
            why_missed(missed),
        ));
    }
}

fn why_missed(node: &Node) -> String {
    let name = without_paths(node.type_name);
    if ["alloc::", "std::", "[", "("].iter().any(|start| node.type_name.starts_with(start)) {
        let items = if node.path.is_empty() { "*".to_owned() } else { format!("{}.*", node.path) };
        format!("A `{name}` is never called; hook its items, `{items}`")
    } else if !node.has_address {
        format!(
            "A `{name}` has no fields, so it cannot be recognised there; put it in a `Sequential`"
        )
    } else {
        format!("Is the forward method of `{name}` marked `#[hookable]`?")
    }
}
