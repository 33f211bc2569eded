//! Sizes that set the speed, each with its reason.

use std::time::Duration;

/// Queries in a panel: four AVX-512 vectors, the width of the GEMM's register tile, and one block of a mask's
/// table. It sets the order of the backward pass's sums, so it must not depend on the machine's threads.
pub const PANEL: usize = 64;

/// Keys in a block. A block's scores and one operand at dim 64 take 16 KB each, and share a 32 KB L1 cache.
pub const KEY_BLOCK: usize = 64;

/// Keys of a bias's gradient that one task sums: enough to pay for transposing a panel.
pub const BIAS_SPAN: usize = 8 * KEY_BLOCK;

/// The panels of a task all visit each key block, so they must stay in L2. Most cores have 512 KB or more.
const TASK_BYTES: usize = 512 << 10;

/// All threads' tiles together. It leaves room for the lists of sequences within 32 MB.
pub const SCRATCH_BYTES: usize = 24 << 20;

/// Waking a thread of our own pool takes about as long as this many multiply-adds (40 µs).
pub const WORK_PER_SLEEPING_THREAD: u64 = 2 << 20;

/// torch's workers spin between operations, so they start within a few microseconds.
pub const WORK_PER_SPINNING_THREAD: u64 = 256 << 10;

/// A wait for another thread is usually short. If it is not, that thread may need this core.
pub const SPINS_BEFORE_YIELDING: usize = 200;

/// How long the calling thread waits for the others before it sleeps: beyond this, waking up again costs little.
pub const WAIT_AWAKE: Duration = Duration::from_micros(500);

/// How long it then sleeps before it asks again whether to stop: too short for a person to notice.
pub const WAIT_ASLEEP: Duration = Duration::from_millis(20);

/// With fewer tasks for each thread, the last ones leave cores idle; with more, operands are packed more often.
pub const TASKS_PER_THREAD: usize = 4;

/// Each thread's last task is cut into this many, each half of what is left, so that threads end together even if one
/// core is slower. Every part packs the keys again.
pub const LAST_TASK_PARTS: usize = 4;

/// Cache lines that a GEMM asks for at a time. A core tracks 16 to 24 misses, and the GEMM has some of its own.
pub const PREFETCHED_LINES: usize = 4;

/// A GEMM's steps for each such request: about 200 cycles. Twice as often was no faster.
pub const STEPS_PER_PREFETCH: usize = 16;

/// Rows between the one that is packed and the one that is prefetched: about memory's latency.
pub const PACKED_AHEAD: usize = 8;

/// Those requests for each of AMX's steps along K. A block's keys and values then arrive during one panel's GEMMs.
pub const AMX_PREFETCHES_PER_STEP: usize = 4;

/// The next block of keys is prefetched this many panels before it is needed: time enough to fetch four tensors' rows,
/// but not to lose them again, as rows with a large stride share few of the cache's sets.
pub const PREFETCH_LEAD: usize = 4;

/// A forward pass with up to this many queries takes the decode kernel. On 2048 keys that is 2 to 5 times as fast for
/// one query, about even for 8, and slower for 16.
pub const DECODE_QUERIES: usize = 8;
/// With fewer keys for each query, the forward kernel is as fast.
pub const DECODE_KEYS_PER_QUERY: usize = 16;

/// Split-KV: each split has at least this many keys, so that one sequence can occupy many threads. Combining two
/// splits costs about as much as one key.
pub const SPLIT_KEYS: usize = 1024;
/// With a few KV heads, this many splits are enough for the largest CPUs.
pub const MAX_SPLITS: usize = 32;

/// A forward pass with at most this many panels in all takes split-KV too, if its keys make as many splits. Otherwise
/// it would leave most of a server's cores idle.
pub const SPLIT_PANELS: usize = 4;

/// The KV heads that are interleaved on a block of a cache. Their rows of a slot are neighbours, and make half a page.
pub const INTERLEAVED_HEADS: usize = 8;

/// Up to this many rows read a cache where it lies. More gain from a copy that is laid out for their GEMMs. The
/// second is for 16 registers, or for dims that end within a vector: either costs more for each few rows.
pub const STREAMED_ROWS: [usize; 2] = [32, 8];

/// Loading a row from memory takes about as long as multiplying it by this many others.
pub const LOAD_ROWS: usize = 16;

/// The bytes of one thread's tiles.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub fixed: usize,
    pub per_panel: usize,
}

impl Footprint {
    /// How many of `threads` fit the scratch budget.
    pub fn threads_within_budget(self, threads: usize) -> usize {
        (SCRATCH_BYTES / (self.fixed + self.per_panel)).clamp(1, threads)
    }

    /// How many of a problem's `panels` share each packed block of keys.
    pub fn panels_per_task(self, panels: usize, threads: usize) -> usize {
        let bytes = TASK_BYTES.min((SCRATCH_BYTES / threads).saturating_sub(self.fixed));
        // Each thread's last task is cut into parts, which balances them better than more tasks would.
        (panels / threads).min(bytes / self.per_panel).max(1)
    }
}
