//! Each kind of report fires, says where, and stays silent once the fault is mended.

use undivided_ptx::launch::{Address, Argument, Kernel, Launch, MapElement, Plan, Swizzle, TensorMap};
use undivided_sim::{Fault, Report, Settings, Simulator};

use crate::samples::{SHARED_BYTES, Sample, fill_shared};

const SEEDS: std::ops::Range<u64> = 0..8;

const MAP: TensorMap = TensorMap {
    address: Address::NULL,
    element: MapElement::Bf16,
    rank: 2,
    extents: [64, 32, 0, 0, 0],
    strides: [128, 0, 0, 0],
    box_extents: [64, 8, 0, 0, 0],
    swizzle: Swizzle::Bytes128,
};

const START_LOAD: &str = "@%first mbarrier.init.shared::cta.b64 [%shared+8192], 1; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%shared+8192], 1024;
    @%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%shared], [%map, {0, 0}], [%shared+8192];\n";
const AWAIT_LOAD: &str = "WAIT: mbarrier.try_wait.parity.shared::cta.b64 %p, [%shared+8192], 0; @!%p bra WAIT;\n";
const START_STORE: &str = "@%first cp.async.bulk.global.shared::cta.bulk_group [%output], [%shared], 16;
    cp.async.bulk.commit_group;\n";
const START_WGMMA: &str = "shr.u32 %a, %shared, 4; mov.b64 %B, {%a, 0x40000040}; mov.b32 %r0, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%f0, %f1, %f2, %f3}, {%r0, %r0, %r0, %r0}, %B, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;\n";
const AWAIT_WGMMA: &str = "wgmma.wait_group.sync.aligned 0;\n";
/// Block 0 hands a value to block 1.
const HAND_OVER: &str = "@!%first ret; setp.eq.u32 %q, %block, 0; @!%q bra WAIT;
    st.global.b32 [%output], 7; st.release.gpu.global.b32 [%flags], 1; ret;
    WAIT: ld.acquire.gpu.global.b32 %a, [%flags]; setp.eq.u32 %p, %a, 0; @%p bra WAIT;
    ld.global.cg.b32 %x, [%output]; st.relaxed.gpu.global.b32 [%flags], 0;";

fn sample(body: &str) -> Sample {
    Sample { input: vec![1; 4096], output_words: 64, map: Some(MAP), ..Sample::new("", 128, body, Vec::new()) }
}

fn settings(seed: u64) -> Settings {
    Settings { seed, patience: 100_000, ..Settings::default() }
}

#[track_caller]
fn assert_says(report: &Report, fault: Fault, phrases: &[&str]) {
    assert_eq!(report.fault, fault, "{report}");
    phrases.iter().for_each(|phrase| assert!(report.to_string().contains(phrase), "no `{phrase}` in: {report}"));
}

/// With every seed, the sample runs well as it is, and gets the report once `right` is replaced by `wrong`.
#[track_caller]
fn assert_caught(sample: &Sample, (right, wrong): (&str, &str), fault: Fault, phrases: &[&str]) {
    assert!(sample.body.contains(right), "no `{right}` to replace");
    let faulty = Sample { body: sample.body.replace(right, wrong), ..sample.clone() };
    for seed in SEEDS {
        sample.simulate(settings(seed)).unwrap();
        assert_says(&faulty.simulate(settings(seed)).expect_err("no report"), fault, phrases);
    }
}

/// The report that a kernel gets once its plan is changed.
fn report_for_plan(body: &str, change: impl FnOnce(&mut Plan<Kernel>)) -> Option<Box<Report>> {
    let mut simulator = Simulator::new(settings(0));
    let input = simulator.memory.allocate("input", vec![0; 4096]);
    let mut plan = sample(body).plan(input, input);
    change(&mut plan);
    simulator.run(&plan, Kernel::clone).err()
}

#[test]
fn a_report_names_the_block_the_warp_and_the_line() {
    let sample = sample("setp.eq.u32 %p, %thread, 70;\n@%p st.global.b32 [%output+256], 0;");
    let report = sample.simulate(settings(0)).unwrap_err();
    assert_says(&report, Fault::OutOfBounds, &["block 0, warp 2", "lane 6", "offset 256 of output, which has 256"]);
    let text = sample.kernel().text;
    let line = text.lines().nth(report.line.unwrap() as usize - 1).unwrap();
    assert!(line.contains("[%output+256]") && report.message.contains(line.trim()), "{report}");
}

#[test]
fn what_is_not_modelled_is_named() {
    let sample = sample("add.rn.f32 %x, %a, %b;");
    assert_caught(&sample, ("add.rn", "sin.approx"), Fault::Unsupported, &["the instruction sin"]);
    assert_caught(&sample, ("add.rn", "add.rz"), Fault::Unsupported, &["add is not modelled with .rz"]);
    assert_caught(&sample, ("f32", "f64"), Fault::Unsupported, &["f64"]);
    assert_caught(&sample, ("%b", "%clock"), Fault::Unsupported, &["`%clock`"]);
    assert_caught(&sample, ("%b", "%b, %c"), Fault::Unsupported, &["operands"]);
}

#[test]
fn accesses_stay_in_bounds_and_aligned() {
    let global = sample("ld.global.v2.b32 {%a, %b}, [%input+8];");
    assert_caught(&global, ("+8", "+-8"), Fault::OutOfBounds, &["offset -8 of input"]);
    assert_caught(&global, ("%input+8", "0"), Fault::OutOfBounds, &["far from any allocation"]);
    assert_caught(&global, ("+8", "+4"), Fault::Misaligned, &["8 bytes at offset 4 of input"]);
    let shared = sample("ld.shared.b32 %a, [%shared+8];");
    assert_caught(&shared, ("+8", &format!("+{SHARED_BYTES}")), Fault::OutOfBounds, &["shared memory"]);
    assert_caught(&shared, ("+8", "+2"), Fault::Misaligned, &["shared memory"]);
    let copy = sample(&format!("{START_LOAD}{AWAIT_LOAD}"));
    assert_caught(&copy, ("[%shared],", "[%shared+64],"), Fault::Misaligned, &["multiple of 128"]);
    assert_caught(&copy, ("{0, 0}", "{4, 0}"), Fault::Misaligned, &["8 bytes into a row"]);
    let short = Sample { input: vec![0; 1024], ..copy };
    assert_caught(&short, ("{0, 0}", "{0, 1}"), Fault::OutOfBounds, &["offset 1024 of input"]);
    let early = Sample { map: Some(TensorMap { address: Address::NULL.offset(-1024), ..MAP }), ..short };
    let early = Sample { body: early.body.replace("{0, 0}", "{0, 8}"), ..early };
    assert_caught(&early, ("{0, 8}", "{0, 32}"), Fault::OutOfBounds, &["its map's start"]);
}

#[test]
fn launches_are_refused_as_the_driver_would() {
    let maps = [
        (TensorMap { address: Address::Scratch(8), ..MAP }, "address"),
        (TensorMap { extents: [64, 0, 0, 0, 0], ..MAP }, "extents from 1"),
        (TensorMap { strides: [136, 0, 0, 0], ..MAP }, "strides that"),
        (TensorMap { box_extents: [64, 257, 0, 0, 0], ..MAP }, "1 to 256"),
        (TensorMap { box_extents: [4, 8, 0, 0, 0], ..MAP }, "multiple of 16 bytes"),
        (TensorMap { swizzle: Swizzle::Bytes64, ..MAP }, "fit the swizzle"),
        (TensorMap { rank: 6, ..MAP }, "rank 1 to 5"),
    ];
    let refused = |phrase, change: &dyn Fn(&mut Plan<Kernel>)| {
        assert_says(&report_for_plan("", change).unwrap(), Fault::BadLaunch, &[phrase])
    };
    for (map, phrase) in maps {
        refused(phrase, &|plan| plan.launches[0].arguments[3] = Argument::TensorMap(Box::new(map)));
    }
    refused("8 bytes for input", &|plan| plan.launches[0].arguments[0] = Argument::I32(0));
    refused("4 arguments, got 3", &|plan| plan.launches[0].arguments.truncate(3));
    refused("blocks, got 0", &|plan| plan.launches[0].blocks = 0);
    refused("threads in a block, got 256", &|plan| plan.launches[0].kernel.threads = 256);
    refused("shared bytes", &|plan| plan.launches[0].kernel.shared_bytes = 228 << 10);
}

#[test]
fn a_deadlock_says_who_waits_for_what() {
    let load = sample(&format!("{START_LOAD}{AWAIT_LOAD}"));
    assert_caught(&load, ("1024;", "1040;"), Fault::Deadlock, &["warps [0, 1, 2, 3]", "0 of 1 arrivals and 16 bytes"]);
    let named = sample("setp.lt.u32 %p, %warp, 2; @%p bar.sync 3, 64;");
    assert_caught(&named, ("64", "96"), Fault::Deadlock, &["barrier 3, which needs 3 warps", "warps [2, 3]: ended"]);
    let wgmma = sample(&format!("setp.eq.u32 %p, %warp, 9; @%p ret; {START_WGMMA}{AWAIT_WGMMA}"));
    assert_caught(&wgmma, ("%warp, 9", "%warp, 3"), Fault::Deadlock, &["the rest of the warpgroup"]);
    let registers = "setp.lt.u32 %p, %warp, 4; @%p setmaxnreg.dec.sync.aligned.u32 24;
        @!%p setmaxnreg.inc.sync.aligned.u32 240;";
    assert_caught(&Sample { threads: 384, ..sample(registers) }, ("24;", "40;"), Fault::Deadlock, &["for registers"]);
    let endless = sample("mov.b32 %a, 0; AGAIN: add.s32 %a, %a, 1; setp.ne.u32 %p, %a, 5; @%p bra AGAIN;");
    assert_caught(&endless, ("%a, 1", "%a, 2"), Fault::Deadlock, &["still runs"]);
}

#[test]
fn a_block_cannot_wait_for_one_that_has_no_room() {
    let backwards = Sample { blocks: 2, ..sample(&HAND_OVER.replace("%block, 0", "%block, 1")) };
    backwards.simulate(settings(0)).unwrap();
    let report = backwards.simulate(Settings { multiprocessors: 1, ..settings(0) }).unwrap_err();
    assert_says(&report, Fault::Deadlock, &["a change at offset 0 of flags", "blocks from 1 on wait"]);
}

#[test]
fn registers_belong_to_a_wgmma_until_its_wait() {
    for (touch, phrase) in [
        ("mov.b32 %x, %f2;", "%f2 is read"),
        ("mov.b32 %f0, 0;", "%f0 is written"),
        ("mov.b32 %r0, 1;", "%r0 is written"),
    ] {
        let sample = sample(&format!("{START_WGMMA}{AWAIT_WGMMA}{touch}"));
        assert_caught(&sample, ("aligned 0", "aligned 1"), Fault::RegisterInUse, &[phrase, "wgmma.mma_async"]);
        assert_caught(&sample, ("wgmma.commit_group.sync.aligned;", ""), Fault::RegisterInUse, &[phrase]);
    }
}

#[test]
fn missing_fences_are_reported() {
    let wgmma = sample(&format!("{}{START_WGMMA}{AWAIT_WGMMA}", fill_shared(1024)));
    assert_caught(&wgmma, ("wgmma.fence.sync.aligned;", ""), Fault::MissingFence, &["wgmma.fence"]);
    assert_caught(&wgmma, ("fence.proxy.async.shared::cta;", ""), Fault::MissingFence, &["fence.proxy.async"]);
    let store = sample(&format!("{}{START_STORE}cp.async.bulk.wait_group.read 0;", fill_shared(1024)));
    assert_caught(&store, ("async.shared::cta;", "async.global;"), Fault::MissingFence, &["st.shared"]);
}

#[test]
fn races_in_shared_memory_are_reported_with_every_seed() {
    let overwrite = "@%first st.shared.b32 [%shared], 0;";
    let plain = sample(&format!("{overwrite} bar.sync 0; ld.shared.b32 %x, [%shared];"));
    assert_caught(&plain, ("bar.sync 0;", ""), Fault::Race, &["offset 0 of shared memory"]);
    let load = sample(&format!("{START_LOAD}{AWAIT_LOAD}ld.shared.b32 %x, [%shared];"));
    assert_caught(&load, ("8192], 0;", "8192], 1; mov.pred %p, 1;"), Fault::Race, &["offset 0 of shared memory"]);
    let wgmma = sample(&format!("{START_WGMMA}{AWAIT_WGMMA}{overwrite}"));
    assert_caught(&wgmma, (AWAIT_WGMMA, ""), Fault::Race, &["a wgmma of warp"]);
    let store = sample(&format!("{START_STORE}cp.async.bulk.wait_group.read 0;"));
    assert_caught(
        &store,
        ("read 0;", &format!("read 1; {overwrite}")),
        Fault::Race,
        &["overwritten", "a copy of warp 0"],
    );
    assert_caught(&store, ("read 0;", "read 1;"), Fault::Race, &["the block ends"]);
}

#[test]
fn races_in_global_memory_are_reported_with_every_seed() {
    let hand_over = Sample { blocks: 2, ..sample(HAND_OVER) };
    for weakened in [("st.release", "st.relaxed"), ("ld.acquire", "ld.relaxed"), ("release.gpu", "release.cta")] {
        assert_caught(&hand_over, weakened, Fault::Race, &["offset 0 of output", "release and acquire", "in block 0"]);
    }
    assert_caught(&hand_over, ("global.cg", "global.nc"), Fault::Race, &["as a constant"]);
    let store = sample(&format!("{START_STORE}cp.async.bulk.wait_group 0; @%first ld.global.b32 %x, [%output];"));
    assert_caught(&store, ("wait_group 0", "wait_group.read 0"), Fault::Race, &["offset 0 of output"]);
}

#[test]
fn a_dependent_launch_keeps_off_what_may_still_be_written() {
    let report = |bodies: &[&str]| {
        report_for_plan("", |plan| {
            let launch = |body| Launch { kernel: sample(body).kernel(), pdl: true, ..plan.launches[0].clone() };
            plan.launches = bodies.iter().copied().map(launch).collect();
        })
    };
    let writer = "griddepcontrol.wait; griddepcontrol.launch_dependents; @%first st.global.b32 [%input+4], 1;";
    let hasty_writer = "griddepcontrol.launch_dependents; griddepcontrol.wait; @%first st.global.b32 [%input+4], 1;";
    let [beside, onto] = [0, 4].map(|offset| format!("ld.global.b32 %x, [%input+{offset}]; griddepcontrol.wait;"));
    assert!(report(&[writer, &beside]).is_none());
    assert!(report(&[writer, "griddepcontrol.wait; ld.global.b32 %x, [%input+4];"]).is_none());
    assert!(report(&[writer, "griddepcontrol.wait;", &onto]).is_none());
    assert_says(&report(&[writer, &onto]).unwrap(), Fault::Race, &["an earlier launch may still write"]);
    assert_says(&report(&[&beside]).unwrap(), Fault::Race, &["the work before this plan"]);
    assert_says(&report(&[hasty_writer, &beside]).unwrap(), Fault::Race, &["the work before this plan"]);
    assert_says(&report(&[""]).unwrap(), Fault::Race, &["never executes griddepcontrol.wait"]);
}

#[test]
fn aligned_instructions_are_reached_at_one_line() {
    let two_ways = |before: &str, instruction: &str| {
        sample(&format!("{before} setp.lt.u32 %p, %warp, 4;\n@%p {instruction}\n@!%p {instruction}"))
    };
    let parted = ("%warp, 4", "%warp, 2");
    assert_caught(&two_ways(START_WGMMA, AWAIT_WGMMA), parted, Fault::Undefined, &["warp of the warpgroup"]);
    assert_caught(&two_ways("", "bar.sync 1, 128;"), parted, Fault::Undefined, &["aligned barrier at line"]);
    let unaligned = two_ways("", "barrier.sync 1, 128;");
    let unaligned = Sample { body: unaligned.body.replace(parted.0, parted.1), ..unaligned };
    assert_caught(&unaligned, ("barrier.sync", "barrier.sync.aligned"), Fault::Undefined, &["aligned barrier"]);
}

#[test]
fn undefined_uses_are_reported() {
    let shuffle = sample("@%first bra JOIN;\nJOIN: shfl.sync.bfly.b32 %x, %thread, 1, 31, -1;\nAFTER: bar.sync 0;");
    assert_caught(&shuffle, ("bra JOIN", "bra AFTER"), Fault::Undefined, &["only lanes 0xfffffffe"]);
    let load = sample(&format!("{START_LOAD}{AWAIT_LOAD}"));
    assert_caught(
        &load,
        ("@%first mbarrier.init.shared::cta.b64 [%shared+8192], 1;", ""),
        Fault::Undefined,
        &["initialized"],
    );
    assert_caught(&load, ("@%first mbarrier.arrive", "mbarrier.arrive"), Fault::Undefined, &["arrivals"]);
    let store = "@%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 1}], [%shared];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    assert_caught(&sample(store), ("{0, 1}", "{0, -1}"), Fault::Undefined, &["[0, -1]"]);
}

#[test]
fn flags_must_be_left_zero() {
    let hand_over = Sample { blocks: 2, ..sample(HAND_OVER) };
    assert_caught(&hand_over, ("[%flags], 0", "[%flags+4], 0"), Fault::FlagsLeftSet, &["byte 0"]);
}

#[test]
fn fresh_registers_and_memory_hold_nan() {
    let body = "ld.shared.b32 %a, [%shared]; ld.global.b32 %b, [%input]; st.global.v4.b32 [%output], {%a, %b, %x, %x};";
    let mut simulator = Simulator::new(settings(0));
    let output = simulator.memory.allocate("output", vec![0; 16]);
    let mut plan = Plan { scratch_bytes: 4, ..sample(body).plan(output, output) };
    plan.launches[0].arguments[0] = Argument::Pointer(Address::Scratch(0));
    simulator.run(&plan, Kernel::clone).unwrap();
    assert!(simulator.memory.contents(output).as_chunks().0.iter().all(|&word| f32::from_le_bytes(word).is_nan()));
}

#[test]
fn copies_land_at_a_time_that_the_seed_decides() {
    let dawdle = "mov.b32 %a, 0;\nAGAIN: add.s32 %a, %a, 1; setp.lt.u32 %p, %a, 500; @%p bra AGAIN;";
    let peek = sample(&format!(
        "{START_LOAD}{dawdle} ld.shared.b32 %x, [%shared]; @%first st.global.b32 [%output], %x;\n{AWAIT_LOAD}"
    ));
    let seen = || {
        (0..32)
            .map(|seed| peek.simulate(Settings { reports_races: false, ..settings(seed) }).unwrap()[0])
            .collect::<Vec<_>>()
    };
    let first = seen();
    assert!(first.contains(&u32::MAX) && first.contains(&0x0101_0101), "{first:x?}");
    assert_eq!(first, seen());
}

#[test]
fn cp_async_needs_its_wait_and_a_barrier() {
    let sample = sample(
        "mad.lo.s32 %a, %thread, 16, %shared; cp.async.cg.shared.global [%a], [%input], 16; cp.async.commit_group;
        cp.async.wait_group 0; bar.sync 0; ld.shared.b32 %x, [%shared];",
    );
    assert_caught(&sample, ("wait_group 0", "wait_group 1"), Fault::Race, &["the write by a copy of warp 0"]);
    assert_caught(&sample, ("cp.async.commit_group;", ""), Fault::Race, &["the write by a copy of warp 0"]);
    assert_caught(&sample, ("bar.sync 0;", ""), Fault::Race, &["shared memory"]);
    assert_caught(&sample, ("[%input]", "[%input+8]"), Fault::Misaligned, &["offset 8 of input"]);
    assert_caught(&sample, ("[%input]", "[%input+4096]"), Fault::OutOfBounds, &["offset 4096 of input"]);
    assert_caught(&sample, ("cp.async.wait_group 0; bar.sync 0; ld", "ret; ld"), Fault::Race, &["the block ends"]);
}
