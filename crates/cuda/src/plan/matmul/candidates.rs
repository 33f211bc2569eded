//! The kernels that could run a product, each fitted to the chip.

use undivided_core::matmul::Sizes;
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::{Float, TileShape};

use crate::kernels::matmul::hopper::{self, Exit};
use crate::kernels::matmul::output::{Direct, Finish};
use crate::kernels::matmul::staging::{PANEL, Staged};
use crate::kernels::matmul::{Layout, mma};
use crate::plan::Chip;

/// Warpgroups, strips of each, and the widths that go with them. Odd widths fill the last wave; the widest fills the
/// registers.
const HOPPER_TILES: [(usize, usize, &[usize]); 4] = [
    (1, 1, &[16, 32, 64, 80, 96, 112, 128, 192, 256]),
    (2, 1, &[16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256]),
    (3, 1, &[64, 96, 128, 160, 192]),
    (2, 2, &[16, 32, 64, 96, 128, 144, 160, 176, 192]),
];
/// Warps down and across, and the tile of each.
type MmaTile = ([usize; 2], [usize; 2]);
const HALF_TILES: [MmaTile; 5] =
    [([2, 2], [64, 64]), ([2, 4], [64, 64]), ([2, 2], [32, 64]), ([2, 2], [32, 32]), ([1, 4], [16, 16])];
/// The first fills the registers, and is only for Hopper, where two such blocks share a multiprocessor.
const SINGLE_TILES: [MmaTile; 4] = [([2, 2], [64, 64]), ([2, 2], [64, 32]), ([2, 2], [32, 32]), ([1, 4], [16, 16])];
/// With fewer, loads cannot keep ahead of the tensor cores.
pub const FEWEST_STAGES: usize = 3;
/// Of all strips of a warpgroup. More sums leave an activation too few registers.
const MOST_ACTIVATED_COLUMNS: usize = 352;
/// Results of up to this many rows leave straight from the registers.
const FEW_ROWS: usize = 32;
/// Shared memory for barriers.
const BOOKKEEPING_BYTES: usize = 1024;
/// The sums of all splits together.
const MOST_SPLIT_BYTES: usize = 31 << 20;

/// All that the choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub element: Float,
    pub on_hopper: bool,
    pub sizes: Sizes,
    pub layouts: [Layout; 2],
    /// Whether an operand's rows all start on a line of the cache.
    pub on_lines: [bool; 2],
    /// Without what is broadcast.
    pub operand_bytes: [u64; 2],
    pub finish: Finish,
    pub out_is_mappable: bool,
    pub out_has_adjacent_columns: bool,
    pub out_is_paired: bool,
}

impl Shape {
    /// That of bᵀ·aᵀ, with the same result in memory.
    fn transposed(mut self) -> Self {
        self.sizes = Sizes { rows: self.sizes.columns, columns: self.sizes.rows, ..self.sizes };
        self.layouts.reverse();
        self.on_lines.reverse();
        self.operand_bytes.reverse();
        self
    }

    pub fn seen_by(self, kernel: &Kernel) -> Self {
        if kernel.is_transposed() { self.transposed() } else { self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Hopper(hopper::Config),
    Mma(mma::Config),
}

impl Kernel {
    pub fn name(&self) -> String {
        match self {
            Self::Hopper(config) => config.name(),
            Self::Mma(config) => config.name(),
        }
    }

    /// Rows, columns, and the depth of a step.
    pub fn tile(&self) -> [usize; 3] {
        let ([rows, columns], depth) = match self {
            Self::Hopper(config) => (config.tile(), config.depth),
            Self::Mma(config) => (config.tile(), config.depth()),
        };
        [rows, columns, depth]
    }

    pub fn is_transposed(&self) -> bool {
        matches!(self, Self::Hopper(config) if config.is_transposed())
    }

    pub fn cluster(&self) -> [usize; 2] {
        if let Self::Hopper(config) = self { config.cluster } else { [1, 1] }
    }

    /// The rows and the columns that a cluster covers.
    fn cluster_tile(&self) -> [usize; 2] {
        [0, 1].map(|side| self.tile()[side] * self.cluster()[side])
    }

    /// Of clusters, down and across a matrix.
    pub fn tiles(&self, sizes: &Sizes) -> [usize; 2] {
        let [rows, columns] = self.cluster_tile();
        [sizes.rows.div_ceil(rows), sizes.columns.div_ceil(columns)]
    }

    pub fn steps(&self, sizes: &Sizes) -> usize {
        sizes.depth.div_ceil(self.tile()[2])
    }

    pub fn blocks_at_once(&self, chip: &Chip) -> usize {
        let multiprocessors = chip.multiprocessors as usize;
        match self {
            Self::Hopper(config) => multiprocessors / config.cluster_blocks() * config.cluster_blocks(),
            Self::Mma(config) => {
                // The sums, and about as many again for operands and addresses; f32 splits its operands in two.
                let others = if config.element == Float::F32 { 128 } else { 80 };
                let registers = (config.warp_tile[0] * config.warp_tile[1] / 32 + others) * config.threads();
                let by_memory = (chip.shared_bytes as usize + 1024) / (config.stages * config.stage_bytes() + 1024);
                multiprocessors * by_memory.min((1 << 16) / registers).max(1)
            }
        }
    }

    /// The rows of tiles for which a wave is nearly a square, evened out over the bands. A little less tall is
    /// faster, as more of a band stays in L2 from one wave to the next.
    pub fn band(&self, sizes: &Sizes, chip: &Chip) -> usize {
        let ([rows, columns, _], [down, _]) = (self.tile(), self.tiles(sizes));
        let side = (self.blocks_at_once(chip) * rows * columns).isqrt() * 9 / 10;
        let bands = (down * self.cluster_tile()[0] + side / 2) / side;
        down.div_ceil(bands.max(1))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub kernel: Kernel,
    pub splits: usize,
}

impl Choice {
    /// The work of one block each.
    pub fn pieces(&self, sizes: &Sizes) -> usize {
        let factors = [self.kernel.tiles(sizes), self.kernel.cluster(), [sizes.matrices(), self.splits]];
        factors.as_flattened().iter().fold(1, |pieces, &factor| pieces.saturating_mul(factor))
    }

    pub fn steps_each(&self, sizes: &Sizes) -> usize {
        self.kernel.steps(sizes).div_ceil(self.splits)
    }
}

pub fn all(shape: &Shape, chip: &Chip) -> Vec<Choice> {
    let (sizes, mut choices) = (&shape.sizes, Vec::new());
    let sums = Shape { finish: Finish::default(), ..*shape };
    let kernels = |shape, exit| {
        if sums.on_hopper { hopper_kernels(shape, exit, false, chip) } else { mma_kernels(shape, exit, chip) }
    };
    choices.extend(kernels(shape, None).into_iter().map(|kernel| Choice { kernel, splits: 1 }));
    // On transposed sums, the assembler starts so many activations at once that it spills.
    if shape.on_hopper && shape.out_is_mappable && shape.finish.activation.is_none() {
        let transposed =
            hopper_kernels(&shape.transposed(), None, true, chip).into_iter().filter(Kernel::is_transposed);
        choices.extend(transposed.map(|kernel| Choice { kernel, splits: 1 }));
    }
    // The depth is split only to fill the chip once.
    for kernel in kernels(&sums, Some(Direct { element: Float::F32, paired: true })) {
        let (steps, fitting) =
            (kernel.steps(sizes), kernel.blocks_at_once(chip) / Choice { kernel, splits: 1 }.pieces(sizes));
        if fitting > 1 {
            let split_bytes = 4 * sizes.matrices() * sizes.rows * sizes.columns.next_multiple_of(4);
            let splits = steps.div_ceil(steps.div_ceil(fitting.min(MOST_SPLIT_BYTES / split_bytes).max(1)).max(2));
            choices.extend((splits > 1).then_some(Choice { kernel, splits }));
        }
    }
    choices.retain(is_worth_compiling);
    choices
}

/// Changing shapes compile each kernel that they meet. These would be a quarter of all, and gain 0.1% by the model.
fn is_worth_compiling(choice: &Choice) -> bool {
    let Kernel::Hopper(hopper::Config { columns, cluster, .. }) = choice.kernel else { return true };
    let is_odd = columns > 32 && !columns.is_multiple_of(32);
    let is_rare_split = choice.splits > 1 && (is_odd || cluster == [2, 1]);
    !(is_rare_split || (choice.kernel.is_transposed() && columns > 192))
}

/// What one block loads of an operand in a step: no rows that the matrix lacks, unless the cluster shares them.
pub fn loaded(config: &hopper::Config, side: usize, sizes: &Sizes) -> TileShape {
    let (shape, extent) = (config.loaded(side), [sizes.rows, sizes.columns][side]);
    let is_cut = config.layouts[side] == Layout::Along && config.sharers(side) == 1;
    TileShape { rows: if is_cut { shape.rows.min(extent) } else { shape.rows }, ..shape }
}

/// `exit` is that of a split.
fn hopper_kernels(shape: &Shape, exit: Option<Direct>, transposed: bool, chip: &Chip) -> Vec<Kernel> {
    let (Shape { element, layouts, finish, sizes, .. }, mut kernels) = (*shape, Vec::new());
    let direct = Exit::Direct(exit.unwrap_or(Direct { element, paired: shape.out_is_paired }));
    let can_stage = exit.is_none() && shape.out_has_adjacent_columns && sizes.rows > FEW_ROWS;
    for (groups, strips, widths) in HOPPER_TILES {
        let rows = groups * strips * WARPGROUP_ROWS;
        // Neither half of a tile may be idle.
        let has_rows = rows == WARPGROUP_ROWS || rows < 2 * sizes.rows;
        let widest = if finish.activation.is_some() { MOST_ACTIVATED_COLUMNS / strips } else { usize::MAX };
        for &columns in widths.iter().filter(|&&width| has_rows && width <= widest && width < 2 * sizes.columns.max(16))
        {
            // Small tiles take deeper steps, or their barriers would set the pace.
            let depth = if rows + columns <= 128 && sizes.depth > 64 { 128 } else { 64 };
            let (cluster, stages, overlaps, exit) = ([1, 1], 0, true, direct);
            let plain = hopper::Config {
                element,
                layouts,
                groups,
                strips,
                columns,
                depth,
                stages,
                cluster,
                overlaps,
                flush_interval: None,
                finish,
                exit,
            };
            let staged = Staged { buffers: 0, mapped: shape.out_is_mappable, transposed };
            let config = with_stages(plain, (can_stage && columns >= PANEL).then_some(staged), chip);
            // With few stages, freeing each at once is worth more; the other warpgroup fills the gap.
            let config = hopper::Config { overlaps: groups == 1 || config.stages > 4, ..config };
            let pairs = [
                ([2, 1], sizes.rows > rows && sizes.columns >= columns),
                ([1, 2], sizes.columns > columns && sizes.rows >= rows),
            ];
            let pairs = pairs.into_iter().filter_map(|(cluster, fits)| {
                (fits && chip.multiprocessors.min(chip.cluster_blocks) > 1).then_some(cluster)
            });
            let clusters = [cluster].into_iter().chain(pairs).filter(|_| config.stages >= FEWEST_STAGES);
            kernels.extend(clusters.map(|cluster| Kernel::Hopper(hopper::Config { cluster, ..config })));
        }
    }
    kernels
}

/// Shares the memory between stages and, if results are `staged`, their buffers.
fn with_stages(config: hopper::Config, staged: Option<Staged>, chip: &Chip) -> hopper::Config {
    let fitted = |exit: Exit| {
        let config = hopper::Config { exit, ..config };
        let free = (chip.shared_bytes as usize).saturating_sub(BOOKKEEPING_BYTES + config.staging_bytes());
        hopper::Config { stages: (free / config.stage_bytes()).min(12), ..config }
    };
    let Some(staged) = staged else { return fitted(config.exit) };
    let panels = config.strips * config.columns.div_ceil(PANEL);
    // A whole tile's buffers never make a warpgroup wait, but a fourth stage is worth more, unless stores are slow.
    let worth = |config: &hopper::Config| config.stages.min(if staged.mapped { 4 } else { FEWEST_STAGES });
    let all = (panels.min(2)..=panels).map(|buffers| fitted(Exit::Staged(Staged { buffers, ..staged })));
    all.max_by_key(worth).unwrap_or(config)
}

fn mma_kernels(shape: &Shape, exit: Option<Direct>, chip: &Chip) -> Vec<Kernel> {
    let Shape { element, layouts, finish, .. } = *shape;
    let exit = exit.unwrap_or(Direct { element, paired: shape.out_is_paired });
    let fitted = |&(warps, warp_tile): &MmaTile| {
        // In f32, the largest tile has no registers for more.
        let at_once = if warp_tile == [64, 64] { 4 } else { 8 };
        let config =
            mma::Config { element, layouts, warps, warp_tile, stages: 0, at_once, flush_interval: None, finish, exit };
        // Only the smallest tiles take their steps so fast that they need a fourth stage.
        let wanted = if warp_tile[0] < 32 { 4 } else { FEWEST_STAGES };
        let stages = wanted.min(chip.shared_bytes as usize / config.stage_bytes());
        (stages >= FEWEST_STAGES).then_some(Kernel::Mma(mma::Config { stages, ..config }))
    };
    let singles = &SINGLE_TILES[usize::from(chip.capability != (9, 0))..];
    if element == Float::F32 { singles } else { &HALF_TILES }.iter().filter_map(fitted).collect()
}
