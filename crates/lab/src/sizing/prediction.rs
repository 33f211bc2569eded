//! The planner's predicted time for a block on a GPU, and where that time is wasted.

use std::collections::HashMap;

use undivided_core::{DType, Result};
use undivided_cuda::plan::{self, Chip};

use super::model::{Block, Model, Setting, Shape};
use crate::error::invalid;
use crate::operations::attention::Attention;
use crate::operations::matmul::Matmul;

/// TMA, and other libraries' fast kernels, need rows of a multiple of this many bytes.
const ROW_BYTES: usize = 16;
/// Smaller losses go unmentioned.
const MIN_WASTE: f64 = 0.01;
/// An H100's ridge point: 16-bit FLOPs per byte of memory traffic.
const FLOPS_PER_BYTE: f64 = 250.0;

#[derive(Clone, Debug)]
pub struct Prediction {
    pub seconds: f64,
    pub tile: [usize; 2],
    pub tiles: usize,
    pub waves: f64,
    /// Each cause of waste, in words.
    pub waste: Vec<String>,
}

/// Describes tile or wave quantization: the waste from rounding `size` up to a multiple of `step`.
fn quantization_waste(size: usize, things: &str, (step, unit): (usize, &str), unused: &str) -> Option<String> {
    let (count, fraction) = (size.div_ceil(step), 1.0 - size as f64 / size.next_multiple_of(step) as f64);
    let last = match count {
        1 => format!("do not fill one {unit} of {step}"),
        _ => format!("leave only {} for the last of {count} {unit}s of {step}", size - (count - 1) * step),
    };
    (fraction >= MIN_WASTE).then(|| format!("{size} {things} {last}, so {:.0}% is {unused}", 100.0 * fraction))
}

fn misaligned(elements: usize, whose: &str, dtype: DType) -> Option<String> {
    let (bytes, unit) = (elements * dtype.bytes(), ROW_BYTES / dtype.bytes());
    (!bytes.is_multiple_of(ROW_BYTES)).then(|| {
        format!(
            "{whose} of {elements} elements are misaligned, as that is not a multiple of {unit} ({ROW_BYTES} bytes)"
        )
    })
}

fn of_gemm(gemm: &Matmul, chip: &Chip) -> Result<Prediction> {
    let (estimate, mut waste) = (gemm.estimates(chip)?.remove(0), Vec::new());
    let [rows, columns, depth] = estimate.tile;
    let mut widths = gemm.matrices().map(|[_, width]| width).to_vec();
    widths.dedup();
    for odd in widths.into_iter().filter_map(|width| misaligned(width, "rows", gemm.dtype)) {
        waste.push(format!("{odd}, which costs our kernels some time and cuBLAS most of its speed"));
    }
    let which = |name: &&str| if *name == "a" { "first" } else { "second" };
    waste.extend(estimate.copied.iter().map(|name| format!("the {} matrix is copied to align it", which(name))));

    let elements: f64 = gemm.matrices().iter().map(|&[rows, columns]| rows as f64 * columns as f64).sum();
    let intensity = gemm.flops() / (elements * (gemm.batch * gemm.dtype.bytes()) as f64);
    if intensity < FLOPS_PER_BYTE && gemm.dtype != DType::F32 {
        // Tile quantization then matters little.
        waste.push(format!("it is memory-bound, at {intensity:.0} of {FLOPS_PER_BYTE} FLOPs per byte"));
    } else {
        waste.extend(quantization_waste(gemm.rows, "rows", (rows, "tile"), "padding"));
        waste.extend(quantization_waste(gemm.columns, "columns", (columns, "tile"), "padding"));
        waste.extend(quantization_waste(gemm.inner, "terms", (depth, "step"), "padding"));
    }
    waste.extend(quantization_waste(estimate.tiles, "tiles", (estimate.blocks_at_once, "wave"), "idle"));
    Ok(Prediction {
        seconds: estimate.seconds,
        tile: [rows, columns],
        tiles: estimate.tiles,
        waves: estimate.waves,
        waste,
    })
}

fn of_attention(attention: &Attention, chip: &Chip) -> Result<Prediction> {
    let estimate = plan::attention_estimate(&attention.problem(&attention.operands()?)?, chip)?;
    let (dim, padded, tiles) = (attention.dim, estimate.padded_dim, estimate.tiles);
    let sms = chip.multiprocessors as usize;
    let waste = [
        misaligned(dim, "heads", attention.dtype).map(|odd| format!("{odd}, and are copied first")),
        (padded > dim).then(|| format!("heads of dim {dim} are padded to {padded}")),
        (padded < 128).then(|| format!("heads of dim {dim} take as much softmax as those of 128, for fewer FLOPs")),
        quantization_waste(attention.queries, "queries", (estimate.tile[0], "tile"), "padding"),
        // Causal tiles differ in length, so only a partial first wave leaves SMs idle.
        quantization_waste(tiles, "tiles", (sms, "wave"), "idle").filter(|_| tiles < sms),
    ];
    let (waves, waste) = (tiles as f64 / sms as f64, waste.into_iter().flatten().collect());
    Ok(Prediction { seconds: estimate.seconds, tile: estimate.tile, tiles, waves, waste })
}

pub struct Predictor {
    chip: Chip,
    pub setting: Setting,
    /// A cache, since most candidates share most of their blocks.
    known: HashMap<Shape, Result<Prediction>>,
}

impl Predictor {
    pub fn new(chip: Chip, setting: Setting) -> Self {
        Self { chip, setting, known: HashMap::new() }
    }

    pub fn block(&mut self, block: &Block) -> Result<&Prediction> {
        let prediction = self.known.entry(block.shape).or_insert_with(|| match block.shape {
            Shape::Gemm(gemm) => of_gemm(&gemm, &self.chip),
            Shape::Attention(heads) => of_attention(&heads.attention(), &self.chip),
        });
        prediction.as_ref().map_err(|error| invalid(format!("{}: {error}", block.name)))
    }

    /// The predicted time of a forward pass.
    pub fn seconds(&mut self, model: &Model) -> Result<f64> {
        let blocks = model.blocks(&self.setting)?;
        blocks.iter().map(|block| Ok(block.repeats * self.block(block)?.seconds)).sum()
    }

    pub fn gain(&mut self, old: &Model, new: &Model) -> Result<f64> {
        Ok(self.seconds(old)? / self.seconds(new)? * new.relative_work(old, &self.setting)?)
    }
}
