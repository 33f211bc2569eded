//! A grouped GEMM in f64: each group is a GEMM, and the rows beyond the last one are a GEMM with no terms.

use undivided_core::matmul::{GroupedAxis, GroupedProblem, Groups, Problem};
use undivided_core::quantized::Operand;
use undivided_core::{Result, View};

use crate::{Coverage, ExpectedMatmul, Finding, Memory};

pub struct ExpectedGrouped {
    problem: GroupedProblem,
    ranges: Vec<std::ops::Range<usize>>,
    parts: Vec<ExpectedMatmul>,
}

impl ExpectedGrouped {
    /// `memory` holds the problem's inputs. Nothing may be gathered.
    pub fn new(problem: &GroupedProblem, memory: &Memory, coverage: Coverage) -> Result<Self> {
        let (sizes, is_rows) = (problem.whole.sizes, problem.groups.axis == GroupedAxis::Rows);
        let extent = problem.groups.extent(&sizes);
        let mut ranges = Groups::ranges(&memory.integers(&problem.groups.offsets)?, extent)?;
        ranges.extend(is_rows.then(|| ranges.last().map_or(0, |last| last.end)..extent));
        let coverage = match coverage {
            Coverage::Sampled { seed, budget } => {
                Coverage::Sampled { seed, budget: budget / ranges.len().max(1) as u64 }
            }
            all => all,
        };
        let mut expected = Self { problem: *problem, ranges, parts: Vec::new() };
        for group in 0..expected.ranges.len() {
            let (part, _) = expected.part(group, &problem.output_layout()?)?;
            expected.parts.push(ExpectedMatmul::new(&part, memory, coverage)?);
        }
        Ok(expected)
    }

    /// A group, or the rows after the last, with its part of `out`.
    fn part(&self, group: usize, out: &View) -> Result<(Problem, View)> {
        let (whole, range) = (&self.problem.whole, &self.ranges[group]);
        let cut = |view: &View, axis: Option<usize>| {
            let (mut corner, mut shape) = ([0, group, 0, 0], [1, 1, view.shape()[2], view.shape()[3]]);
            axis.inspect(|&axis| (corner[axis], shape[axis]) = (range.start, range.len()));
            View::new("a group", view.address_of(&corner), view.dtype, &shape[2..], &view.strides()[2..])
        };
        let [in_a, in_b, in_out] = match self.problem.groups.axis {
            GroupedAxis::Rows => [Some(2), None, Some(2)],
            GroupedAxis::Depth => [Some(3), Some(2), None],
        };
        let (a, b, mut scales);
        if group < whole.sizes.matrices() {
            (a, b, scales) = (cut(&whole.a, in_a)?, cut(&whole.b, in_b)?, whole.scales);
            for (scale, (axis, indices)) in scales.iter_mut().zip([(2, range.clone()), (1, group..group + 1)]) {
                *scale = scale.map(|scale| scale.slice(axis, indices)).transpose()?;
            }
        } else {
            let empty = |shape: [usize; 2]| View::new("no terms", 0, whole.dtype, &shape, &[0; 2]);
            (a, b, scales) = (empty([range.len(), 0])?, empty([0, whole.sizes.columns])?, [None; 2]);
        }
        Ok((
            Problem::matmul(Operand { data: a, scale: scales[0] }, Operand { data: b, scale: scales[1] })?
                .giving(Some(whole.dtype))?,
            cut(&out.broadcastable::<4>(), in_out)?,
        ))
    }

    /// The finding of the group that is furthest off.
    pub fn judge(&self, out: &View, memory: &Memory) -> Result<Option<Finding>> {
        let mut findings = Vec::new();
        for (group, expected) in self.parts.iter().enumerate() {
            let finding = expected.judge(&self.part(group, out)?.1, memory)?;
            findings.push(Finding { failure: finding.failure.map(|it| format!("in group {group}, {it}")), ..finding });
        }
        let (checked_rows, rows) = (findings.iter().map(|it| it.checked_rows).sum(), out.elements());
        let worst = findings.into_iter().max_by(|one, other| one.allowance_used.total_cmp(&other.allowance_used));
        Ok(worst.map(|worst| Finding { checked_rows, rows, ..worst }))
    }
}
