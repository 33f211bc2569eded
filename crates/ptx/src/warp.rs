//! Warp collectives. All 32 lanes must take part.

use std::ops::Add;

use crate::module::emit;
use crate::{I32, Pred, Register, grid};

pub const LANES: usize = 32;

pub fn lane() -> I32 {
    grid::thread() % LANES
}

/// This warp's index in its block.
pub fn index() -> I32 {
    uniform(grid::thread() / LANES)
}

/// `__syncwarp`.
pub fn sync() {
    emit!("bar.warp.sync -1;");
}

/// The `value` of the given lane.
pub fn shuffle<R: Register>(value: R, lane: impl Into<I32>) -> R {
    R::compute("shfl.sync.idx.b32", format_args!("{}, {}, 31, -1", value.in_register(), lane.into()))
}

/// Lane 0's value. It tells ptxas that the value is warp-uniform, which keeps branches and addresses in uniform
/// registers.
pub fn uniform(value: I32) -> I32 {
    if value.constant().is_some() { value } else { shuffle(value, 0) }
}

/// Combines the values of each `lanes` adjacent lanes, a power of two. All of them get the same result.
pub fn reduce<R: Register>(value: R, lanes: usize, combine: impl Fn(R, R) -> R) -> R {
    (0..lanes.ilog2()).fold(value.in_register(), |value, bit| {
        combine(value, R::compute("shfl.sync.bfly.b32", format_args!("{value}, {}, 31, -1", 1 << bit)))
    })
}

/// The sum over all lanes, in all lanes.
pub fn sum<R: Register + Add<Output = R>>(value: R) -> R {
    reduce(value, LANES, R::add)
}

pub fn any(test: Pred) -> Pred {
    if test.constant().is_some() { test } else { Pred::compute("vote.sync.any.pred", format_args!("{test}, -1")) }
}

/// Bit `i` is lane `i`'s test.
pub fn ballot(test: Pred) -> I32 {
    I32::compute("vote.sync.ballot.b32", format_args!("{}, -1", test.in_register()))
}

/// The sum of `value` over this lane and those below it.
pub fn inclusive_sum(value: I32) -> I32 {
    let own = lane();
    (0..LANES.ilog2())
        .map(|bit| 1usize << bit)
        .fold(value, |sum, apart| sum + own.ge(apart).select(shuffle(sum, (own - apart) & (LANES - 1)), 0))
}
