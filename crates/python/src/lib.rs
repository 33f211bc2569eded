//! `undivided._native`: each operation as one function from tensors to new tensors. The package `undivided` puts
//! signatures and autograd around them.
//!
//! This crate is internal. Its interface may change in any release; use the Python package.

mod attention;
mod cached;
mod callables;
mod dlpack;
mod error;
mod factories;
mod framework;
mod judge;
mod lab;
mod matmul;
mod operands;
mod rowwise;
mod scratch;
mod settings;
mod signals;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    undivided::internal::stop_when(signals::should_stop);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<framework::Framework>()?;
    module.add_function(wrap_pyfunction!(framework::check_memory, module)?)?;
    module.add_function(wrap_pyfunction!(attention::forward, module)?)?;
    module.add_function(wrap_pyfunction!(attention::backward, module)?)?;
    module.add_function(wrap_pyfunction!(attention::prepare_mask, module)?)?;
    module.add_function(wrap_pyfunction!(judge::judge, module)?)?;
    module.add_function(wrap_pyfunction!(cached::attention_cached, module)?)?;
    module.add_function(wrap_pyfunction!(cached::merge, module)?)?;
    module.add_function(wrap_pyfunction!(cached::merge_backward, module)?)?;
    module.add_function(wrap_pyfunction!(rowwise::softmax, module)?)?;
    module.add_function(wrap_pyfunction!(rowwise::softmax_backward, module)?)?;
    module.add_function(wrap_pyfunction!(rowwise::activate, module)?)?;
    module.add_function(wrap_pyfunction!(rowwise::activate_backward, module)?)?;
    module.add_function(wrap_pyfunction!(rowwise::add, module)?)?;
    module.add_function(wrap_pyfunction!(rowwise::add_backward, module)?)?;
    module.add_function(wrap_pyfunction!(matmul::matmul, module)?)?;
    module.add_function(wrap_pyfunction!(matmul::linear, module)?)?;
    module.add_function(wrap_pyfunction!(lab::lab, module)?)?;
    module.add_function(wrap_pyfunction!(lab::lab_bench, module)?)?;
    module.add_class::<callables::LabRun>()?;
    module.add_function(wrap_pyfunction!(callables::lab_holds_records, module)?)?;
    module.add_function(wrap_pyfunction!(callables::lab_report, module)?)?;
    module.add_function(wrap_pyfunction!(callables::lab_summarize, module)?)?;
    Ok(())
}
