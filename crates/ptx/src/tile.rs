//! Swizzled tiles in shared memory.
//!
//! A tile is stored as *panels* of columns, one after the other. A panel's rows are 128 bytes, whose 16-byte chunks are
//! XORed with the row's index modulo 8: the 128-byte swizzle of TMA and wgmma, which avoids bank conflicts.

use crate::module::emit;
use crate::value::list;
use crate::{Float, Fragments, I32, SharedPointer, warp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileShape {
    pub element: Float,
    /// A multiple of 8.
    pub rows: usize,
    /// A multiple of 16. The last panel is stored whole.
    pub columns: usize,
}

impl TileShape {
    /// Of 16-bit elements.
    pub const PANEL_COLUMNS: usize = 64;
    pub const ROW_BYTES: usize = 128;
    pub const CHUNK_BYTES: usize = 16;
    /// The swizzle's period.
    pub const ALIGNMENT: usize = 1024;

    pub const fn panel_columns(self) -> usize {
        Self::ROW_BYTES / self.element.bytes()
    }

    pub const fn panels(self) -> usize {
        (self.columns * self.element.bytes()).div_ceil(Self::ROW_BYTES)
    }

    pub const fn bytes(self) -> usize {
        self.panels() * self.rows * Self::ROW_BYTES
    }

    /// The tile at `address`, a multiple of [`Self::ALIGNMENT`].
    pub fn at(self, address: SharedPointer) -> SharedTile {
        assert!(
            self.rows.is_multiple_of(8) && self.columns.is_multiple_of(16),
            "expected multiples of 8 rows and 16 columns, got {self:?}"
        );
        SharedTile { shape: self, address, panel_bytes: self.rows * Self::ROW_BYTES }
    }
}

/// A matrix in shared memory whose rows are contiguous.
#[derive(Clone, Copy)]
pub struct SharedTile {
    pub shape: TileShape,
    pub(crate) address: SharedPointer,
    pub(crate) panel_bytes: usize,
}

/// The transpose of a [`SharedTile`], in the same memory.
#[derive(Clone, Copy)]
pub struct Transposed(pub(crate) SharedTile);

impl SharedTile {
    pub fn transposed(self) -> Transposed {
        Transposed(self)
    }

    /// `count` rows from `first`, a multiple of 8.
    pub fn rows(self, first: impl Into<I32>, count: usize) -> Self {
        let address = self.address + first.into() * TileShape::ROW_BYTES;
        Self { shape: TileShape { rows: count, ..self.shape }, address, ..self }
    }

    /// `columns` from the start of panel `first`.
    pub fn panels(self, first: impl Into<I32>, columns: usize) -> Self {
        let address = self.address + first.into() * self.panel_bytes;
        Self { shape: TileShape { columns, ..self.shape }, address, ..self }
    }

    /// The swizzled address of `row` and `chunk`, as a function of constant offsets from them: a multiple of 8 rows,
    /// and pairs of chunks. Within a panel, adding those pairs to `chunk` must not carry.
    pub fn places(self, row: I32, chunk: I32) -> impl Fn(usize, usize) -> SharedPointer {
        const CHUNKS: usize = TileShape::ROW_BYTES / TileShape::CHUNK_BYTES;
        let own = row * TileShape::ROW_BYTES + (chunk ^ row) % CHUNKS * TileShape::CHUNK_BYTES;
        let own = self.address + (chunk / CHUNKS * self.panel_bytes + own);
        let in_panel = [0, 2, 4, 6].map(|further| SharedPointer(own.0 ^ (further * TileShape::CHUNK_BYTES)));
        move |rows, pairs| in_panel[pairs % 4] + (pairs / 4 * self.panel_bytes + rows * TileShape::ROW_BYTES)
    }

    /// This lane's address for `ldmatrix` or `stmatrix`, in each k-step from column `first` of a tile of 16 rows.
    fn lane_addresses(self, first: usize, fragments: &Fragments) -> impl Iterator<Item = SharedPointer> {
        let TileShape { element, rows, columns } = self.shape;
        assert_eq!((element, rows), (fragments.element, 16), "expected a matching tile");
        assert!(first + fragments.columns() <= columns, "expected fragments within the tile's {columns} columns");
        let (lane, first_step) = (warp::lane(), first * element.bytes() / Fragments::STEP_BYTES);
        let place = self.places(lane % 16, lane / 16);
        (0..fragments.steps.len()).map(move |step| place(0, first_step + step))
    }

    /// The warp loads this tile of 16 rows with `ldmatrix`.
    pub fn load_into(self, fragments: &Fragments) {
        assert_eq!(self.shape.columns, fragments.columns(), "expected a matching tile");
        self.load_columns_into(0, fragments);
    }

    /// Likewise for its columns from `first`, a multiple of 16.
    pub fn load_columns_into(self, first: usize, fragments: &Fragments) {
        for (address, registers) in self.lane_addresses(first, fragments).zip(&fragments.steps) {
            emit!("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {}, {address};", list(registers));
        }
    }

    /// The warp stores this tile of 16 rows with `stmatrix`. Hopper only.
    pub fn store(self, fragments: &Fragments) {
        assert_eq!(self.shape.columns, fragments.columns(), "expected a matching tile");
        self.store_columns(0, fragments);
    }

    /// Likewise for its columns from `first`, a multiple of 16.
    pub fn store_columns(self, first: usize, fragments: &Fragments) {
        for (address, registers) in self.lane_addresses(first, fragments).zip(&fragments.steps) {
            emit!("stmatrix.sync.aligned.m8n8.x4.shared.b16 {address}, {};", list(registers));
        }
    }

    /// The warp stores its 16 rows as the tile's columns from `16 · group`. Hopper only.
    pub fn store_transposed(self, group: I32, fragments: &Fragments) {
        assert_eq!(
            (self.shape.element, self.shape.rows),
            (fragments.element, fragments.columns()),
            "expected a matching tile"
        );
        let lane = warp::lane();
        let place = self.places(lane % 8 + lane / 16 * 8, group * 2 + lane / 8 % 2);
        for (step, registers) in fragments.steps.iter().enumerate() {
            emit!("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {}, {};", place(16 * step, 0), list(registers));
        }
    }
}
