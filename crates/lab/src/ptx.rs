//! `undivided ptx`: the kernels that a problem gets on an H100. It needs no GPU.

use std::any::Any;

use clap::builder::RangedU64ValueParser;
use undivided::{Device, Result};
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, MAX_LENGTH, Problem, Saved, mask_blocks};
use undivided_core::ensure;
use undivided_cuda::plan::{self, Chip};
use undivided_cuda::runtime::is_mma_forced;

use crate::cli::Overrides;
use crate::error::invalid;
use crate::operations::attention::{Attention, Mode};
use crate::operations::suites;

fn extent() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_LENGTH as u64)
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A workload from `undivided list --device cuda`
    #[arg(required_unless_present = "shape", conflicts_with = "shape")]
    workload: Option<String>,
    /// The shape of q, in place of a workload
    #[arg(long, value_delimiter = ',', value_name = "BATCH,LENGTH,HEADS,DIM", value_parser = extent())]
    shape: Vec<usize>,
    /// Hide from each query the keys after its own
    #[arg(long)]
    causal: bool,
    /// Give the workload's window or documents as a prepared boolean mask
    #[arg(long)]
    mask: bool,
    /// Print only this launch, counting from 0, as a module that ptxas takes
    #[arg(long, value_name = "N")]
    launch: Option<usize>,
    #[command(flatten)]
    overrides: Overrides,
}

fn workload(arguments: &Arguments) -> Result<Attention> {
    let Some(name) = &arguments.workload else {
        let shape = arguments.shape.as_slice();
        let shape =
            shape.try_into().map_err(|_| invalid(format!("expected --shape BATCH,LENGTH,HEADS,DIM, got {shape:?}")))?;
        return Ok(Attention::new(shape));
    };
    let found = suites().flat_map(|suite| suite.workloads(Device::Cuda(0))).find(|workload| workload.name == *name);
    found.and_then(|workload| (&*workload.operation as &dyn Any).downcast_ref().cloned()).ok_or_else(|| {
        invalid(format!("expected an attention workload from `undivided list --device cuda`, got {name:?}"))
    })
}

pub fn ptx(arguments: &Arguments) -> Result<String> {
    let mut workload = workload(arguments)?;
    workload.backward |= arguments.overrides.backward;
    workload.dtype = arguments.overrides.dtype.unwrap_or(workload.dtype);
    ensure!(!arguments.causal || workload.function.is_none(), Value, "expected no --causal with a function");
    workload.causal |= arguments.causal;
    let operands = workload.operands()?;
    let mask = operands.mask.filter(|_| arguments.mask);
    ensure!(mask.is_some() == arguments.mask, Value, "--mask needs a workload with a window or documents");
    let call = workload.call(if arguments.mask { Mode::Mask } else { Mode::Native }, &operands)?;
    let problem =
        Problem::new(&Call { prepared_mask: mask.as_ref().map(mask_blocks::prepared_for).transpose()?, ..call })?;
    // A plan depends only on the alignment of addresses, so layouts stand in for tensors.
    let (out, chip) = (problem.output_layout(), Chip { mma_only: is_mma_forced(), ..Chip::H100 });
    let plan = if workload.backward {
        let ([dq, dk, dv], saved) =
            (problem.gradient_layouts(), Saved::Statistics(problem.statistics_layout()?.at(256)));
        let views = BackwardViews { grad: out, out, saved, grad_lse: None, dq, dk, dv, dbias: None, dsinks: None };
        plan::backward(&Backward::new(problem, &views, false)?, &chip, true)?
    } else {
        plan::forward(&Forward::new(problem, &out, None, None)?, &chip, true)?
    };

    let count = plan.launches.len();
    let chosen = arguments.launch.map_or(0..count, |launch| launch..launch.saturating_add(1));
    ensure!(chosen.end <= count, Value, "expected --launch below {count}, got {}", chosen.start);
    let text = |at: usize| {
        let (blocks, kernel) = (plan.launches[at].blocks, plan.launches[at].kernel.build());
        let (threads, shared) = (kernel.threads, kernel.shared_bytes);
        format!(
            "// Launch {at} of {count}: {blocks} blocks of {threads} threads, {shared} bytes of shared memory\n{}\n",
            kernel.text
        )
    };
    Ok(chosen.map(text).collect())
}
