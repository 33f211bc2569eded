//! The instructions that only users' functions have: loads, 64-bit integers, and the rarer ones. Each is a loop over a
//! vector's lanes as int64, which the compiler vectorises where it can.

use undivided_expr::{Op, Type};

use super::{Operand, from_bool, from_int, int};
use crate::memory::Gather;
use crate::simd::{MAX_LANES, Simd, Vector, floats, floats_mut, vectorized};

pub struct Instruction<'a, V> {
    pub op: Op,
    /// Of the inputs, and then of the result.
    pub types: [Type; 4],
    pub inputs: [Operand<V>; 3],
    pub out: Operand<V>,
    /// Vectors from a 64-bit integer's low half to its high one.
    pub high: usize,
    pub tensors: &'a [Gather],
}

impl<V: Vector> Instruction<'_, V> {
    /// # Safety
    /// As for [`apply`](super::apply), and for the high halves too.
    #[inline(never)]
    pub unsafe fn run<S: Simd<Vector = V>>(&self, simd: S, [rows, columns]: [usize; 2]) {
        let Self { op, types, inputs, out, high, tensors } = self;
        let (rows, columns) =
            (if out.row_stride == 0 { 1 } else { rows }, if out.column_stride == 0 { 1 } else { columns });
        vectorized!(simd, {
            for row in 0..rows {
                for column in 0..columns {
                    let mut operands = [[0; MAX_LANES]; 3];
                    for (at, lanes) in operands.iter_mut().enumerate() {
                        let high = (types[at] == Type::Long).then_some(*high);
                        // SAFETY: this function's own contract.
                        unsafe { read::<S>(inputs[at].at(row, column), high, lanes) };
                    }
                    let results = compute::<S>(*op, &operands, types[3], tensors);
                    let (mut halves, place) = ([simd.splat(0.0); 2], out.at(row, column));
                    for (lane, &result) in results[..S::LANES].iter().enumerate() {
                        floats_mut(&mut halves)[lane] = from_int(result as i32);
                        floats_mut(&mut halves)[S::LANES + lane] = from_int((result >> 32) as i32);
                    }
                    // SAFETY: likewise.
                    unsafe {
                        place.write(halves[0]);
                        if types[3] == Type::Long {
                            place.add(*high).write(halves[1]);
                        }
                    }
                }
            }
        });
    }
}

/// The bits of a vector's lanes, extended with their sign unless they have a `high` half.
#[inline(always)]
unsafe fn read<S: Simd>(place: *const S::Vector, high: Option<usize>, lanes: &mut [i64; MAX_LANES]) {
    // SAFETY: the caller vouches for both halves.
    let halves = unsafe { [*place, *place.add(high.unwrap_or(0))] };
    let (lows, highs) = floats(&halves).split_at(S::LANES);
    for ((lane, &low), &upper) in lanes.iter_mut().zip(lows).zip(highs) {
        *lane = if high.is_some() { i64::from(int(upper)) << 32 | i64::from(low.to_bits()) } else { int(low).into() };
    }
}

#[inline(always)]
fn compute<S: Simd>(op: Op, [a, b, c]: &[[i64; MAX_LANES]; 3], result: Type, tensors: &[Gather]) -> [i64; MAX_LANES] {
    let (mut results, float, bits) =
        ([0; MAX_LANES], |bits: i64| from_int(bits as i32), |value: f32| i64::from(int(value)));
    macro_rules! each {
        (|$lane:ident| $result:expr) => {
            for $lane in 0..S::LANES {
                results[$lane] = $result;
            }
        };
    }
    macro_rules! on_integers {
        ($($op:ident)*) => {
            match op {
                $(Op::$op => each!(|lane| Op::$op.on_integers(a[lane], b[lane])),)*
                _ => unreachable!("{op:?} has no 64-bit form"),
            }
        };
    }
    match op {
        Op::Sqrt => each!(|lane| bits(float(a[lane]).sqrt())),
        Op::Floor => each!(|lane| bits(float(a[lane]).floor())),
        Op::Round => each!(|lane| bits(float(a[lane]).round_ties_even())),
        Op::ToLong => each!(|lane| float(a[lane]) as i64),
        Op::ToFloat => each!(|lane| bits(a[lane] as f32)),
        Op::IntLt => each!(|lane| bits(from_bool(a[lane] < b[lane]))),
        Op::IntEq => each!(|lane| bits(from_bool(a[lane] == b[lane]))),
        Op::Select => each!(|lane| if a[lane] != 0 { b[lane] } else { c[lane] }),
        Op::Load { tensor, .. } => {
            tensors[usize::from(tensor)].read(&b[..S::LANES], &mut results);
            if result == Type::Bool {
                each!(|lane| bits(from_bool(results[lane] != 0)));
            }
        }
        _ => on_integers!(
            IntAdd IntSub IntMul IntDiv IntMin IntMax IntAbs UnsignedMin MulHi IntAnd IntOr IntXor Shl Shr Widen Narrow
        ),
    }
    results
}
