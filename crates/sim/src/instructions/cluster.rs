//! What only clusters have: their barrier, and addresses in each other's shared memory.

use super::{Action, Flow, Step, action, memory, tma};
use crate::clock::Clock;
use crate::report::{Result, ensure};
use crate::shared::{in_block, rank_of};
use crate::statement::Statement;
use crate::warp::{Wait, lanes};

#[derive(Default)]
pub struct ClusterBarrier {
    /// How many rounds have ended.
    round: u32,
    /// In this round.
    pub arrived: u32,
    gathered: Clock,
    passed: Clock,
}

/// `barrier.cluster`. A warp's count of these instructions is odd between its arrival and its wait.
pub fn barrier(statement: &mut Statement) -> Result<Action> {
    statement.whole_warp();
    let waits = statement.one_of(&["arrive", "wait"])? == "wait";
    let relaxed = statement.any_of(if waits { &["acquire"] } else { &["release", "relaxed"] }) == Some("relaxed");
    action(move |step| {
        let (living, warp) = (step.block.living_warps(), &mut *step.warp);
        let barrier = &mut step.block.cluster_barrier;
        ensure!(waits == (warp.cluster_steps % 2 == 1), Undefined, "a cluster's arrivals and waits must alternate");
        if !waits {
            barrier.arrived += 1;
            barrier.gathered.join(if relaxed { &warp.initialized } else { &warp.clock });
        }
        if barrier.arrived >= living {
            (barrier.round, barrier.arrived, barrier.passed) = (barrier.round + 1, 0, barrier.gathered.clone());
            step.grid.changes += 1;
        }
        if waits {
            if barrier.round == warp.cluster_steps / 2 {
                return Ok(Flow::Blocked(Wait::Cluster));
            }
            warp.clock.join(&barrier.passed);
        }
        warp.cluster_steps += 1;
        Ok(Flow::Next)
    })
}

/// `mapa`.
pub fn map_address(statement: &mut Statement) -> Result<Action> {
    statement.require(&["shared::cluster", "u32"])?;
    let (result, address, rank) = (statement.register()?, statement.source()?, statement.source()?);
    action(move |step| {
        let (mut addresses, ranks) = (*step.read(&address)?, step.read(&rank)?);
        for lane in lanes(step.active) {
            addresses[lane] = in_block(addresses[lane] as u32, ranks[lane] as u32).into();
        }
        step.write(result, &addresses)
    })
}

/// `st.async`. It lands at once, but only a wait for its mbarrier orders a reader after it.
pub fn send(statement: &mut Statement) -> Result<Action> {
    statement.require(&["weak", "shared::cluster", "mbarrier::complete_tx::bytes", "b32"])?;
    let count = statement.number("v", "").unwrap_or(1);
    let (target, words, done) = (statement.address()?, statement.sources()?, statement.address()?);
    ensure!(words.len() == count, Unsupported, "st.async has {} values for a vector of {count}", words.len());
    action(move |step| {
        let (targets, barriers, bytes) = (step.addresses(&target)?, step.addresses(&done)?, 4 * count as u32);
        let words = words.iter().map(|word| Ok(*step.read(word)?)).collect::<Result<Vec<_>>>()?;
        for lane in lanes(step.active) {
            let (target, done) = (targets[lane] as u32, barriers[lane] as u32);
            ensure!(rank_of(target) == rank_of(done), Undefined, "st.async needs a barrier in its target's block");
            ensure_in_reach(step, target, true)?;
            let write = tma::counted_write(step, done)?;
            let place = step.block.shared.claim(target, bytes, &write, &step.warp.clock)?;
            for (place, word) in place.chunks_mut(4).zip(&words) {
                memory::replace(place, word[lane]);
            }
            let ended = step.block.mbarriers.get_mut(&done).expect("it was found").count(0, bytes.into())?;
            step.grid.changes += u64::from(ended);
        }
        Ok(Flow::Next)
    })
}

/// Checks that the warp may use a shared `address`. Only some instructions reach `other_blocks`.
pub fn ensure_in_reach(step: &Step, address: u32, other_blocks: bool) -> Result<()> {
    let rank = rank_of(address);
    if let Some(member) = step.block.members.get(rank).filter(|_| rank != step.warp.rank) {
        ensure!(other_blocks, OutOfBounds, "{address:#x} is in the shared memory of the cluster's block {rank}");
        ensure!(step.warp.cluster_steps >= 2, Race, "the cluster's block {rank} is reached before a cluster barrier");
        ensure!(member.living_warps > 0, Race, "the cluster's block {rank} is reached after it has ended");
    }
    Ok(())
}
