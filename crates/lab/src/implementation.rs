//! The traits of an implementation under test: ours, a peer library's, or a user's kernel.

use undivided::raw::ExternalPool;
use undivided::{Device, Result};
use undivided_core::ensure;

/// An implementation that is ready to run one workload. On a GPU its work should go to the lab's stream.
pub trait Runner {
    /// Makes this many calls, cycling through the input sets from the first.
    fn run(&mut self, calls: usize) -> Result<()>;

    /// Records [`run`](Self::run) in a CUDA graph.
    fn capture(&mut self, calls: usize) -> Result<()>;

    fn replay(&mut self) -> Result<()>;

    /// Overwrites the results so far with NaN, so that only later calls can pass the check.
    fn poison(&mut self) -> Result<()>;

    /// The peak GPU memory of a call, with its results and without its inputs. May make a call.
    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The name of the kernel that a call launches, if records show it. May make a call.
    fn kernel(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Describes any write into a guard zone during the first call.
    fn overrun(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Returns the failures in repeated calls and on large inputs, and leaves the most suspect result as the last one.
    /// Called only after a call has passed.
    fn stress(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// A runner whose results the lab reads directly from device memory.
///
/// # Safety
/// [`results`](Self::results) must return addresses that meet its description.
pub unsafe trait Implementation: Runner {
    /// The addresses of the last call's results. Each is contiguous on the device, has the operation's dtype and shape,
    /// and is valid until the implementation is next used.
    fn results(&mut self) -> Result<Vec<u64>>;

    /// Which rows, columns and tiles of a wrong result are wrong, if it can tell.
    fn locate_errors(&mut self) -> Result<Option<String>> {
        Ok(None)
    }
}

pub struct Peer {
    pub name: String,
    /// Why it cannot run here at all.
    pub missing: Option<String>,
    /// Whether it runs only when it is named.
    pub on_request: bool,
}

/// The implementations that the Python package adds: peers and users' kernels.
pub trait Peers {
    fn list(&mut self, _device: Device) -> Result<Vec<Peer>> {
        Ok(Vec::new())
    }

    /// The versions of their libraries, by the key that each has in a record's `env`.
    fn versions(&mut self) -> Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    /// Sets their pool on the CPU to `threads`. Ours run on it too, since idle workers of two pools slow each other.
    fn thread_pool(&mut self, _threads: usize) -> Result<Option<ExternalPool>> {
        Ok(None)
    }

    /// Prepares `name` for `job`, a JSON object with the workload, the stream, the thread count, the results' layouts
    /// and the inputs' addresses. The inputs outlive the implementation. `None` if it does not apply to this workload.
    fn prepare(&mut self, _name: &str, _job: &str) -> Result<Option<Box<dyn Implementation>>> {
        Ok(None)
    }

    /// Loads the `--kernel` arguments in `sources`, and returns the names of all user kernels. `operations` has each
    /// workload's operation.
    fn user_kernels(&mut self, sources: &[String], _operations: &[&str]) -> Result<Vec<String>> {
        ensure!(sources.is_empty(), Value, "--kernel loads Python, so it needs the command of the Python package");
        Ok(Vec::new())
    }

    /// Called with each new record.
    fn on_record(&mut self, _record: &str) -> Result<()> {
        Ok(())
    }
}

/// For the standalone binary.
pub struct NoPeers;

impl Peers for NoPeers {}
