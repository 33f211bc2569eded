//! Write a kernel for NVIDIA GPUs in Rust, test it on a simulator, and launch it on tensors. It needs no CUDA toolkit,
//! and until the launch no GPU.
//!
//! A [`Kernel`] is a Rust function that emits PTX with the types and functions of [`ptx`]. An operation is a function that fills a
//! [`Plan`]: it checks its inputs, asks for outputs and names its launches. A [`Call`] runs an operation on the simulator
//! or on a GPU, and [`export!`] hands it to Python and the lab.
//!
//! ```
//! use undivided_builder::ptx::{Address, F32, Target, grid, parameters, when};
//! use undivided_builder::{Call, DType, Device, Kernel, Plan, Result, Tensor, ensure};
//!
//! parameters! {
//!     struct Arguments => Parameters { x: Address, out: Address, count: i32, factor: f32 }
//! }
//!
//! fn kernel(threads: usize) -> Kernel<Arguments> {
//!     Kernel::new("scale", Target::Ampere, threads, |parameters: &Parameters, _shared| {
//!         let index = grid::block() * threads + grid::thread();
//!         when(index.lt(parameters.count), || {
//!             let value: F32 = parameters.x.index(index, 4).load();
//!             parameters.out.index(index, 4).store(value * parameters.factor);
//!         });
//!     })
//! }
//!
//! fn scale(plan: &mut Plan) -> Result<()> {
//!     let [x] = plan.inputs()?;
//!     ensure!(x.dtype() == DType::F32 && x.is_contiguous(), Unsupported, "expected contiguous float32, got {x}");
//!     let (out, count) = (plan.output(x.dtype(), x.shape())?, x.elements());
//!     let factor = plan.option("factor")?.unwrap_or(1.0);
//!     let arguments = Arguments { x: x.address(), out: out.address(), count: plan.int(count)?, factor };
//!     plan.launch(kernel, 256, count.div_ceil(256), arguments)
//! }
//!
//! let x = Tensor::from_slice(&[1f32, 2.0, 3.0], &[3], Device::Cpu)?;
//! let outputs = Call::new(scale).input(&x).option("factor", 0.5).simulate()?;
//! assert_eq!(outputs[0].to_vec::<f32>()?, [0.5, 1.0, 1.5]);
//! # Ok::<(), undivided_builder::Error>(())
//! ```

#![warn(missing_docs)]

mod call;
#[doc(hidden)]
pub mod export;
mod kernel;
mod operand;
mod plan;
mod simulation;

pub use call::Call;
pub use kernel::Kernel;
pub use operand::Operand;
pub use plan::Plan;
pub use undivided::{DType, Device, Element, Error, ErrorKind, Result, Stream, Tensor, TensorView, bf16, f16};
pub use undivided_core::ensure;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide/builder.md")]
struct Tutorial;

/// What a kernel's body is written with.
///
/// Rust's own `if` and `for` act when the kernel is built; [`when`](ptx::when) and [`for_range`](ptx::for_range) act on
/// the GPU. A body that breaks a rule of the hardware, such as the size of shared memory, panics.
pub mod ptx {
    pub use undivided_ptx::launch::{Address, TensorMap};
    pub use undivided_ptx::{
        Accumulator, Cell, F32, Float, Fragments, Half, I32, I64, Parameter, Pointer, Pred, Register, SharedMemory,
        SharedPointer, SharedTile, Target, TileShape, Transposed, Value, ampere, branch, for_range, grid, hopper,
        min_blocks_per_sm, parameters, repeat, repeat_while, spin_until, warp, when,
    };
}
