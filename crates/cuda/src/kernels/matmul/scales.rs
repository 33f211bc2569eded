//! The scales of a GEMM's FP8 operands.
//!
//! Scales that vary along K multiply each k-block's partial sums as those are *promoted*: added to the accumulators with
//! ordinary arithmetic. The others multiply the accumulators after the mainloop. A warp loads its scales with one in
//! each lane, a k-block ahead, and shuffles them to the threads that need them. So they may have any strides, and take
//! no shared memory.

use undivided_core::quantized::BLOCK;
use undivided_ptx::{Accumulator, Cell, F32, Float, I32, I64, Parameter, Pointer, parameters, warp};

use super::groups::GroupParameters;
use super::raster::WorkTile;
use super::{A, B, Coord};
use crate::kernels::helpers::TensorArguments;

/// Columns that have one scale, if B's blocks are wider than one. Tiles start at multiples of this, or lie within one.
pub const RUN: usize = BLOCK / 2;

/// How an operand's scales vary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variation {
    /// Not along K.
    Outer,
    /// Along K, and in any way along M or N.
    Both,
    /// Along K, and only between [`RUN`]s of B's columns.
    Runs,
}

/// For [`A`] and [`B`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scaling(pub [Option<Variation>; 2]);

parameters! {
    pub struct ScaleArguments => ScaleParameters {
        /// (batch, batch, M or N, K).
        tensor: TensorArguments,
        /// From a row or a column to its scale's.
        shift: i32,
    }
}

/// Of A, of B, and of a dual GEMM's gate.
pub type ScalingParameters = [Option<ScaleParameters>; 3];

impl Scaling {
    pub fn is_none(self) -> bool {
        self == Self::default()
    }

    pub fn varies_along_k(self) -> bool {
        self.0.iter().flatten().any(|&variation| variation != Variation::Outer)
    }

    /// Whether a kernel with an A of this type promotes each k-block.
    pub fn promotes(self, a: Float) -> bool {
        a == Float::E4m3 || self.varies_along_k()
    }

    /// A part of a kernel's name.
    pub fn suffix(self) -> String {
        let name = |variation| match variation {
            None => "none",
            Some(Variation::Outer) => "rows",
            Some(Variation::Both) => "1x128",
            Some(Variation::Runs) => "128x128",
        };
        if self.is_none() { String::new() } else { format!("_scaled_{}_{}", name(self.0[A]), name(self.0[B])) }
    }

    /// Declares the kernel's [`ScaleArguments`].
    pub fn declare(self, is_dual: bool) -> ScalingParameters {
        [("_a", self.0[A]), ("_b", self.0[B]), ("_gate", self.0[B].filter(|_| is_dual))]
            .map(|(name, variation)| variation.map(|_| ScaleArguments::declare(&format!("{name}_scale"))))
    }
}

/// A warp's part of a work tile.
pub struct WarpTile<'a> {
    pub work: WorkTile,
    pub block_k: usize,
    /// Of each m-tile.
    pub origins: &'a [Coord],
    /// Of each weight.
    pub columns: usize,
    /// The kernel's M and N.
    pub extents: [I32; 2],
    /// If A's rows go through an index.
    pub gather: Option<&'a GroupParameters>,
}

/// One operand's scales for a warp, spread over its lanes.
struct Vector {
    variation: Variation,
    places: Vec<Pointer>,
    k_stride: I64,
    /// For this k-block, and for the next.
    current: Vec<F32>,
    next: Vec<F32>,
}

/// The scales of a [`WarpTile`].
pub struct TileScales {
    vectors: [Option<Vector>; 3],
    columns: usize,
    block_k: usize,
    end_k_block: I32,
}

impl TileScales {
    /// Starts to load those that are needed first.
    pub fn new(Scaling(variations): Scaling, parameters: &ScalingParameters, tile: &WarpTile) -> Self {
        let (&WarpTile { work, block_k, origins, columns, extents, gather }, lane) = (tile, warp::lane());
        let vector = |which: usize| {
            let (ScaleParameters { tensor, shift }, variation) = (parameters[which]?, variations[which.min(B)]?);
            let indices: Vec<I32> = match variation {
                _ if which == A => {
                    let of_pair = |pair: &[Coord]| {
                        let first = lane.lt(Accumulator::ROWS).select(pair[0].row, pair[pair.len() - 1].row);
                        let row = (first + lane % Accumulator::ROWS).min(extents[A] - 1);
                        gather.map_or(row, |groups| groups.index(row, extents[A]))
                    };
                    origins.chunks(2).map(of_pair).collect()
                }
                Variation::Runs => vec![(origins[0].column + (lane * RUN).min(columns - 1)).min(extents[B] - 1)],
                _ => {
                    let own = |first: usize| (origins[0].column + lane + first).min(extents[B] - 1);
                    (0..columns).step_by(warp::LANES).map(own).collect()
                }
            };
            let batch = origins[0].batch;
            let places: Vec<_> =
                indices.into_iter().map(|index| tensor.at(&[batch[0], batch[1], index.shift_right(shift)])).collect();
            let mut vector = Vector { variation, places, k_stride: tensor.strides[3], current: vec![], next: vec![] };
            if variation == Variation::Outer {
                vector.current = vector.places.iter().map(|place| place.load()).collect();
            } else {
                vector.next = vector.load(work.first_k_block, block_k).map(F32::variable).collect();
                vector.current = vector.places.iter().map(|_| F32::variable(0.0)).collect();
            }
            Some(vector)
        };
        Self { vectors: [0, 1, 2].map(vector), columns, block_k, end_k_block: work.end_k_block }
    }

    /// Comes first in each k-block that is promoted.
    pub fn advance(&self, k_block: I32) {
        for vector in self.vectors.iter().flatten().filter(|vector| vector.variation != Variation::Outer) {
            vector.current.iter().zip(&vector.next).for_each(|(current, &next)| current.set(next));
            let loaded = vector.load((k_block + 1).min(self.end_k_block - 1), self.block_k);
            vector.next.iter().zip(loaded).for_each(|(next, loaded)| next.set(loaded));
        }
    }

    /// The scales of a thread's two rows, if they vary `along_k` or, without that, if they do not.
    fn of_rows(&self, m_tile: usize, along_k: bool) -> Option<[F32; 2]> {
        let vector = self.vectors[A].as_ref().filter(|it| (it.variation != Variation::Outer) == along_k)?;
        let first = Accumulator::origin()[0] + m_tile % 2 * Accumulator::ROWS;
        Some([0, Cell::HALVES_APART].map(|below| warp::shuffle(vector.current[m_tile / 2], first + below)))
    }

    /// Likewise for a [`Cell::column`].
    fn of_column(&self, column: usize, along_k: bool) -> Option<F32> {
        let (vector, column) = (self.vectors[B + column / self.columns].as_ref()?, column % self.columns);
        let (word, lane) = match vector.variation {
            variation if (variation != Variation::Outer) != along_k => return None,
            Variation::Runs => (0, (column / RUN).into()),
            _ => (column / warp::LANES, Accumulator::origin()[1] + column % warp::LANES),
        };
        Some(warp::shuffle(vector.current[word], lane))
    }

    /// Gathers the factors for an m-tile's `count` columns from `first`. The result adds their partial sums to `accs`.
    pub fn promotion(&self, m_tile: usize, first: usize, count: usize) -> impl Fn(&Accumulator, &Accumulator) {
        let is_by_column = self.vectors[B].as_ref().is_some_and(|vector| vector.variation == Variation::Both);
        let (rows, run) = (self.of_rows(m_tile, true), RUN.min(self.columns));
        let mut factors: Vec<[Option<F32>; 2]> = Vec::new();
        for Cell { half, column } in Cell::all(count) {
            let (row, at) = (rows.map(|rows| rows[half]), factors.len());
            factors.push(match (is_by_column, half, (first + column) % run) {
                (true, 0, _) => [row, self.of_column(first + column, true)],
                (true, ..) => [row, factors[at - 2][1]],
                (false, _, offset) if offset == 0 || column == 0 => {
                    [[row, self.of_column(first + column, true)].into_iter().flatten().reduce(|a, b| a * b), None]
                }
                _ => factors[if column % 2 == 1 { at - 1 } else { at - 4 }],
            });
        }
        move |accs, partial| {
            accs.update(|cell, sum| match factors[cell.index()].into_iter().flatten().reduce(|a, b| a * b) {
                Some(factor) => partial.at(cell).mul_add(factor, sum),
                None => sum + partial.at(cell),
            });
        }
    }

    /// Applies the scales that do not vary along K.
    pub fn finish(&self, accs: &[Accumulator]) {
        let rows: Vec<_> = (0..accs.len()).map(|m_tile| self.of_rows(m_tile, false)).collect();
        for Cell { column, .. } in Cell::all(accs[0].columns()).filter(|cell| cell.half == 0) {
            let of_column = self.of_column(column, false);
            for (accs, rows, half) in accs.iter().zip(&rows).flat_map(|(accs, rows)| [0, 1].map(|it| (accs, rows, it)))
            {
                let sum = accs.at(Cell { half, column });
                let factor = [rows.map(|rows| rows[half]), of_column].into_iter().flatten().reduce(|a, b| a * b);
                factor.inspect(|&factor| sum.set(sum * factor));
            }
        }
    }
}

impl Vector {
    fn load(&self, k_block: I32, block_k: usize) -> impl Iterator<Item = F32> {
        let offset = (k_block / (BLOCK / block_k)).widen() * self.k_stride;
        self.places.iter().map(move |&place| (place + offset).load())
    }
}
