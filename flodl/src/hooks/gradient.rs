//! Hooks on the gradients of a module's inputs and outputs.

use std::rc::Rc;

use super::watcher::{Listen, Moment};
use crate::error::Result;
use crate::is_grad_enabled;
use crate::raw::aten;
use crate::tensor::Tensor;

/// A listener that puts `hook` on each tensor that requires a gradient. Dropping the listener disables the hook, even
/// for a backward pass that is still to come.
pub(crate) fn listener(
    moment: Moment,
    hook: impl Fn(&str, usize, &Tensor) -> Result<Option<Tensor>> + 'static,
) -> Rc<Listen> {
    let hook = Rc::new(hook);
    Rc::new(move |path, inputs, tensors| {
        for (position, tensor) in tensors.iter_mut().enumerate() {
            if !is_grad_enabled() || !tensor.requires_grad() {
                continue;
            }
            *tensor = match moment {
                // Through a view, only this module's share of the gradient passes.
                Moment::Before => aten!("alias", *tensor)?,
                Moment::After => own_result(tensor, inputs)?,
            };
            let (hook, path) = (Rc::downgrade(&hook), path.to_owned());
            tensor.register_hook(move |gradient| {
                hook.upgrade().map_or(Ok(None), |hook| hook(&path, position, gradient))
            })?;
        }
        Ok(())
    })
}

/// Copies an output that is a leaf, an input or a view. A hook on a leaf would outlive the call, a hook on an input
/// would see other users' gradients too, and a hook on a view is lost if the view is changed in place.
fn own_result(output: &Tensor, inputs: &[Tensor]) -> Result<Tensor> {
    let is_input = inputs.iter().any(|input| input.0.id() == output.0.id());
    if is_input || output.is_leaf() || output.0.view_base().is_some() {
        return output.copy();
    }
    Ok(output.clone())
}
