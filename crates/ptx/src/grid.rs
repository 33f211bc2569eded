//! A thread's indices in the launch, and barriers between the warps of a thread block.

use crate::module::emit;
use crate::{I32, Pred, Register};

/// This thread's index in its block.
pub fn thread() -> I32 {
    I32::compute("mov.u32", "%tid.x")
}

pub fn block() -> I32 {
    I32::compute("mov.u32", "%ctaid.x")
}

pub fn blocks() -> I32 {
    I32::compute("mov.u32", "%nctaid.x")
}

/// `__syncthreads`.
pub fn sync_block() {
    emit!("bar.sync 0;");
}

/// `__syncthreads_or`.
pub fn sync_block_or(test: Pred) -> Pred {
    let any = Pred::unset();
    emit!("bar.red.or.pred {any}, 0, {};", test.in_register());
    any
}

/// One of a thread block's named barriers, 1 to 15, for so many `threads`.
#[derive(Clone, Copy)]
pub struct NamedBarrier {
    pub number: I32,
    pub threads: usize,
}

impl NamedBarrier {
    /// Arrives and waits. All warps that wait must do so at this one instruction.
    pub fn sync(self) {
        emit!("bar.sync {}, {};", self.number, self.threads);
    }

    /// Like [`Self::sync`], for warps that wait at different places in the kernel.
    pub fn sync_unaligned(self) {
        emit!("barrier.sync {}, {};", self.number, self.threads);
    }

    /// Arrives without waiting.
    pub fn arrive(self) {
        emit!("bar.arrive {}, {};", self.number, self.threads);
    }
}
