//! What the closure gets in place of its inputs while it is recorded.
//!
//! Each has a storage of its own, so that a recording does not depend on where an input lies or on what
//! else shares its memory.

use super::Recorder;
use super::writer::Origin;
use crate::autograd::mode::no_grad;
use crate::compile::invoke::copy_into;
use crate::compile::key::input_form;
use crate::error::{Result, Site};
use crate::raw::hook::tracks_streams;
use crate::raw::{Handle, OpInfo, Use, Value};
use crate::tensor::Tensor;

pub(super) struct StandIn {
    pub tensor: Handle,
    original: Handle,
    /// It is a dense copy. Otherwise it is the original's own memory.
    pub is_copy: bool,
}

impl StandIn {
    pub fn new(input: &Tensor, may_copy: bool, site: Site) -> Result<Self> {
        let (original, now) = (input.0.clone(), input.0.metadata());
        let is_copy = may_copy && !now.is_dense;
        let tensor = if is_copy {
            no_grad(|| input.copy())?.0.alias(site)?
        } else {
            let form = input_form(input);
            Handle::wrapping(
                now.device,
                input.address().addr(),
                form.span(),
                Some(&original),
                site,
            )?
            .viewed_as(&form, site)?
        };
        Ok(Self { tensor, original, is_copy })
    }

    /// Updates the copy from the original, which may have been written through an alias. Call it before each operator
    /// that really runs on the stand-in.
    pub fn refresh(&self, site: Site) -> Result<()> {
        if tracks_streams() {
            self.original.keep_for_current_stream(site)?;
        }
        if self.is_copy { copy_into(&self.tensor, &self.original, site) } else { Ok(()) }
    }

    /// Passes a write on to the original. Call it after each operator that really writes to the stand-in.
    pub fn copy_back(&self, site: Site) -> Result<()> {
        self.original.note_write(site)?;
        if self.is_copy { copy_into(&self.original, &self.tensor, site) } else { Ok(()) }
    }
}

impl Recorder {
    /// Returns the positions of the inputs that the call writes to.
    pub(super) fn before_eager_call(
        &self,
        op: &OpInfo,
        values: &[Value<'_>],
        site: Site,
    ) -> Result<Vec<usize>> {
        let mut used = Vec::new();
        op.each_use(values, |tensor, usage| {
            if let Origin::Input(position) = self.writer.origin(tensor.metadata().storage) {
                used.push((position, usage));
            }
        });
        used.iter().try_for_each(|&(position, _)| self.inputs[position].refresh(site))?;
        Ok(used
            .into_iter()
            .filter(|(_, usage)| *usage == Use::Write)
            .map(|(position, _)| position)
            .collect())
    }
}
