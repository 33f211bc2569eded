//! `wgmma` on FP8 and INT8. A GPU must give the same bits, so these pin the model of FP8's short accumulator.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{Sample, fill_shared, swizzled};

const DEPTH: usize = 128;
const COLUMNS: usize = 32;
const ONE: u8 = 0x38;

#[derive(Clone, Copy)]
enum First {
    Float(f32),
    /// It makes the bytes signed integers.
    Integer(i32),
}

/// The rows of A and then those of Bᵀ come from `byte`, by row and k. `first` is the first element of the product.
fn wgmma(name: &str, in_registers: bool, first: First, mut byte: impl FnMut(usize, usize) -> u8) -> Sample {
    let mut input = vec![0; (64 + COLUMNS) * DEPTH];
    (0..input.len()).for_each(|at| input[swizzled(at, DEPTH)] = byte(at / DEPTH, at % DEPTH));
    // `%b` is the thread's first row, and `%c` its place in the quad.
    let mut body = fill_shared(input.len())
        + "and.b32 %b, %thread, 31; shr.u32 %b, %b, 2; mad.lo.s32 %b, %warp, 16, %b; and.b32 %c, %thread, 3;\n";
    let (sum, types, signs, first) = match first {
        First::Float(first) => ("%f", "f32.e4m3.e4m3", ", 1, 1", first.to_bits()),
        First::Integer(first) => ("%r", "s32.s8.s8", "", first.cast_unsigned()),
    };
    let sums = (4..4 + COLUMNS / 2).map(|index| format!("{sum}{index}")).collect::<Vec<_>>().join(", ");
    for step in 0..DEPTH / 32 {
        for register in 0..4 {
            body += &format!(
                "and.b32 %x, %b, 7; xor.b32 %x, %x, {}; mad.lo.s32 %a, %x, 16, %shared; mad.lo.s32 %a, %b, {DEPTH}, %a;
                mad.lo.s32 %a, %c, 4, %a; ld.shared.b32 %r{register}, [%a+{}];\n",
                2 * step + register / 2,
                register % 2 * 8 * DEPTH
            );
        }
        let [a, b] = [0, 64 * DEPTH].map(|start| 1 << 62 | 64 << 32 | 1 << 16 | (start + 32 * step) >> 4);
        let left = if in_registers { "{%r0, %r1, %r2, %r3}" } else { "%A" };
        body += &format!(
            "shr.u32 %a, %shared, 4; cvt.u64.u32 %C, %a; add.s64 %A, %C, {a:#x}; add.s64 %B, %C, {b:#x};
            setp.ne.u32 %p, %block, {step}; wgmma.fence.sync.aligned;
            wgmma.mma_async.sync.aligned.m64n{COLUMNS}k32.{types} {{{sums}}}, {left}, %B, %p{signs};
            wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\n"
        );
    }
    body += &format!("mad.wide.u32 %place, %thread, {}, %output;\n", 2 * COLUMNS);
    (0..COLUMNS / 2).for_each(|at| body += &format!("st.global.b32 [%place+{}], {sum}{};\n", 4 * at, 4 + at));
    Sample { input, output_words: 64 * COLUMNS, ..Sample::new(name, 128, &body, vec![first]) }
}

pub fn samples() -> Vec<Sample> {
    let mut random = SmallRng::seed_from_u64(0);
    let mut samples = Vec::new();
    for (in_registers, least) in [(false, 0), (true, 0), (false, 0x60)] {
        let name = format!("wgmma e4m3 of random bytes from {least:#x}, with A in registers: {in_registers}");
        let byte =
            |row, _| if row % 64 == 0 { ONE } else { random.random_range(least..0x7F) | random.random::<u8>() << 7 };
        samples.push(wgmma(&name, in_registers, First::Float(DEPTH as f32), byte));
    }
    // 128² and then 127 ones, each of which is below the sum's last bit.
    samples.push(wgmma(
        "wgmma e4m3 drops small terms",
        false,
        First::Float(16384.0),
        |_, k| if k == 0 { 0x70 } else { ONE },
    ));
    let byte = |row, _| {
        if row == 0 {
            127
        } else if row == 64 {
            0x80
        } else {
            random.random()
        }
    };
    samples.push(wgmma("wgmma s8 of random bytes", false, First::Integer(-127 * 128 * DEPTH as i32), byte));
    samples
}
