//! Structured control flow. A test that is constant picks its side while the kernel is built.
//!
//! A value made inside a body must not be used after it: set a variable instead.

use crate::module::{emit, new_name};
use crate::{I32, Pred, Register};

pub fn when(test: Pred, body: impl FnOnce()) {
    match test.constant() {
        Some(true) => body(),
        Some(false) => {}
        None => {
            let label = new_name();
            emit!("@!{test} bra END{label};");
            body();
            emit!("END{label}:");
        }
    }
}

pub fn branch(test: Pred, yes: impl FnOnce(), no: impl FnOnce()) {
    match test.constant() {
        Some(true) => yes(),
        Some(false) => no(),
        None => {
            let label = new_name();
            when(test, || {
                yes();
                emit!("bra END{label};");
            });
            no();
            emit!("END{label}:");
        }
    }
}

/// Runs `body`, and again for as long as it returns true.
pub fn repeat(body: impl FnOnce() -> Pred) {
    let label = new_name();
    emit!("LOOP{label}:");
    // Kernels unroll in Rust, where they want it.
    emit!(".pragma \"nounroll\";");
    let again = body().in_register();
    emit!("@{again} bra LOOP{label};");
}

/// `test` is emitted twice: before the loop and at its end.
pub fn repeat_while(test: impl Fn() -> Pred, body: impl FnOnce()) {
    when(test(), || {
        repeat(|| {
            body();
            test()
        });
    });
}

/// Runs `body` on `start`, `start + step`, … below `end`.
pub fn for_range(start: impl Into<I32>, end: impl Into<I32>, step: impl Into<I32>, body: impl FnOnce(I32)) {
    let (index, end, step) = (I32::variable(start), end.into(), step.into());
    repeat_while(
        || index.lt(end),
        || {
            body(index.now());
            index.set(index + step);
        },
    );
}

/// Repeats `test` until it holds.
pub fn spin_until(test: impl FnOnce() -> Pred) {
    let label = new_name();
    emit!("SPIN{label}:");
    let done = test();
    emit!("@!{done} bra SPIN{label};");
}

/// A predicate that is always true, though ptxas cannot know that. No launch has 2³⁰ blocks, and each test differs so
/// that none can be merged.
fn always() -> Pred {
    crate::grid::blocks().ne((1 << 30) + new_name().cast_signed())
}

/// Runs `body` in a basic block of its own, which keeps ptxas from interleaving it with the code around it.
pub fn schedule_barrier(body: impl FnOnce()) {
    when(always(), body);
}

/// Never runs `body`, but ptxas must keep the registers that it reads live until here.
pub fn keep_alive(body: impl FnOnce()) {
    when(!always(), body);
}
