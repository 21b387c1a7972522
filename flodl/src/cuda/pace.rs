//! How often the poller queries a stream's events.
//!
//! A query costs up to 45 µs of a core, so polling backs off as a wait grows: the wait ends at most 2% or 2 ms late. A
//! stream's waits tend to be equally long, so polling speeds up again as a wait nears the length of the previous one.
//! While the lengths do repeat, there are few queries before that point.
//!
//! A thread that has slept for long takes over 100 µs to wake. So when a long wait repeats, its task is woken just
//! before the expected end, and polls the event itself from there.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// The sleep between queries is at most the time waited so far, divided by this.
const AGE_SHARE: u32 = 48;
/// Replaces `AGE_SHARE` while a wait is shorter than a previous long wait, since it will likely be long too.
const AGE_SHARE_AFTER_LONG_WAIT: u32 = 2;
/// The sleep is also at most the time to or since the expected end of the wait, divided by this.
const DISTANCE_SHARE: u32 = 4;
/// A wait repeats the previous one if their lengths differ by less than its own length divided by this.
const LIKENESS: u32 = 16;

/// A task polls its event itself from this long before the expected end until this long after it.
const LEAD: Duration = Duration::from_micros(400);
/// The shortest wait for which a task is woken early. Below it, threads wake fast and polling would cost too much.
const LONG_WAIT: Duration = Duration::from_millis(20);

/// The polling state of each stream, keyed by the stream's address.
pub(super) struct Paces(BTreeMap<usize, Pace>);

struct Pace {
    /// When the wait for the stream's next event began.
    since: Instant,
    last_wait: Duration,
    /// Whether `last_wait` was about as long as the wait before it.
    repeats: bool,
}

impl Paces {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn begin(&mut self, stream: usize, now: Instant) {
        self.0
            .entry(stream)
            .or_insert(Pace { since: now, last_wait: Duration::ZERO, repeats: false })
            .since = now;
    }

    /// An event has finished, and the wait for the stream's next one begins. Those that finish together count as one.
    pub fn finish(&mut self, stream: usize, now: Instant) {
        if let Some(pace) = self.0.get_mut(&stream).filter(|pace| now - pace.since >= SHORTEST_NAP)
        {
            let last_wait = now - pace.since;
            let repeats = last_wait.abs_diff(pace.last_wait) < last_wait / LIKENESS;
            *pace = Pace { since: now, last_wait, repeats };
        }
    }

    /// Whether a long wait that repeats is about to end.
    pub fn is_imminent(&self, stream: usize, now: Instant) -> bool {
        self.0.get(&stream).is_some_and(|pace| {
            pace.has_lead() && pace.last_wait.abs_diff(now - pace.since) <= LEAD
        })
    }

    pub fn nap(&self, stream: usize, now: Instant) -> Duration {
        let nap = self.0.get(&stream).map_or(SHORTEST_NAP, |pace| pace.nap(now - pace.since));
        nap.clamp(SHORTEST_NAP, LONGEST_NAP)
    }
}

impl Pace {
    fn has_lead(&self) -> bool {
        self.repeats && self.last_wait >= LONG_WAIT
    }

    fn nap(&self, age: Duration) -> Duration {
        let near_end = self.last_wait.abs_diff(age) / DISTANCE_SHARE;
        match self.last_wait.checked_sub(age) {
            Some(left) if self.has_lead() && left > LEAD => left - LEAD,
            Some(left) if self.has_lead() => left + LEAD / 2,
            Some(_) if self.repeats => near_end,
            Some(_) if self.last_wait >= LONG_WAIT => near_end.min(age / AGE_SHARE_AFTER_LONG_WAIT),
            _ => near_end.min(age / AGE_SHARE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of looks, and how late the last is.
    fn wait(paces: &mut Paces, length: Duration) -> (usize, Duration) {
        let start = Instant::now();
        paces.begin(0, start);
        let (mut looks, mut now) = (0, start);
        while now < start + length {
            // The task's own looks cost no wake-up.
            let is_own = paces.is_imminent(0, now);
            looks += usize::from(!is_own);
            now += if is_own { Duration::from_micros(1) } else { paces.nap(0, now) };
        }
        paces.finish(0, now);
        (looks, now - (start + length))
    }

    #[test]
    fn long_waits_of_any_lengths_take_few_looks_after_the_first() {
        let mut paces = Paces::new();
        wait(&mut paces, Duration::from_secs(1));
        let (looks, late) = wait(&mut paces, Duration::from_millis(100));
        assert!(looks < 70 && late <= LONGEST_NAP, "{looks}, {late:?}");
        let short = Duration::from_micros(200);
        assert!(wait(&mut paces, short).1 <= short / 2);
    }

    #[test]
    fn a_long_wait_takes_few_looks_and_a_repeated_one_ends_promptly() {
        for length in [300, 2_000, 100_000, 3_000_000].map(Duration::from_micros) {
            let mut paces = Paces::new();
            let (looks, late) = wait(&mut paces, length);
            assert!(late <= (length / AGE_SHARE).clamp(SHORTEST_NAP, LONGEST_NAP), "{late:?}");
            assert!(looks < 300 + length.as_millis() as usize / 2, "{looks}");
            (0..4).for_each(|_| _ = wait(&mut paces, length));
            let (looks, late) = wait(&mut paces, length);
            assert!(
                late <= 2 * SHORTEST_NAP && looks < 40 + length.as_millis() as usize / 2,
                "{late:?}, {looks}"
            );
            assert!(length < LONG_WAIT || late <= Duration::from_micros(1), "{late:?}");
            assert!(wait(&mut paces, length / 10).1 <= (length / DISTANCE_SHARE).min(LONGEST_NAP));
        }
    }
}
