//! TMA and bulk copies. They are checked when they are issued, and move their data later.

use undivided_ptx::launch::{Argument, MapElement};

use super::{Action, Flow, Step, action, barrier, cluster, float, hint, memory};
use crate::block::Block;
use crate::clock::{Access, Agent};
use crate::grid::Grid;
use crate::report::{Fault, Report, Result, ensure, fail};
use crate::shared::{CHUNK, in_block, rank_of};
use crate::statement::{Address, Source, Statement};
use crate::tensor_map;
use crate::warp::lanes;

/// One chunk of shared memory, of which the first `bytes` have a place in global memory.
pub struct Chunk {
    pub shared: u32,
    pub global: u64,
    pub bytes: u32,
}

enum Direction {
    Load {
        barrier: u32,
    },
    /// `data` is what it has read from shared memory, once it has.
    Store {
        adds: bool,
        data: Option<Vec<u8>>,
    },
}

/// A copy in flight.
pub struct Transfer {
    pub due: u64,
    direction: Direction,
    chunks: Vec<Chunk>,
    /// To shared memory.
    access: Access,
}

/// One thread's stores. Their time is the number of their group, from 1.
#[derive(Clone, Copy)]
pub struct BulkGroups {
    committed: u32,
    reading: Agent,
    writing: Agent,
    /// The last store's read of shared memory, until it is waited for.
    unawaited: Option<Access>,
}

/// A report, with the warp and the line that started the copy.
type Blamed = std::result::Result<(), (Box<Report>, usize, u32)>;

fn blame(access: &Access, report: Box<Report>) -> (Box<Report>, usize, u32) {
    (report, access.warp.into(), access.line)
}

impl Transfer {
    fn read_shared(&mut self, block: &mut Block) {
        if let Direction::Store { data, .. } = &mut self.direction {
            let bytes = data.get_or_insert_default();
            for chunk in &self.chunks[bytes.len() / CHUNK as usize..] {
                bytes.extend_from_slice(block.shared.at(chunk.shared, CHUNK));
            }
        }
    }

    fn land(mut self, block: &mut Block, grid: &mut Grid) -> Result<()> {
        self.read_shared(block);
        grid.changes += 1;
        for (index, chunk) in self.chunks.iter().enumerate() {
            let global = if chunk.bytes == 0 { &mut [] } else { grid.memory.at(chunk.global, chunk.bytes)? };
            match &self.direction {
                Direction::Load { .. } => {
                    let (inside, outside) = block.shared.at(chunk.shared, CHUNK).split_at_mut(global.len());
                    inside.copy_from_slice(global);
                    outside.fill(0);
                }
                Direction::Store { adds, data } => {
                    let data = &data.as_deref().unwrap_or_default()[index * CHUNK as usize..][..global.len()];
                    if *adds { add(global, data) } else { global.copy_from_slice(data) }
                }
            }
        }
        if let Direction::Load { barrier } = self.direction
            && let Some(barrier) = block.mbarriers.get_mut(&barrier)
        {
            let in_time = barrier.phase + 1 == self.access.time;
            ensure!(in_time, Undefined, "the mbarrier's phase ended before this copy did: too few bytes were expected");
            barrier.count(0, self.chunks.len() as i64 * i64::from(CHUNK))?;
        }
        Ok(())
    }
}

fn add(sums: &mut [u8], terms: &[u8]) {
    let value = |bytes: &[u8]| float::value(memory::from_bytes(bytes), true);
    for (sum, term) in sums.chunks_mut(4).zip(terms.chunks(4)) {
        memory::replace(sum, float::bits(value(sum) + value(term), true));
    }
}

fn land_where(block: &mut Block, grid: &mut Grid, chosen: impl Fn(&Transfer) -> bool) -> Blamed {
    while let Some(index) = block.transfers.iter().position(&chosen) {
        let transfer = block.transfers.remove(index);
        let access = transfer.access;
        transfer.land(block, grid).map_err(|report| blame(&access, report))?;
    }
    Ok(())
}

pub fn land_due(block: &mut Block, grid: &mut Grid) -> Blamed {
    let now = grid.now;
    land_where(block, grid, |transfer| transfer.due <= now)
}

/// The block's shared memory goes to another, so no copy may still need it.
pub fn end_block(block: &mut Block, grid: &mut Grid) -> Blamed {
    let loads = block.transfers.iter().filter(|transfer| transfer.access.writes).map(|transfer| transfer.access);
    let stores = block.bulk_groups.values().filter_map(|groups| groups.unawaited);
    let of_threads = block.cp_asyncs.iter().filter_map(|copies| copies.unawaited);
    if let Some(access) = loads.chain(stores).chain(of_threads).min_by_key(|access| (access.warp, access.line)) {
        let message = "the block ends, and gives up its shared memory, with no wait for this copy";
        return Err(blame(&access, Report::new(Fault::Race, message.into())));
    }
    land_where(block, grid, |_| true)
}

fn groups<'a>(step: &'a mut Step, lane: usize) -> &'a mut BulkGroups {
    let thread = 32 * step.warp.index + lane;
    let groups = step.block.bulk_groups.get(&thread).copied().unwrap_or_else(|| BulkGroups {
        committed: 0,
        reading: step.block.new_agent(),
        writing: step.block.new_agent(),
        unawaited: None,
    });
    step.block.bulk_groups.entry(thread).or_insert(groups)
}

pub fn bulk(statement: &mut Statement) -> Result<Action> {
    statement.require(&["async", "bulk"])?;
    match statement.any_of(&["prefetch", "commit_group", "wait_group"]) {
        Some("prefetch") => hint(statement),
        Some("commit_group") => action(|step| {
            lanes(step.active).for_each(|lane| groups(step, lane).committed += 1);
            Ok(Flow::Next)
        }),
        Some(_) => wait_for_groups(statement),
        None => start(statement),
    }
}

fn wait_for_groups(statement: &mut Statement) -> Result<Action> {
    let (only_reads, still_running) = (statement.has("read"), statement.constant()? as u32);
    action(move |step| {
        for lane in lanes(step.active) {
            let Some(groups) = step.block.bulk_groups.get_mut(&(32 * step.warp.index + lane)) else { continue };
            let (last, BulkGroups { reading, writing, .. }) = (groups.committed.saturating_sub(still_running), *groups);
            groups.unawaited.take_if(|access| access.time <= last);
            let awaited = |transfer: &Transfer| transfer.access.agent == reading && transfer.access.time <= last;
            step.warp.clock.raise(reading, last);
            if only_reads {
                let mut transfers = std::mem::take(&mut step.block.transfers);
                transfers
                    .iter_mut()
                    .filter(|transfer| awaited(transfer))
                    .for_each(|transfer| transfer.read_shared(step.block));
                step.block.transfers = transfers;
            } else {
                step.warp.clock.raise(writing, last);
                land_where(step.block, step.grid, awaited).map_err(|(report, ..)| report)?;
            }
        }
        Ok(Flow::Next)
    })
}

/// What a copy moves.
struct Ends {
    shared: Address,
    global: Address,
    /// `None` for a TMA tile.
    bytes: Option<Source>,
    adds: bool,
}

impl Ends {
    fn chunks(&self, step: &Step, lane: usize, loads: bool) -> Result<Vec<Chunk>> {
        let (shared, global) = (step.addresses(&self.shared)?[lane] as u32, step.addresses(&self.global)?[lane]);
        if let Some(bytes) = &self.bytes {
            let bytes = step.read(bytes)?[lane] as u32;
            let aligned = bytes.is_multiple_of(CHUNK) && global.is_multiple_of(CHUNK.into());
            ensure!(
                aligned,
                Misaligned,
                "expected multiples of 16 for a bulk copy, got {bytes} bytes at {}",
                step.grid.memory.describe(global)
            );
            ensure!(bytes < 1 << 20, OutOfBounds, "a bulk copy of {bytes} bytes is larger than shared memory");
            let chunk = |offset: u32| Chunk {
                shared: shared.wrapping_add(offset),
                global: global.wrapping_add(offset.into()),
                bytes: CHUNK,
            };
            return Ok((0..bytes).step_by(CHUNK as usize).map(chunk).collect());
        }
        let Argument::TensorMap(map) = step.grid.argument(global)? else {
            fail!(Undefined, "that parameter is no tensor map")
        };
        ensure!(!self.adds || map.element == MapElement::F32, Unsupported, "only tensors of f32 can be added to");
        let coordinate = |source| Ok(i64::from(step.read(source)?[lane] as i32));
        let origin = self.global.coordinates.iter().map(coordinate).collect::<Result<Vec<_>>>()?;
        ensure!(
            loads || origin.iter().all(|&index| index >= 0),
            Undefined,
            "expected no negative coordinate in a TMA store, got {origin:?}"
        );
        let with_box = |mut report: Box<Report>| {
            report.message += &format!(" (the box at {origin:?})");
            report
        };
        let chunks = tensor_map::chunks(map, step.grid.bases, &origin, shared, loads).map_err(with_box)?;
        let start = map.address.resolve(step.grid.bases);
        ensure!(
            step.grid.memory.exists(start) || chunks.iter().all(|chunk| chunk.bytes > 0),
            OutOfBounds,
            "the box at {origin:?} passes an edge, so it touches its map's start, and there is no memory at {start:#x}"
        );
        Ok(chunks)
    }
}

fn start(statement: &mut Statement) -> Result<Action> {
    let loads = statement.one_of(&["global", "shared::cta", "shared::cluster"])? != "global";
    statement.one_of(if loads { &["global"] } else { &["shared::cta"] })?;
    statement.require(&[if loads { "mbarrier::complete_tx::bytes" } else { "bulk_group" }])?;
    let (is_tensor, adds) = (statement.has("tensor"), !loads && statement.has("reduce"));
    if adds {
        statement.require(if is_tensor { &["add"] } else { &["add", "f32"] })?;
    }
    let (to, from) = (statement.address()?, statement.address()?);
    let (shared, global) = if loads { (to, from) } else { (from, to) };
    if is_tensor {
        statement.allow(&["tile"]);
        ensure!(
            statement.number("", "d") == Some(global.coordinates.len()),
            Unsupported,
            "each axis needs a coordinate"
        );
    }
    let ends = Ends { shared, global, bytes: (!is_tensor).then(|| statement.source()).transpose()?, adds };
    let barrier = loads.then(|| statement.address()).transpose()?;
    let receivers = (loads && statement.has("multicast::cluster")).then(|| statement.source()).transpose()?;
    if statement.has("L2::cache_hint") {
        statement.source()?;
    }
    action(move |step| {
        // A multicast is a copy for each block that it names.
        let masks = receivers.as_ref().map_or(Ok([1 << step.warp.rank; 32]), |masks| step.read(masks).copied())?;
        let ranks = |lane: usize| lanes(masks[lane] as u16 as u32).map(move |rank| (lane, rank as u32));
        for (lane, rank) in lanes(step.active).flat_map(ranks) {
            let mut chunks = ends.chunks(step, lane, loads)?;
            let placed = |address: u32| if receivers.is_some() { in_block(address, rank) } else { address };
            chunks.iter_mut().for_each(|chunk| chunk.shared = placed(chunk.shared));
            chunks.first().map_or(Ok(()), |chunk| cluster::ensure_in_reach(step, chunk.shared, loads))?;
            let (direction, shared, global) = match &barrier {
                Some(barrier) => load(step, placed(step.addresses(barrier)?[lane] as u32))?,
                None => store(step, lane, adds),
            };
            for chunk in &chunks {
                step.block.shared.claim(chunk.shared, CHUNK, &shared, &step.warp.clock)?;
                if chunk.bytes > 0 {
                    step.grid.memory.claim(chunk.global, chunk.bytes, &global, &step.warp.clock)?;
                }
            }
            step.block.transfers.push(Transfer { due: step.grid.later(), direction, chunks, access: shared });
        }
        Ok(Flow::Next)
    })
}

/// A write to shared memory whose bytes `barrier` counts.
pub fn counted_write(step: &mut Step, barrier: u32) -> Result<Access> {
    let is_foreign = rank_of(barrier) != step.warp.rank;
    let (found, clock) = barrier::find(step, barrier)?;
    if is_foreign {
        // Whoever has waited for the copy knows that this warp is done with their block.
        found.gathered.join(clock);
    }
    let (agent, time) = (found.agent, found.phase + 1);
    Ok(Access { reads: false, writes: true, ..step.access_by(agent, time) })
}

/// A load, and its accesses to shared and to global memory.
fn load(step: &mut Step, barrier: u32) -> Result<(Direction, Access, Access)> {
    let write = counted_write(step, barrier)?;
    Ok((Direction::Load { barrier }, write, Access { reads: true, writes: false, ..write }))
}

fn store(step: &mut Step, lane: usize, adds: bool) -> (Direction, Access, Access) {
    let BulkGroups { committed, reading, writing, .. } = *groups(step, lane);
    let read = step.access_by(reading, committed + 1);
    groups(step, lane).unawaited = Some(read);
    (
        Direction::Store { adds, data: None },
        read,
        Access { agent: writing, reads: adds, writes: true, strong: adds, ..read },
    )
}
