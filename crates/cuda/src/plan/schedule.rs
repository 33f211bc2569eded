//! How much work a problem's tiles are, and the numbers from which kernels compute their schedules.

use undivided_core::attention::{Problem, Sequence};
use undivided_core::{Result, ensure};
use undivided_ptx::launch::Address;

use super::builder::PlanBuilder;
use super::{functions, tuning};
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::{GAPS, Side};
use crate::kernels::parts::tile_scheduler::SchedulerArguments;

/// A problem's size as seen from one side. Packed sequences are taken to have their mean length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub sequences: usize,
    /// The heads that have rows of their own.
    pub heads: usize,
    /// The query heads that one tile loops over.
    pub inner_heads: usize,
    /// In a sequence.
    pub rows: usize,
    pub columns: usize,
    /// The columns that a row sees: on average, and at most.
    pub mean_seen: f32,
    pub most_seen: f32,
    /// Of the global accumulator that tiles add to, for each column of a head.
    pub summed_bytes: usize,
    /// How many edges of the window cross a tile.
    edges: usize,
}

impl Work {
    pub fn new(problem: &Problem, side: Side) -> Self {
        const SAMPLES: usize = 8;
        let (sizes, window) = (&problem.sizes, problem.window);
        let sequences = sizes.sequences.max(1);
        let [queries, keys] = [sizes.queries, sizes.keys].map(|tokens| (tokens * sizes.batch).div_ceil(sequences));
        let diagonal = problem.diagonal.map_or(keys as i64 - queries as i64, i64::from);
        let typical = Sequence { index: 0, batch: 0, query_start: 0, queries, key_start: 0, keys, diagonal };
        let [rows, columns] = side.orient([queries, keys]);
        let seen = |row| side.pick(typical.keys_seen_by(row, window), typical.queries_seeing(row, window)).len() as f32;
        let samples: [f32; SAMPLES] = std::array::from_fn(|index| seen((2 * index + 1) * rows / (2 * SAMPLES)));
        Self {
            sequences,
            heads: side.pick(sizes.heads, sizes.kv_heads),
            inner_heads: side.pick(1, sizes.group()),
            rows,
            columns,
            mean_seen: samples.iter().sum::<f32>() / SAMPLES as f32,
            most_seen: samples.into_iter().fold(seen(0).max(seen(rows.saturating_sub(1))), f32::max),
            summed_bytes: 0,
            edges: usize::from(window.left.is_some()) + usize::from(window.right.is_some()),
        }
    }

    pub fn tiles(&self, tiling: Tiling) -> usize {
        self.sequences * self.heads * self.rows.div_ceil(tiling.rows)
    }

    /// The steps of a tile: on average, and at most.
    pub fn steps(&self, Tiling { rows, columns, .. }: Tiling) -> [f32; 2] {
        // An edge runs aslant through a tile, and mostly ends within a block.
        let common = 1 << (rows | columns).trailing_zeros();
        let beyond_edges = (self.edges * (rows + columns - common) / 2) as f32;
        let all = self.columns.div_ceil(columns).max(1) as f32;
        let steps =
            |seen: f32| if self.edges == 0 { all } else { ((seen + beyond_edges) / columns as f32).clamp(1.0, all) };
        [self.mean_seen, self.most_seen].map(|seen| steps(seen) * self.inner_heads as f32)
    }
}

/// How tiles map to work tiles, where that is not one to one.
#[derive(Clone, Copy, Debug)]
pub struct Division {
    /// Splits of a GQA group's heads, and of a tile's blocks.
    pub parts: [usize; 2],
    /// Whether one block takes all sequences of a tile in turn, and all heads.
    pub serial: [bool; 2],
}

impl Division {
    pub const NONE: Self = Self { parts: [1, 1], serial: [false, false] };
}

/// The blocks to launch, and their schedule. With `counted`, they draw from a counter if there are flags for it.
pub fn arguments(
    builder: &mut PlanBuilder,
    problem: &Problem,
    work: &Work,
    tiling: Tiling,
    division: Division,
    counted: bool,
) -> Result<(usize, SchedulerArguments)> {
    let (sizes, parts) = (&problem.sizes, division.parts[0] * division.parts[1]);
    let serial = [(division.serial[0], work.sequences), (division.serial[1], work.heads)]
        .map(|(is, all)| if is { all } else { 1 });
    let (units, rows) = (work.heads / serial[1] * parts, tiling.side.pick(sizes.queries, sizes.keys));
    let tiles = rows.div_ceil(tiling.rows);
    // Each packed sequence may add a part-filled tile.
    let most_tiles =
        if problem.is_packed() { rows.min(tiles + sizes.sequences + GAPS) } else { sizes.batch / serial[0] * tiles };
    let work_count = most_tiles.saturating_mul(units);
    ensure!(
        work_count < 1 << 30,
        Unsupported,
        "q and k make {work_count} tiles; the GPU takes fewer than 2^30 in one call"
    );

    // Query heads that share a KV head, and the splits of a tile, stream the same tokens.
    let sharers = tiling.side.pick(sizes.group(), division.parts[1]).min(units);
    let token_bytes = (problem.dtype.bytes() * (sizes.dim + sizes.value_dim) + work.summed_bytes)
        * work.inner_heads.div_ceil(division.parts[0]);
    let cached_tokens = tuning::section_bytes(builder.chip) / token_bytes;
    // With too few tiles in the last section, its long ones would end long after the rest: that costs more than L2 saves.
    let multiprocessors = builder.chip.multiprocessors as usize;
    let is_even = work.edges == 0 && problem.function_mask_shape().is_none();
    let least_tiles = if is_even { 0 } else { tuning::section_tiles(builder.chip, tiling.side) };
    let section = if problem.is_packed() {
        if work.edges == 0 { 0 } else { (cached_tokens * sharers).max(multiprocessors * tiling.rows).min(1 << 30) }
    } else {
        let owners = (work_count / tiles).div_ceil(sharers);
        let sections = owners.div_ceil((cached_tokens / work.columns.max(1)).max(1));
        let least_owners = least_tiles.div_ceil(tiles * sharers).next_power_of_two();
        (owners.div_ceil(sections).max(least_owners) * sharers).min(work_count / tiles)
    };

    // A block that takes several heads in turn needs the same tile of each.
    let is_sorted = work_count > multiprocessors && division.serial == [false; 2];
    let (order, order_strides) =
        if is_sorted { functions::tile_order(builder, problem, tiling)? } else { (Address::NULL, [0; 2]) };
    let schedule = SchedulerArguments {
        order,
        order_strides,
        tiles: tiles as i32,
        work_count: work_count as i32,
        units: units as i32,
        section: section as i32,
        counters: if counted && work_count > multiprocessors { builder.flags(2) } else { Address::NULL },
        assigned: 0,
        stream_k_steps: 0,
        runs: 0,
        run: 0,
        longer_runs: 0,
        head_parts: division.parts[0] as i32,
        block_parts: division.parts[1] as i32,
        serial: serial.map(|count| count as i32),
    };
    Ok((work_count.min(multiprocessors), schedule))
}

/// Stream-K: the last full wave of equal tiles and the remainder, cut into a run of steps for each block.
#[derive(Clone, Copy, Debug)]
pub struct StreamKWaves {
    /// The waves before them, in which each block takes one tile whole.
    pub whole_waves: usize,
    pub steps: usize,
    pub run: usize,
    pub longer_runs: usize,
}

impl StreamKWaves {
    /// Stream-K on earlier waves too would spread the blocks over all heads at once, and out of L2.
    pub fn new(tiles: usize, steps_each: usize, blocks: usize) -> Option<Self> {
        let whole_waves = (tiles / blocks).checked_sub(1).filter(|_| !tiles.is_multiple_of(blocks))?;
        let steps = (tiles - whole_waves * blocks) * steps_each;
        let (run, longer_runs) = match steps_each + tuning::STREAM_K_STEPS {
            shortest if steps / blocks < shortest => (shortest, 0),
            _ => (steps / blocks, steps % blocks),
        };
        (run * blocks < 1 << 30).then_some(Self { whole_waves, steps, run, longer_runs })
    }

    pub fn apply(&self, blocks: usize, schedule: &mut SchedulerArguments) {
        schedule.work_count = (self.whole_waves * blocks) as i32;
        let runs = (self.steps - self.longer_runs).div_ceil(self.run);
        [schedule.stream_k_steps, schedule.runs, schedule.run, schedule.longer_runs] =
            [self.steps, runs, self.run, self.longer_runs].map(|count| count as i32);
        if self.whole_waves == 0 {
            schedule.counters = Address::NULL;
        }
    }
}
