//! Where each sequence of a cached problem has its keys, and the checks on its lengths and pages.

use std::ops::Range;

use super::geometry::check_offsets;
use super::{CachedProblem, QueryPositions, Sequence};
use crate::allocation::list;
use crate::{Result, View, ensure};

/// A sequence with its place in the cache. Its key `j` is in slot `sequence.key_start + j`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Located {
    /// With the keys that it has after the append.
    pub sequence: Sequence,
    /// The slots that the append fills, from the tokens of `new_k` that start at `sequence.query_start`.
    pub appended: Range<usize>,
    /// The keys that some query sees. No other is read.
    pub seen: Range<usize>,
    page_size: usize,
    /// The entries of its page table that are in use, and the index of the first.
    pages: Vec<i32>,
    first_page: usize,
}

/// Where a slot lies in the cache.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// A row of a contiguous cache is one page.
    pub page: usize,
    pub offset: usize,
}

impl Located {
    /// Of a slot that is seen or appended.
    pub fn place(&self, slot: usize) -> Place {
        Place { page: self.pages[slot / self.page_size - self.first_page] as usize, offset: slot % self.page_size }
    }

    /// `slots` in runs that each lie in one page: that page, and the offsets in it.
    pub fn runs(&self, mut slots: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        std::iter::from_fn(move || {
            let Place { page, offset: first } = (!slots.is_empty()).then(|| self.place(slots.start))?;
            let count = slots.len().min(self.page_size - first);
            slots.start += count;
            Some((page, first..first + count))
        })
    }

    /// A query's position for RoPE.
    pub fn position(&self, query: usize, positions: QueryPositions) -> usize {
        match positions {
            QueryPositions::Own => (self.appended.end + query).saturating_sub(self.sequence.queries),
            QueryPositions::Rising => self.appended.start + query,
            QueryPositions::Fixed => self.appended.start,
        }
    }
}

impl CachedProblem {
    /// Lists the sequences, and checks their lengths and the pages that they use. `read` fetches the int32 values
    /// behind a view with one axis.
    pub fn locate(&self, mut read: impl FnMut(&View) -> Result<Vec<i32>>) -> Result<Vec<Located>> {
        let (Self { attention, cache }, sizes) = (self, &self.attention.sizes);
        let lengths = read(&cache.lengths)?;
        let mut optional = |view: Option<View>| view.map(|view| read(&view)).transpose();
        let (rows, starts, offsets) = (optional(cache.rows)?, optional(cache.starts)?, optional(cache.query_offsets)?);
        offsets.iter().try_for_each(|offsets| check_offsets("cu_seqlens_q", offsets, sizes.queries))?;
        let locate = |index: usize| {
            let packed = offsets.as_ref().map(|offsets| offsets[index] as usize..offsets[index + 1] as usize);
            let (batch, queries) = packed.clone().map_or((index, 0..sizes.queries), |tokens| (0, tokens));
            let new = cache.new_k.map_or(0, |new_k| if packed.is_some() { queries.len() } else { new_k.shape()[1] });
            let appended = appended(index, lengths[index], new, sizes.keys)?;
            let start = starts.as_ref().map_or(0, |starts| starts[index]);
            ensure!(
                usize::try_from(start).is_ok_and(|start| start <= appended.end),
                Value,
                "expected starts[{index}] between 0 and the sequence's {} slots in use, got {start}",
                appended.end
            );
            let keys = appended.end - start as usize;
            let diagonal = attention
                .diagonal
                .map_or(keys as i64 - queries.len() as i64, |from_slot_0| i64::from(from_slot_0) - i64::from(start));
            let (query_start, queries, key_start) = (queries.start, queries.len(), start as usize);
            let sequence = Sequence { index, batch, query_start, queries, key_start, keys, diagonal };
            let seen = sequence.keys_in_reach(&(0..queries), attention.window);
            let row = rows.as_ref().map_or(index as i32, |rows| rows[index]);
            let used = [key_start + seen.start..key_start + seen.end, appended.clone()];
            let (first_page, pages) = self.pages_of(index, row, used, &mut read)?;
            let located = Located { sequence, appended, seen, page_size: self.page_size(), pages, first_page };
            self.check_positions(&located).map(|()| located)
        };
        list(sizes.sequences, locate)
    }

    /// The entries of a row's table from the first that `used` slots need to the last, and the place of the first.
    fn pages_of(
        &self,
        index: usize,
        row: i32,
        used: [Range<usize>; 2],
        read: &mut impl FnMut(&View) -> Result<Vec<i32>>,
    ) -> Result<(usize, Vec<i32>)> {
        let is_below = |number: i32, count: usize| usize::try_from(number).is_ok_and(|number| number < count);
        let (rows, page_count) = (self.row_count(), self.page_count());
        ensure!(is_below(row, rows), Value, "expected rows[{index}] to be one of the cache's {rows} rows, got {row}");
        let Some(table) = self.cache.pages else { return Ok((0, vec![row])) };
        let used = used.into_iter().filter(|slots| !slots.is_empty());
        let Some(slots) = used.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end)) else {
            return Ok((0, Vec::new()));
        };
        let (first, end) = (slots.start / self.page_size(), slots.end.div_ceil(self.page_size()));
        let address = table.address_of(&[row as usize, first]);
        let pages = read(&View::new("pages", address, table.dtype, &[end - first], &table.strides()[1..])?)?;
        for (at, &page) in (first..).zip(&pages) {
            ensure!(
                is_below(page, page_count),
                Value,
                "expected pages[{row}, {at}] to be one of the cache's {page_count} pages, got {page}"
            );
        }
        Ok((first, pages))
    }

    fn check_positions(&self, located: &Located) -> Result<()> {
        let Some(rotary) = &self.cache.rotary else { return Ok(()) };
        let of_query = located.sequence.queries.checked_sub(1).map(|last| located.position(last, rotary.queries));
        let last = of_query.max(located.appended.clone().next_back()).unwrap_or(0);
        ensure!(
            last < rotary.positions(),
            Value,
            "expected rotary to cover position {last} of sequence {}, got {} positions",
            located.sequence.index,
            rotary.positions()
        );
        Ok(())
    }
}

fn appended(index: usize, length: i32, new: usize, capacity: usize) -> Result<Range<usize>> {
    ensure!(
        usize::try_from(length).is_ok_and(|length| length <= capacity),
        Value,
        "expected lengths[{index}] between 0 and the capacity of {capacity}, got {length}"
    );
    let length = length as usize;
    ensure!(
        length + new <= capacity,
        Value,
        "expected lengths[{index}] to leave room for {new} new keys in the capacity of {capacity}, got {length}"
    );
    Ok(length..length + new)
}
