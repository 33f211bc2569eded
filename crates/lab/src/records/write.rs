//! Appends records to a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};
use undivided::internal::runtime;
use undivided::{Error, Result};

use super::FORMAT;
use super::lines::{MAX_LINE_BYTES, trimmed};
use super::read::{holds_records, is_truncated};
use crate::benchmark::{Entry, Measured};
use crate::clock::Timing;
use crate::device::BenchDevice;
use crate::error::{Exception, invalid};

use crate::operation::Work;
use crate::output::warn;
use crate::statistics::quantile;

fn processor() -> Option<String> {
    let text = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    Some(text.lines().find(|line| line.starts_with("model name"))?.split_once(':')?.1.trim().into())
}

/// A record's `env`.
pub fn environment(device: &BenchDevice, versions: Vec<(String, String)>) -> Value {
    let gpu = device.gpu().map(runtime::Stream::gpu);
    let dotted = |(major, minor)| format!("{major}.{minor}");
    let mut environment = json!({
        "undivided": env!("CARGO_PKG_VERSION"),
        "path": device.path,
        "threads": undivided_cpu::threads(),
        "plat": format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
        "cpu": processor(),
        "gpu": gpu.map(|gpu| gpu.name()),
        "sm": gpu.map(|gpu| dotted(gpu.chip().capability)),
        "driver": gpu.and_then(|_| runtime::driver_version().ok()).map(dotted),
        "peak_flops": device.peak().map(|peak| peak.flops),
        "peak_bandwidth": device.peak().map(|peak| peak.bytes),
        "torch": null,
        "cuda": null,
        "py": null,
    });
    versions.into_iter().for_each(|(library, version)| environment[library] = version.into());
    environment
}

fn latency(timing: &Timing) -> Value {
    let times: Vec<_> = timing.samples.iter().map(|seconds| seconds * 1e3).collect();
    let [p10, p25, p50, p75, p90] = [0.1, 0.25, 0.5, 0.75, 0.9].map(|fraction| quantile(&times, fraction));
    json!({
        "p10": p10,
        "p50": p50,
        "p90": p90,
        "mean": times.iter().sum::<f64>() / times.len() as f64,
        "iqr": p75 - p25,
        "has_warnings": p75 - p25 > 0.1 * p50,
        "reps": times.len(),
        "warmup": timing.warm_up_calls,
        "calls": timing.calls,
        "clock": format!("{:?}", timing.method).to_lowercase(),
        "clock_reason": timing.reason,
        "waited": (!timing.waits.is_empty()).then(|| quantile(&timing.waits, 0.5)),
        "raw_times": times,
    })
}

/// A record's `ok`: null if there was no reference and no other check failed.
fn is_ok(Measured { verdict, .. }: &Measured) -> Value {
    if verdict.unchecked && verdict.passed() { Value::Null } else { verdict.passed().into() }
}

fn correctness(measured @ Measured { verdict, .. }: &Measured) -> Value {
    let mut figures = verdict.figures.clone();
    figures.extend([("ok".into(), is_ok(measured)), ("failures".into(), json!(verdict.failures))]);
    figures.into()
}

/// Makes the records of one run, and appends them to its file if it has one.
pub struct Recorder {
    /// The option that named the file, for error messages.
    argument: &'static str,
    path: PathBuf,
    file: Option<File>,
    run: String,
}

fn unwritable(argument: &str, path: &Path, error: io::Error) -> Error {
    invalid(format!("{argument} is {}, which cannot be written: {error}", path.display()))
}

/// Makes the file end with a whole line, so that the next record starts on its own.
fn repair_last_line(file: &mut File, path: &Path) -> io::Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() == 0 {
        return Ok(());
    }
    if !holds_records(path)? {
        return Err(io::Error::other("it holds something other than records, and is left as it is"));
    }
    let (mut reader, mut tail) = (File::open(path)?, Vec::new());
    let offset = reader.seek(SeekFrom::Start(metadata.len().saturating_sub(MAX_LINE_BYTES as u64)))?;
    reader.take(MAX_LINE_BYTES as u64).read_to_end(&mut tail)?;
    // JSON in UTF-8 has no NUL. Appending UTF-8 to a wider encoding would corrupt the file.
    if tail.contains(&0) {
        return Err(io::Error::other("expected UTF-8 to append to, got NUL bytes; save it as UTF-8"));
    }
    let text = tail.trim_ascii_end();
    let last = text.iter().rposition(|byte| b"\n\r".contains(byte)).map(|end| end + 1).or((offset == 0).then_some(0));
    match last.filter(|&last| is_truncated(trimmed(&text[last..]))) {
        Some(last) => {
            warn(&format!("the last line of {} was cut off, and is removed", path.display()));
            file.set_len(offset + last as u64)
        }
        None if tail.ends_with(b"\n") => Ok(()),
        None => file.write_all(b"\n"),
    }
}

impl Recorder {
    /// Opens the file for appending, and creates it and its folder if needed.
    pub fn new(argument: &'static str, path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            let mut file = File::options().create(true).append(true).open(path)?;
            repair_last_line(&mut file, path).map(|()| file)
        };
        let file = path.map(|path| open(path).map_err(|error| unwritable(argument, path, error))).transpose()?;
        Ok(Self {
            argument,
            path: path.map(Path::to_owned).unwrap_or_default(),
            file,
            run: uuid::Uuid::new_v4().simple().to_string(),
        })
    }

    pub fn record(
        &self,
        environment: &Value,
        workload: &Value,
        amount: Option<Work>,
        tags: &Value,
        entry: &Entry,
    ) -> Value {
        let measured = entry.outcome.as_ref().ok();
        let timing = measured.and_then(|measured| measured.timing.as_ref());
        let exception = entry.outcome.as_ref().err().and_then(Exception::within);
        let error = |error: &Error| match &exception {
            Some(Exception { class, message, .. }) => json!({"type": class, "msg": message}),
            None => json!({"type": format!("{:?}", error.kind()), "msg": error.to_string()}),
        };
        let work = |work: Work| json!({"flops": work.flops, "bytes": work.bytes, "unit": work.rate.unit()});
        json!({
            "format": FORMAT,
            "ts": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "run": self.run,
            "impl": entry.name,
            "tags": tags,
            "kernel": measured.and_then(|measured| measured.kernel.as_ref()),
            "wl": workload,
            "work": amount.map(work),
            "throughput": amount.zip(timing).map(|(work, timing)| work.throughput(timing.median())),
            "env": environment,
            "lat_ms": timing.map(latency),
            "host_ms": timing.and_then(|timing| timing.host).map(|seconds| seconds * 1e3),
            "compile_ms": measured.map(|measured| measured.first_call.as_secs_f64() * 1e3),
            "peak_bytes": measured.and_then(|measured| measured.peak_bytes),
            "share_of_peak": measured.and_then(|measured| measured.fraction_of_peak),
            "cores_limit": timing.and_then(Timing::cpu_peak),
            "warnings": measured.map(Measured::warnings).unwrap_or_default(),
            "ok": measured.map_or(false.into(), is_ok),
            "absmax": measured.and_then(|measured| measured.verdict.largest_error),
            "corr": measured.map_or(json!({}), correctness),
            "err": entry.outcome.as_ref().err().map(error),
            "traceback": exception.as_ref().map(|raised| &raised.traceback),
        })
    }

    pub fn append(&mut self, record: &Value) -> Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        // One write for each line, so that an interrupted run leaves whole records.
        file.write_all(format!("{record}\n").as_bytes()).map_err(|error| unwritable(self.argument, &self.path, error))
    }
}
