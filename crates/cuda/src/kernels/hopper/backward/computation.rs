//! What a computing warp does: the steps of an item, and the storing of its gradients.

use undivided_ptx::hopper::{self, OperandA, Stage, wgmma, wgmma_accumulate, wgmma_batch, wgmma_wait};
use undivided_ptx::{Accumulator, F32, Fragments, I32, SharedTile, for_range, keep_alive, warp, when};

use super::query_sums::{Adders, Exchange};
use super::relay::Relay;
use super::{Block, Parameters};
use crate::kernels::helpers::preprocess::Preprocess;
use crate::kernels::hopper::roles::Warp;
use crate::kernels::parts::geometry::{ScoreCoords, Side};
use crate::kernels::parts::masking::ClearColumns;
use crate::kernels::parts::probabilities::{Gradients, Probabilities, Terms};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::two_level::TwoLevel;

/// The registers of a computing warp.
pub struct Consumer<'a> {
    block: &'a Block<'a>,
    consumer: Warp,
    gradients: Gradients,
    iteration: I32,
    /// The first column and the head of the step before.
    previous: [I32; 2],
    /// dq or dk, and dv.
    sums: [Option<Accumulator>; 2],
}

/// What stays the same through an item's steps.
struct Rows {
    iteration: I32,
    kept: [SharedTile; 2],
    /// The warp's rows of those that are held in registers.
    held: Vec<Fragments>,
    clear: ClearColumns,
    /// The steps before this item.
    first_iteration: I32,
    /// Of the thread's two rows, if they are queries.
    terms: Option<[Preprocess; 2]>,
}

/// One block of columns.
struct Step<'a> {
    rows: &'a Rows,
    stage: Stage,
    /// The [words](super::Note::words) of its note.
    words: [I32; 4],
    /// A term of that kind for each score.
    terms: &'a dyn Fn(usize) -> Vec<F32>,
}

impl<'a> Consumer<'a> {
    pub fn new(block: &'a Block<'a>, consumer: Warp, gradients: Gradients) -> Self {
        let sums = [0, 1].map(|at| gradients.wanted()[at].then(|| Accumulator::new(block.kept[at].shape.columns)));
        Self { block, consumer, gradients, iteration: I32::variable(0), previous: [0; 2].map(I32::variable), sums }
    }

    pub fn run(&self) {
        let Block { config, parameters, exchange, .. } = self.block;
        self.block.work_queue.each(|iteration, work| {
            let (side, warp_row) = (config.side, work.row + self.consumer.row());
            let clear = ClearColumns::unset();
            clear.set(&parameters.problem.geometry.band(config.features.bounds, side, &work.sequence), warp_row);
            let own_rows = ScoreCoords::new(side, work.sequence, work.head, warp_row, 0.into()).rows();
            let terms =
                (side == Side::Queries).then(|| own_rows.map(|row| self.block.preprocess(work, work.head, row)));
            self.sums.iter().flatten().for_each(Accumulator::clear);
            let stage = self.block.rows.stage(iteration, self.consumer.group);
            stage.wait_full();
            let kept = self.block.kept.map(|transfer| transfer.tile(&stage));
            let held = kept[..config.held_tiles].iter().map(|&tile| self.hold(tile)).collect();
            let rows = Rows { iteration, kept, held, clear, first_iteration: self.iteration.now(), terms };
            let accumulators = self.sums.iter().flatten().map(|sums| (sums, None));
            let two_level = TwoLevel::new(config.features.flush_interval, config.columns, accumulators);
            two_level.start_tile();
            for_range(0, work.steps, 1, |_| {
                self.step(&rows);
                two_level.step();
            });
            for (&tile, held) in kept.iter().zip(&rows.held) {
                // Without a use after the loop, ptxas 13.0 may give their registers to another product in it.
                keep_alive(|| self.consumer.rows_of(tile).store(held));
            }
            if let Some(exchange) = exchange {
                when(work.steps.gt(0), || {
                    self.settle_previous(&rows);
                    exchange.await_settled(self.iteration - 1);
                });
            }
            two_level.finish_tile();
            self.finish(iteration);
        });
        self.own_exchange().inspect(|exchange| exchange.close());
    }

    fn hold(&self, tile: SharedTile) -> Fragments {
        let held = Fragments::new(tile.shape.element, tile.shape.columns);
        self.consumer.rows_of(tile).load_into(&held);
        held
    }

    /// The exchange, if this warp is one of its adders.
    fn own_exchange(&self) -> Option<Exchange> {
        self.block.exchange.filter(|_| self.block.config.adders == Some(Adders::Workers))
    }

    /// Adds this warp's part of the last step's dq, if it has one.
    fn settle_previous(&self, rows: &Rows) {
        if let Some(exchange) = self.own_exchange() {
            let to = self.block.destination(&self.block.work_queue.read(rows.iteration).sequence, self.previous);
            exchange.settle(self.iteration - 1, self.consumer, self.block.all_keys(rows.iteration), to);
        }
    }

    /// The relay, if this warp is of the pair's group that finds `role`.
    fn relay_of(&self, role: Gradients) -> Option<Relay> {
        self.block.relay.filter(|_| self.gradients == role)
    }

    fn step(&self, rows: &Rows) {
        let Block { config, parameters, streamed, exchange, relay, .. } = self.block;
        let (stage, scores) = (self.block.columns.stage(self.iteration), Accumulator::new(config.columns));
        let [sender, receiver] = [Gradients::Values, Gradients::Keys].map(|role| self.relay_of(role));
        stage.wait_full();

        // A load from shared memory queues behind the products, so it pays to go first where registers allow.
        let note = self.block.note(&stage);
        let arrays = std::array::from_fn(|kind| note.term(kind, 0.into()));
        let terms = rows.terms.map_or(Terms::OfColumns { arrays, has_offsets: false.into() }, Terms::OfRows);
        let words = (exchange.is_some() || relay.is_some()).then(|| note.words());
        let own_kind = if sender.is_some() { Preprocess::SHIFT } else { Preprocess::DELTA };
        let loaded = relay.map(|_| terms.each(own_kind, &scores));
        let terms = |kind| loaded.clone().filter(|_| kind == own_kind).unwrap_or_else(|| terms.each(kind, &scores));

        let product = |at: usize, result: &Accumulator| {
            let left = rows.held.get(at).map_or(rows.kept[at].into(), OperandA::from);
            wgmma_batch(|| wgmma(result, left, streamed[at].tile(&stage).transposed()));
        };
        if receiver.is_none() {
            product(0, &scores);
        }
        let gradients =
            self.sums[0].as_ref().map(|_| Accumulator::new(config.columns)).inspect(|result| product(1, result));
        let step = Step { rows, stage, words: words.unwrap_or_else(|| note.words()), terms: &terms };

        let probabilities = match receiver {
            Some(relay) => Probabilities::from_values(
                &parameters.problem,
                config.features,
                &relay.receive(self.iteration),
                &scores,
            ),
            None => self.find_probabilities(&step, &scores),
        };
        sender.inspect(|relay| relay.send(self.iteration, &probabilities.to_values()));
        self.start_sums(&step, (&probabilities, &scores), gradients);
        receiver.inspect(|relay| relay.release(self.iteration));
        wgmma_wait(0);
        warp::sync();
        stage.release();
        if self.own_exchange().is_some() {
            when(self.iteration.ne(rows.first_iteration), || self.settle_previous(rows));
            self.previous.iter().zip(step.words).for_each(|(variable, value)| variable.set(value));
        }
        self.iteration.set(self.iteration + 1);
    }

    fn coords(&self, step: &Step) -> ScoreCoords {
        let (work, [column, head, ..]) = (self.block.work_queue.read(step.rows.iteration), step.words);
        ScoreCoords::new(self.block.config.side, work.sequence, head, work.row + self.consumer.row(), column)
    }

    /// Waits for `scores`, and turns them into probabilities.
    fn find_probabilities<'s>(&'s self, step: &Step, scores: &'s Accumulator) -> Probabilities<'s> {
        let (problem, features) = (&self.block.parameters.problem, self.block.config.features);
        let (rows, [column, _, partly_masked, has_offsets]) = (step.rows, step.words);
        let has_offsets =
            rows.terms.map_or_else(|| warp::uniform(has_offsets).ne(0), |own| Terms::OfRows(own).has_offsets());
        let edges = [
            rows.clear.miss(features, warp::uniform(column), scores.columns()),
            warp::uniform(partly_masked).ne(0) & features.mask.is_some(),
        ];
        let scoring = Scoring::new(problem, features, &self.coords(step), scores);
        wgmma_wait(usize::from(self.sums[0].is_some()));
        Probabilities::from_terms(problem, features, (&scoring, scores), (step.terms, has_offsets), edges, || {
            self.coords(step)
        })
    }

    /// Starts the products that add to this warp's sums. `gradients` will hold dO·v.
    fn start_sums(
        &self,
        step: &Step,
        (probabilities, scores): (&Probabilities, &Accumulator),
        gradients: Option<Accumulator>,
    ) {
        let Block { config, parameters, streamed, exchange, .. } = self.block;
        let add_to = |at: usize, sum: &Accumulator, left: &Fragments| {
            wgmma_batch(|| wgmma_accumulate(sum, left, streamed[at].tile(&step.stage)));
        };
        let weights =
            || Fragments::rounded(config.element, scores, |cell, probability| probabilities.if_kept(cell, probability));
        // Beside the sums of dq, it is faster to start dv only with dk.
        let [early, late] =
            [false, true].map(|is_late| self.sums[1].as_ref().filter(|_| is_late == exchange.is_some()));
        early.inspect(|sum| add_to(1, sum, &weights()));
        let (Some(sum), Some(gradients)) = (&self.sums[0], gradients) else { return };

        // Warps that add up dq have no registers for the deltas while they wait.
        let deltas = self.own_exchange().is_none().then(|| (step.terms)(Preprocess::DELTA));
        wgmma_wait(usize::from(early.is_some()));
        probabilities.differentiate(&gradients, &deltas.unwrap_or_else(|| (step.terms)(Preprocess::DELTA)));
        config.bias_gradient.inspect(|kind| kind.write(&parameters.bias_gradient, &self.coords(step), &gradients));
        let rounded = Fragments::rounded(config.element, &gradients, |cell, gradient| {
            probabilities.through_softcap(cell, gradient)
        });
        let put = |exchange: &Exchange| exchange.put(self.iteration, self.consumer, &rounded);
        exchange.filter(|_| config.shares_first).inspect(put);
        late.inspect(|sum| add_to(1, sum, &weights()));
        exchange.filter(|_| !config.shares_first).inspect(put);
        add_to(0, sum, &rounded);
        exchange.inspect(|exchange| exchange.commit(self.iteration));
    }

    fn finish(&self, iteration: I32) {
        let Block { config, parameters, rows, gradients, relay, .. } = self.block;
        let factors = [parameters.problem.scoring.scale, parameters.problem.dropout.gain];
        // Each of a pair puts its gradient where the other's kept tile lies.
        relay.inspect(|relay| relay.meet());
        for (at, sum) in self.sums.iter().enumerate() {
            match sum {
                Some(sum) if config.scheme.splits => self.store_part(iteration, at, sum, factors[at]),
                Some(sum) => self.consumer.store_rows(
                    gradients[at].tile(&rows.stage(iteration, self.consumer.group)),
                    sum,
                    [factors[at]; 2],
                ),
                None => {}
            }
        }
        if let Some(relay) = relay {
            hopper::fence_proxy_async();
            relay.meet();
        }
        // One of a pair speaks for both.
        if self.gradients != Gradients::Keys {
            rows.finish(iteration, self.consumer);
        }
    }

    fn store_part(&self, iteration: I32, at: usize, sum: &Accumulator, factor: F32) {
        let (work, side) = (self.block.work_queue.read(iteration), self.block.config.side);
        let Parameters { partial_sums, partial_strides: strides, .. } = self.block.parameters;
        let coords = ScoreCoords::new(side, work.sequence, work.head, work.row + self.consumer.row(), 0.into());
        let span = work.sequence.span(side);
        for (half, row) in coords.rows().into_iter().enumerate() {
            let indices = [work.part, work.sequence.batch, span.start + row].map(I32::widen);
            let number = (0..3)
                .fold(side.pick(work.head, work.kv_head).widen(), |sum, axis| sum + indices[axis] * strides[axis]);
            let place = (partial_sums[at] + number * (4 * sum.columns() as i64)).index(coords.column, 4);
            when(row.lt(span.length), || {
                let values: Vec<F32> = sum.row(half).map(|value| value * factor).collect();
                values.chunks(2).enumerate().for_each(|(pair, values)| place.index(pair, 32).store_vector(values));
            });
        }
    }
}
