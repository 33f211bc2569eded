//! The steps of a mixture of experts that are not GEMMs: the sort, the gate, and each token's sum.

use undivided_core::experts::{Arrangement, Combine, GatePass, Sort};
use undivided_core::{Result, View};

use crate::memory::{Matrix, Memory, reserve};
use crate::simd::Simd;
use crate::simd::expr::Evaluator;
use crate::threads::Team;
use crate::tile::Tile;
use crate::tuning::LOAD_ROWS;

/// An element of the gate takes as long as this many multiply-adds of a GEMM.
const GATE_WORK: usize = 64;

/// A counting sort. One thread does it, since a pair costs the GEMMs a million times as much.
pub fn sort(memory: Memory, Sort { ids, offsets, tokens, rows }: &Sort) -> Result<()> {
    let (experts, top_k) = (offsets.elements(), ids.shape()[1]);
    let expert_of = |pair: usize| {
        usize::try_from(memory.wide_integer(ids, &[pair / top_k, pair % top_k])).map_or(experts, |id| id.min(experts))
    };
    let mut next = reserve::<usize>(experts + 2)?;
    next.resize(experts + 2, 0);
    (0..ids.elements()).for_each(|pair| next[expert_of(pair) + 1] += 1);
    for expert in 0..experts {
        next[expert + 1] += next[expert];
        memory.set_integer(offsets, &[expert], next[expert + 1] as i32);
    }
    for pair in 0..ids.elements() {
        let expert = expert_of(pair);
        memory.set_integer(tokens, &[next[expert]], (pair / top_k) as i32);
        memory.set_integer(rows, &[pair], if expert < experts { next[expert] as i32 } else { -1 });
        next[expert] += 1;
    }
    Ok(())
}

fn row_of(memory: Memory, rows: &View, pair: usize) -> Option<usize> {
    memory.integer(rows, &[pair]).try_into().ok()
}

/// A row's columns for each of the gate's inputs.
fn inputs_of(memory: Memory, pass: &GatePass, view: &View, row: usize) -> Result<Vec<Matrix>> {
    let columns = pass.hidden.shape()[1];
    let (apart, step) = if pass.arrangement == Arrangement::Interleaved { (1, 2) } else { (columns, 1) };
    let input = |input: usize| {
        View::new("a row", view.address_of(&[row, input * apart]), view.dtype, &[1, columns], &[0, step])
    };
    (0..pass.arrangement.inputs()).map(|at| Ok(memory.row(&input(at)?, 0))).collect()
}

pub fn gate<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &GatePass) -> Result<()> {
    let (pairs, columns) = (pass.rows.elements(), pass.hidden.shape()[1]);
    team.share(pairs, team.threads_for((pairs * columns * GATE_WORK) as u64), &|queue| {
        let tile = || Tile::new(simd, 1, columns).map(|tile| tile.with_shape(1, columns));
        let (mut inputs, mut result, mut grad) = ([tile()?, tile()?], tile()?, tile()?);
        let [mut value, of_gate, of_up] =
            [pass.gate.value, pass.gate.derivatives[0], pass.gate.derivatives[1]].map(|it| Evaluator::new(simd, it));
        let mut derivatives = [of_gate, of_up];
        for pair in queue {
            let place = pass.backward.map(|it| [pair / it.weights.shape()[1], pair % it.weights.shape()[1]]);
            let dweight = pass.backward.and_then(|backward| backward.dweights).zip(place);
            let Some(row) = row_of(memory, &pass.rows, pair) else {
                dweight.inspect(|(dweights, place)| memory.set(dweights, place, 0.0));
                continue;
            };
            for (input, tile) in inputs_of(memory, pass, &pass.pre_activations, row)?.into_iter().zip(&mut inputs) {
                input.load(tile);
            }
            let evaluate = |evaluator: &mut Evaluator<S>, result: &mut Tile<S>| {
                result.copy_from(&inputs[0]);
                evaluator.map(result.vectors_mut(), inputs[pass.arrangement.inputs() - 1].vectors());
            };
            let hidden = memory.row(&pass.hidden, row);
            evaluate(&mut value, &mut result);
            let Some((backward, place)) = pass.backward.zip(place) else {
                hidden.store(&result);
                continue;
            };
            let weight = memory.get(&backward.weights, &place);
            memory.row(&backward.grad, row).load(&mut grad);
            if let Some((dweights, place)) = dweight {
                let terms = grad.floats().iter().zip(result.floats()).take(columns);
                let through_bias = backward.through_bias.map_or(0.0, |it| memory.get(&it, &[row, 0]));
                let sum = terms.map(|(&grad, &value)| f64::from(grad) * f64::from(value)).sum::<f64>();
                memory.set(&dweights, &place, sum as f32 + through_bias);
            }
            [&mut result, &mut grad].into_iter().flat_map(Tile::floats_mut).for_each(|value| *value *= weight);
            hidden.store(&result);
            for (target, derivative) in
                inputs_of(memory, pass, &backward.gradient, row)?.into_iter().zip(&mut derivatives)
            {
                evaluate(derivative, &mut result);
                result.scale_by(&grad);
                target.store(&result);
            }
            backward.factors.inspect(|factors| memory.row(factors, row).fill(|_, column| [weight, 1.0][column]));
        }
        Ok(())
    })
}

pub fn combine<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Combine) -> Result<()> {
    let (&Combine { rows, top_k, weights, terms, out }, &[tokens, columns]) = (pass, pass.out.shape()) else {
        unreachable!("the output is a matrix")
    };
    team.share(tokens, team.threads_for((tokens * top_k * columns * LOAD_ROWS) as u64), &|queue| {
        let (mut sums, mut term) = (Tile::new(simd, 1, columns)?, Tile::new(simd, 1, columns)?);
        for token in queue {
            sums.reset(1, columns, 0.0);
            for choice in 0..top_k {
                let Some(row) = row_of(memory, &rows, token * top_k + choice) else { continue };
                let weight = weights.map_or(1.0, |weights| memory.get(&weights, &[token, choice]));
                memory.row(&terms, row).load(&mut term);
                sums.floats_mut().iter_mut().zip(term.floats()).for_each(|(sum, term)| *sum += weight * term);
            }
            memory.row(&out, token).store(&sums);
        }
        Ok(())
    })
}
