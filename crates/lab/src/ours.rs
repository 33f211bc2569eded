//! Our own kernels as a contender.

use undivided::internal;
use undivided::internal::runtime::{Graph, KeptScratch};
use undivided::{Error, ErrorKind, Result};
use undivided_core::View;
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, Problem, Saved, mask_blocks};

use crate::Contender;
use crate::inputs::Inputs;
use crate::rig::{Copies, Rig};
use crate::workload::{Form, Operands, Workload};

/// Where a workload's passes write. Those that only the backward pass needs are unused without it.
pub struct Outputs {
    pub out: View,
    pub statistics: u64,
    pub gradients: [View; 3],
    pub mask_blocks: Option<View>,
}

/// A workload in one form, with all of its tensors.
pub struct Passes<'a> {
    pub workload: &'a Workload,
    pub form: Form,
    pub operands: Operands,
    pub outputs: Outputs,
}

impl Passes<'_> {
    fn problem(&self) -> Result<Problem> {
        Problem::new(&Call { mask_blocks: self.outputs.mask_blocks, ..self.workload.call(self.form, &self.operands)? })
    }

    pub fn forward(&self) -> Result<Forward> {
        let (problem, out) = (self.problem()?, self.workload.shaped(self.form, self.outputs.out)?);
        let statistics = problem.statistics_layout()?.at(self.outputs.statistics);
        Forward::new(problem, &out, None, self.workload.backward.then_some(&statistics))
    }

    pub fn backward(&self) -> Result<Backward> {
        let (problem, shaped) = (self.problem()?, |view| self.workload.shaped(self.form, view));
        let [dq, dk, dv] = self.outputs.gradients.map(shaped);
        let views = BackwardViews {
            grad: shaped(self.operands.tokens[3])?,
            out: shaped(self.outputs.out)?,
            saved: Saved::Statistics(problem.statistics_layout()?.at(self.outputs.statistics)),
            grad_lse: None,
            dq: dq?,
            dk: dk?,
            dv: dv?,
            dbias: None,
            dsinks: None,
        };
        Backward::new(problem, &views, self.form == Form::Deterministic)
    }
}

pub struct Ours<'a> {
    rig: &'a Rig,
    /// It is dropped before the memory that it touches.
    graph: Option<Graph>,
    /// One for each set of inputs.
    passes: Vec<Passes<'a>>,
    last: usize,
    scratch: KeptScratch,
    results: Vec<Copies<'a>>,
    _kept: Vec<Copies<'a>>,
}

impl<'a> Ours<'a> {
    /// Does what comes before the timed pass: the mask's table, and a backward pass's forward pass.
    pub fn new(rig: &'a Rig, inputs: &'a Inputs<'a>, form: Form) -> Result<Self> {
        let (workload, first, mut scratch) = (inputs.workload, inputs.operands(0), KeptScratch::default());
        let for_each_set = |layout: &View| rig.allocate(layout, inputs.sets);
        let results = inputs.result_layouts().iter().map(for_each_set).collect::<Result<Vec<_>>>()?;
        let mut kept = Vec::new();
        if workload.backward {
            let statistics = Problem::new(&workload.call(form, &first)?)?.statistics_layout()?;
            kept.extend([for_each_set(&first.tokens[3])?, for_each_set(&statistics)?]);
        }
        let mut mask_blocks = None;
        if let Some(mask) = first.mask.filter(|_| form == Form::Mask) {
            let table = rig.allocate(&mask_blocks::table_for(&mask)?, 1)?;
            // SAFETY: the mask is borrowed and the table is ours, both on the rig's stream.
            unsafe { internal::prepare_mask(&mask, mask_blocks.insert(table.view(0)), rig.stream(), &mut scratch) }?;
            kept.push(table);
        }
        let passes = |set| {
            let out = if workload.backward { &kept[0] } else { &results[0] }.view(set);
            let statistics = if workload.backward { kept[1].view(set).address } else { 0 };
            let gradients = [0, 1, 2].map(|which| results[which % results.len()].view(set));
            let outputs = Outputs { out, statistics, gradients, mask_blocks };
            Passes { workload, form, operands: inputs.operands(set), outputs }
        };
        let passes: Vec<_> = (0..inputs.sets).map(passes).collect();
        for passes in passes.iter().filter(|_| workload.backward) {
            // SAFETY: the inputs are borrowed and the outputs are ours, all on the rig's stream.
            unsafe { internal::forward(&passes.forward()?, rig.stream(), &mut scratch) }?;
        }
        Ok(Self { rig, graph: None, passes, last: 0, scratch, results, _kept: kept })
    }
}

fn no_graph() -> Error {
    Error::new(ErrorKind::Unsupported, "there is no CUDA graph")
}

// SAFETY: the results are the contiguous tensors that `new` allocated.
unsafe impl Contender for Ours<'_> {
    fn run(&mut self, calls: usize) -> Result<()> {
        for set in (0..self.passes.len()).cycle().take(calls) {
            let (passes, stream) = (&self.passes[set], self.rig.stream());
            // SAFETY: the inputs are borrowed and the outputs are ours, all on the rig's stream.
            unsafe {
                match passes.workload.backward {
                    true => internal::backward(&passes.backward()?, stream, &mut self.scratch)?,
                    false => internal::forward(&passes.forward()?, stream, &mut self.scratch)?,
                }
            }
            self.last = set;
        }
        Ok(())
    }

    fn capture(&mut self, calls: usize) -> Result<()> {
        self.graph = Some(self.rig.gpu().ok_or_else(no_graph)?.capture(|| self.run(calls))?);
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        let (graph, stream) = self.graph.as_mut().zip(self.rig.gpu()).ok_or_else(no_graph)?;
        // SAFETY: it touches only what `self` owns or borrows.
        unsafe { graph.launch(stream) }
    }

    fn poison(&mut self) -> Result<()> {
        self.results.iter_mut().try_for_each(Copies::poison)
    }

    fn results(&mut self) -> Result<Vec<u64>> {
        Ok(self.results.iter().map(|copies| copies.view(self.last).address).collect())
    }
}
