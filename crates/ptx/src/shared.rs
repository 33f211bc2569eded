//! The planner of a block's shared memory.

use crate::{I32, Register, SharedPointer};

/// Hands out parts of a block's shared memory, and checks them against what a block can have.
pub struct SharedMemory {
    base: SharedPointer,
    used: usize,
    parts: Vec<(&'static str, usize)>,
}

impl SharedMemory {
    /// That a block can have on any GPU. Keeping within a smaller card's is the planner's job.
    pub const MAX_BYTES: usize = 227 << 10;

    pub(crate) fn new() -> Self {
        Self { base: SharedPointer(I32::compute("mov.u32", "shared")), used: 0, parts: Vec::new() }
    }

    /// Takes `bytes` at a multiple of `alignment`, which is at most 1024. Take the most aligned parts first.
    pub fn take(&mut self, name: &'static str, bytes: usize, alignment: usize) -> SharedPointer {
        assert!(alignment.is_power_of_two() && alignment <= 1024, "{name} wants an alignment of {alignment}");
        let offset = self.used.next_multiple_of(alignment);
        self.used = offset + bytes;
        self.parts.push((name, bytes));
        let (used, budget, parts) = (self.used, Self::MAX_BYTES, &self.parts);
        assert!(used <= budget, "{used} bytes of shared memory exceed the budget of {budget}: {parts:?}");
        self.base + offset
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }
}
