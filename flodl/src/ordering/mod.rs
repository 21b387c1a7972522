//! Which accesses to memory are ordered, given what streams and the host have waited for.
//!
//! This is the logic of the stream race check, with no CUDA in it. Each stream has a vector clock,
//! and each buffer a list of the accesses that a later one could still race with.

mod region;
#[cfg(test)]
mod tests;

pub use region::Region;

use std::collections::HashMap;

/// For each stream, how many of its operations are known to come before some point.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
    }

    fn follows<L>(&self, past: &Past<L>) -> bool {
        self.0.get(past.stream).is_some_and(|&seen| seen >= past.time)
    }
}

/// An operation's use of part of a buffer.
#[derive(Clone, Debug)]
pub struct Access {
    pub buffer: usize,
    pub region: Region,
    pub writes: bool,
}

/// An access that was allowed, with the caller's label for its operation.
#[derive(Clone, Debug)]
pub struct Past<L> {
    pub access: Access,
    pub stream: usize,
    pub label: L,
    time: u64,
}

/// Streams are numbered from zero.
pub struct Ordering<L> {
    streams: Vec<Clock>,
    /// What the host has seen finish. All that is queued from now on comes after it.
    host: Clock,
    buffers: HashMap<usize, Vec<Past<L>>>,
    /// The number of buffers at which finished accesses are next swept out.
    sweep_at: usize,
}

impl<L: Clone> Ordering<L> {
    pub fn new() -> Self {
        Self { streams: Vec::new(), host: Clock::default(), buffers: HashMap::new(), sweep_at: 0 }
    }

    fn clock(&mut self, stream: usize) -> &mut Clock {
        self.streams.resize_with(self.streams.len().max(stream + 1), Clock::default);
        let clock = &mut self.streams[stream];
        clock.0.resize(clock.0.len().max(stream + 1), 0);
        clock.join(&self.host);
        clock
    }

    /// The point after all that `stream` has been given, as an event records it.
    pub fn now(&mut self, stream: usize) -> Clock {
        self.clock(stream).clone()
    }

    /// Later work on `stream` comes after `moment`.
    pub fn wait(&mut self, stream: usize, moment: &Clock) {
        self.clock(stream).join(moment);
    }

    /// The host has seen the GPU reach `moment`.
    pub fn reach(&mut self, moment: &Clock) {
        self.host.join(moment);
        if self.buffers.len() > self.sweep_at {
            self.buffers.retain(|_, pasts| pasts.iter().any(|past| !self.host.follows(past)));
            self.sweep_at = 2 * self.buffers.len();
        }
    }

    /// The buffer was allocated anew. The allocator answers for its earlier uses.
    pub fn forget(&mut self, buffer: usize) {
        self.buffers.remove(&buffer);
    }

    /// Records an operation's accesses, unless one races. Then nothing changes, and the error has the index of the
    /// racing access and the earlier access that it races with.
    pub fn run(
        &mut self,
        stream: usize,
        label: &L,
        accesses: &[Access],
    ) -> Result<(), (usize, Past<L>)> {
        self.clock(stream);
        let clock = &mut self.streams[stream];
        for (position, access) in accesses.iter().enumerate() {
            let rival = self.buffers.get(&access.buffer).into_iter().flatten().find(|past| {
                (access.writes || past.access.writes)
                    && !clock.follows(past)
                    && access.region.overlaps(&past.access.region)
            });
            if let Some(rival) = rival {
                return Err((position, rival.clone()));
            }
        }
        clock.0[stream] += 1;
        for access in accesses {
            let pasts = self.buffers.entry(access.buffer).or_default();
            // Drops past accesses that are finished, or whose every race would be a race with the new access too.
            pasts.retain(|past| {
                let superseded = clock.follows(past)
                    && (access.writes || !past.access.writes)
                    && access.region.covers(&past.access.region);
                !superseded && !self.host.follows(past)
            });
            pasts.push(Past {
                access: access.clone(),
                stream,
                label: label.clone(),
                time: clock.0[stream],
            });
        }
        Ok(())
    }
}
