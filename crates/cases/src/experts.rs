//! The cases that every path's mixture of experts passes.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::experts::{Arrangement, Gate, Pass, Problem, Tensors};
use undivided_core::matmul::Activation;
use undivided_core::quantized::Quantized;
use undivided_core::{DType, Result, View};
use undivided_reference::{Coverage, ExpectedExperts};

use crate::buffers::Buffers;
use crate::quantized::{BY_ROW, BY_SQUARE, Blocks};
use crate::{Backend, Checked, DTYPES, Fill, Outcome, Storage, Tier};

/// gpt-oss's gate with a limit of 1: `(clamp(up, ±1) + 1) · g · sigmoid(1.702 · g)`, where `g = min(gate, 1)`.
pub const CLAMPED: &str = "input 0;input 1;literal 1.0;literal -1.0;literal 1.702;clamp_max 0 2;clamp_min 1 3;\
                           clamp_max 6 2;add 7 2;mul 5 4;sigmoid 9;mul 5 10;mul 8 11;score_mod 12;";
pub const RELU_SQUARED: &str = "input 0;relu 0;mul 1 1;score_mod 2;";

#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    pub tokens: usize,
    pub top_k: usize,
    /// Experts, hidden and intermediate.
    pub sizes: [usize; 3],
    /// As [`Gate`] parses it.
    pub gate: &'static str,
    pub arrangement: Arrangement,
    pub has_biases: bool,
    /// Whether the weights' last two axes are swapped in memory.
    pub is_transposed: bool,
    /// If the weights are FP8.
    pub blocks: Option<Blocks>,
    /// Of the ids, and of the routing weights.
    pub routing_types: [DType; 2],
    /// The ids are drawn from −`stray` to `experts + stray`.
    pub stray: usize,
    /// Without any, it is a forward pass that saves nothing.
    pub wanted: [bool; 6],
    /// Of all but the weights.
    pub storage: Storage,
}

impl Case {
    pub fn new(name: &str, dtype: DType, [tokens, top_k]: [usize; 2], sizes: [usize; 3]) -> Self {
        Self {
            name: format!("experts/{name}/{dtype}/{tokens}x{top_k}_of_{}x{}x{}", sizes[0], sizes[1], sizes[2]),
            dtype,
            tokens,
            top_k,
            sizes,
            gate: "silu",
            arrangement: Arrangement::Halves,
            has_biases: false,
            is_transposed: false,
            blocks: None,
            routing_types: [DType::I64, DType::F32],
            stray: 0,
            wanted: [true; 6],
            storage: Storage::Dense,
        }
    }

    pub fn like_gpt_oss(self) -> Self {
        Self { gate: CLAMPED, arrangement: Arrangement::Interleaved, has_biases: true, is_transposed: true, ..self }
    }

    pub fn for_inference(self) -> Self {
        Self { wanted: [false; 6], ..self }
    }

    /// A weight, or without a `seed` its gradient.
    fn weight(&self, buffers: &mut Buffers, seed: Option<u64>, mut shape: [usize; 3]) -> Result<View> {
        // Sums of about 1 show the gate's bend.
        let fill = seed.map(|seed| Fill::uniform(seed, 3.0 / (shape[2] as f64).sqrt()));
        shape[1..].rotate_left(self.is_transposed.into());
        let view = buffers.tensor("a weight", self.dtype, &shape, Storage::Dense, fill.as_ref())?;
        Ok(if self.is_transposed { view.transposed() } else { view })
    }

    /// FP8 weights for `problem`, and the same values in its type. Powers of 2 as scales keep those exact.
    fn quantized(&self, buffers: &mut Buffers, problem: Problem) -> Result<[Problem; 2]> {
        let Some(blocks) = self.blocks else { return Ok([problem; 2]) };
        let mut weight = |seed: u64, like: View| -> Result<(Quantized, View)> {
            let (shape, draws) = (like.shape(), Fill::uniform(seed, 16.0));
            let data = Fill::by(move |at| draws.at(at).round());
            let largest = 1.0 / (16 * shape[2].isqrt().next_power_of_two()) as f64;
            let scale = Fill::by(move |at| 4.0 * largest / f64::from(1 << ((at[1] + 2 * at[2] + at[3]) % 3)));
            let mut tensor = |dtype, shape: &[usize], fill: &Fill| {
                buffers.tensor("a weight", dtype, shape, Storage::Dense, Some(fill))
            };
            let scales = tensor(DType::F32, &[shape[0], blocks[0].count(shape[1]), blocks[1].count(shape[2])], &scale)?;
            let quantized = Quantized::new("a weight", &tensor(DType::F8E4M3, shape, &data)?, &scales)?;
            let of_scale = move |at: [usize; 4]| [0, at[1], at[2] >> blocks[0].shift(), at[3] >> blocks[1].shift()];
            Ok((quantized, tensor(self.dtype, shape, &Fill::by(move |at| data.at(at) * scale.at(of_scale(at))))?))
        };
        let ((first, gate_up_weight), (second, down_weight)) =
            (weight(1, problem.gate_up_weight)?, weight(2, problem.down_weight)?);
        let scales = [first, second].map(|it| Some(it.scale));
        Ok([
            Problem { gate_up_weight: first.data, down_weight: second.data, scales, ..problem },
            Problem { gate_up_weight, down_weight, ..problem },
        ])
    }

    fn problem(&self, buffers: &mut Buffers) -> Result<Problem> {
        let Self { dtype, tokens, top_k, sizes: [experts, hidden, intermediate], storage, stray, .. } = *self;
        let width = intermediate * self.arrangement.inputs();
        let weights = [(1, [experts, width, hidden]), (2, [experts, hidden, intermediate])];
        let [gate_up, down] = weights.map(|(seed, shape)| self.weight(buffers, Some(seed), shape));
        let draws = Fill::uniform(3, (experts + 2 * stray) as f64);
        let ids = Fill::by(move |at| draws.at(at).abs().floor() - stray as f64);
        let ids = buffers.tensor("expert_ids", self.routing_types[0], &[tokens, top_k], storage, Some(&ids))?;
        let mut random = |name, seed, dtype, shape: [usize; 2]| {
            buffers.tensor(name, dtype, &shape, storage, Some(&Fill::uniform(seed, 1.0)))
        };
        let x = random("x", 0, dtype, [tokens, hidden])?;
        let routing = random("expert_weights", 4, self.routing_types[1], [tokens, top_k])?;
        let mut bias =
            |seed, columns| self.has_biases.then(|| random("a bias", seed, dtype, [experts, columns])).transpose();
        let problem = Problem {
            gate_up_bias: bias(5, width)?,
            down_bias: bias(6, hidden)?,
            arrangement: self.arrangement,
            ..Problem::new([x, gate_up?, down?, ids, routing], self.gate.parse::<Gate>()?)
        };
        problem.check().map(|()| problem)
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        if self.tokens * self.top_k * self.sizes[1] * self.sizes[2] < 8_000_000 { Tier::Tiny } else { Tier::Large }
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let (buffers, mut outcome) = (&mut Buffers::new(backend), Outcome::default());
        let (problem, trains) = (self.problem(buffers)?, self.wanted.contains(&true));
        let [problem, widened] = self.quantized(buffers, problem)?;
        let mut run = |buffers: &mut Buffers, pass: Pass| -> Result<()> {
            let workspace = buffers.output("the workspace", &problem.workspace_layout(&pass)?, Storage::Dense)?;
            problem.steps(&pass, &workspace)?.iter().try_for_each(|step| buffers.backend.experts(step))?;
            outcome.failures.extend(buffers.collect()?);
            Ok(())
        };
        let out = buffers.output("out", &problem.output_layout()?, self.storage)?;
        let saved = trains.then(|| buffers.output("saved", &problem.saved_layout()?, Storage::Dense)).transpose()?;
        run(buffers, Pass::Forward { out, saved })?;
        let (mut gradients, mut grad) = ([None; 6], None);
        if let Some(saved) = saved {
            let fill = Fill::uniform(7, 1.0);
            let grad = *grad.insert(buffers.tensor("grad", self.dtype, out.shape(), self.storage, Some(&fill))?);
            for (at, input) in problem.inputs().into_array().into_iter().enumerate() {
                let place = |input: View| match input.shape().try_into() {
                    Ok(shape) => self.weight(buffers, None, shape),
                    Err(_) => buffers.output("a gradient", &input, self.storage),
                };
                gradients[at] = input.filter(|_| self.wanted[at]).map(place).transpose()?;
            }
            run(buffers, Pass::Backward { grad, saved, gradients: Tensors::from(gradients) })?;
        }
        let memory = buffers.memory();
        let expected = ExpectedExperts::new(&widened, grad.as_ref(), &memory, Coverage::quick(0))?;
        outcome.note(expected.judge_output(&out, &memory)?);
        for (which, gradient) in gradients.iter().enumerate().filter_map(|(which, it)| Some((which, it.as_ref()?))) {
            outcome.note(expected.judge_gradient(which, gradient, &memory)?);
        }
        Ok(outcome)
    }
}

/// The cases up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let mut cases = random(0, 6);
    for dtype in [DType::Bf16, DType::F32] {
        let case = |name, routing, sizes| Case::new(name, dtype, routing, sizes);
        cases.extend([
            Case { stray: 1, ..case("tiles", [150, 2], [2, 72, 72]) },
            case("decoding", [9, 1], [140, 136, 64]).for_inference(),
            Case { stray: 2, ..case("gemv", [1, 11], [9, 520, 24]).for_inference() },
            Case { is_transposed: false, ..case("gemv", [3, 2], [3, 24, 40]).like_gpt_oss().for_inference() },
            Case { blocks: Some(BY_SQUARE), ..case("gemv_fp8", [2, 3], [4, 144, 144]).for_inference() },
            Case { blocks: Some(BY_ROW), ..case("fp8", [9, 2], [2, 48, 32]).for_inference() },
            Case { stray: 1, ..case("gpt_oss", [21, 2], [3, 40, 24]).like_gpt_oss() },
            Case { gate: RELU_SQUARED, arrangement: Arrangement::Ungated, ..case("ungated", [9, 2], [3, 16, 264]) },
            case("no_tokens", [0, 2], [2, 8, 8]).like_gpt_oss(),
            case("no_choices", [3, 0], [2, 8, 8]),
            Case { stray: 3, ..case("large", [3001, 4], [21, 520, 392]) },
            case("large_gpt_oss", [1001, 4], [9, 360, 360]).like_gpt_oss(),
            case("large_decoding", [5, 8], [64, 1024, 384]).for_inference(),
            Case { blocks: Some(BY_ROW), ..case("large_gemv", [1, 8], [16, 2064, 784]).for_inference() },
            case("large_prefill", [9001, 8], [130, 512, 256]).for_inference(),
        ]);
    }
    cases.push(Case::new("f32_grad", DType::F16, [70, 2], [2, 24, 72]));
    let ungated = Case::new("gemv", DType::F16, [2, 1], [3, 16, 264]).for_inference();
    cases.push(Case { gate: RELU_SQUARED, arrangement: Arrangement::Ungated, ..ungated });
    // The sort takes three chunks.
    cases.push(Case { stray: 2, ..Case::new("chunks", DType::Bf16, [120, 9], [3, 8, 8]).for_inference() });
    cases.into_iter().filter(|case| case.tier() <= tier).collect()
}

/// Small, with any options.
pub fn random(seed: u64, count: usize) -> Vec<Case> {
    let mut random = SmallRng::seed_from_u64(seed);
    let draw = |index: usize| {
        let (dtype, multiple) = (DTYPES[index % 3], [1, 8][index % 2]);
        // Every other one with aligned rows is a decoding step.
        let decodes = index % 4 == 3;
        let routing = if decodes { [8, 12] } else { [40, 3] }.map(|most| random.random_range(1..=most));
        let [hidden, intermediate] = [(); 2].map(|()| random.random_range(1..80usize).next_multiple_of(multiple));
        let sizes = [random.random_range(1..5), hidden, intermediate];
        let gates = [&Activation::ALL.map(Activation::name)[..], &[CLAMPED]].concat();
        Case {
            gate: gates[random.random_range(0..gates.len())],
            arrangement: [Arrangement::Halves, Arrangement::Interleaved][usize::from(random.random_bool(0.3))],
            has_biases: random.random(),
            is_transposed: random.random::<bool>() && !decodes,
            routing_types: [[DType::I32, DType::I64][random.random_range(0..2)], DTYPES[random.random_range(0..3)]],
            stray: random.random_range(0..2),
            wanted: [(); 6].map(|()| random.random_bool(0.7) && !decodes),
            storage: Storage::WRITABLE[random.random_range(0..Storage::WRITABLE.len())],
            ..Case::new(&format!("random_{seed}_{index}"), dtype, routing, sizes)
        }
    };
    (0..count).map(draw).collect()
}
