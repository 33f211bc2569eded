//! Merging the results over disjoint sets of keys, a panel of one head's tokens at a time.

use std::ops::Range;

use undivided_core::attention::{Merge, MergeBackward, MergeProblem};
use undivided_core::{Result, View};

use crate::memory::{Matrix, Memory};
use crate::simd::Simd;
use crate::threads::Team;
use crate::tile::Tile;
use crate::tuning::{LOAD_ROWS, PANEL};

struct Panel {
    memory: Memory,
    batch: usize,
    head: usize,
    tokens: Range<usize>,
}

impl Panel {
    fn rows(&self, out: &View) -> Matrix {
        self.memory.tokens(out, self.batch, self.head, self.tokens.clone())
    }

    fn read(&self, lse: &View) -> Vec<f32> {
        self.tokens.clone().map(|token| self.memory.get(lse, &[self.batch, token, self.head])).collect()
    }

    fn write(&self, lse: &View, value: impl Fn(usize) -> f32) {
        let tokens = self.tokens.clone().enumerate();
        tokens.for_each(|(row, token)| self.memory.set(lse, &[self.batch, token, self.head], value(row)));
    }
}

/// Calls `work` on each panel, with `TILES` tiles that can hold one.
fn each_panel<S: Simd, const TILES: usize>(
    (simd, memory, team): (S, Memory, &Team),
    problem: &MergeProblem,
    work: impl Fn(&Panel, [&mut Tile<S>; TILES]) + Sync,
) -> Result<()> {
    let [batch, tokens, heads, dim] = problem.shape();
    let panels = tokens.div_ceil(PANEL);
    let cost = (problem.parts[0].out.elements() as u64).saturating_mul((problem.parts.len() * LOAD_ROWS) as u64);
    team.share(batch * panels * heads, team.threads_for(cost), &|queue| {
        let mut tiles = (0..TILES).map(|_| Tile::new(simd, PANEL, dim)).collect::<Result<Vec<_>>>()?;
        let tiles: &mut [_; TILES] = tiles.first_chunk_mut().expect("there are that many");
        for number in queue {
            let (batch, first, head) = (number / heads / panels, number / heads % panels * PANEL, number % heads);
            work(&Panel { memory, batch, head, tokens: first..tokens.min(first + PANEL) }, tiles.each_mut());
        }
        Ok(())
    })
}

/// `exp(lse − base)`; 0 for an empty row, whatever the base.
fn weight(lse: f32, base: f32) -> f32 {
    if lse == f32::NEG_INFINITY { 0.0 } else { (lse - base).exp() }
}

pub fn merge<S: Simd>(simd: S, memory: Memory, team: &Team, Merge { problem, merged }: &Merge) -> Result<()> {
    each_panel((simd, memory, team), problem, |panel, [sums, terms]| {
        let lses: Vec<Vec<f32>> = problem.parts.iter().map(|part| panel.read(&part.lse)).collect();
        let summarize = |row: usize| {
            let maximum = lses.iter().fold(f32::NEG_INFINITY, |maximum, lse| maximum.max(lse[row]));
            (maximum, lses.iter().map(|lse| weight(lse[row], maximum)).sum::<f32>())
        };
        let rows: Vec<(f32, f32)> = (0..panel.tokens.len()).map(summarize).collect();
        sums.reset(rows.len(), problem.shape()[3], 0.0);
        for (part, lse) in problem.parts.iter().zip(&lses) {
            panel.rows(&part.out).load(terms);
            terms.scale_rows(|row| f32::from(lse[row] != f32::NEG_INFINITY));
            sums.blend(terms, |row| [1.0, weight(lse[row], rows[row].0)]);
        }
        sums.scale_rows(|row| if rows[row].1 == 0.0 { 0.0 } else { rows[row].1.recip() });
        panel.rows(&merged.out).store(sums);
        panel.write(&merged.lse, |row| rows[row].0 + rows[row].1.ln());
    })
}

pub fn merge_backward<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &MergeBackward) -> Result<()> {
    let MergeBackward { problem, merged, grad, gradients } = pass;
    each_panel((simd, memory, team), problem, |panel, [upstream, out, terms]| {
        let (lse, grad_lse) = (panel.read(&merged.lse), panel.read(&grad.lse));
        panel.rows(&grad.out).load(upstream);
        panel.rows(&merged.out).load(out);
        for (part, gradient) in problem.parts.iter().zip(gradients) {
            let weights: Vec<f32> =
                panel.read(&part.lse).into_iter().zip(&lse).map(|(own, &all)| weight(own, all)).collect();
            panel.rows(&part.out).load(terms);
            terms.blend(out, |_| [1.0, -1.0]);
            terms.scale_by(upstream);
            let lanes = terms.width() * S::LANES;
            let slope = |row: usize| terms.floats()[row * lanes..][..lanes].iter().sum::<f32>() + grad_lse[row];
            panel.write(&gradient.lse, |row| if weights[row] == 0.0 { 0.0 } else { weights[row] * slope(row) });
            panel.rows(&grad.out).load(terms);
            terms.scale_rows(|row| weights[row]);
            panel.rows(&gradient.out).store(terms);
        }
    })
}
