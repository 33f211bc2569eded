//! The candidate kernels for a GEMM: tiles, clusters, stages and splits that fit the chip.

use undivided_core::matmul::{Captured, Sizes};
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::{Float, Target, TileShape};

use super::epilogue::{Tensors, Traits};
use crate::kernels::matmul::epilogue::{Access, DirectStore, Epilogue};
use crate::kernels::matmul::groups::Grouping;
use crate::kernels::matmul::hopper::{self, Store};
use crate::kernels::matmul::row_reduction::RowReduction;
use crate::kernels::matmul::scales::Scaling;
use crate::kernels::matmul::staging::{PANEL, Staged};
use crate::kernels::matmul::{A, B, Layout, mma};
use crate::plan::Chip;

/// Consumer warpgroups, m-tiles of each, and the `block_n` to try with them. Odd widths fill the last wave; the widest
/// fills the registers.
const HOPPER_TILES: [(usize, usize, &[usize]); 4] = [
    (1, 1, &[16, 32, 64, 80, 96, 112, 128, 192, 256]),
    (2, 1, &[16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256]),
    (3, 1, &[64, 96, 128, 160, 192]),
    (2, 2, &[16, 32, 64, 96, 128, 144, 160, 176, 192]),
];
/// The same with scales. Partial sums take half as many registers again, or for one part as many.
const SCALED_TILES: [(usize, usize, &[usize]); 4] =
    [(1, 1, &[16, 32, 64, 128]), (2, 1, &[32, 64, 96, 128, 160, 192, 256]), (3, 1, &[128]), (2, 2, &[128])];
/// For the ping-pong schedule: m-tiles of each warpgroup, and `block_n`. A smaller tile would load too much for its FLOPs.
const PING_PONG_TILES: [(usize, usize); 3] = [(2, 128), (2, 192), (3, 128)];
/// Up to this K, even a plain epilogue takes longer than what the smaller tiles of ping-pong lose.
const PING_PONG_DEPTH: usize = 3072;
/// Up to this K, a cluster that splits it gains less than its exchange costs.
const CLUSTER_SPLIT_DEPTH: usize = 3072;
/// Warps along M and N, and each one's M and N.
type MmaTile = ([usize; 2], [usize; 2]);
const HALF_TILES: [MmaTile; 5] =
    [([2, 2], [64, 64]), ([2, 4], [64, 64]), ([2, 2], [32, 64]), ([2, 2], [32, 32]), ([1, 4], [16, 16])];
/// For an FP8 B. Warps that lie side by side widen no element twice.
const WIDENING_TILES: [MmaTile; 5] =
    [([2, 4], [64, 32]), ([1, 4], [64, 32]), ([1, 4], [64, 16]), ([1, 4], [32, 16]), ([1, 4], [16, 16])];
/// The first fills the registers, and is only for Hopper, where two such thread blocks share an SM.
const F32_TILES: [MmaTile; 4] = [([2, 2], [64, 64]), ([2, 2], [64, 32]), ([2, 2], [32, 32]), ([1, 4], [16, 16])];
/// With fewer, loads cannot keep ahead of the tensor cores.
pub const MIN_STAGES: usize = 3;
/// Over all m-tiles of a warpgroup. More accumulators leave too few registers for a heavy epilogue that stores from
/// them, or whose threads load a matrix themselves.
const MAX_LOADING_COLUMNS: usize = 256;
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
    pub on_hopper: bool,
    pub sizes: Sizes,
    pub layouts: [Layout; 2],
    /// Whether all of an operand's rows start on a cache line.
    pub on_lines: [bool; 2],
    /// Not counting broadcast axes.
    pub operand_bytes: [u64; 2],
    pub tensors: Tensors<Traits>,
    pub is_in_place: bool,
    /// Whether the kernel computes the gate too. Then `sizes` counts the columns of both weights.
    pub is_dual: bool,
    pub reduction: Option<RowReduction>,
    pub grouping: Option<Grouping>,
    pub scaling: Scaling,
}

impl Shape {
    /// That of bᵀ·aᵀ, with the same output in memory.
    fn transposed(mut self) -> Self {
        self.sizes = Sizes { rows: self.sizes.columns, columns: self.sizes.rows, ..self.sizes };
        self.elements.reverse();
        self.layouts.reverse();
        self.on_lines.reverse();
        self.operand_bytes.reverse();
        let swapped = |_, it: &Traits| Traits { varies: [it.varies[1], it.varies[0]], ..*it };
        self.tensors.captured = self.tensors.captured.map(swapped);
        self
    }

    /// That of a GEMM into split-K's partial results.
    fn partial(self) -> Self {
        let out = Traits { element: Float::F32, run: 4, ..self.tensors.out };
        Self { tensors: Tensors { captured: Default::default(), out, second: None }, ..self }
    }

    fn direct_store(&self) -> DirectStore {
        DirectStore { element: self.tensors.out.element, paired: self.tensors.results().all(|it| it.run >= 2) }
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

    pub fn cluster_k(&self) -> usize {
        if let Self::Hopper(config) = self { config.cluster_k } else { 1 }
    }

    pub fn cluster_blocks(&self) -> usize {
        if let Self::Hopper(config) = self { config.cluster_blocks() } else { 1 }
    }

    /// The same with a cluster that splits K, if it can have one.
    fn splitting_in_cluster(self, chip: &Chip) -> Option<Self> {
        let Self::Hopper(config) = self else { return None };
        let is_free = config.cluster_blocks() == 1 && chip.cluster_blocks > 1 && !config.ping_pong;
        // The widest tiles have no registers for a heavy epilogue behind the exchange.
        let has_registers =
            config.m_tiles == 1 && !(config.warpgroups * config.block_n > 384 && config.epilogue.is_heavy());
        let fits = has_registers && config.received_bytes() <= config.stages * config.stage_bytes();
        (is_free && fits).then_some(Self::Hopper(hopper::Config { cluster_k: 2, ..config }))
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
    /// Of K, each with partial results in memory if there are several. A cluster's own split does not count.
    pub splits: usize,
}

impl Choice {
    /// Of K, counting a cluster's own split.
    pub fn all_splits(&self) -> usize {
        self.splits * self.kernel.cluster_k()
    }

    /// Counting each thread block of a cluster, and each split.
    pub fn work_tiles(&self, sizes: &Sizes) -> usize {
        let factors = [self.kernel.tiles(sizes), [sizes.matrices(), self.splits]];
        factors.as_flattened().iter().fold(self.kernel.cluster_blocks(), |all, &factor| all.saturating_mul(factor))
    }

    /// The most that a thread block takes of a work tile.
    pub fn k_blocks_per_block(&self, sizes: &Sizes) -> usize {
        self.k_blocks_per_split(sizes).div_ceil(self.kernel.cluster_k())
    }

    pub fn k_blocks_per_split(&self, sizes: &Sizes) -> usize {
        self.kernel.k_blocks(sizes).div_ceil(self.splits)
    }
}

pub fn all(shape: &Shape, chip: &Chip) -> Vec<Choice> {
    let (sizes, mut choices) = (&shape.sizes, Vec::new());
    let kernels =
        |shape: &Shape| if shape.on_hopper { hopper_kernels(shape, false, chip) } else { mma_kernels(shape, chip) };
    let suits = |kernel: &Kernel| shape.grouping.is_none_or(|grouping| grouping.suits(kernel));
    let whole = kernels(&shape.with_mean_groups()).into_iter().filter(suits);
    choices.extend(whole.map(|kernel| Choice { kernel, splits: 1 }));
    if shape.is_dual || shape.reduction.is_some() || shape.grouping.is_some() {
        return choices.into_iter().filter(is_worth_compiling).collect();
    }
    // A transposed epilogue works on whole panels, for which a heavy one has too few registers.
    let is_plain = !shape.tensors.in_gemm(true).is_heavy() && !shape.is_in_place && shape.scaling.is_none();
    if shape.on_hopper && shape.tensors.out.takes_tma && is_plain {
        let transposed = hopper_kernels(&shape.transposed(), true, chip).into_iter().filter(Kernel::is_transposed);
        choices.extend(transposed.map(|kernel| Choice { kernel, splits: 1 }));
    }
    // Split-K is used only to fill one wave.
    let halves =
        choices.iter().filter_map(|it| it.kernel.splitting_in_cluster(chip)).map(|kernel| Choice { kernel, splits: 1 });
    let pays =
        |it: &Choice| sizes.depth > CLUSTER_SPLIT_DEPTH && it.work_tiles(sizes) <= it.kernel.blocks_at_once(chip);
    choices.extend(halves.filter(pays).collect::<Vec<_>>());
    for kernel in kernels(&shape.partial()) {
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
    let Kernel::Hopper(config @ hopper::Config { block_n: columns, cluster, .. }) = choice.kernel else { return true };
    // For a plain epilogue, only the ping-pong tiles that load least gain anything.
    if config.ping_pong && !config.epilogue.is_heavy() && matches!(config.store, Store::Staged(_)) {
        let shares_wider_side = cluster == if config.tile()[A] < columns { [2, 1] } else { [1, 2] };
        return config.tile()[A] != columns && shares_wider_side && !config.is_transposed();
    }
    let is_odd = columns > 32 && !columns.is_multiple_of(32);
    let is_rare_split = match config.cluster_k {
        1 => choice.splits > 1 && (is_odd || cluster == [2, 1]),
        _ => config.is_transposed() || !matches!((config.warpgroups, columns), (1, 32 | 64) | (2.., 128 | 192 | 256)),
    };
    !(is_rare_split || (choice.kernel.is_transposed() && columns > 192))
}

/// The TMA box of an operand. It is cut to the matrix's rows, unless it is multicast.
pub fn loaded(config: &hopper::Config, which: usize, sizes: &Sizes) -> TileShape {
    let (shape, extent) = (config.loaded(which), [sizes.rows, sizes.columns][which]);
    let is_cut = config.layouts[which] == Layout::KMajor && config.multicast(which) == 1;
    TileShape { rows: if is_cut { shape.rows.min(extent) } else { shape.rows }, ..shape }
}

fn hopper_kernels(shape: &Shape, transposed: bool, chip: &Chip) -> Vec<Kernel> {
    let (Shape { elements, layouts, tensors, sizes, scaling, .. }, mut kernels) = (*shape, Vec::new());
    let can_stage =
        tensors.results().all(|it| it.element.bytes() == 2 && it.has_adjacent_columns) && sizes.rows > FEW_ROWS;
    let tma = tensors.results().all(|it| it.takes_tma);
    let cooperative = if scaling.is_none() { HOPPER_TILES } else { SCALED_TILES }.into_iter().flat_map(
        |(warpgroups, m_tiles, widths)| widths.iter().map(move |&columns| (warpgroups, false, m_tiles, columns)),
    );
    let hides_much =
        tensors.in_gemm(tma).is_heavy() || shape.reduction.is_some() || (can_stage && sizes.depth <= PING_PONG_DEPTH);
    let ping_pong = PING_PONG_TILES
        .into_iter()
        .filter(|_| hides_much && scaling.is_none())
        .map(|(m_tiles, columns)| (2, true, m_tiles, columns));
    for (warpgroups, ping_pong, m_tiles, columns) in cooperative.chain(ping_pong) {
        let (rows, out_columns) =
            (if ping_pong { 1 } else { warpgroups } * m_tiles * WARPGROUP_ROWS, columns >> usize::from(shape.is_dual));
        let is_staged = can_stage && out_columns >= PANEL && shape.reduction.is_none();
        let mut epilogue = tensors.in_gemm(is_staged && tma);
        epilogue.formula[Captured::Gate]
            .iter_mut()
            .filter(|_| shape.is_dual)
            .for_each(|gate| gate.access = Access::Accumulator);
        // More than half of a tile must be in bounds, and all of a dual one's columns.
        let is_filled = (rows == WARPGROUP_ROWS || rows < 2 * sizes.rows) && columns < 2 * sizes.columns.max(16);
        let is_filled = is_filled && !(shape.is_dual && (columns > sizes.columns || !columns.is_multiple_of(32)));
        // In place, panels may not overlap, and a dual GEMM's would waste too much.
        let is_disjoint = !((shape.is_in_place || shape.is_dual) && is_staged) || out_columns.is_multiple_of(PANEL);
        let fits = fits_registers(epilogue, is_staged, warpgroups, m_tiles * columns)
            && (warpgroups < 3 || !scaling.varies_along_k())
            && scaling.fits(m_tiles, out_columns, columns / out_columns);
        if is_filled && is_disjoint && fits {
            // Small tiles take larger k-blocks, or their barriers would dominate.
            let is_small = rows + columns <= 128 && sizes.depth > 64;
            let block_k = if is_small || elements[A] == Float::E4m3 { 128 } else { 64 };
            let (cluster, stages, overlaps, store) =
                ([1, 1], 0, true, shape.reduction.map_or(Store::Direct(shape.direct_store()), Store::Reduced));
            let plain = hopper::Config {
                elements,
                layouts,
                warpgroups,
                ping_pong,
                m_tiles,
                block_n: columns,
                block_k,
                stages,
                cluster,
                cluster_k: 1,
                overlaps,
                flush_interval: None,
                epilogue,
                store,
                grouping: shape.grouping,
                scaling,
            };
            let staged = Staged { element: tensors.out.element, buffers: 0, tma, transposed };
            let config = with_stages(plain, is_staged.then_some(staged), chip);
            // With few stages, releasing each at once matters more; the other warpgroup keeps the tensor cores busy.
            let overlaps = warpgroups == 1 || ping_pong || config.stages > 4;
            let config = hopper::Config { overlaps, ..config };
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

/// Whether a thread has registers for the epilogue beside `columns` of accumulators.
fn fits_registers(epilogue: Epilogue, is_staged: bool, warpgroups: usize, columns: usize) -> bool {
    let loads = !epilogue.with_access(&[Access::Elements, Access::Aligned]).is_empty();
    // Three warpgroups have 160 registers a thread, and two have 232.
    let most = if warpgroups == 3 { MAX_LOADING_COLUMNS / 2 } else { MAX_LOADING_COLUMNS };
    columns <= most || !(loads || (epilogue.is_heavy() && !is_staged))
}

/// Divides shared memory between pipeline stages and, if the epilogue is `staged`, its buffers.
fn with_stages(config: hopper::Config, staged: Option<Staged>, chip: &Chip) -> hopper::Config {
    let fitted = |store: Store| {
        let config = hopper::Config { store, ..config };
        let free = (chip.shared_bytes as usize).saturating_sub(BARRIER_BYTES + config.staging_bytes());
        hopper::Config { stages: (free / config.stage_bytes()).min(12), ..config }
    };
    let Some(staged) = staged else { return fitted(config.store) };
    let steps = config.m_tiles * config.out_columns().div_ceil(PANEL) * config.epilogue.results();
    // Buffers for a whole tile never stall a consumer, but a fourth stage is worth more, unless stores are slow. In
    // ping-pong a stall is hidden, and a fifth stage is worth more than a second buffer.
    let (wanted, fewest) = match config.ping_pong {
        true => (5, 1),
        false => {
            (if staged.tma { 4 } else { MIN_STAGES }, steps.min(2 / Staged::buffer_panels(config.epilogue)).max(1))
        }
    };
    let all = (fewest..=steps).map(|buffers| fitted(Store::Staged(Staged { buffers, ..staged })));
    all.max_by_key(|config| config.stages.min(wanted)).unwrap_or(config)
}

fn mma_kernels(shape: &Shape, chip: &Chip) -> Vec<Kernel> {
    let Shape { elements, layouts, .. } = *shape;
    let (epilogue, store) = (shape.tensors.in_gemm(false), shape.direct_store());
    let widens = elements[B] == Float::E4m3;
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
            grouping: shape.grouping,
            scaling: shape.scaling,
            target: chip.target().ok().filter(|_| widens).unwrap_or(Target::Ampere),
        };
        // Only the smallest tiles consume k-blocks fast enough to need a fourth stage.
        let wanted = if warp_tile[0] < 32 { 4 } else { MIN_STAGES };
        let stages = wanted.min(chip.shared_bytes as usize / config.stage_bytes());
        // The widest warp tiles leave no registers for partial sums.
        let fits = shape.scaling.is_none() || warp_tile[0] * warp_tile[1] * elements[A].bytes() <= 4096;
        (stages >= MIN_STAGES && fits).then_some(Kernel::Mma(mma::Config { stages, ..config }))
    };
    let f32_tiles = &F32_TILES[usize::from(chip.capability != (9, 0))..];
    let half_tiles = if widens { &WIDENING_TILES } else { &HALF_TILES };
    if elements[A] == Float::F32 { f32_tiles } else { half_tiles }.iter().filter_map(fitted).collect()
}
