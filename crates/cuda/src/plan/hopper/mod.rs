//! The launches of the Hopper kernels.

mod backward;
pub mod eight_bit;
pub mod forward;

pub use self::backward::backward;
pub use self::forward::forward;
