//! Reads users' workloads from a TOML file.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Map, Value};
use toml::de::{DeTable, DeValue};
use undivided::Result;
use undivided_core::ensure;

use crate::fields::Fields;
use crate::files::{self, printable, shortened};
use crate::inputs::unravel;
use crate::memory;
use crate::operation::Workload;
use crate::operations::KINDS;

const MAX_MIB: usize = 1;
const MAX_WORKLOADS: usize = 10_000;
/// Host memory held for each sequence until the run ends: two lengths, and a copy of them if an option overrides the
/// workload.
const SEQUENCE_BYTES: u128 = 32;

pub fn is_toml(argument: &str) -> bool {
    Path::new(argument).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

fn object(table: &DeTable) -> Map<String, Value> {
    table.iter().map(|(key, value)| (key.get_ref().to_string(), to_json(value.get_ref()))).collect()
}

/// Values that JSON cannot hold become strings, so that the key's reader rejects them.
fn to_json(value: &DeValue) -> Value {
    match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).map_or_else(|_| number.as_str().into(), Into::into)
        }
        DeValue::Float(number) => match number.as_str().parse::<f64>() {
            Ok(number) if number.is_finite() => number.into(),
            _ => number.as_str().into(),
        },
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(values) => values.iter().map(|value| to_json(value.get_ref())).collect(),
        DeValue::Table(table) => object(table).into(),
    }
}

/// Yields a name suffix and the table's keys for each combination in its `sweep`. Lazy, since each item copies the
/// table, which may hold long lists.
fn expand_sweep(
    mut values: Map<String, Value>,
    max_count: usize,
) -> Result<impl Iterator<Item = (String, Map<String, Value>)>> {
    let sweep = values.remove("sweep").unwrap_or_else(|| Map::new().into());
    ensure!(sweep.is_object(), Value, "expected sweep to be a table such as {{ batch = [1, 2] }}, got {sweep}");
    let mut axes = Vec::new();
    for (key, list) in sweep.as_object().into_iter().flatten() {
        let choices = list.as_array().cloned().unwrap_or_default();
        ensure!(!choices.is_empty(), Value, "expected sweep.{key} to be a non-empty list, got {list}");
        ensure!(!values.contains_key(key), Value, "expected {key} either alone or in sweep, got both");
        axes.push((key.clone(), choices));
    }
    let shape: Vec<_> = axes.iter().map(|(_, choices)| choices.len()).collect();
    let count = shape.iter().fold(1, |count: usize, &choices| count.saturating_mul(choices));
    ensure!(count <= max_count, Value, "expected at most {MAX_WORKLOADS} workloads in a file, got more");
    Ok((0..count).map(move |point| {
        let (mut name, mut values) = (String::new(), values.clone());
        for ((key, choices), at) in axes.iter().zip(unravel(point, &shape)) {
            name += &format!("_{key}={}", choices[at].as_str().map_or_else(|| choices[at].to_string(), Into::into));
            values.insert(key.clone(), choices[at].clone());
        }
        (name, values)
    }))
}

fn workload(suite: &str, suffix: &str, values: Map<String, Value>) -> Result<Workload> {
    let mut fields = Fields::new(values);
    let name = fields
        .get("name", "non-empty text", |value| value.as_str().map(printable).filter(|name| !name.trim().is_empty()))?;
    let name = name.ok_or_else(|| fields.missing("name"))? + &printable(suffix);
    let kind =
        fields.choice("op", &KINDS.iter().map(|kind| (kind.name, kind)).collect::<Vec<_>>())?.unwrap_or(&KINDS[0]);
    let seed = fields.count("seed")?.unwrap_or(0) as u64;
    let operation = (kind.read)(&mut fields)?;
    fields.finish()?;
    // Building the problem validates it.
    operation.work()?;
    Ok(Workload { suite: suite.into(), name, seed, scaled_down: false, operation })
}

/// Reads a file's workloads. Its stem becomes the name of their suite.
pub fn read(path: &Path) -> Result<Vec<Workload>> {
    let text = &files::read(path, MAX_MIB)?;
    let error_at = |offset: usize, what: &str| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        files::error_at(path, line, shortened(&printable(what), 400))
    };
    let document =
        DeTable::parse(text).map_err(|error| error_at(error.span().map_or(0, |span| span.start), error.message()))?;
    let suite = printable(&path.file_stem().unwrap_or_default().to_string_lossy());
    let (mut workloads, mut names) = (Vec::new(), HashSet::new());
    let (mut kept_bytes, free) = (0, memory::free_bytes());
    for (key, tables) in document.get_ref() {
        let Some(tables) = tables.get_ref().as_array().filter(|_| key.get_ref() == "workload") else {
            return Err(error_at(key.span().start, &format!("expected [[workload]] tables, got {}", key.get_ref())));
        };
        for table in tables.iter() {
            let Some(keys) = table.get_ref().as_table() else {
                return Err(error_at(table.span().start, "expected [[workload]] tables, got a list of values"));
            };
            let read = expand_sweep(object(keys), MAX_WORKLOADS - workloads.len()).and_then(|mut points| {
                points.try_for_each(|(suffix, values)| {
                    let workload = workload(&suite, &suffix, values)?;
                    let name = &workload.name;
                    ensure!(names.insert(name.clone()), Value, "expected name to be unique, got {name:?} again");
                    kept_bytes += (workload.operation.sequences() as u128) * SEQUENCE_BYTES + name.len() as u128;
                    ensure!(
                        kept_bytes <= free / 2,
                        Value,
                        "the lengths of the first {} workloads take over half of the {} MB of free memory; split the file",
                        workloads.len() + 1,
                        free / 1_000_000
                    );
                    workloads.push(workload);
                    Ok(())
                })
            });
            // A message about one key names it among its first three words.
            read.map_err(|error| {
                let message = error.to_string();
                let key = keys.keys().find(|key| message.split([' ', ';']).take(3).any(|word| word == key.get_ref()));
                error_at(key.map_or(table.span().start, |key| key.span().start), &message)
            })?;
        }
    }
    ensure!(!workloads.is_empty(), Value, "expected a [[workload]] table in {}, got none", path.display());
    Ok(workloads)
}
