//! The steps of a [`Problem`], which any path runs in order.
//!
//! Forward: sort, the first GEMM on gathered tokens, the gate, the second GEMM, and each token's weighted sum. The
//! backward pass sorts again, and recomputes the gate from the saved pre-activations. No step adds atomically.

use super::{Arrangement, Gate, Problem, Tensors};
use crate::check::ensure_like;
use crate::matmul::{Captured, GatedGemm, Gemm, GroupedProblem};
use crate::quantized::{self, BLOCK, Block, Operand, Quantize, Quantized};
use crate::{DType, Result, View, ensure};

/// The parts of the workspace start on cache lines.
const LINE_BYTES: usize = 128;
/// With more, experts serve several tokens, whose rows a GEMM takes together.
const FEW_TOKENS: usize = 8;

/// A stable sort of the pairs by expert. Those with no expert come last.
#[derive(Clone, Copy, Debug)]
pub struct Sort {
    /// (tokens, top_k), of int32 or int64.
    pub ids: View,
    /// The results are dense int32. (experts): where each one's rows end.
    pub offsets: View,
    /// (pairs): each row's token.
    pub tokens: View,
    /// (pairs): each pair's row, or −1 if it has no expert.
    pub rows: View,
}

/// The gate on each row that has an expert. All matrices but those of the tokens are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct GatePass {
    pub gate: Gate,
    pub arrangement: Arrangement,
    /// As in [`Sort`].
    pub rows: View,
    /// (pairs, width).
    pub pre_activations: View,
    /// (pairs, intermediate): gets the gate's value, and backward that times the row's weight.
    pub hidden: View,
    pub backward: Option<GateBackward>,
}

#[derive(Clone, Copy, Debug)]
pub struct GateBackward {
    /// (pairs, intermediate): the gradient of the gate's value for a weight of 1. It may be `hidden` itself.
    pub grad: View,
    /// (tokens, top_k).
    pub weights: View,
    /// (pairs, 1) of f32: what the second GEMM's bias adds to the gradient of each row's weight.
    pub through_bias: Option<View>,
    pub dweights: Option<View>,
    /// (pairs, width): gets the gradient of the pre-activations.
    pub gradient: View,
    /// (pairs, 2): gets each row's weight and a 1, with which GEMMs sum the biases' gradients.
    pub factors: Option<View>,
}

/// Each token's sum of its pairs' rows, in f32 and in the order of its choices.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// As in [`Sort`].
    pub rows: View,
    pub top_k: usize,
    /// (tokens, top_k). Without them, each is 1.
    pub weights: Option<View>,
    /// (pairs, hidden), contiguous.
    pub terms: View,
    /// (tokens, hidden).
    pub out: View,
}

/// A whole forward pass that saves nothing. A path may run it as two GEMVs for each pair, with no sort.
#[derive(Clone, Debug)]
pub struct FewTokens {
    pub problem: Problem,
    /// (pairs, intermediate), contiguous: for the gate's results.
    pub hidden: View,
    pub out: View,
    /// What it runs otherwise.
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub enum Step {
    FewTokens(Box<FewTokens>),
    Sort(Box<Sort>),
    Quantize(Box<quantized::Pass>),
    Gemm(Box<Gemm>),
    Gated(Box<GatedGemm>),
    Gate(Box<GatePass>),
    Combine(Box<Combine>),
}

/// Hands out contiguous parts of the workspace.
struct Workspace {
    start: u64,
    bytes: usize,
}

impl Workspace {
    fn take(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let view = View::contiguous("the workspace", self.start + self.bytes as u64, dtype, shape)?;
        self.bytes += view.dense_bytes().next_multiple_of(LINE_BYTES);
        Ok(view)
    }

    /// With a scale for each 128 elements of a row.
    fn take_quantized(&mut self, like: &View) -> Result<Quantized> {
        let [data, scale] = Quantize::layouts(like, [Block::One, Block::Of128], false)?;
        Quantized::new("the workspace", &self.take(data.dtype, data.shape())?, &self.take(scale.dtype, scale.shape())?)
    }
}

/// `x`, or if there is a place for that, the result of a new step that quantizes it.
fn operand(x: &View, place: Option<Quantized>, steps: &mut Vec<Step>) -> Result<Operand> {
    let Some(place) = place else { return Ok(x.into()) };
    steps.push(Step::Quantize(Box::new(quantized::Pass::Quantize(Quantize::new(x, [Some(place), None])?))));
    Ok(place.into())
}

fn gemm(mut problem: GroupedProblem, out: &View) -> Result<Step> {
    problem.whole.out_dtype = out.dtype;
    Ok(Step::Gemm(Box::new(problem.with_results(out, None)?)))
}

impl Sort {
    /// A GEMM of the sorted rows. The operand that is `gathered` has a row for each token instead.
    fn product(&self, a: View, b: View, gathered: Option<usize>) -> Result<GroupedProblem> {
        self.scaled_product([&a, &b].map(Operand::from), gathered)
    }

    fn scaled_product(&self, operands: [Operand; 2], gathered: Option<usize>) -> Result<GroupedProblem> {
        GroupedProblem::trusted(operands, &self.offsets, gathered.map(|operand| (operand, self.tokens)))
    }
}

/// A pass, with the places of its results.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call has one")]
pub enum Pass {
    Forward {
        out: View,
        /// Of [`Problem::saved_layout`], if a backward pass will follow. Rows with no expert are not written.
        saved: Option<View>,
    },
    Backward {
        /// Of the output.
        grad: View,
        saved: View,
        /// Those that are wanted.
        gradients: Tensors<Option<View>>,
    },
}

/// The parts of the workspace that a pass needs.
#[derive(Clone, Copy)]
struct Parts {
    sort: Sort,
    /// (pairs, width): the pre-activations if none are saved, or their gradient.
    wide: Option<View>,
    /// (pairs, intermediate).
    hidden: View,
    /// (pairs, hidden): the terms of the output, or of dx.
    terms: Option<View>,
    /// In place of `hidden`, for [`GateBackward::grad`]. Until it is weighted, a scaled loss's may overflow f16.
    f32_grad: Option<View>,
    through_bias: Option<View>,
    factors: Option<View>,
    /// For `x` and `hidden`.
    quantized: [Option<Quantized>; 2],
    bytes: usize,
}

impl Problem {
    fn parts(&self, pass: &Pass, address: u64) -> Result<Parts> {
        let (pairs, dtype) = (self.pairs(), self.x.dtype);
        let mut workspace = Workspace { start: address.next_multiple_of(LINE_BYTES as u64), bytes: 0 };
        let [offsets, tokens, rows] = [self.experts(), pairs, pairs].map(|count| workspace.take(DType::I32, &[count]));
        let sort = Sort { ids: self.expert_ids, offsets: offsets?, tokens: tokens?, rows: rows? };
        let hidden = workspace.take(dtype, &[pairs, self.intermediate()])?;
        let [wide, terms, f32_grad, through_bias, factors] = match pass {
            Pass::Forward { saved, .. } => [saved.is_none(), true, false, false, false],
            Pass::Backward { gradients, .. } => [
                true,
                gradients.x.is_some(),
                dtype == DType::F16,
                gradients.expert_weights.and(self.down_bias).is_some(),
                gradients.gate_up_bias.or(gradients.down_bias).is_some(),
            ],
        };
        let [of_x, of_hidden] = [self.x, hidden].map(|like| self.is_fp8.then(|| workspace.take_quantized(&like)));
        let mut take =
            |needs: bool, dtype, columns| needs.then(|| workspace.take(dtype, &[pairs, columns])).transpose();
        Ok(Parts {
            sort,
            wide: take(wide, dtype, self.width())?,
            hidden,
            terms: take(terms, dtype, self.x.shape()[1])?,
            f32_grad: take(f32_grad, DType::F32, self.intermediate())?,
            through_bias: take(through_bias, DType::F32, 1)?,
            factors: take(factors, dtype, 2)?,
            quantized: [of_x.transpose()?, of_hidden.transpose()?],
            bytes: workspace.bytes + LINE_BYTES,
        })
    }

    pub fn workspace_layout(&self, pass: &Pass) -> Result<View> {
        View::contiguous("the workspace", 0, DType::F32, &[self.parts(pass, 0)?.bytes / DType::F32.bytes()])
    }

    /// `workspace` is of [`Self::workspace_layout`].
    pub fn steps(&self, pass: &Pass, workspace: &View) -> Result<Vec<Step>> {
        self.check_results(pass)?;
        ensure_like("the workspace", workspace, &self.workspace_layout(pass)?)?;
        let parts = self.parts(pass, workspace.address)?;
        let mut steps = vec![Step::Sort(Box::new(parts.sort))];
        match pass {
            Pass::Forward { out, saved } => self.forward(&parts, *out, *saved, &mut steps)?,
            Pass::Backward { grad, saved, gradients } => self.backward(&parts, *grad, *saved, gradients, &mut steps)?,
        }
        Ok(match *pass {
            Pass::Forward { out, saved: None } if self.tokens() <= FEW_TOKENS && self.pairs() > 0 => {
                vec![Step::FewTokens(Box::new(FewTokens { problem: *self, hidden: parts.hidden, out, steps }))]
            }
            _ => steps,
        })
    }

    fn check_results(&self, pass: &Pass) -> Result<()> {
        let check_saved = |saved: &View| {
            let layout = self.saved_layout()?;
            ensure_like("the pre-activations", saved, &layout)?;
            let is_dense =
                saved.elements() == 0 || saved.broadcastable::<2>() == layout.at(saved.address).broadcastable::<2>();
            ensure!(is_dense, Value, "expected contiguous pre-activations, got strides {:?}", saved.strides());
            Ok(())
        };
        match pass {
            Pass::Forward { out, saved } => {
                ensure_like("out", out, &self.output_layout()?)?;
                let inputs = self.inputs().into_array();
                let named =
                    Tensors::<()>::NAMES.into_iter().zip(&inputs).filter_map(|(name, it)| Some((name, it.as_ref()?)));
                let named = named.chain([("expert_ids", &self.expert_ids)]);
                out.footprint().ensure_writable_beside(named.map(|(name, view)| (name, view.footprint())))?;
                saved.as_ref().map_or(Ok(()), check_saved)
            }
            Pass::Backward { grad, saved, gradients } => {
                let is_plain = self.scales.iter().all(Option::is_none);
                ensure!(is_plain, Unsupported, "expected weights of a float type for gradients, got a Quantized");
                ensure_like("grad", grad, &self.output_layout()?)?;
                let wanted =
                    Tensors::<()>::NAMES.into_iter().zip(gradients.into_array()).zip(self.inputs().into_array());
                for ((name, gradient), input) in wanted {
                    ensure!(gradient.is_none() || input.is_some(), Value, "expected {name} for its gradient, got none");
                    gradient.zip(input).map_or(Ok(()), |(gradient, input)| ensure_like(name, &gradient, &input))?;
                }
                check_saved(saved)
            }
        }
    }

    fn gate_pass(&self, parts: &Parts, pre_activations: View, backward: Option<GateBackward>) -> Step {
        let (Self { gate, arrangement, .. }, Parts { sort, hidden, .. }) = (*self, *parts);
        Step::Gate(Box::new(GatePass { gate, arrangement, rows: sort.rows, pre_activations, hidden, backward }))
    }

    fn combine(&self, parts: &Parts, terms: View, weights: Option<View>, out: View) -> Step {
        let top_k = self.expert_ids.shape()[1];
        Step::Combine(Box::new(Combine { rows: parts.sort.rows, top_k, weights, terms, out }))
    }

    fn forward(&self, parts: &Parts, out: View, saved: Option<View>, steps: &mut Vec<Step>) -> Result<()> {
        let (Parts { sort, hidden, .. }, columns) = (parts, self.intermediate());
        let (pre_activations, terms) = saved.or(parts.wide).zip(parts.terms).expect("a forward pass has both");
        let [first_weight, second_weight] = [(self.gate_up_weight, self.scales[0]), (self.down_weight, self.scales[1])]
            .map(|(data, scale)| Operand { data, scale });
        let product = |operands, gathered, bias: Option<View>| {
            let problem = sort.scaled_product(operands, gathered)?;
            GroupedProblem { whole: problem.whole.giving(Some(self.x.dtype))?, ..problem }.with_bias(bias.as_ref())
        };
        let x = operand(&self.x, parts.quantized[0], steps)?;
        let project = |first: usize, count: usize| {
            let bias = self.gate_up_bias.map(|bias| bias.slice(1, first..first + count)).transpose()?;
            product([x, first_weight.slice(1, first..first + count)?.transposed()], Some(0), bias)
        };
        let cuts_block =
            self.scales[0].is_some_and(|it| it.blocks[0] == Block::Of128) && !columns.is_multiple_of(BLOCK);
        let has_halves = self.arrangement == Arrangement::Halves && !cuts_block;
        match self.gate.activation.filter(|_| has_halves && self.pairs() > 0) {
            Some(activation) => {
                let [gate, kept] = [0, columns].map(|first| pre_activations.slice(1, first..first + columns));
                let (gate, kept, mut up) = (gate?, kept?, project(columns, columns)?);
                up.whole.epilogue.activation = Some(activation);
                up.whole = up.whole.capturing(Captured::Gate, Some(&gate))?;
                let up = up.with_results(hidden, saved.and(Some(&kept)))?;
                let gate = project(0, columns)?.with_results(&gate, None)?;
                steps.push(Step::Gated(Box::new(GatedGemm { gate, up })));
            }
            None => {
                steps.push(gemm(project(0, self.width())?, &pre_activations)?);
                steps.push(self.gate_pass(parts, pre_activations, None));
            }
        }
        let hidden = operand(hidden, parts.quantized[1], steps)?;
        let down = product([hidden, second_weight.transposed()], None, self.down_bias)?;
        steps.extend([gemm(down, &terms)?, self.combine(parts, terms, Some(self.expert_weights), out)]);
        Ok(())
    }

    fn backward(
        &self,
        parts: &Parts,
        grad: View,
        saved: View,
        wanted: &Tensors<Option<View>>,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let (&Parts { sort, hidden, through_bias, factors, .. }, weights) = (parts, self.expert_weights);
        let (gradient, of_hidden) = (parts.wide.expect("a backward pass has it"), parts.f32_grad.unwrap_or(hidden));
        steps.push(gemm(sort.product(grad, self.down_weight, Some(0))?, &of_hidden)?);
        if let Some((out, bias)) = through_bias.zip(self.down_bias) {
            steps.push(gemm(sort.product(grad, bias.rearranged([Some(0), Some(1), None]), Some(0))?, &out)?);
        }
        let backward =
            GateBackward { grad: of_hidden, weights, through_bias, dweights: wanted.expert_weights, gradient, factors };
        steps.push(self.gate_pass(parts, saved, Some(backward)));
        let factor = |column| factors.map(|factors| factors.slice(1, column..column + 1)).transpose();
        let as_matrices = |bias: Option<View>| bias.map(|bias| bias.rearranged([Some(0), None, Some(1)]));
        let sums = [
            (Some(grad), hidden, Some(0), wanted.down_weight),
            (Some(gradient), self.x, Some(1), wanted.gate_up_weight),
            (factor(0)?, grad, Some(1), as_matrices(wanted.down_bias)),
            (factor(1)?, gradient, None, as_matrices(wanted.gate_up_bias)),
        ];
        for (a, b, gathered, out) in sums {
            if let Some((a, out)) = a.zip(out) {
                steps.push(gemm(sort.product(a.transposed(), b, gathered)?, &out)?);
            }
        }
        if let Some((terms, dx)) = parts.terms.zip(wanted.x) {
            steps.push(gemm(sort.product(gradient, self.gate_up_weight, None)?, &terms)?);
            steps.push(self.combine(parts, terms, None, dx));
        }
        Ok(())
    }
}
