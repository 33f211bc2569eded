//! The sum of each row's rounded weights, which its output is divided by. It is a further column of the row's sums.

use undivided_ptx::{Accumulator, F32, Fragments};

use super::ones::Ones;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowSum {
    /// The tensor cores make it, from [`Ones`].
    Ones,
    /// Each thread adds up its own share.
    Additions,
}

impl RowSum {
    /// What a thread's column starts with, for a row's `total`.
    pub fn share(self, total: F32) -> F32 {
        if self == Self::Ones { total } else { total * 0.25 }
    }

    /// Call it before each product of `weights`.
    pub fn count(self, sums: &Accumulator, weights: &Fragments) {
        if self == Self::Additions {
            Ones::totals(sums).into_iter().zip(weights.row_sums()).for_each(|(total, sum)| total.set(total + sum));
        }
    }

    pub fn totals(self, sums: &Accumulator) -> [F32; 2] {
        Ones::totals(sums).map(|own| if self == Self::Ones { own } else { Accumulator::quad_reduce(own, |a, b| a + b) })
    }
}
