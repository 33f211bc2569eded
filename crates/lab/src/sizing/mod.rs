//! `undivided sweep` and `undivided size`: how speed depends on sizes, and which sizes a model should have.

mod config;
mod families;
mod keys;
mod measure;
mod model;
mod moe;
mod prediction;
mod proposals;
pub mod size;
mod sizes;
pub mod sweep;

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
