//! What one process tells another of an event or a tensor, and how that one knows that the owner lives.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, Site, ensure};
use crate::raw::cuda::Gpu;
use crate::raw::cuda::ipc::IpcBytes;
use crate::{DType, Device, cuda};

const VERSION: u32 = 1;

/// All that another process needs to open an event or a tensor. It prints as one line of JSON, and parses from that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpcHandle {
    /// The name of the owner's [`Lifeline`].
    owner: String,
    gpu: u128,
    pub(super) event: IpcBytes,
    pub(super) tensor: Option<(IpcBytes, DType, Vec<usize>)>,
}

/// Bytes and the GPU's UUID are in hexadecimal.
#[derive(Serialize, Deserialize)]
struct Text {
    version: u32,
    owner: String,
    gpu: String,
    event: String,
    tensor: Option<TensorText>,
}

#[derive(Serialize, Deserialize)]
struct TensorText {
    memory: String,
    dtype: String,
    shape: Vec<usize>,
}

/// A socket with an abstract name, which is free again once it is dropped or its process ends in any way. Nothing is
/// ever sent to it.
#[derive(Debug)]
pub(super) struct Lifeline(#[expect(dead_code)] UnixDatagram);

fn own_prefix() -> String {
    format!("flodl-ipc-{}-", std::process::id())
}

impl IpcHandle {
    pub(super) fn new(
        gpu: Gpu,
        event: IpcBytes,
        tensor: Option<(IpcBytes, DType, Vec<usize>)>,
        site: Site,
    ) -> Result<(Self, Lifeline)> {
        let owner = format!("{}{:016x}", own_prefix(), RandomState::new().hash_one(event));
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&owner)?)?;
        Ok((Self { owner, gpu: gpu.uuid(site)?, event, tensor }, Lifeline(socket)))
    }

    pub(super) fn check_owner(&self, site: Site) -> Result<()> {
        match UnixDatagram::unbound()?.connect_addr(&SocketAddr::from_abstract_name(&self.owner)?) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Err(site.error(
                ErrorKind::OwnerGone,
                "its owner has dropped it or has ended, or is in another network namespace or on another machine",
            )),
            outcome => Ok(outcome?),
        }
    }

    /// The GPU on which this process can open it.
    pub(super) fn find_gpu(&self, site: Site) -> Result<Gpu> {
        self.check_owner(site)?;
        ensure!(
            !self.owner.starts_with(&own_prefix()),
            site,
            InvalidArgument,
            "CUDA lets only another process open it; threads can use a `SharedTensor` or a `CudaEvent`"
        );
        cuda::check_available().map_err(|error| error.at(site))?;
        for index in 0..cuda::device_count() {
            let gpu = Gpu::new(Device::Cuda(index), site)?;
            if gpu.uuid(site)? == self.gpu {
                return Ok(gpu);
            }
        }
        Err(site.error(
            ErrorKind::Device,
            "this process cannot see its GPU; check CUDA_VISIBLE_DEVICES",
        ))
    }
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let pairs = text
        .as_bytes()
        .chunks(2)
        .map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok());
    pairs.collect::<Option<Vec<_>>>().filter(|_| text.len() == 2 * N)?.try_into().ok()
}

impl fmt::Display for IpcHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensor = self.tensor.clone().map(|(memory, dtype, shape)| TensorText {
            memory: to_hex(&memory),
            dtype: dtype.to_string(),
            shape,
        });
        let (gpu, event) = (to_hex(&self.gpu.to_be_bytes()), to_hex(&self.event));
        let text = Text { version: VERSION, owner: self.owner.clone(), gpu, event, tensor };
        f.write_str(&serde_json::to_string(&text).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for IpcHandle {
    type Err = Error;

    #[track_caller]
    fn from_str(text: &str) -> Result<Self> {
        let site = Site::here("IpcHandle::from_str");
        let wrong = |why: &dyn fmt::Display| {
            site.error(ErrorKind::Format, format!("it is no IPC handle: {why}"))
        };
        let Text { version, owner, gpu, event, tensor } =
            serde_json::from_str(text).map_err(|error| wrong(&error))?;
        ensure!(
            version == VERSION,
            site,
            Format,
            "the handle is of version {version}, and this flodl reads {VERSION}"
        );
        let bytes =
            |text: &str| from_hex(text).ok_or_else(|| wrong(&"expected 64 bytes in hexadecimal"));
        let tensor = tensor.map(|TensorText { memory, dtype, shape }| {
            let dtype = DType::from_name(&dtype)
                .ok_or_else(|| wrong(&format_args!("{dtype:?} is no dtype")))?;
            Ok::<_, Error>((bytes(&memory)?, dtype, shape))
        });
        let gpu = from_hex(&gpu)
            .map(u128::from_be_bytes)
            .ok_or_else(|| wrong(&"the GPU's UUID is damaged"))?;
        Ok(Self { owner, gpu, event: bytes(&event)?, tensor: tensor.transpose()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_parses_from_its_text_and_from_no_part_of_that() {
        let tensor = Some(([0xab; 64], DType::BF16, vec![2, 3]));
        let handle = IpcHandle {
            owner: "name".to_owned(),
            gpu: 7 << 100,
            event: std::array::from_fn(|at| at as u8),
            tensor,
        };
        let text = handle.to_string();
        assert_eq!(format!("{text}\r\n").parse::<IpcHandle>().unwrap(), handle);
        let changed = [
            text.replace("abab", "éé"),
            text.replace("bf16", "u4"),
            text.replace("0001", "01"),
            text.replace(":1,", ":2,"),
        ];
        for wrong in
            (0..text.len()).map(|end| &text[..end]).chain(changed.iter().map(String::as_str))
        {
            assert_eq!(
                wrong.parse::<IpcHandle>().unwrap_err().kind(),
                ErrorKind::Format,
                "{wrong}"
            );
        }
        assert_eq!(
            handle.check_owner(Site::here("test")).unwrap_err().kind(),
            ErrorKind::OwnerGone
        );
    }
}
