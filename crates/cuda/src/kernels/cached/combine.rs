//! The combine step of split-KV: merges each row's partial results in f32, in a fixed order, and zeroes the rows that
//! lie in no sequence. For decoding it also [checks the lengths](crate::kernels::lengths), which saves a launch.

use std::f32::consts::LN_2;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    F32, Float, I32, Pointer, Pred, SharedMemory, Target, branch, for_range, grid, parameters, warp, when,
};

use super::split_kv::{Partials, Split};
use crate::kernels::helpers::{self, THREADS, TensorArguments};
use crate::kernels::lengths::cache::{self, CacheArguments};
use crate::kernels::parts::geometry::{Batching, GAPS, GeometryArguments, Side};

/// The columns of a thread, and of a warp, with [`Tasks::Rows`].
const OWN_COLUMNS: usize = 4;
pub const COLUMNS: usize = OWN_COLUMNS * warp::LANES;
/// Those of a thread with [`Tasks::SplitTiles`]: 16 bytes of the output.
pub const TILE_COLUMNS: usize = 8;

parameters! {
    /// The scratch for partial results.
    pub struct PartialArguments => PartialParameters {
        /// A [`Record`] for each (batch, token, head), or a [`SplitTile`] for each block of the main kernel.
        records: TensorArguments,
        /// For each place, a normalized output in f32; and a [`LogSum`].
        values: Address,
        log_sums: Address,
        places: i32,
        /// The output's dim, rounded up to 16 bytes.
        dim: i32,
    }
}

impl PartialParameters {
    pub fn values_at(&self, place: I32) -> Pointer {
        self.values.strided(&[place], &[self.dim.widen() * 4i64])
    }

    pub fn log_sum_at(&self, place: I32) -> Pointer {
        self.log_sums.index(place, LogSum::BYTES)
    }

    /// Merges a row's splits `first`, `first + stride` and so on, of which a thread loads `depth` at once.
    fn join<const WIDTH: usize>(
        &self,
        record: &Record,
        column: I32,
        unit: F32,
        (first, stride): (I32, usize),
        depth: usize,
    ) -> Partial<WIDTH> {
        let joined = Partial::new([0.0, f32::NEG_INFINITY].map(F32::variable), [0.0; WIDTH].map(F32::variable));
        let load = |number: I32| {
            let within = number.min(record.splits - 1);
            let place = within.eq(0).select(record.first, record.place + within * record.stride);
            let place = place.clamp(0, self.places - 1);
            let [offset, log_sum] = self.log_sum_at(place).load_vector::<F32, 2>();
            let log_sum = number.lt(record.splits).select(log_sum, f32::NEG_INFINITY);
            let values = self.values_at(place).index(column, 4);
            let fours: Vec<[F32; 4]> = (0..WIDTH / 4).map(|at| values.index(at, 16).load_vector()).collect();
            Partial::new([offset, log_sum], std::array::from_fn(|at| fours[at / 4][at % 4]))
        };
        let add = |first: I32, depth: usize| {
            let splits: Vec<_> = (0..depth).map(|turn| load(first + turn * stride)).chain([joined]).collect();
            let union = Partial::union(&splits, unit);
            joined.registers().zip(union.registers()).for_each(|(variable, value)| variable.set(value));
        };
        let shallow = depth / 4;
        // Loads beyond the last split take their time too.
        branch(
            (record.splits - 1).below(stride * shallow) & (shallow > 1),
            || add(first, shallow),
            || for_range(first, record.splits, stride * depth, |first| add(first, depth)),
        );
        joined
    }
}

/// Where a row's partial results are: the first at `first`, and split `j` at `place + j · stride`.
pub struct Record {
    pub splits: I32,
    pub first: I32,
    pub place: I32,
    pub stride: I32,
}

impl Record {
    pub const WORDS: usize = 4;

    /// Of a row of the tile whose first split has these `partials`.
    pub fn of(partials: &Partials, in_tile: I32) -> Self {
        Self {
            splits: partials.splits,
            first: partials.own_place + in_tile,
            place: partials.place + in_tile,
            stride: partials.stride,
        }
    }

    pub fn store(&self, target: Pointer) {
        target.store_vector(&[self.splits, self.first, self.place, self.stride]);
    }

    fn load(source: Pointer) -> Self {
        let [splits, first, place, stride] = source.load_vector();
        Self { splits, first, place, stride }
    }
}

/// The tile that a block of the main kernel began and left unfinished.
pub struct SplitTile {
    /// Of its first row.
    record: Record,
    batch: I32,
    /// Its sequence's first token.
    token: I32,
    kv_head: I32,
    /// Its first row among those of its sequence, and their number.
    row: I32,
    rows: I32,
}

impl SplitTile {
    pub const WORDS: usize = 12;

    pub fn none() -> Self {
        Self::from_words([0.into(); Self::WORDS])
    }

    pub fn of(&Split { cached, kv_head, row, rows, partials, .. }: &Split) -> Self {
        let (batch, token) = (cached.sequence.batch, cached.sequence.queries.start);
        Self { record: Record::of(&partials, 0.into()), batch, token, kv_head, row, rows }
    }

    pub fn store(&self, partial: &PartialParameters, block: I32) {
        let place = partial.records.address.index(block, 4 * Self::WORDS);
        self.record.store(place);
        place.index(1, 16).store_vector(&[self.batch, self.token, self.kv_head, self.row]);
        place.index(2, 16).store_vector(&[self.rows; 4]);
    }

    fn load(partial: &PartialParameters, block: I32) -> Self {
        let place = partial.records.address.index(block, 4 * Self::WORDS);
        let words = [0, 1, 2].map(|at| place.index(at, 16).load_vector::<I32, 4>());
        Self::from_words(std::array::from_fn(|at| words[at / 4][at % 4]))
    }

    fn from_words([splits, first, place, stride, batch, token, kv_head, row, rows, ..]: [I32; Self::WORDS]) -> Self {
        Self { record: Record { splits, first, place, stride }, batch, token, kv_head, row, rows }
    }
}

/// A split's LSE, in two numbers: its row sum is `exp2(offset · unit + log_sum)`. One f32 would lose it at huge scores.
#[derive(Clone, Copy)]
pub struct LogSum {
    offset: F32,
    log_sum: F32,
}

impl LogSum {
    pub const BYTES: usize = 8;

    fn is_empty(self) -> Pred {
        self.log_sum.eq(f32::NEG_INFINITY)
    }

    /// In powers of 2.
    fn above(self, other: Self, unit: F32) -> F32 {
        (self.offset - other.offset).mul_add(unit, self.log_sum - other.log_sum)
    }

    fn highest(log_sums: &[Self], unit: F32) -> Self {
        if let [only] = *log_sums {
            return only;
        }
        let (one, other) = log_sums.split_at(log_sums.len() / 2);
        let (one, other) = (Self::highest(one, unit), Self::highest(other, unit));
        let wins = one.above(other, unit).gt(0.0) | other.is_empty();
        Self { offset: wins.select(one.offset, other.offset), log_sum: wins.select(one.log_sum, other.log_sum) }
    }
}

/// A thread's columns of the output over some keys.
#[derive(Clone, Copy)]
struct Partial<const WIDTH: usize = OWN_COLUMNS> {
    lse: LogSum,
    values: [F32; WIDTH],
}

impl<const WIDTH: usize> Partial<WIDTH> {
    fn empty() -> Self {
        Self::new([0.0, f32::NEG_INFINITY].map(F32::from), [0.0.into(); WIDTH])
    }

    /// Writes the results of a row from `column` on. `lse` is the tensor, which may be null, and the row's place.
    fn store(&self, element: Float, out: Pointer, column: I32, lse: (Pointer, Pointer), unit: F32) {
        out.index(column, element.bytes()).store_floats(element, &self.values);
        let natural = self.lse.offset.mul_add(unit, self.lse.log_sum * LN_2);
        when(column.eq(0) & !lse.0.is_null(), || lse.1.store(natural));
    }

    fn new([offset, log_sum]: [F32; 2], values: [F32; WIDTH]) -> Self {
        Self { lse: LogSum { offset, log_sum }, values }
    }

    fn registers(&self) -> impl Iterator<Item = F32> {
        [self.lse.offset, self.lse.log_sum].into_iter().chain(self.values)
    }

    fn union(splits: &[Self], unit: F32) -> Self {
        let top = LogSum::highest(&splits.iter().map(|part| part.lse).collect::<Vec<_>>(), unit);
        let (mut total, mut sums) = (F32::from(0.0), [F32::from(0.0); WIDTH]);
        for Self { lse, values } in splits {
            let weight = lse.is_empty().select(0.0, lse.above(top, unit).exp2());
            total = total + weight;
            sums = std::array::from_fn(|column| values[column].mul_add(weight, sums[column]));
        }
        let inverse = total.eq(0.0).select(0.0, total.recip());
        Self::new([top.offset, top.log_sum + total.log2()], sums.map(|sum| sum * inverse))
    }
}

/// How the kernel finds its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tasks {
    /// A warp reads the [`Record`] of each row; or, `by_block`, a whole block shares the row's splits.
    Rows { by_block: bool, check: Option<cache::Config> },
    /// Where most rows are whole, it visits only each block's [`SplitTile`].
    SplitTiles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// Then `tasks` has no check.
    pub packed: bool,
    pub tasks: Tasks,
    /// The splits that a thread loads at once; a quarter of that where a row has no more.
    pub depth: usize,
}

parameters! {
    pub struct Arguments => Parameters {
        partial: PartialArguments,
        out: TensorArguments,
        /// (batch, token, head), or null.
        lse: TensorArguments,
        geometry: GeometryArguments,
        cache: CacheArguments,
        batch: i32,
        max_splits: i32,
        /// For [`Tasks::SplitTiles`]: the blocks of the main kernel, and the most rows of a tile.
        main_blocks: i32,
        tile_rows: i32,
        /// As in the main kernel's scoring.
        unit: f32,
        unit_log2: f32,
    }
}

impl Config {
    /// The threads that share a row.
    pub fn row_threads(&self) -> usize {
        if matches!(self.tasks, Tasks::Rows { by_block: true, .. }) { THREADS } else { warp::LANES }
    }

    pub fn build(&self, target: Target) -> Kernel {
        let name = "attention_cached_combine";
        undivided_ptx::build::<Arguments>(name, target, THREADS, |parameters, shared| match self.tasks {
            Tasks::Rows { by_block, check } => self.combine_rows(parameters, shared, target, by_block, check),
            Tasks::SplitTiles => self.combine_tiles(parameters, target),
        })
    }

    fn combine_tiles(&self, parameters: &Parameters, target: Target) {
        let Parameters { partial, geometry, out, lse, .. } = parameters;
        let store = |part: Partial<TILE_COLUMNS>, indices: [I32; 3], chunk: I32| {
            let lse = (lse.address, lse.at(&indices));
            part.store(self.element, out.at(&indices), chunk * TILE_COLUMNS, lse, parameters.unit);
        };
        let ((block, main_block), chunks) = (grid::block().div_rem(parameters.main_blocks), partial.dim / TILE_COLUMNS);
        let (in_tile, chunk) = (block * THREADS + grid::thread()).div_rem(chunks);
        helpers::griddep_sync(target);
        let SplitTile { record, batch, token, kv_head, row, rows } = SplitTile::load(partial, main_block);
        let gap = |gap: usize| geometry.sequence(Batching::Packed, Side::Queries, geometry.sequences + gap).queries;
        let gaps: Vec<_> = (0..GAPS).filter(|_| self.packed).map(gap).collect();

        when(record.splits.gt(1) & in_tile.lt(parameters.tile_rows.min(rows - row)), || {
            let record = Record { first: record.first + in_tile, place: record.place + in_tile, ..record };
            let part = partial.join(&record, chunk * TILE_COLUMNS, parameters.unit_log2, (0.into(), 1), self.depth);
            let (query, member) = (row + in_tile).div_rem(geometry.group);
            store(part, [batch, token + query, kv_head * geometry.group + member], chunk);
        });
        let warps = THREADS / warp::LANES;
        for gap in gaps {
            let (first, rows) = (grid::block() * warps + warp::index(), gap.length * geometry.heads);
            for_range(first, rows, grid::blocks() * warps, |row| {
                let (token, head) = row.div_rem(geometry.heads);
                let indices = [0.into(), gap.start + token, head];
                for_range(warp::lane(), chunks, warp::LANES, |chunk| store(Partial::empty(), indices, chunk));
            });
        }
    }

    fn combine_rows(
        &self,
        parameters: &Parameters,
        shared: &mut SharedMemory,
        target: Target,
        by_block: bool,
        check: Option<cache::Config>,
    ) {
        let Parameters { partial, geometry, out, lse, .. } = parameters;
        // The divisions are done while the main kernel still runs.
        let extents = [parameters.batch, geometry.queries, geometry.heads, partial.dim.div_ceil(COLUMNS)];
        let [batch, token, head, slice] = helpers::task(self.row_threads(), extents);
        let (indices, column) = ([batch, token, head], slice * COLUMNS + warp::lane() * OWN_COLUMNS);
        let (record, out, lse) = (partial.records.at(&indices), out.at(&indices), (lse.address, lse.at(&indices)));
        let sequence = batch.min(parameters.batch - 1);
        let finding =
            check.map(|it| it.check((&parameters.cache, geometry), Batching::Dense, sequence, 0.into(), 1.into()));
        helpers::griddep_sync(target);
        let stores = column.lt(partial.dim) & (grid::thread().lt(warp::LANES) | !by_block);
        let store = |part: Partial| when(stores, || part.store(self.element, out, column, lse, parameters.unit));
        when(batch.lt(parameters.batch), || {
            let record = self.record(parameters, record, token);
            when(record.splits.ne(1), || {
                let (warps, within) = (self.row_threads() / warp::LANES, column.min(partial.dim - OWN_COLUMNS));
                let share = (grid::thread() / warp::LANES % warps, warps);
                let mut part = partial.join(&record, within, parameters.unit_log2, share, self.depth);
                if by_block {
                    part = across_warps(part, parameters.unit_log2, shared);
                }
                store(part);
            });
            if let Some(finding) = finding {
                when(finding.in_warp(), || {
                    finding.report(parameters.cache.record);
                    store(Partial::new([f32::NAN.into(); 2], [f32::NAN.into(); OWN_COLUMNS]));
                });
            }
        });
    }

    /// A token in no sequence has no record, and no splits. With bad offsets, others may have none either.
    fn record(&self, parameters: &Parameters, source: Pointer, token: I32) -> Record {
        let (geometry, mut record) = (&parameters.geometry, Record::load(source));
        if self.packed {
            let [first, end] = [0.into(), geometry.sequences].map(|at| geometry.length(0, at));
            // An offset that is out of range bounds no gap.
            let is_inside = (token.ge(first) | first.gt(geometry.queries)) & token.below(end);
            record.splits = is_inside.select(record.splits.clamp(0, parameters.max_splits), 0);
        }
        record
    }
}

/// Merges all warps' results.
fn across_warps(own: Partial, unit: F32, shared: &mut SharedMemory) -> Partial {
    let (values, log_sums) =
        (shared.take("values", 16 * THREADS, 16), shared.take("levels", LogSum::BYTES * THREADS, 16));
    (values + grid::thread() * 16).store_vector(&own.values);
    (log_sums + grid::thread() * LogSum::BYTES).store_vector(&[own.lse.offset, own.lse.log_sum]);
    grid::sync_block();
    let of_thread = |thread: I32| {
        Partial::new((log_sums + thread * LogSum::BYTES).load_vector(), (values + thread * 16).load_vector())
    };
    let splits: Vec<Partial> = (0..THREADS).step_by(warp::LANES).map(|first| of_thread(warp::lane() + first)).collect();
    Partial::union(&splits, unit)
}
