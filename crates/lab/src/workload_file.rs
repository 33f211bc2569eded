//! Users' own workloads, from a TOML file.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Map, Value};
use toml::de::{DeTable, DeValue};
use undivided::{Error, ErrorKind, Result};
use undivided_core::ensure;

use crate::fields::Fields;
use crate::files::{self, printable, shortened};
use crate::inputs::unravel;
use crate::memory;
use crate::operation::Workload;
use crate::operations::KINDS;

const MAX_BYTES: u64 = 1 << 20;
const MAX_WORKLOADS: usize = 10_000;
/// What a workload keeps for each of its sequences until the run ends: two lengths, and a copy if an option changes it.
const SEQUENCE_BYTES: u128 = 32;

pub fn is_named(argument: &str) -> bool {
    Path::new(argument).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

fn object(table: &DeTable) -> Map<String, Value> {
    table.iter().map(|(key, value)| (key.get_ref().to_string(), plain(value.get_ref()))).collect()
}

/// What JSON cannot hold becomes text, which no key takes for a number.
fn plain(value: &DeValue) -> Value {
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
        DeValue::Array(values) => values.iter().map(|value| plain(value.get_ref())).collect(),
        DeValue::Table(table) => object(table).into(),
    }
}

/// The table's keys with each combination of those of its `sweep`, and what that adds to the name. Each is made when
/// it is asked for, since a table may hold long lists.
fn swept(mut values: Map<String, Value>, room: usize) -> Result<impl Iterator<Item = (String, Map<String, Value>)>> {
    let sweep = values.remove("sweep").unwrap_or_else(|| Map::new().into());
    ensure!(sweep.is_object(), Value, "sweep is {sweep}; a table such as {{ seq_len = [512, 1024] }} would fit");
    let mut axes = Vec::new();
    for (key, list) in sweep.as_object().into_iter().flatten() {
        let choices = list.as_array().cloned().unwrap_or_default();
        ensure!(!choices.is_empty(), Value, "{key} is {list} in sweep; a list of one value or more would fit");
        ensure!(!values.contains_key(key), Value, "{key} is given both alone and in sweep");
        axes.push((key.clone(), choices));
    }
    let shape: Vec<_> = axes.iter().map(|(_, choices)| choices.len()).collect();
    let count = shape.iter().fold(1, |count: usize, &choices| count.saturating_mul(choices));
    ensure!(count <= room, Value, "it makes too many workloads; a file of at most {MAX_WORKLOADS} would fit");
    Ok((0..count).map(move |point| {
        let (mut name, mut values) = (String::new(), values.clone());
        for ((key, choices), at) in axes.iter().zip(unravel(point, &shape)) {
            name += &format!("_{key}={}", choices[at].as_str().map_or_else(|| choices[at].to_string(), Into::into));
            values.insert(key.clone(), choices[at].clone());
        }
        (name, values)
    }))
}

fn workload(suite: &str, ending: &str, values: Map<String, Value>) -> Result<Workload> {
    let mut fields = Fields::new(values);
    let name = fields
        .get("name", "some text", |value| value.as_str().map(printable).filter(|name| !name.trim().is_empty()))?;
    let name = name.ok_or_else(|| fields.missing("name"))? + &printable(ending);
    let kind =
        fields.choice("op", &KINDS.iter().map(|kind| (kind.name, kind)).collect::<Vec<_>>())?.unwrap_or(&KINDS[0]);
    let seed = fields.count("seed")?.unwrap_or(0) as u64;
    let operation = (kind.read)(&mut fields)?;
    fields.finish()?;
    // This states the problem, and so finds what else is wrong with it.
    operation.work()?;
    Ok(Workload { suite: suite.into(), name, seed, scaled_down: false, operation })
}

fn parse(path: &Path, bytes: &[u8]) -> Result<Vec<Workload>> {
    let error_at = |offset: usize, what: &str| {
        let line = 1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
        files::error_at(path, line, shortened(&printable(what), 400))
    };
    let text =
        str::from_utf8(bytes).map_err(|error| error_at(error.valid_up_to(), "it is not UTF-8; save it as that"))?;
    let document =
        DeTable::parse(text).map_err(|error| error_at(error.span().map_or(0, |span| span.start), error.message()))?;
    let suite = printable(&path.file_stem().unwrap_or_default().to_string_lossy());
    let (mut workloads, mut names) = (Vec::new(), HashSet::new());
    let (mut kept_bytes, free) = (0, memory::free_bytes());
    for (key, tables) in document.get_ref() {
        let Some(tables) = tables.get_ref().as_array().filter(|_| key.get_ref() == "workload") else {
            return Err(error_at(
                key.span().start,
                &format!("it has {}; only tables headed [[workload]] fit", key.get_ref()),
            ));
        };
        for table in tables.iter() {
            let Some(keys) = table.get_ref().as_table() else {
                return Err(error_at(table.span().start, "a workload must be a table"));
            };
            let read = swept(object(keys), MAX_WORKLOADS - workloads.len()).and_then(|mut points| {
                points.try_for_each(|(ending, values)| {
                    let workload = workload(&suite, &ending, values)?;
                    let name = &workload.name;
                    ensure!(names.insert(name.clone()), Value, "name is {name:?}, which an earlier workload has");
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
            // A message starts with the key that it is about.
            read.map_err(|error| {
                let message = error.to_string();
                let key = keys.keys().find(|key| message.starts_with(&format!("{} ", key.get_ref())));
                error_at(key.map_or(table.span().start, |key| key.span().start), &message)
            })?;
        }
    }
    match workloads.is_empty() {
        true => Err(Error::new(ErrorKind::Value, format!("{} has no table headed [[workload]]", path.display()))),
        false => Ok(workloads),
    }
}

/// The file's name is their suite's.
pub fn read(path: &Path) -> Result<Vec<Workload>> {
    parse(path, &files::read(path, MAX_BYTES)?)
}
