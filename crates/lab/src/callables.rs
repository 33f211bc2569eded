//! Users' own callables, on an operation that only their reference and their comparison know.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use undivided::{Error, ErrorKind, Result};
use undivided_core::ensure;

use crate::benchmark::{self, Harness, TimingPlan};
use crate::clock::{self, SampleLength};
use crate::device::BenchDevice;
use crate::implementation::Runner;
use crate::operation::{Rate, Work};
use crate::output::Progress;
use crate::records::{self, Recorder, from_python_json};
use crate::verdict::Verdict;

/// A user's callable, with the user's reference and comparison.
pub trait Callable: Runner {
    /// What is right or wrong with the last result, as a record's `corr`. Its `ok` is null without a reference.
    fn verdict(&mut self) -> Result<String>;
}

/// One workload of a user's, and the callables for it.
pub trait UserWorkload {
    /// Makes this many copies of the inputs, for the callables to take in turn.
    fn copy_inputs(&mut self, sets: usize) -> Result<()>;

    fn callable(&mut self, name: &str) -> Result<Box<dyn Callable>>;

    /// As for a trial.
    fn restore(&mut self) -> Result<Option<String>>;

    fn refresh(&mut self) -> Result<()>;
}

fn parsed<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_slice(&from_python_json(json.as_bytes()))
        .map_err(|error| Error::new(ErrorKind::Value, error.to_string()))
}

struct Checked<'a> {
    device: &'a BenchDevice,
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
        self.device.synchronize()?;
        // State that a replay moves on, such as a random generator's, shows only in the second.
        for _ in 0..2 {
            self.callable.poison()?;
            self.callable.replay()?;
            self.device.synchronize()?;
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

struct UserHarness<'a> {
    device: &'a BenchDevice,
    host: &'a mut dyn UserWorkload,
    implementations: Vec<String>,
}

impl<'a> Harness for UserHarness<'a> {
    type Runner = Checked<'a>;

    fn implementations(&self) -> Vec<String> {
        self.implementations.clone()
    }

    fn prepare(&mut self, name: &str) -> Result<Option<Box<Checked<'a>>>> {
        Ok(Some(Box::new(Checked { device: self.device, callable: self.host.callable(name)? })))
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
    callables: Vec<Tagged>,
    versions: Map<String, Value>,
    input_bytes: usize,
    element_bytes: usize,
    flops: Option<u64>,
    bytes: Option<u64>,
}

#[derive(serde::Deserialize)]
struct Tagged {
    name: String,
    tags: Value,
}

/// One call of `undivided.lab.run`.
pub struct CallableRun {
    recorder: Recorder,
    progress: Progress,
    plan: TimingPlan,
}

impl CallableRun {
    pub fn new(path: &Path, workloads: usize, rounds: usize, warm_up_calls: usize) -> Result<Self> {
        let plan =
            TimingPlan { rounds: rounds.max(1), length: SampleLength::Measured { warm_up_calls }, limit_for: None };
        Ok(Self { recorder: Recorder::new("jsonl", Some(path))?, progress: Progress::new(workloads), plan })
    }

    /// Races one workload, whose tensors belong to the rig's stream, and gives the records that it has appended.
    pub fn benchmark(
        &mut self,
        device: &BenchDevice,
        description: &str,
        host: &mut dyn UserWorkload,
    ) -> Result<Vec<String>> {
        let Description { workload, callables, versions, input_bytes, element_bytes, flops, bytes } =
            parsed(description)?;
        let rate = if flops.is_some_and(|flops| flops > 0) { Rate::Flops } else { Rate::Bytes };
        let work = flops.or(bytes).map(|_| Work { flops: flops.unwrap_or(0), bytes: bytes.unwrap_or(0), rate });
        self.progress.begin(&crate::files::printable(workload["name"].as_str().unwrap_or_default()));

        host.copy_inputs(clock::sets_for(device, input_bytes))?;
        let implementations = callables.iter().map(|callable| callable.name.clone()).collect();
        let mut entries =
            benchmark::benchmark(device, &mut UserHarness { device, host, implementations }, Some(self.plan))?;
        let mut environment = records::environment(device, Vec::new());
        versions.into_iter().for_each(|(key, value)| environment[key] = value);
        let mut lines = Vec::new();
        for (entry, Tagged { tags, .. }) in entries.iter_mut().zip(&callables) {
            device
                .peak()
                .zip(work)
                .iter()
                .for_each(|(peak, work)| entry.compare_with_peak(peak, work, element_bytes.max(1)));
            let record = self.recorder.record(&environment, &workload, work, tags, entry);
            self.recorder.append(&record)?;
            lines.push(record.to_string());
        }
        self.progress.end("").map(|()| lines)
    }
}
