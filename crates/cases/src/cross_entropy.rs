//! The cases that every path's `linear_cross_entropy` passes.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::cross_entropy::{Options, Outputs, Problem, Reduction};
use undivided_core::{DType, Result};
use undivided_reference::{Coverage, ExpectedCrossEntropy};

use crate::buffers::Buffers;
use crate::{Backend, Checked, DTYPES, Fill, Outcome, Storage, Tier};

#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    /// Rows, inputs and classes.
    pub sizes: [usize; 3],
    pub options: Options,
    /// In place of the problem's own, which would make one chunk of a small case.
    pub chunk_rows: Option<usize>,
    /// From a class to its bias.
    pub bias: Option<fn(usize) -> f64>,
    /// Each row whose index is a multiple of this is ignored.
    pub ignores_every: usize,
    /// Of x, the weight and the bias.
    pub wanted: [bool; 3],
    /// Of x, the weight and the targets.
    pub storage: Storage,
}

impl Case {
    pub fn new(name: &str, dtype: DType, sizes @ [rows, depth, classes]: [usize; 3]) -> Self {
        Self {
            name: format!("cross_entropy/{name}/{dtype}/{rows}x{depth}x{classes}"),
            dtype,
            sizes,
            options: Options::default(),
            chunk_rows: None,
            bias: None,
            ignores_every: 5,
            wanted: [true, true, false],
            storage: Storage::Dense,
        }
    }

    fn with_bias(self, bias: fn(usize) -> f64) -> Self {
        Self { bias: Some(bias), wanted: [true; 3], ..self }
    }

    fn of_each_row(self) -> Self {
        Self { options: Options { reduction: Reduction::None, ..self.options }, ..self }
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        if self.sizes.iter().product::<usize>() < 4_000_000 { Tier::Tiny } else { Tier::Large }
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let (&Self { dtype, sizes: [rows, depth, classes], options, ignores_every, storage, .. }, buffers) =
            (self, &mut Buffers::new(backend));
        // Logits of about ±2.
        let scale = 6.0 / (depth.max(1) as f64).sqrt();
        let x = buffers.tensor("x", dtype, &[rows, depth], storage, Some(&Fill::uniform(0, 1.0)))?;
        let weight = buffers.tensor("weight", dtype, &[classes, depth], storage, Some(&Fill::uniform(1, scale)))?;
        let draws = Fill::uniform(2, classes as f64);
        let target = Fill::by(move |at| match at[3] {
            row if row % ignores_every == 0 => options.ignore_index as f64,
            1 => (classes - 1) as f64,
            _ => draws.at(at).abs().floor(),
        });
        let target = buffers.tensor("target", DType::I64, &[rows], storage, Some(&target))?;
        let bias = self.bias.map(|bias| {
            buffers.tensor("bias", DType::F32, &[classes], storage, Some(&Fill::by(move |at| bias(at[3]))))
        });
        let grad = (options.reduction == Reduction::None)
            .then(|| buffers.tensor("grad", DType::F32, &[rows], storage, Some(&Fill::uniform(3, 1.0))));
        let (bias, grad) = (bias.transpose()?, grad.transpose()?);
        let mut problem = Problem::new(&x, &weight, bias.as_ref(), &target, options)?;
        problem.chunk_rows = self.chunk_rows.unwrap_or(problem.chunk_rows);

        let loss = buffers.output("loss", &problem.loss_layout()?.broadcastable::<1>(), Storage::Dense)?;
        let mut outputs = Outputs {
            loss: problem.loss_layout()?.at(loss.address),
            sums: [None; 3],
            workspace: buffers.output("workspace", &problem.workspace_layout()?, Storage::Dense)?,
        };
        for (at, layout) in problem.sum_layouts()?.iter().enumerate().filter(|(at, _)| self.wanted[*at]) {
            outputs.sums[at] = Some(buffers.output(["dx", "dweight", "dbias"][at], layout, Storage::Dense)?);
        }
        problem.steps(&outputs, grad.as_ref())?.iter().try_for_each(|step| buffers.backend.cross_entropy(step))?;
        let (mut outcome, memory) = (Outcome { failures: buffers.collect()?, ..Outcome::default() }, buffers.memory());
        let expected = ExpectedCrossEntropy::new(&problem, grad.as_ref(), &memory, Coverage::quick(0))?;
        for (which, result) in [Some(outputs.loss)].into_iter().chain(outputs.sums).enumerate() {
            let Some(result) = result else { continue };
            outcome.note(expected.judge(which, &result, &memory)?);
        }
        Ok(outcome)
    }
}

const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::None];

/// The cases up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let (mut cases, both) = (random(0, 9), Options { label_smoothing: 0.1, softcap: Some(3.0), ..Options::default() });
    for dtype in DTYPES {
        let case = |name: &str, sizes| Case::new(name, dtype, sizes);
        let masked = |class| if class % 3 == 1 && class < 30 { f64::NEG_INFINITY } else { 0.0 };
        cases.extend([
            Case { chunk_rows: Some(40), ..case("chunks", [100, 24, 203]).with_bias(|class| class as f64 / 99.0) },
            Case { ignores_every: 1, ..case("all_ignored", [3, 8, 4]) },
            Case { wanted: [false; 3], options: both, ..case("loss_alone", [7, 8, 2100]) },
            Case { wanted: [false; 3], ..case("loss_alone", [400, 16, 523]).with_bias(|class| class as f64 / 9.0) }
                .of_each_row(),
            Case { wanted: [false; 3], ..case("masked_loss_alone", [2, 8, 40]).with_bias(masked) },
            Case { wanted: [false; 3], ..case("loss_alone", [2, 8, 1]) },
            Case { wanted: [false; 3], ..case("large_loss_alone", [1000, 264, 50_257]) }.of_each_row(),
            case("no_rows", [0, 8, 5]).with_bias(|_| 0.0),
            case("one_class", [4, 8, 1]),
            case("masked_classes", [2, 8, 40]).with_bias(masked),
            Case { options: both, ..case("large", [1000, 512, 128_256]) },
            Case { chunk_rows: Some(1024), ..case("large", [4000, 264, 50_257]).with_bias(|class| class as f64 / 1e4) },
        ]);
    }
    // Longer than shared memory keeps.
    cases.push(Case {
        wanted: [false, false, true],
        ..Case::new("long_rows", DType::F32, [2, 0, 70_001]).with_bias(|class| (class % 11) as f64)
    });
    cases.push(Case::new("long_rows", DType::Bf16, [3, 8, 17_003]));
    cases.into_iter().filter(|case| case.tier() <= tier).collect()
}

/// Small, with any options.
pub fn random(seed: u64, count: usize) -> Vec<Case> {
    let mut random = SmallRng::seed_from_u64(seed);
    let draw = |index: usize| {
        let sizes = [60, 40, 400].map(|most| random.random_range(1..=most));
        let options = Options {
            ignore_index: [-100, 0][random.random_range(0..2)],
            reduction: REDUCTIONS[index / 3 % 3],
            label_smoothing: [0.0, 0.0, 0.2, 1.0][random.random_range(0..4)],
            softcap: random.random_bool(0.4).then_some(2.5),
        };
        let case = Case::new(&format!("random_{seed}_{index}"), DTYPES[index % 3], sizes);
        let case = if random.random_bool(0.5) { case.with_bias(|class| (class % 7) as f64) } else { case };
        let storage = Storage::WRITABLE[random.random_range(0..Storage::WRITABLE.len())];
        let wanted = if index % 4 == 3 { [false; 3] } else { case.wanted };
        Case { options, storage, wanted, chunk_rows: Some(sizes[0].div_ceil(random.random_range(1..=4))), ..case }
    };
    (0..count).map(draw).collect()
}
