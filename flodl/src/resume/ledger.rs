//! The one walk over a run's state, in either direction.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Write};

use super::options::is_under;
use super::weights::{SHARD, shard_key};
use super::{RestoreOptions, Resumable, Weights, random};
use crate::error::{Site, ensure};
use crate::module::Shard;
use crate::raw::aten;
use crate::raw::observe::{self, Event};
use crate::raw::switch::Switch;
use crate::{Device, Parameter, Result, Tensor};

/// Tensors on the CPU, by their keys.
pub(crate) type Entries = BTreeMap<String, Tensor>;

/// How many of a checkpoint's faults an error lists.
const MOST_FAULTS: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pass {
    /// Collects the keys of the models' tensors. It runs first, so that an optimizer's field may precede its model's.
    Naming,
    Saving,
    Restoring,
    /// Replaces `Restoring` within a field that is left out, and changes nothing.
    Skipping,
    /// Runs after a successful restore, so that a schedule's field may precede its optimizer's.
    Settling,
}

/// Carries values to or from a checkpoint. You only need it to implement [`Resumable`] by hand.
pub struct Ledger {
    pass: Pass,
    site: Site,
    key: String,
    /// The entries saved so far, or the entries not yet restored.
    entries: Entries,
    faults: Vec<String>,
    /// The key of each model's tensor, by its identity.
    names: HashMap<usize, String>,
    /// The identity of each model's tensor, by its key.
    ids: HashMap<String, usize>,
    weights: Weights,
    /// For each key that has been saved as a shard, the key of the parameter whose sharding it follows.
    cut_as: BTreeMap<String, String>,
    /// The fields that the user wants left as they are.
    named_fields: Vec<String>,
    /// `named_fields`, plus the optimizers' state for them.
    left_out: Vec<String>,
    /// The learning rate that each parameter has been restored to, by its identity.
    restored_lrs: HashMap<usize, f64>,
    /// The GPUs that hold any of the state, in the order in which they were found.
    gpus: Vec<Device>,
    /// Changes that cannot be undone, deferred until everything else is restored.
    commits: Vec<Box<dyn FnOnce()>>,
    /// The values that restoring has replaced, by their key and type. Undoing it puts them back.
    displaced: HashMap<(String, TypeId), Box<dyn Any>>,
}

impl Ledger {
    /// Saves or restores `value` under `name`, a field's name or an index.
    pub fn field<T: Resumable + ?Sized>(
        &mut self,
        name: impl fmt::Display,
        value: &mut T,
    ) -> Result<()> {
        self.within(name, |ledger| value.exchange(ledger))
    }

    /// Whether [`field`](Self::field) sets values.
    pub fn is_restoring(&self) -> bool {
        self.pass == Pass::Restoring
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.pass == Pass::Saving
    }

    pub(crate) fn is_settling(&self) -> bool {
        self.pass == Pass::Settling
    }

    /// Whether [`field`](Self::field) sets the value of this name, which may have been left out.
    pub(crate) fn restores(&mut self, name: &str) -> bool {
        self.within(name, |ledger| ledger.is_restoring())
    }

    pub(crate) fn within<R>(
        &mut self,
        name: impl fmt::Display,
        body: impl FnOnce(&mut Self) -> R,
    ) -> R {
        let (parent, name) = (self.key.len(), name.to_string());
        let dot = if parent == 0 || name.is_empty() { "" } else { "." };
        let _ = write!(self.key, "{dot}{name}");
        let pass = self.pass;
        if self.is_restoring() && self.left_out.iter().any(|field| is_under(&self.key, field)) {
            self.pass = Pass::Skipping;
        }
        let result = body(self);
        self.pass = pass;
        self.key.truncate(parent);
        result
    }

    pub(crate) fn site(&self) -> Site {
        self.site
    }

    /// Whether the checkpoint that is being restored has this field.
    pub(crate) fn has(&mut self, name: &str) -> bool {
        self.within(name, |ledger| ledger.entries.contains_key(&ledger.key))
    }

    pub(super) fn entries_left(&self) -> usize {
        self.entries.len()
    }

    /// For state that is kept under the keys of parameters: what belongs to one that is left out is
    /// left out too.
    pub(crate) fn leave_out_named_fields_here(&mut self) {
        if self.is_restoring() {
            for field in self.named_fields.clone() {
                self.leave_out(format!("{}.{field}", self.key));
            }
        }
    }

    fn leave_out(&mut self, field: String) {
        self.entries.retain(|key, _| !is_under(key, &field));
        self.left_out.push(field);
    }

    /// Stores what `make` gives when saving, and returns what was stored when restoring.
    pub(super) fn swap(&mut self, make: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
        match self.pass {
            Pass::Naming | Pass::Skipping | Pass::Settling => {}
            Pass::Saving => {
                let (value, key) = (make()?, self.key.clone());
                let copy = Tensor::zeros(&value.shape(), value.dtype().into())?;
                copy.copy_(&value)?;
                let is_new = self.entries.insert(key, copy).is_none();
                ensure!(is_new, self.site, InvalidArgument, "two things have the key {}", self.key);
            }
            Pass::Restoring => match self.entries.remove(&self.key) {
                None => self.fault("is missing"),
                stored => return Ok(stored),
            },
        }
        Ok(None)
    }

    /// Saves a tensor, or writes the stored values into it.
    pub(crate) fn in_place(&mut self, tensor: &Tensor) -> Result<()> {
        self.meet(tensor.device());
        let Some(stored) = self.swap(|| Ok(tensor.clone()))? else { return Ok(()) };
        let (from, to) = (stored.dtype(), tensor.dtype());
        let converts = from == to || (from.is_floating_point() && to.is_floating_point());
        if converts && stored.shape() == tensor.shape() {
            return aten!(self.site => "copy_", tensor, stored);
        }
        self.fault(format_args!(
            "is {from}{:?}, and {to}{:?} here",
            stored.shape(),
            tensor.shape()
        ));
        Ok(())
    }

    /// Like `in_place`, for a parameter or its optimizer state. A shard can also be restored from an unsharded entry.
    pub(crate) fn in_place_for(&mut self, parameter: &Parameter, tensor: &Tensor) -> Result<()> {
        let is_alike = || tensor.shape() == parameter.shape();
        let Some(Shard { cut, .. }) = parameter.shard().filter(|_| is_alike()) else {
            return self.in_place(tensor);
        };
        if let Some(name) = self.names.get(&parameter.0.id()).filter(|_| self.is_saving()) {
            self.cut_as.insert(self.key.clone(), name.clone());
        }
        if let Some(whole) = self.is_restoring().then(|| self.entries.remove(&self.key)).flatten() {
            if whole.shape() != cut.shape {
                self.fault(format_args!("is {:?}, and {:?} here", whole.shape(), cut.shape));
                return Ok(());
            }
            self.entries.insert(shard_key(&self.key), cut.of(&whole)?);
        }
        self.within(SHARD, |ledger| ledger.in_place(tensor))
    }

    /// Removes the entries under the current key, and returns them with that prefix stripped.
    pub(super) fn take_all(&mut self) -> Vec<(String, Tensor)> {
        let prefix = if self.key.is_empty() { String::new() } else { format!("{}.", self.key) };
        let from_here = self.entries.range(prefix.clone()..).map(|(key, _)| key);
        let keys = Vec::from_iter(from_here.take_while(|key| key.starts_with(&prefix)).cloned());
        let entries = keys.iter().filter_map(|key| self.entries.remove_entry(key));
        entries.map(|(key, tensor)| (key[prefix.len()..].to_owned(), tensor)).collect()
    }

    /// Says what is wrong with the present key. The walk goes on, so that one error has them all.
    pub(crate) fn fault(&mut self, fault: impl fmt::Display) {
        self.faults.push(format!("{} {fault}", self.key));
    }

    pub(crate) fn on_success(&mut self, commit: impl FnOnce() + 'static) {
        self.commits.push(Box::new(commit));
    }

    pub(super) fn meet(&mut self, device: Device) {
        if device.is_cuda() && !self.gpus.contains(&device) {
            self.gpus.push(device);
        }
    }

    pub(super) fn give_name_to(&mut self, tensor: &Tensor, parameter: Option<&Parameter>) {
        if self.pass == Pass::Naming {
            self.names.entry(tensor.0.id()).or_insert_with(|| self.key.clone());
            self.ids.insert(self.key.clone(), tensor.0.id());
            let Weights { parameters, buffers, cuts } = &mut self.weights;
            if parameter.is_some() { parameters } else { buffers }.push(self.key.clone());
            cuts.extend(
                parameter
                    .and_then(Parameter::shard)
                    .map(|shard| (self.key.clone(), shard.cut.clone())),
            );
        }
    }

    pub(crate) fn key_of(&self, id: usize) -> Option<&str> {
        self.names.get(&id).map(String::as_str)
    }

    pub(crate) fn id_of(&self, key: &str) -> Option<usize> {
        self.ids.get(key).copied()
    }

    pub(crate) fn note_restored_lr(&mut self, ids: &[usize], lr: f64) {
        self.restored_lrs.extend(ids.iter().map(|&id| (id, lr)));
    }

    pub(crate) fn restored_lr(&self, id: usize) -> Option<f64> {
        self.restored_lrs.get(&id).copied()
    }

    /// The key of a parameter in its model, or none while the models are still being named.
    pub(crate) fn name_of(&self, parameter: &Tensor) -> Result<Option<String>> {
        let name = self.names.get(&parameter.0.id()).filter(|_| self.pass != Pass::Naming);
        ensure!(
            name.is_some() || self.pass == Pass::Naming,
            self.site,
            InvalidArgument,
            "{} trains a parameter, {}, that no model beside it has",
            self.key,
            parameter.0.summary()
        );
        Ok(name.cloned())
    }

    /// Replaces a field's value with `restored`, or, when a restore is being undone, with the field's original value.
    pub(super) fn displace<T: 'static>(&mut self, value: &mut T, restored: T) {
        let place = (self.key.clone(), TypeId::of::<T>());
        let own = self.displaced.remove(&place).and_then(|own| own.downcast().ok());
        let replaced = std::mem::replace(value, own.map_or(restored, |own| *own));
        self.displaced.insert(place, Box::new(replaced));
    }

    fn new(entries: Entries, site: Site) -> Self {
        Self {
            pass: Pass::Naming,
            site,
            key: String::new(),
            entries,
            faults: Vec::new(),
            names: HashMap::new(),
            ids: HashMap::new(),
            weights: Weights::default(),
            cut_as: BTreeMap::new(),
            named_fields: Vec::new(),
            left_out: Vec::new(),
            restored_lrs: HashMap::new(),
            gpus: Vec::new(),
            commits: Vec::new(),
            displaced: HashMap::new(),
        }
    }

    /// Runs the naming pass and then `pass`. The default generators are included unless only one `field` is walked.
    fn walk(
        &mut self,
        pass: Pass,
        field: Option<&str>,
        state: &mut (impl Resumable + ?Sized),
    ) -> Result<()> {
        let _modes = [Switch::Inference.hold(false), Switch::Grad.hold(false)];
        self.key = field.unwrap_or_default().to_owned();
        state.exchange(self)?;
        self.pass = pass;
        if field.is_none() {
            random::default_generators(&self.gpus.clone(), self)?;
        }
        state.exchange(self)
    }

    fn verdict(&mut self) -> Result<()> {
        let faults = &mut self.faults;
        faults.extend(self.entries.keys().map(|key| format!("{key} is unexpected")));
        let more = faults.drain(MOST_FAULTS.min(faults.len())..).len();
        faults.extend((more > 0).then(|| format!("and {more} more")));
        ensure!(
            faults.is_empty(),
            self.site,
            StateMismatch,
            "the checkpoint does not fit: {}",
            faults.join("; ")
        );
        Ok(())
    }
}

impl fmt::Debug for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pass, key, .. } = self;
        f.debug_struct("Ledger").field("pass", pass).field("key", key).finish_non_exhaustive()
    }
}

pub(crate) fn snapshot(state: &mut (impl Resumable + ?Sized), site: Site) -> Result<Entries> {
    sharded_snapshot(state, site).map(|(entries, _)| entries)
}

/// The entries, and for each sharded key the key of the parameter whose sharding it follows.
pub(crate) fn sharded_snapshot(
    state: &mut (impl Resumable + ?Sized),
    site: Site,
) -> Result<(Entries, BTreeMap<String, String>)> {
    observe::report(site, Event::HostWork("takes a checkpoint"))?;
    let mut ledger = Ledger::new(Entries::new(), site);
    ledger.walk(Pass::Saving, None, state).map(|()| (ledger.entries, ledger.cut_as))
}

pub(crate) fn weights_of(state: &mut (impl Resumable + ?Sized), site: Site) -> Result<Weights> {
    let mut ledger = Ledger::new(Entries::new(), site);
    state.exchange(&mut ledger).map(|()| ledger.weights)
}

/// All of `entries`, or those of one field, must fit. If they do not, `state` is put back as it was.
pub(crate) fn restore(
    mut entries: Entries,
    field: Option<&str>,
    options: &RestoreOptions,
    state: &mut (impl Resumable + ?Sized),
    site: Site,
) -> Result<()> {
    observe::report(site, Event::HostWork("restores a checkpoint"))?;
    if let Some(field) = field {
        entries.retain(|key, _| is_under(key, field));
    }
    let (mut before, mut ledger) = (Ledger::new(Entries::new(), site), Ledger::new(entries, site));
    before.walk(Pass::Saving, field, state)?;
    ledger.named_fields = options.fields_to_leave_out(&ledger.entries, &before.entries, site)?;
    ledger.named_fields.clone().into_iter().for_each(|field| ledger.leave_out(field));
    let stored = ledger.entries.clone();
    let outcome = ledger.walk(Pass::Restoring, field, state).and_then(|()| ledger.verdict());
    if outcome.is_ok() {
        ledger.commits.drain(..).for_each(|commit| commit());
        (ledger.pass, ledger.entries) = (Pass::Settling, stored);
        return state.exchange(&mut ledger);
    }
    let Ledger { displaced, left_out, .. } = ledger;
    let mut undoing = Ledger { displaced, left_out, ..Ledger::new(before.entries, site) };
    undoing.walk(Pass::Restoring, field, state)?;
    outcome
}
