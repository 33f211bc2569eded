//! Users' own callables, on an operation that only their reference and their comparison know.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use undivided::{Error, ErrorKind, Result};
use undivided_core::ensure;

use crate::clock::{self, Length};
use crate::contender::Runner;
use crate::operation::{Rate, Work};
use crate::output::Progress;
use crate::race::{self, Schedule, Trial};
use crate::records::{self, Recorder, json_of_python};
use crate::rig::Rig;
use crate::verdict::Verdict;

/// A user's callable, with the user's reference and comparison.
pub trait Callable: Runner {
    /// What is right or wrong with the last result, as a record's `corr`. Its `ok` is null without a reference.
    fn verdict(&mut self) -> Result<String>;
}

/// One workload of a user's, and the callables for it.
pub trait Host {
    /// Makes this many copies of the inputs, for the callables to take in turn.
    fn copy_inputs(&mut self, sets: usize) -> Result<()>;

    fn callable(&mut self, name: &str) -> Result<Box<dyn Callable>>;

    /// As for a trial.
    fn restore(&mut self) -> Result<Option<String>>;

    fn refresh(&mut self) -> Result<()>;
}

fn parsed<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_slice(&json_of_python(json.as_bytes()))
        .map_err(|error| Error::new(ErrorKind::Value, error.to_string()))
}

struct Checked<'a> {
    rig: &'a Rig,
    callable: Box<dyn Callable>,
}

impl Checked<'_> {
    fn verdict(&mut self) -> Result<Verdict> {
        let figures: Map<_, _> = parsed(&self.callable.verdict()?)?;
        let failures = figures.get("failures").and_then(Value::as_array).into_iter().flatten();
        Ok(Verdict {
            largest_error: figures.get("absmax").and_then(Value::as_f64),
            sampled: false,
            unchecked: figures.get("ok").is_some_and(Value::is_null),
            failures: failures.filter_map(Value::as_str).map(String::from).collect(),
            figures,
        })
    }
}

impl Runner for Checked<'_> {
    fn run(&mut self, calls: usize) -> Result<()> {
        self.callable.run(calls)
    }

    /// Work on another stream runs at once and is left out of the graph, which only a wrong result shows.
    fn capture(&mut self, calls: usize) -> Result<()> {
        self.callable.capture(calls)?;
        self.rig.synchronize()?;
        // State that a replay moves on, such as a random generator's, shows only in the second.
        for _ in 0..2 {
            self.callable.poison()?;
            self.callable.replay()?;
            self.rig.synchronize()?;
            ensure!(self.verdict()?.passed(), Unsupported, "its graph does not give the right result");
        }
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        self.callable.replay()
    }

    fn poison(&mut self) -> Result<()> {
        self.callable.poison()
    }

    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        self.callable.peak_bytes()
    }

    fn kernel(&mut self) -> Result<Option<String>> {
        self.callable.kernel()
    }

    fn overrun(&mut self) -> Result<Option<String>> {
        self.callable.overrun()
    }
}

struct Hosted<'a> {
    rig: &'a Rig,
    host: &'a mut dyn Host,
    contenders: Vec<String>,
}

impl<'a> Trial for Hosted<'a> {
    type Runner = Checked<'a>;

    fn contenders(&self) -> Vec<String> {
        self.contenders.clone()
    }

    fn prepare(&mut self, name: &str) -> Result<Option<Box<Checked<'a>>>> {
        Ok(Some(Box::new(Checked { rig: self.rig, callable: self.host.callable(name)? })))
    }

    fn judge(&mut self, runner: &mut Checked<'a>) -> Result<Verdict> {
        runner.verdict()
    }

    fn restore(&mut self, _: bool) -> Result<Option<String>> {
        self.host.restore()
    }

    fn refresh(&mut self) -> Result<()> {
        self.host.refresh()
    }

    fn stress(&mut self, _: &str, runner: &mut Checked<'a>, verdict: &mut Verdict) -> Result<bool> {
        verdict.failures.extend(runner.callable.stress()?);
        Ok(true)
    }
}

/// What the lab is told of a user's workload.
#[derive(serde::Deserialize)]
struct Description {
    workload: Value,
    /// The name and the tags of each.
    contenders: Vec<(String, Value)>,
    versions: Map<String, Value>,
    input_bytes: usize,
    element_bytes: usize,
    flops: Option<u64>,
    bytes: Option<u64>,
}

/// One call of `undivided.lab.run`.
pub struct CallableRun {
    recorder: Recorder,
    progress: Progress,
    schedule: Schedule,
}

impl CallableRun {
    pub fn new(path: &Path, workloads: usize, rounds: usize, warm_up_calls: usize) -> Result<Self> {
        let schedule = Schedule { rounds: rounds.max(1), length: Length::Measured { warm_up_calls }, limit_for: None };
        Ok(Self { recorder: Recorder::new("jsonl", Some(path))?, progress: Progress::new(workloads), schedule })
    }

    /// Races one workload, whose tensors belong to the rig's stream, and gives the records that it has appended.
    pub fn race(&mut self, rig: &Rig, description: &str, host: &mut dyn Host) -> Result<Vec<String>> {
        let Description { workload, contenders, versions, input_bytes, element_bytes, flops, bytes } =
            parsed(description)?;
        let rate = if flops.is_some_and(|flops| flops > 0) { Rate::Flops } else { Rate::Bytes };
        let work = flops.or(bytes).map(|_| Work { flops: flops.unwrap_or(0), bytes: bytes.unwrap_or(0), rate });
        self.progress.begin(&crate::files::printable(workload["name"].as_str().unwrap_or_default()));

        host.copy_inputs(clock::sets_for(rig, input_bytes))?;
        let (contenders, tags): (_, Vec<_>) = contenders.into_iter().unzip();
        let mut entries = race::race(rig, &mut Hosted { rig, host, contenders }, Some(self.schedule))?;
        let mut environment = records::environment(rig, Vec::new());
        versions.into_iter().for_each(|(key, value)| environment[key] = value);
        let mut lines = Vec::new();
        for (entry, tags) in entries.iter_mut().zip(&tags) {
            rig.limits().zip(work).iter().for_each(|(limits, work)| entry.weigh(limits, work, element_bytes.max(1)));
            let record = self.recorder.record(&environment, &workload, work, tags, entry);
            self.recorder.append(&record)?;
            lines.push(record.to_string());
        }
        self.progress.end("").map(|()| lines)
    }
}
