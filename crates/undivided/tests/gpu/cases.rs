//! The table of cases on a real GPU. `UNDIVIDED_CASES` filters them by name.

use std::ops::RangeInclusive;

use undivided_cases::{Backend, Pass, Tier, run, table};
use undivided_core::attention::{Backward, Forward, Problem};
use undivided_core::{DType, Result, View};
use undivided_cuda::plan::{self, Chip, Plan};
use undivided_cuda::runtime::{Buffer, OwnedStream, Scratch, Stream, StreamScratch};

/// Scratch that holds NaN, so that a kernel which counts on zeros fails.
#[derive(Default)]
struct Poisoned(StreamScratch);

impl Scratch for Poisoned {
    fn take(&mut self, stream: Stream, bytes: usize) -> Result<u64> {
        let address = self.0.take(stream, bytes)?;
        // SAFETY: the scratch is that long.
        unsafe { stream.fill(address, 0xFF, bytes) }.map(|()| address)
    }
}

struct Card {
    /// Before the stream, which they are freed on.
    buffers: Vec<Buffer>,
    stream: OwnedStream,
    flags: bool,
}

impl Card {
    fn run(&self, plan: impl Fn(&Chip, bool) -> Result<Plan>) -> Result<()> {
        let stream = self.stream.stream();
        // SAFETY: the cases give only views of what they uploaded.
        unsafe { stream.run(|free| plan(stream.gpu().chip(), free && self.flags), &mut Poisoned::default()) }
    }
}

impl Backend for Card {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let buffer = Buffer::new(self.stream.stream(), bytes.len())?;
        let address = buffer.address();
        self.buffers.push(buffer);
        // SAFETY: the buffer is that long.
        unsafe { self.stream.stream().upload(address, bytes) }.map(|()| address)
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        // SAFETY: the cases ask only for what they uploaded.
        unsafe { self.stream.stream().download(address, &mut bytes) }.map(|()| bytes)
    }

    fn forward(&mut self, pass: &Forward) -> Result<()> {
        self.run(|chip, flags| plan::forward(pass, chip, flags))
    }

    fn backward(&mut self, pass: &Backward) -> Result<()> {
        self.run(|chip, flags| plan::backward(pass, chip, flags))
    }

    fn prepare_mask(&mut self, mask: &View, table: &View) -> Result<()> {
        self.run(|chip, _| plan::prepare_mask(mask, table, chip))
    }

    fn lacks(&self, problem: &Problem, _pass: Pass) -> Option<&'static str> {
        match problem.dtype {
            DType::F32 => Some("float32 on the GPU"),
            _ => (problem.sizes.dim.max(problem.sizes.value_dim) > 256).then_some("head dims above 256 on the GPU"),
        }
    }
}

/// A case's thread compiles the variants that it is first to need, so many compile at once.
fn passes(name: &str, tiers: RangeInclusive<Tier>, flags: bool) {
    let Some(gpu) = crate::gpu() else { return };
    let cases: Vec<_> = table(*tiers.end()).into_iter().filter(|case| tiers.contains(&case.tier())).collect();
    run(name, &cases, || Card { buffers: Vec::new(), stream: OwnedStream::new(gpu).unwrap(), flags }).assert_passed();
}

#[test]
fn with_flags() {
    passes("hopper", Tier::Tiny..=Tier::Large, true);
}

#[test]
fn without_flags() {
    passes("hopper without flags", Tier::Tiny..=Tier::Large, false);
}

#[test]
#[ignore = "for compute-sanitizer: `with_flags` holds the same cases"]
fn tiny() {
    passes("hopper, tiny", Tier::Tiny..=Tier::Tiny, true);
}

#[test]
#[ignore = "needs tens of gigabytes: `scripts/gpu-test run huge`"]
fn huge() {
    passes("hopper, huge", Tier::Huge..=Tier::Huge, true);
}
