//! What kind of sensor it is.

use flodl::Result;

use crate::require::require;
use crate::setters::setters;

/// More would be finer than the events' clock between any two frames of a video.
const MOST_SUB_STEPS: u32 = 1 << 20;

/// How an event gets its time within a sub-step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// When the difference, moving linearly from where the last sub-step left it, crosses the threshold.
    #[default]
    Exact,
    /// As in the `eventcv` package: as if the difference started from zero. The times then shift with
    /// the number of sub-steps.
    Eventcv,
}

/// Into how many steps the time between two frames is cut.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum SubSteps {
    /// This many.
    Fixed(u32),
    /// Enough that no pixel's level changes by more than `budget` ON thresholds in one.
    Adaptive {
        /// The events of one pixel in one sub-step.
        budget: f32,
        /// The limit on the sub-steps.
        most: u32,
    },
}

/// The settings of an [`EventCamera`](super::EventCamera). The defaults are those of a real sensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The rise in log brightness that gives an ON event; 0.2 unless set.
    pub on_threshold: f32,
    /// The fall that gives an OFF event; 0.2 unless set.
    pub off_threshold: f32,
    /// The standard deviation of the thresholds between pixels; 0.03 unless set.
    pub mismatch: f32,
    /// The microseconds after an event in which a pixel's next is dropped; 100 unless set.
    pub refractory_us: u32,
    /// The bandwidth of a white pixel, or zero for no limit; 200 unless set.
    pub cutoff_hz: f32,
    /// The rate of ON events in a still scene; 1 unless set.
    pub leak_hz: f32,
    /// The rate of noise events in a black pixel; 10 unless set.
    pub shot_noise_hz: f32,
    /// Adaptive, with a budget of 1 and at most 64, unless set.
    pub sub_steps: SubSteps,
    /// Exact unless set.
    pub timing: Timing,
    /// Decides the mismatch and the noise; 0 unless set.
    pub seed: u64,
    /// The events that the first interval has room for; one for each pixel unless set.
    pub first_capacity: Option<usize>,
    /// The events that one pass may have room for, at 8 bytes each; 2²⁶ unless set. Only a single
    /// sub-step that needs more gets more. Neither capacity changes the events.
    pub most_capacity: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mismatch: 0.03,
            refractory_us: 100,
            cutoff_hz: 200.0,
            leak_hz: 1.0,
            shot_noise_hz: 10.0,
            sub_steps: SubSteps::Adaptive { budget: 1.0, most: 64 },
            ..Self::ideal()
        }
    }
}

impl Settings {
    /// A sensor with no mismatch, refractory period, cutoff, leak or noise, and one sub-step.
    pub fn ideal() -> Self {
        Self {
            on_threshold: 0.2,
            off_threshold: 0.2,
            mismatch: 0.0,
            refractory_us: 0,
            cutoff_hz: 0.0,
            leak_hz: 0.0,
            shot_noise_hz: 0.0,
            sub_steps: SubSteps::Fixed(1),
            timing: Timing::Exact,
            seed: 0,
            first_capacity: None,
            most_capacity: 1 << 26,
        }
    }

    setters! {
        /// Sets the ON threshold.
        on_threshold: f32;
        /// Sets the OFF threshold.
        off_threshold: f32;
        /// Sets the mismatch.
        mismatch: f32;
        /// Sets the refractory period.
        refractory_us: u32;
        /// Sets the cutoff.
        cutoff_hz: f32;
        /// Sets the leak.
        leak_hz: f32;
        /// Sets the shot noise.
        shot_noise_hz: f32;
        /// Sets the sub-steps.
        sub_steps: SubSteps;
        /// Sets the timing.
        timing: Timing;
        /// Sets the seed.
        seed: u64;
        /// Sets the first capacity.
        first_capacity: usize => first_capacity = Some(first_capacity);
        /// Sets the largest capacity.
        most_capacity: usize;
    }

    #[track_caller]
    pub(super) fn check(&self, op: &'static str) -> Result<()> {
        // Faster than the events' clock.
        const MOST: f32 = 1e6;
        let (budget, steps) = match self.sub_steps {
            SubSteps::Fixed(steps) => (1.0, steps),
            SubSteps::Adaptive { budget, most } => (budget, most),
        };
        for (name, value) in [
            ("the ON threshold", self.on_threshold),
            ("the OFF threshold", self.off_threshold),
            ("the budget", budget),
        ] {
            require!(
                value > 0.0 && value <= MOST,
                op,
                InvalidArgument,
                "{name} is {value}, and must be above 0 and at most {MOST}"
            );
        }
        let rates = [
            ("cutoff", self.cutoff_hz),
            ("leak", self.leak_hz),
            ("shot noise", self.shot_noise_hz),
        ];
        for (name, value) in rates.into_iter().chain([("mismatch", self.mismatch)]) {
            require!(
                (0.0..=MOST).contains(&value),
                op,
                InvalidArgument,
                "the {name} is {value}, not 0 to {MOST}"
            );
        }
        require!(
            (1..=MOST_SUB_STEPS).contains(&steps),
            op,
            InvalidArgument,
            "{steps} sub-steps are not 1 to {MOST_SUB_STEPS}"
        );
        Ok(())
    }

    /// For frames between which the busiest pixel changes by this many of its ON thresholds.
    pub(super) fn sub_steps_for(&self, change: f32) -> u32 {
        match self.sub_steps {
            SubSteps::Fixed(steps) => steps,
            SubSteps::Adaptive { budget, most } => ((change / budget).ceil() as u32).clamp(1, most),
        }
    }
}
