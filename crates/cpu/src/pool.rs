//! The threads: a pool of our own, and a team that shares numbered tasks between it and the calling thread.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
use undivided_core::{Error, ErrorKind, Result, ensure};

use crate::tuning::WAIT_AWAKE;

const VARIABLE: &str = "UNDIVIDED_THREADS";
const MAX_THREADS: usize = 4096;

/// The threads that a large call uses: `UNDIVIDED_THREADS`, or else the cores that this process may run on.
/// If the variable holds no valid count this is 1, and calls report the fault.
pub fn threads() -> usize {
    configured_threads().unwrap_or(1)
}

fn configured_threads() -> Result<usize> {
    // Not a `OnceLock`: a fork while another thread fills one would block the child for ever.
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    if KNOWN.load(Ordering::Relaxed) == 0 {
        let count = match std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
            Some(text) => parse_threads(&text.to_string_lossy())?,
            None => std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
        };
        KNOWN.store(count, Ordering::Relaxed);
    }
    Ok(KNOWN.load(Ordering::Relaxed))
}

fn parse_threads(text: &str) -> Result<usize> {
    let count = text.trim().parse().unwrap_or(0);
    ensure!((1..=MAX_THREADS).contains(&count), Value, "{VARIABLE} is {text:?}; it must be from 1 to {MAX_THREADS}");
    Ok(count)
}

/// A pool of at least `size` threads. A forked child inherits the pool without its threads, so it gets a new one.
fn pool(size: usize) -> Result<&'static ThreadPool> {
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

/// The threads of one call.
pub struct Team<'a> {
    /// The calling thread included.
    pub threads: usize,
    should_stop: Option<&'a dyn Fn() -> bool>,
}

/// Yields the numbers of the tasks that fall to one thread.
pub type Claims<'a> = &'a mut dyn Iterator<Item = usize>;

impl<'a> Team<'a> {
    pub fn new(threads: Option<usize>, should_stop: Option<&'a dyn Fn() -> bool>) -> Result<Self> {
        let threads = threads.map_or_else(configured_threads, Ok)?;
        Ok(Self { threads: threads.clamp(1, MAX_THREADS), should_stop })
    }

    /// Shares `tasks` between up to `threads` calls of `worker`. Tasks start in rising order, so one may wait for an
    /// earlier one; a worker must therefore finish every task that it claims.
    pub fn share(&self, tasks: usize, threads: usize, worker: &(dyn Fn(Claims) -> Result<()> + Sync)) -> Result<()> {
        if tasks == 0 {
            return Ok(());
        }
        let (next, helped, failure) = (AtomicUsize::new(0), AtomicUsize::new(0), OnceLock::new());
        let work = |should_stop: Option<&dyn Fn() -> bool>| {
            let mut claims = std::iter::from_fn(|| {
                if should_stop.is_some_and(|should_stop| should_stop()) {
                    failure.get_or_init(|| Error::new(ErrorKind::Interrupted, "the call was interrupted"));
                }
                failure.get().is_none().then(|| next.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < tasks)
            });
            if let Err(error) = worker(&mut claims) {
                failure.get_or_init(|| error);
            }
        };
        match threads.min(self.threads).min(tasks) {
            0 | 1 => work(self.should_stop),
            threads => pool(self.threads - 1)?.in_place_scope(|scope| {
                let help = |_: &_| {
                    work(None);
                    helped.fetch_add(1, Ordering::Relaxed);
                };
                (1..threads).for_each(|_| scope.spawn(help));
                work(self.should_stop);
                let idle_since = Instant::now();
                while helped.load(Ordering::Relaxed) < threads - 1 && idle_since.elapsed() < WAIT_AWAKE {
                    std::thread::yield_now();
                }
            }),
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_thread_count_is_named() {
        assert_eq!(parse_threads(" 12"), Ok(12));
        for text in ["0", "-1", "many", "4097"] {
            let message = parse_threads(text).unwrap_err().to_string();
            assert!(message.contains(VARIABLE) && message.contains(text), "{message}");
        }
    }
}
