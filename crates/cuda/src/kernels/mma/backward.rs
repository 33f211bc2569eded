//! Attention backward. As on Hopper, one kernel keeps rows of either side and their gradients, while blocks of the
//! other side's tokens stream past.
//!
//! Here products are too slow to compute the scores on both sides, so the keys' side can find dq as well: its warps
//! lay their dSᵀ side by side in shared memory, and add pieces of dqᵀ = kᵀ·dSᵀ to f32 sums in scratch. The order of
//! those additions varies from run to run.
//!
//! The sums of wide heads leave a warp registers for few rows, or for only one gradient. With *pooling*, warps lay all
//! their P and dS in shared memory, and each then sums some columns of more rows. No score is then found twice.

use std::array::from_fn;
use std::ops::Range;

use undivided_ptx::ampere::{self, Left, Operand, await_copies, multiply_add};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, Fragments, I32, Pred, SharedMemory, SharedPointer, SharedTile, Target, TileShape,
    apart, branch, for_range, grid, parameters, repeat_while, warp, when,
};

use super::tokens::{TokenArguments, TokenParameters, Tokens};
use super::{Strip, Team, zeros};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Patch, Side};
use crate::kernels::parts::probabilities::{Gradients, Probabilities, Terms};
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::walk::{Cursor, Item, Step, Tiling, Walk};
use crate::kernels::parts::{Features, ProblemArguments};
use crate::kernels::plain::query_sums::{QuerySumsArguments, SQUARE, SQUARE_BYTES};
use crate::kernels::plain::row_terms::RowTerms;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16.
    pub dim: usize,
    pub value_dim: usize,
    pub gradients: Gradients,
    /// The gradients' columns that this launch finds, as far as they reach: the first, and how many.
    pub slice: [usize; 2],
    /// Whether it also adds to dq. It needs dk's whole width, 16-bit elements and the rows in shared memory.
    pub adds_dq: bool,
    pub team: Team,
    /// In a block, and in the runs of it whose scores the registers hold.
    pub columns: usize,
    pub run: usize,
    /// With pooling, the strips that each warp sums. The head dims are multiples of 16 for each of [`Self::summers`].
    pub pooled_strips: Option<usize>,
    /// Buffers for blocks: one or two.
    pub stages: usize,
    /// Otherwise each step reads them from global memory: the last resort for the widest heads on small cards.
    pub keeps_rows: bool,
    /// A split tile's parts go to scratch, in f32.
    pub scheme: Scheme,
    pub bias_gradient: Option<BiasGradient>,
    /// See [`multiply_add`]. It is 0 for 16-bit elements.
    pub at_once: usize,
    pub features: Features,
}

parameters! {
    /// Of each pair, the first is as wide as q and k, and the second as v.
    pub struct Arguments => Parameters {
        kept: [TokenArguments; 2],
        streamed: [TokenArguments; 2],
        /// The parts of split tiles lie one after the other, each of `batch` entries.
        gradients: [TokenArguments; 2],
        batch: i32,
        problem: ProblemArguments,
        schedule: ScheduleArguments,
        row_terms: Address,
        bias_gradient: ScoreTensorArguments,
        query_sums: QuerySumsArguments,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: self.gradients.side(), rows: self.rows(), columns: self.columns }
    }

    pub fn pools(&self) -> bool {
        self.pooled_strips.is_some()
    }

    /// The warps that find scores of the same rows, each in a run of its own.
    pub fn scorers(&self) -> usize {
        if self.pools() { self.columns / self.run } else { 1 }
    }

    pub fn rows(&self) -> usize {
        self.team.rows() / self.scorers()
    }

    pub fn summed_strips(&self) -> usize {
        self.pooled_strips.unwrap_or(self.team.strips)
    }

    /// The warps that sum the same rows. They take turns through the head dim, 16 columns at a time.
    pub fn summers(&self) -> usize {
        self.team.warps * self.summed_strips() * Accumulator::ROWS / self.rows()
    }

    /// The columns of dq or dk, and of dv, that it sums.
    pub fn summed(&self) -> [Option<Range<usize>>; 2] {
        let ([first, count], dims) = (self.slice, [self.dim, self.value_dim]);
        from_fn(|at| self.gradients.wanted()[at].then(|| first..dims[at].min(first + count)))
    }

    fn shapes(&self, rows: usize) -> [TileShape; 2] {
        [self.dim, self.value_dim].map(|columns| TileShape { element: self.element, rows, columns })
    }

    /// Those in shared memory. For dv alone nothing but k is kept.
    fn kept_shapes(&self) -> Vec<TileShape> {
        let count = usize::from(self.keeps_rows) * (1 + usize::from(self.gradients.wanted()[0]));
        self.shapes(self.rows())[..count].to_vec()
    }

    /// Of what the warps pass each other: dS, and with pooling P beside it.
    fn exchange_shape(&self) -> TileShape {
        let count = if self.pools() { self.summed().iter().flatten().count() } else { self.adds_dq.into() };
        TileShape { element: self.element, rows: self.rows(), columns: count * self.columns }
    }

    /// The bytes and the number of each kind of buffer: a step's two tiles, its exchange, and its queries' terms.
    fn buffers(&self) -> [[usize; 2]; 3] {
        [
            [self.shapes(self.columns).map(TileShape::bytes).iter().sum(), self.stages],
            [self.exchange_shape().bytes(), if self.pools() { 1 } else { self.stages }],
            [self.gradients.side().pick(0, RowTerms::COUNT * 4 * self.columns), self.stages],
        ]
    }

    pub fn shared_bytes(&self) -> usize {
        let kept: usize = self.kept_shapes().into_iter().map(TileShape::bytes).sum();
        kept + self.buffers().map(|[bytes, count]| bytes * count).iter().sum::<usize>()
    }

    /// The dims and the queries in a warp's piece of dqᵀ: 32 of each, if that leaves a piece for every warp.
    pub fn piece(&self) -> [usize; 2] {
        let suits = |&[dims, queries]: &[usize; 2]| {
            let pieces = self.dim / dims * (self.columns / queries);
            self.dim.is_multiple_of(dims) && self.columns.is_multiple_of(queries) && pieces >= self.team.warps
        };
        [[32, 32], [16, 32], [32, 16]].into_iter().find(suits).unwrap_or([16, 16])
    }

    pub fn build(&self) -> Kernel {
        let name = self.gradients.side().pick("attention_backward_queries_mma", "attention_backward_keys_mma");
        undivided_ptx::build::<Arguments>(name, Target::Ampere, self.team.threads(), |parameters, shared| {
            let block = Block::new(*self, parameters, shared);
            let scheme = Scheme { direct: true, ..self.scheme };
            let schedule = Schedule { parameters: &parameters.schedule, walk: block.walk, scheme };
            schedule.each_item(|item| Computation::new(&block, &item).run());
        })
    }
}

/// What all items of a block share.
struct Block<'a> {
    config: Config,
    parameters: &'a Parameters,
    walk: Walk<'a>,
    kept: Vec<SharedTile>,
    /// Of each kind in [`Config::buffers`].
    buffers: [SharedPointer; 3],
}

/// Where one step lies in shared memory.
struct Stage {
    streamed: [SharedTile; 2],
    exchange: SharedTile,
    terms: [SharedPointer; RowTerms::COUNT],
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let walk = Walk { problem: &parameters.problem, features: config.features, tiling: config.tiling() };
        let keep = |shape: TileShape| shape.at(shared.take("rows", shape.bytes(), TileShape::ALIGNMENT));
        let kept = config.kept_shapes().into_iter().map(keep).collect();
        let buffers = config.buffers().map(|[bytes, count]| shared.take("stages", count * bytes, TileShape::ALIGNMENT));
        Self { config, parameters, walk, kept, buffers }
    }

    /// The tile's first row whose scores this warp finds.
    fn scored_row(&self) -> I32 {
        warp::index() / self.config.scorers() * self.config.team.warp_rows()
    }

    /// The tile's first row that this warp sums, and its place among those that do.
    fn summed_place(&self) -> [I32; 2] {
        let (down, across) = warp::index().div_rem(self.config.summers());
        [down * (self.config.summed_strips() * Accumulator::ROWS), across]
    }

    fn stage(&self, index: I32) -> Stage {
        let (config, shapes) = (self.config, self.config.shapes(self.config.columns));
        let offsets = config.buffers().map(|[bytes, count]| if count > 1 { index * bytes } else { 0.into() });
        let [tiles, exchange, terms] = from_fn(|kind| self.buffers[kind] + offsets[kind]);
        Stage {
            streamed: [shapes[0].at(tiles), shapes[1].at(tiles + shapes[0].bytes())],
            exchange: config.exchange_shape().at(exchange),
            terms: from_fn(|kind| terms + kind * 4 * config.columns),
        }
    }
}

/// The registers of a warp through one item.
struct Computation<'a> {
    block: &'a Block<'a>,
    item: &'a Item,
    side: Side,
    cursor: Cursor<'a>,
    /// With the terms of the thread's two rows, if they are queries.
    strips: Vec<(Strip, Option<Terms>)>,
    /// dq or dk, and dv, each with its first column.
    sums: [Option<(usize, Vec<Accumulator>)>; 2],
}

impl<'a> Computation<'a> {
    fn new(block: &'a Block<'a>, item: &'a Item) -> Self {
        let (Block { config, parameters, walk, .. }, side) = (block, block.walk.tiling.side);
        let of_query = |query| {
            RowTerms::of_query(parameters.row_terms, &walk.problem.geometry, &item.sequence, [item.head, query])
        };
        let with_terms = |strip: Strip| {
            let rows = Patch::new(side, item.sequence, item.head, [strip.row, 0.into()]).rows();
            (strip, (side == Side::Queries).then(|| Terms::OfRows(rows.map(of_query))))
        };
        let strips = config.team.strips(walk, item, block.scored_row()).into_iter().map(with_terms).collect();
        let open = |range: Range<usize>| (range.start, zeros(config.summed_strips(), range.len() / config.summers()));
        let sums = config.summed().map(|summed| summed.map(open));
        Self { block, item, side, cursor: Cursor::new(*walk, item), strips, sums }
    }

    fn run(&self) {
        let (Block { config, parameters, kept, .. }, cursor) = (self.block, &self.cursor);
        let index = if config.stages == 2 { I32::variable(0) } else { 0.into() };
        when(cursor.has_step, || {
            // The previous item may still be read.
            grid::sync_block();
            for (tile, tensor) in kept.iter().zip(&parameters.kept) {
                self.own(tensor, self.item.sequence.batch).start_load(config.team, *tile, self.item.row);
            }
            self.load_step(index);
            await_copies();
            grid::sync_block();
        });
        repeat_while(|| cursor.has_step, || if config.pools() { self.pooled_step(index) } else { self.step(index) });
        self.finish();
    }

    /// Each warp sums the rows whose scores it has found, straight from its registers.
    fn step(&self, index: I32) {
        let (config, step, stage) = (self.block.config, self.cursor.step(), self.block.stage(index));
        self.cursor.advance();
        self.load_next_if(config.stages == 2, index);
        let has_offsets = self.has_offsets(&stage);
        let compute = |first| {
            self.differentiate(step, &stage, has_offsets, first, |at, lefts| {
                let Some((column, sums)) = &self.sums[at] else { return };
                let right = Operand::columns(stage.streamed[at].rows(first, config.run), *column, sums[0].columns());
                let add = || multiply_add(sums, Left::Registers(lefts), right, config.at_once);
                // Mixed with the next product, that for dv would spill.
                if at == 1 {
                    apart(add)
                } else {
                    add()
                }
                if at == 0 && config.adds_dq {
                    self.exchange(&stage, at, first, lefts);
                }
            })
        };
        if config.run < config.columns {
            for_range(0, config.columns, config.run, compute)
        } else {
            compute(0.into())
        }
        await_copies();
        grid::sync_block();
        self.load_next_if(config.stages == 1, index);
        if config.adds_dq {
            self.add_to_dq(step, &stage);
        }
        if config.stages == 1 {
            await_copies();
            grid::sync_block();
        }
    }

    fn pooled_step(&self, index: I32) {
        let (config, step, stage) = (self.block.config, self.cursor.step(), self.block.stage(index));
        self.cursor.advance();
        let (has_offsets, first) = (self.has_offsets(&stage), warp::index() % config.scorers() * config.run);
        self.differentiate(step, &stage, has_offsets, first, |at, lefts| self.exchange(&stage, at, first, lefts));
        grid::sync_block();
        self.load_next_if(config.stages == 2, index);
        let [row, across] = self.block.summed_place();
        for (at, sums) in self.sums.iter().enumerate() {
            let Some((_, sums)) = sums else { continue };
            let rows = stage.exchange.rows(row, sums.len() * Accumulator::ROWS);
            let left = Left::Stored(Operand::columns(rows, at * config.columns, config.columns));
            multiply_add(sums, left, Operand::dealt(stage.streamed[at], across, config.summers()), config.at_once);
        }
        if config.stages == 1 {
            grid::sync_block();
        }
        self.load_next_if(config.stages == 1, index);
        if config.adds_dq {
            self.add_to_dq(step, &stage);
        }
        await_copies();
        grid::sync_block();
    }

    /// The item's rows of a tensor on its side.
    fn own(&self, tensor: &TokenParameters, batch: I32) -> Tokens {
        tensor.of(batch, self.item.sequence.span(self.side), self.side.pick(self.item.head, self.item.key_head))
    }

    /// Starts to load the cursor's step into a stage.
    fn load_step(&self, index: I32) {
        let (Block { config, parameters, .. }, sequence) = (self.block, &self.item.sequence);
        let (step, stage, side) = (self.cursor.step(), self.block.stage(index), self.side.other());
        for (tile, tensor) in stage.streamed.into_iter().zip(&parameters.streamed) {
            let tokens = tensor.of(sequence.batch, sequence.span(side), side.pick(step.head, self.item.key_head));
            tokens.start_load(config.team, tile, step.column);
        }
        for first in (0..side.pick(config.columns, 0)).step_by(config.team.threads()) {
            let own = grid::thread() + first;
            when(own.lt(config.columns), || {
                let number = parameters.problem.geometry.row_number(sequence, step.head, step.column + own);
                let source = parameters.row_terms + number * RowTerms::BYTES as i64;
                let exists = (step.column + own).lt(sequence.queries.length);
                for (kind, array) in stage.terms.into_iter().enumerate() {
                    ampere::start_copy(array + own * 4, source.index(kind, 4), 4, exists);
                }
            });
        }
    }

    /// Goes on to the next stage, and starts to load it if a step is left.
    fn load_next_if(&self, is_due: bool, index: I32) {
        if is_due && self.block.config.stages == 2 {
            index.set(index ^ 1);
        }
        when(self.cursor.has_step & is_due, || self.load_step(index));
    }

    /// Whether any of a stage's queries has an offset, if queries are columns.
    fn has_offsets(&self, stage: &Stage) -> Pred {
        let columns = self.side.pick(0, self.block.config.columns);
        let offset = |first| (stage.terms[RowTerms::OFFSET] + (warp::lane() + first) % columns * 4).load::<F32>();
        warp::any((0..columns).step_by(warp::LANES).fold(false.into(), |any: Pred, first| any | offset(first).ne(0.0)))
    }

    /// The warp's rows of a kept tensor, times the run of its streamed counterpart that starts at `first`.
    fn product(&self, at: usize, stage: &Stage, first: I32) -> Vec<Accumulator> {
        let Block { config, parameters, kept, .. } = self.block;
        let tokens = self.own(&parameters.kept[at], self.item.sequence.batch);
        let word = |row, byte| tokens.word(config.element, self.strips[0].0.row + row, byte);
        let own_rows = |tile: &SharedTile| tile.rows(self.block.scored_row(), config.team.warp_rows());
        let left = kept.get(at).map_or(Left::Words(&word), |tile| Left::Shared(own_rows(tile).into()));
        let (result, right) = (zeros(config.team.strips, config.run), stage.streamed[at].rows(first, config.run));
        let multiply = || multiply_add(&result, left, Operand::from(right).transposed(), config.at_once);
        // The assembler would start a narrow run's many loads during dropout's long arithmetic, and spill.
        if config.pools() && config.features.dropout {
            apart(multiply)
        } else {
            multiply()
        }
        result
    }

    /// Works on the run of a step that starts at its column `first`. `take` gets the left operand of each of the
    /// sums, with that sum's index: P for dv, then dS for dq or dk.
    fn differentiate(
        &self,
        step: Step,
        stage: &Stage,
        has_offsets: Pred,
        first: I32,
        take: impl Fn(usize, &[Fragments]),
    ) {
        let Block { config, parameters, .. } = self.block;
        let (Config { element, run, features, .. }, problem) = (*config, &parameters.problem);
        let column = step.column + first;
        let patch = |strip: &Strip| Patch::new(self.side, self.item.sequence, step.head, [strip.row, column]);
        let of_columns = Terms::OfColumns { arrays: stage.terms.map(|array| array + first * 4), has_offsets };
        let rounded = |values: &Accumulator, change: &dyn Fn(Cell, F32) -> F32| {
            let fragments = Fragments::new(element, run);
            fragments.round_from(values, change);
            fragments
        };

        let scores = self.product(0, stage, first);
        let mut strips = Vec::new();
        for ((strip, terms), scores) in self.strips.iter().zip(&scores) {
            let (scoring, terms) =
                (Scoring::new(problem, features, &patch(strip), scores), terms.unwrap_or(of_columns));
            let edges = [strip.clear.miss(features, column, run), step.partly_masked];
            let known = (&terms, terms.has_offsets());
            let probabilities =
                Probabilities::new(problem, features, (&scoring, scores), known, edges, || patch(strip));
            strips.push((strip, terms, scores, probabilities));
        }
        if self.sums[1].is_some() {
            let each = strips.iter().map(|(.., scores, of)| rounded(scores, &|cell, value| of.if_kept(cell, value)));
            take(1, &each.collect::<Vec<_>>());
        }
        if self.sums[0].is_none() {
            return;
        }

        let mut lefts = Vec::new();
        for ((strip, terms, _, probabilities), gradients) in strips.iter().zip(self.product(1, stage, first)) {
            probabilities.differentiate(&gradients, &terms.each(RowTerms::DELTA, &gradients));
            config.bias_gradient.inspect(|kind| kind.write(&parameters.bias_gradient, &patch(strip), &gradients));
            lefts.push(rounded(&gradients, &|cell, gradient| probabilities.through_softcap(cell, gradient)));
        }
        take(0, &lefts);
    }

    /// Lays the warp's left operand of a sum where all warps can read it.
    fn exchange(&self, stage: &Stage, at: usize, first: I32, lefts: &[Fragments]) {
        let config = self.block.config;
        for (strip, left) in lefts.iter().enumerate() {
            let rows = stage.exchange.rows(self.block.scored_row() + strip * Accumulator::ROWS, Accumulator::ROWS);
            ampere::store(Operand::columns(rows, first + at * config.columns, config.run), left);
        }
    }

    fn add_to_dq(&self, step: Step, stage: &Stage) {
        let (Block { config, parameters, kept, .. }, sequence) = (self.block, &self.item.sequence);
        let [dims, queries] = config.piece();
        let across = config.columns / queries;
        for_range(warp::index(), config.dim / dims * across, config.team.warps, |piece| {
            let (first_dim, first_query) = (piece / across * dims, piece % across * queries);
            let sums = zeros(dims / Accumulator::ROWS, queries);
            let keys = Operand::columns(kept[0], first_dim, dims).transposed();
            multiply_add(&sums, Left::Shared(keys), Operand::columns(stage.exchange, first_query, queries), 0);
            // Transposed like this, the threads of each addition fill half a square: one line of the cache.
            let [own_dim, own_query] = Accumulator::origin();
            let query = step.column + first_query + own_query;
            let number = parameters.problem.geometry.row_number(sequence, step.head, query);
            let places = [number, number + 1i64].map(|number| {
                let row = parameters.query_sums.square_row(config.dim, number);
                row.index(first_dim / SQUARE, SQUARE_BYTES).index(own_dim, 4)
            });
            let add = |is_whole: bool| {
                for (Cell { column, .. }, _) in sums[0].cells().filter(|(cell, _)| cell.half == 0) {
                    when((sequence.queries.length - query).gt(column) | is_whole, || {
                        let place = places[column % 2].index(column / SQUARE * config.dim / SQUARE, SQUARE_BYTES);
                        for at in 0..2 * sums.len() {
                            place.index(at, SQUARE_BYTES).add_float(sums[at / 2].at(Cell { half: at % 2, column }));
                        }
                    });
                }
            };
            branch((step.column + config.columns).le(sequence.queries.length), || add(true), || add(false));
        });
    }

    fn finish(&self) {
        let Block { config, parameters, .. } = self.block;
        let factors = [parameters.problem.scoring.scale, parameters.problem.dropout.gain];
        let element = if config.scheme.splits { Float::Single } else { config.element };
        for ((sums, target), factor) in self.sums.iter().zip(&parameters.gradients).zip(factors) {
            let Some((first, sums)) = sums else { continue };
            let target = self.own(target, self.item.part * parameters.batch + self.item.sequence.batch);
            let ([row, across], summers) = (self.block.summed_place(), config.summers());
            for (strip, sums) in sums.iter().enumerate() {
                let (row, each) =
                    (self.item.row + row + strip * Accumulator::ROWS, if summers == 1 { sums.columns() } else { 16 });
                for column in (0..sums.columns()).step_by(each) {
                    let corner = [row, across * each + (first + column * summers)];
                    target.store(element, corner, &sums.part(column, each), [factor; 2]);
                }
            }
        }
    }
}
