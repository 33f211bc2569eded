//! Tiles whose rows pack the query heads of a GQA group: for each query in turn, all heads that share a KV head. They
//! then share one read of the keys. This file says which query and head a row is, and where its result goes.

use std::array::from_fn;

use undivided_core::attention::mask_blocks::SOME_SEEN;
use undivided_ptx::{Accumulator, Cell, F32, Float, I32, Pointer, Pred, Register, TileShape, branch, warp, when};

use super::combine::Record;
use super::split_kv::{Split, SplitKvScheduler};
use super::{Parameters, scales};
use crate::kernels::mma::WarpLayout;
use crate::kernels::mma::global_tile::pack_row;
use crate::kernels::parts::Features;
use crate::kernels::parts::geometry::{Sequence, Side};
use crate::kernels::parts::masking::{self, MaskLayout};
use crate::kernels::parts::program::{Fragment, Group};
use crate::kernels::parts::score_tensor::{ScoreTensorArguments, ScoreTensorParameters};
use crate::kernels::parts::scoring::{HeadValues, LoadedScores, Scoring};
use crate::kernels::parts::softmax::{RowSummary, Softmax};

/// How a kernel cuts a KV head's rows and keys.
#[derive(Clone, Copy)]
pub struct PackedTile {
    /// Of the output.
    pub element: Float,
    /// The cache's type. FP8 comes with [`scales`].
    pub stored: Float,
    pub dim: usize,
    pub value_dim: usize,
    /// Query heads for each KV head.
    pub group: usize,
    /// A block has such warps for each slice of V's columns, and each slice computes the scores again.
    pub warp_layout: WarpLayout,
    pub slices: usize,
    /// In a step.
    pub keys: usize,
    pub batch_invariant: bool,
    pub features: Features,
}

impl PackedTile {
    pub fn warps(&self) -> usize {
        self.warp_layout.warps * self.slices
    }

    /// A warp's columns of V.
    pub fn slice(&self) -> usize {
        let columns = self.value_dim.div_ceil(self.slices).next_multiple_of(16);
        if self.slices == 1 { columns } else { columns.next_power_of_two() }
    }

    /// A dim, rounded up to whole 16 bytes.
    pub fn padded(&self, dim: usize) -> usize {
        dim.next_multiple_of(TileShape::CHUNK_BYTES / self.element.bytes())
    }

    pub fn scheduler<'a>(&self, parameters: &'a Parameters, is_weighted: bool) -> SplitKvScheduler<'a> {
        let Parameters { geometry, cache, schedule, .. } = parameters;
        SplitKvScheduler { parameters: schedule, geometry, cache, tile: *self, is_weighted }
    }
}

/// One of a tile's rows.
#[derive(Clone, Copy)]
struct Row {
    in_tile: I32,
    exists: Pred,
    /// Rows beyond the sequence take its last one's.
    query: I32,
    head: I32,
}

/// What scores need to know of a thread's two rows of an m-tile.
pub struct RowState {
    queries: [I32; 2],
    /// Only for a user's functions, a mask or a bias.
    heads: Option<[I32; 2]>,
    head_values: [HeadValues; 2],
    /// Over an FP8 cache, what turns each row's products into q·k.
    factors: Option<[F32; 2]>,
}

impl RowState {
    /// It holds nothing until [`PackedRows::assign`].
    pub fn new(tile: &PackedTile) -> Self {
        let (features, unset) = (tile.features, || [I32::unset(), I32::unset()]);
        let has_function = features.mask.is_some() || features.score_mod.is_some_and(|score_mod| score_mod.is_users);
        let head_values = [(); 2].map(|()| HeadValues::unset(features));
        let factors = (tile.stored == Float::E4m3).then(|| [F32::unset(), F32::unset()]);
        Self { queries: unset(), heads: (has_function || features.loads_per_score()).then(unset), head_values, factors }
    }

    /// Over an FP8 cache, takes the keys' scale, and any [gains](super::fp8::query_gains) that the queries were given.
    pub fn set_factors(&self, k_scale: F32, gains: Option<[F32; 2]>) {
        for (half, factor) in self.factors.iter().flatten().enumerate() {
            factor.set(gains.map_or(k_scale, |gains| k_scale * gains[half].recip()));
        }
    }
}

/// The elements of a bias and of a boolean mask, for a thread's scores in one step of an m-tile.
#[derive(Default)]
pub struct StepElements {
    per_score: LoadedScores,
    mask: Option<Vec<I32>>,
}

impl StepElements {
    pub fn words(&self) -> impl Iterator<Item = I32> {
        self.per_score.iter().flatten().map(|(_, words)| words).chain(&self.mask).flatten().copied()
    }

    /// From one of so many `keys` in each lane to one for each score.
    pub fn spread(&self, keys: usize) -> Self {
        let spread = |words: &Vec<I32>| -> Vec<I32> {
            let upper = Cell::all(keys).filter(|cell| cell.half == 0);
            let upper: Vec<_> = upper.map(|it| warp::shuffle(words[0], Accumulator::origin()[1] + it.column)).collect();
            upper.chunks(2).flat_map(|pair| pair.repeat(2)).collect()
        };
        let per_score =
            self.per_score.each_ref().map(|it| it.as_ref().map(|(element, words)| (*element, spread(words))));
        Self { per_score, mask: self.mask.as_ref().map(spread) }
    }
}

/// An m-tile's P·V.
pub struct Sums<'a> {
    pub acc: &'a Accumulator,
    /// Over an FP8 cache, what they are yet to be multiplied by.
    pub factor: Option<F32>,
    /// See [`Accumulator::row_in_fours`].
    pub in_fours: bool,
}

/// A warp's rows of one split.
#[derive(Clone, Copy)]
pub struct PackedRows<'a> {
    tile: &'a PackedTile,
    parameters: &'a Parameters,
    split: &'a Split,
    /// The warp's first row in the tile, and its first column of the values.
    pub corner: [I32; 2],
}

impl<'a> PackedRows<'a> {
    /// `warp` counts among the consumers.
    pub fn new(tile: &'a PackedTile, parameters: &'a Parameters, split: &'a Split, warp: I32) -> Self {
        let (slice, member) =
            if tile.warps() == 1 { (0.into(), 0.into()) } else { warp.div_rem(tile.warp_layout.warps) };
        let column = if tile.slices == 1 { 0.into() } else { slice * tile.slice() };
        Self { tile, parameters, split, corner: [member * tile.warp_layout.warp_rows(), column] }
    }

    /// Whether the warp has any.
    pub fn exist(&self) -> Pred {
        self.row(self.corner[0]).exists | (self.tile.warp_layout.warps == 1)
    }

    fn row(&self, in_tile: I32) -> Row {
        let (split, group) = (self.split, self.tile.group);
        let (query, member) = (split.row + in_tile).min(split.rows - 1).div_rem(group);
        Row { in_tile, exists: (split.row + in_tile).lt(split.rows), query, head: split.kv_head * group + member }
    }

    /// The thread's two rows.
    fn of_m_tile(&self, m_tile: usize) -> [Row; 2] {
        let first = self.corner[0] + Accumulator::origin()[0] + m_tile * Accumulator::ROWS;
        [0, Cell::HALVES_APART].map(|below| self.row(first + below))
    }

    /// Its batch entry, token and head.
    fn indices(&self, row: &Row) -> [I32; 3] {
        let sequence = &self.split.cached.sequence;
        [sequence.batch, sequence.queries.start + row.query, row.head]
    }

    /// The address in q of any of the tile's rows, and whether it exists.
    pub fn query(&self, in_tile: I32) -> (Pointer, Pred) {
        let row = self.row(in_tile);
        (self.parameters.q.at(&self.indices(&row)), row.exists)
    }

    /// Resets the softmax of the warp's m-tile `index`. Only a tile's first split takes the sinks.
    pub fn reset(&self, index: usize, softmax: &Softmax) {
        let (features, scoring, is_first) =
            (self.tile.features, &self.parameters.scoring, self.split.partials.is_first);
        let sinks = self.of_m_tile(index).map(|row| scoring.sink(features, row.head));
        let sinks = sinks[0].zip(sinks[1]).map(<[F32; 2]>::from);
        softmax.reset_rows(sinks.map(|sinks| sinks.map(|sink| is_first.select(sink, f32::NEG_INFINITY))));
    }

    pub fn assign(&self, index: usize, m_tile: &RowState) {
        let (features, scoring, split) = (self.tile.features, &self.parameters.scoring, self.split);
        for (half, row) in self.of_m_tile(index).iter().enumerate() {
            m_tile.queries[half].set(row.query);
            m_tile.heads.inspect(|heads| heads[half].set(row.head));
            m_tile.head_values[half].set(scoring.head_values(features, split.cached.sequence.index, row.head));
        }
    }

    /// Loads one of an FP8 cache's [`scales`].
    pub fn scale(&self, operand: usize) -> Option<F32> {
        let (sequence, kv_head) = (self.split.cached.sequence.index, self.split.kv_head);
        (self.tile.stored == Float::E4m3).then(|| scales::load(operand, sequence, kv_head))
    }

    /// Whether a block mask, if there is one, lists any of a step's keys for any of the tile's rows. The whole warp takes
    /// part, and all warps agree.
    pub fn is_listed(&self, step: I32) -> Pred {
        let Some(MaskLayout::Function(function)) = self.tile.features.mask else { return true.into() };
        let Some(kinds) = function.kinds() else { return true.into() };
        let (keys, batch) = (self.tile.keys, self.split.cached.sequence.index);
        let of_row = |first: usize| {
            let Row { query, head, .. } = self.row((warp::lane() + first).min(self.tile.warp_layout.rows() - 1));
            kinds.union(batch, head, [[query, step * keys], [query, step * keys + (keys - 1)]])
        };
        let all =
            (0..self.tile.warp_layout.rows()).step_by(warp::LANES).map(of_row).fold(I32::from(0), |all, it| all | it);
        warp::any((all & i32::from(SOME_SEEN)).ne(0))
    }

    /// Issues the loads of a step's elements, if the problem has a bias or a boolean mask.
    pub fn load_elements(&self, m_tile: &RowState, step: I32) -> StepElements {
        let (features, keys) = (self.tile.features, self.tile.keys);
        let Some(heads) = m_tile.heads.filter(|_| features.loads_per_score()) else { return StepElements::default() };
        let rows = [0, 1].map(|half| [heads[half], m_tile.queries[half]]);
        let columns = (step * keys + Accumulator::origin()[1], keys);
        self.elements(|tensor, bytes| tensor.load_rows(&self.split.cached.sequence, rows, columns, bytes))
    }

    /// The same for tensors that all rows share: one key in each lane. See [`StepElements::spread`].
    pub fn load_shared_elements(&self, step: I32) -> StepElements {
        let (Sequence { batch, keys, .. }, key) = (self.split.cached.sequence, step * self.tile.keys + warp::lane());
        self.elements(|tensor, bytes| {
            let place = tensor.address.strided(&[batch, keys.start + key], &[tensor.strides[0], tensor.strides[3]]);
            vec![place.load_bits_if(key.lt(keys.length), bytes)]
        })
    }

    fn elements(&self, load: impl Fn(&ScoreTensorParameters, usize) -> Vec<I32>) -> StepElements {
        let features = self.tile.features;
        StepElements {
            per_score: from_fn(|index| {
                let element = features.score_mod?.per_score[index]?.element;
                Some((element, load(&self.parameters.scoring.per_score[index], element.bytes())))
            }),
            mask: matches!(features.mask, Some(MaskLayout::Bytes(_)))
                .then(|| load(&Group::MaskBytes.parameter::<ScoreTensorArguments>(0), 1)),
        }
    }

    /// Turns Q·Kᵀ of the keys from `first_key` into masked scores, in place.
    pub fn score(&self, m_tile: &RowState, first_key: I32, elements: StepElements, scores: &Accumulator) {
        let (Split { cached, band, .. }, column) = (self.split, first_key + Accumulator::origin()[1]);
        let (features, Sequence { index: sequence, diagonal, .. }) = (self.tile.features, cached.sequence);
        let (heads, rows) = (m_tile.heads.unwrap_or([0.into(); 2]), m_tile.queries.map(Into::into));
        let fragment = Fragment { side: Side::Queries, sequence, diagonal, heads, rows, column };
        if let Some(factors) = m_tile.factors {
            scores.update(|cell, product| product * factors[cell.half]);
        }
        Scoring::of_rows(features, fragment, m_tile.head_values, elements.per_score, scores.columns()).apply(scores);
        if let Some(bytes) = elements.mask {
            scores.update(|cell, score| bytes[cell.index()].ne(0).select(score, f32::NEG_INFINITY));
        }
        if let Some(MaskLayout::Function(function)) = features.mask {
            function.hide(fragment, scores);
        }
        // A thread's second row has the later query.
        let starts_late = band.start(m_tile.queries[1]).map_or(false.into(), |start| start.gt(first_key));
        when(warp::any(starts_late | band.end(m_tile.queries[0]).lt(first_key + scores.columns())), || {
            masking::hide_outside_band(band, m_tile.queries, column, scores);
        });
    }

    fn column(&self) -> I32 {
        self.corner[1] + Accumulator::origin()[1]
    }

    /// Tells [`combine`](super::combine) where the partial results of an m-tile's rows are.
    pub fn record(&self, index: usize) {
        let (records, partials) = (&self.parameters.partial.records, &self.split.partials);
        for row in self.of_m_tile(index) {
            when(row.exists & partials.is_first & self.column().eq(0), || {
                Record::of(partials, row.in_tile).store(records.at(&self.indices(&row)));
            });
        }
    }

    /// Normalizes an m-tile's sums. A tile's only split writes them to the output, and any other as a partial result.
    pub fn finish(&self, index: usize, summaries: [RowSummary; 2], Sums { acc, factor, in_fours }: Sums) {
        let (Parameters { out, lse, partial, .. }, partials) = (self.parameters, &self.split.partials);
        let (rows, is_leader) = (self.of_m_tile(index), self.column().eq(0));
        let store = |row: Pointer, exists: Pred, float: Float, half: usize| {
            let sums: Vec<F32> = if in_fours { acc.row_in_fours(half).collect() } else { acc.row(half).collect() };
            let factor = factor.map_or(summaries[half].inverse, |factor| summaries[half].inverse * factor);
            let values: Vec<F32> = sums.into_iter().map(|sum| sum * factor).collect();
            if in_fours {
                self.store_fours(row, exists, float, &values)
            } else {
                self.store(row, exists, float, &values)
            }
        };
        let write_results = || {
            for (half, row) in rows.iter().enumerate() {
                let indices = self.indices(row);
                store(out.at(&indices), row.exists, self.tile.element, half);
                when(row.exists & is_leader & !lse.address.is_null(), || lse.at(&indices).store(summaries[half].lse));
            }
        };
        let write_parts = || {
            for (half, (row, RowSummary { offset, log_sum, .. })) in rows.iter().zip(summaries).enumerate() {
                let place = partials.own_place + row.in_tile;
                store(partial.values_at(place), row.exists, Float::F32, half);
                when(row.exists & is_leader, || partial.log_sum_at(place).store_vector(&[offset, log_sum]));
            }
        };
        branch(warp::any(partials.is_first & partials.splits.eq(1)), write_results, write_parts);
    }

    /// `values` are the thread's of a row. The whole warp takes part.
    fn store(&self, row: Pointer, exists: Pred, float: Float, values: &[F32]) {
        let (column, chunks) = pack_row(float, values);
        self.store_chunks((row, exists), float, column, 32 / float.bytes(), chunks.iter().map(|words| words.to_vec()));
    }

    fn store_fours(&self, row: Pointer, exists: Pred, float: Float, values: &[F32]) {
        let chunks = values.chunks(4).map(|four| float.pack(four));
        self.store_chunks((row, exists), float, Accumulator::origin()[1] * 2, 16, chunks);
    }

    /// The thread's `chunks` start at `column` of the warp's, and lie `apart` columns.
    fn store_chunks(
        &self,
        (row, exists): (Pointer, Pred),
        float: Float,
        column: I32,
        apart: usize,
        chunks: impl Iterator<Item = Vec<I32>>,
    ) {
        let (tile, column) = (self.tile, self.corner[1] + column);
        let (dim, last_slice) = (tile.padded(tile.value_dim), (tile.slices - 1) * tile.slice());
        when(exists, || {
            let place = row.index(column, float.bytes());
            for (words, further) in chunks.zip((0..).step_by(apart)) {
                when(column.lt(dim as i32 - further as i32) | (last_slice + further + apart <= dim), || {
                    place.index(further, float.bytes()).store_vector(&words);
                });
            }
        });
    }
}
