//! The cases that every path's GEMM passes.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::matmul::{Activation, Captured, Epilogue, GatedProblem, Gemm, Problem};
use undivided_core::quantized::{Block, Operand};
use undivided_core::{DType, Result, View};
use undivided_reference::{Coverage, ExpectedMatmul};

use crate::buffers::Buffers;
use crate::quantized::{BY_ROW, BY_RUN, BY_SQUARE, BY_TENSOR, Blocks, scaled, scales};
use crate::{Backend, Checked, DTYPES, Fill, Outcome, Storage, Tier};

/// From an operand (0 for a, 1 for b, 2 for the bias), a row and a column to a value, if it is not to be random.
type Values = fn(usize, [usize; 2]) -> Option<f64>;

/// The axes along which a captured tensor varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Scalar,
    Rows,
    /// For each matrix of the batch, as a diffusion model's gate is.
    Columns,
    Whole,
    /// A residual that is the output itself.
    InPlace,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    /// Of a and of b.
    pub batches: [Vec<usize>; 2],
    /// M, K and N.
    pub sizes: [usize; 3],
    /// Of a, b and out: how each lies, and whether its last two axes are swapped in memory.
    pub storage: [(Storage, bool); 3],
    /// With a bias or an activation, it is a `linear`, and b has no batch.
    pub bias: Option<DType>,
    pub activation: Option<Activation>,
    /// The epilogue's other tensors, which lie as the output does.
    pub captured: Vec<(Captured, DType, Extent)>,
    pub has_second: bool,
    /// Whether it is a gated layer with this activation, and b each of its weights.
    pub gate: Option<Activation>,
    /// Of those of a and b that are FP8.
    pub blocks: [Option<Blocks>; 2],
    pub values: Values,
    /// Whether every element must be the reference's own.
    pub exact: bool,
}

impl Case {
    /// Dense and random, with b stored as the weight of a `linear` is.
    pub fn new(name: &str, dtype: DType, sizes: [usize; 3]) -> Self {
        Self {
            name: format!("matmul/{name}/{dtype}/{}x{}x{}", sizes[0], sizes[1], sizes[2]),
            dtype,
            batches: [Vec::new(), Vec::new()],
            sizes,
            storage: [false, true, false].map(|transposed| (Storage::Dense, transposed)),
            bias: None,
            activation: None,
            captured: Vec::new(),
            has_second: false,
            gate: None,
            blocks: [None; 2],
            values: |_, _| None,
            exact: false,
        }
    }

    /// Which of a, b and out lie transposed.
    pub fn transposed(self, which: [bool; 3]) -> Self {
        Self { storage: [0, 1, 2].map(|at| (self.storage[at].0, which[at])), ..self }
    }

    pub fn stored(self, storage: [Storage; 3]) -> Self {
        Self { storage: [0, 1, 2].map(|at| (storage[at], self.storage[at].1)), ..self }
    }

    pub fn batched(self, a: &[usize], b: &[usize]) -> Self {
        Self { batches: [a.to_vec(), b.to_vec()], ..self }
    }

    pub fn with_epilogue(self, bias: Option<DType>, activation: Option<Activation>) -> Self {
        Self { bias, activation, ..self }
    }

    pub fn capturing(mut self, which: Captured, dtype: DType, extent: Extent) -> Self {
        self.captured.push((which, dtype, extent));
        self
    }

    pub fn with_second(self) -> Self {
        Self { has_second: true, ..self }
    }

    pub fn gated(self, activation: Activation) -> Self {
        Self { gate: Some(activation), ..self }
    }

    pub fn in_fp8(self, blocks: [Option<Blocks>; 2]) -> Self {
        Self { name: format!("{}/fp8/{blocks:?}", self.name), blocks, ..self }
    }

    /// Uploads a or b.
    fn operand(&self, buffers: &mut Buffers, operand: usize, seed: u64) -> Result<Operand> {
        let (blocks, shape) =
            (self.blocks[operand], [&self.batches[operand][..], &self.sizes[operand..][..2]].concat());
        let data = self.upload_seeded(buffers, operand, seed, blocks.map_or(self.dtype, |_| DType::F8E4M3), &shape)?;
        let blocks = blocks.map(|[outer, k]| if operand == 0 { [outer, k] } else { [k, outer] });
        scaled(buffers, data, blocks, self.storage[operand].0, &if self.exact { Fill::all(1.0) } else { scales(seed) })
    }

    /// This product with each epilogue that a layer gives it.
    pub fn in_every_layer(&self) -> Vec<Self> {
        use Captured::{Gate, Residual, Scale, Up};
        let dtype = self.dtype;
        let layer = |name: &str, bias, activation| {
            Self { name: format!("{}/{name}", self.name), ..self.clone() }.with_epilogue(bias, activation)
        };
        let [silu, gelu] = [Activation::Silu, Activation::GeluTanh].map(Some);
        vec![
            layer("gated_residual", Some(dtype), None).capturing(Scale, DType::F32, Extent::Columns).capturing(
                Residual,
                dtype,
                Extent::Whole,
            ),
            layer("training", Some(dtype), gelu).with_second(),
            layer("gate_gradient", None, silu)
                .capturing(Gate, dtype, Extent::Whole)
                .capturing(Up, dtype, Extent::Whole)
                .with_second(),
            layer("in_place", None, None).capturing(Residual, dtype, Extent::InPlace),
            layer("gate", None, silu).capturing(Gate, dtype, Extent::Whole).with_second(),
            layer("f32_in_place", None, None).capturing(Scale, DType::F32, Extent::Scalar).capturing(
                Residual,
                DType::F32,
                Extent::InPlace,
            ),
            layer("gradient", None, Some(Activation::Gelu)).capturing(Up, dtype, Extent::Whole),
            layer("row_scale", Some(dtype), None).capturing(Scale, dtype, Extent::Rows),
            layer("f32_residual", Some(dtype), gelu).capturing(Residual, DType::F32, Extent::Whole).with_second(),
        ]
    }

    /// Uploads a, b, the bias or an output, for an `operand` of 0 to 3, or for a later one a captured tensor.
    fn upload(&self, buffers: &mut Buffers, operand: usize, dtype: DType, shape: &[usize]) -> Result<View> {
        self.upload_seeded(buffers, operand, operand as u64, dtype, shape)
    }

    fn upload_seeded(
        &self,
        buffers: &mut Buffers,
        operand: usize,
        seed: u64,
        dtype: DType,
        shape: &[usize],
    ) -> Result<View> {
        let (storage, transposed) =
            [self.storage[0], self.storage[1], (self.storage[1].0, false), self.storage[2]][operand.min(3)];
        let mut stored = shape.to_vec();
        stored[shape.len().saturating_sub(2)..].rotate_left(usize::from(transposed));
        // Sums of about 1 show an activation's bend.
        let (scale, values) =
            (if operand == 1 { 3.0 / (self.sizes[1].max(1) as f64).sqrt() } else { 1.0 }, self.values);
        let random = Fill::uniform(seed, scale);
        let fill = Fill::by(move |mut index| {
            index[2..].rotate_left(usize::from(transposed));
            (operand < 3).then(|| values(operand, [index[2], index[3]])).flatten().unwrap_or_else(|| random.at(index))
        });
        let name = ["a", "b", "bias", "out", "a captured tensor"][operand.min(4)];
        let view = buffers.tensor(name, dtype, &stored, storage, (operand != 3).then_some(&fill))?;
        Ok(if transposed { view.transposed() } else { view })
    }

    /// Runs it for training and then for inference. Both results are judged with the gate that the first stored.
    fn judge_gated(&self, buffers: &mut Buffers, problem: &GatedProblem) -> Result<Outcome> {
        let (layout, mut outcome) = (problem.gate.output_layout()?, Outcome::default());
        let outputs: Result<Vec<_>> = (0..5).map(|_| self.upload(buffers, 3, self.dtype, layout.shape())).collect();
        let [out, gate, up, alone, scratch] = outputs?[..] else { unreachable!("there are five") };
        buffers.backend.gated(&problem.with_results(&out, &gate, Some(&up))?)?;
        buffers.backend.gated(&problem.with_results(&alone, &scratch, None)?)?;
        outcome.failures = buffers.collect()?;
        let (memory, gated, coverage) = (buffers.memory(), problem.gated_by(&gate)?, Coverage::quick(0));
        outcome.note(ExpectedMatmul::new(&problem.gate, &memory, coverage)?.judge(&gate, &memory)?);
        outcome.note(ExpectedMatmul::second(&gated, &memory, coverage)?.judge(&up, &memory)?);
        let expected = ExpectedMatmul::new(&gated, &memory, coverage)?;
        outcome.note(expected.judge(&out, &memory)?);
        outcome.note(expected.judge(&alone, &memory)?);
        Ok(outcome)
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        let matrices: usize = self.batches.iter().map(|batch| batch.iter().product()).max().unwrap_or(1);
        match matrices * self.sizes.iter().map(|size| size.next_multiple_of(16)).product::<usize>() {
            ..20_000_000 => Tier::Tiny,
            _ => Tier::Large,
        }
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let ([.., columns], buffers) = (self.sizes, &mut Buffers::new(backend));
        let (a, b) = (self.operand(buffers, 0, 0)?, self.operand(buffers, 1, 1)?);
        if let Some(activation) = self.gate {
            let problem = GatedProblem::new(a, self.operand(buffers, 1, 99)?.transposed(), b.transposed(), activation)?;
            return self.judge_gated(buffers, &problem.giving(Some(self.dtype))?);
        }
        let bias = self.bias.map(|dtype| self.upload(buffers, 2, dtype, &[columns])).transpose()?;
        let epilogue = Epilogue::new(self.activation).with(Captured::Bias, bias);
        let mut problem = match epilogue.is_identity() {
            true => Problem::matmul(a, b)?.giving(Some(self.dtype))?,
            false => Problem::fused(a, b.transposed(), Some(self.dtype), &epilogue)?,
        };
        let (layout, mut in_place) = (problem.output_layout()?, None);
        for &(which, dtype, extent) in &self.captured {
            let (mut shape, last) = (layout.shape().to_vec(), layout.shape().len() - 1);
            match extent {
                Extent::Scalar => shape = vec![1, 1],
                Extent::Rows => shape[last] = 1,
                Extent::Columns => shape[last - 1] = 1,
                Extent::Whole | Extent::InPlace => {}
            }
            let view = self.upload(buffers, 3 + which.input(), dtype, &shape)?;
            (problem, in_place) =
                (problem.capturing(which, Some(&view))?, in_place.or((extent == Extent::InPlace).then_some(view)));
        }
        let mut expected = vec![ExpectedMatmul::new(&problem, &buffers.memory(), Coverage::quick(0))?];
        let mut results =
            vec![in_place.map_or_else(|| self.upload(buffers, 3, problem.out_dtype, layout.shape()), Ok)?];
        if let Some(out) = in_place {
            buffers.await_again(&if self.storage[2].1 { out.transposed() } else { out });
        }
        if self.has_second {
            expected.push(ExpectedMatmul::second(&problem, &buffers.memory(), Coverage::quick(0))?);
            results.push(self.upload(buffers, 3, self.dtype, layout.shape())?);
        }
        buffers.backend.matmul(&Gemm::with_second(&problem, &results[0], results.get(1))?)?;
        let mut outcome = Outcome { failures: buffers.collect()?, ..Outcome::default() };
        for (expected, result) in expected.iter().zip(&results) {
            let finding = expected.judge(result, &buffers.memory())?;
            let error = finding.largest_error;
            outcome.note(finding);
            if self.exact && error != 0.0 {
                outcome.failures.push(format!("expected an exact result, got one that is off by {error}"));
            }
        }
        Ok(outcome)
    }
}

/// The cases up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    [small_cases(), fp8_cases(), large_cases()].into_iter().flatten().filter(|case| case.tier() <= tier).collect()
}

/// Small enough for the simulator.
fn small_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [DType::Bf16, DType::F32] {
        let case = |name: &str, sizes| Case::new(name, dtype, sizes);
        for (name, a, b) in [("nn", false, false), ("nt", false, true), ("tn", true, false), ("tt", true, true)] {
            cases.push(case(name, [136, 136, 88]).transposed([a, b, false]));
            cases.push(case(&format!("odd/{name}"), [67, 131, 129]).transposed([a, b, false]));
            cases.push(case(&format!("few_rows/{name}"), [8, 520, 72]).transposed([a, b, false]));
        }
        let sizes =
            [[1, 1, 1], [1, 3001, 1], [70, 64, 1], [70, 1, 70], [1, 264, 200], [17, 1024, 24], [0, 8, 8], [8, 8, 0]];
        cases.extend(sizes.map(|sizes| case("edge", sizes)));
        for storage in Storage::WRITABLE {
            cases.push(case(&format!("{storage:?}"), [35, 140, 70]).batched(&[2], &[2]).stored([storage; 3]));
        }
        for activation in Activation::ALL {
            let bias = [dtype, DType::F32][usize::from(activation == Activation::Silu)];
            cases.push(case(activation.name(), [70, 40, 88]).with_epilogue(Some(bias), Some(activation)));
        }
        let layers = [
            case("layers", [72, 72, 136]).batched(&[2], &[]),
            case("odd_layers", [67, 40, 91]),
            case("transposed_layers", [72, 40, 88]).transposed([false, true, true]),
            case("split_layers", [5, 2048, 24]),
            case("layers_with_no_terms", [9, 0, 40]),
            case("odd_layers_with_no_terms", [9, 0, 21]).batched(&[3], &[]),
        ];
        cases.extend(layers.iter().flat_map(Case::in_every_layer).step_by(if dtype == DType::F32 { 4 } else { 1 }));
        cases.extend([
            case("gated", [140, 72, 136]).gated(Activation::Silu),
            case("gated_few_rows", [3, 200, 88]).batched(&[2], &[]).gated(Activation::Gelu),
            case("gated_odd", [67, 40, 91]).gated(Activation::GeluTanh),
            case("gated_across", [40, 40, 72]).transposed([true, false, true]).gated(Activation::Relu),
            case("gated_with_no_terms", [4, 0, 72]).gated(Activation::Silu),
        ]);
        let special: Values = |operand, at| match (operand, at) {
            (0, [1, 5]) => Some(f64::INFINITY),
            (0, [2, 70]) => Some(f64::NAN),
            (0, [3, 9]) | (1, [6, 4]) => Some(f64::NEG_INFINITY),
            _ => None,
        };
        let cancelling: Values =
            |operand, [term, _]| Some([1.0, [[1.0, 2.0][usize::from(term == 0)], -1.0][term / 4096 % 2]][operand]);
        cases.extend([
            case("transposed_out", [72, 40, 90]).transposed([false, true, true]),
            case("transposed_out_with_bias", [72, 40, 90])
                .transposed([false, false, true])
                .with_epilogue(Some(dtype), None),
            case("split_with_bias", [5, 2048, 19]).with_epilogue(Some(dtype), Some(Activation::Gelu)),
            case("no_terms", [5, 0, 9]).batched(&[2, 3], &[3]),
            case("no_terms_with_bias", [5, 0, 9]).with_epilogue(Some(dtype), Some(Activation::Silu)),
            case("broadcast", [20, 24, 72]).batched(&[2, 1], &[3]),
            case("broadcast_and_copied", [20, 23, 9]).batched(&[2, 1], &[3]),
            case("batch_as_rows", [9, 32, 40]).batched(&[2, 3], &[]),
            case("empty_batch", [9, 32, 40]).batched(&[0], &[]),
            case("expanded", [40, 48, 64]).stored([Storage::Expanded(3), Storage::Expanded(1), Storage::Dense]),
            Case { values: special, ..case("not_finite", [20, 72, 24]) },
            Case { values: special, ..case("not_finite_across", [24, 72, 24]).transposed([true, false, false]) },
            Case {
                values: special,
                ..case("not_finite_relu", [20, 72, 24]).with_epilogue(None, Some(Activation::Relu))
            },
            Case { values: cancelling, exact: true, ..case("cancelling", [2, 8192, 8]) },
        ]);
    }
    let largest: Values = |operand, at| Some([f64::from(f32::MAX), if at[0] == 0 { 0.5 } else { 0.0 }][operand]);
    cases.push(Case { values: largest, ..Case::new("largest", DType::F32, [4, 8, 4]) });
    cases.extend(random(0, 24, 150));
    cases
}

/// The kinds of scales of a and of b.
pub const RECIPES: [[Option<Blocks>; 2]; 9] = [
    [Some(BY_ROW), Some(BY_ROW)],
    [Some(BY_RUN), Some(BY_SQUARE)],
    [Some(BY_RUN), Some(BY_RUN)],
    [Some(BY_RUN), Some(BY_ROW)],
    [None, Some(BY_SQUARE)],
    [None, Some(BY_ROW)],
    [Some(BY_TENSOR), Some([Block::Of128, Block::Whole])],
    [Some(BY_SQUARE), None],
    [Some(BY_ROW), Some([Block::Whole, Block::Of128])],
];

fn fp8_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, blocks) in RECIPES.into_iter().enumerate() {
        let case = |name: &str, dtype: usize, sizes| Case::new(name, DTYPES[(turn + dtype) % 3], sizes).in_fp8(blocks);
        cases.extend([
            case("aligned", 0, [264, 272, 136]),
            case("odd", 1, [67, 131, 129]).transposed([turn % 2 == 1, turn % 3 > 0, turn % 4 == 1]),
            case("few_rows", 2, [5, 1040, 200]),
            case("stored", 0, [35, 140, 70]).batched(&[2], &[2]).stored([Storage::WRITABLE[turn % 5 + 1]; 3]),
            case("batch_as_rows", 2, [[9, 1][turn % 2], 144, 40]).batched(&[2, 3], &[]),
            case("gated", 0, [72, 144, 136]).gated(Activation::Silu),
            case("layer", 0, [72, 144, 136]).in_every_layer().swap_remove(turn),
        ]);
        if turn < 6 {
            let large = |name: &str, sizes| Case::new(name, DType::Bf16, sizes).in_fp8(blocks);
            cases.extend([
                large("large", [4100, 2064, 4104]),
                large("large_few_rows", [16, 8192, 4104]),
                large("large_gated", [2100, 1040, 4104]).gated(Activation::Silu),
            ]);
        }
    }
    let case = |name: &str, sizes| Case::new(name, DType::F32, sizes).in_fp8(RECIPES[0]);
    let special: Values = |operand, at| (operand == 0 && at == [2, 70]).then_some(f64::NAN);
    cases.extend([
        case("no_terms", [5, 0, 9]),
        Case { values: special, ..case("not_finite", [20, 144, 24]) },
        // Sums of 14 bits would stop growing at 2¹⁴.
        Case { values: |_, _| Some(1.0), exact: true, ..case("ones", [2, 1 << 16, 8]) },
        Case {
            values: |it, at| Some(1.0 + ((it + at[0] * 7 + at[1] * 3) % 11) as f64 / 4.0),
            ..case("one_sign", [9, 4096, 24])
        },
    ]);
    cases
}

/// With sides of up to `largest`, in any storage.
pub fn random(seed: u64, count: usize, largest: usize) -> Vec<Case> {
    let mut random = SmallRng::seed_from_u64(seed);
    let draw = |index: usize| {
        let multiple = [1, 8][random.random_range(0..2)];
        let sizes = [(); 3].map(|()| random.random_range(1..=largest).next_multiple_of(multiple));
        let storage =
            [(); 3].map(|()| (Storage::WRITABLE[random.random_range(0..18).max(12) - 12], random.random_bool(0.4)));
        let case = Case { storage, ..Case::new(&format!("random_{seed}_{index}"), DTYPES[index % 3], sizes) };
        match random.random_range(0..5) {
            0 => case.batched(&[2], &[2]),
            4 => case.in_every_layer().swap_remove(random.random_range(0..9)),
            1 => case.with_epilogue(Some(DTYPES[index % 3]), Activation::ALL.get(random.random_range(0..5)).copied()),
            _ => case,
        }
    };
    (0..count).map(draw).collect()
}

/// For a GPU: many waves, few rows, and GPT-2's vocabulary in a GEMM and both of its gradients.
fn large_cases() -> Vec<Case> {
    let mut cases = random(1, 12, 2500);
    for dtype in DTYPES {
        let case = |name: &str, sizes| Case::new(name, dtype, sizes);
        cases.extend([
            case("square", [4096; 3]),
            case("square_nn", [3072; 3]).transposed([false; 3]),
            case("layer", [4000, 1024, 4096]).with_epilogue(Some(dtype), Some(Activation::Gelu)),
            case("transposed_epilogue", [1531, 1536, 1528]).transposed([false; 3]).with_epilogue(Some(dtype), None),
            case("few_rows", [3, 8192, 4096]),
            case("deep_in_clusters", [890, 12_288, 1016]).with_epilogue(Some(dtype), Some(Activation::Gelu)),
            case("deep_in_clusters", [3072, 8190, 768]).transposed([true, false, false]),
            case("deep", [128, 1 << 16, 256]).transposed([true, false, false]),
            case("heads", [512, 64, 512]).batched(&[4, 16], &[4, 16]),
            case("low_rank", [11_232, 22, 3152]).transposed([true, false, false]),
            case("vocabulary", [1024, 256, 50257]),
            case("vocabulary_dx", [1024, 50257, 256]).transposed([false; 3]),
            case("vocabulary_dw", [50257, 1024, 256]).transposed([true, false, false]),
        ]);
    }
    cases.extend(Case::new("layers", DType::Bf16, [2100, 1032, 4104]).batched(&[2], &[]).in_every_layer());
    cases.extend(Case::new("layers_nn", DType::F16, [4096, 2048, 3072]).transposed([false; 3]).in_every_layer());
    let gated = [[4100, 1032, 4104], [2000, 512, 3001], [5, 2048, 8192], [60, 1024, 2056]];
    cases.extend(gated.map(|sizes| Case::new("gated_layers", DType::Bf16, sizes).gated(Activation::Silu)));
    cases.push(Case::new("many_matrices", DType::Bf16, [4, 8, 8]).batched(&[70_000], &[70_000]));
    cases
}
