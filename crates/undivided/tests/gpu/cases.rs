//! The table of cases on a real GPU. `UNDIVIDED_CASES` filters them by name.

use std::convert::identity;
use std::ops::RangeInclusive;

use undivided_cases::{Backend, Checked, Tier, cached, matmul, rowwise, run, table};
use undivided_core::attention::{Backward, Cached, Forward, Merge, MergeBackward};
use undivided_core::{Result, View};
use undivided_cuda::kernels::Fault;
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
    chip: Chip,
    flags: bool,
}

impl Card {
    fn run(&self, plan: impl Fn(&Chip, bool) -> Result<Plan>) -> Result<()> {
        let stream = self.stream.stream();
        // SAFETY: the cases give only views of what they uploaded.
        unsafe { stream.run(|_, free| plan(&self.chip, free && self.flags), &mut Poisoned::default()) }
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

    fn matmul(&mut self, product: &undivided_core::matmul::Product) -> Result<()> {
        self.run(|chip, flags| plan::matmul(product, chip, flags))
    }

    fn rowwise(&mut self, pass: &undivided_core::rowwise::Pass) -> Result<()> {
        self.run(|chip, _| plan::rowwise(pass, chip))
    }

    fn cached(&mut self, pass: &Cached) -> Result<()> {
        self.run(|chip, _| plan::cached(pass, chip))
    }

    fn merge(&mut self, pass: &Merge) -> Result<()> {
        self.run(|chip, _| plan::merge(pass, chip))
    }

    fn merge_backward(&mut self, pass: &MergeBackward) -> Result<()> {
        self.run(|chip, _| plan::merge_backward(pass, chip))
    }

    fn recorded_fault(&mut self) -> Result<Option<String>> {
        let record = self.download(self.chip.fault_record, 4 * Fault::WORDS)?;
        Ok(Fault::from_bytes(&record).map(|fault| fault.to_string()))
    }

    fn prepare_mask(&mut self, mask: &View, prepared: &View) -> Result<()> {
        self.run(|chip, _| plan::prepare_mask(mask, prepared, chip))
    }
}

/// A case's thread compiles the variants that it is first to need, so many compile at once.
fn passes(name: &str, tiers: RangeInclusive<Tier>, flags: bool, change: fn(Chip) -> Chip) {
    passes_of(table(*tiers.end()), name, tiers, flags, change);
}

fn passes_of(
    mut cases: Vec<impl Checked>,
    name: &str,
    tiers: RangeInclusive<Tier>,
    flags: bool,
    change: fn(Chip) -> Chip,
) {
    let gpu = crate::gpu();
    cases.retain(|case| tiers.contains(&case.tier()));
    let chip = change(*gpu.chip());
    let card = || {
        let mut card = Card { buffers: Vec::new(), stream: OwnedStream::new(gpu).unwrap(), chip, flags };
        card.chip.fault_record = card.upload(&[0; 4 * Fault::WORDS]).unwrap();
        card
    };
    run(&format!("{}{name}", chip.path().unwrap()), &cases, card).assert_passed();
}

#[test]
#[ignore = "needs a GPU"]
fn with_flags() {
    passes("", Tier::Tiny..=Tier::Large, true, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn without_flags() {
    passes(" without flags", Tier::Tiny..=Tier::Large, false, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn with_softmax_and_add() {
    passes_of(rowwise::table(Tier::Large), ", softmax and add", Tier::Tiny..=Tier::Large, false, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_softmax_and_add() {
    let mma = |chip| Chip { mma_only: true, ..chip };
    passes_of(rowwise::table(Tier::Large), ", softmax and add", Tier::Tiny..=Tier::Large, false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn with_matrix_products() {
    passes_of(matmul::table(Tier::Large), ", matrix products", Tier::Tiny..=Tier::Large, true, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_matrix_products() {
    let mma = |chip| Chip { mma_only: true, ..chip };
    passes_of(matmul::table(Tier::Large), ", matrix products", Tier::Tiny..=Tier::Large, false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn with_a_cache() {
    passes_of(cached::table(Tier::Large), ", over a cache", Tier::Tiny..=Tier::Large, false, identity);
    passes_of(cached::merge::table(), ", merging", Tier::Tiny..=Tier::Large, false, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_with_a_cache_in_99_kb() {
    let small = |chip| Chip { mma_only: true, shared_bytes: Chip::RTX_4090.shared_bytes, ..chip };
    passes_of(cached::table(Tier::Large), " in 99 KB, over a cache", Tier::Tiny..=Tier::Large, false, small);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_kernels() {
    passes("", Tier::Tiny..=Tier::Large, true, |chip| Chip { mma_only: true, ..chip });
}

#[test]
#[ignore = "needs a GPU"]
fn mma_kernels_in_99_kb() {
    let small = |chip| Chip { mma_only: true, shared_bytes: Chip::RTX_4090.shared_bytes, ..chip };
    passes(" in 99 KB", Tier::Tiny..=Tier::Large, true, small);
}

#[test]
#[ignore = "needs a GPU, and is for compute-sanitizer: other tests hold the same cases"]
fn tiny() {
    let tiny = || Tier::Tiny..=Tier::Tiny;
    let paths: [fn(Chip) -> Chip; 2] = [identity, |chip| Chip { mma_only: true, ..chip }];
    for path in paths {
        passes(", tiny", tiny(), true, path);
        passes_of(cached::table(Tier::Tiny), ", tiny, over a cache", tiny(), false, path);
        passes_of(cached::merge::table(), ", tiny, merging", tiny(), false, path);
        passes_of(matmul::table(Tier::Tiny), ", tiny matrix products", tiny(), true, path);
        passes_of(rowwise::table(Tier::Tiny), ", tiny softmax and add", tiny(), false, path);
    }
}
