//! RoPE of a vector.

use undivided_core::norm::Pairing;
use undivided_ptx::launch::Address;
use undivided_ptx::{F32, Float, I32, Pointer, Pred, parameters};

use super::row::{self, Row, Vector};
use crate::kernels::helpers::{TensorArguments, load_index};
use crate::kernels::lengths::fault::{FirstFault, Kind};

/// A word that is NaN in every float type.
const NAN: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RotationConfig {
    pub pairing: Pairing,
    /// A vector is wholly rotated or not at all, and unless interleaved lies on one side of its pairs.
    pub pairs: usize,
    pub float: Float,
    /// Of a position, if there are any.
    pub position_bytes: Option<usize>,
}

parameters! {
    pub struct RotationArguments => RotationParameters {
        cos: TensorArguments,
        sin: TensorArguments,
        positions: TensorArguments,
        /// The positions in the tables.
        covered: i32,
        /// Where a position beyond them is recorded.
        record: Address,
    }
}

/// A row's place in the tables.
pub struct Angles<'a> {
    row: &'a Row<'a>,
    config: RotationConfig,
    /// In cos and sin.
    starts: [Pointer; 2],
    /// If not, the row's rotated columns are NaN.
    is_covered: Pred,
}

impl<'a> Angles<'a> {
    pub fn new(row: &'a Row) -> Option<Self> {
        let (config, parameters) = (row.config.rotation?, &row.parameters.rotation);
        let (mut indices, mut is_covered) = (row.indices, Pred::from(true));
        if let Some(bytes) = config.position_bytes {
            let position = load_index(parameters.positions.at(&indices), row.exists, bytes);
            (indices, is_covered) = ([0.into(), 0.into(), position], position.below(parameters.covered));
            let (fault, reports) = (FirstFault::none(), !is_covered & Row::thread(row.config).eq(0));
            fault.flag_if(reports, Kind::TokenPosition, 0.into(), position, parameters.covered - 1);
            fault.report(parameters.record);
        }
        Some(Self { row, config, starts: [parameters.cos, parameters.sin].map(|table| table.at(&indices)), is_covered })
    }

    /// Rotates `values`, which are those of `vector`. `fetch` gives those of any other.
    pub fn rotate(&self, vector: Vector, values: &[F32], fetch: impl Fn(Vector) -> Vec<F32>) -> Vec<F32> {
        let (RotationConfig { pairing, pairs, float, .. }, width) = (self.config, values.len());
        let Pairing { head_dim, interleaved, per_column, transposed } = pairing;
        let column = vector.column() % head_dim;
        let exists = if 2 * pairs == head_dim { vector.exists } else { vector.exists & column.lt(2 * pairs) };
        let has_whole_pairs = interleaved && width > 1;
        let is_first = if interleaved { (column % 2).eq(0) } else { column.lt(pairs) };
        let apart = if interleaved { 1 } else { pairs as i32 };
        let to_partner = if has_whole_pairs { 0.into() } else { is_first.select(apart, -apart) };

        // Each element's entry in one of the tables, for the vector at `column` of the head.
        let entries = |which: usize, column: I32| -> Vec<F32> {
            let table = [&self.row.parameters.rotation.cos, &self.row.parameters.rotation.sin][which];
            let (base, shared_by) = match (per_column, interleaved) {
                (true, _) => (column, 1),
                (false, true) => (column / 2, width.min(2)),
                (false, false) => (column % pairs, 1),
            };
            let place = self.row.address_from(self.starts[which], table, float, Vector { base, offset: 0, exists });
            let loaded = row::load(place, float, width / shared_by, exists & self.is_covered, NAN);
            (0..width).map(|at| loaded[at / shared_by]).collect()
        };
        let (cos, sin) = (entries(0, column), entries(1, if transposed { column + to_partner } else { column }));
        let partners = (!has_whole_pairs).then(|| fetch(Vector { base: vector.base + to_partner, exists, ..vector }));
        let sign: F32 = if transposed { is_first.select(1.0, -1.0) } else { is_first.select(-1.0, 1.0) };
        let rotated = |at: usize| {
            let term = match &partners {
                Some(partners) => partners[at] * sin[at] * sign,
                None => {
                    let term = values[at ^ 1] * sin[at ^ usize::from(transposed)];
                    if at.is_multiple_of(2) == transposed { term } else { -term }
                }
            };
            exists.select(values[at].mul_add(cos[at], term), values[at])
        };
        (0..width).map(rotated).collect()
    }
}
