//! The table of cases, as the launches that the real planner makes for small chips.
//!
//! `UNDIVIDED_CASES` filters by name, `UNDIVIDED_SIM_PASS=forward` leaves out the backward pass, and
//! `UNDIVIDED_SIM_SEED` picks other interleavings.

use std::env;

use undivided_cases::{Backend, Case, Pass, Tier, check, run, table};
use undivided_core::attention::{Backward, Forward, Problem};
use undivided_core::{DType, Error, ErrorKind, Result, View};
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::{self, Chip, Plan};
use undivided_sim::{Settings, Simulator};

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
    /// Whether a plan has used both flags and scratch, as one does whose blocks hand tiles to each other.
    hands_over: bool,
    /// What the passes so far have written.
    pub results: Vec<(&'static str, View)>,
}

impl<M: Machine> Planned<M> {
    pub fn new(machine: M, multiprocessors: u32, flags: bool) -> Self {
        // The cache shrinks with the chip, so that small problems are cut into groups of heads too.
        let chip = Chip { multiprocessors, l2_bytes: u64::from(multiprocessors) << 16, ..Chip::H100 };
        Self { machine, chip, flags, buffers: Vec::new(), hands_over: false, results: Vec::new() }
    }

    fn run(&mut self, plan: &Plan) -> Result<()> {
        assert!(self.flags || !plan.uses_flags, "the plan uses flags, though there are none");
        self.hands_over |= plan.uses_flags && plan.scratch_bytes > 0;
        self.machine.run(plan)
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
        self.run(&plan::forward(pass, &self.chip, self.flags)?)?;
        self.results.push(("out", pass.out));
        Ok(())
    }

    fn backward(&mut self, pass: &Backward) -> Result<()> {
        self.run(&plan::backward(pass, &self.chip, self.flags)?)?;
        self.results.extend([("dq", pass.views.dq), ("dk", pass.views.dk), ("dv", pass.views.dv)]);
        Ok(())
    }

    fn prepare_mask(&mut self, mask: &View, table: &View) -> Result<()> {
        self.run(&plan::prepare_mask(mask, table, &self.chip)?)
    }

    fn lacks(&self, problem: &Problem, _pass: Pass) -> Option<&'static str> {
        match problem.dtype {
            DType::F32 => Some("float32 on the GPU"),
            _ => (problem.sizes.dim.max(problem.sizes.value_dim) > 256).then_some("head dims above 256 on the GPU"),
        }
    }
}

pub fn simulator(multiprocessors: u32) -> Simulator {
    let seed = env::var("UNDIVIDED_SIM_SEED").map_or(0, |seed| seed.parse().expect("UNDIVIDED_SIM_SEED is a number"));
    Simulator::new(Settings { multiprocessors, seed, ..Settings::default() })
}

pub fn cases() -> Vec<Case> {
    let forward_only = env::var("UNDIVIDED_SIM_PASS").is_ok_and(|pass| pass == "forward");
    table(Tier::Tiny).into_iter().map(|case| if forward_only { case.forward_only() } else { case }).collect()
}

fn passes_on(multiprocessors: u32, flags: bool) {
    let name = format!("simulator ({multiprocessors} multiprocessors, flags {flags})");
    run(&name, &cases(), || Planned::new(simulator(multiprocessors), multiprocessors, flags)).assert_passed();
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

/// Sharing pays only for tiles of many steps, which the tiny cases lack.
#[test]
fn blocks_share_the_last_waves() {
    let long = |dim| Case::new(format!("dim {dim}"), [1, 60, 7, dim]).lengths(60, 1900).forward_only();
    let changed = long(128).named("softcap and dropout").with(|case| (case.softcap, case.dropout) = (Some(5.0), 0.25));
    for case in [long(64), long(128), long(256), changed] {
        let mut backend = Planned::new(simulator(3), 3, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        assert!(backend.hands_over, "{}: no block shares a tile; the case needs more keys", case.name);
    }
}
