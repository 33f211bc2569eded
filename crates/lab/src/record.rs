//! Results as JSON lines. The format is public: keys may be added, but none changes its meaning.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};
use undivided::internal::runtime;
use undivided::{Device, Error, ErrorKind, Layout, Result};
use undivided_core::reference::Finding;

use crate::clock::{Timing, quantile};
use crate::race::{Entry, Measured};
use crate::rig::Rig;
use crate::workload::Workload;

const FORMAT: u32 = 1;

pub fn workload(workload: &Workload, device: Device) -> Result<Value> {
    let layout = match workload.layout {
        _ if workload.ragged.is_some() => "thd",
        Layout::Bshd => "bshd",
        Layout::Bhsd => "bhsd",
    };
    Ok(json!({
        "name": workload.name,
        "suite": workload.suite,
        "pass": workload.pass(),
        "device": device.to_string(),
        "dtype": workload.dtype.name(),
        "layout": layout,
        "batch": workload.batch,
        "seq_len": workload.queries,
        "kv_len": workload.keys,
        "heads": workload.heads,
        "kv_heads": workload.key_heads,
        "head_dim": workload.dim,
        "value_dim": workload.value_dim,
        "causal": workload.causal,
        "window": workload.window,
        "document": workload.document,
        "lengths": workload.ragged,
        "bias": workload.bias,
        "inputs": format!("{:?}", workload.distribution).to_lowercase(),
        "seed": workload.seed,
        "scaled_down": workload.scaled_down,
        "flops": workload.operations()?,
    }))
}

fn environment(rig: &Rig, versions: Vec<(String, String)>) -> Value {
    let gpu = rig.gpu().map(runtime::Stream::gpu);
    let dotted = |(major, minor)| format!("{major}.{minor}");
    let mut environment = json!({
        "undivided": env!("CARGO_PKG_VERSION"),
        "path": rig.path,
        "threads": undivided_cpu::threads(),
        "plat": format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
        "gpu": gpu.map(|gpu| gpu.name()),
        "sm": gpu.map(|gpu| dotted(gpu.chip().capability)),
        "driver": gpu.and_then(|_| runtime::driver_version().ok()).map(dotted),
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
        "raw_times": times,
    })
}

fn correctness(measured: &Measured, passed: bool) -> Value {
    let tensor = |finding: &Finding| {
        let figures = json!({
            "absmax": finding.largest_error,
            "plain_absmax": finding.plain_error,
            "allowance_used": finding.allowance_used,
            "rms_ratio": finding.rms_ratio,
            "rows": finding.rows,
            "checked_rows": finding.checked_rows,
            "failure": finding.failure,
        });
        (finding.output.to_string(), figures)
    };
    let findings = &measured.findings;
    let mean = |figure: fn(&Finding) -> f64| findings.iter().map(figure).sum::<f64>() / findings.len() as f64;
    json!({
        "ok": passed,
        "ref": "attention_f64",
        "rtol": null,
        "atol": null,
        "absmax": measured.largest_error(),
        "mae": mean(|finding| finding.mean_error),
        "mse": mean(|finding| finding.mean_square_error),
        "sampled": findings.iter().any(|finding| finding.checked_rows < finding.rows),
        "tensors": findings.iter().map(tensor).collect::<Value>(),
    })
}

/// Appends the records of one run to a file.
pub struct Recorder {
    path: PathBuf,
    file: File,
    device: Device,
    run: String,
    environment: Value,
}

fn unwritable(path: &Path, error: std::io::Error) -> Error {
    Error::new(ErrorKind::Value, format!("--out is {}, which cannot be written: {error}", path.display()))
}

impl Recorder {
    pub fn new(path: &Path, rig: &Rig, versions: Vec<(String, String)>) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path).map_err(|error| unwritable(path, error))?;
        let (run, environment) = (uuid::Uuid::new_v4().simple().to_string(), environment(rig, versions));
        Ok(Self { path: path.into(), file, device: rig.device, run, environment })
    }

    pub fn append(&mut self, of: &Workload, entry: &Entry) -> Result<()> {
        let measured = entry.outcome.as_ref().ok();
        let timing = measured.and_then(|measured| measured.timing.as_ref());
        let error = |error: &Error| json!({"type": format!("{:?}", error.kind()), "msg": error.to_string()});
        let record = json!({
            "format": FORMAT,
            "ts": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "run": self.run,
            "impl": entry.name,
            "tags": {"family": if entry.is_ours() { "undivided" } else { "peer" }},
            "wl": workload(of, self.device)?,
            "env": self.environment,
            "lat_ms": timing.map(latency),
            "host_ms": timing.and_then(|timing| timing.host).map(|seconds| seconds * 1e3),
            "compile_ms": measured.map(|measured| measured.first_call.as_secs_f64() * 1e3),
            "peak_bytes": null,
            "ok": entry.passed(),
            "absmax": measured.map(Measured::largest_error),
            "corr": measured.map_or(json!({}), |measured| correctness(measured, entry.passed())),
            "err": entry.outcome.as_ref().err().map(error),
        });
        // One write for each line, so that an interrupted run leaves whole records.
        self.file.write_all(format!("{record}\n").as_bytes()).map_err(|error| unwritable(&self.path, error))
    }
}
