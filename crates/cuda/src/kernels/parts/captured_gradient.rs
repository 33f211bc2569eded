//! Adds a block's dS to the gradients of the tensors that the score function captures, with atomics.
//!
//! Terms are summed first where they can be: in a thread if they are known to share an element, and in the warp if they
//! all turn out to.

use undivided_core::attention::score_mod::LoadGradients;
use undivided_core::superaccumulator::{LIMBS, WORDS};
use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, F32, I32, Pointer, Pred, branch, warp};

use super::geometry::ScoreCoords;
use super::program::{Fragment, FragmentProgram, Group};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CapturedGradients {
    pub loads: LoadGradients,
    pub precise_tanh: bool,
    /// The targets are [superaccumulators](undivided_core::superaccumulator). Otherwise they are f32.
    pub deterministic: bool,
}

impl CapturedGradients {
    /// `products` are q·k, and `gradients` dS, which is zero where masked. The whole warp takes part.
    pub fn add(&self, coords: &ScoreCoords, products: &[F32], gradients: &Accumulator) {
        let has_rows = coords.rows().map(|row| row.lt(coords.row_span().length));
        for (index, load) in self.loads.0.iter().enumerate() {
            let (target, group) = (Group::GradientTarget(index).parameter::<Address>(0), Group::GradientProgram(index));
            let mut program = FragmentProgram::new(load.program, group, self.precise_tanh, Fragment::of(coords));
            let mut terms: Vec<(String, I32, F32)> = Vec::new();
            for (cell, gradient) in gradients.cells() {
                let outputs = program.emit(cell, |_| products[cell.index()]);
                // Where a score is hidden, the function need have no derivative.
                let term = (has_rows[cell.half] & gradient.ne(0.0)).select(gradient * outputs.value.float(), 0.0);
                let name = outputs.derivative.name();
                match terms.iter_mut().find(|(own, ..)| *own == name) {
                    Some((.., sum)) => *sum = *sum + term,
                    None => terms.push((name, outputs.derivative.int(), term)),
                }
            }
            let first = warp::uniform(terms[0].1);
            let differ = terms.iter().fold(Pred::from(false), |any, (_, offset, _)| any | offset.ne(first));
            let each = || terms.iter().for_each(|&(_, offset, sum)| self.add_one(target, offset, sum));
            branch(warp::any(differ), each, || {
                let own = terms.iter().map(|term| term.2).reduce(|a, b| a + b).expect("a block has scores");
                self.add_one(target, first, warp::lane().eq(0).select(warp::sum(own), 0.0));
            });
        }
    }

    fn add_one(&self, target: Pointer, offset: I32, term: F32) {
        if !self.deterministic {
            return target.index(offset, 4).add_float_if(term.ne(0.0), term);
        }
        let (sum, bits, is_finite) = (target.index(offset, 8 * WORDS), term.to_bits(), term.abs().lt(f32::INFINITY));
        let exponent = bits >> 23 & 0xFF;
        let (position, mantissa) = (exponent.max(1) - 1, bits & 0x7F_FFFF | exponent.min(1) << 23);
        let signed = bits.lt(0).select(-mantissa, mantissa).widen().shift_left(position & 31);
        let (low, limb, adds) = (signed.halves()[0].widen(), sum.index(position >> 5, 8), is_finite & term.ne(0.0));
        limb.add_integer_if(adds, low);
        limb.index(1, 8).add_integer_if(adds, (signed - low).shift_right(32.into()));
        sum.index(LIMBS, 8).add_float_if(!is_finite, term);
    }
}
