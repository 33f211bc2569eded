//! A software model of a CPU with AMX, so that its kernels are tested on any machine.
//!
//! It follows the pseudocode in Intel's manual: products are exact, sums round to the nearest, and subnormals are 0.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use undivided_core::bf16;

use super::{Amx, Block, Instructions, TILE, run_on};
use crate::simd::convert::Stored;
use crate::simd::{Simd, Vector};

fn flushed(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

/// A lane's two bf16.
fn terms(lane: f32) -> [f32; 2] {
    [lane.to_bits() << 16, lane.to_bits() & 0xFFFF_0000].map(|bits| flushed(f32::from_bits(bits)))
}

struct Registers([[[f32; TILE]; TILE]; 8]);

impl Instructions for Registers {
    fn zero<const TMM: usize>(&mut self) {
        self.0[TMM] = Default::default();
    }

    unsafe fn load<const TMM: usize>(&mut self, from: *const f32, stride: usize, _: bool) {
        // SAFETY: the caller's contract.
        self.0[TMM] = from_fn(|row| unsafe { from.add(row * stride).cast::<[f32; TILE]>().read() });
    }

    unsafe fn store<const TMM: usize>(&mut self, to: *mut f32, stride: usize) {
        for (row, &lanes) in self.0[TMM].iter().enumerate() {
            // SAFETY: the caller's contract.
            unsafe { to.add(row * stride).cast::<[f32; TILE]>().write(lanes) }
        }
    }

    fn dot<const C: usize, const A: usize, const B: usize>(&mut self) {
        let (a, b) = (self.0[A], [0, 1].map(|half| self.0[B].map(|row| row.map(|lane| terms(lane)[half]))));
        for (sums, a) in self.0[C].iter_mut().zip(a) {
            // Even and odd terms have a sum each.
            let [even, odd] = [0, 1].map(|half| {
                a.iter().zip(&b[half]).fold([0.0; TILE], |sums: [f32; TILE], (&a, b)| {
                    from_fn(|column| flushed(sums[column] + terms(a)[half] * b[column]))
                })
            });
            *sums = from_fn(|column| flushed(flushed(sums[column]) + flushed(even[column] + odd[column])));
        }
    }
}

/// # Safety
/// Every tile of `block` lies within its slice.
unsafe fn run(block: &mut Block) {
    // SAFETY: this function's own contract. A register that is used before it is set shows as NaN.
    unsafe { run_on(&mut Registers([[[f32::from_bits(u32::MAX); TILE]; TILE]; 8]), block) }
}

/// AVX-512 with its bf16 dot products and AMX, in plain Rust. Nothing is inlined, which keeps the build short.
#[derive(Clone, Copy)]
pub struct Model;

impl Simd for Model {
    type Vector = Floats;
    const TILE_WIDTH: usize = 4;
    const PAIRS: bool = true;

    #[inline(never)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn splat(self, value: f32) -> Floats {
        Floats([value; TILE])
    }

    fn amx(self) -> Option<Amx> {
        Some(Amx(run))
    }

    #[inline(never)]
    fn accumulate(self, sum: Floats, left: Floats, right: Floats) -> Floats {
        Floats(from_fn(|lane| {
            let (left, right) = (terms(left.0[lane]), terms(right.0[lane]));
            flushed(flushed(flushed(sum.0[lane]) + left[1] * right[1]) + left[0] * right[0])
        }))
    }

    #[inline(never)]
    fn pair_across(self, first: Floats, second: Floats) -> Floats {
        Floats(from_fn(|lane| pair(first.0[lane], second.0[lane])))
    }

    #[inline(never)]
    fn pair_along(self, first: Floats, second: Floats) -> Floats {
        let both = [first.0, second.0];
        Floats(from_fn(|lane| pair(both.as_flattened()[2 * lane], both.as_flattened()[2 * lane + 1])))
    }
}

fn pair(low: f32, high: f32) -> f32 {
    let [low, high] = [low, high].map(|value| u32::from(bf16::from_float(flushed(value)).to_bits()));
    f32::from_bits(low | high << 16)
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Floats([f32; TILE]);

macro_rules! lane_by_lane {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Floats {
            type Output = Self;

            #[inline(never)]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|lane| self.0[lane].$method(other.0[lane])))
            }
        }
    )*};
}
lane_by_lane!(Add add, Sub sub, Mul mul, Div div);

// SAFETY: it is an array of f32, without padding.
unsafe impl Vector for Floats {
    #[inline(never)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| (f64::from(self.0[lane]) * f64::from(factor.0[lane]) + f64::from(addend.0[lane])) as f32))
    }

    #[inline(never)]
    fn max(self, other: Self) -> Self {
        other.if_below(self, self, other)
    }

    #[inline(never)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] < bound.0[lane] { then.0[lane] } else { otherwise.0[lane] }))
    }

    #[inline(never)]
    fn shift_into_exponent(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline(never)]
    fn interleave(self, other: Self) -> [Self; 2] {
        [0, TILE / 2].map(|first| Self(from_fn(|lane| [&self, &other][lane % 2].0[first + lane / 2])))
    }
}
