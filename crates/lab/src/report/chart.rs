//! A figure as SVG. Colours come from classes, so that it follows the reader's light or dark scheme.

use std::collections::{BTreeSet, HashMap};

use super::figure::{Figure, Mark, Measure};
use super::scale::{Scale, label};
use crate::files::{labels, shortened};
use crate::operation::OURS;
use crate::table::xml;

pub const WIDTH: f64 = 920.0;
pub const STYLE: &str = include_str!("chart.css");
const MARGIN: f64 = 22.0;
/// The approximate width of a label's character.
const LETTER: f64 = 6.9;
const LINE: f64 = 20.0;
const PLOT_HEIGHT: f64 = 240.0;
/// The number of colours in chart.css. The first is ours.
const COLOURS: usize = 10;
const MAX_SERIES: usize = 20;
/// A line with more points has no dots, and shows only the extremes within each pixel.
const MAX_DOTS: usize = 48;
const MAX_FAILURES: usize = 6;
/// Markers as relative SVG paths: a disc, a square, a diamond and two triangles, so that lines differ in more than
/// colour.
const SHAPES: [&str; 5] = [
    "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "m-3.2-3.2h6.4v6.4h-6.4z",
    "m0-4.4l4.4 4.4l-4.4 4.4l-4.4-4.4z",
    "m0-4.4l4.2 7.4h-8.4z",
    "m0 4.4l4.2-7.4h-8.4z",
];

/// Gives each implementation one colour and marker throughout a report.
#[derive(Default)]
pub struct SeriesStyles {
    indices: HashMap<String, usize>,
    /// The number of series with each SVG id so far, if ids are wanted.
    ids: Option<HashMap<String, usize>>,
}

impl SeriesStyles {
    pub fn new(with_ids: bool) -> Self {
        Self { ids: with_ids.then(HashMap::new), ..Self::default() }
    }

    /// The id that kernels-benchmark-tools gives a series, as an attribute. A repeated one gets a number.
    fn id(&mut self, name: &str) -> String {
        let Some(ids) = &mut self.ids else { return String::new() };
        let lower = name.to_lowercase();
        let words: Vec<_> =
            lower.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let slug = words.join("-");
        match *ids.entry(slug.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => format!(" id=\"series--{slug}\""),
            count => format!(" id=\"series--{slug}--{count}\""),
        }
    }

    /// Its CSS classes and its marker.
    fn of(&mut self, name: &str) -> (String, &'static str) {
        if name == OURS {
            return ("c0 ours".into(), SHAPES[0]);
        }
        let next = self.indices.len();
        let index = *self.indices.entry(name.into()).or_insert(next);
        (format!("c{}", 1 + index % (COLOURS - 1)), SHAPES[(index + 1) % SHAPES.len()])
    }
}

#[derive(Clone, Copy)]
struct Area {
    left: f64,
    top: f64,
    width: f64,
    height: f64,
}

#[derive(Clone)]
struct Series<'a> {
    class: String,
    shape: &'static str,
    marks: Vec<Mark<'a>>,
}

/// Drawn from the top down.
pub struct Chart<'a> {
    pub svg: String,
    pub height: f64,
    figure: &'a Figure<'a>,
    series: Vec<Series<'a>>,
    /// Each series' id attribute, until the first panel takes it.
    ids: Vec<String>,
    /// The number of series beyond `MAX_SERIES`.
    left_out: usize,
}

/// A measure's scale and heading, and the factor that converts its values to the heading's unit.
fn measured(measure: Measure, min: f64, max: f64, baseline: Option<&str>) -> (Scale, String, f64) {
    let (heading, factor) = match measure {
        Measure::Latency if max < 2e-3 => ("Time in µs, lower is better".into(), 1e6),
        Measure::Latency => ("Time in ms, lower is better".into(), 1e3),
        Measure::Throughput(rate) => (format!("{}, higher is better", rate.unit()), 1.0),
        Measure::SpeedUp => (format!("Speed-up over {}", shortened(baseline.unwrap_or("the fastest other"), 30)), 1.0),
        Measure::FractionOfPeak => ("Share of the card's limit, in %".into(), 1.0),
        Measure::Error => ("Largest error".into(), 1.0),
    };
    let scale = match measure {
        Measure::Error => Scale::decades(min, max),
        Measure::Latency if max > 30.0 * min => Scale::decades(min * factor, max * factor),
        Measure::FractionOfPeak => Scale::from_zero(max.max(100.0)),
        _ => Scale::from_zero(max * factor),
    };
    (scale, heading, factor)
}

/// A path through the points, broken where one is missing.
fn line_through(points: &[Option<(f64, f64)>]) -> String {
    let mut path = String::new();
    for stretch in points.split(Option::is_none) {
        let (stretch, mut command): (Vec<_>, _) = (stretch.iter().flatten().collect(), 'M');
        for pixel in stretch.chunk_by(|one, other| one.0.round() == other.0.round()) {
            let (high, low) =
                pixel.iter().fold((f64::MAX, f64::MIN), |(high, low), point| (high.min(point.1), low.max(point.1)));
            for y in [high, low].into_iter().take(pixel.len()) {
                path += &format!("{command}{:.1} {y:.1}", pixel[0].0);
                command = 'L';
            }
        }
    }
    path
}

impl<'a> Chart<'a> {
    pub fn new(figure: &'a Figure<'a>, styles: &mut SeriesStyles) -> Self {
        let mut series = figure.series();
        series.retain(|marks| marks.iter().any(|mark| mark.record.median.is_some() || mark.record.status.is_failure()));
        series.sort_by_key(|marks| marks[0].record.implementation != OURS);
        let left_out = series.len().saturating_sub(MAX_SERIES);
        let ids = series.iter().take(MAX_SERIES).map(|marks| styles.id(&marks[0].record.implementation)).collect();
        let styled = |marks: Vec<Mark<'a>>| {
            let (class, shape) = styles.of(&marks[0].record.implementation);
            Series { class, shape, marks }
        };
        Self {
            svg: String::new(),
            height: 10.0,
            figure,
            series: series.into_iter().take(MAX_SERIES).map(styled).collect(),
            ids,
            left_out,
        }
    }

    fn text(&mut self, class: &str, (x, y): (f64, f64), text: &str) {
        self.svg += &format!("<text class=\"{class}\" x=\"{x:.1}\" y=\"{y:.1}\">{}</text>\n", xml(text));
    }

    /// `title` becomes a tooltip.
    fn path(&mut self, class: &str, path: &str, title: &str) {
        let title = if title.is_empty() { String::new() } else { format!("<title>{}</title>", xml(title)) };
        self.svg += &format!("<path class=\"{class}\" d=\"{path}\">{title}</path>\n");
    }

    /// A line of text across the chart.
    pub fn caption(&mut self, class: &str, text: &str) {
        let is_title = class == "title";
        self.height += if is_title { LINE + 4.0 } else { LINE };
        let max = match class {
            "title" => 90,
            // It is bold.
            "bad" => 115,
            _ => 135,
        };
        self.text(class, (MARGIN, self.height), &shortened(text, max));
    }

    pub fn legend(&mut self) {
        let mut x = WIDTH;
        self.height += 8.0;
        let names: Vec<_> = self.series.iter().map(|series| series.marks[0].record.implementation.as_str()).collect();
        let clocks =
            |marks: &[Mark<'a>]| marks.iter().filter_map(|mark| mark.record.clock.as_deref()).collect::<BTreeSet<_>>();
        let is_mixed = self.series.iter().flat_map(|series| clocks(&series.marks)).collect::<BTreeSet<_>>().len() > 1;
        for (Series { class, shape, marks }, mut name) in self.series.clone().into_iter().zip(labels(&names, 48)) {
            // Times from different clocks are not directly comparable.
            if is_mixed && !clocks(&marks).is_empty() {
                name += &format!(" ({})", shortened(&Vec::from_iter(clocks(&marks)).join(", "), 24));
            }
            let width = 46.0 + LETTER * name.chars().count() as f64;
            if x + width > WIDTH {
                (x, self.height) = (MARGIN, self.height + LINE);
            }
            let y = self.height - 4.0;
            self.path(&format!("line {class}"), &format!("M{x:.1} {y}h22"), "");
            self.path(&format!("dot {class}"), &format!("M{:.1} {y}{shape}", x + 11.0), "");
            self.text(if class.contains("ours") { "strong" } else { "label" }, (x + 28.0, self.height), &name);
            x += width;
        }
        if self.left_out > 0 {
            self.caption("muted", &format!("{} more implementations are not drawn", self.left_out));
        }
    }

    /// The failures among the figure's records, in words.
    pub fn failures(&mut self) {
        let records = self.figure.points.iter().flat_map(|(_, point)| &point.records);
        let failures: Vec<_> = records.filter(|record| record.status.is_failure()).collect();
        for record in failures.iter().take(MAX_FAILURES) {
            let (name, workload, status) = (&record.implementation, &record.workload.name, &record.status);
            self.caption("bad", &format!("✕ {} {name} on {workload}:", status.word()));
            self.caption("muted", status.reason());
        }
        if failures.len() > MAX_FAILURES {
            self.caption("bad", &format!("and {} more failures", failures.len() - MAX_FAILURES));
        }
        self.height += if failures.is_empty() { 0.0 } else { 10.0 };
    }

    /// A panel for each measure, two in a row.
    pub fn panels(&mut self, measures: &[Measure]) {
        let points = &self.figure.points;
        for pair in measures.chunks(2) {
            let top = self.height + 42.0;
            // The widths of the row names left of all panels, and of the tick labels left of each.
            let (names, numbers, height) = match self.figure.size {
                Some(_) => (0.0, 44.0, PLOT_HEIGHT),
                None => {
                    let names = labels(&points.iter().map(|(_, point)| point.label.as_str()).collect::<Vec<_>>(), 42);
                    let width = LETTER * names.iter().map(|name| name.chars().count()).max().unwrap_or(0) as f64;
                    for (row, name) in names.iter().enumerate() {
                        self.text("label end", (MARGIN + width, top + LINE * row as f64 + 14.0), name);
                    }
                    (width, 14.0, LINE * points.len() as f64)
                }
            };
            let step = (WIDTH - MARGIN - names) / measures.len().min(2) as f64;
            for (column, &measure) in pair.iter().enumerate() {
                let left = MARGIN + names + step * column as f64 + numbers;
                self.panel(Area { left, top, width: step - numbers - MARGIN - 4.0, height }, measure);
            }
            self.height = top + height + if self.figure.size.is_some() { 44.0 } else { 26.0 };
        }
        self.height += 8.0;
    }

    fn panel(&mut self, area: Area, measure: Measure) {
        let Area { left, top, width, height } = area;
        let values = self.series.iter().flat_map(|series| &series.marks).filter_map(|mark| mark.value(measure));
        let Some((min, max)) =
            values.map(|value| (value, value)).reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)))
        else {
            return;
        };
        let baseline = self.figure.points[0].1.baseline;
        let ((values, heading, factor), bottom) = (measured(measure, min, max, baseline), top + height);
        let is_even = |tick: f64| measure == Measure::SpeedUp && (tick - 1.0).abs() < 1e-9;
        let Some(size) = &self.figure.size else {
            self.text("heading", (left, top - 12.0), &heading);
            for row in (0..self.figure.points.len()).step_by(2) {
                let outline = format!("M{left:.1} {}h{width:.1}v{LINE}h-{width:.1}z", top + LINE * row as f64);
                self.path("stripe", &outline, "");
            }
            for &tick in &values.ticks {
                let x = left + width * values.fraction(tick);
                self.path(if is_even(tick) { "axis" } else { "rule" }, &format!("M{x:.1} {top}v{height}"), "");
                self.text("muted middle", (x, bottom + 16.0), &label(tick));
            }
            let x = |value: Option<f64>| {
                left + value.map_or(8.0, |value| width * values.fraction(value * factor).clamp(0.0, 1.0))
            };
            return self.marks(measure, &|place, value| (x(value), top + LINE * (place - 0.5)));
        };

        self.text("heading", (left - 44.0, top - 14.0), &heading);
        for &tick in &values.ticks {
            let y = bottom - height * values.fraction(tick);
            let class = if is_even(tick) || tick == values.ticks[0] { "axis" } else { "rule" };
            self.path(class, &format!("M{left:.1} {y:.1}h{width:.1}"), "");
            self.text("muted end", (left - 7.0, y + 4.0), &label(tick));
        }
        let sizes = Scale::of_sizes(&self.figure.points.iter().map(|&(size, _)| size).collect::<Vec<_>>());
        let (x, mut free) = (|size: f64| left + 14.0 + (width - 28.0) * sizes.fraction(size), 0.0);
        for &tick in &sizes.ticks {
            let (text, x) = (label(tick), x(tick));
            let half = LETTER * text.len() as f64 / 2.0 + 3.0;
            self.path("axis", &format!("M{x:.1} {bottom}v4"), "");
            if x - half >= free {
                self.text("muted middle", (x, bottom + 18.0), &text);
                free = x + half;
            }
        }
        self.text("muted middle", (left + width / 2.0, bottom + 37.0), &shortened(size, 50));
        let y = |value: Option<f64>| {
            bottom - value.map_or(8.0, |value| height * values.fraction(value * factor).clamp(0.0, 1.0))
        };
        self.marks(measure, &|place, value| (x(place), y(value)));
    }

    /// `at` gives the coordinates of a value, or of a failure without one.
    fn marks(&mut self, measure: Measure, at: &dyn Fn(f64, Option<f64>) -> (f64, f64)) {
        let (series, has_lines) = (std::mem::take(&mut self.series), self.figure.size.is_some());
        // Ours is drawn last, over the others.
        for (index, Series { class, shape, marks }) in series.iter().enumerate().rev() {
            self.svg += &format!("<g{}>\n", std::mem::take(&mut self.ids[index]));
            let points: Vec<_> = marks.iter().map(|mark| Some(at(mark.place, Some(mark.value(measure)?)))).collect();
            if has_lines {
                self.path(&format!("line {class}"), &line_through(&points), &marks[0].record.implementation);
            }
            let mut crossed = (f64::NAN, f64::NAN);
            for mark in marks {
                let (record, value) = (mark.record, mark.value(measure));
                let ((x, y), status) = (at(mark.place, value), &record.status);
                let title = |what: &str| format!("{} on {}: {what}", record.implementation, record.workload.name);
                if status.is_failure() && crossed != (x.round(), y.round()) {
                    crossed = (x.round(), y.round());
                    self.path("cross", &format!("M{x:.1} {y:.1}m-4-4l8 8m0-8l-8 8"), &title(status.reason()));
                } else if let Some(value) = value.filter(|_| !has_lines || marks.len() <= MAX_DOTS) {
                    if let Some([from, to]) = mark.range(measure).map(|ends| ends.map(|end| at(mark.place, Some(end))))
                    {
                        let whisker = format!("M{:.1} {:.1}L{:.1} {:.1}", from.0, from.1, to.0, to.1);
                        self.path(&format!("whisker {}", &class[..2]), &whisker, "");
                    }
                    let kernel = record.kernel.as_ref().map(|kernel| format!(", by {kernel}")).unwrap_or_default();
                    let title = title(&(measure.text(value) + &kernel));
                    self.path(&format!("dot {class}"), &format!("M{x:.1} {y:.1}{shape}"), &title);
                }
            }
            for [_, after] in self.figure.cliffs(marks, measure).into_iter().take(MAX_DOTS) {
                let (x, y) = at(after.place, after.value(measure));
                let title = format!("a cliff of {} at {}", after.record.implementation, after.record.workload.name);
                self.path("cliff", &format!("M{x:.1} {y:.1}m-9 0a9 9 0 1 0 18 0a9 9 0 1 0-18 0"), &title);
            }
            self.svg += "</g>\n";
        }
        self.series = series;
    }
}
