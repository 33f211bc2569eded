//! Takes the rounding of the mean, `grad · out`, out of rows whose whole weight lies in one block of keys.
//!
//! If one key has nearly all the weight, its gradient and the mean nearly cancel, and that rounding is most of the rest.
//! It shows as the amount by which the row's score gradients miss their known sum.

use undivided_core::{DType, Result, bf16, f16};

use crate::simd::{Simd, Vector, floats, floats_mut, math, vectorized};
use crate::tile::{Tile, tile_bytes};
use crate::tuning::PANEL;

/// What a row sums to over all its keys, and by how much rounding alone can miss that.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f32,
    rounding: f32,
}

impl Sum {
    fn is_met_by(self, found: f32) -> bool {
        (self.value - found).abs() <= self.rounding
    }
}

/// The sums of one panel's rows. Empty rows and padding sum to 0.
pub struct KnownSums<S: Simd> {
    weights: [Sum; PANEL],
    gradients: [Sum; PANEL],
    /// The sizes of each mean's terms, summed.
    terms: Tile<S>,
    term_rounding: f32,
}

impl<S: Simd> KnownSums<S> {
    pub fn new(simd: S) -> Result<Self> {
        let unset = [Sum::default(); PANEL];
        Ok(Self { weights: unset, gradients: unset, terms: Tile::new(simd, 1, PANEL)?, term_rounding: 0.0 })
    }

    pub fn bytes() -> usize {
        tile_bytes(1, PANEL)
    }

    /// Starts a panel. `grad` and `out` are transposed, and `out` was stored as `dtype`.
    pub fn reset(&mut self, queries: usize, [grad, out]: [&Tile<S>; 2], dtype: DType) {
        (self.weights, self.gradients) = ([Sum::default(); PANEL], [Sum::default(); PANEL]);
        let stored = match dtype {
            DType::F16 => f16::EPSILON.to_f32(),
            DType::Bf16 => bf16::EPSILON.to_f32(),
            _ => 0.0,
        };
        // Beside the stored output's rounding, the float32 sums behind it and behind the mean lose a little.
        self.term_rounding = stored + 16.0 * f32::EPSILON;
        let terms = &mut self.terms;
        terms.reset(1, queries, 0.0);
        vectorized!(grad.simd, {
            let simd = grad.simd;
            for (grad, out) in grad.rows().zip(out.rows()) {
                for ((sum, &grad), &out) in terms.vectors_mut().iter_mut().zip(grad).zip(out) {
                    *sum = *sum + math::abs(simd, grad * out);
                }
            }
        });
    }

    /// `sink_weight` is the part of the row that no key gets.
    pub fn set(&mut self, query: usize, lse: f32, grad_lse: f32, mean: f32, sink_weight: f32) {
        // An LSE's absolute rounding is every weight's relative one.
        self.weights[query] = Sum { value: 1.0 - sink_weight, rounding: f32::EPSILON * (8.0 + lse.abs()) };
        self.gradients[query] =
            Sum { value: grad_lse + sink_weight * mean, rounding: self.term_rounding * self.terms.floats()[query] };
    }

    /// Spreads what each row misses over its keys, by weight.
    ///
    /// A given LSE may cover keys of other calls, so a row that misses either sum by more than rounding stays as it is.
    pub fn correct(&self, weights: &Tile<S>, gradient: &mut Tile<S>) {
        vectorized!(weights.simd, {
            for column in 0..weights.width() {
                let [mut weight, mut found, mut missing] = [[weights.simd.splat(0.0)]; 3];
                for (weights, gradients) in weights.rows().zip(gradient.rows()) {
                    (weight[0], found[0]) = (weight[0] + weights[column], found[0] + gradients[column]);
                }
                for (lane, missing) in floats_mut(&mut missing).iter_mut().enumerate() {
                    let (query, found) = (column * S::LANES + lane, floats(&found)[lane]);
                    if self.weights[query].is_met_by(floats(&weight)[lane]) && self.gradients[query].is_met_by(found) {
                        *missing = self.gradients[query].value - found;
                    }
                }
                for (weights, gradients) in weights.rows().zip(gradient.rows_mut()) {
                    gradients[column] = weights[column].mul_add(missing[0], gradients[column]);
                }
            }
        });
    }
}
