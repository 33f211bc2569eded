//! Evaluates a [`Program`] on a tile: one instruction at a time, each over a strip of rows.
//!
//! An instruction whose operands are the same in every row, or in every column, runs on one row or column only. A lane
//! holds a float, the bits of an integer, or a boolean as 0.0 or 1.0. The high halves of 64-bit integers lie in a second
//! copy of the storage.

mod by_lane;

use undivided_expr::captures::Captures;
use undivided_expr::{Leaf, Op, Program, Step, Type};

use self::by_lane::Instruction;
use super::{Simd, Vector, floats, floats_mut, math, vectorized};
use crate::memory::Gather;

/// Of one temporary. A few of them stay in L1, and each is long enough to amortise an instruction's dispatch.
const STRIP_BYTES: usize = 4096;
/// Most instructions are so cheap that a loop's own overhead would double their time.
const UNROLL: usize = 4;

/// Where a leaf's values come from.
#[derive(Clone, Copy)]
pub enum Source<'a, V> {
    /// The tile that is being replaced.
    Own,
    /// A tile of the same shape.
    Tile(&'a [V]),
    /// The same bits in every lane.
    Uniform(u32),
    /// The bits for each row.
    PerRow(&'a [u32]),
    /// An integer that starts here in each row, and rises by one with each lane.
    Counting(i32),
}

/// A step's vectors. A stride of 0 broadcasts.
#[derive(Clone, Copy)]
struct Operand<V> {
    start: *mut V,
    row_stride: usize,
    column_stride: usize,
}

/// One thread's storage for a program. It allocates on first use.
pub struct Evaluator<S: Simd> {
    simd: S,
    program: Program,
    /// The temporaries, then each step's room for a constant or a leaf.
    storage: Vec<S::Vector>,
    operands: Vec<Operand<S::Vector>>,
    /// By step: the values of [words](Leaf::Word).
    words: Vec<i64>,
    tensors: Vec<Gather>,
}

impl<S: Simd> Evaluator<S> {
    const STRIP: usize = STRIP_BYTES / size_of::<S::Vector>();

    pub fn new(simd: S, program: Program) -> Self {
        Self { simd, program, storage: Vec::new(), operands: Vec::new(), words: Vec::new(), tensors: Vec::new() }
    }

    /// For a program of a user's function. `tensors` are those of `captures`.
    pub fn capturing(self, captures: &impl Captures, tensors: Vec<Gather>) -> Self {
        let word = |step: &Step| if let Step::Leaf(Leaf::Word(word, _)) = step { word.evaluate(captures) } else { 0 };
        Self { words: self.program.steps.iter().map(word).collect(), tensors, ..self }
    }

    /// About what it allocates.
    pub fn bytes(program: Program) -> usize {
        (program.temporaries + program.leaves().count()) * STRIP_BYTES
    }

    /// For a program that has nothing but inputs. Input 0 is `values`, which it replaces, and input 1 is `second`.
    pub fn map(&mut self, values: &mut [S::Vector], second: &[S::Vector]) {
        self.run(values, 1, None, &[], |leaf| if leaf == Leaf::Input(0) { Source::Own } else { Source::Tile(second) });
    }

    /// Replaces `tile`, whose rows are `width` vectors long, by the program's value. Fills `derivatives`, if given and
    /// if the program has a derivative.
    pub fn run<'a>(
        &mut self,
        tile: &mut [S::Vector],
        width: usize,
        derivatives: Option<&mut [S::Vector]>,
        scalars: &[f32],
        source: impl Fn(Leaf) -> Source<'a, S::Vector>,
    ) where
        S::Vector: 'a,
    {
        let (simd, program, length) = (self.simd, self.program, tile.len());
        assert!((1..=Self::STRIP).contains(&width) && length.is_multiple_of(width));
        assert!([program.value].iter().chain(&program.derivative).all(|&step| program.types[step] != Type::Long));
        let derivative = program.derivative.zip(derivatives.map(|derivatives| derivatives[..length].as_mut_ptr()));
        let steps = &program.steps[..=program.value.max(derivative.map_or(0, |(step, _)| step))];
        let (tile, height) = (tile.as_mut_ptr(), length / width);
        let dense = |start| Operand { start, row_stride: width, column_stride: 1 };

        // Nothing below is read before it is written, so the storage needs capacity only.
        let room = height.max(width).min(Self::STRIP);
        let high = program.temporaries * Self::STRIP + steps.len() * room;
        self.storage.reserve(if program.types.contains(&Type::Long) { 2 * high } else { high });
        let (temporaries, operands) = (self.storage.as_mut_ptr(), &mut self.operands);
        let (words, tensors) = (&self.words, &self.tensors);
        vectorized!(simd, {
            let (mut free, mut is_tile_read_late) =
                (temporaries.wrapping_add(program.temporaries * Self::STRIP), false);
            operands.clear();
            for (index, step) in steps.iter().enumerate() {
                let integer = |value: i64| {
                    if program.types[index] == Type::Long {
                        // SAFETY: the second copy of the storage has room for each step too.
                        unsafe { free.add(high).write(simd.splat(from_int((value >> 32) as i32))) };
                    }
                    Source::Uniform(value as u32)
                };
                let source = match *step {
                    Step::Float(bits) => Source::Uniform((f64::from_bits(bits) as f32).to_bits()),
                    Step::Int(value) if program.types[index] == Type::Bool => Source::Uniform((value as f32).to_bits()),
                    Step::Int(value) => integer(value),
                    Step::Leaf(Leaf::Word(..)) => integer(words[index]),
                    Step::Scalar(index) => Source::Uniform(scalars[index].to_bits()),
                    Step::Leaf(leaf) => source(leaf),
                    Step::Op { .. } => Source::Tile(&[]),
                };
                let (count, row_stride, column_stride) = match source {
                    Source::Own => {
                        is_tile_read_late |= derivative.is_some() && program.is_live_after(index, program.value);
                        operands.push(dense(tile));
                        continue;
                    }
                    Source::Tile(vectors) => {
                        assert!(vectors.len() >= length || matches!(step, Step::Op { .. }));
                        operands.push(dense(vectors.as_ptr().cast_mut()));
                        continue;
                    }
                    Source::Uniform(_) => (1, 0, 0),
                    Source::PerRow(_) => (height, 1, 0),
                    Source::Counting(_) => (width, 0, 1),
                };
                assert!(count <= room.max(1));
                for at in 0..count {
                    // SAFETY: the storage has `room` vectors for each step.
                    unsafe { free.add(at).write(source.vector(simd, at)) };
                }
                operands.push(Operand { start: free, row_stride, column_stride });
                free = free.wrapping_add(count);
            }

            let strip_height = Self::STRIP / width;
            for first in (0..height).step_by(strip_height) {
                let (size, offset) = ([strip_height.min(height - first), width], first * width);
                // The value goes straight into the tile, unless the derivative has yet to read that.
                let outputs = [derivative, Some((program.value, tile))];
                let direct = [derivative, outputs[1].filter(|_| !is_tile_read_late)];
                for (index, step) in steps.iter().enumerate() {
                    let Step::Op { op, operands: [a, b, c], temporary } = *step else { continue };
                    let inputs = [operands[a], operands[b], operands[c]];
                    operands[index] = match direct.into_iter().flatten().find(|(step, _)| *step == index) {
                        Some((_, target)) => dense(target.wrapping_add(offset)),
                        None => Operand::result_of(inputs, temporaries.wrapping_add(temporary * Self::STRIP), width),
                    };
                    // SAFETY: each operand covers the strip. A temporary is no operand's place, and an output overlaps
                    // an operand only where that is the same tile, vector for vector. No output has 64 bits.
                    unsafe {
                        let types = [a, b, c, index].map(|step| program.types[step]);
                        if types.contains(&Type::Long) || !apply(simd, Some(op), size, inputs, operands[index]) {
                            Instruction { op, types, inputs, out: operands[index], high, tensors }.run(simd, size);
                        }
                    }
                }
                for (step, target) in outputs.into_iter().flatten() {
                    let target = dense(target.wrapping_add(offset));
                    if operands[step].start != target.start {
                        // SAFETY: as above.
                        unsafe { apply(simd, None, size, [operands[step]; 3], target) };
                    }
                }
                for operand in operands.iter_mut() {
                    operand.start = operand.start.wrapping_add(strip_height * operand.row_stride);
                }
            }
        });
    }
}

impl<V: Vector> Source<'_, V> {
    /// One element of an integer source.
    pub fn index(&self, row: usize, lane: usize) -> usize {
        match *self {
            Self::Uniform(value) => value as usize,
            Self::PerRow(values) => values[row] as usize,
            Self::Counting(first) => first as usize + lane,
            Self::Own | Self::Tile(_) => unreachable!("a tile holds floats"),
        }
    }

    /// Vector `at` of a source that is not a tile.
    #[inline(always)]
    fn vector<S: Simd<Vector = V>>(&self, simd: S, at: usize) -> V {
        match *self {
            Self::Uniform(bits) => simd.splat(f32::from_bits(bits)),
            Self::PerRow(bits) => simd.splat(f32::from_bits(bits[at])),
            Self::Counting(first) => {
                let mut vector = [simd.splat(0.0)];
                for (lane, value) in floats_mut(&mut vector).iter_mut().enumerate() {
                    *value = from_int(first.wrapping_add((at * S::LANES + lane) as i32));
                }
                vector[0]
            }
            Self::Own | Self::Tile(_) => unreachable!("a tile is read where it lies"),
        }
    }
}

impl<V> Operand<V> {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut V {
        self.start.wrapping_add(row * self.row_stride + column * self.column_stride)
    }

    /// At `start`, broadcast along the axes that all `inputs` are.
    #[inline(always)]
    fn result_of([a, b, c]: [Self; 3], start: *mut V, width: usize) -> Self {
        let column_stride = a.column_stride | b.column_stride | c.column_stride;
        let varies_by_row = a.row_stride | b.row_stride | c.row_stride != 0;
        Self {
            start,
            row_stride: usize::from(varies_by_row) * if column_stride == 0 { 1 } else { width },
            column_stride,
        }
    }
}

/// Runs one instruction on `[rows, columns]` vectors, and returns true, if it is one of the common ones. `None` copies.
///
/// # Safety
/// With its strides, each of `inputs` is readable over that size, and `out` is writable.
#[inline(always)]
unsafe fn apply<S: Simd>(
    simd: S,
    op: Option<Op>,
    [rows, columns]: [usize; 2],
    inputs: [Operand<S::Vector>; 3],
    out: Operand<S::Vector>,
) -> bool {
    let (mut rows, mut columns) =
        (if out.row_stride == 0 { 1 } else { rows }, if out.column_stride == 0 { 1 } else { columns });
    let [first, second, third] = inputs;
    if [first, second, third, out].iter().all(|it| it.row_stride == it.column_stride * columns) {
        (rows, columns) = (1, rows * columns);
    }
    macro_rules! each {
        (|$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
            for row in 0..rows {
                let whole = columns / UNROLL * UNROLL;
                for start in (0..whole).step_by(UNROLL) {
                    for further in 0..UNROLL {
                        each!(row, start + further, |$a, $b, $c| $result);
                    }
                }
                for column in whole..columns {
                    each!(row, column, |$a, $b, $c| $result);
                }
            }
        };
        ($row:expr, $column:expr, |$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {{
            let places = [first.at($row, $column), second.at($row, $column), third.at($row, $column)];
            // SAFETY: this function's own contract.
            let ($a, $b, $c) = unsafe { (*places[0], *places[1], *places[2]) };
            let result = $result;
            // SAFETY: likewise. If `out` has no column stride, the column is 0.
            unsafe { out.at($row, 0).add($column).write(result) };
        }};
    }
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match op.unwrap_or(Op::Detach) {
        Op::Detach | Op::ToF32 => each!(|a, _, _| a),
        Op::Add => each!(|a, b, _| a + b),
        Op::Sub => each!(|a, b, _| a - b),
        Op::Mul | Op::And => each!(|a, b, _| a * b),
        Op::Div | Op::ExactDiv => each!(|a, b, _| a / b),
        Op::MulAdd => each!(|a, b, c| a.mul_add(b, c)),
        Op::Neg => each!(|a, _, _| simd.splat(-0.0) - a),
        Op::Abs => each!(|a, _, _| lanes(a, a, |a, _| a.abs())),
        Op::Exp2 => each!(|a, _, _| math::exp2(simd, a)),
        Op::Log2 => each!(|a, _, _| math::log2(simd, a)),
        Op::Tanh => each!(|a, _, _| math::tanh(simd, a)),
        Op::Logistic => each!(|a, _, _| one / (one + math::exp2(simd, a))),
        Op::NormalCdf => each!(|a, _, _| math::normal_cdf(simd, a)),
        Op::Lt => each!(|a, b, _| a.if_below(b, one, zero)),
        Op::Le => each!(|a, b, _| lanes(a, b, |a, b| from_bool(a <= b))),
        Op::Eq => each!(|a, b, _| lanes(a, b, |a, b| from_bool(a == b))),
        Op::IntAdd => each!(|a, b, _| lanes(a, b, |a, b| from_int(int(a).wrapping_add(int(b))))),
        Op::IntSub => each!(|a, b, _| lanes(a, b, |a, b| from_int(int(a).wrapping_sub(int(b))))),
        Op::IntMul => each!(|a, b, _| lanes(a, b, |a, b| from_int(int(a).wrapping_mul(int(b))))),
        Op::IntLt => each!(|a, b, _| lanes(a, b, |a, b| from_bool(int(a) < int(b)))),
        Op::IntEq => each!(|a, b, _| lanes(a, b, |a, b| from_bool(int(a) == int(b)))),
        Op::ToFloat => each!(|a, _, _| lanes(a, a, |a, _| int(a) as f32)),
        Op::Distance => each!(|a, b, _| lanes(a, b, |a, b| (int(a).wrapping_sub(int(b)) as f32).abs())),
        Op::Or => each!(|a, b, _| a.max(b)),
        Op::Not => each!(|a, _, _| one - a),
        Op::Select => each!(|a, b, c| zero.if_below(a, b, c)),
        _ => return false,
    }
    true
}

/// `function` of each pair of lanes. The compiler vectorises these simple ones.
#[inline(always)]
fn lanes<V: Vector>(a: V, b: V, function: impl Fn(f32, f32) -> f32) -> V {
    let mut result = [a];
    for (a, &b) in floats_mut(&mut result).iter_mut().zip(floats(&[b])) {
        *a = function(*a, b);
    }
    result[0]
}

#[inline(always)]
fn int(lane: f32) -> i32 {
    lane.to_bits().cast_signed()
}

#[inline(always)]
fn from_int(value: i32) -> f32 {
    f32::from_bits(value.cast_unsigned())
}

#[inline(always)]
fn from_bool(value: bool) -> f32 {
    if value { 1.0 } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use undivided_cases::expr::{COLUMNS, DIAGONAL, FIRST_KEY, PARAMETERS, ROWS, Sample, leaf_value};

    use super::*;
    use crate::path::dispatch;
    use crate::{Path, Runner, simd};

    fn check<S: Simd>(simd: S, seed: u64, program: Program, samples: &[Sample; 2]) {
        let tile = |leaf| {
            let mut vectors = vec![simd.splat(0.0); ROWS * COLUMNS / S::LANES];
            for (at, lane) in floats_mut(&mut vectors).iter_mut().enumerate() {
                *lane = leaf_value(leaf, at / COLUMNS, at % COLUMNS) as f32;
            }
            vectors
        };
        let [mut values, second, per_score] = [Leaf::Input(0), Leaf::Input(1), Leaf::PerScore(0)].map(tile);
        let mut derivatives = vec![simd.splat(1.0); values.len()];
        let queries: Vec<_> = (0..ROWS).map(|row| leaf_value(Leaf::Query, row, 0) as u32).collect();
        let per_head: Vec<_> = (0..ROWS).map(|row| (leaf_value(Leaf::PerHead(0), row, 0) as f32).to_bits()).collect();
        let scalars: Vec<_> = program.scalars(&PARAMETERS).map(|scalar| scalar as f32).collect();
        let source = |leaf| match leaf {
            Leaf::Input(0) => Source::Own,
            Leaf::Input(_) => Source::Tile(&second),
            Leaf::PerScore(_) => Source::Tile(&per_score),
            Leaf::PerHead(_) => Source::PerRow(&per_head),
            Leaf::Query => Source::PerRow(&queries),
            Leaf::Key => Source::Counting(FIRST_KEY),
            Leaf::Diagonal => Source::Uniform(DIAGONAL.cast_unsigned()),
            _ => unreachable!("the samples have no {leaf:?}"),
        };
        Evaluator::new(simd, program).run(&mut values, COLUMNS / S::LANES, Some(&mut derivatives), &scalars, source);
        for (sample, got) in samples.iter().zip([values, derivatives]) {
            sample.check(seed, |row, column| floats(&got)[row * COLUMNS + column].into());
        }
    }

    #[test]
    fn vectors_give_the_plain_formulas() {
        for seed in 0..300 {
            let (program, samples) = Sample::pair(seed);
            for path in Path::available() {
                dispatch!(Runner::new(path), |simd| {
                    check(simd, seed, program, &samples);
                    Ok(())
                })
                .unwrap();
            }
        }
    }
}
