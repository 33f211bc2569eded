//! A typed builder of PTX kernels, and launches as plain data.
//!
//! A kernel is a Rust function. Running it appends instructions to the kernel that [`build`] is making, so Rust's
//! own `if` and `for` act when the text is made, and [`when`] and [`repeat_while`] act on the GPU.
//!
//! ```
//! use undivided_ptx::launch::Address;
//! use undivided_ptx::{F32, Target, build, grid, parameters, when};
//!
//! parameters! {
//!     pub struct Arguments => Parameters { values: Address, count: i32, factor: f32 }
//! }
//!
//! let kernel = build::<Arguments>("scale", Target::Ampere, 256, |parameters, _shared| {
//!     let index = grid::block() * 256 + grid::thread();
//!     when(index.lt(parameters.count), || {
//!         let place = parameters.values.index(index, 4);
//!         place.store(place.load::<F32>() * parameters.factor);
//!     });
//! });
//! assert!(kernel.text.contains("mul.rn.f32"));
//! ```
//!
//! A kernel that breaks a rule of the hardware panics while it is built: that is a fault in its planner.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided-builder`.

pub mod ampere;
mod control;
mod division;
pub mod e4m3;
mod float;
mod fragment;
pub mod grid;
pub mod hopper;
mod integer;
pub mod launch;
mod local;
mod memory;
mod module;
mod parameter;
mod shared;
mod tile;
mod value;
pub mod warp;

pub use control::{branch, for_range, keep_alive, repeat, repeat_while, schedule_barrier, spin_until, when};
pub use float::{Float, Half};
pub use fragment::{Accumulator, Cell, Fragments};
pub use local::LocalArray;
pub use memory::{Pointer, SharedPointer};
pub use module::{Target, build, min_blocks_per_sm, optional_parameter, speculative_loads};
pub use parameter::Parameter;
pub use shared::SharedMemory;
pub use tile::{SharedTile, TileShape, Transposed};
pub use value::{F32, I32, I64, Pred, Register, Value};
