//! Keeps the newest record of each entry while a file streams past.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

use super::Record;

/// The memory that displaying an entry takes, apart from its strings: a record, a row and its cells.
const ENTRY_BYTES: usize = 2500;
/// The memory of a hash map's entry, allowing for the map to double.
const KEY_BYTES: usize = 64;

/// Different workloads with one name in one run stay separate entries, and the later ones get a number.
#[derive(Default)]
pub struct Newest {
    on_each_machine: bool,
    /// Each record with that number, in order of first appearance.
    kept: Vec<(Record, usize)>,
    /// The keys are hashes, so that a replaced record leaves almost no memory behind.
    places: HashMap<u64, usize>,
    counts: HashMap<u64, usize>,
    numbers: HashMap<u64, usize>,
    hasher: RandomState,
    text_bytes: usize,
}

fn text_bytes(record: &Record) -> usize {
    let Record { implementation, workload, fields, status, kernel, samples, environment, .. } = record;
    let texts = [implementation, &workload.name, &**fields, status.reason(), kernel.as_deref().unwrap_or_default()];
    let own_environment = std::sync::Arc::strong_count(environment) == 1;
    let of_environment = environment.iter().filter(|_| own_environment).map(|(key, text)| 96 + key.len() + text.len());
    // A text is copied into a cell, and from there into the output.
    3 * texts.map(str::len).iter().sum::<usize>() + 8 * samples.len() + of_environment.sum::<usize>()
}

impl Newest {
    pub fn new(on_each_machine: bool) -> Self {
        Self { on_each_machine, ..Self::default() }
    }

    fn key(&self, of: impl Hash) -> u64 {
        self.hasher.hash_one(of)
    }

    pub fn add(&mut self, record: Record) {
        let entry = (&record.implementation, &record.workload);
        let mut number = 0;
        if !record.run.is_empty() {
            let (name, problem) = (self.key((entry, &record.run)), self.key((entry, &record.run, &record.fields)));
            let next = || *self.counts.entry(name).and_modify(|count| *count += 1).or_insert(0);
            number = *self.numbers.entry(problem).or_insert_with(next);
        }
        let key = self.key((entry, number, self.on_each_machine.then(|| record.machine())));
        let place = *self.places.entry(key).or_insert(self.kept.len());
        match self.kept.get_mut(place) {
            Some((old, _)) if old.time_stamp > record.time_stamp => {}
            Some((old, _)) => {
                self.text_bytes = (self.text_bytes + text_bytes(&record)).saturating_sub(text_bytes(old));
                *old = record;
            }
            None => {
                self.text_bytes += text_bytes(&record);
                self.kept.push((record, number));
            }
        }
    }

    pub fn entries(&self) -> usize {
        self.kept.len()
    }

    /// An estimate of the peak memory for displaying the entries.
    pub fn needed_bytes(&self) -> usize {
        self.kept.len() * ENTRY_BYTES + self.text_bytes + (self.counts.len() + self.numbers.len()) * KEY_BYTES
    }

    pub fn into_records(self) -> Vec<Record> {
        let numbered = |(mut record, number): (Record, usize)| {
            if number > 0 {
                record.workload.name += &format!(" ({})", number + 1);
            }
            record
        };
        self.kept.into_iter().map(numbered).collect()
    }
}
