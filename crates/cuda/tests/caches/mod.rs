//! The plans of attention over a cache: what they need, and that their kernels assemble.

use undivided_cases::is_quick;
use undivided_core::DType::{self, Bf16, F16, F32};
use undivided_core::attention::{
    Cache, CacheWrite, Cached, CachedProblem, Call, Causal, Forward, Problem, QueryPositions, Rotary,
};
use undivided_core::{ErrorKind, Result, View};
use undivided_cuda::kernels::{Scheduler, Variant};
use undivided_cuda::plan::{self, Chip, Plan};
use undivided_ptx::launch::Launch;

use crate::{MMA_CARDS, assert_plans_are_clean};

#[derive(Clone, Copy)]
struct Serving {
    dtype: DType,
    is_fp8: bool,
    /// Of keys and of values, which are latent at 576.
    dims: [usize; 2],
    sequences: usize,
    queries: usize,
    capacity: usize,
    page_size: Option<usize>,
    /// An append, padding and every change to the scores.
    has_all_options: bool,
    /// Every change to the scores, and a window if the cache is contiguous.
    changes_scores: bool,
    has_tree_mask: bool,
    is_packed: bool,
    batch_invariant: bool,
}

const PLAIN: Serving = Serving {
    dtype: Bf16,
    is_fp8: false,
    dims: [128; 2],
    sequences: 8,
    queries: 1,
    capacity: 4096,
    page_size: None,
    has_all_options: false,
    changes_scores: false,
    has_tree_mask: false,
    is_packed: false,
    batch_invariant: false,
};

impl Serving {
    fn plan(&self, chip: &Chip) -> Result<Plan> {
        let Self { dtype, dims: [dim, value_dim], sequences, queries, capacity, .. } = *self;
        let view = |at: u64, dtype, shape: &[usize]| View::contiguous("it", at << 48, dtype, shape).unwrap();
        let tokens = |at, heads, dim| match self.is_packed {
            true => view(at, dtype, &[sequences * queries, heads, dim]),
            false => view(at, dtype, &[sequences, queries, heads, dim]),
        };
        let (size, list) = (self.page_size.unwrap_or(capacity), view(1, DType::I32, &[sequences]));
        let stored = if self.is_fp8 { DType::F8E4M3 } else { dtype };
        let [k, mut v] = [(2, dim), (3, value_dim)].map(|(at, dim)| view(at, stored, &[sequences, size, 8, dim]));
        if dim == 576 {
            v = View::new("v", k.address, stored, v.shape(), k.strides())?;
        }
        let mut call = Call { causal: Causal::BottomRight, ..Call::new(tokens(4, 32, dim), k, v) };
        let pages = self.page_size.map(|size| view(5, DType::I32, &[sequences, capacity / size]));
        let mut cache = Cache { pages, batch_invariant: self.batch_invariant, ..Cache::new(list) };
        if self.has_all_options || self.changes_scores {
            let of_heads = Some(view(6, F32, &[32]));
            let left = if self.has_all_options || pages.is_none() { 50_000 } else { -1 };
            call = Call { window: [left, 0], softcap: Some(30.0), alibi: of_heads, sinks: of_heads, ..call };
        }
        if self.has_all_options {
            let table = view(7, F32, &[capacity, 16]);
            cache.rotary = Some(Rotary { cos: table, sin: table, interleaved: false, queries: QueryPositions::Own });
            (cache.new_k, cache.new_v) = (Some(tokens(8, 8, dim)), Some(tokens(9, 8, value_dim)));
            cache.starts = Some(list);
        }
        cache.tree_mask = self.has_tree_mask.then(|| view(12, DType::Bool, &[sequences, 1, queries, queries]));
        cache.query_offsets = self.is_packed.then(|| view(10, DType::I32, &[sequences + 1]));
        plan::cached(&Cached::new(CachedProblem::new(&call, &cache)?, &tokens(11, 32, value_dim), None)?, chip, true)
    }
}

#[test]
fn scratch_does_not_grow_with_the_capacity() {
    for (queries, batch_invariant) in [(1, false), (1, true), (500, false), (500, true)] {
        let scratch =
            |capacity| Serving { capacity, queries, batch_invariant, ..PLAIN }.plan(&Chip::H100).unwrap().scratch_bytes;
        assert_eq!(scratch(512), scratch(1 << 22));
        assert!(scratch(512) < 40 << 20, "{} bytes", scratch(512));
    }
}

/// A packed batch launches two kernels, and each counts only the sequences that it can take.
#[test]
fn large_invariant_batches_are_planned() {
    for (sequences, queries) in [(4, 16384), (2048, 1)] {
        let large = Serving { sequences, queries, capacity: 1 << 20, page_size: Some(16), ..PLAIN };
        let plan = Serving { is_packed: true, batch_invariant: true, ..large }.plan(&Chip::H100).unwrap();
        assert!(matches!(
            plan.launches[..],
            [Launch { kernel: Variant::Forward(_), .. }, Launch { kernel: Variant::Decode(..), .. }, ..]
        ));
    }
}

#[test]
fn what_the_kernels_cannot_take_is_named() {
    for (serving, chip, words) in [
        (Serving { dims: [584, 64], ..PLAIN }, Chip::H100, "1 to 576"),
        (
            Serving { sequences: 1 << 20, capacity: 1 << 20, page_size: Some(16), ..PLAIN },
            Chip::H100,
            "split the batch",
        ),
        (Serving { dims: [568, 512], dtype: F32, ..PLAIN }, Chip::RTX_4090, "shared memory"),
    ] {
        let error = serving.plan(&chip).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(words), "{error}");
    }
}

/// Each kind of head takes few rows and many, plainly and with every option. The other cards take turns.
#[test]
fn kernels_assemble_cleanly() {
    let kinds = [
        (Bf16, [128; 2]),
        (F16, [64; 2]),
        (Bf16, [256; 2]),
        (Bf16, [576, 512]),
        (F32, [128; 2]),
        (F16, [47, 100]),
        (F16, [192, 128]),
        (Bf16, [160; 2]),
        (Bf16, [512; 2]),
    ];
    let count = if is_quick() { 1 } else { usize::MAX };
    let servings = kinds.into_iter().flat_map(|(dtype, dims)| {
        [(1, false, false), (1, true, true), (512, false, false), (512, true, true), (512, true, false)].map(
            |(queries, has_all_options, batch_invariant)| {
                let page_size = Some(if has_all_options { 5 } else { 16 });
                let (is_packed, capacity) = (has_all_options, if batch_invariant { 1 << 16 } else { 4096 });
                Serving {
                    dtype,
                    dims,
                    queries,
                    capacity,
                    page_size,
                    has_all_options,
                    is_packed,
                    batch_invariant,
                    ..PLAIN
                }
            },
        )
    });
    let dealt = servings.take(count).enumerate().flat_map(|(turn, serving)| {
        let cards = [(Chip::H100, "sm_90a")].into_iter().chain((turn % 3 == 0).then_some(MMA_CARDS[turn / 3 % 4]));
        cards.map(move |(chip, architecture)| (serving.plan(&chip).unwrap(), architecture))
    });
    assert_plans_are_clean(dealt);
}

#[test]
fn fp8_caches_assemble_cleanly() {
    let kinds =
        [(Bf16, [128; 2]), (F16, [64; 2]), (Bf16, [256; 2]), (Bf16, [576, 512]), (F32, [128; 2]), (F16, [47, 100])];
    let servings = kinds.into_iter().flat_map(|(dtype, dims)| {
        [(1, false), (1, true), (512, false), (512, true)].map(|(queries, all)| {
            let page_size = Some(if all { 5 } else { 16 });
            Serving { dtype, is_fp8: true, dims, queries, page_size, has_all_options: all, is_packed: all, ..PLAIN }
        })
    });
    let dealt = servings.take(if is_quick() { 1 } else { usize::MAX }).enumerate().flat_map(|(turn, serving)| {
        let cards = [(Chip::H100, "sm_90a")].into_iter().chain((turn % 3 == 2).then_some(MMA_CARDS[turn / 3 % 4]));
        cards.map(move |(chip, architecture)| (serving.plan(&chip).unwrap(), architecture))
    });
    assert_plans_are_clean(dealt);
}

#[test]
fn drafts_assemble_cleanly() {
    let draft = |queries| Serving { queries, page_size: Some(16), has_tree_mask: true, ..PLAIN };
    let plans = [(4, Chip::H100, "sm_90a"), (32, Chip::H100, "sm_90a"), (32, Chip::A100, "sm_80")];
    assert_plans_are_clean(plans.into_iter().map(|(queries, chip, name)| (draft(queries).plan(&chip).unwrap(), name)));
}

#[test]
fn prompts_take_whole_tiles_and_assemble_cleanly() {
    let dims =
        [[128; 2], [64; 2], [96; 2], [192, 128], [256; 2]].into_iter().take(if is_quick() { 1 } else { usize::MAX });
    let caches = [(None, 8192), (Some(16), 16384), (Some(256), 1 << 18)];
    let servings = dims.flat_map(|dims| caches.map(|cache| (dims, cache))).flat_map(|(dims, (page_size, capacity))| {
        [false, true].map(|changes_scores| Serving {
            dims,
            queries: 8192,
            page_size,
            capacity,
            changes_scores,
            ..PLAIN
        })
    });
    assert_plans_are_clean(servings.map(|serving| {
        let plan = serving.plan(&Chip::H100).unwrap();
        assert!(matches!(plan.launches[0].kernel, Variant::Forward(it) if it.scheduler == Scheduler::WholeTiles));
        (plan, "sm_90a")
    }));
}

#[test]
fn writing_by_slots_assembles_cleanly() {
    let view = |at: u64, dtype, shape: &[usize]| View::contiguous("it", at << 48, dtype, shape).unwrap();
    let kinds = [(Bf16, Bf16, 128, DType::I64), (F32, F32, 570, DType::I32), (Bf16, DType::F8E4M3, 128, DType::I32)];
    assert_plans_are_clean(kinds.into_iter().flat_map(|(dtype, stored, dim, slot_type)| {
        let ([k, v], new) = ([1, 2].map(|at| view(at, stored, &[9, 16, 8, dim])), view(3, dtype, &[5, 8, dim]));
        let pass = CacheWrite::new(&k, &v, &new, Some(&new), &view(4, slot_type, &[5])).unwrap();
        [(Chip::H100, "sm_90a"), MMA_CARDS[0]].map(|(chip, name)| (plan::write_cache(&pass, &chip).unwrap(), name))
    }));
}

/// One launch does a masked decoding step, with the same kernel as the keys grow, and one more combines its splits.
#[test]
fn masked_decoding_takes_the_decode_kernel_and_assembles_cleanly() {
    // Type, head dim, queries, and whether V is K.
    let kinds = [
        (Bf16, 128, 1, false),
        (F16, 64, 16, false),
        (Bf16, 256, 1, false),
        (Bf16, 256, 8, true),
        (F32, 128, 1, false),
        (Bf16, 512, 1, false),
    ];
    let kinds = kinds.into_iter().take(if is_quick() { 1 } else { usize::MAX });
    let steps = kinds.flat_map(|kind| [(true, None), (false, Some(kind.0)), (true, Some(F32))].map(|it| (kind, it)));
    assert_plans_are_clean(steps.enumerate().map(|(turn, step @ ((dtype, dim, queries, is_mla), (masks, bias)))| {
        let (chip, architecture) = if turn % 4 == 3 { MMA_CARDS[turn / 4 % 4] } else { (Chip::H100, "sm_90a") };
        let [plan, next] = [4096, 4097].map(|keys| {
            let view = |at: u64, dtype, shape: &[usize]| View::contiguous("it", at << 48, dtype, shape).unwrap();
            let [q, out] = [1, 2].map(|at| view(at, dtype, &[2, queries, 32, dim]));
            let [k, v] = [3, if is_mla { 3 } else { 4 }].map(|at| view(at, dtype, &[2, keys, 8, dim]));
            let scores = |dtype| view(5, dtype, &[2, 1, queries, keys]);
            let call = Call { mask: masks.then(|| scores(DType::Bool)), bias: bias.map(scores), ..Call::new(q, k, v) };
            // The bias that comes beside a mask also has every other change to the scores.
            let of_heads = (masks && bias.is_some()).then(|| view(6, F32, &[32]));
            let (softcap, window) = (of_heads.and(Some(30.0)), of_heads.map_or(call.window, |_| [50_000, 0]));
            let call = Call { softcap, window, alibi: of_heads, sinks: of_heads, ..call };
            plan::forward(&Forward::new(Problem::new(&call).unwrap(), &out, None, None).unwrap(), &chip, true).unwrap()
        });
        let kernels: Vec<_> = plan.launches.iter().map(|launch| launch.kernel).collect();
        assert!(matches!(kernels[..], [Variant::Decode(..), Variant::Combine(..)]), "{step:?}: {kernels:?}");
        assert_eq!(next.launches[0].kernel, kernels[0]);
        (plan, architecture)
    }));
}
