//! How a kernel's tiles are laid on the schedule's line, and shared out.

use undivided_core::attention::CachedProblem;
use undivided_core::{Result, ensure};

use super::tuning;
use crate::kernels::cached::decode;
use crate::kernels::cached::schedule::ScheduleArguments;

/// The kernels count rows, steps and places in 32 bits.
const MOST_COUNTED: usize = 1 << 30;

/// See [`ScheduleArguments`].
#[derive(Clone, Copy)]
pub struct Pacing {
    pub crew: usize,
    pub runs: usize,
    pub step_widths: [usize; 2],
    pub overhead: usize,
    pub margin: usize,
    pub least_width: usize,
}

impl Pacing {
    /// That of the kernel for decoding, of which the chip holds `blocks`.
    pub fn by_kv_heads(problem: &CachedProblem, config: &decode::Config, blocks: usize) -> Self {
        let sizes = &problem.attention.sizes;
        Self {
            crew: sizes.kv_heads,
            runs: (blocks / sizes.kv_heads).max(1),
            step_widths: [1; 2],
            overhead: tuning::overhead(config),
            margin: 0,
            least_width: tuning::least_steps(config, config.team.rows().min(sizes.queries * config.group)),
        }
    }

    /// With the places for partial results, and the most parts of a row. Neither depends on the cache's capacity.
    pub fn schedule(
        &self,
        problem: &CachedProblem,
        config: &decode::Config,
    ) -> Result<(ScheduleArguments, [usize; 2])> {
        let (sizes, window, tile_rows) = (&problem.attention.sizes, problem.attention.window, config.team.rows());
        let Self { crew, runs, step_widths, overhead, margin, least_width } = *self;
        let rows = tile_rows.min(sizes.queries * config.group);
        let (room, places, most_parts) = if config.batch_invariant {
            let parts = tuning::invariant_parts(sizes.heads);
            (parts, sizes.sequences * sizes.heads * parts, parts)
        } else {
            (rows, if runs > 1 { 2 * runs * crew * rows } else { 0 }, runs)
        };
        let seen = window.left.zip(window.right).map_or(sizes.keys, |(left, right)| {
            sizes.keys.min(left as usize + right as usize + rows.div_ceil(config.group) + 1)
        });
        let most_steps = seen.div_ceil(config.keys) + 1;
        let tiles = sizes.sequences + sizes.batch * sizes.queries * config.group / tile_rows;
        let units = if config.batch_invariant { most_parts } else { 1 };
        let turns = tiles.saturating_mul(sizes.kv_heads.div_ceil(crew));
        let line = turns.saturating_mul(2 * most_steps * step_widths[1] + units * (overhead + least_width));
        ensure!(
            line.max(places).max(sizes.rows()) <= MOST_COUNTED,
            Unsupported,
            "{} sequences with {} rows of queries and a capacity of {} are too much for one call; split the batch",
            sizes.sequences,
            sizes.rows(),
            sizes.keys
        );
        let [kv_heads, crew, runs, overhead, margin, least_width, most_steps, room] =
            [sizes.kv_heads, crew, runs, overhead, margin, least_width, most_steps, room].map(|number| number as i32);
        let step_widths = step_widths.map(|width| width as i32);
        let arguments =
            ScheduleArguments { kv_heads, crew, runs, step_widths, overhead, margin, least_width, most_steps, room };
        Ok((arguments, [places.max(1), most_parts]))
    }
}
