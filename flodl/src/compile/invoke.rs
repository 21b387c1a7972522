//! Making a program's calls of libtorch, on whatever tensors stand for its operands.

use crate::error::{Result, Site};
use crate::fusion::program::{Arg, Call, Operand, RngRestore};
use crate::raw::cuda::exclude_draws;
use crate::raw::{GeneratorHandle, Handle, Owned, call_kernel, find_op};

/// Turns `args` into values for libtorch. `tensor` is called for each operand, in order.
pub(super) fn bind(
    args: &[Arg],
    generators: &[GeneratorHandle],
    site: Site,
    tensor: &mut dyn FnMut(&Operand) -> Result<Handle>,
) -> Result<Vec<Owned>> {
    let each = args.iter().map(|arg| {
        Ok(match arg {
            Arg::None => Owned::None,
            Arg::Number(number) => Owned::Number(*number),
            Arg::Device(device) => Owned::Device(*device),
            Arg::Text(text) => Owned::Text(text.clone()),
            Arg::Generator(place) => Owned::Generator(generators[*place].clone()),
            Arg::List(items) => Owned::List(bind(items, generators, site, tensor)?),
            Arg::Tensor(operand, _) => Owned::Tensor(tensor(operand)?),
            Arg::Constant(form, number) => Owned::Tensor(Handle::constant(*number, form, site)?),
        })
    });
    each.collect()
}

/// Copies without observers or autograd seeing it.
pub(super) fn copy_into(to: &Handle, from: &Handle, site: Site) -> Result<()> {
    let args = [Owned::Tensor(to.clone()), Owned::Tensor(from.clone())];
    call_kernel(find_op("aten::copy_", site)?, &args, false, site).map(drop)
}

/// Clones without observers or autograd seeing it.
pub(super) fn copy_of(tensor: &Handle, site: Site) -> Result<Handle> {
    let args = [Owned::Tensor(tensor.clone())];
    let results = call_kernel(find_op("aten::clone", site)?, &args, false, site)?;
    Ok(Owned::into_places(results).pop().flatten().expect("the operator gives a tensor"))
}

/// Makes one run's calls, and saves and restores its generators' states between them.
pub(super) struct Invoker<'a> {
    pub generators: &'a [GeneratorHandle],
    restores: &'a [RngRestore],
    draws: usize,
    /// For each of `restores` so far, the generator's state after it.
    pub states: Vec<Handle>,
}

impl<'a> Invoker<'a> {
    pub fn new(generators: &'a [GeneratorHandle], restores: &'a [RngRestore]) -> Self {
        Self { generators, restores, draws: 0, states: Vec::new() }
    }

    /// Runs `invoke`, which makes this call.
    pub fn around<R>(
        &mut self,
        call: &Call,
        site: Site,
        invoke: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        if !call.draws() {
            return invoke();
        }
        let _no_capture = exclude_draws();
        self.catch_up(site)?;
        let results = invoke()?;
        self.draws += 1;
        self.catch_up(site).map(|()| results)
    }

    /// Does the saving and restoring that is due.
    pub fn catch_up(&mut self, site: Site) -> Result<()> {
        let rest = &self.restores[self.states.len()..];
        for restore in rest.iter().take_while(|next| next.draws <= self.draws) {
            let generator = &self.generators[restore.generator];
            restore
                .back_to
                .map_or(Ok(()), |saved| generator.set_state(&self.states[saved], site))?;
            self.states.push(generator.state(site)?);
        }
        Ok(())
    }
}
