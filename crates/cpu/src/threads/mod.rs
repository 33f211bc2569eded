//! The threads of a call: a team that shares numbered tasks between the calling thread and a pool's workers.

mod external;
mod own;

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use undivided_core::{Error, ErrorKind, Result, ensure};

pub use self::external::{ExternalPool, ParallelFor, Workers};
use crate::simd::amx;
use crate::tuning::{
    SPINS_BEFORE_YIELDING, WAIT_ASLEEP, WAIT_AWAKE, WORK_PER_SLEEPING_THREAD, WORK_PER_SPINNING_THREAD,
};

const VARIABLE: &str = "UNDIVIDED_THREADS";
const MAX_THREADS: usize = 4096;

/// The threads that a large call uses if it has no [`ExternalPool`]: `UNDIVIDED_THREADS`, or else the cores that this
/// process may run on. If the variable holds no valid count this is 1, and calls report the fault.
pub fn threads() -> usize {
    forced_threads().map_or(1, |forced| forced.unwrap_or_else(cores))
}

/// Not a `OnceLock`: a fork while another thread fills one would block the child for ever. 0 is "not yet known".
fn cached(known: &AtomicUsize, find: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if known.load(Ordering::Relaxed) == 0 {
        known.store(find()?, Ordering::Relaxed);
    }
    Ok(known.load(Ordering::Relaxed))
}

fn cores() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    cached(&KNOWN, || Ok(thread::available_parallelism().map_or(1, NonZeroUsize::get))).unwrap_or(1)
}

fn forced_threads() -> Result<Option<usize>> {
    const UNSET: usize = usize::MAX;
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    let text = || std::env::var_os(VARIABLE).filter(|text| !text.is_empty());
    let count = cached(&KNOWN, || text().map_or(Ok(UNSET), |text| parse_threads(&text.to_string_lossy())))?;
    Ok((count != UNSET).then_some(count))
}

fn parse_threads(text: &str) -> Result<usize> {
    let count = text.trim().parse().unwrap_or(0);
    ensure!((1..=MAX_THREADS).contains(&count), Value, "expected {VARIABLE} from 1 to {MAX_THREADS}, got {text:?}");
    Ok(count)
}

/// The threads of one call.
pub struct Team<'a> {
    /// The calling thread included.
    pub threads: usize,
    workers: Option<Workers>,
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

/// A `should_stop` that the team's closure may carry to other threads, since only the calling thread can get at it.
struct CallersOwn<'a> {
    caller: thread::Thread,
    should_stop: Option<&'a dyn Fn() -> bool>,
}

// SAFETY: `should_stop` is reached only through `get`.
unsafe impl Sync for CallersOwn<'_> {}

impl<'a> CallersOwn<'a> {
    /// `None` on another thread.
    fn get(&self) -> Option<Option<&'a dyn Fn() -> bool>> {
        (thread::current().id() == self.caller.id()).then_some(self.should_stop)
    }

    fn wake(&self) {
        self.caller.unpark();
    }
}

impl<'a> Team<'a> {
    pub fn new(
        threads: Option<usize>,
        pool: Option<ExternalPool>,
        should_stop: Option<&'a dyn Fn() -> bool>,
    ) -> Result<Self> {
        let asked = if threads.is_some() { threads } else { forced_threads()? };
        let threads = asked.or(pool.map(|pool| pool.threads)).unwrap_or_else(cores).clamp(1, MAX_THREADS);
        let workers = pool.filter(|pool| threads <= pool.threads).and_then(|pool| pool.workers);
        Ok(Self { threads, workers, should_stop })
    }

    /// The threads worth using for `work` multiply-adds.
    pub fn threads_for(&self, work: u64) -> usize {
        let each = if self.workers.is_some() { WORK_PER_SPINNING_THREAD } else { WORK_PER_SLEEPING_THREAD };
        (work / each).clamp(1, self.threads as u64) as usize
    }

    /// Shares `tasks` between up to `threads` calls of `worker`. Tasks start in rising order, so one may wait for an
    /// earlier one, as long as the call [goes on](TaskQueue::is_running).
    pub fn share(&self, tasks: usize, threads: usize, worker: &(dyn Fn(TaskQueue) -> Result<()> + Sync)) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let queue = |should_stop| TaskQueue { next: &next, tasks, failure: &failure, should_stop };
        let work = |should_stop| {
            let outcome = catch_unwind(AssertUnwindSafe(|| worker(queue(should_stop))));
            amx::release();
            // Those who wait for a failed task would hang.
            match &outcome {
                Ok(Ok(())) => {}
                Ok(Err(error)) => drop(failure.set(error.clone())),
                Err(_) => drop(failure.set(Error::new(ErrorKind::Device, "a task panicked"))),
            }
            outcome.map(drop)
        };
        match threads.min(self.threads).min(tasks) {
            _ if tasks == 0 => {}
            0 | 1 => work(self.should_stop).unwrap_or_else(|panic| resume_unwind(panic)),
            threads => {
                let own = CallersOwn { caller: thread::current(), should_stop: self.should_stop };
                let working = AtomicUsize::new(0);
                self.broadcast(threads, &|| {
                    // A late thread need not set up its tiles.
                    let is_late = next.load(Ordering::Relaxed) >= tasks;
                    let outcome = match own.get() {
                        Some(should_stop) => (if is_late { Ok(()) } else { work(should_stop) })
                            .inspect(|()| wait_for_others(&working, queue(should_stop))),
                        None if is_late => Ok(()),
                        None => {
                            working.fetch_add(1, Ordering::Relaxed);
                            let outcome = work(None);
                            if working.fetch_sub(1, Ordering::Relaxed) == 1 {
                                own.wake();
                            }
                            outcome
                        }
                    };
                    outcome.unwrap_or_else(|panic| resume_unwind(panic));
                })?;
            }
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Calls `work` `count` times, and returns when all have returned.
    fn broadcast(&self, count: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
        if let Some(workers) = self.workers.filter(Workers::are_in_this_process) {
            return workers.broadcast(count, work);
        }
        own::pool(self.threads - 1)?.in_place_scope(|scope| {
            (1..count).for_each(|_| scope.spawn(|_| work()));
            work();
        });
        Ok(())
    }
}

/// The pool's own join would do, but the calling thread must go on asking whether to stop the others' long tasks.
fn wait_for_others(working: &AtomicUsize, queue: TaskQueue) {
    let (idle_since, mut spins) = (Instant::now(), 0);
    while working.load(Ordering::Relaxed) > 0 {
        spins += 1;
        if spins < SPINS_BEFORE_YIELDING {
            std::hint::spin_loop();
        } else if idle_since.elapsed() < WAIT_AWAKE {
            thread::yield_now();
        } else {
            queue.is_running();
            thread::park_timeout(WAIT_ASLEEP);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::c_void;

    use super::external::Body;
    use super::*;

    /// Like OpenMP's static schedule: the calling thread takes the first index, and a new thread each other one.
    unsafe extern "C" fn side_by_side(_: i64, end: i64, _: i64, body: Body, context: *mut c_void) -> i32 {
        let context = context.expose_provenance();
        // SAFETY: the body gets its own context.
        let run = move |index| unsafe { body(index, index + 1, std::ptr::with_exposed_provenance_mut(context)) };
        thread::scope(|scope| {
            (1..end).for_each(|index| drop(scope.spawn(move || run(index))));
            run(0);
        });
        0
    }

    /// As inside another parallel region.
    unsafe extern "C" fn in_turn(begin: i64, end: i64, _: i64, body: Body, context: *mut c_void) -> i32 {
        // SAFETY: the body gets its own context.
        unsafe { body(begin, end, context) };
        0
    }

    fn external(threads: usize, parallel_for: ParallelFor) -> Option<ExternalPool> {
        // SAFETY: both functions above wait for their bodies.
        Some(ExternalPool { threads, workers: Some(unsafe { Workers::new(parallel_for) }) })
    }

    /// Runs two tasks side by side. The helper's lasts as long as the call goes on.
    fn beside_an_endless_task(
        pool: Option<ExternalPool>,
        should_stop: &dyn Fn() -> bool,
        own_task: impl Fn() + Sync,
    ) -> Result<()> {
        let (caller, both) = (thread::current().id(), std::sync::Barrier::new(2));
        Team::new(Some(2), pool, Some(should_stop))?.share(2, 2, &|queue| {
            both.wait();
            if thread::current().id() == caller {
                own_task();
                return Ok(());
            }
            while queue.is_running() {
                thread::yield_now();
            }
            Ok(())
        })
    }

    #[test]
    fn an_idle_caller_still_stops_its_helpers() {
        for pool in [None, external(2, side_by_side)] {
            assert_eq!(beside_an_endless_task(pool, &|| true, || ()).unwrap_err().kind(), ErrorKind::Interrupted);
        }
    }

    #[test]
    fn a_panic_stops_the_other_tasks() {
        for pool in [None, external(2, side_by_side)] {
            assert!(catch_unwind(|| beside_an_endless_task(pool, &|| false, || panic!("a task's fault"))).is_err());
        }
    }

    #[test]
    fn each_task_runs_once_however_a_pool_spreads_its_indices() -> Result<()> {
        for pool in [None, external(5, side_by_side), external(5, in_turn)] {
            let runs = [const { AtomicUsize::new(0) }; 100];
            Team::new(Some(5), pool, None)?.share(runs.len(), 5, &|queue| {
                queue.for_each(|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
                Ok(())
            })?;
            assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
        }
        Ok(())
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
