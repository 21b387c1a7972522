//! The events that a dynamic vision sensor would emit on seeing a video.
//!
#![doc = include_str!("../../docs/event-camera.md")]

mod block;
mod camera;
mod cpu;
mod draws;
mod events;
mod gpu;
mod light;
mod sensor;
mod settings;

pub use camera::{CameraStats, EventCamera};
pub use events::Events;
pub use settings::{Settings, SubSteps, Timing};
