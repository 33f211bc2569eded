//! Register fragments of matrices, in the layouts that `wgmma` and `mma.sync` share.

use crate::{F32, Float, I32, Pred, Register, e4m3, warp};

/// The position of an element of an [`Accumulator`], relative to [`Accumulator::origin`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    /// Which of the thread's two rows, which lie [`Cell::HALVES_APART`].
    pub half: usize,
    pub column: usize,
}

impl Cell {
    pub const HALVES_APART: usize = 8;

    /// Those of an accumulator of `columns`, in the order of its registers.
    pub fn all(columns: usize) -> impl Iterator<Item = Self> {
        (0..columns / 2).map(|index| Self { half: index / 2 % 2, column: index / 4 * 8 + index % 2 })
    }

    /// Its place among [`Accumulator::registers`].
    pub fn index(self) -> usize {
        self.column / 8 * 4 + self.half * 2 + self.column % 2
    }
}

/// A warp's 16 rows of f32. Each thread holds two rows, and in each two adjacent columns out of every 8.
#[derive(Clone)]
pub struct Accumulator(pub(crate) Vec<F32>);

impl Accumulator {
    pub const ROWS: usize = 16;

    /// Uninitialized.
    pub fn new(columns: usize) -> Self {
        assert!(columns.is_multiple_of(8), "expected an accumulator of a multiple of 8 columns, got {columns}");
        Self((0..columns / 2).map(|_| F32::unset()).collect())
    }

    pub fn columns(&self) -> usize {
        2 * self.0.len()
    }

    /// A view of `count` columns from `first`. Both are multiples of 8.
    pub fn part(&self, first: usize, count: usize) -> Self {
        Self(self.0[first / 2..][..count / 2].to_vec())
    }

    /// The row and the column of this thread's first element.
    pub fn origin() -> [I32; 2] {
        let lane = warp::lane();
        [lane / 4, lane % 4 * 2]
    }

    /// Reduces over the quad: the four threads that share a row.
    pub fn quad_reduce(value: F32, combine: fn(F32, F32) -> F32) -> F32 {
        warp::reduce(value, 4, combine)
    }

    /// This thread's elements. Each consecutive two are neighbours in a row.
    pub fn registers(&self) -> &[F32] {
        &self.0
    }

    pub fn cells(&self) -> impl Iterator<Item = (Cell, F32)> + '_ {
        Cell::all(2 * self.0.len()).zip(self.0.iter().copied())
    }

    pub fn at(&self, cell: Cell) -> F32 {
        self.0[cell.index()]
    }

    /// This thread's elements of one of its rows.
    pub fn row(&self, half: usize) -> impl Iterator<Item = F32> + '_ {
        self.cells().filter(move |(cell, _)| cell.half == half).map(|(_, value)| value)
    }

    /// The same after an MMA with an FP8 tile that was not transposed: of every 16 columns, the four from twice
    /// the [origin](Self::origin)'s.
    pub fn row_in_fours(&self, half: usize) -> impl Iterator<Item = F32> + '_ {
        let columns = (0..self.columns()).step_by(16).flat_map(|first| [0, 8, 1, 9].map(|column| first + column));
        columns.map(move |column| self.at(Cell { half, column }))
    }

    pub fn update(&self, mut change: impl FnMut(Cell, F32) -> F32) {
        self.cells().for_each(|(cell, value)| value.set(change(cell, value)));
    }

    pub fn clear(&self) {
        self.update(|_, _| 0.0.into());
    }
}

/// A warp's 16 rows as an A operand: four registers for each k-step, which is 32 bytes of every row.
#[derive(Clone)]
pub struct Fragments {
    pub(crate) element: Float,
    pub(crate) steps: Vec<[I32; 4]>,
}

impl Fragments {
    pub(crate) const STEP_BYTES: usize = 32;

    /// Uninitialized.
    pub fn new(element: Float, columns: usize) -> Self {
        assert!(columns.is_multiple_of(16), "expected fragments of a multiple of 16 columns, got {columns}");
        let steps = columns * element.bytes() / Self::STEP_BYTES;
        Self { element, steps: (0..steps).map(|_| [(); 4].map(|()| I32::unset())).collect() }
    }

    /// New fragments, [rounded from](Self::round_from) `source`.
    pub fn rounded(element: Float, source: &Accumulator, change: impl Fn(Cell, F32) -> F32) -> Self {
        let fragments = Self::new(element, source.columns());
        fragments.round_from(source, change);
        fragments
    }

    pub(crate) fn columns(&self) -> usize {
        self.steps.len() * Self::STEP_BYTES / self.element.bytes()
    }

    /// This thread's 16-bit elements, in the order of [`Accumulator::registers`].
    pub fn values(&self) -> Vec<F32> {
        self.steps.as_flattened().iter().flat_map(|&pair| self.element.unpack(pair)).collect()
    }

    /// This thread's part of each of its two row sums. The elements have 16 bits.
    pub fn row_sums(&self) -> [F32; 2] {
        [0, 1].map(|half| {
            let pairs = self.steps.as_flattened().iter().skip(half).step_by(2).map(|&pair| self.element.unpack(pair));
            let sums = pairs.reduce(|sums, pair| vec![sums[0] + pair[0], sums[1] + pair[1]]);
            sums.map_or(0.0.into(), |sums| sums[0] + sums[1])
        })
    }

    /// For each row, whether any of this thread's 16-bit elements, which must not be negative, is NaN or above the
    /// row's limit. Hopper only, where one instruction compares four.
    pub fn exceed(&self, limits: [F32; 2]) -> [Pred; 2] {
        let Float::Half(half) = self.element else { panic!("expected 16-bit fragments, got {:?}", self.element) };
        let larger = |one: I32, other: &I32| I32::compute("max.u16x2", format_args!("{one}, {other}"));
        [0, 1].map(|row| {
            let limits = half.pack([limits[row]; 2]);
            self.steps.as_flattened().iter().skip(row).step_by(2).fold(limits, larger).ne(limits)
        })
    }

    /// Converts `change` of each element of `source` to an A operand. No value moves between threads, so in f32 a
    /// k-step has its even columns first, and in FP8 each 16 columns are in the order 0, 1, 8, 9, 2, 3, 10, 11 and so
    /// on. B's rows must be read in the same order.
    pub fn round_from(&self, source: &Accumulator, change: impl Fn(Cell, F32) -> F32) {
        assert_eq!(self.columns(), source.columns(), "expected as many columns in the fragments as in their source");
        let cells: Vec<_> = source.cells().collect();
        let changed = |index: usize| change(cells[index].0, cells[index].1);
        for (index, register) in self.steps.iter().flatten().enumerate() {
            register.set(match self.element {
                Float::Half(half) => half.pack([2 * index, 2 * index + 1].map(changed)),
                Float::F32 => changed(index / 4 * 4 + [0, 2, 1, 3][index % 4]).to_bits(),
                Float::E4m3 => e4m3::pack(fp8_sources(index).map(changed)),
            });
        }
    }

    /// For FP8, the same with a `pack` of the caller's. It is given four elements of a row.
    pub fn pack_from(&self, source: &Accumulator, pack: impl Fn([F32; 4]) -> I32) {
        assert_eq!((self.element, self.columns()), (Float::E4m3, source.columns()), "expected matching FP8 fragments");
        for (index, register) in self.steps.iter().flatten().enumerate() {
            register.set(pack(fp8_sources(index).map(|at| source.0[at])));
        }
    }
}

/// The registers of an accumulator that go into one of FP8 fragments.
fn fp8_sources(register: usize) -> [usize; 4] {
    [0, 1, 4, 5].map(|at| register / 2 * 8 + register % 2 * 2 + at)
}
