//! Cross-entropy of a chunk of logits, and the reduction of the rows' losses.
//!
//! A task is a row. It is read in pieces for its maximum and its sum, and again, from L2, for its gradient.

use undivided_core::cross_entropy::{Reduce, Rows};
use undivided_core::{Result, ensure};

use crate::memory::{Matrix, Memory};
use crate::simd::math::{Exp, tanh};
use crate::simd::{Simd, Vector, floats, over_lanes, vectorized};
use crate::threads::Team;
use crate::tile::Tile;

/// Logits that stay in L1, and that are summed in f32 before they join a sum in f64.
const PIECE: usize = 1024;
/// A logit takes as long as this many multiply-adds of a GEMM.
const LOGIT_WORK: usize = 64;

pub fn rows<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Rows) -> Result<()> {
    let (&Rows { logits, options, .. }, &[rows, classes]) = (pass, pass.logits.shape()) else {
        unreachable!("logits have two axes")
    };
    let all_axes = logits.rearranged([None, None, Some(0), Some(1)]);
    team.share(rows, team.threads_for((rows * classes * LOGIT_WORK) as u64), &|queue| {
        let (softcap, mut tile) = (options.softcap.map(|softcap| softcap as f32), Tile::new(simd, 1, PIECE)?);
        for index in queue {
            let (row, target) =
                (memory.pairs(&all_axes, 0, 0, index..index + 1, 0..classes), memory.word(&pass.target, &[index]));
            if target.cast_signed() == options.ignore_index {
                memory.set(&pass.losses, &[index], 0.0);
                pass.gain.inspect(|_| row.clear());
                continue;
            }
            let (class, given) = (target as usize, target.cast_signed());
            ensure!(class < classes, Value, "expected each target below {classes} or ignore_index, got {given}");
            let mut row = Row { logits: row, softcap, tile: &mut tile };
            let (own, summary) = (f64::from(row.capped(class, 1)[0]), row.summarize());
            let smoothing = options.label_smoothing;
            let smoothed = if smoothing > 0.0 { smoothing * (own - summary.total / classes as f64) } else { 0.0 };
            memory.set(&pass.losses, &[index], (summary.sum.ln() + (f64::from(summary.max) - own) + smoothed) as f32);
            if let Some(gain) = pass.gain {
                let weight = gain * pass.weights.map_or(1.0, |weights| memory.get(&weights, &[index]));
                row.overwrite(&summary, class, weight.into(), smoothing);
            }
        }
        Ok(())
    })
}

struct Row<'a, S: Simd> {
    logits: Matrix,
    softcap: Option<f32>,
    tile: &'a mut Tile<S>,
}

struct Summary {
    /// Never −∞, so that a piece whose logits all are has a sum of 0.
    max: f32,
    /// Of the exponentials from `max`, and of the logits themselves.
    sum: f64,
    total: f64,
}

impl<S: Simd> Row<'_, S> {
    /// Loads up to `count` logits from `first`, and applies the softcap. The tile's other lanes are 0.
    fn capped(&mut self, first: usize, count: usize) -> &[f32] {
        let (simd, piece) = (self.tile.simd, self.logits.part([0, first], [1, count]));
        piece.load(self.tile);
        if let Some(softcap) = self.softcap {
            let vectors = self.tile.vectors_mut();
            vectorized!(simd, {
                for vector in vectors {
                    *vector = tanh(simd, *vector * simd.splat(softcap.recip())) * simd.splat(softcap);
                }
            });
        }
        &self.tile.floats()[..piece.size()[1]]
    }

    fn summarize(&mut self) -> Summary {
        let (simd, mut summary) = (self.tile.simd, Summary { max: f32::MIN, sum: 0.0, total: 0.0 });
        for first in (0..self.logits.size()[1]).step_by(PIECE) {
            let count = self.capped(first, PIECE).len();
            let tile = &mut *self.tile;
            let [max, sum, total] = vectorized!(simd, {
                let (mut max, mut sum, mut total) = (simd.splat(summary.max), simd.splat(0.0), simd.splat(0.0));
                for &logits in tile.vectors() {
                    total = total + logits;
                }
                tile.floats_mut()[count..].fill(f32::NEG_INFINITY);
                for &logits in tile.vectors() {
                    max = logits.max(max);
                }
                let (max, exp) = (over_lanes::<S, true>(max), Exp::new(simd, 1.0));
                for &logits in tile.vectors() {
                    sum = sum + exp.of(logits - max);
                }
                [max, over_lanes::<S, false>(sum), over_lanes::<S, false>(total)].map(|all| floats(&[all])[0])
            });
            let sum = summary.sum * (f64::from(summary.max) - f64::from(max)).exp() + f64::from(sum);
            summary = Summary { max, sum, total: summary.total + f64::from(total) };
        }
        summary
    }

    /// Replaces the logits by their gradient, times `weight`.
    fn overwrite(&mut self, summary: &Summary, class: usize, weight: f64, smoothing: f64) {
        let (simd, classes) = (self.tile.simd, self.logits.size()[1]);
        let (factor, floor) = (weight / summary.sum, -weight * smoothing / classes as f64);
        let (has_softcap, inverse) = (self.softcap.is_some(), self.softcap.map_or(0.0, f32::recip));
        for first in (0..classes).step_by(PIECE) {
            let logits = self.capped(first, PIECE);
            let own = class.checked_sub(first).and_then(|at| Some((at, *logits.get(at)?)));
            let vectors = self.tile.vectors_mut();
            vectorized!(simd, {
                let exp = Exp::new(simd, 1.0);
                for logits in vectors {
                    let power = exp.of(*logits - simd.splat(summary.max));
                    let gradient = power.mul_add(simd.splat(factor as f32), simd.splat(floor as f32));
                    let tanh = *logits * simd.splat(inverse);
                    *logits = if has_softcap { gradient * (simd.splat(1.0) - tanh * tanh) } else { gradient };
                }
            });
            if let Some((at, logit)) = own {
                let slope = if has_softcap { 1.0 - f64::from(logit * inverse).powi(2) } else { 1.0 };
                let power = (f64::from(logit) - f64::from(summary.max)).exp();
                self.tile.floats_mut()[at] = ((power * factor + floor - weight * (1.0 - smoothing)) * slope) as f32;
            }
            self.logits.part([0, first], [1, PIECE]).store(self.tile);
        }
    }
}

pub fn reduce(memory: Memory, &Reduce { target, ignore_index, losses, factor, divides, out }: &Reduce) {
    let rows = || 0..target.elements();
    let count = rows().filter(|&row| memory.word(&target, &[row]).cast_signed() != ignore_index).count();
    let sum = losses.map(|losses| rows().fold(0.0, |sum, row| sum + f64::from(memory.get(&losses, &[row]))));
    let value = match sum.unwrap_or(1.0) * f64::from(factor) {
        value if !divides => value,
        _ if count == 0 && sum.is_none() => 0.0,
        value => value / count as f64,
    };
    memory.set(&out, &[], value as f32);
}
