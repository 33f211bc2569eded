//! A report in each format.

use std::collections::BTreeSet;

use super::chart::{self, Chart, SeriesStyles, WIDTH};
use super::figure::{Figure, Measure, spread};
use super::{Section, Style};
use crate::operation::Rate;
use crate::output::{duration, throughput};
use crate::records::{Record, Status};
use crate::table::{self, Table, xml};

/// Limits that keep a report small enough for a browser. It says what it leaves out.
const MAX_SECTIONS: usize = 100;
const MAX_FIGURES: usize = 100;
const MAX_ROWS: usize = 5000;
const MAX_FAILURES: usize = 1000;
/// For each figure.
const MAX_CLIFFS: usize = 12;
const VERSIONS: [&str; 5] = ["undivided", "torch", "cuda", "cudnn", "driver"];
const SVG_CLASS: &str = "class=\"chart\" role=\"img\"";

/// Whether a file that has this `start` is one of these pages.
pub fn is_report(start: &str) -> bool {
    match start.lines().next().unwrap_or_default() {
        "<!doctype html>" => start.contains("<title>Benchmark report</title>"),
        first => first == "# Benchmark report" || (first.starts_with("<svg ") && first.contains(SVG_CLASS)),
    }
}

/// A part of a page.
enum Block<'a> {
    Heading(u8, String),
    /// A CSS class and the text.
    Text(&'static str, String),
    Table(Table),
    Figure(Figure<'a>),
}

fn left_out<'a>(count: usize, max: usize, what: &str) -> Option<Block<'a>> {
    (count > max).then(|| Block::Text("muted", format!("{} more {what} are left out.", count - max)))
}

fn setting(section: &Section) -> String {
    let newest = section.records().max_by_key(|record| &record.time_stamp);
    let versions = VERSIONS.iter().filter_map(|key| Some(format!("{key} {}", newest?.environment.get(*key)?)));
    let day = newest.and_then(|record| record.time_stamp.get(..10)).map(Into::into);
    let clocks: BTreeSet<_> = section.records().filter_map(|record| record.clock.as_deref()).collect();
    let clocks = (!clocks.is_empty()).then(|| format!("clock: {}", Vec::from_iter(clocks).join(", ")));
    [section.machine.to_owned()].into_iter().chain(clocks).chain(versions).chain(day).collect::<Vec<_>>().join(" · ")
}

fn table(section: &Section, max: usize) -> Table {
    let ratio = section.baseline.map_or(">speed-up".into(), |baseline| format!(">speed-up over {baseline}"));
    let mut table = Table::new(&[
        "workload",
        "impl",
        "verdict",
        ">error",
        ">time",
        ">TFLOP/s",
        ">TB/s",
        &ratio,
        ">of limit",
        ">spread",
        "dtype",
        "clock",
        ">host",
        ">first call",
        ">memory",
        "kernel",
        "note",
    ]);
    let records = section.points.iter().flat_map(|point| point.records.iter().map(move |&record| (point, record)));
    for (point, record) in records.take(max) {
        let text = |measure: Measure| measure.of(point, record).map(|value| measure.text(value));
        let rate = |rate| Measure::Throughput(rate).of(point, record).map(throughput);
        let cells = [
            Some(record.workload.name.clone()),
            Some(record.implementation.clone()),
            Some(record.status.word().into()),
            record.largest_error.map(|error| Measure::Error.text(error)),
            record.median.map(duration),
            rate(Rate::Flops),
            rate(Rate::Bytes),
            text(Measure::SpeedUp),
            text(Measure::FractionOfPeak),
            spread(record),
            Some(record.workload.dtype.clone()),
            record.clock.clone(),
            record.host.map(duration),
            record.first_call.map(duration),
            record.peak_bytes.map(|bytes| format!("{:.1} MB", bytes / 1e6)),
            record.kernel.clone(),
            // Failures have a table of their own.
            point.clock_note(record).or((!record.status.is_failure()).then(|| record.status.reason().into())),
        ];
        table.push(cells.map(Option::unwrap_or_default), record.status.is_failure());
    }
    table
}

fn cliffs<'a>(figure: &Figure) -> Vec<Block<'a>> {
    let mut cliffs = Vec::new();
    for (series, measure) in figure.series().iter().flat_map(|series| Measure::ALL.map(|measure| (series, measure))) {
        for pair in figure.cliffs(series, measure) {
            let [before, after] = pair.map(|mark| mark.value(measure).unwrap_or_default());
            cliffs.push((after / before, pair, measure));
        }
    }
    cliffs.sort_by(|one, other| one.0.total_cmp(&other.0));
    let words = cliffs.iter().take(MAX_CLIFFS).map(|&(fraction, pair, measure)| {
        let [before, after] = pair.map(|mark| {
            format!("{} at {}", measure.text(mark.value(measure).unwrap_or_default()), mark.record.workload.name)
        });
        let (name, fall) = (&pair[0].record.implementation, 100.0 * (1.0 - fraction));
        Block::Text("", format!("Cliff: {name} falls by {fall:.0}%, from {before} to {after}."))
    });
    words.chain(left_out(cliffs.len(), MAX_CLIFFS, "cliffs")).collect()
}

fn failures<'a>(sections: &[Section]) -> Vec<Block<'a>> {
    let records = || sections.iter().flat_map(Section::records);
    let failures: Vec<&Record> = records().filter(|record| record.status.is_failure()).collect();
    let ran = records().filter(|record| record.status.word() != "skipped").count();
    let unchecked = records().filter(|record| record.status == Status::Unchecked).count();
    if failures.is_empty() && unchecked > 0 {
        return vec![Block::Text("bad", format!("{unchecked} of {ran} results have no reference. None failed."))];
    } else if failures.is_empty() {
        return vec![Block::Text("good", format!("All {ran} results passed their checks."))];
    }
    let mut table = Table::new(&["workload", "impl", "verdict", "note"]);
    for Record { workload, implementation, status, .. } in failures.iter().take(MAX_FAILURES) {
        table.push([workload.name.as_str(), implementation, status.word(), status.reason()].map(String::from), true);
    }
    let blocks = [Block::Text("bad", format!("{} of {ran} results failed.", failures.len())), Block::Table(table)];
    blocks.into_iter().chain(left_out(failures.len(), MAX_FAILURES, "failures")).collect()
}

fn blocks<'a>(sections: &'a [Section]) -> Vec<Block<'a>> {
    let mut blocks = vec![Block::Heading(1, "Benchmark report".into())];
    blocks.extend(failures(sections));
    let (rows, mut room) = (MAX_ROWS / sections.len().clamp(1, MAX_SECTIONS), MAX_FIGURES);
    for section in sections.iter().take(MAX_SECTIONS) {
        blocks.extend([Block::Heading(2, section.title.clone()), Block::Text("muted", setting(section))]);
        blocks.extend(section.headline().map(|headline| Block::Text("", headline + ".")));
        let figures = section.figures();
        let (count, drawn) = (figures.len(), figures.len().min(room));
        for figure in figures.into_iter().take(drawn) {
            let cliffs = cliffs(&figure);
            blocks.extend([Block::Figure(figure)].into_iter().chain(cliffs));
        }
        room -= drawn;
        blocks.extend(left_out(count, drawn, "figures"));
        blocks.push(Block::Table(table(section, rows)));
        blocks.extend(left_out(section.records().count(), rows, "rows"));
    }
    blocks.extend(left_out(sections.len(), MAX_SECTIONS, "suites"));
    blocks
}

/// Wraps a chart in an SVG with its own background, so that it is legible on any page.
fn framed(attributes: &str, body: &str, height: f64) -> String {
    let card = format!(
        "<rect class=\"card\" x=\"0.5\" y=\"0.5\" width=\"{}\" height=\"{}\" rx=\"8\"/>",
        WIDTH - 1.0,
        height - 1.0
    );
    format!("<svg {attributes}{SVG_CLASS} viewBox=\"0 0 {WIDTH} {height}\">\n{card}\n{body}</svg>\n")
}

pub fn html(sections: &[Section], _: &Style) -> String {
    let mut styles = SeriesStyles::default();
    let block = |block: Block| match block {
        Block::Heading(level, text) => format!("<h{level}>{}</h{level}>\n", xml(&text)),
        Block::Text(class, text) => format!("<p class=\"{class}\">{}</p>\n", xml(&text)),
        Block::Table(table) => table.html(),
        Block::Figure(figure) => {
            let mut chart = Chart::new(&figure, &mut styles);
            if !figure.facet.is_empty() {
                chart.caption("strong", &figure.facet);
            }
            chart.legend();
            chart.panels(&figure.measures());
            framed("", &chart.svg, chart.height)
        }
    };
    let body: String = blocks(sections).into_iter().map(block).collect();
    let style = [include_str!("page.css"), chart::STYLE].concat();
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Benchmark report</title>\n<style>\n{style}</style>\n{body}</html>\n"
    )
}

pub fn markdown(sections: &[Section], _: &Style) -> String {
    let block = |block: Block| match block {
        Block::Heading(level, text) => Some(format!("{} {}\n", "#".repeat(level.into()), table::markdown(&text))),
        Block::Text("bad", text) => Some(format!("**{}**\n", table::markdown(&text))),
        Block::Text(_, text) => Some(table::markdown(&text) + "\n"),
        Block::Table(table) => Some(table.markdown()),
        Block::Figure(_) => None,
    };
    blocks(sections).into_iter().filter_map(block).collect::<Vec<_>>().join("\n")
}

/// Throughput, time and the speed-up over a baseline, with the failures in words.
pub fn svg(sections: &[Section], style: &Style) -> String {
    let (mut styles, mut body, mut height) = (SeriesStyles::new(style.figure_id.is_some()), String::new(), 0.0);
    let mut figures =
        sections.iter().flat_map(|section| section.figures().into_iter().map(move |figure| (section, figure)));
    let shown: Vec<_> = figures.by_ref().take(MAX_FIGURES).collect();
    let is_cut = figures.next().is_some();
    for (at, (section, figure)) in shown.iter().enumerate() {
        let mut chart = Chart::new(figure, &mut styles);
        let facet = if figure.facet.is_empty() { String::new() } else { format!(", {}", figure.facet) };
        chart.caption("title", &format!("{}{facet}", section.title));
        if at == 0 || !std::ptr::eq(shown[at - 1].0, *section) {
            chart.caption("muted", &setting(section));
            section.headline().iter().for_each(|headline| chart.caption("label", headline));
        }
        chart.legend();
        let mut measures = figure.measures();
        measures.retain(|measure| match measure {
            Measure::SpeedUp => style.baseline.is_some(),
            _ => matches!(measure, Measure::Throughput(_) | Measure::Latency),
        });
        chart.panels(&measures);
        chart.failures();
        if is_cut && at + 1 == shown.len() {
            let failed = sections.iter().flat_map(Section::records).filter(|record| record.status.is_failure()).count();
            chart.caption("bad", &format!("More figures are left out. In all, {failed} results failed."));
            chart.height += 10.0;
        }
        body += &format!("<g transform=\"translate(0 {height})\">\n{}</g>\n", chart.svg);
        height += chart.height;
    }
    let id = style.figure_id.as_ref().map(|id| format!("id=\"figure--{}\" ", xml(id))).unwrap_or_default();
    let attributes = format!("xmlns=\"http://www.w3.org/2000/svg\" {id}width=\"{WIDTH}\" height=\"{height}\" ");
    framed(&attributes, &format!("<style>\n{}</style>\n{body}", chart::STYLE), height)
}
