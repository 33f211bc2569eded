//! Local memory, for values that must wait outside a thread's registers.

use crate::module::{emit, new_name};
use crate::value::list;
use crate::{F32, I32, Register, grid};

/// An array of f32 in local memory. The driver reserves 1 KB for each thread, so up to that a launch allocates nothing.
pub struct LocalArray {
    name: String,
    length: usize,
}

impl LocalArray {
    /// Uninitialized. `length` is a multiple of 4.
    pub fn new(length: usize) -> Self {
        let name = format!("local{}", new_name());
        emit!(".local .align 16 .b8 {name}[{}];", 4 * length);
        Self { name, length }
    }

    /// With a constant address ptxas would keep the array in registers, so a zero that it cannot know is added.
    fn address(&self) -> I32 {
        I32::compute("mov.u32", &self.name) + (grid::blocks() >> 30) * 16
    }

    pub fn store(&self, values: &[F32]) {
        assert_eq!(values.len(), self.length, "expected as many values as the local array holds");
        let address = self.address();
        for (four, at) in values.chunks(4).zip(0..) {
            emit!("st.local.v4.f32 [{address}+{}], {};", 16 * at, list(four));
        }
    }

    pub fn load(&self) -> Vec<F32> {
        let (address, values): (_, Vec<_>) = (self.address(), (0..self.length).map(|_| F32::unset()).collect());
        for (four, at) in values.chunks(4).zip(0..) {
            emit!("ld.local.v4.f32 {}, [{address}+{}];", list(four), 16 * at);
        }
        values
    }
}
