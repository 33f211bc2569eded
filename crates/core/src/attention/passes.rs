//! A problem together with the tensors that one pass reads and writes.

use super::Problem;
use super::functions::MAX_TENSORS;
use super::score_mod::LoadGradients;
use crate::check::{ensure_float, ensure_like};
use crate::{DType, Error, ErrorKind, Result, View, ensure};

/// Layouts at address 0, in the caller's order, for whoever allocates the results.
impl Problem {
    /// Dense, in q's stride order.
    pub fn output_layout(&self) -> View {
        self.in_callers_order(&self.q).dense_like(self.sizes.value_dim)
    }

    /// For dq, dk and dv: dense, each in its input's stride order.
    pub fn gradient_layouts(&self) -> [View; 3] {
        [self.q, self.k, self.v].map(|input| self.in_callers_order(&input).dense_like(input.shape()[3]))
    }

    /// Contiguous, with the type and the shape of captured tensor `index`.
    pub fn captured_gradient_layout(&self, index: usize) -> Result<View> {
        let name = "a captured tensor that gets a gradient";
        let tensor = self.functions.as_ref().and_then(|functions| functions.tensors().nth(index));
        let missing = || Error::new(ErrorKind::Value, format!("expected {name} for each gradient, got none"));
        let tensor = tensor.ok_or_else(missing)?;
        ensure_float(name, tensor)?;
        let count = tensor.elements();
        ensure!(count < 1 << 31, Unsupported, "expected {name} to have under 2^31 elements, got {count}");
        View::contiguous(name, 0, tensor.dtype, tensor.shape())
    }

    /// Contiguous f32 (batch, heads, queries), or (heads, tokens) for packed sequences.
    pub fn lse_layout(&self) -> Result<View> {
        let shape = [self.sizes.batch, self.sizes.heads, self.sizes.queries];
        View::contiguous("lse", 0, DType::F32, &shape[usize::from(self.is_packed())..])
    }

    /// The LSE's layout with one more axis of 2: each row's maximum and the log of its row sum, in units that
    /// the path chooses.
    pub fn statistics_layout(&self) -> Result<View> {
        let shape = [self.sizes.batch, self.sizes.heads, self.sizes.queries, 2];
        View::contiguous("statistics", 0, DType::F32, &shape[usize::from(self.is_packed())..])
    }
}

fn contiguous_address(name: &str, view: &View, layout: &View) -> Result<u64> {
    ensure_like(name, view, layout)?;
    let same =
        (0..view.shape().len()).all(|axis| view.shape()[axis] < 2 || view.strides()[axis] == layout.strides()[axis]);
    ensure!(same || view.elements() == 0, Value, "expected {name} to be contiguous, got strides {:?}", view.strides());
    Ok(view.address)
}

/// The forward pass. It writes every element of its outputs.
#[derive(Clone, Copy, Debug)]
pub struct Forward {
    pub problem: Problem,
    /// (batch, tokens, heads, value dim), with any strides that don't overlap.
    pub out: View,
    /// The address of a [`Problem::lse_layout`].
    pub lse: Option<u64>,
    /// The address of a [`Problem::statistics_layout`].
    pub statistics: Option<u64>,
}

impl Forward {
    /// The views are in the caller's order.
    pub fn new(problem: Problem, out: &View, lse: Option<&View>, statistics: Option<&View>) -> Result<Self> {
        ensure_like("out", out, &problem.output_layout())?;
        let lse = lse.map(|lse| contiguous_address("lse", lse, &problem.lse_layout()?)).transpose()?;
        let statistics = statistics.map(|view| contiguous_address("statistics", view, &problem.statistics_layout()?));
        Ok(Self { out: problem.in_token_order(out), lse, statistics: statistics.transpose()?, problem })
    }
}

/// What the backward pass knows of each row's softmax.
#[derive(Clone, Copy, Debug)]
pub enum Saved {
    /// As the same path's forward pass wrote them.
    Statistics(View),
    /// With any strides. One f32 loses the row's sum where scores are huge.
    Lse(View),
}

/// The tensors of the backward pass, beside the problem's own. All may have any strides, save the statistics.
#[derive(Clone, Copy, Debug)]
pub struct BackwardViews {
    pub grad: View,
    pub out: View,
    pub saved: Saved,
    pub grad_lse: Option<View>,
    pub dq: View,
    pub dk: View,
    pub dv: View,
    /// In the bias's own type and shape, summed over the axes that it broadcasts.
    pub dbias: Option<View>,
    /// In the sinks' own type.
    pub dsinks: Option<View>,
}

/// The gradients of the tensors that a score function captures.
#[derive(Clone, Copy, Debug)]
pub struct CapturedGradients {
    /// For each tensor that gets one, the address of a contiguous tensor like it.
    addresses: [Option<u64>; MAX_TENSORS],
    /// What adds to them. `None` if the scores depend on none.
    pub loads: Option<LoadGradients>,
}

/// The backward pass. It writes every element of its gradients.
#[derive(Clone, Copy, Debug)]
pub struct Backward {
    pub problem: Problem,
    /// Ordered like the problem's views; `grad_lse` and a saved LSE are (batch, heads, queries).
    pub views: BackwardViews,
    pub captured: CapturedGradients,
    /// The same bits on every run.
    pub deterministic: bool,
}

impl Backward {
    /// The views are in the caller's order.
    pub fn new(problem: Problem, given: &BackwardViews, deterministic: bool) -> Result<Self> {
        let tokens =
            |name, view: &View, layout: &View| ensure_like(name, view, layout).map(|()| problem.in_token_order(view));
        let rows =
            |name, view: &View| ensure_like(name, view, &problem.lse_layout()?).map(|()| view.broadcastable::<3>());
        let gradient_of = |name: &str, gradient: View, input: Option<View>| {
            ensure!(input.is_some(), Value, "expected {name} in a call that asks for its gradient, got none");
            input.map_or(Ok(()), |input| ensure_like(&format!("the gradient of {name}"), &gradient, &input))?;
            Ok(gradient)
        };
        let (output, [dq, dk, dv]) = (problem.output_layout(), problem.gradient_layouts());
        let views = BackwardViews {
            grad: tokens("grad", &given.grad, &output)?,
            out: tokens("out", &given.out, &output)?,
            saved: match given.saved {
                Saved::Statistics(view) => {
                    contiguous_address("statistics", &view, &problem.statistics_layout()?)?;
                    Saved::Statistics(view.broadcastable::<4>())
                }
                Saved::Lse(view) => Saved::Lse(rows("lse", &view)?),
            },
            grad_lse: given.grad_lse.map(|view| rows("grad_lse", &view)).transpose()?,
            dq: tokens("dq", &given.dq, &dq)?,
            dk: tokens("dk", &given.dk, &dk)?,
            dv: tokens("dv", &given.dv, &dv)?,
            dbias: given.dbias.map(|view| gradient_of("bias", view.broadcastable::<4>(), problem.bias)).transpose()?,
            dsinks: given.dsinks.map(|view| gradient_of("sinks", view, problem.sinks)).transpose()?,
        };
        let captured = CapturedGradients { addresses: [None; MAX_TENSORS], loads: None };
        Ok(Self { problem, views, captured, deterministic })
    }

    /// Also writes `gradients`, which are contiguous: one for each [learned](super::Functions::learned) tensor.
    pub fn add_captured_gradients(&mut self, gradients: &[View]) -> Result<()> {
        let learned: Vec<_> = self.problem.functions.iter().flat_map(|functions| functions.learned()).collect();
        let (count, got) = (learned.len(), gradients.len());
        ensure!(got == count, Value, "expected the gradients of {count} captured tensors, got {got}");
        for (index, gradient) in learned.into_iter().zip(gradients) {
            let (name, layout) = ("the gradient of a captured tensor", self.problem.captured_gradient_layout(index)?);
            self.captured.addresses[index] = Some(contiguous_address(name, gradient, &layout)?);
        }
        let wanted = self.problem.functions.as_ref().map_or(0, |functions| functions.learned);
        self.captured.loads = if wanted == 0 { None } else { self.problem.load_gradients(wanted)? };
        Ok(())
    }

    /// Each wanted gradient with its tensor's index, as one axis.
    pub fn captured_gradients(&self) -> impl Iterator<Item = (usize, View)> {
        let tensors = self.problem.functions.iter().flat_map(|functions| functions.tensors());
        tensors.zip(self.captured.addresses).enumerate().filter_map(|(index, (tensor, address))| {
            let flat = View::contiguous("a captured tensor", address?, tensor.dtype, &[tensor.elements()]);
            Some((index, flat.expect("it is no larger than a checked view")))
        })
    }
}
