//! What a chart shows: workloads along an axis, and what was measured of each.

use crate::operation::{OURS, Rate};
use crate::output::{duration, throughput};
use crate::records::{Record, grouped};

/// A fall in throughput to this share of the size before is a cliff.
const CLIFF: f64 = 0.8;
/// With fewer sizes, a fall may be a slope.
const SIZES_FOR_CLIFFS: usize = 8;

/// One workload, with each implementation's record.
pub struct Point<'a> {
    pub records: Vec<&'a Record>,
    /// The two fastest, and the fastest that is not ours.
    leaders: [Option<&'a Record>; 3],
}

fn is_ours(record: &Record) -> bool {
    record.implementation.starts_with(OURS)
}

impl<'a> Point<'a> {
    pub fn new(records: Vec<&'a Record>) -> Self {
        let mut timed: Vec<_> = records.iter().filter_map(|&record| Some((record.seconds()?, record))).collect();
        timed.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mut order = timed.iter().map(|&(_, record)| record);
        let peer = order.clone().find(|record| !is_ours(record));
        Self { leaders: [order.next(), order.next(), peer], records }
    }

    pub fn name(&self) -> &'a str {
        &self.records[0].workload.name
    }

    /// The time of the fastest other over the record's. Our own forms don't count against each other.
    pub fn speed_up(&self, record: &Record) -> Option<f64> {
        let [first, second, peer] = self.leaders;
        let other = match first? {
            _ if is_ours(record) => peer,
            first if first.implementation == record.implementation => second,
            first => Some(first),
        };
        Some(other?.seconds()? / record.seconds()?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Latency,
    Throughput(Rate),
    SpeedUp,
    Share,
    Error,
}

impl Measure {
    pub const ALL: [Self; 6] = [
        Self::Throughput(Rate::Flops),
        Self::Throughput(Rate::Bytes),
        Self::Latency,
        Self::SpeedUp,
        Self::Share,
        Self::Error,
    ];

    /// Only what passed has a speed.
    pub fn of(self, point: &Point, record: &Record) -> Option<f64> {
        let value = match self {
            Self::Latency => record.seconds(),
            Self::Throughput(rate) => Some(record.work.filter(|work| work.rate == rate)?.throughput(record.seconds()?)),
            Self::SpeedUp => point.speed_up(record),
            Self::Share => record.seconds().and(record.share).map(|share| share * 100.0),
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
            Self::Share => format!("{value:.0}%"),
            Self::Error => format!("{value:.1e}"),
        }
    }
}

pub struct Figure<'a> {
    /// What its workloads have in common, where a section has several figures.
    pub facet: String,
    /// The size that they lie along. Without one, each has a row with its name.
    pub size: Option<String>,
    /// In rising order.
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

    /// Those that some record has.
    pub fn measures(&self) -> Vec<Measure> {
        let has = |measure: &Measure| {
            self.points.iter().any(|(_, point)| point.records.iter().any(|record| measure.of(point, record).is_some()))
        };
        Measure::ALL.into_iter().filter(has).collect()
    }

    /// Where an implementation's throughput falls steeply from one size to the next: the marks before and after.
    pub fn cliffs(&self, series: &[Mark<'a>], measure: Measure) -> Vec<[Mark<'a>; 2]> {
        let is_sweep = series[0].record.family[0].starts_with("sweep") || self.points.len() >= SIZES_FOR_CLIFFS;
        if self.size.is_none() || !is_sweep || !matches!(measure, Measure::Throughput(_)) {
            return Vec::new();
        }
        let falls = |pair: &&[Mark]| {
            pair[0].value(measure).zip(pair[1].value(measure)).is_some_and(|(before, after)| after < CLIFF * before)
        };
        series.windows(2).filter(falls).map(|pair| [pair[0], pair[1]]).collect()
    }
}
