//! Results as JSON lines. The format is public: keys may be added, but none changes its meaning.

mod lines;
mod newest;
mod read;
mod write;

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use serde_json::{Map, Value};

pub use self::read::{Records, from_python_json, holds_records, read};
pub use self::write::{Recorder, environment};
use crate::operation::Work;

const FORMAT: u32 = 1;
/// The keys of `wl` that label a workload and do not describe its problem.
const LABELS: [&str; 8] = ["name", "suite", "device", "dtype", "seed", "flops", "bytes", "scaled_down"];
/// The options that `wl` has only where they are set.
const SET_OPTIONS: [&str; 4] = ["function", "precision", "fp8_cache", "transposed_a"];
/// The keys of `env` that identify the machine.
const MACHINE: [&str; 4] = ["gpu", "cpu", "threads", "plat"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Passed,
    /// It was timed, but had no reference.
    Unchecked,
    /// It passed, but with an impossible time.
    Flagged(String),
    /// Its result was wrong.
    Failed(String),
    /// It raised an error.
    Raised(String),
    /// The implementation does not support the workload.
    Skipped(String),
}

impl Status {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Passed => "ok",
            Self::Unchecked => "unchecked",
            Self::Flagged(_) => "FLAGGED",
            Self::Failed(_) => "FAIL",
            Self::Raised(_) => "ERROR",
            Self::Skipped(_) => "skipped",
        }
    }

    pub fn reason(&self) -> &str {
        match self {
            Self::Passed => "",
            Self::Unchecked => "it has no reference, so its result may be wrong",
            Self::Flagged(why) | Self::Failed(why) | Self::Raised(why) | Self::Skipped(why) => why,
        }
    }

    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Passed | Self::Unchecked | Self::Skipped(_))
    }

    /// Whether it ran, and nothing is known to be wrong.
    pub fn is_sound(&self) -> bool {
        matches!(self, Self::Passed | Self::Unchecked)
    }
}

/// Identifies a workload across runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub name: String,
    pub dtype: String,
    /// `cpu` or `cuda`, without an ordinal.
    pub device: String,
}

/// What the records of one section of a report share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Family {
    pub suite: String,
    pub operation: String,
    pub pass: String,
}

/// A parsed record. Its strings are safe to print, and its times are in seconds.
#[derive(Clone, Debug)]
pub struct Record {
    pub implementation: String,
    pub workload: Identity,
    pub family: Family,
    pub time_stamp: String,
    run: String,
    /// `wl` as JSON text, parsed only on demand.
    fields: Box<str>,
    pub environment: std::sync::Arc<Environment>,
    pub status: Status,
    pub median: Option<f64>,
    pub samples: Vec<f64>,
    /// The 10th and the 90th percentile, unless there is only one sample.
    pub range: Option<[f64; 2]>,
    pub clock: Option<String>,
    /// The fraction of its time spent waiting for a CPU core.
    pub waited: f64,
    pub host: Option<f64>,
    pub first_call: Option<f64>,
    pub peak_bytes: Option<f64>,
    pub largest_error: Option<f64>,
    pub fraction_of_peak: Option<f64>,
    pub work: Option<Work>,
    pub kernel: Option<String>,
}

/// A record's `env`, without null and empty values.
pub type Environment = BTreeMap<String, String>;

/// How two machines differ, in words.
pub fn differences(old: &Environment, new: &Environment) -> Vec<String> {
    let differing = |key: &str| {
        let [old, new] = [old, new].map(|environment| environment.get(key).map(String::as_str));
        // A missing GPU is a difference. The other keys are just absent from some tools' records.
        (old != new && (key == "gpu" || old.and(new).is_some()))
            .then(|| format!("{key} {} against {}", old.unwrap_or("none"), new.unwrap_or("none")))
    };
    MACHINE.into_iter().filter_map(differing).collect()
}

impl Record {
    /// The median, if it can be trusted.
    pub fn seconds(&self) -> Option<f64> {
        self.median.filter(|_| self.status.is_sound())
    }

    /// The range from the 10th to the 90th percentile, relative to the median.
    pub fn spread(&self) -> Option<f64> {
        self.range.zip(self.median).map(|([low, high], median)| (high - low).abs() / median)
    }

    pub fn is_on_cpu(&self) -> bool {
        self.workload.device == "cpu" || !self.environment.contains_key("gpu")
    }

    /// The processor that ran it.
    pub fn machine(&self) -> &str {
        self.environment.get(if self.is_on_cpu() { "cpu" } else { "gpu" }).map_or("CPU", String::as_str)
    }

    /// The workload's sizes and options.
    pub fn fields(&self) -> Map<String, Value> {
        let mut fields: Map<_, _> = serde_json::from_str(&self.fields).unwrap_or_default();
        fields.retain(|key, _| !LABELS.contains(&key.as_str()));
        fields
    }

    /// The key of a size or option in which the records differ. Other keys that only one has do not count.
    pub fn other_problem(&self, other: &Self) -> Option<String> {
        if self.fields == other.fields {
            return None;
        }
        let (own, others) = (self.fields(), other.fields());
        let differ =
            |one: &Value, other: &Value| one != other && one.as_f64().is_none_or(|size| other.as_f64() != Some(size));
        let lone = SET_OPTIONS.into_iter().find(|&key| own.contains_key(key) != others.contains_key(key));
        own.into_iter()
            .find(|(key, own)| others.get(key).is_some_and(|value| differ(own, value)))
            .map(|(key, _)| key)
            .or(lone.map(Into::into))
    }
}

/// Groups items by key, in order of first appearance.
pub fn grouped<T, Key: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> Key) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
