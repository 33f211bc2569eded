//! The product for few rows, as in decoding. It takes as long as `b` takes to read, so `b` is read where it lies.

use undivided_core::Result;

use super::tuning::{Cuts, DOT_DEPTH, FEW_ROWS, SCALED_DEPTH};
use super::{Epilogue, Tasks};
use crate::memory::Matrix;
use crate::simd::convert::Stored;
use crate::simd::{MAX_LANES, Simd, Vector, floats, floats_mut, over_lanes, vectorized};
use crate::tile::Tile;

/// Dense rows that are read side by side. Each is a stream for the CPU's prefetching.
const STREAMS: usize = 4;

/// Sums each task's slices of `depth` terms. `add` gets that slice of `a` as a tile, that of `b`, and the sums.
fn in_slices<S: Simd>(
    simd: S,
    (cuts, depth): (&Cuts, usize),
    tasks: Tasks,
    epilogue: &mut Epilogue<S>,
    add: impl Fn(&Tile<S>, Matrix, &mut Tile<S>),
) -> Result<()> {
    let (mut a, mut sums) =
        (Tile::new(simd, FEW_ROWS, depth.min(cuts.depth))?, Tile::new(simd, FEW_ROWS, cuts.size[1])?);
    for task in tasks {
        sums.reset(task.out.size()[0], task.out.size()[1], 0.0);
        for start in (0..cuts.depth).step_by(depth) {
            task.a.part([0, start], [usize::MAX, depth]).load(&mut a);
            add(&a, task.b.part([start, 0], [depth, usize::MAX]), &mut sums);
        }
        epilogue.finish(&mut sums, &task);
    }
    Ok(())
}

/// [`STREAMS`] rows from `first` on. The last row stands in for those beyond it.
#[inline(always)]
fn streams<T: Stored>(matrix: &Matrix, first: usize) -> [&[T]; STREAMS] {
    std::array::from_fn(|stream| matrix.dense_row((first + stream).min(matrix.size()[0] - 1)))
}

/// The same vector of each stream, with zeros beyond their ends.
#[inline(always)]
fn vectors_at<S: Simd, T: Stored>(simd: S, streams: &[&[T]; STREAMS], at: usize) -> [S::Vector; STREAMS] {
    let mut vectors = [simd.splat(0.0); STREAMS];
    for (vector, stream) in vectors.iter_mut().zip(streams) {
        *vector = match stream.get(at * S::LANES..(at + 1) * S::LANES) {
            Some(whole) => T::widen(simd, whole),
            None => T::widen(simd, &padded(&stream[at * S::LANES..])),
        };
    }
    vectors
}

#[cold]
fn padded<T: Stored>(end: &[T]) -> [T; MAX_LANES] {
    let mut elements = [T::default(); MAX_LANES];
    elements[..end.len()].copy_from_slice(end);
    elements
}

/// For a `b` with dense columns, as a weight of `linear` has: each sum runs along the lanes.
pub fn dots<S: Simd, T: Stored>(simd: S, cuts: &Cuts, tasks: Tasks, epilogue: &mut Epilogue<S>) -> Result<()> {
    in_slices(simd, (cuts, DOT_DEPTH), tasks, epilogue, |a, b, sums| {
        let (b, height) = (b.transposed(), if a.height() == 1 { 1 } else { S::TILE_WIDTH });
        for column in (0..b.size()[0]).step_by(STREAMS) {
            for row in (0..a.height()).step_by(height) {
                match height.min(a.height() - row) {
                    1 => add_dots::<S, T, 1>(a, &b, [row, column], sums),
                    2 => add_dots::<S, T, 2>(a, &b, [row, column], sums),
                    _ => add_dots::<S, T, 4>(a, &b, [row, column], sums),
                }
            }
        }
    })
}

fn add_dots<S: Simd, T: Stored, const ROWS: usize>(
    a: &Tile<S>,
    b: &Matrix,
    [row, column]: [usize; 2],
    sums: &mut Tile<S>,
) {
    let (simd, width, streams) = (a.simd, a.width(), streams::<T>(b, column));
    let rows: [_; ROWS] = std::array::from_fn(|at| &a.vectors()[(row + at).min(a.height() - 1) * width..][..width]);
    vectorized!(simd, {
        let mut dots = [[simd.splat(0.0); STREAMS]; ROWS];
        for at in 0..width {
            let vectors = vectors_at(simd, &streams, at);
            for (dots, row) in dots.iter_mut().zip(rows) {
                for (dot, vector) in dots.iter_mut().zip(vectors) {
                    *dot = row[at].mul_add(vector, *dot);
                }
            }
        }
        for (sums, dots) in sums.rows_mut().skip(row).zip(dots) {
            // A row of the tile has room for whole groups of streams.
            for (sum, dot) in floats_mut(sums)[column..][..STREAMS].iter_mut().zip(dots) {
                *sum += floats(&[over_lanes::<S, false>(dot)])[0];
            }
        }
    });
}

/// For a `b` with dense rows: each joins the sums, scaled by its term of `a`.
pub fn scaled_rows<S: Simd, T: Stored>(simd: S, cuts: &Cuts, tasks: Tasks, epilogue: &mut Epilogue<S>) -> Result<()> {
    in_slices(simd, (cuts, SCALED_DEPTH), tasks, epilogue, |a, b, sums| {
        let (terms, width) = (b.size()[0], sums.width());
        vectorized!(simd, {
            for first in (0..terms).step_by(STREAMS) {
                let (streams, count) = (streams::<T>(&b, first), STREAMS.min(terms - first));
                for (a, sums) in a.rows().zip(sums.rows_mut()) {
                    let factors = &floats(a)[first..][..STREAMS];
                    for (at, sum) in sums[..width].iter_mut().enumerate() {
                        let (vectors, mut part) = (vectors_at(simd, &streams, at), simd.splat(0.0));
                        for (stream, (vector, &factor)) in vectors.into_iter().zip(factors).enumerate() {
                            // A stand-in may hold an infinity, which a factor of zero would turn into NaN.
                            part = if stream < count { vector.mul_add(simd.splat(factor), part) } else { part };
                        }
                        *sum = *sum + part;
                    }
                }
            }
        });
    })
}
