//! Reads files of records: ours, and those of kernels-benchmark-tools.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use undivided::Result;
use undivided_core::ensure;

use super::lines::{Lines, MAX_LINE_BYTES};
use super::newest::Newest;
use super::{Environment, FORMAT, Family, Identity, Record, Status};
use crate::fields::float_type;
use crate::files::{self, printable, shortened};
use crate::memory;
use crate::operation::{Rate, Work, is_ours};
use crate::statistics::quantile;

/// The first bytes of our records, and of kernels-benchmark-tools'.
const STARTS: [&[u8]; 2] = [br#"{"absmax":"#, br#"{"ts":"#];
const REASON_CHARACTERS: usize = 600;
/// Milliseconds from a picosecond to a year. Ratios and logarithms of them stay finite.
const TIMES: std::ops::RangeInclusive<f64> = 1e-9..=3.2e10;

/// Every number is an f64, since tools such as pandas write whole ones with a point.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Line<'a> {
    format: Option<f64>,
    ts: Option<String>,
    run: Option<String>,
    #[serde(rename = "impl")]
    implementation: String,
    kernel: Option<String>,
    #[serde(borrow)]
    wl: &'a RawValue,
    #[serde(borrow)]
    env: Option<&'a RawValue>,
    work: Option<Amount>,
    lat_ms: Option<Latency>,
    host_ms: Option<f64>,
    compile_ms: Option<f64>,
    peak_bytes: Option<f64>,
    share_of_peak: Option<f64>,
    warnings: Option<Vec<String>>,
    /// Required, but null if there was no reference.
    #[serde(deserialize_with = "Option::deserialize")]
    ok: Option<bool>,
    /// It comes from a user's own comparison, and may be anything.
    absmax: Option<Value>,
    corr: Option<Correctness>,
    err: Option<Raised>,
}

/// The keys of `wl` that every record needs. It may be a user's dict, with values of any type.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Labels {
    name: Value,
    suite: Value,
    op: Value,
    pass: Value,
    dtype: Value,
    device: Value,
    flops: Value,
    batch: Value,
    seq_len: Value,
    heads: Value,
    head_dim: Value,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Amount {
    flops: f64,
    bytes: f64,
    unit: String,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Latency {
    p10: Option<f64>,
    p50: f64,
    p90: Option<f64>,
    raw_times: Option<Vec<f64>>,
    clock: Option<String>,
    waited: Option<f64>,
}

#[derive(Deserialize, Default)]
#[serde(expecting = "an object")]
struct Correctness {
    #[serde(rename = "ref")]
    reference: Option<Value>,
    failures: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Raised {
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(default)]
    msg: String,
}

/// Replaces the `NaN` and `Infinity` that Python's `json` writes with null.
pub fn from_python_json(text: &[u8]) -> Vec<u8> {
    let (mut plain, mut rest, mut quoted) = (Vec::new(), text, false);
    while let [byte, ..] = rest {
        let word =
            ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !quoted && rest.starts_with(word.as_bytes()));
        let length = word.map_or(if quoted && *byte == b'\\' { rest.len().min(2) } else { 1 }, str::len);
        quoted ^= *byte == b'"';
        plain.extend(if word.is_some() { b"null" } else { &rest[..length] });
        rest = &rest[length..];
    }
    plain
}

fn text_of(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => printable(text),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => printable(&other.to_string()),
    }
}

fn object<T: DeserializeOwned>(key: &str, raw: &RawValue) -> Result<T, String> {
    let parsed = serde_json::from_str(raw.get()).ok().filter(|_| raw.get().starts_with('{'));
    parsed.ok_or_else(|| format!("expected {key} to be an object, got {}", shortened(raw.get(), 40)))
}

impl Line<'_> {
    fn status(&self, corr: &Correctness) -> Status {
        let reason = |text: String| shortened(&printable(&text), REASON_CHARACTERS);
        match (&self.err, &self.warnings) {
            (Some(Raised { kind, msg }), _) if kind == "Unsupported" && !is_ours(&self.implementation) => {
                Status::Skipped(reason(msg.clone()))
            }
            (Some(Raised { kind, msg }), _) => Status::Raised(reason(format!("{kind}: {msg}"))),
            _ if self.ok == Some(false) => {
                let listed = corr.failures.as_ref().and_then(Value::as_array).into_iter().flatten();
                let listed = listed.map(text_of).collect::<Vec<_>>().join("; ");
                let error = self.absmax.as_ref().and_then(Value::as_f64).map(|error| format!(" by up to {error:.2e}"));
                let plain = format!("it differs from the reference{}", error.unwrap_or_default());
                Status::Failed(reason(if listed.is_empty() { plain } else { listed }))
            }
            (_, Some(warnings)) if !warnings.is_empty() => Status::Flagged(reason(warnings.join("; "))),
            _ if self.ok.is_none() => Status::Unchecked,
            _ => Status::Passed,
        }
    }

    fn work(&self, labels: &Labels, corr: &Correctness) -> Option<Work> {
        if let Some(Amount { flops, bytes, unit }) = &self.work {
            let rate = if unit == Rate::Bytes.unit() { Rate::Bytes } else { Rate::Flops };
            return Some(Work { flops: *flops as u64, bytes: *bytes as u64, rate });
        }
        // kernels-benchmark-tools records no FLOPs, but this reference implies unmasked attention.
        let attention = || {
            corr.reference.as_ref().filter(|name| *name == "sdpa_math_fp32")?;
            let sizes = [&labels.batch, &labels.seq_len, &labels.seq_len, &labels.heads, &labels.head_dim];
            sizes.into_iter().try_fold(4.0, |all, size| Some(all * size.as_f64()?))
        };
        Some(Work { flops: labels.flops.as_f64().or_else(attention)? as u64, bytes: 0, rate: Rate::Flops })
    }

    /// `last` caches the previous line's environment, which is usually the same.
    fn record(mut self, last: &mut (String, Arc<Environment>)) -> Result<Record, String> {
        if let Some(format) = self.format.filter(|&format| format > FORMAT.into()) {
            return Err(format!("expected format {FORMAT}, got {format}, which needs a newer undivided"));
        }
        let (labels, corr): (Labels, _) = (object("wl", self.wl)?, self.corr.take().unwrap_or_default());
        let environment = self.env.map_or("{}", RawValue::get);
        if environment != last.0 {
            let all: Map<_, _> = self.env.map(|raw| object("env", raw)).transpose()?.unwrap_or_default();
            let pairs = all.into_iter().map(|(key, value)| (key, text_of(&value)));
            *last = (environment.into(), Arc::new(pairs.filter(|(_, text)| !text.is_empty()).collect()));
        }
        let waited = self.lat_ms.as_ref().and_then(|latency| latency.waited).unwrap_or(0.0);
        let median = self.lat_ms.as_ref().map(|latency| latency.p50);
        let (samples, clock) =
            self.lat_ms.take().map_or_else(Default::default, |Latency { p10, p50, p90, raw_times, clock, .. }| {
                let quantiles = || [p10, Some(p50), p90].into_iter().flatten().collect();
                (raw_times.filter(|times| !times.is_empty()).unwrap_or_else(quantiles), clock)
            });
        if let Some(time) = samples.iter().chain(&median).find(|time| !TIMES.contains(time)) {
            return Err(format!("expected times in lat_ms within {TIMES:?}, got {time:?}"));
        }

        // Both ends round outwards. A record's own p90 rounds down, so with two samples it equals p10.
        let negated: Vec<_> = samples.iter().map(|time| -time).collect();
        let range = (samples.len() > 1).then(|| [quantile(&samples, 0.1), -quantile(&negated, 0.1)]);
        let (name, dtype, seconds) = (text_of(&labels.name), text_of(&labels.dtype), |time: f64| time / 1e3);
        let workload = Identity {
            name: if name.is_empty() { text_of(&object("wl", self.wl)?) } else { name },
            dtype: float_type(&dtype).map_or_else(|_| dtype.to_lowercase(), |dtype| dtype.name().into()),
            device: text_of(&labels.device).split(':').next().unwrap_or_default().trim().to_lowercase(),
        };
        Ok(Record {
            implementation: printable(&self.implementation),
            workload,
            family: Family {
                suite: text_of(&labels.suite),
                operation: text_of(&labels.op),
                pass: text_of(&labels.pass),
            },
            status: self.status(&corr),
            work: self.work(&labels, &corr),
            time_stamp: printable(&self.ts.unwrap_or_default()),
            run: self.run.unwrap_or_default(),
            fields: self.wl.get().into(),
            environment: last.1.clone(),
            median: median.map(seconds),
            samples: samples.into_iter().map(seconds).collect(),
            range: range.map(|range| range.map(seconds)),
            clock: clock.as_deref().map(printable),
            waited,
            host: self.host_ms.map(seconds),
            first_call: self.compile_ms.map(seconds),
            peak_bytes: self.peak_bytes,
            largest_error: self.absmax.as_ref().and_then(Value::as_f64),
            fraction_of_peak: self.share_of_peak,
            kernel: self.kernel.as_deref().map(printable),
        })
    }
}

/// Whether a line is an incomplete JSON object.
pub(super) fn is_truncated(line: &[u8]) -> bool {
    let ends_early =
        |line: &[u8]| serde_json::from_slice::<IgnoredAny>(&from_python_json(line)).is_err_and(|error| error.is_eof());
    // The cut may be within a number, or a word such as `Infinity`.
    let word = line.iter().rev().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
    line.starts_with(b"{") && ends_early(&line[..line.len() - word])
}

fn parse(line: &[u8], last: &mut (String, Arc<Environment>)) -> Result<Record, String> {
    if line.len() > MAX_LINE_BYTES {
        return Err(format!("expected a record of at most {MAX_LINE_BYTES} bytes, got more"));
    }
    if !line.starts_with(b"{") {
        let start = shortened(&String::from_utf8_lossy(line), 40);
        return Err(format!("expected a JSON object on one line, got {start:?}"));
    }
    let mut text = Cow::Borrowed(line);
    loop {
        match serde_json::from_slice::<Line>(&text) {
            Ok(line) => return line.record(last),
            Err(error) if error.is_syntax() && matches!(text, Cow::Borrowed(_)) => {}
            Err(error) => return Err(shortened(&error.to_string().replace(" at line 1 column ", " at column "), 200)),
        }
        text = Cow::Owned(from_python_json(line));
    }
}

/// Whether more records may be appended to a file: it is blank, or starts with a record, or is one that was cut off.
pub fn holds_records(path: &Path) -> io::Result<bool> {
    let mut lines = Lines::open(path)?;
    let Some((_, first)) = lines.next().transpose()? else { return Ok(true) };
    if is_truncated(&first) {
        let starts_alike = |start: &&[u8]| first.starts_with(start) || start.starts_with(&first);
        return Ok(STARTS.iter().any(starts_alike) && lines.next().is_none());
    }
    let keys = serde_json::from_slice::<HashMap<String, IgnoredAny>>(&from_python_json(&first));
    Ok(keys.is_ok_and(|keys| ["impl", "wl"].iter().all(|key| keys.contains_key(*key))))
}

pub struct Records {
    /// The newest of each entry.
    pub records: Vec<Record>,
    pub warnings: Vec<String>,
}

/// Adds a file's records to `newest`, and returns a warning if its last line is truncated.
fn stream(path: &Path, newest: &mut Newest, free: u128) -> Result<Option<String>> {
    let unreadable = |error| files::unreadable(path, error);
    let (mut lines, mut last) = (Lines::open(path).map_err(unreadable)?.peekable(), Default::default());
    while let Some((number, line)) = lines.next().transpose().map_err(unreadable)? {
        match parse(&line, &mut last) {
            Ok(record) => newest.add(record),
            Err(_) if line.len() <= MAX_LINE_BYTES && lines.peek().is_none() && is_truncated(&line) => {
                return Ok(Some(
                    files::error_at(path, number, "the last line is cut off, and is left out").to_string(),
                ));
            }
            Err(what) => return Err(files::error_at(path, number, printable(&what))),
        }
        if newest.needed_bytes() as u128 > free / 2 {
            let (entries, free) = (newest.entries(), free / 1_000_000);
            let what =
                format!("{entries} entries so far need over half of the {free} MB of free memory; split the file");
            return Err(files::error_at(path, number, what));
        }
    }
    Ok(None)
}

/// Reads the newest record of each entry, for each machine or overall. Fails if there is none.
pub fn read(paths: &[impl AsRef<Path>], on_each_machine: bool) -> Result<Records> {
    let (mut newest, mut warnings, free) = (Newest::new(on_each_machine), Vec::new(), memory::free_bytes());
    for path in paths {
        warnings.extend(stream(path.as_ref(), &mut newest, free)?);
    }
    let names: Vec<_> = paths.iter().map(|path| path.as_ref().display().to_string()).collect();
    let cut: String = warnings.iter().map(|warning| format!(" ({warning})")).collect();
    ensure!(newest.entries() > 0, Value, "expected a record in [{}], got none{cut}", names.join(", "));
    Ok(Records { records: newest.into_records(), warnings })
}
