//! `undivided compare`: what has changed between two files of records.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use rayon::prelude::*;
use undivided::Result;

use crate::files::shortened;
use crate::output::{duration, print, warn};
use crate::records::{self, Record, Status};
use crate::statistics::{LogRatio, geometric_mean, quantile};
use crate::table::{self, Table};

/// The significance level of each interval, and of the comparison as a whole.
const ALPHA: f64 = 0.05;
/// A run's samples are taken within a second, so they understate the variance between runs. That is modelled as a
/// multiple of the squared standard error: the entry's own, or the median entry's if that is larger.
const GPU_DRIFT: f64 = 1.0;
const CPU_DRIFT: f64 = 4.0;
/// When other processes took CPU time from both runs, this fraction of it may have hit only one.
const CONTENTION_MARGIN: f64 = 0.25;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    #[value(alias = "md")]
    Markdown,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "OLD.jsonl")]
    old: PathBuf,
    #[arg(value_name = "NEW.jsonl")]
    new: PathBuf,
    /// The fraction by which a time may change and count as the same
    #[arg(long, default_value_t = 0.03, value_parser = threshold)]
    threshold: f64,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

fn threshold(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|fraction| (0.0..1.0).contains(fraction))
        .ok_or("expected a fraction in [0, 1), such as 0.03")
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    NewlyFailing,
    Missing,
    Slower,
    StillFailing,
    Inconclusive,
    Same,
    Faster,
    Fixed,
    New,
    Skipped,
}

impl Outcome {
    const WORDS: [&str; 10] = [
        "newly failing",
        "missing",
        "slower",
        "still failing",
        "inconclusive",
        "same",
        "faster",
        "fixed",
        "new",
        "skipped",
    ];

    fn word(self) -> &'static str {
        Self::WORDS[self as usize]
    }

    fn is_regression(self) -> bool {
        self <= Self::Slower
    }
}

struct Row<'a> {
    /// The newer of the two, where there are both.
    record: &'a Record,
    old_seconds: Option<f64>,
    new_seconds: Option<f64>,
    outcome: Outcome,
    log_ratio: Option<LogRatio>,
    /// The part of the log ratio that CPU contention from other processes may explain.
    contention: f64,
    margin: Option<f64>,
    note: String,
}

impl<'a> Row<'a> {
    /// A row with a log ratio is inconclusive until it is classified.
    fn new(record: &'a Record, old: Option<&Record>, new: Option<&Record>) -> Self {
        let (mut log_ratio, mut note) = (None, shortened(new.map_or("", |new| new.status.reason()), 200));
        let passed = |record: &Record| record.status.is_sound();
        let outcome = match (old, new) {
            (Some(Record { status: Status::Skipped(_), .. }), None) => Outcome::Skipped,
            (_, None) => Outcome::Missing,
            (Some(old), Some(new)) if old.status.is_failure() && new.status.is_failure() => Outcome::StillFailing,
            (_, Some(new)) if new.status.is_failure() => Outcome::NewlyFailing,
            (Some(old), Some(new)) if passed(old) && !passed(new) => Outcome::Missing,
            (_, Some(new)) if !passed(new) => Outcome::Skipped,
            (Some(old), _) if old.status.is_failure() => Outcome::Fixed,
            (Some(old), Some(new)) if passed(old) => {
                if let Some(key) = old.other_problem(new) {
                    note = format!("the workloads differ in {}", crate::files::printable(&key));
                } else if old.samples.is_empty() || new.samples.is_empty() {
                    note = "it was not timed".into();
                } else {
                    log_ratio = Some(LogRatio::new(&old.samples, &new.samples));
                    let clocks = old.clock.as_ref().zip(new.clock.as_ref()).filter(|(old, new)| old != new);
                    note = clocks.map(|(old, new)| format!("its clock was {old} and is {new}")).unwrap_or_default();
                }
                Outcome::Inconclusive
            }
            _ => Outcome::New,
        };
        let [before, after] =
            [old, new].map(|record| (1.0 - record.map_or(0.0, |record| record.waited.clamp(0.0, 0.999))).ln());
        let contention = (after - before).abs() - CONTENTION_MARGIN * after.max(before);
        Self {
            record,
            contention,
            old_seconds: old.and_then(Record::seconds),
            new_seconds: new.and_then(Record::seconds),
            outcome,
            log_ratio,
            margin: None,
            note,
        }
    }

    /// `median_variance` is taken over all `count` timed entries.
    fn classify(&mut self, threshold: f64, median_variance: f64, count: usize) {
        let Some(log_ratio) = self.log_ratio else { return };
        let drift = if self.record.is_on_cpu() { CPU_DRIFT } else { GPU_DRIFT }
            * log_ratio.variance().unwrap_or(0.0).max(median_variance);
        let (contention, margin_at) = (self.contention, |alpha| log_ratio.margin(alpha, drift));
        self.margin = margin_at(ALPHA).map(|margin| margin + contention);
        let Some(margin) = self.margin else { return self.note = "one sample shows no noise".into() };
        let (size, bound) = (log_ratio.mean.abs(), threshold.ln_1p());
        // Bonferroni's correction: among many entries, some leave their interval by chance.
        let stands_out = || margin_at(ALPHA / count as f64).is_some_and(|margin| size > margin + contention);
        if size - margin > bound && stands_out() {
            self.outcome = if log_ratio.mean > 0.0 { Outcome::Slower } else { Outcome::Faster };
        } else if size + margin <= bound + 1e-9 {
            self.outcome = Outcome::Same;
        } else if contention > bound && self.note.is_empty() {
            self.note = "other processes took a part of the CPU".into();
        }
    }

    fn cells(&self) -> [String; 8] {
        let [old, new] = [self.old_seconds, self.new_seconds].map(|seconds| seconds.map(duration).unwrap_or_default());
        let interval = |(log_ratio, margin): (LogRatio, f64)| {
            format!("{:.3} to {:.3}", (log_ratio.mean - margin).exp(), (log_ratio.mean + margin).exp().min(1e6))
        };
        [
            self.record.workload.name.clone(),
            self.record.implementation.clone(),
            old,
            new,
            self.log_ratio.map(|log_ratio| format!("{:.3}", log_ratio.mean.exp())).unwrap_or_default(),
            self.log_ratio.zip(self.margin).map(interval).unwrap_or_default(),
            self.outcome.word().into(),
            self.note.clone(),
        ]
    }
}

/// The rows, worst first, and the differences between the two machines.
fn rows<'a>(old: &'a [Record], new: &'a [Record], threshold: f64) -> (Vec<Row<'a>>, BTreeSet<String>) {
    let key = |record: &'a Record| (&record.implementation, &record.workload);
    let mut unmatched: HashMap<_, _> = old.iter().map(|record| (key(record), record)).collect();
    let pairs: Vec<_> = new.iter().map(|record| (record, unmatched.remove(&key(record)))).collect();
    let mut rows: Vec<_> = pairs.par_iter().map(|&(new, old)| Row::new(new, old, Some(new))).collect();
    rows.extend(old.iter().filter(|old| unmatched.contains_key(&key(old))).map(|old| Row::new(old, Some(old), None)));

    let variances: Vec<_> = rows.iter().filter_map(|row| row.log_ratio?.variance()).collect();
    let median_variance = if variances.is_empty() { 0.0 } else { quantile(&variances, 0.5) };
    rows.par_iter_mut().for_each(|row| row.classify(threshold, median_variance, variances.len()));
    let slowdown = |row: &Row| row.log_ratio.map_or(f64::NEG_INFINITY, |log_ratio| log_ratio.mean);
    rows.sort_by(|one, other| one.outcome.cmp(&other.outcome).then(slowdown(other).total_cmp(&slowdown(one))));

    let mut matched: Vec<_> =
        pairs.iter().filter_map(|&(new, old)| Some((&old?.environment, &new.environment))).collect();
    if matched.is_empty() {
        matched.extend(old.last().zip(new.last()).map(|(old, new)| (&old.environment, &new.environment)));
    }
    matched.dedup();
    (rows, matched.into_iter().flat_map(|(old, new)| records::differences(old, new)).take(8).collect())
}

fn summary(rows: &[Row], threshold: f64) -> String {
    let counts = rows.chunk_by(|one, other| one.outcome == other.outcome);
    let counts: Vec<_> = counts.map(|rows| format!("{} {}", rows.len(), rows[0].outcome.word())).collect();
    let ratios: Vec<_> = rows.iter().filter_map(|row| Some(row.log_ratio?.mean.exp())).collect();
    let mean = (!ratios.is_empty())
        .then(|| format!("; geometric mean of the ratios {:.3}", geometric_mean(ratios.into_iter())));
    format!("{} (threshold {:.1}%){}", counts.join(", "), threshold * 100.0, mean.unwrap_or_default())
}

/// Prints the comparison, and returns whether anything has regressed.
pub fn compare(arguments: &Arguments) -> Result<bool> {
    let newest = |path: &PathBuf| {
        let read = records::read(&[path], false)?;
        read.warnings.iter().for_each(|warning| warn(warning));
        Result::<_>::Ok(read.records)
    };
    let (old, new) = (newest(&arguments.old)?, newest(&arguments.new)?);
    let (rows, differences) = rows(&old, &new, arguments.threshold);
    let mut table = Table::new(&["workload", "impl", ">old", ">new", ">new/old", ">95% interval", "verdict", "note"]);
    let cells: Vec<_> = rows.par_iter().map(|row| (row.cells(), row.outcome.is_regression())).collect();
    cells.into_iter().for_each(|(cells, is_regression)| table.push(cells, is_regression));

    let (summary, differences) = (summary(&rows, arguments.threshold), Vec::from_iter(differences).join("; "));
    let warning = (!differences.is_empty()).then(|| format!("the machines differ: {differences}"));
    warning.iter().for_each(|warning| warn(warning));
    print(&match arguments.format {
        Format::Table => format!("{}\n{summary}\n", table.text()),
        Format::Markdown => {
            let warning = warning.map(|warning| format!("**Warning:** {}\n\n", table::markdown(&warning)));
            format!("{}{}\n{summary}\n", warning.unwrap_or_default(), table.markdown())
        }
    })?;
    Ok(rows.iter().any(|row| row.outcome.is_regression()))
}
