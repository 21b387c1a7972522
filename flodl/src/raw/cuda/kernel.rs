//! Compiling, loading and launching a kernel.

use crate::raw::Layout;
use std::ffi::CStr;
use std::iter::{once, repeat};
use std::mem::MaybeUninit;

use flodl_sys::{self as sys, Nvrtc, flodl_kernel};

use super::{Gpu, exclude_captures};
use crate::error::{ErrorKind, Result, Site};
use crate::raw::status::check;
use crate::raw::{Handle, List, Op, ToValue, library};

pub fn compiler(site: Site) -> Result<&'static Nvrtc> {
    library(site)?.nvrtc().map_err(|cause| site.error(ErrorKind::CudaUnavailable, cause))
}

/// What one parameter of a kernel is given.
#[derive(Clone)]
pub enum Binding<'a> {
    /// A number in the low bytes, or zero for a null pointer.
    Bits(u64),
    Read(&'a Handle),
    Written(&'a Handle),
    /// A `Bits`, `Read` or `Written` for each eight bytes of a struct.
    Struct(Vec<Binding<'a>>),
    /// A tensor map of a tensor that is read or written, with its bits as for `FLODL_ARGUMENT_MAP`.
    Map(Box<Binding<'a>>, u64),
}

/// The arguments of the operator `flodl::launch` that the bindings make.
#[derive(Default)]
struct Encoded<'a> {
    read: Vec<&'a Handle>,
    written: Vec<&'a Handle>,
    words: Vec<isize>,
}

impl<'a> Encoded<'a> {
    fn add(&mut self, binding: &Binding<'a>, flags: i32, map_bits: u64) {
        let (kind, bits) = match binding {
            Binding::Bits(bits) => (sys::FLODL_ARGUMENT_NUMBER, *bits),
            Binding::Read(tensor) => {
                self.read.push(tensor);
                (sys::FLODL_ARGUMENT_READ, map_bits)
            }
            Binding::Written(tensor) => {
                self.written.push(tensor);
                (sys::FLODL_ARGUMENT_WRITTEN, map_bits)
            }
            Binding::Struct(words) => {
                let flags = once(0).chain(repeat(sys::FLODL_ARGUMENT_MORE));
                return words.iter().zip(flags).for_each(|(word, flags)| self.add(word, flags, 0));
            }
            Binding::Map(tensor, bits) => return self.add(tensor, sys::FLODL_ARGUMENT_MAP, *bits),
        };
        self.words.extend([(kind | flags) as isize, bits as isize]);
    }
}

impl Gpu {
    /// What the copy engine of compute capability 9.0 must be told of a tensor of 16-bit elements at `address`, to copy
    /// boxes with these sides along its last two axes.
    pub fn tensor_map(
        self,
        address: usize,
        Layout { sizes, strides, .. }: &Layout,
        [rows, columns]: [usize; 2],
        site: Site,
    ) -> Result<[u64; 16]> {
        let (mut map, rank) = ([0; 16], sizes.len().min(strides.len()));
        let (sizes, strides, to) = (sizes.as_ptr(), strides.as_ptr(), map.as_mut_ptr());
        // SAFETY: both lists have that length. It fills the map, and reads nothing at the address.
        let status = unsafe {
            (self.api.tensor_map)(self.index, address, rank, sizes, strides, rows, columns, to)
        };
        // SAFETY: the status is new.
        unsafe { check(status, site) }.map(|()| map)
    }
}

/// A kernel on a GPU, for the life of the process.
#[derive(Debug)]
pub struct KernelHandle {
    pub gpu: Gpu,
    pub limits: flodl_kernel,
}

impl KernelHandle {
    /// `cubin` must be the compiler's output.
    pub fn load(gpu: Gpu, cubin: &'static [u8], symbol: &CStr, site: Site) -> Result<Self> {
        let (_no_capture, mut limits) = (exclude_captures(), MaybeUninit::uninit());
        let (load, cubin) = (gpu.api.kernel_load, cubin.as_ptr().cast());
        // SAFETY: the device exists, the code stays, and success fills every field.
        unsafe {
            check(load(gpu.index, cubin, symbol.as_ptr(), limits.as_mut_ptr()), site)?;
            Ok(Self { gpu, limits: limits.assume_init() })
        }
    }

    /// How many blocks of this size a multiprocessor can run at once.
    pub fn resident_blocks(
        &self,
        threads: usize,
        shared_bytes: usize,
        site: Site,
    ) -> Result<usize> {
        let (Gpu { api, index }, mut blocks) = (self.gpu, 0);
        // SAFETY: a kernel is never unloaded.
        unsafe {
            check(
                (api.kernel_occupancy)(
                    index,
                    self.limits.handle,
                    threads,
                    shared_bytes,
                    &mut blocks,
                ),
                site,
            )
        }?;
        Ok(blocks as usize)
    }

    /// `shape` is the blocks and the threads along three axes each, and the dynamic shared memory. It may go on
    /// with the blocks of a cluster along three axes, one for a cooperative launch or else zero, and likewise
    /// for a launch that does not wait for the previous kernel.
    ///
    /// # Safety
    ///
    /// There must be a binding for each parameter, and the kernel must keep within them.
    pub unsafe fn launch(
        &self,
        shape: &[usize],
        bindings: &[Binding<'_>],
        site: Site,
    ) -> Result<()> {
        static LAUNCH: Op = Op::new("flodl::launch");
        let mut encoded = Encoded::default();
        bindings.iter().for_each(|binding| encoded.add(binding, 0, 0));
        let Encoded { read, written, words } = encoded;
        let (device, read, list) =
            (self.gpu.device(), List::of(read), List::of(written.iter().copied()));
        let args: [&dyn ToValue; 6] =
            [&self.limits.handle, &device, &shape, &read, &list, &&words[..]];
        LAUNCH.call::<()>(site, &args.map(ToValue::to_value))?;
        written.iter().try_for_each(|tensor| tensor.note_write(site))
    }
}
