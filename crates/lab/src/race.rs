//! Runs every contender on one workload: times them if asked, and checks what each gave last.

use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde_json::json;
use undivided::{Error, ErrorKind, Result};
use undivided_core::reference::{Expectation, Finding};

use crate::clock::{Clock, ROTATED_BYTES, Timing};
use crate::inputs::Inputs;
use crate::ours::Ours;
use crate::rig::Rig;
use crate::workload::{Form, Workload};
use crate::{Contender, Peers, record};

/// What came of one contender on one workload.
pub struct Entry {
    pub name: String,
    pub outcome: Result<Measured>,
}

pub struct Measured {
    pub findings: Vec<Finding>,
    /// From nothing to the first result, compilation included.
    pub first_call: Duration,
    pub timing: Option<Timing>,
}

impl Measured {
    pub fn failures(&self) -> impl Iterator<Item = &String> {
        self.findings.iter().filter_map(|finding| finding.failure.as_ref())
    }

    pub fn largest_error(&self) -> f64 {
        self.findings.iter().map(|finding| finding.largest_error).fold(0.0, f64::max)
    }
}

impl Entry {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(Form::Native.name())
    }

    pub fn passed(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|measured| measured.failures().next().is_none())
    }

    /// The median, if the result was right.
    pub fn seconds(&self) -> Option<f64> {
        self.outcome.as_ref().ok().filter(|_| self.passed())?.timing.as_ref().map(Timing::median)
    }
}

struct Running<'a> {
    contender: Box<dyn Contender + 'a>,
    first_call: Duration,
    timing: Option<Timing>,
}

/// A contender, or what stopped it.
struct Lane<'a> {
    name: String,
    state: Result<Running<'a>>,
}

impl<'a> Lane<'a> {
    fn start(rig: &Rig, name: &str, prepare: impl FnOnce() -> Result<Option<Box<dyn Contender + 'a>>>) -> Option<Self> {
        let start = Instant::now();
        let state = prepare().transpose()?.and_then(|mut contender| {
            contender.poison()?;
            contender.run(1)?;
            rig.synchronize()?;
            Ok(Running { contender, first_call: start.elapsed(), timing: None })
        });
        Some(Self { name: name.into(), state })
    }

    fn step(&mut self, step: impl FnOnce(&mut dyn Contender, &mut Option<Timing>) -> Result<()>) {
        if let Ok(running) = &mut self.state
            && let Err(error) = step(running.contender.as_mut(), &mut running.timing)
        {
            self.state = Err(error);
        }
    }

    fn finish(self, rig: &Rig, inputs: &Inputs, expectation: &Expectation) -> Entry {
        let outcome = self.state.and_then(|Running { mut contender, first_call, timing }| {
            let (addresses, layouts) = (contender.results()?, inputs.result_layouts());
            if addresses.len() != layouts.len() {
                let message = format!("it gave {} tensors; {} would fit", addresses.len(), layouts.len());
                return Err(Error::new(ErrorKind::Value, message));
            }
            let mut findings = Vec::new();
            for ((address, layout), expected) in addresses.into_iter().zip(layouts).zip(&expectation.tensors) {
                // SAFETY: a contender vouches for its results.
                let bytes = unsafe { rig.download(&layout.at(address)) }?;
                findings.push(expected.judge(layout, &[(0, bytes.as_slice())].into_iter().collect())?);
            }
            Ok(Measured { findings, first_call, timing })
        });
        Entry { name: self.name, outcome }
    }
}

pub struct Race<'a> {
    pub rig: &'a Rig,
    pub peers: &'a mut dyn Peers,
    pub peer_names: Vec<String>,
    /// Samples of each contender. With none, results are only checked.
    pub rounds: usize,
}

impl Race<'_> {
    /// Ours come first. An error here is the lab's own; a contender's is in its entry.
    pub fn run(&mut self, workload: &Workload) -> Result<Vec<Entry>> {
        let rig = self.rig;
        let rotated = if rig.gpu().is_some() && self.rounds > 0 { ROTATED_BYTES } else { 0 };
        let inputs = Inputs::new(rig, workload, rotated)?;
        let expectation = inputs.expectation()?;
        let job = json!({
            "workload": record::workload(workload, rig.device)?,
            "stream": rig.gpu().map(|stream| stream.handle().expose_provenance()),
            "threads": undivided_cpu::threads(),
            "inputs": inputs.places(),
        });

        let mut lanes = Vec::new();
        for &form in &workload.forms {
            lanes.extend(Lane::start(rig, form.name(), || Ok(Some(Box::new(Ours::new(rig, &inputs, form)?)))));
        }
        for name in &self.peer_names {
            lanes.extend(Lane::start(rig, name, || {
                self.peers.prepare(name, &job.to_string()).map(|peer| peer.map(|peer| peer as _))
            }));
        }
        if self.rounds > 0 {
            self.time(&mut lanes, Clock::new(rig, workload.operations()?, inputs.sets)?);
        }
        Ok(lanes.into_iter().map(|lane| lane.finish(rig, &inputs, &expectation)).collect())
    }

    fn time(&self, lanes: &mut [Lane], mut clock: Clock) {
        for lane in lanes.iter_mut() {
            lane.step(|contender, timing| {
                *timing = Some(clock.prepare(contender)?);
                contender.poison()?;
                self.rig.synchronize()
            });
        }
        let (mut order, mut random): (Vec<_>, _) = (lanes.iter_mut().collect(), SmallRng::seed_from_u64(0));
        for _ in 0..self.rounds {
            order.shuffle(&mut random);
            for lane in &mut order {
                lane.step(|contender, timing| timing.iter_mut().try_for_each(|timing| clock.sample(contender, timing)));
            }
        }
    }
}
