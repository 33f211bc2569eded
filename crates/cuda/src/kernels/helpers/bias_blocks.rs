//! Makes the [table](undivided_core::attention::mask_blocks) of a float mask: the blocks whose probabilities are sure to
//! be exactly zero are hidden.
//!
//! A finite bias hides nothing by itself. A row of `finfo.min` is the mean of V, a score may be huge, and a NaN behind
//! such a bias reaches the result. So three launches bound the bias in each block, then the inputs, and then decide.

use undivided_core::attention::mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, I32, Pointer, Pred, Target, for_range, grid, parameters, warp, when};

use super::{THREADS, TensorArguments, with_task};

/// e to minus this is zero in f32.
const UNDERFLOW: f32 = 128.0;
/// The lanes that share a row of a block.
const ROW_LANES: usize = 8;
/// q, k, v and the output's gradient.
pub const INPUTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// A warp for each block. If `wide`, the bias's rows are aligned for loads of 16 bytes.
    Bias { element: Float, wide: bool },
    /// Any number of thread blocks.
    Inputs(Float),
    /// A warp for each row of blocks.
    Table,
}

parameters! {
    /// Of a (batch, token, head, dim) with aligned rows.
    pub struct InputArguments => InputParameters {
        tensor: TensorArguments,
        extents: [i32; 4],
    }
}

parameters! {
    pub struct Arguments => Parameters {
        bias: TensorArguments,
        /// Of the bias: batch, queries and keys.
        extents: [i32; 3],
        inputs: [InputArguments; INPUTS],
        /// Two f32 for each of the table's entries: the block's largest bias, and the least of its rows' largest.
        bounds: Address,
        /// Each input's largest magnitude, as the bits of an f32. As integers, NaN is the largest.
        magnitudes: Address,
        /// Contiguous.
        table: Address,
        scale: f32,
    }
}

/// Whether a block with this largest bias might be hidden, if the inputs allow.
fn is_candidate(largest: F32) -> Pred {
    largest.lt(-UNDERFLOW) & largest.gt(f32::NEG_INFINITY)
}

impl Stage {
    pub fn build(self, target: Target) -> Kernel {
        super::build::<Arguments>("bias_blocks", target, |parameters, _| match self {
            Self::Bias { element, wide } => parameters.bound_bias(element, wide),
            Self::Inputs(element) => parameters.bound_inputs(element),
            Self::Table => parameters.decide(),
        })
    }
}

impl Parameters {
    /// The table's batch, rows and columns.
    fn blocks(&self) -> [I32; 3] {
        let [batch, queries, keys] = self.extents;
        [batch, queries.div_ceil(BLOCK), keys.div_ceil(BLOCK)]
    }

    fn entry(&self, [batch, row, column]: [I32; 3]) -> I32 {
        (batch * self.blocks()[1] + row) * self.blocks()[2] + column
    }

    fn bound_bias(&self, element: Float, wide: bool) {
        when(grid::block().eq(0) & grid::thread().lt(INPUTS), || {
            self.magnitudes.index(grid::thread(), 4).store(I32::from(0));
        });
        let ([_, queries, keys], width) = (self.extents, if wide { 16 / element.bytes() } else { 1 });
        let load = |place: Pointer| match wide {
            true => place.load_vector::<I32, 4>().into_iter().flat_map(|word| element.unpack(word)).collect(),
            false => vec![place.load_float(element)],
        };
        with_task(warp::LANES, self.blocks(), |task @ [batch, row, column]| {
            let (own_row, own_column) = warp::lane().div_rem(ROW_LANES);
            let largest_of_row = |first: usize| {
                // Beyond the bias's edge, its last elements are read again.
                let query = (row * BLOCK + own_row + first).min(queries - 1);
                let key = |first: usize| (column * BLOCK + own_column * width + first).min(keys - width);
                let places =
                    (0..BLOCK).step_by(ROW_LANES * width).map(|at| self.bias.at(&[batch, 0.into(), query, key(at)]));
                // NaN counts as +∞.
                places.flat_map(load).map(|bias| bias.min(f32::INFINITY)).reduce(F32::max).expect("a row has elements")
            };
            let own: Vec<F32> = (0..BLOCK).step_by(warp::LANES / ROW_LANES).map(largest_of_row).collect();
            let rows: Vec<F32> = own.into_iter().map(|own| warp::reduce(own, ROW_LANES, F32::max)).collect();
            let bounds = [F32::max, F32::min].map(|pick: fn(F32, F32) -> F32| {
                warp::reduce(rows.iter().copied().reduce(pick).expect("a block has rows"), warp::LANES, pick)
            });
            when(warp::lane().eq(0), || self.bounds.index(self.entry(task), 8).store_vector(&bounds));
        });
    }

    fn bound_inputs(&self, element: Float) {
        let (has_candidate, [batch, rows, columns]) = (Pred::variable(false), self.blocks());
        for_range(grid::thread(), batch * rows * columns, THREADS, |entry| {
            has_candidate.set(has_candidate | is_candidate(self.bounds.index(entry, 8).load()));
        });
        when(grid::sync_block_or(has_candidate), || {
            for (at, InputParameters { tensor, extents: [batch, tokens, heads, dim] }) in
                self.inputs.into_iter().enumerate()
            {
                let (largest, width, warps) = (I32::variable(0), 16 / element.bytes(), THREADS / warp::LANES);
                for_range(grid::block() * warps + warp::index(), batch * tokens, grid::blocks() * warps, |token| {
                    let (batch, token) = token.div_rem(tokens);
                    for_range(warp::lane(), heads * (dim / width), warp::LANES, |vector| {
                        let (head, vector) = vector.div_rem(dim / width);
                        let words = tensor.at(&[batch, token, head, vector * width]).load_vector::<I32, 4>();
                        let values = words.into_iter().flat_map(|word| element.unpack(word));
                        largest.set(values.map(|value| value.to_bits() & i32::MAX).fold(largest, I32::max));
                    });
                });
                let largest = warp::reduce(largest, warp::LANES, I32::max);
                self.magnitudes.index(at, 4).raise_if(warp::lane().eq(0), largest);
            }
        });
    }

    fn decide(&self) {
        let [batch, rows, columns] = self.blocks();
        with_task(warp::LANES, [batch, rows], |[batch, row]| {
            let each_block = |visit: &dyn Fn(I32, [F32; 2])| {
                for_range(warp::lane(), columns, warp::LANES, |column| {
                    let entry = self.entry([batch, row, column]);
                    visit(entry, self.bounds.index(entry, 8).load_vector());
                });
            };
            let own = [f32::NEG_INFINITY; 2].map(F32::variable);
            each_block(&|_, bounds| own.iter().zip(bounds).for_each(|(own, bound)| own.set(own.max(bound))));
            // Each of these rows has a bias of at least `floor`.
            let [largest, floor] = own.map(|own| warp::reduce(own, warp::LANES, F32::max));
            let [q, k, v, grad]: [F32; INPUTS] = self.magnitudes.load_vector();
            let most_score = q * k * self.inputs[0].extents[3].to_float() * self.scale.abs();
            // dP times a probability of zero must be zero. The factor covers its terms and dropout's gain.
            let is_finite = largest.lt(f32::INFINITY) & (v * grad * 2f32.powi(32)).lt(f32::INFINITY);
            // The margins cover rounding.
            let limit = floor - floor.abs() / 1024.0 - most_score * 2.125 - UNDERFLOW;
            each_block(&|entry, [bias, _]| {
                let is_hidden = bias.eq(f32::NEG_INFINITY) | (is_candidate(bias) & is_finite & bias.lt(limit));
                self.table
                    .index(entry, 1)
                    .store_bits(is_hidden.select(i32::from(SOME_HIDDEN), i32::from(SOME_SEEN)), 1);
            });
        });
    }
}
