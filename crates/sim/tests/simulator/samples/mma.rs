//! `wgmma` and `mma.sync` of small integers, which are exact, in every layout of their operands.

use half::{bf16, f16};

use super::{Sample, fill_shared, swizzled};

const DEPTH: usize = 32;
/// Where B starts, after A.
const RIGHT: usize = 8 << 10;

fn left(row: usize, inner: usize) -> f32 {
    ((row * 7 + inner * 3 + row * inner) % 13) as f32 - 6.0
}

fn right(column: usize, inner: usize) -> f32 {
    ((column * 5 + inner * 11 + column / 8 * inner) % 17) as f32 - 8.0
}

/// An operand as panels of rows of `row_bytes`: K-major, or MN-major if it is `transposed`.
#[derive(Clone, Copy)]
struct Tile {
    start: usize,
    outer: usize,
    row_bytes: usize,
    transposed: bool,
}

impl Tile {
    fn panel_bytes(self) -> usize {
        self.row_bytes * if self.transposed { DEPTH } else { self.outer }
    }

    /// Before the swizzle.
    fn offset(self, outer: usize, inner: usize) -> usize {
        let (row, byte) = if self.transposed { (inner, 2 * outer) } else { (outer, 2 * inner) };
        self.start + byte / self.row_bytes * self.panel_bytes() + row * self.row_bytes + byte % self.row_bytes
    }

    fn write(self, image: &mut [u8], element: impl Fn(usize, usize) -> [u8; 2]) {
        for (outer, inner) in (0..self.outer).flat_map(|outer| (0..DEPTH).map(move |inner| (outer, inner))) {
            image[swizzled(self.offset(outer, inner), self.row_bytes)..][..2].copy_from_slice(&element(outer, inner));
        }
    }

    /// Puts the descriptor of the 16 inner elements from `inner` in `register`.
    fn describe(self, register: &str, inner: usize) -> String {
        let (panel, eight_rows) = (self.panel_bytes() >> 4, (8 * self.row_bytes) >> 4);
        let (leading, stride) =
            if self.transposed && self.row_bytes == 16 { (eight_rows, panel) } else { (panel, eight_rows) };
        let mode = [16, 128, 64, 32].iter().position(|&bytes| bytes == self.row_bytes).unwrap();
        let fields = mode << 62 | stride << 32 | leading << 16 | self.offset(0, inner) >> 4;
        format!("shr.u32 %a, %shared, 4; cvt.u64.u32 {register}, %a; add.s64 {register}, {register}, {fields:#x};\n")
    }
}

/// `transposed[0]` is `None` if A comes from registers.
fn wgmma(kind: &str, columns: usize, row_bytes: usize, transposed: (Option<bool>, bool)) -> Sample {
    let encode =
        |value| if kind == "f16" { f16::from_f32(value).to_le_bytes() } else { bf16::from_f32(value).to_le_bytes() };
    let a = match transposed.0 {
        Some(transposed) => Tile { start: 0, outer: 64, row_bytes, transposed },
        None => Tile { start: 0, outer: 64, row_bytes: 16, transposed: false },
    };
    let b = Tile { start: RIGHT, outer: columns, row_bytes, transposed: transposed.1 };
    let mut input = vec![0; RIGHT + 128 * columns.clamp(64, 192)];
    a.write(&mut input, |row, inner| encode(left(row, inner)));
    b.write(&mut input, |column, inner| encode(right(column, inner)));

    // `%b` is the thread's first row, and `%c` its first column.
    let mut body = fill_shared(input.len())
        + "and.b32 %b, %thread, 31; shr.u32 %b, %b, 2; mad.lo.s32 %b, %warp, 16, %b;
        and.b32 %c, %thread, 3; shl.b32 %c, %c, 1;
        mad.lo.s32 %a, %b, 16, %shared; mad.lo.s32 %a, %c, 2, %a;\n";
    for register in (0..DEPTH / 4).filter(|_| transposed.0.is_none()) {
        body += &format!("ld.shared.b32 %r{register}, [%a+{}];\n", a.offset(register % 2 * 8, register / 2 * 8));
    }
    body += "wgmma.fence.sync.aligned;\n";
    let accumulators = (0..columns / 2).map(|index| format!("%f{index}")).collect::<Vec<_>>().join(", ");
    for step in 0..DEPTH / 16 {
        let (operand, flag) = match transposed.0 {
            Some(transposed) => ("%A".into(), format!("{}, ", u8::from(transposed))),
            None => (
                format!("{{%r{}, %r{}, %r{}, %r{}}}", 4 * step, 4 * step + 1, 4 * step + 2, 4 * step + 3),
                String::new(),
            ),
        };
        body += &(a.describe("%A", 16 * step) + &b.describe("%B", 16 * step));
        body += &format!(
            "setp.ne.u32 %p, %block, {step};
            wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{accumulators}}}, {operand}, %B, %p, 1, 1, {flag}{};\n",
            u8::from(b.transposed)
        );
    }
    body += &format!(
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mad.lo.s32 %a, %b, {columns}, %c; mad.wide.u32 %place, %a, 4, %output;\n"
    );
    for pair in 0..columns / 4 {
        let offset = 4 * (pair % 2 * 8 * columns + pair / 2 * 8);
        body += &format!("st.global.v2.f32 [%place+{offset}], {{%f{}, %f{}}};\n", 2 * pair, 2 * pair + 1);
    }
    let sum = |index: usize| {
        (0..DEPTH).fold(0.0, |sum, inner| sum + left(index / columns, inner) * right(index % columns, inner))
    };
    let name = format!("wgmma {kind}, {columns} columns, rows of {row_bytes} bytes, transposed {transposed:?}");
    Sample { input, ..Sample::new(&name, 128, &body, (0..64 * columns).map(|index| sum(index).to_bits()).collect()) }
}

/// One warp's `mma.sync`. Each lane reads its ten registers from the input. TF32 operands have bits that must not count.
fn mma_sync(kind: &str) -> Sample {
    let (depth, each) = if kind == "tf32" { (8, 1) } else { (16, 2) };
    let encode = |value: f32| match kind {
        "f16" => f16::from_f32(value).to_le_bytes().to_vec(),
        "bf16" => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => (value.to_bits() | if value == 0.0 { 0 } else { 0x1FFF }).to_le_bytes().to_vec(),
    };
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for (outer, place) in (0..32).map(|lane| (lane / 4, lane % 4)) {
        let inners = |half: usize| (0..each).map(move |at| half * depth / 2 + place * each + at);
        for register in 0..4 {
            input.extend(inners(register / 2).flat_map(|inner| encode(left(outer + register % 2 * 8, inner))));
        }
        input.extend((0..2).flat_map(inners).flat_map(|inner| encode(right(outer, inner))));
        for (row, column) in (0..4).map(|register| (outer + register / 2 * 8, 2 * place + register % 2)) {
            let start = (8 * row + column) as f32 + 0.5;
            input.extend(start.to_le_bytes());
            expected.push((0..depth).fold(start, |sum, inner| sum + left(row, inner) * right(column, inner)).to_bits());
        }
    }
    let body = format!(
        "mad.wide.u32 %place, %thread, 40, %input;
        ld.global.v2.b32 {{%r0, %r1}}, [%place]; ld.global.v2.b32 {{%r2, %r3}}, [%place+8];
        ld.global.v2.b32 {{%r4, %r5}}, [%place+16];
        ld.global.v2.f32 {{%f0, %f1}}, [%place+24]; ld.global.v2.f32 {{%f2, %f3}}, [%place+32];
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {{%f4, %f5, %f6, %f7}}, \
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%f0, %f1, %f2, %f3}};
        mad.wide.u32 %place, %thread, 16, %output; st.global.v4.f32 [%place], {{%f4, %f5, %f6, %f7}};"
    );
    Sample { input, ..Sample::new(&format!("mma {kind}"), 32, &body, expected) }
}

/// 1 + 1.75 units in the last place, which would round up.
fn truncated_sum() -> Sample {
    let body = "mov.b32 %r0, 0x3F800000; mov.b32 %r1, 0; mov.f32 %f0, 0f3F800000;
        and.b32 %a, %thread, 3; setp.eq.u32 %p, %a, 0; selp.b32 %r2, 0x34600000, 0, %p;
        mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%f4, %f5, %f6, %f7}, \
            {%r0, %r0, %r1, %r1}, {%r2, %r1}, {%f0, %f0, %f0, %f0};
        @%first st.global.f32 [%output], %f4;";
    Sample::new("mma truncates its sum", 32, body, vec![0x3F80_0001])
}

pub fn samples() -> Vec<Sample> {
    let mut samples = Vec::new();
    for transposed in [None, Some(false), Some(true)].into_iter().flat_map(|left| [(left, false), (left, true)]) {
        samples.extend([16, 32, 64, 128].map(|row_bytes| wgmma("bf16", 128, row_bytes, transposed)));
        samples.extend([8, 80, 176].map(|columns| wgmma("f16", columns, 128, transposed)));
    }
    samples.push(wgmma("bf16", 256, 128, (None, true)));
    samples.extend(["f16", "bf16", "tf32"].map(mma_sync));
    samples.push(truncated_sum());
    samples
}
