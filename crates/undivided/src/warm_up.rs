//! Compiling kernels ahead of their use.

use undivided_cuda::runtime;

/// Calls `function`, whose operations check their arguments and compile their kernels, but run none.
///
/// Their new tensors hold zeros, and what they would have written in place stays as it was. The CPU has nothing to
/// compile, and skips its work in the same way. This holds for the calling thread alone. An operation on a stream that
/// is being captured is an error, since the graph would lack it.
///
/// ```
/// # use undivided::{Attention, Device, Tensor, warm_up};
/// let x = Tensor::from_slice(&[3f32], &[1; 4], Device::best())?;
/// let attend = || Attention::new().forward(&x, &x, &x)?.to_vec::<f32>();
/// assert_eq!(warm_up(attend)?, [0.0]);
/// assert_eq!(attend()?, [3.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn warm_up<T>(function: impl FnOnce() -> T) -> T {
    runtime::warm_up(function)
}
