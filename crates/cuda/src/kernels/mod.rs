//! Kernels as functions from a configuration to PTX.

pub(crate) mod hopper;
pub(crate) mod parts;
pub(crate) mod plain;

use undivided_ptx::launch::Kernel;

/// Names one kernel, with all that its text depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Forward(hopper::forward::Config),
    Backward(hopper::backward::Config),
    RowTerms(plain::row_terms::Config),
    Gather(plain::gather::Config),
    MaskBlocks(plain::mask_blocks::Config),
}

impl Variant {
    pub fn build(&self) -> Kernel {
        match self {
            Self::Forward(config) => config.build(),
            Self::Backward(config) => config.build(),
            Self::RowTerms(config) => config.build(),
            Self::Gather(config) => config.build(),
            Self::MaskBlocks(config) => config.build(),
        }
    }
}
