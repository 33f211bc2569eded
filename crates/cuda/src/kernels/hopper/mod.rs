//! Attention on Hopper: persistent blocks in which one warpgroup moves tiles and the others multiply them.

pub mod backward;
pub mod forward;
mod handover;
mod items;
pub mod ones;
pub mod pipeline;
pub mod queue;
pub mod steps;
pub mod tally;
pub mod tracker;
pub mod transfer;
