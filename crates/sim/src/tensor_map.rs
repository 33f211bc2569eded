//! Tensor maps: the driver's limits, and where the chunks of a box lie.

use undivided_ptx::launch::{Bases, Swizzle, TensorMap};

use crate::instructions::tma::Chunk;
use crate::report::{Result, ensure};
use crate::shared::{CHUNK, swizzled};

/// Refuses what `cuTensorMapEncodeTiled` refuses.
pub fn validate(name: &str, map: &TensorMap, bases: Bases) -> Result<()> {
    ensure!((1..=5).contains(&map.rank), BadLaunch, "expected rank 1 to 5 for tensor map {name}, got {}", map.rank);
    let (row, span) = (map.box_extents[0].saturating_mul(map.element.bytes()), map.swizzle as u32);
    let rules = [
        (map.address.resolve(bases).is_multiple_of(16), "an address that is a multiple of 16"),
        (map.extents[..map.rank].iter().all(|extent| (1..=1 << 32).contains(extent)), "extents from 1 to 2^32"),
        (
            map.strides[..map.rank - 1].iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40),
            "strides that are multiples of 16, under 2^40",
        ),
        (map.box_extents[..map.rank].iter().all(|extent| (1..=256).contains(extent)), "box extents from 1 to 256"),
        (row.is_multiple_of(16), "a box whose rows are a multiple of 16 bytes"),
        (map.swizzle == Swizzle::None || row <= span, "a box whose rows fit the swizzle"),
    ];
    for (holds, rule) in rules {
        ensure!(holds, BadLaunch, "expected {rule} for tensor map {name}, got {map:?}");
    }
    ensure!(row >= span, Unsupported, "tensor map {name} has rows narrower than its swizzle, which is not modelled");
    Ok(())
}

/// The box whose first element is at `origin`, laid out from `shared` on.
pub fn chunks(map: &TensorMap, bases: Bases, origin: &[i64], shared: u32, loads: bool) -> Result<Vec<Chunk>> {
    ensure!(origin.len() == map.rank, Undefined, "expected {} coordinates, got {}", map.rank, origin.len());
    ensure!(shared.is_multiple_of(128), Misaligned, "expected a shared address at a multiple of 128, got {shared:#x}");
    let element = i64::from(map.element.bytes());
    let (first, extent) = (origin[0] * element, map.extents[0] as i64 * element);
    // A store writes whole chunks.
    let extent = if loads { extent } else { (extent + 15) / 16 * 16 };
    ensure!(first % 16 == 0, Misaligned, "expected a box at a multiple of 16, got one {first} bytes into a row");
    let mut chunks = Vec::new();
    for row in 0..map.box_extents[1..map.rank].iter().map(|&extent| i64::from(extent)).product() {
        let (mut rest, mut start, mut inside) = (row, map.address.resolve(bases), true);
        for (axis, &low) in origin.iter().enumerate().skip(1) {
            let index = low + rest % i64::from(map.box_extents[axis]);
            rest /= i64::from(map.box_extents[axis]);
            inside &= (0..map.extents[axis] as i64).contains(&index);
            start = start.wrapping_add((index as u64).wrapping_mul(map.strides[axis - 1]));
        }
        for column in (first..first + i64::from(map.box_extents[0]) * element).step_by(CHUNK as usize) {
            chunks.push(Chunk {
                shared: swizzled(shared.wrapping_add(chunks.len() as u32 * CHUNK), (map.swizzle as u32).max(CHUNK)),
                global: start.wrapping_add_signed(column),
                bytes: if inside && column >= 0 { (extent - column).clamp(0, CHUNK.into()) as u32 } else { 0 },
            });
        }
    }
    Ok(chunks)
}
