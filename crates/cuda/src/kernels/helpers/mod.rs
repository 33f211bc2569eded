//! Small kernels that only read and write global memory.

pub mod bias_blocks;
pub mod block_lists;
pub mod cross_entropy;
pub mod dq_convert;
pub mod eight_bit;
pub mod function_mask;
pub mod mask_blocks;
pub mod merge;
pub mod preprocess;
pub mod realign;
pub mod split_k_reduce;
pub mod strided_sum;
pub mod superaccumulator;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{I32, I64, Parameter, Pointer, Pred, SharedMemory, Target, grid, hopper, parameters, when};

pub const THREADS: usize = 256;
/// The widest load or store.
pub const VECTOR_BYTES: usize = 16;
/// Of L1 and L2.
pub const LINE_BYTES: usize = 128;

parameters! {
    pub struct TensorArguments => TensorParameters {
        address: Address,
        /// In bytes.
        strides: [i64; 4],
    }
}

impl TensorParameters {
    /// Missing indices are zero.
    pub fn at(&self, indices: &[I32]) -> Pointer {
        self.address.strided(indices, &self.strides)
    }
}

/// Loads an int32 or an int64, saturated to 32 bits. It is 0 unless it `exists`.
pub fn load_index(place: Pointer, exists: Pred, bytes: usize) -> I32 {
    let words = place.load_words_if(exists, bytes, 0);
    match words[..] {
        [low, high] => high.eq(low >> 31).select(low, high.lt(0).select(i32::MIN, i32::MAX)),
        _ => words[0],
    }
}

/// Programmatic dependent launch: waits for the previous kernel, then lets the next one start. On Hopper it must
/// precede any access to global memory.
pub fn griddep_sync(target: Target) {
    if target == Target::Hopper {
        hopper::griddep_wait();
        hopper::griddep_launch_dependents();
    }
}

/// Builds a kernel of [`THREADS`] threads that starts with [`griddep_sync`].
pub fn build<A: Parameter>(name: &str, target: Target, body: impl FnOnce(&A::InKernel, &mut SharedMemory)) -> Kernel {
    undivided_ptx::build::<A>(name, target, THREADS, |parameters, shared| {
        griddep_sync(target);
        body(parameters, shared);
    })
}

/// The indices of this thread's task within `extents`, last axis fastest. Each `threads` adjacent threads have the
/// same task. The first index may be beyond its extent.
pub fn task<const RANK: usize>(threads: usize, extents: [I32; RANK]) -> [I32; RANK] {
    let mut number = grid::block().widen() * (THREADS / threads) as i64 + (grid::thread() / threads).widen();
    let mut indices = extents;
    for axis in (1..RANK).rev() {
        (number, indices[axis]) = I64::div_rem(number, extents[axis]);
    }
    indices[0] = number.halves()[0];
    indices
}

/// Runs `body` on this thread's [`task`], if it has one.
pub fn with_task<const RANK: usize>(threads: usize, extents: [I32; RANK], body: impl FnOnce([I32; RANK])) {
    let indices = task(threads, extents);
    when(indices[0].lt(extents[0]), || body(indices));
}
