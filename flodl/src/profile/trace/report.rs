//! A trace as one HTML page. The figures and tables are plain HTML, and a script draws the timeline.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::analysis::{Figure, short_name};
use super::intervals::nesting;
use super::{Activity, ActivityKind, Trace, TraceComparison, Track, plots};
use crate::text::Table;

/// A table's further rows are folded away.
const ROWS_SHOWN: usize = 10;
/// Operators that are nested deeper are left off the timeline.
const DEEPEST_OP: usize = 3;
/// A table with more columns takes the page's whole width.
const MOST_COLUMNS_BESIDE: usize = 5;

pub(super) fn of_trace(trace: &Trace) -> String {
    let plots = [
        (
            "Roofline",
            "A dot's area is its time. Red is under half the limit.",
            plots::roofline(&trace.costs, &trace.limits),
        ),
        ("Memory in use", "", trace.memory.as_ref().and_then(plots::memory)),
    ];
    let plots = plots.into_iter().filter_map(|(title, hint, svg)| {
        Some(format!("<section><header><h2>{title}</h2><p>{hint}</p></header>{}</section>\n", svg?))
    });
    page(trace, trace.figures(), plots.collect(), &[("Timeline", trace)], trace.tables())
}

pub(super) fn of_comparison(comparison: &TraceComparison<'_>) -> String {
    let &TraceComparison { before, after } = comparison;
    page(
        after,
        comparison.figures(),
        String::new(),
        &[("Before", before), ("After", after)],
        comparison.tables(),
    )
}

fn page(
    trace: &Trace,
    figures: Vec<Figure>,
    plots: String,
    timelines: &[(&str, &Trace)],
    tables: Vec<(&str, Table)>,
) -> String {
    let figure = |Figure { name, value, remark }| {
        let [name, value, remark] = [name, &value, &remark].map(escaped);
        format!("<div class=figure><h2>{name}</h2><strong>{value}</strong><p>{remark}</p></div>\n")
    };
    // In a script element only `<` means anything to HTML.
    let timelines =
        timelines.iter().zip(["timeline", "later-timeline"]).map(|((title, trace), id)| {
            format!(
                include_str!("timeline.html"),
                title = title,
                id = id,
                data = timeline(trace).to_string().replace('<', "\\u003c")
            )
        });
    let (timelines, tables) = (
        String::from_iter(timelines),
        String::from_iter(tables.iter().map(|(title, table)| section(title, table))),
    );
    // The timeline of kernels that were launched one by one says the least.
    let sections = if trace.costs.is_empty() || plots.is_empty() {
        [timelines, plots, tables]
    } else {
        [plots, tables, timelines]
    };
    format!(
        include_str!("report.html"),
        style = include_str!("report.css"),
        script = include_str!("report.js"),
        device = escaped(&trace.device_name),
        figures = String::from_iter(figures.into_iter().map(figure)),
        sections = sections.concat(),
    )
}

pub(super) fn escaped(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    entities.iter().fold(text.to_owned(), |text, (sign, entity)| text.replace(*sign, entity))
}

fn section(title: &str, table: &Table) -> String {
    let class = |is_number| if is_number { " class=number" } else { "" };
    let head = table
        .columns()
        .map(|(heading, is_number)| format!("<th{}>{heading}</th>", class(is_number)));
    let row = |(number, cells): (usize, &Vec<String>)| {
        let cells = cells.iter().zip(table.columns()).enumerate().map(
            |(column, (cell, (_, is_number)))| {
                let cell = escaped(cell);
                match column {
                    0 => format!("<td class=name title=\"{cell}\">{cell}</td>"),
                    _ if column + 1 == table.headings.len() => {
                        format!("<td class=share style=\"--share:{cell}\">{cell}</td>")
                    }
                    _ => format!("<td{}>{cell}</td>", class(is_number)),
                }
            },
        );
        format!(
            "<tr{}>{}</tr>\n",
            if number < ROWS_SHOWN { "" } else { " class=more" },
            String::from_iter(cells)
        )
    };
    let (head, rows) =
        (String::from_iter(head), String::from_iter(table.rows.iter().enumerate().map(row)));
    let unfold = match table.rows.len() {
        count if count > ROWS_SHOWN => format!("<label><input type=checkbox> all {count}</label>"),
        _ => String::new(),
    };
    let width = if table.headings.len() > MOST_COLUMNS_BESIDE { " class=wide" } else { "" };
    format!(
        "<section{width}><header><h2>{title}</h2>{unfold}</header><table><thead><tr>{head}</tr></thead><tbody>\n{rows}</tbody></table></section>\n"
    )
}

/// Tracks of rows of bars. A bar is a start and a length in nanoseconds, and the place of its label.
fn timeline(trace: &Trace) -> Value {
    let mut tracks = BTreeMap::<_, Vec<&Activity>>::new();
    for activity in
        trace.activities.iter().filter(|activity| activity.kind != ActivityKind::CudaCall)
    {
        tracks.entry(activity.track()).or_default().push(activity);
    }
    let (mut labels, mut places) = (Vec::new(), HashMap::new());
    let mut bar = |activity: &Activity| {
        let Activity { kind, name, location, origin, start, duration, .. } = activity;
        let line = origin.as_ref().map(ToString::to_string).or(location.map(ToString::to_string));
        let place = *places.entry((*kind, name.clone(), line.clone())).or_insert_with(|| {
            let name = if activity.is_gpu_work() { short_name(name) } else { name.clone() };
            labels.push(json!({ "kind": format!("{kind:?}"), "name": name, "line": line }));
            labels.len() - 1
        });
        json!([start.as_nanos() as u64, duration.as_nanos() as u64, place])
    };
    let mut drawn = Vec::new();
    for ((Track { kind, is_on_gpu, .. }, title), activities) in tracks {
        let mut rows = Vec::<Vec<Value>>::new();
        nesting(
            activities.iter().map(|activity| activity.start..activity.end()),
            |place, around| {
                // A kernel may start just before the last one of its stream ends.
                let depth = if kind == ActivityKind::Kernel { 0 } else { around.len() };
                if kind != ActivityKind::Op || depth < DEEPEST_OP {
                    rows.resize_with(rows.len().max(depth + 1), Vec::new);
                    rows[depth].push(bar(activities[place]));
                }
            },
        );
        drawn.push(json!({ "title": title, "onGpu": is_on_gpu, "rows": rows }));
    }
    json!({ "duration": trace.duration.as_nanos() as u64, "labels": labels, "tracks": drawn })
}
