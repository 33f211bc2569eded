//! The allocator of a thread block's shared memory.

use crate::{I32, Register, SharedPointer};

/// Hands out parts of a block's shared memory, and checks them against what a block can have.
pub struct SharedMemory {
    base: SharedPointer,
    used: usize,
    parts: Vec<(&'static str, usize)>,
}

impl SharedMemory {
    /// The most that a thread block can have on any GPU. Keeping within a smaller card's is the planner's job.
    pub const MAX_BYTES: usize = 227 << 10;

    pub(crate) fn new() -> Self {
        Self { base: SharedPointer(I32::compute("mov.u32", "shared")), used: 0, parts: Vec::new() }
    }

    /// Takes `bytes` at a multiple of `alignment`, which is at most 1024. Take the most aligned parts first.
    pub fn take(&mut self, name: &'static str, bytes: usize, alignment: usize) -> SharedPointer {
        assert!(
            alignment.is_power_of_two() && alignment <= 1024,
            "expected a power of 2 up to 1024 as the alignment of {name}, got {alignment}"
        );
        let offset = self.used.next_multiple_of(alignment);
        self.used = offset + bytes;
        self.parts.push((name, bytes));
        let (used, budget, parts) = (self.used, Self::MAX_BYTES, &self.parts);
        assert!(used <= budget, "expected at most {budget} bytes of shared memory, got {used}: {parts:?}");
        self.base + offset
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }
}
