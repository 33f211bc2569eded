//! Merging in f64. A result may be off by one rounding to its type, and by a few in f32 of each term.

use crate::rule::rounding;
use crate::{Memory, Reader};
use undivided_core::attention::{Merge, MergeBackward, MergeProblem, Part};
use undivided_core::{DType, Result};

/// The first wrong element of a finished pass, in words.
pub fn judge_merge(Merge { problem, merged }: &Merge, memory: &Memory) -> Result<Option<String>> {
    let (parts, merged) = (readers(&problem.parts, memory)?, Rows::new(merged, memory)?);
    Ok(rows(problem).find_map(|row| {
        let seen: Vec<_> = parts.iter().map(|part| part.at(row)).filter(|(_, lse)| *lse != f64::NEG_INFINITY).collect();
        let largest = seen.iter().fold(f64::NEG_INFINITY, |largest, (_, lse)| largest.max(*lse));
        let total: f64 = seen.iter().map(|(_, lse)| (lse - largest).exp()).sum();
        let terms = |column: usize| seen.iter().map(|(out, lse)| out[column] * (lse - largest).exp() / total).collect();
        merged.judge("the result", row, terms, vec![largest, total.ln() + 1.0, -1.0])
    }))
}

/// Likewise. The gradients follow from the merged results as they are stored.
pub fn judge_merge_backward(pass: &MergeBackward, memory: &Memory) -> Result<Option<String>> {
    let (parts, gradients) = (readers(&pass.problem.parts, memory)?, readers(&pass.gradients, memory)?);
    let (merged, grad) = (Rows::new(&pass.merged, memory)?, Rows::new(&pass.grad, memory)?);
    Ok(rows(&pass.problem).find_map(|row| {
        let ((all, all_lse), (upstream, grad_lse)) = (merged.at(row), grad.at(row));
        parts.iter().zip(&gradients).find_map(|(part, gradient)| {
            let (own, lse) = part.at(row);
            let weighted = |term: f64| if lse == f64::NEG_INFINITY { 0.0 } else { (lse - all_lse).exp() * term };
            let slope = (0..own.len()).map(|at| (own[at] - all[at]) * upstream[at]).chain([grad_lse]);
            gradient.judge("a gradient", row, |column| vec![weighted(upstream[column])], slope.map(weighted).collect())
        })
    }))
}

fn rows(problem: &MergeProblem) -> impl Iterator<Item = [usize; 3]> {
    let [batch, tokens, heads, _] = problem.shape();
    (0..batch * tokens * heads).map(move |at| [at / heads / tokens, at / heads % tokens, at % heads])
}

fn readers<'a>(parts: &[Part], memory: &Memory<'a>) -> Result<Vec<Rows<'a>>> {
    parts.iter().map(|part| Rows::new(part, memory)).collect()
}

struct Rows<'a> {
    out: Reader<'a>,
    lse: Reader<'a>,
    dtype: DType,
}

impl<'a> Rows<'a> {
    fn new(part: &Part, memory: &Memory<'a>) -> Result<Self> {
        Ok(Self { out: memory.reader(&part.out)?, lse: memory.reader(&part.lse)?, dtype: part.out.dtype })
    }

    fn at(&self, row: [usize; 3]) -> (Vec<f64>, f64) {
        (self.out.row(row).collect(), self.lse.get(&row))
    }

    /// Each element is the sum of its terms.
    fn judge(
        &self,
        name: &str,
        row: [usize; 3],
        terms: impl Fn(usize) -> Vec<f64>,
        of_lse: Vec<f64>,
    ) -> Option<String> {
        let (out, lse) = self.at(row);
        let columns = out.into_iter().enumerate().map(|(column, got)| (Some(column), self.dtype, got, terms(column)));
        columns.chain([(None, DType::F32, lse, of_lse)]).find_map(|(column, dtype, got, terms)| {
            let (exact, size): (f64, f64) = (terms.iter().sum(), terms.iter().map(|term| term.abs()).sum());
            let allowed = rounding(dtype) * exact.abs() + 4.0 * rounding(DType::F32) * size + 1e-7;
            let is_close = exact.is_finite() && (got - exact).abs() <= allowed;
            let place = || column.map_or("its LSE".into(), |column| format!("column {column}"));
            (!(is_close || got == exact || (got.is_nan() && exact.is_nan())))
                .then(|| format!("{name} has {got:e} in row {row:?}, {}; the reference has {exact:e}", place()))
        })
    }
}
