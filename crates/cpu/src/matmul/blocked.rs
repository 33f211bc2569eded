//! The GEMM for many rows. A slice of `b` is packed to stay in L2, and the rows of `a` pass by it, a panel at a time.

use undivided_core::Result;

use super::pack::{self, lies_transposed};
use super::source::terms;
use super::tuning::{TRANSPOSED_ROWS, Tiling};
use super::{Epilogue, Operands, Tasks};
use crate::memory::Matrix;
use crate::simd::convert::Stored;
use crate::simd::microkernel::{DEPTH, Panel, ROW_STRIDE, ROWS};
use crate::simd::prefetch::CACHE_LINE;
use crate::simd::{Simd, vectorized};
use crate::tile::Tile;

struct Worker<'a, S: Simd> {
    /// A group of panels.
    left: Tile<S>,
    right: Tile<S>,
    /// Of the whole block, between one slice of K and the next.
    accs: Tile<S>,
    /// Of one panel, after the last slice.
    finished: Tile<S>,
    /// The lines that the next group touches.
    ahead: Vec<usize>,
    epilogue: &'a mut Epilogue<S>,
}

pub fn work<S: Simd, T: Stored>(simd: S, tiling: &Tiling, tasks: Tasks, epilogue: &mut Epilogue<S>) -> Result<()> {
    let tile = |rows, columns| Tile::new(simd, rows, columns).map(|tile| tile.with_shape(rows, columns));
    let [rows, columns] =
        [tiling.size[0].next_multiple_of(ROWS), tiling.size[1].next_multiple_of(S::TILE_WIDTH * S::LANES)];
    let lanes = tiling.depth.div_ceil(terms::<S>());
    let mut worker = Worker {
        left: Tile::new(simd, TRANSPOSED_ROWS, ROW_STRIDE)?,
        right: tile(lanes.min(DEPTH), columns)?,
        accs: tile(if lanes > DEPTH { rows } else { 0 }, columns)?,
        finished: tile(ROWS, columns)?,
        ahead: Vec::new(),
        epilogue,
    };
    for task in tasks {
        // Equal slices, so that none is too shallow to pay for its pass over the accumulators.
        let slices = lanes.div_ceil(DEPTH).max(1);
        let depth = lanes.div_ceil(slices).next_multiple_of(S::LANES) * terms::<S>();
        for slice in (0..slices).take_while(|_| tasks.queue.is_running()) {
            let a = task.a.part([0, slice * depth], [usize::MAX, depth]);
            let b = task.b.part([slice * depth, 0], [depth, usize::MAX]);
            worker.add_slice::<T>(&Operands { a, b, ..task }, slice == 0, slice + 1 == slices);
        }
    }
    Ok(())
}

impl<S: Simd> Worker<'_, S> {
    fn add_slice<T: Stored>(&mut self, slice: &Operands, is_first: bool, is_last: bool) {
        let (simd, [rows, columns], width) = (self.left.simd, slice.out.size(), self.finished.width());
        let (vectors, strip_length) =
            (columns.div_ceil(S::LANES), slice.b.size()[0].div_ceil(terms::<S>()) * S::TILE_WIDTH);
        let group = if lies_transposed(slice.a) { TRANSPOSED_ROWS } else { ROWS };
        let strips = vectors.div_ceil(S::TILE_WIDTH);
        pack::right::<S, T>(simd, slice.b, self.right.vectors_mut());
        for start in (0..rows).step_by(group) {
            let height = group.min(rows - start);
            self.left.reshape(height.next_multiple_of(2), ROW_STRIDE);
            pack::left::<S, T>(simd, slice.a.part([start, 0], [height, usize::MAX]), self.left.vectors_mut());
            self.list_lines(slice, start + group, group, is_last);
            let mut ahead = self.ahead.chunks(self.ahead.len().div_ceil(height.div_ceil(ROWS) * strips).max(1));
            for (row, left) in (start..).step_by(ROWS).zip(self.left.floats().chunks(ROWS * ROW_STRIDE)) {
                if is_last && !is_first {
                    let (to, from) = (self.finished.vectors_mut(), &self.accs.vectors()[row * width..][..ROWS * width]);
                    vectorized!(simd, { to.copy_from_slice(from) });
                }
                let out =
                    if is_last { self.finished.vectors_mut() } else { &mut self.accs.vectors_mut()[row * width..] };
                for strip in 0..strips {
                    let (right, first) =
                        (&self.right.vectors()[strip * strip_length..][..strip_length], strip * S::TILE_WIDTH);
                    let panel = Panel { simd, left, right, ahead: ahead.next().unwrap_or_default() };
                    panel.multiply(vectors - first, &mut out[first..], width, is_first);
                }
                if is_last {
                    self.epilogue.finish(&mut self.finished, &slice.block([row, 0], [ROWS, columns]));
                }
            }
        }
    }

    /// Of the group whose first row is `start`: its part of `a`, its accumulators and its output.
    fn list_lines(&mut self, slice: &Operands, start: usize, group: usize, is_last: bool) {
        self.ahead.clear();
        let mut list = |matrix: Matrix| {
            let part = matrix.part([start, 0], [group, usize::MAX]);
            let part = if lies_transposed(matrix) { part.transposed() } else { part };
            (0..part.size()[0]).for_each(|row| self.ahead.extend(part.lines(row).map(|line| line * CACHE_LINE)));
        };
        list(slice.a);
        if is_last {
            list(slice.out);
        }
        let width = self.accs.width();
        let accs = self.accs.vectors().get(start * width..).unwrap_or_default();
        let accs = accs[..accs.len().min(group * width)].as_ptr_range();
        self.ahead.extend((accs.start.addr()..accs.end.addr()).step_by(CACHE_LINE));
    }
}
