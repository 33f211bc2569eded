//! What a chart shows: workloads along an axis, and what was measured of each.

use std::collections::HashMap;

use crate::operation::{Rate, is_ours};
use crate::output::{duration, throughput};
use crate::records::{Identity, Record, grouped};

/// Throughput below this fraction of the previous size's is a cliff.
const CLIFF: f64 = 0.8;
/// With fewer sizes, a fall may be a slope.
const SIZES_FOR_CLIFFS: usize = 8;

/// One workload, with each implementation's record.
pub struct Point<'a> {
    /// Its name, with its type or device if another has that name too.
    pub label: String,
    pub records: Vec<&'a Record>,
    /// The records that have a trusted time, fastest first.
    ranking: Vec<&'a Record>,
    pub baseline: Option<&'a str>,
}

/// Groups the records by workload.
pub fn points<'a>(records: Vec<&'a Record>, baseline: Option<&'a str>) -> Vec<Point<'a>> {
    let workloads = grouped(records, |record| &record.workload);
    // For each name: the first workload that has it, and whether others differ from that in type and in device.
    let mut same_name = HashMap::new();
    for workload in workloads.iter().map(|records| &records[0].workload) {
        let (first, differ) = same_name.entry(&workload.name).or_insert((workload, [false; 2]));
        *differ = [differ[0] || first.dtype != workload.dtype, differ[1] || first.device != workload.device];
    }
    let point = |records: Vec<&'a Record>| {
        let Identity { name, dtype, device } = &records[0].workload;
        let marks = [dtype, device].into_iter().zip(same_name[name].1).filter(|&(_, differs)| differs);
        let label = marks.fold(name.clone(), |label, (mark, _)| format!("{label} {mark}"));
        let mut timed: Vec<_> = records.iter().filter_map(|&record| Some((record.seconds()?, record))).collect();
        timed.sort_by(|one, other| one.0.total_cmp(&other.0));
        Point { label, ranking: timed.into_iter().map(|(_, record)| record).collect(), records, baseline }
    };
    workloads.into_iter().map(point).collect()
}

impl<'a> Point<'a> {
    /// The baseline, or else the fastest other implementation. Our own modes are not compared with each other.
    fn baseline(&self, record: &Record) -> Option<&'a Record> {
        if let Some(baseline) = self.baseline {
            return self.records.iter().copied().find(|other| other.implementation == baseline);
        }
        let name = &record.implementation;
        let is_other = |other: &str| if is_ours(name) { !is_ours(other) } else { other != name };
        self.ranking.iter().copied().find(|other| is_other(&other.implementation))
    }

    /// The baseline's time over the record's.
    pub fn speed_up(&self, record: &Record) -> Option<f64> {
        Some(self.baseline(record)?.seconds()? / record.seconds()?)
    }

    /// A note if a speed-up compares times from different clocks: only a graph's excludes the host's time.
    pub fn clock_note(&self, record: &Record) -> Option<String> {
        let baseline = self.speed_up(record).and(self.baseline(record))?;
        let (own, other) = record.clock.as_ref().zip(baseline.clock.as_ref()).filter(|(own, other)| own != other)?;
        Some(format!("timed by {own}, but {} by {other}", baseline.implementation))
    }
}

pub fn spread(record: &Record) -> Option<String> {
    record.spread().map(|fraction| format!("{:.1}%", 100.0 * fraction))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Latency,
    Throughput(Rate),
    SpeedUp,
    FractionOfPeak,
    Error,
}

impl Measure {
    pub const ALL: [Self; 6] = [
        Self::Throughput(Rate::Flops),
        Self::Throughput(Rate::Bytes),
        Self::Latency,
        Self::SpeedUp,
        Self::FractionOfPeak,
        Self::Error,
    ];

    /// Only what passed has a speed.
    pub fn of(self, point: &Point, record: &Record) -> Option<f64> {
        let value = match self {
            Self::Latency => record.seconds(),
            Self::Throughput(rate) => Some(record.work.filter(|work| work.rate == rate)?.throughput(record.seconds()?)),
            Self::SpeedUp => point.speed_up(record),
            Self::FractionOfPeak => record.seconds().and(record.fraction_of_peak).map(|fraction| fraction * 100.0),
            Self::Error => record.largest_error,
        };
        // Beyond these no axis can be drawn.
        value.filter(|value| (1e-100..1e100).contains(value))
    }

    pub fn text(self, value: f64) -> String {
        match self {
            Self::Latency => duration(value),
            Self::Throughput(rate) => format!("{} {}", throughput(value), rate.unit()),
            Self::SpeedUp => format!("{value:.2}×"),
            Self::FractionOfPeak => format!("{value:.0}%"),
            Self::Error => format!("{value:.1e}"),
        }
    }
}

pub struct Figure<'a> {
    /// What its workloads have in common, where a section has several figures.
    pub facet: String,
    /// The label of the x axis. Without one, each workload has a named row.
    pub size: Option<String>,
    /// Each point with its x value, in rising order.
    pub points: Vec<(f64, &'a Point<'a>)>,
}

/// A record at its place on the axis.
#[derive(Clone, Copy)]
pub struct Mark<'a> {
    pub place: f64,
    pub point: &'a Point<'a>,
    pub record: &'a Record,
}

impl Mark<'_> {
    pub fn value(&self, measure: Measure) -> Option<f64> {
        measure.of(self.point, self.record)
    }

    /// The values at its 10th and 90th percentile of time, for the measures that rest on its time alone.
    pub fn range(&self, measure: Measure) -> Option<[f64; 2]> {
        let (value, median) = (self.value(measure)?, self.record.median?);
        match measure {
            Measure::Latency => self.record.range,
            Measure::Throughput(_) => Some(self.record.range?.map(|seconds| value * median / seconds)),
            _ => None,
        }
    }
}

impl<'a> Figure<'a> {
    /// The marks of each implementation.
    pub fn series(&self) -> Vec<Vec<Mark<'a>>> {
        let marks = self
            .points
            .iter()
            .flat_map(|&(place, point)| point.records.iter().map(move |&record| Mark { place, point, record }));
        grouped(marks, |mark| &mark.record.implementation)
    }

    /// The measures that any record has.
    pub fn measures(&self) -> Vec<Measure> {
        let has = |measure: &Measure| {
            self.points.iter().any(|(_, point)| point.records.iter().any(|record| measure.of(point, record).is_some()))
        };
        Measure::ALL.into_iter().filter(has).collect()
    }

    /// Where an implementation's throughput falls steeply from one size to the next: the marks before and after.
    pub fn cliffs(&self, series: &[Mark<'a>], measure: Measure) -> Vec<[Mark<'a>; 2]> {
        let is_sweep = series[0].record.family.suite.starts_with("sweep") || self.points.len() >= SIZES_FOR_CLIFFS;
        if self.size.is_none() || !is_sweep || !matches!(measure, Measure::Throughput(_)) {
            return Vec::new();
        }
        let falls = |pair: &&[Mark]| {
            pair[0].value(measure).zip(pair[1].value(measure)).is_some_and(|(before, after)| after < CLIFF * before)
        };
        series.windows(2).filter(falls).map(|pair| [pair[0], pair[1]]).collect()
    }
}
