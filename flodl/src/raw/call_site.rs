//! Which of the user's calls a thread is in, for what libtorch calls back meanwhile.

use std::cell::Cell;

use crate::error::Site;

thread_local! {
    static SITE: Cell<Site> = const { Cell::new(Site::here("libtorch")) };
}

/// Names the call that this thread is in, for whatever libtorch allocates meanwhile.
#[inline]
pub fn name_call(site: Site) {
    SITE.set(site);
}

pub fn latest_call() -> Site {
    SITE.get()
}
