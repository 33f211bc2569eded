//! The pass before 8-bit attention. It quantizes q and k to INT8, and v to FP8.
//!
//! A first launch estimates the mean of each head's keys. The second subtracts it, which moves all scores of a row alike
//! and so changes only the LSE; any estimate gives the same softmax. It then writes:
//!
//! | Tensor | As | With a scale for |
//! |---|---|---|
//! | q | It lies | Each row, beside what that row's LSE has lost |
//! | k | Tiles of a block of keys | Each tile, in a further row of it |
//! | v | The same tiles transposed, since an 8-bit wgmma cannot transpose. Keys are in the order of P's fragments | Each tile, in a further row of it. Rows of ones there give P's row sums |
//!
//! Blocks count from a sequence's start, and each has a *slot* in scratch.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    F32, Float, Half, I32, Pointer, Pred, SharedMemory, SharedPointer, Target, branch, e4m3, for_range, grid,
    min_blocks_per_sm, parameters, warp, when,
};

use super::{THREADS, TensorArguments, TensorParameters};
use crate::kernels::parts::geometry::{Batching, Bounds, GeometryArguments, GeometryParameters, Sequence, Side};

/// The tokens of a block, and the columns of every tensor here. Those beyond a head dim are zero.
pub const BLOCK: usize = 128;
/// Of a tile of K or V.
pub const TILE_ROWS: usize = BLOCK + 8;
/// A tile's scale starts this row. The other odd rows from [`BLOCK`] on hold nothing.
pub const SCALE_ROW: usize = BLOCK + 1;
/// For each row of q: its scale, and what to add to its LSE.
pub const ROW_NOTE_BYTES: usize = 8;
/// An integer within ±2²² that is added to this, as a float or to its bits, is the low bits of the result.
pub const INTEGER_BIAS: f32 = 12_582_912.0;

/// The keys that the mean is taken of. It is then off by a sixteenth of their spread.
const SAMPLES: usize = 256;
/// Threads side by side in a row of q or k, each with 16 bytes; and the rows that a block loads at once.
const SHARERS: usize = 16;
const ROWS: usize = THREADS / SHARERS;
const OWN_COLUMNS: usize = BLOCK / SHARERS;
/// The keys of 16 bytes of a transposed row: see [`Fragments::round_from`](undivided_ptx::Fragments::round_from).
const KEY_ORDER: [usize; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];
/// A block loads, reduces and stores in turn, so two leave memory idle: three are 15% faster, and four would spill.
const RESIDENT_BLOCKS: usize = 3;
const FP8_ONES: i32 = 0x3838_3838;
/// Smaller maxima count as this, so that zeros stay zeros and every scale has an inverse.
const LEAST_MAXIMUM: f32 = 1e-35;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// A thread block for each sequence and KV head.
    Means,
    /// A thread block for each slot and head of k, of v, and then of q.
    Tiles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub stage: Stage,
    pub element: Half,
    pub batching: Batching,
}

parameters! {
    pub struct Arguments => Parameters {
        /// q, k and v, in rows of whole, aligned 16 bytes, with so many columns.
        sources: [TensorArguments; 3],
        dims: [i32; 3],
        /// q as (batch, token, head), and k and v as (slot, row, head).
        targets: [TensorArguments; 3],
        /// f32 (sequence, KV head, column).
        means: TensorArguments,
        row_notes: Address,
        geometry: GeometryArguments,
        kv_heads: i32,
        key_slots: i32,
        scale: f32,
    }
}

/// How many slots there are for `tokens` in each of `batch` entries. A packed sequence may start anywhere in a block.
pub fn slots(batching: Batching, batch: usize, tokens: usize, sequences: usize) -> usize {
    if batching == Batching::Packed { tokens / BLOCK + sequences } else { batch * tokens.div_ceil(BLOCK) }
}

/// That of a sequence's first block.
pub fn first_slot(geometry: &GeometryParameters, batching: Batching, side: Side, sequence: &Sequence) -> I32 {
    match batching {
        Batching::Packed => sequence.span(side).start / BLOCK + sequence.index,
        _ => sequence.batch * geometry.tokens(side).div_ceil(BLOCK),
    }
}

/// The tokens of one head that a thread block reads.
struct Tokens<'a> {
    source: &'a TensorParameters,
    dim: I32,
    /// The batch entry, the sequence's first token, and the head.
    origin: [I32; 3],
    /// The first to read, and the end. Keys that no query sees may hold anything, so they count as zero.
    wanted: [I32; 2],
}

impl Tokens<'_> {
    fn has(&self, token: I32) -> Pred {
        token.ge(self.wanted[0]) & token.lt(self.wanted[1])
    }

    fn load(&self, token: I32, column: I32, columns: usize) -> Vec<I32> {
        let [batch, first, head] = self.origin;
        let place = self.source.at(&[batch, first + token, head]).index(column, 2);
        place.load_words_if(self.has(token) & column.lt(self.dim), 2 * columns, 0)
    }
}

/// The bits of the largest magnitude. As integers, NaN is above all numbers.
fn largest(values: &[F32]) -> I32 {
    values.iter().map(|value| value.to_bits() & i32::MAX).fold(LEAST_MAXIMUM.to_bits().cast_signed().into(), I32::max)
}

fn largest_of_block(values: &[F32], shared: SharedPointer) -> F32 {
    let own = warp::reduce(largest(values), warp::LANES, I32::max);
    when(warp::lane().eq(0), || (shared + grid::thread() / warp::LANES * 4).store(own));
    grid::sync_block();
    let all = (0..THREADS / warp::LANES).map(|warp| (shared + 4 * warp).load::<I32>());
    F32::from_bits(all.fold(0.into(), I32::max))
}

/// INT8 holds no NaN and neither type an infinity, so their scale becomes NaN.
fn or_nan(scale: F32, largest: F32) -> F32 {
    largest.lt(f32::INFINITY).select(scale, f32::NAN)
}

/// Stores `values` as INT8, with `largest` at 127. Returns their scale.
fn store_integers(target: Pointer, exists: Pred, values: &[F32], largest: F32) -> F32 {
    let inverse = F32::from(127.0) / largest;
    let word = |four: &[F32]| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|at| four[at].mul_add(inverse, INTEGER_BIAS).to_bits());
        a.permute_bytes(b, 0x40).permute_bytes(c.permute_bytes(d, 0x40), 0x5410)
    };
    when(exists, || target.store_vector(&values.chunks(4).map(word).collect::<Vec<_>>()));
    or_nan(largest * (1.0 / 127.0), largest)
}

/// A thread's first row of q or k, and its first column.
fn own_corner() -> [I32; 2] {
    [grid::thread() / SHARERS, grid::thread() % SHARERS * OWN_COLUMNS]
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("attention_quantize", target, |parameters, shared| match self.stage {
            Stage::Means => self.estimate_mean(parameters, shared),
            Stage::Tiles => self.quantize(parameters, shared),
        })
    }

    fn floats(&self, words: &[I32]) -> Vec<F32> {
        words.iter().flat_map(|&pair| self.element.unpack(pair)).collect()
    }

    /// `operand` is 0 for q, 1 for k and 2 for v.
    fn tokens<'a>(&self, parameters: &'a Parameters, operand: usize, sequence: &Sequence, head: I32) -> Tokens<'a> {
        let (queries, band) = (sequence.queries, parameters.geometry.band(Bounds::Both, Side::Queries, sequence));
        let seen = [band.start(0.into()).map_or(0.into(), |start| start.max(0)), band.end(queries.length - 1)];
        let (first, wanted) =
            if operand == 0 { (queries.start, [0.into(), queries.length]) } else { (sequence.keys.start, seen) };
        let (source, dim) = (&parameters.sources[operand], parameters.dims[operand]);
        Tokens { source, dim, origin: [sequence.batch, first, head], wanted }
    }

    fn estimate_mean(&self, parameters: &Parameters, shared: &mut SharedMemory) {
        let ((index, head), [row, column]) = (grid::block().div_rem(parameters.kv_heads), own_corner());
        let keys = self.tokens(parameters, 1, &parameters.geometry.sequence(self.batching, Side::Queries, index), head);
        let count = (keys.wanted[1] - keys.wanted[0]).max(1);
        let (stride, weight) = ((count / SAMPLES).max(1), count.min(SAMPLES).to_float().recip());
        // Evenly spaced keys of an image could all lie in one of its columns.
        let key = |sample: I32| keys.wanted[0] + sample * stride + sample * sample * 7919 % stride;
        let samples: Vec<_> =
            (0..SAMPLES).step_by(ROWS).map(|below| keys.load(key(row + below), column, OWN_COLUMNS)).collect();
        let mut sums = [F32::from(0.0); OWN_COLUMNS];
        for sample in samples {
            for (sum, value) in sums.iter_mut().zip(self.floats(&sample)) {
                *sum = value.abs().lt(f32::INFINITY).select(value, 0.0).mul_add(weight, *sum);
            }
        }
        let parts = shared.take("sums", ROWS * BLOCK * 4, 16);
        sums.chunks(4)
            .zip(0..)
            .for_each(|(four, at)| (parts + (row * BLOCK + column) * 4 + 16 * at).store_vector(four));
        grid::sync_block();
        when(grid::thread().lt(BLOCK), || {
            let part = |row: usize| (parts + grid::thread() * 4 + row * BLOCK * 4).load::<F32>();
            let mean = (1..ROWS).map(part).fold(part(0), |sum, part| sum + part);
            parameters.means.at(&[index, head, grid::thread()]).store(mean);
        });
    }

    fn quantize(&self, parameters: &Parameters, shared: &mut SharedMemory) {
        min_blocks_per_sm(RESIDENT_BLOCKS);
        let (of_keys, maxima) =
            (parameters.key_slots * parameters.kv_heads, shared.take("maxima", THREADS / warp::LANES * 4, 16));
        let keys_or_values = || {
            let is_key = grid::block().lt(of_keys);
            let (slot, head) = (grid::block() - is_key.select(0, of_keys)).div_rem(parameters.kv_heads);
            self.with_block(&parameters.geometry, Side::Keys, slot, |sequence, first| {
                let tile = |operand: usize, row: I32| parameters.targets[operand].at(&[slot, row, head]);
                let tokens = |operand| self.tokens(parameters, operand, sequence, head);
                let mean = || parameters.means.at(&[sequence.index, head]);
                branch(
                    is_key,
                    || self.quantize_keys(&tokens(1), first, mean(), |row| tile(1, row), maxima),
                    || self.quantize_values(&tokens(2), first, |row| tile(2, row), maxima),
                );
            });
        };
        let queries = || {
            let (slot, head) = (grid::block() - of_keys * 2).div_rem(parameters.geometry.heads);
            self.with_block(&parameters.geometry, Side::Queries, slot, |sequence, first| {
                self.quantize_queries(parameters, sequence, first, head);
            });
        };
        branch(grid::block().lt(of_keys * 2), keys_or_values, queries);
    }

    /// If a block has that `slot`, runs `body` on its sequence and its first token.
    fn with_block(&self, geometry: &GeometryParameters, side: Side, slot: I32, body: impl FnOnce(&Sequence, I32)) {
        let locate = |index: I32| {
            let sequence = geometry.sequence(self.batching, side, index);
            let block = slot - first_slot(geometry, self.batching, side, &sequence);
            (sequence, block * BLOCK, block.below(sequence.span(side).length.div_ceil(BLOCK)))
        };
        let index = if self.batching == Batching::Packed {
            // Sequences are long, and so are few.
            let found = I32::variable(0);
            for_range(warp::lane(), geometry.sequences, warp::LANES, |index| {
                found.set(locate(index).2.select(index, found))
            });
            warp::reduce(found.now(), warp::LANES, I32::max)
        } else {
            slot / geometry.tokens(side).div_ceil(BLOCK)
        };
        let (sequence, first, exists) = locate(index);
        when(exists, || body(&sequence, first));
    }

    /// A thread's rows of the block from `first`, and its columns of the `mean`.
    fn load_rows(&self, tokens: &Tokens, first: I32, mean: Pointer) -> (Vec<(I32, Vec<F32>)>, Vec<F32>) {
        let [own, column] = own_corner();
        let rows =
            (0..BLOCK).step_by(ROWS).map(|below| (own + below, tokens.load(first + own + below, column, OWN_COLUMNS)));
        let rows: Vec<_> = rows.collect();
        let mean =
            (0..OWN_COLUMNS).step_by(4).flat_map(|at| mean.index(column + at, 4).load_four(Float::F32)).collect();
        (rows.into_iter().map(|(row, words)| (row, self.floats(&words))).collect(), mean)
    }

    fn quantize_queries(&self, parameters: &Parameters, sequence: &Sequence, first: I32, head: I32) {
        let (Parameters { geometry, targets, means, row_notes, .. }, column) = (parameters, own_corner()[1]);
        let queries = self.tokens(parameters, 0, sequence, head);
        let (rows, mean) = self.load_rows(&queries, first, means.at(&[sequence.index, head / geometry.group]));
        for (row, values) in rows {
            let (query, largest) = (first + row, F32::from_bits(warp::reduce(largest(&values), SHARERS, I32::max)));
            let own = values.iter().zip(&mean).fold(F32::from(0.0), |sum, (value, &mean)| value.mul_add(mean, sum));
            let lost = warp::reduce(own, SHARERS, |one, other| one + other) * parameters.scale;
            let target = targets[0].at(&[sequence.batch, sequence.queries.start + query, head]).index(column, 1);
            let scale = store_integers(target, queries.has(query), &values, largest);
            when(queries.has(query) & column.eq(0), || {
                (*row_notes + geometry.row_number(sequence, head, query) * ROW_NOTE_BYTES as i64)
                    .store_vector(&[scale, lost]);
            });
        }
    }

    fn quantize_keys(
        &self,
        keys: &Tokens,
        first: I32,
        mean: Pointer,
        tile: impl Fn(I32) -> Pointer,
        maxima: SharedPointer,
    ) {
        let (rows, mean) = self.load_rows(keys, first, mean);
        let centred = |(row, values): &(I32, Vec<F32>)| {
            let sign = keys.has(first + *row).select(-1.0, 0.0);
            values.iter().zip(&mean).map(|(&value, mean)| mean.mul_add(sign, value)).collect::<Vec<_>>()
        };
        let values: Vec<F32> = rows.iter().flat_map(centred).collect();
        let largest = largest_of_block(&values, maxima);
        let store = |((row, _), values): (&(I32, _), &[F32])| {
            store_integers(tile(*row).index(own_corner()[1], 1), true.into(), values, largest)
        };
        let scales: Vec<F32> = rows.iter().zip(values.chunks(OWN_COLUMNS)).map(store).collect();
        when(grid::thread().eq(0), || tile(SCALE_ROW.into()).store(scales[0]));
    }

    /// A thread takes 16 keys of four columns. A warp reads 128 bytes of each key, and writes 32 of each column.
    fn quantize_values(&self, values: &Tokens, first: I32, tile: impl Fn(I32) -> Pointer, maxima: SharedPointer) {
        let (thread, keys) = (grid::thread(), KEY_ORDER.len());
        let (key, column) = ((thread / 64 * 2 + thread / 16 % 2) * keys, (thread / 32 % 2 * 16 + thread % 16) * 4);
        let loaded = KEY_ORDER.map(|further| values.load(first + key + further, column, 4));
        let own = self.floats(&loaded.concat());
        let largest = largest_of_block(&own, maxima);
        // A power of 2 rounds nothing that FP8 holds. It takes the largest to between 128 and 256.
        let exponent = (largest.to_bits() >> 23) - 7;
        let [scale, inverse] = [exponent, -exponent + 2 * 127].map(|biased| F32::from_bits(biased << 23));
        for further in 0..4 {
            let word = |first: usize| e4m3::pack([0, 1, 2, 3].map(|at| own[4 * (first + at) + further] * inverse));
            tile(column + further).index(key, 1).store_vector(&[0, 4, 8, 12].map(word));
        }
        when(thread.lt(BLOCK), || tile(thread / 32 * 2 + BLOCK).index(thread % 32, 4).store(I32::from(FP8_ONES)));
        when(thread.eq(0), || tile(SCALE_ROW.into()).store(or_nan(scale, largest)));
    }
}
