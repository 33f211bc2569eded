//! cp.async loads of scattered rows, such as a paged cache's, into swizzled tiles. Eight threads share a row, each with
//! 16 bytes of every 128.

use undivided_ptx::ampere::{self, EvictFirst};
use undivided_ptx::{I32, Pointer, Pred, SharedPointer, SharedTile, TileShape, grid, warp, when};

use crate::kernels::helpers::TensorParameters;
use crate::kernels::parts::kv_cache::{CachedSequence, KvCacheParameters};

/// The threads that share a row.
pub const SHARERS: usize = TileShape::ROW_BYTES / TileShape::CHUNK_BYTES;

/// The widest aligned copy that a tensor's rows allow. A cache is never copied to gain wider ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CopyWidth {
    /// One at a time, with any stride. cp.async has no such size, so they pass through registers and the thread waits.
    Elements,
    Bytes4,
    Bytes16,
}

/// A tensor whose rows' addresses each thread computes.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub tensor: &'a TensorParameters,
    pub copy_width: CopyWidth,
    /// Columns beyond it load as zero.
    pub dim: usize,
}

/// How a block's threads share the rows of tiles.
#[derive(Clone, Copy)]
pub struct RowLoader {
    pub threads: usize,
}

impl RowLoader {
    /// This thread's first row.
    pub fn own_row(self) -> I32 {
        grid::thread() / SHARERS
    }

    fn apart(self) -> usize {
        self.threads / SHARERS
    }

    /// How far below its first each of a thread's rows is, in a tile of `rows`.
    pub fn depths(self, rows: usize) -> impl Iterator<Item = usize> {
        (0..rows).step_by(self.apart())
    }

    /// One of this thread's rows, and a different one for each of the threads that share them. Each computes only that
    /// row's address.
    pub fn found_row(self) -> I32 {
        self.own_row() + grid::thread() % SHARERS * self.apart()
    }

    /// All of this thread's rows in a tile of `rows`, from each lane's [found](Self::found_row) one.
    pub fn share(self, (place, exists): (Pointer, Pred), rows: usize) -> Vec<(Pointer, Pred)> {
        assert!(rows <= self.threads, "{} threads cannot find {rows} rows", self.threads);
        let first = warp::lane() / SHARERS * SHARERS;
        let existing = warp::ballot(exists) >> first;
        (0..rows.div_ceil(self.apart()))
            .map(|at| (place.shuffle(first + at), (existing & 1usize << at).ne(0)))
            .collect()
    }

    /// Starts to fill `tile`. `rows` has the place of each of the thread's rows, and whether it exists.
    pub fn start_load(self, tile: SharedTile, source: Source, rows: &[(Pointer, Pred)]) {
        self.fill(tile, source, rows, ampere::cp_async);
    }

    /// The same with L2's evict-first policy, for aligned rows that nothing reads again.
    pub fn start_evict_first_load(self, tile: SharedTile, source: Source, rows: &[(Pointer, Pred)]) {
        let (once, tile) = EvictFirst::to(tile);
        self.fill(tile, source, rows, |target, chunk, _, exists| once.cp_async(target, chunk, exists));
    }

    fn fill(
        self,
        tile: SharedTile,
        source: Source,
        rows: &[(Pointer, Pred)],
        cp_async: impl Fn(SharedPointer, Pointer, usize, Pred),
    ) {
        let (shape, own_row, chunk) = (tile.shape, self.own_row(), grid::thread() % SHARERS);
        let (bytes, column_stride) = (shape.element.bytes(), source.tensor.strides[3]);
        let (chunk_columns, panel_columns) = (TileShape::CHUNK_BYTES / bytes, TileShape::ROW_BYTES / bytes);
        let own_column = chunk * chunk_columns;
        let column_of = |row: Pointer, column: usize| match source.copy_width {
            CopyWidth::Bytes16 => row.index(own_column, bytes).index(column, bytes),
            _ => row + own_column.widen() * column_stride + column_stride * column as i64,
        };
        let has_column = |column: usize| {
            own_column.lt(source.dim as i32 - column as i32) | (column + panel_columns - chunk_columns < source.dim)
        };
        // The swizzle repeats after eight rows, and a lone warp takes only four at a time.
        let places: Vec<_> = self.depths(8).map(|below| tile.places(own_row + below, chunk)).collect();
        let copy_bytes = if source.copy_width == CopyWidth::Bytes16 { TileShape::CHUNK_BYTES } else { 4 };
        let chunks = (0..shape.panels())
            .flat_map(|panel| (0..TileShape::CHUNK_BYTES).step_by(copy_bytes).map(move |byte| (panel, byte)));
        for (below, &(row, exists)) in self.depths(shape.rows).zip(rows) {
            when(own_row.lt(shape.rows - below) | (below + self.apart() <= shape.rows), || {
                for (panel, byte) in chunks.clone() {
                    let target = places[below % 8 / self.apart()](below / 8 * 8, panel * SHARERS / 2) + byte;
                    let column = panel * panel_columns + byte / bytes;
                    if source.copy_width == CopyWidth::Elements {
                        let load = |column| column_of(row, column).load_bits_if(exists & has_column(column), bytes);
                        let elements: Vec<_> = (column..column + 4 / bytes).map(load).collect();
                        let later = elements.iter().zip((0usize..).step_by(8 * bytes)).skip(1);
                        target.store(later.fold(elements[0], |word, (&element, shift)| word | element << shift));
                    } else {
                        cp_async(target, column_of(row, column), copy_bytes, exists & has_column(column));
                    }
                }
            });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    /// `None` for a contiguous cache.
    pub size: Option<usize>,
    /// Each aligned run of this many of a step's keys lies in one page. It is a power of 2.
    pub together: usize,
}

/// The keys of one sequence and KV head, a block at a time.
pub struct KeyStream<'a> {
    pub loader: RowLoader,
    pub cache: &'a KvCacheParameters,
    pub paging: Paging,
    /// In a step.
    pub keys: usize,
    pub cached: CachedSequence,
    pub kv_head: I32,
    /// The first key to read and the end. All others load as zero.
    pub wanted: [I32; 2],
    /// No other tile has these keys.
    pub is_read_once: bool,
}

/// Page table entries for several steps: each lane has that of one run of keys that lie together.
///
/// A look-up stalls the warp's next copies, so it serves as many steps as there are lanes for.
pub struct PageEntries {
    /// The table's row, or −1; and the first slot of a split.
    row: I32,
    slot: I32,
    own: I32,
}

impl PageEntries {
    /// Variables that hold none.
    pub fn none() -> Self {
        let [row, slot, own] = [-1, 0, 0].map(I32::variable);
        Self { row, slot, own }
    }

    /// It sets all variables, so that none takes a register beyond its last use.
    pub fn forget(&self) {
        [self.row, self.slot, self.own].into_iter().zip([-1, 0, 0]).for_each(|(variable, none)| variable.set(none));
    }

    /// Reads those for the first steps of the split, if there is one.
    pub fn read(&self, cache: &KvCacheParameters, paging: Paging) {
        when(self.row.ge(0) & paging.size.is_some(), || self.load(cache, paging));
    }

    fn load(&self, cache: &KvCacheParameters, Paging { size, together }: Paging) {
        self.own.set(cache.page_of(size, self.row, self.slot + warp::lane() * together));
    }
}

impl KeyStream<'_> {
    /// The thread's first key in a step.
    fn own_key(&self, step: I32) -> I32 {
        step * self.keys + self.loader.own_row()
    }

    fn slot(&self, step: I32) -> I32 {
        self.cached.sequence.keys.start + step * self.keys
    }

    /// Makes `entries` those from `step` on, unless they are already.
    pub fn look_up(&self, step: I32, entries: &PageEntries) {
        let slot = self.slot(step);
        when((entries.row.ne(self.cached.row) | entries.slot.ne(slot)) & self.paging.size.is_some(), || {
            entries.row.set(self.cached.row);
            entries.slot.set(slot);
            entries.load(self.cache, self.paging);
        });
    }

    /// The pages of this thread's rows in `step`, one of a split's steps. `entries` were looked up for its first, and
    /// are reloaded a step before they run out.
    pub fn pages(&self, step: I32, [first, end]: [I32; 2], entries: &PageEntries) -> Vec<I32> {
        let Paging { size, together } = self.paging;
        let firsts = self.loader.depths(self.keys).filter(|below| below.is_multiple_of(together));
        if size.is_none() {
            return firsts.map(|_| self.cached.row).collect();
        }
        let steps = warp::LANES * together / self.keys;
        let key = (step - first) % steps * self.keys + self.loader.own_row();
        let pages = firsts.map(|below| warp::shuffle(entries.own, key / together + below / together)).collect();
        when(((step + 1 - first) % steps).eq(0) & (step + 1).lt(end), || {
            PageEntries { row: self.cached.row, slot: self.slot(step + 1), ..*entries }.load(self.cache, self.paging);
        });
        pages
    }

    pub fn start_load(&self, step: I32, pages: &[I32], tile: SharedTile, source: Source) {
        let start = if self.is_read_once { RowLoader::start_evict_first_load } else { RowLoader::start_load };
        start(self.loader, tile, source, &self.rows(step, pages, source.tensor));
    }

    /// Prefetches the first `bytes` of a step's rows into L2.
    pub fn prefetch(&self, step: I32, pages: &[I32], tensor: &TensorParameters, bytes: usize) {
        const SECTOR_BYTES: usize = 32;
        let own = grid::thread() % SHARERS * SECTOR_BYTES;
        for (row, exists) in self.rows(step, pages, tensor) {
            for byte in (0..bytes).step_by(SHARERS * SECTOR_BYTES) {
                let is_inside = own.lt(bytes - byte) | (byte + SHARERS * SECTOR_BYTES <= bytes);
                when(exists & is_inside, || row.index(own + byte, 1).prefetch());
            }
        }
    }

    /// The place of each of this thread's rows in `step`, and whether it is to be read.
    fn rows(&self, step: I32, pages: &[I32], tensor: &TensorParameters) -> Vec<(Pointer, Pred)> {
        let (key, [low, end], strides) = (self.own_key(step), self.wanted, tensor.strides);
        let (slot, beyond_low) = (self.cached.sequence.keys.start + key, key - low);
        let head = tensor.address.strided(&[self.kv_head], &strides[2..]);
        let (mut pages, mut run, mut rows) = (pages.iter(), (head, false.into()), Vec::new());
        for below in self.loader.depths(self.keys) {
            run = match below.is_multiple_of(self.paging.together).then(|| pages.next()).flatten() {
                Some(&page) => {
                    let (indices, exists) = self.cache.place(self.paging.size, page, slot + below);
                    (head.strided(&indices, &strides), exists)
                }
                None => (run.0 + strides[1] * self.loader.apart() as i64, run.1),
            };
            rows.push((run.0, run.1 & (beyond_low + below).below(end - low)));
        }
        rows
    }
}
