//! A Hopper GEMM: one producer warp loads tiles with TMA, and two consumer warpgroups multiply them with `wgmma`.

use undivided_builder::ptx::hopper::{self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS};
use undivided_builder::ptx::{Accumulator, Address, Cell, Float, I32, SharedTile, Target, TensorMap, TileShape};
use undivided_builder::ptx::{branch, for_range, grid, parameters, warp, when};
use undivided_builder::{Kernel, Plan, Result, ensure, export};

/// A thread block computes a tile of `ROWS` × `COLUMNS`, in k-blocks of `DEPTH`.
const ROWS: usize = 128;
const COLUMNS: usize = 256;
const DEPTH: usize = 64;
const STAGES: usize = 4;
const CONSUMER_WARPS: usize = ROWS / WARPGROUP_ROWS * WARPGROUP_WARPS;

parameters! {
    pub struct Arguments => Parameters { a: TensorMap, b: TensorMap, out: Address, rows: i32, columns: i32, depth: i32 }
}

/// What is fixed when the kernel is built.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// Whether b is stored as (columns, depth), like a layer's weight.
    pub transposed: bool,
}

impl Config {
    /// Of a and of b, as they are stored.
    fn tiles(self) -> [TileShape; 2] {
        let b = if self.transposed { (COLUMNS, DEPTH) } else { (DEPTH, COLUMNS) };
        [(ROWS, DEPTH), b].map(|(rows, columns)| TileShape { element: self.element, rows, columns })
    }

    fn tiles_in(self, stage: Stage) -> [SharedTile; 2] {
        let [a, b] = self.tiles();
        [a.at(stage.buffer), b.at(stage.buffer + a.bytes())]
    }
}

pub fn kernel(config: Config) -> Kernel<Arguments> {
    Kernel::new("gemm", Target::Hopper, (CONSUMER_WARPS + 1) * warp::LANES, |parameters: &Parameters, shared| {
        let stage_bytes = config.tiles().map(TileShape::bytes).iter().sum();
        let stages = shared.take("stages", STAGES * stage_bytes, TileShape::ALIGNMENT);
        let pipeline =
            Pipeline::new(shared, stages, stage_bytes, STAGES, Arrivals { producers: 1, consumers: CONSUMER_WARPS });
        when(grid::thread().eq(0), || Pipeline::initialize(&[pipeline]));
        grid::sync_block();

        let (tile_column, tile_row) = grid::block().div_rem(parameters.rows.div_ceil(ROWS));
        let (row, column, steps) = (tile_row * ROWS, tile_column * COLUMNS, parameters.depth.div_ceil(DEPTH));
        let warp = warp::index();

        let producer = || {
            for_range(0, steps, 1, |step| {
                let (stage, depth) = (pipeline.stage(step), step * DEPTH);
                let [a, b] = config.tiles_in(stage);
                stage.wait_empty();
                stage.fill(stage_bytes, |full| {
                    parameters.a.load(a, &[depth, row], full);
                    parameters.b.load(b, &if config.transposed { [depth, column] } else { [column, depth] }, full);
                });
            });
        };
        let consumer = || {
            let accumulator = Accumulator::new(COLUMNS);
            accumulator.clear();
            for_range(0, steps, 1, |step| {
                let stage = pipeline.stage(step);
                let [a, b] = config.tiles_in(stage);
                let a = a.rows(warp / WARPGROUP_WARPS * WARPGROUP_ROWS, WARPGROUP_ROWS);
                stage.wait_full();
                hopper::wgmma_batch(|| match config.transposed {
                    true => hopper::wgmma_accumulate(&accumulator, a, b.transposed()),
                    false => hopper::wgmma_accumulate(&accumulator, a, b),
                });
                hopper::wgmma_wait(0);
                stage.release();
            });
            store(&accumulator, row + warp * Accumulator::ROWS, column, config.element, parameters);
        };
        branch(warp.eq(CONSUMER_WARPS), producer, consumer);
    })
}

/// The epilogue: each thread writes its pairs of a warp's 16 rows, which start at `row` and `column`.
fn store(accumulator: &Accumulator, row: I32, column: I32, element: Float, parameters: &Parameters) {
    let [own_row, own_column] = Accumulator::origin();
    let (row, column) = (row + own_row, column + own_column);
    for half in 0..2 {
        let row = row + half * Cell::HALVES_APART;
        let start =
            parameters.out + (row.widen() * parameters.columns.widen() + column.widen()) * element.bytes() as i64;
        when(row.lt(parameters.rows), || {
            for offset in (0..COLUMNS).step_by(8) {
                let pair = [offset, offset + 1].map(|column| accumulator.at(Cell { half, column }));
                let place = start.index(offset, element.bytes());
                when((column + offset).lt(parameters.columns), || place.store_floats(element, &pair));
            }
        });
    }
}

/// a (rows, depth) by b (depth, columns), in f16 or bf16.
pub fn gemm(plan: &mut Plan) -> Result<()> {
    let [a, b] = plan.inputs()?;
    ensure!(a.shape().len() == 2 && b.shape().len() == 2, Unsupported, "expected two matrices, got {a} and {b}");
    let (rows, depth, columns) = (a.shape()[0], a.shape()[1], b.shape()[1]);
    ensure!((b.shape()[0], b.dtype()) == (depth, a.dtype()), Value, "expected one depth and type, got {a} and {b}");
    ensure!(columns % 2 == 0, Unsupported, "expected an even number of columns, got {b}");

    let config = Config { element: a.float()?, transposed: b.strides()[1] != 1 };
    let [a_tile, b_tile] = config.tiles();
    let arguments = Arguments {
        a: a.tensor_map(a_tile)?,
        b: if config.transposed { b.transpose(0, 1)? } else { b }.tensor_map(b_tile)?,
        out: plan.output(a.dtype(), &[rows, columns])?.address(),
        rows: plan.int(rows)?,
        columns: plan.int(columns)?,
        depth: plan.int(depth)?,
    };
    plan.launch(kernel, config, rows.div_ceil(ROWS) * columns.div_ceil(COLUMNS), arguments)
}

export!(gemm);
