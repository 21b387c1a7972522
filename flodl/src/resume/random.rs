//! Generators in a checkpoint.
//!
//! The CPU and a GPU draw by different algorithms, so each kind has its own key. A generator for
//! which nothing is stored stays as it is, and a state for which there is no generator is passed over.

use super::{Ledger, Resumable};
use crate::raw::GeneratorHandle;
use crate::{Device, Generator, Result, Tensor};

/// GPUs are numbered as the run meets them, so that it can move to another.
pub(super) fn default_generators(gpus: &[Device], ledger: &mut Ledger) -> Result<()> {
    let gpus = gpus.iter().enumerate().map(|(number, &gpu)| (format!("cuda.{number}"), gpu));
    let mut generators = Vec::new();
    for (name, device) in gpus.chain([("cpu".to_owned(), Device::Cpu)]) {
        generators.push((name, GeneratorHandle::default_of(device, ledger.site())?));
    }
    ledger.within("flodl.generator", |ledger| exchange(&generators, ledger))
}

impl Resumable for Generator {
    fn exchange(&mut self, ledger: &mut Ledger) -> Result<()> {
        let name = if self.device().is_cuda() { "cuda" } else { "cpu" };
        ledger.meet(self.device());
        exchange(&[(name.to_owned(), self.handle.clone())], ledger)
    }
}

fn exchange(generators: &[(String, GeneratorHandle)], ledger: &mut Ledger) -> Result<()> {
    let site = ledger.site();
    if !ledger.is_restoring() {
        return generators.iter().try_for_each(|(name, generator)| {
            ledger
                .within(name, |ledger| ledger.swap(|| generator.state(site).map(Tensor)))
                .map(drop)
        });
    }
    let stored = ledger.take_all();
    if stored.is_empty() {
        ledger.fault("is missing");
    }
    for (key, state) in stored {
        let Some((_, generator)) = generators.iter().find(|(name, _)| *name == key) else {
            continue;
        };
        if (key == "cpu" && !stays_in_bounds(&state))
            || generator.set_state(&state.0, site).is_err()
        {
            ledger.fault("is not a generator's state");
        }
    }
    Ok(())
}

/// libtorch checks the Mersenne Twister's count of words left and its position, but not their sum.
fn stays_in_bounds(state: &Tensor) -> bool {
    const WORDS: u64 = 624;
    let bytes = state.to_vec::<u8>().unwrap_or_default();
    let word = |at: usize| Some(u64::from(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?)));
    word(8).zip(word(16)).is_some_and(|(left, next)| left + next <= WORDS + 1)
}
