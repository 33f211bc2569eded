//! A stable sort of the (token, choice) pairs by expert, with no atomics and no scan.
//!
//! A pair's row is the count of pairs that sort before it. The pairs are cut into chunks, and a first launch counts
//! each chunk's ids up to each expert. In the second a warp takes a pair: it counts in the pair's own chunk, and adds
//! the table's entries for the others. An expert's end is the row of a pair that follows all others with its id.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{I32, I64, Pred, Target, for_range, parameters, warp, when};

use crate::kernels::helpers::{self, TensorArguments, with_task};

/// Loads that a thread has in flight.
const UNROLL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// 4 or 8.
    pub id_bytes: usize,
    /// Whether the ids are contiguous. Otherwise each load needs a division.
    pub is_dense: bool,
    /// Whether it is the first launch. With one chunk there is none.
    pub counts: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        /// (tokens, top_k).
        ids: TensorArguments,
        top_k: i32,
        pairs: i32,
        experts: i32,
        chunk_pairs: i32,
        chunks: i32,
        /// (experts + 1, chunks) of int32: the pairs whose id is at most that. The last id stands for no expert.
        table: Address,
        offsets: Address,
        tokens: Address,
        rows: Address,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        let name = if self.counts { "experts_count" } else { "experts_sort" };
        helpers::build::<Arguments>(name, target, |parameters, _| {
            if self.counts { self.fill_table(parameters) } else { self.place(parameters) }
        })
    }

    fn id(&self, parameters: &Parameters, pair: I32) -> I32 {
        let place = match self.is_dense {
            true => parameters.ids.address.index(pair, self.id_bytes),
            false => parameters.ids.at(&<[I32; 2]>::from(pair.div_rem(parameters.top_k))),
        };
        let id: I64 = if self.id_bytes == 8 { place.load() } else { place.load::<I32>().widen() };
        id.min_unsigned(parameters.experts.widen()).halves()[0]
    }

    /// This lane's share of the pairs of a `chunk` that `count`, by their id and their number.
    fn count(&self, parameters: &Parameters, chunk: I32, counts: impl Fn(I32, I32) -> Pred) -> I32 {
        let (first, sum) = (chunk * parameters.chunk_pairs, I32::variable(0));
        let end = (first + parameters.chunk_pairs).min(parameters.pairs);
        for_range(first + warp::lane(), end, UNROLL * warp::LANES, |own| {
            let pairs = (0..UNROLL).map(|further| own + further * warp::LANES);
            let loaded: Vec<_> = pairs.map(|pair| (self.id(parameters, pair.min(end - 1)), pair)).collect();
            for (id, pair) in loaded {
                sum.set(sum + (pair.lt(end) & counts(id, pair)).select(1, 0));
            }
        });
        sum
    }

    fn fill_table(&self, parameters: &Parameters) {
        with_task(warp::LANES, [parameters.experts + 1, parameters.chunks], |[expert, chunk]| {
            let count = warp::sum(self.count(parameters, chunk, |id, _| id.le(expert)));
            when(warp::lane().eq(0), || parameters.table.index(expert * parameters.chunks + chunk, 4).store(count));
        });
    }

    /// The tasks are the experts, and then the pairs.
    fn place(&self, parameters: &Parameters) {
        let Parameters { pairs, experts, chunks, .. } = *parameters;
        with_task(warp::LANES, [experts + pairs], |[task]| {
            let is_pair = task.ge(experts);
            let (own_pair, own_id) = (is_pair.select(task - experts, pairs), I32::variable(task));
            when(is_pair, || own_id.set(self.id(parameters, own_pair)));
            let own_chunk = (own_pair / parameters.chunk_pairs).min(chunks - 1);
            let sum = self.count(parameters, own_chunk, |id, pair| id.lt(own_id) | (id.eq(own_id) & pair.lt(own_pair)));
            for_range(warp::lane(), chunks, warp::LANES, |chunk| {
                let id = chunk.lt(own_chunk).select(own_id, own_id - 1);
                let entry = parameters.table.index(id * chunks + chunk, 4);
                sum.set(sum + entry.load_bits_if(id.ge(0) & chunk.ne(own_chunk), 4));
            });
            let (row, is_first) = (warp::sum(sum), warp::lane().eq(0));
            when(is_first & !is_pair, || parameters.offsets.index(task, 4).store(row));
            when(is_first & is_pair, || {
                parameters.tokens.index(row, 4).store(own_pair / parameters.top_k);
                parameters.rows.index(own_pair, 4).store::<I32>(own_id.lt(experts).select(row, -1));
            });
        });
    }
}
