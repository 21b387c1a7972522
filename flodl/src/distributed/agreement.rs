//! Before each collective, the ranks exchange a description of the call (a note) over Gloo, and compare them.
//!
//! An eager call waits for the comparison. A replay only sends its notes, which are compared before the next call.

use std::rc::Rc;

use super::links::Links;
use crate::error::{Error, Result, Site, ensure};
use crate::raw::observe::{self, Event, ReplayHook};

/// The bytes of a note: a number, the checksum of the call's description, and as much of the description as fits. The
/// last byte says whether the rank has launched the collective already.
const NOTE: usize = 256;

impl Links {
    /// Checks that all ranks are about to do `what`, and returns each rank's `number`. While a step is being recorded,
    /// the check is deferred to each run of the step, and the result is empty.
    pub fn agree(
        self: &Rc<Self>,
        what: String,
        number: u64,
        on_nccl: bool,
        site: Site,
    ) -> Result<Vec<u64>> {
        let agreement = Rc::new(Agreement { links: self.clone(), what, number, site });
        let hook: Rc<dyn ReplayHook> = agreement.clone();
        let on_host = Event::HostWork("uses Gloo, which runs on the host");
        observe::report(site, if on_nccl { Event::ReplayHook(&hook) } else { on_host })?;
        if observe::is_deferring() || self.monitor.is_none() {
            Ok(Vec::new())
        } else {
            agreement.reach()
        }
    }

    /// Compares the notes of earlier replays, and fails if the group has ended. The replays' collectives are already
    /// launched, so a mismatch ends the group.
    pub fn catch_up(&self, site: Site) -> Result<()> {
        let unread = self.origin.unread.take();
        let read = |pending| compare(&self.finish(pending, site)?.to_vec()?, site).map(drop);
        self.check_alive(site)?;
        observe::unseen(|| unread.into_iter().try_for_each(read))
            .inspect_err(|error| self.give_up(error.message()))
    }
}

/// Each rank's number, if the notes describe the same call.
fn compare(notes: &[u8], site: Site) -> Result<Vec<u64>> {
    let notes =
        Vec::from_iter(notes.chunks(NOTE).filter_map(|note| note[..NOTE - 1].split_first_chunk()));
    let text = |rank: usize| String::from_utf8_lossy(&notes[rank].1[4..]).replace('\0', "");
    let other = notes.iter().position(|(_, description)| *description != notes[0].1).unwrap_or(0);
    ensure!(
        other == 0,
        site,
        Distributed,
        "the ranks disagree: rank 0 calls {}, and rank {other} calls {}",
        text(0),
        text(other)
    );
    Ok(notes.iter().map(|(number, _)| u64::from_le_bytes(**number)).collect())
}

struct Agreement {
    links: Rc<Links>,
    what: String,
    number: u64,
    site: Site,
}

impl Agreement {
    fn note(&self, is_launched: bool) -> Vec<u8> {
        let (mut sum, what) = (flate2::Crc::new(), self.what.as_bytes());
        sum.update(what);
        let mut note = [&self.number.to_le_bytes()[..], &sum.sum().to_le_bytes(), what].concat();
        note.resize(NOTE - 1, 0);
        note.push(is_launched.into());
        note
    }

    fn reach(&self) -> Result<Vec<u64>> {
        self.check()?;
        let notes = observe::unseen(|| self.links.gather_bytes(&self.note(false), self.site))?;
        compare(&notes, self.site).inspect_err(|error| {
            if notes.chunks(NOTE).any(|note| note[NOTE - 1] == 1) {
                self.abandon(error);
            }
        })
    }
}

impl ReplayHook for Agreement {
    fn name(&self) -> &str {
        &self.what
    }

    fn check(&self) -> Result<()> {
        self.links.catch_up(self.site)
    }

    fn run(&self) -> Result<()> {
        if self.links.monitor.is_none() {
            return Ok(());
        }
        self.reach().map(drop).inspect_err(|error| self.abandon(error))
    }

    fn start(&self) -> Result<()> {
        if self.links.monitor.is_some() {
            let sent = observe::unseen(|| self.links.send_bytes(&self.note(true), self.site))?;
            self.links.origin.unread.borrow_mut().push(sent);
        }
        Ok(())
    }

    fn abandon(&self, error: &Error) {
        self.links.give_up(error.message());
    }
}
