//! Users' own callables, on an operation that only their reference and their comparison know.

use std::path::Path;

use serde_json::{Map, Value, json};
use undivided::{Error, ErrorKind, Result};
use undivided_core::ensure;

use crate::clock::{self, Length};
use crate::closeness::{self, Numbers, Tolerance};
use crate::contender::Runner;
use crate::operation::{Rate, Work};
use crate::output::Progress;
use crate::race::{self, Schedule, Trial};
use crate::records::{self, Recorder, json_of_python};
use crate::rig::Rig;
use crate::verdict::{Finding, Verdict};

/// Where a user's comparison would pass zeros, an error may be this share of the value and of the values' RMS.
const LOOSE: f64 = 0.1;

/// A result's name, its numbers, and the reference's.
pub type Pair = (String, Numbers, Numbers);

/// A user's callable, with the user's reference and comparison.
pub trait Guest: Runner {
    /// What the comparison says of the last result, as a JSON object with `ok`.
    fn compare(&mut self) -> Result<String>;

    /// Whether the comparison passes a result whose every element has this value.
    fn passes(&mut self, value: f64) -> Result<bool>;

    /// The tensors of the last result, if they pair up with the reference's.
    fn pairs(&mut self) -> Result<Vec<Pair>>;
}

/// One workload of a user's, and the callables for it.
pub trait Host {
    /// Makes this many copies of the inputs, for the guests to take in turn.
    fn copy_inputs(&mut self, sets: usize) -> Result<()>;

    fn guest(&mut self, name: &str) -> Result<Box<dyn Guest>>;

    /// As for a trial.
    fn restore(&mut self) -> Result<Option<String>>;

    fn refresh(&mut self) -> Result<()>;
}

fn parsed(json: &str) -> Result<Value> {
    serde_json::from_slice(&json_of_python(json.as_bytes()))
        .map_err(|error| Error::new(ErrorKind::Value, error.to_string()))
}

/// What a user's comparison would be fooled by.
#[derive(Clone, Copy)]
struct Blindness {
    zeros: bool,
    nan: bool,
}

struct Checked<'a> {
    rig: &'a Rig,
    guest: Box<dyn Guest>,
    blindness: Option<Blindness>,
}

impl Checked<'_> {
    /// The user's comparison decides, unless it passes what it cannot tell from zeros or from NaN.
    fn verdict(&mut self) -> Result<Verdict> {
        let Value::Object(figures) = parsed(&self.guest.compare()?)? else { return Err(no_verdict()) };
        let failures = if figures.get("ok").and_then(Value::as_bool).ok_or_else(no_verdict)? {
            self.oversights()?
        } else if let Some(failure) = figures.get("failure").and_then(Value::as_str) {
            vec![failure.into()]
        } else {
            let pairs = self.guest.pairs()?;
            let places = pairs
                .iter()
                .filter_map(|(name, result, reference)| closeness::largest_difference(name, result, reference));
            vec![["cmp rejects it".to_owned()].into_iter().chain(places).collect::<Vec<_>>().join(": ")]
        };
        Ok(Verdict { largest_error: figures.get("absmax").and_then(Value::as_f64), figures, sampled: false, failures })
    }

    fn oversights(&mut self) -> Result<Vec<String>> {
        let blindness = match self.blindness {
            Some(known) => known,
            None => {
                *self.blindness.insert(Blindness { zeros: self.guest.passes(0.0)?, nan: self.guest.passes(f64::NAN)? })
            }
        };
        if !blindness.zeros && !blindness.nan {
            return Ok(Vec::new());
        }
        let pairs = self.guest.pairs()?.into_iter().filter(|(_, result, reference)| result.shape == reference.shape);
        let failures = pairs.filter_map(|(name, result, reference)| {
            let typical = Some(reference.magnitudes().1).filter(|&typical| blindness.zeros && typical > 0.0);
            let absolute = typical.map_or(f64::MAX, |typical| LOOSE * typical);
            Tolerance { relative: LOOSE, absolute, equal_nonfinite: true }.judge(&name, &result, &reference).failure
        });
        let fooled_by = if blindness.zeros { "zeros" } else { "NaN" };
        Ok(failures.map(|failure| format!("{failure}; cmp passes it, but would pass {fooled_by} too")).collect())
    }
}

fn no_verdict() -> Error {
    Error::new(ErrorKind::Value, "cmp gave no verdict; a dict with \"ok\", or a bool, would fit")
}

impl Runner for Checked<'_> {
    fn run(&mut self, calls: usize) -> Result<()> {
        self.guest.run(calls)
    }

    /// Work on another stream runs at once and is left out of the graph, which only a wrong result shows.
    fn capture(&mut self, calls: usize) -> Result<()> {
        self.guest.capture(calls)?;
        self.rig.synchronize()?;
        self.guest.poison()?;
        self.guest.replay()?;
        self.rig.synchronize()?;
        ensure!(self.verdict()?.passed(), Unsupported, "its graph does not give the right result");
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        self.guest.replay()
    }

    fn poison(&mut self) -> Result<()> {
        self.guest.poison()
    }

    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        self.guest.peak_bytes()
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
        Ok(Some(Box::new(Checked { rig: self.rig, guest: self.host.guest(name)?, blindness: None })))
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
pub struct GuestRun {
    recorder: Recorder,
    progress: Progress,
    schedule: Schedule,
}

impl GuestRun {
    pub fn new(path: &Path, workloads: usize, rounds: usize, warm_up_calls: usize) -> Result<Self> {
        let schedule = Schedule { rounds: rounds.max(1), length: Length::Measured { warm_up_calls }, limit_for: None };
        Ok(Self { recorder: Recorder::new("jsonl", path)?, progress: Progress::new(workloads), schedule })
    }

    /// Races one workload, whose tensors belong to the rig's stream, and gives the records that it has appended.
    ///
    /// An error of the kind `Type` that a guest gives is an exception, with its class before a colon.
    pub fn race(&mut self, rig: &Rig, description: &str, host: &mut dyn Host) -> Result<Vec<String>> {
        let described: Description = serde_json::from_value(parsed(description)?)
            .map_err(|error| Error::new(ErrorKind::Value, error.to_string()))?;
        let Description { workload, contenders, versions, input_bytes, element_bytes, flops, bytes } = described;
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
            let mut record = self.recorder.record(&environment, &workload, work, tags, entry);
            let exception =
                entry.outcome.as_ref().err().filter(|error| error.kind() == ErrorKind::Type).map(Error::to_string);
            if let Some((class, message)) = exception.as_ref().and_then(|text| text.split_once(": ")) {
                record["err"] = json!({"type": class, "msg": message});
            }
            self.recorder.append(&record)?;
            lines.push(record.to_string());
        }
        self.progress.end("").map(|()| lines)
    }
}

/// What `cmp_allclose` gives, as JSON.
pub fn allclose(pairs: &[Pair], tolerance: Tolerance) -> String {
    let judge = |(name, result, reference): &Pair| tolerance.scaled(reference).judge(name, result, reference);
    let findings: Vec<Finding> = pairs.iter().map(judge).collect();
    let Verdict { mut figures, failures, .. } = Verdict::new("", &findings);
    figures.retain(|key, _| ["absmax", "mae", "mse"].contains(&key.as_str()));
    let mut figures = Value::from(figures);
    (figures["rtol"], figures["atol"]) = (tolerance.relative.into(), tolerance.absolute.into());
    (figures["ok"], figures["failure"]) =
        (failures.is_empty().into(), (!failures.is_empty()).then(|| failures.join("; ")).into());
    figures.to_string()
}
