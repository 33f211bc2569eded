//! The grouped GEMM. Groups of like size form a batch with one tiling, so that no thread waits for each group.

use std::ops::Range;

use undivided_core::matmul::{Gather, Gemm, GroupedAxis, Groups};
use undivided_core::{Result, View};

use super::tuning::{self, FEW_ROWS, Tiling};
use super::{Operands, multiply};
use crate::memory::{Memory, Scratch};
use crate::simd::Simd;
use crate::threads::Team;
use crate::tile::Tile;
use crate::tuning::LOAD_ROWS;

/// With `prepare`, the groups run one at a time, each after a call of that with its number.
pub fn run<S: Simd>(
    simd: S,
    memory: Memory,
    team: &Team,
    gemm: &Gemm,
    groups: &Groups,
    prepare: Option<&dyn Fn(usize) -> Result<()>>,
) -> Result<()> {
    let is_rows = groups.axis == GroupedAxis::Rows;
    let ranges = Groups::ranges(&memory.integers(&groups.offsets)?, groups.extent(&gemm.sizes))?;
    let (mut gemm, used) = (*gemm, ranges.last().map_or(0, |last| last.end));
    let copy = groups.gather.map(|gather| gathered(simd, memory, team, &gather, is_rows, used)).transpose()?;
    if let Some((copy, Gather { operand, .. })) = copy.as_ref().zip(groups.gather) {
        let (view, is_transposed) = ([&mut gemm.a, &mut gemm.b].into_iter().nth(operand), !is_rows && operand == 0);
        let (view, pitch) = (view.expect("there are two operands"), copy.view.strides()[2]);
        let strides = if is_transposed { [0, 0, 1, pitch] } else { [0, 0, pitch, 1] };
        *view = View::new("an operand", copy.view.address, view.dtype, view.shape(), &strides)?;
    }
    let of_group = |group: usize| {
        let (whole, Range { start, end }) = (Operands::new(memory, &gemm, group), ranges[group].clone());
        if is_rows { whole.block([start, 0], [end - start, usize::MAX]) } else { whole.terms(start, end - start) }
    };
    // The classes are up to 4, 16, 64 and so on.
    let class = |&group: &usize| ranges[group].len().max(FEW_ROWS).next_power_of_two().ilog2().div_ceil(2);
    let mut order: Vec<_> = (0..ranges.len()).filter(|&group| !(is_rows && ranges[group].is_empty())).collect();
    order.sort_by_key(|&group| std::cmp::Reverse(ranges[group].len()));
    for batch in order.chunk_by(|one, other| prepare.is_none() && class(one) == class(other)) {
        prepare.map_or(Ok(()), |prepare| prepare(batch[0]))?;
        let swaps = tuning::swaps(of_group(batch[0]).out);
        let operands = |matrix: usize| of_group(batch[matrix]).swapped_if(swaps);
        let tiling = Tiling::new(simd, &operands(0), batch.len(), false, team);
        multiply(simd, team, &tiling, gemm.dtype, batch.len(), &operands)?;
    }
    if is_rows && groups.is_checked {
        Operands::new(memory, &gemm, 0).out.part([used, 0], [usize::MAX; 2]).clear();
    }
    Ok(())
}

/// The first `used` gathered rows, as (1, 1, rows, columns). Packing would read each again for every block.
fn gathered<S: Simd>(
    simd: S,
    memory: Memory,
    team: &Team,
    gather: &Gather,
    is_rows: bool,
    used: usize,
) -> Result<Scratch> {
    let source = match is_rows || gather.operand == 1 {
        true => gather.source,
        false => gather.source.rearranged([0, 1, 3, 2].map(Some)),
    };
    let columns = source.shape()[3];
    let copy =
        Scratch::new(View::contiguous("an operand", 0, source.dtype, &[1, 1, gather.indices.elements(), columns])?)?;
    let target = copy.view;
    team.share(used, team.threads_for((used * columns * LOAD_ROWS) as u64), &|queue| {
        let mut tile = Tile::new(simd, 1, columns)?;
        for row in queue {
            let index = memory.integer(&gather.indices, &[row]) as usize;
            memory.pairs(&source, 0, 0, index..index + 1, 0..columns).load(&mut tile);
            memory.pairs(&target, 0, 0, row..row + 1, 0..columns).store(&tile);
        }
        Ok(())
    })?;
    Ok(copy)
}
