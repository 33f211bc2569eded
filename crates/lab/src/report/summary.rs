//! `summarize`: each entry's newest run, in a plain table that starts with the columns of kernels-benchmark-tools.

use std::path::PathBuf;

use undivided::Result;

use super::ensure_baseline;
use super::figure::{self, Measure, spread};
use crate::operation::Rate;
use crate::output::throughput;
use crate::records::{self, Status};
use crate::table::Table;

#[derive(Debug)]
pub struct Latency {
    pub implementation: String,
    pub workload: String,
    /// `None` unless it passed.
    pub milliseconds: Option<f64>,
}

#[derive(Debug)]
pub struct Summary {
    pub table: String,
    pub latencies: Vec<Latency>,
    pub warnings: Vec<String>,
}

pub fn summarize(files: &[PathBuf], baseline: Option<&str>) -> Result<Summary> {
    let records::Records { records, warnings } = records::read(files, false)?;
    ensure_baseline(&records, baseline)?;
    let points = figure::points(records.iter().collect(), baseline);
    let mut rows: Vec<_> =
        points.iter().flat_map(|point| point.records.iter().map(move |&record| (point, record))).collect();
    let latencies = rows.iter().map(|(point, record)| Latency {
        implementation: record.implementation.clone(),
        workload: point.label.clone(),
        milliseconds: record.seconds().map(|seconds| seconds * 1e3),
    });
    let latencies = latencies.collect();
    rows.sort_by_key(|&(_, record)| (&record.implementation, &record.workload.name));

    let ratio = format!(">vs {}", baseline.unwrap_or_default());
    let mut table =
        Table::new(&["impl", "wl", ">p50(ms)", "ok", ">TFLOP/s", ">TB/s", ">spread", "dtype", "clock", &ratio, "note"]);
    for (point, record) in rows {
        let ok = match record.status {
            Status::Passed | Status::Flagged(_) => "True",
            Status::Unchecked => "None",
            _ => "False",
        };
        let untimed = if matches!(record.status, Status::Skipped(_)) { "skipped" } else { "FAIL" };
        let rate = |rate| Measure::Throughput(rate).of(point, record).map(throughput);
        // A row without a time has only its reason, and the workload's label if the name does not tell.
        let label = (record.median.is_none() && point.label != record.workload.name).then(|| point.label.clone());
        let notes = [Some(record.status.reason().into()), label, baseline.and_then(|_| point.clock_note(record))];
        let notes: Vec<String> = notes.into_iter().flatten().filter(|note| !note.is_empty()).collect();
        let cells = [
            Some(record.implementation.clone()),
            Some(record.workload.name.clone()),
            Some(record.median.map_or(untimed.into(), |seconds| format!("{:.4}", seconds * 1e3))),
            Some(ok.into()),
            rate(Rate::Flops),
            rate(Rate::Bytes),
            spread(record),
            record.median.map(|_| record.workload.dtype.clone()),
            record.clock.clone(),
            baseline.and_then(|_| point.speed_up(record)).map(|ratio| format!("{ratio:.2}x")),
            Some(notes.join("; ")),
        ];
        table.push(cells.map(Option::unwrap_or_default), false);
    }
    Ok(Summary { table: table.text(), latencies, warnings })
}
