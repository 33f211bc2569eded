//! A warp's rows through one piece: which queries and heads they are, their softmax, and where their results go.

use undivided_ptx::{Accumulator, Cell, F32, Float, I32, Pointer, Pred, Register, branch, warp, when};

use super::combine::Record;
use super::decode::{Config, Parameters};
use super::schedule::Piece;
use crate::kernels::mma::global_tile::pack_row;
use crate::kernels::parts::masking;
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::{RowSummary, Softmax};

/// One of a tile's rows.
#[derive(Clone, Copy)]
struct Row {
    in_tile: I32,
    exists: Pred,
    /// Rows beyond the sequence take its last one's.
    query: I32,
    head: I32,
}

/// The registers of 16 rows.
pub struct Strip {
    pub softmax: Softmax,
    queries: [I32; 2],
    slopes: Option<[F32; 2]>,
}

impl Strip {
    /// It holds nothing until it is [opened](Rows::open).
    pub fn new(config: &Config, softmax: Softmax) -> Self {
        let slopes = config.features.alibi.map(|_| [F32::unset(), F32::unset()]);
        Self { softmax, queries: [I32::unset(), I32::unset()], slopes }
    }
}

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    piece: &'a Piece,
    /// The warp's first row in the tile, and its first column of the values.
    pub corner: [I32; 2],
}

impl<'a> Rows<'a> {
    /// `warp` counts among those that compute.
    pub fn new(config: &'a Config, parameters: &'a Parameters, piece: &'a Piece, warp: I32) -> Self {
        let (slice, member) = if config.warps() == 1 { (0.into(), 0.into()) } else { warp.div_rem(config.team.warps) };
        let column = if config.slices == 1 { 0.into() } else { slice * config.slice() };
        Self { config, parameters, piece, corner: [member * config.team.warp_rows(), column] }
    }

    /// Whether the warp has any.
    pub fn exist(&self) -> Pred {
        self.row(self.corner[0]).exists | (self.config.team.warps == 1)
    }

    fn row(&self, in_tile: I32) -> Row {
        let (piece, group) = (self.piece, self.config.group);
        let (query, member) = (piece.row + in_tile).min(piece.rows - 1).div_rem(group);
        Row { in_tile, exists: (piece.row + in_tile).lt(piece.rows), query, head: piece.kv_head * group + member }
    }

    /// The thread's two.
    fn of_strip(&self, strip: usize) -> [Row; 2] {
        let first = self.corner[0] + Accumulator::origin()[0] + strip * Accumulator::ROWS;
        [0, Cell::HALVES_APART].map(|below| self.row(first + below))
    }

    /// Its batch entry, token and head.
    fn indices(&self, row: &Row) -> [I32; 3] {
        let sequence = &self.piece.located.sequence;
        [sequence.batch, sequence.queries.start + row.query, row.head]
    }

    /// The [indices](Self::indices) of any of the tile's rows, and whether it exists.
    pub fn place(&self, in_tile: I32) -> ([I32; 3], Pred) {
        let row = self.row(in_tile);
        (self.indices(&row), row.exists)
    }

    /// The same as a place in q.
    pub fn query(&self, in_tile: I32) -> (Pointer, Pred) {
        let (indices, exists) = self.place(in_tile);
        (self.parameters.q.at(&indices), exists)
    }

    /// Makes `strip` that of the warp's strip `index`, before any key.
    pub fn open(&self, index: usize, strip: &Strip) {
        let (features, scoring, piece) = (self.config.features, &self.parameters.scoring, self.piece);
        let rows = self.of_strip(index);
        let sinks = rows.map(|row| scoring.sink(features, row.head));
        let sinks = sinks[0].zip(sinks[1]).map(<[F32; 2]>::from);
        strip
            .softmax
            .reset_rows(sinks.map(|sinks| sinks.map(|sink| piece.share.is_first.select(sink, f32::NEG_INFINITY))));
        self.assign(index, strip);
    }

    /// The part of [`Self::open`] that scores need. It leaves the softmax as it is.
    pub fn assign(&self, index: usize, strip: &Strip) {
        let (features, scoring, piece) = (self.config.features, &self.parameters.scoring, self.piece);
        for (half, row) in self.of_strip(index).iter().enumerate() {
            strip.queries[half].set(row.query);
            let slope = scoring.slope(features, piece.located.sequence.index, row.head);
            strip.slopes.zip(slope).inspect(|(slopes, slope)| slopes[half].set(*slope));
        }
    }

    /// Turns the products q·k of the keys from `first_key` into scores, in place.
    pub fn score(&self, strip: &Strip, first_key: I32, scores: &Accumulator) {
        let (Piece { located, band, .. }, column) = (self.piece, first_key + Accumulator::origin()[1]);
        let distances = strip.queries.map(|query| (query + located.sequence.diagonal - column).to_float());
        let alibi = strip.slopes.map(|slopes| [slopes, distances]);
        Scoring::of_rows(&self.parameters.scoring, self.config.features, alibi).apply(scores);
        // A thread's second row has the later query.
        let starts_late = band.start(strip.queries[1]).map_or(false.into(), |start| start.gt(first_key));
        when(warp::any(starts_late | band.end(strip.queries[0]).lt(first_key + scores.columns())), || {
            masking::hide_outside_band(band, (strip.queries, column), scores);
        });
    }

    fn column(&self) -> I32 {
        self.corner[1] + Accumulator::origin()[1]
    }

    /// Tells [`combine`](super::combine) where the parts of a strip's rows are.
    pub fn record(&self, index: usize) {
        let (records, share) = (&self.parameters.partial.records, &self.piece.share);
        for row in self.of_strip(index) {
            when(row.exists & share.is_first & self.column().eq(0), || {
                Record::of(share, row.in_tile).store(records.at(&self.indices(&row)));
            });
        }
    }

    /// The only piece of a tile writes a strip's results from the `sums` of its weighted values. Any other writes parts.
    pub fn finish(&self, index: usize, summaries: [RowSummary; 2], sums: &Accumulator) {
        let (Parameters { out, lse, partial, .. }, share) = (self.parameters, &self.piece.share);
        let (rows, is_leader) = (self.of_strip(index), self.column().eq(0));
        let values = |half: usize| sums.row(half).map(|sum| sum * summaries[half].inverse).collect::<Vec<_>>();
        let write_results = || {
            for (half, row) in rows.iter().enumerate() {
                let indices = self.indices(row);
                self.store(out.at(&indices), row.exists, self.config.element, &values(half));
                when(row.exists & is_leader & !lse.address.is_null(), || lse.at(&indices).store(summaries[half].lse));
            }
        };
        let write_parts = || {
            for (half, (row, RowSummary { offset, log_sum, .. })) in rows.iter().zip(summaries).enumerate() {
                let place = share.own_place + row.in_tile;
                self.store(partial.values_at(place), row.exists, Float::F32, &values(half));
                when(row.exists & is_leader, || partial.level_at(place).store_vector(&[offset, log_sum]));
            }
        };
        branch(warp::any(share.is_first & share.parts.eq(1)), write_results, write_parts);
    }

    /// `values` are the thread's of a row. The whole warp takes part.
    fn store(&self, row: Pointer, exists: Pred, float: Float, values: &[F32]) {
        let (config, (column, pieces)) = (self.config, pack_row(float, values));
        let (column, apart) = (self.corner[1] + column, 32 / float.bytes());
        let (dim, last_slice) = (config.padded(config.value_dim), (config.slices - 1) * config.slice());
        when(exists, || {
            let place = row.index(column, float.bytes());
            for (words, further) in pieces.iter().zip((0..).step_by(apart)) {
                when(column.lt(dim as i32 - further as i32) | (last_slice + further + apart <= dim), || {
                    place.index(further, float.bytes()).store_vector(words);
                });
            }
        });
    }
}
