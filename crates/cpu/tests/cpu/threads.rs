//! Results do not depend on the threads.

use undivided_cases::{Backend, Case, Fill, Operand, Tier, check, random};
use undivided_core::attention::{Backward, Forward};
use undivided_core::{DType, Result, View};
use undivided_cpu::{Path, Runner};

use crate::Cpu;

/// Runs each pass on one thread and then on several, and compares every buffer.
pub struct EveryCount {
    cpu: Cpu<'static>,
    buffers: Vec<(u64, usize)>,
}

impl EveryCount {
    pub fn new() -> Self {
        Self { cpu: Cpu::new(Runner::new(Path::best())), buffers: Vec::new() }
    }

    fn contents(&mut self) -> Result<Vec<Vec<u8>>> {
        self.buffers.iter().map(|&(address, length)| self.cpu.download(address, length)).collect()
    }

    fn compare(&mut self, pass: impl Fn(&mut Cpu) -> Result<()>) -> Result<()> {
        let (before, mut first) = (self.contents()?, None);
        for threads in [1, 2, 3, 7, 16] {
            for (&(address, length), bytes) in self.buffers.iter().zip(&before) {
                self.cpu.memory.bytes_mut(address, length)?.copy_from_slice(bytes);
            }
            self.cpu.runner.threads = Some(threads);
            pass(&mut self.cpu)?;
            let after = self.contents()?;
            assert!(*first.get_or_insert_with(|| after.clone()) == after, "{threads} threads give other bits than one");
        }
        Ok(())
    }
}

impl Backend for EveryCount {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.cpu.upload(bytes).inspect(|&address| self.buffers.push((address, bytes.len())))
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.cpu.download(address, length)
    }

    fn forward(&mut self, pass: &Forward) -> Result<()> {
        self.compare(|cpu| cpu.forward(pass))
    }

    fn backward(&mut self, pass: &Backward) -> Result<()> {
        self.compare(|cpu| cpu.backward(pass))
    }

    fn norm(&mut self, pass: &undivided_core::norm::Pass) -> Result<()> {
        self.compare(|cpu| cpu.norm(pass))
    }

    fn rowwise(&mut self, pass: &undivided_core::rowwise::Pass) -> Result<()> {
        self.compare(|cpu| cpu.rowwise(pass))
    }

    fn matmul(&mut self, gemm: &undivided_core::matmul::Gemm) -> Result<()> {
        self.compare(|cpu| cpu.matmul(gemm))
    }

    fn prepare_mask(&mut self, mask: &View, prepared: &View) -> Result<()> {
        self.cpu.prepare_mask(mask, prepared)
    }
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let one_kv_head = Case { kv_heads: 1, ..Case::new("one KV head", [1, 700, 2, 64]) };
    let documents = Operand::mask(&[700, 700], |[.., query, key]| query / 200 == key / 200);
    let shared_bias = Operand::new(DType::F32, &[700], Fill::normal(1, 1.0));
    let shaped = [
        one_kv_head.named("causal").causal(),
        Case { window: [100, 30], dropout: 0.2, ..one_kv_head.named("window") },
        Case { mask: Some(documents), bias: Some(shared_bias), ..one_kv_head.named("documents") },
        one_kv_head.named("packed").packed(&[300, 0, 401], &[513, 7, 130]),
    ];
    let typed = shaped.iter().flat_map(|case| [case.typed(DType::F32), case.typed(DType::Bf16)]);
    for case in typed.chain((2000..2020).map(|seed| random(seed, Tier::Medium))) {
        let mut backend = EveryCount::new();
        let failures = check(&case, &mut backend).failures;
        assert!(failures.is_empty(), "{}: {failures:?}", case.name);
    }
}
