//! Named barriers, mbarriers, and the other instructions at which a warp waits for its block or its grid.

use super::{Action, Flow, Step, action, cluster};
use crate::block::Block;
use crate::clock::{Access, Agent, Clock};
use crate::report::{Result, ensure, fail};
use crate::shared;
use crate::statement::{Source, Statement};
use crate::warp::{Wait, ballot, lanes};

#[derive(Default)]
pub struct NamedBarrier {
    round: u64,
    /// The warps that have arrived in this round.
    arrived: Vec<usize>,
    /// The threads that this round needs; `None` is all that still run.
    threads: Option<u32>,
    /// Of the aligned instruction at which warps wait in this round.
    aligned_line: Option<u32>,
    gathered: Clock,
    passed: Clock,
    /// For `bar.red`: the threads that said no and yes, in this round and in the last.
    votes: [u32; 2],
    last_votes: [u32; 2],
}

impl NamedBarrier {
    pub fn describe(&self) -> String {
        let needed = self.threads.map_or("the whole block".into(), |threads| format!("{} warps", threads / 32));
        format!("which needs {needed} and has warps {:?}", self.arrived)
    }

    fn arrive(&mut self, warp: usize, clock: &Clock, threads: Option<u32>) -> Result<()> {
        ensure!(
            threads.is_none_or(|threads| threads > 0 && threads.is_multiple_of(32)),
            Undefined,
            "expected whole warps at a barrier, got {threads:?} threads"
        );
        ensure!(
            self.arrived.is_empty() || self.threads == threads,
            Undefined,
            "another count for a barrier {}",
            self.describe()
        );
        self.threads = threads;
        self.arrived.push(warp);
        self.gathered.join(clock);
        Ok(())
    }

    /// Whether this ended a round.
    fn pass_if_full(&mut self, living_warps: u32) -> bool {
        let full = self.arrived.len() as u32 >= self.threads.map_or(living_warps, |threads| threads / 32);
        if full {
            let passed = std::mem::take(&mut self.gathered);
            *self = Self { round: self.round + 1, passed, last_votes: self.votes, ..Self::default() };
        }
        full
    }
}

pub fn named(statement: &mut Statement) -> Result<Action> {
    if statement.has("warp") {
        statement.member_lanes()?;
        return action(|step| {
            step.warp.unsynced.take_if(|(touching, _)| *touching & !step.active == 0);
            Ok(Flow::Next)
        });
    }
    statement.allow(&["cta"]);
    let mode = statement.one_of(&["sync", "arrive", "red"])?;
    let waits_aligned = (statement.name == "bar" || statement.has("aligned")) && mode != "arrive";
    statement.whole_warp();
    let mut reduction = None;
    if mode == "red" {
        statement.data_type()?;
        let result = statement.register()?;
        statement.operands.rotate_right(statement.operands.len().min(1));
        reduction = Some((statement.one_of(&["popc", "and", "or"])?, result, statement.source()?));
    }
    let (number, threads) = (statement.source()?, statement.optional_source()?);
    action(move |step| {
        let number = step.uniform(&number)? as usize;
        let threads =
            threads.as_ref().map(|threads| step.uniform(threads).map(|threads| threads as u32)).transpose()?;
        let yes = reduction.as_ref().map_or(Ok(0), |(_, _, vote)| step.read(vote).map(ballot))? & step.active;
        let member = &mut step.block.members[step.warp.rank];
        let Some(barrier) = member.named_barriers.get_mut(number) else {
            fail!(Undefined, "there is no barrier {number}")
        };
        if step.warp.barrier_round.is_none() {
            barrier.arrive(step.warp.index, &step.warp.clock, threads)?;
            if waits_aligned {
                let line = *barrier.aligned_line.get_or_insert(step.line);
                ensure!(line == step.line, Undefined, "other warps wait for this aligned barrier at line {line}");
            }
            barrier.votes = [barrier.votes[0] + (step.active & !yes).count_ones(), barrier.votes[1] + yes.count_ones()];
            step.warp.barrier_round = Some(barrier.round);
        }
        if step.warp.barrier_round == Some(barrier.round) {
            if barrier.pass_if_full(member.living_warps) {
                step.grid.changes += 1;
            } else if mode != "arrive" {
                return Ok(Flow::Blocked(Wait::NamedBarrier(number)));
            }
        }
        step.warp.barrier_round = None;
        if mode != "arrive" {
            step.warp.clock.join(&barrier.passed);
            step.warp.unsynced = None;
        }
        let [no, yes] = barrier.last_votes;
        match reduction {
            Some(("popc", result, _)) => step.write(result, &[yes.into(); 32]),
            Some(("and", result, _)) => step.write(result, &[(no == 0).into(); 32]),
            Some((_, result, _)) => step.write(result, &[(yes > 0).into(); 32]),
            None => Ok(Flow::Next),
        }
    })
}

/// The most arrivals, and the most bytes, that an mbarrier counts.
const MAX_COUNT: i64 = (1 << 20) - 1;

pub struct Mbarrier {
    /// The copies that complete on it. Their time is 1 + their phase.
    pub agent: Agent,
    /// How many phases have ended.
    pub phase: u32,
    arrivals: i64,
    missing_arrivals: i64,
    missing_bytes: i64,
    pub gathered: Clock,
    passed: Clock,
    /// Each `expect_tx` of this phase that came without an arrival. It is relaxed, so only an arrival that releases it
    /// keeps the phase open.
    expect_txs: Vec<Access>,
}

impl Mbarrier {
    fn new(agent: Agent, arrivals: i64) -> Self {
        let (gathered, passed, expect_txs) = (Clock::default(), Clock::default(), Vec::new());
        Self { agent, phase: 0, arrivals, missing_arrivals: arrivals, missing_bytes: 0, gathered, passed, expect_txs }
    }

    /// Counts arrivals and completed bytes; expected bytes count negatively. Returns whether this completed a phase.
    pub fn count(&mut self, arrivals: i64, bytes: i64) -> Result<bool> {
        self.missing_arrivals -= arrivals;
        self.missing_bytes -= bytes;
        ensure!(
            self.missing_arrivals >= 0,
            Undefined,
            "more than the {} arrivals of an mbarrier's phase",
            self.arrivals
        );
        ensure!(
            self.missing_bytes.abs() <= MAX_COUNT,
            Undefined,
            "expected under 2^20 pending bytes at an mbarrier, got {}",
            self.missing_bytes
        );
        let ends = self.missing_arrivals == 0 && self.missing_bytes == 0;
        if ends {
            if let Some(loose) = self.expect_txs.drain(..).find(|access| !self.gathered.follows(access)) {
                fail!(
                    Race,
                    "an mbarrier's phase may end before the expect_tx of warp {} at line {}: no arrival is ordered after it",
                    loose.warp,
                    loose.line
                );
            }
            (self.phase, self.missing_arrivals) = (self.phase + 1, self.arrivals);
            self.gathered.raise(self.agent, self.phase);
            self.passed.clone_from(&self.gathered);
        }
        Ok(ends)
    }
}

pub fn describe_phase(block: &Block, address: u32, parity: u32) -> String {
    let Mbarrier { phase, arrivals, missing_arrivals, missing_bytes, .. } = &block.mbarriers[&address];
    format!(
        "parity {parity} of the mbarrier at offset {}, whose phase {phase} lacks {missing_arrivals} of {arrivals} \
         arrivals and {missing_bytes} bytes",
        shared::offset_of(address)
    )
}

/// The mbarrier at `address`, whose initialization the warp must have seen.
pub fn find<'a>(step: &'a mut Step, address: u32) -> Result<(&'a mut Mbarrier, &'a mut Clock)> {
    let access = step.own_access();
    step.block.shared.claim(address, 8, &access, &step.warp.clock)?;
    match step.block.mbarriers.get_mut(&address) {
        Some(barrier) => Ok((barrier, &mut step.warp.clock)),
        None => fail!(Undefined, "no mbarrier has been initialized at offset {}", shared::offset_of(address)),
    }
}

pub fn mbarrier(statement: &mut Statement) -> Result<Action> {
    let other_blocks = statement.modifiers.contains(&"arrive") && statement.has("shared::cluster");
    if !other_blocks {
        statement.one_of(&["shared", "shared::cta"])?;
    }
    statement.allow(&["b64", "cta", "cluster"]);
    match statement.one_of(&["init", "arrive", "expect_tx", "try_wait", "test_wait"])? {
        "init" => for_each_mbarrier(statement, None, |step, address, arrivals| {
            ensure!((1..=MAX_COUNT).contains(&arrivals), Undefined, "expected 1 to 2^20 - 1 arrivals, got {arrivals}");
            let access = Access { writes: true, ..step.own_access() };
            step.block.shared.claim(address, 8, &access, &step.warp.clock)?;
            let barrier = Mbarrier::new(step.block.new_agent(), arrivals);
            step.block.mbarriers.insert(address, barrier);
            Ok(())
        }),
        "expect_tx" => {
            statement.allow(&["relaxed"]);
            for_each_mbarrier(statement, None, |step, address, bytes| {
                let access = step.own_access();
                let (barrier, _) = find(step, address)?;
                barrier.expect_txs.push(access);
                let ended = barrier.count(0, -bytes)?;
                step.grid.changes += u64::from(ended);
                Ok(())
            })
        }
        "arrive" => {
            statement.allow(&["release"]);
            // The state that it returns is of use only to waits without `.parity`, which are not modelled.
            statement.register()?;
            let expects = statement.has("expect_tx");
            for_each_mbarrier(statement, Some(1), move |step, address, count| {
                cluster::ensure_in_reach(step, address, other_blocks)?;
                find(step, address)?;
                let released = step.warp.released_by(step.active);
                let barrier = step.block.mbarriers.get_mut(&address).expect("it was found");
                barrier.gathered.join(&released);
                let ended = if expects { barrier.count(1, -count)? } else { barrier.count(count, 0)? };
                step.grid.changes += u64::from(ended);
                Ok(())
            })
        }
        _ => wait_for_phase(statement),
    }
}

/// An instruction in which each active lane gives an mbarrier and a count.
fn for_each_mbarrier(
    statement: &mut Statement,
    default: Option<u64>,
    apply: impl Fn(&mut Step, u32, i64) -> Result<()> + 'static,
) -> Result<Action> {
    let address = statement.address()?;
    let count = match default {
        Some(count) if statement.operands.is_empty() => Source::constant(count),
        _ => statement.source()?,
    };
    action(move |step| {
        let (addresses, counts) = (step.addresses(&address)?, *step.read(&count)?);
        lanes(step.active).try_for_each(|lane| apply(step, addresses[lane] as u32, (counts[lane] as u32).into()))?;
        Ok(Flow::Next)
    })
}

fn wait_for_phase(statement: &mut Statement) -> Result<Action> {
    statement.require(&["parity"])?;
    statement.allow(&["acquire"]);
    let (result, address, parity) = (statement.register()?, statement.address()?, statement.source()?);
    let _time_limit = statement.optional_source()?;
    action(move |step| {
        let (addresses, parities) = (step.addresses(&address)?, *step.read(&parity)?);
        let (mut ended, mut flow, mut asked) = ([0; 32], Flow::Next, None);
        for lane in lanes(step.active) {
            let (address, parity) = (addresses[lane] as u32, parities[lane] as u32);
            if let Some((_, earlier)) = asked.filter(|&(question, _)| question == (address, parity)) {
                ended[lane] = ended[earlier];
                continue;
            }
            asked = Some(((address, parity), lane));
            ensure!(parity < 2, Undefined, "expected a parity of 0 or 1, got {parity}");
            let (barrier, clock) = find(step, address)?;
            if barrier.phase % 2 == parity {
                flow = Flow::Polled(Wait::Phase { barrier: address, parity });
            } else {
                clock.join(&barrier.passed);
                ended[lane] = 1;
            }
        }
        step.write(result, &ended).map(|_| flow)
    })
}

/// `setmaxnreg`. A warp that wants more registers waits until others have given them up.
pub fn register_budget(statement: &mut Statement) -> Result<Action> {
    statement.whole_warp();
    statement.require(&["u32"])?;
    let (grows, wanted) = (statement.one_of(&["inc", "dec"])? == "inc", statement.constant()? as u32);
    action(move |step| {
        let held = step.warp.register_budget;
        ensure!(wanted == held || grows == (wanted > held), Undefined, "the warp has {held} registers a thread");
        let member = &mut step.block.members[step.warp.rank];
        let Some(spare) = (member.spare_registers + held).checked_sub(wanted) else {
            return Ok(Flow::Blocked(Wait::Registers));
        };
        (member.spare_registers, step.warp.register_budget) = (spare, wanted);
        step.grid.changes += 1;
        Ok(Flow::Next)
    })
}

/// `griddepcontrol`. Launches run one after the other here, but what an overlap would put at risk is reported until the
/// wait.
pub fn griddepcontrol(statement: &mut Statement) -> Result<Action> {
    let waits = statement.one_of(&["wait", "launch_dependents"])? == "wait";
    action(move |step| {
        step.warp.clock.raise(Agent::PREVIOUS_LAUNCH, waits.into());
        step.block.waited |= waits;
        step.block.admits_early |= step.warp.clock.time(Agent::PREVIOUS_LAUNCH) == 0;
        Ok(Flow::Next)
    })
}
