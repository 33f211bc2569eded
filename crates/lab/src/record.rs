//! Results as JSON lines. The format is public: keys may be added, but none changes its meaning.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};
use undivided::internal::runtime;
use undivided::{Error, ErrorKind, Result};

use crate::clock::Timing;
use crate::operation::Work;
use crate::race::{Entry, Measured};
use crate::rig::Rig;
use crate::statistics::quantile;

const FORMAT: u32 = 1;

fn processor() -> Option<String> {
    let text = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    Some(text.lines().find(|line| line.starts_with("model name"))?.split_once(':')?.1.trim().into())
}

/// A record's `env`.
pub fn environment(rig: &Rig, versions: Vec<(String, String)>) -> Value {
    let gpu = rig.gpu().map(runtime::Stream::gpu);
    let dotted = |(major, minor)| format!("{major}.{minor}");
    let mut environment = json!({
        "undivided": env!("CARGO_PKG_VERSION"),
        "path": rig.path,
        "threads": undivided_cpu::threads(),
        "plat": format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
        "cpu": processor(),
        "gpu": gpu.map(|gpu| gpu.name()),
        "sm": gpu.map(|gpu| dotted(gpu.chip().capability)),
        "driver": gpu.and_then(|_| runtime::driver_version().ok()).map(dotted),
        "peak_flops": rig.limits().map(|limits| limits.flops),
        "peak_bandwidth": rig.limits().map(|limits| limits.bytes),
        "torch": null,
        "cuda": null,
        "py": null,
    });
    versions.into_iter().for_each(|(library, version)| environment[library] = version.into());
    environment
}

fn latency(timing: &Timing) -> Value {
    let times: Vec<_> = timing.samples.iter().map(|seconds| seconds * 1e3).collect();
    let [p10, p25, p50, p75, p90] = [0.1, 0.25, 0.5, 0.75, 0.9].map(|share| quantile(&times, share));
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
        "raw_times": times,
    })
}

fn correctness(Measured { verdict, .. }: &Measured) -> Value {
    let mut figures = verdict.figures.clone();
    figures.extend([("ok".into(), verdict.passed().into()), ("failures".into(), json!(verdict.failures))]);
    figures.into()
}

/// Appends the records of one run to a file.
pub struct Recorder {
    /// The argument that named the file, and the file's name.
    source: (&'static str, PathBuf),
    file: File,
    run: String,
    environment: Value,
}

fn unwritable((argument, path): &(&str, PathBuf), error: std::io::Error) -> Error {
    Error::new(ErrorKind::Value, format!("{argument} is {}, which cannot be written: {error}", path.display()))
}

impl Recorder {
    pub fn new(argument: &'static str, path: &Path, environment: Value) -> Result<Self> {
        let source = (argument, path.to_owned());
        let file = File::options().create(true).append(true).open(path).map_err(|error| unwritable(&source, error))?;
        Ok(Self { source, file, run: uuid::Uuid::new_v4().simple().to_string(), environment })
    }

    pub fn append(&mut self, workload: &Value, amount: Option<Work>, tags: &Value, entry: &Entry) -> Result<()> {
        let measured = entry.outcome.as_ref().ok();
        let timing = measured.and_then(|measured| measured.timing.as_ref());
        let error = |error: &Error| json!({"type": format!("{:?}", error.kind()), "msg": error.to_string()});
        let work = |work: Work| json!({"flops": work.flops, "bytes": work.bytes, "unit": work.rate.unit()});
        let record = json!({
            "format": FORMAT,
            "ts": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "run": self.run,
            "impl": entry.name,
            "tags": tags,
            "kernel": measured.and_then(|measured| measured.kernel.as_ref()),
            "wl": workload,
            "work": amount.map(work),
            "throughput": amount.zip(timing).map(|(work, timing)| work.throughput(timing.median())),
            "env": self.environment,
            "lat_ms": timing.map(latency),
            "host_ms": timing.and_then(|timing| timing.host).map(|seconds| seconds * 1e3),
            "compile_ms": measured.map(|measured| measured.first_call.as_secs_f64() * 1e3),
            "peak_bytes": measured.and_then(|measured| measured.peak_bytes),
            "share_of_peak": measured.and_then(|measured| measured.share),
            "warnings": measured.map(Measured::warnings).unwrap_or_default(),
            "ok": entry.passed(),
            "absmax": measured.and_then(|measured| measured.verdict.largest_error),
            "corr": measured.map_or(json!({}), correctness),
            "err": entry.outcome.as_ref().err().map(error),
        });
        // One write for each line, so that an interrupted run leaves whole records.
        self.file.write_all(format!("{record}\n").as_bytes()).map_err(|error| unwritable(&self.source, error))
    }
}
