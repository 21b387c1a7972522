//! Numbers and tables for people to read.

use std::fmt;
use std::time::Duration;

/// With a comma between thousands.
pub(crate) fn grouped(number: usize) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Three digits and one of `units`, each of which is `ratio` times the last.
fn scaled(mut value: f64, ratio: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / ratio, unit + 1);
    }
    let decimals = [99.95, 9.995].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$} {}", units[unit])
}

pub(crate) fn time(duration: Duration) -> String {
    scaled(duration.as_secs_f64() * 1e6, 1e3, &["µs", "ms", "s"])
}

pub(crate) fn size(bytes: usize) -> String {
    scaled(bytes as f64 / 1024.0, 1024.0, &["KiB", "MiB", "GiB"])
}

/// Such as `1.50 GB`, for the unit `B`.
pub(crate) fn amount(count: f64, unit: &str) -> String {
    format!("{}{unit}", scaled(count, 1e3, &["", "k", "M", "G", "T", "P"]))
}

pub(crate) fn rate(per_second: f64, unit: &str) -> String {
    format!("{}/s", amount(per_second, unit))
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// A user's text, which must not move a terminal's cursor.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// From `alloc::vec::Vec<net::Block>` to `Vec<Block>`.
pub(crate) fn without_paths(type_name: &str) -> String {
    let pieces = type_name.split_inclusive(['<', '(', '[', ' ', '&']);
    pieces.filter_map(|piece| piece.rsplit("::").next()).collect()
}

/// Rows under headings. A heading that starts with `>` is that of numbers, which line up at the
/// right.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub headings: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Each heading, and whether it is that of numbers.
    pub fn columns(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.headings
            .iter()
            .map(|heading| (heading.trim_start_matches('>'), heading.starts_with('>')))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const WIDEST: usize = 100;
        let shown = |cell: &str| match printable(cell) {
            cell if cell.chars().count() <= WIDEST => cell,
            cell => cell.chars().take(WIDEST - 1).chain(['…']).collect(),
        };
        let mut lines = vec![Vec::from_iter(self.columns().map(|(heading, _)| heading.to_owned()))];
        lines.extend(self.rows.iter().map(|row| row.iter().map(|cell| shown(cell)).collect()));
        let width =
            |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.headings.len()).map(width).collect();
        for (number, line) in lines.iter().enumerate() {
            let cells =
                line.iter().zip(&widths).zip(self.columns()).map(|((cell, &width), (_, right))| {
                    if right { format!("{cell:>width$}") } else { format!("{cell:width$}") }
                });
            let start = if number == 0 { "" } else { "\n" };
            write!(f, "{start}{}", Vec::from_iter(cells).join("  ").trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_the_unit_that_suits_them() {
        let times = [40, 1_234, 99_960, 999_600, 12_000_000_000_000]
            .map(|ns| time(Duration::from_nanos(ns)));
        assert_eq!(times, ["0.04 µs", "1.23 µs", "100 µs", "1.00 ms", "12000 s"]);
        assert_eq!([size(3 << 29), rate(2.5e12, "B")], ["1.50 GiB", "2.50 TB/s"]);
    }
}
