//! The launches of the forward pass.

use undivided_core::Result;
use undivided_core::attention::Forward;

use super::builder::PlanBuilder;
use super::lengths::{self, Results};
use super::problem::Kind;
use super::schedule::Work;
use super::{Chip, Plan, cached, hopper, mma, tuning};
use crate::kernels::parts::geometry::Side;

/// `flags`: whether the plan may use flags. They change its speed, never its result.
pub fn forward(pass: &Forward, chip: &Chip, flags: bool) -> Result<Plan> {
    plan(pass, chip, flags, false)
}

/// For tests: as [`forward`], but a pass that allows 8 bits takes them even where they are slower.
pub fn forward_preferring_8_bits(pass: &Forward, chip: &Chip, flags: bool) -> Result<Plan> {
    plan(pass, chip, flags, true)
}

fn plan(pass: &Forward, chip: &Chip, flags: bool, prefers_8_bits: bool) -> Result<Plan> {
    let (problem, mut builder) = (&pass.problem, PlanBuilder::new(chip, flags)?);
    let kind = Kind::new(problem, Side::Queries)?.with_bias_blocks(problem, chip);
    if problem.sizes.rows() == 0 {
        return Ok(builder.finish());
    }
    let work = Work::new(problem, Side::Queries);
    let eight_bit = tuning::eight_bit::choose(pass, &kind, &work, chip, builder.target);
    if let Some(plan) = cached::few_queries(pass, &kind, &work, chip).filter(|_| !prefers_8_bits || eight_bit.is_none())
    {
        return Ok(plan);
    }
    match eight_bit.filter(|choice| choice.is_faster || prefers_8_bits) {
        Some(choice) => hopper::eight_bit::forward(&mut builder, pass, &work, &choice)?,
        None if kind.needs_mma(builder.target) => mma::forward(&mut builder, pass, &kind, &work)?,
        None => hopper::forward(&mut builder, pass, &kind, &work)?,
    }
    lengths::check(&mut builder, problem, None, &Results::of_forward(problem, &pass.out, pass.lse, pass.statistics))?;
    Ok(builder.finish())
}
