//! Our own kernels as an implementation under test.

use undivided::internal::runtime::{Graph, KeptScratch, Scratch, Stream};
use undivided::raw::Preallocated;
use undivided::{Error, ErrorKind, Result};
use undivided_core::View;

use crate::device::{BenchDevice, Buffers};
use crate::implementation::{Implementation, Runner};
use crate::inputs::Inputs;
use crate::operation::{Call, Operation};

#[derive(Default)]
struct CountedScratch {
    kept: KeptScratch,
    peak_bytes: usize,
}

impl Scratch for CountedScratch {
    fn take(&mut self, stream: Stream, bytes: usize) -> Result<u64> {
        self.peak_bytes = self.peak_bytes.max(bytes);
        self.kept.take(stream, bytes)
    }
}

pub struct Ours<'a> {
    device: &'a BenchDevice,
    operation: &'a dyn Operation,
    /// Declared first, so that it is dropped before the memory that it uses.
    graph: Option<Graph>,
    call: Call<'a>,
    scratch: CountedScratch,
    results: Vec<Buffers<'a>>,
    /// The results of each input set.
    views: Vec<Vec<View>>,
    last: usize,
}

impl<'a> Ours<'a> {
    pub fn new(device: &'a BenchDevice, operation: &'a dyn Operation, mode: &str, inputs: &Inputs) -> Result<Self> {
        let results: Vec<_> =
            operation.results()?.iter().map(|layout| device.allocate(layout, inputs.sets)).collect::<Result<_>>()?;
        let views = (0..inputs.sets).map(|set| results.iter().map(|buffers| buffers.view(set)).collect()).collect();
        let call = operation.prepare(mode, device, inputs)?;
        Ok(Self { device, operation, graph: None, call, scratch: CountedScratch::default(), results, views, last: 0 })
    }
}

fn no_graph() -> Error {
    Error::new(ErrorKind::Unsupported, "there is no CUDA graph")
}

impl Runner for Ours<'_> {
    fn run(&mut self, calls: usize) -> Result<()> {
        let (stream, thread_pool) = (self.device.stream(), self.device.thread_pool);
        let caller = &mut Preallocated { stream, scratch: &mut self.scratch, thread_pool };
        for set in (0..self.views.len()).cycle().take(calls) {
            (self.call)(caller, set, &self.views[set])?;
            self.last = set;
        }
        Ok(())
    }

    fn capture(&mut self, calls: usize) -> Result<()> {
        self.graph = Some(self.device.gpu().ok_or_else(no_graph)?.capture(|| self.run(calls))?);
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        let (graph, stream) = self.graph.as_mut().zip(self.device.gpu()).ok_or_else(no_graph)?;
        // SAFETY: it touches only what `self` owns, and the inputs, which outlive it.
        unsafe { graph.launch(stream) }
    }

    fn poison(&mut self) -> Result<()> {
        self.results.iter_mut().try_for_each(Buffers::poison)
    }

    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        Ok(Some((self.views[0].iter().map(View::dense_bytes).sum::<usize>() + self.scratch.peak_bytes) as u64))
    }

    fn kernel(&mut self) -> Result<Option<String>> {
        Ok(self.operation.kernel(self.device))
    }
}

// SAFETY: the results are the contiguous tensors that `new` allocated.
unsafe impl Implementation for Ours<'_> {
    fn results(&mut self) -> Result<Vec<u64>> {
        Ok(self.views[self.last].iter().map(|view| view.address).collect())
    }
}
