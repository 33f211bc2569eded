//! A boolean mask's table of blocks and its packed bits: making them, and asking what a tile holds.

use std::ops::Range;

use undivided_core::attention::Mask;
use undivided_core::attention::mask_blocks::{self, BLOCK, Prepared, SOME_HIDDEN, SOME_SEEN};
use undivided_core::{Result, View};

use super::ranges::{chunks, shifted};
use super::task::Panel;
use crate::memory::{Matrix, Memory, Scratch};
use crate::simd::{Simd, Vector, vectorized};
use crate::threads::Team;
use crate::tile::Tile;

/// Keys whose bits one f32 holds exactly.
const KEYS_IN_FLOAT: usize = 16;

pub fn prepare_mask(memory: Memory, team: &Team, mask: &View, prepared: &View) -> Result<()> {
    let values = mask_blocks::collapsed(mask)?;
    Prepared::new(prepared, values.shape())?;
    let queries = values.shape()[2];
    each_block(memory, team, &values, |[batch, head, band, block], bytes, entry| {
        memory.set_word(prepared, &[batch, head, queries + band, block], entry.into());
        for row in 0..bytes.size()[0] {
            let mut keys = [0u8; BLOCK];
            bytes.gather([row, 0], &mut keys);
            let last = bytes.size()[1] - 1;
            let bits = (0..BLOCK).fold(0, |bits, key| bits | u64::from(keys[key.min(last)] != 0) << key);
            memory.set_word(prepared, &[batch, head, band * BLOCK + row, block], bits);
        }
    })
}

/// Gives `visit` each block's index in the table, its bytes and its entry.
fn each_block(memory: Memory, team: &Team, values: &View, visit: impl Fn([usize; 4], Matrix, u8) + Sync) -> Result<()> {
    let [batches, heads, queries, keys] = [0, 1, 2, 3].map(|axis| values.shape()[axis]);
    let bands = queries.div_ceil(BLOCK);
    // Scanning a byte takes about as long as four multiply-adds.
    let threads = team.threads_for(4 * values.elements() as u64);
    team.share(batches * heads * bands, threads, &|queue| {
        for task in queue {
            let (batch, head, band) = (task / bands / heads, task / bands % heads, task % bands);
            let rows = band * BLOCK..queries.min((band + 1) * BLOCK);
            for (block, columns) in chunks(0..keys, BLOCK).enumerate() {
                let bytes = memory.pairs(values, batch, head, rows.clone(), columns);
                let (least, greatest) = bytes.byte_range();
                let entry = (u8::from(greatest != 0) * SOME_SEEN) | (u8::from(least == 0) * SOME_HIDDEN);
                visit([batch, head, band, block], bytes, entry);
            }
        }
        Ok(())
    })
}

pub struct PreparedMask {
    pub values: View,
    pub bits: Option<View>,
}

impl PreparedMask {
    pub fn new(memory: Memory, team: &Team, &Mask { values, prepared }: &Mask) -> Result<(Self, Table)> {
        if let Some(Prepared { bits, table }) = prepared {
            return Ok((Self { values, bits: Some(bits) }, Table { entries: table, _own: None }));
        }
        let table = Scratch::new(mask_blocks::table_for(&values)?)?;
        each_block(memory, team, &values, |index, _, entry| memory.set(&table.view, &index, entry.into()))?;
        Ok((Self { values, bits: None }, Table::own(table)))
    }
}

pub struct Table {
    entries: View,
    _own: Option<Scratch>,
}

impl Table {
    pub fn own(entries: Scratch) -> Self {
        Self { entries: entries.view.broadcastable::<4>(), _own: Some(entries) }
    }

    /// The union of the entries that a panel and some keys of its sequence touch.
    pub fn entry(&self, memory: Memory, panel: &Panel, keys: &Range<usize>) -> u8 {
        let blocks = |tokens: Range<usize>| tokens.start / BLOCK..tokens.end.div_ceil(BLOCK);
        let mut entry = 0;
        for band in blocks(panel.tokens()) {
            for block in blocks(shifted(keys, panel.sequence.key_start)) {
                entry |= memory.get(&self.entries, &[panel.sequence.batch, panel.head, band, block]) as u8;
            }
        }
        entry
    }
}

/// Sets the scores whose `bits` are 0 to −∞. Their rows are `keys`, and their columns the panel's queries.
pub fn hide_by_bits<S: Simd>(
    memory: Memory,
    bits: &View,
    (panel, keys): (&Panel, &Range<usize>),
    scores: &mut Tile<S>,
    spare: &mut Tile<S>,
) {
    let (simd, width, keys) = (scores.simd, scores.width(), shifted(keys, panel.sequence.key_start));
    for (first, run) in (0..).step_by(KEYS_IN_FLOAT).zip(chunks(keys, KEYS_IN_FLOAT)) {
        spare.reset(1, panel.queries.len(), 0.0);
        for (number, query) in spare.floats_mut().iter_mut().zip(panel.tokens()) {
            let word = |key: usize| memory.word(bits, &[panel.sequence.batch, panel.head, query, key / BLOCK]);
            let both = u128::from(word(run.start)) | u128::from(word(run.end - 1)) << BLOCK;
            *number = f32::from(((both >> (run.start % BLOCK)) as u16).reverse_bits());
        }
        // The vectors have no integers, so each key takes the highest bit off a number.
        let (scores, spare) = (&mut *scores, &mut *spare);
        vectorized!(simd, {
            let (hidden, top) = (simd.splat(f32::NEG_INFINITY), simd.splat((1 << (KEYS_IN_FLOAT - 1)) as f32));
            for row in scores.vectors_mut()[first * width..].chunks_exact_mut(width).take(run.len()) {
                for (score, number) in row.iter_mut().zip(spare.vectors_mut()) {
                    *score = number.if_below(top, hidden, *score);
                    let rest = number.if_below(top, *number, *number - top);
                    *number = rest + rest;
                }
            }
        });
    }
}
