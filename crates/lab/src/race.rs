//! Every contender on one workload: a first call and its check, then the timing and a check on fresh inputs.
//! Users' kernels then also get repeated calls and large values.

use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use undivided::{DType, ErrorKind, Result};

use crate::clock::{Clock, Length, Method, Timing};
use crate::contender::Runner;
use crate::limits::Limits;
use crate::operation::{Work, is_ours};
use crate::rig::Rig;
use crate::verdict::Verdict;

/// A workload's inputs, and what is right for them.
///
/// An error stops the contender that it came with. One of the kind `Interrupted` stops the race.
pub trait Trial {
    type Runner: Runner + ?Sized;

    /// The names of those who may take part.
    fn contenders(&self) -> Vec<String>;

    /// `None`: it is not meant for this workload.
    fn prepare(&mut self, name: &str) -> Result<Option<Box<Self::Runner>>>;

    /// Of the runner's last call.
    fn judge(&mut self, runner: &mut Self::Runner) -> Result<Verdict>;

    /// Says where calls have changed the inputs, and puts that right. Unless `whole` is set, a glance will do.
    fn restore(&mut self, whole: bool) -> Result<Option<String>>;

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
    pub share: Option<f64>,
}

impl Measured {
    /// What makes the time doubtful.
    pub fn warnings(&self) -> Vec<String> {
        let impossible = |share| format!("faster than the card's theoretical peak: {:.0}% of it", share * 100.0);
        self.share.filter(|&share| share > 1.0).map(impossible).into_iter().collect()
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
    pub fn weigh(&mut self, limits: &Limits, work: &Work, element_bytes: usize) {
        if let Ok(Measured { timing: Some(timing), share, .. }) = &mut self.outcome {
            *share = Some(limits.share(work, element_bytes, timing.median(), timing.calls));
        }
    }
}

/// How contenders are timed.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// Samples of each contender.
    pub rounds: usize,
    pub length: Length,
    /// The type whose limit on the CPU is measured beside our samples.
    pub limit_for: Option<DType>,
}

struct Lane<R: ?Sized> {
    entry: Entry,
    /// Until it raises, or spoils the inputs that the others are timed on.
    runner: Option<Box<R>>,
}

impl<R: Runner + ?Sized> Lane<R> {
    fn start(rig: &Rig, trial: &mut impl Trial<Runner = R>, name: String) -> Result<Option<Self>> {
        let start = Instant::now();
        let Some(prepared) = trial.prepare(&name).transpose() else { return Ok(None) };
        let started = prepared.and_then(|mut runner| {
            runner.poison()?;
            rig.synchronize()?;
            runner.run(1)?;
            rig.synchronize()?;
            let (first_call, verdict) = (start.elapsed(), trial.judge(&mut runner)?);
            Ok((runner, Measured { verdict, first_call, timing: None, peak_bytes: None, kernel: None, share: None }))
        });
        let (runner, outcome) = match started {
            Ok((runner, measured)) => (Some(runner), Ok(measured)),
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => (None, Err(error)),
        };
        let mut lane = Self { entry: Entry { name, outcome }, runner };
        let mut overran = false;
        lane.step(|runner, measured| {
            let overrun = runner.overrun()?;
            overran = overrun.is_some();
            measured.verdict.failures.splice(..0, overrun);
            Ok(())
        })?;
        // Later calls have no guard zones, and would write into others' memory.
        lane.runner.take_if(|_| overran);
        lane.answer_for_inputs(trial, false).map(|()| Some(lane))
    }

    fn answer_for_inputs(&mut self, trial: &mut impl Trial, whole: bool) -> Result<()> {
        match (trial.restore(whole), &mut self.entry.outcome) {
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

fn running<R: ?Sized>(lanes: &mut [Lane<R>]) -> impl Iterator<Item = &mut Lane<R>> {
    lanes.iter_mut().filter(|lane| lane.runner.is_some())
}

/// Without a schedule, results are only checked. An error here is the lab's own; a contender's is in its entry.
pub fn race<T: Trial>(rig: &Rig, trial: &mut T, schedule: Option<Schedule>) -> Result<Vec<Entry>> {
    let mut lanes = Vec::new();
    for name in trial.contenders() {
        lanes.extend(Lane::start(rig, trial, name)?);
    }
    let starters = running(&mut lanes).count();
    if let Some(schedule) = schedule {
        time(rig, &mut lanes, schedule)?;
    }
    blame_for_inputs(rig, trial, &mut lanes, starters)?;
    for lane in running(&mut lanes) {
        if schedule.is_some() {
            lane.step(|runner, measured| check_again(rig, trial, runner, measured))?;
            lane.answer_for_inputs(trial, false)?;
        }
        let (name, mut stressed) = (lane.entry.name.clone(), false);
        lane.step(|runner, Measured { verdict, .. }| {
            stressed = verdict.passed() && trial.stress(&name, runner, verdict)?;
            Ok(())
        })?;
        if stressed {
            lane.answer_for_inputs(trial, false)?;
        }
        // Its results are of no more use, and the next one's checks need the room.
        lane.runner = None;
    }
    Ok(lanes.into_iter().map(|lane| lane.entry).collect())
}

fn time<R: Runner + ?Sized>(rig: &Rig, lanes: &mut [Lane<R>], schedule: Schedule) -> Result<()> {
    let mut clock = match Clock::new(rig, schedule.length) {
        Ok(clock) => clock,
        // A contender's fault may have ended all work on the GPU, and its record must still be written.
        Err(error) => return lanes.iter_mut().try_for_each(|lane| lane.step(|_, _| Err(error.clone()))),
    };
    for lane in lanes.iter_mut() {
        lane.step(|runner, measured| {
            measured.kernel = runner.kernel()?;
            measured.peak_bytes = if rig.gpu().is_some() { runner.peak_bytes()? } else { None };
            clock.prepare(runner).map(|timing| measured.timing = Some(timing))
        })?;
    }
    let (mut order, mut random): (Vec<_>, _) = (lanes.iter_mut().collect(), SmallRng::seed_from_u64(0));
    for _ in 0..schedule.rounds {
        order.shuffle(&mut random);
        for lane in &mut order {
            // After a peer's sample, its threads may still be spinning.
            let limit_for = schedule.limit_for.filter(|_| lane.entry.is_ours());
            lane.step(|runner, measured| {
                let Some(timing) = &mut measured.timing else { return Ok(()) };
                clock.sample(runner, timing)?;
                limit_for.map_or(Ok(()), |dtype| clock.sample_limit(dtype, timing))
            })?;
        }
    }
    Ok(())
}

/// One look at all of the inputs serves all contenders. Only if they have changed is each asked again.
fn blame_for_inputs<T: Trial>(rig: &Rig, trial: &mut T, lanes: &mut [Lane<T::Runner>], starters: usize) -> Result<()> {
    let change = match trial.restore(true) {
        Ok(None) => return Ok(()),
        Ok(Some(change)) => change,
        Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
        Err(error) => return running(lanes).try_for_each(|lane| lane.step(|_, _| Err(error.clone()))),
    };
    for lane in running(lanes) {
        lane.step(|runner, _| runner.run(1).and_then(|()| rig.synchronize()))?;
        lane.answer_for_inputs(trial, true)?;
    }
    // If none does it again and none has dropped out, no one's time can be trusted.
    if running(lanes).count() == starters {
        let doubt = if starters > 1 { ", unless another contender did" } else { "" };
        for measured in running(lanes).filter_map(|lane| lane.entry.outcome.as_mut().ok()) {
            measured.verdict.failures.push(format!("{change}{doubt}"));
        }
    }
    Ok(())
}

/// Runs what was timed once more, on inputs that it has not seen.
fn check_again<T: Trial>(rig: &Rig, trial: &mut T, runner: &mut T::Runner, measured: &mut Measured) -> Result<()> {
    if !measured.verdict.passed() {
        return Ok(());
    }
    trial.refresh()?;
    runner.poison()?;
    rig.synchronize()?;
    match &measured.timing {
        Some(Timing { method: Method::Graph, .. }) => runner.replay()?,
        _ => runner.run(1)?,
    }
    rig.synchronize()?;
    trial.judge(runner).map(|fresh| measured.verdict.add("on fresh inputs after the timing", fresh))
}
