//! Validates lengths that lie on the GPU, as a pass's last launch. The other kernels only keep bad lengths from
//! touching stray memory. This one fills those sequences' results with NaN and records the fault. A warp takes one
//! sequence.

pub mod cache;
pub mod fault;
pub mod offsets;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{I32, Pred, Target, for_range, parameters, repeat_while, warp, when};

use self::cache::CacheArguments;
use self::fault::{FirstFault, Kind};
use super::helpers::{self, THREADS, TensorArguments};
use super::parts::geometry::{Batching, GeometryArguments, Sequence, Side, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub batching: Batching,
    pub cache: Option<cache::Config>,
}

parameters! {
    /// A result, as (batch, token, head, dim).
    pub struct ResultArguments => ResultParameters {
        tensor: TensorArguments,
        /// 0 if there is no such result.
        heads: i32,
        dim: i32,
        element_bytes: i32,
    }
}

parameters! {
    pub struct Arguments => Parameters {
        geometry: GeometryArguments,
        cache: CacheArguments,
        /// The warps that share a sequence's pages.
        shares: i32,
        of_queries: [ResultArguments; 3],
        of_keys: [ResultArguments; 2],
        record: Address,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        undivided_ptx::build::<Arguments>("check_lengths", target, THREADS, |parameters, _| {
            let geometry = &parameters.geometry;
            let [task, share] = helpers::task(warp::LANES, [geometry.sequences, parameters.shares]);
            // The previous kernel has already waited for whatever wrote the lengths, so they can be read before the
            // wait.
            let index = task.min(geometry.sequences - 1);
            let fault = match self.cache {
                Some(cache) => {
                    cache.check((&parameters.cache, geometry), self.batching, index, share, parameters.shares)
                }
                None => FirstFault::none(),
            };
            let sides: &[Side] = match (self.batching, self.cache) {
                (Batching::Packed, None) => &[Side::Queries, Side::Keys],
                (Batching::Packed, Some(_)) => &[Side::Queries],
                _ => &[],
            };
            let bad_sides: Vec<Pred> =
                sides.iter().map(|&side| parameters.check_offsets(side, index, &fault)).collect();
            if self.batching == Batching::Padded && self.cache.is_none() {
                parameters.check_range(index, &fault);
            }
            helpers::griddep_sync(target);
            when(fault.in_warp() & task.eq(index), || {
                fault.report(parameters.record);
                parameters.poison_sequence(self.batching, &geometry.sequence(self.batching, Side::Queries, index));
                for (&side, is_bad) in sides.iter().zip(bad_sides) {
                    when(is_bad & share.eq(0), || parameters.poison_around(side, index));
                }
            });
        })
    }
}

impl Parameters {
    /// A negative end is padding.
    fn check_range(&self, index: I32, fault: &FirstFault) {
        let ([start, end], keys) = ([0, 1].map(|table| self.geometry.length(table, index)), self.geometry.keys);
        fault.flag_if(end.gt(keys), Kind::RangeEnd, index, end, keys);
        fault.flag_if(end.ge(0) & !start.below(end + 1), Kind::RangeStart, index, start, end);
    }

    /// An offset, and whether it lies within the tokens.
    fn offset(&self, side: Side, at: I32) -> (I32, Pred) {
        let table = side.pick(0, 1);
        let offset = self.geometry.length(table, at);
        (offset, offset.below(self.geometry.tokens(side) + 1))
    }

    /// Returns whether the sequence's two offsets are bad.
    fn check_offsets(&self, side: Side, index: I32, fault: &FirstFault) -> Pred {
        let [(start, start_fits), (end, end_fits)] = [index, index + 1].map(|at| self.offset(side, at));
        let (kind, tokens) = (side.pick(Kind::QueryOffset, Kind::KeyOffset), self.geometry.tokens(side));
        let is_bad = !(start_fits & end_fits) | end.lt(start);
        fault.flag_if(is_bad, kind, start_fits.select(index + 1, index), start_fits.select(end, start), tokens);
        is_bad
    }

    /// Poisons the tokens between the valid offsets on either side of a bad sequence, and every sequence that overlaps
    /// them.
    fn poison_around(&self, side: Side, index: I32) {
        let (geometry, (start, start_fits)) = (&self.geometry, self.offset(side, index));
        // Of several bad sequences in a row, the first does this.
        when(start_fits | index.eq(0), || {
            let at = I32::variable(index + 1);
            repeat_while(|| at.lt(geometry.sequences) & !self.offset(side, at).1, || at.set(at + 1));
            let (end, end_fits) = self.offset(side, at);
            let (start, end) = (start_fits.select(start, 0), end_fits.select(end, geometry.tokens(side)));
            let (low, high) = (start.min(end), start.max(end));
            self.poison(side, 0.into(), Span { start: low, length: high - low });
            for_range(0, geometry.sequences, 1, |other| {
                let sequence = geometry.sequence(Batching::Packed, side, other);
                let span = sequence.span(side);
                let claims = span.start.max(low).lt((span.start + span.length).min(high));
                when(claims, || self.poison_sequence(Batching::Packed, &sequence));
            });
        });
    }

    fn poison_sequence(&self, batching: Batching, sequence: &Sequence) {
        let all_keys = Span { start: 0.into(), length: self.geometry.keys };
        self.poison(Side::Queries, sequence.batch, sequence.queries);
        self.poison(Side::Keys, sequence.batch, if batching == Batching::Packed { sequence.keys } else { all_keys });
    }

    fn poison(&self, side: Side, batch: I32, tokens: Span) {
        for result in side.pick(&self.of_queries[..], &self.of_keys) {
            for_range(0, result.heads, 1, |head| {
                for_range(tokens.start, tokens.start + tokens.length, 1, |token| {
                    for_range(warp::lane(), result.dim, warp::LANES, |column| {
                        // All ones is NaN in every float type.
                        let place = result.tensor.at(&[batch, token, head, column]);
                        place.store_bits((-1).into(), 2);
                        place.index(result.element_bytes - 2, 1).store_bits((-1).into(), 2);
                    });
                });
            });
        }
    }
}
