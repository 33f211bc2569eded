//! Another library's thread pool, such as torch's.
//!
//! OpenMP workers spin for milliseconds after each parallel region. A second pool would have to fight them for the
//! cores, so a call between two of that library's operations runs on its workers.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use undivided_core::{Result, ensure};

pub type Body = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

/// The signature of `torch_parallel_for` in torch's stable C interface. It returns 0 on success.
pub type ParallelFor = unsafe extern "C" fn(begin: i64, end: i64, grain: i64, body: Body, context: *mut c_void) -> i32;

/// The entry to a library's workers.
#[derive(Clone, Copy)]
pub struct Workers {
    parallel_for: ParallelFor,
    /// A forked child inherits the pool without its threads, and would wait for them for ever.
    process: u32,
}

impl Workers {
    /// # Safety
    /// `parallel_for` stays loaded, and returns only when every call that it made of the body has returned.
    pub unsafe fn new(parallel_for: ParallelFor) -> Self {
        Self { parallel_for, process: std::process::id() }
    }

    pub(super) fn are_in_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Calls `work` `count` times, side by side as far as the library has threads, and otherwise one after another.
    pub(super) fn broadcast(&self, count: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
        unsafe extern "C" fn body(begin: i64, end: i64, context: *mut c_void) {
            // SAFETY: the context is `guarded` below, which outlives the region.
            let guarded = unsafe { *context.cast::<&(dyn Fn() + Sync)>() };
            (begin..end).for_each(|_| guarded());
        }
        // A panic must not unwind through C.
        let panicked = Mutex::new(None);
        let mut guarded: &(dyn Fn() + Sync) = &|| {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
                *panicked.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
        };
        // SAFETY: the contract of `new`.
        let status = unsafe { (self.parallel_for)(0, count as i64, 1, body, (&raw mut guarded).cast()) };
        if let Some(panic) = panicked.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
        ensure!(status == 0, Device, "the caller's thread pool failed with status {status}");
        Ok(())
    }
}

/// The threads of the library that a call comes from.
#[derive(Clone, Copy)]
pub struct ExternalPool {
    /// The count that the library is set to, the calling thread included.
    pub threads: usize,
    /// Without them, our own pool supplies that many threads.
    pub workers: Option<Workers>,
}
