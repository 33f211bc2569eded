//! Instructions on one lane's values. A row reads `%a`, `%b` and `%c` (64 bits: `%A`, `%B`, `%C`) and `%q`, which
//! says that `%c` is odd, and writes `%x`, `%X` or `%p`. Thread 0 gets the row's inputs, whose result is known; the
//! others get every pair of edge values, for the comparison with a GPU.

use super::Sample;

const INTEGER_ROWS: &[(&str, [i64; 3], i64)] = &[
    ("add.s32 %x, %a, %b", [-1, 3, 0], 2),
    ("sub.s64 %X, %A, %B", [1, 3, 0], -2),
    ("mul.lo.s32 %x, %a, %b", [0x10001, 0x10001, 0], 0x20001),
    ("mul.lo.s64 %X, %A, %B", [1 << 32, -3, 0], -3 << 32),
    ("mul.hi.u32 %x, %a, %b", [-1, 3, 0], 2),
    ("mul.hi.s32 %x, %a, %b", [-1, 3, 0], 0xFFFF_FFFF),
    ("mul.hi.u64 %X, %A, %B", [-1, -1, 0], -2),
    ("mul.wide.u32 %X, %a, %b", [-1, 2, 0], 0x1_FFFF_FFFE),
    ("mad.lo.s32 %x, %a, %b, %c", [2, 3, 4], 10),
    ("mad.wide.s32 %X, %a, %b, %C", [-1, 2, 1 << 40], (1 << 40) - 2),
    ("or.b32 %b, %b, 1; div.u32 %x, %a, %b", [-1, 3, 0], 0x5555_5555),
    ("or.b64 %B, %B, 1; div.u64 %X, %A, %B", [3 << 40, 3, 0], 1 << 40),
    ("or.b32 %b, %b, 1; rem.u32 %x, %a, %b", [17, 5, 0], 2),
    ("div.s32 %x, %a, 7", [-20, 0, 0], 0xFFFF_FFFE),
    ("rem.s32 %x, %a, 7", [-20, 0, 0], 0xFFFF_FFFA),
    ("min.s32 %x, %a, %b", [-1, 1, 0], 0xFFFF_FFFF),
    ("min.u32 %x, %a, %b", [-1, 1, 0], 1),
    ("max.s64 %X, %A, %B", [-1, 1, 0], 1),
    ("abs.s32 %x, %a", [-5, 0, 0], 5),
    ("neg.s64 %X, %A", [5, 0, 0], -5),
    ("and.b32 %x, %a, %b; xor.b32 %x, %x, %c", [12, 10, 1], 9),
    ("not.b64 %X, %A", [0, 0, 0], -1),
    ("shl.b32 %x, %a, %b", [1, 32, 0], 0),
    ("shl.b64 %X, %A, %b", [1, 32, 0], 1 << 32),
    ("shr.s32 %x, %a, %b", [-8, 40, 0], 0xFFFF_FFFF),
    ("shr.u32 %x, %a, %b", [-8, 28, 0], 15),
    ("shr.s64 %X, %A, %b", [-8, 2, 0], -2),
    ("popc.b32 %x, %a", [-2, 0, 0], 31),
    ("clz.b32 %x, %a", [5, 0, 0], 29),
    ("bfind.u32 %x, %a", [0, 0, 0], 0xFFFF_FFFF),
    ("bfind.s32 %x, %a", [-6, 0, 0], 2),
    ("brev.b32 %x, %a", [3, 0, 0], 0xC000_0000),
    ("prmt.b32 %x, %a, %b, %c", [0x8322_1100, 0x7766_5544, 0xB714], 0xFF77_1144),
    ("selp.b64 %X, %A, %B, %q", [5, 6, 1], 5),
    ("setp.lt.s32 %p, %a, %b", [-1, 0, 0], 1),
    ("setp.lt.u32 %p, %a, %b", [-1, 0, 0], 0),
    ("setp.ge.s64 %p, %A, %B", [1 << 32, 1, 0], 1),
    ("setp.ne.and.s32 %p, %a, %b, %q", [1, 2, 0], 0),
    ("setp.eq.s32 %p, %a, %b; not.pred %p, %p; xor.pred %p, %p, %q", [1, 2, 0], 1),
    ("mov.b64 %X, {%a, %b}", [-1, 2, 0], 0x2_FFFF_FFFF),
    ("mov.b64 {%c, %x}, %A", [7 << 32, 0, 0], 7),
    ("cvt.s64.s32 %X, %a", [0xFFFF_FFFE, 0, 0], -2),
    ("cvt.u64.u32 %X, %a", [-2, 0, 0], 0xFFFF_FFFE),
    ("cvt.s32.s8 %x, %a", [0x180, 0, 0], 0xFFFF_FF80),
    ("cvt.u16.u32 %x, %a", [0x12345, 0, 0], 0x2345),
    ("cvt.sat.s32.s64 %x, %A", [1 << 40, 0, 0], 0x7FFF_FFFF),
    ("cvt.rn.f32.s32 %x, %a", [(1 << 24) + 1, 0, 0], 0x4B80_0000),
    ("cvt.rn.f32.u64 %x, %A", [-1, 0, 0], 0x5F80_0000),
    ("mov.b32 {%h0, %h1}, %a; cvt.rn.f16x2.e4m3x2 %x, %h1", [0x7E81_0000, 0, 0], 0x5F00_9800),
    ("fma.rn.bf16x2 %x, %a, %b, %c", [0x0010_4000, 0x7B80_4040, 0x8000_3F80], 0x3B00_40E0),
    ("fma.rn.f16x2 %x, %a, %b, %c", [0x0080_4000, 0x5C00_4200, 0x8000_3C00], 0x1800_4700),
    ("ld.global.s8 %x, [%place+1]", [0x8000, 0, 0], 0xFFFF_FF80),
    ("ld.global.u16 %x, [%place+2]", [0x8000_0000, 0, 0], 0x8000),
    ("st.global.u8 [%place+1], %b; ld.global.u32 %x, [%place]", [0x11_2233, 0x4455, 0], 0x11_5533),
    ("atom.global.max.s32 %c, [%place], %b; ld.global.u32 %x, [%place]", [-1, 2, 0], 2),
    ("atom.global.inc.u32 %c, [%place], %b; ld.global.u32 %x, [%place]", [4, 4, 0], 0),
    ("atom.global.exch.b64 %X, [%place], %B", [9, 4, 0], 9),
    ("atom.global.cas.b32 %x, [%place], %b, %c; ld.global.u32 %x, [%place]", [4, 4, 7], 7),
];

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

/// With the relative error that PTX allows, and some room.
const FLOAT_ROWS: &[(&str, [f32; 3], f32, f32)] = &[
    ("add.rn.f32 %x, %a, %b", [16_777_216.0, 1.0, 0.0], 16_777_216.0, 0.0),
    ("sub.rn.f32 %x, %a, %b", [INFINITY, INFINITY, 0.0], NAN, 0.0),
    ("mul.rn.f32 %x, %a, %b", [1e-40, 1.0, 0.0], 1e-40, 0.0),
    ("mul.rn.ftz.f32 %x, %a, %b", [-1e-40, 1.0, 0.0], -0.0, 0.0),
    ("fma.rn.f32 %x, %a, %b, %c", [4097.0, 4097.0, -16_785_408.0], 1.0, 0.0),
    ("div.rn.f32 %x, %a, %b", [1.0, -0.0, 0.0], -INFINITY, 0.0),
    ("max.f32 %x, %a, %b", [NAN, -1.0, 0.0], -1.0, 0.0),
    ("max.NaN.f32 %x, %a, %b", [1.0, NAN, 0.0], NAN, 0.0),
    ("min.f32 %x, %a, %b", [0.0, -0.0, 0.0], -0.0, 0.0),
    ("neg.f32 %x, %a", [0.0, 0.0, 0.0], -0.0, 0.0),
    ("abs.f32 %x, %a", [-2.0, 0.0, 0.0], 2.0, 0.0),
    ("copysign.f32 %x, %a, %b", [-1.0, 2.0, 0.0], -2.0, 0.0),
    ("setp.ne.f32 %p, %a, %b; selp.f32 %x, %a, %c, %p; mov.pred %p, 0", [1.0, NAN, 2.0], 2.0, 0.0),
    ("setp.neu.f32 %p, %a, %b; selp.f32 %x, %a, %c, %p; mov.pred %p, 0", [1.0, NAN, 2.0], 1.0, 0.0),
    ("setp.le.f32 %p, %a, %b; selp.f32 %x, %b, %c, %p; mov.pred %p, 0", [0.0, -0.0, 2.0], -0.0, 0.0),
    ("cvt.rmi.f32.f32 %x, %a", [-1.5, 0.0, 0.0], -2.0, 0.0),
    ("cvt.f32.f16 %x, %b", [0.0, f32::from_bits(0x1234_C100), 0.0], -2.5, 0.0),
    ("red.global.add.f32 [%place], %b; ld.global.f32 %x, [%place]", [1.0, 2.0, 0.0], 3.0, 0.0),
    ("ex2.approx.ftz.f32 %x, %a", [-130.0, 0.0, 0.0], 0.0, 1e-6),
    ("lg2.approx.ftz.f32 %x, %a", [1024.0, 0.0, 0.0], 10.0, 2e-6),
    ("rcp.approx.ftz.f32 %x, %a", [-4.0, 0.0, 0.0], -0.25, 1e-6),
    ("rsqrt.approx.ftz.f32 %x, %a", [4.0, 0.0, 0.0], 0.5, 1e-6),
    ("sqrt.rn.f32 %x, %a", [9.0, 0.0, 0.0], 3.0, 0.0),
    ("div.full.f32 %x, %a, %b", [3.0, 4.0, 0.0], 0.75, 1e-6),
    ("div.approx.f32 %x, %a, %b", [3.0, 4.0, 0.0], 0.75, 1e-6),
    ("tanh.approx.f32 %x, %a", [0.5, 0.0, 0.0], 0.462_117_16, 1e-3),
];

/// From floats to bits that must be equal.
const ROUNDING_ROWS: &[(&str, [f32; 3], u32)] = &[
    ("cvt.rn.bf16x2.f32 %x, %a, %b", [1.003_906_3, 1.011_718_8, 0.0], 0x3F80_3F82),
    ("cvt.rn.f16x2.f32 %x, %a, %b", [65520.0, NAN, 0.0], 0x7C00_7FFF),
    ("cvt.rn.relu.f16x2.f32 %x, %a, %b", [-1.0, 2.5 / 16_777_216.0, 0.0], 2),
    ("cvt.rn.satfinite.e4m3x2.f32 %h0, %a, %b; mov.b32 %x, {%h0, %h0}", [-500.0, 1.0625, 0.0], 0xFE38_FE38),
    ("cvt.rni.s32.f32 %x, %a", [2.5, 0.0, 0.0], 2),
    ("cvt.rzi.u32.f32 %x, %a", [1e20, 0.0, 0.0], u32::MAX),
];

const INTEGER_EDGES: [i64; 16] = [
    0,
    1,
    -1,
    2,
    7,
    31,
    32,
    33,
    64,
    -77,
    0x7FFF_FFFF,
    0x8000_0000,
    0x1_0000_0003,
    i64::MAX,
    i64::MIN,
    -0x1234_5678_9ABC_DEF1,
];
const FLOAT_EDGES: [f32; 16] =
    [0.0, -0.0, 1.0, -1.5, 2.5, 0.3, -7.123, 1e-40, 3e-8, -100.7, 65520.0, 3e9, f32::MAX, INFINITY, -INFINITY, NAN];

fn sample(text: &str, known: [i64; 3], edges: [i64; 16], result: i64, tolerance: Option<f32>) -> Sample {
    let pairs = (0..256).map(|index| [edges[index % 16], edges[index / 16], edges[(index + index / 16 * 5) % 16]]);
    let inputs: Vec<[i64; 3]> = [known].into_iter().chain(pairs).collect();
    let body = format!(
        "mad.wide.u32 %place, %thread, 24, %input;
        ld.global.b64 %A, [%place]; ld.global.b64 %B, [%place+8]; ld.global.b64 %C, [%place+16];
        cvt.u32.u64 %a, %A; cvt.u32.u64 %b, %B; cvt.u32.u64 %c, %C;
        and.b32 %x, %c, 1; setp.ne.u32 %q, %x, 0;
        mov.b32 %x, 0; mov.b64 %X, 0; mov.pred %p, 0;
        {text};
        @%p mov.b32 %x, 1; cvt.u64.u32 %A, %x; or.b64 %X, %X, %A;
        mad.wide.u32 %place, %thread, 8, %output; st.global.b64 [%place], %X;"
    );
    let input = inputs.as_flattened().iter().flat_map(|value| value.to_le_bytes()).collect();
    let sample = Sample::new(text, inputs.len() as u32, &body, vec![result as u32, (result >> 32) as u32]);
    Sample { input, output_words: 2 * inputs.len(), tolerance, ..sample }
}

pub fn samples() -> Vec<Sample> {
    let bits = |value: f32| i64::from(value.to_bits());
    let float_edges = FLOAT_EDGES.map(bits);
    let integers = INTEGER_ROWS.iter().map(|&(text, known, result)| sample(text, known, INTEGER_EDGES, result, None));
    let floats = FLOAT_ROWS
        .iter()
        .map(|&(text, known, result, error)| sample(text, known.map(bits), float_edges, bits(result), Some(error)));
    let roundings = ROUNDING_ROWS
        .iter()
        .map(|&(text, known, result)| sample(text, known.map(bits), float_edges, result.into(), None));
    integers.chain(floats).chain(roundings).collect()
}
