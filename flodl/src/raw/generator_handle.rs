//! An owned reference to a libtorch generator.

use flodl_sys::flodl_generator;

use super::loaded;

/// One count on a `GeneratorImpl`, never null. Generators are not thread-safe, and this is not `Send`.
#[derive(PartialEq)]
#[repr(transparent)]
pub struct GeneratorHandle(pub(super) *mut flodl_generator);

impl GeneratorHandle {
    pub fn id(&self) -> usize {
        self.0.addr()
    }
}

impl Clone for GeneratorHandle {
    fn clone(&self) -> Self {
        // SAFETY: the generator is alive.
        unsafe { (loaded().generator_retain)(self.0) };
        Self(self.0)
    }
}

impl Drop for GeneratorHandle {
    fn drop(&mut self) {
        // SAFETY: this handle owns one count.
        unsafe { (loaded().generator_release)(self.0) };
    }
}
