//! A warp's rows through one piece: which queries and heads they are, their softmax, and where their results go.

use undivided_ptx::{Accumulator, Cell, F32, Float, I32, Pointer, Pred, branch, warp, when};

use super::attend::{Config, Parameters};
use super::combine::Record;
use super::schedule::Piece;
use crate::kernels::parts::masking;
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::{Rescale, RowSummary, Softmax};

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
    softmax: Softmax,
    queries: [I32; 2],
    slopes: Option<[F32; 2]>,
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
        Row { in_tile, exists: (piece.row + in_tile).lt(piece.rows), query, head: piece.key_head * group + member }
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

    /// Where any of the tile's rows lies in q, and whether it exists.
    pub fn query(&self, in_tile: I32) -> (Pointer, Pred) {
        let row = self.row(in_tile);
        (self.parameters.q.at(&self.indices(&row)), row.exists)
    }

    pub fn open(&self, strip: usize) -> Strip {
        let (features, scoring, piece) = (self.config.features, &self.parameters.scoring, self.piece);
        let (rows, softmax) = (self.of_strip(strip), Softmax::new(scoring));
        let both = |[first, second]: [Option<F32>; 2]| first.zip(second).map(<[F32; 2]>::from);
        let sinks = both(rows.map(|row| scoring.sink(features, row.head)));
        softmax.reset_rows(sinks.map(|sinks| sinks.map(|sink| piece.share.is_first.select(sink, f32::NEG_INFINITY))));
        let slopes = both(rows.map(|row| scoring.slope(features, piece.located.sequence.index, row.head)));
        Strip { softmax, queries: rows.map(|row| row.query), slopes }
    }

    /// Turns the products q·k of the keys from `first_key` into weights, in place.
    pub fn weigh(&self, strip: &Strip, first_key: I32, scores: &Accumulator) -> Rescale {
        let (Piece { located, band, .. }, column) = (self.piece, first_key + Accumulator::origin()[1]);
        let distances = strip.queries.map(|query| (query + located.sequence.diagonal - column).to_float());
        let alibi = strip.slopes.map(|slopes| [slopes, distances]);
        Scoring::of_rows(&self.parameters.scoring, self.config.features, alibi).apply(scores);
        // A thread's second row has the later query.
        let starts_late = band.start(strip.queries[1]).map_or(false.into(), |start| start.gt(first_key));
        when(warp::any(starts_late | band.end(strip.queries[0]).lt(first_key + scores.columns())), || {
            masking::hide_outside_band(band, (strip.queries, column), scores);
        });
        let rescale = strip.softmax.track(scores, false);
        strip.softmax.weigh(scores);
        rescale
    }

    /// `sums` are the weighted values of the strip that was opened as `index`.
    pub fn finish(&self, index: usize, strip: &Strip, sums: &Accumulator) {
        for (half, (row, summary)) in self.of_strip(index).iter().zip(strip.softmax.summarize()).enumerate() {
            let values: Vec<F32> = sums.row(half).map(|sum| sum * summary.inverse).collect();
            when(row.exists, || self.finish_row(row, &summary, &values));
        }
    }

    /// The only piece of a tile writes its results. Any other leaves them to [`combine`](super::combine).
    fn finish_row(&self, row: &Row, summary: &RowSummary, values: &[F32]) {
        let (Parameters { out, lse, partial, .. }, share) = (self.parameters, &self.piece.share);
        let (indices, own_place) = (self.indices(row), share.own_place + row.in_tile);
        let column = self.corner[1] + Accumulator::origin()[1];
        when(share.is_first & column.eq(0), || {
            let record =
                Record { parts: share.parts, first: own_place, place: share.place + row.in_tile, stride: share.stride };
            record.store(partial.records.at(&indices));
        });
        let write_results = || {
            self.store(out.at(&indices), self.config.element, column, values);
            when(column.eq(0) & !lse.address.is_null(), || lse.at(&indices).store(summary.lse));
        };
        let write_part = || {
            self.store(partial.values_at(own_place), Float::Single, column, values);
            when(column.eq(0), || partial.level_at(own_place).store_vector(&[summary.offset, summary.log_sum]));
        };
        branch(share.is_first & share.parts.eq(1), write_results, write_part);
    }

    /// `values` are pairs, 8 columns apart from `column` on.
    fn store(&self, row: Pointer, float: Float, column: I32, values: &[F32]) {
        let (config, place) = (self.config, row.index(column, float.bytes()));
        let (dim, last_slice) = (config.padded(config.value_dim), (config.slices - 1) * config.slice());
        for (pair, further) in values.chunks(2).zip((0..).step_by(8)) {
            when(column.lt(dim as i32 - further as i32) | (last_slice + further + 8 <= dim), || {
                place.index(further, float.bytes()).store_floats(float, pair);
            });
        }
    }
}
