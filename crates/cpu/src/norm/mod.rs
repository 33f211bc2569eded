//! RMSNorm, LayerNorm and RoPE, and their gradients.
//!
//! A task takes a run of rows, and copies a **chunk** of them at a time into f32 tiles. Backward, it leaves one row of
//! partial sums for each parameter. The runs depend on the shape alone, so any number of threads gives the same bits.

mod rotation;
mod row;

use std::ops::Range;

use undivided_core::norm::{Backward, Pass};
use undivided_core::quantized::scale_for;
use undivided_core::{DType, Result, View};

use self::row::Row;
use crate::memory::{Matrix, Memory, Scratch};
use crate::quantized::{largest, quotient};
use crate::simd::{MAX_LANES, Simd, floats, floats_mut, vectorized};
use crate::threads::Team;
use crate::tile::{Tile, tile_bytes};
use crate::tuning::Footprint;

/// Elements in a chunk of short rows: 8 KB, so that the tiles stay in L1.
const CHUNK: usize = 2048;
/// Elements in a task: the CPU's prefetching needs long runs.
const TASK: usize = 64 << 10;
/// The fewest rows in a task with partial sums, so that writing and adding those costs little.
const SUMMED_ROWS: usize = 64;
/// Multiply-adds that take as long as one element.
const ELEMENT_WORK: u64 = 16;
/// The most tiles that a thread fills.
const TILES: usize = 8;

pub fn run<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Pass) -> Result<()> {
    let (columns, groups, gradients) = (pass.call.columns(), pass.groups(), pass.gradients().count());
    if columns == 0 || groups == 0 {
        return Ok(());
    }
    // A bad position is refused before anything is written.
    if let Some((rotation, positions)) = pass.call.rotation.and_then(|it| Some((it, it.positions?))) {
        for at in 0..positions.elements() {
            let [outer, middle, inner] = positions.row_index(at);
            rotation.checked_position(memory.wide_integer(&positions, &[outer, middle, inner, 0]))?;
        }
    }
    let (rows, chunk_rows) = (pass.rows() / groups, (CHUNK / columns.next_multiple_of(MAX_LANES)).max(1));
    let task_rows = (TASK / columns).max(if gradients > 0 { SUMMED_ROWS } else { 1 });
    let parts = rows.div_ceil(task_rows);
    let partials = Scratch::new(View::contiguous("scratch", 0, DType::F32, &[groups, parts, gradients, columns])?)?;
    let partials = &partials.view;
    let footprint = Footprint { fixed: TILES * tile_bytes(chunk_rows, columns), per_panel: 0 };
    let work = (pass.out.elements() as u64).saturating_mul(ELEMENT_WORK);
    team.share(groups * parts, footprint.threads_within_budget(team.threads_for(work)), &|tasks| {
        let mut worker = Worker::new(simd, pass, chunk_rows)?;
        for task in tasks {
            let (group, part) = (task / parts, task % parts);
            let (mut first, end) = (group * rows + part * task_rows, group * rows + rows.min((part + 1) * task_rows));
            worker.sums.reset(gradients, columns, 0.0);
            while first < end {
                let [outer, middle, inner] = pass.out.row_index(first);
                let count = chunk_rows.min(end - first).min(pass.out.shape()[2] - inner);
                let chunk = Chunk { memory, outer, middle, inner: inner..inner + count };
                match &pass.backward {
                    None => worker.forward(&chunk)?,
                    Some(backward) => worker.backward(&chunk, backward)?,
                }
                first += count;
            }
            memory.pairs(partials, group, part, 0..gradients, 0..columns).store(&worker.sums);
        }
        Ok(())
    })?;
    pass.gradients()
        .enumerate()
        .try_for_each(|(which, gradient)| add_partials(simd, memory, partials, which, &gradient))
}

/// In f64, since there may be very many.
fn add_partials<S: Simd>(simd: S, memory: Memory, partials: &View, which: usize, gradient: &View) -> Result<()> {
    let [groups, parts, columns] = [0, 1, 3].map(|axis| partials.shape()[axis]);
    let mut tile = Tile::new(simd, 1, CHUNK)?;
    for (group, start) in (0..groups).flat_map(|group| (0..columns).step_by(CHUNK).map(move |start| (group, start))) {
        let (mut sums, run) = ([0.0; CHUNK], start..columns.min(start + CHUNK));
        for part in 0..parts {
            memory.pairs(partials, group, part, which..which + 1, run.clone()).load(&mut tile);
            sums.iter_mut().zip(tile.floats()).for_each(|(sum, &term)| *sum += f64::from(term));
        }
        let [outer, middle, inner] = gradient.row_index(group);
        memory.pairs(gradient, outer, middle, inner..inner + 1, run).fill(|_, at| sums[at] as f32);
    }
    Ok(())
}

/// Rows that differ only on the third axis.
struct Chunk {
    memory: Memory,
    outer: usize,
    middle: usize,
    inner: Range<usize>,
}

impl Chunk {
    fn of(&self, view: &View) -> Matrix {
        self.memory.pairs(view, self.outer, self.middle, self.inner.clone(), 0..view.shape()[3])
    }
}

/// The tile of an operand that may be broadcast. A row that is in it already is not copied again.
struct Operand<S: Simd> {
    tile: Tile<S>,
    /// The address of the one row that it holds.
    holds: Option<usize>,
}

impl<S: Simd> Operand<S> {
    fn new(simd: S, view: Option<View>, rows: usize) -> Result<Self> {
        Ok(Self { tile: Tile::new(simd, rows, view.map_or(0, |view| view.shape()[3]))?, holds: None })
    }

    /// Gives whether the tile has changed.
    fn load(&mut self, matrix: Matrix) -> bool {
        let [rows, columns] = matrix.size();
        let single = (rows == 1 || matrix.steps()[0] == 0).then(|| matrix.address_of(0, 0));
        let changes = single.is_none() || single != self.holds;
        if changes {
            self.holds = single;
            matrix.part([0, 0], [if single.is_some() { 1 } else { rows }, columns]).load(&mut self.tile);
        }
        changes
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[S::Vector] {
        let width = self.tile.width();
        &self.tile.vectors()[if self.holds.is_some() { 0 } else { row * width }..][..width]
    }
}

struct Worker<'a, S: Simd> {
    simd: S,
    pass: &'a Pass,
    x: Tile<S>,
    grad: Tile<S>,
    /// The residual, or the sum's gradient.
    addend: Tile<S>,
    weight: Operand<S>,
    bias: Operand<S>,
    /// cos and sin.
    tables: [Operand<S>; 2],
    /// A row for each gradient of a parameter.
    sums: Tile<S>,
}

impl<'a, S: Simd> Worker<'a, S> {
    fn new(simd: S, pass: &'a Pass, rows: usize) -> Result<Self> {
        let (call, columns) = (&pass.call, pass.call.columns());
        let tile = |is_used: bool| Tile::new(simd, if is_used { rows } else { 0 }, columns);
        let table = || Operand::new(simd, call.rotation.map(|rotation| rotation.cos), rows);
        Ok(Self {
            simd,
            pass,
            x: tile(true)?,
            grad: tile(pass.backward.is_some())?,
            addend: tile(call.residual.or(pass.backward.and_then(|backward| backward.grad_sum)).is_some())?,
            weight: Operand::new(simd, call.weight, rows)?,
            bias: Operand::new(simd, call.bias, rows)?,
            tables: [table()?, table()?],
            sums: Tile::new(simd, pass.gradients().count(), columns)?,
        })
    }

    fn load_parameters(&mut self, chunk: &Chunk) {
        let call = &self.pass.call;
        if call.weight.is_some_and(|weight| self.weight.load(chunk.of(&weight))) && call.plus_one {
            self.weight.tile.floats_mut().iter_mut().for_each(|weight| *weight += 1.0);
        }
        call.bias.inspect(|bias| _ = self.bias.load(chunk.of(bias)));
    }

    /// Adds `addend` to the tile of `x`.
    fn add(&mut self, addend: Matrix) {
        addend.load(&mut self.addend);
        let (sums, terms) = (self.x.vectors_mut(), self.addend.vectors());
        vectorized!(self.simd, {
            for (sum, &term) in sums.iter_mut().zip(terms) {
                *sum = *sum + term;
            }
        });
    }

    fn forward(&mut self, chunk: &Chunk) -> Result<()> {
        let (simd, call) = (self.simd, &self.pass.call);
        chunk.of(&call.x).load(&mut self.x);
        if let Some((residual, sum)) = call.residual.zip(self.pass.sum) {
            self.add(chunk.of(&residual));
            chunk.of(&sum).store(&self.x);
        }
        self.load_parameters(chunk);
        let (tile, weight, bias) = (&mut self.x, &self.weight, &self.bias);
        vectorized!(simd, {
            for (at, values) in tile.rows_mut().enumerate().filter(|_| call.kind.is_some()) {
                let mut row = Row { simd, call, values };
                row.normalize();
                row.scale_and_shift(call.weight.map(|_| weight.row(at)), call.bias.map(|_| bias.row(at)));
            }
        });
        rotate(self.pass, chunk, &mut self.x, &mut self.tables)?;
        for (at, row) in self.x.rows_mut().enumerate() {
            let (Some(scales), values) = (&self.pass.scale, &mut floats_mut(row)[..call.columns()]) else { break };
            let scale = scale_for(largest(0.0, values));
            values.iter_mut().for_each(|value| *value = quotient(*value, scale));
            chunk.memory.set(scales, &[chunk.outer, chunk.middle, chunk.inner.start + at, 0], scale);
        }
        chunk.of(&self.pass.out).store(&self.x);
        Ok(())
    }

    fn backward(&mut self, chunk: &Chunk, backward: &Backward) -> Result<()> {
        let (simd, call) = (self.simd, &self.pass.call);
        chunk.of(&call.x).load(&mut self.x);
        chunk.of(&backward.grad).load(&mut self.grad);
        rotate(self.pass, chunk, &mut self.grad, &mut self.tables)?;
        self.load_parameters(chunk);
        let (tile, grads, weight, sums) = (&mut self.x, &mut self.grad, &self.weight, &mut self.sums);
        vectorized!(simd, {
            let (dweight, dbias) = sums.vectors_mut().split_at_mut(backward.dweight.map_or(0, |_| tile.width()));
            for (at, (values, grad)) in tile.rows_mut().zip(grads.rows_mut()).enumerate() {
                let mut row = Row { simd, call, values };
                let rstd = row.normalize();
                row.add_to_gradients(grad, dweight, dbias);
                Row { simd, call, values: grad }.scale_and_shift(call.weight.map(|_| weight.row(at)), None);
                row.differentiate(grad, rstd);
            }
        });
        backward.grad_sum.inspect(|grad_sum| self.add(chunk.of(grad_sum)));
        chunk.of(&self.pass.out).store(&self.x);
        Ok(())
    }
}

fn rotate<S: Simd>(pass: &Pass, chunk: &Chunk, tile: &mut Tile<S>, tables: &mut [Operand<S>; 2]) -> Result<()> {
    let Some(rotation) = &pass.call.rotation else { return Ok(()) };
    let (simd, views, columns) = (tile.simd, [rotation.cos, rotation.sin], pass.call.columns());
    for (at, row) in tile.rows_mut().enumerate() {
        if let Some(positions) = &rotation.positions {
            let position =
                chunk.memory.wide_integer(positions, &[chunk.outer, chunk.middle, chunk.inner.start + at, 0]);
            let position = rotation.checked_position(position)?;
            let entries = Chunk { outer: 0, middle: 0, inner: position..position + 1, ..*chunk };
            tables.iter_mut().zip(&views).for_each(|(table, view)| _ = table.load(entries.of(view)));
        } else if at == 0 {
            tables.iter_mut().zip(&views).for_each(|(table, view)| _ = table.load(chunk.of(view)));
        }
        let [cos, sin] = tables.each_ref().map(|table| floats(table.row(at)));
        vectorized!(simd, { rotation::rotate(rotation, &mut floats_mut(row)[..columns], cos, sin) });
    }
    Ok(())
}
