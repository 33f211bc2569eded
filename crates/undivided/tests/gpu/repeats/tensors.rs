//! A problem's tensors, on a GPU or only imagined, and the comparison of its results there.

use undivided_cases::Operand;
use undivided_core::{DType, Result, View, ensure};
use undivided_cuda::runtime::{Buffer, Stream, StreamScratch};
use undivided_ptx::launch::{Address, Kernel, Launch, Plan};
use undivided_ptx::{Half, I32, Parameter, Target, for_range, grid, parameters, when};
use undivided_reference::encode;

/// Random values repeat after so many elements. It is prime, so no two rows or tiles are alike.
const PERIOD: usize = 65_521;
const THREADS: usize = 256;
const BLOCKS: u32 = 264;

pub struct Tensors {
    stream: Option<Stream>,
    buffers: Vec<Buffer>,
    count: u64,
    /// Of the last plan; dq is first.
    pub results: Vec<View>,
}

impl Tensors {
    pub fn imagined() -> Self {
        Self { stream: None, buffers: Vec::new(), count: 0, results: Vec::new() }
    }

    pub fn on(stream: Stream) -> Self {
        Self { stream: Some(stream), ..Self::imagined() }
    }

    /// `pattern` is repeated to fill it.
    fn place(&mut self, layout: View, pattern: impl FnOnce() -> Vec<f64>) -> Result<View> {
        self.count += 1;
        let Some(stream) = self.stream else { return Ok(layout.at(self.count << 40)) };
        let (size, pattern) = (layout.dtype.bytes(), pattern());
        let mut period = vec![0; size * pattern.len()];
        period.chunks_mut(size).zip(pattern).for_each(|(bytes, value)| encode(layout.dtype, value, bytes));
        let (buffer, length) = (Buffer::new(stream, layout.dense_bytes())?, layout.dense_bytes());
        // SAFETY: the buffer is that long.
        unsafe { stream.upload(buffer.address(), &period.repeat(length.div_ceil(period.len()))[..length]) }?;
        self.buffers.push(buffer);
        Ok(layout.at(self.buffers[self.buffers.len() - 1].address()))
    }

    pub fn given(&mut self, dtype: DType, shape: &[usize], values: impl FnOnce() -> Vec<f64>) -> Result<View> {
        self.place(View::contiguous("an input", 0, dtype, shape)?, values)
    }

    pub fn operand(&mut self, Operand { dtype, shape, fill, .. }: &Operand) -> Result<View> {
        let index = |mut at: usize| {
            let mut index = [0; 4];
            for (own, extent) in index.iter_mut().rev().zip(shape.iter().rev()) {
                (*own, at) = (at % extent, at / extent);
            }
            index
        };
        self.given(*dtype, shape, || (0..shape.iter().product()).map(|at| fill.at(index(at))).collect())
    }

    pub fn integers(&mut self, shape: &[usize], values: impl IntoIterator<Item = usize>) -> Result<View> {
        self.given(DType::I32, shape, || values.into_iter().map(|value| value as f64).collect())
    }

    /// Between −2.5 and 2.5, which gives some flat rows of scores and some peaked ones.
    pub fn random(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let seed = self.count;
        let draw = |at| undivided_core::attention::dropout::philox(seed, [at as u32, 0, 0, 0])[0];
        self.given(dtype, shape, || {
            (0..PERIOD).map(|at| f64::from(draw(at)) / f64::from(u32::MAX) * 5.0 - 2.5).collect()
        })
    }

    /// `layout` is dense.
    pub fn result(&mut self, layout: View) -> Result<View> {
        self.place(layout, || vec![0.0; 1024]).inspect(|&view| self.results.push(view))
    }

    /// Copies the results as they are. With `adds_dq`, the last bits of the first may vary.
    pub fn keep_results(&self, adds_dq: bool) -> Result<Comparison> {
        let stream = self.stream.expect("imagined results cannot be compared");
        let (counter, mut kept) = (Buffer::new(stream, 4)?, Vec::new());
        // SAFETY: all are ours, and that long.
        unsafe {
            stream.fill(counter.address(), 0, 4)?;
            for (at, view) in self.results.iter().enumerate() {
                let (copy, mut bytes) = (Buffer::new(stream, view.dense_bytes())?, vec![0; view.dense_bytes()]);
                stream.copy(view.address, copy.address(), bytes.len())?;
                stream.download(view.address, &mut bytes)?;
                ensure!(bytes.iter().any(|&byte| byte != 0), Value, "result {at} is all zero");
                kept.push((*view, copy, if adds_dq && at == 0 { 1.0 / 64.0 } else { -1.0 }));
            }
        }
        Ok(Comparison { stream, counter, kept, kernel: comparing() })
    }
}

parameters! {
    struct Arguments => Parameters {
        found: Address,
        expected: Address,
        words: i32,
        /// For pairs of bf16; negative if the bits must be equal.
        tolerance: f32,
        counter: Address,
    }
}

fn comparing() -> Kernel {
    undivided_ptx::build::<Arguments>("compare", Target::Ampere, THREADS, |it, _| {
        for_range(grid::block() * THREADS + grid::thread(), it.words, grid::blocks() * THREADS, |at| {
            let [found, expected] = [it.found, it.expected].map(|words| words.index(at, 4).load::<I32>());
            let [found_pair, expected_pair] = [found, expected].map(|word| Half::Bf16.unpack(word));
            let is_near = |at: usize| {
                (found_pair[at] - expected_pair[at]).abs().le((expected_pair[at].abs() + 1.0) * it.tolerance)
            };
            when(found.ne(expected) & !(is_near(0) & is_near(1)), || _ = it.counter.fetch_add(1));
        });
    })
}

pub struct Comparison {
    stream: Stream,
    counter: Buffer,
    /// Each result, its copy, and its tolerance.
    kept: Vec<(View, Buffer, f32)>,
    kernel: Kernel,
}

impl Comparison {
    /// So that no earlier run's results stand in for this one's.
    pub fn spoil(&self) -> Result<()> {
        // SAFETY: the results are dense, and outlive this.
        self.kept.iter().try_for_each(|(view, ..)| unsafe { self.stream.fill(view.address, 0xFF, view.dense_bytes()) })
    }

    pub fn count(&self) -> Result<()> {
        let launch = |&(view, ref copy, tolerance): &(View, Buffer, f32)| {
            let [found, expected, counter] =
                [view.address, copy.address(), self.counter.address()].map(Address::Absolute);
            let arguments =
                Arguments { found, expected, words: copy.bytes() as i32 / 4, tolerance, counter }.to_arguments();
            Launch { kernel: self.kernel.clone(), blocks: BLOCKS, arguments, pdl: false }
        };
        let plan = || Plan { launches: self.kept.iter().map(launch).collect(), scratch_bytes: 0, uses_flags: false };
        // SAFETY: the kernel reads both within their length, and adds to our counter.
        unsafe { self.stream.run(|_, _| Ok(plan()), &mut StreamScratch::default()) }
    }

    pub fn differences(&self) -> Result<u32> {
        let mut bytes = [0; 4];
        // SAFETY: the counter is that long.
        unsafe { self.stream.download(self.counter.address(), &mut bytes) }.map(|()| u32::from_ne_bytes(bytes))
    }
}
