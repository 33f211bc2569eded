//! Rounds [superaccumulators](undivided_core::superaccumulator) to floats. A thread takes one.

use undivided_core::superaccumulator::{LIMBS, WORDS, unit};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, I64, Target, parameters};

use super::with_task;

parameters! {
    pub struct Arguments => Parameters {
        sums: Address,
        /// Contiguous.
        totals: Address,
        count: i32,
    }
}

pub fn build(float: Float, target: Target) -> Kernel {
    super::build::<Arguments>("superaccumulator", target, |&Parameters { sums, totals, count }, _| {
        with_task(1, [count], |[index]| {
            let (sum, mut total, mut carry) = (sums.index(index, 8 * WORDS), F32::from(0.0), I64::from(0));
            for limb in 0..LIMBS {
                let whole = sum.index(limb, 8).load::<I64>() + carry;
                let digit = if limb + 1 < LIMBS { whole.halves()[0].widen() } else { whole };
                (total, carry) = (digit.to_float().mul_add(unit(limb), total), (whole - digit).shift_right(32.into()));
            }
            totals.index(index, float.bytes()).store_float(float, total + sum.index(LIMBS, 8).load::<F32>());
        });
    })
}
