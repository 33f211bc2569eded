//! The GEMM for few rows, as in decoding. It takes as long as `b` takes to read, so `b` is read where it lies.

use undivided_core::Result;

use super::tuning::{DOT_DEPTH, FEW_ROWS, SCALED_DEPTH, Tiling};
use super::{Epilogue, Tasks};
use crate::memory::Matrix;
use crate::simd::convert::Stored;
use crate::simd::{Simd, floats, floats_mut, over_lanes, vectorized};
use crate::source::Source;
use crate::tile::Tile;

/// Dense rows that are read side by side. Each is a stream for the CPU's prefetching.
const STREAMS: usize = 4;

/// Sums each task's slices of `depth` terms. `add` gets that slice of `a` as a tile, that of `b`, and the accumulators.
fn in_slices<S: Simd>(
    simd: S,
    (tiling, depth): (&Tiling, usize),
    tasks: Tasks,
    epilogue: &mut Epilogue<S>,
    add: impl Fn(&Tile<S>, Matrix, &mut Tile<S>),
) -> Result<()> {
    let (mut a, mut accs) =
        (Tile::new(simd, FEW_ROWS, depth.min(tiling.depth))?, Tile::new(simd, FEW_ROWS, tiling.size[1])?);
    for task in tasks {
        accs.reset(task.out.size()[0], task.out.size()[1], 0.0);
        for start in (0..task.a.size()[1]).step_by(depth).take_while(|_| tasks.queue.is_running()) {
            task.a.part([0, start], [usize::MAX, depth]).load(&mut a);
            a.pack_k_major();
            add(&a, task.b.part([start, 0], [depth, usize::MAX]), &mut accs);
        }
        epilogue.finish(&mut accs, &task)?;
    }
    Ok(())
}

/// Evaluates `$work` for each vector `$at` of a row of `$source`, with `$vectors` as that vector of [`STREAMS`] rows
/// from `$first` on. Edges have a loop of their own, which leaves the other without calls and branches.
macro_rules! for_each_vector {
    ($source:ident, $first:expr, |$at:ident, $vectors:ident| $work:expr) => {{
        let ([whole_rows, whole], mut $vectors) = ($source.whole_size(), [$source.0.splat(0.0); STREAMS]);
        let whole = if $first + STREAMS <= whole_rows { whole } else { 0 };
        if whole > 0 {
            let mut streams: [_; STREAMS] = std::array::from_fn(|stream| $source.whole::<T>($first + stream));
            for $at in 0..whole {
                for (vector, [one, other]) in $vectors.iter_mut().zip(&mut streams) {
                    let (one, other) = (one.next().unwrap_or_default(), other.next().unwrap_or_default());
                    $source.prefetch_below(one, STREAMS);
                    *vector = $source.joined(one, other);
                }
                $work
            }
        }
        for $at in whole..$source.size()[1].div_ceil(S::LANES) {
            for (stream, vector) in $vectors.iter_mut().enumerate() {
                *vector = $source.padded::<T>($first + stream, $at);
            }
            $work
        }
    }};
}

/// Calls `$add` on groups of the rows of `$a`, with the count in each as a constant. Beyond the end, the last repeats.
macro_rules! in_groups {
    ($add:ident, $a:ident, $b:expr, $accs:ident) => {
        for row in (0..$a.height()).step_by(S::TILE_WIDTH) {
            match $a.height() - row {
                3.. if S::TILE_WIDTH >= 4 => $add::<S, T, 4>($a, row, $b, $accs),
                2.. => $add::<S, T, 2>($a, row, $b, $accs),
                _ => $add::<S, T, 1>($a, row, $b, $accs),
            }
        }
    };
}

fn rows_from<S: Simd, const ROWS: usize>(a: &Tile<S>, first: usize) -> [&[S::Vector]; ROWS] {
    std::array::from_fn(|at| &a.vectors()[(first + at).min(a.height() - 1) * a.width()..][..a.width()])
}

/// For a `b` with dense columns, as a weight of `linear` has: each sum runs along the lanes.
pub fn dots<S: Simd, T: Stored>(simd: S, tiling: &Tiling, tasks: Tasks, epilogue: &mut Epilogue<S>) -> Result<()> {
    in_slices(simd, (tiling, DOT_DEPTH), tasks, epilogue, |a, b, accs| in_groups!(add_dots, a, b.transposed(), accs))
}

fn add_dots<S: Simd, T: Stored, const ROWS: usize>(a: &Tile<S>, first_row: usize, b: Matrix, accs: &mut Tile<S>) {
    let (simd, rows, source) = (a.simd, rows_from::<S, ROWS>(a, first_row), Source::<S, true>(a.simd, b));
    vectorized!(simd, {
        for column in (0..b.size()[0]).step_by(STREAMS) {
            let mut dots = [[simd.splat(0.0); STREAMS]; ROWS];
            for_each_vector!(source, column, |at, vectors| for (dots, row) in dots.iter_mut().zip(rows) {
                for (dot, vector) in dots.iter_mut().zip(vectors) {
                    *dot = simd.accumulate(*dot, row[at], vector);
                }
            });
            for (accs, dots) in accs.rows_mut().skip(first_row).zip(dots) {
                // A row of the tile has room for whole groups of streams.
                for (sum, dot) in floats_mut(accs)[column..][..STREAMS].iter_mut().zip(dots) {
                    *sum += floats(&[over_lanes::<S, false>(dot)])[0];
                }
            }
        }
    });
}

/// For a `b` with dense rows: each joins the accumulators, scaled by its term of `a`.
pub fn scaled_rows<S: Simd, T: Stored>(
    simd: S,
    tiling: &Tiling,
    tasks: Tasks,
    epilogue: &mut Epilogue<S>,
) -> Result<()> {
    in_slices(simd, (tiling, SCALED_DEPTH), tasks, epilogue, |a, b, accs| in_groups!(add_scaled, a, b, accs))
}

fn add_scaled<S: Simd, T: Stored, const ROWS: usize>(a: &Tile<S>, first_row: usize, b: Matrix, accs: &mut Tile<S>) {
    let (simd, rows, source) = (a.simd, rows_from::<S, ROWS>(a, first_row), Source::<S, false>(a.simd, b));
    let (width, height) = (accs.width(), accs.height() - first_row);
    vectorized!(simd, {
        let accs = &mut accs.vectors_mut()[first_row * width..];
        for lane in (0..source.size()[0]).step_by(STREAMS) {
            let mut factors = [[simd.splat(0.0); STREAMS]; ROWS];
            for (factors, row) in factors.iter_mut().zip(rows) {
                for (factor, &term) in factors.iter_mut().zip(&floats(row)[lane..][..STREAMS]) {
                    *factor = simd.splat(term);
                }
            }
            for_each_vector!(source, lane, |at, vectors| for (row, factors) in factors.iter().enumerate() {
                let mut part = simd.splat(0.0);
                for (vector, &factor) in vectors.into_iter().zip(factors) {
                    part = simd.accumulate(part, factor, vector);
                }
                if row < height {
                    accs[row * width + at] = accs[row * width + at] + part;
                }
            });
        }
    });
}
