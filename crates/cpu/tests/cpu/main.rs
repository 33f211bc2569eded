//! The table of cases on each instruction set, and what only the CPU promises.

mod cached;
mod experts;
mod matmul;
mod norm;
mod rowwise;
mod threads;

use undivided_cases::{Backend, Case, HostMemory, Tier, is_quick, random, run, table};
use undivided_core::attention::{Backward, CacheWrite, Cached, Forward, Merge, MergeBackward};
use undivided_core::{DType, ErrorKind, Result, View};
use undivided_cpu::{Path, Runner};

struct Cpu<'a> {
    runner: Runner<'a>,
    memory: HostMemory,
}

impl<'a> Cpu<'a> {
    fn new(runner: Runner<'a>) -> Self {
        Self { runner, memory: HostMemory::default() }
    }
}

impl Backend for Cpu<'_> {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        Ok(self.memory.upload(bytes))
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.memory.download(address, length)
    }

    fn forward(&mut self, pass: &Forward) -> Result<()> {
        // SAFETY: a case's views lie in separate buffers that this backend owns.
        unsafe { self.runner.forward(pass) }
    }

    fn backward(&mut self, pass: &Backward) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.backward(pass) }
    }

    fn quantized(&mut self, pass: &undivided_core::quantized::Pass) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.quantized(pass) }
    }

    fn norm(&mut self, pass: &undivided_core::norm::Pass) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.norm(pass) }
    }

    fn rowwise(&mut self, pass: &undivided_core::rowwise::Pass) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.rowwise(pass) }
    }

    fn cross_entropy(&mut self, step: &undivided_core::cross_entropy::Step) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.cross_entropy(step) }
    }

    fn experts(&mut self, step: &undivided_core::experts::Step) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.experts(step) }
    }

    fn matmul(&mut self, gemm: &undivided_core::matmul::Gemm) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.matmul(gemm) }
    }

    fn cached(&mut self, pass: &Cached) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.cached(pass) }
    }

    fn write_cache(&mut self, pass: &CacheWrite) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.write_cache(pass) }
    }

    fn merge(&mut self, pass: &Merge) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.merge(pass) }
    }

    fn merge_backward(&mut self, pass: &MergeBackward) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.merge_backward(pass) }
    }

    fn prepare_mask(&mut self, mask: &View, prepared: &View) -> Result<()> {
        // SAFETY: as for `forward`.
        unsafe { self.runner.prepare_mask(mask, prepared) }
    }
}

fn check_on(path: Path, bf16_dot: bool, cases: &[Case]) {
    if path != Path::AmxModel && !Path::available().contains(&path) {
        return eprintln!("skipped: this CPU lacks {}", path.name());
    }
    run(path.name(), cases, || Cpu::new(Runner { bf16_dot, ..Runner::new(path) })).assert_passed();
}

/// Larger cases add more tasks and blocks, which all instruction sets handle with the same code.
fn tier_for(path: Path) -> Tier {
    if path == Path::best() && !is_quick() { Tier::Medium } else { Tier::Tiny }
}

fn cases_for(path: Path) -> Vec<Case> {
    table(tier_for(path))
}

/// The best comes first.
fn paths() -> Vec<Path> {
    if is_quick() { vec![Path::best()] } else { [Path::available(), vec![Path::AmxModel]].concat() }
}

/// Other types never reach the bf16 instructions.
fn bf16_cases(tier: Tier) -> Vec<Case> {
    table(tier).into_iter().filter(|case| case.dtype == DType::Bf16).collect()
}

#[test]
fn the_table_passes_on_amx() {
    check_on(Path::Amx, true, &cases_for(Path::Amx));
}

#[test]
fn the_table_passes_on_the_model_of_amx() {
    let random = (1000..if is_quick() { 1020 } else { 1300 }).map(|seed| random(seed, Tier::Tiny));
    let random = random.filter(|case| case.dtype == DType::Bf16).collect();
    let cases = [bf16_cases(Tier::Tiny), random].concat().into_iter().step_by(if is_quick() { 5 } else { 1 });
    check_on(Path::AmxModel, true, &cases.collect::<Vec<_>>());
}

/// P is rounded to bf16 on these paths, and dropout's gain would make its largest element inexact.
#[test]
fn dropout_keeps_the_tail_of_peaked_rows() {
    let case = Case { scale: Some(0.5), dropout: 0.1, ..Case::new("peaked", [1, 260, 2, 64]).forward_only() };
    paths().into_iter().for_each(|path| check_on(path, true, &[case.typed(DType::Bf16)]));
}

/// A sink and ALiBi's penalty for distant keys leave some rows' outputs below 10⁻³⁸.
#[test]
fn rows_that_underflow_pass() {
    check_on(Path::best(), true, &[random(3585, Tier::Medium)]);
}

#[test]
fn the_table_passes_on_avx512() {
    check_on(Path::Avx512, true, &cases_for(Path::Avx512));
}

#[test]
fn the_table_passes_on_avx512_without_bf16_dot() {
    check_on(Path::Avx512, false, &bf16_cases(Tier::Tiny));
}

#[test]
fn the_table_passes_on_avx2() {
    check_on(Path::Avx2, true, &cases_for(Path::Avx2));
}

#[test]
fn the_table_passes_on_neon() {
    check_on(Path::Neon, true, &cases_for(Path::Neon));
}

#[test]
fn the_table_passes_on_scalar() {
    check_on(Path::Scalar, true, &cases_for(Path::Scalar));
}

#[test]
#[ignore = "takes minutes"]
fn the_larger_cases_pass_on_every_path() {
    let cases = [table(Tier::Medium), (3000..3400).map(|seed| random(seed, Tier::Medium)).collect()].concat();
    Path::available().into_iter().for_each(|path| check_on(path, true, &cases));
}

#[test]
fn more_random_cases_pass_on_the_best_path() {
    check_on(Path::best(), true, &(1000..1300).map(|seed| random(seed, Tier::Tiny)).collect::<Vec<_>>());
}

#[test]
fn paths_are_found_by_name_or_refused_clearly() {
    assert_eq!(Path::available().first(), Some(&Path::best()));
    for path in Path::ALL {
        match Path::named(path.name()) {
            Ok(found) => assert!(found == path && Path::available().contains(&path)),
            Err(error) => assert!(error.kind() == ErrorKind::Unsupported && !Path::available().contains(&path)),
        }
    }
    let error = Path::named("sse").unwrap_err();
    assert!(error.kind() == ErrorKind::Value && error.to_string().contains("scalar"), "{error}");
}
