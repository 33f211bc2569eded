//! The table of cases over a cache.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use undivided_core::DType::{self, Bf16, F16, F32};
use undivided_core::attention::{Causal, QueryPositions};

use super::{Case, Fault, Fp8, Rotation, Tables};
use crate::{Fill, Operand, Storage, Tier};

/// All cases up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let all = [
        shapes(),
        features(),
        trees(),
        many_rows(),
        prompts(),
        hard_inputs(),
        faults(),
        large(),
        fp8(),
        (0..40).map(random).collect(),
    ];
    all.into_iter().flatten().filter(|case| case.size() <= tier).collect()
}

fn base(name: &str) -> Case {
    Case::new(name, &[150, 0, 33, 64], [8, 2, 64])
}

impl Case {
    fn queries(self, each: usize) -> Self {
        Self { queries: vec![each; self.lengths.len()], ..self }
    }

    fn ragged(self, queries: &[usize]) -> Self {
        Self { queries: queries.to_vec(), packed: true, ..self }
    }

    fn paged(self, size: usize) -> Self {
        Self { page_size: Some(size), ..self }
    }

    fn appending(self, new: usize) -> Self {
        Self { new, ..self }
    }

    fn rotating(self, dtype: DType, pairs: usize, interleaved: bool, queries: QueryPositions) -> Self {
        Self { rotation: Some(Rotation { dtype, pairs, interleaved, queries }), ..self }
    }

    fn invariant(self) -> Self {
        Self { batch_invariant: true, ..self }
    }

    /// With FP8 caches, whose scales have `shape`, and are no powers of 2.
    fn in_fp8(self, shape: &[usize]) -> Self {
        let of = |first: f64| {
            Fill::by(move |[.., sequence, head]| first + 0.23 * (head % 4) as f64 + 0.1 * (sequence % 3) as f64)
        };
        let scales = [0.7, 1.3].map(|first| Some(Operand::new(F32, shape, of(first))));
        Self { name: format!("fp8/{}", self.name), fp8: Some(Fp8 { scales, has_fp8_tokens: false }), ..self }
    }

    /// All scores are equal, so an output is the mean of the slots that it sees.
    fn counting(self, q: f64, k: f64, known: f64) -> Self {
        Self { fills: [Fill::all(q), Fill::all(k), Fill::by(|at| at[1] as f64)], known: Some(known), ..self }
    }
}

fn slopes(shape: &[usize]) -> Option<Operand> {
    Some(Operand::new(F32, shape, Fill::by(|[.., sequence, head]| 0.3 / (1 + head + sequence) as f64)))
}

fn sinks(dtype: DType, heads: usize) -> Option<Operand> {
    Some(Operand::new(dtype, &[heads], Fill::normal(9, 3.0)))
}

fn latent(name: &str, lengths: &[usize], heads: usize) -> Case {
    Case { value_dim: 512, latent: true, ..Case::new(name, lengths, [heads, 1, 576]) }
}

/// Drafts that are binary trees, with other parents in each sequence.
fn trees() -> Vec<Case> {
    let draft = |case: Case, queries: usize, batch: usize| {
        let is_ancestor = |[sequence, _, query, key]: [usize; 4]| {
            let parent = |&node: &usize| (node > 0).then(|| node.saturating_sub(1 + sequence % 2) / 2);
            std::iter::successors(Some(query), parent).any(|node| node == key)
        };
        let tree_mask = Some(Operand::mask(&[batch, 1, queries, queries], is_ancestor));
        Case { tree_mask, causal: Causal::No, ..case.queries(queries).appending(queries) }
    };
    vec![
        draft(base("tree/few_rows").paged(5), 4, 4),
        Case { starts: Some(vec![9, 0, 33, 1]), dtype: F32, ..draft(base("tree/shared"), 7, 1) },
        Case { causal: Causal::BottomRight, ..draft(base("tree/many_rows").paged(16), 13, 4) },
    ]
}

fn shapes() -> Vec<Case> {
    let mut cases = Vec::new();
    let dims =
        [[1, 3], [8, 8], [46, 46], [63, 17], [80, 80], [128, 128], [192, 128], [256, 256], [320, 320], [512, 512]];
    for (at, [dim, value_dim]) in dims.into_iter().enumerate() {
        for dtype in [[Bf16, F16][at % 2], F32] {
            let case = Case::new(format!("dim/{dim}, {value_dim}, {dtype}"), &[70, 21], [4, 2, dim]);
            cases.push(Case { dtype, value_dim, ..case.appending(1) });
        }
    }
    for (heads, kv_heads, queries) in [(3, 3, 1), (7, 1, 1), (16, 1, 1), (8, 1, 4), (6, 2, 19), (8, 2, 70), (71, 1, 2)]
    {
        let name = format!("rows/{heads} heads on {kv_heads}, {queries} queries");
        cases.push(Case::new(name, &[131, 9], [heads, kv_heads, 32]).queries(queries).appending(queries));
    }
    cases.extend(
        [1, 3, 4, 16, 24, 256].map(|size| base(&format!("pages/of {size}")).paged(size).appending(2).queries(2)),
    );
    for storage in [Storage::Sliced, Storage::Misaligned, Storage::Transposed, Storage::Reversed, Storage::Mirrored] {
        let case = Case::new(format!("storage/{storage:?}"), &[50, 7], [4, 2, 40]).paged(8).appending(1);
        cases.push(Case { storages: [storage; 3], ..case.rotating(F32, 8, false, QueryPositions::Own) });
    }
    let many: Vec<usize> = (0..75).map(|sequence| sequence * 37 % 50).collect();
    cases.extend([
        Case::new("lengths/one long", &[2300], [4, 1, 32]),
        Case::new("lengths/one long among short", &[20, 2100, 3, 40], [4, 2, 16]).paged(16),
        Case::new("lengths/one long in small pages", &[2100, 300], [4, 2, 16]).paged(2),
        Case::new("lengths/many", &many, [2, 1, 16]),
        Case::new("lengths/many, ragged", &many, [2, 1, 16]).ragged(&many.iter().map(|it| it % 3).collect::<Vec<_>>()),
        Case::new("ragged/decode and prefill", &[200, 0, 90, 17, 60], [8, 2, 64])
            .ragged(&[1, 75, 0, 4, 1])
            .paged(16)
            .appending(1),
        Case { causal: Causal::No, ..base("ragged/not causal").ragged(&[3, 2, 0, 20]) },
        latent("latent/16 heads", &[100, 33], 16).paged(64).appending(1),
        latent("latent/40 heads, 2 queries", &[70], 40).queries(2),
        Case { overlaid: true, dtype: F16, ..latent("latent/with new values", &[20], 4).appending(2) },
        Case { latent: true, value_dim: 20, dtype: F32, ..base("latent/narrow").appending(1) },
    ]);
    cases
}

fn features() -> Vec<Case> {
    use QueryPositions::{Fixed, Own, Rising};
    let starts = Some(vec![37, 0, 33, 5]);
    let long = |name| Case::new(name, &[1500, 40, 700], [4, 2, 16]).invariant();
    vec![
        Case { picks_rows: true, ..base("feature/rows").appending(1) },
        Case { picks_rows: true, ..base("feature/rows of a table").paged(16) },
        Case { starts: starts.clone(), ..base("feature/starts").appending(3).queries(3) },
        Case { starts: starts.clone(), ..base("feature/starts in pages").paged(16) },
        Case { starts, causal: Causal::TopLeft, ..base("feature/top left").queries(45) },
        Case { window: [40, -1], ..base("feature/window").paged(4).appending(1) },
        Case { window: [0, 0], ..base("feature/window of one").queries(5) },
        Case { window: [20, 2], causal: Causal::No, ..base("feature/window on both sides").queries(40) },
        Case { softcap: Some(2.0), ..base("feature/softcap") },
        Case { softcap: Some(2.0), dtype: F32, ..base("feature/softcap in f32") },
        Case { alibi: slopes(&[4, 8]), causal: Causal::No, ..base("feature/alibi").queries(5) },
        Case { sinks: sinks(Bf16, 8), ..base("feature/sinks").queries(3) },
        Case { scale: Some(-0.2), sinks: sinks(F32, 8), ..base("feature/negative scale and sinks") },
        base("feature/more new keys than queries").appending(7).queries(2),
        base("rotary/halves").appending(3).queries(3).rotating(Bf16, 32, false, Own),
        base("rotary/interleaved, part").appending(1).rotating(F32, 9, true, Own).paged(16),
        base("rotary/ragged").appending(1).ragged(&[2, 30, 0, 1]).rotating(F16, 24, false, Own),
        base("rotary/of queries alone").queries(2).rotating(F32, 16, true, Own),
        base("rotary/rising").appending(1).queries(3).rotating(F32, 16, true, Rising),
        Case { dtype: F32, ..base("rotary/fixed").appending(3).queries(3).rotating(F32, 16, false, Fixed) },
        long("invariant/decode").appending(1),
        Case { sinks: sinks(F32, 4), ..long("invariant/ragged").ragged(&[1, 80, 3]).appending(1).paged(16) },
        Case { window: [600, 0], starts: Some(vec![11, 3, 0]), ..long("invariant/window").ragged(&[12, 40, 1]) },
    ]
}

/// Enough rows for Hopper's wgmma kernel, whose blocks have up to 128 keys.
fn many_rows() -> Vec<Case> {
    let chunk = |name: &str| Case::new(format!("prefill/{name}"), &[700, 0, 290, 130], [8, 2, 32]);
    let mixed = |name: &str| chunk(name).ragged(&[70, 3, 1, 20]).paged(16);
    let huge = 131_072.0;
    let mut cases = vec![
        mixed("mixed").appending(1),
        Case { window: [150, -1], starts: Some(vec![37, 0, 290, 5]), ..mixed("window and starts").paged(5) },
        Case { window: [20, 200], causal: Causal::No, ..chunk("window on both sides").queries(40).paged(1) },
        Case { softcap: Some(2.0), alibi: slopes(&[4, 8]), sinks: sinks(F32, 8), ..mixed("changed scores") },
        Case { causal: Causal::TopLeft, picks_rows: true, ..chunk("top left").queries(45) },
        Case { latent: true, value_dim: 16, ..mixed("narrow latent") },
        mixed("pages of 32").paged(32),
        mixed("invariant").ragged(&[70, 9, 8, 0]).appending(1).invariant(),
        Case {
            sinks: sinks(F32, 8),
            ..Case::new("prefill/invariant, split", &[2300, 600], [8, 1, 16]).queries(5).invariant()
        },
        Case {
            window: [600, 0],
            ..Case::new("prefill/invariant, ragged and split", &[1900, 1500, 40], [8, 1, 16])
                .ragged(&[1, 7, 30])
                .invariant()
        },
        Case::new("prefill/invariant, many heads", &[1100, 70], [40, 1, 16]).ragged(&[1, 2]).paged(16).invariant(),
        mixed("pages of 256").paged(256),
        Case { window: [300, -1], starts: Some(vec![37, 0, 9, 5]), ..chunk("starts without pages").queries(40) },
        Case::new("prefill/a prompt", &[0], [3, 3, 16]).queries(600).appending(600),
        Case::new("prefill/more queries than keys", &[100], [5, 1, 16]).queries(170),
        Case::new("prefill/one tile, long", &[2300], [12, 1, 16]).queries(9).paged(24),
        Case::new("prefill/huge scores", &[1025], [64, 1, 64]).counting(huge, huge, 512.0),
        Case { fault: Some(fault("pages", &[0], |tables| tables.pages[0][9] = 9999)), ..mixed("a bad page") },
        Case { fault: Some(fault("cu_seqlens_q", &[1, 2], |tables| tables.offsets[2] = -3)), ..mixed("bad offsets") },
        latent("prefill/latent", &[300, 33], 128).paged(64).appending(1),
    ];
    for (at, [dim, value_dim]) in
        [[8, 8], [80, 80], [128, 128], [192, 128], [256, 256], [64, 320]].into_iter().enumerate()
    {
        let case = Case::new(format!("prefill/dim {dim}, {value_dim}"), &[450, 21], [4, 1, dim]).ragged(&[35, 1]);
        cases.push(Case { dtype: [Bf16, F16][at % 2], value_dim, ..case.paged(16) });
    }
    cases
}

/// On Hopper, a chip of 2 SMs takes these as whole tiles.
fn prompts() -> Vec<Case> {
    let prompt = |name: &str| Case::new(format!("prompt/{name}"), &[77, 0], [4, 2, 16]).queries(381).appending(381);
    let is_padding = Fault { is_padding: true, ..fault("rows", &[0], |tables| tables.rows[0] = -1) };
    let mut cases = vec![
        prompt("contiguous"),
        Case { picks_rows: true, ..prompt("rows of a table").paged(32) },
        Case { picks_rows: true, window: [150, -1], starts: Some(vec![37, 0]), ..prompt("window and starts") },
        Case { window: [20, 200], causal: Causal::No, ..prompt("window on both sides") },
        Case { causal: Causal::No, ..prompt("not causal").paged(16) },
        Case { causal: Causal::TopLeft, ..prompt("top left").paged(48) },
        Case { softcap: Some(2.0), alibi: slopes(&[2, 4]), sinks: sinks(F32, 4), ..prompt("changed scores").paged(16) },
        Case { latent: true, value_dim: 8, ..prompt("narrow MLA").paged(64) },
        prompt("more queries than keys").appending(0).paged(16),
        prompt("RoPE").rotating(F32, 8, false, QueryPositions::Own).paged(256),
        Case {
            fault: Some(fault("pages", &[0], |tables| tables.pages[0][9] = 9999)),
            ..prompt("a bad page").paged(16)
        },
        Case { fault: Some(is_padding), picks_rows: true, ..prompt("a padding row").paged(16) },
    ];
    for (at, dim) in [80, 128, 256].into_iter().enumerate() {
        let case = Case::new(format!("prompt/dim {dim}"), &[29], [4, 2, dim]).queries(256).appending(256);
        cases.push(Case { dtype: [Bf16, F16][at % 2], ..case.paged(16) });
    }
    cases
}

fn hard_inputs() -> Vec<Case> {
    let one = |name, length| Case::new(name, &[length], [1, 1, 64]);
    let huge = 131_072.0;
    vec![
        Case { spare: 500, ..one("hard/length 0", 0).counting(0.0, 0.0, 0.0) },
        Case { spare: 125, ..one("hard/3 of 128", 3).counting(0.0, 0.0, 1.0) },
        Case { spare: 47, ..one("hard/the tail of a table", 17).paged(16).counting(0.0, 0.0, 8.0) },
        Case { dtype: F16, ..one("hard/huge negative scores", 201).counting(256.0, -256.0, 100.0) },
        one("hard/huge scores in unequal parts", 201).counting(huge, huge, 100.0),
        one("hard/huge scores in a long cache", 2049).counting(huge, huge, 1024.0).invariant(),
        Case { scale: Some(0.0), ..one("hard/scale 0", 99).counting(1.0, 1.0, 49.0) },
        Case { spare: 0, ..one("hard/no capacity", 0) },
        Case { spare: 0, ..one("hard/an empty table", 0).paged(4) },
        Case { spare: 0, ..one("hard/a full cache", 31).paged(16).appending(1) },
        Case::new("hard/no sequences", &[], [2, 1, 8]).appending(1),
        Case::new("hard/no sequences, ragged", &[], [2, 1, 8]).ragged(&[]).appending(1),
        base("hard/no queries").queries(0).appending(2),
        Case {
            fills: [
                Fill::normal(1, 1.0).except(f64::NAN, |at| at[2] == 1),
                Fill::normal(2, 1.0).except(f64::NAN, |at| at[..3] == [0, 77, 1]),
                Fill::normal(3, 1.0),
            ],
            ..Case::new("hard/NaN that is seen", &[150, 33], [8, 2, 64])
        },
    ]
}

fn fault(name: &'static str, sequences: &'static [usize], spoil: fn(&mut Tables)) -> Fault {
    Fault { name, spoil, sequences, is_padding: false }
}

fn faults() -> Vec<Case> {
    let faults = [
        fault("capacity", &[0], |tables| tables.lengths[0] = 160),
        fault("lengths", &[2], |tables| tables.lengths[2] = i32::MAX),
        Fault { is_padding: true, ..fault("lengths", &[2], |tables| tables.lengths[2] = -1) },
        fault("rows", &[0], |tables| tables.rows[0] = 5),
        Fault { is_padding: true, ..fault("rows", &[3], |tables| tables.rows[3] = -1) },
        fault("starts", &[0, 1], |tables| tables.starts[..2].copy_from_slice(&[i32::MIN, i32::MAX])),
        fault("pages", &[0], |tables| tables.pages[4].last_chunk_mut::<1>().unwrap()[0] = 9999),
        fault("pages", &[0, 1, 2, 3], |tables| tables.pages.iter_mut().for_each(|row| row[0] = -7)),
        fault("rotary", &[0], |tables| tables.positions = 150),
        fault("cu_seqlens_q", &[1, 2], |tables| tables.offsets[2] = i32::MAX),
        fault("cu_seqlens_q", &[0, 1, 2, 3], |tables| tables.offsets.copy_from_slice(&[0, 4, -3, 6, 2])),
    ];
    let spoiled = |(at, fault): (usize, Fault)| {
        let case = Case { picks_rows: true, starts: Some(vec![0; 4]), ..base(&format!("fault/{at}: {}", fault.name)) };
        // Bad offsets append to other slots of the sequence's own.
        let case = match fault.name {
            "cu_seqlens_q" => case.ragged(&[1, 2, 1, 1]),
            _ => case.appending(1).rotating(F32, 4, true, QueryPositions::Own),
        };
        // Small pages are checked in a launch of their own.
        let sized = |size| Case {
            fault: Some(fault),
            name: format!("{}, pages of {size}", case.name),
            spare: 0,
            ..case.clone().paged(size)
        };
        [16, 1].map(sized)
    };
    let misleading = fault("cu_seqlens_q", &[1, 2], |tables| tables.offsets[2] = 99);
    let appending = Case {
        fault: Some(misleading),
        ..base("fault/an append beside bad offsets").ragged(&[1, 2, 1, 1]).appending(1)
    };
    faults.into_iter().enumerate().flat_map(spoiled).chain([appending]).collect()
}

/// Cases of the other groups on FP8 caches, and some of their own.
fn fp8() -> Vec<Case> {
    let names = [
        "dim/1, 3, bfloat16",
        "dim/8, 8, float16",
        "dim/63, 17, float16",
        "dim/80, 80, bfloat16",
        "dim/80, 80, float32",
        "dim/128, 128, float16",
        "dim/192, 128, bfloat16",
        "dim/320, 320, bfloat16",
        "dim/256, 256, float32",
        "rows/6 heads on 2, 19 queries",
        "rows/8 heads on 2, 70 queries",
        "pages/of 1",
        "pages/of 24",
        "storage/Sliced",
        "storage/Mirrored",
        "lengths/one long among short",
        "ragged/decode and prefill",
        "latent/16 heads",
        "latent/with new values",
        "latent/narrow",
        "feature/starts in pages",
        "feature/softcap",
        "feature/negative scale and sinks",
        "rotary/halves",
        "rotary/of queries alone",
        "invariant/ragged",
        "tree/few_rows",
        "tree/many_rows",
        "prefill/window and starts",
        "prefill/changed scores",
        "prefill/invariant",
        "prefill/narrow latent",
        "prefill/a bad page",
        "prefill/latent",
        "prefill/dim 80, 80",
        "prefill/dim 128, 128",
        "prefill/dim 192, 128",
        "prefill/dim 256, 256",
        "prefill/dim 64, 320",
        "hard/no sequences",
        "hard/no queries",
        "hard/NaN that is seen",
        "large/one sequence",
        "large/mixed",
        "large/mixed, ragged and invariant",
        "large/speculation",
        "large/prompt in pages",
        "large/latent",
    ];
    let others = [shapes(), features(), trees(), many_rows(), hard_inputs(), large()].concat();
    let named = names.map(|name| others.iter().find(|case| case.name == name).expect(name).clone());
    let scaled = named.into_iter().chain((40..48).map(random)).enumerate().map(|(at, case)| {
        let shape = [case.lengths.len(), case.kv_heads];
        case.in_fp8(&shape[at % 3..])
    });
    let with = |scales, has_fp8_tokens, case: Case| Case { fp8: Some(Fp8 { scales, has_fp8_tokens }), ..case };
    let scale = |value: f64| Some(Operand::new(F32, &[], Fill::all(value)));
    let filled = |name, fills| Case { fills, ..base(name).appending(1) };
    let [q, k, v] = base("").fills;
    let rotated = base("fp8/rotated FP8 tokens").appending(2).rotating(F32, 9, true, QueryPositions::Own);
    let own = [
        with([None, None], false, base("fp8/no scales").appending(1)),
        with(
            [scale(0.3), None],
            false,
            Case { latent: true, value_dim: 32, ..base("fp8/one latent scale").appending(1) },
        ),
        with([scale(0.3), scale(5.0)], true, base("fp8/FP8 tokens").appending(2)),
        with([scale(0.3), scale(5.0)], true, rotated),
        with([scale(-0.5), scale(0.0)], false, base("fp8/scales that are not positive")),
        with(
            [None, scale(2.0)],
            false,
            Case {
                fills: [q.clone(), k.clone(), Fill::all(1024.0)],
                known: Some(896.0),
                ..Case::new("fp8/saturation", &[0], [2, 2, 64]).appending(1)
            },
        ),
        with(
            [scale(1e-20), None],
            false,
            filled("fp8/huge queries", [Fill::normal(1, 1e20), k.clone(), v.clone()]).appending(0),
        ),
        with([scale(1e20), None], false, filled("fp8/tiny queries", [Fill::normal(1, 1e-20), k.clone(), v])),
        with(
            [None, scale(100.0)],
            false,
            filled("fp8/subnormal values", [q.clone(), k.clone(), Fill::normal(3, 0.01)]),
        ),
        with(
            [None, None],
            false,
            filled("fp8/NaN in a value", [q, k, Fill::normal(3, 1.0).except(f64::NAN, |at| at == [0, 77, 1, 5])]),
        ),
    ];
    scaled.chain(own).collect()
}

fn large() -> Vec<Case> {
    let llama = |name, lengths: &[usize]| Case::new(name, lengths, [32, 8, 128]);
    let mixed: Vec<usize> = (0..64).map(|sequence| if sequence == 16 { 5000 } else { sequence * 97 % 700 }).collect();
    let queries: Vec<usize> = (0..64).map(|sequence| [1, 1, 4, 1, 1, 300, 1, 0][sequence % 8]).collect();
    vec![
        llama("large/one sequence", &[4096]).appending(1),
        llama("large/one long sequence", &[30_001]).paged(16),
        llama("large/mixed", &mixed).paged(16).appending(1),
        llama("large/mixed, invariant", &mixed).paged(16).invariant(),
        llama("large/mixed, ragged", &mixed).paged(16).ragged(&queries).appending(1),
        llama("large/speculation", &[3000, 900, 2047]).queries(8).appending(8),
        llama("large/prefill", &[1000, 0]).queries(1100).appending(1100),
        llama("large/prompt", &[333, 0]).queries(1530).appending(1530),
        llama("large/prompt in pages", &[333, 0]).queries(1530).appending(1530).paged(16),
        llama("large/mixed, ragged and invariant", &mixed).paged(16).ragged(&queries).appending(1).invariant(),
        Case { dtype: F32, ..llama("large/f32", &[3000, 1000]) },
        latent("large/latent", &[4000, 1, 777], 128).paged(64).appending(1),
        Case { spare: 0, ..Case::new("large/70000 sequences", &[4; 70_000], [1, 1, 64]).counting(0.0, 0.0, 1.5) },
    ]
}

/// A tiny case with any options.
pub fn random(seed: u64) -> Case {
    let random = &mut SmallRng::seed_from_u64(seed);
    let mut pick = |choices: &[usize]| *choices.choose(random).expect("there are choices");
    let (kv_heads, group, dim) = (pick(&[1, 2, 3]), pick(&[1, 2, 4, 5]), pick(&[6, 16, 40, 64, 72]));
    let (sequences, most, heads) = (pick(&[1, 2, 5]), pick(&[1, 1, 3, 9, 30]), kv_heads * group);
    let (value_dim, page_size, dtype) = (pick(&[dim, dim, 24]), pick(&[0, 0, 1, 5, 16, 32]), pick(&[0, 1, 2]));
    let longest = pick(&[20, 100, 300]);
    let lengths: Vec<usize> = (0..sequences).map(|_| random.random_range(0..longest)).collect();
    let mut case = Case::new(format!("random/{seed}"), &lengths, [heads, kv_heads, dim]).queries(most);
    if random.random_bool(0.4) {
        case = case.ragged(&(0..sequences).map(|_| random.random_range(0..=most)).collect::<Vec<_>>());
    }
    if random.random_bool(0.3) {
        case = case.rotating(F32, random.random_range(1..=dim / 2), random.random(), QueryPositions::Own);
    }
    let storages = [Storage::Dense, Storage::Dense, Storage::Sliced, Storage::Misaligned, Storage::Reversed];
    Case {
        dtype: [Bf16, F16, F32][dtype],
        value_dim,
        latent: value_dim <= dim && random.random_bool(0.15),
        new: if random.random() { most } else { 0 },
        page_size: (page_size > 0).then_some(page_size),
        picks_rows: random.random(),
        starts: random
            .random_bool(0.3)
            .then(|| lengths.iter().map(|&length| random.random_range(0..=length)).collect()),
        causal: if random.random_bool(0.7) { Causal::BottomRight } else { Causal::No },
        window: [0.3, 0.2].map(|chance| if random.random_bool(chance) { random.random_range(0..70) } else { -1 }),
        softcap: random.random_bool(0.2).then_some(3.0),
        alibi: slopes(&[sequences, heads]).filter(|_| random.random_bool(0.2)),
        sinks: sinks(F32, heads).filter(|_| random.random_bool(0.3)),
        batch_invariant: random.random_bool(0.3),
        storages: [(); 3].map(|()| storages[random.random_range(0..storages.len())]),
        ..case
    }
}
