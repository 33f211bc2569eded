//! Softmax, add and their gradients.
//!
//! A task copies a **chunk** of the inputs into tiles: some rows, and all their columns or one part of them. Where rows
//! are cut into parts, one round of tasks summarises each part, and after the summaries are merged a second writes
//! the results. The cuts depend on the shape alone, so any number of threads gives the same bits.

mod line;
mod tuning;

use std::slice::from_ref;

use undivided_core::rowwise::{Operation, Pass};
use undivided_core::{DType, Result, View};

use self::line::{Line, Summary};
use self::tuning::{ELEMENT_WORK, LONGEST_PREFETCHED, Tiling};
use crate::memory::{Matrix, Memory, Scratch};
use crate::simd::expr::Evaluator;
use crate::simd::{Simd, Vector, floats, lane_numbers, vectorized};
use crate::threads::Team;
use crate::tile::{Tile, tile_bytes};
use crate::tuning::Footprint;

pub fn run<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Pass) -> Result<()> {
    if pass.out.elements() == 0 {
        return Ok(());
    }
    if pass.columns() == 0 {
        (0..pass.rows()).map(|row| pass.row_index(row)).for_each(|[a, b, c]| memory.set(&pass.out, &[a, b, c, 0], 0.0));
        return Ok(());
    }
    let job = Job::new(simd, memory, pass);
    let is_dense = |view: &View| view.strides()[3] == 1;
    if pass.operation == Operation::Add && !job.tiling.across && pass.read().iter().chain([&pass.out]).all(is_dense) {
        // There is too little arithmetic to pay for a copy into tiles.
        return job.share(team, job.parts, |_, chunk| {
            let [x, y, out] = [&pass.inputs[0], &pass.inputs[1], &pass.out].map(|view| job.matrix(view, chunk));
            out.store_sum(simd, x, y);
        });
    }
    if job.parts == 1 || pass.operation.is_elementwise() {
        return job.share(team, job.parts, |worker, chunk| {
            worker.load(chunk);
            worker.sweep(chunk, Sweep::Whole);
            if pass.operation == Operation::Sum {
                worker.gather_summaries(chunk);
            }
            worker.store(chunk);
        });
    }
    let summaries =
        Scratch::new(View::contiguous("scratch", 0, DType::F32, &[job.groups, job.parts, 2, job.tiling.rows])?)?;
    let summaries = &summaries.view;
    let of_part = |chunk: Chunk, part| memory.pairs(summaries, chunk.group, part, 0..2, 0..chunk.rows);
    job.share(team, job.parts, |worker, chunk| {
        worker.load(chunk);
        worker.sweep(chunk, Sweep::Summarise);
        worker.gather_summaries(chunk);
        of_part(chunk, chunk.part).store(&worker.summaries);
    })?;
    job.share(team, 1, |worker, chunk| {
        worker.merge(chunk, (0..job.parts).map(|part| of_part(chunk, part)));
        of_part(chunk, 0).store(&worker.summaries);
        if pass.operation == Operation::Sum {
            worker.store(chunk);
        }
    })?;
    job.share(team, if pass.operation == Operation::Sum { 0 } else { job.parts }, |worker, chunk| {
        worker.load(chunk);
        of_part(chunk, 0).load(&mut worker.summaries);
        worker.spread_summaries(chunk);
        worker.sweep(chunk, Sweep::Finish);
        worker.store(chunk);
    })
}

struct Job<'a, S> {
    simd: S,
    memory: Memory,
    pass: &'a Pass,
    tiling: Tiling,
    /// Of rows that share a chunk. None reaches over the end of the third axis.
    groups: usize,
    /// Of a row.
    parts: usize,
}

#[derive(Clone, Copy)]
struct Chunk {
    group: usize,
    part: usize,
    /// The indices of its first element.
    corner: [usize; 4],
    rows: usize,
    columns: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sweep {
    Whole,
    Summarise,
    Finish,
}

impl<'a, S: Simd> Job<'a, S> {
    fn new(simd: S, memory: Memory, pass: &'a Pass) -> Self {
        let (tiling, shape) = (Tiling::new(pass), pass.out.shape());
        let groups = shape[0] * shape[1] * shape[2].div_ceil(tiling.rows);
        Self { simd, memory, pass, tiling, groups, parts: pass.columns().div_ceil(tiling.columns) }
    }

    fn chunk(&self, group: usize, part: usize) -> Chunk {
        let (shape, Tiling { rows, columns, .. }) = (self.pass.inputs[0].shape(), self.tiling);
        let along_third = shape[2].div_ceil(rows);
        let outer = group / along_third;
        let corner = [outer / shape[1], outer % shape[1], group % along_third * rows, part * columns];
        Chunk { group, part, corner, rows: rows.min(shape[2] - corner[2]), columns: columns.min(shape[3] - corner[3]) }
    }

    /// The chunk of a view, turned so that its rows are a tile's.
    fn matrix(&self, view: &View, chunk: Chunk) -> Matrix {
        let [first, second, row, column] = chunk.corner;
        let columns = column..view.shape()[3].min(column + chunk.columns);
        let matrix = self.memory.pairs(view, first, second, row..row + chunk.rows, columns);
        if self.tiling.across { matrix.transposed() } else { matrix }
    }

    /// Runs `work` on the first `parts` chunks of every group.
    fn share(&self, team: &Team, parts: usize, work: impl Fn(&mut Worker<S>, Chunk) + Sync) -> Result<()> {
        let (chunks, Tiling { rows, columns, across, chunks_per_task }) = (self.groups * parts, self.tiling);
        let [height, width] = if across { [columns, rows] } else { [rows, columns] };
        let footprint = Footprint { fixed: 2 * tile_bytes(height, width), per_panel: 0 };
        let work_in_all = (chunks as u64).saturating_mul((rows * columns) as u64 * ELEMENT_WORK);
        let threads = footprint.threads_within_budget(team.threads_for(work_in_all));
        team.share(chunks.div_ceil(chunks_per_task), threads, &|tasks| {
            let tile = |index| Tile::new(self.simd, if index < self.pass.read().len() { height } else { 0 }, width);
            let (tiles, summaries) = ([tile(0)?, tile(1)?], Tile::new(self.simd, 2, rows)?);
            let zero = vectorized!(self.simd, { self.simd.splat(0.0) });
            let of_lines =
                vec![Summary { total: zero, largest: zero }; if across { rows.div_ceil(S::LANES) } else { rows }];
            let evaluator = self.pass.operation.program().map(|program| Evaluator::new(self.simd, program));
            let mut worker = Worker { job: self, tiles, summaries, of_lines, evaluator };
            for task in tasks {
                for number in task * chunks_per_task..chunks.min((task + 1) * chunks_per_task) {
                    work(&mut worker, self.chunk(number / parts, number % parts));
                }
            }
            Ok(())
        })
    }
}

struct Worker<'a, S: Simd> {
    job: &'a Job<'a, S>,
    /// The results take the first input's place.
    tiles: [Tile<S>; 2],
    /// The totals and then the maxima, with a lane for each row of the chunk.
    summaries: Tile<S>,
    of_lines: Vec<Summary<S::Vector>>,
    /// For an activation or its gradient.
    evaluator: Option<Evaluator<S>>,
}

impl<S: Simd> Worker<'_, S> {
    fn load(&mut self, chunk: Chunk) {
        for (view, tile) in self.job.pass.read().iter().zip(&mut self.tiles) {
            self.job.matrix(view, chunk).load(tile);
        }
    }

    fn store(&mut self, chunk: Chunk) {
        let (job, out) = (self.job, self.job.matrix(&self.job.pass.out, chunk));
        match job.pass.operation {
            Operation::Sum => if job.tiling.across { out } else { out.transposed() }.store(&self.summaries),
            _ => out.store(&self.tiles[0]),
        }
    }

    /// Each step is taken on all lines before the next, so that the CPU can overlap those of short lines.
    fn sweep(&mut self, chunk: Chunk, sweep: Sweep) {
        let (simd, operation, across) = (self.job.simd, self.job.pass.operation, self.job.tiling.across);
        let ([first, second], summaries) = (&mut self.tiles, &mut self.of_lines);
        if let Some(evaluator) = &mut self.evaluator {
            return evaluator.map(first.vectors_mut(), second.vectors());
        }
        let width = first.width();
        // How many lines there are, from one's start to the next one's, and each one's step and count.
        let [lines, apart, step, count] = match across {
            _ if operation.is_elementwise() => [1, 0, 1, first.vectors().len()],
            true => [width, 1, width, chunk.columns],
            false => [chunk.rows, width, 1, width],
        };
        // Memory would idle during the exponentials, so the next rows and the place of these ones' results are fetched.
        let [input, out] = [&self.job.pass.inputs[0], &self.job.pass.out].map(|view| self.job.matrix(view, chunk));
        let prefetches = !across && sweep == Sweep::Whole && chunk.columns <= LONGEST_PREFETCHED;
        let ahead_bytes = if prefetches { S::LANES * self.job.pass.out.dtype.bytes() } else { 0 };
        vectorized!(simd, {
            let (first, second) = (first.vectors_mut(), second.vectors());
            macro_rules! for_each_line {
                (|$line:pat_param, $summary:ident| $work:expr) => {
                    for (index, $summary) in summaries[..lines].iter_mut().enumerate() {
                        let (first, second) =
                            (&mut first[index * apart..], second.get(index * apart..).unwrap_or_default());
                        let ahead = ([input.address_of(chunk.rows + index, 0), out.address_of(index, 0)], ahead_bytes);
                        let $line = Line { simd, operation, first, second, step, count, across, ahead };
                        $work;
                    }
                };
            }
            if operation.is_softmax() && !across && !chunk.columns.is_multiple_of(S::LANES) {
                let (numbers, used) = (lane_numbers(simd), simd.splat((chunk.columns % S::LANES) as f32));
                for last in first[width - 1..].iter_mut().step_by(width) {
                    *last = numbers.if_below(used, *last, simd.splat(f32::NEG_INFINITY));
                }
            }
            if sweep != Sweep::Finish && !operation.is_elementwise() {
                for_each_line!(|line, summary| summary.largest = line.largest());
                for_each_line!(|mut line, summary| summary.total = line.total(summary.largest));
            }
            if sweep != Sweep::Summarise {
                for_each_line!(|mut line, summary| line.finish(*summary, sweep == Sweep::Whole));
            }
        });
    }

    /// The line and the lane that hold a row's summary.
    fn place_of(&self, row: usize) -> [usize; 2] {
        if self.job.tiling.across { [row / S::LANES, row % S::LANES] } else { [row, 0] }
    }

    /// From the lines' summaries to the rows'.
    fn gather_summaries(&mut self, chunk: Chunk) {
        self.summaries.reshape(2, chunk.rows);
        let maxima = self.summaries.width() * S::LANES;
        for row in 0..chunk.rows {
            let ([line, lane], lanes) = (self.place_of(row), self.summaries.floats_mut());
            let Summary { total, largest } = &self.of_lines[line];
            [lanes[row], lanes[maxima + row]] = [total, largest].map(|part| floats(from_ref(part))[lane]);
        }
    }

    /// From the rows' summaries to the lines'.
    fn spread_summaries(&mut self, chunk: Chunk) {
        let (simd, across, (vectors, maxima)) =
            (self.job.simd, self.job.tiling.across, (self.summaries.vectors(), self.summaries.width()));
        let lines = &mut self.of_lines[..if across { maxima } else { chunk.rows }];
        vectorized!(simd, {
            let (totals, largest) = vectors.split_at(maxima);
            for (at, line) in lines.iter_mut().enumerate() {
                *line = match across {
                    true => Summary { total: totals[at], largest: largest[at] },
                    false => {
                        Summary { total: simd.splat(floats(totals)[at]), largest: simd.splat(floats(largest)[at]) }
                    }
                };
            }
        });
    }

    /// Leaves the summaries of whole rows. It works in f64, since a row may have very many parts.
    fn merge(&mut self, chunk: Chunk, parts: impl Iterator<Item = Matrix>) {
        let mut merged = vec![(0.0, f64::from(f32::MIN)); chunk.rows];
        for part in parts {
            part.load(&mut self.summaries);
            let (totals, maxima) = self.summaries.floats().split_at(self.summaries.width() * S::LANES);
            for ((total, largest), (&own_total, &own)) in merged.iter_mut().zip(totals.iter().zip(maxima)) {
                let (own_total, own) = (f64::from(own_total), f64::from(own));
                if own > *largest {
                    (*total, *largest) = (*total * (*largest - own).exp(), own);
                }
                *total += if own == *largest { own_total } else { own_total * (own - *largest).exp() };
            }
        }
        let maxima = self.summaries.width() * S::LANES;
        let lanes = self.summaries.floats_mut();
        for (row, (total, largest)) in merged.into_iter().enumerate() {
            (lanes[row], lanes[maxima + row]) = (total as f32, largest as f32);
        }
    }
}
