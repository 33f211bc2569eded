//! Our own pool, for callers that bring none.

use std::sync::atomic::{AtomicPtr, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};
use undivided_core::{Error, ErrorKind, Result};

use super::VARIABLE;

/// A pool of at least `size` threads. A forked child inherits the pool without its threads, so it gets a new one.
pub fn pool(size: usize) -> Result<&'static ThreadPool> {
    static CURRENT: AtomicPtr<(u32, ThreadPool)> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or a box that was published below, and those are never freed.
        match unsafe { current.as_ref() } {
            Some((owner, pool)) if *owner == process && pool.current_num_threads() >= size => return Ok(pool),
            _ => {}
        }
        let builder = ThreadPoolBuilder::new().num_threads(size).thread_name(|index| format!("undivided-{index}"));
        let built = builder.build().map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, format!("could not start {size} threads ({error}); lower {VARIABLE}"))
        })?;
        let fresh = Box::into_raw(Box::new((process, built)));
        if CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread's pool won, so this box was never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}
