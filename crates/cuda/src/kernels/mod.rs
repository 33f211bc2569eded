//! Kernels as functions from a configuration to PTX.

use undivided_ptx::launch::Kernel;

/// Names one kernel, with all that its text depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Variant {}

impl Variant {
    pub fn build(&self) -> Kernel {
        match *self {}
    }
}
