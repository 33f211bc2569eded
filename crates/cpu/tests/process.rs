//! Scratch memory, failed allocations, interruption and forks. They concern the whole process, so they have a test
//! binary of their own and run one after another.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use undivided_core::attention::{Backward, BackwardViews, Call, Forward, Problem, Saved};
use undivided_core::{DType, ErrorKind, Result, View, bf16};
use undivided_cpu::{Path, Runner};

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static LARGEST_GRANTED: AtomicUsize = AtomicUsize::new(usize::MAX);

struct Metered;

// SAFETY: it only counts or refuses, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_GRANTED.load(Relaxed) {
            return std::ptr::null_mut();
        }
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Metered = Metered;

/// Attention in bf16 on one head, with q = k = 0 and v = 3, so that every output is 3. One runs at a time.
struct Job {
    forward: Forward,
    backward: Backward,
    tensors: [Vec<bf16>; 6],
    _statistics: Vec<f32>,
    _alone: MutexGuard<'static, ()>,
}

const DIM: usize = 64;

impl Job {
    fn new(tokens: usize, window: [i64; 2]) -> Result<Self> {
        static ALONE: Mutex<()> = Mutex::new(());
        let alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tensors = [0.0, 3.0, 0.0, 0.0, 0.0, 0.0].map(|value| vec![bf16::from_f32(value); tokens * DIM]);
        let layout = View::contiguous("q", 0, DType::Bf16, &[1, tokens, 1, DIM])?;
        let [zeros, v, out, dq, dk, dv] = tensors.each_mut().map(|tensor| layout.at(tensor.as_mut_ptr() as u64));
        let problem = Problem::new(&Call { window, ..Call::new(zeros, zeros, v) })?;
        let mut statistics = vec![0.0; 2 * tokens];
        let saved = problem.statistics_layout()?.at(statistics.as_mut_ptr() as u64);
        let forward = Forward::new(problem, &out, None, Some(&saved))?;
        let saved = Saved::Statistics(saved);
        let views = BackwardViews { grad: v, out, saved, grad_lse: None, dq, dk, dv, dbias: None, dsinks: None };
        let backward = Backward::new(problem, &views, true)?;
        Ok(Self { forward, backward, tensors, _statistics: statistics, _alone: alone })
    }

    /// Says whether the output is right.
    fn forward(&mut self, runner: Runner) -> Result<bool> {
        self.tensors[2].fill(bf16::NAN);
        // SAFETY: the views lie in this job's own tensors, and the outputs in separate ones.
        unsafe { runner.forward(&self.forward) }?;
        Ok(self.tensors[2] == self.tensors[1])
    }

    fn backward(&mut self, runner: Runner) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { runner.backward(&self.backward) }
    }
}

fn on(threads: usize) -> Runner<'static> {
    Runner { threads: Some(threads), ..Runner::new(Path::best()) }
}

fn peak_bytes(work: impl FnOnce()) -> usize {
    let before = IN_USE.load(Relaxed);
    PEAK.store(before, Relaxed);
    work();
    PEAK.load(Relaxed) - before
}

#[test]
fn scratch_stays_within_its_bounds() -> Result<()> {
    const TOKENS: usize = 300_000;
    let mut job = Job::new(TOKENS, [8, 8])?;
    for threads in [2, 128] {
        let forward = peak_bytes(|| assert_eq!(job.forward(on(threads)), Ok(true)));
        assert!(forward < 32 << 20, "forward on {threads} threads took {forward} bytes");
        let backward = peak_bytes(|| assert_eq!(job.backward(on(threads)), Ok(())));
        assert!(backward < 2 * TOKENS * DIM * 4 + (32 << 20), "backward on {threads} threads took {backward} bytes");
    }
    Ok(())
}

#[test]
fn a_huge_batch_without_tokens_takes_no_memory() -> Result<()> {
    let mut job = Job::new(1, [-1, -1])?;
    let empty = View::contiguous("q", 0, DType::Bf16, &[1 << 24, 0, 1, DIM])?;
    job.forward = Forward::new(Problem::new(&Call::new(empty, empty, empty))?, &empty, None, None)?;
    assert!(peak_bytes(|| assert!(job.forward(on(2)).is_ok())) < 1 << 20);
    Ok(())
}

#[test]
fn a_batch_too_large_to_list_is_an_error() -> Result<()> {
    let mut job = Job::new(1, [-1, -1])?;
    let mut outputs = vec![bf16::ZERO; 1 << 20];
    let out = View::contiguous("out", outputs.as_mut_ptr() as u64, DType::Bf16, &[1 << 20, 1, 1, 1])?;
    let q = View::new("q", job.forward.problem.q.address, DType::Bf16, out.shape(), &[0; 4])?;
    job.forward = Forward::new(Problem::new(&Call::new(q, q, q))?, &out, None, None)?;
    LARGEST_GRANTED.store(1 << 22, Relaxed);
    let forward = job.forward(on(2));
    LARGEST_GRANTED.store(usize::MAX, Relaxed);
    assert_eq!(forward.map_err(|error| error.kind()), Err(ErrorKind::OutOfMemory));
    Ok(())
}

#[test]
fn a_failed_allocation_is_an_error_and_the_next_call_works() -> Result<()> {
    let mut job = Job::new(1024, [-1, -1])?;
    assert!(job.forward(on(2))?);
    // The first limit refuses the tiles, the second only the sums of dk and dv.
    LARGEST_GRANTED.store(10_000, Relaxed);
    let forward = job.forward(on(2));
    LARGEST_GRANTED.store(100_000, Relaxed);
    let backward = job.backward(on(2));
    LARGEST_GRANTED.store(usize::MAX, Relaxed);
    assert_eq!(forward.map_err(|error| error.kind()), Err(ErrorKind::OutOfMemory));
    assert_eq!(backward.map_err(|error| error.kind()), Err(ErrorKind::OutOfMemory));
    assert!(job.forward(on(2))?);
    job.backward(on(2))
}

#[test]
fn a_call_stops_when_asked() -> Result<()> {
    let mut job = Job::new(4096, [-1, -1])?;
    let asked = Cell::new(0);
    let the_second_time = || asked.replace(asked.get() + 1) % 2 == 1;
    // With several threads, the others could finish before this one is asked again.
    for (threads, should_stop) in [(3, &(|| true) as &dyn Fn() -> bool), (1, &the_second_time)] {
        let runner = Runner { should_stop: Some(should_stop), ..on(threads) };
        assert_eq!(job.backward(runner).map_err(|error| error.kind()), Err(ErrorKind::Interrupted));
        assert_eq!(job.forward(runner).map_err(|error| error.kind()), Err(ErrorKind::Interrupted));
    }
    assert!(job.tensors[2].iter().any(|value| value.is_nan()), "the call ran to its end");
    assert!(job.forward(on(3))?);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_forked_child_gets_threads_of_its_own() -> Result<()> {
    let mut job = Job::new(512, [-1, -1])?;
    assert!(job.forward(on(2))?);
    let mut status = -1;
    // SAFETY: the child only computes and exits, and the alarm ends it if it hangs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                libc::_exit(i32::from(job.forward(on(2)) != Ok(true)))
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
    Ok(())
}
