//! The Rust side of `undivided.lab.run`: users' callables, checked by the user's own reference and comparison.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use undivided::Result;
use undivided_core::ensure;

use crate::benchmark::{self, Harness, TimingPlan};
use crate::clock::{self, SampleLength};
use crate::device::BenchDevice;
use crate::error::invalid;
use crate::implementation::Runner;
use crate::operation::{Rate, Work};
use crate::output::Progress;
use crate::records::{self, Recorder, from_python_json};
use crate::verdict::Verdict;

/// A user's callable, with the user's reference and comparison.
pub trait Callable: Runner {
    /// The check of the last result, as the JSON of a record's `corr`. Its `ok` is null without a reference.
    fn verdict(&mut self) -> Result<String>;
}

/// A user's workload, and the callables to run on it.
pub trait UserWorkload {
    /// Makes this many input sets, for the callables to cycle through.
    fn copy_inputs(&mut self, sets: usize) -> Result<()>;

    fn callable(&mut self, name: &str) -> Result<Box<dyn Callable>>;

    /// Describes any change that calls have made to the inputs, and undoes it.
    fn restore(&mut self) -> Result<Option<String>>;

    fn refresh(&mut self) -> Result<()>;
}

fn parsed<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_slice(&from_python_json(json.as_bytes())).map_err(|error| invalid(error.to_string()))
}

struct UserHarness<'a> {
    device: &'a BenchDevice,
    workload: &'a mut dyn UserWorkload,
    implementations: Vec<String>,
}

impl Harness for UserHarness<'_> {
    type Runner = dyn Callable;

    fn implementations(&self) -> Vec<String> {
        self.implementations.clone()
    }

    fn prepare(&mut self, name: &str) -> Result<Option<Box<dyn Callable>>> {
        self.workload.callable(name).map(Some)
    }

    fn verify(&mut self, callable: &mut Self::Runner) -> Result<Verdict> {
        let figures: Map<_, _> = parsed(&callable.verdict()?)?;
        let failures = figures.get("failures").and_then(Value::as_array).into_iter().flatten();
        Ok(Verdict {
            largest_error: figures.get("absmax").and_then(Value::as_f64),
            sampled: false,
            unchecked: figures.get("ok").is_some_and(Value::is_null),
            failures: failures.filter_map(Value::as_str).map(String::from).collect(),
            figures,
        })
    }

    /// Work on another stream runs during the capture and is missing from the graph, which only a wrong result shows.
    fn verify_graph(&mut self, callable: &mut Self::Runner) -> Result<()> {
        self.device.synchronize()?;
        // State that a replay advances, such as a random generator's, shows only in the second replay.
        for _ in 0..2 {
            callable.poison()?;
            callable.replay()?;
            self.device.synchronize()?;
            ensure!(self.verify(callable)?.passed(), Unsupported, "its graph does not give the right result");
        }
        Ok(())
    }

    fn restore(&mut self, _full: bool) -> Result<Option<String>> {
        self.workload.restore()
    }

    fn refresh(&mut self) -> Result<()> {
        self.workload.refresh()
    }

    fn stress(&mut self, _name: &str, callable: &mut Self::Runner, verdict: &mut Verdict) -> Result<bool> {
        verdict.failures.extend(callable.stress()?);
        Ok(true)
    }
}

/// A user's workload, as Python describes it.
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
        let plan = TimingPlan {
            rounds: rounds.max(1),
            length: SampleLength::Measured { warm_up_calls },
            cpu_peak_dtype: None,
        };
        Ok(Self { recorder: Recorder::new("jsonl", Some(path))?, progress: Progress::new(workloads), plan })
    }

    /// Benchmarks one workload, whose tensors are on `device`'s stream. Appends its records, and returns them.
    pub fn benchmark(
        &mut self,
        device: &BenchDevice,
        description: &str,
        user: &mut dyn UserWorkload,
    ) -> Result<Vec<String>> {
        let Description { workload, callables, versions, input_bytes, element_bytes, flops, bytes } =
            parsed(description)?;
        let rate = if flops.is_some_and(|flops| flops > 0) { Rate::Flops } else { Rate::Bytes };
        let work = flops.or(bytes).map(|_| Work { flops: flops.unwrap_or(0), bytes: bytes.unwrap_or(0), rate });
        self.progress.begin(&crate::files::printable(workload["name"].as_str().unwrap_or_default()));

        user.copy_inputs(clock::sets_for(device, input_bytes, 0))?;
        let implementations = callables.iter().map(|callable| callable.name.clone()).collect();
        let mut entries = benchmark::benchmark(
            device,
            &mut UserHarness { device, workload: user, implementations },
            Some(self.plan),
        )?;
        let mut environment = records::environment(device, Vec::new());
        versions.into_iter().for_each(|(key, value)| environment[key] = value);
        let mut lines = Vec::new();
        for (entry, Tagged { tags, .. }) in entries.iter_mut().zip(&callables) {
            if let Some((peak, work)) = &device.peak().zip(work) {
                entry.compare_with_peak(peak, work, element_bytes.max(1));
            }
            let record = self.recorder.record(&environment, &workload, work, tags, entry);
            self.recorder.append(&record)?;
            lines.push(record.to_string());
        }
        self.progress.end("").map(|()| lines)
    }
}
