//! Grouped GEMMs and mixtures of experts, with ragged and empty groups.

use undivided_core::experts::{self, Pass, Step};
use undivided_core::matmul::GroupedProblem;
use undivided_core::{DType, Result, View};
use undivided_cuda::plan::{self, Chip, Plan};

use super::problems::{BF16, Problem, problem};
use super::tensors::Tensors;

fn grouped(sizes @ [groups, rows, inner, columns]: [usize; 4], is_gradient: bool) -> Problem {
    problem(format!("grouped GEMM {sizes:?}, gradient {is_gradient}"), move |tensors, chip, flags| {
        // Pairs of groups end together, and they grow.
        let end = move |group: usize| ((group | 1).pow(2) * (rows - 3) / groups.pow(2)) as f64;
        let offsets = tensors.given(DType::I32, &[groups], || (0..groups).map(end).collect())?;
        let (a, b) = match is_gradient {
            true => (
                tensors.random(BF16, &[rows, columns])?.rearranged([1, 0].map(Some)),
                tensors.random(BF16, &[rows, inner])?,
            ),
            false => (tensors.random(BF16, &[rows, inner])?, tensors.random(BF16, &[groups, inner, columns])?),
        };
        let problem = GroupedProblem::new(&a, &b, &offsets)?;
        let out = tensors.result(problem.output_layout()?)?;
        Ok(vec![plan::matmul(&problem.with_results(&out, None)?, chip, flags)?])
    })
}

/// Four for each token, of which some name none of the `count` experts.
pub fn expert_ids(tensors: &mut Tensors, tokens: usize, count: usize) -> Result<View> {
    tensors.given(DType::I64, &[tokens, 4], || (0..997).map(|at| (at * at % (count + 3)) as f64).collect())
}

pub fn as_one_plan(steps: &[Step], chip: &Chip, flags: bool) -> Result<Vec<Plan>> {
    let plans: Result<Vec<_>> = steps.iter().map(|step| plan::experts(step, chip, flags)).collect();
    Ok(plans?.into_iter().reduce(Plan::then).into_iter().collect())
}

/// All steps of both passes as one plan.
fn block(sizes @ [tokens, count, hidden, intermediate]: [usize; 4], trains: bool) -> Problem {
    problem(format!("experts {sizes:?}, trains {trains}"), move |tensors, chip, flags| {
        let ids = expert_ids(tensors, tokens, count)?;
        let shapes: [&[usize]; 4] =
            [&[tokens, hidden], &[count, 2 * intermediate, hidden], &[count, hidden, intermediate], &[tokens, 4]];
        let [x, first, second, weights] = shapes.map(|shape| tensors.random(BF16, shape));
        let problem = experts::Problem::new([x?, first?, second?, ids, weights?], "silu".parse()?);
        let (grad, saved) = (problem.x, tensors.result(problem.saved_layout()?)?);
        let backward = |gradients| Pass::Backward { grad, saved, gradients };
        let forward = |out| Pass::Forward { out, saved: trains.then_some(saved) };
        let workspaces = [forward(grad), backward(problem.gradient_layouts())];
        let workspaces = [
            tensors.result(problem.workspace_layout(&workspaces[0])?)?,
            tensors.result(problem.workspace_layout(&workspaces[1])?)?,
        ];
        tensors.results.clear();
        let mut steps = problem.steps(&forward(tensors.result(problem.output_layout()?)?), &workspaces[0])?;
        if trains {
            let mut gradients = problem.gradient_layouts().into_array();
            for gradient in gradients.iter_mut().flatten() {
                *gradient = tensors.result(*gradient)?;
            }
            steps.extend(problem.steps(&backward(gradients.into()), &workspaces[1])?);
        }
        as_one_plan(&steps, chip, flags)
    })
}

pub fn all() -> Vec<Problem> {
    let gemms = [[130, 500, 520, 776], [12, 1001, 72, 203], [40, 9001, 520, 776], [6, 12_001, 1032, 2056]];
    let blocks =
        [[3, 140, 520, 392], [9, 140, 520, 392], [301, 9, 136, 203], [2001, 33, 520, 392], [3001, 6, 1032, 776]];
    let gemms = gemms.into_iter().flat_map(|sizes| [false, true].map(|is_gradient| grouped(sizes, is_gradient)));
    gemms.chain(blocks.into_iter().flat_map(|sizes| [false, true].map(|trains| block(sizes, trains)))).collect()
}
