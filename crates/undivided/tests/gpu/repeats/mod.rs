//! Every kernel and schedule that the planner chooses gives the same bits, thousands of times, alone and beside other work.
//!
//! The planner sees all of [`problems`], and for each kind of launch the largest problem that has it is repeated.

mod experts;
mod problems;
mod quantized;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};

use undivided_cases::{is_chosen, share};
use undivided_core::Result;
use undivided_cuda::kernels::{KvLayout, MaskLayout, Scheduler, Tasks, Variant};
use undivided_cuda::plan::{Chip, Plan};
use undivided_cuda::runtime::{KeptScratch, OwnedStream, Stream};
use undivided_ptx::Float;

use self::problems::Problem;
use self::tensors::Tensors;

const REPEATS: usize = 1000;

/// A launch's kernel, and the choices that change how its warps or blocks wait for each other.
fn kind(kernel: &Variant, plan: &Plan) -> String {
    let features = match kernel {
        Variant::Forward(it) => it.features,
        Variant::Backward(it) => it.features,
        Variant::MmaForward(it) => it.features,
        Variant::MmaBackward(it) => it.features,
        Variant::Decode(it, _) => it.features,
        _ => Default::default(),
    };
    let is_inline = matches!(features.mask, Some(MaskLayout::Function(_)));
    let is_users = features.score_mod.is_some_and(|score_mod| score_mod.is_users);
    let has_table = (features.may_have_block_mask(), features.mask == Some(MaskLayout::Blocks));
    let functions = (has_table, is_inline, is_users, features.captured_gradients.is_some());
    let name = format!("{kernel:?}").split('(').next().unwrap_or_default().to_owned();
    format!("{}\n{name} functions {functions:?}", schedule(kernel, plan))
}

fn schedule(kernel: &Variant, plan: &Plan) -> String {
    let choices = match kernel {
        Variant::Forward(it) if it.kv != KvLayout::Tensors => {
            let KvLayout::Cache { page_size, box_keys } = it.kv else { unreachable!() };
            let loads = (page_size.is_some(), box_keys.is_some(), it.is_mla(), it.features.batching);
            let steps = (it.warpgroups, it.query_stages, it.speculates);
            match it.scheduler {
                Scheduler::WholeTiles => format!("prompt {:?}", (loads, steps, plan.uses_flags)),
                Scheduler::SplitKv(split) if split.stored == Float::E4m3 => format!("FP8 {:?}", (loads, steps)),
                Scheduler::SplitKv(split) => format!("split-KV {:?}", (loads, steps, split.batch_invariant)),
            }
        }
        Variant::Forward(it) if it.is_8_bit() => {
            format!("8 bits {:?}", (it.features.batching, it.features.bounds, plan.uses_flags))
        }
        Variant::Forward(it) => {
            let (features, shares_tiles) = (it.features, plan.uses_flags && plan.scratch_bytes > 0);
            let steps = (it.warpgroups, it.query_stages, it.row_sum, it.speculates, features.flush_interval.is_some());
            let schedule = (features.batching, features.mask.is_some(), shares_tiles);
            return format!(
                "Forward steps {steps:?}\nForward schedule {:?}",
                (schedule, it.query_stages, plan.uses_flags)
            );
        }
        Variant::Backward(it) => {
            let defers_dp = it.defers_dp.then(|| it.features.has_score_derivative());
            let steps = (it.side, it.warpgroups, it.paired, it.row_stages, it.dq_warps, it.stores_ds_first, defers_dp);
            let schedule = (it.side, it.mode, it.features.batching, it.features.mask.is_some(), it.dq_warps.is_some());
            let order = it.features.orders_dq.then(|| (it.features.bounds, it.dq_panels()));
            let (steps, schedule) = ((steps, it.features.orders_dq), (schedule, order));
            return format!("Backward steps {steps:?}\nBackward schedule {schedule:?}");
        }
        Variant::MmaForward(it) => format!("{:?}", (it.features.batching, it.features.mask.is_some())),
        Variant::MmaBackward(it) => {
            format!("{:?}", (it.gradients, it.adds_dq, it.smem_m_tiles.is_some(), it.mode.splits))
        }
        Variant::Matmul(it) => {
            let launches = plan.launches.len().min(4);
            let mainloop =
                (it.warpgroups, it.ping_pong, it.cluster, it.cluster_k, it.overlaps, launches, plan.uses_flags);
            let epilogue =
                (it.ping_pong, it.stores_by_tma(), it.epilogue.is_dual().then_some(it.cluster), it.epilogue.suffix());
            let (reduces, groups) = (it.name().ends_with("_lse"), (it.grouping, it.promoted_columns().is_some()));
            return format!(
                "Matmul mainloop {mainloop:?} {groups:?}\nMatmul epilogue {epilogue:?} {reduces} {groups:?}\nMatmul scales {:?}",
                (it.elements, it.scaling)
            );
        }
        Variant::MmaMatmul(it) => {
            format!("{:?}", (plan.launches.len().min(4), it.epilogue.results(), it.grouping, it.scaling))
        }
        Variant::Quantize(it, _) => format!("{:?}", it.outputs),
        Variant::ExpertsGemv(it, _) => format!("{:?}", (it.projection.sums_choices(), it.is_scaled())),
        Variant::ExpertsSort(it, _) => format!("{}", it.counts),
        Variant::ExpertsGate(it, _) => format!("{:?}", (it.backward.is_some(), it.run)),
        Variant::SplitKReduce(it, _) => format!("{:?}", (it.has_splits, it.epilogue.results())),
        Variant::CrossEntropy(it, _) => format!("{}", it.threads),
        Variant::Rowwise(it, _) => format!("{:?}", (it.stage, it.cluster > 1, it.loops, it.threads > 32)),
        Variant::Norm(it, _) => {
            let passes = (it.backward.is_some(), it.gradients() > 0, it.rotation.is_some(), it.out);
            format!("{:?}", (it.kind, passes, it.loops, it.threads > 32, it.rows > 1))
        }
        Variant::Decode(it, _) if it.stored == Float::E4m3 => format!("FP8 {:?}", (it.warps() > 1, it.mla)),
        Variant::Append(it, _) => format!("{}", it.quantizes()),
        Variant::Decode(it, _) => {
            format!(
                "{:?}",
                (it.warps() > 1, it.mla, it.batch_invariant, it.features.batching, it.features.loads_per_score())
            )
        }
        Variant::WriteCache(it, _) => format!("{}", it.rows.vectorized),
        Variant::FunctionMask(it, _) => format!("{:?}", (it.side, it.packs)),
        Variant::Combine(it, _) => match it.tasks {
            Tasks::Rows { by_block, .. } => format!("{:?}", (by_block, it.packed)),
            Tasks::SplitTiles => format!("tiles {}", it.packed),
        },
        _ => String::new(),
    };
    format!("{} {choices}", format!("{kernel:?}").split('(').next().unwrap_or_default())
}

/// A problem, and how it is planned.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Choice {
    problem: usize,
    mma_only: bool,
    flags: bool,
}

/// For each kind of launch, the last problem that has it.
fn choose(problems: &[Problem], chip: Chip) -> BTreeMap<String, Choice> {
    let mut chosen = BTreeMap::new();
    for (mma_only, flags) in [(true, true), (false, false), (false, true)] {
        for (problem, Problem { name, plans }) in problems.iter().enumerate() {
            let plans = plans(&mut Tensors::imagined(), &Chip { mma_only, ..chip }, flags);
            let plan = plans.unwrap_or_else(|error| panic!("{name}: {error}")).pop().unwrap();
            let kinds: Vec<_> = plan.launches.iter().map(|launch| kind(&launch.kernel, &plan)).collect();
            chosen.extend(
                kinds.iter().flat_map(|it| it.lines()).map(|it| (it.into(), Choice { problem, mma_only, flags })),
            );
        }
    }
    chosen
}

#[test]
fn every_kernel_has_a_problem() {
    let (_, variants) = include_str!("../../../../cuda/src/kernels/mod.rs").split_once("pub enum Variant {").unwrap();
    let names = variants.split_once("\n}").unwrap().0.lines().filter_map(|line| Some(line.trim().split_once('(')?.0));
    let kinds = choose(&problems::all(), Chip::H100);
    let chosen: BTreeSet<_> = kinds.keys().filter_map(|kind| kind.split(' ').next()).collect();
    assert_eq!(chosen, names.collect());
    for schedule in [
        "Forward schedule ((Dense, false, true)",
        "splits: true",
        "serial: true",
        "[2, 1]",
        "[1, 2]",
        "Matmul mainloop (2, true",
        "Matmul mainloop (1, false, [1, 1], 2",
        "Matmul mainloop (2, false, [1, 1], 2",
        "Matmul mainloop (3, false, [1, 1], 2",
        "Consumers), false, None), true)",
        "8 bits",
        "prompt ((true",
        "prompt ((false",
    ] {
        assert!(kinds.keys().any(|kind| kind.contains(schedule)), "no problem has {schedule}: {:#?}", kinds.keys());
    }
    println!("{} kinds of launch in {} problems", kinds.len(), kinds.values().collect::<BTreeSet<_>>().len());
}

/// A problem in a GPU's memory.
struct Work {
    plans: Vec<Plan>,
    scratch: KeptScratch,
    tensors: Tensors,
    stream: Stream,
}

impl Work {
    /// Runs its plans once.
    fn new(problem: &Problem, chip: &Chip, flags: bool, stream: Stream) -> Result<Self> {
        let mut tensors = Tensors::on(stream);
        let plans = (problem.plans)(&mut tensors, chip, flags)?;
        let mut work = Self { plans, scratch: KeptScratch::default(), tensors, stream };
        (0..work.plans.len()).try_for_each(|plan| work.run(plan))?;
        Ok(work)
    }

    fn run(&mut self, plan: usize) -> Result<()> {
        // SAFETY: the plan is of our tensors.
        unsafe { self.stream.run(|_, _| Ok(self.plans[plan].clone()), &mut self.scratch) }
    }

    /// The words of the last plan's results that differ from its first run's, over all repeats.
    fn repeat(&mut self, mut beside: impl FnMut(usize) -> Result<()>) -> Result<u32> {
        let last = self.plans.len() - 1;
        let adds_dq = self.plans[last].launches.iter().any(|launch| match launch.kernel {
            Variant::Backward(it) => it.dq_warps.is_some() && !it.features.orders_dq,
            Variant::MmaBackward(it) => it.adds_dq,
            _ => false,
        });
        let comparison = self.tensors.keep_results(adds_dq)?;
        for turn in 0..REPEATS {
            beside(turn)?;
            comparison.spoil()?;
            self.run(last)?;
            comparison.count()?;
        }
        comparison.differences()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_launch_gives_the_same_bits() {
    let (gpu, problems, (share, shares)) = (crate::gpu(), problems::all(), share());
    let streams = [(); 2].map(|()| OwnedStream::new(gpu).unwrap());
    let mut others = problems::disturbances().map(|it| Work::new(&it, gpu.chip(), true, streams[1].stream()).unwrap());
    let choices: BTreeSet<_> =
        choose(&problems, *gpu.chip()).into_values().filter(|it| is_chosen(&problems[it.problem].name)).collect();
    let (mut count, mut failures) = (0, Vec::new());
    for Choice { problem, mma_only, flags } in choices.into_iter().skip(share).step_by(shares) {
        let (problem, chip) = (&problems[problem], Chip { mma_only, ..*gpu.chip() });
        let name = format!("{} ({}, flags {flags})", problem.name, chip.path().unwrap());
        let differences = Work::new(problem, &chip, flags, streams[0].stream()).and_then(|mut work| {
            Ok([work.repeat(|_| Ok(()))?, work.repeat(|turn| others[turn % others.len()].run(0))?])
        });
        // A fault on the card spoils all that follows.
        let differences = differences.unwrap_or_else(|error| panic!("{name}: {error}"));
        failures.extend((differences != [0; 2]).then(|| format!("{name}: {differences:?} words, alone and beside")));
        streams[1].stream().synchronize().unwrap();
        count += 1;
    }
    println!("{} of {count} problems gave the same bits {} times", count - failures.len(), 2 * REPEATS);
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_result_that_is_not_written_is_noticed() {
    let (gpu, [problem, ..]) = (crate::gpu(), problems::disturbances());
    let work = Work::new(&problem, gpu.chip(), true, Stream::default_of(gpu)).unwrap();
    let comparison = work.tensors.keep_results(false).unwrap();
    comparison.count().unwrap();
    assert_eq!(comparison.differences().unwrap(), 0);
    comparison.spoil().and_then(|()| comparison.count()).unwrap();
    assert!(comparison.differences().unwrap() > 0);
}
