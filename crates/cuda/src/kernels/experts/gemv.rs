//! An expert's layers as GEMVs, for decoding: with a token or two, the sort and the GEMMs' prologues would take as long
//! as reading the weights.
//!
//! A warp multiplies a few K-major rows of one pair's expert by that pair's vector. The first launch applies the gate
//! to its sums. In the second, the warps of a token's choices add theirs through shared memory, in a fixed order.

use undivided_core::experts::{Arrangement, Gate};
use undivided_expr::ptx::apply;
use undivided_ptx::launch::Kernel;
use undivided_ptx::{
    F32, Float, I32, Pred, SharedMemory, Target, for_range, grid, parameters, speculative_loads, warp, when,
};

use crate::kernels::helpers::{self, LINE_BYTES, THREADS, TensorArguments, VECTOR_BYTES, load_index};
use crate::kernels::norm::row::load;

pub const WARPS: usize = THREADS / warp::LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Projection {
    /// From a token to each of its pairs' hidden rows.
    Up(Gate, Arrangement),
    /// Back, times routing weights of this type. So many warps share a token's choices: a power of 2.
    Down { routing: Float, warps: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Of the vectors, the bias and the result.
    pub element: Float,
    /// Of the weight: the same, or FP8.
    pub stored: Float,
    pub id_bytes: usize,
    pub projection: Projection,
    /// Of the weight, for each warp.
    pub rows: usize,
    /// Loads of each row that a thread has in flight.
    pub unroll: usize,
}

parameters! {
    pub struct Arguments => Parameters {
        /// (tokens, top_k).
        ids: TensorArguments,
        routing: TensorArguments,
        /// (tokens, top_k, K) and (tokens, top_k, columns). A token's own row has stride 0 along its choices.
        vectors: TensorArguments,
        out: TensorArguments,
        /// (experts, rows, K). Like those of `vectors`, its rows consist of aligned runs of 16 bytes.
        weight: TensorArguments,
        scale: TensorArguments,
        /// From a row and a column to their scale's.
        shifts: [i32; 2],
        /// (experts, rows), or null.
        bias: TensorArguments,
        tokens: i32,
        top_k: i32,
        experts: i32,
        columns: i32,
        depth: i32,
    }
}

impl Projection {
    pub fn sums_choices(self) -> bool {
        matches!(self, Self::Down { .. })
    }
}

impl Parameters {
    /// A pair's expert, and whether there is one.
    fn expert(&self, pair: [I32; 2], id_bytes: usize) -> (I32, Pred) {
        let id = load_index(self.ids.at(&pair), true.into(), id_bytes);
        (id, id.below(self.experts))
    }
}

impl Config {
    pub fn is_scaled(&self) -> bool {
        self.stored == Float::E4m3
    }

    /// Of the result, for each warp.
    pub fn columns(&self) -> usize {
        match self.projection {
            Projection::Up(_, arrangement) => self.rows / arrangement.inputs(),
            Projection::Down { .. } => self.rows,
        }
    }

    pub fn build(&self, target: Target) -> Kernel {
        let name = if self.projection.sums_choices() { "experts_gemv_down" } else { "experts_gemv_up" };
        undivided_ptx::build::<Arguments>(name, target, THREADS, |parameters, shared| match self.projection {
            Projection::Up(gate, arrangement) => self.up(parameters, target, gate, arrangement),
            Projection::Down { routing, warps } => self.down(parameters, shared, target, routing, warps),
        })
    }

    /// A warp's columns of the result. Those beyond the last repeat it.
    fn own_columns(&self, parameters: &Parameters, group: I32) -> Vec<I32> {
        (0..self.columns()).map(|at| (group * self.columns() + at).min(parameters.columns - 1)).collect()
    }

    /// Lane `i` stores `value` in the group's column `i`.
    fn store(&self, parameters: &Parameters, [token, choice]: [I32; 2], group: I32, value: F32) {
        let (lane, column) = (warp::lane(), group * self.columns() + warp::lane());
        when(lane.lt(self.columns()) & column.lt(parameters.columns), || {
            parameters.out.at(&[token, choice, column]).store_float(self.element, value);
        });
    }

    /// The tokens' warps for the same rows run side by side, so that an expert which they share is read once.
    fn up(&self, parameters: &Parameters, target: Target, gate: Gate, arrangement: Arrangement) {
        let Parameters { tokens, top_k, columns, .. } = *parameters;
        let extents = [columns.div_ceil(self.columns() * WARPS), tokens, top_k];
        let [block, token, choice] = helpers::task(THREADS, extents);
        let group = block * WARPS + warp::index();
        helpers::griddep_sync(target);
        let (expert, exists) = parameters.expert([token, choice], self.id_bytes);
        when(exists & (group * self.columns()).lt(columns), || {
            let rows_of = |column: I32| {
                (0..arrangement.inputs()).map(move |input| match arrangement {
                    Arrangement::Interleaved => column * 2 + input,
                    _ => column + columns * input,
                })
            };
            let rows: Vec<_> = self.own_columns(parameters, group).into_iter().flat_map(rows_of).collect();
            let sums = self.multiply(parameters, [token, choice], expert, &rows);
            let of_input = |input: usize| for_lane(sums.iter().copied().skip(input).step_by(arrangement.inputs()));
            let inputs: Vec<_> = (0..arrangement.inputs()).map(of_input).collect();
            self.store(parameters, [token, choice], group, apply(gate.value, &inputs));
        });
    }

    fn down(&self, parameters: &Parameters, shared: &mut SharedMemory, target: Target, routing: Float, warps: usize) {
        let Parameters { tokens, top_k, columns, .. } = *parameters;
        let [block, token] = helpers::task(THREADS, [columns.div_ceil(self.rows * WARPS / warps), tokens]);
        let (group, first_choice) = (block * (WARPS / warps) + warp::index() / warps, warp::index() % warps);
        let rows = self.own_columns(parameters, group);
        // Memory would idle while the first launch ends. That one has waited for whatever wrote the ids.
        if target == Target::Hopper {
            when(first_choice.lt(top_k), || self.prefetch(parameters, [token, first_choice], &rows));
        }
        helpers::griddep_sync(target);
        let sum = F32::variable(0.0);
        for_range(first_choice, top_k, warps, |choice| {
            let (expert, exists) = parameters.expert([token, choice], self.id_bytes);
            let weight = parameters.routing.at(&[token, choice]).load_float(routing);
            when(exists, || {
                sum.set(for_lane(self.multiply(parameters, [token, choice], expert, &rows)).mul_add(weight, sum));
            });
        });
        let own = shared.take("sums", 4 * THREADS, 4) + grid::thread() * 4;
        own.store(sum);
        grid::sync_block();
        when(first_choice.eq(0), || {
            let total = (1..warps).fold(sum, |total, other| total + (own + 4 * warp::LANES * other).load::<F32>());
            self.store(parameters, [token, 0.into()], group, total);
        });
    }

    /// The first lines of each row, one for each lane.
    fn prefetch(&self, parameters: &Parameters, pair: [I32; 2], rows: &[I32]) {
        speculative_loads(|| {
            let (expert, exists) = parameters.expert(pair, self.id_bytes);
            let k = warp::lane() * (LINE_BYTES / self.stored.bytes());
            when(exists & k.lt(parameters.depth), || {
                rows.iter().for_each(|&row| parameters.weight.at(&[expert, row, k]).prefetch());
            });
        });
    }

    /// Each of an `expert`'s `rows` times the `pair`'s vector, plus its bias, in all lanes.
    fn multiply(&self, parameters: &Parameters, pair: [I32; 2], expert: I32, rows: &[I32]) -> Vec<F32> {
        let Parameters { weight, scale, shifts, bias, depth, .. } = parameters;
        let (Self { element, stored, unroll, .. }, run) = (*self, VECTOR_BYTES / self.stored.bytes());
        let (vector, sums) =
            (parameters.vectors.at(&pair), rows.iter().map(|_| F32::variable(0.0)).collect::<Vec<_>>());
        let starts: Vec<_> = rows.iter().map(|&row| weight.at(&[expert, row])).collect();
        let load_bias = |&row| bias.at(&[expert, row]).load_bits_if(!bias.address.is_null(), element.bytes());
        let biases: Vec<_> = rows.iter().map(load_bias).collect();
        for_range(warp::lane() * run, *depth, unroll * warp::LANES * run, |first| {
            let runs: Vec<_> = (0..unroll).map(|further| first + further * warp::LANES * run).collect();
            let load_rows = |&k: &I32| -> Vec<_> {
                let places = starts.iter().map(|row| row.index(k, stored.bytes()));
                places.map(|place| place.load_words_if(k.lt(*depth), VECTOR_BYTES, 0)).collect()
            };
            for (&k, loaded) in runs.iter().zip(runs.iter().map(load_rows).collect::<Vec<_>>()) {
                let factors = load(vector.index(k, element.bytes()), element, run, k.lt(*depth), 0);
                for ((&sum, words), &row) in sums.iter().zip(loaded).zip(rows) {
                    let terms = words.into_iter().flat_map(|word| stored.unpack(word)).zip(&factors);
                    let dot = terms.fold(F32::from(0.0), |dot, (term, &factor)| term.mul_add(factor, dot));
                    let place = || scale.at(&[expert, row.shift_right(shifts[0]), k.shift_right(shifts[1])]);
                    let scale = self.is_scaled().then(|| F32::from_bits(place().load_bits_if(k.lt(*depth), 4)));
                    sum.set(scale.map_or_else(|| sum + dot, |scale| dot.mul_add(scale, sum)));
                }
            }
        });
        let total = |(sum, bias)| warp::sum(sum) + element.decode(bias);
        sums.into_iter().zip(biases).map(total).collect()
    }
}

/// Lane `i` gets value `i`.
fn for_lane(values: impl IntoIterator<Item = F32>) -> F32 {
    let choose = |(_, earlier), (at, value): (usize, F32)| (at, warp::lane().eq(at).select(value, earlier));
    values.into_iter().enumerate().reduce(choose).expect("there are values").1
}
