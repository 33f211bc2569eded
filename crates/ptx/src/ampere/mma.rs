//! `mma.sync` and `ldmatrix`, on m-tiles of 16 rows. A warp's m-tiles share their loads of B.
//!
//! f32 uses 3xTF32. Tensor cores keep 11 bits of an f32 operand and truncate their sums. So each operand is split into
//! a big and a small part, three mma give the sum of 16 terms, and an ordinary addition, which rounds, adds that to the
//! accumulator.

use std::array::from_fn;

use crate::control::schedule_barrier;
use crate::module::emit;
use crate::value::list;
use crate::{Accumulator, Cell, F32, Float, Fragments, I32, Register, SharedPointer, SharedTile, TileShape, warp};

/// An operand in shared memory: some columns of a tile, or their transpose.
#[derive(Clone, Copy)]
pub struct Operand {
    pub(super) tile: SharedTile,
    /// The k-steps (32 bytes) before its first column.
    skipped: I32,
    /// From one group of 16 columns to the next, in such groups.
    stride: usize,
    pub(super) transposed: bool,
    interleaved: bool,
}

impl From<SharedTile> for Operand {
    fn from(tile: SharedTile) -> Self {
        Self { tile, skipped: 0.into(), stride: 1, transposed: false, interleaved: false }
    }
}

impl Operand {
    /// `count` of a tile's columns from `first`. Both are multiples of 16, and in FP8 `first` is one of 32. Unless
    /// `first` is a constant, it is a multiple of `count`, which is a power of 2.
    pub fn columns(tile: SharedTile, first: impl Into<I32>, count: usize) -> Self {
        let skipped = first.into() / (Fragments::STEP_BYTES / tile.shape.element.bytes());
        assert!(
            skipped.constant().is_some() || count.is_power_of_two(),
            "expected a power of 2 of columns at a run-time offset, got {count}"
        );
        Self { skipped, ..SharedTile { shape: TileShape { columns: count, ..tile.shape }, ..tile }.into() }
    }

    /// Every `count`th group of 16 columns, from group `index`. `count` is a power of 2.
    pub fn strided(tile: SharedTile, index: I32, count: usize) -> Self {
        let columns = tile.shape.columns;
        assert!(
            count.is_power_of_two() && columns.is_multiple_of(16 * count),
            "expected a power of 2 that divides {columns} columns into groups of 16, got {count}"
        );
        Self {
            stride: count,
            skipped: Self::columns(tile, index * 16, 16).skipped,
            ..Self::columns(tile, 0, columns / count)
        }
    }

    /// [`SharedTile::places`], from its first column and `byte` into each chunk.
    pub(super) fn places(self, row: I32, chunk: I32, byte: I32) -> impl Fn(usize, usize) -> SharedPointer {
        let known = self.skipped.constant().unwrap_or(0);
        let tile = SharedTile { address: self.tile.address + byte, ..self.tile };
        let place = tile.places(row, (self.skipped - known) * 2 + chunk);
        let in_group = (16 * tile.shape.element.bytes()).div_ceil(Fragments::STEP_BYTES);
        move |rows, pairs| place(rows, known as usize + pairs / in_group * in_group * self.stride + pairs % in_group)
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Declares that its f32 rows were stored at [`Self::interleaved_row`], so that they are read in their logical
    /// order.
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// In each eight rows, the first four go to the even positions.
    pub fn interleaved_row(row: I32) -> I32 {
        (row & -8) + row % 4 * 2 + row / 4 % 2
    }

    /// Its rows and its columns.
    fn extents(self) -> [usize; 2] {
        let TileShape { rows, columns, .. } = self.tile.shape;
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// Loads a k-step of an m-tile of A, or of 16 columns of B. `k_is_rows`: K runs down the tile, not along its rows.
    pub(super) fn loader(self, k_is_rows: bool) -> Loader<'static> {
        let lane = warp::lane();
        if k_is_rows && self.tile.shape.element == Float::F32 {
            // `ldmatrix.trans` has no 32-bit form. Even rows come first, as in `Fragments::round_from`.
            assert!(self.interleaved || !self.transposed, "expected a transposed f32 A to be interleaved");
            let [column, row] = Accumulator::origin();
            let places = [0, 1].map(|odd| self.places(row + odd, column / 4, column % 4 * 4));
            let order = if self.transposed { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
            return Box::new(move |step, at| order.map(|index| places[index % 2](8 * step, 2 * at + index / 2).load()));
        }
        // Each eight lanes address one of four 8 × 8 matrices. Transposed or not, the second is below the operand's
        // first.
        let (row, chunk) =
            if self.transposed { (lane % 8 + lane / 16 * 8, lane / 8 % 2) } else { (lane % 16, lane / 16) };
        let place = self.places(row, chunk, 0.into());
        Box::new(move |step, at| {
            let (order, place) = if k_is_rows { (".trans", place(16 * step, at)) } else { ("", place(16 * at, step)) };
            let registers = from_fn(|_| I32::unset());
            emit!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {}, {place};", list(&registers));
            registers
        })
    }
}

/// From a k-step and an m-tile (or a group of 16 columns) to the thread's fragment.
pub(super) type Loader<'a> = Box<dyn Fn(usize, usize) -> [I32; 4] + 'a>;

/// The A operand of an mma: 16 rows for each accumulator.
#[derive(Clone, Copy)]
pub enum OperandA<'a> {
    Registers(&'a [Fragments]),
    Shared(Operand),
    /// Fragments that [`store`](super::store) has written.
    Stored(Operand),
    /// 16-bit rows, beside a transposed FP8 B: each thread loads them in the order that it has of B.
    BesideFp8(Operand),
    /// A function from a row and a byte offset to the 32 bits there.
    Words(&'a dyn Fn(I32, I32) -> I32),
}

impl<'a> OperandA<'a> {
    fn element(self) -> Option<Float> {
        match self {
            Self::Registers(fragments) => Some(fragments[0].element),
            Self::Shared(operand) | Self::Stored(operand) | Self::BesideFp8(operand) => {
                Some(operand.tile.shape.element)
            }
            Self::Words(_) => None,
        }
    }

    fn loader(self, m_tiles: usize, k: usize) -> Loader<'a> {
        match self {
            Self::Registers(fragments) => {
                assert_eq!([fragments.len(), fragments[0].columns()], [m_tiles, k], "expected A to be M × K");
                Box::new(|step, m_tile| fragments[m_tile].steps[step])
            }
            Self::Shared(operand) | Self::Stored(operand) => {
                assert_eq!(operand.extents(), [m_tiles * Accumulator::ROWS, k], "expected A to be M × K");
                operand.loader(operand.transposed)
            }
            Self::BesideFp8(operand) => super::widening::reordering_loader(operand),
            Self::Words(word) => {
                let [row, column] = Accumulator::origin();
                let byte = column * 2;
                Box::new(move |step, m_tile| {
                    from_fn(|index| {
                        let below = m_tile * Accumulator::ROWS + index % 2 * Cell::HALVES_APART;
                        word(row + below, byte + (step * Fragments::STEP_BYTES + index / 2 * TileShape::CHUNK_BYTES))
                    })
                })
            }
        }
    }
}

/// `accs += a × b`. In f32, `b` must be transposed or interleaved, unless `a` is fragments.
///
/// In f32, `in_flight` tiles of 16 × 16 × 16 overlap, and at least one for each m-tile. They are independent, so
/// without a limit ptxas interleaves them until it spills.
///
/// An FP8 `b` is widened to the type of `a`, exactly. Beside 16 bits that changes an order. If `b` is transposed, `a`
/// must be [`OperandA::BesideFp8`], or have been [reordered](super::reorder_for_fp8). If not, a thread's
/// accumulators hold four adjacent columns of every 16: see [`Accumulator::row_in_fours`].
pub fn mma_accumulate(accs: &[Accumulator], a: OperandA, b: Operand, in_flight: usize) {
    let (is_fp8, [k, columns]) = (b.tile.shape.element == Float::E4m3, b.extents());
    let element = a.element().filter(|_| is_fp8).unwrap_or(b.tile.shape.element);
    assert_eq!(accs[0].columns(), columns, "expected as many columns in the accumulator as in B");
    let orders_agree = element != Float::F32
        || (b.transposed || b.interleaved) != matches!(a, OperandA::Registers(_) | OperandA::Stored(_));
    assert!(orders_agree, "expected f32 operands with K in the same order, got one in fragment order and one not");
    let a = a.loader(accs.len(), k);
    let b = if is_fp8 { super::widening::loader(b, element) } else { b.loader(!b.transposed) };
    if element == Float::F32 {
        return mma_3xtf32(accs, &a, &b, k, in_flight.max(accs.len()));
    }
    for step in 0..k / 16 {
        let a_fragments: Vec<_> = (0..accs.len()).map(|m_tile| a(step, m_tile)).collect();
        for n_tile in 0..columns / 16 {
            let b = b(step, n_tile);
            for (m_tile, half, acc) in blocks(accs, n_tile) {
                instruction(element, acc, &a_fragments[m_tile], &b[2 * half..][..2]);
            }
        }
    }
}

/// The accumulators of each `m16n8` instruction in a group of 16 columns, with its m-tile and its half of the group.
fn blocks(accs: &[Accumulator], n_tile: usize) -> impl Iterator<Item = (usize, usize, &[F32])> {
    let block = move |at: usize| (at / 2, at % 2, &accs[at / 2].registers()[8 * n_tile + at % 2 * 4..][..4]);
    (0..2 * accs.len()).map(block)
}

fn mma_3xtf32(accs: &[Accumulator], a: &Loader, b: &Loader, k: usize, in_flight: usize) {
    let (m_tiles, n_tiles) = (accs.len(), accs[0].columns() / 16);
    let n_tiles_each = n_tiles.min(in_flight / m_tiles);
    let k_tiles: Vec<usize> = (0..k / 16).collect();
    let split_a = |k_tile| (0..m_tiles).map(|m_tile| Split::new(a, k_tile, m_tile)).collect::<Vec<_>>();
    let add = |a_fragments: &[Split], k_tile: usize, n_tile: usize| {
        let b = Split::new(b, k_tile, n_tile);
        for (m_tile, half, acc) in blocks(accs, n_tile) {
            let (a, terms) = (&a_fragments[m_tile], [0.0; 4].map(F32::variable));
            for (a, b) in [(a.small, b.big), (a.big, b.small), (a.big, b.big)] {
                (0..2).for_each(|step| instruction(Float::F32, &terms, &a[step], &b[step][2 * half..][..2]));
            }
            acc.iter().zip(terms).for_each(|(&acc, term)| acc.set(acc + term));
        }
    };
    if n_tiles_each == n_tiles {
        for group in k_tiles.chunks(in_flight / (m_tiles * n_tiles)) {
            schedule_barrier(|| {
                for &k_tile in group {
                    let a_fragments = split_a(k_tile);
                    (0..n_tiles).for_each(|n_tile| add(&a_fragments, k_tile, n_tile));
                }
            });
        }
        return;
    }
    for k_tile in k_tiles {
        let a_fragments = split_a(k_tile);
        for first in (0..n_tiles).step_by(n_tiles_each) {
            schedule_barrier(|| {
                (first..n_tiles.min(first + n_tiles_each)).for_each(|n_tile| add(&a_fragments, k_tile, n_tile))
            });
        }
    }
}

/// Two k-steps of an f32 operand, which cover 16 of K, split for 3xTF32.
struct Split {
    /// The values rounded to TF32, and the remainders.
    big: [[I32; 4]; 2],
    small: [[I32; 4]; 2],
}

impl Split {
    fn new(loader: &Loader, k_tile: usize, at: usize) -> Self {
        const LOWEST_KEPT: i32 = 1 << 13;
        let words = [0, 1].map(|step| loader(2 * k_tile + step, at));
        let big = words.map(|words| words.map(|word| (word + LOWEST_KEPT / 2) & -LOWEST_KEPT));
        let small = |step: usize, at: usize| F32::from_bits(words[step][at]) - F32::from_bits(big[step][at]);
        Self { big, small: from_fn(|step| from_fn(|at| small(step, at).to_bits())) }
    }
}

fn instruction(element: Float, acc: &[F32], a: &[I32], b: &[I32]) {
    let (k, name) = (Fragments::STEP_BYTES / element.bytes(), element.operand_name());
    let (acc, a, b) = (list(acc), list(a), list(b));
    emit!("mma.sync.aligned.m16n8k{k}.row.col.f32.{name}.{name}.f32 {acc}, {a}, {b}, {acc};");
}
