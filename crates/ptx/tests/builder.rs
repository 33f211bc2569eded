//! What the builder settles while it runs. What its instructions do is tested on the simulator and the GPU.

use undivided_ptx::hopper::wgmma;
use undivided_ptx::launch::Address;
use undivided_ptx::{
    Accumulator, Float, Half, I32, Pointer, SharedMemory, Target, TileShape, branch, build, grid, when,
};

fn text(body: impl FnOnce(&Pointer, &mut SharedMemory)) -> String {
    build::<Address>("test", Target::Hopper, 32, body).text
}

#[test]
fn division_by_a_constant_is_exact_up_to_the_largest_value() {
    for divisor in (1..300).chain([641, 65_535, (1 << 30) + 1, i32::MAX]) {
        let last_multiple = i32::MAX / divisor * divisor;
        for value in [0, 1, divisor - 1, divisor, 1_000_003, last_multiple - 1, last_multiple, i32::MAX] {
            let (quotient, remainder) = I32::from(value).div_rem(divisor);
            assert_eq!((quotient.constant(), remainder.constant()), (Some(value / divisor), Some(value % divisor)));
        }
    }
    assert!(!text(|out, _| out.store(grid::thread() / 48 + grid::thread() % 3)).contains("div."));
}

#[test]
fn constants_and_unread_values_emit_nothing() {
    let text = text(|out, _| {
        let (zero, thread) = (I32::from(6) * 7 - 42, grid::thread());
        let _unread = thread * grid::block();
        when(zero.gt(0), || out.store(thread));
        branch(zero.eq(0) | thread.eq(0), || out.store(thread + zero), || unreachable!());
    });
    let instructions: Vec<&str> =
        text.lines().filter(|line| line.ends_with(';')).filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(instructions[5..], ["ld.param.s64", "mov.u32", "st.global.b32", "ret;"]);
}

#[test]
fn a_folded_sum_keeps_a_variables_value_of_that_moment() {
    text(|_, _| {
        let (variable, zero) = (I32::variable(grid::thread()), I32::from(0));
        assert_ne!((variable + zero).to_string(), variable.to_string());
    });
}

#[test]
#[should_panic(expected = "expected a variable to set")]
fn only_variables_are_set() {
    text(|_, _| grid::thread().set(1));
}

#[test]
#[should_panic(
    expected = "at most 232448 bytes of shared memory, got 237568: [(\"keys\", 204800), (\"values\", 32768)]"
)]
fn shared_memory_beyond_the_budget_is_refused_by_name() {
    text(|_, shared| {
        shared.take("keys", 200 << 10, 1024);
        shared.take("values", 32 << 10, 1024);
    });
}

#[test]
#[should_panic(expected = "expected the K of A and the N of the accumulator in wgmma's B")]
fn wgmma_checks_its_shapes() {
    text(|_, shared| {
        let shape = TileShape { element: Float::Half(Half::F16), rows: 64, columns: 128 };
        let tile = shape.at(shared.take("tile", shape.bytes(), TileShape::ALIGNMENT));
        wgmma(&Accumulator::new(64), tile, tile);
    });
}
