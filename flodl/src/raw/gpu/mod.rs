//! The handles of devices, streams and events, and the check for races between streams.

mod device;
mod event;
mod locks;
pub mod race;
mod stream;

pub use device::{Gpu, versions};
pub use event::{EventHandle, Owner};
pub use locks::{exclude_captures, exclude_draws};
pub use stream::StreamId;
