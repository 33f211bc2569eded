//! The cases. A kernel variant takes about a second to compile, so most share a type and a head dim.

mod corners;
mod eight_bit;
mod extremes;
mod features;
mod functions;
mod known;
mod random;
mod shapes;

pub use random::random;

use crate::{Case, Tier};

/// Every case up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let named = [known::cases(), features::cases(), shapes::cases(), corners::cases(), extremes::climbs()];
    let named = [named.concat(), functions::cases(), eight_bit::cases()].concat();
    let seeded = (0..48).map(|seed| random(seed, Tier::Tiny)).chain((48..72).map(|seed| random(seed, Tier::Medium)));
    named.into_iter().chain(seeded).chain((0..24).map(extremes::extreme)).filter(|case| case.tier() <= tier).collect()
}
