//! Tensors as a plan sees them.

use std::fmt;

use undivided_core::{DType, Result, View, ensure};
use undivided_ptx::launch::{Address, MapElement, Swizzle, TensorMap};
use undivided_ptx::{Float, Half, TileShape};

/// What TMA needs of an address and of strides, in bytes.
const TMA_ALIGNMENT: isize = 16;
const MAX_BOX_ROWS: usize = 256;

/// Where a tensor lies on the GPU or the simulator. The host cannot read its elements.
#[derive(Clone, Copy, Debug)]
pub struct Operand(pub(crate) View);

impl Operand {
    /// Of the element whose indices are all zero.
    pub fn address(&self) -> Address {
        Address::Absolute(self.0.address)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The step of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        self.0.strides()
    }

    /// The product of its extents.
    pub fn elements(&self) -> usize {
        self.0.elements()
    }

    /// Whether it has no gaps, and its last axis runs fastest.
    pub fn is_contiguous(&self) -> bool {
        let dense = |axis: usize| self.shape()[axis + 1..].iter().product::<usize>() as isize;
        let fits = |axis: usize| self.shape()[axis] == 1 || self.strides()[axis] == dense(axis);
        self.elements() == 0 || (0..self.shape().len()).all(fits)
    }

    /// Its type as a kernel names it, if that is a float.
    pub fn float(&self) -> Result<Float> {
        ensure!(self.dtype().is_float(), Unsupported, "expected float16, bfloat16 or float32, got {self}");
        Ok(match self.dtype() {
            DType::F16 => Float::Half(Half::F16),
            DType::Bf16 => Float::Half(Half::Bf16),
            _ => Float::F32,
        })
    }

    /// The same elements with two axes swapped.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        let (mut shape, mut strides) = (self.shape().to_vec(), self.strides().to_vec());
        ensure!(first.max(second) < shape.len(), Value, "expected two axes of {self}, got {first} and {second}");
        shape.swap(first, second);
        strides.swap(first, second);
        View::new("the operand", self.0.address, self.dtype(), &shape, &strides).map(Self)
    }

    /// The descriptor with which TMA copies tiles of its last two axes, with the 128-byte swizzle that `wgmma` reads.
    ///
    /// A copy's coordinates start with the last axis. What lies outside the tensor loads as zero.
    pub fn tensor_map(&self, tile: TileShape) -> Result<TensorMap> {
        let (rank, float) = (self.shape().len(), self.float()?);
        ensure!(float != Float::F32, Unsupported, "expected a 16-bit tensor for a tensor map, got {self}");
        ensure!(float == tile.element, Value, "expected tiles of the type of {self}, got {tile:?}");
        ensure!((1..=MAX_BOX_ROWS).contains(&tile.rows), Value, "expected 1 to {MAX_BOX_ROWS} rows, got {tile:?}");
        ensure!(
            rank >= 2 && self.shape().iter().all(|&extent| (1..=i32::MAX as usize).contains(&extent)),
            Unsupported,
            "expected two axes or more, each of 1 to 2^31 - 1 elements, for a tensor map, got {self}"
        );
        let (mut extents, mut strides) = ([1; 5], [TMA_ALIGNMENT as u64; 4]);
        let mut is_aligned = self.0.address.is_multiple_of(TMA_ALIGNMENT as u64);
        for (axis, (&extent, &stride)) in self.shape().iter().zip(self.strides()).rev().enumerate() {
            extents[axis] = extent as u64;
            // The stride of an axis of one element means nothing.
            match (axis, extent) {
                (_, 1) => {}
                (0, _) => is_aligned &= stride == 1,
                _ => {
                    let bytes = stride * float.bytes() as isize;
                    is_aligned &= bytes % TMA_ALIGNMENT == 0 && (0..1 << 40).contains(&bytes);
                    strides[axis - 1] = bytes as u64;
                }
            }
        }
        ensure!(
            is_aligned,
            Unsupported,
            "expected a contiguous last axis for TMA, and an address and other strides that are multiples of {TMA_ALIGNMENT} \
             bytes, got {self} at {:#x}",
            self.0.address
        );
        Ok(TensorMap {
            address: self.address(),
            element: if self.dtype() == DType::F16 { MapElement::F16 } else { MapElement::Bf16 },
            rank,
            extents,
            strides,
            box_extents: [TileShape::PANEL_COLUMNS as u32, tile.rows as u32, 1, 1, 1],
            swizzle: Swizzle::Bytes128,
        })
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {:?} with strides {:?}", self.dtype(), self.shape(), self.strides())
    }
}
