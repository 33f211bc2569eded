//! TMA, bulk copies and `cp.async`, against the same copies made an element at a time.

use undivided_ptx::launch::{Address, MapElement, Swizzle, TensorMap};

use super::{Sample, dump_shared, fill_shared, swizzled, words};

const TENSOR_BYTES: usize = 64 << 10;
/// The mbarrier lies after the largest box.
const BARRIER: &str = "[%shared+16384]";

/// Distinct, finite floats of any width.
fn data(bytes: usize) -> Vec<u8> {
    (0..bytes / 2).flat_map(|index| (0x1000 + (index * 7 % 0x3001) as u16).to_le_bytes()).collect()
}

/// `axes` gives the extent, the box's extent and the stride of each; the stride of the first does not count.
fn map(element: MapElement, swizzle: Swizzle, offset: i64, axes: &[(u64, u32, u64)]) -> TensorMap {
    let axis = |index: usize| axes.get(index).copied().unwrap_or_default();
    TensorMap {
        address: Address::NULL.offset(offset),
        element,
        rank: axes.len(),
        extents: std::array::from_fn(|index| axis(index).0),
        box_extents: std::array::from_fn(|index| axis(index).1),
        strides: std::array::from_fn(|index| axis(index + 1).2),
        swizzle,
    }
}

/// For each byte of the box: its place in shared memory, and in the tensor unless it lies outside.
fn places(map: &TensorMap, origin: &[i64]) -> Vec<(usize, Option<usize>)> {
    let width = map.element.bytes() as usize;
    let strides = [&[width as u64], &map.strides[..]].concat();
    let bytes = width * map.box_extents[..map.rank].iter().product::<u32>() as usize;
    let place = |byte: usize| {
        let (mut rest, mut offset) = (byte / width, map.address.resolve(Default::default()) as i64);
        for axis in 0..map.rank {
            let index = origin[axis] + (rest % map.box_extents[axis] as usize) as i64;
            (0..map.extents[axis] as i64).contains(&index).then_some(())?;
            (rest, offset) =
                (rest / map.box_extents[axis] as usize, offset.wrapping_add(index.wrapping_mul(strides[axis] as i64)));
        }
        Some(offset as usize + byte % width)
    };
    (0..bytes).map(|byte| (swizzled(byte, (map.swizzle as usize).max(16)), place(byte))).collect()
}

fn coordinates(origin: &[i64]) -> String {
    format!("[%map, {{{}}}]", origin.iter().map(i64::to_string).collect::<Vec<_>>().join(", "))
}

fn loading(copy: &str, bytes: usize) -> String {
    format!(
        "@%first mbarrier.init.shared::cta.b64 {BARRIER}, 1; fence.mbarrier_init.release.cluster; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, {BARRIER}, {bytes};
        @%first {copy}, {BARRIER};
        WAIT: mbarrier.try_wait.parity.shared::cta.b64 %p, {BARRIER}, 0; @!%p bra WAIT;
        {}",
        dump_shared(bytes)
    )
}

fn storing(copy: &str, bytes: usize, times: usize) -> String {
    fill_shared(bytes)
        + &format!("@%first {copy}; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;\n").repeat(times)
}

fn load(map: TensorMap, origin: &[i64]) -> Sample {
    let (input, places) = (data(TENSOR_BYTES), places(&map, origin));
    let mut image = vec![0; places.len()];
    places.iter().for_each(|&(shared, global)| image[shared] = global.map_or(0, |global| input[global]));
    let copy = format!("cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes", map.rank);
    let body = loading(&format!("{copy} [%shared], {}", coordinates(origin)), image.len());
    Sample { input, map: Some(map), ..Sample::new(&format!("load {origin:?} of {map:?}"), 64, &body, words(&image)) }
}

fn doubled(words: &[u32]) -> Vec<u32> {
    words.iter().map(|&word| (2.0 * f32::from_bits(word)).to_bits()).collect()
}

/// If it `adds`, it does so twice.
fn store(map: TensorMap, origin: &[i64], adds: bool) -> Sample {
    // Rows are stored up to a multiple of 16 bytes.
    let mut reach = map;
    reach.extents[0] = map.extents[0].next_multiple_of(u64::from(16 / map.element.bytes()));
    let places = places(&reach, origin);
    let (input, mut tensor) = (data(places.len()), vec![0; TENSOR_BYTES]);
    places
        .iter()
        .filter_map(|&(shared, global)| Some((shared, global?)))
        .for_each(|(shared, global)| tensor[global] = input[shared]);
    let (copy, expected) = match adds {
        true => (
            format!("cp.reduce.async.bulk.tensor.{}d.global.shared::cta.add.bulk_group", map.rank),
            doubled(&words(&tensor)),
        ),
        false => (format!("cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group", map.rank), words(&tensor)),
    };
    let body = storing(&format!("{copy} {}, [%shared]", coordinates(origin)), input.len(), 1 + usize::from(adds));
    Sample {
        input,
        map: Some(map),
        maps_output: true,
        ..Sample::new(&format!("{copy} to {origin:?} of {map:?}"), 64, &body, expected)
    }
}

fn bulk() -> [Sample; 3] {
    let input = data(1040);
    let load = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%shared], [%input+16], 1024";
    let store = "cp.async.bulk.global.shared::cta.bulk_group [%output], [%shared+16], 1024";
    let add = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%output], [%shared+16], 1024";
    let moved = words(&input[16..]);
    [
        (load, loading(load, 1024), moved.clone()),
        (store, storing(store, 1040, 1), moved.clone()),
        (add, storing(add, 1040, 2), doubled(&moved)),
    ]
    .map(|(name, body, expected)| Sample { input: input.clone(), ..Sample::new(name, 64, &body, expected) })
}

/// Each thread copies `bytes` to the place of its neighbour. Every third writes zeros, and reads nothing.
fn cp_async(cache: &str, bytes: usize, wait: &str) -> Sample {
    let body = format!(
        "@%first mbarrier.init.shared::cta.b64 {BARRIER}, 64; bar.sync 0;
        xor.b32 %a, %thread, 1; mad.lo.s32 %a, %a, {bytes}, %shared; mad.wide.u32 %place, %thread, {bytes}, %input;
        rem.u32 %b, %thread, 3; setp.eq.u32 %q, %b, 0;
        cp.async.{cache}.shared.global [%a], [%place], {bytes}, %q; {wait};
        {} cp.async.wait_all;",
        dump_shared(64 * bytes)
    );
    let input = data(63 * bytes);
    let byte = |at: usize| match (at / bytes) ^ 1 {
        thread if thread % 3 == 0 => 0,
        thread => input[thread * bytes + at % bytes],
    };
    let expected = words(&(0..64 * bytes).map(byte).collect::<Vec<_>>());
    Sample { input, ..Sample::new(&format!("cp.async of {bytes} bytes"), 64, &body, expected) }
}

pub fn samples() -> Vec<Sample> {
    use {MapElement::*, Swizzle::*};
    let mut samples = bulk().to_vec();
    for (swizzle, columns) in [(None, 24), (Bytes32, 16), (Bytes64, 32), (Bytes128, 64)] {
        let map = map(Bf16, swizzle, 32, &[(72, columns, 0), (21, 16, 480), (3, 1, 160), (2, 1, 10240)]);
        samples.extend([[0, 0, 0, 0], [64, 9, 2, 1], [-8, -3, 1, 0], [0, 0, 3, 0]].map(|origin| load(map, &origin)));
        samples.extend([[8, 0, 1, 1], [64, 9, 2, 0], [0, 30, 0, 0]].map(|origin| store(map, &origin, false)));
    }
    let five_axes = map(U8, None, 0, &[(40, 32, 0), (3, 2, 48), (3, 2, 160), (4, 3, 512), (2, 2, 4096)]);
    let floats = map(F32, Bytes128, 0, &[(40, 32, 0), (12, 8, 176)]);
    // Axis 2 steps a row at a time as well, so that a box can end at any row; axis 3 wraps the address around.
    let overlapping = map(
        F16,
        Bytes128,
        0,
        &[(64, 64, 0), (1 << 30, 16, 128), (1 << 20, 1, 128), ((1 << 30) + 1, 1, (1 << 34) - 128)],
    );
    let arrival = format!(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 {BARRIER};
        WAIT: mbarrier.try_wait.parity.shared::cta.b64 %p, {BARRIER}, 0; @!%p bra WAIT"
    );
    // Rows that end within a chunk.
    let ragged = map(F16, Bytes128, 0, &[(45, 64, 0), (10, 8, 96)]);
    samples.extend([
        load(map(F32, None, 16, &[(100, 64, 0)]), &[60]),
        load(five_axes, &[16, 2, -1, 2, 0]),
        store(floats, &[16, 8], true),
        load(overlapping, &[0, (1 << 30) - 10, 13, 1 << 30]),
        store(overlapping, &[0, (1 << 30) - 10, 13, 1 << 30], false),
        load(ragged, &[0, 4]),
        store(ragged, &[0, 4], false),
        cp_async("cg", 16, "cp.async.wait_all; bar.sync 0"),
        cp_async("ca", 4, "cp.async.commit_group; cp.async.wait_group 0; bar.sync 0"),
        cp_async("ca", 8, &arrival),
    ]);
    samples
}
