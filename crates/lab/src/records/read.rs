//! Reads files of records: ours, and those of kernels-benchmark-tools.

use std::borrow::Cow;
use std::io::BufRead;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use undivided::Result;
use undivided_core::ensure;

use super::{Environment, FORMAT, Identity, Record, Status};
use crate::fields::float_type;
use crate::files::{self, BYTE_ORDER_MARK, printable, shortened};
use crate::operation::{OURS, Rate, Work};

const MOST_FILE_BYTES: u64 = 1 << 30;
const MOST_LINE_BYTES: usize = 4 << 20;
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
    ok: bool,
    /// It comes from a user's own comparison, and may be anything.
    absmax: Option<Value>,
    corr: Option<Correctness>,
    err: Option<Raised>,
}

/// What every record's `wl` is read for. It is a user's dict, whose values may be anything.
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

/// Python's JSON has `NaN` and `Infinity`, which become null.
pub fn json_of_python(text: &[u8]) -> Vec<u8> {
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
    parsed.ok_or_else(|| format!("{key} is {}; an object would fit", shortened(raw.get(), 40)))
}

impl Line<'_> {
    fn status(&self, corr: &Correctness) -> Status {
        let reason = |text: String| shortened(&printable(&text), REASON_CHARACTERS);
        match (&self.err, &self.warnings) {
            (Some(Raised { kind, msg }), _) if kind == "Unsupported" && !self.implementation.starts_with(OURS) => {
                Status::Skipped(reason(msg.clone()))
            }
            (Some(Raised { kind, msg }), _) => Status::Raised(reason(format!("{kind}: {msg}"))),
            _ if !self.ok => {
                let listed = corr.failures.as_ref().and_then(Value::as_array).into_iter().flatten();
                let listed = listed.map(text_of).collect::<Vec<_>>().join("; ");
                let error = self.absmax.as_ref().and_then(Value::as_f64).map(|error| format!(" by up to {error:.2e}"));
                let plain = format!("it differs from the reference{}", error.unwrap_or_default());
                Status::Failed(reason(if listed.is_empty() { plain } else { listed }))
            }
            (_, Some(warnings)) if !warnings.is_empty() => Status::Flagged(reason(warnings.join("; "))),
            _ => Status::Passed,
        }
    }

    fn work(&self, labels: &Labels, corr: &Correctness) -> Option<Work> {
        if let Some(Amount { flops, bytes, unit }) = &self.work {
            let rate = if unit == Rate::Bytes.unit() { Rate::Bytes } else { Rate::Flops };
            return Some(Work { flops: *flops as u64, bytes: *bytes as u64, rate });
        }
        // The one reference of kernels-benchmark-tools that says what was computed: attention without a mask.
        let attention = || {
            corr.reference.as_ref().filter(|name| *name == "sdpa_math_fp32")?;
            let sizes = [&labels.batch, &labels.seq_len, &labels.seq_len, &labels.heads, &labels.head_dim];
            sizes.into_iter().try_fold(4.0, |all, size| Some(all * size.as_f64()?))
        };
        Some(Work { flops: labels.flops.as_f64().or_else(attention)? as u64, bytes: 0, rate: Rate::Flops })
    }

    /// `last` is the environment of the line before, which is mostly the same.
    fn record(mut self, last: &mut (String, Arc<Environment>)) -> Result<Record, String> {
        if let Some(format) = self.format.filter(|&format| format > FORMAT.into()) {
            return Err(format!("format is {format}, but this version reads {FORMAT}; a newer undivided would fit"));
        }
        let (labels, corr): (Labels, _) = (object("wl", self.wl)?, self.corr.take().unwrap_or_default());
        let environment = self.env.map_or("{}", RawValue::get);
        if environment != last.0 {
            let all: Map<_, _> = self.env.map(|raw| object("env", raw)).transpose()?.unwrap_or_default();
            let pairs = all.into_iter().map(|(key, value)| (key, text_of(&value)));
            *last = (environment.into(), Arc::new(Environment(pairs.filter(|(_, text)| !text.is_empty()).collect())));
        }
        let waited = self.lat_ms.as_ref().and_then(|latency| latency.waited).unwrap_or(0.0);
        let median = self.lat_ms.as_ref().map(|latency| latency.p50);
        let (samples, clock) =
            self.lat_ms.take().map_or_else(Default::default, |Latency { p10, p50, p90, raw_times, clock, .. }| {
                let quantiles = || [p10, Some(p50), p90].into_iter().flatten().collect();
                (raw_times.filter(|times| !times.is_empty()).unwrap_or_else(quantiles), clock)
            });
        if let Some(time) = samples.iter().chain(&median).find(|time| !TIMES.contains(time)) {
            return Err(format!(
                "lat_ms has the time {time:?}; one from {:e} to {:e} would fit",
                TIMES.start(),
                TIMES.end()
            ));
        }

        let (name, dtype, seconds) = (text_of(&labels.name), text_of(&labels.dtype), |time: f64| time / 1e3);
        let workload = Identity {
            name: if name.is_empty() { text_of(&object("wl", self.wl)?) } else { name },
            dtype: float_type(&dtype).map_or_else(|| dtype.to_lowercase(), |dtype| dtype.name().into()),
            device: text_of(&labels.device).split(':').next().unwrap_or_default().trim().to_lowercase(),
        };
        Ok(Record {
            implementation: printable(&self.implementation),
            workload,
            family: [&labels.suite, &labels.op, &labels.pass].map(text_of),
            status: self.status(&corr),
            work: self.work(&labels, &corr),
            time_stamp: printable(&self.ts.unwrap_or_default()),
            run: self.run.unwrap_or_default(),
            fields: self.wl.get().into(),
            environment: last.1.clone(),
            median: median.map(seconds),
            samples: samples.into_iter().map(seconds).collect(),
            clock: clock.as_deref().map(printable),
            waited,
            host: self.host_ms.map(seconds),
            first_call: self.compile_ms.map(seconds),
            peak_bytes: self.peak_bytes,
            largest_error: self.absmax.as_ref().and_then(Value::as_f64),
            share: self.share_of_peak,
            kernel: self.kernel.as_deref().map(printable),
        })
    }
}

/// Whether a line is the start of a record and no more.
pub(super) fn is_cut_off(line: &[u8]) -> bool {
    let ends_early =
        |line: &[u8]| serde_json::from_slice::<IgnoredAny>(&json_of_python(line)).is_err_and(|error| error.is_eof());
    // The cut may be within a number, or a word such as `Infinity`.
    let word = line.iter().rev().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
    line.starts_with(b"{") && ends_early(&line[..line.len() - word])
}

fn parse(line: &[u8], last: &mut (String, Arc<Environment>)) -> Result<Record, String> {
    if line.len() > MOST_LINE_BYTES {
        return Err(format!("it has {} bytes; a record of at most {MOST_LINE_BYTES} would fit", line.len()));
    }
    if !line.starts_with(b"{") {
        let start = shortened(&String::from_utf8_lossy(line), 40);
        return Err(format!("it is {start:?}; a record, which is a JSON object on one line, would fit"));
    }
    let mut text = Cow::Borrowed(line);
    loop {
        match serde_json::from_slice::<Line>(&text) {
            Ok(line) => return line.record(last),
            Err(error) if error.is_syntax() && matches!(text, Cow::Borrowed(_)) => {}
            Err(error) => return Err(shortened(&error.to_string().replace(" at line 1 column ", " at column "), 200)),
        }
        text = Cow::Owned(json_of_python(line));
    }
}

/// Several times as fast as `split`.
fn lines(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let start = rest;
        rest.skip_until(b'\n').ok().filter(|&length| length > 0).map(|length| &start[..length])
    })
}

#[derive(Debug, Default)]
pub struct Records {
    pub records: Vec<Record>,
    pub warnings: Vec<String>,
}

impl Records {
    pub(crate) fn add(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        // Files that were joined have byte order marks in the middle.
        let trimmed = |line| <[u8]>::strip_prefix(line, BYTE_ORDER_MARK).unwrap_or(line).trim_ascii();
        let mut lines: Vec<_> = (1..).zip(lines(bytes).map(trimmed)).filter(|(_, line)| !line.is_empty()).collect();
        if let Some((number, _)) = lines.pop_if(|(_, line)| is_cut_off(line)) {
            self.warnings.push(files::damage(path, number, "the last line is cut off, and is left out").to_string());
        }
        let parsed = lines
            .par_iter()
            .map_init(Default::default, |last, &(number, line)| parse(line, last).map_err(|what| (number, what)));
        match parsed.collect::<Result<Vec<_>, _>>() {
            Ok(records) if self.records.is_empty() => self.records = records,
            Ok(records) => self.records.extend(records),
            Err(any) => {
                // Threads stop at any damage, but the message is of the first.
                let damaged =
                    |&(number, line): &(usize, _)| Some((number, parse(line, &mut Default::default()).err()?));
                let (number, what) = lines.par_iter().find_map_first(damaged).unwrap_or(any);
                return Err(files::damage(path, number, printable(&what)));
            }
        }
        Ok(())
    }
}

/// The records of all the files, of which there must be some.
pub fn read(paths: &[impl AsRef<Path>]) -> Result<Records> {
    let mut all = Records::default();
    for path in paths.iter().map(AsRef::as_ref) {
        all.add(path, &files::read(path, MOST_FILE_BYTES)?)?;
    }
    let names: Vec<_> = paths.iter().map(|path| path.as_ref().display().to_string()).collect();
    let cut: String = all.warnings.iter().map(|warning| format!(" ({warning})")).collect();
    ensure!(!all.records.is_empty(), Value, "there is no record in [{}]{cut}", names.join(", "));
    Ok(all)
}
