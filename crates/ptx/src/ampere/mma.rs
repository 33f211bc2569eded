//! A warp's products (`mma.sync`), on strips of 16 rows. Strips that are multiplied together share their loads.
//!
//! Tensor cores keep only 11 bits of an f32 operand, and cut their sums off instead of rounding them. So an f32
//! operand is split into a coarse part and the rest, three products give the sum of 16 terms, and that is added to
//! the whole by ordinary arithmetic.

use std::array::from_fn;

use crate::control::schedule_barrier;
use crate::module::emit;
use crate::value::list;
use crate::{Accumulator, Cell, F32, Float, Fragments, I32, Register, SharedPointer, SharedTile, TileShape, warp};

/// Columns of a tile in shared memory, or their transpose.
#[derive(Clone, Copy)]
pub struct Operand {
    tile: SharedTile,
    /// The pairs of chunks before its first column.
    skipped: I32,
    /// From each of its runs of 16 columns to the next, in such runs.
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
    /// `count` of a tile's columns from `first`. Both are multiples of 16. Unless `first` is a constant, it is a
    /// multiple of `count`, which is a power of 2.
    pub fn columns(tile: SharedTile, first: impl Into<I32>, count: usize) -> Self {
        let skipped = first.into() / (Fragments::STEP_BYTES / tile.shape.element.bytes());
        assert!(skipped.constant().is_some() || count.is_power_of_two(), "{count} columns from a varying place");
        Self { skipped, ..SharedTile { shape: TileShape { columns: count, ..tile.shape }, ..tile }.into() }
    }

    /// The runs of 16 columns that `taker` gets if they are dealt to `takers`, a power of 2, in turn.
    pub fn dealt(tile: SharedTile, taker: I32, takers: usize) -> Self {
        let columns = tile.shape.columns;
        assert!(takers.is_power_of_two() && columns.is_multiple_of(16 * takers), "{columns} columns for {takers}");
        Self {
            stride: takers,
            skipped: Self::columns(tile, taker * 16, 16).skipped,
            ..Self::columns(tile, 0, columns / takers)
        }
    }

    /// [`SharedTile::places`], from its first column and `byte` into each chunk.
    pub(super) fn places(self, row: I32, chunk: I32, byte: I32) -> impl Fn(usize, usize) -> SharedPointer {
        let known = self.skipped.constant().unwrap_or(0);
        let tile = SharedTile { address: self.tile.address + byte, ..self.tile };
        let place = tile.places(row, (self.skipped - known) * 2 + chunk);
        let in_run = 16 * tile.shape.element.bytes() / Fragments::STEP_BYTES;
        move |rows, pairs| place(rows, known as usize + pairs / in_run * in_run * self.stride + pairs % in_run)
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Says that its rows, in f32, lie where [`Self::interleaved_row`] puts them. They are then read in their own order.
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// In each eight rows, the first four take the even places.
    pub fn interleaved_row(row: I32) -> I32 {
        (row & -8) + row % 4 * 2 + row / 4 % 2
    }

    /// Its rows and its columns.
    fn extents(self) -> [usize; 2] {
        let TileShape { rows, columns, .. } = self.tile.shape;
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// Loads a step of a strip, or of 16 columns on the right. The depth runs down the tile or along its rows.
    fn loader(self, depth_is_rows: bool) -> Loader<'static> {
        let lane = warp::lane();
        if depth_is_rows && self.tile.shape.element == Float::F32 {
            // No instruction transposes words. Even rows come first, as in `Fragments::round_from`.
            assert!(self.interleaved || !self.transposed, "f32 is transposed on the left only if it is interleaved");
            let [column, row] = Accumulator::origin();
            let places = [0, 1].map(|odd| self.places(row + odd, column / 4, column % 4 * 4));
            let order = if self.transposed { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
            return Box::new(move |step, at| order.map(|index| places[index % 2](8 * step, 2 * at + index / 2).load()));
        }
        // Each eight lanes point at one of four matrices. Either way, the second lies below the operand's first.
        let (row, chunk) =
            if self.transposed { (lane % 8 + lane / 16 * 8, lane / 8 % 2) } else { (lane % 16, lane / 16) };
        let place = self.places(row, chunk, 0.into());
        Box::new(move |step, at| {
            let (order, place) =
                if depth_is_rows { (".trans", place(16 * step, at)) } else { ("", place(16 * at, step)) };
            let registers = from_fn(|_| I32::unset());
            emit!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {}, {place};", list(&registers));
            registers
        })
    }
}

/// From a step, and a strip or a run of 16 columns, to the thread's share.
type Loader<'a> = Box<dyn Fn(usize, usize) -> [I32; 4] + 'a>;

/// The left operand of a product: 16 rows for each sum.
#[derive(Clone, Copy)]
pub enum OperandA<'a> {
    Registers(&'a [Fragments]),
    Shared(Operand),
    /// Fragments that [`store`](super::store) has written.
    Stored(Operand),
    /// Gives the 32 bits of a row that start at a byte.
    Words(&'a dyn Fn(I32, I32) -> I32),
}

impl<'a> OperandA<'a> {
    fn loader(self, strips: usize, depth: usize) -> Loader<'a> {
        match self {
            Self::Registers(fragments) => {
                assert_eq!([fragments.len(), fragments[0].columns()], [strips, depth], "a left operand's extents");
                Box::new(|step, strip| fragments[strip].steps[step])
            }
            Self::Shared(operand) | Self::Stored(operand) => {
                assert_eq!(operand.extents(), [strips * Accumulator::ROWS, depth], "a left operand's extents");
                operand.loader(operand.transposed)
            }
            Self::Words(word) => {
                let [row, column] = Accumulator::origin();
                let byte = column * 2;
                Box::new(move |step, strip| {
                    from_fn(|index| {
                        let below = strip * Accumulator::ROWS + index % 2 * Cell::HALVES_APART;
                        word(row + below, byte + (step * Fragments::STEP_BYTES + index / 2 * TileShape::CHUNK_BYTES))
                    })
                })
            }
        }
    }
}

/// `sums += left × right`. In f32, `right` is transposed or interleaved unless `left` is fragments.
///
/// In f32, `at_once` products of 16 × 16 × 16 are under way together, and at least one for each strip. They don't
/// wait for each other, so without a limit the assembler starts them until it spills.
pub fn mma_accumulate(sums: &[Accumulator], left: OperandA, right: Operand, at_once: usize) {
    let (element, [depth, columns]) = (right.tile.shape.element, right.extents());
    assert_eq!(sums[0].columns(), columns, "the columns of a sum and of its right operand");
    let orders_agree = element != Float::F32
        || (right.transposed || right.interleaved) != matches!(left, OperandA::Registers(_) | OperandA::Stored(_));
    assert!(orders_agree, "the f32 operands of a product have their steps in different orders");
    let (left, right) = (left.loader(sums.len(), depth), right.loader(!right.transposed));
    if element == Float::F32 {
        return multiply_add_singles(sums, &left, &right, depth, at_once.max(sums.len()));
    }
    for step in 0..depth / 16 {
        let lefts: Vec<_> = (0..sums.len()).map(|strip| left(step, strip)).collect();
        for run in 0..columns / 16 {
            let right = right(step, run);
            for (strip, half, sum) in blocks(sums, run) {
                instruction(element, sum, &lefts[strip], &right[2 * half..][..2]);
            }
        }
    }
}

/// The sums of a run of 16 columns, as one instruction takes them: with their strip, and their half of the run.
fn blocks(sums: &[Accumulator], run: usize) -> impl Iterator<Item = (usize, usize, &[F32])> {
    let block = move |at: usize| (at / 2, at % 2, &sums[at / 2].registers()[8 * run + at % 2 * 4..][..4]);
    (0..2 * sums.len()).map(block)
}

fn multiply_add_singles(sums: &[Accumulator], left: &Loader, right: &Loader, depth: usize, at_once: usize) {
    let (strips, runs) = (sums.len(), sums[0].columns() / 16);
    let runs_each = runs.min(at_once / strips);
    let stretches: Vec<usize> = (0..depth / 16).collect();
    let split_left = |stretch| (0..strips).map(|strip| Split::new(left, stretch, strip)).collect::<Vec<_>>();
    let add = |lefts: &[Split], stretch: usize, run: usize| {
        let right = Split::new(right, stretch, run);
        for (strip, half, sum) in blocks(sums, run) {
            let (left, terms) = (&lefts[strip], [0.0; 4].map(F32::variable));
            for (left, right) in [(left.rest, right.coarse), (left.coarse, right.rest), (left.coarse, right.coarse)] {
                (0..2).for_each(|step| instruction(Float::F32, &terms, &left[step], &right[step][2 * half..][..2]));
            }
            sum.iter().zip(terms).for_each(|(&sum, term)| sum.set(sum + term));
        }
    };
    if runs_each == runs {
        for group in stretches.chunks(at_once / (strips * runs)) {
            schedule_barrier(|| {
                for &stretch in group {
                    let lefts = split_left(stretch);
                    (0..runs).for_each(|run| add(&lefts, stretch, run));
                }
            });
        }
        return;
    }
    for stretch in stretches {
        let lefts = split_left(stretch);
        for first in (0..runs).step_by(runs_each) {
            schedule_barrier(|| (first..runs.min(first + runs_each)).for_each(|run| add(&lefts, stretch, run)));
        }
    }
}

/// The two steps of an f32 operand that cover a stretch of 16 of its depth.
struct Split {
    /// The nearest values that tensor cores take whole, and what those lack.
    coarse: [[I32; 4]; 2],
    rest: [[I32; 4]; 2],
}

impl Split {
    fn new(loader: &Loader, stretch: usize, at: usize) -> Self {
        const LOWEST_KEPT: i32 = 1 << 13;
        let words = [0, 1].map(|step| loader(2 * stretch + step, at));
        let coarse = words.map(|words| words.map(|word| (word + LOWEST_KEPT / 2) & -LOWEST_KEPT));
        let rest = |step: usize, at: usize| F32::from_bits(words[step][at]) - F32::from_bits(coarse[step][at]);
        Self { coarse, rest: from_fn(|step| from_fn(|at| rest(step, at).to_bits())) }
    }
}

fn instruction(element: Float, sum: &[F32], left: &[I32], right: &[I32]) {
    let (depth, name) = (Fragments::STEP_BYTES / element.bytes(), element.operand_name());
    let (sum, left, right) = (list(sum), list(left), list(right));
    emit!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 {sum}, {left}, {right}, {sum};");
}
