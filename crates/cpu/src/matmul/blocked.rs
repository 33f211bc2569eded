//! The GEMM for many rows. A slice of `b` is packed to stay in L2, and the rows of `a` pass by it, a panel at a time.

use undivided_core::Result;

use super::microkernel::{Accumulators, Microkernel};
use super::tuning::Tiling;
use super::{Epilogue, Operands, Tasks};
use crate::memory::Matrix;
use crate::pack::lies_transposed;
use crate::simd::convert::Stored;
use crate::simd::prefetch::CACHE_LINE;
use crate::simd::{Simd, vectorized};
use crate::source::terms;
use crate::tile::Tile;

struct Worker<'a, S: Simd> {
    kernel: Microkernel<S>,
    /// The rows that are packed together from an `a` that lies transposed.
    transposed_rows: usize,
    /// A group of panels, and a slice of `b`. Each is one packed row.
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
    let (kernel, blocking) = (Microkernel { simd }, tiling.blocking);
    let tile = |rows, columns| Tile::new(simd, rows, columns).map(|tile| tile.with_shape(rows, columns));
    let rows = tiling.size[0].next_multiple_of(kernel.panel_rows());
    let columns = tiling.size[1].next_multiple_of(kernel.strip_vectors() * S::LANES);
    let lanes = kernel.lanes(tiling.depth);
    let slice_lanes = lanes.min(blocking.slice_lanes);
    let mut worker = Worker {
        kernel,
        transposed_rows: blocking.transposed_rows,
        left: Tile::new(simd, 1, kernel.packed_rows(blocking.transposed_rows, slice_lanes) * S::LANES)?,
        right: tile(1, slice_lanes * columns)?,
        accs: tile(if lanes > slice_lanes { rows } else { 0 }, columns)?,
        finished: tile(kernel.panel_rows(), columns)?,
        ahead: Vec::new(),
        epilogue,
    };
    for task in tasks {
        // Equal slices, so that none is too shallow to pay for its pass over the accumulators.
        let lanes = kernel.lanes(task.a.size()[1]);
        let slices = lanes.div_ceil(blocking.slice_lanes).max(1);
        let depth = lanes.div_ceil(slices).next_multiple_of(S::LANES) * terms::<S>();
        for slice in (0..slices).take_while(|_| tasks.queue.is_running()) {
            let a = task.a.part([0, slice * depth], [usize::MAX, depth]);
            let b = task.b.part([slice * depth, 0], [depth, usize::MAX]);
            worker.add_slice::<T>(&Operands { a, b, ..task }, slice == 0, slice + 1 == slices)?;
        }
    }
    Ok(())
}

impl<S: Simd> Worker<'_, S> {
    fn add_slice<T: Stored>(&mut self, slice: &Operands, is_first: bool, is_last: bool) -> Result<()> {
        let (kernel, [rows, columns], width) = (self.kernel, slice.out.size(), self.finished.width());
        let (panel_rows, strip_vectors) = (kernel.panel_rows(), kernel.strip_vectors());
        let (vectors, lanes) = (columns.div_ceil(S::LANES), kernel.lanes(slice.b.size()[0]));
        let group = if lies_transposed(slice.a) { self.transposed_rows } else { panel_rows };
        let (strips, strip_length) = (vectors.div_ceil(strip_vectors), lanes * strip_vectors);
        kernel.pack_b::<T>(slice.b, self.right.vectors_mut());
        for start in (0..rows).step_by(group) {
            let height = group.min(rows - start);
            self.left.reshape(1, kernel.packed_rows(height, lanes) * S::LANES);
            kernel.pack_a::<T>(slice.a.part([start, 0], [height, usize::MAX]), self.left.vectors_mut());
            self.list_lines(slice, start + group, group, is_last);
            let mut ahead = self.ahead.chunks(self.ahead.len().div_ceil(height.div_ceil(panel_rows) * strips).max(1));
            for row in (start..start + height).step_by(panel_rows) {
                let (first, rows) = (kernel.packed_rows(row - start, lanes), panel_rows.min(rows - row));
                let panel = &self.left.vectors()[first..][..kernel.packed_rows(rows, lanes)];
                if is_last && !is_first {
                    let (to, from) = (self.finished.vectors_mut(), &self.accs.vectors()[row * width..]);
                    vectorized!(kernel.simd, { to.copy_from_slice(&from[..panel_rows * width]) });
                }
                let out =
                    if is_last { self.finished.vectors_mut() } else { &mut self.accs.vectors_mut()[row * width..] };
                for strip in 0..strips {
                    let (right, first) =
                        (&self.right.vectors()[strip * strip_length..][..strip_length], strip * strip_vectors);
                    let (sums, vectors) = (&mut out[first..], vectors - first);
                    let out = Accumulators { sums, width, rows, vectors, overwrites: is_first };
                    kernel.multiply([panel, right], out, ahead.next().unwrap_or_default());
                }
                if is_last {
                    self.epilogue.finish(&mut self.finished, &slice.block([row, 0], [panel_rows, columns]))?;
                }
            }
        }
        Ok(())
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
            let captured = slice.epilogue.iter().map(|(_, &matrix)| matrix).filter(|it| !it.steps().contains(&0));
            [slice.out].into_iter().chain(slice.second).chain(captured).for_each(list);
        }
        let width = self.accs.width();
        let accs = self.accs.vectors().get(start * width..).unwrap_or_default();
        let accs = accs[..accs.len().min(group * width)].as_ptr_range();
        self.ahead.extend((accs.start.addr()..accs.end.addr()).step_by(CACHE_LINE));
    }
}
