//! The operations that the lab knows.

pub mod attention;
pub mod basics;
mod decode;
mod experts;
mod fp8;
mod fused;
mod grouped;
pub mod matmul;
mod models;
mod norm;
mod random;
mod rowwise;

use crate::operation::{Kind, Suite};

pub const KINDS: &[Kind] = &[
    attention::KIND,
    decode::KIND,
    matmul::KIND,
    fp8::KIND,
    fused::GATED,
    fused::LOSS,
    grouped::KIND,
    experts::KIND,
    rowwise::SOFTMAX,
    rowwise::ADD,
    norm::NORM,
    norm::ROTARY,
];

pub fn suites() -> impl Iterator<Item = &'static Suite> {
    KINDS.iter().flat_map(|kind| kind.suites).chain(&models::SUITES).chain(&random::SUITES).chain([&basics::SUITE])
}
