//! Cross-entropy of a chunk of logits, and the reduction of the rows' losses.
//!
//! A thread block takes a row. It reads it once for the maximum and the sum, keeping what fits in shared memory, and
//! then overwrites it with its gradient. Each thread touches only its own vectors, in global and in shared memory.
//!
//! Where a GEMM's epilogue has reduced the logits, a warp combines the [`Part`]s of a row instead.

use std::f32::consts::{LN_2, LOG2_E};

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    F32, Float, I32, Pointer, Pred, SharedMemory, SharedPointer, Target, branch, build, for_range, grid, parameters,
    warp, when,
};

use super::{THREADS, VECTOR_BYTES, griddep_sync, with_task};

/// Vectors that a thread has in flight.
const UNROLL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub threads: usize,
    /// Of the loop over a row, the trips whose vectors stay in shared memory. The others are read again from L2.
    pub kept_trips: usize,
    pub softcap: bool,
    pub smooths: bool,
    pub writes_gradient: bool,
}

parameters! {
    /// A vector with any stride.
    pub struct VectorArguments => VectorParameters {
        address: Address,
        /// In bytes.
        stride: i64,
    }
}

parameters! {
    pub struct TargetArguments => TargetParameters {
        /// Of int64.
        vector: VectorArguments,
        ignore_index: i64,
    }
}

parameters! {
    pub struct SoftcapArguments => SoftcapParameters {
        cap: f32,
        inverse: f32,
    }
}

parameters! {
    pub struct Arguments => Parameters {
        /// Each row's start. A row owns the memory up to the next multiple of 16 bytes.
        logits: VectorArguments,
        classes: i32,
        target: TargetArguments,
        losses: VectorArguments,
        /// Or null.
        weights: VectorArguments,
        gain: f32,
        softcap: SoftcapArguments,
        /// The target distribution is `confidence` at the target, plus `smoothing` at every class.
        confidence: f32,
        smoothing: f32,
    }
}

impl VectorParameters {
    fn at(&self, index: I32) -> Pointer {
        self.address.strided(&[index], &[self.stride])
    }
}

impl SoftcapParameters {
    /// A logit after the softcap, and the softcap's derivative.
    pub fn apply(&self, logit: F32) -> (F32, F32) {
        let tanh = (logit * self.inverse).precise_tanh();
        (tanh * self.cap, (-tanh).mul_add(tanh, 1.0))
    }
}

/// What the loss needs of some of a row's logits.
#[derive(Clone, Copy)]
pub struct Part {
    pub max: F32,
    /// Of their exponentials from `max`.
    pub sum: F32,
    /// Of the logits themselves, with label smoothing.
    pub total: F32,
    /// The target's logit, or 0 if it is not among them.
    pub own: F32,
}

impl From<[F32; 4]> for Part {
    fn from([max, sum, total, own]: [F32; 4]) -> Self {
        Self { max, sum, total, own }
    }
}

impl Part {
    pub const BYTES: usize = 16;

    /// Its `sum` from a larger maximum.
    fn sum_from(self, max: F32) -> F32 {
        self.sum * ((self.max - max) * LOG2_E).exp2()
    }
}

impl Parameters {
    /// A row's target, whether that is a class, and whether it is ignored.
    fn target_of(&self, row: I32) -> (I32, Pred, Pred) {
        let ([class, high], is_ignored) = self.target.of(row);
        (class, class.below(self.classes) & high.eq(0), is_ignored)
    }

    /// From all of a row's logits.
    fn store_loss(&self, row: I32, Part { max, sum, total, own }: Part, smooths: bool) {
        let ((_, is_class, is_ignored), loss) = (self.target_of(row), sum.log2().mul_add(LN_2, max - own));
        let loss = if smooths { loss + (own * self.classes.to_float() - total) * self.smoothing } else { loss };
        self.losses.at(row).store(is_ignored.select(0.0, is_class.select(loss, f32::NAN)));
    }
}

impl TargetParameters {
    /// A row's target as its low and high words, and whether it is ignored.
    pub fn of(&self, row: I32) -> ([I32; 2], Pred) {
        let (words, ignored) = (self.vector.at(row).load_vector::<I32, 2>(), self.ignore_index.halves());
        (words, words[0].eq(ignored[0]) & words[1].eq(ignored[1]))
    }
}

/// Combines a value of each of the block's `threads`, in a fixed order. All of them get the result.
fn over_block(value: F32, threads: usize, combine: fn(F32, F32) -> F32, shared: &mut SharedMemory) -> F32 {
    let (warps, of_warp) = (threads / warp::LANES, warp::reduce(value, warp::LANES, combine));
    let values = shared.take("the warps' values", 4 * warps, 4);
    when(warp::lane().eq(0), || (values + grid::thread() / warp::LANES * 4).store(of_warp));
    grid::sync_block();
    warp::reduce((values + warp::lane() % warps * 4).load(), warps, combine)
}

/// A thread block's row.
struct Row<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    start: Pointer,
    kept: SharedPointer,
}

/// One of a thread's vectors in one trip.
#[derive(Clone, Copy)]
struct Slot {
    global: Pointer,
    shared: SharedPointer,
    /// The classes from its first on, where the trip passes the row's end.
    left: Option<I32>,
}

impl Slot {
    fn has(self, element: usize) -> Pred {
        self.left.map_or(true.into(), |left| left.gt(element))
    }

    fn load(self) -> Vec<I32> {
        self.global.load_words_if(self.has(0), VECTOR_BYTES, 0)
    }
}

impl Config {
    /// What the block reads in one trip of its loop.
    pub fn trip_bytes(threads: usize) -> usize {
        threads * UNROLL * VECTOR_BYTES
    }

    pub fn build(&self, target: Target) -> Kernel {
        build::<Arguments>("cross_entropy", target, self.threads, |parameters, shared| {
            griddep_sync(target);
            let kept = shared.take("logits", self.kept_trips * Self::trip_bytes(self.threads), VECTOR_BYTES);
            let (index, Parameters { confidence, smoothing, .. }) = (grid::block(), *parameters);
            let row = Row { config: self, parameters, start: parameters.logits.at(index), kept };
            let (class, is_class, is_ignored) = parameters.target_of(index);
            let (is_first, place) = (grid::thread().eq(0), row.start.index(class, self.element.bytes()));
            let (own, own_slope) =
                row.capped(self.element.decode(place.load_bits_if(is_first & is_class, self.element.bytes())));

            let [max, sum, total] = row.summarize();
            let (part, max) = (Part { max, sum, total, own }, over_block(max, self.threads, F32::max, shared));
            let sum = over_block(part.sum_from(max), self.threads, |a, b| a + b, shared);
            let total = if self.smooths { over_block(total, self.threads, |a, b| a + b, shared) } else { total };
            when(is_first, || parameters.store_loss(index, Part { max, sum, total, own }, self.smooths));
            if !self.writes_gradient {
                return;
            }

            let weight = F32::variable(1.0);
            when(!parameters.weights.address.is_null(), || weight.set(parameters.weights.at(index).load::<F32>()));
            let weight = is_class.select(weight * parameters.gain, f32::NAN);
            let (factor, floor) = (weight / sum, -weight * smoothing);
            let gradient = |logit: F32| {
                let power = ((logit - max) * LOG2_E).exp2();
                if self.smooths { power.mul_add(factor, floor) } else { power * factor }
            };
            branch(
                is_ignored,
                || row.overwrite(|_| 0.0.into()),
                || {
                    row.overwrite(|raw| {
                        let (logit, slope) = row.capped(raw);
                        gradient(logit) * slope
                    })
                },
            );
            grid::sync_block();
            when(is_first & is_class & !is_ignored, || {
                place.store_float(self.element, (gradient(own) - weight * confidence) * own_slope);
            });
        })
    }
}

impl Row<'_> {
    fn capped(&self, logit: F32) -> (F32, F32) {
        if self.config.softcap { self.parameters.softcap.apply(logit) } else { (logit, 1.0.into()) }
    }

    fn values(&self, words: &[I32]) -> Vec<F32> {
        words.iter().flat_map(|&word| self.config.element.unpack(word)).collect()
    }

    /// Runs `body` on each trip's slots, and on whether shared memory keeps them.
    fn for_each_trip(&self, body: impl Fn([Slot; UNROLL], Pred)) {
        let (Config { element, threads, kept_trips, .. }, classes) = (*self.config, self.parameters.classes);
        let (width, step) = (VECTOR_BYTES / element.bytes(), Config::trip_bytes(threads) / element.bytes());
        for_range(0, classes, step, |first| {
            let own = first + grid::thread() * width;
            let (global, shared) = (self.start.index(own, element.bytes()), self.kept + own * element.bytes());
            let run = |is_ragged: bool| {
                let slot = |at: usize| Slot {
                    global: global.index(at * threads, VECTOR_BYTES),
                    shared: shared + at * threads * VECTOR_BYTES,
                    left: is_ragged.then(|| classes - own - at * threads * width),
                };
                let slots = std::array::from_fn(slot);
                body(slots, if kept_trips == 0 { false.into() } else { first.lt(kept_trips * step) });
            };
            branch((classes - first).ge(step), || run(false), || run(true));
        });
    }

    /// Of this thread's logits: the largest, the sum of their exponentials from that, and with smoothing their own sum.
    fn summarize(&self) -> [F32; 3] {
        // The maximum is never −∞, so that a thread whose logits all are has a sum of 0.
        let [largest, sum, total] = [f32::MIN, 0.0, 0.0].map(F32::variable);
        self.for_each_trip(|slots, is_kept| {
            let loaded = slots.map(|slot| (slot, slot.load()));
            when(is_kept, || loaded.iter().for_each(|(slot, words)| slot.shared.store_vector(words)));
            for (slot, words) in loaded {
                let capped: Vec<_> = self.values(&words).into_iter().map(|raw| self.capped(raw).0).collect();
                let or =
                    |outside: f32| capped.iter().enumerate().map(move |(at, &it)| slot.has(at).select(it, outside));
                let logits: Vec<F32> = or(f32::NEG_INFINITY).collect();
                let max = logits.iter().fold(largest.now(), |max, &logit| max.max(logit));
                let power = |logit: F32| ((logit - max) * LOG2_E).exp2();
                let powers = logits.into_iter().map(power).reduce(|a, b| a + b).expect("a vector has elements");
                sum.set(sum.mul_add(power(largest), powers));
                largest.set(max);
                if self.config.smooths {
                    total.set(or(0.0).fold(total, |total, logit| total + logit));
                }
            }
        });
        [largest, sum, total]
    }

    /// Replaces each logit by `change` of it.
    fn overwrite(&self, change: impl Fn(F32) -> F32) {
        self.for_each_trip(|slots, is_kept| {
            let store = |loaded: [Vec<I32>; UNROLL]| {
                for (slot, words) in slots.into_iter().zip(loaded) {
                    let values: Vec<_> = self.values(&words).into_iter().map(&change).collect();
                    when(slot.has(0), || slot.global.store_floats(self.config.element, &values));
                }
            };
            let from_shared = |slot: Slot| slot.shared.load_vector::<I32, 4>().to_vec();
            branch(is_kept, || store(slots.map(from_shared)), || store(slots.map(Slot::load)));
        });
    }
}

parameters! {
    pub struct CombineArguments => CombineParameters {
        /// Each row of its logits starts with so many `parts`.
        loss: Arguments,
        rows: i32,
        parts: i32,
    }
}

pub fn build_combine(smooths: bool, target: Target) -> Kernel {
    super::build::<CombineArguments>("cross_entropy_combine", target, |CombineParameters { loss, rows, parts }, _| {
        with_task(warp::LANES, [*rows], |[row]| {
            let all @ Part { max, sum, total, own } = Part::from([f32::MIN, 0.0, 0.0, 0.0].map(F32::variable));
            for_range(warp::lane(), *parts, warp::LANES, |at| {
                let part = Part::from(loss.logits.at(row).index(at, Part::BYTES).load_vector());
                let larger = max.max(part.max);
                sum.set(all.sum_from(larger) + part.sum_from(larger));
                max.set(larger);
                total.set(total + part.total);
                own.set(own + part.own);
            });
            let max = warp::reduce(max, warp::LANES, F32::max);
            let [sum, total, own] = [all.sum_from(max), total, own].map(warp::sum);
            when(warp::lane().eq(0), || loss.store_loss(row, Part { max, sum, total, own }, smooths));
        });
    })
}

parameters! {
    pub struct ReduceArguments => ReduceParameters {
        target: TargetArguments,
        /// Or null, for the factor alone.
        losses: VectorArguments,
        rows: i32,
        factor: f32,
        /// Whether to divide by the count of rows that are not ignored.
        divides: i32,
        out: Address,
    }
}

/// One thread block sums the losses and counts the rows. The result has the type `element`.
pub fn build_reduce(element: Float, target: Target) -> Kernel {
    super::build::<ReduceArguments>("cross_entropy_reduce", target, |parameters, shared| {
        let ([sum, count], has_losses) = ([0.0; 2].map(F32::variable), !parameters.losses.address.is_null());
        for_range(grid::thread(), parameters.rows, THREADS * UNROLL, |first| {
            let rows = (0..UNROLL).map(|further| first + further * THREADS).map(|row| (row, row.lt(parameters.rows)));
            let load = |(row, exists): (I32, Pred)| {
                let is_ignored = parameters.target.of(exists.select(row, first)).1;
                (parameters.losses.at(row).load_bits_if(exists & has_losses, 4), exists & !is_ignored)
            };
            let loaded: Vec<_> = rows.map(load).collect();
            sum.set(sum + loaded.iter().fold(F32::from(0.0), |sum, &(bits, _)| sum + F32::from_bits(bits)));
            count.set(loaded.iter().fold(count, |count, (_, counts)| count + counts.select::<f32>(1.0, 0.0)));
        });
        let [sum, count] = [sum, count].map(|value| over_block(value, THREADS, |a, b| a + b, shared));
        let value = has_losses.select(sum, 1.0) * parameters.factor;
        let mean = (count.eq(0.0) & !has_losses).select(0.0, value / count);
        when(grid::thread().eq(0), || {
            parameters.out.store_float(element, parameters.divides.ne(0).select(mean, value))
        });
    })
}
