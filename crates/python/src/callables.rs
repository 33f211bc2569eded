//! The native functions behind `undivided.lab`.

use std::path::PathBuf;

use pyo3::prelude::*;
use undivided::Result;
use undivided_lab::callables::{Callable, CallableRun, UserWorkload};
use undivided_lab::{BenchDevice, Style};

use crate::error::Outcome;
use crate::lab::{Object, Owner};

impl Callable for Object {
    fn verdict(&mut self) -> Result<String> {
        self.call("verdict", ())
    }
}

impl UserWorkload for Object {
    fn copy_inputs(&mut self, sets: usize) -> Result<()> {
        self.call_unit("copy_inputs", (sets,))
    }

    fn callable(&mut self, name: &str) -> Result<Box<dyn Callable>> {
        Ok(Box::new(self.sibling(self.call("callable", (name,))?)))
    }

    fn restore(&mut self) -> Result<Option<String>> {
        self.call("restore", ())
    }

    fn refresh(&mut self) -> Result<()> {
        self.call_unit("refresh", ())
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

    fn benchmark(
        &mut self,
        device: &str,
        stream: usize,
        description: &str,
        workload: Py<PyAny>,
    ) -> Outcome<Vec<String>> {
        // SAFETY: the stream is torch's current one, which its caller keeps.
        let device = unsafe { BenchDevice::on_stream(device.parse()?, stream) }?;
        let mut workload = Object::new(workload, Owner::Callable);
        let records = self.0.benchmark(&device, description, &mut workload);
        workload.reraise_if_stopped(records)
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
pub fn lab_summarize(files: Vec<PathBuf>, baseline: Option<&str>) -> Outcome<Summary> {
    let undivided_lab::Summary { table, latencies, warnings } = undivided_lab::summarize(&files, baseline)?;
    let (keys, milliseconds) =
        latencies.into_iter().map(|it| ((it.implementation, it.workload), it.milliseconds)).unzip();
    Ok(Summary { table, keys, milliseconds, warnings })
}

#[derive(IntoPyObject)]
pub struct Summary {
    table: String,
    /// The implementation and the workload of each time.
    keys: Vec<(String, String)>,
    milliseconds: Vec<Option<f64>>,
    warnings: Vec<String>,
}
