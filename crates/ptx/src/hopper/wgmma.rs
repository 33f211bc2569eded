//! Warpgroup products (`wgmma`): 64 rows, of which each warp's [`Accumulator`] holds 16.

use super::WARPGROUP_ROWS;
use crate::module::emit;
use crate::value::list;
use crate::{Accumulator, Float, Fragments, I32, I64, Register, SharedTile, TileShape, Transposed};

/// The inner elements that one instruction takes.
const STEP: usize = 16;

/// A tile as an operand. Its depth, the axis that is summed over, runs along its rows or down its columns.
#[derive(Clone, Copy)]
pub struct Operand {
    tile: SharedTile,
    depth_is_rows: bool,
}

impl Operand {
    /// Its depth, and its other extent.
    fn extents(self) -> (usize, usize) {
        let TileShape { rows, columns, .. } = self.tile.shape;
        if self.depth_is_rows { (rows, columns) } else { (columns, rows) }
    }

    /// The matrix descriptor of each step, each made when it is asked for. If many are made ahead of their products, the
    /// assembler runs out of uniform registers, and then does without them in the whole kernel.
    fn descriptors(self) -> impl Iterator<Item = String> {
        const SWIZZLE_128_BYTES: i32 = 1 << 30;
        let SharedTile { address, panel_bytes, .. } = self.tile;
        let low = ((address.0 & 0x3FFFF) >> 4) + ((panel_bytes >> 4) << 16);
        let high = I32::from(SWIZZLE_128_BYTES | (TileShape::ALIGNMENT as i32 >> 4));
        let offset = move |depth: usize| match self.depth_is_rows {
            true => depth * TileShape::ROW_BYTES,
            false => depth / TileShape::PANEL_COLUMNS * panel_bytes + depth % TileShape::PANEL_COLUMNS * 2,
        };
        let descriptor = move |depth| I64::compute("mov.b64", list(&[low + (offset(depth) >> 4), high])).to_string();
        (0..self.extents().0).step_by(STEP).map(descriptor)
    }
}

/// The left operand of a product: 64 × depth.
#[derive(Clone, Copy)]
pub enum OperandA<'a> {
    Registers(&'a Fragments),
    Shared(Operand),
}

impl<'a> From<&'a Fragments> for OperandA<'a> {
    fn from(fragments: &'a Fragments) -> Self {
        Self::Registers(fragments)
    }
}

impl From<SharedTile> for OperandA<'_> {
    fn from(tile: SharedTile) -> Self {
        Self::Shared(Operand { tile, depth_is_rows: false })
    }
}

impl From<Transposed> for OperandA<'_> {
    fn from(Transposed(tile): Transposed) -> Self {
        Self::Shared(Operand { tile, depth_is_rows: true })
    }
}

/// The right operand of a product: depth × columns.
#[derive(Clone, Copy)]
pub struct OperandB(Operand);

impl From<SharedTile> for OperandB {
    fn from(tile: SharedTile) -> Self {
        Self(Operand { tile, depth_is_rows: true })
    }
}

impl From<Transposed> for OperandB {
    fn from(Transposed(tile): Transposed) -> Self {
        Self(Operand { tile, depth_is_rows: false })
    }
}

/// Runs `issue`, whose products then go on by themselves as one group. Nothing may touch their registers or change
/// their tiles until [`wgmma_wait`] has covered that group.
pub fn wgmma_batch(issue: impl FnOnce()) {
    emit!("wgmma.fence.sync.aligned;");
    issue();
    emit!("wgmma.commit_group.sync.aligned;");
}

/// Waits for all groups but the newest `still_running`.
pub fn wgmma_wait(still_running: usize) {
    emit!("wgmma.wait_group.sync.aligned {still_running};");
}

/// `sum = left × right`, inside [`wgmma_batch`].
pub fn wgmma<'a>(sum: &Accumulator, left: impl Into<OperandA<'a>>, right: impl Into<OperandB>) {
    product(sum, left.into(), right.into().0, false);
}

/// `sum += left × right`, inside [`wgmma_batch`].
pub fn wgmma_accumulate<'a>(sum: &Accumulator, left: impl Into<OperandA<'a>>, right: impl Into<OperandB>) {
    product(sum, left.into(), right.into().0, true);
}

fn product(sum: &Accumulator, left: OperandA, right: Operand, accumulate: bool) {
    let (element, depth, steps, transposition): (Float, _, Box<dyn Iterator<Item = String>>, _) = match left {
        OperandA::Registers(fragments) => (
            fragments.element,
            fragments.columns(),
            Box::new(fragments.steps.iter().map(|step| list(step))),
            String::new(),
        ),
        OperandA::Shared(operand) => {
            let (depth, rows) = operand.extents();
            assert_eq!(rows, WARPGROUP_ROWS, "the rows of a product's left operand");
            let transposition = format!(" {},", u8::from(operand.depth_is_rows));
            (operand.tile.shape.element, depth, Box::new(operand.descriptors()), transposition)
        }
    };
    let columns = sum.columns();
    assert_eq!(element.bytes(), 2, "the bytes of an element of a warpgroup's product");
    assert!(columns <= 256, "a product has {columns} columns; at most 256 fit");
    assert_eq!(element, right.tile.shape.element, "the types of a product's operands");
    assert_eq!((depth, columns), right.extents(), "the depth and columns of a product's right operand");
    let (element, sum, right_transposition) = (element.operand_name(), list(&sum.0), u8::from(right.depth_is_rows));
    for (step, (left, right)) in steps.zip(right.descriptors()).enumerate() {
        let keep = u8::from(accumulate || step > 0);
        emit!(
            "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element} {sum}, {left}, {right}, {keep}, \
             1, 1,{transposition} {right_transposition};"
        );
    }
}
