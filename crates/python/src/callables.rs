//! What `undivided.lab` asks of the lab.

use std::path::PathBuf;

use pyo3::prelude::*;
use undivided::Result;
use undivided_lab::callables::{Callable, CallableRun, UserWorkload};
use undivided_lab::{BenchDevice, Latency, Style};

use crate::error::Outcome;
use crate::lab::{Object, Owner};

impl Callable for Object {
    fn verdict(&mut self) -> Result<String> {
        self.call("verdict", ())
    }
}

impl UserWorkload for Object {
    fn copy_inputs(&mut self, sets: usize) -> Result<()> {
        self.tell("copy_inputs", (sets,))
    }

    fn callable(&mut self, name: &str) -> Result<Box<dyn Callable>> {
        Ok(Box::new(self.beside(self.call("callable", (name,))?)))
    }

    fn restore(&mut self) -> Result<Option<String>> {
        self.call("restore", ())
    }

    fn refresh(&mut self) -> Result<()> {
        self.tell("refresh", ())
    }
}

#[pyclass(module = "undivided._native")]
pub struct LabRun(CallableRun);

#[pymethods]
impl LabRun {
    #[new]
    fn new(path: PathBuf, workloads: usize, rounds: usize, warm_up_calls: usize) -> Outcome<Self> {
        Ok(Self(CallableRun::new(&path, workloads, rounds, warm_up_calls)?))
    }

    fn benchmark(&mut self, device: &str, stream: usize, description: &str, host: Py<PyAny>) -> Outcome<Vec<String>> {
        // SAFETY: the stream is torch's current one, which its caller keeps.
        let device = unsafe { BenchDevice::borrowing(device.parse()?, stream) }?;
        let mut host = Object::new(host, Owner::Callable);
        let records = self.0.benchmark(&device, description, &mut host);
        host.reraise_if_stopped(records)
    }
}

#[pyfunction]
pub fn lab_holds_records(path: PathBuf) -> PyResult<bool> {
    Ok(undivided_lab::holds_records(&path)?)
}

#[pyfunction]
pub fn lab_report(
    files: Vec<PathBuf>,
    out: PathBuf,
    baseline: Option<String>,
    figure_id: Option<String>,
) -> Outcome<Vec<String>> {
    Ok(undivided_lab::report(&files, &out, &Style { baseline, figure_id })?)
}

#[pyfunction]
pub fn lab_summarize(files: Vec<PathBuf>, baseline: Option<&str>) -> Outcome<(String, Vec<Latency>, Vec<String>)> {
    Ok(undivided_lab::summarize(&files, baseline)?)
}
