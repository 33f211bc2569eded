//! Assembles the kernels of problems that cover every pair of options, and fails on a spill or a C75xx note: ptxas
//! exits 0 on both, though they cost a kernel much of its speed. `PTXAS` names the assembler.
//!
//! With `UNDIVIDED_PTX_DUMP=DIR` nothing is assembled: each kernel's PTX is written there, named by its hash. A change
//! that leaves the list of names as it was has changed none of these kernels.

mod caches;
mod eight_bit;
mod experts;
mod gemm;
mod norm;
mod problems;
mod quantized;
mod rowwise;
mod sass;
mod tiles;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use problems::Options;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use undivided_cases::is_quick;
use undivided_core::DType;
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::{Chip, Plan};
use undivided_ptx::launch::Kernel;

type Choice = [usize; Options::COUNTS.len()];
/// Two options, each with one of its values.
type Pair = [(usize, usize); 2];

fn pairs(choice: Choice) -> impl Iterator<Item = Pair> {
    (0..choice.len()).flat_map(move |second| (0..second).map(move |first| [first, second].map(|at| (at, choice[at]))))
}

/// Greedily picks valid choices until they hold every pair that valid choices can.
fn covering_choices() -> Vec<Choice> {
    let mut random = SmallRng::seed_from_u64(0);
    let draw = || Some(Options::COUNTS.map(|count| random.random_range(0..count)));
    let pool: Vec<Choice> =
        std::iter::from_fn(draw).filter(|&choice| Options::new(choice).is_valid()).take(3000).collect();
    let mut missing: HashSet<Pair> = pool.iter().copied().flat_map(pairs).collect();
    let mut chosen = Vec::new();
    while !missing.is_empty() {
        let best =
            *pool.iter().max_by_key(|&&choice| pairs(choice).filter(|pair| missing.contains(pair)).count()).unwrap();
        pairs(best).for_each(|pair| _ = missing.remove(&pair));
        chosen.push(best);
    }
    chosen
}

/// What ptxas has against the kernel.
fn complaints(ptxas: &str, kernel: &Kernel, architecture: &str) -> Vec<String> {
    let mut source = tempfile::Builder::new().suffix(".ptx").tempfile().unwrap();
    source.write_all(kernel.text.as_bytes()).unwrap();
    let target = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(ptxas);
    command.args(["-v", "-arch", architecture, "-o"]).arg(target.path()).arg(source.path());
    let output = command.output().unwrap_or_else(|error| panic!("PTXAS is {ptxas}: {error}"));
    let report = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() || !report.contains("bytes spill stores") {
        return vec![format!("{}: {report}", output.status)];
    }
    let spills = |line: &str| line.contains("spill stores") && !line.contains(" 0 bytes spill stores");
    let notes = report.lines().filter(|line| spills(line) || line.contains("(C75")).map(|line| line.trim().to_owned());
    notes.chain(sass::faults(&kernel.text, ptxas, target.path())).collect()
}

fn dump(folder: &Path, kernel: &Kernel) {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&kernel.text);
    std::fs::create_dir_all(folder).unwrap();
    std::fs::write(folder.join(format!("{hash:016x}.ptx")), &kernel.text).unwrap();
}

fn ptxas() -> Option<String> {
    std::env::var("PTXAS").inspect_err(|_| eprintln!("SKIPPED: PTXAS names no assembler; scripts/test sets it up")).ok()
}

/// A card of each architecture that takes the mma path.
const MMA_CARDS: [(Chip, &str); 4] = [
    (Chip::A100, "sm_80"),
    (Chip { capability: (8, 6), multiprocessors: 82, ..Chip::RTX_4090 }, "sm_86"),
    (Chip::RTX_4090, "sm_89"),
    (Chip { capability: (12, 0), multiprocessors: 170, ..Chip::RTX_4090 }, "sm_120"),
];

fn assert_clean(problems: impl IntoIterator<Item = Options>) {
    assert_clean_on(problems.into_iter().map(|options| (options, (Chip::H100, "sm_90a"))));
}

fn assert_clean_on(problems: impl IntoIterator<Item = (Options, (Chip, &'static str))>) {
    assert_plans_are_clean(problems.into_iter().flat_map(|(options, (chip, architecture))| {
        options.plans(&chip, true).into_iter().map(move |plan| (plan, architecture))
    }));
}

fn assert_plans_are_clean(plans: impl Iterator<Item = (Plan, &'static str)>) {
    let Some(ptxas) = ptxas() else { return };
    let mut variants = BTreeMap::new();
    for (plan, architecture) in plans {
        for launch in plan.launches {
            variants.insert(format!("{architecture}: {:?}", launch.kernel), (launch.kernel, architecture));
        }
    }
    if let Some(folder) = std::env::var_os("UNDIVIDED_PTX_DUMP") {
        eprintln!("SKIPPED: UNDIVIDED_PTX_DUMP is set, so the PTX is only written");
        return variants.par_iter().for_each(|(_, (variant, _))| dump(Path::new(&folder), &variant.build()));
    }
    let failures: Vec<String> = variants
        .par_iter()
        .map(|(name, (variant, architecture))| (name, complaints(&ptxas, &variant.build(), architecture)))
        .filter_map(|(name, lines)| (!lines.is_empty()).then(|| format!("{name}\n    {}", lines.join("\n    "))))
        .collect();
    assert!(failures.is_empty(), "{} of {} kernels:\n{}", failures.len(), variants.len(), failures.join("\n"));
}

#[test]
fn plain_kernels_assemble_cleanly() {
    let dims = if is_quick() { 1 } else { Options::DIMS.len() };
    let plain = |dims| [Options { dims, ..Options::PLAIN }, Options { dims, window: [-1, 0], ..Options::PLAIN }];
    let both = |options| [options, Options { lse: true, ..options }];
    assert_clean(Options::DIMS.into_iter().take(dims).flat_map(plain).flat_map(both));
}

#[test]
fn every_pair_of_options_assembles_cleanly() {
    let count = if is_quick() { 2 } else { usize::MAX };
    assert_clean(covering_choices().into_iter().take(count).map(Options::new));
}

/// These have the least registers to spare, and few problems with many options get them.
#[test]
fn dq_accum_kernels_assemble_cleanly() {
    let each_option = |plain: Options| {
        [
            plain,
            Options { packed: true, ..plain },
            Options { padded: true, ..plain },
            Options { mask: true, ..plain },
            Options { softcap: true, ..plain },
            Options { alibi: true, ..plain },
            Options { sinks: true, ..plain },
            Options { dropout: true, ..plain },
            Options { bias: Some((None, [true, false, false, true])), ..plain },
        ]
    };
    let plain = [64, 128, 80, 96, 32].map(|dim| Options { dims: [dim; 2], window: [-1, 0], ..Options::PLAIN });
    let ordered = plain[..3].iter().map(|&plain| Options { deterministic: true, ..plain });
    let all = plain.into_iter().chain(ordered).flat_map(each_option);
    let plans = all.take(if is_quick() { 1 } else { usize::MAX }).map(|options| {
        let [_, backward] = options.plans(&Chip::H100, true);
        (backward, "sm_90a")
    });
    let adds = |plan: &Plan| plan.launches.iter().any(|launch| matches!(launch.kernel, Variant::DqConvert(..)));
    assert_plans_are_clean(plans.filter(|(plan, _)| adds(plan)));
}

#[test]
fn plain_mma_kernels_assemble_cleanly_for_every_card() {
    let count = if is_quick() { 1 } else { usize::MAX };
    let kinds = [128, 64, 256, 512].into_iter().flat_map(|dim| [DType::Bf16, DType::F32].map(|dtype| (dim, dtype)));
    let causal =
        kinds.take(count).map(|(dim, dtype)| Options { dims: [dim; 2], dtype, window: [-1, 0], ..Options::PLAIN });
    assert_clean_on(causal.flat_map(|options| MMA_CARDS.map(|card| (options, card))));
}

/// The cards take turns, and every third problem is in f32.
#[test]
fn every_pair_of_options_assembles_cleanly_on_the_mma_path() {
    let count = if is_quick() { 0 } else { usize::MAX };
    let dealt = |(turn, options): (usize, Options)| {
        (Options { dtype: if turn % 3 == 2 { DType::F32 } else { options.dtype }, ..options }, MMA_CARDS[turn % 4])
    };
    assert_clean_on(covering_choices().into_iter().take(count).map(Options::new).enumerate().map(dealt));
}

/// Only Hopper's shared memory holds the largest tiles with P and dS via shared memory.
#[test]
fn wide_mma_kernels_assemble_cleanly_on_hopper() {
    let count = if is_quick() { 0 } else { usize::MAX };
    let kinds = [(256, DType::F32), (320, DType::Bf16), (512, DType::Bf16)];
    let choices = [[0; Options::COUNTS.len()]; 3].into_iter().chain(covering_choices()).map(Options::new);
    let widened = |(options, (dim, dtype))| Options { dims: [dim; 2], dtype, ..options };
    assert_clean(choices.zip(kinds.into_iter().cycle()).map(widened).take(count));
}

#[test]
fn a_spill_is_noticed() {
    let Some(ptxas) = ptxas() else { return };
    let mut kernel = Options::PLAIN.plans(&Chip::H100, true)[0].launches[0].kernel.build();
    let grows = kernel.text.lines().find(|line| line.contains("setmaxnreg.inc")).unwrap();
    kernel.text = kernel.text.replace(grows, "setmaxnreg.inc.sync.aligned.u32 168;");
    assert_ne!(complaints(&ptxas, &kernel, "sm_90a"), Vec::<String>::new());
}

#[test]
fn forward_kernels_that_flush_assemble_cleanly() {
    let dims = [128, 64, 96, 256].into_iter().take(if is_quick() { 1 } else { usize::MAX });
    let long =
        dims.map(|dim| Options { dims: [dim; 2], sizes: [1, 4096, 1 << 18, 32, 32], lse: true, ..Options::PLAIN });
    assert_plans_are_clean(long.map(|options| (options.plans(&Chip::H100, true)[0].clone(), "sm_90a")));
}

/// A user's function may be too long for any tile. These are the kinds that people write.
#[test]
fn common_functions_assemble_cleanly() {
    let names = ["documents", "table", "softcap", "alibi", "window_per_head", "buckets"];
    let of = |dim, name| Options { dims: [dim; 2], function: Some(name), lse: true, ..Options::PLAIN };
    let plain = [128, 64].into_iter().flat_map(|dim| names.map(|name| of(dim, name)));
    let learning =
        ["table", "gates"].map(|name| Options { learns: true, deterministic: name == "gates", ..of(128, name) });
    assert_clean(plain.chain(learning).take(if is_quick() { 1 } else { usize::MAX }));
}

#[test]
fn float_masks_assemble_cleanly() {
    let of =
        |(dim, dtype)| Options { dims: [dim; 2], bias: Some((dtype, [true, false, true, true])), ..Options::PLAIN };
    let all = [(128, None), (64, None), (128, Some(DType::F32)), (256, None)].map(of);
    assert_clean(all.into_iter().take(if is_quick() { 1 } else { usize::MAX }));
}
