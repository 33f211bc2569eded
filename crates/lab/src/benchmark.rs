//! Every contender on one workload: a first call and its check, then the timing and a check on fresh inputs.
//! Users' kernels then also get repeated calls and large values.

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

/// A workload's inputs, and what is right for them.
///
/// An error stops the contender that it came with. One of the kind `Interrupted` stops the race.
pub trait Harness {
    type Runner: Runner + ?Sized;

    /// The names of those who may take part.
    fn implementations(&self) -> Vec<String>;

    /// `None`: it is not meant for this workload.
    fn prepare(&mut self, name: &str) -> Result<Option<Box<Self::Runner>>>;

    /// Of the runner's last call.
    fn judge(&mut self, runner: &mut Self::Runner) -> Result<Verdict>;

    /// Says where calls have changed the inputs, and puts that right. Unless `full` is set, a glance will do.
    fn restore(&mut self, full: bool) -> Result<Option<String>>;

    /// Gives the inputs values that the next runner has not seen, where they lie.
    fn refresh(&mut self) -> Result<()>;

    /// Adds to `verdict`, which has passed so far, what repeated calls and large values show. False if it made no call.
    fn stress(&mut self, name: &str, runner: &mut Self::Runner, verdict: &mut Verdict) -> Result<bool>;
}

/// What came of one contender on one workload.
pub struct Entry {
    pub name: String,
    pub outcome: Result<Measured>,
}

pub struct Measured {
    pub verdict: Verdict,
    /// From nothing to the first result, compilation included.
    pub first_call: Duration,
    pub timing: Option<Timing>,
    pub peak_bytes: Option<u64>,
    pub kernel: Option<String>,
    /// Of the card's theoretical limit. No honest time is above 1.
    pub fraction: Option<f64>,
}

impl Measured {
    /// What makes the time doubtful.
    pub fn warnings(&self) -> Vec<String> {
        let impossible = |fraction| format!("faster than the card's theoretical peak: {:.0}% of it", fraction * 100.0);
        self.fraction.filter(|&fraction| fraction > 1.0).map(impossible).into_iter().collect()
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

    /// Holds the time against what the card could do with elements of this size.
    pub fn compare_with_peak(&mut self, peak: &PeakRates, work: &Work, element_bytes: usize) {
        if let Ok(Measured { timing: Some(timing), fraction, .. }) = &mut self.outcome {
            *fraction = Some(peak.fraction(work, element_bytes, timing.median(), timing.calls));
        }
    }
}

/// How contenders are timed.
#[derive(Clone, Copy)]
pub struct TimingPlan {
    /// Samples of each contender.
    pub rounds: usize,
    pub length: SampleLength,
    /// The type whose limit on the CPU is measured beside our samples.
    pub limit_for: Option<DType>,
}

struct Candidate<R: ?Sized> {
    entry: Entry,
    /// Until it raises, or spoils the inputs that the others are timed on.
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
            let (first_call, verdict) = (start.elapsed(), harness.judge(&mut runner)?);
            Ok((runner, Measured { verdict, first_call, timing: None, peak_bytes: None, kernel: None, fraction: None }))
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
        // Later calls have no guard zones, and would write into others' memory.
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

/// Without a schedule, results are only checked. An error here is the lab's own; a contender's is in its entry.
pub fn benchmark<T: Harness>(device: &BenchDevice, harness: &mut T, plan: Option<TimingPlan>) -> Result<Vec<Entry>> {
    let mut candidates = Vec::new();
    for name in harness.implementations() {
        candidates.extend(Candidate::start(device, harness, name)?);
    }
    let starters = running(&mut candidates).count();
    if let Some(plan) = plan {
        time(device, &mut candidates, plan)?;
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
        // Its results are of no more use, and the next one's checks need the room.
        candidate.runner = None;
    }
    Ok(candidates.into_iter().map(|candidate| candidate.entry).collect())
}

fn time<R: Runner + ?Sized>(device: &BenchDevice, candidates: &mut [Candidate<R>], plan: TimingPlan) -> Result<()> {
    let mut clock = match Clock::new(device, plan.length) {
        Ok(clock) => clock,
        // A contender's fault may have ended all work on the GPU, and its record must still be written.
        Err(error) => return candidates.iter_mut().try_for_each(|candidate| candidate.step(|_, _| Err(error.clone()))),
    };
    for candidate in candidates.iter_mut() {
        candidate.step(|runner, measured| {
            measured.kernel = runner.kernel()?;
            measured.peak_bytes = if device.gpu().is_some() { runner.peak_bytes()? } else { None };
            clock.prepare(runner).map(|timing| measured.timing = Some(timing))
        })?;
    }
    let (mut order, mut random): (Vec<_>, _) = (candidates.iter_mut().collect(), SmallRng::seed_from_u64(0));
    for _ in 0..plan.rounds {
        order.shuffle(&mut random);
        for candidate in &mut order {
            // After a peer's sample, its threads may still be spinning.
            let limit_for = plan.limit_for.filter(|_| candidate.entry.is_ours());
            candidate.step(|runner, measured| {
                let Some(timing) = &mut measured.timing else { return Ok(()) };
                clock.sample(runner, timing)?;
                limit_for.map_or(Ok(()), |dtype| clock.sample_limit(dtype, timing))
            })?;
        }
    }
    Ok(())
}

/// One look at all of the inputs serves all contenders. Only if they have changed is each asked again.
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
    // If none does it again and none has dropped out, no one's time can be trusted.
    if running(candidates).count() == starters {
        let doubt = if starters > 1 { ", unless another contender did" } else { "" };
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
    harness.judge(runner).map(|fresh| measured.verdict.add("on fresh inputs after the timing", fresh))
}
