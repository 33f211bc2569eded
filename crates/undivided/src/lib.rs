//! Attention, GEMM and softmax kernels for NVIDIA GPUs and CPUs, forward and backward.
//!
//! The GPU kernels are written as PTX on first use and compiled by the driver, so nothing else need be installed.
//! Without a driver the same program runs on the CPU.
//!
//! ```
//! use undivided::{Attention, Device, Tensor};
//!
//! // (batch, sequence, heads, dim)
//! let q = Tensor::zeros(undivided::DType::F32, &[1, 3, 1, 1], Device::Cpu)?;
//! let v = Tensor::from_slice(&[0f32, 2.0, 4.0], &[1, 3, 1, 1], Device::Cpu)?;
//! let out = Attention::new().causal(true).forward(&q, &q, &v)?;
//! assert_eq!(out.to_vec::<f32>()?, [0.0, 1.0, 2.0]);
//! # Ok::<(), undivided::Error>(())
//! ```
//!
//! An operation takes owned [`Tensor`]s, and [`TensorView`]s of host slices or of a caller's GPU memory. It returns new
//! tensors, and its `_into` form writes to the caller's [`TensorViewMut`]s. Bad input is an [`Error`] that names the
//! argument; nothing panics.
//!
//! # Environment
//! - `UNDIVIDED_PATH` forces a path, such as `avx2` or `scalar`: see [`Device::path`].
//! - `UNDIVIDED_CHECK=1` makes GPU calls wait for their lengths and check them. Without it, a sequence with a bad
//!   length gets NaN, and a later call returns the error.
//! - `UNDIVIDED_LOG_COMPILES=1` names each GPU kernel on standard error as it is compiled: see [`warm_up`].

#![warn(missing_docs)]

mod add;
mod attention;
mod block_mask;
mod cache;
mod cross_entropy;
mod device;
mod experts;
mod expr;
mod gated;
mod gradients;
#[doc(hidden)]
pub mod internal;
mod mask;
mod matmul;
mod merge;
mod norm;
mod quantized;
#[doc(hidden)]
pub mod raw;
mod rotary;
mod softmax;
mod storage;
mod tensor;
mod view;
mod warm_up;

pub use add::{add, add_backward, add_into};
pub use attention::Attention;
pub use block_mask::BlockMask;
pub use cache::{Cache, CacheScales, Rotary, write_cache};
pub use cross_entropy::{LinearCrossEntropy, LossGradients};
pub use device::{Device, Stream};
pub use experts::{ExpertActivations, ExpertGradients, Experts, Routing, grouped_matmul, grouped_matmul_into};
pub use expr::Expr;
pub use gated::{GatedGradients, GatedLinear, PreActivations};
pub use gradients::{Gradients, Saved, Upstream};
pub use mask::{PreparedMask, prepare_mask};
pub use matmul::{Linear, matmul, matmul_into};
pub use merge::{merge, merge_into};
pub use norm::{Norm, NormGradients};
pub use quantized::{Operand, Quantized, quantize};
pub use rotary::ApplyRotary;
pub use softmax::{Softmax, log_softmax, softmax};
pub use tensor::Tensor;
pub use undivided_core::attention::Layout;
pub use undivided_core::cross_entropy::Reduction;
pub use undivided_core::matmul::Activation;
pub use undivided_core::quantized::Block;
pub use undivided_core::rowwise::Algorithm;
pub use undivided_core::{DType, Element, Error, ErrorKind, F8E4M3, Result, bf16, f16};
pub use view::{TensorView, TensorViewMut};
pub use warm_up::warm_up;
