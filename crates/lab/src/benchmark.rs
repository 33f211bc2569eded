//! Benchmarks every implementation on one workload:
//!
//! 1. Each makes a first call, whose result is checked.
//! 2. All are timed, in rounds with a shuffled order.
//! 3. Each runs again on fresh inputs and is checked again, which catches cached results.
//! 4. Users' kernels are also stressed with repeated calls and large inputs.

use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use undivided::{DType, ErrorKind, Result};

use crate::clock::{Clock, Method, SampleLength, Timing};
use crate::device::BenchDevice;
use crate::implementation::Runner;
use crate::operation::{Work, is_ours};
use crate::peak::PeakRates;
use crate::verdict::Verdict;

/// A workload's inputs and reference.
///
/// An error disqualifies the implementation that caused it. `Interrupted` stops the whole benchmark.
pub trait Harness {
    type Runner: Runner + ?Sized;

    /// The names of the implementations to try.
    fn implementations(&self) -> Vec<String>;

    /// `None` if the implementation does not apply to this workload.
    fn prepare(&mut self, name: &str) -> Result<Option<Box<Self::Runner>>>;

    /// Checks the results of the runner's last call.
    fn verify(&mut self, runner: &mut Self::Runner) -> Result<Verdict>;

    /// Fails if replaying the graph that `runner` has just captured gives a wrong result.
    fn verify_graph(&mut self, _runner: &mut Self::Runner) -> Result<()> {
        Ok(())
    }

    /// Describes any change that calls have made to the inputs, and undoes it. Unless `full` is set, a spot check will
    /// do.
    fn restore(&mut self, full: bool) -> Result<Option<String>>;

    /// Gives the inputs values that the next runner has not seen, at the same addresses.
    fn refresh(&mut self) -> Result<()>;

    /// Adds the failures in repeated calls and on large inputs to `verdict`, which has passed so far. Returns whether
    /// it made any call.
    fn stress(&mut self, name: &str, runner: &mut Self::Runner, verdict: &mut Verdict) -> Result<bool>;
}

/// The outcome of one implementation on one workload.
pub struct Entry {
    pub name: String,
    pub outcome: Result<Measured>,
}

pub struct Measured {
    pub verdict: Verdict,
    /// The time to the first result, with set-up and compilation.
    pub first_call: Duration,
    pub timing: Option<Timing>,
    pub peak_bytes: Option<u64>,
    pub kernel: Option<String>,
    /// Of the GPU's theoretical peak. Above 1, the time cannot be right.
    pub fraction_of_peak: Option<f64>,
}

impl Measured {
    /// Reasons to distrust the time.
    pub fn warnings(&self) -> Vec<String> {
        let impossible = |fraction| format!("faster than the card's theoretical peak: {:.0}% of it", fraction * 100.0);
        self.fraction_of_peak.filter(|&fraction| fraction > 1.0).map(impossible).into_iter().collect()
    }
}

impl Entry {
    pub fn is_ours(&self) -> bool {
        is_ours(&self.name)
    }

    pub fn passed(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|measured| measured.verdict.passed())
    }

    /// The median, if the result was right.
    pub fn seconds(&self) -> Option<f64> {
        self.outcome.as_ref().ok().filter(|_| self.passed())?.timing.as_ref().map(Timing::median)
    }

    /// Sets `fraction_of_peak`, for elements of this size.
    pub fn compare_with_peak(&mut self, peak: &PeakRates, work: &Work, element_bytes: usize) {
        if let Ok(Measured { timing: Some(timing), fraction_of_peak, .. }) = &mut self.outcome {
            *fraction_of_peak = Some(peak.fraction(work, element_bytes, timing.median(), timing.calls));
        }
    }
}

/// How implementations are timed.
#[derive(Clone, Copy)]
pub struct TimingPlan {
    /// Samples of each implementation.
    pub rounds: usize,
    pub length: SampleLength,
    /// Measure the CPU's peak rate for this dtype after each of our samples.
    pub cpu_peak_dtype: Option<DType>,
}

struct Candidate<R: ?Sized> {
    entry: Entry,
    /// `None` once it has raised an error or corrupted the shared inputs.
    runner: Option<Box<R>>,
}

impl<R: Runner + ?Sized> Candidate<R> {
    fn start(device: &BenchDevice, harness: &mut impl Harness<Runner = R>, name: String) -> Result<Option<Self>> {
        let start = Instant::now();
        let Some(prepared) = harness.prepare(&name).transpose() else { return Ok(None) };
        let started = prepared.and_then(|mut runner| {
            runner.poison()?;
            device.synchronize()?;
            runner.run(1)?;
            device.synchronize()?;
            let (first_call, verdict) = (start.elapsed(), harness.verify(&mut runner)?);
            let measured =
                Measured { verdict, first_call, timing: None, peak_bytes: None, kernel: None, fraction_of_peak: None };
            Ok((runner, measured))
        });
        let (runner, outcome) = match started {
            Ok((runner, measured)) => (Some(runner), Ok(measured)),
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => (None, Err(error)),
        };
        let mut candidate = Self { entry: Entry { name, outcome }, runner };
        let mut overran = false;
        candidate.step(|runner, measured| {
            let overrun = runner.overrun()?;
            overran = overrun.is_some();
            measured.verdict.failures.splice(..0, overrun);
            Ok(())
        })?;
        // Later calls have no guard zones, and would corrupt other tensors.
        candidate.runner.take_if(|_| overran);
        candidate.check_inputs(harness, false).map(|()| Some(candidate))
    }

    fn check_inputs(&mut self, harness: &mut impl Harness, full: bool) -> Result<()> {
        match (harness.restore(full), &mut self.entry.outcome) {
            (Err(error), _) if error.kind() == ErrorKind::Interrupted => return Err(error),
            (Ok(None), _) | (_, Err(_)) => return Ok(()),
            (Ok(Some(change)), Ok(measured)) => measured.verdict.failures.insert(0, change),
            (Err(error), outcome) => *outcome = Err(error),
        }
        self.runner = None;
        Ok(())
    }

    fn step(&mut self, step: impl FnOnce(&mut R, &mut Measured) -> Result<()>) -> Result<()> {
        let (Some(runner), Ok(measured)) = (&mut self.runner, &mut self.entry.outcome) else { return Ok(()) };
        match step(runner, measured) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => (self.entry.outcome, self.runner) = (Err(error), None),
        }
        Ok(())
    }
}

fn running<R: ?Sized>(candidates: &mut [Candidate<R>]) -> impl Iterator<Item = &mut Candidate<R>> {
    candidates.iter_mut().filter(|candidate| candidate.runner.is_some())
}

/// Without a plan, results are only checked. An implementation's errors go into its entry, and only the lab's own are
/// returned.
pub fn benchmark<T: Harness>(device: &BenchDevice, harness: &mut T, plan: Option<TimingPlan>) -> Result<Vec<Entry>> {
    let mut candidates = Vec::new();
    for name in harness.implementations() {
        candidates.extend(Candidate::start(device, harness, name)?);
    }
    let starters = running(&mut candidates).count();
    if let Some(plan) = plan {
        time(device, harness, &mut candidates, plan)?;
    }
    attribute_input_changes(device, harness, &mut candidates, starters)?;
    for candidate in running(&mut candidates) {
        if plan.is_some() {
            candidate.step(|runner, measured| check_on_fresh_inputs(device, harness, runner, measured))?;
            candidate.check_inputs(harness, false)?;
        }
        let (name, mut stressed) = (candidate.entry.name.clone(), false);
        candidate.step(|runner, Measured { verdict, .. }| {
            stressed = verdict.passed() && harness.stress(&name, runner, verdict)?;
            Ok(())
        })?;
        if stressed {
            candidate.check_inputs(harness, false)?;
        }
        // Free its results: the next implementation's checks need the memory.
        candidate.runner = None;
    }
    Ok(candidates.into_iter().map(|candidate| candidate.entry).collect())
}

fn time<T: Harness>(
    device: &BenchDevice,
    harness: &mut T,
    candidates: &mut [Candidate<T::Runner>],
    plan: TimingPlan,
) -> Result<()> {
    let mut clock = match Clock::new(device, plan.length) {
        Ok(clock) => clock,
        // A faulting kernel may have poisoned the CUDA context, and its record must still be written.
        Err(error) => return candidates.iter_mut().try_for_each(|candidate| candidate.step(|_, _| Err(error.clone()))),
    };
    for candidate in candidates.iter_mut() {
        candidate.step(|runner, measured| {
            measured.kernel = runner.kernel()?;
            measured.peak_bytes = if device.gpu().is_some() { runner.peak_bytes()? } else { None };
            clock.prepare(runner, |runner| harness.verify_graph(runner)).map(|timing| measured.timing = Some(timing))
        })?;
    }
    let (mut order, mut random): (Vec<_>, _) = (candidates.iter_mut().collect(), SmallRng::seed_from_u64(0));
    for _ in 0..plan.rounds {
        order.shuffle(&mut random);
        for candidate in &mut order {
            // After a peer's sample, its threads may still be spinning.
            let cpu_peak_dtype = plan.cpu_peak_dtype.filter(|_| candidate.entry.is_ours());
            candidate.step(|runner, measured| {
                let Some(timing) = &mut measured.timing else { return Ok(()) };
                clock.sample(runner, timing)?;
                cpu_peak_dtype.map_or(Ok(()), |dtype| clock.sample_cpu_peak(dtype, timing))
            })?;
        }
    }
    Ok(())
}

/// Compares the inputs in full once, for all implementations. Only if they have changed is each rerun to find the
/// culprit.
fn attribute_input_changes<T: Harness>(
    device: &BenchDevice,
    harness: &mut T,
    candidates: &mut [Candidate<T::Runner>],
    starters: usize,
) -> Result<()> {
    let change = match harness.restore(true) {
        Ok(None) => return Ok(()),
        Ok(Some(change)) => change,
        Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
        Err(error) => return running(candidates).try_for_each(|candidate| candidate.step(|_, _| Err(error.clone()))),
    };
    for candidate in running(candidates) {
        candidate.step(|runner, _| runner.run(1).and_then(|()| device.synchronize()))?;
        candidate.check_inputs(harness, true)?;
    }
    // If none repeats the change and none has dropped out, the culprit is unknown and no time can be trusted.
    if running(candidates).count() == starters {
        let doubt = if starters > 1 { ", unless another implementation did" } else { "" };
        for measured in running(candidates).filter_map(|candidate| candidate.entry.outcome.as_mut().ok()) {
            measured.verdict.failures.push(format!("{change}{doubt}"));
        }
    }
    Ok(())
}

/// Runs what was timed once more, on inputs that it has not seen.
fn check_on_fresh_inputs<T: Harness>(
    device: &BenchDevice,
    harness: &mut T,
    runner: &mut T::Runner,
    measured: &mut Measured,
) -> Result<()> {
    if !measured.verdict.passed() {
        return Ok(());
    }
    harness.refresh()?;
    runner.poison()?;
    device.synchronize()?;
    match &measured.timing {
        Some(Timing { method: Method::Graph, .. }) => runner.replay()?,
        _ => runner.run(1)?,
    }
    device.synchronize()?;
    harness.verify(runner).map(|fresh| measured.verdict.add("on fresh inputs after the timing", fresh))
}
