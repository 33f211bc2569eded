//! What the lab needs to know of an operation, and a workload: one problem of it, with a name.

use std::fmt::Debug;
use std::rc::Rc;

use serde_json::{Value, json};
use undivided::internal::runtime::Scratch;
use undivided::{DType, Device, Result};
use undivided_core::View;
use undivided_reference::Memory;

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Input, Inputs};
use crate::verdict::Finding;

/// Our kernels' name in records. That of any other form of them starts with it and a hyphen.
pub const OURS: &str = "undivided";
/// The most work of a workload on the CPU: some tens of milliseconds on two cores.
const CPU_WORK: Work = Work { flops: 4_000_000_000, bytes: 256 << 20, rate: Rate::Flops };

/// Whether an implementation's name is that of a form of our kernels.
pub fn is_ours(name: &str) -> bool {
    name.strip_prefix(OURS).is_some_and(|mode| mode.is_empty() || mode.starts_with('-'))
}

/// What a workload's speed is told in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    Flops,
    Bytes,
}

/// The least that any implementation must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub flops: u64,
    /// Read and written, each once.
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

/// Makes one call of our kernels on the rig's stream. It gets the index of a set of inputs, and that set's results.
pub type Call<'a> = Box<dyn FnMut(usize, &[View], &mut dyn Scratch) -> Result<()> + 'a>;

/// Judges one contender's results. The memory holds them, and the first set of inputs.
pub type Check = Box<dyn Fn(&[View], &Memory) -> Result<Vec<Finding>>>;

/// What the command's options ask of every workload.
#[derive(Clone, Copy, Debug)]
pub enum Override {
    Backward,
    Type(DType),
}

/// One problem: its sizes and options.
pub trait Operation: Debug {
    /// The name of its [`Kind`].
    fn kind(&self) -> &'static str;

    fn dtype(&self) -> DType;

    fn pass(&self) -> &'static str {
        "forward"
    }

    /// Its sizes and options, in a line.
    fn describe(&self) -> String;

    /// The same as an object, for a record's `wl` and for peers. Reports plot against the numbers that vary.
    fn fields(&self) -> Value;

    fn work(&self) -> Result<Work>;

    /// The sequences that it keeps a list of. Each takes memory on the host, beside the tensors.
    fn sequences(&self) -> usize {
        0
    }

    fn inputs(&self) -> Result<Vec<Input>>;

    /// The layouts of what a call writes, contiguous and at address 0.
    fn results(&self) -> Result<Vec<View>>;

    /// The ways to ask our kernels for the same results, each of which gets a row.
    fn modes(&self) -> Vec<&'static str> {
        vec![OURS]
    }

    /// Does what comes before the timed call of one of the forms. The inputs outlive the call.
    fn prepare<'a>(&'a self, mode: &str, device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>>;

    /// The kernel that our call runs, where that is of interest.
    fn kernel(&self, _rig: &BenchDevice) -> Option<String> {
        None
    }

    /// Works out what can be known before any contender runs.
    fn check(&self, inputs: &Inputs) -> Result<Check>;

    /// `None` if it is so already.
    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>>;

    /// A like problem with about half the work, if there is one.
    fn halved(&self) -> Option<Rc<dyn Operation>>;
}

/// An operation that the lab knows.
pub struct Kind {
    /// `op` in records and in files of workloads.
    pub name: &'static str,
    pub suites: &'static [Suite],
    /// Reads a workload of a user's file. The keys are those of [`Operation::fields`].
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

    /// A changed workload gets another name, so that its records are not taken for the original's.
    pub fn changed(self, change: Override) -> Result<Self> {
        let Some(operation) = self.operation.changed(change)? else { return Ok(self) };
        let word = if let Override::Type(dtype) = change { dtype.name() } else { "backward" };
        Ok(Self { name: format!("{}+{word}", self.name), operation, ..self })
    }

    /// Halved until the CPU runs it in some tens of milliseconds.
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
