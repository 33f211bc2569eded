//! The threads: a pool of our own, and a team that shares numbered tasks between it and the calling thread.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, TryRecvError, channel};
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
use undivided_core::{Error, ErrorKind, Result, ensure};

use crate::tuning::{WAIT_ASLEEP, WAIT_AWAKE};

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
    ensure!((1..=MAX_THREADS).contains(&count), Value, "expected {VARIABLE} from 1 to {MAX_THREADS}, got {text:?}");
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
#[derive(Clone, Copy)]
pub struct TaskQueue<'a> {
    next: &'a AtomicUsize,
    tasks: usize,
    failure: &'a OnceLock<Error>,
    should_stop: Option<&'a dyn Fn() -> bool>,
}

impl TaskQueue<'_> {
    /// False once the call is interrupted or has failed. A long task asks this between its steps, and gives up.
    pub fn is_running(&self) -> bool {
        if self.failure.get().is_none() && self.should_stop.is_some_and(|should_stop| should_stop()) {
            self.failure.get_or_init(|| Error::new(ErrorKind::Interrupted, "the call was interrupted"));
        }
        self.failure.get().is_none()
    }
}

impl Iterator for TaskQueue<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        self.is_running().then(|| self.next.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < self.tasks)
    }
}

impl<'a> Team<'a> {
    pub fn new(threads: Option<usize>, should_stop: Option<&'a dyn Fn() -> bool>) -> Result<Self> {
        let threads = threads.map_or_else(configured_threads, Ok)?;
        Ok(Self { threads: threads.clamp(1, MAX_THREADS), should_stop })
    }

    /// Shares `tasks` between up to `threads` calls of `worker`. Tasks start in rising order, so one may wait for an
    /// earlier one, as long as the call [goes on](TaskQueue::is_running).
    pub fn share(&self, tasks: usize, threads: usize, worker: &(dyn Fn(TaskQueue) -> Result<()> + Sync)) -> Result<()> {
        if tasks == 0 {
            return Ok(());
        }
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let queue = |should_stop| TaskQueue { next: &next, tasks, failure: &failure, should_stop };
        let work = |should_stop| match catch_unwind(AssertUnwindSafe(|| worker(queue(should_stop)))) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => drop(failure.set(error)),
            Err(panic) => {
                // Those who wait for its task would hang.
                failure.get_or_init(|| Error::new(ErrorKind::Device, "a task panicked"));
                resume_unwind(panic)
            }
        };
        match threads.min(self.threads).min(tasks) {
            0 | 1 => work(self.should_stop),
            threads => pool(self.threads - 1)?.in_place_scope(|scope| {
                // Nothing is sent: the channel closes when the last helper ends.
                let (working, helpers) = channel::<()>();
                for working in std::iter::repeat_n(working, threads - 1) {
                    scope.spawn(|_| {
                        work(None);
                        drop(working);
                    });
                }
                work(self.should_stop);
                let idle_since = Instant::now();
                while helpers.try_recv() == Err(TryRecvError::Empty) && idle_since.elapsed() < WAIT_AWAKE {
                    std::thread::yield_now();
                }
                while helpers.recv_timeout(WAIT_ASLEEP) == Err(RecvTimeoutError::Timeout) {
                    queue(self.should_stop).is_running();
                }
            }),
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs two tasks side by side. The helper's lasts as long as the call goes on.
    fn beside_an_endless_task(should_stop: &dyn Fn() -> bool, own_task: impl Fn() + Sync) -> Result<()> {
        let (caller, both) = (std::thread::current().id(), std::sync::Barrier::new(2));
        Team::new(Some(2), Some(should_stop))?.share(2, 2, &|queue| {
            both.wait();
            if std::thread::current().id() == caller {
                own_task();
                return Ok(());
            }
            while queue.is_running() {
                std::thread::yield_now();
            }
            Ok(())
        })
    }

    #[test]
    fn an_idle_caller_still_stops_its_helpers() {
        assert_eq!(beside_an_endless_task(&|| true, || ()).unwrap_err().kind(), ErrorKind::Interrupted);
    }

    #[test]
    fn a_panic_stops_the_other_tasks() {
        assert!(catch_unwind(|| beside_an_endless_task(&|| false, || panic!("a task's fault"))).is_err());
    }

    #[test]
    fn a_bad_thread_count_is_named() {
        assert_eq!(parse_threads(" 12"), Ok(12));
        for text in ["0", "-1", "many", "4097"] {
            let message = parse_threads(text).unwrap_err().to_string();
            assert!(message.contains(VARIABLE) && message.contains(text), "{message}");
        }
    }
}
