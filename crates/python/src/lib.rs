//! `undivided._native`: each function of [`undivided::raw`] on torch's or NumPy's tensors. The Python package adds
//! signatures and autograd.
//!
//! This crate is internal. Its interface may change in any release; use the Python package.

mod attention;
mod cached;
mod callables;
mod dlpack;
mod error;
mod experts;
mod factories;
mod framework;
mod fused;
mod judge;
mod lab;
mod layers;
mod norm;
mod operands;
mod options;
mod quantized;
mod scratch;
mod sdpa;
mod signals;
mod threads;
mod warm_up;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    undivided::internal::stop_when(signals::should_stop);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<threads::ThreadPool>()?;
    module.add_class::<framework::Framework>()?;
    module.add_function(wrap_pyfunction!(framework::check_memory, module)?)?;
    module.add_function(wrap_pyfunction!(warm_up::warm_up, module)?)?;
    module.add_function(wrap_pyfunction!(attention::attention, module)?)?;
    module.add_function(wrap_pyfunction!(attention::attention_backward, module)?)?;
    module.add_function(wrap_pyfunction!(sdpa::sdpa, module)?)?;
    module.add_function(wrap_pyfunction!(attention::prepare_mask, module)?)?;
    module.add_function(wrap_pyfunction!(judge::judge, module)?)?;
    module.add_function(wrap_pyfunction!(cached::attention_cached, module)?)?;
    module.add_function(wrap_pyfunction!(cached::write_cache, module)?)?;
    module.add_function(wrap_pyfunction!(cached::merge, module)?)?;
    module.add_function(wrap_pyfunction!(cached::merge_backward, module)?)?;
    module.add_function(wrap_pyfunction!(norm::norm, module)?)?;
    module.add_function(wrap_pyfunction!(norm::norm_backward, module)?)?;
    module.add_function(wrap_pyfunction!(layers::softmax, module)?)?;
    module.add_function(wrap_pyfunction!(layers::softmax_backward, module)?)?;
    module.add_function(wrap_pyfunction!(layers::activate, module)?)?;
    module.add_function(wrap_pyfunction!(layers::activate_backward, module)?)?;
    module.add_function(wrap_pyfunction!(layers::add, module)?)?;
    module.add_function(wrap_pyfunction!(layers::add_backward, module)?)?;
    module.add_function(wrap_pyfunction!(layers::matmul, module)?)?;
    module.add_function(wrap_pyfunction!(layers::linear, module)?)?;
    module.add_function(wrap_pyfunction!(fused::fused_linear, module)?)?;
    module.add_function(wrap_pyfunction!(fused::elementwise, module)?)?;
    module.add_function(wrap_pyfunction!(fused::gated_linear, module)?)?;
    module.add_function(wrap_pyfunction!(fused::linear_cross_entropy, module)?)?;
    module.add_function(wrap_pyfunction!(experts::grouped_matmul, module)?)?;
    module.add_function(wrap_pyfunction!(experts::experts, module)?)?;
    module.add_function(wrap_pyfunction!(experts::experts_backward, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::quantize, module)?)?;
    module.add_function(wrap_pyfunction!(quantized::dequantize, module)?)?;
    module.add_function(wrap_pyfunction!(norm::quantizing_norm, module)?)?;
    module.add_function(wrap_pyfunction!(lab::lab, module)?)?;
    module.add_function(wrap_pyfunction!(lab::lab_bench, module)?)?;
    module.add_class::<callables::LabRun>()?;
    module.add_function(wrap_pyfunction!(callables::lab_holds_records, module)?)?;
    module.add_function(wrap_pyfunction!(callables::lab_report, module)?)?;
    module.add_function(wrap_pyfunction!(callables::lab_summarize, module)?)?;
    Ok(())
}
