//! The cases of merging, and of its gradients.

use undivided_core::attention::{Layout, Merge, MergeBackward, MergeProblem, Part};
use undivided_core::{DType, Result};
use undivided_reference::{judge_merge, judge_merge_backward};

use crate::buffers::Buffers;
use crate::{Backend, Checked, Fill, Outcome, Storage, Tier};

pub struct Case {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    layout: Layout,
    parts: usize,
    storage: Storage,
    /// What the LSEs lie around.
    level: f64,
}

pub fn table() -> Vec<Case> {
    use DType::{Bf16, F16, F32};
    let case = |dtype: DType, shape: &[usize], layout, parts, storage, level| {
        let name = format!("merge/{parts} of {shape:?}, {dtype}");
        Case { name, dtype, shape: shape.to_vec(), layout, parts, storage, level }
    };
    vec![
        case(Bf16, &[2, 5, 3, 64], Layout::Bshd, 2, Storage::Dense, 0.0),
        case(F16, &[2, 3, 70, 40], Layout::Bhsd, 3, Storage::Sliced, 5.0),
        case(F32, &[9, 4, 200], Layout::Bshd, 8, Storage::Reversed, 0.0),
        case(Bf16, &[1, 6, 2, 46], Layout::Bshd, 9, Storage::Misaligned, 0.0),
        case(F16, &[1, 6, 2, 8], Layout::Bshd, 30, Storage::Dense, 0.0),
        case(F32, &[2, 5, 1, 1], Layout::Bhsd, 1, Storage::Transposed, 0.0),
        case(F32, &[1, 7, 2, 16], Layout::Bshd, 4, Storage::Mirrored, -524_286.0),
        case(Bf16, &[1, 7, 2, 16], Layout::Bshd, 4, Storage::Dense, 1e30),
        case(Bf16, &[0, 7, 2, 16], Layout::Bshd, 2, Storage::Dense, 0.0),
    ]
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        Tier::Tiny
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        Ok(Outcome { failures: self.failures(&mut Buffers::new(backend))?, ..Outcome::default() })
    }
}

impl Case {
    /// An input from the fills of its output and its LSE, or without them an output.
    fn part(&self, buffers: &mut Buffers, fills: Option<[Fill; 2]>) -> Result<Part> {
        let mut rows = self.shape[..self.shape.len() - 1].to_vec();
        if self.layout == Layout::Bshd {
            rows.swap(self.shape.len() - 3, self.shape.len() - 2);
        }
        let fill = |which: usize| fills.as_ref().map(|fills| &fills[which]);
        let out = buffers.tensor("out", self.dtype, &self.shape, self.storage, fill(0))?;
        Ok(Part { out, lse: buffers.tensor("lse", DType::F32, &rows, self.storage, fill(1))? })
    }

    /// Token 0 is empty in every part, and token 1 in every second one. Empty rows hold NaN.
    fn fills(&self, number: u64) -> [Fill; 2] {
        let (is_empty, level) =
            (move |token: usize| token == 0 || (token == 1 && number.is_multiple_of(2)), self.level);
        let (token_axis, spread) = (if self.layout == Layout::Bshd { 1 } else { 2 }, Fill::normal(100 + number, 2.0));
        [
            Fill::normal(number, 1.0).except(f64::NAN, move |at| is_empty(at[token_axis])),
            Fill::by(move |at| if is_empty(at[3]) { f64::NEG_INFINITY } else { level + spread.at(at) }),
        ]
    }

    fn failures(&self, buffers: &mut Buffers) -> Result<Vec<String>> {
        let parts = (0..self.parts as u64).map(|number| self.part(buffers, Some(self.fills(number))));
        let (outs, lses): (Vec<_>, Vec<_>) =
            parts.map(|part| part.map(|it| (it.out, it.lse))).collect::<Result<_>>()?;
        let (problem, merged) = (MergeProblem::new(&outs, &lses, self.layout)?, self.part(buffers, None)?);
        let forward = Merge::new(problem.clone(), merged)?;
        buffers.backend.merge(&forward)?;
        let mut failures = buffers.collect()?;
        failures.extend(judge_merge(&forward, &buffers.memory())?);

        let grad = self.part(buffers, Some([200, 201].map(|seed| Fill::normal(seed, 1.0))))?;
        let gradients = (0..self.parts).map(|_| self.part(buffers, None)).collect::<Result<Vec<_>>>()?;
        let backward = MergeBackward::new(problem, merged, grad, &gradients)?;
        buffers.backend.merge_backward(&backward)?;
        failures.extend(buffers.collect()?);
        failures.extend(judge_merge_backward(&backward, &buffers.memory())?);
        Ok(failures)
    }
}
