//! `undivided report`: records as one file of HTML, SVG or Markdown.

mod axis;
mod chart;
mod figure;
mod pages;
mod scale;

use std::path::{Path, PathBuf};

use undivided::{Error, ErrorKind, Result};

use self::figure::{Figure, Point};
use crate::grid::Grid;
use crate::operation::OURS;
use crate::records::{self, Record, Status, grouped};
use crate::statistics::geometric_mean;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FILE.jsonl")]
    pub files: Vec<PathBuf>,
    /// Where to write it. The ending picks the format
    #[arg(long, value_name = "FILE.{html,svg,md}")]
    pub out: PathBuf,
}

/// The records of one suite and pass on one machine.
struct Section<'a> {
    title: String,
    machine: &'a str,
    /// By workload.
    points: Vec<Point<'a>>,
}

impl<'a> Section<'a> {
    fn new(records: Vec<&'a Record>) -> Self {
        let (first, [suite, operation, pass]) = (records[0], &records[0].family);
        let same_type = records.iter().all(|record| record.workload.dtype == first.workload.dtype);
        let words = [operation, pass].into_iter().chain(same_type.then_some(&first.workload.dtype));
        let words = words.filter(|word| !word.is_empty()).cloned().collect::<Vec<_>>().join(" ");
        // Without a suite, the start that all names share stands for it.
        let shared = first
            .workload
            .name
            .split('_')
            .next()
            .filter(|start| records.iter().all(|record| record.workload.name.starts_with(start)));
        let name = if suite.is_empty() { shared.unwrap_or("workloads") } else { suite };
        let title = if words.is_empty() { name.into() } else { format!("{name}: {words}") };
        let points = grouped(records, |record| &record.workload).into_iter().map(Point::new).collect();
        Self { title, machine: first.machine(), points }
    }

    fn records(&self) -> impl Iterator<Item = &'a Record> {
        self.points.iter().flat_map(|point| point.records.iter().copied())
    }

    fn figures(&self) -> Vec<Figure<'_>> {
        axis::figures(&self.points)
    }

    /// How ours fares against the fastest other, or else how the fastest of all does.
    fn headline(&self) -> Option<String> {
        let ratios = self
            .points
            .iter()
            .flat_map(|point| point.records.iter().filter_map(|&record| Some((record, point.speed_up(record)?))));
        let means = grouped(ratios, |(record, _)| &record.implementation).into_iter().map(|ratios| {
            (ratios[0].0.implementation.as_str(), geometric_mean(ratios.iter().map(|&(_, ratio)| ratio)), ratios.len())
        });
        let (name, mean, count) =
            means.max_by(|one, other| (one.0 == OURS).cmp(&(other.0 == OURS)).then(one.1.total_cmp(&other.1)))?;
        let over = if count > 1 { format!(" (geometric mean of {count})") } else { String::new() };
        Some(format!("{name} has {mean:.2}× the speed of the fastest other{over}"))
    }
}

fn sections(records: &[Record]) -> Vec<Section<'_>> {
    grouped(records, |record| (record.machine(), &record.family)).into_iter().map(Section::new).collect()
}

/// Writes the report, and gives the warnings about its files.
pub fn report(files: &[PathBuf], out: &Path) -> Result<Vec<String>> {
    let wrong = |why: String| Error::new(ErrorKind::Value, format!("the report's file is {}{why}", out.display()));
    let page = match out.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("html" | "htm") => pages::html,
        Some("svg") => pages::svg,
        Some("md" | "markdown") => pages::markdown,
        _ => return Err(wrong("; a name that ends in .html, .svg or .md would fit".into())),
    };
    let records::Records { records, warnings } = records::read(files)?;
    let newest = records::newest(records, true);
    (out.parent().map_or(Ok(()), std::fs::create_dir_all))
        .and_then(|()| std::fs::write(out, page(&sections(&newest))))
        .map_err(|error| wrong(format!(", which cannot be written: {error}")))?;
    Ok(warnings)
}

/// An implementation, a workload, and its milliseconds if it passed.
pub type Latency = (String, String, Option<f64>);

/// Each entry's newest run, as kernels-benchmark-tools prints it and as numbers, and the warnings about the files.
pub fn summarize(files: &[PathBuf]) -> Result<(String, Vec<Latency>, Vec<String>)> {
    let records::Records { records, warnings } = records::read(files)?;
    let mut newest = records::newest(records, false);
    let latency = |record: &Record| {
        (record.implementation.clone(), record.workload.name.clone(), record.seconds().map(|seconds| seconds * 1e3))
    };
    let latencies = newest.iter().map(latency).collect();
    newest.sort_by(|one, other| {
        (&one.implementation, &one.workload.name).cmp(&(&other.implementation, &other.workload.name))
    });
    let mut grid = Grid::new(&["impl", "wl", ">p50(ms)", "ok", "note"]);
    for record in newest {
        let time = record.median.map_or("FAIL".into(), |seconds| format!("{:.4}", seconds * 1e3));
        let ok = if matches!(record.status, Status::Passed | Status::Flagged(_)) { "True" } else { "False" };
        grid.push([record.implementation, record.workload.name, time, ok.into(), record.status.reason().into()], false);
    }
    Ok((grid.text(), latencies, warnings))
}
