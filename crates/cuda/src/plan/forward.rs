//! The launches of the forward pass.

use undivided_core::Result;
use undivided_core::attention::Forward;

use super::builder::PlanBuilder;
use super::lengths::{self, Results};
use super::problem::Kind;
use super::schedule::Work;
use super::{Chip, Plan, cached, hopper, mma};
use crate::kernels::parts::geometry::Side;

/// `flags`: whether the plan may use flags. They change its speed, never its result.
pub fn forward(pass: &Forward, chip: &Chip, flags: bool) -> Result<Plan> {
    let (problem, mut builder) = (&pass.problem, PlanBuilder::new(chip, flags)?);
    let kind = Kind::new(problem, Side::Queries)?.with_bias_blocks(problem, chip);
    if problem.sizes.rows() == 0 {
        return Ok(builder.finish());
    }
    let work = Work::new(problem, Side::Queries);
    if let Some(plan) = cached::few_queries(pass, &kind, &work, chip) {
        return Ok(plan);
    }
    let on_path = if kind.needs_mma(builder.target) { mma::forward } else { hopper::forward };
    on_path(&mut builder, pass, &kind, &work)?;
    lengths::check(&mut builder, problem, None, &Results::of_forward(problem, &pass.out, pass.lse, pass.statistics))?;
    Ok(builder.finish())
}
