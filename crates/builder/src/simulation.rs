//! An operation on the simulator, with copies of the host's tensors.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use undivided_core::allocation::reserve;
use undivided_core::{DType, Error, ErrorKind, Result, View, ensure};
use undivided_sim::{POISON, Settings, Simulator};

use crate::Plan;
use crate::plan::{Allocate, Given, Operation};

const HOPPER: (u32, u32) = (9, 0);
/// In bytes.
const WIDEST_ACCESS: usize = 16;

/// The bytes from a tensor's first element in memory to its last, and where index zero lies among them.
///
/// # Safety
/// The view must be of the host's memory, which is there for `'a`.
unsafe fn span<'a>(view: &View) -> (&'a [u8], u64) {
    if view.elements() == 0 {
        return (&[], 0);
    }
    let span = view.span();
    let start = ptr::with_exposed_provenance(span.start as usize);
    // SAFETY: a tensor's elements lie in one allocation.
    (unsafe { slice::from_raw_parts(start, (span.end - span.start) as usize) }, view.address - span.start)
}

/// # Safety
/// The tensors, and what `allocate` gives, must be the host's memory.
pub(crate) unsafe fn simulate(
    operation: &Operation,
    mut given: Given,
    settings: Settings,
    allocate: Allocate,
) -> Result<()> {
    let (mut simulator, mut inputs, mut outputs) = (Simulator::new(settings), Vec::new(), Vec::new());
    for (position, (keyword, view)) in given.tensors.iter_mut().enumerate() {
        let name = keyword.clone().unwrap_or_else(|| format!("input {position}"));
        // SAFETY: the caller vouches for the view.
        let (bytes, offset) = unsafe { span(view) };
        // A view that is misaligned on the host would be on a GPU too.
        let padding = if bytes.is_empty() { 0 } else { bytes.as_ptr().addr() % WIDEST_ACCESS };
        let mut copy = reserve(padding + bytes.len())?;
        copy.resize(padding, POISON);
        copy.extend_from_slice(bytes);
        let start = simulator.memory.allocate(&name, copy);
        *view = view.at(start + padding as u64 + offset);
        inputs.push((name, start, padding, bytes));
    }
    let plan = Plan::of(operation, given, (HOPPER, settings.multiprocessors), &mut |layout, is_output| {
        let mut poison = reserve(layout.dense_bytes())?;
        poison.resize(layout.dense_bytes(), POISON);
        if !is_output {
            return Ok(simulator.memory.allocate("scratch", poison));
        }
        let address = simulator.memory.allocate(&format!("output {}", outputs.len()), poison);
        outputs.push((address, layout.at(allocate(layout, true)?)));
        Ok(address)
    })?;
    simulator.run(&plan, Clone::clone).map_err(|report| Error::new(ErrorKind::Device, report.to_string()))?;
    for (name, start, padding, bytes) in inputs {
        ensure!(
            simulator.memory.contents(start)[padding..] == *bytes,
            Device,
            "a kernel changed {name}, which it may only read"
        );
    }
    for (address, view) in outputs.into_iter().filter(|(_, view)| view.elements() > 0) {
        let target = ptr::with_exposed_provenance_mut::<MaybeUninit<u8>>(view.address as usize);
        // SAFETY: `allocate` made room for this many bytes.
        let target = unsafe { slice::from_raw_parts_mut(target, view.dense_bytes()) };
        for (place, &byte) in target.iter_mut().zip(simulator.memory.contents(address)) {
            // Rust's `bool` may hold nothing but 0 and 1.
            *place = MaybeUninit::new(if view.dtype == DType::Bool { byte.min(1) } else { byte });
        }
    }
    Ok(())
}
