//! The operations that the lab knows.

pub mod attention;

use crate::operation::{Kind, Suite};

pub const KINDS: &[Kind] = &[attention::KIND];

pub fn suites() -> impl Iterator<Item = &'static Suite> {
    KINDS.iter().flat_map(|kind| kind.suites)
}
