//! Turns FP8 into floats, with its scales or, for a GEMM that applies those itself, without.

use undivided_ptx::launch::Kernel;
use undivided_ptx::{F32, Float, Target, parameters, warp};

use crate::kernels::helpers::{self, TensorArguments, with_task};
use crate::kernels::norm::row::{load, store};

/// Runs that a thread has in flight.
const UNROLL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub out: Float,
    /// Elements in a run. With more than one, rows consist of aligned runs, and each has one scale.
    pub width: usize,
    pub is_scaled: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        data: TensorArguments,
        scale: TensorArguments,
        /// From a row and a column to their scale's.
        shifts: [i32; 2],
        out: TensorArguments,
        extents: [i32; 4],
    }
}

impl Config {
    /// Of a row, that a warp takes.
    pub fn columns(&self) -> usize {
        UNROLL * warp::LANES * self.width
    }

    pub fn build(&self, target: Target) -> Kernel {
        helpers::build::<Arguments>("dequantize", target, |Parameters { data, scale, shifts, out, extents }, _| {
            with_task(warp::LANES, [extents[0], extents[1], extents[2], extents[3].div_ceil(self.columns())], |task| {
                let read = |run: usize| {
                    let column = task[3] * self.columns() + (warp::lane() + run * warp::LANES) * self.width;
                    let (index, exists) = ([task[0], task[1], task[2], column], column.lt(extents[3]));
                    let of_scale = [task[0], task[1], task[2].shift_right(shifts[0]), column.shift_right(shifts[1])];
                    let factor = self.is_scaled.then(|| F32::from_bits(scale.at(&of_scale).load_bits_if(exists, 4)));
                    let values = load(data.at(&index), Float::E4m3, self.width, exists, 0).into_iter();
                    (index, exists, values.map(|value| value * factor.unwrap_or(1.0.into())).collect::<Vec<_>>())
                };
                for (index, exists, values) in (0..UNROLL).map(read).collect::<Vec<_>>() {
                    store(out.at(&index), self.out, exists, &values);
                }
            });
        })
    }
}
