//! `undivided report`: records as one file of HTML, SVG or Markdown.

mod axis;
mod chart;
mod figure;
mod pages;
mod scale;
mod summary;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use undivided::Result;

use self::figure::{Figure, Point};
pub use self::summary::{Summary, summarize};
use crate::error::invalid;
use crate::files::{shortened, unreadable};
use crate::operation::OURS;
use crate::output::warn;
use crate::records::{self, Family, Record, grouped};
use crate::statistics::geometric_mean;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "FILE.jsonl")]
    pub files: Vec<PathBuf>,
    /// Where to write it. The extension picks the format
    #[arg(long, value_name = "FILE.{html,svg,md}")]
    pub out: PathBuf,
    /// Give speed-ups over this implementation [default: the fastest other]
    #[arg(long, value_name = "NAME")]
    pub baseline: Option<String>,
}

#[derive(Default)]
pub struct Style {
    /// The baseline of speed-ups. By default it is the fastest other implementation.
    pub baseline: Option<String>,
    /// Gives an SVG the id `figure--ID`, and its lines ids too, for a page that styles them.
    pub figure_id: Option<String>,
}

/// The records of one suite and pass on one machine.
struct Section<'a> {
    title: String,
    machine: &'a str,
    baseline: Option<&'a str>,
    /// One for each workload.
    points: Vec<Point<'a>>,
}

impl<'a> Section<'a> {
    fn new(records: Vec<&'a Record>, baseline: Option<&'a str>) -> Self {
        let (first, Family { suite, operation, pass }) = (records[0], &records[0].family);
        let same_type = records.iter().all(|record| record.workload.dtype == first.workload.dtype);
        let words = [operation, pass].into_iter().chain(same_type.then_some(&first.workload.dtype));
        let words = words.filter(|word| !word.is_empty()).cloned().collect::<Vec<_>>().join(" ");
        // Without a suite, the title is the prefix that all names share.
        let prefix = first.workload.name.split('_').next();
        let shared = prefix.filter(|start| records.iter().all(|record| record.workload.name.starts_with(start)));
        let name = if suite.is_empty() { shared.unwrap_or("workloads") } else { suite };
        let title = if words.is_empty() { name.into() } else { format!("{name}: {words}") };
        Self { title, machine: first.machine(), baseline, points: figure::points(records, baseline) }
    }

    fn records(&self) -> impl Iterator<Item = &'a Record> {
        self.points.iter().flat_map(|point| point.records.iter().copied())
    }

    fn figures(&self) -> Vec<Figure<'_>> {
        axis::figures(&self.points)
    }

    /// Our mean speed-up over the baseline, or without a record of ours, the best implementation's.
    fn headline(&self) -> Option<String> {
        let ratios = self
            .points
            .iter()
            .flat_map(|point| point.records.iter().filter_map(|&record| Some((record, point.speed_up(record)?))));
        let ratios = ratios.filter(|(record, _)| Some(record.implementation.as_str()) != self.baseline);
        let means = grouped(ratios, |(record, _)| &record.implementation).into_iter().map(|ratios| {
            (ratios[0].0.implementation.as_str(), geometric_mean(ratios.iter().map(|&(_, ratio)| ratio)), ratios.len())
        });
        let (name, mean, count) =
            means.max_by(|one, other| (one.0 == OURS).cmp(&(other.0 == OURS)).then(one.1.total_cmp(&other.1)))?;
        let over = if count > 1 { format!(" (geometric mean of {count})") } else { String::new() };
        Some(format!("{name} has {mean:.2}× the speed of {}{over}", self.baseline.unwrap_or("the fastest other")))
    }
}

fn sections<'a>(records: &'a [Record], baseline: Option<&'a str>) -> Vec<Section<'a>> {
    let families = grouped(records, |record| (record.machine(), &record.family));
    families.into_iter().map(|records| Section::new(records, baseline)).collect()
}

fn ensure_baseline(records: &[Record], baseline: Option<&str>) -> Result<()> {
    let Some(name) = baseline.filter(|name| records.iter().all(|record| record.implementation != *name)) else {
        return Ok(());
    };
    let known: BTreeSet<_> = records.iter().map(|record| record.implementation.as_str()).collect();
    let known = shortened(&Vec::from_iter(known).join(", "), 400);
    Err(invalid(format!("expected a baseline that has records ({known}), got {name:?}")))
}

/// Writes the report, and returns the warnings from reading the records.
pub fn report(files: &[PathBuf], out: &Path, style: &Style) -> Result<Vec<String>> {
    let page = page_for(out)?;
    let records::Records { records, warnings } = records::read(files, true)?;
    ensure_baseline(&records, style.baseline.as_deref())?;
    (out.parent().map_or(Ok(()), std::fs::create_dir_all))
        .and_then(|()| std::fs::write(out, page(&sections(&records, style.baseline.as_deref()), style)))
        .map_err(|error| invalid(format!("{} cannot be written: {error}", out.display())))?;
    Ok(warnings)
}

fn page_for(out: &Path) -> Result<fn(&[Section], &Style) -> String> {
    match out.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("html" | "htm") => Ok(pages::html),
        Some("svg") => Ok(pages::svg),
        Some("md" | "markdown") => Ok(pages::markdown),
        _ => Err(invalid(format!("expected the report's name to end in .html, .svg or .md, got {}", out.display()))),
    }
}

/// The command overwrites only an earlier report, since a typo may name a README.
pub fn command(Arguments { files, out, baseline }: &Arguments) -> Result<()> {
    page_for(out)?;
    let mut start = Vec::new();
    if out.is_file() {
        let read = File::open(out).and_then(|file| file.take(1 << 10).read_to_end(&mut start));
        read.map_err(|error| unreadable(out, error))?;
    }
    let start = String::from_utf8_lossy(&start);
    if !start.trim().is_empty() && !pages::is_report(&start) {
        return Err(invalid(format!("{} holds something other than a report, and is left as it is", out.display())));
    }
    let warnings = report(files, out, &Style { baseline: baseline.clone(), figure_id: None })?;
    warnings.iter().for_each(|warning| warn(warning));
    Ok(())
}
