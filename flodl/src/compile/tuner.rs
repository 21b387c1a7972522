//! Times the compiler's alternatives on the device, and keeps the winners on the disk.
//!
//! They run on random numbers in the step's arena, whose contents mean nothing between two calls.

use std::fmt::Write;
use std::rc::Rc;

use super::executable::Job;
use super::runtime::Runtime;
use super::{constants, recorder};
use crate::cuda::CacheEntry;
use crate::dtype::DType;
use crate::error::{Result, Site};
use crate::fusion::program::{Call, Operand, Program};
use crate::fusion::{Code, Fragment, KernelSet, Trials};
use crate::raw::cuda::exclude_draws;
use crate::raw::{
    Form, GeneratorHandle, Handle, Layout, Owned, cache_folder, call_kernel, find_op, observe,
};
use crate::tensor::Tensor;

pub(super) struct Tuner<'a> {
    runtime: &'a Rc<Runtime>,
    site: Site,
}

/// Ways to do the same work, with their sources.
struct Contest {
    codes: Vec<Code>,
    /// All that could change which is the fastest.
    description: String,
}

impl Trials for Tuner<'_> {
    fn rehearse(&mut self, call: &Call) -> Option<usize> {
        self.runtime.rehearse(call, self.site)
    }

    fn record(&mut self, body: &dyn Fn() -> Result<Vec<Tensor>>) -> Option<Fragment> {
        recorder::fragment(self.runtime, body, self.site)
    }

    fn evaluate(&mut self, program: &Program, wanted: &Operand) -> Option<Tensor> {
        constants::evaluate(program, wanted, self.site).ok()
    }

    fn can_time(&self) -> bool {
        true
    }

    /// If timing fails, as when memory is short, each untimed contest goes to its first alternative, the default.
    fn fastest(&mut self, contests: Vec<Vec<Program>>, limit: usize) -> Vec<usize> {
        let target = self.runtime.machine.target();
        let describe = |ways| self.describe(&Code::for_contest(ways, target, limit)?);
        let contests = Vec::from_iter(contests.into_iter().map(describe));
        let mut open =
            Vec::from_iter(contests.iter().flatten().filter(|own| self.winner(own).is_none()));
        open.sort_by_key(|contest| &contest.description);
        open.dedup_by_key(|contest| &contest.description);
        if !open.is_empty() {
            let _ = observe::unseen(|| self.hold(&open));
        }
        contests
            .iter()
            .map(|own| own.as_ref().and_then(|own| self.winner(own)).unwrap_or(0))
            .collect()
    }
}

impl<'a> Tuner<'a> {
    pub fn new(runtime: &'a Rc<Runtime>, site: Site) -> Self {
        Self { runtime, site }
    }

    fn describe(&self, codes: &[Code]) -> Option<Contest> {
        let codes = codes.iter().map(|code| code.clone().with_kernels(&KernelSet::default()).ok());
        let codes = codes.collect::<Option<Vec<_>>>()?;
        let mut description =
            format!("{} on {:?}\n", env!("CARGO_PKG_VERSION"), self.runtime.machine.name());
        for code in &codes {
            code.program
                .calls()
                .try_for_each(|call| writeln!(description, "{}{:?}", call.stem(), call.args))
                .ok()?;
            description.extend(code.kernels().iter().map(|launch| &*launch.source));
        }
        Some(Contest { codes, description })
    }

    fn entry<'b>(&self, contest: &'b Contest) -> Option<CacheEntry<'b>> {
        let folder = self.runtime.machine.name().and(cache_folder())?;
        Some(CacheEntry::new(&folder.join("tuning"), &contest.description))
    }

    fn winner(&self, contest: &Contest) -> Option<usize> {
        let mut known = self.runtime.winners.borrow_mut();
        if !known.contains_key(&contest.description) {
            let winner = usize::from(*self.entry(contest)?.read()?.0.first()?);
            known.insert(contest.description.clone(), winner);
        }
        known.get(&contest.description).copied()
    }

    fn hold(&self, contests: &[&Contest]) -> Result<()> {
        let (machine, site) = (&self.runtime.machine, self.site);
        let codes = || contests.iter().flat_map(|contest| &contest.codes);
        // Together they compile on all cores.
        machine.loader()(&Code::with_kernels_of(&Vec::from_iter(codes())), site)?;
        let bytes = codes().map(|code| code.plan.bytes).max().unwrap_or(0);
        machine.resize_arena(bytes.max(machine.arena().len()), site)?;
        machine.take_turn(site)?;
        for contest in contests {
            let capture = |code: &Code| {
                let executable =
                    self.runtime.link((code.clone(), machine.loader()(code, site)?), &[])?;
                machine.capture(&Job::new(Rc::new(executable), machine.arena().start, []), site)
            };
            let graphs = contest.codes.iter().map(capture).collect::<Result<Vec<_>>>()?;
            self.randomise(contest.codes.iter().map(|code| code.plan.bytes).max().unwrap_or(0))?;
            let times = machine.time(&graphs, site)?;
            let winner =
                (0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0);
            self.runtime.winners.borrow_mut().insert(contest.description.clone(), winner);
            let _ = self.entry(contest).map(|entry| entry.write(&(vec![winner as u8], Vec::new())));
        }
        Ok(())
    }

    /// Fills the arena with random numbers, since tensor cores are faster on zeros. The `bf16` bits also read as
    /// numbers of ordinary size in `f16` and `f32`.
    fn randomise(&self, bytes: usize) -> Result<()> {
        let (machine, site) = (&self.runtime.machine, self.site);
        let memory = Handle::wrapping(machine.device(), machine.arena().start, bytes, None, site)?;
        let numbers =
            memory.viewed_as(&Form::new(DType::BF16, Layout::contiguous(&[bytes / 2])), site)?;
        let generator = Owned::Generator(GeneratorHandle::new(machine.device(), 0, site)?);
        let args = [
            Owned::Tensor(numbers),
            Owned::Number((-1.0).into()),
            Owned::Number(1.0.into()),
            generator,
        ];
        let _no_capture = exclude_draws();
        call_kernel(find_op("aten::uniform_", site)?, &args, false, site).map(drop)
    }
}
