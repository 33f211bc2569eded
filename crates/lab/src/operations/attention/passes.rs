//! Calls our attention on a workload's tensors.

use undivided::internal::runtime::KeptScratch;
use undivided::raw::{self, BackwardInputs, Outputs, Preallocated, Saved};
use undivided::{Gradients, Result};
use undivided_core::attention::{Problem, mask_blocks};

use super::problem::{Attention, Mode, Operands};
use crate::device::BenchDevice;
use crate::operation::Call;

/// Does the untimed set-up, which prepares the mask and runs the forward pass that a backward pass needs.
pub fn prepare<'a>(
    workload: &'a Attention,
    mode: Mode,
    device: &'a BenchDevice,
    sets: Vec<Operands>,
) -> Result<Call<'a>> {
    let mut scratch = KeptScratch::default();
    let set_up = &mut Preallocated { stream: device.stream(), scratch: &mut scratch, thread_pool: device.thread_pool };
    let mut prepared = None;
    if let Some(mask) = sets[0].mask.filter(|_| mode == Mode::Mask) {
        let prepared = prepared.insert(device.allocate(&mask_blocks::prepared_for(&mask)?, 1)?);
        // SAFETY: the mask is an input and the result is ours, both on the lab's stream.
        unsafe { raw::prepare_mask(set_up, &mask, prepared.view(0)) }?;
    }
    let calls = sets.iter().map(|operands| workload.call(mode, operands)).collect::<Result<Vec<_>>>()?;
    let call = move |set: usize| raw::Call { prepared_mask: prepared.as_ref().map(|mask| mask.view(0)), ..calls[set] };
    let shaped = move |view| workload.shaped(mode, view);
    if !workload.backward {
        device.synchronize()?;
        return Ok(Box::new(move |caller, set, results| {
            let outputs = Outputs { out: shaped(results[0])?, lse: None, statistics: None };
            // SAFETY: the contract of `Call`.
            unsafe { raw::attention(caller, &call(set), outputs) }.map(drop)
        }));
    }

    let out = device.allocate(&shaped(sets[0].grad)?, sets.len())?;
    let statistics = device.allocate(&Problem::new(&call(0))?.statistics_layout()?, sets.len())?;
    for set in 0..sets.len() {
        let outputs = Outputs { out: out.view(set), lse: None, statistics: Some(statistics.view(set)) };
        // SAFETY: the inputs outlive this call and the results are ours, all on the lab's stream.
        unsafe { raw::attention(set_up, &call(set), outputs) }?;
    }
    device.synchronize()?;
    Ok(Box::new(move |caller, set, results| {
        let inputs = BackwardInputs {
            grad: shaped(sets[set].grad)?,
            grad_lse: None,
            out: out.view(set),
            saved: Saved::Statistics(statistics.view(set)),
            deterministic: mode == Mode::Deterministic,
        };
        let gradients = Gradients::new(shaped(results[0])?, shaped(results[1])?, shaped(results[2])?);
        // SAFETY: the contract of `Call`. This closure owns the forward pass's results.
        unsafe { raw::attention_backward(caller, &call(set), &inputs, gradients) }.map(drop)
    }))
}
