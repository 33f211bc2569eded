//! The launches of split-KV: the decode kernel or the Hopper forward kernel, and then the combine step.

use std::ops::RangeInclusive;

use undivided_core::attention::{Cached, CachedProblem};
use undivided_core::{DType, Error, ErrorKind, Result, View, ensure};
use undivided_ptx::Target;

use super::{decode_tuning, forward_tuning};
use crate::kernels::cached::combine::{self, LogSum, PartialArguments, Record, SplitTile, Tasks};
use crate::kernels::cached::cp_async::CopyWidth;
use crate::kernels::cached::pack_gqa::PackedTile;
use crate::kernels::cached::split_kv::SplitKvArguments;
use crate::kernels::helpers::THREADS;
use crate::kernels::hopper::forward::{self, KvLayout};
use crate::kernels::parts::{Features, ProblemArguments};
use crate::kernels::{Variant, cached};
use crate::plan::builder::PlanBuilder;
use crate::plan::lengths::CacheCheck;
use crate::plan::problem::KernelInputs;
use crate::plan::tensor::{ALIGNMENT, Tensor};

/// The kernels count rows, steps and places in 32 bits.
const MAX_COUNTED: usize = 1 << 30;

/// How a kernel's work is shared out. See [`SplitKvArguments`].
#[derive(Clone, Copy)]
pub struct Balance {
    pub run_blocks: usize,
    pub runs: usize,
    pub step_costs: [usize; 2],
    pub overhead: usize,
    pub margin: usize,
    pub min_cost: usize,
}

/// A main kernel, with its schedule.
struct Main {
    kernel: Variant,
    schedule: SplitKvArguments,
    /// The rows of partial results, and the most that belong to one row of the output.
    places: usize,
    max_splits: usize,
}

impl Main {
    /// It takes the sequences with so many `rows` for each KV head. Its scratch does not depend on the cache's capacity.
    fn new(
        problem: &CachedProblem,
        kernel: Variant,
        tile: &PackedTile,
        balance: Balance,
        rows: RangeInclusive<usize>,
    ) -> Result<Self> {
        let (sizes, window) = (&problem.attention.sizes, problem.attention.window);
        let Balance { run_blocks, runs, step_costs, overhead, margin, min_cost } = balance;
        let tile_rows = tile.warp_layout.rows().min(sizes.queries * tile.group);
        let (room, places, max_splits) = if tile.batch_invariant {
            let room = decode_tuning::invariant_splits(sizes.heads);
            let fewest_queries = if problem.attention.is_packed() { 1 } else { sizes.queries };
            (room, sizes.sequences * sizes.heads * room, (room / fewest_queries).max(1))
        } else {
            (tile_rows, if runs > 1 { 2 * runs * run_blocks * tile_rows } else { 0 }, runs)
        };
        let seen = window.left.zip(window.right).map_or(sizes.keys, |(left, right)| {
            sizes.keys.min(left as usize + right as usize + tile_rows.div_ceil(tile.group) + 1)
        });
        let max_steps = seen.div_ceil(tile.keys) + 1;
        let (all_rows, tile_height) = (sizes.batch * sizes.queries * tile.group, tile.warp_layout.rows());
        let taken = all_rows.checked_div(*rows.start()).map_or(sizes.sequences, |most| sizes.sequences.min(most));
        let tiles = (taken + all_rows / tile_height).min(taken * rows.end().div_ceil(tile_height));
        let units = if tile.batch_invariant { max_splits } else { 1 };
        let rounds = tiles.saturating_mul(sizes.kv_heads.div_ceil(run_blocks));
        let line = rounds.saturating_mul(2 * max_steps * step_costs[1] + units * (overhead + min_cost));
        ensure!(
            line.max(places).max(sizes.rows()) <= MAX_COUNTED,
            Unsupported,
            "{} sequences with {} rows of queries and a capacity of {} are too much for one call; split the batch",
            sizes.sequences,
            sizes.rows(),
            sizes.keys
        );
        let schedule = SplitKvArguments {
            kv_heads: sizes.kv_heads as i32,
            run_blocks: run_blocks as i32,
            runs: runs as i32,
            step_costs: step_costs.map(|width| width as i32),
            overhead: overhead as i32,
            margin: margin as i32,
            min_cost: min_cost as i32,
            max_steps: max_steps as i32,
            room: room as i32,
            min_rows: *rows.start() as i32,
            max_rows: *rows.end() as i32,
        };
        Ok(Self { kernel, schedule, places: places.max(1), max_splits })
    }

    fn blocks(&self) -> usize {
        (self.schedule.runs * self.schedule.run_blocks) as usize
    }
}

/// The main kernels: one, or two where batch invariance needs each sequence of a packed batch to choose its own.
fn choose(problem: &CachedProblem, features: Features, builder: &PlanBuilder) -> Result<[Option<Main>; 2]> {
    let (attention, chip, copy_width) = (&problem.attention, builder.chip, copy_width(problem));
    let decode_config = |problem: &CachedProblem| {
        decode_tuning::choose(problem, features, copy_width, chip).ok_or_else(|| too_wide(problem, chip.shared_bytes))
    };
    let decode = |(config, blocks), rows| {
        let balance = decode_tuning::balance(problem, &config, blocks);
        Main::new(problem, Variant::Decode(config, builder.target), &config.tile(), balance, rows).map(Some)
    };
    let (narrow, least_rows) = (decode_config(problem)?, forward_tuning::least_rows(problem, chip));
    // Only the decode kernel skips a block mask's unlisted keys, and loads a bias or a boolean mask.
    let may_be_wide = builder.target == Target::Hopper && attention.block_mask.is_none() && !features.loads_per_score();
    let wide = (may_be_wide && forward_tuning::most_rows(problem) >= least_rows)
        .then(|| forward_tuning::choose(problem, &narrow.0, chip))
        .flatten()
        .map(|(config, tile)| {
            let balance = forward_tuning::balance(problem, &tile, chip);
            let least_rows = if problem.cache.batch_invariant { least_rows } else { 0 };
            Main::new(problem, Variant::Forward(config), &tile, balance, least_rows..=MAX_COUNTED)
        });
    match wide {
        Some(wide)
            if problem.cache.batch_invariant && attention.is_packed() && attention.sizes.group() < least_rows =>
        {
            // Most of the shorter sequences have one query.
            let mut short = *problem;
            short.attention.sizes.queries = attention.sizes.sequences.min(attention.sizes.queries);
            Ok([Some(wide?), decode(decode_config(&short)?, 0..=least_rows - 1)?])
        }
        // Its steps cost more, so it can count fewer of them than the decode kernel.
        Some(wide) if wide.is_ok() || problem.cache.batch_invariant => Ok([Some(wide?), None]),
        _ => Ok([decode(narrow, 0..=MAX_COUNTED)?, None]),
    }
}

/// `q` is as the main kernel takes it. This takes `check` if the combine step can do it.
pub fn launch(
    builder: &mut PlanBuilder,
    pass: &Cached,
    q: Tensor,
    (features, inputs): (Features, &KernelInputs),
    check: &mut Option<CacheCheck>,
) -> Result<()> {
    let (problem, attention, sizes) = (&pass.problem, &pass.problem.attention, &pass.problem.attention.sizes);
    let ProblemArguments { geometry, scoring, .. } = inputs.arguments;
    let mains = choose(problem, features, builder)?;
    let first = mains[0].as_ref().expect("there is a main kernel");
    let by_tiles = matches!(first.kernel, Variant::Forward(_)) && !problem.cache.batch_invariant;
    let out = Tensor::of(&pass.out);
    let (stored, dim) = (builder.tma_compatible(&out), sizes.value_dim.next_multiple_of(ALIGNMENT / out.dtype.bytes()));
    let records = match by_tiles {
        true => [1, 1, first.blocks(), SplitTile::WORDS],
        false => [sizes.batch, sizes.queries, sizes.heads, Record::WORDS],
    };
    let partial = PartialArguments {
        records: builder.scratch_tensor(DType::I32, records).arguments(),
        values: builder.scratch(first.places * dim * size_of::<f32>()),
        log_sums: builder.scratch(first.places * LogSum::BYTES),
        places: first.places as i32,
        dim: dim as i32,
    };
    let lse = pass.lse.map(|address| attention.lse_layout().map(|layout| layout.at(address).broadcastable::<3>()));
    let lse = Tensor::optional(lse.transpose()?).permuted([0, 2, 1, 3]).arguments();
    let caches = [&attention.k, &attention.v].map(Tensor::of);
    for main in mains.iter().flatten().filter(|_| sizes.sequences > 0) {
        let arguments = cached::Arguments {
            q: q.arguments(),
            k: caches[0].arguments(),
            v: caches[1].arguments(),
            out: stored.arguments(),
            lse,
            partial,
            geometry,
            scoring,
            cache: super::cache_arguments(problem),
            schedule: main.schedule,
            early_steps: decode_tuning::EARLY_STEPS,
        };
        if let Variant::Forward(forward::Config { kv: KvLayout::Cache { box_keys, .. }, .. }) = main.kernel {
            // Without TMA loads, any tensor map does.
            let [k, v] = caches.map(|cache| box_keys.map_or_else(|| q.map(1, false), |keys| cache.map(keys, false)));
            builder.launch(main.kernel, main.blocks(), &forward::SplitArguments { main: arguments, maps: [k?, v?] });
        } else {
            builder.launch(main.kernel, main.blocks(), &arguments);
        }
        builder.add_optional(&inputs.optional);
    }
    if first.max_splits > 1 || attention.is_packed() {
        let inline = check.take_if(|check| check.shares == 1 && !attention.is_packed() && !by_tiles);
        let arguments = combine::Arguments {
            partial,
            out: stored.arguments(),
            lse,
            geometry,
            cache: inline.map(|check| check.arguments).unwrap_or_default(),
            batch: sizes.batch as i32,
            max_splits: first.max_splits as i32,
            main_blocks: first.blocks() as i32,
            tile_rows: first.schedule.room,
            unit: scoring.unit,
            unit_log2: scoring.unit_log2,
        };
        let rows = [sizes.rows(), dim.div_ceil(combine::COLUMNS)];
        let config = decode_tuning::combine(problem, rows[0] * rows[1], inline.map(|check| check.config), builder.chip);
        if by_tiles {
            let config = combine::Config { tasks: Tasks::SplitTiles, depth: forward_tuning::COMBINE_DEPTH, ..config };
            let for_a_tile = (first.schedule.room as usize * dim / combine::TILE_COLUMNS).div_ceil(THREADS);
            builder.launch(Variant::Combine(config, builder.target), first.blocks() * for_a_tile, &arguments);
        } else {
            builder.launch_tasks(Variant::Combine(config, builder.target), &rows, config.row_threads(), &arguments)?;
        }
    }
    builder.copy_out(&stored, &out)
}

fn too_wide(CachedProblem { attention, .. }: &CachedProblem, bytes: u32) -> Error {
    let (dim, value_dim, dtype) = (attention.sizes.dim, attention.sizes.value_dim, attention.dtype);
    let message = format!(
        "no tile for head dims {dim} and {value_dim} in {dtype} fits this GPU's {bytes} bytes of shared memory"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn copy_width(problem: &CachedProblem) -> CopyWidth {
    let of = |cache: &View| match Tensor::of(cache) {
        cache if cache.has_aligned_rows(ALIGNMENT) => CopyWidth::Bytes16,
        cache if cache.has_aligned_rows(4) || cache.dtype == DType::F32 => CopyWidth::Bytes4,
        _ => CopyWidth::Elements,
    };
    of(&problem.attention.k).min(of(&problem.attention.v))
}
