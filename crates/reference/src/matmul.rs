//! The GEMM in f64, and its accuracy rule.
//!
//! An element may be off by one rounding to its type, plus what an f32 accumulator loses. That loss is a rounding of
//! the accumulator for each term, taken as independent errors. Tensor cores truncate instead of rounding, so for 16-bit
//! inputs a rounding for every 8 terms may also fall on the same side. TF32 multiplies and 16-bit partial sums both
//! fail. NaN or infinity on one side only fails.
//!
//! An FP8 operand counts as its exact value times its scale. If both are FP8, each 128 terms may be summed in 14 bits,
//! and no more of them.

use std::collections::BTreeSet;

use ndarray::{Array2, Zip};
use rayon::prelude::*;

use crate::finding::{Element, Errors};
use crate::sampling::Random;
use crate::{Coverage, Finding, Memory, Reader};
use undivided_core::matmul::{Captured, Epilogue, GatedProblem, Problem, Sizes};
use undivided_core::quantized::Scale;
use undivided_core::{DType, Result, View};

/// Steps of K between two looks at the accumulator.
const STRETCH: usize = 128;
/// Rows and columns that one thread works out at a time.
const BLOCK: usize = 128;
/// A sample has at least this many rows and columns, however large K is.
const FEWEST: usize = 16;
/// A sample has at most this many elements, however small K is.
const MOST: u64 = 1 << 22;
/// No activation is steeper.
const STEEPEST: f64 = 1.13;

/// The last bit of a sum of FP8 products, relative to its first.
const SHORT_EPSILON: f64 = 1.0 / 8192.0;
/// In last bits: what the 132 truncations of such a sum may add up to by chance.
const SHORT_NOISE: f64 = 24.0;

/// An operand's values.
#[derive(Clone, Copy)]
struct Factor<'a> {
    data: Reader<'a>,
    scale: Option<(Reader<'a>, Scale)>,
}

impl<'a> Factor<'a> {
    fn new(memory: &'a Memory, data: &View, scale: Option<Scale>) -> Result<Self> {
        let reader = scale.map(|scale| memory.reader(&scale.view)).transpose()?;
        Ok(Self { data: memory.reader(data)?, scale: reader.zip(scale) })
    }

    fn get(&self, &index: &[usize; 4]) -> f64 {
        self.data.get(&index) * self.scale.map_or(1.0, |(reader, scale)| reader.get(&scale.index(index)))
    }
}

/// Some rows of one matrix, crossed with some of its columns.
struct Block {
    batch: [usize; 2],
    rows: Vec<usize>,
    columns: Vec<usize>,
    exact: Array2<f64>,
    allowed: Array2<f64>,
}

/// The right values of a GEMM, and the errors allowed. It judges any number of results.
pub struct ExpectedMatmul {
    problem: Problem,
    blocks: Vec<Block>,
    /// Whether only some elements were worked out: seeded rows and columns, spread evenly, with the first and the last.
    /// The others need only be finite.
    pub sampled: bool,
}

/// About `count` indices below `end`, or all: both ends, and one from each of as many equal stretches, so that every
/// tile of that length has one.
pub fn spread(random: &mut Random, count: usize, end: usize) -> Vec<usize> {
    let stretch = end.div_ceil(count.max(1)).max(1);
    let drawn = (0..end).step_by(stretch).map(|start| start + random.below(stretch.min(end - start)));
    drawn.chain([0, end - 1]).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The matrices, rows and columns to work out.
fn choose(sizes: &Sizes, coverage: Coverage) -> [Vec<usize>; 3] {
    let all = [sizes.matrices(), sizes.rows, sizes.columns];
    let (seed, affordable) = match coverage {
        Coverage::Sampled { seed, budget } if !all.contains(&0) => {
            (seed, (budget / sizes.depth.max(1) as u64).min(MOST) as f64)
        }
        _ => return all.map(|end| (0..end).collect()),
    };
    let [matrices, rows, columns] = all.map(|extent| extent as f64);
    let some_matrices = matrices.min(affordable / (rows * columns).min((BLOCK * BLOCK) as f64)).max(1.0);
    let each = affordable / some_matrices;
    let some_rows = (each * rows / columns).sqrt().max(FEWEST as f64).max(each / columns).min(rows);
    let some_columns = (each / some_rows).max(FEWEST as f64);
    let (mut random, some) = (Random::new(seed), [some_matrices, some_rows, some_columns]);
    std::array::from_fn(|axis| spread(&mut random, some[axis].ceil() as usize, all[axis]))
}

/// A result of the epilogue, from the product and from what f32 loses of that, in units of its epsilon. Also gives what
/// is lost of the result. The formulas are written out here, apart from the programs that the kernels run.
fn epilogue_of(epilogue: Epilogue<f64>, is_second: bool, product: f64, lost: f64) -> (f64, f64) {
    let [bias, scale, residual, gate, up] = Captured::ALL.map(|which| epilogue[which]);
    let (sum, lost) = (product + bias.unwrap_or(0.0), STEEPEST * (lost + 4.0 * bias.unwrap_or(0.0).abs()));
    let activated = |x| epilogue.activation.map_or(x, |activation| activation.apply(x));
    let slope = |x| epilogue.activation.map_or(1.0, |activation| activation.slope(x));
    // A factor has an error of its own, about as large as the least that the sum has.
    let (value, lost) = match (gate, up) {
        (Some(gate), Some(up)) if is_second => return (sum * up * slope(gate), 2.0 * lost * up.abs()),
        _ if is_second => return (sum, lost),
        (Some(gate), _) => (sum * activated(gate), 2.0 * lost * gate.abs()),
        (None, Some(up)) => (sum * slope(up), 2.0 * lost),
        (None, None) => (activated(sum), lost),
    };
    let scale = scale.unwrap_or(1.0);
    (
        residual.map_or(value * scale, |residual| residual + value * scale),
        lost * scale.abs() + residual.map_or(0.0, f64::abs),
    )
}

impl Block {
    fn new(
        (problem, is_second): (&Problem, bool),
        (a, b, captured): (Factor, Factor, Epilogue<Reader>),
        batch: [usize; 2],
        rows: &[usize],
        columns: &[usize],
    ) -> Self {
        let (depth, shape) = (problem.sizes.depth, (rows.len(), columns.len()));
        let [mut sums, mut squares, mut peaks, mut noise, mut drift] = [(); 5].map(|()| Array2::<f64>::zeros(shape));
        for start in (0..depth).step_by(STRETCH) {
            let terms = STRETCH.min(depth - start);
            let left = |(row, term): (usize, usize)| a.get(&[batch[0], batch[1], rows[row], start + term]);
            let right = |(term, column): (usize, usize)| b.get(&[batch[0], batch[1], start + term, columns[column]]);
            let left = Array2::from_shape_fn((shape.0, terms), left);
            let right = Array2::from_shape_fn((terms, shape.1), right);
            let (sum, square) = (left.dot(&right), left.pow2().dot(&right.pow2()));
            if problem.scales.iter().all(Option::is_some) {
                // Each term is truncated towards zero, so an excess of one sign makes the sum drift.
                let signs = |values: &Array2<f64>| values.mapv(|value| if value == 0.0 { 0.0 } else { value.signum() });
                let (excess, last_bit) =
                    (signs(&left).dot(&signs(&right)), (square.sqrt() + sum.abs()) * SHORT_EPSILON);
                noise += &((excess.abs() / 2.0 + SHORT_NOISE) * &last_bit).pow2();
                drift += &(excess * last_bit);
            }
            sums += &sum;
            squares += &square;
            peaks.zip_mut_with(&sums, |peak, sum| *peak = peak.max(sum.abs()));
        }
        let dtype = problem.out_dtype;
        let underflow = if dtype == DType::F16 { dtype.smallest() } else { f32::MIN_POSITIVE.into() };
        let truncations = if problem.dtype == DType::F32 { 0.0 } else { depth as f64 / 8.0 };
        let mut allowed = peaks;
        Zip::indexed(&mut sums).and(&mut allowed).and(&squares).for_each(|(row, column), sum, allowed, squares| {
            let (peak, index) = (*allowed, [batch[0], batch[1], rows[row], columns[column]]);
            let mut lost = (4.0 + (depth as f64).sqrt()) * (squares.sqrt() + peak) + truncations * peak;
            lost += (noise[(row, column)].sqrt() + drift[(row, column)].abs()) / f64::from(f32::EPSILON);
            (*sum, lost) = epilogue_of(captured.map(|_, reader| reader.get(&index)), is_second, *sum, lost);
            let error = dtype.epsilon() / 2.0 * sum.abs() + f64::from(f32::EPSILON) * lost;
            *allowed = underflow + if error.is_finite() { error } else { 0.0 };
        });
        Self { batch, rows: rows.to_vec(), columns: columns.to_vec(), exact: sums, allowed }
    }

    /// The index, the right value and the allowed error of each element.
    fn elements(&self) -> impl Iterator<Item = ([usize; 4], f64, f64)> {
        self.exact.indexed_iter().zip(&self.allowed).map(|(((row, column), &exact), &allowed)| {
            ([self.batch[0], self.batch[1], self.rows[row], self.columns[column]], exact, allowed)
        })
    }
}

impl ExpectedMatmul {
    /// `memory` holds the problem's inputs.
    pub fn new(problem: &Problem, memory: &Memory, coverage: Coverage) -> Result<Self> {
        Self::of_result(problem, false, memory, coverage)
    }

    /// Likewise for the epilogue's second result.
    pub fn second(problem: &Problem, memory: &Memory, coverage: Coverage) -> Result<Self> {
        Self::of_result(&problem.second(), true, memory, coverage)
    }

    /// `activation(gate) · up` from the GEMMs of its two factors. Each factor may be rounded, and so may the activation.
    pub fn gated(problem: &GatedProblem, memory: &Memory, coverage: Coverage) -> Result<Self> {
        let (up, activation) = (problem.up, problem.activation);
        let (gate, mut expected) = (Self::new(&problem.gate, memory, coverage)?, Self::new(&up, memory, coverage)?);
        for (up, gate) in expected.blocks.iter_mut().zip(&gate.blocks) {
            let all = Zip::from(&mut up.exact).and(&mut up.allowed).and(&gate.exact).and(&gate.allowed);
            all.for_each(|up, allowed, &gate, gate_allowed| {
                let (factor, dtype) = (activation.apply(gate), problem.gate.dtype);
                let rounding = dtype.epsilon() * (factor * *up).abs() + dtype.smallest() * (1.0 + up.abs());
                *allowed = STEEPEST * gate_allowed * (up.abs() + *allowed) + factor.abs() * *allowed + rounding;
                *up *= factor;
            });
        }
        Ok(expected)
    }

    fn of_result(problem: &Problem, is_second: bool, memory: &Memory, coverage: Coverage) -> Result<Self> {
        let captured = problem.epilogue.try_map(|_, view| memory.reader(view))?;
        let (a, b) =
            (Factor::new(memory, &problem.a, problem.scales[0])?, Factor::new(memory, &problem.b, problem.scales[1])?);
        let (inputs, sizes) = ((a, b, captured), &problem.sizes);
        let [matrices, rows, columns] = choose(sizes, coverage);
        let sampled = [matrices.len(), rows.len(), columns.len()] != [sizes.matrices(), sizes.rows, sizes.columns];
        let mut jobs = Vec::new();
        for batch in matrices.into_iter().map(|matrix| [matrix / sizes.batch[1], matrix % sizes.batch[1]]) {
            jobs.extend(rows.chunks(BLOCK).flat_map(|rows| columns.chunks(BLOCK).map(move |some| (batch, rows, some))));
        }
        let blocks =
            jobs.into_par_iter().map(|(batch, rows, some)| Block::new((problem, is_second), inputs, batch, rows, some));
        Ok(Self { problem: *problem, blocks: blocks.collect(), sampled })
    }

    /// Judges `result`, which has the caller's shape and lies in `memory`. The finding's rows are single elements.
    pub fn judge(&self, result: &View, memory: &Memory) -> Result<Finding> {
        let (reader, dtype) = (memory.reader(&self.problem.with_all_axes(result)?)?, self.problem.out_dtype);
        let (mut errors, mut checked) = (Errors::default(), 0);
        for (index, exact, allowed) in self.blocks.iter().flat_map(Block::elements) {
            errors.note(dtype, Element { index, got: reader.get(&index), exact: Some(exact), allowed });
            checked += 1;
        }
        if let Some(index) = self.sampled.then(|| self.first_not_finite(&reader)).flatten() {
            errors.note(dtype, Element { index, got: reader.get(&index), exact: None, allowed: 0.0 });
        }
        Ok(errors.finding(checked, result.elements(), |index| format!("out at {}", self.place(index))))
    }

    fn first_not_finite(&self, result: &Reader) -> Option<[usize; 4]> {
        let Sizes { batch, rows, .. } = self.problem.sizes;
        (0..batch[0] * batch[1] * rows).into_par_iter().find_map_first(|at| {
            let [outer, inner, row] = [at / rows / batch[1], at / rows % batch[1], at % rows];
            let column = result.row([outer, inner, row]).position(|value| !value.is_finite());
            column.map(|column| [outer, inner, row, column])
        })
    }

    fn place(&self, [outer, inner, row, column]: [usize; 4]) -> String {
        let matrix = (self.problem.sizes.matrices() > 1).then(|| format!("matrix ({outer}, {inner}), "));
        format!("{}row {row}, column {column}", matrix.unwrap_or_default())
    }
}
