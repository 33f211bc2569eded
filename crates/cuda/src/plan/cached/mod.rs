//! The launches of attention over a cache. Nothing here depends on a length, so one plan serves every step.

mod few_queries;
mod pacing;
mod prefill_tuning;
mod tuning;

use undivided_core::attention::{Cached, CachedProblem, Problem};
use undivided_core::{DType, Error, ErrorKind, Result, View, ensure};
use undivided_ptx::{Float, Target, warp};

pub use self::few_queries::few_queries;
use self::pacing::Pacing;
use super::builder::PlanBuilder;
use super::lengths::{self, CacheCheck, Results};
use super::tensor::{ALIGNMENT, Tensor, float};
use super::{Chip, Plan, problem};
use crate::kernels::Variant;
use crate::kernels::cached::combine::{self, Level, PartialArguments, Record};
use crate::kernels::cached::loading::Grain;
use crate::kernels::cached::schedule::Piece;
use crate::kernels::cached::slots::{ListArguments, SlotArguments};
use crate::kernels::cached::{append, decode, prefill, seams};
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::{Features, ProblemArguments};

/// Those of latent attention.
const MAX_DIMS: [usize; 2] = [576, 512];

pub fn cached(pass: &Cached, chip: &Chip) -> Result<Plan> {
    let (problem, attention, mut builder) = (&pass.problem, &pass.problem.attention, PlanBuilder::new(chip, false)?);
    let sizes = &attention.sizes;
    for ((name, dim), most) in [("q", sizes.dim), ("v_cache", sizes.value_dim)].into_iter().zip(MAX_DIMS) {
        ensure!(dim <= most, Unsupported, "{name} has head dim {dim}; over a cache the GPU takes 1 to {most}");
    }
    let features = problem::features(attention, Side::Queries);
    let shared = problem::arguments(&mut builder, attention, &features)?;
    let q = append(&mut builder, problem, features, &shared)?;
    // Null lengths say that all slots are in use.
    let mut check = (problem.cache.lengths.address != 0).then(|| CacheCheck::new(problem, &builder));
    let results = Results::of_forward(attention, &pass.out, pass.lse, None);
    if sizes.rows() == 0 {
        lengths::check(&mut builder, attention, check, &results)?;
        return Ok(builder.finish());
    }

    let (config, blocks) =
        tuning::choose(problem, features, grain(attention), chip).ok_or_else(|| too_wide(attention, chip))?;
    let prefill = prefill(problem, &config, &builder);
    let narrow = || (config, Pacing::by_kv_heads(problem, &config, blocks));
    let (config, pacing) = prefill.map_or_else(narrow, |(wide, pacing)| (wide.tiles, pacing));
    let (schedule, [places, most_parts]) = pacing.schedule(problem, &config)?;
    let (out, dim) = (Tensor::of(&pass.out), config.padded(sizes.value_dim));
    let mappable_out = builder.tma_compatible(&out);
    let (blocks, has_parts) = (pacing.runs * pacing.crew, most_parts > 1 || attention.is_packed());
    let records =
        prefill.map_or([sizes.batch, sizes.queries, sizes.heads, Record::WORDS], |_| [1, 1, blocks, Piece::WORDS]);
    let partial = PartialArguments {
        records: builder.scratch_tensor(DType::I32, records).arguments(),
        values: builder.scratch(places * dim * size_of::<f32>()),
        levels: builder.scratch(places * Level::BYTES),
        places: places as i32,
        dim: dim as i32,
    };
    let lse = pass.lse.map(|address| attention.lse_layout().map(|layout| layout.at(address).broadcastable::<3>()));
    let lse = Tensor::optional(lse.transpose()?).permuted([0, 2, 1, 3]).arguments();
    let ProblemArguments { geometry, scoring, .. } = shared;
    if sizes.sequences > 0 {
        let caches = [&attention.k, &attention.v].map(Tensor::of);
        let (ready, [q, k, v, out]) = (q, [q, caches[0], caches[1], mappable_out].map(|it| it.arguments()));
        let arguments = decode::Arguments {
            q,
            k,
            v,
            out,
            lse,
            partial,
            geometry,
            scoring,
            slots: slots(problem),
            schedule,
            early_steps: tuning::EARLY_STEPS,
        };
        if let Some((wide, _)) = prefill {
            // Without tensor copies, any map does.
            let [k, v] =
                caches.map(|cache| wide.box_keys.map_or_else(|| ready.map(1, false), |keys| cache.map(keys, false)));
            builder.launch(Variant::Prefill(wide), blocks, &prefill::Arguments { main: arguments, maps: [k?, v?] });
            if has_parts {
                let seams = seams::Config { tiles: config, depth: prefill_tuning::SEAM_DEPTH };
                builder.launch(Variant::Seams(seams), blocks * seams.blocks(schedule.room as usize), &arguments);
            }
        } else {
            builder.launch(Variant::Decode(config, builder.target), blocks, &arguments);
        }
    }
    if has_parts && prefill.is_none() {
        let tasks = [sizes.rows(), dim.div_ceil(combine::COLUMNS)];
        let inline = check.take_if(|check| check.shares == 1 && !attention.is_packed());
        let config = tuning::combine(problem, tasks[0] * tasks[1], inline.map(|check| check.config), chip);
        let arguments = combine::Arguments {
            partial,
            out: mappable_out.arguments(),
            lse,
            geometry,
            cache: inline.map(|check| check.arguments).unwrap_or_default(),
            batch: sizes.batch as i32,
            most_parts: most_parts as i32,
            unit: scoring.unit,
            unit_log2: scoring.unit_log2,
        };
        builder.launch_tasks(Variant::Combine(config, builder.target), &tasks, config.threads(), &arguments)?;
    }
    builder.copy_out(&mappable_out, &out)?;
    if check.is_some() {
        lengths::check(&mut builder, attention, check, &results)?;
    }
    Ok(builder.finish())
}

/// The kernel for many rows, where it is faster than `narrow`. Its line is longer, so it takes less.
fn prefill(
    problem: &CachedProblem,
    narrow: &decode::Config,
    builder: &PlanBuilder,
) -> Option<(prefill::Config, Pacing)> {
    let applies = builder.target == Target::Hopper && problem.attention.sizes.sequences > 0;
    let config = prefill_tuning::choose(problem, narrow, builder.chip).filter(|_| applies)?;
    let pacing = prefill_tuning::pacing(problem, &config, builder.chip);
    pacing.schedule(problem, &config.tiles).is_ok().then_some((config, pacing))
}

fn too_wide(problem: &Problem, chip: &Chip) -> Error {
    let (dim, value_dim, dtype, bytes) = (problem.sizes.dim, problem.sizes.value_dim, problem.dtype, chip.shared_bytes);
    let message = format!(
        "no tile for head dims {dim} and {value_dim} in {dtype} fits this GPU's {bytes} bytes of shared memory"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn grain(problem: &Problem) -> Grain {
    let of = |cache: &View| match Tensor::of(cache) {
        cache if cache.has_aligned_rows(ALIGNMENT) => Grain::Chunks,
        cache if cache.has_aligned_rows(4) || cache.dtype == DType::F32 => Grain::Words,
        _ => Grain::Halves,
    };
    of(&problem.k).min(of(&problem.v))
}

pub fn slots(problem: &CachedProblem) -> SlotArguments {
    let (cache, table) = (&problem.cache, Tensor::optional(problem.cache.pages));
    let list = |view: Option<View>| {
        let list = Tensor::optional(view);
        ListArguments { address: list.address, stride: list.strides[0] }
    };
    let new_keys = cache.new_k.map_or(0, |new_k| if problem.attention.is_packed() { 1 } else { new_k.shape()[1] });
    SlotArguments {
        lengths: list(Some(cache.lengths)),
        rows: list(cache.rows),
        starts: list(cache.starts),
        new_keys: new_keys as i32,
        row_count: problem.row_count() as i32,
        page_count: problem.page_count() as i32,
        table: table.address,
        table_strides: [table.strides[0], table.strides[1]],
        last_entry: table.shape[1] as i32 - 1,
    }
}

/// Adds the launch that appends and rotates, if there is anything to do. Gives the queries as the main kernel takes
/// them.
fn append(
    builder: &mut PlanBuilder,
    problem: &CachedProblem,
    features: Features,
    shared: &ProblemArguments,
) -> Result<Tensor> {
    let (CachedProblem { attention, cache }, sizes) = (problem, &problem.attention.sizes);
    let (q, element): (Tensor, Float) = (Tensor::of(&attention.q), float(attention.dtype));
    let padded_dim = sizes.dim.next_multiple_of(ALIGNMENT / element.bytes());
    let ready = match cache.rotary {
        Some(_) => builder.scratch_tensor(q.dtype, [sizes.batch, sizes.queries, sizes.heads, padded_dim]),
        None => builder.copy_in(&q)?,
    };
    let [new_keys, kv_heads] = cache.new_k.map_or([0; 2], |new_k| [new_k.shape()[1], sizes.kv_heads]);
    let [queries, heads] = cache.rotary.map_or([0; 2], |_| [sizes.queries, sizes.heads]);
    let extents = [sizes.batch.min(sizes.sequences), new_keys.max(queries), kv_heads + heads];
    let value_dim = cache.new_v.map_or(0, |_| sizes.value_dim);
    let config = append::Config {
        element,
        dim: sizes.dim,
        padded_dim,
        value_dim,
        overlaid: if problem.is_mla() { value_dim } else { 0 },
        batching: features.batching,
        page_size: cache.pages.map(|_| problem.page_size()),
        rotation: cache.rotary.map(|rotary| append::Rotation {
            float: float(rotary.cos.dtype),
            pairs: rotary.pairs(),
            interleaved: rotary.interleaved,
            queries: rotary.queries,
        }),
    };
    let arguments = append::Arguments {
        sources: [Tensor::optional(cache.new_k), Tensor::optional(cache.new_v), q].map(|it| it.arguments()),
        targets: [Tensor::of(&attention.k), Tensor::of(&attention.v), ready].map(|it| it.arguments()),
        tables: [cache.rotary.map(|it| it.cos), cache.rotary.map(|it| it.sin)]
            .map(|it| Tensor::optional(it).arguments()),
        last_position: cache.rotary.map_or(0, |rotary| rotary.positions() as i32 - 1),
        extents: extents.map(|extent| extent as i32),
        kv_heads: kv_heads as i32,
        geometry: shared.geometry,
        slots: slots(problem),
    };
    builder.launch_tasks(Variant::Append(config, builder.target), &extents, warp::LANES, &arguments)?;
    Ok(ready)
}
