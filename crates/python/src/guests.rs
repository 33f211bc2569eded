//! What `undivided.lab` asks of the lab.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use undivided::{Error, ErrorKind, Result};
use undivided_lab::guests::{self, Guest, GuestRun, Host, Pair};
use undivided_lab::{Latency, Numbers, Rig, Tolerance};

use crate::error::Outcome;
use crate::lab::Object;

/// A tensor's bytes, whether they are f64 rather than f32, and its shape.
type Tensor = (PyBackedBytes, bool, Vec<usize>);

fn pairs(tensors: Vec<(String, Tensor, Tensor)>) -> Vec<Pair> {
    let numbers = |(bytes, wide, shape): Tensor| Numbers { bytes: Box::new(bytes), wide, shape };
    tensors.into_iter().map(|(name, result, reference)| (name, numbers(result), numbers(reference))).collect()
}

impl Guest for Object {
    fn compare(&mut self) -> Result<String> {
        self.call("compare", ())
    }

    fn passes(&mut self, value: f64) -> Result<bool> {
        self.call("passes", (value,))
    }

    fn pairs(&mut self) -> Result<Vec<Pair>> {
        self.call("pairs", ()).map(pairs)
    }
}

impl Host for Object {
    fn copy_inputs(&mut self, sets: usize) -> Result<()> {
        self.tell("copy_inputs", (sets,))
    }

    fn guest(&mut self, name: &str) -> Result<Box<dyn Guest>> {
        Ok(Box::new(Self(self.call("guest", (name,))?, self.1.clone())))
    }

    fn restore(&mut self) -> Result<Option<String>> {
        self.call("restore", ())
    }

    fn refresh(&mut self) -> Result<()> {
        self.tell("refresh", ())
    }
}

#[pyclass(module = "undivided._native")]
pub struct LabRun(GuestRun);

#[pymethods]
impl LabRun {
    #[new]
    fn new(path: PathBuf, workloads: usize, rounds: usize, warm_up_calls: usize) -> Outcome<Self> {
        Ok(Self(GuestRun::new(&path, workloads, rounds, warm_up_calls)?))
    }

    /// What is raised but is no `Exception`, such as Ctrl-C, stops the race and is raised again.
    fn race(&mut self, device: &str, stream: usize, description: &str, host: Py<PyAny>) -> Outcome<Vec<String>> {
        let stopping = Rc::new(Cell::new(None));
        let stopped = stopping.clone();
        let translate = move |py: Python, error: PyErr| {
            if error.is_instance_of::<PyException>(py) {
                return Error::new(ErrorKind::Type, error.to_string());
            }
            stopping.set(Some(error));
            Error::new(ErrorKind::Interrupted, "stopped")
        };
        // SAFETY: the stream is torch's current one, which its caller keeps.
        let rig = unsafe { Rig::borrowing(device.parse()?, stream) }?;
        let records = self.0.race(&rig, description, &mut Object(host, Rc::new(translate)));
        stopped.take().map_or_else(|| Ok(records?), |error| Err(error.into()))
    }
}

#[pyfunction]
pub fn lab_allclose(
    tensors: Vec<(String, Tensor, Tensor)>,
    relative: f64,
    absolute: f64,
    equal_nonfinite: bool,
) -> String {
    guests::allclose(&pairs(tensors), Tolerance { relative, absolute, equal_nonfinite })
}

#[pyfunction]
pub fn lab_report(files: Vec<PathBuf>, out: PathBuf) -> Outcome<Vec<String>> {
    Ok(undivided_lab::report(&files, &out)?)
}

#[pyfunction]
pub fn lab_summarize(files: Vec<PathBuf>) -> Outcome<(String, Vec<Latency>, Vec<String>)> {
    Ok(undivided_lab::summarize(&files)?)
}
