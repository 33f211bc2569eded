//! Attention on Hopper: persistent blocks in which one warpgroup moves tiles and the others multiply them.

pub mod backward;
pub mod forward;
pub mod ones;
pub mod queue;
pub mod roles;
pub mod row_sum;
pub mod steps;
mod stream_k;
pub mod tracker;
pub mod transfer;
mod work_queue;
