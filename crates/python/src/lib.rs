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

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        attention::{attention, attention_backward, prepare_mask},
        cached::{attention_cached, merge, merge_backward, write_cache},
        callables::{LabRun, lab_holds_records, lab_report, lab_summarize},
        experts::{experts, experts_backward, grouped_matmul},
        framework::{Framework, check_memory},
        fused::{elementwise, fused_linear, gated_linear, linear_cross_entropy},
        judge::judge,
        lab::{lab, lab_bench},
        layers::{activate, activate_backward, add, add_backward, linear, matmul, softmax, softmax_backward},
        norm::{norm, norm_backward, quantizing_norm},
        quantized::{dequantize, quantize},
        sdpa::sdpa,
        threads::ThreadPool,
        warm_up::warm_up,
    };

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        undivided::internal::stop_when(crate::signals::should_stop);
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
