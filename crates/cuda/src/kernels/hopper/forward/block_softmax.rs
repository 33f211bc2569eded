//! A consumer's arithmetic in 8 bits, on [quantized inputs](crate::kernels::helpers::eight_bit).
//!
//! FP8 has a narrow range, and its wgmma keeps only 14 bits of a sum. So each block of keys has a softmax of its own: P
//! is relative to the row's largest score in that block, and P·V starts from zero. Each block's result is then weighted
//! and added to O in f32. A weight takes the place of the usual rescaling, and takes in V's scale for nothing.
//!
//! P takes no exponential: it is [packed from its logarithm](e4m3::pack_logarithms). That is a fifth faster, and raises
//! the output's error from 3.6% to 3.9%.

use std::array::from_fn;
use std::f32::consts::LN_2;

use undivided_ptx::hopper::{fence_proxy_async, wgmma, wgmma_s8};
use undivided_ptx::{Accumulator, Cell, F32, Fragments, I32, Register, SharedTile, e4m3, warp, when};

use crate::kernels::helpers::eight_bit::{BLOCK, INTEGER_BIAS, SCALE_ROW, TILE_ROWS};
use crate::kernels::parts::softmax::{self, RowSummary, Softmax};

/// Of a block's largest probability. That leaves half an octave below FP8's limit, for the rounding of the shift.
const PEAK_EXPONENT: f32 = 8.0;
/// A row's reference moves only for a block that is more octaves above it than this, so O is seldom rescaled.
const SLACK: f32 = 8.0;
/// Bounds on the octaves between neighbouring integer scores, within a block. At 0 a hidden score would give NaN. At 1
/// the scores' own rounding already doubles a probability, and beyond it the shift's rounding would overflow FP8.
const STEP_BOUNDS: [f32; 2] = [1e-30, 1.0];

/// Scores and references here count octaves.
pub struct BlockSoftmax {
    /// Q·Kᵀ.
    products: Vec<I32>,
    /// One block's P·V, and then its row sums.
    block_out: Accumulator,
    /// Of each row's integers, with the softmax's scale; and of the block of keys.
    query_scales: [F32; 2],
    key_scale: F32,
    /// A score that the row has seen, and the row sum relative to it.
    references: [F32; 2],
    totals: [F32; 2],
    /// Of the block whose P was made last.
    weights: [F32; 2],
}

fn scale_of(tile: SharedTile) -> F32 {
    tile.places(SCALE_ROW.into(), 0.into())(0, 0).load()
}

/// Comes between a scale's load and its stage's release, which alone does not wait for it. A load that queues behind
/// wgmmas could otherwise read what TMA brings next.
pub fn finish_reading() {
    fence_proxy_async();
    warp::sync();
}

impl BlockSoftmax {
    pub fn new() -> Self {
        let [query_scales, references, totals, weights] = from_fn(|_| [F32::unset(), F32::unset()]);
        let (products, block_out) = ((0..BLOCK / 2).map(|_| I32::unset()).collect(), Accumulator::new(TILE_ROWS));
        Self { products, block_out, query_scales, key_scale: F32::unset(), references, totals, weights }
    }

    pub fn set_query_scales(&self, scales: [F32; 2]) {
        self.query_scales.iter().zip(scales).for_each(|(own, scale)| own.set(scale));
    }

    pub fn reset(&self) {
        self.references.iter().for_each(|reference| reference.set(f32::MIN));
        self.totals.iter().for_each(|total| total.set(0.0));
    }

    /// As [`Softmax::state`].
    pub fn state(&self) -> Vec<F32> {
        let words = self.references.into_iter().chain(self.totals);
        words.chain(std::iter::repeat_with(|| F32::variable(0.0))).take(Softmax::STATE_WORDS).collect()
    }

    pub fn issue_qk(&self, q: SharedTile, k: SharedTile) {
        wgmma_s8(&self.products, q, k.rows(0, BLOCK).transposed());
    }

    /// Makes Q·Kᵀ floats, each too large by [`INTEGER_BIAS`]. One addition does that, and they compare as integers.
    pub fn take_scores(&self, k: SharedTile, scores: &Accumulator) {
        self.key_scale.set(scale_of(k));
        scores.update(|cell, _| F32::from_bits(self.products[cell.index()] + INTEGER_BIAS.to_bits().cast_signed()));
    }

    /// Turns masked scores into the logarithms of their probabilities, in place. Returns each row's largest score.
    pub fn take_logarithms(&self, scores: &Accumulator) -> [F32; 2] {
        let own = [0, 1].map(|half| softmax::fold(scores.row(half).map(F32::to_bits), I32::max));
        let largest = own.map(|own| F32::from_bits(warp::reduce(own, 4, I32::max)));
        let steps = self.query_scales.map(|scale| scale * self.key_scale);
        let factors = steps.map(|step| step.max(STEP_BOUNDS[0]).min(STEP_BOUNDS[1]) * e4m3::LOGARITHM_UNIT);
        let peak = PEAK_EXPONENT * e4m3::LOGARITHM_UNIT + e4m3::LOGARITHM_OFFSET;
        let shifts = [0, 1].map(|half| (-largest[half].max(0.0)).mul_add(factors[half], peak));
        scores.update(|cell, score| score.mul_add(factors[cell.half], shifts[cell.half]));
        from_fn(|half| largest[half].gt(0.0).select((largest[half] - INTEGER_BIAS) * steps[half], f32::NEG_INFINITY))
    }

    /// Sets the weights of a block with these largest scores. The block before must have been added to `acc`.
    pub fn weigh(&self, peaks: [F32; 2], acc: &Accumulator) {
        let moves = [0, 1].map(|half| (peaks[half] - self.references[half]).gt(SLACK));
        when(warp::any(moves[0] | moves[1]), || {
            let factors = [0, 1].map(|half| {
                let factor = moves[half].select((self.references[half] - peaks[half]).exp2(), 1.0);
                self.references[half].set(moves[half].select(peaks[half], self.references[half]));
                self.totals[half].set(self.totals[half] * factor);
                factor
            });
            acc.update(|cell, sum| sum * factors[cell.half]);
        });
        (0..2).for_each(|half| self.weights[half].set((peaks[half] - self.references[half] - PEAK_EXPONENT).exp2()));
    }

    pub fn issue_pv(&self, probs: &Fragments, v: SharedTile) {
        wgmma(&self.block_out, probs, v.transposed());
    }

    /// Adds the block's P·V to `acc`. `wait` waits for it, and releases `v`.
    pub fn add_block(&self, v: SharedTile, acc: &Accumulator, wait: impl FnOnce()) {
        let scale = scale_of(v);
        finish_reading();
        wait();
        let factors = self.weights.map(|weight| weight * scale);
        acc.update(|cell, sum| self.block_out.at(cell).mul_add(factors[cell.half], sum));
        for (half, total) in self.totals.iter().enumerate() {
            total.set(self.block_out.at(Cell { half, column: BLOCK }).mul_add(self.weights[half], *total));
        }
    }

    /// The LSE lacks what the keys' mean gave it. There are no statistics.
    pub fn summarize(&self) -> [RowSummary; 2] {
        from_fn(|half| {
            let log_sum = self.totals[half].log2() + self.references[half];
            let inverse = softmax::inverse(self.totals[half]);
            RowSummary { inverse, offset: 0.0.into(), log_sum, lse: log_sum * LN_2 }
        })
    }
}
