//! Chooses the x axis of a section's figures.

use std::collections::{BTreeMap, HashSet};

use rayon::prelude::*;
use serde_json::Value;

use super::figure::{Figure, Point};
use crate::files::printable;
use crate::records::grouped;

/// A grid of sizes gets a figure for each combination of the other fields, up to this many.
const MAX_FACETS: usize = 48;
/// Without a common axis, each workload gets a row, up to this many. More are plotted against their FLOPs.
const MAX_ROWS: usize = 60;
/// Fields beyond this many are ignored.
const MAX_FIELDS: usize = 48;

/// A field that is not the same in all workloads.
struct Column {
    key: String,
    values: Vec<Value>,
}

impl Column {
    fn numbers(&self) -> Option<Vec<f64>> {
        self.values.iter().map(|value| value.as_f64().filter(|number| number.abs() < 1e30)).collect()
    }
}

fn varying(points: &[Point]) -> Vec<Column> {
    let mut columns: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for (start, chunk) in (0..).step_by(4096).zip(points.chunks(4096)) {
        let fields: Vec<_> = chunk.par_iter().map(|point| point.records[0].fields()).collect();
        for (at, (fields, point)) in (start..).zip(fields.into_iter().zip(chunk)) {
            let dtype = ("dtype".to_owned(), point.records[0].workload.dtype.as_str().into());
            for (key, value) in fields.into_iter().chain([dtype]) {
                if columns.len() < MAX_FIELDS || columns.contains_key(&key) {
                    columns.entry(key).or_insert_with(|| vec![Value::Null; points.len()])[at] = value;
                }
            }
        }
    }
    let differs = |(_, values): &(String, Vec<Value>)| values.iter().any(|value| *value != values[0]);
    columns.into_iter().filter(differs).map(|(key, values)| Column { key: printable(&key), values }).collect()
}

/// Whether `other` is a monotonic function of the size, and so is not a separate dimension.
fn follows(order: &[usize], sizes: &[f64], other: &[f64]) -> bool {
    let steps = || order.windows(2).map(|pair| (sizes[pair[1]] - sizes[pair[0]], other[pair[1]] - other[pair[0]]));
    steps().all(|(size, step)| size > 0.0 || step == 0.0)
        && (steps().all(|(_, step)| step >= 0.0) || steps().all(|(_, step)| step <= 0.0))
}

/// A figure for each combination of the other fields, if each has enough distinct sizes for a line.
fn along<'a>(points: &'a [Point<'a>], columns: &[Column], axis: &Column, sizes: &[f64]) -> Option<Vec<Figure<'a>>> {
    let mut order: Vec<_> = (0..points.len()).collect();
    order.sort_by(|&one, &other| sizes[one].total_cmp(&sizes[other]));
    let apart = |column: &&Column| !column.numbers().is_some_and(|other| follows(&order, sizes, &other));
    let others: Vec<_> = columns.iter().filter(apart).collect();
    let facet = |at: usize| {
        let word =
            |column: &&Column| format!("{} {}", column.key, printable(column.values[at].to_string().trim_matches('"')));
        others.iter().map(word).collect::<Vec<_>>().join(", ")
    };
    let mut lines = grouped(order.iter().copied(), |&at| facet(at));
    lines.sort_by_key(|line| line[0]);
    let min = if lines.len() > 1 { 3 } else { 2 };
    let is_line = |line: &Vec<usize>| line.len() >= min && line.windows(2).all(|pair| sizes[pair[0]] < sizes[pair[1]]);
    if lines.len() > MAX_FACETS || !lines.iter().all(is_line) {
        return None;
    }
    let equal: Vec<_> =
        columns.iter().rev().filter(|column| column.values == axis.values).map(|column| column.key.as_str()).collect();
    let figure = |line: Vec<usize>| Figure {
        facet: facet(line[0]),
        size: Some(equal.join(" = ")),
        points: line.into_iter().map(|at| (sizes[at], &points[at])).collect(),
    };
    Some(lines.into_iter().map(figure).collect())
}

pub fn figures<'a>(points: &'a [Point<'a>]) -> Vec<Figure<'a>> {
    let columns = varying(points);
    let distinct = |sizes: &[f64]| sizes.iter().map(|size| size.to_bits()).collect::<HashSet<_>>().len();
    let numeric = columns.iter().filter_map(|column| Some((column, column.numbers()?)));
    // Among fields with equally many values, the largest is most likely the swept one.
    let finest = numeric.max_by_key(|(_, sizes)| (distinct(sizes), sizes.iter().sum::<f64>() as u128));
    if let Some(figures) = finest.and_then(|(axis, sizes)| along(points, &columns, axis, &sizes)) {
        return figures;
    }
    let mut placed: Vec<_> = points.iter().enumerate().map(|(at, point)| (at as f64 + 1.0, point)).collect();
    let flops: Option<Vec<_>> =
        points.iter().map(|point| Some(point.records[0].work.filter(|work| work.flops > 0)?.flops)).collect();
    let size = match flops {
        _ if points.len() <= MAX_ROWS => None,
        Some(flops) if flops.iter().any(|&each| each != flops[0]) => {
            placed.iter_mut().zip(flops).for_each(|((place, _), flops)| *place = flops as f64 / 1e9);
            placed.sort_by(|one, other| one.0.total_cmp(&other.0));
            Some("GFLOP".into())
        }
        _ => Some("workload, by its number".into()),
    };
    vec![Figure { facet: String::new(), size, points: placed }]
}
