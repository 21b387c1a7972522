//! The spans of a compiled step, whose replays run none of its code.

use std::cell::RefCell;
use std::rc::Rc;

use super::queue::{self, Bounds, Stamp};
use super::{OPEN, Path, open_path};
use crate::error::{Result, Site};
use crate::on_drop::OnDrop;
use crate::raw::cuda::{EventHandle, StreamId, mark_capture};

/// A span's path from the step inwards, and its first and last marks.
type Marked = (Path, usize, usize);

thread_local! {
    static MARKED: RefCell<Vec<Marked>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn span<T>(first: usize, site: Site, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = body()?;
    let marked = mark_capture(site)?.map(|last| (open_path(), first, last));
    MARKED.with_borrow_mut(|all| all.extend(marked));
    Ok(result)
}

pub(crate) struct CapturedSpans {
    spans: Vec<Marked>,
    /// The graph refers to the events of its latest timed replay.
    latest: Vec<Rc<Stamp>>,
}

impl CapturedSpans {
    /// The spans in `body`, which is being captured.
    pub fn collect<R>(body: impl FnOnce() -> Result<R>) -> Result<(Self, R)> {
        // Each replay may be inside other spans.
        let mut around = OPEN.take();
        let _back = OnDrop(|| OPEN.set(std::mem::take(&mut around)));
        MARKED.take();
        let result = body()?;
        Ok((Self { spans: MARKED.take(), latest: Vec::new() }, result))
    }

    /// For another graph of the same step, in which the marks have these numbers.
    pub fn renumber(&mut self, marks: &[usize]) {
        for (_, first, last) in &mut self.spans {
            (*first, *last) = (marks[*first], marks[*last]);
        }
    }

    /// Calls `launch`, with an event for each of the graph's marks if the spans are being timed.
    pub fn replay(
        &mut self,
        marks: usize,
        stream: StreamId,
        site: Site,
        launch: impl FnOnce(&[&EventHandle]) -> Result<()>,
    ) -> Result<()> {
        if self.spans.is_empty() || !queue::has_listeners() {
            return launch(&[]);
        }
        let timed = queue::gpu_with_room(self.spans.len(), site)? == Some(stream.gpu());
        let stamps =
            (0..if timed { marks } else { 0 }).map(|_| Stamp::unrecorded(stream.gpu(), site));
        let stamps = stamps.collect::<Result<Vec<_>>>()?;
        launch(&Vec::from_iter(stamps.iter().map(|stamp| stamp.event())))?;
        for (path, first, last) in &self.spans {
            let bounds = timed.then(|| Bounds {
                stream,
                first: stamps[*first].clone(),
                last: stamps[*last].clone(),
            });
            queue::push(
                queue::listeners(),
                [&open_path(), &path[..]].concat(),
                None,
                bounds,
                site,
            )?;
        }
        if timed {
            self.latest = stamps;
        }
        Ok(())
    }
}
