//! The boxed dispatcher call, through which every libtorch operator is called.

use super::hook;
use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use flodl_sys::flodl_value;

use super::failure::Failure;
use super::inspect::{self, Callee, Operation};
use super::results::{FromResults, Results, WithAll};
use super::status::check;
use super::{OpInfo, Owned, Value, View, gpu, library, loaded, observe, slice, supply, thread_log};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, Site};

/// Calls an ATen operator with the arguments in its schema's order; the rest keep their defaults.
///
/// `aten!("add.Tensor", a, b)` reports errors as `add` at the caller's line.
/// `aten!(site => "add.Tensor", a, b)` reports them at `site`.
macro_rules! aten {
    ($name:literal $(, $argument:expr)* $(,)?) => {
        $crate::raw::aten!(
            $crate::error::Site::here(const { $crate::raw::Op::stem($name) }) => $name $(, $argument)*
        )
    };
    ($site:expr => $name:literal $(, $argument:expr)* $(,)?) => {
        ({
            static OP: $crate::raw::Op = $crate::raw::Op::new(concat!("aten::", $name));
            &OP
        })
        .call($site, &[$($crate::raw::ToValue::to_value(&$argument)),*])
    };
}
pub(crate) use aten;

/// An operator, looked up at its first call.
pub struct Op {
    name: &'static str,
    info: OnceLock<&'static OpInfo>,
}

impl Op {
    pub const fn new(name: &'static str) -> Self {
        Self { name, info: OnceLock::new() }
    }

    /// The name without its overload.
    pub const fn stem(name: &str) -> &str {
        let mut end = 0;
        while end < name.len() && name.as_bytes()[end] != b'.' {
            end += 1;
        }
        name.split_at(end).0
    }

    pub fn call<T: FromResults>(&self, site: Site, args: &[Value<'_>]) -> Result<T> {
        let info = match self.info.get() {
            Some(info) => info,
            None => find(self.name, site).map(|info| *self.info.get_or_init(|| info))?,
        };
        call(info, site, args)
    }
}

/// Makes a call as an observer sees it: below autograd and autocast. No observer sees this one.
///
/// The results may have any dtype, so they must not reach a user. A caller that draws on a GPU must hold
/// [`gpu::exclude_draws`].
pub fn call_kernel(
    op: &OpInfo,
    args: &[Owned],
    grad_enabled: bool,
    site: Site,
) -> Result<Vec<Owned>> {
    let (call, mut results) = (loaded().op_call_kernel, None::<Results>);
    Owned::lend(args, |args| {
        let (first, slot) = (args.as_ptr().cast(), (&raw mut results).cast());
        // SAFETY: the values borrow what they point to, and the receiver and the slot are for one type.
        let failure = unsafe {
            Failure::take(call(&op.0, first, args.len(), grad_enabled, receive::<Results>, slot))
        };
        failure.map_or(Ok(()), |failure| Err(failure.into_error(site, args)))
    })?;
    results.map(|Results(results)| results).ok_or_else(|| of_another_type(op, site))
}

pub fn find(name: &str, site: Site) -> Result<&'static OpInfo> {
    let (find, mut found) = (library(site)?.core.op_find, ptr::null());
    // SAFETY: the name has that length, and success gives an operator that is never freed.
    unsafe {
        check(find(name.as_ptr().cast(), name.len(), &mut found), site)?;
        Ok(OpInfo::from_raw(found))
    }
}

/// # Safety
///
/// `slot` must be an `Option<T>`, and `results` that many values.
unsafe extern "C" fn receive<T: FromResults>(
    slot: *mut c_void,
    results: *const flodl_value,
    count: usize,
) {
    // SAFETY: as the caller promises.
    unsafe { *slot.cast::<Option<T>>() = T::from_results(slice(results.cast(), count)) }
}

fn of_another_type(op: &OpInfo, site: Site) -> Error {
    site.error(ErrorKind::Other, format!("{} gave results of another type", op.name()))
}

pub fn call<T: FromResults>(op: &OpInfo, site: Site, args: &[Value<'_>]) -> Result<T> {
    supply::before(args, site)?;
    if !inspect::is_on() {
        return call_typed(op, site, args);
    }
    let mut result = None;
    inspect::around(Operation { callee: Callee::Operator(op), args, site }, &mut || {
        let WithAll(own, all) = call_typed(op, site, args)?;
        result = Some(own);
        Ok(all)
    })?;
    result.ok_or_else(|| of_another_type(op, site))
}

fn call_typed<T: FromResults>(op: &OpInfo, site: Site, args: &[Value<'_>]) -> Result<T> {
    let mut result: Option<T> = None;
    // SAFETY: the receiver and the slot are for the same type.
    unsafe { call_untyped(op, site, args, receive::<T>, (&raw mut result).cast()) }?;
    result.ok_or_else(|| of_another_type(op, site))
}

/// # Safety
///
/// `slot` must be what `receive` expects.
unsafe fn call_untyped(
    op: &OpInfo,
    site: Site,
    args: &[Value<'_>],
    receive: flodl_sys::flodl_receiver,
    slot: *mut c_void,
) -> Result<()> {
    for arg in args {
        if let View::Device(device @ Device::Cuda(_)) = arg.view() {
            gpu::Gpu::new(device, site)?;
        }
    }
    let draws = op.is_random() && Value::first_gpu(args).is_some() && !observe::is_deferring();
    let _no_capture = draws.then(gpu::exclude_draws);
    hook::enter(site);
    let call = loaded().op_call;
    // SAFETY: the values borrow what they point to, and the caller answers for the rest.
    let call =
        || unsafe { Failure::take(call(&op.0, args.as_ptr().cast(), args.len(), receive, slot)) };
    let failure = thread_log::around(site.op, false, site, call);
    failure.map_or(Ok(()), |failure| Err(failure.into_error(site, args)))
}
