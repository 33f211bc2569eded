//! The simulator can fail: faults planted in the real kernels' text are caught.
//!
//! Each fault is found by what an instruction does, never by a register's number or a line's, so tuning the kernel
//! leaves these tests alone. A pattern that no longer matches fails its test.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::time::Duration;

use cpu_time::ThreadTime;
use undivided_cases::{Case, Checked, cached, check};
use undivided_core::{Error, ErrorKind, Result};
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::Plan;
use undivided_ptx::launch::Kernel;
use undivided_sim::{Settings, Simulator};

use crate::attention::{Machine, Planned};

const MULTIPROCESSORS: u32 = 2;
/// How the cases report a result that the reference refutes.
const WRONG_OUTPUT: &str = "out at batch";

/// Gives the faulty form of a line, or `None` to leave it. It also gets the whole text.
type Plant<'a> = &'a dyn Fn(&str, &str) -> Option<String>;

struct Faulty<'a> {
    simulator: Simulator,
    plant: Plant<'a>,
    planted: usize,
    /// The CPU time of building and simulating kernels, which a busy machine does not stretch.
    spent: Duration,
}

fn faulty(seed: u64, plant: Plant<'_>) -> Planned<Faulty<'_>> {
    let simulator = Simulator::new(Settings { multiprocessors: MULTIPROCESSORS, seed, ..Settings::default() });
    Planned::new(Faulty { simulator, plant, planted: 0, spent: Duration::ZERO }, MULTIPROCESSORS, true)
}

impl Machine for Faulty<'_> {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.simulator.upload(bytes)
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.simulator.download(address, length)
    }

    fn run(&mut self, plan: &Plan) -> Result<()> {
        let start = ThreadTime::now();
        let build = |variant: &Variant| {
            let kernel = variant.build();
            let mut text = String::new();
            for line in kernel.text.lines().map(str::trim) {
                let faulty = (self.plant)(line, &kernel.text);
                self.planted += usize::from(faulty.is_some());
                text.extend([faulty.as_deref().unwrap_or(line), "\n"]);
            }
            Kernel { text, ..kernel }
        };
        let outcome = self.simulator.run(plan, build);
        self.spent += start.elapsed();
        outcome.map_err(|report| Error::new(ErrorKind::Device, report.to_string()))
    }
}

/// Several tiles for each block, several key blocks for each tile, and ragged edges.
fn case() -> Case {
    Case::new("faults", [1, 300, 2, 128]).lengths(300, 700).causal().forward_only()
}

/// Three long tiles for two blocks, so that stream-K splits one.
fn stream_k_case() -> Case {
    Case::new("stream-K", [1, 100, 3, 128]).lengths(100, 2500).forward_only()
}

/// The case fails with every seed, and the failure holds one of the phrases.
#[track_caller]
fn assert_caught(case: &impl Checked, phrases: &[&str], plant: Plant) {
    for seed in 0..3 {
        let mut backend = faulty(seed, plant);
        let failures = case.check(&mut backend).failures.join("\n");
        assert!(backend.machine.planted > 0, "the kernel has no such instruction any more: {failures}");
        assert!(
            phrases.iter().any(|phrase| failures.contains(phrase)),
            "seed {seed} gave no {phrases:?}: `{failures}`"
        );
    }
}

/// The opcode, then the operands.
fn parts(line: &str) -> Vec<&str> {
    line.split([' ', ',', ';']).filter(|part| !part.is_empty()).collect()
}

fn dropping(opcode: &str) -> impl Fn(&str, &str) -> Option<String> {
    move |line, _| line.contains(opcode).then(String::new)
}

/// Gives the instruction `operand ^ bits` in place of `operand`.
fn flipping(line: &str, operand: &str, kind: &str, bits: u64) -> Option<String> {
    let (before, after) = line.rsplit_once(&format!(" {operand}"))?;
    Some(format!(".reg .{kind} %faulty; xor.{kind} %faulty, {operand}, {bits:#x}; {before} %faulty{after}"))
}

#[test]
fn the_kernel_without_a_fault_passes() {
    for case in [case(), stream_k_case()] {
        assert_eq!(check(&case, &mut faulty(0, &|_, _| None)).failures, [""; 0]);
    }
}

#[test]
fn a_dropped_wgmma_wait_is_caught() {
    assert_caught(&case(), &["RegisterInUse", "Race"], &dropping("wgmma.wait_group"));
}

#[test]
fn a_dropped_wait_for_tma_loads_is_caught() {
    assert_caught(&case(), &["Race", "Undefined"], &|line, _| {
        line.starts_with("mbarrier.try_wait").then(|| format!("mov.pred {}, 1;", parts(line)[1]))
    });
}

#[test]
fn a_dropped_wait_for_stores_is_caught() {
    assert_caught(&case(), &["Race"], &dropping("cp.async.bulk.wait_group"));
}

#[test]
fn a_wrong_phase_is_caught() {
    assert_caught(&case(), &["Race", "Deadlock"], &|line, _| {
        line.starts_with("mbarrier.try_wait").then(|| flipping(line, parts(line)[3], "b32", 1))?
    });
}

#[test]
fn a_wrong_swizzle_is_caught() {
    // From rows of 128 bytes to rows of 64, in each wgmma's last descriptor. That may also reach another buffer.
    assert_caught(&case(), &[WRONG_OUTPUT, "Race"], &|line, _| {
        let descriptor = parts(line).into_iter().rfind(|part| part.starts_with("%d"));
        flipping(line, descriptor.filter(|_| line.starts_with("wgmma.mma_async"))?, "b64", 3 << 62)
    });
}

/// The predicates that decide, directly or through others, whether a score becomes −∞.
fn mask_predicates(text: &str) -> HashSet<String> {
    let mut deciding = HashSet::new();
    for line in text.lines().rev() {
        match parts(line)[..] {
            ["selp.f32", _, "0fFF800000", _, test] | ["selp.f32", _, _, "0fFF800000", test] => {
                deciding.insert(test.to_owned());
            }
            [opcode, result, ref inputs @ ..] if opcode.ends_with(".pred") && deciding.contains(result) => {
                deciding.extend(inputs.iter().map(|&input| input.to_owned()));
            }
            _ => {}
        }
    }
    deciding
}

#[test]
fn a_mask_off_by_one_is_caught() {
    // Their comparisons of integers gain or lose their "or equal".
    let deciders = OnceCell::new();
    assert_caught(&case(), &[WRONG_OUTPUT], &|line, text| {
        let deciders = deciders.get_or_init(|| mask_predicates(text));
        let relation =
            line.strip_prefix("setp.").filter(|_| !line.contains(".f32") && deciders.contains(parts(line)[1]))?;
        let (_, other) = [("lt", "le"), ("le", "lt"), ("gt", "ge"), ("ge", "gt")]
            .into_iter()
            .find(|(own, _)| relation.starts_with(own))?;
        Some(format!("setp.{other}{}", &relation[2..]))
    });
}

#[test]
fn a_missing_release_of_a_buffer_is_caught() {
    assert_caught(&case(), &["Deadlock"], &dropping("mbarrier.arrive.shared"));
}

#[test]
fn a_missing_release_between_blocks_is_caught() {
    assert_caught(&stream_k_case(), &["Race"], &|line, _| {
        line.contains("st.release").then(|| line.replace("st.release", "st.relaxed"))
    });
}

#[test]
fn a_missing_proxy_fence_is_caught() {
    assert_caught(&case(), &["MissingFence"], &dropping("fence.proxy.async"));
}

/// On a GPU this lets the consumers read a stage before its TMA load has landed, in a few calls of a hundred.
#[test]
fn an_arrival_that_can_overtake_its_expect_tx_is_caught() {
    // Too short for whole tiles, so it takes split-KV, whose producer mixes TMA with `cp.async`.
    let prompt = cached::Case { queries: vec![120], new: 120, ..cached::Case::new("prompt", &[256], [4, 2, 64]) };
    assert_eq!(prompt.check(&mut faulty(0, &|_, _| None)).failures, [""; 0]);
    assert_caught(&prompt, &["may end before the expect_tx"], &|line, _| match parts(line)[..] {
        [_, "mbarrier.arrive.shared::cta.b64", "_", barrier, "32"] => {
            Some(format!("bar.warp.sync -1; cp.async.mbarrier.arrive.noinc.shared::cta.b64 {barrier};"))
        }
        _ => None,
    });
}

/// All lanes of a warp write or read the backward kernel's step info, and one arrives for them. racecheck reports that,
/// as it does not count `bar.warp.sync`. Here it is a race without that barrier, and none with it.
#[test]
fn one_lane_releases_the_others_accesses_only_after_a_warp_barrier() {
    let backward = Case::new("step info", [1, 300, 1, 64]);
    assert_eq!(check(&backward, &mut faulty(0, &|_, _| None)).failures, [""; 0]);
    assert_caught(&backward, &["Race in attention_backward_keys"], &|line, text| {
        (line.starts_with("bar.warp.sync") && text.contains("attention_backward_keys")).then(String::new)
    });
}

/// Best of three, since other tests run beside it.
#[test]
fn a_small_forward_pass_takes_under_a_second() {
    let time = |_| {
        let (case, mut backend) = (Case::new("speed", [1, 300, 2, 128]).forward_only(), faulty(0, &|_, _| None));
        assert_eq!(check(&case, &mut backend).failures, [""; 0]);
        backend.machine.spent
    };
    let best = (0..3).map(time).min().unwrap();
    println!("(1, 300, 2, 128) takes {best:.2?}");
    assert!(best < Duration::from_secs(1), "it took {best:.2?}");
}
