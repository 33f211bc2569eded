//! `undivided info` and `undivided list`.

use undivided::internal::runtime::{self, Gpu};
use undivided::{Device, Result};

use crate::Peers;
use crate::operations::suites;

fn path(device: Device) -> String {
    device.path().map_or_else(|error| format!("no path: {error}"), |path| format!("path {path}"))
}

/// One line on a device.
pub fn describe(device: Device) -> Result<String> {
    let Device::Cuda(ordinal) = device else {
        return Ok(format!("cpu: {} threads, {}", undivided_cpu::threads(), path(device)));
    };
    let gpu = Gpu::get(ordinal)?;
    let ((major, minor), count) = (gpu.chip().capability, gpu.chip().multiprocessors);
    let (name, gibibytes, path) = (gpu.name(), gpu.memory_bytes() >> 30, path(device));
    Ok(format!("{device}: {name}, compute capability {major}.{minor}, {count} SMs, {gibibytes} GiB, {path}"))
}

pub fn info(peers: &mut dyn Peers) -> Result<String> {
    let paths: Vec<_> = undivided_cpu::Path::available().into_iter().map(|path| path.name()).collect();
    let mut lines = vec![format!("undivided {}", env!("CARGO_PKG_VERSION"))];
    lines.push(format!("{} (of {})", describe(Device::Cpu)?, paths.join(", ")));
    match Device::gpus().and_then(|gpus| Ok((gpus, runtime::driver_version()?))) {
        Ok((gpus, (major, minor))) => {
            lines.push(format!("cuda: the driver supports CUDA {major}.{minor}"));
            lines.extend(gpus.into_iter().map(describe).collect::<Result<Vec<_>>>()?);
        }
        Err(error) => lines.push(format!("cuda: unavailable: {error}")),
    }
    let device = Device::best();
    lines.push(format!("default device: {device}"));
    for peer in peers.list(device)? {
        let state = if peer.on_request { "runs when --peers names it" } else { "ready" };
        let state = peer.missing.map_or(state.into(), |why| format!("unavailable: {why}"));
        lines.push(format!("peer {}: {state}", peer.name));
    }
    lines.extend(peers.versions()?.into_iter().map(|(library, version)| format!("{library} {version}")));
    Ok(lines.join("\n") + "\n")
}

pub fn list(device: Device) -> String {
    let mut text =
        format!("Workloads for {device}. Attention is (batch, queries/keys, heads/KV heads, dim/value dim).\n");
    for suite in suites() {
        text += &format!("\n{}: {}\n", suite.name, suite.about);
        let workloads = suite.workloads(device);
        let width = workloads.iter().map(|workload| workload.name.len()).max().unwrap_or(0);
        for workload in workloads {
            text += &format!("  {:width$}  {}\n", workload.name, workload.operation.describe());
        }
    }
    text
}
