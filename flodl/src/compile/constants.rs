//! Evaluates on the host a small program that has no inputs, so that the compiler can inspect its result.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::invoke::{bind, copy_into};
use crate::device::Device;
use crate::error::{Result, Site};
use crate::fusion::program::{Arg, Operand, Program};
use crate::raw::{Handle, Owned, call_kernel, observe};
use crate::tensor::Tensor;

/// A buffer that only lends its shape is never touched, and so takes no memory.
pub(super) fn evaluate(program: &Program, wanted: &Operand, site: Site) -> Result<Tensor> {
    let mut buffers = HashMap::new();
    let mut view = |Operand { buffer, form, .. }: &Operand| {
        let memory = match buffers.entry(*buffer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Handle::allocated(Device::Cpu, program.buffers[*buffer].bytes, site)?)
            }
        };
        memory.viewed_as(form, site)
    };
    let on_host =
        |arg: &Arg| if let Arg::Device(_) = arg { Arg::Device(Device::Cpu) } else { arg.clone() };
    observe::unseen(|| {
        for call in program.calls() {
            let args = bind(&Vec::from_iter(call.args.iter().map(on_host)), &[], site, &mut view)?;
            let results = Owned::into_places(call_kernel(call.op, &args, false, site)?);
            for (found, place) in results.iter().zip(&call.results) {
                if let Some((found, place)) = found
                    .as_ref()
                    .zip(place.as_ref())
                    .filter(|(_, own)| call.makes.contains(&own.buffer))
                {
                    copy_into(&view(place)?, found, site)?;
                }
            }
        }
        view(wanted).map(Tensor)
    })
}
