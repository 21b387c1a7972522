//! How many threads an operator uses on the CPU.

use super::library;
use super::status::check;
use crate::error::{Result, Site};

pub fn count(site: Site) -> Result<usize> {
    // SAFETY: it takes nothing.
    Ok(unsafe { (library(site)?.core.threads)() } as usize)
}

pub fn set_count(count: u16, site: Site) -> Result<()> {
    // SAFETY: libtorch checks the count.
    unsafe { check((library(site)?.core.set_threads)(count.into()), site) }
}

/// Makes the operators that this thread calls single-threaded.
pub fn work_alone(site: Site) -> Result<()> {
    // SAFETY: it takes nothing.
    unsafe { (library(site)?.core.work_alone)() };
    Ok(())
}
