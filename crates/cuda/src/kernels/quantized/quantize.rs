//! Quantizes a tile of 128 × 128 in each thread block, into one or two results with different blocks.
//!
//! A thread holds 8 × 8 elements, so it can store 8 bytes along either axis, and a transposed result needs no exchange.
//! A warp has 4 × 8 threads, whose stores then fill whole sectors both ways.
//!
//! A block that spans several tiles takes two launches: the first finds its maximum with atomics.

use std::array::from_fn;

use undivided_core::quantized::BLOCK;
use undivided_ptx::launch::Kernel;
use undivided_ptx::{
    F32, Float, I32, Pred, SharedMemory, Target, e4m3, grid, min_blocks_per_sm, parameters, warp, when,
};

use super::{Divisor, largest};
use crate::kernels::helpers::{self, THREADS, TensorArguments, TensorParameters, task};
use crate::kernels::norm::row::load;

/// The rows and the columns of a thread.
pub const SIDE: usize = 8;
/// Along each axis.
const WARP_LANES: [usize; 2] = [4, 8];
const WARPS: [usize; 2] = [4, 2];

/// Where a block's largest magnitude comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Maxima {
    /// The block lies within the tile.
    Own,
    /// This launch only raises the maxima in scratch.
    Raised,
    /// An earlier launch has.
    Loaded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Output {
    /// The axis along which each index has a scale of its own.
    pub scaled_axis: Option<usize>,
    pub maxima: Maxima,
    /// The axis along which the data consists of aligned runs of [`SIDE`].
    pub dense_axis: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub x: Float,
    /// Whether the rows of `x` consist of aligned runs of [`SIDE`].
    pub is_dense: bool,
    pub outputs: [Option<Output>; 2],
}

parameters! {
    pub struct OutputArguments => OutputParameters {
        data: TensorArguments,
        scale: TensorArguments,
        /// Like the scale, and zero before they are raised.
        maxima: TensorArguments,
    }
}

parameters! {
    pub struct Arguments => Parameters {
        x: TensorArguments,
        outputs: [OutputArguments; 2],
        /// The two leading axes, and the tiles along the last two.
        tasks: [i32; 4],
        /// Of the last two axes.
        extents: [i32; 2],
    }
}

/// A thread's place and elements.
struct Thread {
    tile: [I32; 4],
    /// Along each axis: its warp, its lane, its first element, and the elements from there on.
    warp: [I32; 2],
    lane: [I32; 2],
    first: [I32; 2],
    left: [I32; 2],
    values: [[F32; SIDE]; SIDE],
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        helpers::build::<Arguments>("quantize", target, |parameters, shared| {
            // Single elements need more registers for their addresses.
            let is_wide = self.is_dense && self.outputs.iter().flatten().all(|it| it.dense_axis.is_some());
            min_blocks_per_sm(if is_wide { 2 } else { 1 });
            let thread = self.load(parameters);
            let outputs = self.outputs.iter().zip(&parameters.outputs);
            let outputs: Vec<_> = outputs.filter_map(|(output, tensors)| Some(((*output)?, tensors))).collect();
            let maxima: Vec<_> =
                outputs.iter().map(|&(output, tensors)| thread.maxima(output, tensors, shared)).collect();
            grid::sync_block();
            for ((output, tensors), maxima) in outputs.into_iter().zip(maxima) {
                thread.finish(output, tensors, &maxima());
            }
        })
    }

    fn load(&self, Parameters { x, tasks, extents, .. }: &Parameters) -> Thread {
        let tile = task(THREADS, *tasks);
        let warp: [I32; 2] = (grid::thread() / warp::LANES).div_rem(WARPS[1]).into();
        let lane: [I32; 2] = warp::lane().div_rem(WARP_LANES[1]).into();
        let first = from_fn(|axis| tile[2 + axis] * BLOCK + (warp[axis] * WARP_LANES[axis] + lane[axis]) * SIDE);
        let (start, left) = (x.at(&[tile[0], tile[1], first[0], first[1]]), from_fn(|at| extents[at] - first[at]));
        let values = from_fn(|row| {
            let (start, width) = (start + x.strides[2] * row as i64, if self.is_dense { SIDE } else { 1 });
            let run =
                |column: usize| load(start + x.strides[3] * column as i64, self.x, width, has(left, [row, column]), 0);
            let values: Vec<_> = (0..SIDE).step_by(width).flat_map(run).collect();
            from_fn(|column| values[column])
        });
        Thread { tile, warp, lane, first, left, values }
    }
}

fn has(left: [I32; 2], [row, column]: [usize; 2]) -> Pred {
    left[0].gt(row) & left[1].gt(column)
}

/// The row and the column of an element, from its places `along` an axis and `across` it.
fn place(axis: usize, along: usize, across: usize) -> [usize; 2] {
    if axis == 0 { [along, across] } else { [across, along] }
}

impl Thread {
    /// The `at`th of this thread's scales or maxima, and whether it exists.
    fn of_block(&self, output: Output, tensor: &TensorParameters, at: usize) -> (undivided_ptx::Pointer, Pred) {
        let (mut index, mut exists) = (self.tile, true.into());
        if let Some(axis) = output.scaled_axis {
            (index[2 + axis], exists) = (self.first[axis] + at, self.left[axis].gt(at));
        }
        (tensor.at(&index), exists)
    }

    /// Starts to find the maxima of its blocks. The result gives them, after the block's barrier.
    fn maxima(
        &self,
        output: Output,
        tensors: &OutputParameters,
        shared: &mut SharedMemory,
    ) -> Box<dyn Fn() -> Vec<F32>> {
        let count = if output.scaled_axis.is_some() { SIDE } else { 1 };
        if output.maxima == Maxima::Loaded {
            let places = (0..count).map(|at| self.of_block(output, &tensors.maxima, at));
            let maxima: Vec<_> = places.map(|(place, exists)| F32::from_bits(place.load_bits_if(exists, 4))).collect();
            return Box::new(move || maxima.clone());
        }
        let reduced = [0, 1].map(|axis| output.scaled_axis != Some(axis));
        let of_warp = |at: usize| {
            let line = |axis| {
                (0..SIDE).map(move |across| place(axis, at, across)).map(|[row, column]| self.values[row][column])
            };
            let own = output.scaled_axis.map_or_else(|| largest(self.values.concat()), |axis| largest(line(axis)));
            let distances = (0..5).map(|bit| 1usize << bit).filter(|&it| reduced[usize::from(it < WARP_LANES[1])]);
            distances.fold(own, |most, distance| most.max(warp::shuffle(most, warp::lane() ^ distance)))
        };
        // A row of the table for each warp that shares a block.
        let (rows, row, column) = match output.scaled_axis {
            Some(axis) => (WARPS[1 - axis], self.warp[1 - axis], self.first[axis] % BLOCK),
            None => (WARPS[0] * WARPS[1], grid::thread() / warp::LANES, 0.into()),
        };
        let row_bytes = if count == 1 { 4 } else { 4 * BLOCK };
        let table = shared.take("maxima", rows * row_bytes, 16) + column * 4;
        let maxima: Vec<_> = (0..count).map(of_warp).collect();
        when(self.leads(output, self.lane), || {
            maxima.iter().enumerate().for_each(|(at, &most)| (table + row * row_bytes + 4 * at).store(most));
        });
        Box::new(move || {
            let of_block = |at: usize| (0..rows).map(move |row| (table + (row * row_bytes + 4 * at)).load::<F32>());
            (0..count).map(|at| of_block(at).fold(0.0.into(), F32::max)).collect()
        })
    }

    /// Whether this is the first of the lanes or of the warps that share its blocks.
    fn leads(&self, output: Output, places: [I32; 2]) -> Pred {
        output.scaled_axis.map_or_else(|| places[0] | places[1], |axis| places[1 - axis]).eq(0)
    }

    fn finish(&self, output: Output, tensors: &OutputParameters, maxima: &[F32]) {
        let leads = self.leads(output, self.lane) & self.leads(output, self.warp);
        if output.maxima == Maxima::Raised {
            for (at, most) in maxima.iter().enumerate() {
                let (place, exists) = self.of_block(output, &tensors.maxima, at);
                place.raise_if(leads & exists, most.to_bits());
            }
            return;
        }
        let divisors: Vec<_> = maxima.iter().map(|&most| Divisor::for_block(most)).collect();
        // Of the tiles that share a scale, the first stores it.
        let is_first = |axis: usize| self.tile[axis].eq(0) | !tensors.scale.strides[axis].eq(0i64);
        when(leads & is_first(2) & is_first(3), || {
            for (at, divisor) in divisors.iter().enumerate() {
                let (place, exists) = self.of_block(output, &tensors.scale, at);
                place.store_bits_if(exists, divisor.scale.to_bits(), 4);
            }
        });
        let quotient = |at: [usize; 2]| {
            divisors[output.scaled_axis.map_or(0, |axis| at[axis])].quotient(self.values[at[0]][at[1]])
        };
        let (data, axis) = (&tensors.data, output.dense_axis.unwrap_or(1));
        let start = data.at(&[self.tile[0], self.tile[1], self.first[0], self.first[1]]);
        for across in 0..SIDE {
            let (start, line) =
                (start + data.strides[3 - axis] * across as i64, from_fn(|along| place(axis, along, across)));
            let values: [F32; SIDE] = line.map(quotient);
            if output.dense_axis.is_some() {
                when(has(self.left, line[0]), || start.store_floats(Float::E4m3, &values));
                continue;
            }
            for (along, value) in values.into_iter().enumerate() {
                let place = start + data.strides[3] * along as i64;
                place.store_bits_if(has(self.left, line[along]), e4m3::encode(value), 1);
            }
        }
    }
}
