//! The pool of flags: small zeroed slots for kernels' counters and semaphores, which the kernels leave zero.
//!
//! Plans that may run concurrently need different slots. A stream's plans run in order, so each stream keeps one for
//! good. A captured plan runs wherever its graph is launched, so each stream of a capture gets a slot that the graph
//! holds until it is destroyed.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{self, CUuserObject_flags, CUuserObjectRetain_flags};
use rustc_hash::FxHashMap;
use undivided_core::Result;
use undivided_ptx::launch::FLAG_BYTES;

use super::context::Context;
use super::driver::{RelaxedCapture, call, lock};
use super::{Buffer, Gpu, OwnedStream, Stream};

const SLOTS: usize = 1024;
/// The driver does not tell when a stream dies, so streams may not take the slots that graphs would give back.
const STREAM_SLOTS: usize = SLOTS / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Owner {
    Stream(u64),
    /// A capturing stream may not be asked for its id. Its handle stands in, with the thread, since all per-thread
    /// streams share one handle.
    Capture {
        id: u64,
        handle: usize,
        thread: ThreadId,
    },
}

struct Ledger {
    free: Vec<usize>,
    owners: FxHashMap<Owner, usize>,
    streams: usize,
}

impl Ledger {
    fn new() -> Self {
        Self { free: (0..SLOTS).collect(), owners: FxHashMap::default(), streams: 0 }
    }

    /// The owner's slot, and whether it is new to it.
    fn take(&mut self, owner: Owner) -> Option<(usize, bool)> {
        if let Some(&slot) = self.owners.get(&owner) {
            return Some((slot, false));
        }
        let is_stream = matches!(owner, Owner::Stream(_));
        if is_stream && self.streams == STREAM_SLOTS {
            return None;
        }
        let slot = self.free.pop()?;
        self.streams += usize::from(is_stream);
        self.owners.insert(owner, slot);
        Some((slot, true))
    }

    fn give_back(&mut self, owner: Owner) {
        self.free.extend(self.owners.remove(&owner));
    }
}

pub(super) struct FlagPool {
    memory: Buffer,
    /// Never held across a call of the driver, whose own thread takes it when a graph dies.
    ledger: Mutex<Ledger>,
    locks: Vec<Mutex<()>>,
}

pub(super) struct Slot {
    pub address: u64,
    launch_lock: &'static Mutex<()>,
}

impl Slot {
    /// Held while a plan is launched, so that two threads on one stream do not interleave their plans' launches.
    pub fn launch_lock(&self) -> MutexGuard<'static, ()> {
        lock(self.launch_lock)
    }
}

impl FlagPool {
    /// It is zeroed on a stream of its own, since the caller's may be busy or capturing.
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let zeroing = OwnedStream::new(gpu)?;
        let memory = Buffer::lasting(gpu, SLOTS * FLAG_BYTES)?;
        // SAFETY: the buffer has that size, and outlives the wait.
        unsafe { zeroing.stream().fill(memory.address(), 0, SLOTS * FLAG_BYTES) }?;
        zeroing.stream().synchronize()?;
        Ok(Self { memory, ledger: Mutex::new(Ledger::new()), locks: (0..SLOTS).map(|_| Mutex::new(())).collect() })
    }

    /// The slot for the stream's next plan, unless all are taken. Its context must be current.
    pub fn slot_for(stream: Stream, context: &'static Context) -> Result<Option<Slot>> {
        let _relaxed = RelaxedCapture::new()?;
        let pool = context.flag_pool.get(|| Self::new(stream.gpu()))?;
        let capture = stream.capture_in_progress()?;
        let owner = match capture {
            Some((id, _)) => Owner::Capture { id, handle: stream.handle().addr(), thread: thread::current().id() },
            None => Owner::Stream(stream.id()?),
        };
        let Some((slot, is_new)) = lock(&pool.ledger).take(owner) else { return Ok(None) };
        if let (Some((_, graph)), true) = (capture, is_new) {
            Loan { pool, owner }.until_the_end_of(graph)?;
        }
        let address = pool.memory.address() + (slot * FLAG_BYTES) as u64;
        Ok(Some(Slot { address, launch_lock: &pool.locks[slot] }))
    }
}

/// Gives a slot back when it is dropped.
struct Loan {
    pool: &'static FlagPool,
    owner: Owner,
}

impl Loan {
    /// The driver drops it once the graph, its clones, its executables and their launches are all gone.
    fn until_the_end_of(self, graph: sys::CUgraph) -> Result<()> {
        unsafe extern "C" fn end(loan: *mut c_void) {
            // SAFETY: it is the box made below, and is ended once.
            drop(unsafe { Box::from_raw(loan.cast::<Loan>()) });
        }
        let (loan, mut object) = (Box::into_raw(Box::new(self)).cast(), std::ptr::null_mut());
        let no_sync = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the graph lives while it is captured. The object owns the box, and the graph the object.
        unsafe {
            call!(cuUserObjectCreate(&mut object, loan, Some(end), 1, no_sync)).inspect_err(|_| end(loan))?;
            call!(cuGraphRetainUserObject(graph, object, 1, moved)).inspect_err(|_| {
                let _ = call!(cuUserObjectRelease(object, 1));
            })
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.pool.ledger).give_back(self.owner);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn owners_keep_distinct_slots_and_graphs_give_theirs_back() {
        let capture = |id| Owner::Capture { id, handle: 0, thread: thread::current().id() };
        let mut ledger = Ledger::new();
        let streams: Vec<_> = (0..SLOTS as u64).filter_map(|id| ledger.take(Owner::Stream(id))).collect();
        let graphs: Vec<_> = (0..SLOTS as u64).filter_map(|id| ledger.take(capture(id))).collect();
        assert_eq!((streams.len(), graphs.len()), (STREAM_SLOTS, SLOTS - STREAM_SLOTS));
        assert_eq!(streams.iter().chain(&graphs).collect::<HashSet<_>>().len(), SLOTS);
        assert_eq!(ledger.take(Owner::Stream(3)), Some((streams[3].0, false)));
        assert_eq!(ledger.take(capture(9999)), None);
        ledger.give_back(capture(7));
        assert_eq!(ledger.take(capture(9999)), Some((graphs[7].0, true)));
    }
}
