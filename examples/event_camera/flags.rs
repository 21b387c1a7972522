//! The sensor's settings on the command line.

use flodl::event_camera::{Settings, SubSteps, Timing};

#[derive(clap::Args)]
pub struct Flags {
    /// Starts from a sensor with no mismatch, refractory period, cutoff, leak or noise, and one sub-step
    #[arg(long)]
    ideal: bool,
    /// How an event gets its time
    #[arg(long, value_parser = ["exact", "eventcv"], default_value = "exact")]
    timing: String,
    /// The rise in log brightness that gives an ON event [default: 0.2]
    #[arg(long, value_name = "CONTRAST")]
    on_threshold: Option<f32>,
    /// The fall that gives an OFF event [default: 0.2]
    #[arg(long, value_name = "CONTRAST")]
    off_threshold: Option<f32>,
    /// The standard deviation of the thresholds between pixels [default: 0.03]
    #[arg(long, value_name = "CONTRAST")]
    mismatch: Option<f32>,
    /// The time after an event in which a pixel's next is dropped [default: 100]
    #[arg(long, value_name = "MICROSECONDS")]
    refractory_us: Option<u32>,
    /// The bandwidth of a white pixel, or 0 for no limit [default: 200]
    #[arg(long, value_name = "HZ")]
    cutoff_hz: Option<f32>,
    /// The rate of leak events [default: 1]
    #[arg(long, value_name = "HZ")]
    leak_hz: Option<f32>,
    /// The rate of noise events in a black pixel [default: 10]
    #[arg(long, value_name = "HZ")]
    shot_noise_hz: Option<f32>,
    /// Steps between two frames: a number, or `adaptive` for as many as they need, up to 64 [default: adaptive]
    #[arg(long, value_name = "STEPS", value_parser = parse_sub_steps)]
    sub_steps: Option<SubSteps>,
    /// Decides the mismatch and the noise
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn parse_sub_steps(text: &str) -> Result<SubSteps, &'static str> {
    match text {
        "adaptive" => Ok(Settings::default().sub_steps),
        _ => text.parse().map(SubSteps::Fixed).map_err(|_| "expected a number, or `adaptive`"),
    }
}

impl Flags {
    pub fn settings(&self) -> Settings {
        let base = if self.ideal { Settings::ideal() } else { Settings::default() };
        base.timing(if self.timing == "eventcv" { Timing::Eventcv } else { Timing::Exact })
            .on_threshold(self.on_threshold.unwrap_or(base.on_threshold))
            .off_threshold(self.off_threshold.unwrap_or(base.off_threshold))
            .mismatch(self.mismatch.unwrap_or(base.mismatch))
            .refractory_us(self.refractory_us.unwrap_or(base.refractory_us))
            .cutoff_hz(self.cutoff_hz.unwrap_or(base.cutoff_hz))
            .leak_hz(self.leak_hz.unwrap_or(base.leak_hz))
            .shot_noise_hz(self.shot_noise_hz.unwrap_or(base.shot_noise_hz))
            .sub_steps(self.sub_steps.unwrap_or(base.sub_steps))
            .seed(self.seed)
    }
}
