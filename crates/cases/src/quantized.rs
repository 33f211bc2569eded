//! The cases that every path's quantizing passes, and the FP8 operands of other cases.

use undivided_core::quantized::{BLOCK, Block, Dequantize, Operand, Pass, Quantize, Quantized, scale_for};
use undivided_core::{DType, Result, View};
use undivided_reference::rounded;

use crate::buffers::Buffers;
use crate::storage::indices;
use crate::{Backend, Checked, DTYPES, Fill, Outcome, Storage, Tier};

/// Along M or N, and along K.
pub type Blocks = [Block; 2];
pub const BY_ROW: Blocks = [Block::One, Block::Whole];
pub const BY_RUN: Blocks = [Block::One, Block::Of128];
pub const BY_SQUARE: Blocks = [Block::Of128; 2];
pub const BY_TENSOR: Blocks = [Block::Whole; 2];

/// Scales around 1, no two alike.
pub(crate) fn scales(seed: u64) -> Fill {
    let exponents = Fill::uniform(seed + 50, 2.0);
    Fill::by(move |index| exponents.at(index).exp2())
}

/// `data` with a scale from `fill` for each of the `blocks` of its last two axes, if there are any.
pub(crate) fn scaled(
    buffers: &mut Buffers,
    data: View,
    blocks: Option<Blocks>,
    storage: Storage,
    fill: &Fill,
) -> Result<Operand> {
    let Some(blocks) = blocks else { return Ok((&data).into()) };
    let [_, layout] = Quantize::layouts(&View::contiguous("x", 0, DType::F32, data.shape())?, blocks, false)?;
    let scale = buffers.tensor("a scale", DType::F32, layout.shape(), storage, Some(fill))?;
    Operand::new("an operand", &data, Some(&scale))
}

#[derive(Clone)]
pub struct Case {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
    /// Each one's blocks, and whether it is column-major.
    results: Vec<(Blocks, bool)>,
}

/// Blocks of very different sizes, a block of zeros, and elements that are not finite.
fn values(dtype: DType) -> Fill {
    let (normal, range) = (Fill::normal(1, 1.0), if dtype == DType::F16 { 1 } else { 12 });
    let sized = Fill::by(move |index @ [.., row, column]| {
        let size = 2f64.powi(((row / 3 + column / 50) % 7) as i32 * range - 3 * range);
        if row / BLOCK == 1 && column < BLOCK || row == 4 { 0.0 } else { normal.at(index) * size }
    });
    sized.except(f64::NAN, |at| at[2..] == [1, 2]).except(f64::NEG_INFINITY, |at| at[2..] == [2, 5])
}

fn is_same(found: f64, right: f64) -> bool {
    found == right || (found.is_nan() && right.is_nan())
}

impl Case {
    fn new(dtype: DType, shape: &[usize], storage: Storage, results: &[(Blocks, bool)]) -> Self {
        let name = format!("quantize/fp8/{dtype}/{shape:?}/{storage:?}/{results:?}");
        Self { name, dtype, shape: shape.into(), storage, results: results.into() }
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        if self.shape.iter().product::<usize>() < 200_000 { Tier::Tiny } else { Tier::Large }
    }

    /// Every bit is determined, so each scale and each element must be the right one exactly.
    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let (buffers, mut results) = (&mut Buffers::new(backend), [None; 2]);
        let x = buffers.tensor("x", self.dtype, &self.shape, self.storage, Some(&values(self.dtype)))?;
        for (result, &(blocks, is_column_major)) in results.iter_mut().zip(&self.results) {
            let [layout, scale] = Quantize::layouts(&x, blocks, false)?;
            let turned = |view: View| if is_column_major { view.transposed() } else { view };
            let data = turned(buffers.output("the data", &turned(layout), Storage::Dense)?);
            *result = Some(Quantized::new("a result", &data, &buffers.output("the scale", &scale, Storage::Dense)?)?);
        }
        let pass = Quantize::new(&x, results)?;
        buffers.backend.quantized(&Pass::Quantize(pass))?;
        let mut failures = buffers.collect()?;
        for result in results.into_iter().flatten() {
            let out = buffers.output("the values", &x, self.storage)?;
            let back = Dequantize::new(result, &out)?;
            buffers.backend.quantized(&Pass::Dequantize(back))?;
            failures.extend(buffers.collect()?);
            let (memory, Quantized { data, scale }) = (buffers.memory(), back.from);
            let [x, data, scales, out] = [pass.x, data, scale.view, back.out].map(|view| memory.reader(&view));
            let (x, data, scales, out) = (x?, data?, scales?, out?);
            let mut maxima: std::collections::HashMap<_, f32> = indices(&scale.view).map(|at| (at, 0.0)).collect();
            for at in indices(&pass.x).filter(|at| x.get(at).is_finite()) {
                maxima.entry(scale.index(at)).and_modify(|most| *most = most.max(x.get(&at).abs() as f32));
            }
            let wrong = maxima.iter().find(|(at, most)| scales.get(&at[..]) != f64::from(scale_for(**most)));
            failures.extend(wrong.map(|(at, most)| format!("scale {at:?} is {} for {most}", scales.get(at))));
            let wrong = indices(&pass.x).find(|at| {
                let (value, factor) = (x.get(at), scales.get(&scale.index(*at)));
                let right = if value.is_finite() { rounded(DType::F8E4M3, value / factor) } else { f64::NAN };
                !(is_same(data.get(at), right) && is_same(out.get(at), rounded(self.dtype, right * factor)))
            });
            failures.extend(
                wrong.map(|at| format!("{at:?} went from {} to {} to {}", x.get(&at), data.get(&at), out.get(&at))),
            );
        }
        Ok(Outcome { failures, ..Outcome::default() })
    }
}

/// The cases up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let sides = [Block::One, Block::Of128, Block::Whole];
    let all: Vec<_> = sides.iter().flat_map(|&rows| sides.map(|columns| [rows, columns])).skip(1).collect();
    let shapes: [&[usize]; 6] = [&[264, 136], &[2, 131, 141], &[3, 5], &[0, 200], &[3, 0], &[1032, 2056]];
    let mut cases = Vec::new();
    for (turn, (shape, &blocks)) in shapes.iter().flat_map(|shape| all.iter().map(move |it| (shape, it))).enumerate() {
        let storage = if shape.len() == 2 { Storage::Dense } else { Storage::WRITABLE[turn % 6] };
        cases.push(Case::new(DTYPES[turn % 3], shape, storage, &[(blocks, turn % 5 < 2)]));
    }
    for (shape, storage) in [(shapes[0], Storage::Dense), (shapes[0], Storage::Transposed), (shapes[1], Storage::Dense)]
    {
        for second in [BY_SQUARE, [Block::Of128, Block::One], [Block::Whole, Block::One]] {
            cases.push(Case::new(DType::Bf16, shape, storage, &[(BY_RUN, false), (second, true)]));
        }
    }
    cases.push(Case::new(DType::Bf16, &[6, 17_000], Storage::Dense, &[(BY_ROW, false)]));
    cases.into_iter().filter(|case| case.tier() <= tier).collect()
}
