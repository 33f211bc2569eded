//! Pins the simulator to the truth: the same launches on it and on a real GPU.

use rayon::prelude::*;
use undivided_cases::{Backend, Case, check, chosen, indices};
use undivided_core::{Result, View};
use undivided_cuda::plan::{Chip, Plan};
use undivided_cuda::runtime::{Buffer, Gpu, KeptScratch, KernelKey, Stream};
use undivided_ptx::launch;
use undivided_reference::Memory;
use undivided_sim::Settings;

use crate::attention::{Machine, Planned, cases, simulator};
use crate::samples::{self, Sample, words};

const MULTIPROCESSORS: u32 = 5;
/// The RMS of the difference over that of the values. Tensor cores sum in another order and the card approximates
/// exponentials, so a few results round the other way, each by 2⁻⁸ of itself.
const MAX_DIFFERENCE: f64 = 1.0 / 128.0;
/// Results that cancel to less than this are noise on both sides.
const MIN_RMS: f64 = 1.0 / 16.0;

fn gpu() -> &'static Gpu {
    Gpu::get(0).and_then(|gpu| gpu.chip().path().map(|_| gpu)).unwrap()
}

struct Card {
    stream: Stream,
    buffers: Vec<Buffer>,
}

impl Card {
    fn new(gpu: &'static Gpu) -> Self {
        Self { stream: Stream::default_of(gpu), buffers: Vec::new() }
    }

    fn launch<K: KernelKey>(&self, plan: &launch::Plan<K>) -> Result<()> {
        let mut scratch = KeptScratch::default();
        // SAFETY: the simulator has run the same plan within buffers of the same sizes, and ours outlive the wait.
        unsafe { self.stream.run(|_, _| Ok(plan.clone()), &mut scratch) }?;
        self.stream.synchronize()
    }
}

impl Machine for Card {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let buffer = Buffer::new(self.stream, bytes.len())?;
        let address = buffer.address();
        self.buffers.push(buffer);
        // SAFETY: the buffer is that long.
        unsafe { self.stream.upload(address, bytes) }.map(|()| address)
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        assert!(self.buffers.iter().any(|buffer| (buffer.address(), buffer.bytes()) == (address, length)));
        let mut bytes = vec![0; length];
        // SAFETY: that is one of our buffers.
        unsafe { self.stream.download(address, &mut bytes) }.map(|()| bytes)
    }

    fn run(&mut self, plan: &Plan) -> Result<()> {
        self.launch(plan)
    }
}

fn run_sample(sample: &Sample, gpu: &'static Gpu) -> Result<Vec<u32>> {
    let (mut card, length) = (Card::new(gpu), 4 * sample.output_words);
    let (input, output) = (card.upload(&sample.input)?, card.upload(&vec![0; length])?);
    card.launch(&sample.plan(input, output))?;
    Ok(words(&card.download(output, length)?))
}

#[test]
#[ignore = "needs a GPU"]
fn samples_agree_with_a_gpu() {
    let gpu = gpu();
    let can_run = |sample: &Sample| gpu.chip().capability == (9, 0) || !sample.needs_hopper();
    let (samples, skipped): (Vec<_>, Vec<_>) = samples::all().into_iter().partition(can_run);
    if !skipped.is_empty() {
        println!("SKIPPED: {} samples need a Hopper GPU", skipped.len());
    }
    let mut failures = Vec::new();
    for sample in &samples {
        let simulated = sample.simulate(Settings::default()).unwrap();
        match run_sample(sample, gpu) {
            Ok(real) => failures.extend(sample.difference(&simulated, &real)),
            // A fault on the card spoils all that follows.
            Err(error) => panic!("{}\n{}: {error}", failures.join("\n"), sample.name),
        }
    }
    println!("{} of {} samples agree with {gpu:?}", samples.len() - failures.len(), samples.len());
    assert!(failures.is_empty(), "the simulator's word comes first:\n{}", failures.join("\n"));
}

/// Checks the case against the reference, and gives each result's elements.
fn results(
    case: &Case,
    chip: Chip,
    machine: impl Machine,
) -> std::result::Result<Vec<(&'static str, Vec<f64>)>, String> {
    let mut backend = Planned::like(chip, machine, MULTIPROCESSORS, true);
    let failures = check(case, &mut backend).failures;
    if !failures.is_empty() {
        return Err(failures.join("; "));
    }
    let buffers = backend.buffers.clone();
    let mut contents = |&(address, length)| (address, backend.download(address, length).unwrap());
    let contents: Vec<(u64, Vec<u8>)> = buffers.iter().map(&mut contents).collect();
    let memory: Memory = contents.iter().map(|(address, bytes)| (*address, bytes.as_slice())).collect();
    let elements = |view: &View| {
        let reader = memory.reader(view).unwrap();
        indices(view).map(|index| reader.get(&index)).collect()
    };
    Ok(backend.results.iter().map(|(name, view)| (*name, elements(view))).collect())
}

/// Infinite if only one side of a pair is finite.
fn difference(simulated: &[f64], real: &[f64]) -> f64 {
    let pairs = || simulated.iter().zip(real).filter(|(simulated, real)| simulated.is_finite() || real.is_finite());
    let rms = |value: fn((&f64, &f64)) -> f64| {
        (pairs().map(|pair| value(pair).powi(2)).sum::<f64>() / real.len().max(1) as f64).sqrt()
    };
    let ratio = rms(|(simulated, real)| simulated - real) / rms(|(_, real)| *real).max(MIN_RMS);
    if ratio.is_nan() { f64::INFINITY } else { ratio }
}

/// The largest difference between a case's results on the simulator and on `other`.
fn compare(case: &Case, chip: Chip, other: impl Machine) -> std::result::Result<f64, String> {
    let simulated =
        results(case, chip, simulator(MULTIPROCESSORS)).map_err(|failure| format!("simulated: {failure}"))?;
    let real = results(case, chip, other).map_err(|failure| format!("on the GPU: {failure}"))?;
    simulated.iter().zip(&real).try_fold(0.0, |largest, ((name, simulated), (_, real))| {
        match difference(simulated, real) {
            found if found <= MAX_DIFFERENCE => Ok(found.max(largest)),
            found => Err(format!("{name} differs by {found:.2e} of its RMS")),
        }
    })
}

#[test]
#[ignore = "needs a GPU"]
fn cases_agree_with_a_gpu() {
    let gpu = gpu();
    // With bad lengths the results mean nothing.
    let cases: Vec<Case> = cases().into_iter().filter(|case| !case.bad_lengths).collect();
    let cases = chosen(&cases);
    let outcomes: Vec<_> =
        cases.par_iter().map(|case| (&case.name, compare(case, *gpu.chip(), Card::new(gpu)))).collect();
    let failures: Vec<String> =
        outcomes.iter().filter_map(|(name, outcome)| Some(format!("{name}: {}", outcome.as_ref().err()?))).collect();
    let largest = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().ok().copied()).fold(0.0, f64::max);
    println!(
        "{} of {} cases agree with {gpu:?}, to {largest:.1e} of their RMS",
        cases.len() - failures.len(),
        cases.len()
    );
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_comparison_tells_results_apart() {
    assert_eq!(compare(&Case::new("plain", [1, 70, 1, 64]).forward_only(), Chip::H100, simulator(1)), Ok(0.0));
    assert_eq!(difference(&[1.0, f64::NAN], &[1.0, f64::NAN]), 0.0);
    assert!(difference(&[1.0, 1.0], &[1.0, 1.02]) > MAX_DIFFERENCE);
    assert!(difference(&[1.0, 1.0], &[1.0, f64::NAN]) > MAX_DIFFERENCE);
}
