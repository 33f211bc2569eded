//! Which elements of a row a thread takes, and their loads and stores.

use undivided_core::rowwise::Operation;
use undivided_ptx::hopper::cluster;
use undivided_ptx::{F32, Float, Half, I32, I64, Pointer, Pred, for_range, grid, when};

use super::{Access, Config, OUT, Parameters, STATS_BYTES, Stage};
use crate::kernels::helpers::VECTOR_BYTES;

pub struct Span<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    /// Its index among the thread block's spans.
    pub local: I32,
    /// This thread's index among those that share it.
    pub thread: I32,
    /// Its index among the row's spans.
    pub part: I32,
    /// False beyond the last row, where a span has that row's address and no elements.
    pub exists: Pred,
    row: I64,
    /// Its first element in each tensor.
    pub starts: [Pointer; 3],
    length: I32,
    /// Elements before the first whole load.
    head: I32,
    /// Whole loads.
    count: I32,
}

struct Load {
    exists: Pred,
    /// The thread's first address in each tensor, and this load's distance from there in columns.
    place: ([Pointer; 3], usize),
    /// Pairs of both inputs. Out of bounds they are the reduction's identity.
    elements: Vec<[F32; 2]>,
}

pub struct Chunk(Vec<Load>);

impl Chunk {
    pub fn elements(&mut self) -> impl Iterator<Item = &mut [F32; 2]> {
        self.0.iter_mut().flat_map(|load| &mut load.elements)
    }
}

impl<'a> Span<'a> {
    pub fn new(config: &'a Config, parameters: &'a Parameters) -> Self {
        let (local, thread) = match config.access {
            Access::Transposed => (grid::thread() % config.rows, grid::thread() / config.rows),
            _ if config.rows == 1 => (0.into(), grid::thread()),
            _ => (grid::thread() / config.threads, grid::thread() % config.threads),
        };
        let has_parts = match config.operation {
            operation if operation.is_elementwise() => true,
            Operation::Sum => config.stage == Stage::Reduce,
            _ => config.stage != Stage::Whole,
        };
        let (group, part) = match has_parts {
            true => grid::block().div_rem(parameters.parts),
            false => (grid::block() / config.cluster, cluster::declare(config.cluster)),
        };
        let row = group.widen() * config.rows as i64 + local.widen();
        let exists = row.lt(parameters.rows) | (config.rows == 1);
        let row = exists.select(row, parameters.rows - 1i64);
        let mut indices = [0i64.into(), 0i64.into(), row, part.widen() * parameters.span.widen()];
        for axis in [2, 1].into_iter().filter(|_| config.nested) {
            let (outer, index) = I64::div_rem(indices[axis], parameters.extents[axis - 1]);
            (indices[axis - 1], indices[axis]) = (outer, index.widen());
        }
        let starts = parameters.tensors.map(|tensor| {
            indices.iter().zip(tensor.strides).fold(tensor.address, |place, (&index, stride)| place + index * stride)
        });
        let left = parameters.columns - indices[3];
        let length = exists.select(left.lt(parameters.span.widen()).select(left.halves()[0], parameters.span), 0);
        let head = match config.access {
            Access::Peeled => (starts[0].bytes_to_multiple(VECTOR_BYTES) / config.input.bytes()).min(length),
            _ => 0.into(),
        };
        let count = (length - head) / config.width();
        Self { config, parameters, local, thread, part, exists, row, starts, length, head, count }
    }

    /// Where the stats of one part of this row lie. The layout keeps a warp's reads coalesced.
    pub fn stats_address(&self, part: I32) -> Pointer {
        let index = match self.config.access {
            Access::Transposed => part.widen() * self.parameters.rows + self.row,
            _ => self.row * self.parameters.parts.widen() + part.widen(),
        };
        self.parameters.stats + index * STATS_BYTES as i64
    }

    /// This thread's share of a span that is no longer than a chunk.
    pub fn load_all(&self) -> Chunk {
        Chunk(self.whole_loads(0.into()).into_iter().chain(self.edge()).collect())
    }

    pub fn for_each_chunk(&self, body: impl Fn(&mut Chunk)) {
        let step = self.config.threads * self.config.loads;
        for_range(0, self.count, step, |first| body(&mut Chunk(self.whole_loads(first))));
        self.edge().into_iter().for_each(|edge| body(&mut Chunk(vec![edge])));
    }

    /// Bytes from one column of a tensor to the next.
    fn stride(&self, tensor: usize) -> I64 {
        match self.config.width() {
            1 => self.parameters.tensors[tensor].strides[3],
            _ => (self.config.input.bytes() as i64).into(),
        }
    }

    fn places(&self, column: I32) -> [Pointer; 3] {
        [0, 1, 2].map(|tensor| self.starts[tensor] + column.widen() * self.stride(tensor))
    }

    fn address(&self, (places, columns): ([Pointer; 3], usize), tensor: usize) -> Pointer {
        places[tensor] + self.stride(tensor) * columns as i64
    }

    fn whole_loads(&self, first: I32) -> Vec<Load> {
        let (Config { threads, loads, .. }, width) = (*self.config, self.config.width());
        let own = first + self.thread;
        let (places, left) = (self.places(self.head + own * width), self.count - own);
        (0..loads).map(|at| self.load(left.gt(at * threads), (places, at * threads * width), width)).collect()
    }

    /// One of the elements that no vector covers. There are fewer of them than threads.
    fn edge(&self) -> Option<Load> {
        (self.config.access == Access::Peeled).then(|| {
            let column = self.thread.lt(self.head).select(self.thread, self.thread + self.count * self.config.width());
            self.load(column.lt(self.length), (self.places(column), 0), 1)
        })
    }

    fn load(&self, exists: Pred, place: ([Pointer; 3], usize), width: usize) -> Load {
        let Config { operation, input, .. } = *self.config;
        let absent: u32 = match input {
            _ if !operation.is_softmax() => 0,
            // −∞ in every element of a word.
            Float::Half(Half::F16) => 0xFC00_FC00,
            Float::Half(Half::Bf16) => 0xFF80_FF80,
            Float::F32 => 0xFF80_0000,
            Float::E4m3 => unreachable!("no rowwise kernel takes FP8"),
        };
        let values = |tensor: usize| -> Vec<F32> {
            let words = self.address(place, tensor).load_words_if(exists, width * input.bytes(), absent.cast_signed());
            words.into_iter().flat_map(|word| input.unpack(word)).collect()
        };
        let inputs: Vec<_> = (0..operation.inputs()).map(values).collect();
        Load { exists, place, elements: (0..width).map(|at| [inputs[0][at], inputs[inputs.len() - 1][at]]).collect() }
    }

    /// Writes a function of each element.
    pub fn store(&self, chunk: &Chunk, result: impl Fn([F32; 2]) -> F32) {
        for Load { exists, place, elements } in &chunk.0 {
            let place = self.address(*place, OUT);
            let results: Vec<F32> = elements.iter().copied().map(&result).collect();
            when(*exists, || match (self.config.output, &results[..]) {
                (output, &[single]) => place.store_float(output, single),
                (output, _) => place.store_floats(output, &results),
            });
        }
    }
}
