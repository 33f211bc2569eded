//! A warp: its registers, and where each of its lanes is.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::POISON;
use crate::clock::{Access, Agent, Clock};
use crate::instructions::wgmma::Wgmma;
use crate::program::Program;
use crate::report::{Result, ensure};
use crate::statement::{Register, Source};

/// One register of every lane.
pub type Lanes = [u64; 32];

pub const FRESH: Lanes = [u64::from_ne_bytes([POISON; 8]); 32];

/// The lanes whose bits are set.
pub fn lanes(mask: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| mask >> lane & 1 == 1)
}

/// A bit for each lane in which a predicate is true.
pub fn ballot(predicate: &Lanes) -> u32 {
    predicate.iter().rev().fold(0, |mask, &value| mask << 1 | value as u32 & 1)
}

/// A register's use by wgmmas, which are numbered from 1 as a warp issues them.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// In `Registers::values`. Most warps write few of a kernel's registers; the others share slot 0.
    slot: u32,
    /// The last wgmma that writes it.
    written_by: u32,
    /// The last wgmma that reads or writes it.
    used_by: u32,
    /// 1 + the number of `wgmma.fence`s before its last ordinary write.
    written: u32,
}

pub struct Registers {
    program: Rc<Program>,
    values: Vec<Lanes>,
    usage: Vec<Usage>,
    /// The line of each wgmma so far.
    pub wgmma_lines: Vec<u32>,
    /// The last wgmma that was waited for.
    pub awaited: u32,
    pub fences: u32,
}

impl Registers {
    fn ensure_free(&self, register: Register, wgmma: u32, deed: &str) -> Result<()> {
        ensure!(
            wgmma <= self.awaited,
            RegisterInUse,
            "{} is {deed} while the wgmma of line {} may still use it; wgmma.wait_group must come first",
            self.program.register_names[register.0],
            self.wgmma_lines[wgmma as usize - 1]
        );
        Ok(())
    }

    pub fn get(&self, register: Register) -> Result<&Lanes> {
        let usage = &self.usage[register.0];
        self.ensure_free(register, usage.written_by, "read")?;
        Ok(&self.values[usage.slot as usize])
    }

    pub fn read<'a>(&'a self, source: &'a Source) -> Result<&'a Lanes> {
        match source {
            Source::Register(register) => self.get(*register),
            Source::Constant(lanes) => Ok(lanes),
        }
    }

    pub fn write(&mut self, register: Register, active: u32, values: &Lanes) -> Result<()> {
        self.ensure_free(register, self.usage[register.0].used_by, "written")?;
        self.usage[register.0].written = self.fences + 1;
        let old = self.unchecked(register);
        match active {
            u32::MAX => *old = *values,
            _ => lanes(active).for_each(|lane| old[lane] = values[lane]),
        }
        Ok(())
    }

    /// For wgmma itself.
    pub fn unchecked(&mut self, register: Register) -> &mut Lanes {
        let usage = &mut self.usage[register.0];
        if usage.slot == 0 {
            usage.slot = self.values.len() as u32;
            self.values.push(FRESH);
        }
        &mut self.values[usage.slot as usize]
    }

    /// Hands a register to the latest wgmma, until that is waited for.
    pub fn lend(&mut self, register: Register, writes: bool) -> Result<()> {
        let Usage { written_by, used_by, written, .. } = self.usage[register.0];
        // Consecutive wgmmas may share an accumulator, or an A operand.
        if !writes || used_by != written_by {
            self.ensure_free(register, if writes { used_by } else { written_by }, "given to another wgmma")?;
        }
        ensure!(
            self.fences >= written.max(1),
            MissingFence,
            "{} is given to a wgmma with no wgmma.fence since it was written",
            self.program.register_names[register.0]
        );
        let (usage, wgmma) = (&mut self.usage[register.0], self.wgmma_lines.len() as u32);
        usage.used_by = wgmma;
        usage.written_by = if writes { wgmma } else { written_by };
        Ok(())
    }
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    pub position: usize,
    pub lanes: u32,
    /// They wait there for more lanes.
    pub parked: bool,
}

/// What a warp could not get.
#[derive(Clone, Copy)]
pub enum Wait {
    Phase { barrier: u32, parity: u32 },
    NamedBarrier(usize),
    Cluster,
    Warpgroup,
    Registers,
    Global(u64),
    Shared(u32),
}

pub struct Warp {
    /// In its cluster.
    pub index: usize,
    /// Of its block in the cluster.
    pub rank: usize,
    pub registers: Registers,
    /// The words of local memory.
    pub local: Vec<Lanes>,
    /// In the text's order. The first that is not parked runs, so lanes meet again where their branches join.
    pub paths: Vec<Path>,
    pub clock: Clock,
    /// The lanes that have touched shared memory since the warp last synchronized, and its own time before the first.
    pub unsynced: Option<(u32, u32)>,
    pub executed: u64,
    /// Its latest wait, and the line.
    pub wait: Option<(Wait, u32)>,
    /// It does not run while the grid's count of changes has this value.
    pub asleep_at: Option<u64>,
    /// The round of the named barrier at which it has arrived and waits.
    pub barrier_round: Option<u64>,
    /// How often it has arrived at the cluster's barrier or waited there.
    pub cluster_steps: u32,
    /// Its clock at its last `fence.mbarrier_init`.
    pub initialized: Clock,
    /// In flight.
    pub wgmmas: VecDeque<Wgmma>,
    /// The last wgmma of each committed group.
    pub wgmma_groups: Vec<u32>,
    /// How many `wgmma` instructions it has executed.
    pub group_steps: usize,
    /// Registers for each thread, as `setmaxnreg` left them.
    pub register_budget: u32,
}

impl Warp {
    pub fn new(index: usize, rank: usize, program: &Rc<Program>, lanes: u32, register_budget: u32) -> Self {
        let usage = vec![Usage::default(); program.register_names.len()];
        let local = vec![FRESH; program.local_bytes / 4];
        let (program, values) = (program.clone(), vec![FRESH]);
        Self {
            index,
            rank,
            registers: Registers { program, values, usage, wgmma_lines: Vec::new(), awaited: 0, fences: 0 },
            local,
            paths: vec![Path { position: 0, lanes, parked: false }],
            clock: Clock::default(),
            unsynced: None,
            executed: 0,
            wait: None,
            asleep_at: None,
            barrier_round: None,
            cluster_steps: 0,
            initialized: Clock::default(),
            wgmmas: VecDeque::new(),
            wgmma_groups: Vec::new(),
            group_steps: 0,
            register_budget,
        }
    }

    pub fn note_shared_access(&mut self, lanes: u32, access: &Access) {
        self.unsynced.get_or_insert((0, access.time - 1)).0 |= lanes;
    }

    /// What a release by `lanes` passes on. It covers the other lanes' accesses only up to their last `bar.warp.sync`.
    pub fn released_by(&self, lanes: u32) -> Clock {
        let mut clock = self.clock.clone();
        if let Some((_, time)) = self.unsynced.filter(|(touching, _)| touching & !lanes != 0) {
            clock.lower(Agent::warp(self.index), time);
        }
        clock
    }

    pub fn living_lanes(&self) -> u32 {
        self.paths.iter().fold(0, |lanes, path| lanes | path.lanes)
    }

    /// Puts lanes at an instruction, together with those that are there already.
    pub fn place(&mut self, lanes: u32, position: usize) {
        match self.paths.binary_search_by_key(&position, |path| path.position) {
            _ if lanes == 0 => {}
            Ok(index) => self.paths[index] = Path { position, lanes: lanes | self.paths[index].lanes, parked: false },
            Err(index) => self.paths.insert(index, Path { position, lanes, parked: false }),
        }
    }
}
