//! Where tensors lie and work runs.

use std::ffi::c_void;
use std::str::FromStr;
use std::{fmt, ptr};

use undivided_core::ensure;
use undivided_cuda::runtime::{self, Gpu};

use crate::{Error, ErrorKind, Result};

/// The CPU or a GPU. It parses from, and prints as, `cpu` and `cuda:N`; `cuda` is `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// All of the host's cores.
    Cpu,
    /// An NVIDIA GPU, by the driver's ordinal.
    Cuda(usize),
}

impl Device {
    /// The first GPU that the kernels run on, or else the CPU.
    pub fn best() -> Self {
        Self::gpus().unwrap_or_default().into_iter().find(|gpu| gpu.path().is_ok()).unwrap_or(Self::Cpu)
    }

    /// Every GPU that the driver shows, or why it shows none. This starts the driver.
    pub fn gpus() -> Result<Vec<Self>> {
        Ok((0..Gpu::all()?.len()).map(Self::Cuda).collect())
    }

    /// The name of the kernels that this device runs, such as `hopper`, `mma` or `avx512`, or why it has none.
    ///
    /// `UNDIVIDED_PATH` forces one. A CPU's path leaves GPUs alone, and a GPU's the CPU.
    pub fn path(self) -> Result<&'static str> {
        match self {
            Self::Cpu => Ok(cpu_path()?.name()),
            Self::Cuda(ordinal) => {
                let gpu = Gpu::get(ordinal)?;
                ensure_forced_path(gpu)?;
                gpu.chip().path()
            }
        }
    }
}

const CPU_PATHS: [&str; 5] = ["amx", "avx512", "avx2", "neon", "scalar"];
/// A GPU that takes one takes those after it too.
const GPU_PATHS: [&str; 2] = ["hopper", "mma"];

/// The path that `UNDIVIDED_PATH` forces, unless that is one of `others`.
fn forced_path(others: &[&str]) -> Option<String> {
    let name = std::env::var_os("UNDIVIDED_PATH")?.to_string_lossy().into_owned();
    (!name.is_empty() && !others.iter().any(|other| name.starts_with(other))).then_some(name)
}

pub(crate) fn cpu_path() -> Result<undivided_cpu::Path> {
    let Some(name) = forced_path(&GPU_PATHS) else { return Ok(undivided_cpu::Path::best()) };
    undivided_cpu::Path::named(&name).map_err(|error| Error::new(error.kind(), format!("UNDIVIDED_PATH: {error}")))
}

/// Checks that a GPU takes the path that `UNDIVIDED_PATH` forces, if it forces one.
pub(crate) fn ensure_forced_path(gpu: &Gpu) -> Result<()> {
    if let Some(name) = forced_path(&CPU_PATHS) {
        let path = gpu.chip().path()?;
        let paths = GPU_PATHS.into_iter().skip_while(|&known| known != path).collect::<Vec<_>>().join(" or ");
        ensure!(name == path, Unsupported, "expected UNDIVIDED_PATH to be {paths} on {gpu:?}, got {name:?}");
    }
    Ok(())
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => formatter.pad("cpu"),
            Self::Cuda(ordinal) => formatter.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match text {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| {
            Error::new(ErrorKind::Value, format!("expected device to be cpu, cuda or cuda:N, got {text:?}"))
        })
    }
}

/// A device, and the queue that orders work on it.
///
/// Every tensor belongs to one. An operation runs on that of its inputs, which must agree, and its results belong to
/// it too. On a GPU the operation returns before the work is done. A [`Device`] converts to its default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    device: Device,
    handle: usize,
}

impl Stream {
    /// A caller's `CUstream` or `cudaStream_t` on GPU `ordinal`.
    ///
    /// # Safety
    /// It must be a stream of that GPU, in any context, and outlive every tensor and view that belongs to it.
    /// Those of the per-thread stream must stay on their thread. If the
    /// stream is captured, the memory that the captured operations touch must outlive the graph's launches.
    pub unsafe fn from_cuda(ordinal: usize, handle: *mut c_void) -> Self {
        Self { device: Device::Cuda(ordinal), handle: handle.expose_provenance() }
    }

    /// The device that it is on.
    pub fn device(self) -> Device {
        self.device
    }

    /// Waits for the work on it, and reports a fault of the GPU.
    pub fn synchronize(self) -> Result<()> {
        self.on_gpu()?.map_or(Ok(()), runtime::Stream::synchronize)
    }

    pub(crate) fn on_gpu(self) -> Result<Option<runtime::Stream>> {
        let Device::Cuda(ordinal) = self.device else { return Ok(None) };
        // SAFETY: the handle is the default stream's, or `from_cuda`'s caller vouched for it.
        Ok(Some(unsafe {
            runtime::Stream::from_raw(Gpu::get(ordinal)?, ptr::with_exposed_provenance_mut(self.handle))
        }))
    }

    /// Checks that the argument `name`, which belongs to this stream, can be used with `first`, which is on `stream`.
    pub(crate) fn ensure_with(self, name: &str, first: &str, stream: Self) -> Result<()> {
        crate::internal::ensure_same_device(name, self.device, first, stream.device)?;
        let (own, wanted) = (self.handle, stream.handle);
        ensure!(own == wanted, Value, "expected {name} on stream {wanted:#x} like {first}, got {own:#x}");
        Ok(())
    }
}

impl From<Device> for Stream {
    fn from(device: Device) -> Self {
        Self { device, handle: 0 }
    }
}
