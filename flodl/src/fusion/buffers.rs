//! A program's memory, and the ways in which its work sees it.

use crate::device::Device;
use crate::ordering::Region;
use crate::raw::{Form, Layout};

/// A place in a program's buffers. Passes add buffers, and never remove or renumber one.
pub(crate) type BufferId = usize;

/// A storage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Buffer {
    pub bytes: usize,
    pub role: Role,
    /// It starts at a multiple of [`Buffer::ALIGNMENT`].
    pub is_aligned: bool,
    /// It is given or an output, and lies in the arena: it is copied in before a run, or out after it.
    pub is_staged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// It was there before the step, as a parameter or an input is.
    Given,
    /// The step makes it and it is still in use afterwards, as a result or a gradient is.
    Output,
    Temporary,
    /// A temporary that libtorch puts on the host or on the device as it likes. Only calls use it.
    Unplaced,
}

impl Buffer {
    /// The size of a GPU's widest load.
    pub const ALIGNMENT: usize = 16;

    pub fn new(bytes: usize, role: Role) -> Self {
        Self { bytes, role, is_aligned: true, is_staged: false }
    }

    /// Adds one that nothing outside the program sees.
    pub(super) fn add_temporary(all: &mut Vec<Self>, bytes: usize) -> BufferId {
        all.push(Self::new(bytes, Role::Temporary));
        all.len() - 1
    }

    pub fn is_given(&self) -> bool {
        self.role == Role::Given
    }

    pub fn is_temporary(&self) -> bool {
        self.role == Role::Temporary
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub buffer: BufferId,
    pub form: Form,
    pub device: Device,
}

impl Operand {
    pub fn sizes(&self) -> &[usize] {
        &self.form.layout.sizes
    }

    pub fn numel(&self) -> usize {
        self.sizes().iter().product()
    }

    /// Whether it is dense and row-major.
    pub fn is_contiguous(&self) -> bool {
        let mut plain = self.form.clone();
        plain.layout.strides = Layout::contiguous(self.sizes()).strides;
        plain.reads_as(&self.form)
    }

    /// Whether its elements lie side by side, in any order of its axes.
    pub fn is_dense(&self) -> bool {
        let Layout { sizes, strides, .. } = &self.form.layout;
        let mut axes = Vec::from_iter(strides.iter().zip(sizes).filter(|(_, size)| **size != 1));
        axes.sort_unstable();
        axes.into_iter()
            .try_fold(1, |next, (&stride, size)| (stride == next).then_some(next * size))
            .is_some()
    }

    pub(in crate::fusion) fn touch(&self, writes: bool) -> Touch {
        // An empty tensor still needs its buffer to be there.
        Touch { buffer: self.buffer, region: self.form.region().unwrap_or(Region::FIRST), writes }
    }
}

/// Some bytes that a node reads or writes.
pub(crate) struct Touch {
    pub buffer: BufferId,
    pub region: Region,
    pub writes: bool,
}
