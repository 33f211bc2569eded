//! The GEMM's epilogue: bias and activation, and stores straight from the accumulator registers.

use undivided_core::matmul::Activation;
use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, F32, Float, I32, Pointer, parameters, warp, when};

use super::Coord;

parameters! {
    pub struct OutputArguments => OutputParameters {
        /// Of a (batch, batch, rows, columns).
        address: Address,
        /// In bytes, like the other strides.
        strides: [i64; 4],
        split_stride: i64,
        rows: i32,
        columns: i32,
        bias: Address,
        bias_stride: i64,
    }
}

impl OutputParameters {
    pub fn at(&self, Coord { batch, row, column }: Coord) -> Pointer {
        self.address.strided(&[batch[0], batch[1], row, column], &self.strides)
    }

    /// The bits of a column's bias. Beyond N they are 0.
    pub fn bias_bits(&self, bias: Float, column: I32) -> I32 {
        self.bias.strided(&[column], &[self.bias_stride]).load_bits_if(column.lt(self.columns), bias.bytes())
    }
}

/// What is done to an accumulator before it is rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    pub bias: Option<Float>,
    pub activation: Option<Activation>,
}

impl Epilogue {
    /// A part of the kernel's name.
    pub fn suffix(self) -> String {
        let activation = self.activation.map(|activation| format!("_{activation}"));
        format!("{}{}", if self.bias.is_some() { "_bias" } else { "" }, activation.unwrap_or_default())
    }

    pub fn apply(self, acc: F32, bias: Option<F32>) -> F32 {
        let acc = bias.map_or(acc, |bias| acc + bias);
        self.activation.map_or(acc, |activation| undivided_expr::ptx::apply(activation.program(), &[acc]))
    }

    /// A warp starts to load the biases of `count` columns from `first`. They arrive during the mainloop.
    pub fn prepare(self, output: &OutputParameters, first: I32, count: usize) -> TileEpilogue {
        let lanes =
            |bias| (0..count).step_by(warp::LANES).map(move |at| output.bias_bits(bias, first + warp::lane() + at));
        TileEpilogue { epilogue: self, biases: self.bias.into_iter().flat_map(lanes).collect(), transposed: false }
    }

    /// Likewise for transposed accumulators, whose m-tiles start at the result's columns `firsts`.
    pub fn prepare_transposed(self, output: &OutputParameters, firsts: impl Iterator<Item = I32>) -> TileEpilogue {
        let own = firsts.flat_map(|first| [0, Cell::HALVES_APART].map(|half| first + Accumulator::origin()[0] + half));
        let biases = own.filter_map(|column| self.bias.map(|bias| output.bias_bits(bias, column))).collect();
        TileEpilogue { epilogue: self, biases, transposed: true }
    }
}

/// An [`Epilogue`] with one tile's biases: a column in each lane, or if transposed, one for each of a thread's rows.
pub struct TileEpilogue {
    epilogue: Epilogue,
    biases: Vec<I32>,
    transposed: bool,
}

impl TileEpilogue {
    /// The epilogue of the cells of `count` columns from `first`. The m-tile matters only if transposed.
    pub fn of_part(&self, m_tile: usize, first: usize, count: usize) -> impl Fn(Cell, F32) -> F32 + use<> {
        let (epilogue, transposed, [_, own]) = (self.epilogue, self.transposed, Accumulator::origin());
        let fetch = |column: usize| {
            let bits = |bias: Float| bias.decode(self.biases[column / warp::LANES]);
            epilogue.bias.filter(|_| column % 8 < 2).map(|bias| warp::shuffle(bits(bias), own + column % warp::LANES))
        };
        let biases: Vec<_> = match transposed {
            true => (0..2).map(|half| epilogue.bias.map(|bias| bias.decode(self.biases[2 * m_tile + half]))).collect(),
            false => (first..first + count).map(fetch).collect(),
        };
        move |cell, acc| epilogue.apply(acc, biases[if transposed { cell.half } else { cell.column }])
    }
}

/// Stores from the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DirectStore {
    pub element: Float,
    /// Whether the rows consist of aligned pairs of adjacent elements.
    pub paired: bool,
}

impl DirectStore {
    /// A warp applies the epilogue, and stores the `accs` that start at `origin`.
    pub fn store(
        self,
        output: &OutputParameters,
        origin: Coord,
        split: I32,
        accs: &Accumulator,
        tile_epilogue: &TileEpilogue,
    ) {
        let [own_row, own_column] = Accumulator::origin();
        let (own, OutputParameters { rows, columns, .. }) = (origin.offset(own_row, own_column), *output);
        let start = output.at(own).strided(&[split], &[output.split_stride]);
        let starts = [start, start + output.strides[2] * Cell::HALVES_APART as i64];
        let (has_row, columns_left) =
            ([0, Cell::HALVES_APART].map(|below| (own.row + below).lt(rows)), columns - own.column);
        for column in (0..accs.columns()).step_by(8) {
            let (part, epilogue) = (accs.part(column, 8), tile_epilogue.of_part(0, column, 8));
            for half in 0..2 {
                let pair = [0, 1].map(|column| Cell { half, column }).map(|cell| epilogue(cell, part.at(cell)));
                let exists = |column: usize| has_row[half] & columns_left.gt(column);
                if self.paired {
                    let place = starts[half].index(column, self.element.bytes());
                    when(exists(column), || match self.element {
                        Float::Half(half) => place.store(half.pack(pair)),
                        Float::F32 => place.store_vector(&pair),
                    });
                    continue;
                }
                for (value, column) in pair.into_iter().zip(column..) {
                    let place = starts[half] + output.strides[3] * column as i64;
                    when(exists(column), || place.store_float(self.element, value));
                }
            }
        }
    }
}
