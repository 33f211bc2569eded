//! The table that a run prints. Column widths are fixed at the start, so each workload's rows print as soon as it ends.

use undivided::{ErrorKind, Result};

use crate::benchmark::Entry;
use crate::clock::{Method, Timing};
use crate::device::BenchDevice;
use crate::error::{self, Exception};
use crate::operation::{OURS, Rate, Workload, is_ours};
use crate::output::{duration, throughput};
use crate::statistics::geometric_mean;

const HEADINGS: [&str; 9] = ["workload", "path", "verdict", "error", "time", "TFLOP/s", "TB/s", "host", "speed-up"];
/// The columns before this one hold words and align left, like the last.
const FIRST_NUMBER: usize = 3;
/// A peer's error message is cut to this length in its row. The record has all of it.
const NOTE_CHARACTERS: usize = 160;
/// The summary names up to so many workloads of a group on which the baseline is faster.
const LISTED_LOSSES: usize = 10;

type Cells = [String; HEADINGS.len()];

/// One implementation's speed-ups over the fastest baseline in one suite and pass, each with its workload's name.
struct Group {
    title: String,
    baseline: &'static str,
    ratios: Vec<(f64, String)>,
}

#[derive(Default)]
pub struct RunTable {
    path: &'static str,
    users: Vec<String>,
    /// Zero hides a column.
    widths: [usize; 9],
    groups: Vec<Group>,
    passed: usize,
    pub failed: usize,
    /// Workloads that users' kernels declined.
    skipped: usize,
    /// Our and users' entries that did not fit in memory. They do not count as failed.
    pub too_large: usize,
    sampled: bool,
}

impl RunTable {
    pub fn new(
        device: &BenchDevice,
        workloads: &[Workload],
        peers: &[String],
        users: &[String],
        timed: bool,
    ) -> Result<Self> {
        let mut table = Self { path: device.path, users: users.to_vec(), ..Self::default() };
        let modes = workloads.iter().flat_map(|workload| workload.operation.modes());
        let rates = workloads.iter().map(|workload| Ok(workload.operation.work()?.rate)).collect::<Result<Vec<_>>>()?;
        let paths =
            modes.chain(peers.iter().chain(users).map(String::as_str)).map(|name| table.label(name).len()).max();
        let names = workloads.iter().map(|workload| workload.name.len()).max();
        let shown = |shown: bool, width: usize| if shown { width } else { 0 };
        table.widths = [
            names.unwrap_or(0).max(HEADINGS[0].len()),
            paths.unwrap_or(0).max(HEADINGS[1].len()),
            7,
            8,
            shown(timed, 10),
            shown(timed && rates.contains(&Rate::Flops), 7),
            shown(timed && rates.contains(&Rate::Bytes), 6),
            shown(timed && device.gpu().is_some(), 9),
            shown(timed && peers.len() + users.len() > 0, 8),
        ];
        Ok(table)
    }

    /// Our implementation is labelled with its path, such as `hopper`.
    fn label(&self, name: &str) -> String {
        if is_ours(name) { name.replacen(OURS, self.path, 1) } else { name.into() }
    }

    fn line(&self, cells: &Cells, note: &str) -> String {
        let cell = |(column, (text, width)): (usize, (&String, usize))| match column {
            _ if width == 0 => String::new(),
            ..FIRST_NUMBER | 8 => format!("{text:width$}  "),
            _ => format!("{text:>width$}  "),
        };
        let cells: String = cells.iter().zip(self.widths).enumerate().map(cell).collect();
        format!("{}\n", format!("{cells}{note}").trim_end())
    }

    pub fn heading(&self) -> String {
        self.line(&HEADINGS.map(String::from), "")
    }

    pub fn rows(&mut self, workload: &Workload, entries: &[Entry]) -> Result<String> {
        let (work, mut text) = (workload.operation.work()?, String::new());
        for (at, entry) in entries.iter().enumerate() {
            let (mut cells, mut notes) = (Cells::default(), Vec::new());
            let [name, label, status, largest_error, time, teraflops, terabytes, host, speed_up] = &mut cells;
            let is_user = self.users.contains(&entry.name);
            let counts = is_user || entry.is_ours();
            // Ours is compared with the peers, and a user's kernel with both.
            let baselines =
                entries.iter().filter(|other| !self.users.contains(&other.name) && (is_user || !other.is_ours()));
            let best = baselines
                .filter_map(|baseline| Some((baseline.seconds()?, baseline)))
                .min_by(|one, other| one.0.total_cmp(&other.0));
            (*name, *label) = (workload.name.clone(), self.label(&entry.name));
            match &entry.outcome {
                Ok(measured) => {
                    let verdict = &measured.verdict;
                    self.sampled |= verdict.sampled;
                    *status =
                        if entry.passed() { "ok" } else { "FAIL" }.to_owned() + if verdict.sampled { "*" } else { "" };
                    *largest_error = verdict.largest_error.map(|error| format!("{error:.1e}")).unwrap_or_default();
                    notes.extend(verdict.failures.iter().cloned().chain(measured.warnings()));
                    notes.extend(measured.kernel.clone());
                    if let Some(timing) = &measured.timing {
                        *time = duration(timing.median());
                        let rate = if work.rate == Rate::Flops { teraflops } else { terabytes };
                        *rate = throughput(work.throughput(timing.median()));
                        *host = timing.host.map(duration).unwrap_or_default();
                        let without_graph = timing.host.is_some() && timing.method != Method::Graph;
                        notes.extend(without_graph.then(|| "timed without a graph".into()));
                    }
                }
                Err(error) => {
                    *status = match error.kind() {
                        ErrorKind::Unsupported if !entry.is_ours() => "skipped",
                        ErrorKind::OutOfMemory => "NO ROOM",
                        _ => "ERROR",
                    }
                    .into();
                    let max = if counts { usize::MAX } else { NOTE_CHARACTERS };
                    notes.push(error::message(error).replace('\n', " ").chars().take(max).collect());
                }
            }
            if let Some((seconds, (best, baseline))) = entry.seconds().zip(best).filter(|_| counts) {
                *speed_up = format!("{:.2}x", best / seconds);
                notes.push(format!("over {}", self.label(&baseline.name)));
                self.add_ratio(workload, label, if is_user { "other" } else { "peer" }, best / seconds);
            }
            let limit =
                entry.outcome.as_ref().ok().and_then(|measured| measured.timing.as_ref()).and_then(Timing::cpu_peak);
            if let Some((seconds, limit)) = entry.seconds().zip(limit) {
                let fraction = work.flops as f64 / seconds / limit;
                notes.push(format!("{:.0}% of the cores' {}", fraction * 100.0, throughput(limit / 1e12)));
            }
            if at == 0 && workload.scaled_down {
                notes.push(format!("scaled down to {}", workload.operation.describe()));
            }
            match &entry.outcome {
                _ if !counts => {}
                Err(error) if is_user && error.kind() == ErrorKind::Unsupported => self.skipped += 1,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => self.too_large += 1,
                _ if entry.passed() => self.passed += 1,
                _ => self.failed += 1,
            }
            text += &self.line(&cells, &notes.join("; "));
            text.extend(entry.outcome.as_ref().err().and_then(Exception::within).map(|raised| raised.traceback));
        }
        Ok(text)
    }

    fn add_ratio(&mut self, workload: &Workload, label: &str, baseline: &'static str, ratio: f64) {
        let (title, ratio) =
            (format!("{} {}, {label}", workload.suite, workload.operation.pass()), (ratio, workload.name.clone()));
        match self.groups.iter_mut().find(|group| group.title == title) {
            Some(group) => group.ratios.push(ratio),
            None => self.groups.push(Group { title, baseline, ratios: vec![ratio] }),
        }
    }

    pub fn summary(&self) -> String {
        let mut text = String::from("\n");
        if self.sampled {
            text += "* checked on seeded rows, with the edges of tiles; the rest only for NaN\n";
        }
        for Group { title, baseline, ratios } in &self.groups {
            let mean = geometric_mean(ratios.iter().map(|&(ratio, _)| ratio));
            let mut sorted: Vec<_> = ratios.iter().collect();
            sorted.sort_by(|one, other| one.0.total_cmp(&other.0));
            let ((min, name), count) = (sorted[0], ratios.len());
            text += &format!(
                "{title}: {mean:.2}x the best {baseline} (geometric mean of {count}); least {min:.2}x, {name}\n"
            );
            let losses = sorted.iter().take(LISTED_LOSSES).skip(1).filter(|(ratio, _)| *ratio < 1.0);
            text.extend(losses.map(|(ratio, name)| format!("  then {ratio:.2}x, {name}\n")));
        }
        let too_large =
            if self.too_large > 0 { format!(", {} did not fit in memory", self.too_large) } else { String::new() };
        let skipped = if self.skipped > 0 { format!(", {} skipped", self.skipped) } else { String::new() };
        text + &format!("{} passed, {} failed{skipped}{too_large}\n", self.passed, self.failed)
    }
}
