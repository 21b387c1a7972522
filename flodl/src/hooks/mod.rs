//! Closures that run when a model's modules do.
//!
#![doc = include_str!("../../docs/hooks.md")]

mod call;
pub(crate) mod gradient;
pub(crate) mod watcher;

/// Lets [`Hooks`] see the calls of a module's forward method, and errors name the module.
///
/// The method takes `&self` and returns a `Result` of a [`TensorGroup`](crate::TensorGroup). Its arguments of
/// the types `&Tensor`, `Option<&Tensor>` and `Tensor` are the inputs that hooks see. In an `impl` of a
/// trait it cannot be combined with `#[track_caller]`.
pub use flodl_derive::hookable;

#[doc(hidden)]
pub mod __private {
    pub use super::call::{Call, run};
}

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use crate::error::{ErrorKind, Result, Site, ensure};
use crate::module::Module;
use crate::module::tree::Node;
use crate::raw::Pass;
use crate::tensor::Tensor;
use crate::text::without_paths;
use watcher::{Listen, Moment, Watch};

/// Closures that run when a model's modules do. Dropping it removes them all.
///
/// A path is a module's key, such as `blocks.3.attention`. A `*` stands for any one name or index, and
/// the empty path for the model. Each hook is given the path of the module that it runs for.
#[must_use = "the hooks last only as long as this does"]
pub struct Hooks<'model> {
    watch: Watch,
    /// The tree's nodes in the order of their paths.
    by_path: Vec<usize>,
    /// Modules are known by their addresses, so the model must stay where it is.
    model: PhantomData<&'model ()>,
}

impl<'model> Hooks<'model> {
    /// An empty set of hooks on `model`.
    pub fn new<M: Module + ?Sized>(model: &'model M) -> Self {
        let watch = Watch::new(model);
        let mut by_path = Vec::from_iter(0..watch.tree.nodes.len());
        by_path.sort_by_key(|&node| &watch.tree.nodes[node].path);
        Self { watch, by_path, model: PhantomData }
    }

    /// Runs before the module, and may replace its inputs. It is PyTorch's forward pre-hook.
    #[track_caller]
    pub fn on_inputs(
        &self,
        path: &str,
        hook: impl Fn(&str, &mut [Tensor]) -> Result<()> + 'static,
    ) -> Result<()> {
        let listen =
            Rc::new(move |path: &str, _: &[Tensor], inputs: &mut [Tensor]| hook(path, inputs));
        self.add(path, Moment::Before, listen, Site::here("on_inputs"))
    }

    /// Runs after the module with its inputs and its outputs, and may replace the outputs. It is PyTorch's
    /// forward hook.
    #[track_caller]
    pub fn on_outputs(
        &self,
        path: &str,
        hook: impl Fn(&str, &[Tensor], &mut [Tensor]) -> Result<()> + 'static,
    ) -> Result<()> {
        self.add(path, Moment::After, Rc::new(hook), Site::here("on_outputs"))
    }

    /// Runs in the backward pass with the position and the gradient of each output. If it returns a
    /// tensor, the pass goes on with that.
    #[track_caller]
    pub fn on_output_gradient(
        &self,
        path: &str,
        hook: impl Fn(&str, usize, &Tensor) -> Result<Option<Tensor>> + 'static,
    ) -> Result<()> {
        let listen = gradient::listener(Moment::After, hook);
        self.add(path, Moment::After, listen, Site::here("on_output_gradient"))
    }

    /// Like `on_output_gradient`, with the gradient that the module passes on to each input that requires one.
    #[track_caller]
    pub fn on_input_gradient(
        &self,
        path: &str,
        hook: impl Fn(&str, usize, &Tensor) -> Result<Option<Tensor>> + 'static,
    ) -> Result<()> {
        let listen = gradient::listener(Moment::Before, hook);
        self.add(path, Moment::Before, listen, Site::here("on_input_gradient"))
    }

    /// Keeps a copy of the first output of each call, with its history, until it is taken.
    #[track_caller]
    pub fn capture(&self, path: &str) -> Result<Captured> {
        let captured = Captured { path: path.to_owned(), outputs: Rc::default() };
        let kept = Rc::downgrade(&captured.outputs);
        let listen = Rc::new(move |path: &str, _: &[Tensor], outputs: &mut [Tensor]| {
            // During a backward pass, the call is an activation checkpoint's recomputation.
            if let (Some(kept), Some(output)) = (kept.upgrade(), outputs.first())
                && !Pass::is_running()
            {
                let copy = output.copy()?;
                kept.borrow_mut().push((path.to_owned(), copy));
            }
            Ok(())
        });
        self.add(path, Moment::After, listen, Site::here("capture"))?;
        Ok(captured)
    }

    /// The modules that `pattern` stands for. Only those that start as it does are looked at.
    fn find(&self, pattern: &str) -> Vec<(usize, &Node)> {
        let nodes = &self.watch.tree.nodes;
        let start = pattern.split_once('*').map(|(start, _)| start);
        let first =
            self.by_path.partition_point(|&node| *nodes[node].path < *start.unwrap_or(pattern));
        self.by_path[first..]
            .iter()
            .map(|&node| (node, &nodes[node]))
            .take_while(|(_, node)| {
                start.map_or(node.path == pattern, |start| node.path.starts_with(start))
            })
            .filter(|(_, node)| node.type_name != "None" && matches(pattern, &node.path))
            .collect()
    }

    fn add(&self, path: &str, moment: Moment, listen: Rc<Listen>, site: Site) -> Result<()> {
        let (nodes, found) = (&self.watch.tree.nodes, self.find(path));
        ensure!(!found.is_empty(), site, InvalidArgument, "{}", why_not_found(path, nodes));
        if let Some((node, twin)) = found.iter().find_map(|(_, node)| Some((node, node.twin?))) {
            let message = format!(
                "`{}` and `{}` are each a `{}`, which has no fields, so their calls cannot be told apart; \
                 put them in a `Sequential`, or hook the layer beside them",
                node.path,
                nodes[twin].path,
                without_paths(node.type_name),
            );
            return Err(site.error(ErrorKind::InvalidArgument, message));
        }
        for (node, _) in found {
            self.watch.listen(node, moment, listen.clone());
            self.watch.await_call(node);
        }
        Ok(())
    }
}

impl fmt::Debug for Hooks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

fn matches(pattern: &str, path: &str) -> bool {
    let mut names = path.split('.');
    let fits = |wanted| {
        names.next().is_some_and(|name| name == wanted || (wanted == "*" && !name.is_empty()))
    };
    pattern.split('.').all(fits) && names.next().is_none()
}

/// Names the fields of the last module on the path that exists.
fn why_not_found(path: &str, nodes: &[Node]) -> String {
    const MOST_NAMED: usize = 12;
    if nodes.iter().flat_map(|node| &node.parameters).any(|(key, _)| matches(path, key)) {
        return format!("`{path}` is a parameter, not a module; it has `register_hook`");
    }
    let mut starts = path.rmatch_indices('.').map(|(dot, _)| &path[..dot]).chain([""]);
    let known = starts.find_map(|start| nodes.iter().position(|node| matches(start, &node.path)));
    let fields = nodes.iter().filter(|node| node.parent == known && node.type_name != "None");
    let fields = Vec::from_iter(fields.take(MOST_NAMED).map(|node| format!("`{}`", node.path)));
    match &fields[..] {
        [] => format!("the model has no module `{path}`"),
        fields => format!("the model has no module `{path}`; it has {}", fields.join(", ")),
    }
}

/// The outputs that [`Hooks::capture`] has kept.
#[derive(Debug)]
pub struct Captured {
    path: String,
    outputs: Rc<RefCell<Vec<(String, Tensor)>>>,
}

impl Captured {
    /// The latest output. Any earlier ones are dropped. It is an error if there has been no call since the
    /// last was taken.
    #[track_caller]
    pub fn take(&self) -> Result<Tensor> {
        let site = Site::here("Captured::take");
        self.take_all().pop().map(|(_, output)| output).ok_or_else(|| {
            let path = &self.path;
            let message =
                format!("`{path}` has not run, or its forward method is not marked `#[hookable]`");
            site.error(ErrorKind::InvalidArgument, message)
        })
    }

    /// Each output with its module's path, in the order of the calls.
    pub fn take_all(&self) -> Vec<(String, Tensor)> {
        self.outputs.take()
    }
}
