//! One call of a module's forward method. `#[hookable]` expands to this.

use std::any::Any;
use std::rc::Rc;

use super::watcher::{self, Moment, Watcher};
use crate::error::{Error, Layer, ModuleId, Result, Site};
use crate::module::Module;
use crate::module::tree::{Tree, id_of};
use crate::raw::observe::{self, Event};
use crate::tensor::{Tensor, TensorGroup};

/// One call of a hookable method. Unless a model on this thread is watched, it is empty and costs one read of a flag.
#[allow(missing_debug_implementations)]
pub struct Call(Option<Box<Watched>>);

struct Watched {
    /// Each watcher that knows the module, and as which nodes.
    entered: Vec<(Rc<Watcher>, Vec<usize>)>,
    /// As the hooks have left them.
    inputs: Vec<Tensor>,
    /// For each tensor argument, how many of those before it are not `None`.
    positions: Vec<usize>,
}

impl Call {
    /// Runs the hooks on the inputs, which are the method's tensor arguments.
    #[inline]
    #[track_caller]
    pub fn begin<M: Module + ?Sized>(module: &M, inputs: &[Option<&Tensor>]) -> Result<Self> {
        if !watcher::is_any() {
            return Ok(Self(None));
        }
        let watched = Watched::begin(id_of(module), inputs, Site::here("forward"));
        watched.map(Self).map_err(|error| name_layer(error, module))
    }

    /// The tensor argument at this position, as the hooks have left it.
    #[inline]
    pub fn input<'a>(&'a self, argument: usize, given: &'a Tensor) -> &'a Tensor {
        let replaced = |watched: &'a Watched| watched.inputs.get(*watched.positions.get(argument)?);
        self.0.as_deref().and_then(replaced).unwrap_or(given)
    }

    /// Like `input`, for an argument that is passed by value.
    #[inline]
    pub fn owned_input(&self, argument: usize, given: Tensor) -> Tensor {
        if self.0.is_none() { given } else { self.input(argument, &given).clone() }
    }

    /// Runs the hooks on the outputs, or names the layer in the error.
    #[inline]
    pub fn end<M: Module + ?Sized, T: TensorGroup, E: From<Error> + 'static>(
        &self,
        module: &M,
        mut result: Result<T, E>,
    ) -> Result<T, E> {
        if let (Some(watched), Ok(outputs)) = (&self.0, &result) {
            match watched.end(outputs) {
                Ok(None) => {}
                Ok(Some(replaced)) => result = Ok(replaced),
                Err(error) => return Err(name_layer(error, module).into()),
            }
        }
        if let Err(error) = &mut result
            && let Some(error) = (error as &mut dyn Any).downcast_mut::<Error>()
        {
            *error = name_layer(error.clone(), module);
        }
        result
    }
}

impl Watched {
    #[cold]
    fn begin(id: ModuleId, given: &[Option<&Tensor>], site: Site) -> Result<Option<Box<Self>>> {
        let entered = watcher::all().into_iter().filter_map(|watcher| {
            let nodes = watcher.enter(id);
            (!nodes.is_empty()).then_some((watcher, nodes))
        });
        let mut watched =
            Box::new(Self { entered: entered.collect(), inputs: vec![], positions: vec![] });
        if watched.has_listeners() {
            observe::report(site, Event::HostWork("calls a module that has a hook"))?;
            let mut inputs = Vec::new();
            for &input in given {
                watched.positions.push(inputs.len());
                inputs.extend(input.cloned());
            }
            watched.tell(Moment::Before, &mut inputs)?;
            watched.inputs = inputs;
        }
        Ok((!watched.entered.is_empty()).then_some(watched))
    }

    /// The outputs as the hooks have left them, if there are any.
    #[cold]
    fn end<T: TensorGroup>(&self, outputs: &T) -> Result<Option<T>> {
        if !self.has_listeners() {
            return Ok(None);
        }
        let mut tensors = outputs.tensors();
        self.tell(Moment::After, &mut tensors)?;
        let mut tensors = tensors.into_iter();
        outputs.map_tensors(&mut |own| Ok(tensors.next().unwrap_or_else(|| own.clone()))).map(Some)
    }

    fn nodes(&self) -> impl Iterator<Item = (&Watcher, usize)> {
        let each = self.entered.iter();
        each.flat_map(|(watcher, nodes)| nodes.iter().map(move |&node| (&**watcher, node)))
    }

    fn has_listeners(&self) -> bool {
        self.nodes().any(|(watcher, node)| watcher.has_listeners(node))
    }

    fn tell(&self, moment: Moment, tensors: &mut [Tensor]) -> Result<()> {
        let mut each = self.entered.iter();
        each.try_for_each(|(watcher, nodes)| watcher.tell(nodes, moment, &self.inputs, tensors))
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.entered.iter().for_each(|(watcher, _)| watcher.leave());
    }
}

/// An error leaves `module`. If it came from one of that module's parts, its path gets longer.
#[cold]
fn name_layer<M: Module + ?Sized>(error: Error, module: &M) -> Error {
    let root = Some(id_of(module));
    let layer = match error.in_layer() {
        Some(Layer { root: None, .. }) => return error,
        Some(Layer { path, type_name, root: Some(part) }) => {
            let tree = Tree::of(module);
            // A module that is shared goes by its first path, as its parameters do.
            tree.find(*part).first().map(|&node| {
                let steps = [&tree.nodes[node].path, path].map(String::as_str);
                let steps = Vec::from_iter(steps.into_iter().filter(|step| !step.is_empty()));
                Layer { path: steps.join("."), type_name, root }
            })
        }
        None => None,
    };
    let own = || Layer { path: String::new(), type_name: module.type_name(), root };
    error.with_layer(layer.unwrap_or_else(own))
}

/// Calls a method's body, so that `return` and `?` end only that.
#[inline(always)]
pub fn run<R>(body: impl FnOnce() -> R) -> R {
    body()
}
