//! One warp's TMA loads of a block of K or V: from dense or ragged tensors, from a contiguous or paged cache, or
//! from [quantized tiles](eight_bit).
//!
//! Slots beyond a sequence's end may hold NaN, which P = 0 would not hide. Ragged tensor maps load them as zero, and a
//! box in a page is one more ragged sequence.

use undivided_ptx::hopper::Stage;
use undivided_ptx::{I32, warp, when};

use super::{Config, KvLayout};
use crate::kernels::helpers::eight_bit;
use crate::kernels::hopper::tma::{self, TmaCoords, TmaTile};
use crate::kernels::parts::block_info::WorkTile;
use crate::kernels::parts::geometry::{Batching, GeometryParameters, Sequence, Side, Span};
use crate::kernels::parts::kv_cache::KvCacheParameters;

/// The keys or values of one work tile.
pub struct KvLoader<'a> {
    config: &'a Config,
    cache: Option<&'a KvCacheParameters>,
    work: &'a WorkTile,
    /// The batch entry of the tensors, the row of the cache or of its page table, or the first slot of quantized tiles.
    row: I32,
}

/// A lane's own TMA box of a paged block: so many `keys` from the block's `first`.
pub struct PageBox {
    first: I32,
    keys: usize,
    place: TmaCoords,
}

impl<'a> KvLoader<'a> {
    pub fn new(
        config: &'a Config,
        geometry: &GeometryParameters,
        cache: Option<&'a KvCacheParameters>,
        work: &'a WorkTile,
    ) -> Self {
        let row = match cache {
            Some(cache) => warp::uniform(cache.readable_row(work.sequence.index)),
            None if config.is_8_bit() => {
                eight_bit::first_slot(geometry, config.features.batching, Side::Keys, &work.sequence)
            }
            None => work.sequence.batch,
        };
        Self { config, cache, work, row }
    }

    /// With pages: the table, the page size, and the keys in a box.
    fn paging(&self) -> Option<(&KvCacheParameters, usize, usize)> {
        let KvLayout::Cache { page_size, box_keys } = self.config.kv else { return None };
        Some((self.cache?, page_size?, box_keys?))
    }

    /// Where the block from `column` starts, unless the cache is paged.
    pub fn place(&self, column: I32) -> TmaCoords {
        if self.config.is_8_bit() {
            // A block beyond the keys has no slot, and loads as zero.
            let batch = column.lt(self.work.sequence.keys.length).select(self.row + column / eight_bit::BLOCK, -1);
            let slot = Sequence { batch, ..self.work.sequence };
            return TmaCoords::new(Batching::Dense, Side::Keys, &slot, self.work.kv_head, 0.into());
        }
        let sequence = Sequence { batch: self.row, ..self.work.sequence };
        TmaCoords::new(self.config.features.batching, Side::Keys, &sequence, self.work.kv_head, column)
    }

    /// Call it before the wait for an empty stage, which hides the table's latency. In a paged cache, the sequence
    /// must start at slot 0.
    pub fn look_up(&self, column: I32) -> Option<PageBox> {
        let (cache, page_size, keys) = self.paging()?;
        let first = warp::lane().min(self.config.keys / keys - 1) * keys;
        let page = cache.page_of(Some(page_size), self.row, column + first);
        let ([page, start], exists) = cache.place(Some(page_size), page, column + first);
        let length = exists.select((self.work.sequence.keys.length - column - first).clamp(0, keys), 0);
        let place = TmaCoords::ragged(exists.select(page, 0), self.work.kv_head, Span { start, length }, 0.into());
        Some(PageBox { first, keys, place })
    }

    /// Starts to fill an empty `stage`.
    pub fn load(&self, stage: &Stage, tile: TmaTile, column: I32, own: Option<PageBox>) {
        let Some(PageBox { first, keys, place }) = own else { return tma::load(stage, &[tile], self.place(column)) };
        stage.fill(tile.shape.bytes(), |_| {});
        when(warp::lane().lt(self.config.keys / keys), || tile.load_rows(stage, first, keys, place));
    }
}
