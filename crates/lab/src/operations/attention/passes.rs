//! Our attention kernels on a workload's tensors.

use undivided::Result;
use undivided::internal;
use undivided::internal::runtime::KeptScratch;
use undivided_core::View;
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, Problem, Saved, mask_blocks};

use super::problem::{Attention, Mode, Operands};
use crate::device::BenchDevice;
use crate::operation;

/// Where a workload's passes write. Those that only the backward pass needs are unused without it.
pub struct Outputs {
    pub out: View,
    pub statistics: u64,
    pub gradients: [View; 3],
    pub prepared_mask: Option<View>,
}

/// A workload in one form, with all of its tensors.
pub struct Passes<'a> {
    pub workload: &'a Attention,
    pub mode: Mode,
    pub operands: Operands,
    pub outputs: Outputs,
}

impl Passes<'_> {
    fn problem(&self) -> Result<Problem> {
        Problem::new(&Call {
            prepared_mask: self.outputs.prepared_mask,
            ..self.workload.call(self.mode, &self.operands)?
        })
    }

    pub fn forward(&self) -> Result<Forward> {
        let (problem, out) = (self.problem()?, self.workload.shaped(self.mode, self.outputs.out)?);
        let statistics = problem.statistics_layout()?.at(self.outputs.statistics);
        Forward::new(problem, &out, None, self.workload.backward.then_some(&statistics))
    }

    pub fn backward(&self) -> Result<Backward> {
        let (problem, shaped) = (self.problem()?, |view| self.workload.shaped(self.mode, view));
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
        Backward::new(problem, &views, self.mode == Mode::Deterministic)
    }
}

/// Does what comes before the timed pass: the mask's table, and a backward pass's forward pass.
pub fn prepare<'a>(
    workload: &'a Attention,
    mode: Mode,
    device: &'a BenchDevice,
    sets: &[Operands],
) -> Result<operation::Call<'a>> {
    let (first, mut scratch) = (sets[0], KeptScratch::default());
    let mut saved = None;
    if workload.backward {
        let statistics = Problem::new(&workload.call(mode, &first)?)?.statistics_layout()?;
        saved = Some([device.allocate(&first.tokens[3], sets.len())?, device.allocate(&statistics, sets.len())?]);
    }
    let mut table = None;
    if let Some(mask) = first.mask.filter(|_| mode == Mode::Mask) {
        let table = table.insert(device.allocate(&mask_blocks::prepared_for(&mask)?, 1)?);
        // SAFETY: the mask is an input and the table is ours, both on the rig's stream.
        unsafe { internal::prepare_mask(&mask, &table.view(0), device.stream(), &mut scratch) }?;
    }
    let sets = sets.to_vec();
    let count = sets.len();
    let passes = move |set: usize, results: &[View]| {
        let (out, statistics) = match &saved {
            Some([out, statistics]) => (out.view(set), statistics.view(set).address),
            None => (results[0], 0),
        };
        let gradients = [0, 1, 2].map(|which| results[which % results.len()]);
        let outputs = Outputs { out, statistics, gradients, prepared_mask: table.as_ref().map(|table| table.view(0)) };
        Passes { workload, mode, operands: sets[set], outputs }
    };
    for set in (0..count).filter(|_| workload.backward) {
        // SAFETY: the inputs outlive this and the outputs are ours, all on the rig's stream. It writes no gradient.
        unsafe { internal::forward(&passes(set, &first.tokens).forward()?, device.stream(), &mut scratch) }?;
    }
    device.synchronize()?;
    // SAFETY: the inputs and the results outlive the call, and all are on the rig's stream.
    Ok(Box::new(move |set, results, scratch| unsafe {
        match workload.backward {
            true => internal::backward(&passes(set, results).backward()?, device.stream(), scratch),
            false => internal::forward(&passes(set, results).forward()?, device.stream(), scratch),
        }
    }))
}
