//! The tests that need a GPU. They are ignored by default, and fail without one. `scripts/gpu-test` runs them.

mod api;
mod cases;
mod repeats;
mod runtime;

use undivided_cuda::runtime::Gpu;

fn gpu() -> &'static Gpu {
    Gpu::get(0).and_then(|gpu| gpu.chip().path().map(|_| gpu)).unwrap()
}
