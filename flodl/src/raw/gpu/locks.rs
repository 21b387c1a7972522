//! The locks that captures need.

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

type Lock = ReentrantMutexGuard<'static, ()>;

/// Waits for any capture on another thread, and holds off the next. A device-wide wait breaks a capture.
/// None of the user's code runs under this lock, and no compiler.
pub fn exclude_captures() -> Lock {
    static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
    LOCK.lock()
}

/// Waits for other threads' draws on a GPU, and for their captures that use generators. A thread that takes
/// both locks takes this one second.
///
/// Such a capture puts the device's generator, which all threads share, into a state in which other
/// draws fail; and libtorch changes that state without a lock.
pub fn exclude_draws() -> Lock {
    static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
    LOCK.lock()
}
