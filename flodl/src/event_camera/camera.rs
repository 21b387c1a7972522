//! From frame to frame, and finding room for an unknown number of events.

use std::fmt;

use flodl::{DType, Device, Error, ErrorKind, Result, Tensor};

use super::cpu::Cpu;
use super::draws::Key;
use super::gpu::Gpu;
use super::sensor::{Interval, Layout, Pass, Sensor};
use super::{Events, Settings};
use crate::require::require;

const OP: &str = "EventCamera::see";
/// A larger sensor is surely a mistake.
const MOST_PIXELS: usize = 1 << 28;

/// A simulated sensor, which is shown a video frame by frame.
pub struct EventCamera {
    shape: [usize; 2],
    settings: Settings,
    device: Device,
    /// That of the last frame.
    time: Option<i64>,
    stats: CameraStats,
    retina: Box<dyn Retina>,
}

/// What a camera has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CameraStats {
    /// The frames that it has seen.
    pub frames: u64,
    /// The events that it has given.
    pub events: u64,
    /// Passes that were made again with more room.
    pub retries: u64,
    /// Ranges of sub-steps that were halved.
    pub splits: u64,
    /// The events that the next pass has room for.
    pub capacity: usize,
}

impl EventCamera {
    /// A sensor of `[height, width]` pixels.
    #[track_caller]
    pub fn new(shape: [usize; 2], settings: Settings, device: Device) -> Result<Self> {
        const OP: &str = "EventCamera::new";
        settings.check(OP)?;
        let pixels = shape[0].saturating_mul(shape[1]);
        require!(
            (1..=MOST_PIXELS).contains(&pixels),
            OP,
            Shape,
            "{shape:?} is not 1 to {MOST_PIXELS} pixels"
        );
        let retina: Box<dyn Retina> = match device.is_cuda() {
            true => Box::new(Exposed { sensor: Gpu::new(pixels, &settings, device)?, last: None }),
            false => Box::new(Exposed { sensor: Cpu::new(pixels, &settings), last: None }),
        };
        let capacity = settings.first_capacity.unwrap_or(pixels).min(settings.most_capacity);
        Ok(Self {
            shape,
            settings,
            device,
            time: None,
            stats: CameraStats { capacity, ..Default::default() },
            retina,
        })
    }

    /// Takes the frame at `time_us`, and gives the events since the one before, on the camera's device. The
    /// first frame gives none, and an error leaves the camera as it was.
    ///
    /// A frame is `[height, width]` or `[height, width, 3]`, in sRGB, on any device: `u8`, or floating-point
    /// from 0 to 1.
    #[track_caller]
    pub fn see(&mut self, frame: &Tensor, time_us: i64) -> Result<Events> {
        let (shape, dtype, [height, width]) = (frame.shape(), frame.dtype(), self.shape);
        require!(
            shape == self.shape || shape == [height, width, 3],
            OP,
            Shape,
            "expected a frame of [{height}, {width}] or [{height}, {width}, 3]; got {shape:?}"
        );
        require!(
            dtype == DType::U8 || dtype.is_floating_point(),
            OP,
            DType,
            "expected u8, or floating-point values; got {dtype}"
        );
        let (start, layout) = (self.time.unwrap_or(time_us), Layout::new(height, width));
        let (duration, longest) = (time_us.saturating_sub(start), layout.longest_interval());
        require!(
            self.time.is_none() || (1..=longest).contains(&duration),
            OP,
            InvalidArgument,
            "a frame at {time_us} µs follows one at {start} µs; time must go forward, by at most {longest} µs"
        );

        let values = frame.detach()?.to(self.device)?.reshape(&[height * width, flodl::INFER])?;
        let values = if dtype == DType::U8 { values } else { values.to_dtype(DType::F32)? };
        let (key, mut stats) = (Key::of_frame(self.settings.seed, self.stats.frames), self.stats);
        let interval = Interval { settings: &self.settings, key, duration, steps: 1, layout };
        let events = self.retina.see(&values, interval, &mut stats, &|packed| {
            Events::unpack(packed, start, layout, self.shape)
        })?;
        let invalid = Error::new(
            ErrorKind::InvalidArgument,
            OP,
            "the frame has NaN, or a value that is not from 0 to 1",
        );
        let events = events.ok_or(invalid)?;
        self.time = Some(time_us);
        self.stats = CameraStats {
            frames: stats.frames + 1,
            events: stats.events + events.len() as u64,
            ..stats
        };
        Ok(events)
    }

    /// What it has done so far.
    pub fn stats(&self) -> CameraStats {
        self.stats
    }
}

impl fmt::Debug for EventCamera {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, device, stats, .. } = self;
        let mut fields = f.debug_struct("EventCamera");
        fields
            .field("shape", shape)
            .field("device", device)
            .field("stats", stats)
            .finish_non_exhaustive()
    }
}

/// A sensor of either kind, with its state.
trait Retina {
    /// None for a frame with an invalid value. The state moves on only once all has worked.
    fn see(
        &mut self,
        values: &Tensor,
        interval: Interval<'_>,
        stats: &mut CameraStats,
        unpack: &dyn Fn(&Tensor) -> Result<Events>,
    ) -> Result<Option<Events>>;
}

struct Exposed<S: Sensor> {
    sensor: S,
    last: Option<(S::Frame, S::State)>,
}

impl<S: Sensor> Retina for Exposed<S> {
    fn see(
        &mut self,
        values: &Tensor,
        interval: Interval<'_>,
        stats: &mut CameraStats,
        unpack: &dyn Fn(&Tensor) -> Result<Events>,
    ) -> Result<Option<Events>> {
        let Some((frame, change)) =
            self.sensor.expose(values, self.last.as_ref().map(|last| &last.0))?
        else {
            return Ok(None);
        };
        let (packed, state) = match &self.last {
            None => (
                Tensor::zeros(&[0], values.options().dtype(DType::I64))?,
                self.sensor.settle(&frame)?,
            ),
            Some((before, state)) => {
                let interval =
                    Interval { steps: interval.settings.sub_steps_for(change), ..interval };
                sense_all(&self.sensor, interval, [before, &frame], state, stats)?
            }
        };
        let events = unpack(&packed)?;
        self.last = Some((frame, state));
        Ok(Some(events))
    }
}

/// A pass with too little room is made again from the same state: with more room or, at the limit, for half
/// of its sub-steps.
fn sense_all<S: Sensor>(
    sensor: &S,
    interval: Interval<'_>,
    frames: [&S::Frame; 2],
    state: &S::State,
    stats: &mut CameraStats,
) -> Result<(Tensor, S::State)> {
    let limit = interval.settings.most_capacity;
    let (mut found, mut advanced, mut needed) = (Vec::new(), None, 0);
    // The sub-steps are done up to `start`, and those from there go to each of `ends` in turn, last first.
    let (mut start, mut ends) = (0, vec![interval.steps]);
    loop {
        let (state, end) = (advanced.as_ref().unwrap_or(state), ends[ends.len() - 1]);
        match sensor.sense(interval, frames, state, start..end, stats.capacity)? {
            Pass { wanted, outcome: Some((events, state)) } => {
                (start, needed) = (end, needed.max(wanted));
                ends.pop();
                if ends.is_empty() {
                    stats.capacity = needed.saturating_mul(2).min(limit);
                    found.push(events);
                    let events =
                        if found.len() == 1 { found.remove(0) } else { Tensor::cat(&found, 0)? };
                    return Ok((events, state));
                }
                // A copy, so that the rest of its buffer is free for the next pass.
                found.push(events.copy()?);
                advanced = Some(state);
            }
            Pass { wanted, .. } if wanted <= limit || end - start == 1 => {
                // The CPU's lists grow on their own, and would abort where this is an error.
                let room = Vec::<i64>::new().try_reserve(wanted.saturating_mul(2));
                require!(room.is_ok(), OP, OutOfMemory, "there is no room for {wanted} events");
                (stats.capacity, stats.retries) = (wanted, stats.retries + 1);
            }
            Pass { .. } => {
                ends.push(start.midpoint(end));
                (stats.capacity, stats.splits) = (limit, stats.splits + 1);
            }
        }
    }
}
