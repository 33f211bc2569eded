//! The arithmetic on one row. Its lanes beyond the last column are zero wherever they are summed.

use undivided_core::norm::{Call, Kind};

use crate::simd::{Simd, Vector, floats, lane_numbers, over_lanes};

/// Vectors that are summed in f32, in two chains, before they join a sum in f64.
const SUMMED_IN_F32: usize = 64;

pub struct Row<'a, S: Simd> {
    pub simd: S,
    pub call: &'a Call,
    pub values: &'a mut [S::Vector],
}

impl<S: Simd> Row<'_, S> {
    /// The mean of `first · second`, or without `PRODUCT` of `first`.
    #[inline(always)]
    fn mean<const PRODUCT: bool>(&self, first: &[S::Vector], second: &[S::Vector]) -> f64 {
        let mut total = 0.0;
        for (first, second) in first.chunks(SUMMED_IN_F32).zip(second.chunks(SUMMED_IN_F32)) {
            let (mut sum, mut other) = (self.simd.splat(0.0), self.simd.splat(0.0));
            for (&first, &second) in first.iter().zip(second) {
                (sum, other) = (other, if PRODUCT { first.mul_add(second, sum) } else { first + sum });
            }
            total += f64::from(floats(&[over_lanes::<S, false>(sum + other)])[0]);
        }
        total / self.call.columns() as f64
    }

    #[inline(always)]
    fn subtract_mean(&mut self) {
        let mean = self.simd.splat(self.mean::<false>(self.values, self.values) as f32);
        for value in self.values.iter_mut() {
            *value = *value - mean;
        }
        let last = self.values.len() - 1;
        let lanes = self.simd.splat((self.call.columns() - last * S::LANES) as f32);
        self.values[last] = lane_numbers(self.simd).if_below(lanes, self.values[last], self.simd.splat(0.0));
    }

    /// Gives the reciprocal of the standard deviation.
    #[inline(always)]
    pub fn normalize(&mut self) -> S::Vector {
        if self.call.kind == Some(Kind::Layer) {
            // The second mean is the first one's rounding error, without which a constant row would not become 0.
            self.subtract_mean();
            self.subtract_mean();
        }
        let rstd = self.simd.splat((self.mean::<true>(self.values, self.values) + self.call.eps).sqrt().recip() as f32);
        for value in self.values.iter_mut() {
            *value = *value * rstd;
        }
        rstd
    }

    #[inline(always)]
    pub fn scale_and_shift(&mut self, weight: Option<&[S::Vector]>, bias: Option<&[S::Vector]>) {
        for (value, &weight) in self.values.iter_mut().zip(weight.unwrap_or_default()) {
            *value = *value * weight;
        }
        for (value, &bias) in self.values.iter_mut().zip(bias.unwrap_or_default()) {
            *value = *value + bias;
        }
    }

    /// Adds the terms of this normalized row. A gradient that is not wanted is empty.
    #[inline(always)]
    pub fn add_to_gradients(&self, grad: &[S::Vector], dweight: &mut [S::Vector], dbias: &mut [S::Vector]) {
        for ((sum, &grad), &value) in dweight.iter_mut().zip(grad).zip(self.values.iter()) {
            *sum = grad.mul_add(value, *sum);
        }
        for (sum, &grad) in dbias.iter_mut().zip(grad) {
            *sum = *sum + grad;
        }
    }

    /// Turns this normalized row into the gradient of the input, from its own gradient.
    #[inline(always)]
    pub fn differentiate(&mut self, grad: &[S::Vector], rstd: S::Vector) {
        let slope = self.simd.splat(-self.mean::<true>(grad, self.values) as f32);
        let mean = if self.call.kind == Some(Kind::Layer) { self.mean::<false>(grad, grad) } else { 0.0 };
        let mean = self.simd.splat(mean as f32);
        for (value, &grad) in self.values.iter_mut().zip(grad) {
            *value = value.mul_add(slope, grad - mean) * rstd;
        }
    }
}
