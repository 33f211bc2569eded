//! `cp.async`: copies of a few bytes for each lane. They are checked when they start, and land at once or only when
//! they are waited for. A warp's lanes commit and wait together.

use rand::Rng;

use super::{Action, Flow, Step, action, barrier};
use crate::clock::{Access, Agent};
use crate::report::{Result, ensure};
use crate::shared::CHUNK;
use crate::statement::Statement;
use crate::warp::{ballot, lanes};

/// One warp's copies. Their time starts at 1, and rises with each group and each arrival.
#[derive(Default)]
pub struct CpAsyncs {
    closed: u32,
    /// The time at which each group ends, until it is waited for.
    groups: Vec<u32>,
    /// The time, the place, the length and the bytes of those that have not landed.
    late: Vec<(u32, u32, u32, [u8; CHUNK as usize])>,
    /// The last one's write, until it is waited for.
    pub unawaited: Option<Access>,
}

impl CpAsyncs {
    /// Gives the time of the copies so far; later ones get another.
    fn close(&mut self) -> u32 {
        self.closed += 1;
        self.closed
    }
}

pub fn decode(statement: &mut Statement) -> Result<Action> {
    statement.require(&["async"])?;
    if statement.has("mbarrier") {
        return arrive(statement);
    }
    let Some(kind) = statement.any_of(&["commit_group", "wait_group", "wait_all"]) else { return start(statement) };
    statement.whole_warp();
    let still_running = if kind == "wait_group" { statement.constant()? as usize } else { 0 };
    action(move |step| {
        if kind != "wait_group" {
            let copies = &mut step.block.cp_asyncs[step.warp.index];
            let time = copies.close();
            copies.groups.push(time);
        }
        if kind != "commit_group" {
            wait(step, still_running);
        }
        Ok(Flow::Next)
    })
}

fn land(step: &mut Step, last: u32) {
    let late = &mut step.block.cp_asyncs[step.warp.index].late;
    for (_, place, length, bytes) in late.extract_if(.., |copy| copy.0 <= last) {
        step.block.shared.at(place, length).copy_from_slice(&bytes[..length as usize]);
    }
}

fn wait(step: &mut Step, still_running: usize) {
    let copies = &mut step.block.cp_asyncs[step.warp.index];
    let Some(&last) = copies.groups.drain(..copies.groups.len().saturating_sub(still_running)).as_slice().last() else {
        return;
    };
    copies.unawaited.take_if(|access| access.time <= last);
    land(step, last);
    step.warp.clock.raise(Agent::cp_asyncs(step.warp.index), last);
}

/// Each lane arrives at an mbarrier for its copies so far. That orders nothing else, and nothing for the warp itself.
fn arrive(statement: &mut Statement) -> Result<Action> {
    statement.require(&["arrive", "noinc", "shared::cta", "b64"])?;
    statement.whole_warp();
    let address = statement.address()?;
    action(move |step| {
        let (addresses, agent) = (step.addresses(&address)?, Agent::cp_asyncs(step.warp.index));
        let time = step.block.cp_asyncs[step.warp.index].close();
        land(step, time);
        for lane in lanes(step.active) {
            let (barrier, _) = barrier::find(step, addresses[lane] as u32)?;
            barrier.gathered.raise(agent, time);
            let ended = barrier.count(1, 0)?;
            step.grid.changes += u64::from(ended);
        }
        Ok(Flow::Next)
    })
}

/// The optional last operand must be a predicate: where it is true, zeros are written and nothing is read.
fn start(statement: &mut Statement) -> Result<Action> {
    statement.require(&["shared", "global"])?;
    statement.allow(&["L2::64B", "L2::128B", "L2::256B"]);
    if statement.has("L2::cache_hint") {
        statement.operands.pop_back();
    }
    let lengths: &[u32] = if statement.one_of(&["ca", "cg"])? == "cg" { &[16] } else { &[4, 8, 16] };
    let (to, from, length) = (statement.address()?, statement.address()?, statement.constant()? as u32);
    ensure!(lengths.contains(&length), Unsupported, "expected one of {lengths:?} bytes for cp.async, got {length}");
    let skips = statement.optional_source()?;
    action(move |step| {
        let (targets, sources) = (step.addresses(&to)?, step.addresses(&from)?);
        let skipped = skips.as_ref().map_or(Ok(0), |skips| step.read(skips).map(ballot))?;
        let time = step.block.cp_asyncs[step.warp.index].closed + 1;
        let read = step.access_by(Agent::cp_asyncs(step.warp.index), time);
        let (write, is_late) = (Access { reads: false, writes: true, ..read }, step.grid.random.random::<bool>());
        for lane in lanes(step.active) {
            let (target, source, mut bytes) = (targets[lane] as u32, sources[lane], [0; CHUNK as usize]);
            if skipped >> lane & 1 == 0 {
                let memory = &mut *step.grid.memory;
                ensure!(
                    source.is_multiple_of(length.into()),
                    Misaligned,
                    "{length} bytes at {}",
                    memory.describe(source)
                );
                bytes[..length as usize].copy_from_slice(memory.claim(source, length, &read, &step.warp.clock)?);
            }
            let place = step.block.shared.claim(target, length, &write, &step.warp.clock)?;
            match is_late {
                true => step.block.cp_asyncs[step.warp.index].late.push((time, target, length, bytes)),
                false => place.copy_from_slice(&bytes[..length as usize]),
            }
        }
        step.block.cp_asyncs[step.warp.index].unawaited = Some(write);
        Ok(Flow::Next)
    })
}
