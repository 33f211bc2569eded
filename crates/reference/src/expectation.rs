//! What a pass should give.

use std::fmt;

use rayon::prelude::*;

use crate::inputs::Inputs;
use crate::rows::{self, Grads, RowsByOutput};
use crate::{CachedRows, Coverage, Expected, Memory, sampling};
use undivided_core::attention::{Backward, CachedProblem, Problem};
use undivided_core::{Result, View};

/// A tensor that a pass writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Out,
    Lse,
    Dq,
    Dk,
    Dv,
    Dbias,
    Dsinks,
    /// Of the captured tensor with this index. It is contiguous.
    Dcaptured(usize),
}

impl Output {
    /// This tensor in the caller's order, as the four axes that its rows are known by.
    pub fn in_row_order(self, problem: &Problem, view: &View) -> View {
        match self {
            Self::Out | Self::Dq | Self::Dk | Self::Dv => problem.in_token_order(view),
            Self::Lse => view.broadcastable::<3>().rearranged([Some(0), Some(2), Some(1), None]),
            Self::Dbias => view.broadcastable::<4>(),
            Self::Dsinks => view.rearranged([None, None, Some(0), None]),
            Self::Dcaptured(_) => {
                View::contiguous("", view.address, view.dtype, &[1, 1, 1, view.elements()]).expect("it is as large")
            }
        }
    }

    /// Where an element is, in words.
    pub fn place(self, [first, second, third, last]: [usize; 4]) -> String {
        match self {
            Self::Lse => format!("batch {first}, token {second}, head {third}"),
            Self::Dbias => format!("batch {first}, head {second}, query {third}, key {last}"),
            Self::Dsinks => format!("head {third}"),
            Self::Dcaptured(_) => format!("element {last}"),
            _ => format!("batch {first}, token {second}, head {third}, dim {last}"),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a backward pass is given and asked for. The views are in the caller's order.
#[derive(Clone, Copy, Debug)]
pub struct Upstream {
    pub grad: View,
    pub grad_lse: Option<View>,
    pub dbias: bool,
    pub dsinks: bool,
}

/// The right results of one pass.
pub struct Expectation {
    /// Out and the LSE; or dq, dk, dv and the other gradients that were asked for.
    pub tensors: Vec<Expected>,
}

impl Expectation {
    /// `memory` holds the problem's inputs.
    pub fn forward(problem: &Problem, memory: &Memory, coverage: Coverage) -> Result<Self> {
        Self::new(Inputs::new(problem, memory)?, memory, coverage, None, &[Output::Out, Output::Lse])
    }

    /// Like [`Self::forward`]. `memory` may be from before the append or after it.
    pub fn cached(problem: &CachedProblem, memory: &Memory, coverage: Coverage) -> Result<Self> {
        let mut inputs = Inputs::new(&problem.attention, memory)?;
        inputs.cached = Some(CachedRows::new(problem, memory)?);
        Self::new(inputs, memory, coverage, None, &[Output::Out, Output::Lse])
    }

    /// The gradients of a bias and of sinks are sums over rows, so asking for one makes the coverage whole.
    pub fn backward(problem: &Problem, upstream: &Upstream, memory: &Memory, coverage: Coverage) -> Result<Self> {
        Self::with_captured(problem, upstream, None, memory, coverage)
    }

    /// Also the gradients that `pass` wants of captured tensors, which are sums over rows too.
    pub fn with_captured(
        problem: &Problem,
        upstream: &Upstream,
        pass: Option<&Backward>,
        memory: &Memory,
        coverage: Coverage,
    ) -> Result<Self> {
        let grads = Grads {
            loads: pass.and_then(|pass| pass.captured.loads).map_or(&[], |loads| loads.0),
            grad: memory.reader(&problem.in_token_order(&upstream.grad))?,
            grad_lse: upstream.grad_lse.map(|view| memory.reader(&view.broadcastable::<3>())).transpose()?,
            dbias: upstream.dbias,
        };
        let mut outputs = vec![Output::Dq, Output::Dk, Output::Dv];
        outputs.extend(upstream.dbias.then_some(Output::Dbias));
        outputs.extend(upstream.dsinks.then_some(Output::Dsinks));
        outputs.extend(pass.iter().flat_map(|pass| pass.captured_gradients()).map(|it| Output::Dcaptured(it.0)));
        let coverage = if outputs.len() > 3 { Coverage::All } else { coverage };
        Self::new(Inputs::new(problem, memory)?, memory, coverage, Some(&grads), &outputs)
    }

    fn new(
        inputs: Inputs,
        memory: &Memory,
        coverage: Coverage,
        grads: Option<&Grads>,
        outputs: &[Output],
    ) -> Result<Self> {
        let problem = inputs.problem;
        let sequences = match &inputs.cached {
            Some(cached) => cached.sequences.iter().map(|located| located.sequence).collect(),
            None => problem.list_sequences(|view| memory.integers(view))?,
        };
        let (jobs, sampled) = sampling::jobs(problem, &sequences, coverage, grads.is_some());
        let parts: Vec<_> = jobs.par_iter().map(|job| rows::run(&inputs, job, grads)).collect();
        let mut all = parts.into_iter().fold(RowsByOutput::default(), RowsByOutput::merged);
        let expected = |&output: &Output| {
            let rows = all.0.remove(&output).unwrap_or_default();
            Expected { output, problem: *problem, rows, sampled }
        };
        Ok(Self { tensors: outputs.iter().map(expected).collect() })
    }
}
