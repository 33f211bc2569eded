//! The tests that need a GPU. Without one, each says that it was skipped. `scripts/gpu-test` runs them.

mod api;
mod cases;
mod runtime;

use std::io::Write;

use undivided_cuda::runtime::Gpu;

fn gpu() -> Option<&'static Gpu> {
    let found = Gpu::get(0).and_then(|gpu| gpu.chip().path().map(|_| gpu));
    let test = std::thread::current();
    // Past the test harness's capture, so that a skip never looks like a pass.
    found.inspect_err(|error| drop(writeln!(std::io::stderr(), "SKIPPED {}: {error}", test.name().unwrap_or("")))).ok()
}
