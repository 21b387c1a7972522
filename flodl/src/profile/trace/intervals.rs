//! Stretches of time that may overlap.

use std::ops::Range;
use std::time::Duration;

/// The time covered by at least one interval. The intervals must be sorted by start.
pub(super) fn covered(intervals: impl Iterator<Item = Range<Duration>>) -> Duration {
    let (mut total, mut reached) = (Duration::ZERO, Duration::ZERO);
    for Range { start, end } in intervals {
        total += end.saturating_sub(start.max(reached));
        reached = reached.max(end);
    }
    total
}

/// Visits each interval with the indices of the intervals that enclose it. The intervals must be sorted by start, and
/// the longer first.
pub(super) fn nesting(
    intervals: impl Iterator<Item = Range<Duration>>,
    mut visit: impl FnMut(usize, &[usize]),
) {
    let (mut places, mut ends) = (Vec::new(), Vec::new());
    for (place, Range { start, end }) in intervals.enumerate() {
        while ends.pop_if(|end| *end <= start).is_some() {
            places.pop();
        }
        visit(place, &places);
        places.push(place);
        ends.push(end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(intervals: &[Range<u64>]) -> impl Iterator<Item = Range<Duration>> {
        intervals
            .iter()
            .map(|range| Duration::from_secs(range.start)..Duration::from_secs(range.end))
    }

    #[test]
    fn overlapping_time_counts_once() {
        assert_eq!(
            covered(seconds(&[1..10, 2..3, 9..12, 20..21, 20..20])),
            Duration::from_secs(12)
        );
    }

    #[test]
    fn an_interval_that_starts_as_another_ends_is_not_inside_it() {
        let mut found = Vec::new();
        nesting(seconds(&[0..10, 0..4, 1..2, 4..10, 10..11]), |_, around| {
            found.push(around.to_vec())
        });
        assert_eq!(found, [vec![], vec![0], vec![0, 1], vec![0], vec![]]);
    }
}
