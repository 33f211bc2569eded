//! The interface between the lab and an operation, and workloads: named problems of an operation.

use std::any::Any;
use std::fmt::Debug;
use std::rc::Rc;

use serde_json::{Value, json};
use undivided::raw::Preallocated;
use undivided::{DType, Device, Error, ErrorKind, Result};
use undivided_core::View;
use undivided_reference::{Finding, Memory};

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Input, Inputs};

/// Our implementation's name in records. Its other modes add a hyphen and a suffix.
pub const OURS: &str = "undivided";
/// The largest workload on a CPU: tens of milliseconds on two cores.
const CPU_WORK: Work = Work { flops: 4_000_000_000, bytes: 256 << 20, rate: Rate::Flops };

/// Whether this implementation is ours, in any mode.
pub fn is_ours(name: &str) -> bool {
    name.strip_prefix(OURS).is_some_and(|mode| mode.is_empty() || mode.starts_with('-'))
}

/// The unit of a workload's throughput.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    Flops,
    Bytes,
}

/// The minimum work of any implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub flops: u64,
    /// Each input read once, and each output written once.
    pub bytes: u64,
    pub rate: Rate,
}

impl Rate {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Flops => "TFLOP/s",
            Self::Bytes => "TB/s",
        }
    }
}

impl Work {
    /// In the unit of its rate.
    pub fn throughput(&self, seconds: f64) -> f64 {
        (if self.rate == Rate::Flops { self.flops } else { self.bytes }) as f64 / seconds / 1e12
    }
}

/// Makes one call of our implementation, given the index of an input set and that set's results. The inputs and the
/// results are separate allocations on the caller's stream, and outlive the call.
pub type Call<'a> = Box<dyn FnMut(&mut Preallocated, usize, &[View]) -> Result<()> + 'a>;

/// Compares an implementation's results with the reference. The memory holds the results and the first input set.
pub type Check = Box<dyn Fn(&[View], &Memory) -> Result<Vec<Finding>>>;

/// A command-line option that changes every workload.
#[derive(Clone, Copy, Debug)]
pub enum Override {
    Backward,
    Type(DType),
}

impl Override {
    /// For `what` has no backward workload. Suites leave out a workload with this error.
    pub fn only_type(self, what: &str) -> Result<DType> {
        match self {
            Self::Type(dtype) => Ok(dtype),
            Self::Backward => {
                Err(Error::new(ErrorKind::Unsupported, format!("the lab has no backward pass of {what}")))
            }
        }
    }
}

/// `None` if all `sizes` are 1.
pub fn halve_largest<const COUNT: usize>(sizes: [&mut usize; COUNT]) -> Option<()> {
    let size = sizes.into_iter().max_by_key(|size| **size).filter(|size| **size > 1)?;
    *size = size.div_ceil(2);
    Some(())
}

/// One problem: its sizes and options.
pub trait Operation: Any + Debug {
    /// The name of its [`Kind`].
    fn kind(&self) -> &'static str;

    fn dtype(&self) -> DType;

    /// The size of the narrowest elements that the tensor cores may get, which sets their peak.
    fn multiplied_bytes(&self) -> usize {
        self.dtype().bytes()
    }

    fn pass(&self) -> &'static str {
        "forward"
    }

    /// Its sizes and options, in one line.
    fn describe(&self) -> String;

    /// Its sizes and options as JSON, for a record's `wl` and for peers. Reports plot against the numbers that vary.
    fn fields(&self) -> Value;

    fn work(&self) -> Result<Work>;

    /// The number of sequences, each of which takes host memory beside the tensors.
    fn sequences(&self) -> usize {
        0
    }

    fn inputs(&self) -> Result<Vec<Input>>;

    /// The layouts of what a call writes, contiguous and at address 0.
    fn results(&self) -> Result<Vec<View>>;

    fn result_names(&self) -> &'static [&'static str] {
        &["out"]
    }

    /// The modes of our implementation that apply. Each gets a row.
    fn modes(&self) -> Vec<&'static str> {
        vec![OURS]
    }

    /// Does the untimed set-up of one mode. `inputs` must outlive the call.
    fn prepare<'a>(&'a self, mode: &str, device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>>;

    /// The name of the kernel that our call launches, if records show it.
    fn kernel(&self, _device: &BenchDevice) -> Option<String> {
        None
    }

    /// Computes the reference once, for all implementations.
    fn check(&self, inputs: &Inputs) -> Result<Check>;

    /// `None` if the override changes nothing.
    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>>;

    /// A similar problem with about half the work, if there is one.
    fn halved(&self) -> Option<Rc<dyn Operation>>;
}

/// A built-in operation.
pub struct Kind {
    /// `op` in records and in files of workloads.
    pub name: &'static str,
    pub suites: &'static [Suite],
    /// Reads a workload from a TOML table, whose keys are those of [`Operation::fields`].
    pub read: fn(&mut Fields) -> Result<Rc<dyn Operation>>,
}

pub struct Suite {
    pub name: &'static str,
    pub about: &'static str,
    pub make: fn(Device) -> Vec<Workload>,
}

impl Suite {
    /// At their full size.
    pub fn workloads(&self, device: Device) -> Vec<Workload> {
        (self.make)(device).into_iter().map(|workload| Workload { suite: self.name.into(), ..workload }).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub suite: String,
    pub name: String,
    pub seed: u64,
    pub scaled_down: bool,
    pub operation: Rc<dyn Operation>,
}

impl Workload {
    pub fn new(name: impl Into<String>, operation: impl Operation + 'static) -> Self {
        Self { suite: String::new(), name: name.into(), seed: 0, scaled_down: false, operation: Rc::new(operation) }
    }

    /// An overridden workload is renamed, so that its records are not confused with the original's.
    pub fn changed(self, change: Override) -> Result<Self> {
        let Some(operation) = self.operation.changed(change)? else { return Ok(self) };
        let word = if let Override::Type(dtype) = change { dtype.name() } else { "backward" };
        Ok(Self { name: format!("{}+{word}", self.name), operation, ..self })
    }

    /// On a CPU, halves the workload until it is within [`CPU_WORK`].
    pub fn scaled_for(mut self, device: Device) -> Result<Self> {
        let too_large = |work: Work| work.flops > CPU_WORK.flops || work.bytes > CPU_WORK.bytes;
        while device == Device::Cpu && too_large(self.operation.work()?) {
            let Some(operation) = self.operation.halved() else { break };
            (self.operation, self.scaled_down) = (operation, true);
        }
        Ok(self)
    }

    /// A record's `wl`.
    pub fn record(&self, device: Device) -> Result<Value> {
        let operation = &self.operation;
        let mut record = json!({
            "name": self.name,
            "suite": self.suite,
            "op": operation.kind(),
            "pass": operation.pass(),
            "device": device.to_string(),
            "dtype": operation.dtype().name(),
            "seed": self.seed,
            "scaled_down": self.scaled_down,
            "flops": operation.work()?.flops,
        });
        operation.fields().as_object().into_iter().flatten().for_each(|(key, value)| record[key] = value.clone());
        Ok(record)
    }
}
