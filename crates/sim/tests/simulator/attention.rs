//! The table of cases, as the launches that the real planner makes for small chips.
//!
//! `UNDIVIDED_CASES` filters by name, `UNDIVIDED_SIM_PASS=forward` leaves out the backward pass, and
//! `UNDIVIDED_SIM_SEED` picks other interleavings.

use std::env;

use undivided_cases::functions::Functions;
use undivided_cases::{Backend, Case, Checked, Fill, Operand, Tier, check, matmul, run, table};
use undivided_core::attention::{Backward, CacheWrite, Cached, Forward, Merge, MergeBackward};
use undivided_core::{DType, Error, ErrorKind, Result, View};
use undivided_cuda::kernels::{Fault, Variant};
use undivided_cuda::plan::{self, Chip, Plan};
use undivided_sim::{Settings, Simulator};

use crate::tables::thinning;

pub const NO_SUCH_CANDIDATE: &str = "the GEMM has fewer candidates";

/// Memory, and a way to run plans on it.
pub trait Machine {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64>;
    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>>;
    fn run(&mut self, plan: &Plan) -> Result<()>;
}

impl Machine for Simulator {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        Ok(self.memory.allocate("a buffer", bytes.to_vec()))
    }

    fn download(&mut self, address: u64, _length: usize) -> Result<Vec<u8>> {
        Ok(self.memory.contents(address).to_vec())
    }

    fn run(&mut self, plan: &Plan) -> Result<()> {
        Simulator::run(self, plan, Variant::build).map_err(|report| Error::new(ErrorKind::Device, report.to_string()))
    }
}

/// A machine that gets the plans for `chip`.
pub struct Planned<M> {
    pub machine: M,
    chip: Chip,
    flags: bool,
    /// The address and the length of each.
    pub buffers: Vec<(u64, usize)>,
    /// Whether a plan has used both flags and scratch, as stream-K does.
    uses_stream_k: bool,
    /// The candidate that a GEMM takes in place of the best.
    pub candidate: Option<usize>,
    /// Only candidates whose kernel's name holds this count.
    pub among: &'static str,
    /// What is done to each kernel of a plan before it runs.
    pub change: fn(&mut Variant),
    /// Those launched so far.
    pub kernels: Vec<Variant>,
    /// What the passes so far have written.
    pub results: Vec<(&'static str, View)>,
}

impl<M: Machine> Planned<M> {
    pub fn new(machine: M, multiprocessors: u32, flags: bool) -> Self {
        Self::like(Chip::H100, machine, multiprocessors, flags)
    }

    pub fn like(model: Chip, mut machine: M, multiprocessors: u32, flags: bool) -> Self {
        // L2 shrinks with the chip, so that small problems are cut into sections of heads too.
        let fault_record = machine.upload(&[0; 4 * Fault::WORDS]).unwrap();
        let chip = Chip { multiprocessors, l2_bytes: u64::from(multiprocessors) << 16, fault_record, ..model };
        Self {
            machine,
            chip,
            flags,
            buffers: Vec::new(),
            uses_stream_k: false,
            candidate: None,
            among: "",
            change: |_| {},
            kernels: Vec::new(),
            results: Vec::new(),
        }
    }

    fn run_candidate(&mut self, index: usize, candidates: Vec<(plan::Estimate, Plan)>) -> Result<()> {
        let chosen = candidates.into_iter().filter(|(estimate, _)| estimate.kernel.contains(self.among)).nth(index);
        self.run(&chosen.ok_or_else(|| Error::new(ErrorKind::Value, NO_SUCH_CANDIDATE))?.1)
    }

    fn run(&mut self, plan: &Plan) -> Result<()> {
        assert!(self.flags || !plan.uses_flags, "the plan uses flags, though there are none");
        self.uses_stream_k |= plan.uses_flags && plan.scratch_bytes > 0;
        let mut plan = plan.clone();
        plan.launches.iter_mut().for_each(|launch| (self.change)(&mut launch.kernel));
        self.kernels.extend(plan.launches.iter().map(|launch| launch.kernel));
        self.machine.run(&plan)
    }
}

impl<M: Machine> Backend for Planned<M> {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.machine.upload(bytes).inspect(|&address| self.buffers.push((address, bytes.len())))
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.machine.download(address, length)
    }

    fn forward(&mut self, pass: &Forward) -> Result<()> {
        self.run(&plan::forward_preferring_8_bits(pass, &self.chip, self.flags)?)?;
        self.results.push(("out", pass.out));
        Ok(())
    }

    fn backward(&mut self, pass: &Backward) -> Result<()> {
        self.run(&plan::backward(pass, &self.chip, self.flags)?)?;
        self.results.extend([("dq", pass.views.dq), ("dk", pass.views.dk), ("dv", pass.views.dv)]);
        Ok(())
    }

    fn cross_entropy(&mut self, step: &undivided_core::cross_entropy::Step) -> Result<()> {
        self.run(&plan::cross_entropy(step, &self.chip, self.flags)?)
    }

    fn experts(&mut self, step: &undivided_core::experts::Step) -> Result<()> {
        use undivided_core::experts::Step;
        // A pass has GEMMs with more candidates and with fewer.
        let candidates = match (step, self.candidate) {
            (Step::Gemm(gemm), Some(_)) => plan::matmul_candidates(gemm, &self.chip, self.flags)?,
            (Step::Gated(pass), Some(_)) => plan::gated_candidates(pass, &self.chip, self.flags)?,
            _ => Vec::new(),
        };
        match self.candidate.and_then(|index| candidates.iter().cycle().nth(index)) {
            Some((_, plan)) => self.run(plan),
            None => self.run(&plan::experts(step, &self.chip, self.flags)?),
        }
    }

    fn matmul(&mut self, gemm: &undivided_core::matmul::Gemm) -> Result<()> {
        let Some(candidate) = self.candidate else { return self.run(&plan::matmul(gemm, &self.chip, self.flags)?) };
        self.run_candidate(candidate, plan::matmul_candidates(gemm, &self.chip, self.flags)?)
    }

    fn gated(&mut self, pass: &undivided_core::matmul::GatedGemm) -> Result<()> {
        let Some(candidate) = self.candidate else { return self.run(&plan::gated(pass, &self.chip, self.flags)?) };
        self.run_candidate(candidate, plan::gated_candidates(pass, &self.chip, self.flags)?)
    }

    fn quantized(&mut self, pass: &undivided_core::quantized::Pass) -> Result<()> {
        self.run(&plan::quantized(pass, &self.chip)?)
    }

    fn norm(&mut self, pass: &undivided_core::norm::Pass) -> Result<()> {
        self.run(&plan::norm(pass, &self.chip)?)
    }

    fn rowwise(&mut self, pass: &undivided_core::rowwise::Pass) -> Result<()> {
        self.run(&plan::rowwise(pass, &self.chip)?)
    }

    fn cached(&mut self, pass: &Cached) -> Result<()> {
        self.run(&plan::cached(pass, &self.chip, self.flags)?)
    }

    fn write_cache(&mut self, pass: &CacheWrite) -> Result<()> {
        self.run(&plan::write_cache(pass, &self.chip)?)
    }

    fn merge(&mut self, pass: &Merge) -> Result<()> {
        self.run(&plan::merge(pass, &self.chip)?)
    }

    fn merge_backward(&mut self, pass: &MergeBackward) -> Result<()> {
        self.run(&plan::merge_backward(pass, &self.chip)?)
    }

    fn recorded_fault(&mut self) -> Result<Option<String>> {
        let record = self.download(self.chip.fault_record, 4 * Fault::WORDS)?;
        Ok(Fault::from_bytes(&record).map(|fault| fault.to_string()))
    }

    fn prepare_mask(&mut self, mask: &View, prepared: &View) -> Result<()> {
        self.run(&plan::prepare_mask(mask, prepared, &self.chip)?)
    }
}

fn seed() -> u64 {
    env::var("UNDIVIDED_SIM_SEED").map_or(0, |seed| seed.parse().expect("UNDIVIDED_SIM_SEED is a number"))
}

pub fn simulator(multiprocessors: u32) -> Simulator {
    Simulator::new(Settings { multiprocessors, seed: seed(), ..Settings::default() })
}

pub fn cases() -> Vec<Case> {
    let forward_only = env::var("UNDIVIDED_SIM_PASS").is_ok_and(|pass| pass == "forward");
    table(Tier::Tiny).into_iter().map(|case| if forward_only { case.forward_only() } else { case }).collect()
}

/// On Hopper, the others take the mma kernels.
fn takes_hopper_kernels(case: &Case) -> bool {
    case.dtype != DType::F32 && case.dim.max(case.value_dim) <= 256
}

fn passes_on(multiprocessors: u32, flags: bool) {
    let name = format!("simulator ({multiprocessors} multiprocessors, flags {flags})");
    let cases: Vec<Case> = cases().into_iter().filter(takes_hopper_kernels).step_by(thinning()).collect();
    run(&name, &cases, || Planned::new(simulator(multiprocessors), multiprocessors, flags)).assert_passed();
}

/// The mma kernels' tiles differ between cards mostly by head dims, so both cards take those cases. They halve the
/// others, in pairs since types alternate: `half` is 0 or 1, and an odd seed swaps the halves.
fn mma_passes_on(name: &str, model: Chip, multiprocessors: u32, half: u64) {
    let is_taken = |(case, at): &(Case, u64)| case.name.starts_with("dim/") || (at / 2 + seed()) % 2 == half;
    let cases: Vec<Case> =
        cases().into_iter().zip(0..).filter(is_taken).map(|(case, _)| case).step_by(thinning()).collect();
    run(name, &cases, || Planned::like(model, simulator(multiprocessors), multiprocessors, true)).assert_passed();
}

#[test]
fn mma_cases_pass_on_a_small_card() {
    mma_passes_on("simulator (mma, 99 KB)", Chip::RTX_4090, 7, 0);
}

/// With one multiprocessor, the largest tiles pay.
#[test]
fn mma_cases_pass_on_a_large_card() {
    mma_passes_on("simulator (mma, 227 KB)", Chip { mma_only: true, ..Chip::H100 }, 1, 1);
}

/// Each block takes many tiles in turn.
#[test]
fn cases_pass_on_two_multiprocessors_without_flags() {
    passes_on(2, false);
}

/// Few counts of tiles are a multiple of five, so the last wave is partly filled.
#[test]
fn cases_pass_on_five_multiprocessors() {
    passes_on(5, true);
}

/// Most cases have fewer tiles than this, as small problems have on a real chip.
#[test]
fn cases_pass_on_sixteen_multiprocessors() {
    passes_on(16, true);
}

#[test]
fn eight_bit_cases_take_8_bits() {
    for case in cases().into_iter().filter(|case| case.allows_8_bits).step_by(thinning()) {
        let mut backend = Planned::new(simulator(3), 3, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        let is_8_bit = |kernel: &Variant| matches!(kernel, Variant::Forward(it) if it.is_8_bit());
        assert!(backend.kernels.iter().any(is_8_bit), "{}: it takes 16 bits", case.name);
    }
}

/// Stream-K pays only for tiles of many steps, which the tiny cases lack.
#[test]
fn stream_k_balances_the_last_waves() {
    let long = |dim| Case::new(format!("dim {dim}"), [1, 60, 7, dim]).lengths(60, 1900).forward_only();
    let changed = long(128).named("softcap and dropout").with(|case| (case.softcap, case.dropout) = (Some(5.0), 0.25));
    let sinks = Some(Operand::new(DType::F32, &[7], Fill::by(|[.., head]| 8190.0 + 2.0 * head as f64)));
    let huge = Case { sinks, ..long(64).named("huge scores and sinks").constant(32.0, 32.0) };
    let wide = Case { sinks: Some(Operand::new(DType::F32, &[7], Fill::all(6.0))), ..long(256) };
    let eight_bit = Case { allows_8_bits: true, ..long(128).named("8 bits") };
    for case in [long(64), long(128), wide, changed, huge, eight_bit] {
        let mut backend = Planned::new(simulator(3), 3, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        assert!(backend.uses_stream_k, "{}: no block shares a tile; the case needs more keys", case.name);
    }
}

/// Another kernel holds some SMs, so the last blocks start when the first have ended, and those take several stream-K
/// shares.
#[test]
fn blocks_that_start_late_leave_their_tiles_to_the_others() {
    let long = |name: &str, heads| Case::new(name, [1, 60, heads, 64]).lengths(60, 1900).forward_only();
    let causal = Case::new("causal", [1, 400, 3, 64]).causal();
    for (case, free) in [(long("shared", 11), 1), (long("shared", 11), 3), (long("one wave", 6), 2), (causal, 2)] {
        let mut backend = Planned::new(simulator(free), 4, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        assert!(backend.uses_stream_k, "{}: the plan has no flags or no scratch", case.name);
    }
    let gemm = matmul::Case::new("gemm", DType::Bf16, [776, 72, 1040]);
    assert_eq!(gemm.check(&mut Planned::new(simulator(2), 4, true)).failures, [""; 0]);
}

/// Tiles of no step, one and several follow each other in one block.
#[test]
fn wide_outputs_leave_through_the_buffers_of_values() {
    let lengths = [[128, 100, 128, 120, 128, 127], [2000, 0, 50, 1700, 70, 950]];
    let case = Case::new("wide", [1, 128, 1, 256]).packed(&lengths[0], &lengths[1]).forward_only();
    let mut backend = Planned::new(simulator(1), 1, true);
    assert_eq!(check(&case, &mut backend).failures, [""; 0]);
    assert!(matches!(backend.kernels[..], [Variant::Forward(config), _] if config.query_stages == 1));
}

/// dQaccum pays only where each SM has many scores, which the tiny cases lack. No last tile is whole.
#[test]
fn the_dk_dv_kernel_accumulates_dq() {
    let base = |name: &str, dim| Case { kv_heads: 1, ..Case::new(name, [1, 211, 2, dim]).lengths(211, 420) };
    let mask = Some(Operand::mask(&[211, 420], |[_, _, query, key]| key / 128 != query / 64 && (query + key) % 7 > 0));
    let bias = Some(Operand::new(DType::F32, &[420], Fill::normal(1, 1.0)));
    // Its last sequence holds NaN, which the others must not feel.
    let packed = base("packed", 80).packed(&[133, 0, 201, 3], &[290, 9, 390, 2]).lengths(340, 700);
    let packed = packed.with(|case| case.fills[0] = case.fills[0].clone().except(f64::NAN, |at| at[1] >= 334));
    let cases = [
        (base("one panel", 64), 1, false),
        (base("two panels, causal", 128).causal(), 1, false),
        (base("two panels, dedicated dQ warps", 96), 1, false),
        (Case { value_dim: 40, dropout: 0.25, ..base("odd dims and dropout", 100) }, 1, false),
        (Case { mask, ..base("masked", 64) }, 1, false),
        (Case { bias, value_dim: 16, ..base("bias of keys", 64).lengths(275, 420) }, 1, false),
        (Case { key_range: Some([vec![37], vec![300]]), ..base("padded", 96) }, 1, false),
        (packed, 1, false),
        (Case { key_range: Some([vec![3], vec![200]]), ..base("split and padded", 96).lengths(601, 250) }, 3, true),
        (Case { heads: 3, ..base("split and packed", 64).packed(&[601], &[240]).lengths(610, 250) }, 3, true),
    ];
    for (case, multiprocessors, splits) in cases {
        let mut backend = Planned::new(simulator(multiprocessors), multiprocessors, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        let is_meant = |kernel: &Variant| matches!(kernel, Variant::Backward(config) if config.dq_panels() > 0 && config.mode.splits == splits);
        assert!(backend.kernels.iter().any(is_meant), "{}: the plan is not the one that is to be tested", case.name);
    }
}

/// Also where a thread block starts only after the other has ended, and without flags.
#[test]
fn key_tiles_add_to_dq_in_order() {
    let base =
        |dim| Case { kv_heads: 1, deterministic: true, ..Case::new("ordered", [2, 603, 2, dim]).lengths(603, 300) };
    let padded = Case { key_range: Some([vec![37, 0], vec![300, 90]]), ..base(128) };
    for (case, free, flags) in [
        (base(128).lengths(603, 640).causal(), 2, true),
        (padded, 1, false),
        (base(64), 2, false),
        (base(96).lengths(603, 760), 2, true),
    ] {
        let mut backend = Planned::new(simulator(free), 2, flags);
        assert_eq!(check(&case, &mut backend).failures, [""; 0]);
        let orders = |kernel: &Variant| matches!(kernel, Variant::Backward(config) if config.features.orders_dq);
        assert!(backend.kernels.iter().any(orders), "dim {}: the plan is not the one that is to be tested", case.dim);
    }
}

#[test]
fn a_score_program_takes_turns_with_dp() {
    let base = Case { kv_heads: 1, ..Case::new("dP deferred", [1, 211, 2, 128]).lengths(211, 420) };
    let functions = Functions::score_mods(base.scores()).into_iter().take(3);
    let users =
        functions.map(|(name, it)| Case { functions: Some(Functions { learns: false, ..it }), ..base.named(name) });
    for case in users.chain([Case { softcap: Some(2.0), ..base.clone().causal() }]) {
        let mut backend = Planned::new(simulator(1), 1, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        let defers = |kernel: &Variant| matches!(kernel, Variant::Backward(config) if config.defers_dp);
        assert!(backend.kernels.iter().any(defers), "{}: the plan is not the one that is to be tested", case.name);
    }
}

/// The table's wide heads have few features. These cases cover each that the pair's two warpgroups divide between them.
#[test]
fn a_pair_of_warpgroups_shares_its_keys() {
    let base = |name: &str| Case { kv_heads: 1, ..Case::new(name, [1, 150, 2, 256]).lengths(150, 200) };
    let mask = Some(Operand::mask(&[150, 200], |[_, _, query, key]| key / 64 != 1 && (query + key) % 7 > 0));
    let bias = Some(Operand::new(DType::F32, &[200], Fill::normal(1, 1.0)));
    let cases = [
        Case { softcap: Some(2.0), dropout: 0.25, ..base("softcap and dropout") },
        Case { softcap: Some(2.0), bias, value_dim: 200, ..base("softcap and a bias of keys") },
        Case { mask, dim: 200, ..base("masked") },
        base("packed").packed(&[70, 0, 77], &[130, 9, 61]).causal(),
    ];
    for case in cases {
        let mut backend = Planned::new(simulator(2), 2, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        let is_paired = |kernel: &Variant| matches!(kernel, Variant::Backward(config) if config.paired);
        assert!(backend.kernels.iter().any(is_paired), "{}: the plan is not the one that is to be tested", case.name);
    }
}
