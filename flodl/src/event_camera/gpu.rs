//! The sensor as kernels. Its state stays on the GPU, and each pass reads back one count.

#![allow(unsafe_code)]

use std::ops::Range;

use flodl::cuda::{Grid, Kernel, KernelBuilder};
use flodl::{DType, Device, Result, Tensor};

use super::draws::{Key, NOISE_TIMES};
use super::light::LINEAR;
use super::sensor::{Interval, MOST_CROSSINGS, Pass, Sensor};
use super::{Settings, Timing};

const KERNELS: [&str; 4] = ["draw_thresholds", "expose<uint8_t>", "expose<float>", "sense"];

pub(super) struct Gpu {
    /// `[pixels, 2]`, OFF and ON.
    thresholds: Tensor,
    table: Tensor,
    expose_bytes: Kernel,
    expose_floats: Kernel,
    sense: Kernel,
}

pub(super) struct State {
    /// `[pixels, 2]`, the filter and the reference.
    memories: Tensor,
    last_events: Tensor,
}

fn kernel(name: &str) -> KernelBuilder {
    Kernel::builder(include_str!("sensor.cu"), name)
        .option("--fmad=false")
        .option(format!("-DMOST_CROSSINGS={MOST_CROSSINGS:?}f"))
        .option(format!("-DNOISE_TIMES={NOISE_TIMES}"))
}

impl Gpu {
    pub fn new(pixels: usize, settings: &Settings, device: Device) -> Result<Self> {
        let [draw, expose_bytes, expose_floats, sense] =
            KERNELS.map(|name| kernel(name).build(device));
        let draw = draw?;
        let Settings { off_threshold, on_threshold, mismatch, seed, .. } = *settings;
        // SAFETY: the kernel fills in a pair for each pixel.
        let thresholds = unsafe {
            let (pairs, key) =
                (Tensor::empty(&[pixels, 2], device.into())?, Key::of_frame(seed, 0));
            draw.launch(
                Grid::over(pixels),
                &[&pairs, &pixels, &key.0, &off_threshold, &on_threshold, &mismatch],
            )?;
            pairs
        };
        Ok(Self {
            thresholds,
            table: Tensor::from_slice(&*LINEAR, &[LINEAR.len()])?.to(device)?,
            expose_bytes: expose_bytes?,
            expose_floats: expose_floats?,
            sense: sense?,
        })
    }
}

impl Sensor for Gpu {
    /// `[pixels, 2]`, the luma and the level.
    type Frame = Tensor;
    type State = State;

    fn expose(&self, values: &Tensor, before: Option<&Tensor>) -> Result<Option<(Tensor, f32)>> {
        let (Self { thresholds, table, .. }, [pixels, channels]) = (self, values.dims()?);
        let kernel =
            if values.dtype() == DType::U8 { &self.expose_bytes } else { &self.expose_floats };
        let (values, summary) = (values.contiguous()?, Tensor::zeros(&[2], table.options())?);
        // SAFETY: the camera gives a value or three for each pixel, and the kernel fills the frame.
        let frame = unsafe {
            let frame = Tensor::empty(&[pixels, 2], table.options())?;
            kernel.launch(
                Grid::over(pixels),
                &[&values, table, thresholds, &before, &frame, &summary, &pixels, &channels],
            )?;
            frame
        };
        let summary = summary.to_vec::<f32>()?;
        Ok((summary[1] == 0.0).then_some((frame, summary[0])))
    }

    fn settle(&self, frame: &Tensor) -> Result<State> {
        let last_events = Tensor::zeros(&[frame.size(0)?], frame.options().dtype(DType::I64))?;
        Ok(State { memories: frame.narrow(1, 1, 1)?.repeat(&[1, 2])?, last_events })
    }

    fn sense(
        &self,
        interval: Interval<'_>,
        [old, new]: [&Tensor; 2],
        state: &State,
        steps: Range<u32>,
        capacity: usize,
    ) -> Result<Pass<State>> {
        let Interval { settings, key, duration, layout, .. } = interval;
        let (pixels, whole) = (state.last_events.numel(), state.last_events.options());
        let wanted = Tensor::zeros(&[], whole)?;
        // SAFETY: all but `events` have an entry for each pixel, and the kernel fills the new state. It
        // writes events only within the capacity, and only those that it wrote are passed on.
        let (events, next) = unsafe {
            let memories = Tensor::empty(&[pixels, 2], old.options())?;
            let (last_events, events) =
                (Tensor::empty(&[pixels], whole)?, Tensor::empty(&[capacity], whole)?);
            #[rustfmt::skip]
            self.sense.launch(Grid::over(pixels), &[
                &self.thresholds, old, new, &state.memories, &state.last_events,
                &memories, &last_events, &events, &wanted, &capacity,
                &pixels, &layout.width, &layout.y_shift, &layout.time_shift,
                &key.0, &duration, &interval.steps, &steps.start, &steps.end,
                &settings.refractory_us, &settings.cutoff_hz, &settings.leak_hz, &settings.shot_noise_hz,
                &(settings.timing == Timing::Exact),
            ])?;
            (events, State { memories, last_events })
        };
        let wanted = wanted.item::<i64>()? as usize;
        let events = (wanted <= capacity).then(|| events.narrow(0, 0, wanted)).transpose()?;
        Ok(Pass { wanted, outcome: events.map(|events| (events, next)) })
    }
}

#[cfg(feature = "cuda")]
#[test]
fn every_kernel_compiles() -> Result<()> {
    KERNELS.into_iter().try_for_each(|name| kernel(name).check((9, 0)))
}
