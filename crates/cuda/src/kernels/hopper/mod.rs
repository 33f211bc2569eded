//! Attention on Hopper: persistent, warp-specialized kernels, in which a producer warpgroup loads tiles for consumer
//! warpgroups that run wgmma.

pub mod backward;
pub mod forward;
pub mod queue;
pub mod roles;
mod row_buffers;
pub mod tma;
mod work_queue;
