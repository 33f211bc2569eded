//! The GEMM's epilogue: its programs on the accumulators and on captured tensors, and stores straight from registers.
//!
//! A captured vector is loaded before the mainloop, and arrives during it. A captured matrix comes after it: by TMA
//! through the [staging buffers](super::staging), or else by the threads' own loads.

use undivided_core::matmul::{self, Captured};
use undivided_ptx::launch::{Argument, TensorMap};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, Fragments, I32, I64, Parameter, Pointer, Pred, parameters, warp, when,
};

use super::Coord;
use crate::kernels::helpers::{TensorArguments, TensorParameters};

/// Columns whose captured elements a thread loads together, before it stores their results.
const LOADED_COLUMNS: usize = 32;

parameters! {
    pub struct OutputArguments => OutputParameters {
        /// (batch, batch, rows, columns).
        tensor: TensorArguments,
        /// In bytes.
        split_stride: i64,
        rows: i32,
        columns: i32,
    }
}

/// How a captured tensor reaches the threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// It is the same in each of the kernel's columns.
    ByRow,
    /// It is the same in each of the kernel's rows.
    ByColumn,
    Elements,
    /// Its rows consist of aligned runs of adjacent elements, as long as the kernel's loads are.
    Aligned,
    Tma,
    /// The gate of a dual GEMM: the second half of the accumulators. Its argument is the map of its weight.
    Accumulator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Capture {
    pub element: Float,
    pub access: Access,
}

/// What is done to an accumulator before it is rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    pub formula: matmul::Epilogue<Capture>,
    /// The type of the second result, if there is one.
    pub second: Option<Float>,
}

/// A (batch, batch, rows, columns) that the epilogue reads or writes.
#[derive(Clone, Copy)]
pub enum Source<Tensor, Map> {
    Tensor(Tensor),
    Map(Map),
}

/// The arguments that follow a kernel's fixed ones: one for each captured tensor, and for each further result.
#[derive(Clone, Copy)]
pub struct Sources<Tensor, Map> {
    pub captured: matmul::Epilogue<Source<Tensor, Map>>,
    pub further: [Option<Source<Tensor, Map>>; 2],
}

pub type EpilogueArguments = Sources<TensorArguments, TensorMap>;
pub type EpilogueParameters = Sources<TensorParameters, <TensorMap as Parameter>::InKernel>;

impl<Tensor: Copy, Map: Copy> Source<Tensor, Map> {
    pub fn tensor(self) -> Tensor {
        if let Self::Tensor(tensor) = self { tensor } else { panic!("expected a tensor, got a tensor map") }
    }

    pub fn map(self) -> Option<Map> {
        if let Self::Map(map) = self { Some(map) } else { None }
    }
}

impl<Tensor: Copy, Map: Copy> Sources<Tensor, Map> {
    pub fn all(&self) -> impl Iterator<Item = Source<Tensor, Map>> {
        self.captured.iter().map(|(_, &source)| source).chain(self.further.into_iter().flatten())
    }

    pub fn of(&self, which: Captured) -> Source<Tensor, Map> {
        self.captured[which].expect("each captured tensor has an argument")
    }
}

impl EpilogueArguments {
    pub fn to_arguments(self) -> Vec<Argument> {
        let mut arguments = Vec::new();
        self.all().for_each(|source| match source {
            Source::Tensor(tensor) => tensor.push(&mut arguments),
            Source::Map(map) => map.push(&mut arguments),
        });
        arguments
    }
}

impl Coord {
    pub fn within(self, tensor: &TensorParameters) -> Pointer {
        tensor.at(&[self.batch[0], self.batch[1], self.row, self.column])
    }
}

impl Epilogue {
    /// A part of the kernel's name.
    pub fn suffix(self) -> String {
        format!("{}{}", self.formula, if self.second.is_some() { "_two" } else { "" })
    }

    /// Whether the kernel is a dual GEMM, which multiplies A by two weights.
    pub fn is_dual(self) -> bool {
        self.formula[Captured::Gate].is_some_and(|gate| gate.access == Access::Accumulator)
    }

    /// The types of the results after the first. Beside a second result, a dual GEMM stores its gate as a third.
    pub fn further(self) -> [Option<Float>; 2] {
        [self.second, self.second.filter(|_| self.is_dual())]
    }

    pub fn results(self) -> usize {
        1 + self.further().iter().flatten().count()
    }

    /// The captured tensors with one of these `accesses`.
    pub fn with_access(self, accesses: &[Access]) -> Vec<Captured> {
        self.formula.iter().filter(|(_, it)| accesses.contains(&it.access)).map(|(which, _)| which).collect()
    }

    /// Whether it does more than add or multiply by vectors.
    pub fn is_heavy(self) -> bool {
        let is_matrix = |capture: &Capture| !matches!(capture.access, Access::ByRow | Access::ByColumn);
        self.formula.activation.is_some() || self.second.is_some() || self.formula.iter().any(|(_, it)| is_matrix(it))
    }

    /// Declares the kernel's [`EpilogueArguments`]. With `tma`, that stores the results.
    pub fn declare(self, tma: bool) -> EpilogueParameters {
        let declare = |name: &str, tma: bool| match tma {
            true => Source::Map(TensorMap::declare(&format!("_{name}"))),
            false => Source::Tensor(TensorArguments::declare(&format!("_{name}"))),
        };
        let has_map = |capture: &Capture| matches!(capture.access, Access::Tma | Access::Accumulator);
        let captured = self.formula.map(|which, capture| declare(which.name(), has_map(capture)));
        let further = [0, 1].map(|at| self.further()[at].map(|_| declare(["second", "third"][at], tma)));
        Sources { captured, further }
    }

    /// One element of a `result`, counted from 0.
    pub fn apply(self, result: usize, acc: F32, captured: impl Fn(Captured) -> F32) -> F32 {
        let inputs = Captured::ALL.map(|which| if self.formula[which].is_some() { captured(which) } else { acc });
        match self.formula.programs().get(result) {
            Some(&program) => undivided_expr::ptx::apply(program, &[&[acc], &inputs[..]].concat()),
            None => captured(Captured::Gate),
        }
    }

    /// A warp starts to load the vectors for its m-tiles, which start at `origins` and have so many `columns`.
    /// `extents` are the kernel's M and N.
    pub fn prepare<'a>(
        self,
        parameters: &'a EpilogueParameters,
        extents: [I32; 2],
        origins: Vec<Coord>,
        columns: usize,
    ) -> TileEpilogue<'a> {
        let vectors = self.formula.map(|which, &Capture { element, access }| {
            let load = |at: Coord, exists: Pred| {
                at.within(&parameters.of(which).tensor()).load_bits_if(exists, element.bytes())
            };
            let of_row = |at: Coord| load(Coord { column: 0.into(), ..at }, at.row.lt(extents[0]));
            let of_column = |at: Coord| load(Coord { row: 0.into(), ..at }, at.column.lt(extents[1]));
            match access {
                Access::ByRow => {
                    let own = |origin: &Coord| {
                        [0, Cell::HALVES_APART].map(|it| origin.offset(Accumulator::origin()[0] + it, 0))
                    };
                    origins.iter().flat_map(own).map(of_row).collect()
                }
                Access::ByColumn => (0..columns)
                    .step_by(warp::LANES)
                    .map(|at| of_column(origins[0].offset(0, warp::lane() + at)))
                    .collect(),
                _ => Vec::new(),
            }
        });
        TileEpilogue { epilogue: self, parameters, extents, origins, vectors, gates: Vec::new() }
    }
}

/// An [`Epilogue`] for one warp's part of one tile.
pub struct TileEpilogue<'a> {
    epilogue: Epilogue,
    parameters: &'a EpilogueParameters,
    extents: [I32; 2],
    origins: Vec<Coord>,
    /// The bits of a column in each lane, or of each of a thread's rows.
    vectors: matmul::Epilogue<Vec<I32>>,
    /// For [`Access::Accumulator`], of each m-tile.
    gates: Vec<Accumulator>,
}

/// A thread's two rows of a tensor, from its first column in an m-tile.
struct Rows {
    starts: [Pointer; 2],
    column_stride: I64,
    has_row: [Pred; 2],
    columns_left: I32,
}

impl Rows {
    fn exists(&self, Cell { half, column }: Cell) -> Pred {
        self.has_row[half] & self.columns_left.gt(column)
    }

    fn at(&self, Cell { half, column }: Cell, element: Float, is_dense: bool) -> Pointer {
        let start = self.starts[half];
        if is_dense { start.index(column, element.bytes()) } else { start + self.column_stride * column as i64 }
    }
}

impl TileEpilogue<'_> {
    pub fn with_gates(self, gates: Vec<Accumulator>) -> Self {
        Self { gates, ..self }
    }

    fn rows(&self, tensor: &TensorParameters, m_tile: usize) -> Rows {
        let [own_row, own_column] = Accumulator::origin();
        let own = self.origins[m_tile].offset(own_row, own_column);
        let start = own.within(tensor);
        Rows {
            starts: [start, start + tensor.strides[2] * Cell::HALVES_APART as i64],
            column_stride: tensor.strides[3],
            has_row: [0, Cell::HALVES_APART].map(|below| (own.row + below).lt(self.extents[0])),
            columns_left: self.extents[1] - own.column,
        }
    }

    /// The epilogue of `part`, an m-tile's columns from `first`: a function of the result's index, a cell and its
    /// accumulator. `staged` gives a thread's elements of a tensor that came by TMA.
    pub fn of_part<Staged: Fn(Captured) -> Vec<F32>>(
        &self,
        m_tile: usize,
        first: usize,
        part: &Accumulator,
        staged: Staged,
    ) -> impl Fn(usize, Cell, F32) -> F32 + use<Staged> {
        let cells = || part.cells().map(|(cell, _)| Cell { column: first + cell.column, ..cell });
        let values = self.epilogue.formula.map(|which, &Capture { element, access }| -> Vec<F32> {
            let vector = self.vectors[which].as_deref().unwrap_or_default();
            let rows = || self.rows(&self.parameters.of(which).tensor(), m_tile);
            match access {
                Access::ByRow => {
                    let own = [0, 1].map(|half| element.decode(vector[2 * m_tile + half]));
                    cells().map(|cell| own[cell.half]).collect()
                }
                Access::ByColumn => {
                    let fetch = |Cell { column, .. }| {
                        let lane = Accumulator::origin()[1] + column % warp::LANES;
                        warp::shuffle(element.decode(vector[column / warp::LANES]), lane)
                    };
                    let upper: Vec<_> = cells().filter(|cell| cell.half == 0).map(fetch).collect();
                    upper.chunks(2).flat_map(|pair| pair.repeat(2)).collect()
                }
                Access::Elements => {
                    let rows = rows();
                    let load = |cell| rows.at(cell, element, false).load_bits_if(rows.exists(cell), element.bytes());
                    cells().map(|cell| element.decode(load(cell))).collect()
                }
                Access::Aligned => {
                    let (rows, bytes) = (rows(), 2 * element.bytes());
                    let load = |cell| rows.at(cell, element, true).load_words_if(rows.exists(cell), bytes, 0);
                    cells().step_by(2).flat_map(load).flat_map(|word| element.unpack(word)).collect()
                }
                Access::Tma => staged(which),
                Access::Accumulator if element == Float::F32 => {
                    self.gates[m_tile].part(first, part.columns()).registers().to_vec()
                }
                // Rounded, as the backward pass will see it.
                Access::Accumulator => {
                    Fragments::rounded(element, &self.gates[m_tile].part(first, part.columns()), |_, acc| acc).values()
                }
            }
        });
        let epilogue = self.epilogue;
        move |result, cell, acc| {
            epilogue.apply(result, acc, |which| values[which].as_ref().map_or(acc, |it| it[cell.index()]))
        }
    }
}

/// Stores from the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DirectStore {
    pub element: Float,
    /// Whether the results' rows consist of aligned pairs of adjacent elements.
    pub paired: bool,
}

impl DirectStore {
    /// A warp applies the epilogue, and stores the `accs` of all its m-tiles.
    pub fn store(self, output: &OutputParameters, split: I32, accs: &[Accumulator], tile_epilogue: &TileEpilogue) {
        let TileEpilogue { epilogue, parameters, .. } = tile_epilogue;
        let address = output.tensor.address.strided(&[split], &[output.split_stride]);
        let further = parameters.further.into_iter().zip(epilogue.further());
        let further = further.filter_map(|(it, element)| it.map(Source::tensor).zip(element));
        let results: Vec<_> =
            [(TensorParameters { address, ..output.tensor }, self.element)].into_iter().chain(further).collect();
        let loads = !epilogue.with_access(&[Access::Elements, Access::Aligned, Access::Accumulator]).is_empty();
        let width = if loads { LOADED_COLUMNS } else { 8 };
        for (m_tile, accs) in accs.iter().enumerate() {
            let targets: Vec<_> =
                results.iter().map(|(tensor, element)| (tile_epilogue.rows(tensor, m_tile), *element)).collect();
            for first in (0..accs.columns()).step_by(width) {
                let part = accs.part(first, width.min(accs.columns() - first));
                let value = tile_epilogue.of_part(m_tile, first, &part, |_| unreachable!("nothing is staged"));
                for (cell, _) in part.cells().step_by(2) {
                    for (result, (rows, element)) in targets.iter().enumerate() {
                        let pair = [cell, Cell { column: cell.column + 1, ..cell }];
                        let pair = pair.map(|cell| value(result, cell, part.at(cell)));
                        self.store_pair(rows, *element, Cell { column: first + cell.column, ..cell }, pair);
                    }
                }
            }
        }
    }

    fn store_pair(self, rows: &Rows, element: Float, cell: Cell, pair: [F32; 2]) {
        if self.paired {
            let place = rows.at(cell, element, true);
            return when(rows.exists(cell), || place.store_floats(element, &pair));
        }
        for (value, column) in pair.into_iter().zip(cell.column..) {
            let cell = Cell { column, ..cell };
            let place = rows.at(cell, element, false);
            when(rows.exists(cell), || place.store_float(element, value));
        }
    }
}
