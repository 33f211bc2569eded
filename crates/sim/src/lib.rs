//! Runs the PTX that we ship on the CPU, as the launches that the planner makes, and reports what a GPU would let
//! pass in silence. It models what instructions mean, not how long they take. See `docs/internals/simulator.md`.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided-builder`.

mod block;
mod clock;
mod global;
mod grid;
mod instructions;
mod program;
mod report;
mod shared;
mod statement;
mod tensor_map;
mod warp;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use undivided_ptx::launch::{Bases, FLAG_BYTES, Kernel, Plan};

pub use global::Memory;
pub use report::{Fault, Report, Result};

/// What fresh memory and registers are filled with: NaN in every float type, and −1 in every integer type.
pub const POISON: u8 = 0xFF;

/// How a [`Simulator`] runs.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Each holds as many blocks at once as the kernel's `.minnctapersm` guarantees.
    pub multiprocessors: u32,
    /// Decides how warps interleave, and how late asynchronous work is.
    pub seed: u64,
    /// Whether unordered accesses are reported. If not, they show only in the results, and only for some seeds.
    pub reports_races: bool,
    /// A warp that executes more instructions than this is taken to run for ever.
    pub patience: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { multiprocessors: 2, seed: 0, reports_races: true, patience: 20_000_000 }
    }
}

/// One simulated GPU.
pub struct Simulator {
    pub memory: Memory,
    settings: Settings,
    random: SmallRng,
}

impl Simulator {
    pub fn new(settings: Settings) -> Self {
        Self { memory: Memory::default(), settings, random: SmallRng::seed_from_u64(settings.seed) }
    }

    /// Runs the plan's launches in order. `build` gives the kernel that a launch names.
    pub fn run<K>(&mut self, plan: &Plan<K>, mut build: impl FnMut(&K) -> Kernel) -> Result<()> {
        let bases = Bases {
            scratch: self.memory.allocate("scratch", vec![POISON; plan.scratch_bytes]),
            flags: self.memory.allocate("flags", vec![0; if plan.uses_flags { FLAG_BYTES } else { 0 }]),
        };
        self.memory.start_plan(self.settings.reports_races);
        for launch in &plan.launches {
            grid::run(self, &build(&launch.kernel), launch, bases)?;
        }
        if let Some(byte) = self.memory.contents(bases.flags).iter().position(|&byte| byte != 0) {
            report::fail!(FlagsLeftSet, "the plan: byte {byte} of the flags is not zero after the last launch");
        }
        Ok(())
    }
}
