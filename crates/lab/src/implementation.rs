//! What the lab needs of an implementation, ours or another's.

use undivided::{Device, Result};
use undivided_core::ensure;

/// An implementation that is ready to run one workload. On a GPU its work should go to the lab's stream.
pub trait Runner {
    /// Makes this many calls, on the sets of inputs in turn from the first.
    fn run(&mut self, calls: usize) -> Result<()>;

    /// Records [`run`](Self::run) in a CUDA graph.
    fn capture(&mut self, calls: usize) -> Result<()>;

    fn replay(&mut self) -> Result<()>;

    /// Spoils the results so far, so that only later calls can pass the check.
    fn poison(&mut self) -> Result<()>;

    /// The most memory that a call takes on a GPU, with its results and without its inputs. It may make a call.
    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The name of the kernel that a call runs, where that is of interest. It may make a call.
    fn kernel(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Where its first call wrote into a guard zone, if it had any.
    fn overrun(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// What goes wrong in repeated calls and on large values, after a call that has passed. The last result is then
    /// the most doubtful one.
    fn stress(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// A runner whose results the lab reads where they lie.
///
/// # Safety
/// [`results`](Self::results) must give what it says.
pub unsafe trait Implementation: Runner {
    /// The addresses of the last call's results. Each is contiguous on the device, has the type and the shape that
    /// the operation states, and stays until the contender is next used.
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

/// The other implementations that a host of the lab has: peers, and users' kernels.
pub trait Peers {
    fn list(&mut self, device: Device) -> Result<Vec<Peer>>;

    /// The versions of their libraries, by the key that each has in a record's `env`.
    fn versions(&mut self) -> Result<Vec<(String, String)>>;

    /// Makes `name` ready for `job`, a JSON object with the workload, the stream, the number of threads, the
    /// results' layouts and where the inputs lie. Those stay until the contender is dropped. `None`: it is no peer
    /// for this kind of workload.
    fn prepare(&mut self, name: &str, job: &str) -> Result<Option<Box<dyn Implementation>>>;

    /// The names of the user's kernels, with those that `--kernel` gives in `sources`. `operations` are the workloads'.
    fn user_kernels(&mut self, sources: &[String], _operations: &[&str]) -> Result<Vec<String>> {
        ensure!(sources.is_empty(), Value, "--kernel loads Python, so it needs the command of the Python package");
        Ok(Vec::new())
    }

    /// Is shown each record as it is made.
    fn note(&mut self, _record: &str) -> Result<()> {
        Ok(())
    }
}

/// For the command outside the wheel.
pub struct NoPeers;

impl Peers for NoPeers {
    fn list(&mut self, _: Device) -> Result<Vec<Peer>> {
        Ok(Vec::new())
    }

    fn versions(&mut self) -> Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    fn prepare(&mut self, _: &str, _: &str) -> Result<Option<Box<dyn Implementation>>> {
        Ok(None)
    }
}
