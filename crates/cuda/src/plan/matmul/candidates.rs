//! The candidate kernels for a GEMM: tiles, clusters, stages and splits that fit the chip.

use undivided_core::matmul::Sizes;
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::{Float, TileShape};

use crate::kernels::matmul::epilogue::{DirectStore, Epilogue};
use crate::kernels::matmul::hopper::{self, Store};
use crate::kernels::matmul::staging::{PANEL, Staged};
use crate::kernels::matmul::{A, Layout, mma};
use crate::plan::Chip;

/// Consumer warpgroups, m-tiles of each, and the `block_n` to try with them. Odd widths fill the last wave; the widest
/// fills the registers.
const HOPPER_TILES: [(usize, usize, &[usize]); 4] = [
    (1, 1, &[16, 32, 64, 80, 96, 112, 128, 192, 256]),
    (2, 1, &[16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256]),
    (3, 1, &[64, 96, 128, 160, 192]),
    (2, 2, &[16, 32, 64, 96, 128, 144, 160, 176, 192]),
];
/// Warps along M and N, and each one's M and N.
type MmaTile = ([usize; 2], [usize; 2]);
const HALF_TILES: [MmaTile; 5] =
    [([2, 2], [64, 64]), ([2, 4], [64, 64]), ([2, 2], [32, 64]), ([2, 2], [32, 32]), ([1, 4], [16, 16])];
/// The first fills the registers, and is only for Hopper, where two such thread blocks share an SM.
const F32_TILES: [MmaTile; 4] = [([2, 2], [64, 64]), ([2, 2], [64, 32]), ([2, 2], [32, 32]), ([1, 4], [16, 16])];
/// With fewer, loads cannot keep ahead of the tensor cores.
pub const MIN_STAGES: usize = 3;
/// Over all m-tiles of a warpgroup. More accumulators leave an activation too few registers.
const MAX_ACTIVATED_COLUMNS: usize = 352;
/// With up to this many rows, the epilogue stores straight from registers.
const FEW_ROWS: usize = 32;
/// Shared memory for barriers.
const BARRIER_BYTES: usize = 1024;
/// Scratch for the partial results of all splits together.
const MAX_SPLIT_BYTES: usize = 31 << 20;

/// All that the choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub elements: [Float; 2],
    pub out_element: Float,
    pub on_hopper: bool,
    pub sizes: Sizes,
    pub layouts: [Layout; 2],
    /// Whether all of an operand's rows start on a cache line.
    pub on_lines: [bool; 2],
    /// Not counting broadcast axes.
    pub operand_bytes: [u64; 2],
    pub epilogue: Epilogue,
    pub out_takes_tma: bool,
    pub out_has_adjacent_columns: bool,
    pub out_is_paired: bool,
}

impl Shape {
    /// That of bᵀ·aᵀ, with the same output in memory.
    fn transposed(mut self) -> Self {
        self.sizes = Sizes { rows: self.sizes.columns, columns: self.sizes.rows, ..self.sizes };
        self.elements.reverse();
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

    /// The tile's M, N and K.
    pub fn tile(&self) -> [usize; 3] {
        let ([rows, columns], depth) = match self {
            Self::Hopper(config) => (config.tile(), config.block_k),
            Self::Mma(config) => (config.tile(), config.block_k()),
        };
        [rows, columns, depth]
    }

    pub fn is_transposed(&self) -> bool {
        matches!(self, Self::Hopper(config) if config.is_transposed())
    }

    pub fn cluster(&self) -> [usize; 2] {
        if let Self::Hopper(config) = self { config.cluster } else { [1, 1] }
    }

    /// The M and N that a cluster covers.
    fn cluster_tile(&self) -> [usize; 2] {
        [0, 1].map(|which| self.tile()[which] * self.cluster()[which])
    }

    /// Cluster tiles along M and N of one matrix.
    pub fn tiles(&self, sizes: &Sizes) -> [usize; 2] {
        let [rows, columns] = self.cluster_tile();
        [sizes.rows.div_ceil(rows), sizes.columns.div_ceil(columns)]
    }

    pub fn k_blocks(&self, sizes: &Sizes) -> usize {
        sizes.depth.div_ceil(self.tile()[2])
    }

    pub fn blocks_at_once(&self, chip: &Chip) -> usize {
        let multiprocessors = chip.multiprocessors as usize;
        match self {
            Self::Hopper(config) => multiprocessors / config.cluster_blocks() * config.cluster_blocks(),
            Self::Mma(config) => {
                // Accumulators, and about as many again for operands and addresses. 3xTF32 doubles the operands.
                let others = if config.elements[A] == Float::F32 { 128 } else { 80 };
                let registers = (config.warp_tile[0] * config.warp_tile[1] / 32 + others) * config.threads();
                let by_memory = (chip.shared_bytes as usize + 1024) / (config.stages * config.stage_bytes() + 1024);
                multiprocessors * by_memory.min((1 << 16) / registers).max(1)
            }
        }
    }

    /// The rows of tiles in a raster group that make a wave nearly square, evened out over the groups. Slightly fewer
    /// is faster, as more of the group stays in L2 from one wave to the next.
    pub fn group_m(&self, sizes: &Sizes, chip: &Chip) -> usize {
        let ([rows, columns, _], [down, _]) = (self.tile(), self.tiles(sizes));
        let side = (self.blocks_at_once(chip) * rows * columns).isqrt() * 9 / 10;
        let groups = (down * self.cluster_tile()[0] + side / 2) / side;
        down.div_ceil(groups.max(1))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub kernel: Kernel,
    pub splits: usize,
}

impl Choice {
    /// Counting each thread block of a cluster, and each split.
    pub fn work_tiles(&self, sizes: &Sizes) -> usize {
        let factors = [self.kernel.tiles(sizes), self.kernel.cluster(), [sizes.matrices(), self.splits]];
        factors.as_flattened().iter().fold(1, |work_tiles, &factor| work_tiles.saturating_mul(factor))
    }

    pub fn k_blocks_per_split(&self, sizes: &Sizes) -> usize {
        self.kernel.k_blocks(sizes).div_ceil(self.splits)
    }
}

pub fn all(shape: &Shape, chip: &Chip) -> Vec<Choice> {
    let (sizes, mut choices) = (&shape.sizes, Vec::new());
    let partial = Shape { epilogue: Epilogue::default(), ..*shape };
    let kernels = |shape, store| {
        if partial.on_hopper { hopper_kernels(shape, store, false, chip) } else { mma_kernels(shape, store, chip) }
    };
    choices.extend(kernels(shape, None).into_iter().map(|kernel| Choice { kernel, splits: 1 }));
    // With a transposed epilogue, ptxas interleaves so many activations that it spills.
    if shape.on_hopper && shape.out_takes_tma && shape.epilogue.activation.is_none() {
        let transposed =
            hopper_kernels(&shape.transposed(), None, true, chip).into_iter().filter(Kernel::is_transposed);
        choices.extend(transposed.map(|kernel| Choice { kernel, splits: 1 }));
    }
    // Split-K is used only to fill one wave.
    for kernel in kernels(&partial, Some(DirectStore { element: Float::F32, paired: true })) {
        let (k_blocks, fitting) =
            (kernel.k_blocks(sizes), kernel.blocks_at_once(chip) / Choice { kernel, splits: 1 }.work_tiles(sizes));
        if fitting > 1 {
            let split_bytes = 4 * sizes.matrices() * sizes.rows * sizes.columns.next_multiple_of(4);
            let splits = k_blocks.div_ceil(k_blocks.div_ceil(fitting.min(MAX_SPLIT_BYTES / split_bytes).max(1)).max(2));
            choices.extend((splits > 1).then_some(Choice { kernel, splits }));
        }
    }
    choices.retain(is_worth_compiling);
    choices
}

/// Varying shapes compile every kernel that they meet. Those left out here are a quarter of all, and gain 0.1% by the
/// model.
fn is_worth_compiling(choice: &Choice) -> bool {
    let Kernel::Hopper(hopper::Config { block_n: columns, cluster, .. }) = choice.kernel else { return true };
    let is_odd = columns > 32 && !columns.is_multiple_of(32);
    let is_rare_split = choice.splits > 1 && (is_odd || cluster == [2, 1]);
    !(is_rare_split || (choice.kernel.is_transposed() && columns > 192))
}

/// The TMA box of an operand. It is cut to the matrix's rows, unless it is multicast.
pub fn loaded(config: &hopper::Config, which: usize, sizes: &Sizes) -> TileShape {
    let (shape, extent) = (config.loaded(which), [sizes.rows, sizes.columns][which]);
    let is_cut = config.layouts[which] == Layout::KMajor && config.multicast(which) == 1;
    TileShape { rows: if is_cut { shape.rows.min(extent) } else { shape.rows }, ..shape }
}

/// `store` is given for split-K's partial results.
fn hopper_kernels(shape: &Shape, store: Option<DirectStore>, transposed: bool, chip: &Chip) -> Vec<Kernel> {
    let (Shape { elements, layouts, epilogue, sizes, .. }, mut kernels) = (*shape, Vec::new());
    let direct =
        Store::Direct(store.unwrap_or(DirectStore { element: shape.out_element, paired: shape.out_is_paired }));
    let can_stage =
        store.is_none() && shape.out_element.bytes() == 2 && shape.out_has_adjacent_columns && sizes.rows > FEW_ROWS;
    for (warpgroups, m_tiles, widths) in HOPPER_TILES {
        let rows = warpgroups * m_tiles * WARPGROUP_ROWS;
        // More than half of a tile must be in bounds.
        let has_rows = rows == WARPGROUP_ROWS || rows < 2 * sizes.rows;
        let widest = if epilogue.activation.is_some() { MAX_ACTIVATED_COLUMNS / m_tiles } else { usize::MAX };
        for &columns in widths.iter().filter(|&&width| has_rows && width <= widest && width < 2 * sizes.columns.max(16))
        {
            // Small tiles take larger k-blocks, or their barriers would dominate.
            let block_k = if rows + columns <= 128 && sizes.depth > 64 { 128 } else { 64 };
            let (cluster, stages, overlaps, store) = ([1, 1], 0, true, direct);
            let plain = hopper::Config {
                elements,
                layouts,
                warpgroups,
                m_tiles,
                block_n: columns,
                block_k,
                stages,
                cluster,
                overlaps,
                flush_interval: None,
                epilogue,
                store,
            };
            let staged = Staged { element: shape.out_element, buffers: 0, tma: shape.out_takes_tma, transposed };
            let config = with_stages(plain, (can_stage && columns >= PANEL).then_some(staged), chip);
            // With few stages, releasing each at once matters more; the other warpgroup keeps the tensor cores busy.
            let config = hopper::Config { overlaps: warpgroups == 1 || config.stages > 4, ..config };
            let pairs = [
                ([2, 1], sizes.rows > rows && sizes.columns >= columns),
                ([1, 2], sizes.columns > columns && sizes.rows >= rows),
            ];
            let pairs = pairs.into_iter().filter_map(|(cluster, fits)| {
                (fits && chip.multiprocessors.min(chip.cluster_blocks) > 1).then_some(cluster)
            });
            let clusters = [cluster].into_iter().chain(pairs).filter(|_| config.stages >= MIN_STAGES);
            kernels.extend(clusters.map(|cluster| Kernel::Hopper(hopper::Config { cluster, ..config })));
        }
    }
    kernels
}

/// Divides shared memory between pipeline stages and, if the epilogue is `staged`, its buffers.
fn with_stages(config: hopper::Config, staged: Option<Staged>, chip: &Chip) -> hopper::Config {
    let fitted = |store: Store| {
        let config = hopper::Config { store, ..config };
        let free = (chip.shared_bytes as usize).saturating_sub(BARRIER_BYTES + config.staging_bytes());
        hopper::Config { stages: (free / config.stage_bytes()).min(12), ..config }
    };
    let Some(staged) = staged else { return fitted(config.store) };
    let panels = config.m_tiles * config.block_n.div_ceil(PANEL);
    // Buffers for a whole tile never stall a consumer, but a fourth stage is worth more, unless stores are slow.
    let worth = |config: &hopper::Config| config.stages.min(if staged.tma { 4 } else { MIN_STAGES });
    let all = (panels.min(2)..=panels).map(|buffers| fitted(Store::Staged(Staged { buffers, ..staged })));
    all.max_by_key(worth).unwrap_or(config)
}

fn mma_kernels(shape: &Shape, store: Option<DirectStore>, chip: &Chip) -> Vec<Kernel> {
    let Shape { elements, layouts, epilogue, .. } = *shape;
    let store = store.unwrap_or(DirectStore { element: shape.out_element, paired: shape.out_is_paired });
    let fitted = |&(warps, warp_tile): &MmaTile| {
        // In f32, the largest tile has no registers for more.
        let in_flight = if warp_tile == [64, 64] { 4 } else { 8 };
        let config = mma::Config {
            elements,
            layouts,
            warps,
            warp_tile,
            stages: 0,
            in_flight,
            flush_interval: None,
            epilogue,
            store,
        };
        // Only the smallest tiles consume k-blocks fast enough to need a fourth stage.
        let wanted = if warp_tile[0] < 32 { 4 } else { MIN_STAGES };
        let stages = wanted.min(chip.shared_bytes as usize / config.stage_bytes());
        (stages >= MIN_STAGES).then_some(Kernel::Mma(mma::Config { stages, ..config }))
    };
    let f32_tiles = &F32_TILES[usize::from(chip.capability != (9, 0))..];
    if elements[A] == Float::F32 { f32_tiles } else { &HALF_TILES }.iter().filter_map(fitted).collect()
}
