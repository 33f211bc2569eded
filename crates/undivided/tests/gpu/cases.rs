//! The table of cases on a real GPU. `UNDIVIDED_CASES` filters them by name.

use std::convert::identity;

use undivided_cases::{Backend, Checked, Tier, cached, experts, grouped, matmul, norm, rowwise, run, table};
use undivided_core::attention::{Backward, CacheWrite, Cached, Forward, Merge, MergeBackward};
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
        self.run(|chip, flags| plan::forward_preferring_8_bits(pass, chip, flags))
    }

    fn backward(&mut self, pass: &Backward) -> Result<()> {
        self.run(|chip, flags| plan::backward(pass, chip, flags))
    }

    fn cross_entropy(&mut self, step: &undivided_core::cross_entropy::Step) -> Result<()> {
        self.run(|chip, flags| plan::cross_entropy(step, chip, flags))
    }

    fn experts(&mut self, step: &undivided_core::experts::Step) -> Result<()> {
        self.run(|chip, flags| plan::experts(step, chip, flags))
    }

    fn gated(&mut self, pass: &undivided_core::matmul::GatedGemm) -> Result<()> {
        self.run(|chip, flags| plan::gated(pass, chip, flags))
    }

    fn matmul(&mut self, product: &undivided_core::matmul::Gemm) -> Result<()> {
        self.run(|chip, flags| plan::matmul(product, chip, flags))
    }

    fn quantized(&mut self, pass: &undivided_core::quantized::Pass) -> Result<()> {
        self.run(|chip, _| plan::quantized(pass, chip))
    }

    fn norm(&mut self, pass: &undivided_core::norm::Pass) -> Result<()> {
        self.run(|chip, _| plan::norm(pass, chip))
    }

    fn rowwise(&mut self, pass: &undivided_core::rowwise::Pass) -> Result<()> {
        self.run(|chip, _| plan::rowwise(pass, chip))
    }

    fn cached(&mut self, pass: &Cached) -> Result<()> {
        self.run(|chip, flags| plan::cached(pass, chip, flags))
    }

    fn write_cache(&mut self, pass: &CacheWrite) -> Result<()> {
        self.run(|chip, _| plan::write_cache(pass, chip))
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

fn mma(chip: Chip) -> Chip {
    Chip { mma_only: true, ..chip }
}

fn mma_in_99_kb(chip: Chip) -> Chip {
    Chip { shared_bytes: Chip::RTX_4090.shared_bytes, ..mma(chip) }
}

/// A case's thread compiles the variants that it is first to need, so many compile at once.
fn passes(cases: Vec<impl Checked>, name: &str, flags: bool, change: fn(Chip) -> Chip) {
    let gpu = crate::gpu();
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
    passes(table(Tier::Large), "", true, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn without_flags() {
    passes(table(Tier::Large), " without flags", false, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn with_softmax_and_add() {
    passes(rowwise::table(Tier::Large), ", softmax and add", false, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn with_norms() {
    passes(norm::table(Tier::Large), ", norms and RoPE", false, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_norms() {
    passes(norm::table(Tier::Tiny), ", norms and RoPE", false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_softmax_and_add() {
    passes(rowwise::table(Tier::Large), ", softmax and add", false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn with_gemms() {
    passes(matmul::table(Tier::Large), ", GEMMs", true, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn with_quantizing() {
    passes(undivided_cases::quantized::table(Tier::Large), ", quantizing", false, identity);
    passes(undivided_cases::quantized::table(Tier::Tiny), ", quantizing", false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn with_losses() {
    passes(undivided_cases::cross_entropy::table(Tier::Large), ", losses", true, identity);
    passes(undivided_cases::cross_entropy::table(Tier::Tiny), ", losses", false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn with_experts() {
    passes(grouped::table(Tier::Large), ", grouped GEMMs", true, identity);
    passes(experts::table(Tier::Large), ", experts", true, identity);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_experts() {
    passes(grouped::table(Tier::Large), ", grouped GEMMs", false, mma);
    passes(experts::table(Tier::Large), ", experts", false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_gemms() {
    passes(matmul::table(Tier::Large), ", GEMMs", false, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn with_a_cache() {
    passes(cached::table(Tier::Large), ", over a cache", true, identity);
    passes(cached::merge::table(), ", merging", false, identity);
    passes(cached::write::table(), ", writing by slots", false, identity);
}

/// Small prompts then take whole tiles, and each block takes many.
#[test]
#[ignore = "needs a GPU"]
fn with_a_cache_on_two_sms() {
    let small = |chip| Chip { multiprocessors: 2, ..chip };
    passes(cached::table(Tier::Tiny), " on 2 SMs, over a cache", true, small);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_with_a_cache_in_99_kb() {
    passes(cached::table(Tier::Large), " in 99 KB, over a cache", false, mma_in_99_kb);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_kernels() {
    passes(table(Tier::Large), "", true, mma);
}

#[test]
#[ignore = "needs a GPU"]
fn mma_kernels_in_99_kb() {
    passes(table(Tier::Large), " in 99 KB", true, mma_in_99_kb);
}

#[test]
#[ignore = "needs a GPU, and is for compute-sanitizer: other tests hold the same cases"]
fn tiny() {
    let paths: [fn(Chip) -> Chip; 2] = [identity, mma];
    for path in paths {
        passes(table(Tier::Tiny), ", tiny", true, path);
        passes(cached::table(Tier::Tiny), ", tiny, over a cache", false, path);
        passes(cached::merge::table(), ", tiny, merging", false, path);
        passes(cached::write::table(), ", tiny, writing by slots", false, path);
        passes(matmul::table(Tier::Tiny), ", tiny GEMMs", true, path);
        passes(grouped::table(Tier::Tiny), ", tiny grouped GEMMs", true, path);
        passes(experts::table(Tier::Tiny), ", tiny experts", true, path);
        passes(undivided_cases::quantized::table(Tier::Tiny), ", tiny quantizing", false, path);
        passes(rowwise::table(Tier::Tiny), ", tiny softmax and add", false, path);
        passes(norm::table(Tier::Tiny), ", tiny norms and RoPE", false, path);
    }
}
