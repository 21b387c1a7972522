//! Tensors, streams and events that other libraries and processes use too.
//!
#![doc = include_str!("../../docs/interop.md")]

mod dlpack;
mod foreign;
mod ipc;
mod ipc_handle;

pub use dlpack::ManagedTensor;
pub use ipc::{IpcEvent, IpcTensor, RemoteEvent, RemoteTensor};
pub use ipc_handle::IpcHandle;
