//! `wgmma`: a warpgroup's asynchronous GEMM of 64 rows, of which each warp's [`Accumulator`] holds 16.

use super::WARPGROUP_ROWS;
use crate::module::emit;
use crate::value::list;
use crate::{Accumulator, Float, Fragments, I32, I64, Register, SharedTile, TileShape, Transposed};

/// A tile in shared memory as an operand: K-major, or MN-major if `k_is_rows`.
#[derive(Clone, Copy)]
pub struct Operand {
    tile: SharedTile,
    k_is_rows: bool,
}

impl Operand {
    /// Its K, and its M or N.
    fn extents(self) -> (usize, usize) {
        let TileShape { rows, columns, .. } = self.tile.shape;
        if self.k_is_rows { (rows, columns) } else { (columns, rows) }
    }

    /// The matrix descriptor of each k-step, emitted lazily. If many are made ahead of their wgmmas, ptxas runs out of
    /// uniform registers, and then does without them in the whole kernel.
    fn descriptors(self) -> impl Iterator<Item = String> {
        const SWIZZLE_128_BYTES: i32 = 1 << 30;
        let SharedTile { shape, address, panel_bytes } = self.tile;
        let low = ((address.0 & 0x3FFFF) >> 4) + ((panel_bytes >> 4) << 16);
        let high = I32::from(SWIZZLE_128_BYTES | (TileShape::ALIGNMENT as i32 >> 4));
        let offset = move |k: usize| match self.k_is_rows {
            true => k * TileShape::ROW_BYTES,
            false => k / shape.panel_columns() * panel_bytes + k % shape.panel_columns() * shape.element.bytes(),
        };
        let descriptor = move |k| I64::compute("mov.b64", list(&[low + (offset(k) >> 4), high])).to_string();
        (0..self.extents().0).step_by(Fragments::STEP_BYTES / shape.element.bytes()).map(descriptor)
    }
}

/// The A operand: 64 × K.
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
        Self::Shared(Operand { tile, k_is_rows: false })
    }
}

impl From<Transposed> for OperandA<'_> {
    fn from(Transposed(tile): Transposed) -> Self {
        Self::Shared(Operand { tile, k_is_rows: true })
    }
}

/// The B operand: K × N.
#[derive(Clone, Copy)]
pub struct OperandB(Operand);

impl From<SharedTile> for OperandB {
    fn from(tile: SharedTile) -> Self {
        Self(Operand { tile, k_is_rows: true })
    }
}

impl From<Transposed> for OperandB {
    fn from(Transposed(tile): Transposed) -> Self {
        Self(Operand { tile, k_is_rows: false })
    }
}

/// Fences, runs `issue`, and commits its wgmmas as one group. Nothing may touch their registers or change their tiles
/// until [`wgmma_wait`] has covered that group.
pub fn wgmma_batch(issue: impl FnOnce()) {
    emit!("wgmma.fence.sync.aligned;");
    issue();
    emit!("wgmma.commit_group.sync.aligned;");
}

/// Waits for all groups but the newest `still_running`.
pub fn wgmma_wait(still_running: usize) {
    emit!("wgmma.wait_group.sync.aligned {still_running};");
}

/// `acc = a × b`, inside [`wgmma_batch`].
pub fn wgmma<'a>(acc: &Accumulator, a: impl Into<OperandA<'a>>, b: impl Into<OperandB>) {
    emit_wgmma(acc, a.into(), b.into().0, false);
}

/// `acc += a × b`, inside [`wgmma_batch`]. With FP8 operands the sum keeps only 14 bits, so add it to one in f32 soon.
pub fn wgmma_accumulate<'a>(acc: &Accumulator, a: impl Into<OperandA<'a>>, b: impl Into<OperandB>) {
    emit_wgmma(acc, a.into(), b.into().0, true);
}

/// `sums = a × b` for tiles of 8-bit elements, whose bytes it reads as signed integers, inside [`wgmma_batch`]. The
/// sums are exact, and lie as an [`Accumulator`]'s registers do.
pub fn wgmma_s8(sums: &[I32], a: SharedTile, Transposed(b): Transposed) {
    let (columns, sums) = (2 * sums.len(), list(sums));
    assert_eq!([a, b].map(|tile| tile.shape.element.bytes()), [1; 2], "expected tiles of bytes for wgmma");
    let [a, b] = [a, b].map(|tile| Operand { tile, k_is_rows: false });
    let k = a.extents().0;
    assert_eq!([a.extents(), b.extents()], [(k, WARPGROUP_ROWS), (k, columns)], "expected 64 × K by K × N in wgmma");
    for (step, (a, b)) in a.descriptors().zip(b.descriptors()).enumerate() {
        emit!("wgmma.mma_async.sync.aligned.m64n{columns}k32.s32.s8.s8 {sums}, {a}, {b}, {};", u8::from(step > 0));
    }
}

fn emit_wgmma(acc: &Accumulator, a: OperandA, b: Operand, accumulate: bool) {
    let (element, k, steps, transposition): (Float, _, Box<dyn Iterator<Item = String>>, _) = match a {
        OperandA::Registers(fragments) => (
            fragments.element,
            fragments.columns(),
            Box::new(fragments.steps.iter().map(|step| list(step))),
            String::new(),
        ),
        OperandA::Shared(operand) => {
            let (k, rows) = operand.extents();
            assert_eq!(rows, WARPGROUP_ROWS, "expected 64 rows in wgmma's A");
            let transposition = format!(" {},", u8::from(operand.k_is_rows));
            (operand.tile.shape.element, k, Box::new(operand.descriptors()), transposition)
        }
    };
    let columns = acc.columns();
    assert_ne!(element, Float::F32, "expected 8-bit or 16-bit operands for wgmma");
    let is_transposed = b.k_is_rows || matches!(a, OperandA::Shared(Operand { k_is_rows: true, .. }));
    assert!(element.bytes() == 2 || !is_transposed, "expected 8-bit operands of wgmma to be K-major");
    assert!(columns <= 256, "expected at most 256 columns in a wgmma, got {columns}");
    assert_eq!(element, b.tile.shape.element, "expected A and B of one type for wgmma");
    assert_eq!((k, columns), b.extents(), "expected the K of A and the N of the accumulator in wgmma's B");
    let flags =
        if element.bytes() == 2 { format!(",{transposition} {}", u8::from(b.k_is_rows)) } else { String::new() };
    let (k, element, acc) = (Fragments::STEP_BYTES / element.bytes(), element.operand_name(), list(&acc.0));
    for (step, (a, b)) in steps.zip(b.descriptors()).enumerate() {
        let keep = u8::from(accumulate || step > 0);
        emit!(
            "wgmma.mma_async.sync.aligned.m64n{columns}k{k}.f32.{element}.{element} {acc}, {a}, {b}, {keep}, \
             1, 1{flags};"
        );
    }
}
