//! One launch: admits blocks in order, interleaves their warps, and notices when none can go on.

use std::rc::Rc;

use rand::Rng;
use rand::rngs::SmallRng;
use undivided_ptx::launch::{Argument, Bases, Kernel, Launch};

use crate::block::Block;
use crate::clock::Agent;
use crate::global::Memory;
use crate::instructions::{Flow, Step, barrier, tma, wgmma};
use crate::program::{Instruction, PARAMETER_STRIDE, PARAMETERS, Program};
use crate::report::{Fault, Report, Result, ensure, fail};
use crate::shared::{self, Shared};
use crate::statement::Register;
use crate::warp::{Path, Wait, Warp, ballot};
use crate::{Settings, Simulator, tensor_map};

const MAX_SHARED_BYTES: u32 = 227 << 10;
const REGISTER_FILE: u32 = 1 << 16;
/// How often every waiting warp may look again, with nothing changed, before that is a deadlock.
const FRUITLESS_ROUNDS: u32 = 4096;

/// What the blocks of a launch share.
pub struct Grid<'a> {
    pub memory: &'a mut Memory,
    pub bases: Bases,
    /// Counts the events that could end a wait.
    pub changes: u64,
    /// Counts time slices.
    pub now: u64,
    /// Whether some block has executed `griddepcontrol.wait`, and whether one did so before `launch_dependents`.
    waited: bool,
    waited_first: bool,
    arguments: &'a [Argument],
    pub random: &'a mut SmallRng,
}

impl Grid<'_> {
    /// A number from 1 to `2^bits`, with every magnitude as likely as the others.
    fn any_magnitude(&mut self, bits: u32) -> u64 {
        let most = 1 << self.random.random_range(0..=bits);
        self.random.random_range(1..=most)
    }

    /// When work that starts now takes effect, unless something waits for it before.
    pub fn later(&mut self) -> u64 {
        self.now + self.any_magnitude(12)
    }

    pub fn argument(&self, address: u64) -> Result<&Argument> {
        let index = address.checked_sub(PARAMETERS).filter(|offset| offset.is_multiple_of(PARAMETER_STRIDE));
        match index.and_then(|offset| self.arguments.get((offset / PARAMETER_STRIDE) as usize)) {
            Some(argument) => Ok(argument),
            None => fail!(OutOfBounds, "{address:#x} is not the address of a parameter"),
        }
    }
}

struct Scheduler<'a> {
    grid: Grid<'a>,
    kernel: &'a Kernel,
    program: Rc<Program>,
    settings: Settings,
    blocks: u32,
    pdl: bool,
    admitted: u32,
    resident: Vec<(Block, Vec<Warp>)>,
}

pub fn run<K>(simulator: &mut Simulator, kernel: &Kernel, launch: &Launch<K>, bases: Bases) -> Result<()> {
    let Simulator { memory, settings, random } = simulator;
    let program = Rc::new(Program::new(kernel)?);
    validate(kernel, &program, launch, bases).map_err(|report| report.placed(&kernel.name, None, ""))?;
    let Launch { blocks, pdl, .. } = *launch;
    let (arguments, waited) = (&launch.arguments, !pdl);
    let grid = Grid { memory, bases, changes: 0, now: 0, waited, waited_first: waited, arguments, random };
    let (settings, resident) = (*settings, Vec::new());
    let mut scheduler = Scheduler { grid, kernel, program, settings, blocks, pdl, admitted: 0, resident };
    scheduler.run()?;
    // Otherwise its end would not tell later work that the launches before it have ended.
    ensure!(scheduler.grid.waited, Race, "{}: with PDL, it never executes griddepcontrol.wait", kernel.name);
    scheduler.grid.memory.end_launch(scheduler.grid.waited_first);
    Ok(())
}

fn validate<K>(kernel: &Kernel, program: &Program, launch: &Launch<K>, bases: Bases) -> Result<()> {
    let (threads, most, shared) = (kernel.threads, program.max_threads.unwrap_or(1024).min(1024), kernel.shared_bytes);
    ensure!((1..=most).contains(&threads), BadLaunch, "expected 1 to {most} threads in a block, got {threads}");
    ensure!(shared <= MAX_SHARED_BYTES, BadLaunch, "expected at most {MAX_SHARED_BYTES} shared bytes, got {shared}");
    ensure!((1..1 << 31).contains(&launch.blocks), BadLaunch, "expected 1 to 2^31 - 1 blocks, got {}", launch.blocks);
    let (blocks, cluster) = (launch.blocks, program.cluster);
    ensure!((1..=8).contains(&cluster), BadLaunch, "expected 1 to 8 blocks in a cluster, got {cluster}");
    ensure!(blocks.is_multiple_of(cluster), BadLaunch, "expected whole clusters of {cluster}, got {blocks} blocks");
    let (given, wanted) = (launch.arguments.len(), program.parameters.len());
    ensure!(given == wanted, BadLaunch, "expected {wanted} arguments, got {given}");
    for (argument, parameter) in launch.arguments.iter().zip(&program.parameters) {
        let bytes = match argument {
            Argument::I32(_) | Argument::F32(_) => 4,
            Argument::I64(_) | Argument::Pointer(_) => 8,
            Argument::TensorMap(map) => tensor_map::validate(&parameter.name, map, bases).map(|()| 128)?,
        };
        ensure!(
            bytes == parameter.bytes,
            BadLaunch,
            "expected {} bytes for {}, got {argument:?}",
            parameter.bytes,
            parameter.name
        );
    }
    Ok(())
}

impl Scheduler<'_> {
    fn run(&mut self) -> Result<()> {
        // Blocks of 1 KB more than they ask for share a multiprocessor's 228 KB.
        let fitting = (MAX_SHARED_BYTES + 1024) / (self.kernel.shared_bytes + 1024);
        let room = (self.settings.multiprocessors * self.program.min_blocks.min(fitting) / self.program.cluster).max(1);
        let (mut fruitless, mut changes) = (0, 0);
        loop {
            while self.admitted < self.blocks && self.resident.len() < room as usize {
                self.admit();
            }
            if self.resident.is_empty() {
                return Ok(());
            }
            self.grid.now += 1;
            for (block, _) in &mut self.resident {
                tma::land_due(block, &mut self.grid)
                    .map_err(|(report, warp, line)| place(report, self.kernel, block, warp, line))?;
            }
            if let Some((block, warp)) = self.choose() {
                self.run_warp(block, warp)?;
            } else if let Some(due) =
                self.resident.iter().flat_map(|(block, _)| &block.transfers).map(|copy| copy.due).min()
            {
                self.grid.now = due;
            } else {
                (fruitless, changes) =
                    (if changes == self.grid.changes { fruitless + 1 } else { 0 }, self.grid.changes);
                if fruitless == FRUITLESS_ROUNDS {
                    return Err(self.deadlock());
                }
                self.resident.iter_mut().flat_map(|(_, warps)| warps).for_each(|warp| warp.asleep_at = None);
            }
        }
    }

    fn admit(&mut self) {
        let (threads, index) = (self.kernel.threads, self.admitted);
        let count = threads.div_ceil(32);
        let register_budget = (REGISTER_FILE / (32 * count * self.program.min_blocks) / 8 * 8).min(256);
        let members = self.program.cluster;
        let shared = Shared::new(self.kernel.shared_bytes, members as usize, self.settings.reports_races);
        let block = Block::new(index, members as usize, count, shared);
        let warps = (0..members * count).map(|at| (at / count, at % count)).map(|(rank, number)| {
            let lanes = u32::MAX >> (32 * (number + 1)).saturating_sub(threads);
            let (in_cluster, shared) =
                (rank as usize * block.member_warps + number as usize, shared::in_block(shared::BASE, rank));
            let mut warp = Warp::new(in_cluster, rank as usize, &self.program, lanes, register_budget);
            for lane in 0..32 {
                let special =
                    [32 * number + lane, threads, index + rank, self.blocks, lane, (1 << lane) - 1, rank, 0, shared];
                for (register, value) in special.into_iter().enumerate() {
                    warp.registers.unchecked(Register(register))[lane as usize] = value.into();
                }
            }
            warp.clock.raise(Agent::PREVIOUS_LAUNCH, (!self.pdl).into());
            warp
        });
        let warps = warps.collect();
        self.resident.push((block, warps));
        self.admitted += members;
    }

    /// The first warp that can run, from a random place on.
    fn choose(&mut self) -> Option<(usize, usize)> {
        let warps = (self.kernel.threads.div_ceil(32) * self.program.cluster) as usize;
        let all = self.resident.len() * warps;
        let start = self.grid.random.random_range(0..all);
        (start..all).chain(0..start).map(|index| (index / warps, index % warps)).find(|&(block, warp)| {
            let warp = &self.resident[block].1[warp];
            !warp.paths.is_empty() && warp.asleep_at != Some(self.grid.changes)
        })
    }

    fn run_warp(&mut self, slot: usize, warp: usize) -> Result<()> {
        let (block, warps) = &mut self.resident[slot];
        let length = self.grid.any_magnitude(11);
        let mut step = Step { warp: &mut warps[warp], block, grid: &mut self.grid, active: 0, line: 0 };
        let outcome = time_slice(&mut step, &self.program, length, self.settings.patience);
        let (line, warp) = (step.line, step.warp.index);
        outcome.map_err(|report| place(report, self.kernel, block, warp, line))?;
        if block.living_warps() == 0 {
            tma::end_block(block, &mut self.grid)
                .map_err(|(report, warp, line)| place(report, self.kernel, block, warp, line))?;
            self.grid.waited |= block.waited;
            self.grid.waited_first |= block.waited && !block.admits_early;
            self.resident.remove(slot);
        }
        Ok(())
    }

    fn deadlock(&self) -> Box<Report> {
        let mut message = String::from("no warp can go on");
        for (block, warps) in &self.resident {
            let states: Vec<_> =
                warps.iter().map(|warp| (block.locate(warp.index), self.describe(block, warp))).collect();
            for alike in states.chunk_by(|one, other| (one.0.0, &one.1) == (other.0.0, &other.1)) {
                let warps: Vec<usize> = alike.iter().map(|((_, warp), _)| *warp).collect();
                message += &format!("\n  block {}, warps {warps:?}: {}", alike[0].0.0, alike[0].1);
            }
        }
        if self.admitted < self.blocks {
            message += &format!("\n  blocks from {} on wait for a free multiprocessor", self.admitted);
        }
        Report::new(Fault::Deadlock, message).placed(&self.kernel.name, None, &self.kernel.text)
    }

    fn describe(&self, block: &Block, warp: &Warp) -> String {
        let Some((wait, line)) = warp.wait.filter(|_| !warp.paths.is_empty()) else { return "ended".into() };
        let member = &block.members[warp.rank];
        let what = match wait {
            Wait::Phase { barrier, parity } => barrier::describe_phase(block, barrier, parity),
            Wait::NamedBarrier(number) => format!("barrier {number}, {}", member.named_barriers[number].describe()),
            Wait::Cluster => format!("the cluster's barrier, which has {} warps", block.cluster_barrier.arrived),
            Wait::Warpgroup => "the rest of the warpgroup to issue the same wgmma".into(),
            Wait::Registers => format!("registers, of which {} a lane are spare", member.spare_registers),
            Wait::Global(address) => format!("a change at {}", self.grid.memory.describe(address)),
            Wait::Shared(address) => format!("a change at offset {} of shared memory", shared::offset_of(address)),
        };
        format!("wait at line {line} for {what}")
    }
}

fn place(report: Box<Report>, kernel: &Kernel, block: &Block, warp: usize, line: u32) -> Box<Report> {
    let (block, warp) = block.locate(warp);
    report.placed(&format!("{}, block {block}, warp {warp}", kernel.name), Some(line), &kernel.text)
}

/// Runs a warp for `length` instructions, or until it waits or ends.
fn time_slice(step: &mut Step, program: &Program, length: u64, patience: u64) -> Result<()> {
    wgmma::land_due(step, 0);
    for _ in 0..length {
        let paths = &step.warp.paths;
        let index = paths.iter().position(|path| !path.parked);
        let instruction = &program.instructions[paths[index.unwrap_or(0)].position];
        step.line = instruction.line;
        let Some(index) = index else {
            fail!(Undefined, "only lanes {:#010x} get here, of more that must", paths[0].lanes)
        };
        step.warp.executed += 1;
        ensure!(step.warp.executed <= patience, Deadlock, "it still runs after {patience} instructions");
        if let Some(wait) = execute(step, instruction, index)? {
            (step.warp.wait, step.warp.asleep_at) = (Some((wait, step.line)), Some(step.grid.changes));
            break;
        }
        if step.warp.paths.is_empty() {
            return end_warp(step);
        }
    }
    Ok(())
}

/// With its last warp a block gives up its shared memory, so the rest of its cluster must be done with that.
fn end_warp(step: &mut Step) -> Result<()> {
    let (Block { members, shared, member_warps, .. }, rank) = (&mut *step.block, step.warp.rank);
    let (is_alone, member) = (members.len() == 1, &mut members[rank]);
    member.living_warps -= 1;
    member.ended.join(&step.warp.clock);
    step.grid.changes += 1;
    if member.living_warps == 0 && !is_alone {
        let mut foreign =
            shared.latest_accesses(rank).filter(|access| usize::from(access.warp) / *member_warps != rank);
        if let Some(access) = foreign.find(|access| !member.ended.follows(access)) {
            fail!(Race, "the block ends, with no wait for {} in another block", access.describe());
        }
    }
    Ok(())
}

/// Executes one instruction for the warp's path `index`, and moves that path's lanes on.
fn execute(step: &mut Step, instruction: &Instruction, index: usize) -> Result<Option<Wait>> {
    let Path { position, lanes, .. } = step.warp.paths[index];
    step.active = match instruction.guard {
        Some((predicate, true)) => lanes & ballot(step.warp.registers.get(predicate)?),
        Some((predicate, false)) => lanes & !ballot(step.warp.registers.get(predicate)?),
        None => lanes,
    };
    if let Some(members) = instruction.members.as_ref().filter(|_| step.active != 0) {
        let (members, active) = (step.uniform(members)? as u32, step.active);
        ensure!(active & !members == 0, Undefined, "lanes {active:#010x} execute what names only {members:#010x}");
        if members & step.warp.living_lanes() != active {
            step.warp.paths[index].parked = true;
            return Ok(None);
        }
    }
    let flow = if step.active == 0 { Flow::Next } else { (instruction.action)(step)? };
    let (leaving, target, wait) = match flow {
        Flow::Next => (0, None, None),
        Flow::Polled(wait) => (0, None, Some(wait)),
        Flow::Blocked(wait) => return Ok(Some(wait)),
        Flow::Jump(target) => (step.active, Some(target), None),
        Flow::Exit => (step.active, None, None),
    };
    if leaving == 0 && step.warp.paths.len() == 1 {
        step.warp.paths[0].position += 1;
        return Ok(wait);
    }
    step.warp.paths.remove(index);
    step.warp.place(lanes & !leaving, position + 1);
    match target {
        Some(target) => step.warp.place(leaving, target),
        // Nobody waits for lanes that have ended.
        None if leaving != 0 => step.warp.paths.iter_mut().for_each(|path| path.parked = false),
        None => {}
    }
    Ok(wait)
}
