//! What the lanes of a warp do together.

use std::array::from_fn;

use super::{Action, Flow, action, memory};
use crate::clock::Access;
use crate::report::{Result, ensure};
use crate::shared::CHUNK;
use crate::statement::Statement;
use crate::warp::{FRESH, ballot, lanes};

pub fn shuffle(statement: &mut Statement) -> Result<Action> {
    statement.member_lanes()?;
    statement.require(&["b32"])?;
    let mode = statement.one_of(&["idx", "bfly", "up", "down"])?;
    let (results, source) = (statement.registers()?, statement.source()?);
    let (distance, limits) = (statement.source()?, statement.source()?);
    action(move |step| {
        let (values, distances, limits) = (step.read(&source)?, step.read(&distance)?, step.read(&limits)?);
        let origins: [Option<usize>; 32] = from_fn(|lane| {
            let (own, distance, limits) = (lane as i32, distances[lane] as i32 & 31, limits[lane] as i32);
            let segment = limits >> 8 & 31;
            let bound = own & segment | limits & 31 & !segment;
            let origin = match mode {
                "up" => own - distance,
                "down" => own + distance,
                "bfly" => own ^ distance,
                _ => own & segment | distance & !segment,
            };
            (if mode == "up" { origin >= bound } else { origin <= bound }).then_some(origin as usize)
        });
        let moved = from_fn(|lane| {
            let origin = origins[lane].unwrap_or(lane);
            if step.active >> origin & 1 == 1 { values[origin] } else { FRESH[origin] }
        });
        for (&result, values) in results.iter().zip(&[moved, origins.map(|origin| origin.is_some().into())]) {
            step.write(result, values)?;
        }
        Ok(Flow::Next)
    })
}

pub fn vote(statement: &mut Statement) -> Result<Action> {
    statement.member_lanes()?;
    statement.data_type()?;
    let (mode, result, source) =
        (statement.one_of(&["any", "all", "uni", "ballot"])?, statement.register()?, statement.source()?);
    action(move |step| {
        let yes = ballot(step.read(&source)?) & step.active;
        let outcome = match mode {
            "any" => (yes != 0).into(),
            "all" => (yes == step.active).into(),
            "uni" => (yes == 0 || yes == step.active).into(),
            _ => yes.into(),
        };
        step.write(result, &[outcome; 32])
    })
}

pub fn reduce(statement: &mut Statement) -> Result<Action> {
    statement.member_lanes()?;
    let kind = statement.integer_type()?;
    let (combine, result, source) =
        (memory::combination(statement, kind, false)?, statement.register()?, statement.source()?);
    action(move |step| {
        let values = step.read(&source)?;
        let total = lanes(step.active).map(|lane| values[lane]).reduce(&combine).unwrap_or_default();
        step.write(result, &[total; 32])
    })
}

pub fn elect(statement: &mut Statement) -> Result<Action> {
    statement.member_lanes()?;
    let results = statement.registers()?;
    ensure!(results.len() == 2, Unsupported, "elect needs the results `lane|predicate`");
    action(move |step| {
        let leader = step.active.trailing_zeros() as usize;
        step.write(results[0], &[leader as u64; 32])?;
        step.write(results[1], &from_fn(|lane| (lane == leader).into()))
    })
}

/// `ldmatrix` and `stmatrix`: lane `8m + r` points at row `r` of the 8 × 8 matrix `m`, and each lane holds two
/// neighbours in a row of each matrix, or in a column if it is transposed.
pub fn matrices(statement: &mut Statement) -> Result<Action> {
    statement.whole_warp();
    statement.require(&["m8n8", "b16"])?;
    statement.one_of(&["shared", "shared::cta"])?;
    let (writes, transposed) = (statement.name == "stmatrix", statement.has("trans"));
    if writes && statement.operands.len() == 2 {
        statement.operands.swap(0, 1);
    }
    let (fragments, address) = (statement.registers()?, statement.address()?);
    let counted = statement.number("x", "") == Some(fragments.len()) && fragments.len() <= 4;
    ensure!(counted, Unsupported, "{} needs a register for each matrix", statement.name);
    action(move |step| {
        let (addresses, access) = (step.addresses(&address)?, Access { reads: !writes, writes, ..step.own_access() });
        step.warp.note_shared_access(step.active, &access);
        for (&fragment, rows) in fragments.iter().zip(addresses.chunks(8)) {
            let mut values = if writes { *step.warp.registers.get(fragment)? } else { [0; 32] };
            for (row, &address) in rows.iter().enumerate() {
                let bytes = step.block.shared.claim(address as u32, CHUNK, &access, &step.warp.clock)?;
                for (column, element) in bytes.chunks_mut(2).enumerate() {
                    let index = if transposed { 8 * column + row } else { 8 * row + column };
                    let (pair, shift) = (&mut values[index / 2], index % 2 * 16);
                    if writes {
                        memory::replace(element, *pair >> shift);
                    } else {
                        *pair |= memory::from_bytes(element) << shift;
                    }
                }
            }
            if !writes {
                step.write(fragment, &values)?;
            }
        }
        Ok(Flow::Next)
    })
}
