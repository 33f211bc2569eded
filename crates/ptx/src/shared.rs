//! The planner of a block's shared memory.

use crate::{I32, Register, SharedPointer, Target};

/// Hands out parts of a block's shared memory, and checks them against the target's budget.
pub struct SharedMemory {
    base: SharedPointer,
    budget: usize,
    used: usize,
    parts: Vec<(&'static str, usize)>,
}

impl Target {
    /// The shared memory that a block can have on every GPU of this target.
    pub const fn shared_bytes(self) -> usize {
        match self {
            Self::Ampere => 99 << 10,
            Self::Hopper => 227 << 10,
        }
    }
}

impl SharedMemory {
    pub(crate) fn new(target: Target) -> Self {
        let base = SharedPointer(I32::compute("mov.u32", "shared"));
        Self { base, budget: target.shared_bytes(), used: 0, parts: Vec::new() }
    }

    /// Takes `bytes` at a multiple of `alignment`, which is at most 1024. Take the most aligned parts first.
    pub fn take(&mut self, name: &'static str, bytes: usize, alignment: usize) -> SharedPointer {
        assert!(alignment.is_power_of_two() && alignment <= 1024, "{name} wants an alignment of {alignment}");
        let offset = self.used.next_multiple_of(alignment);
        self.used = offset + bytes;
        self.parts.push((name, bytes));
        let Self { used, budget, parts, .. } = self;
        assert!(used <= budget, "{used} bytes of shared memory exceed the budget of {budget}: {parts:?}");
        self.base + offset
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }
}
