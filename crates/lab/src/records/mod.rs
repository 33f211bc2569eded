//! Results as JSON lines. The format is public: keys may be added, but none changes its meaning.

mod read;
mod write;

use std::collections::HashMap;
use std::hash::Hash;

use serde_json::{Map, Value};

pub use self::read::{Records, json_of_python, read};
pub use self::write::{Recorder, environment};
use crate::operation::Work;

const FORMAT: u32 = 1;
/// The keys of `wl` that are no size or option of the problem.
const LABELS: [&str; 8] = ["name", "suite", "device", "dtype", "seed", "flops", "bytes", "scaled_down"];
/// The keys of `env` that say which machine it was.
const MACHINE: [&str; 4] = ["gpu", "cpu", "threads", "plat"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Passed,
    /// It passed, with a time that cannot be true.
    Flagged(String),
    /// Its result was wrong.
    Failed(String),
    /// It gave no result.
    Raised(String),
    /// A peer that does not take the workload.
    Skipped(String),
}

impl Status {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Passed => "ok",
            Self::Flagged(_) => "FLAGGED",
            Self::Failed(_) => "FAIL",
            Self::Raised(_) => "ERROR",
            Self::Skipped(_) => "skipped",
        }
    }

    pub fn reason(&self) -> &str {
        match self {
            Self::Passed => "",
            Self::Flagged(why) | Self::Failed(why) | Self::Raised(why) | Self::Skipped(why) => why,
        }
    }

    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Passed | Self::Skipped(_))
    }
}

/// What tells one workload from another, in any run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub name: String,
    pub dtype: String,
    /// `cpu` or `cuda`, without an ordinal.
    pub device: String,
}

/// One record, as reports need it. Its texts are printable, and its times in seconds.
#[derive(Clone, Debug)]
pub struct Record {
    pub implementation: String,
    pub workload: Identity,
    /// The suite, the operation and the pass.
    pub family: [String; 3],
    pub time_stamp: String,
    run: String,
    /// `wl`, which is parsed again for the few that need more of it.
    fields: Box<str>,
    pub environment: std::sync::Arc<Environment>,
    pub status: Status,
    pub median: Option<f64>,
    pub samples: Vec<f64>,
    pub clock: Option<String>,
    /// The share of its time that other processes took from it.
    pub waited: f64,
    pub host: Option<f64>,
    pub first_call: Option<f64>,
    pub peak_bytes: Option<f64>,
    pub largest_error: Option<f64>,
    pub share: Option<f64>,
    pub work: Option<Work>,
    pub kernel: Option<String>,
}

/// A record's `env`, less what is null or empty.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Environment(Vec<(String, String)>);

impl Environment {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }

    /// How another machine differs, in words.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let differing = |key: &&str| {
            let (own, others) = (self.get(key), other.get(key));
            // Only a missing GPU says something; the other keys are missing from older records.
            (own != others && (*key == "gpu" || own.and(others).is_some()))
                .then(|| format!("{key} {} against {}", own.unwrap_or("none"), others.unwrap_or("none")))
        };
        MACHINE.iter().filter_map(differing).collect()
    }
}

impl Record {
    /// The median, if it can be trusted.
    pub fn seconds(&self) -> Option<f64> {
        self.median.filter(|_| self.status == Status::Passed)
    }

    pub fn is_on_cpu(&self) -> bool {
        self.workload.device == "cpu" || self.environment.get("gpu").is_none()
    }

    /// The processor that ran it.
    pub fn machine(&self) -> &str {
        self.environment.get(if self.is_on_cpu() { "cpu" } else { "gpu" }).unwrap_or("CPU")
    }

    /// The workload's sizes and options.
    pub fn fields(&self) -> Map<String, Value> {
        let mut fields: Map<_, _> = serde_json::from_str(&self.fields).unwrap_or_default();
        fields.retain(|key, _| !LABELS.contains(&key.as_str()));
        fields
    }

    /// A size or an option that both have, but not alike.
    pub fn other_problem(&self, other: &Self) -> Option<String> {
        if self.fields == other.fields {
            return None;
        }
        let others = other.fields();
        let differ =
            |one: &Value, other: &Value| one != other && one.as_f64().is_none_or(|size| other.as_f64() != Some(size));
        self.fields()
            .into_iter()
            .find(|(key, own)| others.get(key).is_some_and(|value| differ(own, value)))
            .map(|(key, _)| key)
    }
}

/// The newest record of each entry, on each machine or on any, in the order in which entries first came.
///
/// Two workloads of one run that have the same name stay two, and the later gets a number.
pub fn newest(records: Vec<Record>, on_each_machine: bool) -> Vec<Record> {
    // The index of each entry's newest record, and its number among its namesakes.
    let mut kept = Vec::<(usize, usize)>::new();
    let (mut places, mut counts, mut numbers) = (HashMap::new(), HashMap::new(), HashMap::new());
    for (at, record) in records.iter().enumerate() {
        let entry = (&record.implementation, &record.workload);
        let next = || *counts.entry((entry, &record.run)).and_modify(|count| *count += 1).or_insert(0);
        let number = *numbers.entry((entry, &record.run, &record.fields)).or_insert_with(next);
        let number = if record.run.is_empty() { 0 } else { number };
        let place = *places.entry((entry, number, on_each_machine.then(|| record.machine()))).or_insert(kept.len());
        match kept.get_mut(place) {
            Some((old, _)) if records[*old].time_stamp <= record.time_stamp => *old = at,
            Some(_) => {}
            None => kept.push((at, number)),
        }
    }
    drop((places, counts, numbers));
    let mut records: Vec<_> = records.into_iter().map(Some).collect();
    let numbered = |(at, number): (usize, usize)| {
        let mut record = records[at].take()?;
        if number > 0 {
            record.workload.name += &format!(" ({})", number + 1);
        }
        Some(record)
    };
    kept.into_iter().filter_map(numbered).collect()
}

/// Items by a key, in the order in which keys first came.
pub fn grouped<T, Key: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> Key) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
