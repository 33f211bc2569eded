//! The `undivided` command inside the wheel, where Python objects are its peers.

use std::ffi::OsString;
use std::rc::Rc;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use undivided::{Device, Error, ErrorKind, Result};
use undivided_lab::{Contender, Peer, Peers, Runner};

/// Says what an exception means to the lab.
pub type Translate = Rc<dyn Fn(Python, PyErr) -> Error>;

/// A Python object whose methods mirror one of the lab's traits.
pub struct Object(pub Py<PyAny>, pub Translate);

fn of_peer(py: Python, error: PyErr) -> Error {
    match error.get_type(py).name().map(|name| name.to_string()).unwrap_or_default().as_str() {
        "NotImplementedError" => Error::new(ErrorKind::Unsupported, error.value(py).to_string()),
        "MemoryError" | "OutOfMemoryError" => Error::new(ErrorKind::OutOfMemory, error.to_string()),
        _ => Error::new(ErrorKind::Device, error.to_string()),
    }
}

impl Object {
    pub fn call<T: for<'py> FromPyObjectOwned<'py>>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<T> {
        Python::attach(|py| {
            let returned = self.0.bind(py).call_method1(method, arguments);
            returned.and_then(|value| value.extract::<T>().map_err(Into::into)).map_err(|error| self.1(py, error))
        })
    }

    pub fn tell(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        self.call::<Py<PyAny>>(method, arguments).map(drop)
    }
}

impl Runner for Object {
    fn run(&mut self, calls: usize) -> Result<()> {
        self.tell("run", (calls,))
    }

    fn capture(&mut self, calls: usize) -> Result<()> {
        self.tell("capture", (calls,))
    }

    fn replay(&mut self) -> Result<()> {
        self.tell("replay", ())
    }

    fn poison(&mut self) -> Result<()> {
        self.tell("poison", ())
    }

    fn peak_bytes(&mut self) -> Result<Option<u64>> {
        self.call("peak_bytes", ())
    }

    fn kernel(&mut self) -> Result<Option<String>> {
        self.call("kernel", ())
    }
}

// SAFETY: the Python contender checks each result's device, type and shape, and keeps a contiguous one.
unsafe impl Contender for Object {
    fn results(&mut self) -> Result<Vec<u64>> {
        self.call("results", ())
    }
}

impl Peers for Object {
    fn list(&mut self, device: Device) -> Result<Vec<Peer>> {
        let peers: Vec<(String, Option<String>, bool)> = self.call("available", (device.to_string(),))?;
        Ok(peers.into_iter().map(|(name, missing, on_request)| Peer { name, missing, on_request }).collect())
    }

    fn versions(&mut self) -> Result<Vec<(String, String)>> {
        self.call("versions", ())
    }

    fn prepare(&mut self, name: &str, job: &str) -> Result<Option<Box<dyn Contender>>> {
        let contender: Option<Py<PyAny>> = self.call("prepare", (name, job))?;
        Ok(contender.map(|contender| Box::new(Self(contender, self.1.clone())) as _))
    }
}

/// Runs the command and gives its exit status. It keeps the GIL, so that a peer is freed as soon as it is dropped.
#[pyfunction]
pub fn lab(arguments: Vec<OsString>, peers: Py<PyAny>) -> u8 {
    undivided_lab::main(arguments, &mut Object(peers, Rc::new(of_peer)))
}
