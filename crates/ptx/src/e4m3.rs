//! Conversions from and to FP8 in the format e4m3. A register holds four, the first in its lowest byte.
//!
//! Hopper has instructions for them. For Ampere they are made of others, and give the same values.

use crate::module::{emit, is_hopper};
use crate::value::list;
use crate::{F32, Half, I32, Register, Value};

/// The largest value.
pub const MAX: f32 = 448.0;
const NAN: i32 = 0x7F;
const SIGNS: i32 = 0x8000_8000_u32 as i32;

/// Rounds to nearest, and saturates at ±[`MAX`]. NaN stays NaN.
pub fn pack(values: [F32; 4]) -> I32 {
    if !is_hopper() {
        let [a, b, c, d] = values.map(encode);
        return a.permute_bytes(b, 0x40).permute_bytes(c.permute_bytes(d, 0x40), 0x5410);
    }
    let pair = |first: usize| {
        let (first, second) = (values[first].in_register(), values[first + 1].in_register());
        Value::<u16>::compute("cvt.rn.satfinite.e4m3x2.f32", format_args!("{second}, {first}"))
    };
    I32::compute("mov.b32", list(&[pair(0), pair(2)]))
}

/// One value, as [`pack`] rounds it, in the lowest byte.
pub fn encode(value: F32) -> I32 {
    if is_hopper() {
        return pack([value; 4]);
    }
    let size = value.abs().min(MAX);
    // Beside 2²⁰ times its power of 2, a value keeps three bits of mantissa. Subnormal ones count as 2⁻⁶.
    let large = F32::from_bits((size.max(1.0 / 64.0).to_bits() & 0x7F80_0000) + (20 << 23));
    let bits = ((size + large - large) * 2f32.powi(-120)).to_bits() >> 20;
    value.ne(value).select(NAN, bits | (value.to_bits() >> 24 & 0x80))
}

/// What a logarithm to base 2 is multiplied by, and what is then added, for [`pack_logarithms`]. A byte counts eighths
/// of an octave from 2⁻⁷, but is linear within each octave, and so stands for 0.45 eighths more on average.
pub const LOGARITHM_UNIT: f32 = 8.0 / (1 << 24) as f32;
pub const LOGARITHM_OFFSET: f32 = (7.0 - 0.45 / 8.0) * LOGARITHM_UNIT;

/// Powers of 2 up to [`MAX`] without an exponential: a logarithm, rounded to eighths, is the byte itself. The relative
/// error has no bias and an RMS of 3.1%, where [`pack`]'s has 2.7%. Below 2⁻⁶ the results fall off, to 0 at 2⁻⁷.
pub fn pack_logarithms(scaled: [F32; 4]) -> I32 {
    // The bits of a subnormal f16 count units of 2⁻²⁴.
    let pair = |at: usize| I32::compute("cvt.rn.relu.f16x2.f32", format_args!("{}, {}", scaled[at + 1], scaled[at]));
    pair(0).permute_bytes(pair(2), 0x6420)
}

pub fn unpack(word: I32) -> [F32; 4] {
    let pairs = widen(Half::F16, word).map(|pair| Half::F16.unpack(pair));
    std::array::from_fn(|at| pairs[at / 2][at % 2])
}

/// A conversion reads either half of a register in place, so this costs no instruction.
fn halves(word: I32) -> [Value<u16>; 2] {
    let halves = [(); 2].map(|()| Value::<u16>::unset());
    emit!("mov.b32 {}, {};", list(&halves), word.in_register());
    halves
}

/// The four values as two pairs of a 16-bit type, which holds each exactly.
pub fn widen(half: Half, word: I32) -> [I32; 2] {
    if is_hopper() {
        let pairs = halves(word).map(|pair| I32::compute("cvt.rn.f16x2.e4m3x2", pair));
        let convert = |pair| half.pack(halves(pair).map(|value| F32::compute("cvt.f32.f16", value)));
        return if half == Half::F16 { pairs } else { pairs.map(convert) };
    }
    // The exponent and the mantissa move to their places, and a product mends the exponent's bias.
    let (shift, upper_exponent, factor) = if half == Half::F16 { (1, 1, 0x5C00) } else { (4, 15, 0x7B80) };
    [0x1404, 0x3424].map(|selector| {
        let pair = word.permute_bytes(0.into(), selector);
        let sizes = pair & 0x7F00_7F00;
        let is_nan = ((sizes >> 8) + 0x0001_0001) >> 7 & 0x0001_0001;
        let bits = (pair & SIGNS) | sizes >> shift | (is_nan * (upper_exponent << (15 - shift)));
        let [factors, zeros] = [factor << 16 | factor, SIGNS].map(|pair| I32::from(pair).in_register());
        I32::compute(format_args!("fma.rn.{}x2", half.name()), format_args!("{bits}, {factors}, {zeros}"))
    })
}
