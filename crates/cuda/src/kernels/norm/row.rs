//! Which vectors of a row a thread takes, and their loads and stores.

use undivided_ptx::{F32, Float, I32, Pointer, Pred, for_range, grid, when};

use super::{Config, Parameters};
use crate::kernels::helpers::{TensorParameters, VECTOR_BYTES};

/// [`Config::width`] adjacent elements of a row.
#[derive(Clone, Copy)]
pub struct Vector {
    /// Its first column is the sum of these. The constant becomes the offset of an instruction's address.
    pub base: I32,
    pub offset: usize,
    pub exists: Pred,
}

impl Vector {
    pub fn column(&self) -> I32 {
        self.base + self.offset
    }
}

pub struct Row<'a> {
    pub config: &'a Config,
    pub parameters: &'a Parameters,
    pub exists: Pred,
    pub indices: [I32; 3],
}

/// The indices of a row, where only the last `axes` have more than one element.
pub fn indices(number: I32, extents: [I32; 2], axes: usize) -> [I32; 3] {
    let mut indices = [0.into(), 0.into(), number];
    for axis in [2, 1].into_iter().take(axes.saturating_sub(1)) {
        (indices[axis - 1], indices[axis]) = indices[axis].div_rem(extents[axis - 1]);
    }
    indices
}

/// `count` adjacent values, aligned to their joint size or to 16 bytes. Where they do not exist, each word is
/// `otherwise`.
pub fn load(place: Pointer, float: Float, count: usize, exists: Pred, otherwise: i32) -> Vec<F32> {
    let bytes = count * float.bytes();
    let piece = |start: usize| (place + start as i64).load_words_if(exists, bytes.min(VECTOR_BYTES), otherwise);
    (0..bytes).step_by(VECTOR_BYTES).flat_map(piece).flat_map(|word| float.unpack(word)).take(count).collect()
}

pub fn store(place: Pointer, float: Float, exists: Pred, values: &[F32]) {
    when(exists, || match values {
        &[single] => place.store_float(float, single),
        _ => {
            for (at, piece) in values.chunks(VECTOR_BYTES / float.bytes()).enumerate() {
                (place + (at * VECTOR_BYTES) as i64).store_floats(float, piece);
            }
        }
    });
}

impl<'a> Row<'a> {
    /// Which of the block's rows this thread works on.
    pub fn slot(config: &Config) -> I32 {
        if config.rows == 1 { 0.into() } else { grid::thread() / config.threads }
    }

    /// This thread's index among those that share the row.
    pub fn thread(config: &Config) -> I32 {
        if config.rows == 1 { grid::thread() } else { grid::thread() % config.threads }
    }

    /// One that does not exist has the first row's addresses, and no elements.
    pub fn new(config: &'a Config, parameters: &'a Parameters, number: I32, exists: Pred) -> Self {
        Self { config, parameters, exists, indices: indices(exists.select(number, 0), parameters.extents, config.axes) }
    }

    /// This thread's chunk from the column `first` on.
    pub fn chunk(&self, first: I32) -> Vec<Vector> {
        let Config { threads, width, loads, .. } = *self.config;
        let base = first + Self::thread(self.config) * width;
        let left = self.exists.select(self.parameters.columns - base, 0);
        (0..loads)
            .map(|at| at * threads * width)
            .map(|offset| Vector { base, offset, exists: left.gt(offset) })
            .collect()
    }

    /// Loads a row that fits in registers now, and a longer one in each sweep.
    pub fn source<T, Load: Fn(Vector) -> T>(&self, load: Load) -> Source<'_, T, Load> {
        let mut source = Source { row: self, held: None, load };
        source.held = (!self.config.loops).then(|| source.fetch(0.into()));
        source
    }

    /// Where `vector` lies in a row that starts at `start`.
    pub fn address_from(&self, start: Pointer, tensor: &TensorParameters, float: Float, vector: Vector) -> Pointer {
        match self.config.width {
            1 => start + vector.column().widen() * tensor.strides[3],
            _ => start.index(vector.base, float.bytes()).index(vector.offset, float.bytes()),
        }
    }

    pub fn address(&self, tensor: &TensorParameters, float: Float, vector: Vector) -> Pointer {
        self.address_from(tensor.at(&self.indices), tensor, float, vector)
    }

    /// Zeros where it does not exist.
    pub fn load(&self, tensor: &TensorParameters, float: Float, vector: Vector) -> Vec<F32> {
        load(self.address(tensor, float, vector), float, self.config.width, vector.exists, 0)
    }

    pub fn store(&self, tensor: &TensorParameters, float: Float, vector: Vector, values: &[F32]) {
        store(self.address(tensor, float, vector), float, vector.exists, values);
    }

    pub fn weight(&self, vector: Vector) -> Option<Vec<F32>> {
        let weight = self.load(&self.parameters.weight, self.config.weight?, vector);
        Some(weight.into_iter().map(|weight| if self.config.plus_one { weight + 1.0 } else { weight }).collect())
    }
}

/// What a thread loads for each of its vectors.
pub struct Source<'a, T, Load> {
    row: &'a Row<'a>,
    held: Option<Vec<(Vector, T)>>,
    load: Load,
}

impl<'a, T, Load: Fn(Vector) -> T> Source<'a, T, Load> {
    /// Applies `change` now to a row that is held, and otherwise in each sweep.
    pub fn map<U>(self, change: impl Fn(Vector, &T) -> U) -> Source<'a, U, impl Fn(Vector) -> U> {
        let held = self.held.map(|chunk| chunk.iter().map(|(vector, own)| (*vector, change(*vector, own))).collect());
        Source { row: self.row, held, load: move |vector| change(vector, &(self.load)(vector)) }
    }

    fn fetch(&self, first: I32) -> Vec<(Vector, T)> {
        self.row.chunk(first).into_iter().map(|vector| (vector, (self.load)(vector))).collect()
    }

    /// One sweep over the row.
    pub fn for_each_chunk(&self, mut body: impl FnMut(&[(Vector, T)])) {
        let Config { threads, width, loads, .. } = *self.row.config;
        match &self.held {
            Some(chunk) => body(chunk),
            None => {
                for_range(0, self.row.parameters.columns, threads * width * loads, |first| body(&self.fetch(first)))
            }
        }
    }

    /// The same by vectors, each with its index in its chunk.
    pub fn for_each(&self, mut body: impl FnMut(usize, Vector, &T)) {
        self.for_each_chunk(|chunk| chunk.iter().enumerate().for_each(|(at, (vector, own))| body(at, *vector, own)));
    }
}
