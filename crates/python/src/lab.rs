//! The `undivided` command inside the wheel. Its peers and users' kernels are Python objects.

use std::cell::Cell;
use std::ffi::OsString;
use std::rc::Rc;

use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use undivided::raw::ExternalPool;
use undivided::{Device, Error, ErrorKind, Result};
use undivided_lab::{Exception, Implementation, Peer, Peers, Runner};

use crate::error::Outcome;
use crate::threads::ThreadPool;

/// Whose code an object runs, which decides what its exceptions mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Peer,
    /// A user's kernel on a built-in operation. Like a peer, it may decline a workload.
    Kernel,
    /// A user's callable on the user's workloads.
    Callable,
}

/// A Python object whose methods mirror one of the lab's traits.
pub struct Object {
    object: Py<PyAny>,
    owner: Owner,
    /// A raised `BaseException` that is not an `Exception`, such as Ctrl-C. It stops the run.
    stop: Rc<Cell<Option<PyErr>>>,
}

/// Formats the traceback without the lab's own leading frames.
fn traceback(py: Python, error: &PyErr) -> PyResult<String> {
    let mut entry = error.traceback(py).map_or_else(|| py.None().into_bound(py), Bound::into_any);
    while !entry.is_none() && !entry.getattr("tb_next")?.is_none() {
        let module = entry.getattr("tb_frame")?.getattr("f_globals")?.call_method1("get", ("__name__",))?.to_string();
        if !["undivided.lab.", "undivided._peers"].iter().any(|package| module.starts_with(package)) {
            break;
        }
        entry = entry.getattr("tb_next")?;
    }
    let parts = (error.get_type(py), error.value(py), entry);
    Ok(py.import("traceback")?.call_method1("format_exception", parts)?.extract::<Vec<String>>()?.concat())
}

impl Object {
    pub fn new(object: Py<PyAny>, owner: Owner) -> Self {
        Self { object, owner, stop: Rc::default() }
    }

    /// Wraps another object with the same owner and stop flag.
    pub fn sibling(&self, object: Py<PyAny>) -> Self {
        Self { object, owner: self.owner, stop: self.stop.clone() }
    }

    /// Raises again what stopped the run, if something did.
    pub fn reraise_if_stopped<T>(&self, result: Result<T>) -> Outcome<T> {
        self.stop.take().map_or_else(|| Ok(result?), |error| Err(error.into()))
    }

    fn to_error(&self, py: Python, error: PyErr) -> Error {
        if !error.is_instance_of::<PyException>(py) {
            self.stop.set(Some(error));
            return Error::new(ErrorKind::Interrupted, "stopped");
        }
        let class = error.get_type(py).name().map(|name| name.to_string()).unwrap_or_default();
        let message = error.value(py).to_string();
        let kind = match class.as_str() {
            "NotImplementedError" if self.owner != Owner::Callable => {
                return Error::new(ErrorKind::Unsupported, message);
            }
            "MemoryError" | "OutOfMemoryError" => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        match self.owner {
            Owner::Peer => Error::new(kind, error.to_string()),
            _ => Exception { class, message, traceback: traceback(py, &error).unwrap_or_default() }.into_error(kind),
        }
    }

    pub fn call<T: for<'py> FromPyObjectOwned<'py>>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<T> {
        Python::attach(|py| {
            let returned = self.object.bind(py).call_method1(method, arguments);
            returned
                .and_then(|value| value.extract::<T>().map_err(Into::into))
                .map_err(|error| self.to_error(py, error))
        })
    }

    pub fn call_unit(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        self.call::<Py<PyAny>>(method, arguments).map(drop)
    }
}

impl Runner for Object {
    fn run(&mut self, calls: usize) -> Result<()> {
        self.call_unit("run", (calls,))
    }

    fn capture(&mut self, calls: usize) -> Result<()> {
        self.call_unit("capture", (calls,))
    }

    fn replay(&mut self) -> Result<()> {
        self.call_unit("replay", ())
    }

    fn poison(&mut self) -> Result<()> {
        self.call_unit("poison", ())
    }

    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        self.call("peak_bytes", ())
    }

    fn kernel(&mut self) -> Result<Option<String>> {
        self.call("kernel", ())
    }

    fn overrun(&mut self) -> Result<Option<String>> {
        self.call("overrun", ())
    }

    fn stress(&mut self) -> Result<Vec<String>> {
        self.call("stress", ())
    }
}

// SAFETY: the Python class checks each result's device, dtype and shape, and keeps a contiguous tensor alive.
unsafe impl Implementation for Object {
    fn results(&mut self) -> Result<Vec<u64>> {
        self.call("results", ())
    }

    fn locate_errors(&mut self) -> Result<Option<String>> {
        self.call("locate_errors", ())
    }
}

impl Peers for Object {
    fn list(&mut self, device: Device) -> Result<Vec<Peer>> {
        #[derive(FromPyObject)]
        struct Availability {
            name: String,
            missing: Option<String>,
            on_request: bool,
        }
        let peers: Vec<Availability> = self.call("available", (device.to_string(),))?;
        Ok(peers
            .into_iter()
            .map(|Availability { name, missing, on_request }| Peer { name, missing, on_request })
            .collect())
    }

    fn versions(&mut self) -> Result<Vec<(String, String)>> {
        self.call("versions", ())
    }

    fn thread_pool(&mut self, threads: usize) -> Result<Option<ExternalPool>> {
        let pool: Py<ThreadPool> = self.call("thread_pool", (threads,))?;
        Python::attach(|py| pool.get().current(py).map(Some).map_err(|error| self.to_error(py, error)))
    }

    fn prepare(&mut self, name: &str, job: &str) -> Result<Option<Box<dyn Implementation>>> {
        let owner = if self.call("is_user_kernel", (name,))? { Owner::Kernel } else { Owner::Peer };
        let owned = Self { owner, ..self.sibling(Python::attach(|py| self.object.clone_ref(py))) };
        let implementation: Option<Py<PyAny>> = owned.call("prepare", (name, job))?;
        Ok(implementation.map(|implementation| Box::new(owned.sibling(implementation)) as _))
    }

    fn user_kernels(&mut self, sources: &[String], operations: &[&str]) -> Result<Vec<String>> {
        self.call("user_kernels", (sources, operations)).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => error,
            _ => Error::new(ErrorKind::Value, error.to_string().trim_start_matches("ValueError: ")),
        })
    }

    fn on_record(&mut self, record: &str) -> Result<()> {
        self.call_unit("on_record", (record,))
    }
}

/// Runs the command and gives its exit status. It keeps the GIL, so that a peer is freed as soon as it is dropped.
#[pyfunction]
pub fn lab(arguments: Vec<OsString>, peers: Py<PyAny>) -> u8 {
    undivided_lab::main(arguments, &mut Object::new(peers, Owner::Peer))
}

/// As `lab`, but raises on bad usage or input.
#[pyfunction]
pub fn lab_bench(arguments: Vec<OsString>, peers: Py<PyAny>) -> Outcome<u8> {
    let mut peers = Object::new(peers, Owner::Peer);
    let status = undivided_lab::run(arguments, &mut peers);
    peers.reraise_if_stopped(status)
}
