//! A boolean mask's table of blocks: making it, and asking it what a tile holds.

use std::ops::Range;

use undivided_core::attention::Mask;
use undivided_core::attention::mask_blocks::{self, BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_core::{Result, View, ensure};

use super::ranges::{pieces, shifted};
use super::task::Panel;
use crate::memory::{Memory, Scratch};
use crate::pool::Team;
use crate::tuning;

pub fn prepare_mask(memory: Memory, team: &Team, mask: &View, table: &View) -> Result<()> {
    let (values, layout) = (mask_blocks::collapsed(mask)?, mask_blocks::table_for(mask)?);
    ensure!(
        table.dtype == layout.dtype && table.shape() == layout.shape(),
        Value,
        "the mask's table is {} {:?}; it must be uint8 {:?}",
        table.dtype,
        table.shape(),
        layout.shape()
    );
    let [batches, heads, queries, keys] = [0, 1, 2, 3].map(|axis| values.shape()[axis]);
    let bands = queries.div_ceil(BLOCK);
    // Scanning a byte takes about as long as four multiply-adds.
    let threads = tuning::threads_for(4 * values.elements() as u64, team.threads);
    team.share(batches * heads * bands, threads, &|claims| {
        for task in claims {
            let (batch, head, band) = (task / bands / heads, task / bands % heads, task % bands);
            let rows = band * BLOCK..queries.min((band + 1) * BLOCK);
            for (block, columns) in pieces(0..keys, BLOCK).enumerate() {
                let (least, greatest) = memory.pairs(&values, batch, head, rows.clone(), columns).byte_range();
                let entry = (u8::from(greatest != 0) * SOME_SEEN) | (u8::from(least == 0) * SOME_HIDDEN);
                memory.set(table, &[batch, head, band, block], f32::from(entry));
            }
        }
        Ok(())
    })
}

pub struct PreparedMask {
    pub values: View,
    table: View,
    _own_table: Option<Scratch>,
}

impl PreparedMask {
    pub fn new(memory: Memory, team: &Team, &Mask { values, blocks }: &Mask) -> Result<Self> {
        if let Some(table) = blocks {
            return Ok(Self { values, table, _own_table: None });
        }
        let table = Scratch::new(mask_blocks::table_for(&values)?)?;
        prepare_mask(memory, team, &values, &table.view)?;
        Ok(Self { values, table: table.view.broadcastable::<4>(), _own_table: Some(table) })
    }

    /// The union of the entries that a panel and some keys of its sequence touch.
    pub fn entry(&self, memory: Memory, panel: &Panel, keys: &Range<usize>) -> u8 {
        let blocks = |tokens: Range<usize>| tokens.start / BLOCK..tokens.end.div_ceil(BLOCK);
        let mut entry = 0;
        for band in blocks(panel.tokens()) {
            for block in blocks(shifted(keys, panel.sequence.key_start)) {
                entry |= memory.get(&self.table, &[panel.sequence.batch, panel.head, band, block]) as u8;
            }
        }
        entry
    }
}
