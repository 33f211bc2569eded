//! The cases that every path's grouped GEMM passes.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::matmul::{GroupedAxis, GroupedProblem};
use undivided_core::{DType, ErrorKind, Result, View};
use undivided_reference::{Coverage, ExpectedGrouped};

use crate::buffers::Buffers;
use crate::matmul::RECIPES;
use crate::quantized::{Blocks, scaled, scales};
use crate::storage::indices;
use crate::{Backend, Checked, DTYPES, Fill, Outcome, Storage, Tier};

#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    pub axis: GroupedAxis,
    /// The grouped axis, and the two others: (K, N) for rows, and (M, N) for K.
    pub sizes: [usize; 3],
    pub offsets: Vec<i32>,
    /// Of a, b and out: how each lies, and whether its last two axes are swapped in memory.
    pub storage: [(Storage, bool); 3],
    /// A place along the grouped axis where both operands hold NaN. So do all beyond the last offset.
    pub poisoned: Option<usize>,
    /// The first offset that is bad.
    pub bad_offset: Option<usize>,
    /// Of those of a and b that are FP8.
    pub blocks: [Option<Blocks>; 2],
    /// Whether the path gets the rows of a in reverse, and gathers them.
    pub gathers: bool,
}

impl Case {
    /// With `spare` places after groups of these `lengths`, and operands as a layer has them.
    pub fn new(
        name: &str,
        dtype: DType,
        axis: GroupedAxis,
        (lengths, spare): (&[usize], usize),
        others: [usize; 2],
    ) -> Self {
        let ends = lengths.iter().scan(0, |end, &length| {
            *end += length as i32;
            Some(*end)
        });
        let (extent, is_rows) = (lengths.iter().sum::<usize>() + spare, axis == GroupedAxis::Rows);
        Self {
            name: format!("grouped/{name}/{axis:?}/{dtype}/{}_of_{extent}x{}x{}", lengths.len(), others[0], others[1]),
            dtype,
            axis,
            sizes: [extent, others[0], others[1]],
            offsets: ends.collect(),
            storage: [!is_rows, is_rows, false].map(|swapped| (Storage::Dense, swapped)),
            poisoned: None,
            bad_offset: None,
            blocks: [None; 2],
            gathers: false,
        }
    }

    fn upload(&self, buffers: &mut Buffers, operand: usize, shape: &[usize]) -> Result<View> {
        let ((storage, swapped), mut stored, rank) = (self.storage[operand], shape.to_vec(), shape.len());
        stored[rank - 2..].rotate_left(usize::from(swapped));
        let grouped = match self.axis {
            GroupedAxis::Rows => [Some(2), None, None],
            GroupedAxis::Depth => [Some(3), Some(2), None],
        };
        let (used, poisoned) = (self.offsets.last().map_or(0, |&last| last as usize), self.poisoned);
        let is_poisoned = move |mut index: [usize; 4]| {
            index[2..].rotate_left(usize::from(swapped));
            grouped[operand].is_some_and(|axis| index[axis] >= used || Some(index[axis]) == poisoned)
        };
        let fill = Fill::uniform(operand as u64, 1.0).except(f64::NAN, is_poisoned);
        let dtype = self.blocks.get(operand).copied().flatten().map_or(self.dtype, |_| DType::F8E4M3);
        let view =
            buffers.tensor(["a", "b", "out"][operand], dtype, &stored, storage, (operand < 2).then_some(&fill))?;
        Ok(if swapped { view.transposed() } else { view })
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        if self.sizes.iter().product::<usize>() < 20_000_000 { Tier::Tiny } else { Tier::Large }
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let ([extent, first, columns], groups, buffers) = (self.sizes, self.offsets.len(), &mut Buffers::new(backend));
        let (a, b) = match self.axis {
            GroupedAxis::Rows => (vec![extent, first], vec![groups, first, columns]),
            GroupedAxis::Depth => (vec![first, extent], vec![extent, columns]),
        };
        let (a, b) = (self.upload(buffers, 0, &a)?, self.upload(buffers, 1, &b)?);
        let offsets = buffers.integers("offsets", self.storage[2].0, &self.offsets)?;
        let a = scaled(buffers, a, self.blocks[0], Storage::Dense, &scales(0))?;
        let b = scaled(buffers, b, self.blocks[1].map(|[n, k]| [k, n]), Storage::Dense, &scales(1))?;
        let giving = |it: GroupedProblem| -> Result<_> {
            Ok(GroupedProblem { whole: it.whole.giving(Some(self.dtype))?, ..it })
        };
        let problem = giving(GroupedProblem::new(a, b, &offsets)?)?;
        let mut given = problem;
        if self.gathers {
            let reversed = |fill: Fill| Fill::by(move |[.., row, column]| fill.at([0, 0, extent - 1 - row, column]));
            let values = reversed(Fill::uniform(0, 1.0));
            let data = buffers.tensor("a source", a.data.dtype, a.data.shape(), Storage::Dense, Some(&values))?;
            let source = scaled(buffers, data, self.blocks[0], Storage::Dense, &reversed(scales(0)))?;
            let rows = Fill::by(move |[.., at]| (extent - 1 - at) as f64);
            let rows = buffers.tensor("indices", DType::I32, &[extent], Storage::Dense, Some(&rows))?;
            given = giving(GroupedProblem::trusted([source, b], &offsets, Some((0, rows)))?)?;
        }
        let out = self.upload(buffers, 2, problem.output_layout()?.shape())?;
        let result = buffers.backend.matmul(&given.with_results(&out, None)?);
        let mut outcome = Outcome { failures: buffers.collect()?, ..Outcome::default() };
        let Some(name) = self.bad_offset.map(|index| format!("offsets[{index}]")) else {
            result?;
            outcome.failures.extend(buffers.wrong_record(&[])?);
            let expected = ExpectedGrouped::new(&problem, &buffers.memory(), Coverage::quick(0))?;
            expected.judge(&out, &buffers.memory())?.into_iter().for_each(|finding| outcome.note(finding));
            return Ok(outcome);
        };
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Value && error.to_string().contains(&name)) {
            result?;
            outcome.failures.extend(buffers.wrong_record(&[&name])?);
            let (memory, out) = (buffers.memory(), out.broadcastable::<4>());
            let reader = memory.reader(&out)?;
            let finite = indices(&out).find(|index| !reader.get(index).is_nan());
            outcome.failures.extend(finite.map(|index| format!("expected NaN, got a number at {index:?}")));
        }
        Ok(outcome)
    }
}

const AXES: [GroupedAxis; 2] = [GroupedAxis::Rows, GroupedAxis::Depth];

/// The cases up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let mut cases = random(0, 12);
    // Only a few are not empty, and they lie in three windows of the prefix sum.
    let many: Vec<_> = (0..300).map(|group| if group % 43 == 41 || group == 127 { group % 9 + 1 } else { 0 }).collect();
    let large: Vec<_> = (0..130).map(|group| group * 7919 % 700 * usize::from(group % 11 > 0)).collect();
    for (dtype, axis) in [DType::Bf16, DType::F32].into_iter().flat_map(|dtype| AXES.map(|axis| (dtype, axis))) {
        let case = |name, groups, others| Case::new(name, dtype, axis, groups, others);
        cases.extend([
            case("empty_groups", (&[0, 3, 0, 1][..], 0), [8, 8]),
            case("unaligned", (&[1, 7, 62], 0), [8, 8]),
            Case { poisoned: Some(133), ..case("ragged", (&[133, 5, 0, 64, 71], 19), [72, 136]) },
            case("odd", (&[67, 80], 3), [35, 91]),
            case("all_empty", (&[0, 0], 9), [16, 24]),
            case("no_groups", (&[], 5), [8, 8]),
            case("no_rows", (&[0, 0], 0), [8, 8]),
            case("no_depth", (&[2, 3], 0), [0, 8]),
            case("one_row", (&[0, 1], 0), [72, 8]),
            case("large", (&large, 100), [1032, 776]),
            case("large_few_rows", (&[3; 100], 0), [2048, 1536]),
            case("large_and_long", (&[140_000, 3, 9000], 0), [136, 264]),
        ]);
        cases.extend((axis == GroupedAxis::Rows).then(|| case("many", (&many, 2), [8, 24])));
        let expanded = case("expanded", (&[40, 37], 0), [72, 72]);
        let storage = [
            (Storage::Expanded(1), axis == GroupedAxis::Depth),
            (Storage::Expanded(1), false),
            (Storage::Dense, false),
        ];
        cases.push(Case { storage, ..expanded });
        for (name, offsets, index) in
            [("falling", [70, 30, 90], 1), ("negative", [-5, 30, 90], 0), ("beyond", [7, 30, 1 << 30], 2)]
        {
            cases.push(Case {
                offsets: offsets.into(),
                bad_offset: Some(index),
                ..case(name, (&[30; 3], 0), [16, 72])
            });
        }
    }
    for (turn, (blocks, gathers)) in RECIPES[..6].iter().flat_map(|&it| [(it, false), (it, true)]).enumerate() {
        let (name, spare) = (format!("fp8/{blocks:?}/gathers_{gathers}"), if gathers { 0 } else { 19 });
        for (lengths, others) in [(&[133, 5, 0, 71][..], [144, 136]), (&large, [1040, 776])] {
            let case = Case::new(&name, DTYPES[[0, 0, 2, 0, 1][turn % 5]], GroupedAxis::Rows, (lengths, spare), others);
            cases.push(Case { blocks, gathers, ..case });
        }
    }
    cases.into_iter().filter(|case| case.tier() <= tier).collect()
}

/// Small, in any storage.
pub fn random(seed: u64, count: usize) -> Vec<Case> {
    let mut random = SmallRng::seed_from_u64(seed);
    let draw = |index: usize| {
        let (longest, multiple) = ([5, 150][random.random_range(0..2)], [1, 8][random.random_range(0..2)]);
        let lengths: Vec<_> = (0..random.random_range(1..5)).map(|_| random.random_range(0..longest)).collect();
        let others = [(); 2].map(|()| random.random_range(1..100usize).next_multiple_of(multiple));
        let (name, groups) = (format!("random_{seed}_{index}"), (&lengths[..], random.random_range(0..9)));
        let storage =
            [(); 3].map(|()| (Storage::WRITABLE[random.random_range(0..18).max(12) - 12], random.random_bool(0.4)));
        Case { storage, ..Case::new(&name, DTYPES[index % 3], AXES[index % 2], groups, others) }
    };
    (0..count).map(draw).collect()
}
