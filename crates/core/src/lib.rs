//! What every path of `undivided` agrees on: element types, strided views, checked problems and errors.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

pub mod allocation;
pub mod attention;
mod check;
pub mod cross_entropy;
mod element;
mod error;
pub mod experts;
pub mod matmul;
pub mod norm;
mod overlap;
pub mod quantized;
pub mod rowwise;
pub mod superaccumulator;
mod view;

pub use element::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use float8::F8E4M3;
pub use half::{bf16, f16};
pub use overlap::Footprint;
pub use view::{MAX_RANK, View};
