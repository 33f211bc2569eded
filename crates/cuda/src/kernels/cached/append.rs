//! Writes new keys and values into the cache, and applies RoPE to those keys and to the queries. A warp takes one head
//! of one token, with any strides; or, where it only copies aligned rows, several heads in 16-byte vectors.
//!
//! Here a token's slot follows from its sequence's length. [`write`](super::write) is given the slots instead.
//!
//! On their way into an FP8 cache, wider tokens are divided by their [`scales`] and rounded.

use undivided_core::attention::QueryPositions;
use undivided_ptx::launch::Kernel;
use undivided_ptx::{F32, Float, I32, Pointer, Pred, Target, branch, for_range, parameters, repeat_while, warp, when};

use super::scales;
use crate::kernels::helpers::{self, TensorArguments, TensorParameters, VECTOR_BYTES};
use crate::kernels::parts::geometry::{Batching, GeometryArguments, GeometryParameters, Side};
use crate::kernels::parts::kv_cache::{CachedSequence, KvCacheArguments};

/// Of K and of V, for each lane: enough loads in flight to keep up with memory.
const LANE_VECTORS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rotation {
    /// Of the cosines and the sines.
    pub float: Float,
    pub pairs: usize,
    pub interleaved: bool,
    pub queries: QueryPositions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Of the queries, of the new keys and values, and of the caches.
    pub queries: Float,
    pub element: Float,
    pub stored: Float,
    pub dim: usize,
    /// Of the rotated queries, which end in zeros.
    pub padded_dim: usize,
    /// 0 without new values.
    pub value_dim: usize,
    /// With MLA, the first columns of K that are not written, since V lies there.
    pub overlaid: usize,
    pub batching: Batching,
    pub page_size: Option<usize>,
    pub rotation: Option<Rotation>,
    /// All rows are whole, aligned vectors, and there is no rotation or overlay.
    pub vectorized: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Keys, values and queries; and the caches and the rotated queries.
        sources: [TensorArguments; 3],
        targets: [TensorArguments; 3],
        /// Cosines and sines, as (position, pair).
        tables: [TensorArguments; 2],
        last_position: i32,
        /// Batch entries, tokens, and tasks: those of the new keys, then the heads of the queries to rotate.
        extents: [i32; 3],
        kv_heads: i32,
        geometry: GeometryArguments,
        cache: KvCacheArguments,
    }
}

/// The sequence that holds `token`, if any does.
fn sequence_of(geometry: &GeometryParameters, token: I32) -> I32 {
    let (low, end) = (I32::variable(0), I32::variable(geometry.sequences));
    repeat_while(
        || (end - low).gt(1),
        || {
            let middle = (low + end) / 2;
            let is_later = geometry.length(0, middle).gt(token);
            end.set(is_later.select(middle, end));
            low.set(is_later.select(low, middle));
        },
    );
    let holds = |index: I32| {
        let queries = geometry.sequence(Batching::Packed, Side::Queries, index).queries;
        (token - queries.start).below(queries.length)
    };
    // Another sequence's bad offset can mislead the bisection.
    when(!holds(low), || {
        let found = I32::variable(0);
        for_range(warp::lane(), geometry.sequences, warp::LANES, |index| found.set(holds(index).select(index, found)));
        low.set(warp::reduce(found.now(), warp::LANES, I32::max));
    });
    low.now()
}

/// One head of one token.
#[derive(Clone, Copy)]
struct Row<'a>(&'a TensorParameters, [I32; 3]);

impl Row<'_> {
    fn at(&self, column: I32) -> Pointer {
        self.0.at(&self.1).strided(&[column], &self.0.strides[3..])
    }
}

/// New keys and values, and the caches that they go to.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub sources: &'a [TensorParameters],
    pub targets: &'a [TensorParameters],
    pub kv_heads: I32,
    /// Whose scales apply.
    pub sequence: I32,
}

/// Where a row sits for RoPE.
#[derive(Clone, Copy)]
pub struct Position<'a>(&'a Parameters, I32);

/// A lane's columns below `end`.
fn columns(end: usize) -> impl Iterator<Item = (I32, Pred)> {
    (0..end).step_by(warp::LANES).map(|first| warp::lane() + first).map(move |column| (column, column.lt(end)))
}

impl Config {
    /// Whether it rounds to FP8, and so takes the scales.
    pub fn quantizes(&self) -> bool {
        self.element != self.stored
    }

    /// The warps for one token's new keys and values.
    pub fn tasks(&self, kv_heads: usize) -> usize {
        let vectors = kv_heads * self.dim.max(self.value_dim) * self.element.bytes() / VECTOR_BYTES;
        if self.vectorized { vectors.div_ceil(LANE_VECTORS * warp::LANES) } else { kv_heads }
    }

    pub fn build(&self, target: Target) -> Kernel {
        helpers::build::<Arguments>("attention_cached_append", target, |parameters, _| {
            helpers::with_task(warp::LANES, parameters.extents, |[batch, token, head]| {
                let Parameters { geometry, cache, kv_heads, .. } = parameters;
                let index = if self.batching == Batching::Packed { sequence_of(geometry, token) } else { batch };
                let cached = cache.locate(geometry, self.batching, index);
                branch(
                    head.lt(*kv_heads) | self.rotation.is_none(),
                    || self.append(parameters, &cached, [batch, token, head]),
                    || self.rotate_query(parameters, &cached, [batch, token, head - *kv_heads]),
                );
            });
        })
    }

    fn append(&self, parameters: &Parameters, cached: &CachedSequence, indices: [I32; 3]) {
        let Parameters { sources, targets, cache, kv_heads, .. } = parameters;
        let number = indices[1] - cached.sequence.queries.start;
        when(number.below(cached.appended.length), || {
            let slot = cached.appended.start + number;
            let page = cache.page_of(self.page_size, cached.row, slot);
            let transfer = Transfer { sources, targets, kv_heads: *kv_heads, sequence: cached.sequence.index };
            let position = Position(parameters, slot);
            self.copy(transfer, indices, Some(position), || cache.place(self.page_size, page, slot));
        });
    }

    /// A warp's share of one token. `place` gives the token's indices on the caches' first two axes, and whether they
    /// exist. It is a closure so that the loads need not wait for it.
    pub fn copy(
        &self,
        transfer: Transfer,
        indices: [I32; 3],
        position: Option<Position>,
        place: impl FnOnce() -> ([I32; 2], Pred),
    ) {
        if self.vectorized {
            return self.copy_vectors(transfer, indices, place());
        }
        let Transfer { sources, targets, .. } = transfer;
        let key = self.load(Row(&sources[0], indices), self.element, [self.dim; 2], position);
        let value = self.load(Row(&sources[1], indices), self.element, [self.value_dim; 2], None);
        let stored = |operand: usize, bits: Vec<I32>| -> Vec<I32> {
            let Some(scale) = self.scale(transfer, operand, indices[2]) else { return bits };
            bits.into_iter().map(|bits| self.stored.encode(self.element.decode(bits).precise_div(scale))).collect()
        };
        let (key, value) = (stored(scales::KEYS, key), stored(scales::VALUES, value));
        let ([page, place], exists) = place();
        when(exists, || {
            store(Row(&targets[0], [page, place, indices[2]]), self.stored, [self.overlaid, self.dim], &key);
            store(Row(&targets[1], [page, place, indices[2]]), self.stored, [0, self.value_dim], &value);
        });
    }

    fn scale(&self, transfer: Transfer, operand: usize, head: I32) -> Option<F32> {
        self.quantizes().then(|| scales::load(operand, transfer.sequence, head.min(transfer.kv_heads - 1)))
    }

    fn copy_vectors(
        &self,
        transfer: Transfer,
        [batch, token, task]: [I32; 3],
        ([page, slot], exists): ([I32; 2], Pred),
    ) {
        let (mut loaded, stored_bytes) = (Vec::new(), VECTOR_BYTES / self.element.bytes() * self.stored.bytes());
        for (operand, dim) in [self.dim, self.value_dim].into_iter().enumerate().filter(|(_, dim)| *dim > 0) {
            for further in 0..LANE_VECTORS {
                let vector = (task * LANE_VECTORS + further) * warp::LANES + warp::lane();
                let (head, vector) = vector.div_rem(dim * self.element.bytes() / VECTOR_BYTES);
                let source = transfer.sources[operand].at(&[batch, token, head]).index(vector, VECTOR_BYTES);
                let target = transfer.targets[operand].at(&[page, slot, head]).index(vector, stored_bytes);
                let has_head = head.lt(transfer.kv_heads);
                let words = source.load_words_if(has_head, VECTOR_BYTES, 0);
                loaded.push((target, has_head, words, self.scale(transfer, operand, head)));
            }
        }
        for (target, has_head, words, scale) in loaded {
            when(exists & has_head, || {
                let Some(scale) = scale else { return target.store_vector(&words) };
                let values = words.iter().flat_map(|&word| self.element.unpack(word));
                target.store_floats(self.stored, &values.map(|value| value.precise_div(scale)).collect::<Vec<_>>());
            });
        }
    }

    fn rotate_query(&self, parameters: &Parameters, cached: &CachedSequence, indices: [I32; 3]) {
        let (Some(rotation), sequence) = (self.rotation, &cached.sequence) else { return };
        let query = indices[1] - sequence.queries.start;
        let position = cached.position(query, rotation.queries);
        when(query.below(sequence.queries.length), || {
            let row = Row(&parameters.sources[2], indices);
            let rotated =
                self.load(row, self.queries, [self.dim, self.padded_dim], Some(Position(parameters, position)));
            store(Row(&parameters.targets[2], indices), self.queries, [0, self.padded_dim], &rotated);
        });
    }

    /// The bits of a lane's columns below `end`, which are zero from `dim` on; rotated if there is a position.
    fn load(&self, row: Row, element: Float, [dim, end]: [usize; 2], position: Option<Position>) -> Vec<I32> {
        let load = |(index, (column, _)): (usize, (I32, Pred))| {
            let bits = row.at(column).load_bits_if(column.lt(dim), element.bytes());
            let rotation = self.rotation.filter(|rotation| index * warp::LANES < 2 * rotation.pairs);
            let Some((Rotation { float, pairs, interleaved, .. }, Position(parameters, position))) =
                rotation.zip(position)
            else {
                return bits;
            };
            let is_first = if interleaved { (column % 2).eq(0) } else { column.lt(pairs) };
            let (distance, is_rotated) = (if interleaved { 1 } else { pairs as i32 }, column.lt(2 * pairs));
            let pair = if interleaved { column / 2 } else { is_first.select(column, column - pairs) };
            let read = |place: Pointer, float: Float| float.decode(place.load_bits_if(is_rotated, float.bytes()));
            let partner = read(row.at(column + is_first.select(distance, -distance)), element);
            let [cos, sin] =
                parameters.tables.map(|it| read(it.at(&[position.min(parameters.last_position), pair]), float));
            let rotated = element.decode(bits) * cos + is_first.select(-partner, partner) * sin;
            // Such a key must not look sound to later calls.
            let rotated = position.gt(parameters.last_position).select(f32::NAN, rotated);
            is_rotated.select(element.encode(rotated), bits)
        };
        columns(end).enumerate().map(load).collect()
    }
}

fn store(row: Row, element: Float, [first, end]: [usize; 2], bits: &[I32]) {
    for ((column, exists), &bits) in columns(end).zip(bits) {
        when(exists & (column.ge(first) | (first == 0)), || row.at(column).store_bits(bits, element.bytes()));
    }
}
